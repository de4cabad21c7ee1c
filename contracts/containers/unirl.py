"""UniRL's convention: dataclasses whose `field.metadata["kind"]` says how each field merges."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ..markers.marker import Marker
from ..markers.offsets import Offsets
from ..markers.packed import Packed
from ..markers.reduced import Reduced
from ..markers.rows import Rows
from ..markers.shared import Shared
from ..markers.tracks import Tracks
from ..values import is_lazy
from .container import Fields, Opened, per_class
from .data_classes import DataclassContainer

_OFFSETS = "_packed_cu_seqlens"
_ROWS, _TRACKS = Rows(), Tracks()
_BY_KIND: dict[str, Marker] = {
    "CONCAT": _ROWS,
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


def _counts_items(batch: Any, name: str) -> bool:
    """Whether `batch_size` is the length of a list, which then holds a cell per row, and not tracks."""
    items = getattr(batch, name)
    if isinstance(items, Mapping) or batch.batch_size != len(items):
        return False
    longer = copy.copy(batch)
    object.__setattr__(longer, name, [*items, items[-1]])
    return bool(longer.batch_size == len(items) + 1)


class UniRLContainer(DataclassContainer):
    def accepts(self, cls: type) -> bool:
        return dataclasses.is_dataclass(cls) and any(map(_kind, dataclasses.fields(cls)))

    def open(self, batch: Any) -> Opened:
        cls = type(batch)
        opened = super().open(batch)
        markers = {**opened.markers, **_markers(cls)}
        fields = (
            {**opened.fields, _OFFSETS: getattr(batch, _OFFSETS, None)}
            if _OFFSETS in markers
            else opened.fields
        )
        if not overrides(cls, "batch_size"):
            # The base class only counts its first field, and ours is the stricter count.
            return Opened(fields, opened.context, None, markers)
        # A class whose only rows are those of the batches it holds counts them its own way: they are tracks.
        per_row = [name for name, marker in markers.items() if marker.per_row]
        if (
            len(per_row) == 1
            and self._holds_batches(fields.get(per_row[0]))
            and not _counts_items(batch, per_row[0])
        ):
            markers = markers | {per_row[0]: _TRACKS}
        return Opened(fields, opened.context, int(batch.batch_size), markers)

    def _holds_batches(self, value: Any) -> bool:
        items = (
            value.values()
            if isinstance(value, Mapping)
            else value
            if isinstance(value, (list, tuple))
            else ()
        )
        return bool(items) and all(self.accepts(type(item)) and not is_lazy(item) for item in items)

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        if fields.get(_OFFSETS) is None:
            fields.pop(_OFFSETS, None)
        return super().rebuild(fields, context, rows, unrowed)

    def nests(self, cls: type) -> bool:
        return True

    def own_method(self, cls: type, name: str, *, is_nested: bool) -> Any:
        return getattr(cls, name) if overrides(cls, name) else None
