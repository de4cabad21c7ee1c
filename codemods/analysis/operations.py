"""What reading a field, testing, comparing and calling do to values. These functions keep no state."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Literal

from .syntax import argument, callee, integer, is_empty, is_none, text
from .values import (
    ALL_KEYS,
    Absent,
    Aggregate,
    Asks,
    Choice,
    Column,
    Count,
    Fork,
    Mapping,
    Row,
    Rows,
    Unknown,
    Value,
    changed,
    leaves,
    main,
    negated,
    rows_of,
    tests_own_field,
)

JOINING = frozenset(("cat", "concat", "concatenate", "hstack", "vstack"))
STACKING = frozenset(
    (
        *("stack", "tensor", "as_tensor", "array", "asarray", "fromiter", "pad_sequence", "default_collate"),
        *("LongTensor", "FloatTensor", "Tensor"),
    )
)
_SIZED = frozenset(("empty", "zeros", "ones", "full"))
_COPYING = frozenset(("list", "tuple", "iter", "copy", "deepcopy", "reversed", "sorted", "tqdm"))
SAME_LAYOUT = frozenset(("to", "cpu", "cuda", "clone", "detach", "contiguous", "float", "long", "astype"))
_SUMMARIES = frozenset(
    (
        *("mean", "nanmean", "fmean", "average", "median", "sum", "max", "min", "std", "var", "norm", "item"),
        *("set", "frozenset", "join", "str", "Counter", "unique", "size", "dim", "count", "index"),
    )
)
_NO_TESTS_OF_PRESENCE = frozenset(("isinstance", "startswith", "endswith", "is_tensor", "callable"))


def field_of(holder: Value, key: str) -> Value:
    """`holder[key]` or `holder.key`."""
    if isinstance(holder, Unknown):
        return Unknown((holder.origin, key))
    holder = main(holder)
    if isinstance(holder, Row):
        return Row(holder.rows, holder.first, frozenset([key]))
    if isinstance(holder, Mapping):
        return holder.fields.get(key) or (field_of(holder.base, key) if holder.base else holder.get(key))
    return Unknown((getattr(holder, "origin", None) or object(), key))


def element(sequence: Value, *, first: bool = False) -> Value:
    """One entry of a sequence, which is thereby taken for rows."""
    rows, sequence = rows_of(sequence), main(sequence)
    cell = main(sequence.cell) if isinstance(sequence, Column) else None
    if isinstance(cell, Mapping) and not cell.base:
        return cell  # made here, so its keys are known
    if isinstance(cell, Row):
        return cell._replace(rows=rows, first=first, keys=None)
    return Row(rows, first)


def truth(value: Value, node: ast.expr) -> Value:
    """The value as a test."""
    if isinstance(value, Count):
        counted = value.of._replace(asks="length") if isinstance(value.of, Row) else value.of
        return truth(counted, node)
    if isinstance(value, Choice):
        return _same_as_fork(value) or truth(main(value), node)
    if isinstance(value, Mapping) and value.fields and not value.base:
        return Unknown(node)
    if isinstance(value, Column):
        tests = [gap.test for gap in value.gaps if isinstance(gap.test, Row)]
        tests = [test for test in tests if test.fields and tests_own_field(test, value.cell)]
        return across(value.rows, "some", tests[-1]._replace(present=True)) if tests else Unknown(node)
    if isinstance(value, Row) and value.first:
        return across(value.rows, "first", value, node)
    return value


def across(
    rows: Rows, how: Literal["some", "every", "first"], test: Row, node: ast.expr | None = None
) -> Aggregate:
    """A test of one row, asked of several."""
    return Aggregate(rows, how, test.fields, test.present, node, asks=test.asks)


def _same_as_fork(value: Choice) -> Value | None:
    """To test a value that a fork has made absent is to repeat that fork's test."""
    lacking = [all(isinstance(leaf, Absent) for leaf in leaves(side)) for side in (value.yes, value.no)]
    test = value.fork.test
    if lacking[0] == lacking[1] or not isinstance(test, Aggregate):
        return None
    test = test._replace(node=None, alone=False)
    return negated(test) if lacking[0] else test


