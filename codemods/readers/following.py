"""Follow a changed batch, and its changed lists, from the producer to each of their uses."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator

from ..analysis.scope import Module, Scope
from ..analysis.syntax import (
    Loop,
    assignment,
    callee,
    is_constructor,
    item_read,
    last_name,
    positional,
    receiver,
    string,
    text,
)
from ..edits import Replace
from ..findings import Change, Consumer
from . import verdicts
from .verdicts import Objection

Search = Callable[[str], Iterable[Module]]
"""Gives the project's other files in which a word, or `class Name`, stands."""

_Visit = Callable[[Scope, ast.expr], None]
_MAX_CALLERS = 3
_SAME_BATCH = ("to_dict", "copy", "to", "cpu", "cuda", "clone", "contiguous")
_SAME_ENTRIES = ("list", "tuple", "iter", "reversed", "tqdm", "islice", "cycle")
_PLAIN_DECORATORS = ("staticmethod", "classmethod", "no_grad", "inference_mode")
LOOKUPS = ("get", "pop", "setdefault", "getattr", "hasattr")


class Following:
    """`broken` are the uses that the fix would break. The fix `mends` or may disturb the `others`."""

    def __init__(self, scope: Scope, change: Change, search: Search) -> None:
        self.broken: set[Consumer] = set()
        self.others: set[Consumer] = set()
        self.mends: list[Replace] = []
        self.risks: list[str] = []
        self._producer, self._change, self._search = scope, change, search
        self._seen: set[tuple[object, ast.AST]] = set()
        self._callers = 0
        self._keys = list(change.keys)
        """These grow when a list is stored under another key."""
        self._wrappers: set[str | None] = set()
        """The keys under which the batch lies in a larger one."""
        self._sure = True
        """Whether the value in hand is known to be the changed one."""
        self._may_mend = True
        self._expects_none = False
        """Whether the code in hand looks for None among the list's entries."""

    def _scopes(self, word: str) -> Iterator[Scope]:
        """The functions in which a word stands. Once a use is broken, there is no need for more files."""
        modules = iter(self._search(word))
        module: Module | None = self._producer.module
        while module:
            for scope in module.scopes:
                if scope.outer is None or scope is self._producer or word in scope.source:
                    yield scope
            module = None if self.broken else next(modules, None)

    def _object(self, scope: Scope, node: ast.AST, objection: Objection | str | None) -> None:
        if objection is None:
            return
        how, breaks, mend = Objection(objection) if isinstance(objection, str) else objection
        consumer = Consumer(scope.module.path, getattr(node, "lineno", 1), how)
        if mend and self._sure and self._may_mend and scope.module is self._producer.module:
            self.mends.append(mend)
            self.others.add(consumer._replace(how=f"{how}, and is rewritten too"))
        else:
            (self.broken if breaks and self._sure and not self._expects_none else self.others).add(consumer)

    def _is_new(self, kind: object, node: ast.AST) -> bool:
        known = len(self._seen)
        self._seen.add((kind, node))
        return len(self._seen) > known

    def _moved(self, scope: Scope, node: ast.expr, visit: _Visit) -> bool:
        """Follow a value into a variable, out of a conditional or into a function of its file."""
        above = scope.parent[node]
        if isinstance(above, ast.Await | ast.NamedExpr) or (
            isinstance(above, ast.IfExp) and above.test is not node
        ):
            visit(scope, above)
            if not isinstance(above, ast.NamedExpr):
                return True
        target, _ = assignment(outer := scope.parent.get(above)) or (None, None)
        if (
            outer
            and isinstance(above, ast.Tuple)
            and isinstance(target, ast.Tuple)
            and len(target.elts) == len(above.elts)
        ):
            if isinstance(name := target.elts[above.elts.index(node)], ast.Name):
                self._variable(scope, name.id, outer, visit)
            return isinstance(name, ast.Name)
        if isinstance(above, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            targets = above.targets if isinstance(above, ast.Assign) else [above.target]
            if not all(isinstance(each, ast.Name) for each in targets):
                return False
            for target in targets:
                self._variable(scope, text(target), above, visit)
            return True
        call = scope.parent[above] if isinstance(above, ast.keyword) else above
        if not isinstance(call, ast.Call) or call.func is node:
            return isinstance(above, ast.Expr)
        followed = False
        for function in (each for each in scope.module.scopes if each.name == callee(call) != ""):
            given = dict(zip(call.args, function.parameters, strict=False))
            given |= {
                k.value: each for k in call.keywords for each in function.parameters if each.arg == k.arg
            }
            if node in given:
                self._variable(function, given[node].arg, given[node], visit)
                followed = True
            elif isinstance(above, ast.keyword) and above.arg is None:  # `function(**batch)`
                for each in (each for each in function.parameters if each.arg in self._keys):
                    self._variable(function, each.arg, each, self._column)
        # Another object's method may only share its name with a function of this file.
        return followed and text(receiver(call) or ast.Name("self")) in ("self", "cls")

    def _variable(self, scope: Scope, name: str, binder: ast.AST, visit: _Visit) -> None:
        reads, before = scope.reads_of(name, binder), self._expects_none
        self._expects_none = visit == self._column and any(
            verdicts.is_filtered(scope, each) for each in reads
        )
        for read in reads:
            visit(scope, read)
        self._expects_none = before
        for other in scope.module.scopes:
            if other is not scope and name in other.source and other.home_of(name) is scope.home_of(name):
                for read in other.reads(name):
                    visit(other, read)

    def _batch(self, scope: Scope, node: ast.expr) -> None:
        """`node` gives the changed mapping."""
        if not self._is_new("batch", node) or self._moved(scope, node, self._batch):
            return
        above, keys, key_of = scope.parent[node], self._change.keys, scope.module.string
        outer = scope.parent.get(above)
        if isinstance(above, ast.Attribute) and isinstance(outer, ast.Call) and outer.func is above:
            self._method(scope, outer, above.attr)
        elif isinstance(above, ast.Subscript | ast.Attribute) and above.value is node:
            key = above.attr if isinstance(above, ast.Attribute) else key_of(above.slice)
            if key in self._wrappers:
                self._batch(scope, above)
            elif isinstance(above.ctx, ast.Load) and (key in (*keys, None, "__dict__") or not keys):
                self._lookup(scope, above, named=key in keys or not keys)
        elif isinstance(above, ast.Compare) and isinstance(above.ops[0], ast.In | ast.NotIn):
            if key_of(above.left) in keys:
                self._membership(scope, above)
            elif key_of(above.left) is None and keys:
                self._object(scope, above, "tests for a key that may be this one")
        elif isinstance(above, ast.Return):
            self._returned(scope, self._batch)
        elif isinstance(above, ast.Yield):
            self._object(scope, node, "uses the batch as a whole")
            self._returned(scope, self._batches)
        elif isinstance(above, ast.Assign) and isinstance(target := above.targets[0], ast.Attribute):
            self._object(scope, node, f"keeps the batch in `{text(target)}`")
            for other in scope.module.scopes:
                for read in other.spelled(target.attr, ast.Attribute):
                    if isinstance(read.ctx, ast.Load):
                        self._batch(other, read)
        else:
            self._handed_over(scope, node, outer if isinstance(above, ast.keyword) else above)

    def _batches(self, scope: Scope, node: ast.expr) -> None:
        """`node` gives many changed mappings, as a list, a generator or a loader does."""
        if not self._is_new("batches", node) or self._moved(scope, node, self._batches):
            return
        above = scope.parent[node]
        if found := _loop_over(scope, node):
            self._variable(scope, *found, self._batch)
        elif isinstance(above, ast.Call) and callee(above) in (*_SAME_ENTRIES, "next"):
            (self._batch if callee(above) == "next" else self._batches)(scope, above)

    def _handed_over(self, scope: Scope, node: ast.expr, to: ast.AST | None) -> None:
        call = scope.parent[to] if isinstance(to, ast.List | ast.Tuple) else to
        if isinstance(call, ast.Call) and scope.dotted(call.func).startswith("batchpact."):
            return
        if isinstance(to, ast.ListComp | ast.GeneratorExp):
            self._batches(scope, to)
        wrapped = isinstance(to, ast.Call) and (is_constructor(to) or callee(to) == "dict")
        if isinstance(to, ast.expr) and (wrapped or isinstance(to, ast.Dict)):
            key = to.keys[to.values.index(node)] if isinstance(to, ast.Dict) else None
            self._wrappers |= {string(key) or getattr(scope.parent[node], "arg", None)} - {None}
            self._batch(scope, to)
            spread = isinstance(to, ast.Dict) and key is None and to.values[0] is not node
            if scope is self._producer and not spread and getattr(scope.parent[node], "arg", "") is not None:
                return
        self._object(scope, node, "uses the batch as a whole")

    def _method(self, scope: Scope, call: ast.Call, name: str) -> None:
        keys = self._change.keys
        if name in LOOKUPS and call.args:
            key = scope.module.string(call.args[0])
            if key in self._wrappers:
                self._batch(scope, call)
            elif (key in (*keys, None) or not keys) and not self._only_writes(scope, call, name):
                self._lookup(scope, call, named=key in keys or not keys)
        elif name in _SAME_BATCH or (name == "keys" and isinstance(scope.parent[call], ast.Compare)):
            self._batch(scope, call)
        elif name != "update":
            self._object(scope, call, f"uses the batch as a whole, through `{name}`")
            loop = scope.parent[call]
            if name in ("items", "values") and isinstance(loop, Loop | ast.comprehension):
                target = loop.target.elts[-1] if isinstance(loop.target, ast.Tuple) else loop.target
                if verdicts.sees_new_none(self._change):
                    self._variable(scope, text(target), loop, self._column)
                elif self._change.one_row:
                    reads = scope.reads_of(text(target), loop)
                    self._object(
                        scope, call, verdicts.of_entry(scope, [*reads], self._change._replace(adds_none=True))
                    )

    def _only_writes(self, scope: Scope, call: ast.Call, name: str) -> bool:
        """Whether it is a `pop` or a `setdefault` with which the producer makes the field."""
        is_read = name == "get" or (name == "pop" and not isinstance(scope.parent[call], ast.Expr))
        return scope is self._producer and not is_read

    def _returned(self, scope: Scope, visit: _Visit) -> None:
        if not self._is_new("callers", scope.node):
            return
        name = scope.name
        hidden = name.startswith("__") or name == "forward" or self._callers >= _MAX_CALLERS
        decorators = map(last_name, getattr(scope.node, "decorator_list", ()))
        hidden = hidden or any(each not in _PLAIN_DECORATORS for each in decorators)
        namesakes = (each for each in self._scopes(name) if each.name == name and each is not scope)
        if hidden or (scope.owner and any(namesakes)):
            self.risks.append(f"the callers of `{name}` can't all be told")
            return
        self._callers += 1
        for other in self._scopes(name):
            if other.module is not scope.module and name in (
                each.qualified_name for each in other.module.scopes
            ):
                continue  # it has a function of its own by that name
            aliases = {
                name,
                *(local for local, full in other.module.imports.items() if full.endswith(f".{name}")),
            }
            for each in other.module.scopes if len(aliases) > 1 else [other]:
                for alias in aliases:
                    for use in each.spelled(alias, ast.Name, ast.Attribute, ast.Constant):
                        self._caller(each, use, name, visit)
        self._callers -= 1

    def _caller(self, scope: Scope, use: ast.expr, name: str, visit: _Visit) -> None:
        """`use` is the function's name, as code or as the string in `getattr(module, "name")`."""
        above = scope.parent[use]
        if isinstance(above, ast.Call) and above.func is use:
            visit(scope, above)
        elif item_read(above) if string(use) else isinstance(getattr(use, "ctx", None), ast.Load):
            self._object(scope, use, f"hands on `{name}`, whose callers then can't be found")
            if getattr(above, "arg", "") == "collate_fn" and isinstance(
                loader := scope.parent[above], ast.Call
            ):
                self._batches(scope, loader)

    def _membership(self, scope: Scope, test: ast.Compare) -> None:
        if self._is_new("test", test):
            self._object(scope, test, verdicts.of_membership(scope, test, self._change))

    def _lookup(self, scope: Scope, read: ast.expr, *, named: bool = True) -> None:
        if not named:
            if scope is not self._producer:
                self._object(scope, read, "reads a key that may be this one")
        elif self._is_new("lookup", read):
            self._object(scope, read, verdicts.of_lookup(scope, read, self._change))
            self._column(scope, read)

    def _column(self, scope: Scope, node: ast.expr) -> None:
        """`node` gives the changed list."""
        if not self._is_new("column", node) or self._moved(scope, node, self._column):
            return
        change, above = self._change, scope.parent[node]
        outer = scope.parent.get(above)
        is_tested = verdicts.compares_with_none(above) or verdicts.is_tested(scope, node)
        if isinstance(above, ast.BoolOp) and above.values[-1] is node and not is_tested:
            self._column(scope, above)
        elif is_tested or isinstance(above, ast.BoolOp):
            self._object(scope, node, verdicts.of_test(scope, node, change))
        elif isinstance(above, ast.Compare):
            self._object(scope, node, verdicts.of_comparison(above, change))
        elif (stored := self._stored(scope, node)) is not None:
            # What a method returns is found by its key, since its callers can't be told from its namesakes'.
            passed = (
                each for each in stored if not (scope.owner and isinstance(scope.parent[each], ast.Return))
            )
            for holder in stored if scope is self._producer else passed:
                self._batch(scope, holder)
        elif found := _loop_over(scope, node):
            self._entries(scope, node, *found)
        elif isinstance(above, ast.Call) and callee(above) in _SAME_ENTRIES:
            self._object(scope, node, verdicts.of_call(scope, node, above, change))
            self._column(scope, above)
        elif isinstance(above, ast.Subscript) and above.value is node:
            if isinstance(above.slice, ast.Slice):
                self._column(scope, above)
            elif isinstance(above.ctx, ast.Load):
                self._object(scope, node, verdicts.of_entry(scope, [above], change))
        elif isinstance(call := outer if isinstance(above, ast.keyword) else above, ast.Call):
            self._object(scope, node, verdicts.of_call(scope, node, call, change))
        elif not (isinstance(above, ast.Attribute) and scope is self._producer):
            self._object(scope, node, "passes it on")

    def _entries(self, scope: Scope, column: ast.expr, name: str, loop: Loop | ast.comprehension) -> None:
        """The loop gives `name` each entry of the changed list."""
        entries: list[ast.expr] = []
        self._variable(scope, name, loop, lambda _, read: entries.append(read))
        own = [each for each in entries if each in scope.parent]
        if not name.isidentifier() and verdicts.sees_new_none(self._change):
            self._object(scope, column, Objection("unpacks its entries, which may now be None", True))
        self._object(scope, column, verdicts.of_entry(scope, own, self._change))
        copy = scope.parent[loop]
        if (
            isinstance(copy, ast.ListComp | ast.GeneratorExp)
            and own == [copy.elt]
            and verdicts.sees_new_none(self._change)
        ):
            self._column(scope, copy)

    def _stored(self, scope: Scope, node: ast.expr) -> list[ast.expr] | None:
        """The mapping in which the list is stored, if a search by name can find it there."""
        above = scope.parent[node]
        target = above.targets[0] if isinstance(above, ast.Assign) else None
        call = scope.parent.get(above)
        if isinstance(above, ast.DictComp) and above.value is node:
            return None if self._keys else [above]
        if isinstance(above, ast.Dict) and node in above.values:
            key, holders = string(above.keys[above.values.index(node)]), list[ast.expr]([above])
        elif isinstance(above, ast.keyword) and isinstance(call, ast.Call) and _holds_its_arguments(call):
            key, holders = above.arg, [call]
        elif isinstance(target, ast.Subscript) and not string(target.slice):
            return scope.occurrences(target.value)
        elif isinstance(target, ast.Subscript | ast.Attribute):
            key, holders = last_name(target), scope.uses(target.value, [last_name(target)])
        else:
            return None
        if key and key not in self._change.keys:
            self._object(scope, node, f"stores it as `{key}`")
            self._keys += [key] if self._sure and key not in self._keys else []
        if key and scope is not self._producer:
            self._kept_in_an_object(scope, node, key, target or call)
        return [*holders] if key else None

    def _kept_in_an_object(self, scope: Scope, node: ast.expr, key: str, place: ast.AST | None) -> None:
        """`self.images = column` or `Request(images=column)`. A search by key misses such attributes."""
        if isinstance(place, ast.Attribute) and not self._change.maker:
            owner = scope.owner if text(place.value) == "self" else None
        elif isinstance(place, ast.Call) and is_constructor(place):
            if callee(place) in (self._change.maker, "cls", "type"):
                return
            owner = scope.module.classes.get(callee(place))
        else:
            return
        self._object(scope, node, "stores it in another object")
        for method in (each for each in scope.module.scopes if owner and each.owner is owner):
            for read in method.spelled(key, ast.Attribute):
                if isinstance(read.ctx, ast.Load) and text(read.value) == "self":
                    self._column(method, read)
            if method.name == "__init__" and isinstance(place, ast.Call):
                for parameter in (each for each in method.parameters if each.arg == key):
                    self._variable(method, key, parameter, self._column)


def _loop_over(scope: Scope, node: ast.expr) -> tuple[str, Loop | ast.comprehension] | None:
    """The name that a loop gives to each of its items, perhaps through `enumerate` or `zip`, and the loop."""
    above = scope.parent[node]
    if isinstance(above, Loop | ast.comprehension) and above.iter is node:
        return text(above.target), above
    loop = scope.parent.get(above)
    if callee(above) in ("enumerate", "zip") and isinstance(loop, Loop | ast.comprehension):
        given = [None] * (callee(above) == "enumerate") + positional(above)
        pairs = zip(given, getattr(loop.target, "elts", ()), strict=False)
        return next(((text(target), loop) for each, target in pairs if each is node), None)
    return None


def _holds_its_arguments(call: ast.Call) -> bool:
    return is_constructor(call) or callee(call) in ("dict", "update")
