"""Compile a container's structure, its leaves' kinds and the declarations into a recipe, once."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..base.errors import ContractError
from ..columns import column_for
from ..columns.block import Block
from ..columns.column import Column, Field
from ..columns.forms import Listed, Transposed
from ..containers.container import Container, short_key
from ..containers.kinds import ATOM, NO_ROWS, NOTHING, Kind
from ..hints.nesting import UNKNOWN, Nesting
from ..hints.records import Declared, declares_batch, declares_markers, declares_rules, fields_of
from ..hints.row_axes import is_by_row, row_axes
from ..judging.subjects import Layout as ValueLayout
from ..markers import Fill, Groups, Holds, Marker, Offsets, Packed, Padded, Ragged, Rows, Shared, Tracks
from ..markers.rows import Layers
from ..markers.shared import Undeclared
from ..values import join_path
from .rules import UNMARKED, Marking, Paths, along


@dataclasses.dataclass(frozen=True, eq=False)
class Place:
    """Where a container sits. `short_path` leaves out DataProto's sections and the positions in a tuple."""

    path: str = ""
    short_path: str = ""
    depth: int = 0
    marking: Marking = UNMARKED
    nesting: Nesting = UNKNOWN
    # Whether an enclosing class's own concat will join it.
    joins_itself: bool = False

    def paths_of(self, key: Hashable, *, is_positional: bool = False) -> tuple[str, str]:
        short_path = self.short_path if is_positional else join_path(self.short_path, short_key(key))
        return join_path(self.path, key), short_path


class Layout(NamedTuple):
    """The keys of all shards' containers, and the marker that the containers give to each."""

    keys: tuple[Any, ...]
    markers: tuple[Marker | None, ...]
    # The keys that are per-row in one shard and shared in another, each with the first such shard.
    disputed: tuple[tuple[Any, int], ...] = ()
    is_broadcast: bool = False
    may_hold_data: bool = False


class Nested(Column):
    """A field that is a batch itself. It has a recipe of its own, for the structure that it has."""

    def __init__(self, field: Field, place: Place) -> None:
        super().__init__(field)
        self.place = place
        self.per_row = place.marking.role is None or place.marking.role.per_row
        self.is_counted = self.has_gaps = False


