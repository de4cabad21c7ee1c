"""Which axis of each annotated array counts the batch's rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from ..markers import Marker, Offsets, Packed, Rows
from .records import Declared
from .shapes import ArraySpec

USUAL_NAMES = {"b", "B", "bs", "bsz", "batch", "batch_size"}
RowAxis = int | Literal["unclear", "in each item"]


def is_by_row(marker: Marker | None) -> bool:
    """Whether a field with this marker has an axis that counts rows."""
    return marker is None or (marker.per_row and not isinstance(marker, (Packed, Offsets)))


def row_axes(fields: Mapping[Any, Declared]) -> dict[Any, RowAxis]:
    """Where the rows are, for those per-row fields that do not have them on axis 0.

    Beside "b", "3 b t" has them on axis 1, and "... b t" on axis -2. Beside "b t", "t" may have none.
    """
    shapes = [_names(spec) for field in fields.values() for spec in field.array_specs]
    leading = {names[0] for names in shapes if names[0]}
    later = {name for names in shapes for name in names[1:] if name and name != names[0]}
    given = {m.name for field in fields.values() for m in field.markers if isinstance(m, Rows) and m.name}
    # Only the name can tell "t b d" beside "b" from "b t" beside "t".
    known = given or leading & USUAL_NAMES or later & USUAL_NAMES
    row_name = next(iter(known or leading)) if len(known or leading) == 1 else None
    firsts = (s.axes[0] for field in fields.values() for s in field.array_specs if s.variadic_at == 0)
    spread = {axis.value for axis in firsts if axis.kind == "named"}
    found: dict[Any, RowAxis] = {}
    for key, field in fields.items():
        places = [_places(spec, row_name) for spec in field.array_specs]
        is_fixed = all(spec.axes[0].kind == "fixed" for spec in field.array_specs)
        middles = {_names(spec)[spec.variadic_at] for spec in field.array_specs if spec.variadic_at}
        if middles & spread or (middles and spread and is_fixed):
            found[key] = "unclear"  # "3 *b t" beside "*b t"
        elif row_name in leading and any(_names(spec)[0] == row_name for spec in field.item_specs):
            found[key] = "in each item"
        elif any(places) and not all(0 in place or not place for place in places):
            common = set.intersection(*places)
            found[key] = max(common) if common and (known or is_fixed) else "unclear"
        elif not any(places) and any(_is_unclear(spec, later, row_name) for spec in field.array_specs):
            found[key] = "unclear"
    return found


def _names(spec: ArraySpec) -> list[str | None]:
    """That of a leading `*b` is left out, as `...` is: it stands for any number of axes."""
    names = [axis.value if axis.kind == "named" else None for axis in spec.axes]
    return [None, *names[1:]] if spec.variadic_at == 0 else names


def _places(spec: ArraySpec, row_name: str | None) -> set[int]:
    """The axis with this name, counted from each end from which it can be counted."""
    if row_name is None or row_name not in (names := _names(spec)):
        return set()
    index, many = names.index(row_name), spec.variadic_at
    return {index, index - len(names)} if many is None else {index if index < many else index - len(names)}


def _is_unclear(spec: ArraySpec, later: set[str], row_name: str | None) -> bool:
    """It leads with a name that another has later, or with a number of sections, as "3 n t" does."""
    names = _names(spec)
    return names[0] in later or (
        not row_name and spec.axes[0].kind == "fixed" and len(set(names) - {None}) > 1
    )
