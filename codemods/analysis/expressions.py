"""The value of each kind of expression, calls apart."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from . import operations
from .operations import combined, element, field_of, truth
from .state import KeyedRead, State
from .syntax import callee, integer, is_empty, is_none, receiver, string
from .tables import updated
from .values import (
    ANY_KEY,
    Absent,
    Aggregate,
    Column,
    Count,
    Fork,
    Mapping,
    Row,
    Store,
    Unknown,
    Value,
    changed,
    columns,
    join,
    main,
    negated,
    rows_of,
)

_METHODS: dict[type, Callable[[Any, Any], Value]] = {}


class Expressions(State):
    """`value` calls the method that is named for the node's class, such as `_Subscript`."""

    def value(self, node: ast.expr) -> Value:
        kind = type(node)
        if kind not in _METHODS:
            _METHODS[kind] = getattr(type(self), f"_{kind.__name__}", Expressions._other)
        return _METHODS[kind](self, node)

    def test(self, node: ast.expr) -> Value:
        if isinstance(node, ast.BoolOp):
            return operations.all_of([self.test(each) for each in node.values], node)
        return truth(self.value(node), node)

    def _other(self, node: ast.expr) -> Value:
        parts = [self.value(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
        return combined(parts, node)

    def _Name(self, node: ast.Name) -> Value:
        return self.variables.get(node.id) or self.outer_constant(node.id) or Unknown(node.id)

    def outer_constant(self, name: str) -> Value | None:
        """A string, or a list of strings, that the file's top level names."""
        node = self.scope.module.constants.get(name)
        return self.value(node) if node else None

    def _Constant(self, node: ast.Constant) -> Value:
        if node.value is None:
            return Absent("none", node)
        return Unknown(node, (node.value,) if isinstance(node.value, str) else ())

    def _Lambda(self, node: ast.Lambda) -> Value:
        saved = self.variables
        self.variables = saved | {each.arg: Unknown(each) for each in node.args.args}
        self.value(node.body)
        self.variables = saved
        return Unknown(node)

    def _Await(self, node: ast.Await | ast.Starred) -> Value:
        return self.value(node.value)

    _Starred = _Await

    def _Yield(self, node: ast.Yield) -> Value:
        self.handed_on += [self.whole(node.value)] if node.value else []
        return Unknown(node)

    def _NamedExpr(self, node: ast.NamedExpr) -> Value:
        self.assign(node.target, value := self.value(node.value), node.value, node)
        return value

    def _List(self, node: ast.List | ast.Tuple | ast.Set) -> Value:
        if not node.elts:
            return Absent("empty", node)
        if all(map(string, node.elts)):
            return Unknown(node, tuple(filter(None, map(string, node.elts))))
        parts = [main(self.whole(each)) for each in node.elts]
        if mappings := {str(place): each for place, each in enumerate(parts) if isinstance(each, Mapping)}:
            return Mapping(node, dict(mappings), {}, maker="tuple")
        return combined([each for each in parts if isinstance(each, Row)], node)

    _Tuple = _Set = _List

    def _Attribute(self, node: ast.Attribute) -> Value:
        if node.attr == "__dataclass_fields__":  # the class's, and so the same for every row
            return Unknown(node)
        return field_of(self.value(node.value), node.attr)

    def _Subscript(self, node: ast.Subscript) -> Value:
        holder = self.value(node.value)
        if isinstance(node.slice, ast.Slice | ast.Tuple):
            same_rows = isinstance(main(holder), Column | Row) or isinstance(node.slice, ast.Slice)
            return holder if same_rows else combined([self.value(node.slice)], node)
        if integer(node.slice) is not None:
            inner = main(holder)
            whole_row = isinstance(inner, Row) and not inner.first
            return inner if whole_row else self._row_of(holder, first=True)
        found = self.item(node, holder, node.slice)
        if isinstance(found, Row) and found.fields:
            self.strict_reads.append(found)
        return found

    def _row_of(self, rows: Value, *, first: bool = False) -> Value:
        row = element(rows, first=first)
        is_optional = isinstance(rows, Unknown) and rows.origin in self.optional
        return row._replace(part="optional") if is_optional and isinstance(row, Row) else row

    def item(self, node: ast.expr, holder: Value, key: ast.expr) -> Value:
        """`holder[key]` or `holder.get(key)`, for a key that is no number or slice."""
        name, index = self.key(key)
        self.read_keys.update((each, name) for each in self.origins(holder))
        inner = main(holder)
        if name == ANY_KEY and isinstance(index, Row):
            if isinstance(inner, Row) and index.keys:
                self.keyed_reads.append(KeyedRead(node, inner, index.keys))
            elif isinstance(inner, Column):
                cell = element(inner)
                return cell._replace(rows=cell.rows | index.rows) if isinstance(cell, Row) else cell
            elif isinstance(inner, Unknown) and not index.keys:
                return Row(index.rows | rows_of(inner), index.first)
        if isinstance(inner, Column):
            return combined([inner], node)
        if name == ANY_KEY and isinstance(inner, Mapping) and name not in inner.fields:
            return self._any_field(inner) or field_of(holder, name)
        return field_of(holder, name)

    @staticmethod
    def _any_field(mapping: Mapping) -> Value | None:
        return mapping.fields.get(ANY_KEY) or next(iter(columns(mapping).values()), None)

    def _Compare(self, node: ast.Compare) -> Value:
        if not isinstance(node.ops[0], ast.In | ast.NotIn):
            return operations.compared(node, self.value(node.left), self.value(node.comparators[0]))
        holder = self.value(receiver(node.comparators[0], "keys") or node.comparators[0])
        name, key = self.key(node.left)
        if isinstance(key, Count) and isinstance(some := truth(key, node), Aggregate):
            return some._replace(present=None)  # `len(images) in (0, len(rows))`
        if isinstance(holder, Unknown):
            self.optional.add((holder.origin, name))
            return key._replace(present=None) if isinstance(key, Row) and not key.keys else Unknown(node)
        if isinstance(key, Row) and key.keys and isinstance(row := main(holder), Row):
            self.keyed_reads.append(KeyedRead(node, row, key.keys))
        return operations.contained(node, name, holder, holds=isinstance(node.ops[0], ast.In))

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        return negated(self.test(node.operand)) if isinstance(node.op, ast.Not) else self.value(node.operand)

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        values = [self.value(each) for each in node.values]
        tests = [truth(value, each) for value, each in zip(values, node.values, strict=True)]
        if isinstance(node.op, ast.Or) and isinstance(first := main(values[0]), Column | Row):
            if isinstance(first, Row) and not getattr(node.values[-1], "keys", True):
                return first if first.first else first._replace(part="optional")
            if is_none(node.values[-1]) or is_empty(node.values[-1]):
                return join(Fork(node, tests[0]), values[0], values[-1])
        return operations.all_of(tests, node)

    def _IfExp(self, node: ast.IfExp) -> Value:
        return join(Fork(node, self.test(node.test)), self.whole(node.body), self.whole(node.orelse))

    def _BinOp(self, node: ast.BinOp) -> Value:
        left, right = self.value(node.left), self.value(node.right)
        if isinstance(node.op, ast.BitOr) and any(isinstance(each, Mapping) for each in (left, right)):
            return self.merged(self.merged(Mapping(node, {}, {}), left), right)
        if isinstance(node.op, ast.Mult) and isinstance(node.left, ast.List) and isinstance(right, Count):
            cell = self.value(node.left.elts[0]) if node.left.elts else left
            return Column(rows_of(right.of), cell, source=right.source)
        if isinstance(left, Column) and left.form == "list" and isinstance(node.op, ast.Add | ast.Mult):
            return left._replace(flat=True, source=None)
        return combined([left, right], node)

    def _Dict(self, node: ast.Dict) -> Value:
        made = Mapping(node, {}, {})
        for key, source in zip(node.keys, node.values, strict=True):
            made = self.with_item(made, key, source) if key else self.merged(made, self.value(source))
        return made

    def with_item(self, made: Mapping, key: ast.expr | str, source: ast.expr) -> Mapping:
        """A display or a call, with one more item or keyword."""
        name, key_value = (key, Unknown(source)) if isinstance(key, str) else self.key(key)
        value = self.whole(source)
        self.stores.append(store := Store(source, None, key, key_value, source, value))
        return made.with_field(name, value, store)

    @staticmethod
    def merged(under: Mapping, over: Value) -> Mapping:
        """`{**under, **over}`."""
        top = main(over)
        if not isinstance(top, Mapping):
            return under if isinstance(top, Absent) else under._replace(base=under.base or top)
        for key, value in top.fields.items():
            below = under.get(key)

            def showing(leaf: Value, below: Value = below) -> Value:
                return below if isinstance(leaf, Absent) and leaf.how == "missing" else leaf

            under = under.with_field(key, changed(value, showing), *top.stores.get(key, ()))
        return under._replace(base=under.base or top.base)

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Value:
        return self.comprehension(node, node.generators, lambda: self.whole(node.elt))

    _GeneratorExp = _ListComp

    def _SetComp(self, node: ast.SetComp) -> Value:
        made = self.comprehension(node, node.generators, lambda: self.value(node.elt))
        return made if isinstance(made, Row) else Unknown(node)

    def comprehension(
        self, node: ast.expr, loops: Sequence[ast.comprehension], entry: Callable[[], Value]
    ) -> Value:
        """A column, or the keys of a row if those are what it lists."""
        saved, self.variables = self.variables, updated(self.variables, {})
        over = [self.enter(loop.target, loop.iter) for loop in loops]
        tests = [self.test(each) for loop in loops for each in loop.ifs]
        cell = entry()
        self.variables = saved
        if isinstance(cell, Row) and cell.keys and cell.first:
            return cell
        if over[0] is None:
            return Unknown(node)
        known = [each for each in over if each]
        gaps = [gap for each in known for gap in each.gaps]
        gaps += [Fork(node, test) for test in tests if isinstance(test, Row)]
        rows = frozenset().union(*(each.rows for each in known))
        source = over[0].source if len(loops) == 1 and not tests else None
        return Column(rows, cell, "list", (node,), source, tuple(gaps), len(loops) > 1 or over[0].flat)

    def _DictComp(self, node: ast.DictComp) -> Value:
        return self.mapping_comprehension(node, node.generators, node.key, node.value)

    def mapping_comprehension(
        self, node: ast.expr, loops: Sequence[ast.comprehension], key: ast.expr, source: ast.expr
    ) -> Value:
        saved, self.variables = self.variables, updated(self.variables, {})
        for loop in loops:
            self.enter(loop.target, loop.iter)
        tests = [self.test(each) for loop in loops for each in loop.ifs]
        made = self.with_item(empty := Mapping(node, {}, {}), key, source)
        self.variables = saved
        if not tests:
            return made
        return join(Fork(node, tests[0] if len(tests) == 1 else operations.all_of(tests, node)), made, empty)

    def enter(self, target: ast.expr, over: ast.expr) -> Column | None:
        """Give a loop's target its value. Return the rows that it goes through, or None if it is keys."""
        name, given = callee(over), over.args if isinstance(over, ast.Call) else []
        parts = target.elts if isinstance(target, ast.Tuple | ast.List) else []
        if (
            name in ("enumerate", "zip")
            and given
            and len(parts) == (2 if name == "enumerate" else len(given))
        ):
            pairs = [(parts[1], given[0])] if name == "enumerate" else list(zip(parts, given, strict=True))
            found = [each for part, source in pairs if (each := self.enter(part, source))]
            rows = frozenset().union(*(each.rows for each in found))
            if name == "enumerate":
                self.assign(parts[0], Row(rows, present=None), None, over)
            return found[0]._replace(rows=rows) if found else None
        holder = receiver(over, "items", "values")
        value = main(self.value(given[0] if name in ("list", "sorted") and given else over))
        if name in ("list", "sorted") and given:
            holder = receiver(given[0], "items", "values")
        if holder is not None or (isinstance(value, Mapping) and (not value.base or columns(value))):
            return self._enter_mapping(target, over, value, pairs=holder is not None)
        if isinstance(value, Unknown) and value.strings:
            self.assign(target, Unknown(target, value.strings), None, over)
            return None
        if isinstance(value, Mapping) and isinstance(value.base, Row):
            value = value.base
        if isinstance(value, Row) and (value.first or value.keys):
            self.assign(target, value._replace(keys=value.keys or over), None, over)
            return None
        source: ast.expr | None = over
        if name == "range":
            count = self.value(given[0]) if len(given) == 1 else None
            value, source = (
                (main(count.of), count.source) if isinstance(count, Count) else (Unknown(over), None)
            )
        row = Row(rows_of(value), present=None) if name == "range" else self._row_of(value)
        if isinstance(row, Row) and isinstance(value, Row) and name != "range":
            row = row._replace(keys=over)  # it may be a row's keys, or rows within it
        self.assign(target, row, None, over)
        made = value if isinstance(value, Column) else Column(rows_of(value), row)
        return made._replace(source=source)

    def _enter_mapping(self, target: ast.expr, over: ast.expr, value: Value, *, pairs: bool) -> Column | None:
        key: Value = Unknown(target)
        field: Value = Unknown(over)
        if isinstance(value, Mapping) and (found := self._any_field(value)):
            stores = value.stores.get(ANY_KEY)
            key, field = stores[0].key_value if stores else Unknown(target, tuple(value.fields)), found
            if isinstance(key, Row) and not key.first:
                key = Unknown(target)
        elif isinstance(row := value.base if isinstance(value, Mapping) else value, Row):
            key, field = row._replace(keys=over), row._replace(fields=frozenset([ANY_KEY]), keys=None)
        if isinstance(target, ast.Tuple | ast.List) and len(target.elts) == 2:
            self.assign(target.elts[0], key, None, over)
            self.assign(target.elts[1], field, None, over)
        else:
            self.assign(target, field if pairs else key, None, over)
        return None
