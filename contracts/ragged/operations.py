"""Make, check, join, cut and pad jagged tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels import copies
from ..eager import eager
from ..errors import ContractError
from ..offsets import OffsetTable, prefetch, read_offsets
from ..rows import Indices, Parts, part_sizes, row_indices, whole_number
from .layout import (
    Jagged,
    RowShape,
    build,
    check_declaration,
    inspect,
    is_dense,
    is_jagged,
    offsets_tensors,
    plain_dim,
    read,
    row_shape_at,
    stored_values,
    wrong_total,
)
from .masks import kept_runs


@eager
def pack(rows: Iterable[Tensor], *, dim: int) -> Tensor:
    """Join rows into a tensor that is ragged at `dim`, whatever their lengths. Axis 0 counts the rows."""
    tensors, dim = list(rows), plain_dim(dim)
    if not tensors:
        raise ContractError(
            "there are no rows to take a dtype and a shape from",
            fix="for zero rows, use ragged.repack(torch.empty(0, ...), dim=...)",
        )
    for index, row in enumerate(tensors):
        if not is_dense(row):
            raise _not_dense(row, f"rows[{index}]")
    check_declaration(tensors[0].ndim, dim, None, "")
    if mismatch := _first_mismatch(tensors, dim):
        index, what, expected, found = mismatch
        raise ContractError(
            f"differs in {what} from rows[0]", path=f"rows[{index}]", expected=expected, found=found
        )
    table = OffsetTable.from_lengths([row.shape[dim - 1] for row in tensors], tensors[0].device)
    return build(Jagged(copies.run([copies.Concat(tensors, dim - 1)])[0], table, dim))


@eager
def validate(
    t: Tensor, *, dim: int | None = None, row_shape: RowShape | None = None, name: str | None = None
) -> None:
    """Raise ContractError unless `t` is a sound jagged tensor, ragged at `dim`, with rows of `row_shape`."""
    inspect(t, dim=plain_dim(dim), row_shape=row_shape, path=name or "")


@eager
def concat(tensors: Iterable[Tensor]) -> Tensor:
    """The rows of all the tensors, in order. They agree in ragged axis, row shape, dtype and device."""
    shards = list(tensors)
    if not shards:
        raise ContractError("there are no tensors to join")
    parts = []
    with prefetch(offsets for shard in shards if is_jagged(shard) for offsets in offsets_tensors(shard)):
        for index, shard in enumerate(shards):
            try:
                parts.append(read(shard))
            except ContractError as error:
                error.shard = index
                raise
    dim = parts[0].dim
    for index, part in enumerate(parts):
        if part.dim != dim:
            raise ContractError(
                f"ragged at axis {part.dim}, but shard 0 at axis {dim}",
                shard=index,
                expected=dim,
                found=part.dim,
                fix="torch guesses axis 1 when lengths are equal; mend each with ragged.repack(t, dim=...)",
            )
    values = [part.values for part in parts]
    if mismatch := _first_mismatch(values, dim):
        index, what, expected, found = mismatch
        raise ContractError(f"differs in {what} from shard 0", shard=index, expected=expected, found=found)
    table = OffsetTable.concat([part.table for part in parts])
    return build(Jagged(copies.run([copies.Concat(values, dim - 1)])[0], table, dim))


@eager
def select(t: Tensor, indices: Indices) -> Tensor:
    """A copy of the rows named by integers, a slice or a bool mask."""
    values, table, dim = read(t)
    chosen = row_indices(indices, table.rows)
    taken = table.take(chosen)
    [out] = copies.run([copies.Take(values, table.host[chosen], taken.lengths, dim - 1)])
    return build(Jagged(out, taken, dim))


@eager
def split(t: Tensor, parts: Parts) -> list[Tensor]:
    """Cut the rows into a number of near-equal parts, or into parts of the given sizes.

    Each part is a contiguous copy, so pickling one does not carry the others along.
    """
    values, table, dim = read(t)
    tables = table.split(part_sizes(parts, table.rows))
    jobs, first = [], 0
    for part in tables:
        jobs.append(copies.Take(values, table.host[first : first + 1], part.host[-1:], dim - 1))
        first += part.rows
    return [build(Jagged(out, part, dim)) for out, part in zip(copies.run(jobs), tables, strict=True)]


@eager
def lengths(t: Tensor) -> Tensor:
    """Each row's length, as int64 on the device of `t`."""
    _, table = inspect(t)
    return copies.upload(table.lengths, stored_values(t).device)


