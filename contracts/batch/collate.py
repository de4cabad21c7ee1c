"""Turn per-row dicts into a batch: each row is lifted to a batch of one, and those are joined."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from typing_extensions import is_typeddict

from ..base.eager import eager
from ..base.errors import ContractError, faults_of
from ..columns.column import absence_error, is_empty_list
from ..columns.filling import fill_cells
from ..containers import add_container
from ..containers.container import Flat
from ..containers.mappings import MappingContainer
from ..hints.records import Declared, fields_of
from ..markers import Fill, Holds, Offsets, Packed, Padded, Ragged, Rows
from ..markers.value_rules import ValueRule
from ..ragged import layout
from ..values import MAX_DEPTH, is_named_tuple, join_path, leading_size, record_names, show
from ..values.copying import attributes
from .arrays import Wanted, as_arrays, fill_absent
from .node import Node
from .recipe import Place, layout_of, resolve_markings
from .rules import FieldMarkers, Marking, Paths, Rules
from .tree import as_shard_list, check_and_join, parse_one, paths_with_cells

_MISSING: Any = object()
_PLAIN: dict[Any, Any] = {}
_ARRAYS = (torch.Tensor, np.ndarray)


@eager
def collate(
    rows: Iterable[Any], *, schema: type | None = None, fields: FieldMarkers | None = None
) -> dict[Any, Any]:
    """One batch from rows that are mappings, dataclasses or NamedTuples.

    Arrays are stacked, mappings recurse, and other values become lists, or the arrays that `schema` asks for.
    An error's `shard` and `row` are the index of the row at fault.
    """
    rules, rows = Rules(schema, fields), as_shard_list(rows)
    try:
        if (classes := dict.fromkeys(map(type, rows))).keys() != {dict}:
            rows = list(map(as_mapping, rows, itertools.count()))
            rules = Rules(schema, {**own_markers(classes, rules), **(fields or {})})
            rules = _with_own_rules(classes, rules)
        batch, root = collate_mappings(rows, rules)
    except ContractError as error:
        for fault in faults_of(error):
            fault.row = fault.shard
            if fault.kind == "ids" and fault.path.endswith("[0]"):  # each row was a batch of its own
                fault.path = f"{fault.path.removesuffix('[0]')}[{fault.row}]"
        raise
    if root.has_rules():
        try:
            parse_one(batch, rules)
        except ContractError as error:
            for fault in faults_of(error):
                fault.shard = fault.row
            raise
    return batch


def collate_mappings(rows: Sequence[Mapping[Any, Any]], rules: Rules) -> tuple[dict[Any, Any], Node]:
    """The batch, whose value rules are not judged yet, and the tree of its rows."""
    lifted, lone_rows = _lift_rows(rows, rules.paths, Place(nesting=rules.paths.nesting))
    root = Node(lifted, rules)
    root.lone_rows = lone_rows
    if rules.paths.has_new_keys:
        # By the rows' own keys, since a misspelt path with a Fill has become a field by now.
        with_cells = list(paths_with_cells(root))
        closed = {path for path, _ in with_cells}
        given = dict.fromkeys(pair for row in rows for pair in _paths_in(row, "", closed))
        rules.paths.warn_of_near_misses(given, fields_of(rules.schema or dict), with_cells)
    batch: dict[Any, Any] = check_and_join(root, judge="nothing")
    fill_absent(root, batch)
    return batch, root


def _paths_in(
    row: Mapping[Any, Any], parent: str, closed: set[str], depth: int = 0
) -> Iterator[tuple[str, str]]:
    for key, cell in row.items():
        yield (path := join_path(parent, key)), path
        # A cell may be any structure, a cycle too.
        if isinstance(cell, Mapping) and depth < 3 and path not in closed:
            yield from _paths_in(cell, path, closed, depth + 1)


def as_mapping(row: Any, index: int) -> Any:
    if isinstance(row, Mapping):
        return row
    if is_named_tuple(type(row)):
        return row._asdict()
    if names := record_names(type(row)):
        return {name: getattr(row, name) for name in names}
    if not dataclasses.is_dataclass(type(row)):
        problem, expected = f"row {index} is not a mapping", "a dict, dataclass or NamedTuple"
        raise ContractError(problem, "container", shard=index, expected=expected, found=show(row))
    if hasattr(row, "_is_tensorclass"):
        return {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
    return attributes(row)


def own_markers(classes: Iterable[type], rules: Rules) -> dict[str, Any]:
    """Those in the rows' classes, where nothing else speaks. Their types describe a row, and not a batch."""
    marked = {name for name, field in fields_of(rules.schema or dict).items() if field.markers}
    markers: dict[str, Any] = {}
    for cls in classes:
        for name, field in fields_of(cls).items():
            if name in marked or any(rules.paths.marking(name, name)[:2]):
                continue
            if field.resolved.fix:  # a marker where it would declare nothing
                raise field.resolved.error(name, cls.__name__)
            markers |= {name: field.markers} if field.markers else {}
    return markers


