"""What one use of a changed field makes of the change, and how to rewrite the use if it would break."""

from __future__ import annotations

import ast
from typing import NamedTuple

from ..analysis.operations import JOINING, STACKING
from ..analysis.scope import Scope
from ..analysis.syntax import (
    assignment,
    callee,
    has_default,
    is_none,
    is_path,
    item_read,
    last_name,
    names,
    positional,
    receiver,
    text,
    walk,
)
from ..edits import KEPT, Replace
from ..findings import Change

_RAISED_FOR_ABSENCE = ("KeyError", "IndexError", "LookupError", "AttributeError", "TypeError", "Exception")


class Objection(NamedTuple):
    """A use that `breaks` for certain, or else may notice. `mend` keeps its meaning."""

    how: str
    breaks: bool = False
    mend: Replace | None = None


def of_membership(scope: Scope, test: ast.Compare, change: Change) -> Objection | None:
    """`"key" in batch`."""
    holder = receiver(test.comparators[0], "keys") or test.comparators[0]
    removals = _removals(scope, test)
    if change.before != "missing" or _only_removes_it(scope, test, removals):
        return None
    if _is_prepared(scope, test):
        return _unless_of_none(change)
    if removals:  # rewritten, it would leave the new list where there was to be none
        return Objection("takes the key out if it is there", True)
    code, asks = scope.module.code, isinstance(test.ops[0], ast.In)
    mend = None
    if change.one_row:
        mend = f"{scope.module.operand(holder)}.get({code(test.left)}) is {'not ' * asks}None"
    elif change.has_value:
        column = f"{scope.module.operand(holder)}.get({code(test.left)}, ())"
        mend = "not " * (not asks) + change.has_value.format(column)
    return Objection("tests for the key with `in`", True, Replace(test, mend) if mend else None)


def _removals(scope: Scope, test: ast.Compare) -> list[ast.expr]:
    """Each `batch.pop("key")` and `del batch["key"]` that `if "key" in batch` guards."""
    above = next(each for each in scope.ancestors(test) if not isinstance(each, ast.BoolOp))
    if not (isinstance(above, ast.If | ast.IfExp) and isinstance(test.ops[0], ast.In)):
        return []
    guarded = walk(above.body if isinstance(above, ast.If) else [above.body])
    removing = (
        each for each in guarded if callee(each) == "pop" or isinstance(getattr(each, "ctx", 0), ast.Del)
    )
    tested = [text(test.comparators[0]), text(test.left)]
    return [
        each
        for each in removing
        if isinstance(each, ast.expr) and [*map(text, item_read(each) or ())] == tested
    ]


def _only_removes_it(scope: Scope, test: ast.Compare, removals: list[ast.expr]) -> bool:
    """`if "key" in batch: del batch["key"]`, which should remove the new list too."""
    above = scope.parent[test]
    statements = [scope.parent[each] for each in removals]
    is_bare = all(isinstance(each, ast.Delete | ast.Expr) for each in statements) and not any(
        getattr(each, "targets", [])[1:] for each in statements
    )
    return isinstance(above, ast.If) and not above.orelse and above.body == statements and is_bare


def of_lookup(scope: Scope, read: ast.expr, change: Change) -> Objection | None:
    """A read that has its own answer for a value that is not there: a default, or an `except`."""
    if change.before == "missing" and (callee(read) in ("hasattr", "setdefault") or has_default(read)):
        return Objection("has a default for it", True)
    caught: set[str] = set()
    for above in scope.ancestors(read):
        for handler in getattr(above, "handlers", ()):
            caught |= names(handler.type) if handler.type else {"Exception"}
        for item in above.items if isinstance(above, ast.With) else ():
            caught |= names(item.context_expr) if callee(item.context_expr) == "suppress" else set()
    if "KeyError" in caught and change.before == "missing" and isinstance(read, ast.Subscript):
        return Objection("catches its `KeyError`", True)
    return None if caught.isdisjoint(_RAISED_FOR_ABSENCE) else Objection("may catch what its absence raises")


def is_tested(scope: Scope, node: ast.expr) -> bool:
    """Whether all that is taken from it is its truth."""
    above = scope.parent[node]
    if isinstance(above, ast.BoolOp):
        return is_tested(scope, above)
    negated = isinstance(above, ast.UnaryOp) and isinstance(above.op, ast.Not)
    filters = node in getattr(above, "ifs", ())
    return negated or filters or getattr(above, "test", None) is node or callee(above) == "bool"


def of_test(scope: Scope, column: ast.expr, change: Change) -> Objection | None:
    """`column is None`, or `if column`."""
    above = scope.parent[column]
    test = above if isinstance(above, ast.Compare) else column
    strict = isinstance(column, ast.Subscript) and change.before == "missing"
    if change.one_row or strict or (test is above and change.before in ("empty", "short")):
        return None
    if _passes_it_on(scope, test, column):
        return None
    if _is_prepared(scope, test):
        return _unless_of_none(change)
    fallback = above.values[-1] if isinstance(above, ast.BoolOp) and isinstance(above.op, ast.Or) else None
    if isinstance(fallback, ast.BinOp) and isinstance(fallback.left, ast.List):  # `column or [None] * count`
        is_alike = text(fallback.left) == "[None]" and names(fallback.right)
        return _unless_of_none(change) if is_alike else Objection("has a default for it")
    how = "compares it with None" if test is above else "tests its truth"
    repeatable = is_path(column) or is_path(receiver(column, "get") or ast.Pass())
    if not (change.has_value and repeatable and (test is above or is_tested(scope, column))):
        return Objection(how, True)
    code = scope.module.code(column)
    has_value = change.has_value.format(code)
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is | ast.Eq):
        mend = f"{scope.module.code(test)} or not {has_value}"
    else:
        mend = has_value if change.before == "short" else f"{scope.module.code(test)} and {has_value}"
    binds_tighter = isinstance(scope.parent[test], ast.BoolOp | ast.UnaryOp | ast.BinOp | ast.Compare)
    return Objection(how, True, Replace(test, f"({mend})" if binds_tighter else mend))


