"""One container across all shards: flattened, and bound to the recipe for its structure."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Iterator, Sequence
from operator import countOf
from typing import Any

import numpy as np
import torch

from ..base.errors import ContractError, Sentence
from ..columns.column import Column, Shards
from ..containers import container_for
from ..containers.container import Container, Flat
from ..containers.kinds import class_kind, kinds_of
from ..judging.docket import Tallies
from ..values import MAX_DEPTH, is_lazy, join_path, show
from .recipe import Layout, Place, Recipe, layout_of
from .rules import Rules

_LACKING: Flat = None, (), None, None  # type: ignore[assignment]
# A key of another type may equal one of these and yet print otherwise, so its recipe is not cached.
_PLAIN_KEYS = {str, int}
# The recipe and the shards of each enclosing container.
Lineage = tuple[tuple[Recipe, Sequence[Any]], ...]


class Node(Shards):
    """`nested` has a node for each field that is a batch, by the field's index. None points to its parent."""

    rules: Rules
    own_concat: Any = None
    # Those of a single batch, even if it was not judged as a whole one.
    own_tallies: Tallies | None = None

    def __init__(self, batches: Sequence[Any], rules: Rules, place: Place | None = None, outer: Lineage = ()):
        self.batches, self.rules, self.outer, self.notes = batches, rules, outer, {}
        self.first = first = batches[0]
        self.kind = kind = class_kind(type(first))
        is_one_class = len(batches) == 1 or countOf(map(type, batches), type(first)) == len(batches)
        if place is None and not (is_one_class and kind.container and not isinstance(first, list)):
            _require_known(batches)
        if not is_one_class:
            self.first = first = _require_one_type(batches, place)
            self.kind = kind = class_kind(type(first))
        container = kind.container
        assert container is not None
        flatten = container.flatten_as_it_is if rules.takes_rows else container.flatten
        flats = map(flatten if is_one_class else lambda b: _LACKING if b is None else flatten(b), batches)
        try:
            self.structures, leaves, self.claimed_rows, self.contexts = zip(*flats)
        except ContractError:
            _blame_unflattened(flatten, batches, place)
            raise
        structure: Any = self.structures[0]
        if self.structures.count(structure) == len(batches):
            is_cached = _PLAIN_KEYS.issuperset(map(type, structure[0]))
        else:
            _require_one_type(batches, place)
            structure, leaves, is_cached = self._aligned(container, leaves)
        if kind.joins_itself[place is not None]:
            self.own_concat = _unless_running(type(first).concat)

        self.values = list(zip(*leaves))
        recipe = self._find_recipe(structure, place, is_cached, ())
        if recipe.to_spread or recipe.to_search:
            self.values = list(zip(*self._spread(leaves, recipe)))
            reached = tuple(
                index
                for index, path, short_path in recipe.to_search
                if any(rules.paths.match_inside(value, path, short_path) for value in self.values[index])
            )
            recipe = self._find_recipe(structure, place, is_cached, reached)
        self.recipe = recipe
        if recipe.forms:
            self.given = {form.index: self.values[form.index] for form in recipe.forms}
            for form in recipe.forms:
                self.values[form.index] = list(
                    map(form.opened, self.given[form.index], range(len(batches)), self.claimed_rows)
                )
        self.nested: dict[int, Node] = {}
        for part in recipe.nested:
            lineage = (*outer, (recipe, batches))
            if part.place.depth > MAX_DEPTH:
                above = [(each.place.path, values) for each, values in lineage]
                raise _too_deep([*above, (part.path, self.values[part.index])])
            self.nested[part.index] = Node(self.values[part.index], rules, part.place, lineage)

    def _find_recipe(self, structure: Any, place: Place | None, is_cached: bool, reached: Any) -> Recipe:
        paths, kinds = self.rules.paths, kinds_of(self.values)
        kind: Any = self.kind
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
            # Below a recipe that is not kept, no later call will ask for this place.
            if is_cached and not layout.may_hold_data and all(above.is_cached for above, _ in self.outer):
                paths.recipes.put(key, recipe, len(kinds)).is_cached = True
        return recipe

    def _aligned(self, container: Container, leaves: Any) -> tuple[Layout, Any, bool]:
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
        is_cached = all(_PLAIN_KEYS.issuperset(map(type, structure[0])) for structure, _ in firsts)
        return layout, [list(map(shard.get, layout.keys)) for shard in fields], is_cached

    def _spread(self, leaves: Any, recipe: Recipe) -> Any:
        """Give each row the value that a container holds once for all, where the field is per-row."""
        leaves = list(map(list, leaves))
        for values, structure, rows in zip(leaves, self.structures, self.claimed_rows):
            markers = {} if rows is None else recipe.container.markers(type(self.first), structure)
            for index in recipe.to_spread:
                if (
                    (marker := markers.get(recipe.keys[index]))
                    and marker.is_broadcast
                    and not is_lazy(values[index])
                ):
                    values[index] = [values[index]] * rows
        return leaves

    @property
    def path(self) -> str:
        return self.recipe.place.path

    def own_select(self) -> Any:
        return _unless_running(type(self.first).select) if self.kind.selects_itself else None

    def nodes(self) -> list[Node]:
        """This node and all below it, parents first."""
        return (
            [self, *(node for child in self.nested.values() for node in child.nodes())]
            if self.nested
            else [self]
        )

    def has_rules(self) -> bool:
        return bool(self.recipe.ruled) or any(node.has_rules() for node in self.nested.values())

    def live_columns(self) -> Iterator[tuple[Node, Column]]:
        """The columns below this node that some shard has, each with its node."""
        return ((at, column) for at in self.nodes() for column in at.recipe.columns if at.live[column.index])


