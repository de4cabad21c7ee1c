"""Remember what was worked out from a class or a structure, without keeping either alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

MAX_CACHED_FIELDS = 1 << 15
_NOTES = "__batchpact_notes__"
_by_class: list[dict[int, Any]] = []


class BoundedCache(dict[Hashable, Any]):
    """Starts afresh once its entries describe too many fields. A lost race only repeats some work."""

    fields = 0

    def put(self, key: Hashable, value: T, fields: int) -> T:
        if self.fields + fields >= MAX_CACHED_FIELDS:
            self.clear()
            self.fields = 0
        if fields < MAX_CACHED_FIELDS:
            self.fields += fields + 1
            self[key] = value
        return value


def per_class(function: Callable[[Any], T]) -> Callable[[type], T]:
    """Cache what depends on a class alone. A result that refers to its class belongs in `notes_on`."""
    # By id, since a WeakKeyDictionary's lookup is written in Python and every operation makes several.
    results: dict[int, tuple[T, weakref.ref[type]]] = {}
    _by_class.append(results)

    def add(cls: type, key: int) -> tuple[T, object]:
        return results.setdefault(key, (function(cls), weakref.ref(cls, lambda _: results.pop(key, None))))

    def cached(cls: type) -> T:
        return (results.get(id(cls)) or add(cls, id(cls)))[0]

    return cached


def forget_classes() -> None:
    """Call this when a class has come to mean something else, as by `register`."""
    for results in _by_class:
        results.clear()


def weakly(cls: type | None) -> Callable[[], type | None]:
    """A weak reference, which stands for its class in a key and in a recipe."""
    return type(None) if cls is None else weakref.ref(cls)


class _Notes(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # a class that is pickled by value leaves them behind


def notes_on(cls: type) -> dict[str, Any]:
    """A dict that the class itself holds, so that what is in it may refer to the class and die with it."""
    notes = vars(cls).get(_NOTES)
    if type(notes) is not _Notes:
        type.__setattr__(cls, _NOTES, notes := _Notes())
    return notes