def compared(node: ast.Compare, left: Value, right: Value) -> Value:
    """A comparison other than `in`. Those with None and with a length of 0 ask what a row has."""
    operator, other = type(node.ops[0]), node.comparators[0]
    if is_none(other):
        test: Value = Unknown(node) if isinstance(left, Column) else left
        if isinstance(test, Choice) and isinstance(main(test), Column):
            test = _same_as_fork(test) or Unknown(node)
        return _as_test(main(test), operator in (ast.IsNot, ast.NotEq), node, "none")
    if is_empty(other) and isinstance(left, Row) and operator in (ast.Eq, ast.NotEq):
        return _as_test(left, operator is ast.NotEq, node, "length")
    if isinstance(left, Count):
        bound = (operator, integer(other))
        if bound in ((ast.Gt, 0), (ast.NotEq, 0), (ast.GtE, 1), (ast.Eq, 0)):
            return _as_test(truth(left, node), bound != (ast.Eq, 0), node)
        some = truth(left, node)
        if isinstance(some, Aggregate) and isinstance(right, Count) and operator in (ast.Eq, ast.NotEq):
            return some._replace(across="every", present=operator is ast.Eq)
    rows = [each for each in (main(left), main(right)) if isinstance(each, Row)]
    test = combined(rows, node)
    return test._replace(present=None, keys=None) if isinstance(test, Row) else test


def _as_test(value: Value, holds: bool, node: ast.expr, asks: Asks | None = None) -> Value:
    if not isinstance(value, Row | Aggregate):
        return Unknown(node)
    if asks and isinstance(value, Row):
        value = value._replace(asks=asks)
    return truth(value if holds else negated(value), node)


def contained(node: ast.expr, key: str, holder: Value, *, holds: bool = True) -> Value:
    """`key in holder`, or `not in`."""
    holder = main(holder)
    if isinstance(holder, Mapping) and key not in holder.fields and holder.base:
        holder = holder.base
    if isinstance(holder, Row):
        return truth(Row(holder.rows, holder.first, frozenset([key]), present=holds, asks="none"), node)
    if isinstance(holder, Column) and isinstance(node, ast.Compare) and is_none(node.left):
        cell = element(holder)
        if isinstance(cell, Row):  # `None in images`
            return across(holder.rows, "every", cell._replace(present=not holds, asks="none"), node)
    return Unknown(node)


def all_of(tests: Sequence[Value], node: ast.expr) -> Value:
    """Tests that are joined by `and` or `or`."""
    if aggregates := [each for each in tests if isinstance(each, Aggregate)]:
        # `rows[0].extra and "turn" in rows[0].extra` asks for both fields.
        alike = (each for each in aggregates if each.across == aggregates[0].across == "first")
        return aggregates[0]._replace(
            alone=False, fields=aggregates[0].fields.union(*(a.fields for a in alike))
        )
    rows = [each for each in tests if isinstance(each, Row)]
    if not rows:
        return Unknown(node)
    about_presence = [each for each in rows if each.present is not None] or rows
    first, fields = about_presence[0], frozenset().union(*(each.fields for each in about_presence))
    if len(about_presence) < len(rows):
        return first._replace(fields=fields, asks="contents")
    # After `x is not None and`, the last test decides.
    asked: list[Asks] = [each.asks for each in rows if each.asks != "none"] or ["none"]
    return first._replace(fields=fields, asks=asked[0] if len(asked) == 1 else "other")


def combined(values: Sequence[Value], node: ast.AST) -> Value:
    """The result of any other operation: it is about the rows that its operands are about."""
    rows: list[Row] = []
    for value in values:
        if type(value) is Unknown:
            continue
        value = main(value)  # noqa: PLW2901
        if isinstance(value, Column):
            return value if value.form != "list" else value._replace(form="other")
        if isinstance(value, Row):
            rows.append(value)
    if not rows:
        return Unknown(node)
    chosen = min(rows, key=lambda row: row.first)
    fields = frozenset().union(*(row.fields for row in rows))
    return chosen._replace(fields=fields, part="computed", present=True, asks="other")


