"""Dicts that are copied at every branch, and compared when the branches meet.

A large one is kept as its recent changes on top of a part that its copies share, so that
neither step costs its size.
"""

from __future__ import annotations

from collections import ChainMap
from typing import Any, TypeVar, cast

_Entry = TypeVar("_Entry")
Table = dict[str, _Entry] | ChainMap[str, _Entry]

_FEW = 128
_NOTHING: dict[str, Any] = {}


def updated(table: Table[_Entry], changes: dict[str, _Entry]) -> Table[_Entry]:
    """A copy, with these entries."""
    if type(table) is dict and len(table) <= _FEW:
        return table | changes
    recent, shared = _parts(table)
    return table | changes if len(recent) ** 2 <= len(shared) else ChainMap(dict(changes), shared | recent)


def differing(first: Table[_Entry], second: Table[_Entry]) -> list[str]:
    """The keys that only one has, or that hold different objects."""
    (one, shared), (other, also_shared) = _parts(first), _parts(second)
    if shared is not also_shared:
        one, other = shared | one, also_shared | other
    elif shared:
        touched = {key: shared[key] for key in other | one if key in shared}
        one, other = touched | one, touched | other
    changed = [key for key, entry in other.items() if key not in one or one[key] is not entry]
    return changed + [key for key in one if key not in other]


def _parts(table: Table[_Entry]) -> tuple[dict[str, _Entry], dict[str, _Entry]]:
    return (table, _NOTHING) if isinstance(table, dict) else cast(Any, table.maps)
