"""Which of a function's mappings leave it as training data, and the fields that they have."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from . import vocabulary
from .flow import flow_of
from .scope import Scope
from .values import (
    ANY_KEY,
    Aggregate,
    Column,
    Mapping,
    Row,
    Rows,
    Store,
    Unknown,
    Value,
    columns,
    leaves,
    main,
)


class Field(NamedTuple):
    """A key of a batch. `makers` are the classes that the batch is or lies in, innermost first."""

    batch: Mapping
    key: str
    value: Value
    makers: tuple[str, ...]

    @property
    def stores(self) -> tuple[Store, ...]:
        return self.batch.stores.get(self.key, ())

    @property
    def names(self) -> tuple[str, ...]:
        """The strings that the key may be. Empty if the function does not spell them out."""
        if self.key != ANY_KEY:
            return (self.key,)
        keys = [store.key_value for store in self.stores]
        if not all(isinstance(key, Unknown) and key.strings for key in keys):
            return ()
        return tuple(dict.fromkeys(name for key in keys if isinstance(key, Unknown) for name in key.strings))

    @property
    def shown(self) -> str:
        """The key, for a message."""
        if self.names:
            return "/".join(f"`{name}`" for name in self.names[:3]) + ("/…" if self.names[3:] else "")
        return "a key"

    @property
    def is_merged(self) -> bool:
        """Whether it goes into a container that is made to be joined with other workers'."""
        return not vocabulary.MERGED.isdisjoint(self.makers)

    @property
    def is_beside_rows(self) -> bool:
        """Whether its mapping evidently has rows: another column, or a key such as `input_ids`."""
        others = columns(self.batch).keys() - {self.key}
        return bool(others) or not set(vocabulary.ID_LISTS).isdisjoint(self.batch.fields)

    def is_named(self, words: frozenset[str], tested: frozenset[str] = frozenset()) -> bool:
        """Whether its key, or the `tested` field of the rows, has one of these words."""
        return any(vocabulary.has(name, words) for name in (*self.names, *tested))


def fields(scope: Scope) -> Iterator[Field]:
    """Each field of each mapping that the function hands on, unless it is settings, metrics or a request."""
    if vocabulary.is_reporting(scope.name) and not scope.declared:
        return
    seen: set[int] = set()
    for value in flow_of(scope).handed_on:
        yield from _fields(value, (), seen, declared=scope.declared)


def _fields(value: Value, makers: tuple[str, ...], seen: set[int], *, declared: bool) -> Iterator[Field]:
    for batch in leaves(value):
        if not isinstance(batch, Mapping) or id(batch) in seen or not (declared or _is_data(batch)):
            continue
        seen.add(id(batch))
        within = (batch.maker, *makers) if batch.maker else makers
        for key, field in batch.fields.items():
            if declared or not vocabulary.is_not_data(key):
                if batch.base != Unknown("self"):  # an object's own state is no batch, but may hold one
                    yield Field(batch, key, field, within)
                yield from _fields(field, within, seen, declared=declared)


def _is_data(batch: Mapping) -> bool:
    """A mapping that is handed on is data, unless its keys or class say otherwise. Its name breaks a tie."""
    settings = (batch.fields[key] for key in vocabulary.SETTINGS_KEYS if key in batch.fields)
    if not all(isinstance(main(value), Column) for value in settings):
        return False
    if batch.maker:
        return not vocabulary.is_not_data(batch.maker)
    return not set(vocabulary.ID_LISTS).isdisjoint(batch.fields) or not vocabulary.is_not_data(batch.name)


def is_checked(scope: Scope, rows: Rows, fields: frozenset[str]) -> bool:
    """Whether the function asserts something of these fields of these rows, or raises on a test of them."""
    tests = (test for test in flow_of(scope).checks if isinstance(test, Row | Aggregate))
    return any(test.rows & rows and test.fields & fields and not _spares_absence(test) for test in tests)


def _spares_absence(test: Row | Aggregate) -> bool:
    """True for `row.image is None or row.image.mode == "RGB"`, which a row without an image passes."""
    return test.asks == "contents" and test.present is False