def _with_own_rules(classes: Iterable[type], rules: Rules) -> Rules:
    """The value rules of the rows' classes hold for the batch, beside the schema's."""
    schema = fields_of(rules.schema or dict)
    own: dict[str, Marking] = {}
    for cls in classes:
        for name, field in fields_of(cls).items():
            known = own[name].rules if name in own else schema[name].rules if name in schema else ()
            if added := [rule for rule in field.rules if rule not in known]:
                if any(isinstance(rule, Holds) for rule in added):
                    problem = f"the Holds rule of {cls.__name__} is a test of one row, and not of a batch"
                    fix = "check the rows, and collate their fields as dicts"
                    raise ContractError(problem, "declaration", path=name, fix=fix)
                own[name] = Marking(rules=(*known, *(_said_of_rows(rule, field) for rule in added)))
    return rules.with_markings(own) if own else rules


def _said_of_rows(rule: ValueRule, field: Declared) -> ValueRule:
    rule = rule.sparing_none() if field.may_be_none else rule
    return rule.with_choice(rule.choice._replace(is_of_rows=True)) if rule.choice else rule


def _unwrapped(cell: Any) -> Any:
    """What tensordict's NonTensorData or NonTensorStack holds."""
    if not getattr(type(cell), "_is_non_tensor", False):
        return cell
    return cell.tolist() if cell.batch_size else cell.data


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
    schema, keys = place.nesting.schema(), _ordered_keys(rows)
    declared = place.nesting.fields(keys)
    # A field that is declared with a fill is there even if no row of this batch has it.
    unseen = [name for name, field in declared.items() if not field.resolved.is_lost]
    unseen += paths.children.get(place.path, ())
    if paths.annotations:
        declared = paths.annotate(declared, {key: place.paths_of(key) for key in (*keys, *unseen)})
    keyed = layout_of(_ONE_ROW, dict, [(((*keys, *unseen), None), 0, False)])
    markings = resolve_markings(keyed, declared, paths, place, _ONE_ROW, getattr(schema, "__name__", ""))
    filled = sorted((key for key, marking in markings.items() if marking.fill), key=str)
    # What cuts a packed field is made below, and not filled, unless the rows bring it.
    made = {_cutter(role, markings) for role, _, _ in markings.values() if isinstance(role, Packed)} - {*keys}
    keys = [key for key in keys if not markings[key].fill] + [key for key in filled if key not in made]
    columns = {key: [row.get(key, _MISSING) for row in rows] for key in keys}
    # Two views of each cell would cost more than the join. A lengths function expects batches, though.
    has_function = any(callable(getattr(role, "lengths", None)) for role, _, _ in markings.values())
    lone_rows = set()
    for key, cells in columns.items():
        is_ragged = isinstance(markings[key].role, Ragged) and not (place.depth or has_function)
        if (classes := set(map(type, cells))) == {torch.Tensor} and is_ragged:
            lone_rows.add(key)
            continue
        if any(getattr(cls, "_is_non_tensor", False) for cls in classes):
            cells = list(map(_unwrapped, cells))  # noqa: PLW2901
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
    path, (role, fill, _) = join_path(place.path, key), marking
    if role is None and type(place.marking.role) is Rows:
        role = place.marking.role  # it keeps mappings as cells, however deep they sit
    present = [cell for cell in cells if cell is not None and cell is not _MISSING]
    is_plain = role is None or type(role) is Rows
    is_joined = isinstance(role, (Packed, Padded, Ragged))
    wanted, given = Wanted.of(declared), [None if cell is _MISSING else cell for cell in cells]
    if wanted and not is_joined and (role is None or role.per_row) and wanted.holds_objects(given, fill):
        return list(map(wanted.of_cells, _as_lists(cells, fill, path)))
    is_record = bool(declared and is_typeddict(declared.record))
    keeps_cells = fill and (fill.value is None or (isinstance(fill.value, Mapping) and not is_record))
    is_list = is_plain and bool((declared and declared.is_list) or keeps_cells)
    if not is_list and (present or (fill and is_record)) and all(isinstance(c, Mapping) for c in present):
        is_named_inside = paths.name_inside(path, path) or paths.match_inside(
            next(iter(present), {}), path, path
        )
        if role is None or (not is_plain and role.reaches_into_mappings()) or is_named_inside:
            if not (fill or (role and not role.per_row)):
                _require_present(cells, path, (None, _MISSING))
            inside = Place(path, path, place.depth + 1, Marking(role, fill), place.nesting.of_field(declared))
            return _lift_rows([cell if isinstance(cell, Mapping) else {} for cell in cells], paths, inside)[0]
    if role is not None and not role.per_row:
        return given
    filler = fill and fill.value
    if is_list or not (wanted or is_joined or any(isinstance(cell, _ARRAYS) for cell in [*present, filler])):
        return _as_lists(cells, fill, path)
    cells = given
    if wanted or is_joined:
        cells = _with_shaped_empties(
            given, as_arrays(given, wanted or Wanted(), path, fill if is_plain else None)
        )
    elif isinstance(filler, _ARRAYS):
        cells = as_arrays([*cells, filler], Wanted(), path)[:-1] if present else [filler] * len(cells)
    for index, cell in enumerate(cells):
        if isinstance(cell, torch.Tensor) and not layout.is_dense(cell):
            found = show(cell) if cell.is_nested else f"a {cell.layout} tensor"
            fix = "make it dense, or annotate the field as a list"
            raise ContractError("is not dense", "type", path=path, shard=index, found=found, fix=fix)
    is_packed = isinstance(role, Packed)
    axis = role.row_axis if role else 0
    where = (*[slice(None)] * axis, None) if axis >= 0 else (..., None, *[slice(None)] * (-axis - 1))
    return [_lifted(cell, is_packed, where) for cell in cells]


