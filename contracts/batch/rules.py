"""The `schema` and `fields` arguments, and the order in which declarations of a field win."""

from __future__ import annotations

import contextlib
import copy
import re
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, get_args, get_origin

from ..base.caches import BoundedCache, weakly
from ..base.errors import ContractError
from ..base.modes import warn_once
from ..containers import container_for
from ..hints.nesting import UNKNOWN, Nesting
from ..hints.records import Declared, fields_of, markers_among, placed
from ..hints.resolve import Resolved, resolve
from ..hints.shapes import is_array_annotation
from ..markers import Fill, Groups, Holds, Marker, Padded, Rows
from ..markers.padded import PaddedAcross
from ..markers.value_rules import ValueRule
from ..values import MAX_DEPTH, join_path, show
from .near_misses import dead_ends, glob_regex, is_glob, near_misses, parents_of

CACHE = BoundedCache()
"""Parsed declarations, and the recipes compiled under them."""

# For each path a marker, a list of markers, or an annotation.
if TYPE_CHECKING:
    from typing_extensions import TypeForm

    FieldMarkers = Mapping[str, Marker | Sequence[Marker] | TypeForm[Any]]
else:
    FieldMarkers = Mapping[str, Any]

_LIBRARIES = {"builtins", "collections", "jaxtyping", "numpy", "torch", "types", "typing"}


class Marking(NamedTuple):
    """A field has at most one role, and perhaps a fill and value rules beside it."""

    role: Marker | None = None
    fill: Fill | None = None
    rules: tuple[ValueRule, ...] = ()

    @classmethod
    def of(cls, markers: Iterable[Marker], path: str) -> Marking:
        markers = list(markers)
        fills = [marker for marker in markers if isinstance(marker, Fill)]
        roles = [marker for marker in markers if not isinstance(marker, (Fill, ValueRule))]
        rules = tuple(dict.fromkeys(marker for marker in markers if isinstance(marker, ValueRule)))
        if len(roles) > 1 and all(role.per_row for role in roles):
            # Beside another per-row marker, Rows only names the count and the axis.
            axes = {role.row_axis for role in roles} - {0}
            roles = [role for role in roles if type(role) is not Rows] or roles[:1]
            roles = [along(role, axis, path) for role in roles for axis in axes] or roles
        if len(set(roles)) > 1 or len(set(fills)) > 1 or (fills and roles and not roles[0].per_row):
            problem = f"the markers {', '.join(map(repr, markers))} exclude each other"
            raise ContractError(problem, "declaration", path=path)
        return cls(roles[0] if roles else None, fills[0] if fills else None, rules)

    def over(self, weaker: Marking) -> Marking:
        is_overruled = self.needs_rows() and not (weaker.role and weaker.role.per_row)
        role = self.role or (None if is_overruled else weaker.role)
        replaced = self.replaced()
        kept = [rule for rule in weaker.rules if type(rule) not in replaced and rule not in self.rules]
        return Marking(role, self.fill or weaker.fill, (*self.rules, *kept))

    def replaced(self) -> set[type]:
        """The classes of weaker rules that give way: those of its own rules, and Groups to a bare Rows()."""
        return {type(rule) for rule in self.rules} - {Holds} | ({Groups} if self.role == _ROWS else set())

    def needs_rows(self) -> bool:
        """A fill and Groups both say that the field is per-row."""
        return bool(self.fill) or any(isinstance(rule, Groups) for rule in self.rules)

    def markers(self) -> list[Marker]:
        return [marker for marker in (self.role, self.fill, *self.rules) if marker]


UNMARKED = Marking()
_ROWS = Rows()


def along(role: Marker | None, axis: int, path: str) -> Marker:
    """A per-row role, for rows that are on this axis."""
    if role is None or isinstance(role, Rows):
        return Rows(dim=axis)
    if not isinstance(role, Padded) or role.dim == axis or axis < 0:
        raise ContractError(f"{role!r} cannot go with rows on axis {axis}", "declaration", path=path)
    return PaddedAcross(role, axis)


