"""Which axis of each annotated array counts the batch's rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ..markers import Marker, Offsets, Packed
from .shapes import ArraySpec

_USUAL_NAMES = {"b", "bs", "bsz", "batch", "batch_size", "rows"}


def is_by_row(marker: Marker | None) -> bool:
    """Whether a field with this marker has an axis that counts rows."""
    return marker is None or (marker.per_row and not isinstance(marker, (Packed, Offsets)))


def row_axes(specs: Mapping[Any, ArraySpec], declared_names: Collection[str] = ()) -> dict[Any, int | None]:
    """The per-row fields whose rows are not on axis 0: each with its axis, or None where that is unclear.

    With "b" and "3 b t" the second has axis 1. With "b t" and "t" the second has none.
    """
    axes = {
        key: [axis.value if axis.kind == "named" else None for axis in spec.axes[: spec.variadic_at]]
        for key, spec in specs.items()
    }
    leading = {names[0] for names in axes.values() if names and names[0]}
    later = {name for names in axes.values() for name in names[1:] if name and name != names[0]}
    # Only the name can tell "t b d" beside "b" from "b t" beside "t".
    usual = {name for name in leading or later if name.lower() in _USUAL_NAMES}
    candidates = set(declared_names) or usual or leading
    row_name = next(iter(candidates)) if len(candidates) == 1 else None
    found: dict[Any, int | None] = {}
    for key, names in axes.items():
        if row_name and row_name in names[1:] and names[0] != row_name:
            found[key] = names.index(row_name)
        elif names and names[0] in later and names[0] != row_name:
            found[key] = None
    return found
