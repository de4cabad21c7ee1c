"""UniRL's convention: dataclasses whose `field.metadata["kind"]` says how each field merges."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ..base.caches import per_class
from ..base.errors import call_theirs
from ..markers import Marker, Offsets, Packed, Reduced, Rows, Shared, Tracks
from ..values import is_lazy
from .container import Fields, Flat
from .data_classes import DataclassContainer

_OFFSETS = "_packed_cu_seqlens"
_BY_KIND: dict[str, Marker] = {
    "CONCAT": Rows(),
    "PACKED": Packed(_OFFSETS),
    "SHARED": Shared(),
    "MAX": Reduced("max"),
    "MIN": Reduced("min"),
    "SUM": Reduced("sum"),
    "MEAN": Reduced("mean"),
}


def _kind(field: dataclasses.Field[Any]) -> str | None:
    name = getattr(field.metadata.get("kind"), "name", None)
    return name if name in _BY_KIND else None


@per_class
def _markers(cls: Any) -> dict[str, Marker]:
    kinds = {field.name: _kind(field) or "SHARED" for field in dataclasses.fields(cls)}
    markers = {name: _BY_KIND[kind] for name, kind in kinds.items()}
    return markers | {_OFFSETS: Offsets()} if "PACKED" in kinds.values() else markers


def overrides(cls: type, name: str) -> bool:
    """Whether `name` is more than what a base class without fields gives to all its subclasses."""
    owners = [base for base in cls.__mro__ if name in vars(base)]
    return len(owners) > 1 or any(vars(owner).get("__dataclass_fields__") for owner in owners)


def _batch_size(batch: Any) -> int:
    return call_theirs(f"{type(batch).__name__}.batch_size", "container", "", lambda: int(batch.batch_size))


def _counts_items(batch: Any, name: str) -> bool:
    """Whether `batch_size` is the length of a list, which then holds a cell per row, and not tracks."""
    items = getattr(batch, name)
    if isinstance(items, Mapping) or _batch_size(batch) != len(items):
        return False
    longer = copy.copy(batch)
    object.__setattr__(longer, name, [*items, items[-1]])
    return _batch_size(longer) == len(items) + 1


class UniRLContainer(DataclassContainer):
    def accepts(self, cls: type) -> bool:
        return dataclasses.is_dataclass(cls) and any(map(_kind, dataclasses.fields(cls)))

    def flatten(self, batch: Any) -> Flat:
        markers, fields, tracks = _markers(type(batch)), self._attributes(batch), None
        if _OFFSETS in markers:
            fields[_OFFSETS] = getattr(batch, _OFFSETS, None)
        # The base class only counts its first field, and ours is the stricter count.
        rows = _batch_size(batch) if overrides(type(batch), "batch_size") else None
        # A class whose only rows are those of the batches it holds counts them its own way: they are tracks.
        per_row = [name for name, marker in markers.items() if rows is not None and marker.per_row]
        if len(per_row) == 1 and self._holds_batches(fields.get(per_row[0])):
            tracks = None if _counts_items(batch, per_row[0]) else per_row[0]
        (keys, derived), leaves, _, context = self._flat(batch, fields, rows)
        return (keys, (derived, tracks)), leaves, rows, context

    def markers(self, cls: type, structure: Any) -> Mapping[Any, Marker]:
        keys, (derived, tracks) = structure
        markers = {**super().markers(cls, (keys, derived)), **_markers(cls)}
        return markers | {tracks: Tracks()} if tracks else markers

    def _holds_batches(self, value: Any) -> bool:
        items = list(value.values()) if isinstance(value, Mapping) else value
        if not isinstance(items, (list, tuple)):
            return False
        return bool(items) and all(self.accepts(type(item)) and not is_lazy(item) for item in items)

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        if fields.get(_OFFSETS) is None:
            fields.pop(_OFFSETS, None)
        return super().rebuild(fields, context, rows, unrowed)

    def nests(self, cls: type) -> bool:
        return True

    def defers(self, cls: type, method: str, *, is_nested: bool) -> bool:
        return overrides(cls, method)
