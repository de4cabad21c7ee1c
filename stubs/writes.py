"""Find the writes to `_ragged_idx` in a mypy syntax tree, and mark them for the type checker.

No plugin hook fires for an attribute of an Any value, but one does for every call. So the object of each
write is wrapped in a call: `x._ragged_idx = 2` is checked as `__builtins__.id(x)._ragged_idx = 2`. That
function is in scope in every module, can't be shadowed and takes any object.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeGuard

from mypy import nodes
from mypy.nodes import (
    AssignmentStmt,
    CallExpr,
    ClassDef,
    Context,
    Expression,
    IndexExpr,
    MemberExpr,
    MypyFile,
    NameExpr,
    Statement,
    StrExpr,
)
from mypy.server.subexpr import get_subexpressions

ATTRIBUTE = "_ragged_idx"
MARK_FUNCTION = "builtins.id"

# mypy's visitors are compiled and can't be subclassed, so these tables say where to look in each node.
_CHILD_STATEMENTS: dict[type, tuple[str, ...]] = {
    nodes.Block: ("body",),
    nodes.ClassDef: ("defs",),
    nodes.Decorator: ("func",),
    nodes.ForStmt: ("body", "else_body"),
    nodes.FuncDef: ("body",),
    nodes.IfStmt: ("body", "else_body"),
    nodes.MatchStmt: ("bodies",),
    nodes.OverloadedFuncDef: ("items", "impl"),
    nodes.TryStmt: ("body", "handlers", "else_body", "finally_body"),
    nodes.WhileStmt: ("body", "else_body"),
    nodes.WithStmt: ("body",),
}
_TARGETS: dict[type, str] = {
    nodes.AssignmentStmt: "lvalues",
    nodes.DelStmt: "expr",
    nodes.DictionaryComprehension: "indices",
    nodes.ForStmt: "index",
    nodes.GeneratorExpr: "indices",
    nodes.OperatorAssignmentStmt: "lvalue",
    nodes.WithStmt: "target",
}
_ASSIGNMENTS = (nodes.AssignmentStmt, nodes.OperatorAssignmentStmt)


def mark_writes(tree: MypyFile) -> None:
    """Wrap the object of every write in a mark. Marking a tree again changes nothing."""
    expressions = get_subexpressions(tree)
    if not any(map(_mentions_attribute, expressions)):
        return
    statements = list(_walk(tree.defs))
    marker = _Marker(statements)
    for node in (*statements, *expressions):
        if isinstance(node, CallExpr):
            marker.mark_call(node)
        elif field := _TARGETS.get(type(node)):
            marker.mark_target(getattr(node, field), node if isinstance(node, _ASSIGNMENTS) else None)


def is_mark(node: Context) -> TypeGuard[CallExpr]:
    return (
        isinstance(node, CallExpr)
        and isinstance(node.callee, MemberExpr)
        and node.callee.name == "id"
        and _last_name(node.callee.expr) == "__builtins__"
    )


def names_a_tensor_base(cls: ClassDef) -> bool:
    """Judge by name, since a base class is Any where torch is missing or not followed."""
    return any(_last_name(base).endswith("Tensor") for base in cls.base_type_exprs)


class _Marker:
    def __init__(self, statements: list[Statement]) -> None:
        self._constants = {
            _last_name(target)
            for statement in statements
            if isinstance(statement, AssignmentStmt)
            and isinstance(statement.rvalue, StrExpr)
            and statement.rvalue.value == ATTRIBUTE
            for target in statement.lvalues
        } - {""}
        # `self._ragged_idx = ...` defines an attribute of a class that is no tensor; a mark would hide that.
        self._own: set[Expression] = set()
        for cls in statements:
            if isinstance(cls, ClassDef):
                selves = {
                    node
                    for node in get_subexpressions(cls)
                    if isinstance(node, NameExpr) and node.name in ("self", "cls")
                }
                self._own = self._own - selves if names_a_tensor_base(cls) else self._own | selves

    def mark_target(self, target: object, assignment: Context | None) -> None:
        if isinstance(target, list):
            for item in target:
                self.mark_target(item, assignment)
        elif isinstance(target, nodes.TupleExpr | nodes.ListExpr):
            self.mark_target(target.items, assignment)
        elif isinstance(target, nodes.StarExpr):
            self.mark_target(target.expr, assignment)
        elif isinstance(target, MemberExpr) and target.name == ATTRIBUTE:
            target.expr = self._marked(target.expr, _up_to_end(target, assignment))
        elif isinstance(target, IndexExpr) and self._is_key(target.index):
            target.base = self._marked_namespace(target.base, _up_to_end(target, assignment))

    def mark_call(self, call: CallExpr) -> None:
        callee, args = call.callee, call.args
        if _is_setter(callee):
            if len(args) > 1 and self._is_key(args[1]) and call.arg_kinds[0] == nodes.ARG_POS:
                args[0] = self._marked(args[0], call)
            elif args and self._is_key(args[0]) and isinstance(callee, MemberExpr):
                callee.expr = self._marked(callee.expr, call)
        elif isinstance(callee, MemberExpr) and callee.name == "update":
            keys = [key for arg in args if isinstance(arg, nodes.DictExpr) for key, _ in arg.items]
            if ATTRIBUTE in call.arg_names or any(map(self._is_key, keys)):
                callee.expr = self._marked_namespace(callee.expr, call)

    def _marked_namespace(self, namespace: Expression, write: Context) -> Expression:
        """Mark the `x` of `x.__dict__` or `vars(x)`. Any other mapping may have this key."""
        if isinstance(namespace, CallExpr) and _last_name(namespace.callee) == "vars" and namespace.args:
            # `vars` is overloaded, and an error in its argument would make mypy pick the wrong overload.
            namespace = MemberExpr(namespace.args[0], "__dict__")
            namespace.set_line(write)
        if isinstance(namespace, MemberExpr) and namespace.name == "__dict__":
            namespace.expr = self._marked(namespace.expr, write)
        return namespace

    def _is_key(self, key: Expression | None) -> bool:
        return key.value == ATTRIBUTE if isinstance(key, StrExpr) else _last_name(key) in self._constants

    def _marked(self, written: Expression, write: Context) -> Expression:
        if written in self._own or is_mark(written):
            return written
        scope = NameExpr("__builtins__")
        function = MemberExpr(scope, "id")
        mark = CallExpr(function, [written], [nodes.ARG_POS], [None])
        for node in (scope, function, mark):
            node.set_line(write)
        return mark


def _up_to_end(target: Expression, assignment: Context | None) -> Context:
    """The lines on which a comment silences the write. A formatter may have wrapped its value."""
    span = Context()
    span.set_line(target)
    if assignment and assignment.end_line != target.end_line:
        span.end_line, span.end_column = assignment.end_line, assignment.end_column
    return span


def _mentions_attribute(node: Expression) -> bool:
    if type(node) is MemberExpr:
        return node.name == ATTRIBUTE
    if type(node) is CallExpr:
        return ATTRIBUTE in node.arg_names
    return type(node) is StrExpr and node.value == ATTRIBUTE


def _is_setter(callee: Expression) -> bool:
    is_builtin = not isinstance(callee, MemberExpr) or _last_name(callee.expr) == "builtins"
    return _last_name(callee) in (("setattr", "delattr") if is_builtin else ("__setattr__", "__delattr__"))


def _last_name(node: Expression | None) -> str:
    return node.name if isinstance(node, NameExpr | MemberExpr) else ""


def _walk(statements: Iterable[Statement | None]) -> Iterator[Statement]:
    """Every statement, each before those inside it. A long `elif` chain is too deep for recursion."""
    pending = list(statements)
    while pending:
        statement = pending.pop()
        if statement is not None:
            yield statement
            for field in _CHILD_STATEMENTS.get(type(statement), ()):
                child = getattr(statement, field)
                pending.extend(child if isinstance(child, list) else [child])
