"""A user's own container, through the adapter given to `register`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Protocol, TypeVar

from ..hints.records import as_record
from ..values import show
from .container import Container, Fields, Opened

Batch = TypeVar("Batch")


class Adapter(Protocol[Batch]):
    def flatten(self, batch: Batch, /) -> tuple[Mapping[Any, Any], Any]: ...

    def unflatten(self, fields: Fields, context: Any, /) -> Batch: ...


class RegisteredContainer(Container):
    def __init__(self, cls: type, adapter: Adapter[Any]) -> None:
        if not isinstance(cls, type):
            raise TypeError(f"register takes a class, not {show(cls)}")
        for name in ("flatten", "unflatten"):
            if not callable(getattr(adapter, name, None)):
                raise TypeError(f"the adapter for {cls.__name__} has no method {name}")
        self.cls = cls
        self.adapter = adapter

    def accepts(self, cls: type) -> bool:
        return issubclass(cls, self.cls)

    def open(self, batch: Any) -> Opened:
        flat = self.adapter.flatten(batch)
        if not (isinstance(flat, tuple) and len(flat) == 2 and isinstance(flat[0], Mapping)):
            raise TypeError(f"flatten for {self.cls.__name__} must return (dict, context), not {show(flat)}")
        rows, markers = getattr(self.adapter, "rows", None), getattr(self.adapter, "markers", None)
        return Opened(*flat, rows and rows(batch), (markers(batch) if callable(markers) else markers) or {})

    def own_method(self, cls: type, name: str, *, is_nested: bool) -> None:
        return None

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        return self.adapter.unflatten(fields, context)

    def schema(self, cls: type) -> type | None:
        return as_record(cls)
