"""Write contracts into a module: annotations and `@checked` on its functions, and the classes they name."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import libcst as cst

from .annotate_imports import below, import_in, with_imports
from .source import SourceError

WIDTH = 88
RETURN = "return"
# Shape strings are no forward references. The second code keeps this quiet where the first is switched off.
_NOQA = "# ruff: noqa: F722, RUF100"
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Contracts(NamedTuple):
    """What to write. `hints` has, for each function's qualified name, the annotations of its parameters."""

    hints: Mapping[str, Mapping[str, str]]
    classes: Sequence[str]
    imports: Mapping[str, set[str]]
    decorators: Mapping[str, str]
    """The name of `checked`, for each function that lacks it."""


class Module:
    """A module's source, and what may be added to it. `tree` is the same source, as `ast` parses it."""

    def __init__(self, data: bytes, tree: ast.Module) -> None:
        try:
            self._module = cst.parse_module(data)
        except cst.ParserSyntaxError as error:
            raise SourceError(f"can't be parsed: line {error.raw_line}: {error.message}") from None
        if self._module.bytes != data:
            raise SourceError("can't be rewritten with its layout kept; are its line ends CR alone?")
        self._tree = tree
        self.functions = dict(_functions(tree))

    def unannotated(self, qualname: str) -> list[str]:
        """The parameters of a function that have no annotation, and "return" if its result has none."""
        function = self.functions[qualname]
        arguments = function.args
        parameters = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
        names = [each.arg for each in parameters if not each.annotation and each.arg not in ("self", "cls")]
        return names + [RETURN] * (not function.returns)

    def is_checked(self, qualname: str) -> bool:
        decorators = map(ast.unparse, self.functions[qualname].decorator_list)
        return any(re.fullmatch(r"(\w+\.)*checked_*(\(.*\))?", text) for text in decorators)

    def unresolved(self, qualname: str) -> list[str]:
        """The names in a function's annotations that a type checker can see, but `@checked` could not."""
        function = self.functions[qualname]
        hints = [node.annotation for node in ast.walk(function.args) if isinstance(node, ast.arg)]
        used = {name for hint in (*hints, function.returns) if hint for name in _names_in(hint)}
        for_checkers, at_runtime = set[str](), set(dir(builtins))
        for statement in self._tree.body:
            if isinstance(statement, ast.If) and ast.unparse(statement.test).endswith("TYPE_CHECKING"):
                for_checkers.update(name for each in statement.body for name in _bound(each))
                at_runtime.update(name for each in statement.orelse for name in _bound(each))
            else:
                at_runtime.update(_bound(statement))
        return sorted(used & for_checkers - at_runtime)

    def names(self, qualnames: Sequence[str]) -> dict[str, str]:
        """Each name in use: MODULE:NAME if that is all it ever means for these functions, else ""."""
        imported: dict[str, str] = {}
        others = set(dir(builtins))
        first = min((self.functions[qualname].lineno for qualname in qualnames), default=0)
        for statement in self._tree.body:
            if isinstance(statement, ast.ImportFrom) and statement.lineno < first:
                module = "." * statement.level + (statement.module or "")
                imported |= {each.asname or each.name: f"{module}:{each.name}" for each in statement.names}
            else:
                others.update(_bound(statement))
        # A name that is read, but not bound, comes from an `import *`.
        if "*" in imported:
            others.update(
                {node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name)} - set(imported)
            )
        return imported | dict.fromkeys(others, "")

    def with_contracts(self, contracts: Contracts, is_first_party: Callable[[str], bool]) -> bytes:
        annotator = _Annotator(contracts, self._module)
        body: list[Any] = [statement.visit(annotator) for statement in self._module.body]
        first = next(
            n
            for n, (old, new) in enumerate(zip(self._module.body, body, strict=True))
            if not old.deep_equals(new)
        )
        module = self._module.with_changes(body=body)
        if first == 0:  # libcst counts the comments above the first statement as the module's
            module = _with_own_comments(module)
        start = with_imports(module.body[:first], contracts.imports, is_first_party)
        rest = list(module.body[first:])
        if contracts.classes or import_in(start[-1]):
            added = [cst.parse_statement(text + "\n") for text in contracts.classes]
            rest[:1] = [below(statement, 2) for statement in (*added, rest[0])]
        if import_in(start[-1]) and not isinstance(rest[0], (cst.ClassDef, cst.FunctionDef)):
            rest[0] = below(rest[0], 1)
        # What the file's encoding lacks can only be in a key, which is a string literal.
        code = _with_noqa(module.with_changes(body=[*start, *rest])).code
        return code.encode(module.encoding, "backslashreplace")