def called(node: ast.Call, given: Sequence[Value], count: int) -> Value:
    """The result of a call that makes no mapping. `given` has a method's object, then the arguments.

    `count` of them come before the keywords.
    """
    name, subject = callee(node), given[0] if count else Unknown(node)
    plain = main(subject)
    if name == "len" and node.args:
        return Count(subject, node.args[0])
    if name in ("any", "all") and count:
        return _aggregate(node, subject)
    if (name, count) in (("sum", 1), ("filter", 2)) and (kept := _passing(node, main(given[count - 1]))):
        return Count(kept, node) if name == "sum" else kept
    if name == "bool":
        return truth(subject, node)
    if name == "next" and node.args and callee(node.args[0]) == "iter":
        return element(subject, first=True)
    if isinstance(plain, Row) and name in ("keys", "set", "frozenset"):
        return plain._replace(fields=frozenset([ALL_KEYS]), keys=plain.keys or node)
    if name in _COPYING:
        return subject
    if name in _SIZED and isinstance(plain, Count):
        made = Column(rows_of(plain.of), Unknown(node), source=plain.source)
        return made._replace(form="objects" if _holds_objects(node) else "tensor")
    if isinstance(plain, Column):
        return changed(subject, lambda leaf: _made_of(node, leaf) if isinstance(leaf, Column) else leaf)
    if isinstance(plain, Unknown) and name in STACKING and count == 1 and node.args:
        return _made_of(node, Column(rows_of(plain), element(plain), source=node.args[0]))
    result = combined(given, node)
    if isinstance(result, Row) and name in _NO_TESTS_OF_PRESENCE:
        return result._replace(present=None)
    return result


def _passing(node: ast.Call, column: Value) -> Column | None:
    """The entries that `filter(None, images)` keeps, or that `sum(x is not None for x in images)` counts."""
    if not (isinstance(column, Column) and isinstance(cell := main(column.cell), Row)):
        return None
    is_a_test = is_none(node.args[0]) if callee(node) == "filter" else cell.asks == "none" and cell.present
    return column._replace(gaps=(*column.gaps, Fork(node, cell)), source=None) if is_a_test else None


def _aggregate(node: ast.Call, tests: Value) -> Value:
    """`all(x is None ...)` asks the same as `any(x is not None ...)`, with the opposite answer."""
    cell = element(tests)
    listed = main(tests)
    if not isinstance(cell, Row) or (isinstance(listed, Column) and isinstance(listed.cell, Aggregate)):
        return Unknown(node)
    some = (callee(node) == "any") == (cell.present is not False)
    return across(rows_of(tests), "some" if some else "every", cell, node)


def _made_of(node: ast.Call, column: Column) -> Value:
    name = callee(node)
    if name == "from_iterable" or (name == "sum" and len(node.args) == 2 and text(node.args[1]) == "[]"):
        return column._replace(flat=True, source=None)
    if name in _SUMMARIES:
        return Unknown(node)
    if name in SAME_LAYOUT or column.form == "joined":
        return column
    if name in JOINING:
        return column._replace(form="joined")
    if name in STACKING:
        return column._replace(form="objects" if _holds_objects(node) else "tensor")
    return column._replace(form="stack" if name == "NonTensorStack" else "other")


def is_a_summary(value: Value) -> bool:
    """Whether it is one figure for all rows, such as `mean(scores)`."""
    origin = value.origin if isinstance(value, Unknown) else None
    return isinstance(origin, ast.Call) and callee(origin) in _SUMMARIES


def _holds_objects(node: ast.Call) -> bool:
    dtype = argument(node, None, "dtype")
    return dtype is not None and text(dtype).rpartition(".")[2] in ("object", "object_", "'O'")
