"""Read a comment that silences a finding. `batchpact check` and the mypy plugin both go by this."""

from __future__ import annotations

import re

_NOQA = r"(?i)#\s*noqa(?!\w)(?:\s*:\s*(?P<codes>[A-Z]+\d+(?:[,\s]+[A-Z]+\d+)*))?"
_MYPY_IGNORE = r"#\s*type:\s*ignore\[[^]]*(?<![\w-])ragged-write(?![\w-])"


def silenced_codes(comment: str) -> list[str]:
    """The codes that follow `noqa:`, in upper case."""
    return [
        code
        for found in re.finditer(_NOQA, comment)
        for code in re.findall(r"\w+", (found["codes"] or "").upper())
    ]


def silences(comment: str, code: str) -> bool:
    """Whether it names the code, is a bare `noqa`, or is mypy's way to allow what BP101 reports."""
    bare = any(found["codes"] is None for found in re.finditer(_NOQA, comment))
    return bare or code in silenced_codes(comment) or (code == "BP101" and allows_in_mypy(comment))


def allows_in_mypy(comment: str) -> bool:
    return bool(re.search(_MYPY_IGNORE, comment))
