"""Build the result of an operation from a checked tree, in the containers that came in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import torch

from ..base.errors import ContractError, call_theirs
from ..base.plan import Output, Plan, ready, then
from ..base.selections import Selection
from ..columns.column import Column
from ..containers.container import Builder
from .counting import count_rows
from .node import Node


def join(root: Node) -> Any:
    """One batch of all the shards' rows."""
    plan = Plan()
    return plan.finish(_join(root, plan))[0]


def take(root: Node, selection: Selection) -> list[Any]:
    """One batch for each part of a selection of the one shard's rows."""
    plan = Plan()
    plan.gives_views = not selection.copy
    return plan.finish(_take(root, selection, plan))


def _join(node: Node, plan: Plan) -> Output:
    shards: Sequence[int] = range(len(node.rows))
    if None in node.structures or 0 in node.rows:
        shards = _giving_shards(node)
    if not shards:
        return [None]
    if node.own_concat is not None:
        return plan.later(functools.partial(_join_by_own_method, node, shards))
    outputs = node.recipe.block.join(node, plan)
    for part in node.recipe.others:
        inner = node.nested.get(part.index)
        outputs.append(_join(inner, plan) if inner else node.live[part.index] and part.join(node, plan))
    return assemble(node, outputs, shards, [sum(node.rows)], plan)


def _giving_shards(node: Node) -> list[int]:
    """The shards that have this container and some rows. Those of zero rows count only if it holds data."""
    present = [shard for shard, batch in enumerate(node.batches) if batch is not None]
    with_rows = [shard for shard in present if node.rows[shard]]
    return with_rows or (present if not any(node.rows) or any(node.live_columns()) else [])


def _take(node: Node, selection: Selection, plan: Plan) -> Output:
    if node.kind.selects_itself and (own_select := node.own_select()):
        return plan.later(functools.partial(_take_by_own_method, node, own_select, selection))
    if node.recipe.holds_tracks:
        _require_even_tracks(node)
    outputs = node.recipe.block.take(node, selection, plan)
    for part in node.recipe.others:
        inner = node.nested.get(part.index)
        outputs.append(
            _take(inner, selection, plan)
            if inner
            else node.live[part.index] and part.take(node, selection, plan)
        )
    return assemble(node, outputs, (0,), selection.sizes, plan)


def _require_even_tracks(node: Node) -> None:
    for track in node.nested.values():
        if track.rows != node.rows:
            raise ContractError(
                f"has {track.rows[0]} rows and its batch {node.rows[0]}: one index cannot serve both",
                "rows",
                path=track.path,
                expected=node.rows[0],
                found=track.rows[0],
                fix="select or split each track by itself",
            )


def assemble(node: Node, results: list[Any], shards: Sequence[int], sizes: list[int], plan: Plan) -> Output:
    """A container like the node's for each size. `results` are the block's, then the others'.

    A column that no shard has gives an empty one. The keys of `shards` are kept even where they hold nothing.
    """
    recipe = node.recipe
    outputs: list[Any] = []
    for place in recipe.order:
        outputs.append(results[place] or _absent(node, recipe.parts[len(outputs)], sizes))
    for form in recipe.forms:
        close = functools.partial(_closed, form, node.given[form.index], plan.gives_views)
        outputs[form.index] = then(outputs[form.index], close)
    build = recipe.build
    if len(shards) < len(node.rows):
        build, outputs = _without_stray_keys(node, shards, outputs)
    if plan.waits:
        return functools.partial(_built_when_ready, build, outputs, node.contexts[shards[0]], sizes)
    return _built(build, outputs, node.contexts[shards[0]], sizes)


def _absent(node: Node, part: Column, sizes: list[int]) -> list[Any]:
    return [part.absent(node, rows) for rows in sizes]


