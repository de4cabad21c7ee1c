"""Find the code that could tell a batch after a fix from the batch before it.

Tests of a named key count wherever they stand, since batches travel through queues and remote calls
that can't be followed. Uses of the whole mapping, such as `**`, are found by following it through calls.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from ..findings import Change
from . import vocabulary
from .flow import ANY, Route, follow, follow_holder, goes_into_a_dataproto, is_constructor, kept_in
from .passing import Passing, Search, Start, on_self
from .scope import Scope
from .syntax import (
    argument,
    assignment,
    callee,
    defaults,
    is_none,
    item_read,
    last_name,
    receiver,
    string,
    text,
    words,
)
from .uses import (
    ITERATES_ITEMS,
    MATCHES,
    SPLATS,
    catches_missing,
    is_spelled_without,
    iterates_rows,
    merged_over,
    refuses_none,
    tests_members,
    tests_value,
    uses_all_keys,
    uses_cells,
    uses_own_fields,
)


class ConsumerSearch(Passing):
    """One search for one change. A `thorough` one goes as far as it takes to call the change safe."""

    def __init__(self, scope: Scope, change: Change, search: Search, *, thorough: bool) -> None:
        super().__init__(scope.module, search, thorough=thorough)
        self.producer = scope
        self.change = change
        self._seen: set[tuple[object, ...]] = set()
        if change.value:
            self._value_used(scope, change.value, hops=2)
        for key in change.keys:
            self._find_key(key)
        if thorough and isinstance(change.batch, ast.Call) and is_constructor(change.batch):
            self._constructed(callee(change.batch))
        self._trace(scope, follow_holder(scope, change.batch), hops=8 if thorough else 1)
        if thorough and not self.consumers and not isinstance(change.batch, ast.Call):
            self._find_untraced()

    def _find_key(self, key: str) -> None:
        # Files are sifted as bytes, whatever their encoding. One that only stores the key need not be parsed.
        word = key if key.isascii() else ""
        read = rf"""{re.escape(word)}(?<=["'.]{re.escape(word)})(?!\w|["']\] = )"""
        tests = (" in ", " not in ") if self.change.before == "missing" else ("] is ", ") is ")
        hints = tuple(f"{word}{quote}{test}" for quote in "\"'" for test in tests)
        for scope in self.scopes(word, read if word else "", hints):
            if scope is self.producer and not self._changes_its_input():
                continue  # its reads of the batch were traced; the rest are reads of its input
            for constant in scope.all(ast.Constant):
                if constant.value == key:
                    self._key_used(scope, constant)
            for attribute in scope.all(ast.Attribute):
                if attribute.attr == key and isinstance(attribute.ctx, ast.Load):
                    self._value_used(scope, attribute, hops=2)

    def _changes_its_input(self) -> bool:
        """Whether the mapping is one of the rows that the producer goes through."""
        binding = self.producer.definition(self.change.batch)
        return binding is not None and binding.kind == "element"

    def _constructed(self, name: str) -> None:
        """A class may give the field a default, or look at it while the object is made."""
        for scope in self.scopes(f"class {name}", rf"class {re.escape(name)}\b", whole=True):
            for definition in (each for each in scope.all(ast.ClassDef) if each.name == name):
                for target, default in filter(None, map(assignment, definition.body)):
                    self._defaulted(scope, text(target), default)
                for field in (each for each in definition.body if isinstance(each, ast.AnnAssign)):
                    in_a_list = self.change.after == "rows"
                    if text(field.target) in self.change.keys and refuses_none(
                        definition, field, in_a_list=in_a_list
                    ):
                        self.note(scope, field.annotation, "validates it against a type that takes no None")
                for method in scope.module.scopes:
                    if method.owner is definition and method.name in ("__init__", "__post_init__"):
                        self._initialised(method)

    def _initialised(self, method: Scope) -> None:
        for read in uses_own_fields(method):
            self.note(method, read, ITERATES_ITEMS)
        for key in self.change.keys:
            for read in method.reads(key):
                self._value_used(method, read, hops=2)
        for given in method.all(ast.arguments):
            for parameter, default in defaults(given):
                self._defaulted(method, parameter.arg, default)

    def _defaulted(self, scope: Scope, field: str, default: ast.expr | None) -> None:
        if default and field in self.change.keys and self.change.before == "missing":
            none = is_none(argument(default, None, "default") if isinstance(default, ast.Call) else default)
            self.note(scope, default, None if none else f"gives it a default, `{text(default)[:20]}`")

    def _key_used(self, scope: Scope, start: ast.expr, route: Route = (), hops: int = 3) -> None:
        if not self._first_time("key", start, route):
            return
        for node, way in follow(scope, start, route):
            above = scope.parent[node]
            if not way:
                self._keyed(scope, node)
            elif isinstance(above, ast.BinOp | ast.Compare) and "keys()" in text(above):
                self.note(scope, node, "compares keys" if self.change.before == "missing" else None)
            for onward in self._key_passed(scope, node, way) if hops else ():
                self._key_used(*onward, hops - 1)

    def _key_passed(self, scope: Scope, node: ast.expr, route: Route) -> Iterator[Start]:
        """Where a key turns up again: by a constant's or an attribute's name, or as a parameter."""
        above = scope.parent[node]
        for place, way in kept_in(scope, node, route):
            if scope.outer is None and self._first_time("constant", name := last_name(place), way):
                for other in (
                    each for each in self.scopes(name, rf"{re.escape(name)}\b") if each is not self.producer
                ):
                    attributes = [each for each in other.all(ast.Attribute) if each.attr == name]
                    yield from ((other, each, way) for each in (*other.reads(name), *attributes))
            elif isinstance(place, ast.Attribute):
                yield from on_self(scope, place, way)
        for parameter, default in defaults(above) if isinstance(above, ast.arguments) else ():
            yield from ((scope, read, route) for read in scope.reads(parameter.arg) if default is node)
        if self.thorough and not self.consumers and not item_read(above):
            yield from self.callees(scope, node, route, noticed=False)

    def _keyed(self, scope: Scope, key: ast.expr) -> None:
        """Look at the test or the read in which `key` is the key."""
        above = scope.parent[key]
        missing = self.change.before == "missing"
        if (
            isinstance(above, ast.Compare)
            and key is above.left
            and isinstance(above.ops[0], ast.In | ast.NotIn)
        ):
            self.note(scope, key, "tests it with `in`" if missing else None)
        elif isinstance(above, ast.MatchMapping) or callee(above) in (
            "hasattr",
            "setdefault",
            "__contains__",
        ):
            self.note(scope, key, "tests whether it is there" if missing else None)
        elif isinstance(above, ast.Subscript | ast.Call) and (item := item_read(above)):
            stored = isinstance(getattr(above, "ctx", None), ast.Store)
            if item[1] is key and not stored:
                self._read(scope, above)

    def _read(self, scope: Scope, read: ast.Subscript | ast.Call) -> None:
        default = (
            argument(read, 1 + (callee(read) == "getattr"), "default") if isinstance(read, ast.Call) else None
        )
        if self.change.before == "missing":
            if default is not None and not is_none(default):
                return self.note(scope, read, f"reads it with a default, `{text(default)[:20]}`")
            if default is None and callee(read) != "get" and catches_missing(scope, read):
                return self.note(scope, read, "catches the KeyError")
        return self._value_used(scope, read, hops=2)

    def _value_used(self, scope: Scope, start: ast.expr, hops: int, within: Route = ()) -> None:
        if self.change.after == "none" or not self._first_time("value", start, within):
            return
        for node, route in follow(scope, start, within):
            if not route:
                self.note(
                    scope, node, tests_value(scope, node) or self._as_a_column(node, scope.parent[node])
                )
            elif len(route) == 1 and isinstance(node, ast.List | ast.Tuple | ast.GeneratorExp | ast.ListComp):
                self.note(scope, node, tests_members(scope, node))
            # Under its own key, it is found wherever that key is read.
            is_keyed = bool(route) and (not self.change.keys or not set(route).isdisjoint(self.change.keys))
            if not self.thorough or self.consumers or is_keyed:
                continue
            if (
                len(route) == 1
                and isinstance(node, ast.Dict)
                and route[0] != ANY
                and self._first_time("name", route)
            ):
                self._find_key(route[0])
            for inner, parameter, way in self.onwards(scope, node, route, noticed=self._was_readable(start)):
                if hops:
                    self._value_used(inner, parameter, hops - 1, way)
                else:
                    self.doubts.add("the value is passed on further than can be followed")

    def _as_a_column(self, column: ast.expr, above: ast.AST) -> str | None:
        if self.change.before != "short" or last_name(column) in vocabulary.IN_EVERY_ROW:
            return None
        if column is self.change.value and isinstance(above, ast.keyword):
            return None  # this is where it goes into the batch
        if callee(above) == "len":
            return "takes the length of a column that may now be longer"
        return "uses a column that may now hold None" if uses_cells(above) else None

    def _was_readable(self, read: ast.expr) -> bool:
        """Whether this read gave something where the fix makes a difference, and did not raise."""
        return self.change.before != "missing" or not isinstance(read, ast.Subscript)

    def _trace(self, scope: Scope, steps: Iterable[tuple[ast.expr, Route]], hops: int) -> None:
        for node, route in steps:
            if not self._first_time("batch", node, route):
                continue
            if not route and node not in self.change.mended:
                self._batch_used(scope, node)
            if self.has_enough() or (not hops and (not self.thorough or self.consumers)):
                continue
            for inner, start, way in self.onwards(scope, node, route, noticed=True):
                if not hops:
                    self.doubts.add("the batch is passed on further than can be followed")
                    break
                self._trace(inner, follow(inner, start, way), hops - 1)

    def _batch_used(self, scope: Scope, node: ast.expr) -> None:
        if self.change.before == "short" and scope is self.producer:
            return  # its keys stay the same, and the rule has looked at what it does with the columns
        above = scope.parent[node]
        call = scope.parent.get(above)
        made_here = node is self.change.batch or callee(node) == self.producer.name
        if made_here and not self.change.keys and catches_missing(scope, node):
            self.note(scope, node, "catches the KeyError of a row that lacks a key")
        if (
            scope.module is not self.home
            and goes_into_a_dataproto(scope, node)
            and "object" not in self.producer.text
        ):
            self.note(scope, node, "gives it to a DataProto, which takes only tensors and object arrays")
        key: ast.expr | None = None
        if isinstance(above, ast.Compare) and node is not above.left:
            key = above.left
        elif isinstance(above, ast.Subscript) and node is above.value and isinstance(above.ctx, ast.Load):
            key = above.slice
        elif isinstance(call, ast.Call) and receiver(call, "get", "pop") is node and call.args:
            key = call.args[0]
        elif (
            isinstance(call, ast.Call) and receiver(call, "setdefault") is node and scope is not self.producer
        ):
            key = argument(call, 0)
        elif isinstance(above, ast.Attribute) and above.attr in self.change.keys:
            self._value_used(scope, above, hops=2)
        if key is not None and (not self.change.keys or string(key) in (None, *self.change.keys)):
            self._keyed(scope, key)
        how = uses_all_keys(scope, node)
        if self.change.before == "missing" or how in (SPLATS, ITERATES_ITEMS, MATCHES):
            self.note(scope, node, how or self._merged(scope, node))

    def _merged(self, scope: Scope, node: ast.expr) -> str | None:
        """A new key overwrites what the other mapping had. A producer may put its own parts together."""
        under = merged_over(scope, node)
        if under is None:
            return None
        harmless = scope is self.producer and is_spelled_without(scope, under, node, self.change.keys)
        return None if harmless else "merges it into another mapping"

    def _find_untraced(self) -> None:
        """Functions that are given something called a batch, by a caller that was not found."""
        # With no key to look for, more has to rest on the name.
        for name in ("batch",) if self.change.keys else ("batch", "data"):
            uses = rf"\*\*\w*{name}|{name}\w*(\.(keys|items|values|get)\(|\[)|in \w*{name}\b"
            for scope in (each for each in self.scopes(name, uses) if each is not self.producer):
                given = (each.arg for each in scope.parameters if words(each.arg)[-1:] == (name,))
                for node in (read for each in given for read in scope.reads(each)):
                    above = scope.parent[node]
                    if not iterates_rows(above) or (isinstance(above, ast.Subscript) and string(above.slice)):
                        self._batch_used(scope, node)

    def _first_time(self, *step: object) -> bool:
        new = step not in self._seen
        self._seen.add(step)
        return new