def _unless_running(method: Any) -> Any:
    """A class's own method, unless it is what called us: its work on the result must not be done twice.

    Only the stack can tell, since the user may have called that method directly.
    """
    code = getattr(inspect.unwrap(method), "__code__", None)
    return None if any(frame.f_code is code for frame, _ in traceback.walk_stack(None)) else method


def _blame_unflattened(flatten: Any, batches: Sequence[Any], place: Place | None) -> None:
    """A container that refuses a batch knows neither its shard nor its path."""
    for shard, batch in enumerate(batches):
        try:
            if batch is not None:
                flatten(batch)
        except ContractError as error:
            error.shard, error.path = shard, join_path(place.path if place else "", error.path)
            raise error from error.__cause__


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


def _too_deep(lineage: list[tuple[str, Sequence[Any]]]) -> ContractError:
    seen: dict[tuple[int, int], str] = {}
    for path, batches in lineage:
        for shard, batch in enumerate(batches):
            if batch is not None and (earlier := seen.setdefault((shard, id(batch)), path)) != path:
                problem = f"is a cycle: it is the same object as {earlier or 'the batch itself'}"
                return ContractError(problem, "container", path=path, shard=shard)
    problem = f"containers nest more than {MAX_DEPTH} levels deep"
    return ContractError(problem, "container", path=path, expected=f"at most {MAX_DEPTH} levels")


def open_root(batches: Sequence[Any], rules: Rules) -> Node:
    """A lone array is a batch of one nameless field."""
    first = batches[0]
    is_bare = type(first) is not dict and (isinstance(first, (torch.Tensor, np.ndarray)) or is_lazy(first))
    return Node([{"": batch} for batch in batches] if is_bare else batches, rules)


def _require_known(batches: Sequence[Any]) -> None:
    for shard, batch in enumerate(batches):
        if isinstance(batch, list) or not container_for(type(batch)):
            raise ContractError(
                f"{type(batch).__name__} is not a known kind of batch",
                "container",
                shard=shard,
                expected="a mapping, dataclass, NamedTuple, TensorDict, DataProto, or a tuple of these",
                found=show(batch),
                fix="collate(rows) turns a list of rows into a batch"
                if isinstance(batch, list)
                else "teach batchpact a container with register(cls, adapter)",
            )