class Recipe:
    """A column for each key, and which columns each step must visit. It holds no value and no class.

    `reached` are the indices of shared values that a glob was found to reach into.
    """

    is_cached = False
    # What claims.py works out from its value rules. It must die with the recipe: a rule may hold any data.
    roster: object = None

    def __init__(
        self,
        cls: type,
        container: Container,
        layout: Layout,
        kinds: Sequence[Kind | tuple[Kind, ...]],
        paths: Paths,
        place: Place,
        joins_itself: bool,
        reached: tuple[int, ...],
    ) -> None:
        self.place, self.container, self.joins_itself = place, container, joins_itself
        self.holds_tracks = isinstance(place.marking.role, Tracks)
        self.keys = layout.keys
        # What only the values can decide: which to repeat for each row, and which a glob may reach into.
        self.to_spread: list[int] = []
        self.to_search: list[tuple[int, str, str]] = []

        schema, own_class = place.nesting.schema(), container.schema(cls)
        both_paths = {short_key(key): self.paths_of(key) for key in self.keys}
        declared = dict(fields_of(own_class)) if own_class else {}
        # What has a class of its own is none of a union's TypedDicts.
        if not container.is_positional and (schema or not own_class):
            declared.update(place.nesting.fields(both_paths, cls))
        declared = paths.annotate(declared, {} if container.is_positional else both_paths)
        paths.has_new_keys = bool(paths.markings)
        markings = resolve_markings(layout, declared, paths, place, container, (schema or cls).__name__)
        self.parts = [
            self._column(index, kind, markings[key], declared.get(short_key(key)), paths, index in reached)
            for index, (key, kind) in enumerate(zip(layout.keys, kinds, strict=True))
        ]
        if layout.is_broadcast:
            rowed = [each.needs_rows() or (each.role and each.role.per_row) for each in markings.values()]
            self.to_spread = [index for index, is_rowed in enumerate(rowed) if is_rowed]

        self.nested = [part for part in self.parts if isinstance(part, Nested)]
        self.columns = [part for part in self.parts if not isinstance(part, Nested)]
        siblings = {
            name: c for c in reversed(self.columns) for name in (short_key(c.field.key), str(c.field.key))
        }
        for column in self.columns:
            column.link(siblings)
        self.forms: list[Listed | Transposed] = []
        for field in (column.field for column in self.columns if column.per_row):
            if field.marker.row_axis:
                self.forms.append(
                    Transposed(field.index, field.path, field.marker.row_axis, container.keeps_rows_first)
                )
            elif any(kind.is_listable for kind in field.kinds):
                self.forms.append(Listed(field.index))
        self.block = Block(self.columns)
        in_block = set(self.block.columns)
        self.others = [part for part in self.parts if part not in in_block]
        # Where each key's result stands among those of the block and the others.
        order = [part.index for part in (*self.block.columns, *self.others)]
        self.order = sorted(range(len(order)), key=order.__getitem__)
        self.counted = [part for part in self.others if part.is_counted]
        self.with_gaps = [column for column in self.columns if column.has_gaps]
        self.with_offsets = [column for column in self.columns if column.reads_offsets]
        self.checked = [column for column in self.columns if column.is_checked]
        self.annotated = [(column, spec) for column in self.columns if (spec := column.field.spec)]
        self.ragged_items = [
            (part, *found)
            for part in self.parts
            if (annotation := declared.get(short_key(part.field.key)))
            for found in annotation.ragged_items
        ]
        # The rules on a nested batch are inherited by its fields, except those that test it whole.
        self.ruled = [
            (part.field.key, rules)
            for part in self.parts
            if (
                rules := [r for r in part.field.rules if isinstance(r, Holds) or not isinstance(part, Nested)]
            )
        ]
        named = [marker for field in declared.values() for marker in field.markers] + [
            m.role for m in markings.values()
        ]
        self.row_names = {marker.name for marker in named if isinstance(marker, Rows)}
        self.fills = _fills(declared, paths, place)
        self.required = _required(schema, self.keys, paths) if schema and declared and not place.depth else []
        self.unrowed = frozenset(part.field.key for part in self.parts if not part.per_row)
        self.build = container.builder(self.keys, self.unrowed)

    def paths_of(self, key: Hashable) -> tuple[str, str]:
        return self.place.paths_of(key, is_positional=self.container.is_positional)

    @functools.cached_property
    def by_name(self) -> dict[Any, Column]:
        """Each field under every name by which a rule may call it."""
        names = {name: p for p in reversed(self.parts) for name in (str(p.field.key), short_key(p.field.key))}
        return dict(reversed(names.items())) | {part.field.key: part for part in self.parts}

    @functools.cached_property
    def layouts(self) -> dict[Any, ValueLayout]:
        absent = {name: ValueLayout(fill=fill) for name, fill in self.fills.items()}
        return absent | {
            name: ValueLayout(p.field.marker, p.field.fill, p.field.spec, p.field.holds_sequences)
            for name, p in self.by_name.items()
        }

    def _column(
        self, index: int, kind: Any, marking: Marking, declared: Declared | None, paths: Paths, reached: bool
    ) -> Column:
        key, (role, fill, rules) = self.keys[index], marking
        kinds, kind = (kind, None) if type(kind) is tuple else ((kind,), kind)
        path, short_path = self.paths_of(key)
        has_rows = marking.needs_rows() or kinds == (NOTHING,) or any(kind.has_rows for kind in kinds)
        is_list = declared.is_list if declared and (declared.is_list or declared.holds_arrays) else None
        spec, sequences = (declared.spec, declared.holds_sequences) if declared else (None, False)
        marker = role or (
            Rows() if has_rows else Shared() if {*kinds} <= {NOTHING, ATOM, NO_ROWS} else Undeclared()
        )
        field = Field(
            index, key, path, kind, kinds, marker, fill, spec, is_list, self.joins_itself, rules, sequences
        )
        if (
            role
            and not isinstance(role, (Rows, Padded, Packed, Ragged))
            and any(isinstance(rule, Groups) for rule in rules)
        ):
            problem = f"Groups needs an id for each row, and so cannot go with {role!r}"
            raise ContractError(problem, "declaration", path=path)
        outer = self.place.nesting
        nesting = outer.of_item(key) if self.container.is_positional else outer.of_field(declared)
        for kind in filter(lambda kind: kind.container, kinds):
            if not self._opens(kind, role, nesting):
                if not (isinstance(role, Shared) or (role is None and not kind.has_rows)):
                    continue
                # What only its container shares, as DataProto's meta_info does, yields to a schema's markers.
                is_given = bool((declared and declared.markers) or paths.marking(path, short_path).role)
                is_declared = _declares_inside(kind, nesting, markers=not (is_given or outer.is_shallow))
                is_named = reached or paths.name_inside(path, short_path)
                if not (is_declared or is_named or (rules and not kind.has_rows)):
                    self.to_search += [(index, path, short_path)] * paths.may_match_inside(path, short_path)
                    continue
                # Only the parts that have a marker of their own stop being shared.
                marking = Marking(Shared(), None, rules)
            return Nested(
                field, Place(path, short_path, self.place.depth + 1, marking, nesting, self.joins_itself)
            )
        return column_for(field)

    def _opens(self, kind: Kind, role: Marker | None, nesting: Nesting) -> bool:
        """Whether a container is a nested batch here, and not one value."""
        if isinstance(role, (Tracks, Layers)):
            return True
        if kind.container and kind.container.is_positional:
            is_batches = kind.is_tuple and self.container.is_positional
            return (role is None or type(role) is Rows) and (
                nesting.holds_batches or is_batches or kind.nests
            )
        if role is None:
            return kind.nests or self.holds_tracks or declares_batch(nesting.schema() or object)
        return type(role) is Rows or (kind.is_mapping and role.reaches_into_mappings())


