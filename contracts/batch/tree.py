"""Shards, parsed into a tree of nodes and columns, and checked.

Every operation starts with `parse`. The tree is by column, so the cost of looking up a field's marker is
paid once, however many shards there are.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..containers import container_for
from ..containers.tuples import Unfused
from ..errors import ContractError, check_all, faults_of
from ..hints.records import fields_of
from ..hints.scope import Array, Scope
from ..markers.column import Column, absence_error
from ..markers.offsets import OffsetsColumn
from ..markers.row_ids import RowIdsColumn
from ..markers.rows import DenseColumn
from ..offsets import prefetch
from ..values import is_lazy, show
from .counting import count_rows
from .node import Node, open_root, short_key
from .rules import Rules


def parse(shards: Iterable[Any], rules: Rules) -> Node:
    """Check each shard, and that all can be joined."""
    root = open_root(as_shard_list(shards), rules)
    check_each(root)
    check_all(_compare, [part for node in root.nodes() for part in node.children.values()])
    return root


def parse_one(batch: Any, rules: Rules, shard: int | None = None) -> Node:
    """Check a single batch. `shard` is what its errors call it."""
    try:
        root = open_root([batch], rules)
        check_each(root)
    except ContractError as error:
        for fault in faults_of(error):
            fault.shard = shard
        raise
    return root


def as_shard_list(shards: Iterable[Any]) -> Sequence[Any]:
    if type(shards) is list and shards:
        return shards
    is_batch = container_for(type(shards)) and not isinstance(shards, (list, tuple))
    if is_batch or isinstance(shards, (torch.Tensor, str)) or not isinstance(shards, Iterable):
        raise ContractError(
            "expected a list of shards", found=show(shards), fix="for one shard, pass [batch]"
        )
    if not (shards := list(shards)):
        raise ContractError("there are no shards", expected="at least one, which may have zero rows", found=0)
    return shards


def device_offsets(columns: Iterable[Column]) -> list[torch.Tensor]:
    return [tensor for column in columns for tensor in column.device_offsets()]


def check_each(root: Node, *, annotations: bool = True) -> None:
    """Check every shard by itself, with at most one transfer from a device."""
    columns = [column for column in root.columns() if type(column) is not DenseColumn]
    with prefetch(device_offsets(columns)):
        count_rows(root)
        check_all(_check_column, columns)
    for node in root.nodes():
        if annotations and node.declared:
            _check_annotations(node)
        if node.container.is_positional and not (node.holds_tracks or isinstance(node.first, Unfused)):
            _require_same_ids(node)


def _check_column(column: Column) -> None:
    for shard in column.live:
        try:
            column.check(shard)
        except ContractError as error:
            error.shard = shard
            raise


def _compare(part: Node | Column) -> None:
    if isinstance(part, Column):
        part.compare()
    else:
        _compare_presence(part)


def _check_annotations(node: Node) -> None:
    """Hold arrays to their jaxtyping annotations. The checkers do more: here other hints may be loose."""
    if node.place.schema is not None and node.place.schema is node.rules.schema:
        _require_schema_keys(node, node.place.schema)
    annotated = [
        (column, column.field.declared.spec, set(column.live))
        for column in node.children.values()
        if isinstance(column, Column) and column.field.declared and column.field.declared.spec
    ]
    names = frozenset(name for _, spec, _ in annotated for name in spec.names)
    passed = set()
    for shard, opened in enumerate(node.opened):
        present = [(column, spec, column.array(shard)) for column, spec, live in annotated if shard in live]
        if (
            layouts := tuple((column, type(column.values[shard]), array) for column, _, array in present)
        ) in passed:
            continue
        scope = Scope(names, {**opened.fields, "self": node.batches[shard]})
        try:
            for column, spec, array in present:
                value = column.values[shard]
                if array is None or not (spec.allows_type(value) or is_lazy(value)):
                    raise column.error(
                        "is not of the annotated type", shard, expected=spec.text, found=show(value)
                    )
                scope.match(Array(spec, *array, column.path), is_offsets=isinstance(column, OffsetsColumn))
            # A name that only an enclosing batch or call binds is not known here.
            scope.names |= {name for _, _, expression in scope.expressions for name in expression.names}
            scope.finish()
        except ContractError as error:
            error.shard = shard
            raise
        passed.add(layouts)


def _require_schema_keys(node: Node, schema: type) -> None:
    if node.place.parent or not any(node.rows):
        return
    present = {
        short_key(key) for opened in node.opened for key, value in opened.fields.items() if value is not None
    }
    for name, declared in fields_of(schema).items():
        if name not in present and not declared.may_be_absent:
            raise ContractError(
                f"is absent, but {schema.__name__} requires it",
                path=name,
                shard=next(shard for shard, count in enumerate(node.rows) if count),
                expected=declared.resolved.text,
                found="a missing key or None",
            )


def _require_same_ids(node: Node) -> None:
    """The batches of a tuple describe the same rows."""
    first: dict[str, RowIdsColumn] = {}
    for batch in node.children.values():
        ids = (
            [c for c in batch.columns() if isinstance(c, RowIdsColumn) and c.live]
            if isinstance(batch, Node)
            else []
        )
        # A batch with several id fields is matched by their names.
        for column in ids:
            model = first.setdefault("" if len(ids) == 1 else str(column.field.key), column)
            for shard in sorted(set(column.live) & set(model.live)):
                for row, (expected, found) in enumerate(
                    zip(model.ids(shard), column.ids(shard), strict=True)
                ):
                    if expected != found:
                        raise ContractError(
                            f"row id {found!r} is not {expected!r}, as in {model.path}",
                            path=f"{column.path}[{row}]",
                            shard=shard,
                            expected=expected,
                            found=found,
                            fix="batches that are split together must have the same rows in the same order",
                        )


def _compare_presence(node: Node) -> None:
    """Report a missing nested batch as one field, not as the first field inside it."""
    parent = node.place.parent
    assert parent is not None
    lacking = [shard for shard, batch in enumerate(node.batches) if batch is None and parent.rows[shard]]
    if lacking and (needed := [c for c in node.columns() if c.live and not c.may_be_absent]):
        holder = needed[0].live[0]
        raise absence_error(node.path, holder, node.batches[holder], lacking[0], parent.rows)
