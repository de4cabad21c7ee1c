"""Dicts and other mappings."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ..errors import ContractError
from ..markers.shared import Shared
from .container import Container, Fields, Opened
from .patches import patch_markers

_ATTRIBUTES = "__dict__"
_FIX = "say how with register(cls, adapter)"


class MappingContainer(Container):
    is_plain = True

    def accepts(self, cls: type) -> bool:
        return issubclass(cls, Mapping)

    def open(self, batch: Any) -> Opened:
        if type(batch) is not dict and (attributes := _attributes(batch)):
            markers = {**patch_markers(batch), _ATTRIBUTES: Shared()}
            return Opened({**batch, _ATTRIBUTES: attributes}, batch, None, markers)
        return Opened(batch, batch, None, patch_markers(batch))

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        cls = type(context)
        if cls is dict:
            return fields
        attributes = fields.pop(_ATTRIBUTES, {})
        try:
            if isinstance(context, collections.defaultdict):
                batch = cls(context.default_factory, fields)
            else:
                batch = cls(**fields) if dataclasses.is_dataclass(cls) else cls(fields)
        except TypeError as cause:
            raise ContractError(f"{cls.__name__} cannot be built from a dict: {cause}", fix=_FIX) from cause
        if lost := [key for key, value in fields.items() if value is not None and key not in batch]:
            raise ContractError(f"{cls.__name__} loses {lost[0]!r} when it is built from a dict", fix=_FIX)
        for name, value in attributes.items():
            object.__setattr__(batch, name, value)
        return batch

    def schema(self, cls: type) -> type | None:
        return cls if dataclasses.is_dataclass(cls) else None


def _attributes(batch: Mapping[Any, Any]) -> dict[str, Any]:
    """What a subclass keeps beside its items, leaving out the mapping that holds those."""
    return {
        name: value
        for name, value in getattr(batch, "__dict__", {}).items()
        if name[0] != "_" and value is not None and name not in batch and not _holds_items(value, batch)
    }


def _holds_items(value: Any, batch: Mapping[Any, Any]) -> bool:
    return isinstance(value, Mapping) and list(value) == list(batch)