def _unless_of_none(change: Change) -> Objection | None:
    """For a use to which a list of None is as good as no list."""
    return (
        Objection("is ready for a list of None, but the entries have a default")
        if change.has_default
        else None
    )


def of_comparison(test: ast.Compare, change: Change) -> Objection:
    """`None in column`, or `column == other`."""
    if is_none(test.left) and sees_new_none(change):
        return Objection("looks for None in it", True)
    return Objection("compares it")


def is_filtered(scope: Scope, column: ast.expr) -> bool:
    """Whether a comprehension goes through it here, perhaps in a `zip`, and leaves out None."""
    above = scope.parent[column]
    loop = scope.parent[above] if callee(above) in ("zip", "enumerate") else above
    tests = loop.ifs if isinstance(loop, ast.comprehension) else []
    return any(compares_with_none(each) for test in tests for each in ast.walk(test))


def _is_prepared(scope: Scope, test: ast.expr) -> bool:
    """Whether it is `x is not None and any(x)` or its opposite, to which a list of None is as no list."""
    above = scope.parent[test]
    lacks = isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is | ast.Eq | ast.NotIn)
    if not isinstance(above, ast.BoolOp) or isinstance(above.op, ast.Or) != lacks:
        return False
    subject = last_name(getattr(test, "left", test)) or text(getattr(test, "left", test))
    later = above.values[above.values.index(test) + 1 :]
    asked = (each for each in later if any(callee(part) in ("any", "all") for part in ast.walk(each)))
    return any(subject in text(each) and _for_a_list_of_none(each) is lacks for each in asked)


def _for_a_list_of_none(test: ast.expr) -> bool | None:
    """What `any(x)`, `all(each is None for each in x)` and the like answer, or None for any other test."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        answer = _for_a_list_of_none(test.operand)
        return None if answer is None else not answer
    if isinstance(test, ast.Compare) and compares_with_none(test):
        return isinstance(test.ops[0], ast.Is | ast.Eq)
    if callee(test) not in ("any", "all") or not (given := positional(test)):
        return None
    entry = getattr(given[0], "elt", None)
    return False if entry is None or isinstance(entry, ast.Name) else _for_a_list_of_none(entry)


def _passes_it_on(scope: Scope, test: ast.expr, column: ast.expr) -> bool:
    """`if self.images is not None: out["images"] = self.images`, which is meant to carry the new list."""
    above = scope.parent[test]
    if not isinstance(above, ast.If) or above.orelse or len(above.body) > 1:
        return False
    target, value = assignment(above.body[0]) or (None, None)
    read = item_read(column)
    name = last_name(ast.Subscript(*read)) if read else last_name(column)
    return bool(value and text(value) == text(column) and last_name(target) == name)


def sees_new_none(change: Change) -> bool:
    """Whether code that goes through the list can meet a None where it met none before."""
    return change.adds_none or change.before == "empty"


def of_call(scope: Scope, column: ast.expr, call: ast.Call, change: Change) -> Objection | None:
    """The list is given to a function that is not this file's own."""
    name = callee(call)
    if name == "any" and not change.one_row:
        return None
    if name == "isinstance" and "list" in map(str.lower, names(call.args[-1])) and not change.one_row:
        return Objection("asks whether it is a list", True) if change.before in ("missing", "none") else None
    if name == "len":
        return Objection("takes its length", True) if change.before in ("short", "empty") else None
    if name in JOINING and sees_new_none(change):
        mend = Replace(column, f"[each for each in {KEPT} if each is not None]", keep=column)
        return Objection(f"joins it with `{name}`", True, mend)
    takes_numbers = name in STACKING or name in ("sum", "max", "min", "mean", "sorted", "join")
    keeps_objects = any(each.arg == "dtype" and "object" in text(each.value) for each in call.keywords)
    if takes_numbers and not keeps_objects and sees_new_none(change):
        return Objection(f"gives it to `{name}`, which takes no None", True)
    # An option that took None, as in `processor(images=...)`, is seldom ready for a list of None.
    tests = (each.test for each in scope.ancestors(column) if isinstance(each, ast.If | ast.IfExp))
    was_none = change.before == "none" or (change.before == "missing" and isinstance(column, ast.Call))
    is_option = was_none and column not in call.args and not change.one_row and not any(tests)
    return Objection(f"gives it to `{name or 'a function'}`", is_option)


def of_entry(scope: Scope, reads: list[ast.expr], change: Change) -> Objection | None:
    """`reads` are the uses of one entry of the list."""
    above = [scope.parent[each] for each in reads]
    asks = any(is_tested(scope, each) for each in reads) or any(map(compares_with_none, above))
    if not sees_new_none(change):
        return None
    if asks:
        return Objection("goes through it, and used to find it empty") if change.before == "empty" else None
    breaks = any(
        isinstance(each, ast.Attribute | ast.Subscript | ast.BinOp) or callee(each) in (*STACKING, "len")
        for each in above
    )
    return Objection("uses its entries, which may now be None", breaks)


def compares_with_none(node: ast.AST) -> bool:
    if not isinstance(node, ast.Compare) or node.ops[1:] or isinstance(node.ops[0], ast.In | ast.NotIn):
        return False
    return is_none(node.left) or is_none(node.comparators[0])
