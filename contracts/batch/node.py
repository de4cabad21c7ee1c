"""One container across all shards: flattened, and bound to the recipe for its structure."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..base.errors import ContractError, Sentence
from ..columns.column import Column, Shards
from ..containers import container_for
from ..containers.container import Container, Flat
from ..containers.kinds import class_kind, kinds_of
from ..markers.shared import Broadcast
from ..values import MAX_DEPTH, is_lazy, show
from .recipe import Layout, Place, Recipe, layout_of
from .rules import Rules

_LACKING: Flat = None, (), None, None  # type: ignore[assignment]
# A key of another type may equal one of these and yet print otherwise, so its recipe is not cached.
_PLAIN_KEYS = {str, int}
Lineage = tuple[tuple[str, Sequence[Any]], ...]


class Node(Shards):
    """`nested` has a node for each field that is a batch, by the field's index. None points to its parent."""

    rules: Rules
    own_concat: Any = None

    def __init__(self, batches: Sequence[Any], rules: Rules, place: Place | None = None, outer: Lineage = ()):
        self.batches, self.rules, self.notes = batches, rules, {}
        self.first = first = batches[0]
        is_one_class = len(batches) == 1 or len(set(map(type, batches))) == 1
        if not is_one_class:
            self.first = first = _require_one_type(batches, place)
        kind = class_kind(type(first))
        container = kind.container
        assert container is not None
        flatten = container.flatten
        flats = (
            map(flatten, batches)
            if is_one_class
            else [_LACKING if b is None else flatten(b) for b in batches]
        )
        self.structures, leaves, self.claimed_rows, self.contexts = zip(*flats, strict=False)
        structure: Any = self.structures[0]
        if self.structures.count(structure) == len(batches):
            self.values, is_cached = (
                list(zip(*leaves, strict=False)),
                _PLAIN_KEYS.issuperset(map(type, structure[0])),
            )
        else:
            _require_one_type(batches, place)
            structure, is_cached = self._align(container, leaves)
        if kind.joins_itself[place is not None]:
            self.own_concat = _unless_running(type(first).concat)

        recipe = self._find_recipe(kind, structure, place, is_cached, ())
        if recipe.to_spread or recipe.to_search:
            self._spread(container, recipe)
            reached = tuple(
                index
                for index, path, short_path in recipe.to_search
                if any(rules.paths.match_inside(value, path, short_path) for value in self.values[index])
            )
            recipe = self._find_recipe(kind, structure, place, is_cached, reached)
        self.recipe = recipe
        self.nested: dict[int, Node] = {}
        for part in recipe.nested:
            lineage = (*outer, (recipe.place.path, batches))
            if part.place.depth > MAX_DEPTH:
                raise _too_deep((*lineage, (part.path, self.values[part.index])))
            self.nested[part.index] = Node(self.values[part.index], rules, part.place, lineage)

    def _find_recipe(
        self, kind: Any, structure: Any, place: Place | None, is_cached: bool, reached: Any
    ) -> Recipe:
        paths, kinds = self.rules.paths, kinds_of(self.values)
        key = place or paths.token, kind, structure, kinds, self.own_concat is None, reached
        recipe: Recipe | None = paths.recipes.get(key) if is_cached else None
        if recipe is None:
            cls, place = type(self.first), place or Place(schema=paths.schema)
            layout = (
                structure
                if type(structure) is Layout
                else layout_of(kind.container, cls, [(structure, 0, False)])
            )
            joins_itself = place.joins_itself or self.own_concat is not None
            recipe = Recipe(cls, kind.container, layout, kinds, paths, place, joins_itself, reached)
            if is_cached and not any(marker and marker.may_hold_data() for marker in layout.markers):
                paths.recipes.put(key, recipe, len(kinds))
        return recipe

    def _align(self, container: Container, leaves: Sequence[Sequence[Any]]) -> tuple[Layout, bool]:
        """Line up the values of shards whose structures differ."""
        firsts: dict[tuple[Any, bool], int] = {}
        for shard, structure in enumerate(self.structures):
            if structure is not None:
                firsts.setdefault((structure, self.claimed_rows[shard] == 0), shard)
        layout = layout_of(
            container, type(self.first), [(s, n, is_empty) for (s, is_empty), n in firsts.items()]
        )
        keys = {None: (), **{structure: container.keys(structure) for structure, _ in firsts}}
        fields = [
            dict(zip(keys[s], values, strict=True)) for s, values in zip(self.structures, leaves, strict=True)
        ]
        self.values = [[shard.get(key) for shard in fields] for key in layout.keys]
        return layout, all(_PLAIN_KEYS.issuperset(map(type, structure[0])) for structure, _ in firsts)

    def _spread(self, container: Container, recipe: Recipe) -> None:
        """Give each row the value that a container holds once for all, where the field is per-row."""
        for shard, (structure, rows) in enumerate(zip(self.structures, self.claimed_rows, strict=True)):
            markers = {} if rows is None else container.markers(type(self.first), structure)
            for index in recipe.to_spread:
                value = self.values[index][shard]
                if isinstance(markers.get(recipe.keys[index]), Broadcast) and not is_lazy(value):
                    if type(self.values[index]) is tuple:
                        self.values[index] = list(self.values[index])
                    self.values[index][shard] = [value] * rows

    @property
    def path(self) -> str:
        return self.recipe.place.path

    def own_select(self) -> Any:
        cls = type(self.first)
        return _unless_running(cls.select) if class_kind(cls).selects_itself else None

    def nodes(self) -> list[Node]:
        """This node and all below it, parents first."""
        return (
            [self, *(node for child in self.nested.values() for node in child.nodes())]
            if self.nested
            else [self]
        )

    def live_columns(self) -> Iterator[tuple[Node, Column]]:
        """The columns below this node that some shard has, each with its node."""
        return ((at, column) for at in self.nodes() for column in at.recipe.columns if at.live[column.index])


