"""The two comments that the rules obey: `noqa` and `batchpact: producer`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from .analysis.scope import Module, Scope
from .analysis.syntax import Function
from .findings import Hazard
from .noqa import silenced_codes, silences

_PRODUCER = r"#\s*batchpact\s*:\s*producer\b"
# Only the mypy plugin reports this, and it obeys the same comment.
_DELETION = r"\b(del|delattr|__delattr__)\b[^#]*_ragged_idx"


class Suppressions:
    """The comments of one file that silence findings, and which of them have done so."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._used: set[tuple[int, str]] = set()

    def silence(self, codes: tuple[str, ...], hazard: Hazard) -> bool:
        """Whether a comment on one of the hazard's lines names one of these codes."""
        lines = {
            line for node in (hazard.node, *hazard.also) for line in _own_lines(node, self._module.lines)
        }
        found = {(line, code) for line in lines for code in codes if silences(self._comment(line), code)}
        self._used |= found
        return bool(found)

    def unused(self) -> Iterator[tuple[int, int, str]]:
        """The line, column and code of each `noqa: BP…` that has silenced nothing."""
        for line, content in enumerate(self._module.lines, 1):
            comment = self._comment(line) if "bp" in content.lower() else ""
            for code in silenced_codes(comment):
                for_mypy = code == "BP101" and re.search(_DELETION, content)
                if code.startswith("BP") and (line, code) not in self._used and not for_mypy:
                    yield line, len(content) - len(comment), code

    def _comment(self, line: int) -> str:
        # Telling comments from strings takes longer than the rules do.
        may_silence = re.search("(?i)noqa|ragged-write", self._module.lines[line - 1])
        return self._module.comments.get(line, "") if may_silence else ""


def _own_lines(node: ast.expr | ast.stmt, lines: Sequence[str]) -> range:
    """For a compound statement, only its header. Also those of the parentheses that a formatter adds."""
    parts = (getattr(node, name, None) for name in ("test", "iter", "subject"))
    header = next(filter(None, parts), None) if isinstance(node, ast.stmt) else None
    first = getattr(node, "lineno", 0)
    last = first if isinstance(node, ast.Try | ast.With) else getattr(header or node, "end_lineno", first)
    if last < len(lines) and lines[last].lstrip().startswith(")"):
        opening = getattr(header or node, "lineno", first) - 1
        if opening and re.search(r"(?<![\w)\]])\(\s*(#.*)?$", lines[opening - 1]):
            first, last = min(first, opening), last + 1
    return range(first, last + 1)


def declared_producers(module: Module) -> set[Scope]:
    """The comment declares the function or class that it is in or just above, or else the whole file."""
    if not re.search(_PRODUCER, module.text):
        return set()
    definitions: list[Function | ast.ClassDef] = []
    for scope in module.scopes:
        definitions += scope.all(ast.ClassDef)
        definitions += [] if isinstance(scope.node, ast.Module) else [scope.node]
    declared: set[Scope] = set()
    for line in (line for line, comment in module.comments.items() if re.search(_PRODUCER, comment)):
        around = [each for each in definitions if _first_line(module, each) <= line <= (each.end_lineno or 0)]
        if not around:
            return set(module.scopes)
        inner = max(around, key=lambda each: each.lineno)
        within = range(inner.lineno, (inner.end_lineno or 0) + 1)
        declared.update(scope for scope in module.scopes if getattr(scope.node, "lineno", 0) in within)
    return declared


def _first_line(module: Module, definition: Function | ast.ClassDef) -> int:
    line = min(each.lineno for each in (definition, *definition.decorator_list))
    while line > 1 and module.lines[line - 2].lstrip().startswith("#"):
        line -= 1
    return line