@eager
def to_padded(
    t: Tensor, value: complex = 0, *, length: int | None = None, side: copies.Side = "right"
) -> Tensor:
    """A dense tensor, with `value` on `side` of each row up to `length`: by default, the longest row's."""
    values, table, dim = read(t)
    if isinstance(value, (np.generic, Tensor)) and value.ndim == 0:
        value = value.item()
    try:
        width = table.max_length if length is None else whole_number(length)
    except TypeError:
        raise ContractError("length is a whole number", found=length) from None
    if width < table.max_length:
        raise ContractError(
            f"length={width} would cut row {table.lengths.argmax()} short"
            if table.rows
            else "length is negative",
            expected=f"{table.max_length} or more",
            found=width,
        )
    try:
        copies.check_side(side)
        copies.check_fill(value, values.dtype)
    except ValueError as error:
        raise ContractError(str(error)) from None
    return copies.run([copies.Pad(values, table.lengths, dim - 1, width, value, side)])[0]


@eager
def from_padded(x: Tensor, mask: Tensor, *, dim: int) -> Tensor:
    """The positions of axis `dim` where `mask`, of shape (rows, width), is not zero. It may have gaps."""
    for path, tensor in (("x", x), ("mask", mask)):
        if not is_dense(tensor):
            raise _not_dense(tensor, path)
    dim = plain_dim(dim)
    check_declaration(x.ndim - 1, dim, None, "x")
    if mask.shape != (x.shape[0], x.shape[dim]):
        raise ContractError(
            f"does not cover axes 0 and {dim} of a tensor of shape {tuple(x.shape)}",
            path="mask",
            expected=(x.shape[0], x.shape[dim]),
            found=tuple(mask.shape),
        )
    rows, starts, run_lengths = kept_runs(mask)
    row_lengths = np.zeros(x.shape[0], np.int64)
    np.add.at(row_lengths, rows, run_lengths)
    [values] = copies.run([copies.Unpad(x, rows, starts, run_lengths, dim)])
    return build(Jagged(values, OffsetTable.from_lengths(row_lengths, x.device), dim))


@eager
def to_parts(t: Tensor) -> tuple[Tensor, Tensor, int]:
    """The values, the offsets and the ragged axis: all that a serialiser must keep."""
    values, table, dim = read(t)
    return values, table.tensor, dim


@eager
def from_parts(values: Tensor, offsets: Tensor, dim: int) -> Tensor:
    """The tensor that `to_parts` took apart, checked. It shares the values' memory."""
    if not is_dense(values):
        raise _not_dense(values, "values")
    dim = plain_dim(dim)
    check_declaration(values.ndim, dim, None, "values")
    table = read_offsets(offsets, path="offsets")
    if values.shape[dim - 1] != table.total:
        raise wrong_total(tuple(values.shape), dim, table.total, dim, "values")
    if offsets.device != values.device or offsets.dtype not in (torch.int32, torch.int64):
        table = OffsetTable.from_lengths(table.lengths, values.device)
    return build(Jagged(values, table, dim))


def _not_dense(value: object, path: str) -> ContractError:
    found = "a nested or sparse tensor" if isinstance(value, Tensor) else type(value).__name__
    return ContractError("not a dense tensor", path=path, found=found)


def _first_mismatch(tensors: Sequence[Tensor], dim: int) -> tuple[int, str, object, object] | None:
    """The first tensor that can't join tensor 0 on axis `dim - 1`: its index, why, and both sides."""
    model = tensors[0]
    dtype, device, ndim, row_shape = model.dtype, model.device, model.ndim, row_shape_at(model.shape, dim)
    for index, tensor in enumerate(tensors):
        if tensor.dtype is not dtype:
            return index, "dtype", dtype, tensor.dtype
        if tensor.device != device:
            return index, "device", device, tensor.device
        sizes = tuple(tensor.shape)
        if len(sizes) != ndim:
            return index, "number of axes", ndim, len(sizes)
        if (found := row_shape_at(sizes, dim)) != row_shape:
            return index, "row shape", row_shape, found
    return None
