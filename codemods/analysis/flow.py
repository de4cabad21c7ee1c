"""The one forward pass over a function, on which the rules about batches are queries.

Each statement is visited once. After an `if`, a variable that the branches left different is a `Choice`
between them. After a loop, a list that was appended to is a `Column`, which knows the tests that let
a row skip it.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import product

from .calls import Calls
from .operations import across
from .scope import Scope
from .state import Variables
from .syntax import Loop, callee, is_empty, is_none, item_read, names, positional, text
from .tables import differing, updated
from .values import (
    Absent,
    Choice,
    Column,
    Fork,
    Mapping,
    Row,
    Rows,
    Sides,
    Unknown,
    Value,
    as_mapping,
    changed,
    columns,
    join,
    leaves,
    main,
    negated,
    without_absent,
)

_RESULT = "return"
_LOOKUP_ERRORS = {"KeyError", "LookupError", "AttributeError"}
_Jump = tuple[Sides, Variables]
_Step = Callable[[], object]


def flow_of(scope: Scope) -> Flow:
    """The pass over this function, which is made when a rule first asks for it."""
    if not isinstance(scope.flow, Flow):
        scope.flow = Flow(scope)
    return scope.flow


class Flow(Calls):
    """`_statement` calls the method that is named for the node's class, such as `_If`."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._reached = True
        self._sides: Sides = {}
        self._returns: list[_Jump] = []
        self._loops: list[list[_Jump]] = []
        self._tries: list[list[Variables]] = []
        given = scope.parameters
        self.variables = {each.arg: Unknown(each.arg) for each in given}
        self._outliving = [_RESULT, "self", *(each.arg for each in given)]
        self._block(scope.node.body)
        if self._reached:
            self._Return(ast.Return(None))
        self._rejoin(self._returns)
        self.handed_on += [self.variables[name] for name in self._outliving if name in self.variables]

    @cached_property
    def required(self) -> set[tuple[Hashable, str]]:
        """The rows and the field of each read that raises unless every row has the field."""
        reads = (each for each in self.strict_reads if not each.first)
        return {pair for read in reads for pair in product(read.rows, read.fields)}

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if not self._reached:
                return
            if self._tries and self.scope.declared:
                self._tries[-1].append(self.variables.copy())
            if visit := getattr(self, f"_{type(statement).__name__}", None):
                visit(statement)

    def _Expr(self, node: ast.Expr) -> None:
        call = node.value
        if isinstance(call, ast.BoolOp) and isinstance(call.op, ast.And):
            test = self.test(ast.BoolOp(call.op, call.values[:-1]))
            self._fork(Fork(call, test), lambda: self.value(call.values[-1]), lambda: None)
        else:
            self.value(call)

    def _Assign(self, node: ast.Assign) -> None:
        target, source = node.targets[0], node.value
        if isinstance(source, ast.BinOp) and isinstance(source.op, ast.Add) and self._loops:
            start = source.left.values[0] if isinstance(source.left, ast.BoolOp) else source.left
            if _is_same_place(start, target) and self._is_a_list(source.left):
                self.grow(target, source.right, node, many=True)
                return
        pairs = [(target, source)]
        if (
            isinstance(target, ast.Tuple)
            and isinstance(source, ast.Tuple)
            and len(target.elts) == len(source.elts)
        ):
            pairs = list(zip(target.elts, source.elts, strict=True))
        values = [
            self.value(each) if isinstance(place, ast.Name) else self.whole(each) for place, each in pairs
        ]
        for (place, each), value in zip(pairs, values, strict=True):
            self.assign(place, value, each, node)
        for place in node.targets[1:]:
            self.assign(place, values[0], source, node)

    def _is_a_list(self, node: ast.expr) -> bool:
        has_default = isinstance(node, ast.BoolOp) or any(map(is_empty, positional(node)))
        return has_default or any(
            isinstance(each, Absent) or (isinstance(each, Column) and each.form == "list")
            for each in leaves(self.value(node))
        )

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.value(node.value), node.value, node)

    def _AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(node.op, ast.Add) and self._is_a_list(node.target):
            self.grow(node.target, node.value, node, many=True)
        elif isinstance(node.op, ast.BitOr) and isinstance(self.value(node.target), Mapping):
            self.merge_into(node.target, node, self.value(node.value))
        elif isinstance(value := self.value(node.value), Row) and isinstance(node.target, ast.Name):
            self.variables[node.target.id] = value

    def _Delete(self, node: ast.Delete) -> None:
        for read in filter(None, map(item_read, node.targets)):
            self.remove(*read)

    def _Assert(self, node: ast.Assert) -> None:
        self.checks.append(self.test(node.test))
        self._narrow(node.test, holds=True)

    def _Raise(self, node: ast.Raise) -> None:
        self.checks += [
            negated(fork.test) if side else fork.test for fork, side in [*self._sides.items()][-1:]
        ]
        self._reached = False

    def _Return(self, node: ast.Return) -> None:
        result = self.whole(node.value) if node.value else Unknown(node)
        if isinstance(result, Mapping) and not (columns(result) or result.name or self.scope.declared):
            result = result._replace(
                maker=f"{result.maker} without rows"
            )  # an error or a status, not a shard
        kept = {name: self.variables[name] for name in self._outliving[1:] if name in self.variables}
        self._returns.append((dict(self._sides), {**kept, _RESULT: result}))
        self._reached = False

    def _Continue(self, node: ast.Continue | ast.Break) -> None:
        if self._loops:
            self._loops[-1].append((dict(self._sides), self.variables))
        self._reached = False

    _Break = _Continue

    def _If(self, node: ast.If) -> None:
        def side(block: list[ast.stmt], holds: bool) -> _Step:
            def run() -> None:
                self._narrow(node.test, holds=holds)
                self._block(block)

            return run

        self._fork(Fork(node, self.test(node.test)), side(node.body, True), side(node.orelse, False))

    def _narrow(self, test: ast.expr, *, holds: bool) -> None:
        """Where a test has shown a value to be there, forget that it might not be."""
        kinds: tuple[str, ...] = ("missing", "none", "empty")
        while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test, holds = test.operand, not holds
        if isinstance(test, ast.Compare):
            operator, other = test.ops[0], test.comparators[0]
            if isinstance(operator, ast.In | ast.NotIn):
                test, kinds = ast.Subscript(other, test.left), kinds[:1]
            elif is_none(other):
                test, kinds = test.left, kinds[:2]
            holds = holds == isinstance(operator, ast.In | ast.IsNot | ast.NotEq)
        if not (holds and (isinstance(test, ast.Name | ast.Attribute) or item_read(test))):
            return
        if read := item_read(test):
            value = as_mapping(self.value(read[0])).get(self.key(read[1])[0])
        else:
            value = self.value(test)
        if isinstance(value, Choice):
            self.update(test, without_absent(value, kinds))

    def _Match(self, node: ast.Match) -> None:
        test = self.test(node.subject)

        def cases(rest: list[ast.match_case]) -> None:
            if (
                rest
                and isinstance(first := rest[0].pattern, ast.MatchAs)
                and not (first.pattern or rest[0].guard)
            ):
                self._block(rest[0].body)
            elif rest:
                self._fork(Fork(node, test), lambda: self._block(rest[0].body), lambda: cases(rest[1:]))

        cases(node.cases)

    def _With(self, node: ast.With | ast.AsyncWith) -> None:
        suppressed = [each.context_expr for each in node.items if callee(each.context_expr) == "suppress"]
        for each in node.items:
            if each.optional_vars:
                self.assign(each.optional_vars, Unknown(each), None, node)
        if suppressed:
            self._attempt(node, node.body, [[]], names(suppressed[0]))
        else:
            self._block(node.body)

    _AsyncWith = _With

    def _Try(self, node: ast.Try) -> None:
        caught = {name for each in node.handlers if each.type for name in names(each.type)}
        self._attempt(node, node.body + node.orelse, [each.body for each in node.handlers], caught)
        self._block(node.finalbody)

    _TryStar = _Try

    def _attempt(
        self, node: ast.stmt, body: list[ast.stmt], handlers: list[list[ast.stmt]], caught: set[str]
    ) -> None:
        """A `try` around a read of every row is a test of whether they all have the field."""
        fork, earlier = Fork(node, Unknown(node)), len(self.strict_reads)
        partly_done: list[Variables] = []

        def run() -> None:
            self._tries.append(partly_done)
            self._block(body)
            self._tries.pop()
            if self._tries:
                self._tries[-1] += partly_done
            reads = [each for each in self.strict_reads[earlier:] if not each.first]
            if reads and caught & _LOOKUP_ERRORS:
                fork.test = across(reads[0].rows, "every", reads[0]._replace(present=True, asks="none"))

        def handle(rest: list[list[ast.stmt]]) -> None:
            while partly_done:
                self.variables = _joined(Fork(node, Unknown(node)), partly_done.pop(), self.variables, {})
            if len(rest) > 1:
                self._fork(Fork(node, Unknown(node)), lambda: self._block(rest[0]), lambda: handle(rest[1:]))
            else:
                self._block(rest[0])

        if handlers:
            self._fork(fork, run, lambda: handle(handlers))
        else:
            self._block(body)

    def _fork(self, fork: Fork, yes: _Step, no: _Step) -> None:
        before, ends = updated(self.variables, {}), []
        for side, step in ((True, yes), (False, no)):
            self.variables, self._reached, self._sides[fork] = before.copy(), True, side
            step()
            ends += [self.variables] if self._reached else []
        del self._sides[fork]
        self._reached = bool(ends)
        if ends:
            self.variables = _joined(fork, ends[0], ends[1], {}) if len(ends) == 2 else ends[0]

    def _rejoin(self, jumps: list[_Jump]) -> None:
        """Bring the ways that left early, by `return` or `continue`, back together with this one."""
        for sides, variables in reversed(jumps):
            if self._reached:
                merged, known = variables, dict(sides)
                for fork in reversed([each for each in sides if each not in self._sides]):
                    pair = (merged, self.variables) if known.pop(fork) else (self.variables, merged)
                    merged = _joined(fork, *pair, known)
                self.variables = merged
            else:
                self.variables, self._reached = variables, True

    def _For(self, node: Loop | ast.While) -> None:
        before = updated(self.variables, {})
        self.variables = before.copy()
        if isinstance(node, ast.While):
            self.test(node.test)
            over: Column | None = Column(frozenset([node]), Unknown(node))
        else:
            over = self.enter(node.target, node.iter)
        self._loops.append([])
        self._block(node.body)
        self._rejoin(self._loops.pop())
        if not self._reached:
            self.variables, self._reached = before, True
        elif over is not None:
            for name in differing(before, self.variables):
                if name in before and (value := self.variables.get(name)):
                    self.variables[name] = _after_loop(value, before[name], over, inner=bool(self._loops))
        self._block(node.orelse)

    _AsyncFor = _While = _For


