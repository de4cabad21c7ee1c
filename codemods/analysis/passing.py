"""Where a value that leaves one function turns up in others."""

import ast
import builtins
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..findings import Consumer
from . import vocabulary
from .flow import ANY, Route, is_constructor, is_followed_through, kept_in
from .scope import Module, Scope
from .syntax import (
    callee,
    last_name,
    receiver,
    text,
)


class Query(NamedTuple):
    """Asks for the files that contain `word` and match `pattern`. Those with any of `hints` come first."""

    word: str
    pattern: str = ""
    hints: tuple[str, ...] = ()


Search = Callable[[Query], Iterable[Module]]
"""Gives the modules other than the producer's, parsed around the word."""

Start = tuple[Scope, ast.expr, Route]
# Once one consumer has made the fix unsafe, reading on only makes their list longer.
_ENOUGH_BYTES = 20_000
# Files read, counting repeats. It bounds the time that a key or a function with a common name can take.
_MAX_VISITS = 400


class Passing:
    """A `thorough` search goes as far as it takes, and keeps its `doubts` about where it can't go."""

    def __init__(self, home: Module, search: Search, *, thorough: bool) -> None:
        self.home = home
        self.search = search
        self.thorough = thorough
        self.consumers: set[Consumer] = set()
        self.doubts: set[str] = set()
        self._bytes_read = 0
        self._visits = 0

    def note(self, scope: Scope, node: ast.expr, how: str | None) -> None:
        if how:
            self.consumers.add(Consumer(scope.module.path, node.lineno, how))

    def scopes(
        self, word: str, pattern: str, hints: tuple[str, ...] = (), *, whole: bool = False
    ) -> Iterator[Scope]:
        """Those that mention the word, or with `whole` all in the files that do."""
        for module in itertools.chain([self.home], self.search(Query(word, pattern, hints))):
            self._visits += 1
            if self._visits > _MAX_VISITS:
                self.doubts.add("the names that lead to it are used too widely for all uses to be followed")
                return
            if whole or module.mentions(f"{word} as "):
                yield from module.whole.scopes
            else:
                yield from (scope for scope in module.scopes if word in scope.text)
            self._bytes_read += len(module.data) if module is not self.home else 0
            if self.has_enough():
                return

    def has_enough(self) -> bool:
        return self.thorough and bool(self.consumers) and self._bytes_read > _ENOUGH_BYTES

    def onwards(self, scope: Scope, node: ast.expr, route: Route, *, noticed: bool) -> Iterator[Start]:
        """Code outside the project is a consumer if the change may be `noticed` in what it is given."""
        above = scope.parent[node]
        if isinstance(above, ast.Return | ast.Yield | ast.YieldFrom):
            yield from self._callers(scope, (ANY, *route) if isinstance(above, ast.Yield) else route)
        if isinstance(above, ast.Lambda) and self.thorough:
            self.doubts.add("it is the result of a lambda, whose callers can't be found")
        yield from self.callees(scope, node, route, noticed=noticed)
        for place, way in kept_in(scope, node, route):
            if isinstance(place, ast.Name):
                yield from ((inner, read, way) for inner, read in _captured(scope, place.id))
            else:
                yield from on_self(scope, place, way)

    def _callers(self, function: Scope, route: Route) -> Iterator[Start]:
        name = function.name
        if name.startswith("__") or (name == "forward" and function.owner):
            if self.thorough:
                self.doubts.add(f"the callers of `{name}` can't be found")
            return
        for scope in self.scopes(name, rf"{re.escape(name)}\b(?<!def {re.escape(name)})"):
            aliases = [local for local, dotted in scope.module.imports.items() if dotted.endswith(f".{name}")]
            attributes = [each for each in scope.all(ast.Attribute) if each.attr == name]
            for each in (*(read for local in {name, *aliases} for read in scope.reads(local)), *attributes):
                above = scope.parent[each]
                if isinstance(above, ast.Attribute) and above.attr == "remote":
                    each, above = above, scope.parent[above]  # noqa: PLW2901
                if isinstance(above, ast.Call) and above.func is each:
                    yield scope, above, route
                elif self.thorough:
                    self.doubts.add(f"`{name}` is handed to other code, so its callers can't be found")

    def callees(self, caller: Scope, node: ast.expr, route: Route, *, noticed: bool) -> Iterator[Start]:
        """The reads of the parameter that gets `node`, in each function of the name that is called."""
        above = caller.parent[node]
        call = caller.parent[above] if isinstance(above, ast.keyword) else above
        if not isinstance(call, ast.Call) or node is call.func or _is_understood(caller, call):
            return
        keyword = next((each.arg for each in call.keywords if each.value is node), None)
        index = call.args.index(node) if node in call.args else None
        defined = False
        for function in self._called(call):
            defined = True
            for place, parameter in enumerate(function.parameters):
                if parameter.arg == keyword or place == index:
                    yield from ((function, read, route) for read in function.reads(parameter.arg))
                    yield from ((inner, read, route) for inner, read in _captured(function, parameter.arg))
        holds_it = is_constructor(call) or hasattr(dict, callee(call)) or hasattr(list, callee(call))
        if self.thorough and noticed and not (defined or holds_it or callee(call) in vocabulary.LOGGING):
            self.note(
                caller, node, f"passes it to `{text(call.func)[:30]}`, whose code is not in the project"
            )

    def _called(self, call: ast.Call) -> Iterator[Scope]:
        name = last_name(receiver(call)) if callee(call) == "remote" else callee(call)
        if is_constructor(call):
            found = (
                self.scopes(f"class {name}", rf"class {re.escape(name)}\b", whole=True)
                if self.thorough
                else ()
            )
            return (
                each for each in found if each.name == "__init__" and each.owner and each.owner.name == name
            )
        found = self.scopes(f"def {name}", rf"def {re.escape(name)}\b") if name else ()
        return (each for each in found if each.name == name)


def on_self(scope: Scope, attribute: ast.expr, route: Route) -> Iterator[Start]:
    """The reads of an attribute of `self` in the methods of this file."""
    spelling = text(attribute)
    others = (each for each in scope.module.whole.scopes if each.outer and spelling in each.text)
    return ((other, read, route) for other in others for read in other.occurrences(attribute))


def _is_understood(scope: Scope, call: ast.Call) -> bool:
    """Whether it is a builtin, a method of a plain dict or list, or ours."""
    if holder := receiver(call):
        made = scope.resolve(holder)
        plain = isinstance(made, ast.Dict | ast.List | ast.DictComp | ast.ListComp | ast.Constant)
        if plain or callee(made) in ("dict", "list", "defaultdict"):
            return True
    elif hasattr(builtins, callee(call)):
        return True
    return is_followed_through(scope, call) or scope.dotted(call.func).startswith("batchpact.")


def _captured(scope: Scope, name: str) -> Iterator[tuple[Scope, ast.Name]]:
    """The reads of one of this scope's names in the functions within it."""
    module = scope.module if scope.outer else scope.module.whole
    own = scope if scope.outer else module.scopes[0]
    for inner in (each for each in module.scopes if each.outer is own and name in each.text):
        if name not in inner.bound:
            yield from ((inner, read) for read in inner.reads(name))
            yield from _captured(inner, name)
