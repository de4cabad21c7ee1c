"""The rows of a buffer, kept field by field, and held to the contract of the first batch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...triton_kernels.copies import Ints
from ..base.errors import ContractError, call_theirs
from ..base.plan import Output, Plan, then
from ..base.selections import Picks, Ranges
from ..batch.assemble import join, rebuilt, take
from ..batch.claims import judge_additions
from ..batch.node import Node, open_root
from ..batch.rules import Rules
from ..batch.tree import check_each, parse_one, require_local
from ..columns.column import Column, Store
from ..columns.row_ids import RowIdsColumn
from ..columns.undeclared import DerivedColumn, UndeclaredColumn
from ..containers.derived import RECOMPUTE
from ..markers import Reduced
from ..values import object_array
from ..values.copying import copied, copied_shared, unshared
from .quick import Puts, Quick
from .rows import layout_rules
from .sizes import row_bytes

Keys = tuple[Hashable, ...]
_Source = Callable[[Node, Column | None, Plan], Output | None]


def _is_reduced(part: Column) -> bool:
    return isinstance(part.field.marker, Reduced)


def _parse(shards: Sequence[Any], rules: Rules, *, from_buffer: bool) -> Node:
    """Like `parse`, but Reduced fields are dropped here, and so need not agree. No value rule is judged."""
    root = open_root(shards, rules)
    columns = [(node, column) for node in root.nodes() for column in node.recipe.columns]
    for node in root.nodes():
        node.is_padded_later = True
    kept = [(node, column) for node, column in columns if not _is_reduced(column)]
    # A schema may require the Reduced fields that a buffer's own batches lack.
    check_each(root, annotations=not from_buffer or len(kept) == len(columns), values=False)
    for node, column in kept:
        # A checkpoint opens even if it holds an object that must now be declared.
        if not (from_buffer and isinstance(column, UndeclaredColumn)):
            column.compare(node)
    return root


def _stored_parts(node: Node, keys: Keys = ()) -> Iterator[tuple[Keys, tuple[Node, Column | None]]]:
    """The columns that have a store, and the nodes, with None, that are stored whole."""
    if node.own_concat is not None:
        yield keys, (node, None)
        # Stored again, only so that repeated ids are refused.
        yield from (
            ((*keys, c.path), (at, c)) for at, c in node.live_columns() if isinstance(c, RowIdsColumn)
        )
        return
    for key, part in zip(node.recipe.keys, node.recipe.parts, strict=True):
        if (inner := node.nested.get(part.index)) is None:
            if part.per_row and node.live[part.index]:
                yield (*keys, key), (node, part)
        elif inner.rows[0] != node.rows[0]:
            problem = f"has {inner.rows[0]} rows where the batch has {node.rows[0]}"
            raise ContractError(problem, "rows", path=part.path, fix="give each track a buffer of its own")
        elif not _is_reduced(part):
            yield from _stored_parts(inner, (*keys, key))


def _build(root: Node, rows: int, per_row: _Source) -> Any:
    """A batch laid out like `root`, with None for Reduced fields."""
    plan = Plan()

    def source(node: Node, column: Column | None) -> Output | None:
        if isinstance(column.field.marker if column else node.recipe.place.marking.role, Reduced):
            return [None]
        if isinstance(column, DerivedColumn) and column.is_derived(node):
            return [RECOMPUTE]
        if column and not column.per_row:
            return [copied_shared(node.values[column.index][0])]
        return per_row(node, column, plan)

    return plan.finish(rebuilt(root, rows, source, plan))[0]


def _select(root: Node, indices: Ints) -> Any:
    """A copy of these rows."""
    picks = Picks(indices, root.rows[0])

    def source(node: Node, column: Column | None, plan: Plan) -> Output | None:
        if column is None and not node.own_select():
            return None
        taken = column.take(node, picks, plan) if column else take(node, picks)
        return then(taken, lambda parts: [unshared(parts[0], (column or node).path)])

    return _build(root, len(indices), source)


class _BatchStore(Store):
    """A nested class with its own `concat`, as batches of one row."""

    kind = "batches"

    def __init__(self, node: Node, capacity: int) -> None:
        name, self.ring = f"{type(node.first).__name__}.concat", self.allocate(capacity)
        self.concat = functools.partial(call_theirs, name, "container", node.path, node.own_concat)

    def cut(self, at: Any, column: None, slots: Ints) -> Any:
        return unshared(object_array(take(at, Ranges([1] * len(slots)))), at.path)

    def get(self, picks: Picks, plan: Plan) -> Output:
        return [self.concat(copied(self.ring[picks.indices].tolist()))]

    def groups(self, start: int, stop: int) -> list[Hashable]:
        return list(range(start, stop))


class Storage:
    """`model` is a row of the first batch. It shows the layout and shared values, and is never sampled."""

    def __init__(self, first: Node, capacity: int) -> None:
        require_local(first, "be stored")
        self.capacity, self.rules, self.count = capacity, first.rules, 0
        self.model = _parse([_select(first, np.zeros(1, dtype=np.int64))], self.rules, from_buffer=True)
        self.stores: dict[Keys, Store] = {}
        self._by_part: dict[Node | Column, Store] = {}
        for keys, (node, column) in _stored_parts(self.model):
            store = column.store(node, capacity) if column else _BatchStore(node, capacity)
            self.stores[keys] = self._by_part[column or node] = store
        self._holds_batches = any(isinstance(part, Node) for part in self._by_part)
        self.quick = Quick(self.model, self._by_part)
        self._rules_for_rows: Rules | None = None
        # Whether the other ranks of a sharded buffer have seen the model.
        self.is_agreed = False

    def rules_for_rows(self) -> Rules:
        self._rules_for_rows = self._rules_for_rows or layout_rules(self.model, self.rules)
        return self._rules_for_rows

    def row_bytes(self, start: int, stop: int) -> Ints:
        """About how much memory each of these rows takes, its mass included."""
        sizes = np.full(stop - start, 8)
        for store in self.stores.values():
            sizes += row_bytes(store.ring[start:stop])
        return sizes

    def kinds(self) -> dict[str, str]:
        shared = {c.path: "shared" for _, c in self.model.live_columns() if not (c.per_row or _is_reduced(c))}
        return shared | {part.path: store.kind for part, store in self._by_part.items()}

    def ids(self, start: int, rows: int) -> Iterator[tuple[str, str]]:
        """The path and the value of each row id in these slots, which may wrap around."""
        slots = np.arange(start, start + rows) % self.capacity
        for part, store in self._by_part.items():
            if isinstance(part, RowIdsColumn):
                yield from ((part.path, row_id) for row_id in store.ring[slots])

    def can_hold(self, parts: dict[Keys, tuple[Node, Column | None]]) -> bool:
        return parts.keys() == self.stores.keys() and not any(
            column and self.stores[keys].is_outgrown(node.values[column.index][0])
            for keys, (node, column) in parts.items()
        )

    def check(self, batch: Any, *, from_buffer: bool) -> Node:
        """The batch as shard 0, with the model beside it to fill what it may lack."""
        try:
            return _parse([batch, self.model.first], self.rules, from_buffer=from_buffer)
        except ContractError as error:
            fault = error
        # Tell it in the order that it happened.
        if not from_buffer:
            parse_one(batch, self.rules, judge="nothing")
        try:
            _parse([self.model.first, batch], self.rules, from_buffer=from_buffer)
        except ContractError as error:
            fault = error
            fault.problem += "; shard 0 is the buffer's first batch, and shard 1 is the new one"
        raise fault

    def read(self, slots: Ints) -> Any:
        """The rows in these slots, in the container that was added."""
        if not self._holds_batches:
            return self._read(slots)
        # A class's own concat knows nothing of repeated rows.
        distinct, positions = np.unique(slots, return_inverse=True)
        return _select(_parse([self._read(distinct)], self.rules, from_buffer=True), positions)

    def read_in_parts(self, slots: Ints, sizes: list[int]) -> list[Any]:
        """`read`, cut into parts. A row that is in several has another id in each."""
        if len(sizes) == 1:
            return [self.read(slots)]
        root = _parse([self.read(slots)], self.rules, from_buffer=True)
        return [_select(root, np.arange(start, stop)) for start, stop in Ranges(sizes).spans]

    def _read(self, slots: Ints) -> Any:
        if (batch := self.quick.read(slots)) is not None:
            return batch
        picks = Picks(slots, self.capacity)

        def source(node: Node, column: Column | None, plan: Plan) -> Output | None:
            store = self._by_part.get(column or node)
            return store.get(picks, plan) if store else None

        return _build(self.model, len(slots), source)

    def batches(self, start: int, stop: int) -> Iterator[Any]:
        """A range of rows, in as few batches as will keep each row as it is."""
        labels = [groups for store in self.stores.values() if (groups := store.groups(start, stop))]
        runs = itertools.groupby(zip(*labels, strict=True))
        sizes = [len(list(run)) for _, run in runs] if labels else [stop - start]
        return (self._read(np.arange(*span)) for span in Ranges(sizes, start).spans if span[0] < span[1])


def rows_of(batches: Sequence[Any], rules: Rules, start: int, stop: int) -> list[Any]:
    """A range of the rows that a buffer's batches hold between them, still in separate batches."""
    kept, first = [], 0
    for root in (_parse([batch], rules, from_buffer=True) for batch in batches):
        if len(indices := np.arange(max(start - first, 0), min(stop - first, root.rows[0]))):
            kept.append(_select(root, indices))
        first += root.rows[0]
    return kept


