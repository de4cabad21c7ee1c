"""Turn per-row dicts into a batch: each row is lifted to a batch of one, and those are joined."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..base.caches import weakly
from ..base.eager import eager
from ..base.errors import ContractError, faults_of
from ..columns.column import absence_error
from ..columns.filling import fill_cells
from ..containers import add_container
from ..containers.container import Flat
from ..containers.mappings import MappingContainer
from ..hints.records import Declared, fields_of
from ..hints.shapes import ArraySpec
from ..markers import Offsets, Packed, Padded, Ragged, Rows
from ..values import MAX_DEPTH, join_path, leading_size, show
from .node import Node
from .recipe import Place, layout_of, resolve_markings
from .rules import FieldMarkers, Marking, Paths, Rules
from .tree import as_shard_list, check_and_join

_MISSING: Any = object()
_PLAIN: dict[Any, Any] = {}
_ARRAYS = (torch.Tensor, np.ndarray)


@eager
def collate(
    rows: Iterable[Mapping[Any, Any]], *, schema: type | None = None, fields: FieldMarkers | None = None
) -> dict[Any, Any]:
    """One batch from per-row dicts. Arrays are stacked, mappings recurse, and other values become lists.

    An error's `shard` and `row` are the index of the row at fault.
    """
    rules, rows = Rules(schema, fields), as_shard_list(rows)
    try:
        for index, row in enumerate(rows):
            if type(row) is not dict and not isinstance(row, Mapping):
                problem = f"row {index} is not a mapping"
                raise ContractError(problem, "container", shard=index, expected="a dict", found=show(row))
        lifted, lone_rows = _lift_rows(rows, rules.paths, Place(schema=rules.paths.schema))
        root = Node(lifted, rules)
        root.lone_rows = lone_rows
        if rules.paths.has_new_keys:
            # By the rows' own keys, since a misspelt path with a Fill has become a field by now.
            given = dict.fromkeys(pair for row in rows for pair in _paths_in(row, ""))
            rules.paths.warn_of_near_misses(given, fields_of(schema) if schema else ())
        batch: dict[Any, Any] = check_and_join(root)
    except ContractError as error:
        for fault in faults_of(error):
            fault.row = fault.shard
        raise
    return batch


def _paths_in(row: Mapping[Any, Any], parent: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    for key, cell in row.items():
        yield (path := join_path(parent, key)), path
        if isinstance(cell, Mapping) and depth < 3:  # a cell may be any structure, a cycle too
            yield from _paths_in(cell, path, depth + 1)


class _OneRow(dict[Any, Any]):
    """A batch that has one row even if all its values are None."""


class _OneRowContainer(MappingContainer):
    def accepts(self, cls: type) -> bool:
        return cls is _OneRow

    def flatten(self, batch: _OneRow) -> Flat:
        return (tuple(batch), None), [*batch.values()], 1, _PLAIN


add_container(_ONE_ROW := _OneRowContainer())


def _lift_rows(rows: Sequence[Any], paths: Paths, place: Place) -> tuple[list[Any], set[Any]]:
    """Each row as a batch of one, and the keys of the ragged fields whose cells were left as they are."""
    if place.depth > MAX_DEPTH:
        raise ContractError(
            f"is a cycle, or nests more than {MAX_DEPTH} levels deep", "container", path=place.path
        )
    schema = place.schema()
    declared, keys = fields_of(schema) if schema else {}, _ordered_keys(rows)
    if paths.annotations:
        declared = paths.annotate(declared, {key: place.paths_of(key) for key in keys})
    # A field that is declared with a fill is there even if no row of this batch has it.
    named = [path.rpartition(".") for path in paths.markings if path not in paths.globs]
    unseen = [name for name, field in declared.items() if not field.resolved.is_lost]
    unseen += [name for parent, _, name in named if parent == place.path]
    layout = layout_of(_ONE_ROW, dict, [(((*keys, *unseen), None), 0, False)])
    markings = resolve_markings(layout, declared, paths, place, _ONE_ROW, getattr(schema, "__name__", ""))
    filled = sorted((key for key, marking in markings.items() if marking.fill), key=str)
    keys = [key for key in keys if not markings[key].fill] + filled
    columns = {key: [row.get(key, _MISSING) for row in rows] for key in keys}
    # Two views of each cell would cost more than the join. A lengths function expects batches, though.
    has_function = any(callable(getattr(role, "lengths", None)) for role, _ in markings.values())
    lone_rows = set()
    for key, cells in columns.items():
        is_ragged = isinstance(markings[key].role, Ragged) and not (place.depth or has_function)
        if is_ragged and set(map(type, cells)) == {torch.Tensor}:
            lone_rows.add(key)
        else:
            columns[key] = _lift_cells(cells, key, markings[key], declared.get(key), paths, place)
    for key in keys:
        if isinstance(role := markings[key].role, Packed):
            _add_cuts(columns, key, role, markings, declared)
    lifted = zip(*columns.values(), strict=True) if columns else [()] * len(rows)
    return list(map(dict if place.depth else _OneRow, map(zip, itertools.repeat(columns), lifted))), lone_rows


def _lift_cells(
    cells: list[Any], key: Any, marking: Marking, declared: Declared | None, paths: Paths, place: Place
) -> list[Any]:
    """Each row's value as a field of one row."""
    path, (role, fill) = join_path(place.path, key), marking
    if role is None and type(place.marking.role) is Rows:
        role = place.marking.role  # it keeps mappings as cells, however deep they sit
    present = [cell for cell in cells if cell is not None and cell is not _MISSING]
    is_plain = role is None or type(role) is Rows
    is_list = is_plain and bool((declared and declared.is_list) or (fill and fill.value is None))
    if not is_list and present and all(isinstance(cell, Mapping) for cell in present):
        is_named_inside = paths.name_inside(path, path) or paths.match_inside(present[0], path, path)
        if role is None or (not is_plain and role.reaches_into_mappings()) or is_named_inside:
            if not (fill or (role and not role.per_row)):
                _require_present(cells, path, (None, _MISSING))
            schema = weakly(declared.record if declared else None)
            inside = Place(path, path, place.depth + 1, Marking(role, fill), schema)
            return _lift_rows([cell if isinstance(cell, Mapping) else {} for cell in cells], paths, inside)[0]
    if role is not None and not role.per_row:
        return [None if cell is _MISSING else cell for cell in cells]
    spec = declared.spec if declared else None
    is_declared_array = spec is not None or isinstance(role, (Packed, Padded, Ragged))
    if is_list or not (is_declared_array or any(isinstance(cell, _ARRAYS) for cell in present)):
        if fill is None and len(present) < len(cells):
            _require_present(cells, path, (_MISSING,))
        return [
            fill_cells(fill, 1) if fill and (cell is None or cell is _MISSING) else [cell] for cell in cells
        ]
    if is_declared_array:
        cells = _as_arrays(cells, spec, path)
    is_packed = isinstance(role, Packed)
    where = (*[slice(None)] * (role.row_axis if role else 0), None)
    return [_lifted(cell, is_packed, where) for cell in cells]


def _lifted(cell: Any, is_packed: bool, where: Any) -> Any:
    if isinstance(cell, _ARRAYS):
        return cell if is_packed else cell[where] if cell.ndim >= len(where) - 1 else cell
    return (
        None if cell is None or cell is _MISSING else [cell]
    )  # a list beside arrays, which the join reports


def _as_arrays(cells: list[Any], spec: ArraySpec | None, path: str) -> list[Any]:
    """Python numbers and lists have no dtype of their own, so all of a column's get the same."""
    tensors = {}
    for index, cell in enumerate(cells):
        if not (cell is None or cell is _MISSING or isinstance(cell, _ARRAYS)):
            try:
                tensors[index] = torch.as_tensor(cell)
            except (TypeError, ValueError, RuntimeError) as cause:
                raise ContractError(
                    f"is no array: {cause}", "type", path=path, shard=index, found=show(cell)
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
