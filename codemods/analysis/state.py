"""The variables at one point of a function, and the facts that the pass has gathered on the way there."""

from __future__ import annotations

import ast
from collections.abc import Hashable
from typing import NamedTuple

from .operations import element
from .scope import Scope
from .syntax import callee, item_read, positional, string
from .tables import Table
from .values import (
    ANY_KEY,
    Absent,
    Column,
    Fork,
    Mapping,
    Row,
    Store,
    Unknown,
    Value,
    as_mapping,
    changed,
    leaves,
    main,
)

Variables = Table[Value]


class KeyedRead(NamedTuple):
    """`row[key]`, `row.get(key)` or `key in row`, where `key` is one of those that `keys` lists."""

    node: ast.expr
    row: Row
    keys: ast.expr

    @property
    def raises(self) -> bool:
        """Whether it does so for a row that lacks the key."""
        has_no_default = len(positional(self.node)) == {"pop": 1, "getattr": 2}.get(callee(self.node))
        return has_no_default or isinstance(self.node, ast.Subscript)


class State:
    """Reads and writes variables and their fields. Subclasses say how expressions are evaluated."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.variables: Variables = {}
        self.stores: list[Store] = []
        """Every field that is given to any mapping."""
        self.handed_on: list[Value] = []
        """What leaves the function: by `return` or `yield`, as an argument, or in a parameter."""
        self.checks: list[Value] = []
        """What must hold, or the function raises."""
        self.keyed_reads: list[KeyedRead] = []
        self.optional: set[Hashable] = set()
        """The origins of fields that the code tests for, as in `"media" in batch`."""
        self.strict_reads: list[Row] = []
        """Each `row[key]`, which raises for a row that lacks it."""
        self.read_keys: set[tuple[Hashable, str]] = set()

    def value(self, node: ast.expr) -> Value:
        raise NotImplementedError

    def key(self, node: ast.expr) -> tuple[str, Value]:
        """The field that a key expression names, and its value."""
        value = self.value(node)
        if isinstance(value, Unknown) and isinstance(value.origin, ast.Constant) and value.strings:
            return value.strings[0], value
        return ANY_KEY, value

    def whole(self, node: ast.expr) -> Value:
        """The value of an expression that is handed on whole. What a mapping lacks can be filled here."""

        def placed(leaf: Value) -> Value:
            lacks_place = isinstance(leaf, Absent) and leaf.how == "missing" and not leaf.places
            return leaf._replace(places=(node,)) if isinstance(leaf, Absent) and lacks_place else leaf

        value = self.value(node)
        if not isinstance(value, Mapping):
            return value
        fields = {key: changed(each, placed) for key, each in value.fields.items()}
        return value._replace(fields=fields, places=value.places or (node,))

    def assign(
        self, target: ast.expr, value: Value, source: ast.expr | None, site: ast.expr | ast.stmt
    ) -> None:
        """`target = source`, where `value` is that of `source`."""
        if isinstance(target, ast.Name):
            if isinstance(value, Mapping):
                value = value._replace(name=target.id, places=value.places if value.maker else ())
            self.variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target, value, site)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, value, None, site)
        elif isinstance(target, ast.Attribute):
            self.store(site, target.value, target.attr, source, value)
        elif read := item_read(target) or _opened(target):
            self.store(site, *read, source, value)

    def _unpack(self, target: ast.Tuple | ast.List, value: Value, site: ast.expr | ast.stmt) -> None:
        value = main(value)
        has_rest = isinstance(target.elts[-1], ast.Starred) if target.elts else False
        for index, part in enumerate(target.elts):
            own = value if isinstance(value, Row) else Unknown(part)
            self.assign(part, element(value, first=True) if has_rest and not index else own, None, site)

    def store(
        self,
        site: ast.expr | ast.stmt,
        holder: ast.expr,
        key: ast.expr | str,
        source: ast.expr | None,
        value: Value,
    ) -> None:
        """`holder[key] = source`, or `holder.key = source` if the key is a string."""
        name, key_value = (key, Unknown(site)) if isinstance(key, str) else self.key(key)
        before = self.value(holder)
        if isinstance(main(before), Column):
            return
        if isinstance(key, ast.Slice | ast.Tuple) or (isinstance(key, ast.Constant) and not string(key)):
            if isinstance(before, Unknown) and isinstance(value, Column):
                self.update(holder, value._replace(form="tensor"))
            return
        mapping = as_mapping(main(before))
        replaces = any((each, name) in self.read_keys for each in self.origins(mapping))
        store = Store(site, holder, key, key_value, source, value, replaces and name != ANY_KEY)
        self.stores.append(store)
        self.update(holder, mapping.with_field(name, value, store))

    def update(self, place: ast.expr, value: Value) -> None:
        """Note that the object at `place` has changed, without anything being assigned to it."""
        if isinstance(place, ast.Name):
            self.variables[place.id] = value._replace(name=place.id) if isinstance(value, Mapping) else value
        elif isinstance(place, ast.Attribute):
            self._update_field(place.value, place.attr, value)
        elif read := item_read(place) or _opened(place):
            self._update_field(read[0], self.key(read[1])[0], value)

    def _update_field(self, holder: ast.expr, key: str, value: Value) -> None:
        if not isinstance(outer := main(self.value(holder)), Column):
            named = value._replace(name=key) if isinstance(value, Mapping) else value
            self.update(holder, as_mapping(outer).with_field(key, named))

    @staticmethod
    def origins(value: Value) -> list[Hashable]:
        """What identifies a mapping, and those that it is a copy of."""
        if isinstance(value, Mapping):
            return [*filter(None, [value.node]), *(State.origins(value.base) if value.base else ())]
        return [value.origin] if isinstance(value, Unknown) else [value[:3]] if isinstance(value, Row) else []

    def grow(self, place: ast.expr, added: ast.expr, site: ast.expr | ast.stmt, *, many: bool) -> None:
        """`place.append(added)`, or with `many`, `extend`. The end of the loop makes a column of it."""
        if many and isinstance(added, ast.List | ast.Tuple) and len(added.elts) == 1:
            added, many = added.elts[0], False
        cell, before = self.whole(added), self.value(place)
        if many and isinstance(inner := main(cell), Column):
            cell = inner.cell
        earlier = [each for each in leaves(before) if isinstance(each, Column) and each.growing]
        makers = tuple(dict.fromkeys(maker for each in earlier for maker in each.makers))
        column = Column(frozenset(), cell, makers=(*makers, added), flat=many, growing=True)
        read = item_read(place) or _opened(place)
        name, key = self.key(read[1]) if read else ("", cell)
        own = main(cell)
        if name == ANY_KEY and isinstance(key, Row) and not key.first:
            parts = map(self.value, added.elts if isinstance(added, ast.Tuple) else ())
            if any(isinstance(each, Row) and ANY_KEY not in each.fields and not each.keys for each in parts):
                return  # an index, whose entries say which row they are of
            if key.keys and isinstance(own, Row) and ANY_KEY in own.fields:
                # Only the keys that this row has get an entry.
                column = column._replace(
                    gaps=(Fork(key.keys, key._replace(rows=own.rows, fields=own.fields, present=True)),)
                )
            elif not isinstance(own, Absent) and ANY_KEY not in getattr(own, "fields", ()):
                return  # rows are sorted into groups
        if isinstance(place, ast.Name):
            self.update(place, column)
        else:
            self.assign(place, column, added, site)


def _opened(node: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """`(x, k)` for `x.setdefault(k, ...)`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.args:
        return (node.func.value, node.args[0]) if callee(node) == "setdefault" else None
    return None
