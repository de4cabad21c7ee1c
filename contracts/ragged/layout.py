"""Check a jagged tensor, take it apart and put one together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels.copies import Take, Unpad, run
from ..base.errors import ContractError
from ..base.offsets import OffsetTable, host_ints, prefetch, read_offsets
from .internals import (
    connected_values,
    is_jagged,
    offsets_tensors,
    stored_parts,
    stored_values,
    tagged_dim,
    wrap,
)

# Passed on, so that nothing outside this folder imports `internals`.
__all__ = ["is_jagged", "offsets_tensors", "stored_values", "tagged_dim"]

# The sizes of one row, with None at the ragged axis.
RowShape = Sequence[int | None]
Shape = tuple[int | None, ...]
ANY_SIZE = -1

D = TypeVar("D")


class Jagged(NamedTuple):
    """Rows laid end to end on axis `dim - 1` of `values`, with no holes."""

    values: Tensor
    table: OffsetTable
    dim: int


def build(jagged: Jagged) -> Tensor:
    """The jagged tensor. Those built from one table share their offsets, so torch lets them be combined."""
    values, table, dim = jagged
    return wrap(values, table.tensor, dim, table.min_length, table.max_length)


def inspect(
    tensor: Tensor, *, dim: int | None = None, row_shape: RowShape | None = None, path: str = ""
) -> tuple[Shape, OffsetTable]:
    """Raise unless `tensor` is sound. Return its true shape, with None at the ragged axis, and offsets."""
    if not is_jagged(tensor):
        raise not_jagged(tensor, path)
    values, offsets, lengths, tag = stored_parts(tensor)
    if lengths is None:
        table = read_offsets(offsets, path=path)
        extent = table.total
    else:
        table, extent = read_holes(offsets, lengths, path)
    sizes = tuple(values.shape)
    if 0 < tag <= len(sizes) and (size := sizes[tag - 1]) != extent:
        if lengths is None:
            raise wrong_total(sizes, tag, extent, dim, path)
        if size < extent:
            problem = f"a row ends at entry {extent}, but the values have {size} entries on ragged axis {tag}"
            raise ContractError(problem, "ragged", path=path, expected=f"at most {size}", found=extent)
    return (table.rows, *_checked_row_shape(sizes, tag, dim, row_shape, path)), table


def inspect_shape(
    tensor: Tensor, *, dim: int | None = None, row_shape: RowShape | None = None, path: str = ""
) -> Shape:
    """The part of `inspect` that reads no offsets, and that `torch.compile` can therefore trace."""
    if not is_jagged(tensor):
        raise not_jagged(tensor, path)
    values, offsets, _, tag = stored_parts(tensor)
    return (offsets.shape[0] - 1, *_checked_row_shape(tuple(values.shape), tag, dim, row_shape, path))


def read(tensor: Tensor) -> Jagged:
    """The parts of a sound jagged tensor."""
    shape, table = inspect(tensor)
    dim = shape.index(None)
    return Jagged(end_to_end(tensor, table, dim), table, dim)


def from_dense(tensor: Tensor, dim: int, path: str = "", row_shape: RowShape | None = None) -> Tensor:
    """A dense tensor as a jagged one, whose rows are of equal length."""
    _, table = inspect_dense(tensor, dim, path, row_shape)
    return build(Jagged(end_to_end(tensor, table, dim), table, dim))


def inspect_dense(
    tensor: Tensor, dim: int, path: str, row_shape: RowShape | None = None
) -> tuple[Shape, OffsetTable]:
    """`inspect`, for a dense tensor that is read as rows of equal length."""
    check_declaration(tensor.ndim - 1, dim, row_shape, path)
    rows, *sizes = tensor.shape
    shape = (rows, *_checked_row_shape(tuple(sizes), dim, dim, row_shape, path))
    return shape, OffsetTable.from_lengths(np.full(rows, sizes[dim - 1]), tensor.device)


def end_to_end(tensor: Tensor, table: OffsetTable, dim: int) -> Tensor:
    """The rows of an inspected tensor, laid on axis `dim - 1` with no holes. A view where they lie so."""
    if is_jagged(tensor):
        values = connected_values(tensor)
        if table.starts is None:
            return values
        return run([Take(values, table.starts, table.lengths, dim - 1)])[0]
    if tensor.is_contiguous() and (table.rows == 1 or all(size == 1 for size in tensor.shape[1:dim])):
        return tensor.view(*tensor.shape[1:dim], table.total, *tensor.shape[dim + 1 :])
    every = np.arange(table.rows, dtype=np.int64)
    return run([Unpad(tensor, every, np.zeros_like(every), table.lengths, dim)])[0]


def read_holes(offsets: Tensor, lengths: Tensor, path: str) -> tuple[OffsetTable, int]:
    """For a tensor with holes: its rows' offsets without holes, and where the rows end."""
    with prefetch((offsets, lengths)):
        starts, counts = host_ints(offsets, path=path)[:-1], host_ints(lengths, path=path)
    if starts.shape != counts.shape:
        raise ContractError(
            "there is one length per row", "offsets", path=path, expected=starts.shape, found=counts.shape
        )
    if len(starts) and starts.min() < 0:
        raise ContractError(
            "an offset is negative", "offsets", path=path, expected="0 or more", found=int(starts.min())
        )
    try:
        table = OffsetTable.from_lengths(counts, offsets.device, offsets.dtype)
    except ContractError as error:
        error.path = path
        raise
    table.starts = starts
    return table, int((starts.view(np.uint64) + counts.view(np.uint64)).max(initial=0))