def _declares_inside(kind: Kind, nesting: Nesting, *, markers: bool) -> bool:
    """Whether the class of a shared value has value rules or, if they count, markers."""
    classes = list(nesting.classes())
    return kind.has_rules or any(declares_rules(c) or (markers and declares_markers(c)) for c in classes)


def layout_of(container: Container, cls: type, shards: Iterable[tuple[Any, int, bool]]) -> Layout:
    """From each distinct structure, its first shard, and whether it is of zero rows."""
    keys: dict[Any, None] = {}
    markers: dict[Any, Marker] = {}
    weaker: dict[Any, Marker] = {}
    disputed: dict[Any, int] = {}
    is_broadcast = may_hold_data = False
    for structure, shard, is_empty in shards:
        keys.update(dict.fromkeys(container.keys(structure)))
        for key, marker in container.markers(cls, structure).items():
            is_broadcast |= marker.is_broadcast
            may_hold_data |= marker.may_hold_data()
            # Shards with rows speak first, and must agree.
            if (weaker if is_empty else markers).setdefault(
                key, marker
            ).per_row != marker.per_row and not is_empty:
                disputed.setdefault(key, shard)
    in_order = tuple(map((weaker | markers).get, keys))
    return Layout(tuple(keys), in_order, tuple(disputed.items()), is_broadcast, may_hold_data)


