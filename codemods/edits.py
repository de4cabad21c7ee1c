"""The changes that a rule can ask for. They name `ast` nodes, and `rewrite` makes them with libcst.

In `code`, the name KEPT stands for the node `keep`, which moves with its own formatting and comments.
"""

import ast
import re
from collections.abc import Iterable
from typing import NamedTuple

KEPT = "__kept__"


class Replace(NamedTuple):
    node: ast.expr
    code: str
    keep: ast.expr | None = None


class ReplaceStatement(NamedTuple):
    """Empty `code` removes the statement."""

    node: ast.stmt
    code: str
    keep: ast.expr | None = None


class Insert(NamedTuple):
    """Add statements before `node`."""

    node: ast.stmt
    code: str


class AddElse(NamedTuple):
    node: ast.If
    code: str


class Unwrap(NamedTuple):
    """Replace an `if` by its body."""

    node: ast.If


class ChangeArguments(NamedTuple):
    """Append arguments, after dropping the keywords named and any positional ones past `positional`."""

    node: ast.Call
    add: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    positional: int | None = None


class AddItems(NamedTuple):
    node: ast.Dict
    items: tuple[str, ...]


class DropFilters(NamedTuple):
    """Remove the `if` clauses of a comprehension's first `for`."""

    node: ast.ListComp | ast.DictComp | ast.GeneratorExp


class Shell(NamedTuple):
    """An `if` or a loop that has nothing to do once its `work` is removed."""

    node: ast.If | ast.For
    work: frozenset[ast.stmt]


class DropUse(NamedTuple):
    """Another edit removes `read`. Once all `total` reads of its variable are gone, `statements` go too."""

    read: ast.Name
    total: int
    statements: tuple[ast.stmt, ...]
    around: tuple[Shell, ...]


class Import(NamedTuple):
    """`from module import name as alias`, or `import module as alias` if there is no name."""

    module: str
    name: str | None
    alias: str

    @property
    def code(self) -> str:
        statement = f"from {self.module} import {self.name}" if self.name else f"import {self.module}"
        return statement if self.alias == (self.name or self.module) else f"{statement} as {self.alias}"


NodeEdit = Replace | ReplaceStatement | Insert | AddElse | Unwrap | ChangeArguments | AddItems | DropFilters
Edit = NodeEdit | Import


def settled(edits: Iterable[Edit | DropUse]) -> list[Edit]:
    """The edits of all the fixes that are made together, with the removal of what they leave unused."""
    result: list[Edit] = []
    gone: dict[tuple[ast.stmt, ...], set[ast.Name]] = {}
    removed: list[ast.stmt] = []
    shells: set[Shell] = set()
    for edit in edits:
        if not isinstance(edit, DropUse):
            result.append(edit)
            continue
        gone.setdefault(edit.statements, set()).add(edit.read)
        if len(gone[edit.statements]) == edit.total:
            removed += edit.statements
            shells.update(edit.around)
    emptied = [shell.node for shell in shells if shell.work.issubset(removed)]
    inside = {node for each in emptied for statement in each.body for node in ast.walk(statement)}
    return [*result, *(ReplaceStatement(each, "") for each in (*removed, *emptied) if each not in inside)]


def builtins_used(edits: Iterable[Edit | DropUse]) -> list[str]:
    """Those that the new code calls, of the few that fixes rely on."""
    parts = (getattr(edit, field, "") for edit in edits for field in ("code", "add", "items"))
    code = " ".join(part if isinstance(part, str) else " ".join(part) for part in parts)
    return re.findall(r"(?<![\w.])(dict|any|getattr|len|list|map|max|min)[(.]", code)
