"""A user's own container, through the adapter given to `register`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, Protocol, TypeVar

from ..base.errors import call_theirs
from ..hints.records import as_record
from ..markers import Marker
from ..values import show
from .container import Container, Fields, Flat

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

    def _call(self, method: str, *arguments: Any) -> Any:
        name = f"{method} for {self.cls.__name__}"
        return call_theirs(name, "container", "", getattr(self.adapter, method), *arguments)

    def flatten(self, batch: Any) -> Flat:
        flat = self._call("flatten", batch)
        if not (isinstance(flat, tuple) and len(flat) == 2 and isinstance(flat[0], Mapping)):
            raise TypeError(f"flatten for {self.cls.__name__} must return (dict, context), not {show(flat)}")
        rows, markers = getattr(self.adapter, "rows", None), getattr(self.adapter, "markers", None)
        markers = (self._call("markers", batch) if callable(markers) else markers) or {}
        return (
            (tuple(flat[0]), tuple(markers.items())),
            tuple(flat[0].values()),
            rows and self._call("rows", batch),
            flat[1],
        )

    def markers(self, cls: type, structure: Any) -> Mapping[Any, Marker]:
        return dict(structure[1])

    def defers(self, cls: type, method: str, *, is_nested: bool) -> bool:
        return False

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        return self._call("unflatten", fields, context)

    def schema(self, cls: type) -> type | None:
        return as_record(cls)
