"""One container across all shards: how it is opened into columns and nested nodes."""

from __future__ import annotations

import inspect
import itertools
import traceback
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..containers import container_for
from ..containers.container import BROADCAST, Container, Opened, Sectioned
from ..errors import ContractError
from ..hints.records import Declared, declares_batch, fields_of
from ..markers.column import Column, Field
from ..markers.marker import Marker
from ..markers.offsets import Offsets
from ..markers.packed import Packed
from ..markers.rows import DenseColumn, Rows
from ..markers.shared import Shared
from ..markers.tracks import Tracks
from ..values import MAX_DEPTH, is_lazy, join_path, show
from .rules import UNMARKED, Marking, Rules

_ROWS, _SHARED, _OFFSETS = Rows(), Shared(), Marking(Offsets())
_CLOSED = Opened({})


class Place(NamedTuple):
    """`short_path` leaves out DataProto's sections and the positions in a tuple of batches."""

    path: str = ""
    short_path: str = ""
    parent: Node | None = None
    marking: Marking = UNMARKED
    schema: type | None = None


class Node:
    """`batches` holds the container of each shard, or None where a shard lacks it."""

    rows: Sequence[int]

    def __init__(self, batches: Sequence[Any], container: Container, rules: Rules, place: Place) -> None:
        # Children point back weakly: a cycle would keep the batch's memory until the next collection.
        self._weak_self: Node = weakref.proxy(self)
        self.batches = batches
        self.container = container
        self.rules = rules
        self.place = place
        self.path = place.path
        self.depth: int = place.parent.depth + 1 if place.parent else 0
        if self.depth > MAX_DEPTH:
            raise self._too_deep()
        self.first = next(batch for batch in batches if batch is not None)
        self._require_one_type()
        self.opened = [_CLOSED if batch is None else container.open(batch) for batch in batches]
        self.own_concat = self.own_method("concat")
        self.joins_itself: bool = self.own_concat is not None or bool(
            place.parent and place.parent.joins_itself
        )
        self.holds_tracks = isinstance(place.marking.role, Tracks)

        self.declared: dict[str, Declared] = {}
        for schema in (container.schema(type(self.first)), None if container.is_positional else place.schema):
            self.declared.update(fields_of(schema) if schema else {})
        fields = [opened.fields for opened in self.opened]
        keys = dict.fromkeys(itertools.chain.from_iterable(fields))
        self._defaults = self._container_markers()
        is_marked = self.declared or self._defaults or rules.markings or place.marking is not UNMARKED
        markings = self._markings(keys) if is_marked else {}
        self.children: dict[Hashable, Node | Column] = {
            key: self._child(key, [shard.get(key) for shard in fields], markings.get(key, UNMARKED))
            for key in keys
        }

    def own_method(self, name: str) -> Any:
        """The class's own method to use, unless that method is what called us."""
        method = self.container.own_method(type(self.first), name, is_nested=self.place.parent is not None)
        return None if method is None or _is_running(method) else method

    def sibling(self, name: str) -> Column | None:
        found = [child for key, child in self.children.items() if name in (short_key(key), str(key))]
        return found[0] if found and isinstance(found[0], Column) else None

    def nodes(self) -> Iterator[Node]:
        """This node and all below it, parents first."""
        yield self
        for child in self.children.values():
            if isinstance(child, Node):
                yield from child.nodes()

    def columns(self) -> list[Column]:
        """All columns below this node."""
        return [
            child for node in self.nodes() for child in node.children.values() if isinstance(child, Column)
        ]

    def _require_one_type(self) -> None:
        expected = self.container.type_name(self.first)
        for shard, batch in enumerate(self.batches):
            same_container = container_for(type(batch)) is self.container
            found = self.container.type_name(batch) if same_container else type(batch).__qualname__
            if batch is not None and (found != expected or not same_container):
                problem = f"is a {found} in shard {shard}, but a {expected} in an earlier one"
                raise ContractError(problem, path=self.path, shard=shard, expected=expected, found=found)

    def _too_deep(self) -> ContractError:
        lineage = [self]
        while parent := lineage[-1].place.parent:
            lineage.append(parent)
        seen: dict[tuple[int, int], str] = {}
        for node in reversed(lineage):
            for shard, batch in enumerate(node.batches):
                if (
                    batch is not None
                    and (earlier := seen.setdefault((shard, id(batch)), node.path)) != node.path
                ):
                    problem = f"is a cycle: it is the same object as {earlier or 'the batch itself'}"
                    return ContractError(problem, path=node.path, shard=shard)
        problem = f"containers nest more than {MAX_DEPTH} levels deep"
        return ContractError(problem, path=self.path, expected=f"at most {MAX_DEPTH} levels")

    def _container_markers(self) -> dict[Hashable, Marker]:
        """The markers that the containers themselves give. Shards with rows speak first, and must agree."""
        markers: dict[Hashable, Marker] = {}
        self._disputed: dict[Hashable, int] = {}
        for shard, opened in enumerate(self.opened):
            if opened.markers and opened.rows != 0 and opened.markers != markers:
                for key, marker in opened.markers.items():
                    if markers.setdefault(key, marker).per_row != marker.per_row:
                        self._disputed.setdefault(key, shard)
        for opened in self.opened:
            if opened.rows == 0:
                markers = {**opened.markers, **markers}
        return markers

    def _paths(self, key: Hashable) -> tuple[str, str]:
        if type(key) is str and not self.path:
            return key, key
        short = self.place.short_path
        return join_path(self.path, key), short if self.container.is_positional else join_path(
            short, short_key(key)
        )

    def _markings(self, keys: dict[Hashable, None]) -> dict[Hashable, Marking]:
        role, fill = self.place.marking
        # Rows on a container says only that it is a batch.
        inherited = Marking(None if type(role) in (Rows, Tracks) else role, fill)
        markings = {}
        for key in keys:
            path, short_path = self._paths(key)
            marking = self.rules.marking(path, short_path) if self.rules.markings else UNMARKED
            if declared := self.declared.get(short_key(key)):
                if declared.resolved.is_lost:
                    raise declared.resolved.error(path, (self.place.schema or type(self.first)).__name__)
                marking = marking.over(Marking.of(declared.markers, path)) if declared.markers else marking
            if key in self._disputed and not (marking.role or marking.fill):
                raise ContractError(
                    "is per-row in one shard and shared in another",
                    path=path,
                    shard=self._disputed[key],
                    fix="mark it Rows(), which repeats the shared value for each row",
                )
            if default := self._defaults.get(key):
                marking = marking.over(Marking.of([default], path))
            markings[key] = marking.over(inherited)
        # Whatever a packed field names as its offsets need not be marked as well.
        cutters = {marking.role.offsets for marking in markings.values() if isinstance(marking.role, Packed)}
        for key, marking in markings.items():
            if short_key(key) in cutters and (marking.role is None or isinstance(marking.role, Rows)):
                markings[key] = _OFFSETS.over(marking)
        return markings

    def _child(self, key: Hashable, values: list[Any], marking: Marking) -> Node | Column:
        path, short_path = self._paths(key)
        declared = self.declared.get(short_key(key)) if self.declared else None
        field = Field(self._weak_self, key, path, values, marking.fill, declared)
        role = marking.role
        if (role is None or type(role) is Rows) and (dense := DenseColumn.of(field)):
            return dense
        if marking.fill or (role and role.per_row):
            self._spread_broadcasts(key, values)
        present = [value for value in values if value is not None]
        record = declared.record if declared else None
        schema = self.place.schema if self.container.is_positional else record
        place = Place(path, short_path, self._weak_self, marking, schema)
        for value in {type(value): value for value in present}.values():
            container = None if is_lazy(value) else container_for(type(value))
            if container is None:
                continue
            if not self._opens(container, value, place, declared):
                is_shared = isinstance(role, Shared) or (role is None and not _is_per_row(value))
                if not (
                    is_shared and self.rules.markings and self.rules.reach_inside(value, path, short_path)
                ):
                    continue
                # Only the parts that `fields` names stop being shared.
                place = place._replace(marking=Marking(_SHARED))
            return Node(values, container_for(type(present[0])) or container, self.rules, place)
        if role is None:
            role = _ROWS if marking.fill or not present or any(map(_is_per_row, present)) else _SHARED
        return role.column(field)

    def _spread_broadcasts(self, key: Hashable, values: list[Any]) -> None:
        for shard, opened in enumerate(self.opened):
            if (
                opened.markers.get(key) is BROADCAST
                and opened.rows is not None
                and not is_lazy(values[shard])
            ):
                values[shard] = [values[shard]] * opened.rows

    def _opens(self, container: Container, value: Any, place: Place, declared: Declared | None) -> bool:
        """Whether a container is a nested batch here, and not one value."""
        role, cls = place.marking.role, type(value)
        if isinstance(role, Tracks):
            return True
        if container.is_positional:
            items = declared.tuple_items if declared else []
            is_declared = bool(items) and all(item.is_contract() for item in items)
            is_batches = isinstance(value, tuple) and self.container.is_positional
            return (role is None or type(role) is Rows) and (
                is_declared or is_batches or container.nests(cls)
            )

        if role is None:
            return (
                container.nests(cls)
                or self.holds_tracks
                or bool(place.schema and declares_batch(place.schema))
            )
        return type(role) is Rows or (isinstance(value, Mapping) and role.reaches_into_mappings())


def short_key(key: Any) -> Any:
    return key.name if type(key) is Sectioned else key


def _is_running(method: Any) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def _is_per_row(value: Any) -> bool:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value.ndim > 0
    if isinstance(value, (list, tuple)):
        return not hasattr(value, "_fields")
    return is_lazy(value)


def is_bare(batch: Any) -> bool:
    """A lone array is a batch of one nameless field."""
    return isinstance(batch, (torch.Tensor, np.ndarray)) or is_lazy(batch)


def open_root(batches: Sequence[Any], rules: Rules) -> Node:
    if is_bare(batches[0]):
        batches = [{"": batch} for batch in batches]
    for shard, batch in enumerate(batches):
        if batch is None or isinstance(batch, list) or not container_for(type(batch)):
            raise ContractError(
                f"{type(batch).__name__} is not a known kind of batch",
                shard=shard,
                expected="a mapping, dataclass, NamedTuple, TensorDict, DataProto, or a tuple of these",
                found=show(batch),
                fix="collate(rows) turns a list of rows into a batch"
                if isinstance(batch, list)
                else "teach batchpact a container with register(cls, adapter)",
            )
    container = container_for(type(batches[0]))
    assert container is not None
    return Node(batches, container, rules, Place(schema=rules.schema))