def shape_of(value: Any) -> Any:
    """None for a value that has no shape. A nested tensor of the strided layout would raise if asked."""
    is_strided_nested = isinstance(value, Tensor) and value.is_nested and not is_jagged(value)
    return None if is_strided_nested else getattr(value, "shape", None)


def is_dense(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and not is_jagged(value)
        and not value.is_nested
        and value.layout is torch.strided
    )


def counted_forward(value: Any, dim: Any) -> Any:
    """A marker's axis, where -1 is the last one of this tensor."""
    if dim is None or dim > 0:
        return dim
    return dim + (stored_values(value).ndim + 1 if is_jagged(value) else getattr(value, "ndim", 0))


def plain_dim(dim: D) -> D:
    """A NumPy integer, such as a serialiser hands back, as an int. `check_declaration` judges the rest."""
    return dim.item() if isinstance(dim, (np.integer, np.ndarray)) and not dim.ndim else dim  # type: ignore[return-value]


def check_declaration(row_ndim: int, dim: int, row_shape: RowShape | None, path: str) -> None:
    """Raise unless `dim` and `row_shape` agree with each other, and can describe rows of `row_ndim` axes."""
    if isinstance(dim, bool) or not isinstance(dim, int) or not 1 <= dim <= row_ndim:
        raise ContractError(
            f"dim={dim!r} is not an axis of the rows" + (", which have none" if row_ndim < 1 else ""),
            "argument",
            path=path,
            expected=f"1 to {row_ndim}, as axis 0 counts the rows" if row_ndim >= 1 else None,
            found=dim,
        )
    if row_shape is not None and _ragged_axis(row_shape, path) != dim:
        raise ContractError(
            f"row_shape={tuple(row_shape)} is not ragged at dim={dim}",
            "argument",
            path=path,
            fix="row_shape leaves out axis 0: (4, None) goes with dim=2",
        )


def fits(found: Shape, row_shape: RowShape) -> bool:
    if len(found) != len(row_shape):
        return False
    for axis, wanted in enumerate(row_shape):
        if found[axis] != wanted and (wanted != ANY_SIZE or found[axis] is None):
            return False
    return True


def row_shape_at(sizes: Sequence[int], dim: int) -> Shape:
    return (*sizes[: dim - 1], None, *sizes[dim:])


def not_jagged(value: object, path: str) -> ContractError:
    if is_dense(value):
        found, fix = "a dense tensor", "ragged.repack(t, dim=...) reads it as rows of equal length"
    elif isinstance(value, Tensor):
        found = "a nested tensor of the strided layout" if value.is_nested else f"a {value.layout} tensor"
        fix = "ragged.pack(t.unbind(), dim=...)" if value.is_nested else "call .to_dense() first"
    else:
        found, fix = type(value).__name__, "ragged.pack(rows, dim=...) makes one from a list of rows"
    return ContractError(
        "not a jagged tensor", "type", path=path, expected="a jagged tensor", found=found, fix=fix
    )


def wrong_total(sizes: tuple[int, ...], tag: int, total: int, dim: int | None, path: str) -> ContractError:
    mend = f"ragged.repack(t, dim={'...' if dim is None else dim})"
    return ContractError(
        f"the lengths sum to {total}, but the values have {sizes[tag - 1]} entries on ragged axis {tag}",
        "offsets",
        path=path,
        expected=total,
        found=sizes[tag - 1],
        fix=f"the values, of shape {sizes}, are cut along another axis than the tag names; {mend} mends that"
        if total in sizes
        else "these offsets do not belong to these values; build the tensor again with ragged.pack",
    )


def _ragged_axis(row_shape: RowShape, path: str) -> int:
    if isinstance(row_shape, Sequence):
        ragged = [axis for axis, size in enumerate(row_shape, 1) if size is None]
        if len(ragged) == 1 and all(
            size is None or isinstance(size, (int, np.integer, torch.SymInt)) for size in row_shape
        ):
            return ragged[0]
    raise ContractError(
        "row_shape lists a row's sizes, with None at the ragged axis alone",
        "argument",
        path=path,
        expected="a shape like (4, None)",
        found=row_shape,
    )


def _checked_row_shape(
    sizes: tuple[int, ...], tag: int, dim: int | None, row_shape: RowShape | None, path: str
) -> Shape:
    found = (*sizes[: tag - 1], None, *sizes[tag:])
    agrees = 0 < tag <= len(sizes) and (dim is None or dim == tag)
    if agrees and (row_shape is None or (isinstance(row_shape, (tuple, list)) and fits(found, row_shape))):
        return found
    if dim is None:
        dim = tag if row_shape is None else _ragged_axis(row_shape, path)
    if not 0 < tag <= len(sizes):
        raise ContractError(
            f"tagged as ragged at axis {tag}, which it does not have",
            "ragged",
            path=path,
            expected=f"1 to {len(sizes)}",
            found=tag,
            fix="ragged.repack(t, dim=...) mends that",
        )
    check_declaration(len(sizes), dim, row_shape, path)
    if dim != tag:
        raise ContractError(
            f"ragged at axis {tag}, not at axis {dim}",
            "ragged",
            path=path,
            expected=dim,
            found=tag,
            fix=f"torch guesses axis 1 when lengths are equal; build it with ragged.pack(rows, dim={dim}), "
            f"or mend it with ragged.repack(t, dim={dim})",
        )
    if row_shape is not None and not fits(found, row_shape):
        raise ContractError(
            f"its rows have the shape {found}",
            "shape",
            path=path,
            expected=tuple(row_shape),
            found=found,
            fix=f"if it was retagged, ragged.repack(t, dim={dim}, row_shape={tuple(row_shape)}) mends it",
        )
    return found
