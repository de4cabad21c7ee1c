"""Any other class that has its own `concat`. Its attributes are its fields."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from .container import Container, Fields, Flat, has_own_concat


class SelfJoiningContainer(Container):
    def accepts(self, cls: type) -> bool:
        return has_own_concat(cls) and cls.__dictoffset__ != 0

    def flatten(self, batch: Any) -> Flat:
        return (tuple(vars(batch)), None), tuple(vars(batch).values()), None, type(batch)

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        batch = object.__new__(context)
        vars(batch).update(fields)
        return batch

    def defers(self, cls: type, method: str, *, is_nested: bool) -> bool:
        return method == "concat"