class Paths:
    """`fields`, parsed. With the schema, it is one third of a recipe's key."""

    # Whether a recipe was compiled since the keys were last searched for near misses.
    has_new_keys = False

    def __init__(self, nesting: Nesting, markings: dict[str, Marking], hints: Mapping[str, Resolved]) -> None:
        self.nesting = nesting
        self.markings = markings
        # The paths that the user wrote, and so can be warned of.
        self.written = tuple(markings)
        self.annotations = {path: Declared(hint, defaults_to_none=True) for path, hint in hints.items()}
        # Stands for this object in its own cache, where itself would make a cycle.
        self.token = object()
        # The most specific pattern comes first.
        globs = sorted(filter(is_glob, markings), key=len, reverse=True)
        self.globs = {glob: glob_regex(glob) for glob in globs}
        # The markings of the paths that are no globs, by parent and name.
        self.children: dict[str, dict[str, Marking]] = {}
        for path in (path for path in markings if path not in self.globs):
            parent, _, name = path.rpartition(".")
            self.children.setdefault(parent, {})[name] = markings[path]
        self._parents = {parent for path in markings for parent in parents_of(path)}
        # Recipes hold their markers, so with such a marker they must die with this object.
        holds_data = any(marker.may_hold_data() for each in markings.values() for marker in each.markers())
        holds_data |= any(_hint_key(hint.hint) is None for hint in hints.values())
        self.recipes = BoundedCache() if holds_data else CACHE

    def _matching(self, path: str, short_path: str) -> list[str]:
        return [
            glob for glob, regex in self.globs.items() if regex.fullmatch(path) or regex.fullmatch(short_path)
        ]

    def marking(self, path: str, short_path: str) -> Marking:
        found = self.markings.get(path) or self.markings.get(short_path) or UNMARKED
        for glob in self._matching(path, short_path):
            found = found.over(self.markings[glob])
        return found

    def annotate(
        self, declared: Mapping[str, Declared], keys: Mapping[Any, tuple[str, str]]
    ) -> dict[str, Declared]:
        """A class's annotations, with those of `fields` in their place. `keys` has each name's two paths."""
        result = dict(declared)
        for name, both in keys.items() if self.annotations else ():
            found = [self.annotations[p] for p in (*both, *self._matching(*both)) if p in self.annotations]
            if found and not (name in declared and declared[name].resolved.is_lost):
                result[name] = copy.copy(found[0])
                # Its markers are among the markings already. Here only a name for the rows is still needed.
                weaker = declared[name].markers if name in declared else ()
                named = [Rows(m.name) for m in found[0].markers if isinstance(m, Rows) and m.name]
                result[name].markers = (*named, *(m for m in weaker if m.per_row or not named))
                result[name].rules = declared[name].rules if name in declared else ()
        return result

    def warn_of_near_misses(
        self,
        keys: Iterable[tuple[str, str]],
        optional: Iterable[str] = (),
        with_cells: Iterable[tuple[str, str]] = (),
    ) -> None:
        """`keys` has both paths of each field of a batch, and `optional` those that a schema has."""
        self.has_new_keys = False
        patterns, keys = self.written, tuple(keys)
        misses = [
            (pattern, f"but the batch has {path!r}", "correct the path, or declare both")
            for pattern, path in near_misses(patterns, keys, frozenset(optional))
        ]
        for pattern, reason, fix in (*misses, *dead_ends(patterns, keys, with_cells)):
            problem = f"{pattern}: this path in `fields` matches nothing, {reason}"
            warn_once(f"{problem}\n  fix:      {fix}", (patterns, pattern, reason))

    def name_inside(self, path: str, short_path: str) -> bool:
        """Whether a path or glob starts with this one and a dot."""
        return path in self._parents or short_path in self._parents

    def may_match_inside(self, *paths: str) -> bool:
        stems = [re.split(r"[*?]", glob)[0] for glob in self.globs]
        return any(stem.startswith(path) or path.startswith(stem) for stem in stems for path in paths)

    def match_inside(self, value: Any, path: str, short_path: str, depth: int = 0) -> bool:
        """Whether a glob matches a part of this value and not, as "*" does, the whole of it."""
        container = container_for(type(value)) if self.globs and depth < MAX_DEPTH else None
        if container is None or container.is_positional:
            return False
        whole = set(self._matching(path, short_path))
        for key, item in container.fields(value).items():
            paths = join_path(path, key), join_path(short_path, key)
            if not whole.issuperset(self._matching(*paths)) or (
                item is not value and (self.name_inside(*paths) or self.match_inside(item, *paths, depth + 1))
            ):
                return True
        return False


_NO_PATHS = Paths(UNKNOWN, {}, {})


