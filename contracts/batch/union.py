"""Put the fields of two batches of the same rows into one."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ..base.eager import eager
from ..base.errors import ContractError, faults_of
from ..base.offsets import prefetch
from ..base.plan import Plan
from ..base.selections import Picks, Ranges
from ..columns.column import Column
from ..columns.ragged import RaggedColumn
from ..columns.row_ids import RowIdsColumn
from ..columns.undeclared import DerivedColumn
from ..containers.data_proto import DataProtoContainer
from ..containers.derived import RECOMPUTE
from ..containers.kinds import ARRAY, ATOM, NOTHING, TENSOR
from ..values import show
from .assemble import take
from .common_fields import Common, Postponed, require_equal, settle
from .node import Node, open_root
from .recipe import Recipe
from .rules import CACHE, FieldMarkers, Rules
from .tree import check_each, device_offsets, parse_one

Batch = TypeVar("Batch")


@eager
def union(a: Batch, b: Batch, *, schema: type | None = None, fields: FieldMarkers | None = None) -> Batch:
    """The fields of both batches, with the rows in the order of `a`. It shares their tensors and cells.

    Rows are matched by their RowIds where both have them, else by position. A field of both must be equal.
    """
    rules = Rules(schema, fields)
    rules.takes_rows = True
    left, right = _opened((a, b), rules)
    if (left.first is a) != (right.first is b):
        problem = f"`{'b' if left.first is a else 'a'}` is a lone array, which has no name to stand under"
        raise ContractError(problem, "container", shard=int(left.first is a), fix="put it in a batch")
    result = _united_rows(left, right, work := _Work(Plan(), []))
    settle(work.postponed)
    united: Batch = result if left.first is a else result[""]
    # What is declared may tie a field of one batch to a field of the other.
    if schema is not None or fields is not None or _has_declarations(left) or _has_declarations(right):
        parse_one(united, rules)
    return united


class _Work(NamedTuple):
    plan: Plan
    postponed: list[Postponed]


def _opened(batches: tuple[Any, Any], rules: Rules) -> list[Node]:
    """Check each by itself. Annotations and value rules wait for the result, which has all the fields."""
    roots: list[Node] = []
    try:
        for shard, batch in enumerate(batches):  # noqa: B007
            roots.append(open_root([batch], rules))
        offsets = device_offsets([*roots[0].nodes(), *roots[1].nodes()])
        with prefetch(offsets) if offsets else contextlib.nullcontext():
            for shard, root in enumerate(roots):  # noqa: B007
                check_each(root, annotations=False, values=False)
    except ContractError as error:
        for fault in faults_of(error):
            fault.shard = shard
        raise
    return roots


def _has_declarations(node: Node) -> bool:
    recipe = node.recipe
    if recipe.annotated or recipe.ruled or recipe.ragged_items or recipe.container.is_positional:
        return True
    return bool(node.nested) and any(map(_has_declarations, node.nested.values()))


def _united_rows(left: Node, right: Node, work: _Work) -> Any:
    """The union of two batches, or of two tracks."""
    if (ours := _ids(left)) and (theirs := _ids(right)) and (order := _matched(ours, theirs)) is not None:
        [batch], place = take(right, Picks(order, len(order))), right.recipe.place
        right = Node([batch], right.rules, place if place.depth else None)
        check_each(right, annotations=False, values=False)
    rows, others = left.rows[0], right.rows[0]
    if rows != others and _counts_rows(left) and _counts_rows(right):
        problem = f"`b` has {others} rows, but `a` has {rows}"
        raise ContractError(problem, "rows", path=right.path, shard=1, expected=rows, found=others)
    return _united(left, right, max(rows, others), work)


def _counts_rows(node: Node) -> bool:
    """A batch of shared values alone fits any rows, and so does one of tracks."""
    if node.recipe.holds_tracks:
        return False
    has_rows = any(column.per_row and node.live[column.index] for column in node.recipe.columns)
    return has_rows or node.claimed_rows[0] is not None or any(map(_counts_rows, node.nested.values()))


def _ids(node: Node) -> dict[str, Any]:
    """The row ids of each field that has them, by its path. A track's ids are its own."""
    ids = {}
    for column in node.recipe.checked:
        if isinstance(column, RowIdsColumn) and node.live[column.index]:
            ids[column.path] = column.ids(node, 0)
    for inner in () if node.recipe.holds_tracks else node.nested.values():
        ids.update(_ids(inner))
    return ids


def _matched(ours: dict[str, Any], theirs: dict[str, Any]) -> Any:
    """For each row of `a`, the row of `b` that has its id. None if that is the same row throughout."""
    path = next((path for path in ours if path in theirs), None)
    if path is None and len(ours) + len(theirs) > 2:
        problem = f"`a` has the row ids {', '.join(ours)} and `b` has {', '.join(theirs)}: which go together?"
        raise ContractError(problem, "ids", fix="give the ids that match one name in both")
    path, other_path = (path, path) if path is not None else (*ours, *theirs)
    ids, other_ids = list(ours[path]), list(theirs[other_path])
    if ids == other_ids:
        return None
    rows = dict(zip(other_ids, range(len(other_ids)), strict=True))
    order = list(map(rows.get, ids))
    if None in order:
        shard, row, holder, lacker = 0, order.index(None), "a", "b"
    elif len(order) < len(rows):
        shard, row, holder, lacker = 1, min(set(rows.values()).difference(order)), "b", "a"
    else:
        return np.array(order, np.int64)
    raise ContractError(
        f"row id {(ids, other_ids)[shard][row]!r} is in `{holder}`, but not in `{lacker}`",
        "ids",
        path=f"{(path, other_path)[shard]}[{row}]",
        shard=shard,
        row=row,
        expected="the same ids in both, in any order",
        found=f"{len(ids)} ids in `a`, {len(rows)} in `b`, {len(order) - order.count(None)} in both",
    )


