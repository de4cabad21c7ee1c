"""Make, check, join, cut and pad jagged tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels import copies
from ..base.eager import eager
from ..base.errors import ContractError, ErrorKind
from ..base.offsets import OffsetTable, prefetch, read_offsets
from ..base.plan import Plan
from ..base.rows import Indices, Parts, part_sizes, row_indices, whole_number
from ..base.selections import Picks, Ranges
from . import moves, on_device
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
            "argument",
            fix="for zero rows, use ragged.repack(torch.empty(0, ...), dim=...)",
        )
    for index, row in enumerate(tensors):
        if not is_dense(row):
            raise _not_dense(row, f"rows[{index}]")
    check_declaration(tensors[0].ndim, dim, None, "")
    if error := _first_mismatch(tensors, dim, "rows[0]"):
        error.path, error.row, error.shard = f"rows[{error.shard}]", error.shard, None
        raise error
    table = OffsetTable.from_lengths([row.shape[dim - 1] for row in tensors], tensors[0].device)
    return _joined(tensors, table, dim)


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
        raise ContractError("there are no tensors to join", "argument")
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
                "ragged",
                shard=index,
                expected=dim,
                found=part.dim,
                fix="torch guesses axis 1 when lengths are equal; mend each with ragged.repack(t, dim=...)",
            )
    values = [part.values for part in parts]
    if mismatch := _first_mismatch(values, dim, "shard 0"):
        raise mismatch
    return _joined(values, OffsetTable.concat([part.table for part in parts]), dim)


def _joined(values: list[Tensor], table: OffsetTable, dim: int) -> Tensor:
    plan = Plan()
    joined: Tensor = plan.finish(moves.join(values, table, dim, plan))[0]
    return joined


@eager
def select(t: Tensor, indices: Indices) -> Tensor:
    """A copy of the rows named by integers, a slice or a bool mask."""
    if (found := on_device.select(t, indices)) is not None:
        return found
    jagged, plan = read(t), Plan()
    picks = Picks(row_indices(indices, jagged.table.rows), jagged.table.rows)
    selected: Tensor = plan.finish(moves.take(jagged, picks, plan))[0]
    return selected


@eager
def split(t: Tensor, parts: Parts) -> list[Tensor]:
    """Cut the rows into a number of near-equal parts, or into parts of the given sizes.

    Each part is a contiguous copy, so pickling one does not carry the others along.
    """
    if (found := on_device.split(t, parts)) is not None:
        return found
    jagged, plan = read(t), Plan()
    return plan.finish(moves.take(jagged, Ranges(part_sizes(parts, jagged.table.rows)), plan))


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
    if isinstance(value, (np.generic, Tensor)) and value.ndim == 0:
        value = value.item()
    if (found := on_device.to_padded(t, value, length, side)) is not None:
        return found
    values, table, dim = read(t)
    try:
        width = table.max_length if length is None else whole_number(length)
    except TypeError:
        raise ContractError("length is a whole number", "argument", found=length) from None
    if width < table.max_length:
        raise ContractError(
            f"length={width} would cut row {table.lengths.argmax()} short"
            if table.rows
            else "length is negative",
            "argument",
            expected=f"{table.max_length} or more",
            found=width,
        )
    try:
        copies.check_side(side)
        copies.check_fill(value, values.dtype)
    except ValueError as error:
        raise ContractError(str(error), "argument") from None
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
            "shape",
            path="mask",
            expected=(x.shape[0], x.shape[dim]),
            found=tuple(mask.shape),
        )
    if (found := on_device.from_padded(x, mask, dim)) is not None:
        return found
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
    return ContractError("not a dense tensor", "type", path=path, found=found)


def _first_mismatch(tensors: Sequence[Tensor], dim: int, first: str) -> ContractError | None:
    """The error for the first tensor that can't join tensor 0, called `first`, on axis `dim - 1`."""
    model = tensors[0]
    dtype, ndim, row_shape = model.dtype, model.ndim, row_shape_at(model.shape, dim)
    device = copies.home_of(model)

    def differs(what: str, kind: ErrorKind, expected: object, found: object) -> ContractError:
        return ContractError(
            f"differs in {what} from {first}", kind, shard=index, expected=expected, found=found
        )

    for index, tensor in enumerate(tensors):  # noqa: B007
        if tensor.dtype is not dtype:
            return differs("dtype", "dtype", dtype, tensor.dtype)
        if (home := copies.home_of(tensor)) != device:
            return differs("device", "device", device, home)
        if len(sizes := tuple(tensor.shape)) != ndim:
            return differs("number of axes", "shape", ndim, len(sizes))
        if (found := row_shape_at(sizes, dim)) != row_shape:
            return differs("row shape", "shape", row_shape, found)
    return None
