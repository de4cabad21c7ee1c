"""The `schema` and `fields` arguments, and the order in which declarations of a field win."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..containers import container_for
from ..errors import ContractError
from ..hints.records import fields_of, markers_among
from ..markers.fill import Fill
from ..markers.marker import Marker
from ..markers.rows import Rows
from ..values import MAX_DEPTH, join_path, show

FieldMarkers = Mapping[str, Marker | Sequence[Marker]]


class Marking(NamedTuple):
    """A field has at most one role, and perhaps a fill beside it."""

    role: Marker | None = None
    fill: Fill | None = None

    @classmethod
    def of(cls, markers: Iterable[Marker], path: str) -> Marking:
        markers = list(markers)
        fills = [marker for marker in markers if isinstance(marker, Fill)]
        roles = [marker for marker in markers if not isinstance(marker, Fill)]
        if len(roles) > 1 and all(role.per_row for role in roles):
            # Beside another per-row marker, Rows only names the count.
            roles = [role for role in roles if type(role) is not Rows] or roles[:1]
        if len(set(roles)) > 1 or len(set(fills)) > 1 or (fills and roles and not roles[0].per_row):
            raise ContractError(f"the markers {', '.join(map(repr, markers))} exclude each other", path=path)
        return cls(roles[0] if roles else None, fills[0] if fills else None)

    def over(self, weaker: Marking) -> Marking:
        # A fill says that the field is per-row.
        role = self.role or (weaker.role if not self.fill or (weaker.role and weaker.role.per_row) else None)
        return Marking(role, self.fill or weaker.fill)


UNMARKED = Marking()


class Rules:
    """What the caller declared for one call."""

    def __init__(
        self,
        schema: type | None = None,
        fields: FieldMarkers | None = None,
        *,
        ids_may_repeat: bool = False,
        dense_may_be_ragged: bool = True,
    ) -> None:
        if schema is not None and not (isinstance(schema, type) and fields_of(schema)):
            raise TypeError(
                f"schema must be a class with annotated fields, such as a TypedDict, not {show(schema)}"
            )
        if fields is not None and not isinstance(fields, Mapping):
            raise TypeError(f"fields must map paths to markers, not be {show(fields)}")
        self.schema = schema
        self.ids_may_repeat = ids_may_repeat
        self.dense_may_be_ragged = dense_may_be_ragged
        self.markings = {path: _marking(path, markers) for path, markers in fields.items()} if fields else {}
        # The most specific pattern comes first.
        self.globs = sorted(
            (path for path in self.markings if "*" in path or "?" in path), key=len, reverse=True
        )

    def marking(self, path: str, short_path: str) -> Marking:
        found = self.markings.get(path) or self.markings.get(short_path) or UNMARKED
        for glob in self.globs:
            if _matches(glob, path, short_path):
                found = found.over(self.markings[glob])
        return found

    def reach_inside(self, value: Any, path: str, short_path: str, depth: int = 0) -> bool:
        """Whether `fields` names something inside this value."""
        if any(known.startswith((f"{path}.", f"{short_path}.")) for known in self.markings):
            return True
        container = container_for(type(value)) if self.globs and depth < MAX_DEPTH else None
        if container is None or container.is_positional:
            return False
        for key, item in container.open(value).fields.items():
            paths = join_path(path, key), join_path(short_path, key)
            # A glob that matches the value itself, such as "*", says nothing more about its parts.
            if any(_matches(glob, *paths) and not _matches(glob, path, short_path) for glob in self.globs):
                return True
            if item is not value and self.reach_inside(item, *paths, depth + 1):
                return True
        return False

    def summary(self) -> frozenset[str]:
        """What was declared, in a form that is the same in every process."""
        named = {
            f"{path}: {type(m).__name__}" for path, marking in self.markings.items() for m in marking if m
        }
        return frozenset(named | ({f"schema {self.schema.__name__}"} if self.schema else set()))


def _matches(glob: str, path: str, short_path: str) -> bool:
    return bool(_pattern(glob).fullmatch(path) or _pattern(glob).fullmatch(short_path))


def _marking(path: object, given: object) -> Marking:
    items = list(given) if isinstance(given, (list, tuple)) else [given]
    if not isinstance(path, str) or not items or len(markers_among(items)) != len(items):
        raise TypeError(
            f"fields must map paths to markers, as in {{'sigmas': Shared()}}, not {path!r} to {show(given)}"
        )
    return Marking.of(markers_among(items), path)


@functools.lru_cache(maxsize=1024)
def _pattern(glob: str) -> re.Pattern[str]:
    # Not fnmatch, to which the brackets of `parts[0]` would be a set of characters.
    return re.compile(re.escape(glob).replace(r"\*", ".*").replace(r"\?", "."))