class _Merger:
    """How the fields of two recipes make one container: all of the left one's, then those that it lacks."""

    def __init__(self, left: Recipe, right: Recipe) -> None:
        ours, theirs = (dict(zip(recipe.keys, recipe.parts, strict=True)) for recipe in (left, right))
        keys = list(ours | theirs)
        self.added = [theirs[key].index for key in keys[len(ours) :]]
        # The fields that take more than handing on a value, each with its place among the keys.
        self.tasks: list[tuple[int, Any, Any]] = [
            (place, ours.get(key), theirs.get(key))
            for place, key in enumerate(keys)
            if (key in ours and key in theirs) or not _is_plain(ours.get(key) or theirs[key])
        ]
        parts = [part for part in (*left.parts, *right.parts) if part.field.kinds != (NOTHING,)]
        rowed = {part.field.key for part in parts if part.per_row}
        self.build = left.container.builder(keys, (left.unrowed | right.unrowed) - rowed)


def _is_plain(part: Column) -> bool:
    is_special = isinstance(part, (RaggedColumn, DerivedColumn)) or part.field.marker.row_axis
    return part.kind in (TENSOR, ARRAY, ATOM) and not is_special


def _united(left: Node, right: Node, rows: int, work: _Work) -> Any:
    """One container. For one that only one batch has, both nodes are the same."""
    key = _Merger, left.recipe, right.recipe
    _require_same_container(left, right)
    if (merger := CACHE.get(key)) is None:
        merger = _Merger(left.recipe, right.recipe)
        if left.recipe.is_cached and right.recipe.is_cached:
            CACHE.put(key, merger, len(left.values) + len(right.values))
    leaves = [value for (value,) in (*left.values, *map(right.values.__getitem__, merger.added))]
    for place, ours, theirs in merger.tasks:
        if ours and theirs and left is not right and left.live[ours.index] and right.live[theirs.index]:
            leaves[place] = _of_both(left, ours, right, theirs, rows, work)
        elif ours and (left.live[ours.index] or not (theirs and right.live[theirs.index])):
            leaves[place] = _of_one(left, ours, rows, work)
        else:
            leaves[place] = _of_one(right, theirs, rows, work)
    return merger.build(leaves, left.contexts[0], rows)


def _of_one(node: Node, part: Column, rows: int, work: _Work) -> Any:
    if inner := node.nested.get(part.index):
        return _united(inner, inner, inner.rows[0] if node.recipe.holds_tracks else rows, work)
    if isinstance(part, RaggedColumn) and node.live[part.index]:
        # The plan gives one offsets tensor to all jagged fields of equal lengths.
        return work.plan.finish(part.take(node, Ranges([rows], copy=False), work.plan))[0]
    if _is_derived(node, part):
        return RECOMPUTE
    [value] = (
        node.given.get(part.index, node.values[part.index]) if node.recipe.forms else node.values[part.index]
    )
    return value.copy() if type(value) is list else value


def _of_both(left: Node, ours: Column, right: Node, theirs: Column, rows: int, work: _Work) -> Any:
    inner, other = left.nested.get(ours.index), right.nested.get(theirs.index)
    if inner and other:
        return (
            _united_rows(inner, other, work)
            if left.recipe.holds_tracks
            else _united(inner, other, rows, work)
        )
    if inner or other or ours.per_row != theirs.per_row:
        expected, found = show(left.values[ours.index][0]), show(right.values[theirs.index][0])
        problem = "is not the same kind of field in `a` and `b`"
        raise ContractError(problem, "type", path=ours.path, shard=1, expected=expected, found=found)
    if not (_is_derived(left, ours) and _is_derived(right, theirs)):
        require_equal(Common(left, ours, right, theirs), work.postponed)
    return _of_one(left, ours, rows, work)


def _is_derived(node: Node, part: Column) -> bool:
    return isinstance(part, DerivedColumn) and part.is_derived(node)


def _require_same_container(left: Node, right: Node) -> None:
    container, a, b = left.recipe.container, left.first, right.first
    if type(a) is not type(b):
        expected, found = container.type_name(a), right.recipe.container.type_name(b)
        if container is not right.recipe.container or expected != found:
            problem = f"is a {found} in `b`, but a {expected} in `a`"
            raise ContractError(problem, "container", path=left.path, shard=1, expected=expected, found=found)
    if not container.keeps_rows_first:
        return
    # A TensorDict promises that all its tensors have its batch size and, if it has one, its device.
    a, b = (a.batch, b.batch) if isinstance(container, DataProtoContainer) else (a, b)
    if a is None or b is None:
        return
    if len(size := a.batch_size) > 1 and size != b.batch_size:
        problem, sizes = "the batch sizes of `a` and `b` differ", (tuple(size), tuple(b.batch_size))
        raise ContractError(problem, "shape", path=left.path, shard=1, expected=sizes[0], found=sizes[1])
    if (device := a.device) is not None and device != b.device:
        for column in right.recipe.columns:
            value = right.values[column.index][0]
            if column.per_row and isinstance(value, torch.Tensor) and value.device != device:
                problem, fix = (
                    f"is on {value.device}, but `a` keeps its tensors on {device}",
                    "move `b` first",
                )
                raise column.error(
                    problem, "device", 1, expected=str(device), found=str(value.device), fix=fix
                )
