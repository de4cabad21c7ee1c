"""Work out which rows a jagged tensor was made from, when its tag can't be trusted."""

from __future__ import annotations

import torch
from torch import Tensor

from ..base.eager import eager
from ..base.errors import ContractError
from ..base.offsets import OffsetTable, read_offsets
from .internals import cached_extremes, is_jagged, shaped_dim, stored_parts
from .layout import (
    ANY_SIZE,
    Jagged,
    RowShape,
    Shape,
    build,
    check_declaration,
    end_to_end,
    fits,
    from_dense,
    is_dense,
    not_jagged,
    plain_dim,
    read_holes,
    row_shape_at,
    wrong_total,
)


@eager
def repack(t: Tensor, *, dim: int, row_shape: RowShape | None = None, name: str | None = None) -> Tensor:
    """The rows that `t` was made from, as a sound tensor ragged at `dim`. It replaces writes to the tag.

    It mends a guessed axis, a lost tag and an overwritten one, and reads a dense tensor as rows of equal
    length. A healthy tensor comes back as it is, and values are copied only when rows must move.

    Args:
        row_shape: One row's sizes, with None at the ragged axis, like `(4, None)`. Where the values can be
            cut in two ways it decides; without it, that raises. Pass it whenever you know it.
        name: The field's name, for errors.
    """
    dim, path = plain_dim(dim), name or ""
    if not is_jagged(t):
        if not is_dense(t):
            raise not_jagged(t, path)
        return from_dense(t, dim, path, row_shape)
    stored, offsets, lengths, tag = stored_parts(t)
    sizes = tuple(stored.shape)
    check_declaration(len(sizes), dim, row_shape, path)
    if lengths is None:
        table = read_offsets(offsets, path=path)
        extent = table.total
    else:
        table, extent = read_holes(offsets, lengths, path)

    # The values were joined on the declared axis, on one that the tag has named, or on torch's guess.
    shaped = shaped_dim(t)
    suspects = {dim, tag, shaped, 1} if lengths is None else {dim, tag, shaped}
    axes = [
        axis
        for axis, size in enumerate(sizes, 1)
        if axis in suspects and (size == extent if lengths is None else size >= extent)
    ]
    if not axes:
        raise wrong_total(sizes, dim, extent, dim, path)
    consistent = tag == shaped == dim and dim in axes
    if consistent and (row_shape is None or fits(row_shape_at(sizes, dim), row_shape)):
        shortest, longest = cached_extremes(t)
        if lengths is None and longest == table.max_length and shortest in (None, table.min_length):
            return t
        axis = dim
    else:
        axis = _joined_axis(axes, sizes, table, dim, row_shape, path)

    values = end_to_end(t, table, axis)
    if axis == dim:
        return build(Jagged(values, table, dim))
    stacked = torch.unflatten(values, axis - 1, (table.rows, table.max_length)).movedim(axis - 1, 0)
    return from_dense(stacked, dim)


def _joined_axis(
    axes: list[int],
    sizes: tuple[int, ...],
    table: OffsetTable,
    dim: int,
    row_shape: RowShape | None,
    path: str,
) -> int:
    """Which of `axes` the rows were joined on."""
    is_even = table.rows > 0 and table.min_length == table.max_length

    def rows_if_joined_on(axis: int) -> Shape:
        """Rows joined on another axis than `dim` can be ragged at `dim` only if they all have one shape."""
        if axis == dim or not is_even:
            return row_shape_at(sizes, axis)
        return row_shape_at((*sizes[: axis - 1], table.max_length, *sizes[axis:]), dim)

    def is_possible(axis: int) -> bool:
        if row_shape is None:
            return True
        # Rows that are ragged on another axis stay a rival reading until a size there rules them out.
        is_rival = (
            axis != dim and not is_even and len(row_shape) == len(sizes) and row_shape[axis - 1] == ANY_SIZE
        )
        return is_rival or fits(rows_if_joined_on(axis), row_shape)

    readings = [axis for axis in axes if is_possible(axis)]
    described = " or ".join(str(rows_if_joined_on(axis)) for axis in readings or axes)
    if not readings:
        expected = None if row_shape is None else tuple(row_shape)
        raise ContractError(
            "no reading of its values gives such rows",
            "ragged",
            path=path,
            expected=expected,
            found=described,
        )
    # One row, or only empty ones, come out the same whichever axis is cut.
    if len(readings) > 1 and not (table.rows <= 1 or table.total == 0):
        raise ContractError(
            f"its values, of shape {sizes}, can be cut into rows in more than one way",
            "ragged",
            path=path,
            found=f"rows of {described}",
            fix="pass the shape that its rows should have as row_shape",
        )
    axis = dim if dim in readings else readings[0]
    if axis != dim and not is_even:
        raise ContractError(
            f"its rows differ in length on axis {axis}, so they can't be ragged at axis {dim}",
            "ragged",
            path=path,
            expected=dim,
            found=axis,
            fix=f"to move the axis, use t.transpose({axis}, {dim})",
        )
    return axis