class Rules:
    """What the caller declared for one call."""

    # Set where rows are taken from one batch, which then need not be put in the form that joins.
    takes_rows = False

    def __init__(
        self,
        schema: type | None = None,
        fields: FieldMarkers | None = None,
        *,
        ids_may_repeat: bool = False,
        dense_may_be_ragged: bool = True,
    ) -> None:
        self.schema = schema
        self.paths = _NO_PATHS if schema is None and fields is None else _parsed(schema, fields)
        self.ids_may_repeat = ids_may_repeat
        self.dense_may_be_ragged = dense_may_be_ragged

    def __getstate__(self) -> dict[str, Any]:
        hints = {path: declared.resolved for path, declared in self.paths.annotations.items()}
        state = {**vars(self), "markings": self.paths.markings, "hints": hints}
        del state["paths"]
        return state | {"is_shallow": self.paths.nesting.is_shallow}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in ("schema", "ids_may_repeat", "dense_may_be_ragged")})
        nesting = Nesting(weakly(self.schema), is_shallow=state.get("is_shallow", False))
        self.paths = Paths(nesting, state["markings"], state.get("hints", {}))

    def with_markings(self, markings: Mapping[str, Marking]) -> Rules:
        """These rules, and further markings, over which those of `fields` win."""
        own = self.paths.markings
        merged = {path: own.get(path, UNMARKED).over(marking) for path, marking in markings.items()}
        return self._with(markings=own | merged)

    def made_shallow(self) -> Rules:
        """These rules as version 0.1 read them, which looked into no union or collection for a class."""
        return self._with(is_shallow=True)

    def _with(self, **changes: Any) -> Rules:
        rules = Rules.__new__(Rules)
        rules.__setstate__(self.__getstate__() | changes)
        rules.paths.written = self.paths.written
        return rules

    def summary(self) -> frozenset[str]:
        """What was declared, in a form that is the same in every process."""
        markings = self.paths.markings.items()
        named = {f"{path}: {type(marker).__name__}" for path, each in markings for marker in each.markers()}
        named |= {f"{path}: an annotation" for path in self.paths.annotations}
        return frozenset(named | ({f"schema {self.schema.__name__}"} if self.schema else set()))


def _parsed(schema: Any, fields: Any) -> Paths:
    if schema is not None and not (isinstance(schema, type) and fields_of(schema)):
        raise TypeError(
            f"schema must be a class with annotated fields, such as a TypedDict, not {show(schema)}"
        )
    if not (fields is None or type(fields) is dict or isinstance(fields, Mapping)):
        raise TypeError(f"fields must map paths to markers, not be {show(fields)}")
    fields, reference = fields or {}, weakly(schema)
    key = (
        reference,
        tuple(fields),
        *[tuple(given) if type(given) is list else given for given in fields.values()],
    )
    try:
        paths: Paths | None = CACHE.get(key)
    except TypeError:  # what cannot be hashed is no marker, as parsing will say
        paths = None
    if paths is not None:
        return paths
    # Equal jaxtyping annotations are distinct objects, so annotations go by what they say.
    hints = {path: given for path, given in fields.items() if _is_annotation(given)}
    if hints:
        key = (
            *key[:2],
            *(_hint_key(g) if p in hints else k for (p, g), k in zip(fields.items(), key[2:], strict=True)),
        )
        with contextlib.suppress(KeyError, TypeError):
            return CACHE[key]  # type: ignore[no-any-return]
    hints = {path: placed(resolve(hint, {})) for path, hint in hints.items()}
    paths = Paths(
        Nesting(reference), {p: _marking(p, hints.get(p, given)) for p, given in fields.items()}, hints
    )
    if None in key[2:]:  # an alias, say, which has no key where what it stands for has
        paths.recipes = BoundedCache()
    return CACHE.put(key, paths, len(fields)) if paths.recipes is CACHE else paths


def _is_annotation(given: Any) -> bool:
    if get_origin(given) is not None or given is Any or type(given).__name__ in ("TypeAliasType", "NewType"):
        return True
    return isinstance(given, type) and not issubclass(given, Marker)


def _hint_key(hint: Any) -> Hashable:
    """Stands for an annotation in the cache. None if it may refer to data, or to a class of the user's."""
    if isinstance(hint, Marker):
        return None if hint.may_hold_data() else hint
    if hint is type(None) or hint is ... or type(hint) in (str, int):
        return repr(hint)
    if is_array_annotation(hint):
        parts = hint.dtype, hint.array_type, hint.dim_str
    elif get_origin(hint) is not None:
        parts = get_origin(hint), *get_args(hint)
    else:
        module, name = getattr(hint, "__module__", ""), getattr(hint, "__name__", "")
        is_importable = getattr(sys.modules.get(module), name, None) is hint
        return hint if is_importable and module.partition(".")[0] in _LIBRARIES else None
    keys = tuple(map(_hint_key, parts))
    return None if None in keys else ("hint", *keys)


def _marking(path: object, given: object) -> Marking:
    if isinstance(given, Resolved) and isinstance(path, str):
        declared = Declared(given)
        if declared.resolved.problem:
            raise declared.resolved.error(path, "fields")
        return Marking.of((*declared.markers, *declared.rules), path)
    items = list(given) if isinstance(given, (list, tuple)) else [given]
    if not isinstance(path, str) or not items or len(markers_among(items)) != len(items):
        raise TypeError(
            "fields must map paths to markers or annotations, as in {'sigmas': Shared()}, "
            f"not {path!r} to {show(given)}"
        )
    return Marking.of(markers_among(items), path)
