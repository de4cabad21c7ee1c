"""Stack if the lengths are equal, else go jagged."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ...analysis.scope import Scope
from ...analysis.syntax import assignment, callee, last_name, receiver, text, walk
from ...edits import KEPT, Edit, Replace, ReplaceStatement

Choice = ast.IfExp | ast.If | ast.Try


def stack_or_jagged(scope: Scope, call: ast.Call) -> Choice | None:
    """The choice, by equal lengths, between this call and a `stack`."""
    for above in scope.ancestors(call):
        if isinstance(above, ast.Try) and any(scope.inside(call, each) for each in above.handlers):
            if _stacks(above.body):
                return above
        elif isinstance(above, ast.IfExp | ast.If) and _compares_lengths(scope, above.test):
            sides = [side if isinstance(side, list) else [side] for side in (above.body, above.orelse)]
            if isinstance(above, ast.If) and not above.orelse and isinstance(above.body[-1], ast.Return):
                sides[1] = scope.following(above)
            if any(_stacks(side) and call not in walk(side) for side in sides):
                return above
    for earlier in scope.preceding(call):
        if (
            isinstance(earlier, ast.If)
            and isinstance(earlier.body[-1], ast.Return | ast.Continue)
            and _stacks(earlier.body)
            and _compares_lengths(scope, earlier.test)
        ):
            return earlier
    return None


def stacks_unbound_rows(scope: Scope, stack: ast.Call) -> ast.If | None:
    """The `if` that puts a `stack` in the place of a jagged tensor whose rows have equal lengths."""
    rows = scope.resolve(stack.args[0]) if stack.args else None
    tensor = receiver(rows.args[0] if isinstance(rows, ast.Call) and rows.args else rows, "unbind")
    statement = scope.statement(stack)
    choice, (target, _) = scope.parent[statement], assignment(statement) or (None, None)
    if (
        not (tensor and target and isinstance(choice, ast.If))
        or choice.orelse
        or text(target) != text(tensor)
    ):
        return None
    return choice if _compares_lengths(scope, choice.test) else None


def _stacks(side: list[ast.stmt] | list[ast.expr]) -> bool:
    return any(callee(node) in ("stack", "default_collate") for node in walk(side))


def _compares_lengths(scope: Scope, test: ast.expr, hops: int = 3) -> bool:
    def parts(node: ast.expr, hops: int) -> Iterator[ast.AST]:
        for each in ast.walk(node):
            yield each
            if hops and isinstance(each, ast.Name) and (value := scope.resolve(each)) is not each:
                yield from parts(value, hops - 1)

    found = list(parts(test, hops))
    if any(word in callee(node) for node in found for word in ("same_", "all_equal", "equal_len")):
        return True
    measures = any(last_name(node) in ("shape", "size", "len", "numel") for node in found)
    across = any(isinstance(node, ast.comprehension) or callee(node) in ("set", "map") for node in found)
    return measures and across and any(isinstance(node, ast.Compare) for node in found)


def drop_stacking(scope: Scope, choice: Choice, call: ast.Call) -> Edit | None:
    """Leave only the jagged side, where each side does nothing but build the tensor."""
    if isinstance(choice, ast.IfExp):
        return Replace(choice, KEPT, keep=call) if call in (choice.body, choice.orelse) else None
    if isinstance(choice, ast.Try) or len(choice.body) > 1 or len(choice.orelse) > 1 or scope.is_elif(choice):
        return None
    own = scope.statement(call)
    sides = [*choice.body, *choice.orelse]
    if getattr(own, "value", None) is not call:
        return None
    if all(isinstance(side, ast.Return) for side in (*sides, own)):
        if own not in sides:
            return ReplaceStatement(choice, "")
        return ReplaceStatement(choice, f"return {KEPT}", keep=call) if choice.orelse else None
    targets = [pair[0] for pair in map(assignment, sides) if pair]
    if len(targets) == 2 and text(targets[0]) == text(targets[1]):
        return ReplaceStatement(choice, f"{scope.module.code(targets[0])} = {KEPT}", keep=call)
    return None
