"""Dataclasses: frozen or not, with slots, with fields outside `__init__`, with `__post_init__`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

from ..base.caches import per_class
from ..hints.records import declares_batch
from ..markers import Marker
from ..markers.shared import Derived
from .container import Container, Fields, Flat, has_own_concat
from .derived import RECOMPUTE, may_be_derived, recompute


@per_class
def _field_names(cls: Any) -> tuple[tuple[str, ...], frozenset[str]]:
    """All fields, and those that the constructor takes."""
    fields = dataclasses.fields(cls)
    return tuple(field.name for field in fields), frozenset(field.name for field in fields if field.init)


class DataclassContainer(Container):
    """The result is assembled field by field, since a constructor may transform its arguments once more."""

    def accepts(self, cls: type) -> bool:
        return dataclasses.is_dataclass(cls)

    def flatten(self, batch: Any) -> Flat:
        return self._flat(batch, self._attributes(batch), None)

    def _attributes(self, batch: Any) -> Fields:
        cls = type(batch)
        fields = {name: getattr(batch, name, None) for name in _field_names(cls)[0]}
        for name, value in getattr(batch, "__dict__", {}).items():
            if name not in fields and not _is_cache(cls, name):
                fields[name] = value
        return fields

    def _flat(self, batch: Any, fields: Fields, rows: int | None) -> Flat:
        given = _field_names(type(batch))[1]
        derived = [name for name in fields if name not in given and may_be_derived(batch, name)]
        return (tuple(fields), tuple(derived)), list(fields.values()), rows, type(batch)

    def markers(self, cls: type, structure: Any) -> Mapping[Any, Marker]:
        return dict.fromkeys(structure[1], Derived())

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        batch = object.__new__(context)
        stale = [name for name, value in fields.items() if value is RECOMPUTE]
        fresh = recompute(context, fields, stale, rows) if stale else {}
        for name, value in fields.items():
            if value is not RECOMPUTE:
                object.__setattr__(batch, name, value)
            elif name in fresh:
                object.__setattr__(batch, name, fresh[name])
        return batch

    def nests(self, cls: type) -> bool:
        return declares_batch(cls) or has_own_concat(cls)

    def schema(self, cls: type) -> type:
        return cls


def _is_cache(cls: type, name: str) -> bool:
    return name.startswith("__") or isinstance(getattr(cls, name, None), functools.cached_property)
