"""Any other class that has its own `concat`. Its attributes are its fields."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from .container import Container, Fields, Opened, own_concat


class SelfJoiningContainer(Container):
    def accepts(self, cls: type) -> bool:
        return own_concat(cls) is not None and cls.__dictoffset__ != 0

    def open(self, batch: Any) -> Opened:
        return Opened(vars(batch), type(batch))

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        batch = object.__new__(context)
        vars(batch).update(fields)
        return batch

    def own_method(self, cls: type, name: str, *, is_nested: bool) -> Any:
        return super().own_method(cls, name, is_nested=True)
