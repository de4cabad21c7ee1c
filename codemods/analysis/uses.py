"""What one use of a mapping or a value could notice about it."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator

from .scope import Scope
from .syntax import Loop, callee, is_none, last_name, receiver, string, text

_KEY_VIEWS = ("keys", "items", "values")
_KEY_READERS = ("len", "list", "set", "sorted", "tuple", "iter", "enumerate", "zip", "frozenset")
SPLATS, ITERATES_ITEMS = "passes it on with `**`", "iterates over its items"
MATCHES = "matches it against a pattern"


def is_spelled_without(scope: Scope, mapping: ast.expr, until: ast.expr, keys: tuple[str, ...]) -> bool:
    """Whether the mapping is a display that, as far as its part `until`, evidently has none of the keys."""
    made = scope.resolve(mapping)
    parts: list[tuple[str | None, ast.expr]]
    if isinstance(made, ast.Dict):
        parts = [
            (None if key is None else string(key) or "", value)
            for key, value in zip(made.keys, made.values, strict=True)
        ]
    elif isinstance(made, ast.Call) and callee(made) == "dict":
        parts = [*((None, each) for each in made.args), *((each.arg, each.value) for each in made.keywords)]
    elif isinstance(made, ast.IfExp):
        parts = [(None, made.body), (None, made.orelse)]
    else:
        return False
    return all(
        is_spelled_without(scope, value, until, keys) if key is None else key not in keys
        for key, value in itertools.takewhile(lambda part: part[1] is not until, parts)
    )


def iterates_rows(above: ast.AST) -> bool:
    """A parameter called `batch` is as often a list of rows."""
    if isinstance(above, Loop | ast.comprehension):
        return text(above.target) not in ("k", "key", "name", "field")
    return isinstance(above, ast.Call | ast.Subscript)


def uses_cells(above: ast.AST) -> bool:
    reads = isinstance(above, Loop | ast.comprehension | ast.keyword | ast.Subscript)
    return reads or callee(above) not in ("", "len", "print")


def uses_all_keys(scope: Scope, node: ast.expr) -> str | None:
    above = scope.parent[node]
    if isinstance(above, ast.keyword) and above.arg is None:
        return None if callee(scope.parent[above]) in ("dict", "update") else SPLATS
    if isinstance(above, ast.Attribute) and above.attr in _KEY_VIEWS:
        return "iterates over its keys" if above.attr == "keys" else ITERATES_ITEMS
    if isinstance(above, Loop | ast.comprehension) and node is above.iter:
        return "iterates over its keys"
    if isinstance(above, ast.Match) or getattr(above, "attr", "") == "__dict__":
        return MATCHES if isinstance(above, ast.Match) else ITERATES_ITEMS
    if callee(above) in ("fields", "asdict", "vars", "DataFrame") or text(receiver(above) or node) == "json":
        return ITERATES_ITEMS
    if callee(above) in _KEY_READERS or isinstance(above, ast.Starred):
        return "iterates over its keys"
    if isinstance(above, ast.Compare) and isinstance(above.ops[0], ast.Eq | ast.NotEq):
        return "compares it as a whole"
    return "tests whether it is empty" if tests_value(scope, node) == "tests its truth" else None


def tests_value(scope: Scope, node: ast.expr) -> str | None:
    above = scope.parent[node]
    if isinstance(above, ast.Compare) and any(map(is_none, (above.left, *above.comparators))):
        return "compares it with None"
    negated = isinstance(above, ast.UnaryOp) and isinstance(above.op, ast.Not)
    shortcut = isinstance(above, ast.BoolOp) and node is not above.values[-1]
    if negated or shortcut or node is getattr(above, "test", None) or node in getattr(above, "ifs", ()):
        return "tests its truth"
    if isinstance(above, ast.Match) or callee(above) in ("isinstance", "is_tensor", "type"):
        return "tests its type"
    return "tests its truth" if callee(above) == "bool" else None


def catches_missing(scope: Scope, node: ast.AST) -> bool:
    for above in scope.ancestors(node):
        if isinstance(above, ast.Try):
            caught = [text(handler.type) if handler.type else "Exception" for handler in above.handlers]
        elif isinstance(above, ast.With):
            caught = [text(item) for item in above.items if callee(item.context_expr) == "suppress"]
        else:
            continue
        if re.search(r"KeyError|LookupError|AttributeError|Exception", " ".join(caught)):
            return True
    return False


def merged_over(scope: Scope, node: ast.expr) -> ast.expr | None:
    """The mapping whose keys this one overwrites, by `**`, `|` or `update`."""
    above = scope.parent[node]
    if isinstance(above, ast.Dict):
        return above if (None, node) in zip(above.keys, above.values, strict=True) else None
    if isinstance(above, ast.BinOp) and isinstance(above.op, ast.BitOr):
        return above.left if node is above.right else None
    if isinstance(above, ast.AugAssign) and isinstance(above.op, ast.BitOr):
        return above.target if node is above.value else None
    if (
        isinstance(above, ast.keyword)
        and above.arg is None
        and isinstance(call := scope.parent[above], ast.Call)
    ):
        return call if callee(call) == "dict" else receiver(call, "update")
    return receiver(above, "update")


def tests_members(scope: Scope, display: ast.expr) -> str | None:
    """For a list, a tuple or a generator with the value in it."""
    above = scope.parent[display]
    if isinstance(above, ast.Compare) and is_none(above.left):
        return "compares it with None"
    return "tests its truth" if callee(above) in ("any", "all", "filter") else None


def refuses_none(definition: ast.ClassDef, field: ast.AnnAssign, *, in_a_list: bool) -> bool:
    """Whether the class validates the field, by an annotation that has no room for the new None."""
    validates = any(last_name(each) == "BaseModel" for each in definition.bases)
    validates |= any("pydantic" in text(each) for each in definition.decorator_list)
    annotation = string(field.annotation) or text(field.annotation)
    cells = re.search(
        r"(?i)(?:list|tuple|sequence)\[(.*)\]", re.sub(r"^Optional\[(.*)\]$", r"\1", annotation)
    )
    allowed = (cells[1] if cells else "Any") if in_a_list else annotation
    return validates and not re.search(r"None|Optional|Any|object", allowed)


def uses_own_fields(method: Scope) -> Iterator[ast.expr]:
    """The places where a method goes through all the fields of its object."""
    for read in method.reads("self"):
        above = method.parent[read]
        if callee(above) in ("fields", "asdict", "vars") or last_name(above) == "__dict__":
            yield read
