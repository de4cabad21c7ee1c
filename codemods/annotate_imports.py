"""Add `from` imports to a module where isort, and so ruff, would have them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import libcst as cst
from libcst.helpers import get_full_name_for_node

_WIDTH = 88


def with_imports(
    body: Sequence[Any], imports: Mapping[str, set[str]], is_first_party: Callable[[str], bool]
) -> list[Any]:
    """They join the last run of imports in `body`: a script may set things up before it imports torch."""
    end = max((n + 1 for n, statement in enumerate(body) if import_in(statement)), default=0)
    start = end
    while start and import_in(body[start - 1]):
        start -= 1
    if not end and cst.Module(body).get_docstring() is not None:
        start = end = 1
    block = _Block(body[start:end], is_first_party)
    for module, names in sorted(imports.items()):
        block.add(module, names)
    lines, rest = block.lines, list(body[end:])
    if lines and start == end:
        lines[0] = below(lines[0], 1 if start else 0)
        if rest and not any(not line.comment for line in rest[0].leading_lines):
            rest[0] = below(rest[0], 2 if isinstance(rest[0], (cst.FunctionDef, cst.ClassDef)) else 1)
    return [*body[:start], *lines, *rest]


def import_in(statement: Any) -> cst.Import | cst.ImportFrom | None:
    is_alone = isinstance(statement, cst.SimpleStatementLine) and len(statement.body) == 1
    return (
        statement.body[0]
        if is_alone and isinstance(statement.body[0], (cst.Import, cst.ImportFrom))
        else None
    )


def _module_of(node: Any) -> str:
    if isinstance(node, cst.Import):
        return node.names[0].evaluated_name
    return "." * len(node.relative) + ((node.module and get_full_name_for_node(node.module)) or "")


def below(statement: Any, blank_lines: int) -> Any:
    """The statement, with this many blank lines above it and its comments."""
    lines = list(statement.leading_lines)
    while lines and not lines[0].comment:
        del lines[0]
    return statement.with_changes(leading_lines=[cst.EmptyLine()] * blank_lines + lines)


def _name_order(name: str) -> tuple[int, str]:
    """Constants, then classes, then the rest."""
    return 0 if name.isupper() and len(name) > 1 else 1 if name[0].isupper() else 2, name.lower()


def _statement(module: str, names: set[str], is_long: bool = False) -> Any:
    ordered = sorted(names, key=_name_order)
    text = f"from {module} import {', '.join(ordered)}"
    if is_long or len(text) > _WIDTH:
        text = f"from {module} import (\n" + "".join(f"    {name},\n" for name in ordered) + ")"
    return cst.parse_statement(text + "\n")


class _Block:
    def __init__(self, lines: Sequence[Any], is_first_party: Callable[[str], bool]) -> None:
        self.lines, self.is_first_party = list(lines), is_first_party

    def add(self, module: str, names: set[str]) -> None:
        plain = {name for name in names if " as " not in name}
        if plain and not self._extend(module, plain):
            self._insert(_statement(module, plain))
        for name in sorted(names - plain):
            self._insert(_statement(module, {name}))

    def _extend(self, module: str, names: set[str]) -> bool:
        """Add to the module's own statement, if it has one with no comment to lose."""
        for number, line in enumerate(self.lines):
            node = import_in(line)
            if not isinstance(node, cst.ImportFrom) or _module_of(node) != module:
                continue
            if isinstance(node.names, cst.ImportStar) or any(each.asname for each in node.names):
                continue
            if "#" not in cst.Module([]).code_for_node(node):
                names = names | {each.evaluated_name for each in node.names}
                is_long = isinstance(node.names[-1].comma, cst.Comma)
                self.lines[number] = line.with_changes(body=_statement(module, names, is_long).body)
                return True
        return False

    def _order(self, line: Any) -> tuple[Any, ...]:
        """Its section comes first: future, standard library, third party, first party, relative."""
        node = import_in(line)
        module = _module_of(node)
        package = module.partition(".")[0]
        sections = (
            package == "__future__",
            package in sys.stdlib_module_names,
            package and not self.is_first_party(package),
            package,
        )
        section = next((number for number, is_in in enumerate(sections) if is_in), len(sections))
        names = getattr(node, "names", ())
        first = _name_order(names[0].evaluated_name) if isinstance(names, Sequence) else ()
        return section, isinstance(node, cst.ImportFrom), module.lower(), first

    def _insert(self, new: Any) -> None:
        order, lines = self._order(new), self.lines
        at = max((n + 1 for n, line in enumerate(lines) if self._order(line) <= order), default=0)
        if at:
            new = below(new, int(self._order(lines[at - 1])[0] != order[0]))
        elif lines:
            new = new.with_changes(
                leading_lines=[each for each in lines[0].leading_lines if not each.comment]
            )
        if at < len(lines):
            lines[at] = below(lines[at], int(self._order(lines[at])[0] != order[0]))
        lines.insert(at, new)