def _unless_running(method: Any) -> Any:
    """A class's own method, unless it is what called us: its work on the result must not be done twice.

    Only the stack can tell, since the user may have called that method directly.
    """
    code = getattr(inspect.unwrap(method), "__code__", None)
    return None if any(frame.f_code is code for frame, _ in traceback.walk_stack(None)) else method


def _require_one_type(batches: Sequence[Any], place: Place | None) -> Any:
    """Returns the first batch."""
    model, container = next((n, c) for n, batch in enumerate(batches) if (c := container_for(type(batch))))
    expected = container.type_name(batches[model])
    for shard, batch in enumerate(batches):
        is_alike = container_for(type(batch)) is container
        found = container.type_name(batch) if is_alike else type(batch).__qualname__
        if batch is not None and (found != expected or not is_alike):
            facts = {"found": found, "expected": expected}
            problem = Sentence("is a {found} in {0}, but a {expected} in {1}", (shard, model), facts)
            path = place.path if place else ""
            raise ContractError(problem, "container", path=path, shard=shard, expected=expected, found=found)
    return batches[model]


def _too_deep(lineage: Lineage) -> ContractError:
    seen: dict[tuple[int, int], str] = {}
    for path, batches in lineage:
        for shard, batch in enumerate(batches):
            if batch is not None and (earlier := seen.setdefault((shard, id(batch)), path)) != path:
                problem = f"is a cycle: it is the same object as {earlier or 'the batch itself'}"
                return ContractError(problem, "container", path=path, shard=shard)
    problem = f"containers nest more than {MAX_DEPTH} levels deep"
    return ContractError(problem, "container", path=path, expected=f"at most {MAX_DEPTH} levels")


def is_bare(batch: Any) -> bool:
    """A lone array is a batch of one nameless field."""
    return type(batch) is not dict and (isinstance(batch, (torch.Tensor, np.ndarray)) or is_lazy(batch))


def open_root(batches: Sequence[Any], rules: Rules) -> Node:
    if is_bare(batches[0]):
        batches = [{"": batch} for batch in batches]
    for cls in dict.fromkeys(map(type, batches)):
        if cls is not dict and (issubclass(cls, list) or not container_for(cls)):
            shard = list(map(type, batches)).index(cls)
            raise ContractError(
                f"{cls.__name__} is not a known kind of batch",
                "container",
                shard=shard,
                expected="a mapping, dataclass, NamedTuple, TensorDict, DataProto, or a tuple of these",
                found=show(batches[shard]),
                fix="collate(rows) turns a list of rows into a batch"
                if issubclass(cls, list)
                else "teach batchpact a container with register(cls, adapter)",
            )
    return Node(batches, rules)