def _is_same_place(read: ast.expr, target: ast.expr) -> bool:
    """`columns.get(key, [])` reads what `columns[key]` assigns to."""
    first, second = (item_read(each) or [each] for each in (read, target))
    return list(map(type, first)) == list(map(type, second)) and list(map(text, first)) == list(
        map(text, second)
    )


def _joined(fork: Fork, yes: Variables, no: Variables, known: Sides) -> Variables:
    """A variable that only one side has set is taken to be used only after that side."""
    names = (name for name in differing(yes, no) if name in no)
    return updated(yes, {name: join(fork, yes.get(name, no[name]), no[name], known) for name in names})


def _after_loop(value: Value, before: Value, over: Column, *, inner: bool) -> Value:
    """Turn what one pass did into what all of them do. In an `inner` loop a column goes on growing."""
    if value is before:
        return value
    if isinstance(value, Row) and isinstance(before, Unknown) and isinstance(before.origin, ast.Constant):
        starts_false = before.origin.value in (False, 0) and value.present
        return across(over.rows, "some" if starts_false else "every", value._replace(present=True))
    grown = [each for each in leaves(value) if isinstance(each, Column) and each.growing]
    if (
        not grown
        and isinstance(value, Choice)
        and isinstance(test := value.fork.test, Row)
        and not test.first
    ):
        # The first row that passes the test opens a column for all.
        some = across(test.rows, "some", test)._replace(alone=False)
        return value._replace(fork=Fork(value.fork.node, some)) if isinstance(main(value), Column) else value
    if not grown:
        old = as_mapping(main(before))

        def fields(leaf: Value) -> Value:
            if not isinstance(leaf, Mapping) or leaf.node is not old.node:
                return leaf
            keys = (key for key in differing(old.fields, leaf.fields) if key in leaf.fields)
            closed = {key: _after_loop(leaf.fields[key], old.get(key), over, inner=inner) for key in keys}
            return leaf._replace(fields=updated(leaf.fields, closed))

        return changed(value, fields)
    earlier = [gap for each in (over, *grown) for gap in each.gaps]
    gaps = tuple(dict.fromkeys([*earlier, *_gaps(value, over.rows)]))
    nested = any(each.rows for each in grown)
    return Column(
        over.rows.union(*(each.rows for each in grown)),
        next((each.cell for each in grown if isinstance(main(each.cell), Row | Mapping)), grown[0].cell),
        makers=tuple(dict.fromkeys(maker for each in grown for maker in each.makers)),
        source=None if gaps or nested or any(each.flat for each in grown) else over.source,
        gaps=gaps,
        flat=any(each.flat for each in grown),
        growing=inner,
    )


def _gaps(value: Value, rows: Rows) -> Iterator[Fork]:
    """The tests of one of these rows with which a list grows one way and not the other."""
    if isinstance(value, Choice):
        sides, test = (value.yes, value.no), value.fork.test
        grows = [any(getattr(leaf, "growing", False) for leaf in leaves(side)) for side in sides]
        if grows[0] != grows[1] and isinstance(test, Row) and not test.first and test.rows & rows:
            yield value.fork
        for side in sides:
            yield from _gaps(side, rows)
