"""Build the result of an operation from a checked tree, in the containers that came in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ..errors import ContractError
from ..markers.column import Column, Pending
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
    if any(node.rows) and not with_rows and not any(column.live for column in node.columns()):
        return lambda: None
    shards = with_rows or present
    if node.own_concat is not None:
        return lambda: _of_same_type(node.own_concat([node.batches[shard] for shard in shards]), node)
    return assemble(node, shards, sum(node.rows), lambda n: _join(n, plan), lambda column: column.join(plan))


def _take(node: Node, selection: Selection, plan: Plan) -> Pending:
    rows = len(selection.indices)
    own_select = node.own_method("select")
    if own_select is not None:
        return lambda: _of_same_type(own_select(node.first, torch.from_numpy(selection.indices)), node)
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


def _of_same_type(result: Any, node: Node) -> Any:
    """What a class's own method returned, held to the type that went in."""
    if not isinstance(result, type(node.first)):
        problem = f"a method of {type(node.first).__name__} returned a {type(result).__name__}"
        raise ContractError(problem, path=node.path)
    return result
