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
from .recipe import Layout, Nested, Place, Recipe, layout_of
from .rules import Rules

_LACKING: Flat = None, (), None, None  # type: ignore[assignment]
# A key of another type may equal one of these and yet print otherwise, so its recipe is not cached.
_PLAIN_KEYS = {str, int}
_ARRAYS = torch.Tensor, np.ndarray
# The recipe and the shards of each enclosing container.
Lineage = tuple[tuple[Recipe, Sequence[Any]], ...]


class Node(Shards):
    """`nested` has a node for each field that is a batch, by the field's index. None points to its parent."""

    rules: Rules
    nested: dict[int, Node]
    _below: tuple[Node, ...]
    own_concat: Any = None
    # Those of a single batch, even if it was not judged as a whole one.
    own_tallies: Tallies | None = None

    def __init__(self, batches: Sequence[Any], rules: Rules, place: Place | None = None, outer: Lineage = ()):
        self.batches, self.rules, self.outer = batches, rules, outer
        self.notes, self.nested, self._below = {}, {}, ()
        structure, leaves, is_cached = self._flatten(place)
        if self.kind.joins_itself[place is not None]:
            self.own_concat = _unless_running(type(self.first).concat)
        self.values = list(zip(*leaves))
        recipe = self._find_recipe(structure, place, is_cached, ())
        if recipe.to_spread or recipe.to_search:
            self.values = list(zip(*self._spread(leaves, recipe)))
            recipe = self._find_recipe(structure, place, is_cached, self._reached(recipe))
        self.recipe, self._has_rules = recipe, bool(recipe.ruled)
        if recipe.forms:
            self._open_forms()
        for part in recipe.nested:
            inner = self.nested[part.index] = self._open_nested(part)
            self._below += inner, *inner._below
            self._has_rules |= inner._has_rules

    def _flatten(self, place: Place | None) -> tuple[Any, Any, bool]:
        """The structure, each shard's leaves in the order of its keys, and whether a cache may hold it."""
        batches = self.batches
        self.first = first = batches[0]
        self.kind = kind = class_kind(type(first))
        is_one_class = len(batches) == 1 or countOf(map(type, batches), type(first)) == len(batches)
        if place is None and not (is_one_class and kind.container and not isinstance(first, list)):
            _require_known(batches)
        if not is_one_class:
            self.first = _require_one_type(batches, place)
            self.kind = kind = class_kind(type(self.first))
        container = kind.container
        assert container is not None
        flatten = container.flatten_as_it_is if self.rules.takes_rows else container.flatten
        structures, claimed_rows, contexts = [], [], []
        leaves: list[Any] = []
        for batch in batches:
            try:
                structure, values, rows, context = _LACKING if batch is None else flatten(batch)
            except ContractError as error:
                # A container that refuses a batch knows neither its shard nor its path.
                error.shard, error.path = len(leaves), join_path(place.path if place else "", error.path)
                raise
            structures.append(structure)
            leaves.append(values)
            claimed_rows.append(rows)
            contexts.append(context)
        self.structures, self.claimed_rows, self.contexts = structures, claimed_rows, contexts
        if structures.count(structures[0]) == len(batches):
            return structures[0], leaves, _PLAIN_KEYS.issuperset(map(type, structures[0][0]))
        _require_one_type(batches, place)
        return self._aligned(container, leaves)

    def _reached(self, recipe: Recipe) -> tuple[int, ...]:
        """The shared values that a glob reaches into."""
        return tuple(
            index
            for index, path, short_path in recipe.to_search
            if any(self.rules.paths.match_inside(value, path, short_path) for value in self.values[index])
        )

    def _open_forms(self) -> None:
        self.given = {form.index: self.values[form.index] for form in self.recipe.forms}
        for form in self.recipe.forms:
            shards = range(len(self.batches))
            self.values[form.index] = list(
                map(form.opened, self.given[form.index], shards, self.claimed_rows)
            )

    def _open_nested(self, part: Nested) -> Node:
        lineage = (*self.outer, (self.recipe, self.batches))
        if part.place.depth > MAX_DEPTH:
            above = [(each.place.path, values) for each, values in lineage]
            raise _too_deep([*above, (part.path, self.values[part.index])])
        return Node(self.values[part.index], self.rules, part.place, lineage)

    def _find_recipe(self, structure: Any, place: Place | None, is_cached: bool, reached: Any) -> Recipe:
        self.lengths = []
        paths, kinds = self.rules.paths, kinds_of(self.values, self.lengths)
        kind: Any = self.kind
        key = place or paths.token, kind, structure, kinds, self.own_concat is None, reached
        recipe: Recipe | None = paths.recipes.get(key) if is_cached else None
        if recipe is None:
            cls, place = type(self.first), place or Place(nesting=paths.nesting)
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
            if rows is None:
                continue
            markers = recipe.container.markers(type(self.first), structure)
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
        return [self, *self._below]

    def has_rules(self) -> bool:
        return self._has_rules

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
    if type(first := batches[0]) is not dict and (issubclass(type(first), _ARRAYS) or is_lazy(first)):
        batches = [{"": batch} for batch in batches]
    return Node(batches, rules)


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
