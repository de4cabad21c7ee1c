"""Build the result of an operation from a checked tree, in the containers that came in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ..errors import ContractError
from ..markers.column import Column, Pending
from ..markers.reduced import ReducedColumn
from ..markers.row_ids import RowIdsColumn
from .counting import count_rows
from .node import Node
from .plan import Plan, Selection


def join(root: Node) -> Any:
    """One batch of all the shards' rows."""
    plan = Plan()
    pending = _join(root, plan)
    plan.run()
    return pending()


def take(root: Node, selections: Sequence[Selection]) -> list[Any]:
    """One batch for each selection of the one shard's rows."""
    plan = Plan()
    pending = [_take(root, selection, plan) for selection in selections]
    plan.run()
    return [result() for result in pending]


def _join(node: Node, plan: Plan) -> Pending:
    present = [shard for shard, batch in enumerate(node.batches) if batch is not None]
    with_rows = [shard for shard in present if node.rows[shard]]
    if any(node.rows) and not with_rows and not _holds_data(node):
        return lambda: None
    shards = with_rows or present
    if node.own_concat is not None:
        batches = [node.batches[shard] for shard in shards]
        return lambda: _reopened(node.own_concat(batches), node, sum(node.rows), "concat").first
    return assemble(node, shards, sum(node.rows), lambda n: _join(n, plan), lambda column: column.join(plan))


def _take(node: Node, selection: Selection, plan: Plan) -> Pending:
    rows = len(selection.indices)
    own_select = node.own_method("select")
    if own_select is not None:
        return lambda: _take_by_own_method(node, own_select, selection)
    if node.holds_tracks:
        for track in node.children.values():
            if isinstance(track, Node) and track.rows != node.rows:
                raise ContractError(
                    f"has {track.rows[0]} rows and its batch {node.rows[0]}: one index cannot serve both",
                    path=track.path,
                    expected=node.rows[0],
                    found=track.rows[0],
                    fix="select or split each track by itself",
                )
    return assemble(node, [0], rows, lambda n: _take(n, selection, plan), lambda c: c.take(selection, plan))


def assemble(
    node: Node,
    shards: list[int],
    rows: int,
    of_node: Callable[[Node], Pending],
    of_column: Callable[[Column], Pending],
) -> Pending:
    """`shards` are those whose keys are kept even where they hold nothing."""
    fields: dict[Hashable, Pending] = {}
    unrowed = set()
    for key, child in node.children.items():
        if isinstance(child, Column) and child.live:
            fields[key] = of_column(child)
        elif any(key in node.opened[shard].fields for shard in shards) or _holds_data(child):
            fields[key] = of_node(child) if isinstance(child, Node) else functools.partial(child.absent, rows)
        role = child.place.marking.role if isinstance(child, Node) else child
        if role is not None and not role.per_row:
            unrowed.add(key)
    context = node.opened[shards[0]].context
    return lambda: node.container.rebuild(
        {key: value() for key, value in fields.items()}, context, rows, unrowed
    )


def _holds_data(child: Node | Column) -> bool:
    return isinstance(child, Node) and any(column.live for column in child.columns())


def _take_by_own_method(node: Node, select: Callable[..., Any], selection: Selection) -> Any:
    """The class's own selection, with the fresh ids and the shares of totals that it knows nothing of."""
    rows = len(selection.indices)
    result = _reopened(select(node.first, torch.from_numpy(selection.indices)), node, rows, "select")
    ours = {
        column.path: column
        for column in node.columns()
        if column.live
        and column.rows == node.rows
        and (
            selection.repeats
            if isinstance(column, RowIdsColumn)
            else isinstance(column, ReducedColumn) and not selection.keeps_totals
        )
    }
    plan = Plan()

    def of_column(column: Column) -> Pending:
        return ours[column.path].take(selection, plan) if column.path in ours else lambda: column.values[0]

    return _rebuilt(result, of_column)() if ours else result.first


def _rebuilt(node: Node, of_column: Callable[[Column], Pending]) -> Pending:
    return assemble(node, [0], node.rows[0], functools.partial(_rebuilt, of_column=of_column), of_column)


def _reopened(result: Any, node: Node, rows: int, method: str) -> Node:
    """What a class's own method returned, held to the type that went in and to the row count."""
    name = f"{type(node.first).__name__}.{method}"
    if not isinstance(result, type(node.first)):
        raise ContractError(f"{name} returned a {type(result).__name__}", path=node.path)
    reopened = Node([result], node.container, node.rules, node.place)
    try:
        count_rows(reopened)
    except ContractError as error:
        error.problem, error.shard = f"{error.problem} (in the result of {name})", None
        raise
    has_tracks = any(inner.holds_tracks for inner in reopened.nodes())
    if reopened.rows[0] != rows and any(c.per_row and c.live for c in node.columns()) and not has_tracks:
        problem = f"{name} returned {reopened.rows[0]} rows"
        raise ContractError(problem, path=node.path, expected=rows, found=reopened.rows[0])
    return reopened
