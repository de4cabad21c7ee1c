"""Turn per-row dicts into a batch: each row is lifted to a batch of one, and those are joined."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..containers import add_container
from ..containers.container import Container, Fields, Opened
from ..containers.patches import patch_markers
from ..eager import eager
from ..errors import ContractError
from ..hints.records import Declared, fields_of
from ..hints.shapes import ArraySpec
from ..markers.column import absence_error
from ..markers.offsets import Offsets
from ..markers.packed import Packed
from ..markers.padded import Padded
from ..markers.ragged import Ragged
from ..markers.rows import Rows
from ..values import MAX_DEPTH, join_path, leading_size, show
from .assemble import join
from .rules import UNMARKED, FieldMarkers, Marking, Rules
from .tree import as_shard_list, parse

_MISSING: Any = object()
_ARRAYS = (torch.Tensor, np.ndarray)


@eager
def collate(
    rows: Iterable[Mapping[Any, Any]], *, schema: type | None = None, fields: FieldMarkers | None = None
) -> dict[Any, Any]:
    """One batch from per-row dicts. Arrays are stacked, mappings recurse, and other values become lists.

    An error's `shard` is the index of the row at fault.
    """
    rules, rows = Rules(schema, fields), as_shard_list(rows)
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise ContractError(
                f"row {index} is not a mapping", shard=index, expected="a dict", found=show(row)
            )
    lifted = [_OneRow(row) for row in _Lifter(rules).mappings(rows, "", schema, UNMARKED, 0)]
    batch: dict[Any, Any] = join(parse(lifted, rules))
    return batch


class _OneRow(dict[Any, Any]):
    """A batch that has one row even if all its values are None."""


class _OneRowContainer(Container):
    def accepts(self, cls: type) -> bool:
        return cls is _OneRow

    def open(self, batch: _OneRow) -> Opened:
        return Opened(batch, None, 1, patch_markers(batch))

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Fields:
        return fields


add_container(_OneRowContainer())


class _Lifter:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    def mappings(
        self, rows: Sequence[Any], path: str, schema: type | None, inherited: Marking, depth: int
    ) -> list[dict[Any, Any]]:
        if depth > MAX_DEPTH:
            raise ContractError(f"is a cycle, or nests more than {MAX_DEPTH} levels deep", path=path)
        declared = fields_of(schema) if schema else {}
        keys = _ordered_keys(rows)
        # A field that is declared with a fill is there even if no row of this batch has it.
        named = [known.rpartition(".") for known in self.rules.markings if known not in self.rules.globs]
        unseen = [
            key
            for key in (*declared, *(name for parent, _, name in named if parent == path))
            if key not in keys
        ]
        markings = {
            key: self._marking(join_path(path, key), declared.get(key), inherited) for key in keys + unseen
        }
        for key, marker in patch_markers(markings).items():
            if key in markings:
                markings[key] = markings[key].over(Marking(marker))
        if filled := [key for key, marking in markings.items() if marking.fill]:
            keys = [key for key in keys if key not in filled] + sorted(filled, key=str)
        columns = {
            key: self._column(
                [row.get(key, _MISSING) for row in rows],
                join_path(path, key),
                markings[key],
                declared.get(key),
                depth,
            )
            for key in keys
        }
        for key in keys:
            if isinstance(role := markings[key].role, Packed):
                _add_cuts(columns, key, role, markings, declared)
        return [{key: column[index] for key, column in columns.items()} for index in range(len(rows))]

    def _marking(self, path: str, declared: Declared | None, inherited: Marking) -> Marking:
        own = Marking.of(declared.markers, path) if declared else UNMARKED
        return self.rules.marking(path, path).over(own).over(inherited)

    def _column(
        self, cells: list[Any], path: str, marking: Marking, declared: Declared | None, depth: int
    ) -> list[Any]:
        """Each row's value as a field of one row."""
        role, fill = marking
        present = [cell for cell in cells if cell is not None and cell is not _MISSING]
        is_plain = role is None or type(role) is Rows
        is_list = is_plain and bool((declared and declared.is_list) or (fill and fill.value is None))
        is_named_inside = bool(present) and self.rules.reach_inside(present[0], path, path)
        opens = role is None or (not is_plain and role.reaches_into_mappings()) or is_named_inside
        if opens and not is_list and present and all(isinstance(cell, Mapping) for cell in present):
            if not (fill or (role and not role.per_row)):
                _require_present(cells, path, (None, _MISSING))
            rows = [cell if isinstance(cell, Mapping) else {} for cell in cells]
            return self.mappings(rows, path, declared.record if declared else None, marking, depth + 1)
        if role is not None and not role.per_row:
            return [None if cell is _MISSING else cell for cell in cells]
        spec = declared.spec if declared else None
        is_declared_array = spec is not None or isinstance(role, (Packed, Padded, Ragged))
        if is_list or not (is_declared_array or any(isinstance(cell, _ARRAYS) for cell in present)):
            if fill is None:
                _require_present(cells, path, (_MISSING,))
            return [
                fill.cells(1) if fill and (cell is None or cell is _MISSING) else [cell] for cell in cells
            ]
        if is_declared_array:
            cells = _as_arrays(cells, spec, path)
        return [_lifted(cell, is_packed=isinstance(role, Packed)) for cell in cells]