def _with_shaped_empties(given: list[Any], arrays: list[Any]) -> list[Any]:
    """`[]` can't show the axes after its first, so it gets those of another row."""
    if arrays is given:  # all were arrays already
        return arrays
    rest = next((array.shape[1:] for array in arrays if array is not None and array.ndim > 1), ())
    pairs = zip(given, arrays, strict=True)
    return [array.reshape(0, *rest) if is_empty_list(cell) else array for cell, array in pairs]


def _as_lists(cells: list[Any], fill: Fill | None, path: str) -> list[Any]:
    if fill is None:
        if any(cell is _MISSING for cell in cells):
            _require_present(cells, path, (_MISSING,))
        return [[cell] for cell in cells]
    return [fill_cells(fill, 1) if cell is None or cell is _MISSING else [cell] for cell in cells]


def _lifted(cell: Any, is_packed: bool, where: Any) -> Any:
    if isinstance(cell, _ARRAYS):
        return cell if is_packed else cell[where] if cell.ndim >= len(where) - 1 else cell
    return None if cell is None else [cell]  # a list beside arrays, which the join reports


def _ordered_keys(rows: Sequence[Mapping[Any, Any]]) -> list[Any]:
    """The rows' own order where they agree on one, else sorted: the order of the rows must not matter."""
    orders = {tuple(row.keys()) for row in rows}
    return list(*orders) if len(orders) == 1 else sorted(set(itertools.chain(*orders)), key=repr)


def _require_present(cells: list[Any], path: str, absent: tuple[Any, ...]) -> None:
    lacks = [any(cell is nothing for nothing in absent) for cell in cells]
    if any(lacks):
        holder = lacks.index(False)
        raise absence_error(path, holder, cells[holder], lacks.index(True), [1] * len(cells))


def _cutter(role: Packed, markings: dict[Any, Marking]) -> str | None:
    marked = [name for name, marking in markings.items() if isinstance(marking.role, Offsets)]
    name = role.offsets or role.lengths or (marked[0] if len(marked) == 1 else None)
    return name if isinstance(name, str) else None


def _add_cuts(
    columns: dict[Any, list[Any]],
    key: Any,
    role: Packed,
    markings: dict[Any, Marking],
    declared: Mapping[str, Declared],
) -> None:
    """Rows do not carry the offsets or lengths that cut a packed field: they follow from the rows' sizes."""
    if (name := _cutter(role, markings)) and name not in columns:
        sizes = [leading_size(cell) or 0 for cell in columns[key]]
        cuts = [[size] if role.lengths else [0, size] for size in sizes]
        columns[name] = as_arrays(cuts, Wanted.of(declared.get(name)) or Wanted(), name)
