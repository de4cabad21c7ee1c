"""Turn an error into the words of a record, which quote none of the batch's text unless it is saved."""

from __future__ import annotations

import re
from typing import Any

from ..base.errors import ContractError

HIDDEN = "<text>"
_MAX_CHARACTERS = 600
_TOPIC_WORDS = 3
# From a quote that opens a string to the last one in the sentence, since a shortened repr may lack either.
_QUOTED = re.compile(r"""(?<!\w)b?['"](?:.*['"](?!\w)|.*)""", re.DOTALL)
_SIZES = re.compile(r"\[[^\]]*\]|\([^)]*\)|(?<!axis )-?\b(?:\d[\d.e+-]*|nan|inf)\b")
# Errors of these kinds give sizes, dtypes and annotations as `expected` and `found`.
_ABOUT_LAYOUT = {"device", "dtype", "offsets", "ragged", "rows", "shape"}


def is_text(key: str) -> bool:
    """Whether a key reads as a sentence, as in a dict by prompt, and not as the name of a field."""
    return len(key) > 64 or len(key.split()) > 2


def printable(text: str) -> str:
    """The text, with each control character written as its escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def words_of(fault: ContractError, *, may_quote: bool) -> dict[str, Any]:
    """The path, problem, expected and found of a fault, and its topic, which its repeats share."""
    path, problem = fault.path, fault.problem
    details = {"expected": fault.expected, "found": fault.found}
    numbers: dict[str, object] = {
        name: value for name, value in details.items() if isinstance(value, (int, float))
    }
    hidden_path = _without_text_keys(path)
    hidden = _QUOTED.sub(HIDDEN, problem.replace(path, hidden_path))
    if fault.kind == "shared" and len(numbers) < len(details):
        # A shared value may be any object, whose repr need not put its text in quotes.
        hidden = "is shared, but the shards differ" + (
            "" if fault.shard is None else f" at shard {fault.shard}"
        )
    if not may_quote:
        path, problem = hidden_path, hidden
        details = details if fault.kind in _ABOUT_LAYOUT and not _QUOTED.search(str(fault.found)) else numbers
    return {
        "path": path[:_MAX_CHARACTERS],
        "problem": problem[:_MAX_CHARACTERS],
        **{name: str(value)[:_MAX_CHARACTERS] for name, value in details.items() if value is not None},
        "topic": _topic(hidden_path[:_MAX_CHARACTERS], fault.kind, hidden),
    }


def _topic(path: str, kind: str, problem: str) -> str:
    """A problem says first what is wrong, and then where and beside what, which differs from call to call."""
    words = re.findall(r"\w+", _SIZES.sub("", problem).replace("rows", "row"))[:_TOPIC_WORDS]
    return " ".join([re.sub(r"\[\d+\]", "", path), kind, *(word[:20] for word in words)])


def _without_text_keys(path: str) -> str:
    """A key may hold dots itself, so all from the first step that holds a space is taken for one key."""
    steps = path.split(".")
    start = next((index for index, step in enumerate(steps) if is_text(step) or len(step.split()) > 1), None)
    if start is None or not is_text(".".join(steps[start:])):
        return path
    return ".".join([*steps[:start], HIDDEN])
