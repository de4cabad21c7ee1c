"""What the engine needs to know about a kind of container."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ..base.caches import per_class
from ..markers import Marker

Fields = dict[Any, Any]
Structure = tuple[tuple[Any, ...], Hashable]
"""A batch's keys, and whatever else `keys` and `markers` need. It holds no value of the batch."""

Flat = tuple[Structure, Sequence[Any], int | None, Any]
"""The structure, a leaf for each key, the row count if the container knows it, and a context to rebuild."""

Builder = Callable[[Sequence[Any], Any, int], Any]
"""Makes a batch from its leaves, a context and a row count."""


class Sectioned(NamedTuple):
    """A key in a container with several compartments. `fields` and `schema` may omit the section."""

    section: str
    name: Hashable

    def __str__(self) -> str:
        return f"{self.section}.{self.name}"


def short_key(key: Any) -> Any:
    return key.name if type(key) is Sectioned else key


class Container:
    """Takes one kind of container apart, one level deep, and puts it back together.

    `flatten` and the builder run on every call. The other methods run once for each structure.
    """

    is_positional: ClassVar[bool] = False
    """Whether its items are batches that each get the whole of `schema` and `fields`."""

    keeps_rows_first: ClassVar[bool] = False
    """Whether, once it has a row count, every array in it must have the rows on axis 0."""

    def accepts(self, cls: type) -> bool:
        raise NotImplementedError

    def flatten(self, batch: Any) -> Flat:
        raise NotImplementedError

    def flatten_as_it_is(self, batch: Any) -> Flat:
        """For taking rows, where `flatten` has changed a value's form so that shards can join."""
        return self.flatten(batch)

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        """A container of `fields` with `rows` rows. The keys in `unrowed` are not per-row."""
        raise NotImplementedError

    def builder(self, keys: Sequence[Any], unrowed: Collection[Any]) -> Builder:
        """`rebuild` for these keys. Override this instead, where work can be done ahead."""
        return lambda leaves, context, rows: self.rebuild(dict(zip(keys, leaves)), context, rows, unrowed)

    def keys(self, structure: Structure) -> tuple[Any, ...]:
        return structure[0]

    def markers(self, cls: type, structure: Structure) -> Mapping[Any, Marker]:
        """The markers that the container's own conventions give to its fields."""
        return {}

    def fields(self, batch: Any) -> Fields:
        structure, leaves, _, _ = self.flatten(batch)
        return dict(zip(self.keys(structure), leaves, strict=True))

    def nests(self, cls: type) -> bool:
        """Whether an unmarked one inside a batch is a batch too, and not a shared value."""
        return True

    def schema(self, cls: type) -> type | None:
        """The class whose annotations describe the fields."""
        return None

    def defers(self, cls: type, method: str, *, is_nested: bool) -> bool:
        """Whether the class's own "concat" or "select" must be used in place of ours."""
        return method == "concat" and is_nested and has_own_concat(cls)

    def type_name(self, batch: Any) -> str:
        return type(batch).__qualname__


@per_class
def has_own_concat(cls: type) -> bool:
    """Whether it has a `concat` that takes the list of instances: a class or static method."""
    return isinstance(inspect.getattr_static(cls, "concat", None), (classmethod, staticmethod))


def comes_from(cls: type, package: str, name: str) -> bool:
    """Recognise a library's class without importing the library."""
    return any(base.__name__ == name and base.__module__.partition(".")[0] == package for base in cls.__mro__)
