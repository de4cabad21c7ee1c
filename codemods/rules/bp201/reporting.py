"""Put a finding together: its message, its fix, and what the fix changes for consumers."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

from ...analysis.syntax import (
    listed,
    text,
)
from ...edits import Edit
from ...findings import Before, Change, Fix, Hazard
from .entries import Entry
from .producers import Producer


def combined(fixes: Iterable[Fix | None]) -> Fix | None:
    """All of them, or None if any one is not possible."""
    edits: list[Edit] = []
    risks: list[str] = []
    changes: list[Change] = []
    lengthens = False
    for fix in fixes:
        if fix is None:
            return None
        edits += fix.edits
        risks += [risk for risk in fix.risks if risk not in risks]
        changes += [change for change in fix.changes if change not in changes]
        lengthens |= fix.lengthens
    return Fix(edits, risks, changes, lengthens)


def change(
    producer: Producer,
    mapping: ast.expr,
    entry: Entry,
    *,
    before: Before = "missing",
    mended: tuple[ast.expr, ...] = (),
) -> Fix:
    made = Change(mapping, entry.names, before, "none" if producer.is_row else "rows", mended=mended)
    if entry.names in ((entry.key,), ()):
        return Fix([], [unspelled(entry.key or f"**{text(entry.value)}")], [made._replace(keys=())])
    kept = isinstance(mapping, ast.Attribute) and text(mapping.value) == "self"
    return Fix(
        [],
        [f"`{text(mapping)}` outlives the call, and may keep the fill of an earlier one"] if kept else [],
        [made],
    )


def unspelled(key: str) -> str:
    return f"the key `{key}` is not spelled out here, so the code that reads it can't all be found"


def hazard(
    node: ast.expr | ast.stmt,
    producer: Producer,
    entries: Sequence[Entry],
    fix: Fix | None,
    *,
    before: Before = "missing",
) -> Hazard:
    names = list(dict.fromkeys(f"`{name}`" for each in entries for name in each.names))
    keys, are = listed(names or ["a key"]), "are" if len(names) > 1 else "is"
    also = [each.value for each in entries if hasattr(each.value, "lineno")]
    if fix and fix.lengthens:
        fix = combined([fix, Fix([], changes=[each._replace(before="short") for each in fix.changes])])
    if producer.is_row:
        message = f"{keys} {are} in some rows and not in others, so the keys of a batch depend on its rows"
        return Hazard(
            node, message, "give every row the same keys, with None where it lacks a value", fix, also
        )
    deciders = {
        "some": "whether any row has data",
        "every": "whether every row has data",
        "first": "its first row",
    }
    decider = deciders[producer.guard.kind] if producer.guard else "a condition"
    states = {
        "missing": "in a shard or not",
        "none": "None or one value per row",
        "short": "empty or one value per row",
    }
    message = f"{keys} {are} {states[before]}, depending on {decider}, so shards do not merge row for row"
    advice = "always give one entry per row, with None where a row lacks the value"
    if fix is None:
        unknown = not all(each.names for each in entries)
        advice += (
            "; the keys that are merged in are not known here, so fix the code that makes them"
            if unknown
            else "; where it must be a tensor, fill in a default or declare the field with `Fill`"
        )
    return Hazard(node, message, advice, fix, also)