def merged(batches: Sequence[Any], rules: Rules, order: Ints) -> Any:
    """The rows of several buffers' samples, in this order. No two may have one id."""
    strict = Rules()
    vars(strict).update(vars(rules), ids_may_repeat=False)
    batch = join(_parse(batches, strict, from_buffer=True)) if len(batches) > 1 else batches[0]
    is_in_order = (order[:-1] < order[1:]).all()
    return batch if is_in_order else _select(_parse([batch], rules, from_buffer=True), order)


class Addition(NamedTuple):
    """Rows that have been checked. Nothing changes until `commit`, which may be repeated."""

    storage: Storage | None
    start: int
    rows: int
    puts: Puts
    # False for the cells of one row.
    has_row_axis: bool = True

    def commit(self) -> Storage | None:
        storage, start, rows, puts, has_row_axis = self
        if storage:
            slots, fitting = slice(start, start + rows) if has_row_axis else start, storage.capacity - start
            for put, cut in puts:
                if rows <= fitting:
                    put(slots, cut)
                else:
                    put(slice(start, None), cut[:fitting])
                    put(slice(rows - fitting), cut[fitting:])
            if storage.count < storage.capacity:
                storage.count = min(start + rows, storage.capacity)
        return storage


def checked(
    storage: Storage | None,
    batch: Any,
    start: int,
    capacity: int,
    rules: Rules,
    *,
    from_buffer: bool = False,
    is_row: bool = False,
) -> Addition:
    """Hold a batch to the storage's contract, and copy what the caller might change."""
    had_gradients = torch.is_grad_enabled()
    try:
        with torch.no_grad():
            return _checked(storage, batch, start, capacity, rules, from_buffer, is_row)
    except BaseException:
        # Ctrl-C may come while no_grad switches, which would leave the learner without gradients.
        torch.set_grad_enabled(had_gradients)
        raise


