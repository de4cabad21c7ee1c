"""Dicts and other mappings."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ..base.errors import ContractError
from ..markers import Marker
from ..markers.shared import Undeclared
from .container import Container, Fields, Flat
from .patches import patch_markers, pixels_of

_ATTRIBUTES = "__dict__"
_FIX = "say how with register(cls, adapter)"


class MappingContainer(Container):
    def accepts(self, cls: type) -> bool:
        return issubclass(cls, Mapping)

    def flatten(self, batch: Any) -> Flat:
        pixels = pixels_of(batch) if "pixel_values" in batch else None
        if type(batch) is not dict and (attributes := _attributes(batch)):
            return ((*batch, _ATTRIBUTES), pixels), (*batch.values(), attributes), None, batch
        return (tuple(batch), pixels), tuple(batch.values()), None, batch

    def markers(self, cls: type, structure: Any) -> Mapping[Any, Marker]:
        return patch_markers(*structure) | ({} if cls is dict else {_ATTRIBUTES: Undeclared()})

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        if (cls := type(context)) is dict:
            return fields
        attributes = fields.pop(_ATTRIBUTES, {})
        try:
            if isinstance(context, collections.defaultdict):
                batch = cls(context.default_factory, fields)
            else:
                batch = cls(**fields) if dataclasses.is_dataclass(cls) else cls(fields)
        except TypeError as cause:
            raise ContractError(
                f"{cls.__name__} cannot be built from a dict: {cause}", "container", fix=_FIX
            ) from cause
        if lost := [key for key, value in fields.items() if value is not None and key not in batch]:
            raise ContractError(
                f"{cls.__name__} loses {lost[0]!r} when it is built from a dict", "container", fix=_FIX
            )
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
    if isinstance(batch, collections.ChainMap) and value is batch.maps:
        return True
    return isinstance(value, Mapping) and list(value) == list(batch)
