"""NamedTuples, and tuples whose items are batches."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, TypeVar

from ..hints.records import declares_batch
from ..values import is_named_tuple
from .container import Container, Fields, Flat, has_own_concat

Batch = TypeVar("Batch")


class Unfused(tuple[Batch, ...]):
    """What `unfuse` returns. Its items move together, where a plain tuple in a batch has a cell per row."""

    __slots__ = ()


class NamedTupleContainer(Container):
    def accepts(self, cls: type) -> bool:
        return is_named_tuple(cls)

    def flatten(self, batch: Any) -> Flat:
        return (batch._fields, None), tuple(batch), None, type(batch)

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        return context._make(fields[name] for name in context._fields)

    def nests(self, cls: type) -> bool:
        return declares_batch(cls) or has_own_concat(cls)

    def schema(self, cls: type) -> type:
        return cls


class TupleContainer(Container):
    """Also opens a list, where that holds tracks."""

    is_positional = True

    def accepts(self, cls: type) -> bool:
        return issubclass(cls, (tuple, list))

    def flatten(self, batch: Any) -> Flat:
        return (tuple(range(len(batch))), None), batch, None, type(batch)

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        return context(fields.values())

    def nests(self, cls: type) -> bool:
        return issubclass(cls, Unfused)