def resolve_markings(
    layout: Layout,
    declared: Mapping[str, Declared],
    paths: Paths,
    place: Place,
    container: Container,
    owner: str,
) -> dict[Any, Marking]:
    """Each key's markers: from `fields`, else its annotation, else its container, else what encloses it."""
    role, fill, rules = place.marking
    # Rows on a container says only that it is a batch.
    inherited = Marking(None if role and type(role) in (Rows, Tracks) and not role.row_axis else role, fill)
    inherited = inherited._replace(rules=tuple(rule for rule in rules if not isinstance(rule, Holds)))
    markings, disputed = {}, dict(layout.disputed)
    for key, default in zip(layout.keys, layout.markers, strict=True):
        path, short_path = place.paths_of(key, is_positional=container.is_positional)
        marking = paths.marking(path, short_path)
        if annotation := declared.get(short_key(key)):
            if annotation.resolved.is_lost:
                raise annotation.resolved.error(path, owner)
            marking = marking.over(Marking.of((*annotation.markers, *annotation.rules), path))
        if key in disputed and not (marking.role or marking.fill):
            problem = "is per-row in one shard and shared in another"
            fix = "mark it Rows(), which repeats the shared value for each row"
            raise ContractError(problem, "type", path=path, shard=disputed[key], fix=fix)
        markings[key] = marking.over(Marking.of([default] if default else [], path)).over(inherited)
    return _completed(markings, declared, place)


def layouts_of(declared: Mapping[str, Declared]) -> dict[Any, ValueLayout]:
    """How values lie that are in no batch, such as a call's arguments."""
    markings = _completed(
        {name: Marking.of(d.markers, name) for name, d in declared.items()}, declared, Place()
    )
    return {
        name: ValueLayout(role, fill, declared[name].spec, declared[name].holds_sequences)
        for name, (role, fill, _) in markings.items()
    }


def _completed(
    markings: dict[Any, Marking], declared: Mapping[str, Declared], place: Place
) -> dict[Any, Marking]:
    # Whatever a packed field names as its offsets need not be marked as well.
    cutters = {marking.role.offsets for marking in markings.values() if isinstance(marking.role, Packed)}
    for key, marking in markings.items():
        if short_key(key) in cutters and (marking.role is None or isinstance(marking.role, Rows)):
            markings[key] = Marking(Offsets()).over(marking)
    _place_row_axes(markings, declared, place)
    return markings


def _place_row_axes(markings: dict[Any, Marking], declared: Mapping[str, Declared], place: Place) -> None:
    """Put each field's rows on the axis that its annotation gives them, unless a marker has said where."""
    annotated = {key: declared[short_key(key)] for key in markings if short_key(key) in declared}
    rowed = {key: field for key, field in annotated.items() if is_by_row(markings[key].role)}
    axes = row_axes(rowed)
    axes |= {key: m.row_axis for key, field in rowed.items() for m in field.markers if m.row_axis}
    for key, axis in axes.items():
        role, fill, rules = markings[key]
        if isinstance(axis, str):
            markings[key] = Marking(
                role or (Layers() if axis == "in each item" else None if fill else Undeclared()), fill, rules
            )
        elif not (role and (role.row_axis or (axis < 0 and not isinstance(role, Rows)))):
            markings[key] = Marking(along(role, axis, join_path(place.path, key)), fill, rules)


def _fills(declared: Mapping[str, Declared], paths: Paths, place: Place) -> dict[str, Fill]:
    """By name, the fills that are declared here. A rule may name such a field though no shard has it."""
    fills = {name: m for name, field in declared.items() for m in field.markers if isinstance(m, Fill)}
    for parent in (place.short_path, place.path):
        fills |= {name: each.fill for name, each in paths.children.get(parent, {}).items() if each.fill}
    return fills


def _required(schema: type, keys: Sequence[Any], paths: Paths) -> list[tuple[str, str, list[int]]]:
    """The name and annotation of each field that may not be absent, and where its values may be."""
    indices: dict[Any, list[int]] = {}
    for index, key in enumerate(keys):
        indices.setdefault(short_key(key), []).append(index)
    needed = [(name, declared) for name, declared in fields_of(schema).items() if not declared.may_be_absent]
    return [
        (name, declared.resolved.text, indices.get(name, []))
        for name, declared in needed
        if not paths.marking(name, name).fill
    ]
