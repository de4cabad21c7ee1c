"""The two comments that the rules obey: `noqa` and `batchpact: producer`."""

from __future__ import annotations

import ast
import re

from .analysis.scope import Module, Scope
from .analysis.syntax import Function
from .findings import Hazard

_NOQA = r"(?i)#\s*noqa(?!\w)(?:\s*:\s*(?P<codes>[A-Z]+\d+(?:[,\s]+[A-Z]+\d+)*))?"
_PRODUCER = r"#\s*batchpact\s*:\s*producer\b"


def is_suppressed(module: Module, code: str, hazard: Hazard) -> bool:
    for line in {line for node in (hazard.node, *hazard.also) for line in _own_lines(node)}:
        if "noqa" not in module.lines[line - 1].lower():
            continue  # telling comments from strings takes longer than the rules do
        for found in re.finditer(_NOQA, module.comments.get(line, "")):
            if found["codes"] is None or code in re.split(r"[,\s]+", found["codes"].upper()):
                return True
    return False


def _own_lines(node: ast.expr | ast.stmt) -> range:
    """For a compound statement, only its header."""
    header = (
        getattr(node, "test", None) or getattr(node, "iter", None) if isinstance(node, ast.stmt) else None
    )
    first = getattr(node, "lineno", 0)
    last = first if isinstance(node, ast.Try) else getattr(header or node, "end_lineno", first)
    return range(first, last + 1)


def declared_producers(module: Module) -> set[Scope]:
    """The comment declares the function or class that it is in or just above, or else the whole file."""
    if not (module.mentions("batchpact") and re.search(_PRODUCER, module.text)):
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