def _without_stray_keys(node: Node, shards: Sequence[int], outputs: list[Any]) -> tuple[Builder, list[Any]]:
    """Leave out the keys that hold nothing, and that only shards of zero rows have."""
    recipe = node.recipe
    own = {key for shard in shards for key in recipe.container.keys(node.structures[shard])}
    kept = [part for part in recipe.parts if part.field.key in own or _holds_data(node, part)]
    keys = [part.field.key for part in kept]
    build = recipe.container.builder(keys, recipe.unrowed.intersection(keys))
    return build, [outputs[part.index] for part in kept]


def _closed(form: Any, given: Sequence[Any], is_view: bool, results: Sequence[Any]) -> list[Any]:
    return [form.closed(result, given, is_view) for result in results]


def _built(build: Builder, outputs: list[Any], context: Any, sizes: list[int]) -> list[Any]:
    if len(sizes) == 1:
        return [build([value for (value,) in outputs], context, sizes[0])]
    return list(map(build, zip(*outputs) if outputs else repeat(()), repeat(context), sizes))


def _built_when_ready(build: Builder, outputs: list[Any], context: Any, sizes: list[int]) -> list[Any]:
    return _built(build, list(map(ready, outputs)), context, sizes)


def _holds_data(node: Node, part: Column) -> bool:
    return (
        any(node.nested[part.index].live_columns())
        if part.index in node.nested
        else bool(node.live[part.index])
    )


def rebuilt(
    node: Node, rows: int, source: Callable[[Node, Column | None], Output | None], plan: Plan
) -> Output:
    """One batch like the node's. `source` gives each column, and may give a whole node, for None."""
    if whole := source(node, None):
        return whole
    outputs = [
        rebuilt(node.nested[part.index], rows, source, plan)
        if part.index in node.nested
        else node.live[part.index] and source(node, part)
        for part in (*node.recipe.block.columns, *node.recipe.others)
    ]
    return assemble(node, outputs, [0], [rows], plan)


def _join_by_own_method(node: Node, shards: Sequence[int]) -> list[Any]:
    batches = [node.batches[shard] for shard in shards]
    return [_own_result(node, sum(node.rows), "concat", node.own_concat, batches).first]


def _take_by_own_method(node: Node, select: Callable[..., Any], selection: Selection) -> list[Any]:
    """The class's own selection, with the fresh ids and the shares of totals that it knows nothing of."""
    results, plan = [], Plan()
    columns = [(at, column) for at, column in node.live_columns() if at.rows == node.rows]
    taken = functools.cache(lambda at, column: plan.finish(column.take(at, selection, plan)))
    for part, indices in enumerate(selection.positions()):
        result = _own_result(node, len(indices), "select", select, node.first, torch.from_numpy(indices))
        ours = {
            column.path: taken(at, column)[part]
            for at, column in columns
            if column.amends(at, selection, part)
        }
        source = functools.partial(_amended, ours)
        results += plan.finish(rebuilt(result, len(indices), source, plan)) if ours else [result.first]
    return results


def _amended(ours: dict[str, Any], at: Node, column: Column | None) -> Output | None:
    return [ours.get(column.path, at.values[column.index][0])] if column else None


def _own_result(node: Node, rows: int, method: str, function: Callable[..., Any], *arguments: Any) -> Node:
    """What a class's own method returns, held to the type that went in and to the row count."""
    name, place = f"{type(node.first).__name__}.{method}", node.recipe.place
    result = call_theirs(name, "container", node.path, function, *arguments)
    if not isinstance(result, type(node.first)):
        raise ContractError(f"{name} returned a {type(result).__name__}", "container", path=node.path)
    reopened = Node([result], node.rules, place if place.depth else None)
    try:
        count_rows(reopened)
    except ContractError as error:
        error.problem, error.shard = f"{error.problem} (in the result of {name})", None
        raise
    has_tracks = any(inner.recipe.holds_tracks for inner in reopened.nodes())
    if (
        reopened.rows[0] != rows
        and any(column.per_row for _, column in node.live_columns())
        and not has_tracks
    ):
        problem = f"{name} returned {reopened.rows[0]} rows"
        raise ContractError(problem, "rows", path=node.path, expected=rows, found=reopened.rows[0])
    return reopened
