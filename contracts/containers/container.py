"""What the tree needs to know about a kind of container."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, TypeVar

from ..markers.marker import Marker
from ..markers.shared import Shared

T = TypeVar("T")
Fields = dict[Any, Any]

BROADCAST = Shared()
"""Marks one value that a container holds for all its rows: shared, unless it is marked per-row."""


class Opened(NamedTuple):
    """`markers` are the container's own defaults. `rows` is None unless the container knows its row count."""

    fields: Mapping[Any, Any]
    context: Any = None
    rows: int | None = None
    markers: Mapping[Any, Marker] = MappingProxyType({})


class Sectioned(NamedTuple):
    """A key in a container with several compartments. `fields` and `schema` may omit the section."""

    section: str
    name: Hashable

    def __str__(self) -> str:
        return f"{self.section}.{self.name}"


class Container:
    """Takes one kind of container apart, and puts it back together."""

    is_positional: ClassVar[bool] = False
    """Whether its items are batches that each get the whole of `schema` and `fields`."""

    is_plain: ClassVar[bool] = False
    """Whether, given no schema and no markers, its values alone say how it joins."""

    def accepts(self, cls: type) -> bool:
        raise NotImplementedError

    def open(self, batch: Any) -> Opened:
        raise NotImplementedError

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        """A container of `fields` with `rows` rows. The keys in `unrowed` are not per-row."""
        raise NotImplementedError

    def nests(self, cls: type) -> bool:
        """Whether an unmarked one inside a batch is a batch too, and not a shared value."""
        return True

    def schema(self, cls: type) -> type | None:
        """The class whose annotations describe the fields."""
        return None

    def own_method(self, cls: type, name: str, *, is_nested: bool) -> Any:
        """The class's own "concat" or "select", where that must be used in place of ours."""
        return own_concat(cls) if name == "concat" and is_nested else None

    def type_name(self, batch: Any) -> str:
        return type(batch).__qualname__


def per_class(function: Callable[[Any], T]) -> Callable[[type], T]:
    """Cache what depends on a class alone."""
    return functools.lru_cache(maxsize=1024)(function)


@per_class
def own_concat(cls: Any) -> Any:
    """A `concat` that takes the list of instances: a class or static method."""
    is_unbound = isinstance(inspect.getattr_static(cls, "concat", None), (classmethod, staticmethod))
    return cls.concat if is_unbound else None


def comes_from(cls: type, package: str, name: str) -> bool:
    """Recognise a library's class without importing the library."""
    return any(base.__name__ == name and base.__module__.partition(".")[0] == package for base in cls.__mro__)