def _lifted(cell: Any, *, is_packed: bool) -> Any:
    if cell is None or cell is _MISSING:
        return None
    if not isinstance(cell, _ARRAYS):
        return [cell]  # beside arrays, which the join reports
    return cell if is_packed else cell[None]


def _as_arrays(cells: list[Any], spec: ArraySpec | None, path: str) -> list[Any]:
    """Python numbers and lists have no dtype of their own, so all of a column's get the same."""
    tensors = {}
    for index, cell in enumerate(cells):
        if not (cell is None or cell is _MISSING or isinstance(cell, _ARRAYS)):
            try:
                tensors[index] = torch.as_tensor(cell)
            except (TypeError, ValueError, RuntimeError) as cause:
                raise ContractError(
                    f"is no array: {cause}", path=path, shard=index, found=show(cell)
                ) from cause
    dtypes = [tensor.dtype for tensor in tensors.values() if tensor.numel()]
    dtypes = dtypes or [cell.dtype for cell in cells if isinstance(cell, torch.Tensor)][:1] or [torch.int64]
    dtype = functools.reduce(torch.promote_types, dtypes)
    if spec and not spec.allows_dtype(dtype) and spec.allows_dtype(torch.get_default_dtype()):
        dtype = torch.get_default_dtype()
    converted = {index: tensor.to(dtype) for index, tensor in tensors.items()}
    if spec and spec.array_type is np.ndarray:
        return [converted[index].numpy() if index in converted else cell for index, cell in enumerate(cells)]
    return [converted.get(index, cell) for index, cell in enumerate(cells)]


def _ordered_keys(rows: Sequence[Mapping[Any, Any]]) -> list[Any]:
    """The rows' own order where they agree on one, else sorted: the order of the rows must not matter."""
    orders = {tuple(row.keys()) for row in rows}
    return list(*orders) if len(orders) == 1 else sorted(set(itertools.chain(*orders)), key=repr)


def _require_present(cells: list[Any], path: str, absent: tuple[Any, ...]) -> None:
    lacks = [any(cell is nothing for nothing in absent) for cell in cells]
    if any(lacks):
        holder = lacks.index(False)
        raise absence_error(path, holder, cells[holder], lacks.index(True), [1] * len(cells))


def _add_cuts(
    columns: dict[Any, list[Any]],
    key: Any,
    role: Packed,
    markings: dict[Any, Marking],
    declared: Mapping[str, Declared],
) -> None:
    """Rows do not carry the offsets or lengths that cut a packed field: they follow from the rows' sizes."""
    marked = [name for name, marking in markings.items() if isinstance(marking.role, Offsets)]
    name = role.offsets or role.lengths or (marked[0] if len(marked) == 1 else None)
    if isinstance(name, str) and name not in columns:
        spec = declared[name].spec if name in declared else None
        dtype = torch.int32 if spec and not spec.allows_dtype(torch.int64) else torch.int64
        sizes = [leading_size(cell) or 0 for cell in columns[key]]
        columns[name] = [torch.tensor([size] if role.lengths else [0, size], dtype=dtype) for size in sizes]