def _checked(
    storage: Storage | None,
    batch: Any,
    start: int,
    capacity: int,
    rules: Rules,
    from_buffer: bool,
    is_row: bool,
) -> Addition:
    if storage is None:
        if not from_buffer:
            parse_one(batch, rules, judge="nothing")  # its errors name no shard
        root = _parse([batch], rules, from_buffer=from_buffer)
    else:
        root = storage.check(batch, from_buffer=from_buffer)
    if not (rows := root.rows[0]):
        _refuse_a_lone_row(root)
        return Addition(storage, start, 0, [])
    if not from_buffer and root.has_rules():
        parse_one(batch, rules, judge="part" if is_row else "batch")
        if any(column.gains_values(at) for at, column in root.live_columns()):
            _judge_with_the_model(root)
    if rows > capacity:
        problem, fix = "the batch has more rows than the buffer has slots", "add a part of it"
        raise ContractError(problem, "rows", expected=f"at most {capacity}", found=rows, fix=fix)
    parts = dict(_stored_parts(root))
    if storage is None or not storage.can_hold(parts):
        storage = _storage_for(root, storage, capacity)
        parts = dict(_stored_parts(storage.check(batch, from_buffer=from_buffer)))
    slots = np.arange(start, start + rows) % capacity
    puts: Puts = [(store.put, store.cut(*parts[keys], slots)) for keys, store in storage.stores.items()]
    if not from_buffer:
        storage.quick.passed(batch, rows)
    return Addition(storage, start, rows, puts)


def _judge_with_the_model(root: Node) -> None:
    """A sample with old and new rows is padded and filled as the new batch is beside the model."""
    try:
        judge_additions(root, join(root), is_whole=False, is_real=False)
    except ContractError as error:
        error.problem += f"; row {root.rows[0]} is the buffer's first" * (error.row == root.rows[0])
        raise


def _refuse_a_lone_row(root: Node) -> None:
    """A transition given as scalars counts as a batch of no rows, and would be dropped without a word."""
    columns = [column for node in root.nodes() for column in node.recipe.columns]
    if columns and root.claimed_rows[0] is None and not any(column.per_row for column in columns):
        raise ContractError(
            "the batch has no per-row field, so there is nothing to store",
            "rows",
            expected="a tensor, array or list with an entry for each row",
            found=f"only shared values, such as {columns[0].path}",
            fix="use add_row for a single transition, or collate(rows) for several",
        )


def storage_like(batch: Any, rules: Rules) -> Storage | None:
    """An empty storage of one slot for a buffer's batch, which shows how its fields would be stored."""
    root = _parse([batch], rules, from_buffer=True)
    return Storage(root, 1) if root.rows[0] else None


def with_room_for(batch: Any, storage: Storage) -> Storage:
    """The same rows, in a storage that also has the fields of another buffer's batch."""
    root = storage.check(batch, from_buffer=True)
    is_roomy = storage.can_hold(dict(_stored_parts(root)))
    return storage if is_roomy else _storage_for(root, storage, storage.capacity)


def _storage_for(root: Node, old: Storage | None, capacity: int) -> Storage:
    """Storage for the first batch, or for one that the old storage cannot hold, which gets the old rows."""
    if old is None:
        return Storage(root, capacity)
    new = Storage(_parse([join(root)], old.rules, from_buffer=True), capacity)
    for batch in old.batches(0, old.count):
        checked(new, batch, new.count, capacity, old.rules, from_buffer=True).commit()
    return new
