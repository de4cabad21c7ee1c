"""A file and its scopes, which refer to each other.

A scope is a function or the top level, with the local flow of its names.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..edits import Import
from ..source import Source
from .outline import COMPOUND, Outline
from .syntax import Function, Loop, assignment, callee, item_read, last_name, position, receiver, string, text

_TRACERS = ("torch.compile", "torch.export.export", "torch.jit.script", "torch.jit.trace")


class Binding(NamedTuple):
    """How a name got its value: `value` itself, an element of `value`, from the caller, or some other way."""

    kind: Literal["value", "element", "parameter", "other"]
    value: ast.expr | None
    node: ast.AST


class Scope(Outline):
    """A function or the module. Class bodies, lambdas and comprehensions belong to the scope around them."""

    def __init__(
        self,
        module: Module,
        node: Function | ast.Module,
        outer: Scope | None,
        classes: tuple[ast.ClassDef, ...],
    ) -> None:
        super().__init__(node)
        self.module = module
        self.outer = outer
        self.name: str = getattr(node, "name", "")
        self.owner = classes[-1] if classes else None
        """The class of which this is a method."""
        self.qualified_name: str = ".".join(
            filter(None, [outer.qualified_name if outer else "", *(each.name for each in classes), self.name])
        )
        self.declared = False
        """Whether the user has declared it a producer."""
        self._reaching: dict[tuple[str, ast.AST], list[Binding]] = {}
        self._uses: dict[str, dict[str | None, list[ast.expr]]] = {}
        self.flow: object = None
        """Where `flow_of` keeps its pass over this scope."""

    @cached_property
    def source(self) -> str:
        """Its lines, with those of the functions in it."""
        if isinstance(self.node, ast.Module):
            return self.module.text
        first = min(each.lineno for each in (self.node, *self.node.decorator_list))
        return "\n".join(self.module.lines[first - 1 : self.node.end_lineno])

    @cached_property
    def parameters(self) -> list[ast.arg]:
        """The named ones, without `self` or `cls`."""
        if isinstance(self.node, ast.Module):
            return []
        given = self.node.args
        named = [*given.posonlyargs, *given.args, *given.kwonlyargs]
        return [each for each in named if each.arg not in ("self", "cls")]

    def is_elif(self, node: ast.If) -> bool:
        return self.module.lines[node.lineno - 1].lstrip().startswith("elif")

    def reads(self, name: str) -> list[ast.Name]:
        return [each for each in self.spelled(name, ast.Name) if isinstance(each.ctx, ast.Load)]

    def reads_of(self, name: str, binder: ast.AST) -> list[ast.Name]:
        """The reads that may see the value which `binder` gives the name, in a later pass of a loop too."""
        loops = [each for each in self.ancestors(binder) if isinstance(each, Loop | ast.While)]

        def may_see_it(read: ast.Name) -> bool:
            own = [each.node for each in self.bindings(name, read)]
            around = (loop for loop in loops if self.inside(read, loop))
            bound_anew = (any(self._binds_each_pass(each, read, loop) for each in own) for loop in around)
            return binder in own or not all(bound_anew)

        return list(filter(may_see_it, self.reads(name)))

    def _binds_each_pass(self, binder: ast.AST, read: ast.Name, loop: ast.AST) -> bool:
        is_target = isinstance(binder, ast.comprehension | ast.arg) or self.inside(read, binder)
        return self.inside(binder, loop) and (is_target or self.precedes(binder, read))

    def fresh(self, *candidates: str) -> str:
        """A name that shadows nothing which this scope uses."""
        options = itertools.chain(candidates, (f"{candidates[0]}_{n}" for n in itertools.count(2)))
        return next(name for name in options if not self.spelled(name, ast.Name) and name not in self.bound)

    def home_of(self, name: str) -> Scope:
        """The scope whose variable it is."""
        if self.outer is None or any(name in each.names for each in self.all(ast.Global)):
            return self.module.scopes[0]
        enclosed = any(name in each.names for each in self.all(ast.Nonlocal))
        return self if name in self.bound and not enclosed else self.outer.home_of(name)

    def shadows(self, builtin: str) -> bool:
        """Whether the name of a builtin may mean something else here."""
        own = any(
            not isinstance(self.parent.get(each.node), ast.ClassDef) for each in self.bound.get(builtin, ())
        )
        return own or (self.outer is not None and self.outer.shadows(builtin))

    @cached_property
    def bound(self) -> dict[str, list[Binding]]:
        found = defaultdict(list)
        for parameter in self.all(ast.arg):
            found[parameter.arg].append(Binding("parameter", None, parameter))
        for name in self.all(ast.Name):
            if type(name.ctx) is ast.Store and (binding := self._binding(name)):
                found[name.id].append(binding)
        for definition in self._definitions():
            aliases = getattr(definition, "names", [definition])
            for alias in aliases:
                local = getattr(alias, "asname", None) or alias.name.partition(".")[0]
                found[local].append(Binding("other", None, definition))
        return {name: sorted(each, key=lambda one: position(one.node)) for name, each in found.items()}

    def _definitions(self) -> list[Any]:
        return self.all(ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

    def _binding(self, target: ast.expr) -> Binding | None:
        above = self.parent[target]
        if isinstance(above, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            return Binding("value", above.value, above) if above.value else None
        if isinstance(above, Loop | ast.comprehension):
            return Binding("element", above.iter, above)
        if isinstance(above, ast.Tuple | ast.List) and (whole := self._binding(above)):
            index, value = above.elts.index(target), whole.value
            if whole.kind == "value" and isinstance(value, ast.Tuple) and len(value.elts) == len(above.elts):
                return whole._replace(value=value.elts[index])
            if whole.kind == "element" and isinstance(value, ast.Call):
                if callee(value) == "zip" and len(value.args) == len(above.elts):
                    return whole._replace(value=value.args[index])
                if callee(value) == "enumerate" and index == 1 and value.args:
                    return whole._replace(value=value.args[0])
            return Binding("other", value, whole.node)
        return Binding("other", None, above)

    def bindings(self, name: str, at: ast.AST) -> list[Binding]:
        """The bindings that can reach `at`, leaving out those that come round from a later pass of a loop."""
        if name not in self.bound:
            return (self.outer.bound.get(name) or self.outer.bindings(name, at)) if self.outer else []
        if (name, at) not in self._reaching:
            self._reaching[name, at] = self._bindings(name, at)
        return self._reaching[name, at]

    def _bindings(self, name: str, at: ast.AST) -> list[Binding]:
        line = {at, *self.ancestors(at)}
        reaching: list[Binding] = []
        for binding in self.bound[name]:
            node = binding.node
            if isinstance(node, ast.comprehension):
                if self.parent[node] in line and node.iter not in line:
                    return [binding]
            elif isinstance(node, ast.arg):
                if self.parent[self.parent[node]] in line:
                    reaching = [binding]
            elif isinstance(node, Loop) and node in line:
                if node.iter not in line:
                    reaching = [binding]
            elif node not in line and position(node) < position(at):
                if self.precedes(node, at):
                    reaching = [binding]
                elif not self.exclusive(node, at):
                    reaching.append(binding)
        return reaching

    def definition(self, node: ast.expr) -> Binding | None:
        """The binding of a name that can have only one."""
        found = self.bindings(node.id, node) if isinstance(node, ast.Name) else []
        return found[0] if len(found) == 1 else None

    def resolve(self, node: ast.expr) -> ast.expr:
        """Follow plain assignments for as long as there is only one to follow."""
        seen = {node}
        while (binding := self.definition(node)) and binding.kind == "value" and binding.value not in seen:
            assert binding.value is not None
            node = binding.value
            seen.add(node)
        return node

    def unchanged(self, node: ast.expr, at: ast.AST) -> bool:
        """Whether each name in `node` means at `at` what it means where it stands."""
        used = (each for each in ast.walk(node) if isinstance(each, ast.Name))
        return all(self.bindings(each.id, each) == self.bindings(each.id, at) for each in used)

    def dotted(self, node: ast.expr, hops: int = 8) -> str:
        """The imported name behind an expression, such as `torch.nested.as_nested_tensor`."""
        node = self.resolve(node)
        if isinstance(node, ast.Attribute):
            return f"{self.dotted(node.value, hops - 1)}.{node.attr}" if hops else ""
        return self.module.imports.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    def occurrences(self, path: ast.expr) -> list[ast.expr]:
        """Every read of a name, attribute or item that is spelled like `path`."""
        if isinstance(path, ast.Name):
            return list(self.reads(path.id))
        if not isinstance(path, ast.Attribute | ast.Subscript):
            return []
        above = (self.parent[each] for each in self.occurrences(path.value))
        alike = (each for each in above if isinstance(each, ast.Attribute | ast.Subscript))
        return [each for each in alike if isinstance(each.ctx, ast.Load) and text(each) == text(path)]

    def uses(self, mapping: ast.expr, keys: Sequence[str]) -> list[ast.expr]:
        """Its occurrences. If there are `keys`, not those that only read or write another item."""
        if (name := text(mapping)) not in self._uses:
            by_key = self._uses[name] = {}
            for each in self.occurrences(mapping):
                read = item_read(self.parent[each])
                by_key.setdefault(string(read[1]) if read else None, []).append(each)
        by_key = self._uses[name]
        return [each for key in ((None, *keys) if keys else by_key) for each in by_key.get(key, ())]

    def calls_on(self, path: ast.expr, *methods: str) -> list[ast.Call]:
        """Every `path.method(...)`."""
        attributes = (self.parent[each] for each in self.occurrences(path))
        named = (each for each in attributes if isinstance(each, ast.Attribute) and each.attr in methods)
        return [
            call for each in named if isinstance(call := self.parent[each], ast.Call) and call.func is each
        ]

    def annotation(self, node: ast.expr) -> str:
        """What a name is annotated with, as text."""
        binding = self.definition(node)
        annotation = getattr(binding and binding.node, "annotation", None)
        return text(annotation) if annotation else ""

    def annotated_class(self, node: ast.expr) -> str:
        """`Iterable` for a name that is annotated as `typing.Iterable[dict]`, in quotes or not."""
        found = re.match(r"\W*(?:\w+\.)*(\w+)", self.annotation(node))
        return found[1] if found else ""

    def is_an_iterator(self, node: ast.expr) -> bool:
        """Whether the code shows that it may have no length, and be used up by one loop."""
        made = self.resolve(node)
        is_lazy = isinstance(made, ast.GeneratorExp) or callee(made) in ("iter", "map", "filter", "zip")
        return is_lazy or self.annotated_class(node) in ("Iterable", "Iterator", "Generator")


class Module(Source):
    def __init__(self, path: Path, data: bytes) -> None:
        super().__init__(path, data)
        self.scopes = [Scope(self, self.tree, None, ())]
        self.classes: dict[str, ast.ClassDef] = {}
        self._imports: list[ast.Import | ast.ImportFrom] = []
        self._survey(self.scopes[0], self.tree, ())

    def _survey(self, scope: Scope, node: ast.AST, classes: tuple[ast.ClassDef, ...]) -> None:
        """Find functions, classes and imports from the statements alone, a small part of the tree."""
        for field in ("body", "handlers", "orelse", "finalbody", "cases"):
            for child in getattr(node, field, ()):
                kind = type(child)
                if kind is ast.FunctionDef or kind is ast.AsyncFunctionDef:
                    self.scopes.append(Scope(self, child, scope, classes))
                    self._survey(self.scopes[-1], child, ())
                elif kind is ast.ClassDef:
                    self.classes[child.name] = child
                    self._survey(scope, child, (*classes, child))
                elif kind in COMPOUND:
                    self._survey(scope, child, classes)
                elif kind is ast.Import or kind is ast.ImportFrom:
                    self._imports.append(child)

    @cached_property
    def constants(self) -> dict[str, ast.expr]:
        """The strings, and lists of strings, that the top level names."""
        pairs = filter(None, map(assignment, self.tree.body))
        return {
            target.id: value
            for target, value in pairs
            if isinstance(target, ast.Name) and all(map(string, getattr(value, "elts", None) or [value]))
        }

    def string(self, node: ast.AST | None) -> str | None:
        """The string that an expression is, or that the top level has given to this name."""
        return string(self.constants.get(node.id) if isinstance(node, ast.Name) else node)

    def fields_of(self, name: str) -> list[str]:
        """The annotated fields of a class of this file that inherits none, in order."""
        found = self.classes.get(name)
        if found is None or any(last_name(base) != "NamedTuple" for base in found.bases):
            return []
        return [text(each.target) for each in found.body if isinstance(each, ast.AnnAssign)]

    @cached_property
    def compiles(self) -> bool:
        """Whether it gives anything to `torch.compile` or a tracer, which any of its code may then meet."""
        # Only these are worth resolving, which is slow.
        words = {each.rpartition(".")[2] for each in _TRACERS}
        words |= {local for local, dotted in self.imports.items() if dotted in _TRACERS}
        for scope in self.scopes:
            if any(receiver(call, "compile") and not call.args for call in scope.all(ast.Call)):
                return True  # `model.compile()`
            suspects = (each for each in scope.all(ast.Attribute, ast.Name) if last_name(each) in words)
            if any(scope.dotted(each) in _TRACERS for each in suspects):
                return True
        return False

    def close(self) -> None:
        """Undo the cycle with the scopes, so that the tree is freed now and its memory used again."""
        self.scopes.clear()

    @cached_property
    def imports(self) -> dict[str, str]:
        """Local name to dotted name. A star import is listed under `*` and its module."""
        found = {}
        for statement in self._imports:
            for alias in statement.names:
                if isinstance(statement, ast.Import):
                    top = alias.name.partition(".")[0]
                    found[alias.asname or top] = alias.name if alias.asname else top
                else:
                    local = f"*{statement.module}" if alias.name == "*" else alias.asname or alias.name
                    found[local] = f"{statement.module}.{alias.name}"
        return found

    def reference(self, module: str, name: str | None, alias: str) -> tuple[str, list[Import]]:
        """What to call something in new code, and the import that this needs, if any."""
        dotted = f"{module}.{name}" if name else module
        for local, bindings in self.scopes[0].bound.items():
            on_top = any(self.scopes[0].parent[each.node] is self.tree for each in bindings)
            if self.imports.get(local) == dotted and on_top and not self._binds_otherwise(local, dotted):
                return local, []
        while self._binds_otherwise(alias, dotted):
            alias += "_"
        return alias, [Import(module, name, alias)]

    def _binds_otherwise(self, name: str, dotted: str) -> bool:
        bindings = (each for scope in self.scopes for each in scope.bound.get(name, ()))
        return self.imports.get(name, dotted) != dotted or any(
            not isinstance(each.node, ast.Import | ast.ImportFrom) for each in bindings
        )
