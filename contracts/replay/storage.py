"""The rows of a buffer, kept field by field, and held to the contract of the first batch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...triton_kernels.copies import Ints
from ..batch.assemble import assemble, join, take
from ..batch.node import Node, open_root
from ..batch.plan import Plan, Selection
from ..batch.rules import Rules
from ..batch.tree import check_each, parse_one
from ..errors import ContractError
from ..markers.column import Column, Pending
from ..markers.reduced import Reduced, ReducedColumn
from ..markers.row_ids import RowIdsColumn
from .copying import copied_shared, unshared
from .stores import Store, store_for

Keys = tuple[Hashable, ...]
_Source = Callable[[Node | Column, Plan], Pending | None]


def _is_reduced(child: Node | Column) -> bool:
    return isinstance(child, ReducedColumn) or (
        isinstance(child, Node) and isinstance(child.place.marking.role, Reduced)
    )


def _parse(shards: Sequence[Any], rules: Rules, *, from_buffer: bool) -> Node:
    """Like `parse`, but Reduced fields are dropped here, and so need not agree."""
    root = open_root(shards, rules)
    kept = [column for column in root.columns() if not _is_reduced(column)]
    # A schema may require the Reduced fields that a buffer's own batches lack.
    check_each(root, annotations=not from_buffer or len(kept) == len(root.columns()))
    for column in kept:
        column.compare()
    return root


def _stored_parts(node: Node, keys: Keys = ()) -> Iterator[tuple[Keys, Node | Column]]:
    """The parts of a batch that have a store."""
    if node.own_concat is not None:
        yield keys, node
        # Stored again, only so that repeated ids are refused.
        yield from (((*keys, c.path), c) for c in node.columns() if isinstance(c, RowIdsColumn) and c.live)
        return
    for key, child in node.children.items():
        if isinstance(child, Column):
            if child.per_row and child.live:
                yield (*keys, key), child
        elif child.rows[0] != node.rows[0]:
            problem = f"has {child.rows[0]} rows where the batch has {node.rows[0]}"
            raise ContractError(problem, path=child.path, fix="give each track a buffer of its own")
        elif not _is_reduced(child):
            yield from _stored_parts(child, (*keys, key))


def _pending(part: Any, rows: int, source: _Source, plan: Plan) -> Pending:
    if _is_reduced(part):
        return lambda: None
    if isinstance(part, Column) and not part.per_row:
        return lambda: copied_shared(part.values[0])
    of_child = functools.partial(_pending, rows=rows, source=source, plan=plan)
    return source(part, plan) or assemble(part, [0], rows, of_child, of_child)


def _build(root: Node, rows: int, source: _Source) -> Any:
    """A batch laid out like `root`, with None for Reduced fields. `source` gives the per-row parts."""
    plan = Plan()
    pending = _pending(root, rows, source, plan)
    plan.run()
    return pending()


def _select(root: Node, indices: Ints) -> Any:
    """A copy of these rows."""
    selection = Selection(indices)

    def source(part: Node | Column, plan: Plan) -> Pending | None:
        if isinstance(part, Column):
            taken = part.take(selection, plan)
            return lambda: unshared(taken(), part)
        return (lambda: unshared(take(part, [selection])[0], part)) if part.own_method("select") else None

    return _build(root, len(indices), source)


class Storage:
    """`model` is a row of the first batch. It shows the layout and shared values, and is never sampled."""

    def __init__(self, first: Node, capacity: int) -> None:
        self.capacity, self.rules, self.count = capacity, first.rules, 0
        self.model = _parse([_select(first, np.zeros(1, dtype=np.int64))], self.rules, from_buffer=True)
        self.stores = {keys: store_for(part, capacity) for keys, part in _stored_parts(self.model)}
        self._by_model: dict[Node | Column, Store] = {store.model: store for store in self.stores.values()}

    def kinds(self) -> dict[str, str]:
        shared = {
            c.path: "shared" for c in self.model.columns() if c.live and not c.per_row and not _is_reduced(c)
        }
        return shared | {store.model.path: store.kind for store in self.stores.values()}

    def check(self, batch: Any, *, from_buffer: bool) -> Node:
        """The batch as shard 0, with the model beside it to fill what it may lack."""
        try:
            return _parse([batch, self.model.first], self.rules, from_buffer=from_buffer)
        except ContractError as error:
            fault = error
        # Tell it in the order that it happened.
        if not from_buffer:
            parse_one(batch, self.rules)
        try:
            _parse([self.model.first, batch], self.rules, from_buffer=from_buffer)
        except ContractError as error:
            fault = error
            fault.problem += "; shard 0 is the buffer's first batch, and shard 1 is the new one"
        raise fault

    def read(self, slots: Ints) -> Any:
        """The rows in these slots, in the container that was added."""
        if not any(isinstance(part, Node) for part in self._by_model):
            return self._read(slots)
        # A class's own concat knows nothing of repeated rows.
        distinct, positions = np.unique(slots, return_inverse=True)
        return _select(_parse([self._read(distinct)], self.rules, from_buffer=True), positions)

    def _read(self, slots: Ints) -> Any:
        selection, stores = Selection(slots), self._by_model
        return _build(
            self.model,
            len(slots),
            lambda part, plan: stores[part].get(selection, plan) if part in stores else None,
        )

    def batches(self) -> Iterator[Any]:
        """Every row in the order of the slots, in as few batches as will keep each row as it is."""
        labels = [groups for store in self.stores.values() if (groups := store.groups(self.count))]
        runs = itertools.groupby(zip(*labels, strict=True))
        sizes = [len(list(run)) for _, run in runs] if labels else [self.count]
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            if start < stop:
                yield self._read(np.arange(start, stop))


class Addition:
    """A batch that has been checked and copied. Nothing changes until `commit`."""

    @torch.no_grad()
    def __init__(
        self,
        storage: Storage | None,
        batch: Any,
        start: int,
        *,
        capacity: int,
        rules: Rules,
        from_buffer: bool = False,
    ) -> None:
        self._storage, self._start = storage, start
        self._cuts: list[tuple[Store, Any]] = []
        if storage is None:
            root = _parse([batch], rules, from_buffer=True) if from_buffer else parse_one(batch, rules)
        else:
            root = storage.check(batch, from_buffer=from_buffer)
        self.rows = root.rows[0]
        if not self.rows:
            _refuse_a_lone_row(root)
            return
        if self.rows > capacity:
            problem, fix = "the batch has more rows than the buffer has slots", "add a part of it"
            raise ContractError(problem, expected=f"at most {capacity}", found=self.rows, fix=fix)
        parts = dict(_stored_parts(root))
        if storage is None or parts.keys() != storage.stores.keys():
            self._storage = storage = _storage_for(root, storage, capacity)
            parts = dict(_stored_parts(storage.check(batch, from_buffer=from_buffer)))
        slots = np.arange(start, start + self.rows) % capacity
        self._cuts = [(store, store.cut(parts[keys], slots)) for keys, store in storage.stores.items()]

    @torch.no_grad()
    def commit(self) -> Storage | None:
        if storage := self._storage:
            for store, rows in self._cuts:
                store.put(self._start, rows)
            storage.count = min(storage.count + self.rows, storage.capacity)
        return storage


def _refuse_a_lone_row(root: Node) -> None:
    """A transition given as scalars counts as a batch of no rows, and would be dropped without a word."""
    columns = root.columns()
    if columns and root.opened[0].rows is None and not any(column.per_row for column in columns):
        raise ContractError(
            "the batch has no per-row field, so there is nothing to store",
            expected="a tensor, array or list with an entry for each row",
            found=f"only shared values, such as {columns[0].path}",
            fix="collate([row]) makes a batch of one row",
        )


def _storage_for(root: Node, old: Storage | None, capacity: int) -> Storage:
    """Storage for the first batch, or for the first with a Fill field, which the old rows then get too."""
    if old is None:
        return Storage(root, capacity)
    new = Storage(_parse([join(root)], old.rules, from_buffer=True), capacity)
    for batch in old.batches():
        Addition(new, batch, new.count, capacity=capacity, rules=old.rules, from_buffer=True).commit()
    return new