def _functions(scope: ast.AST, prefix: str = "") -> Iterator[tuple[str, _Function]]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            yield prefix + node.name, node
        elif not isinstance(node, ast.expr):
            yield from _functions(node, f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix)


def _bound(node: ast.AST) -> Iterator[str]:
    """The names that a statement binds in its module, or in a class, whose names hide the module's there."""
    if isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        yield node.name
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def _names_in(hint: ast.expr) -> Iterator[str]:
    for node in ast.walk(hint):
        if isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"(?<![\w.])\w+", node.value)


def _is_directive(line: cst.EmptyLine) -> bool:
    return bool(line.comment and re.match(r"#!|#.*coding[:=]", line.comment.value))


def _with_own_comments(module: cst.Module) -> cst.Module:
    """Give the first statement the comments that touch it, so that nothing is put between them."""
    header, own = list(module.header), list[cst.EmptyLine]()
    while header and header[-1].comment and not _is_directive(header[-1]):
        own.insert(0, header.pop())
    first, *rest = module.body
    return module.with_changes(header=header, body=[first.with_changes(leading_lines=own), *rest])


def _with_noqa(module: cst.Module) -> cst.Module:
    """The comment goes below the licence and the like, and above all code."""
    if _NOQA in module.code:
        return module
    return module.with_changes(header=[*module.header, cst.EmptyLine(comment=cst.Comment(_NOQA))])


class _Annotator(cst.CSTTransformer):
    def __init__(self, contracts: Contracts, module: cst.Module) -> None:
        self.contracts, self.module = contracts, module
        self.classes: list[str] = []

    def visit_ClassDef(self, node: cst.ClassDef) -> None:
        self.classes.append(node.name.value)

    def leave_ClassDef(self, original_node: cst.ClassDef, updated_node: cst.ClassDef) -> cst.ClassDef:
        self.classes.pop()
        return updated_node

    def visit_FunctionDef(self, node: cst.FunctionDef) -> bool:
        return False

    def leave_FunctionDef(
        self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef
    ) -> cst.FunctionDef:
        function = updated_node
        qualname = ".".join([*self.classes, function.name.value])
        hints = self.contracts.hints.get(qualname)
        decorators = [self.module.code_for_node(each.decorator) for each in function.decorators]
        if not hints or any(text.endswith("overload") for text in decorators):
            return function
        groups = {
            group: [_annotated(parameter, hints) for parameter in getattr(function.params, group)]
            for group in ("posonly_params", "params", "kwonly_params")
        }
        function = function.with_changes(params=function.params.with_changes(**groups))
        if RETURN in hints and function.returns is None:
            function = function.with_changes(returns=cst.Annotation(cst.parse_expression(hints[RETURN])))
        function = self._within_width(function)
        if name := self.contracts.decorators.get(qualname):
            # Innermost, where it sees the function that the annotations describe.
            decorator = cst.Decorator(cst.Name(name))
            function = function.with_changes(decorators=[*function.decorators, decorator])
        return function

    def _within_width(self, function: cst.FunctionDef) -> cst.FunctionDef:
        """A signature on one line that has grown too long gets a line for each parameter."""
        bare = function.with_changes(decorators=(), leading_lines=(), lines_after_decorators=(), body=_EMPTY)
        lines, parameters = self.module.code_for_node(bare).splitlines(), function.params
        width = len(self.module.default_indent) * len(self.classes) + len(lines[0]) - len(" pass")
        items = parameters.children
        if len(lines) > 1 or width <= WIDTH or not items:
            return function
        indented = cst.ParenthesizedWhitespace(
            indent=True, last_line=cst.SimpleWhitespace(self.module.default_indent)
        )

        def broken(item: Any) -> Any:
            if isinstance(item, Sequence):
                return list(map(broken, item))
            if not any(item is each for each in items):
                return item
            after = cst.ParenthesizedWhitespace(indent=True) if item is items[-1] else indented
            return item.with_changes(comma=cst.Comma(whitespace_after=after))

        changes = {
            field.name: broken(getattr(parameters, field.name)) for field in dataclasses.fields(parameters)
        }
        return function.with_changes(
            params=parameters.with_changes(**changes), whitespace_before_params=indented
        )


_EMPTY = cst.SimpleStatementSuite([cst.Pass()])


def _annotated(parameter: cst.Param, hints: Mapping[str, str]) -> cst.Param:
    if parameter.annotation or (hint := hints.get(parameter.name.value)) is None:
        return parameter
    if isinstance(parameter.default, cst.Name) and parameter.default.value == "None":
        hint = hint.removesuffix(" | None") + " | None"
    # With an annotation, a default has spaces around its `=`.
    equal = cst.AssignEqual() if parameter.default else parameter.equal
    return parameter.with_changes(annotation=cst.Annotation(cst.parse_expression(hint)), equal=equal)
