"""Dataclasses: frozen or not, with slots, with fields outside `__init__`, with `__post_init__`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

from ..hints.records import declares_batch
from ..markers.derived import RECOMPUTE, Derived, may_be_cache, recompute
from ..values import is_lazy, leading_size
from .container import Container, Fields, Opened, own_concat, per_class


@per_class
def _field_names(cls: Any) -> tuple[tuple[str, ...], frozenset[str]]:
    """All fields, and those that the constructor takes."""
    fields = dataclasses.fields(cls)
    return tuple(field.name for field in fields), frozenset(field.name for field in fields if field.init)


class DataclassContainer(Container):
    """The result is assembled field by field, since a constructor may transform its arguments once more."""

    def accepts(self, cls: type) -> bool:
        return dataclasses.is_dataclass(cls)

    def open(self, batch: Any) -> Opened:
        cls = type(batch)
        names, given = _field_names(cls)
        fields = {name: getattr(batch, name, None) for name in names}
        for name, value in getattr(batch, "__dict__", {}).items():
            if name not in fields and not _is_cache(cls, name):
                fields[name] = value
        if len(fields) == len(given):
            return Opened(fields, cls)
        derived, has_post_init = Derived(batch), hasattr(cls, "__post_init__")
        unrowed = [name for name, value in fields.items() if name not in given and not _has_rows(value)]
        return Opened(
            fields, cls, None, {name: derived for name in unrowed if has_post_init or may_be_cache(cls, name)}
        )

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
        return declares_batch(cls) or own_concat(cls) is not None

    def schema(self, cls: type) -> type:
        return cls


def _is_cache(cls: type, name: str) -> bool:
    return name.startswith("__") or isinstance(getattr(cls, name, None), functools.cached_property)


def _has_rows(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(leading_size(item) is not None for item in value.values())
    return is_lazy(value) or (not isinstance(value, tuple) and leading_size(value) is not None)
