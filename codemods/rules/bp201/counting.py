"""How many rows a batch has, and whether a list has one entry for each."""

import ast
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ...analysis import rows as row_lists
from ...analysis.guards import Guard, Presence, field_asked, presence
from ...analysis.scope import Scope
from ...analysis.syntax import (
    Loop,
    assignment,
    callee,
    defaults,
    field_read,
    is_none,
    is_path,
    item_read,
    positional,
    root,
    string,
    substituted,
    text,
    walk,
)
from ...analysis.vocabulary import ID_LISTS, IN_EVERY_ROW
from .entries import Entry

_ROW_LISTS = ("rows", "samples", "examples", "features", "items", *ID_LISTS, "batch")
_SAME_ROWS = ("tensor", "as_tensor", "stack", "array", "asarray", "list", "tuple")
_GO_THROUGH = ("len", "any", "all", "zip", "enumerate", "list", "sum", "map")


class Count(NamedTuple):
    """`code` gives the number of rows, for as long as `source` keeps its meaning."""

    code: str
    source: ast.expr


def _items(scope: Scope, value: ast.expr) -> ast.expr:
    """The list behind a tensor or an array, by its name if it has one."""
    made = scope.resolve(value)
    inner = row_lists.unwrapped(made)
    if inner is made and isinstance(made, ast.Call) and callee(made) in _SAME_ROWS and made.args:
        inner = made.args[0]
    return value if inner is made else _items(scope, inner)


def _rows_of(scope: Scope, value: ast.expr, hops: int = 6) -> Hashable | None:
    """Equal for lists that have their entries for the same rows. None if that is not evident."""
    items = _items(scope, value)
    made, step = scope.resolve(items), row_lists.built(scope, items)
    if not hops:
        return None
    if step is None:
        return _joined_rows(scope, made, hops - 1) if isinstance(made, ast.BinOp) else None
    source = _rows_of(scope, step.rows, hops - 1) or text(step.rows)
    if step.aligned:
        return source
    if isinstance(made, ast.ListComp | ast.GeneratorExp):
        first = made.generators[0]
        parts = [
            *(each.iter for each in made.generators[1:]),
            *(t for each in made.generators for t in each.ifs),
        ]
        return source, *(text(substituted(part, first.target, "_")) for part in parts)
    calls = row_lists.additions(scope, items)
    if any(callee(call) != "append" for call in calls):
        return None
    return frozenset(_place(scope, scope.statement(call)) for call in calls)


def _joined_rows(scope: Scope, made: ast.BinOp, hops: int) -> Hashable | None:
    """For `chosen + rejected` and `prompts * n`."""
    left = _rows_of(scope, made.left, hops)
    right = text(made.right) if isinstance(made.op, ast.Mult) else _rows_of(scope, made.right, hops)
    return (type(made.op).__name__, left, right) if left and right else None


def _place(scope: Scope, statement: ast.stmt) -> Hashable:
    """Equal for statements that run equally often."""
    block = scope.block(statement)
    return block[0], sum(
        isinstance(each, ast.Continue | ast.Break) for each in walk(block[: block.index(statement)])
    )


def _skips_empty_cells(scope: Scope, value: ast.expr) -> bool:
    """Whether a row is left out of the list for lacking the very thing that the list holds."""
    items = _items(scope, value)
    made = scope.resolve(items)
    if isinstance(made, ast.ListComp | ast.GeneratorExp):
        cells, tests = [made.elt], [test for loop in made.generators for test in loop.ifs]
    else:
        calls = row_lists.additions(scope, items)
        cells = [scope.resolve(call.args[-1]) for call in calls]
        near = (each for call in calls for each in (*scope.ancestors(call), *scope.preceding(call)))
        tests = [each.test for each in near if isinstance(each, ast.If) and each.lineno > made.lineno]
    read = {field_read(each) or text(each) for each in walk(cells) if isinstance(each, ast.expr)}
    asked = filter(None, (presence(part) for test in tests for part in getattr(test, "values", [test])))
    return any(_asked_for(scope, each) in read for each in asked)


def _asked_for(scope: Scope, test: Presence) -> Hashable:
    return field_asked(test if test.key else test._replace(subject=scope.resolve(test.subject)))


def _sibling_rows(scope: Scope, siblings: Sequence[ast.expr]) -> set[Hashable]:
    return {_rows_of(scope, each) for each in siblings} - {None}


def is_whole(scope: Scope, value: ast.expr, siblings: Sequence[ast.expr], guard: Guard | None) -> bool:
    """Whether the list has one entry for each row of the batch that its siblings make up."""
    chain = row_lists.lineage(scope, value)
    if len(chain) < 2:
        own = _rows_of(scope, value) if isinstance(scope.resolve(value), ast.BinOp) else None
        return _sibling_rows(scope, siblings) == {own}
    if chain[-1].aligned:
        return True
    if not chain[1].aligned and _skips_empty_cells(scope, value):
        return False
    if known := _sibling_rows(scope, siblings):
        return known == {_rows_of(scope, value)}
    # Who asks whether any entry has data has kept a place for those without.
    looks_within = guard is not None and guard.test is not None and text(guard.rows) == text(value)
    return chain[1].aligned or (looks_within and _rows_of(scope, value) is not None)


def row_count(
    scope: Scope,
    at: ast.AST,
    guard: Guard | None,
    mapping: ast.expr,
    entries: Sequence[Entry],
    siblings: Sequence[Entry],
) -> Count | None:
    """Best first: the value's rows, the condition's, a sibling list, a batch size, a list of ids."""
    values = [each.value for each in siblings]
    whole = [each.value for each in entries if is_whole(scope, each.value, values, guard)]
    if whole:
        own = _rows_of(scope, whole[0])
        others = [*([guard.rows] if guard else []), whole[0], *values]
        candidates = [each for each in others if (_rows_of(scope, each) or text(each)) == own]
        lists = [rows for each in candidates for rows in _of_its_length(scope, each)]
    elif any(map(_is_joined, (each.value for each in entries))) and (
        ids := _id_column(scope, mapping, siblings)
    ):
        return ids
    else:
        lists = _rows_behind(scope, guard.rows) if guard else []
    aligned = [each for each in values if is_whole(scope, each, (), None)]
    lists += [rows for each in aligned for rows in _of_its_length(scope, each)[1:]]
    if isinstance(mapping, ast.Attribute) and mapping.attr in ("batch", "non_tensor_batch"):
        lists.append(root(mapping))
    for rows in lists:
        if count := _length(scope, rows, at):
            return count
    if whole:
        own = _rows_of(scope, whole[0])
        alike = (each for each in siblings if _rows_of(scope, each.value) == own)
        if (count := _column_length(scope, mapping, next(alike, None))) or not isinstance(own, str):
            return count
    return _named_count(scope, at, siblings)


def _is_joined(value: ast.expr) -> bool:
    """Whether it is the columns of shards put end to end, so that the shards do not count its rows."""
    return any(callee(each) in ("sum", "chain", "from_iterable") for each in (value, *positional(value)))


def _id_column(scope: Scope, mapping: ast.expr, siblings: Sequence[Entry]) -> Count | None:
    return _column_length(
        scope, mapping, next((each for each in siblings if each.names[0] in IN_EVERY_ROW), None)
    )


def _column_length(scope: Scope, mapping: ast.expr, column: Entry | None) -> Count | None:
    """For rows that are repeated, joined or selected on the spot, and so have no name."""
    if column is None or len(column.names) > 1 or not is_path(mapping):
        return None
    return Count(f'len({scope.module.code(mapping)}["{column.names[0]}"])', mapping)


def _of_its_length(scope: Scope, value: ast.expr) -> list[ast.expr]:
    return [step.rows for step in row_lists.lineage(scope, _items(scope, value)) if step.aligned]


def _rows_behind(scope: Scope, rows: ast.expr) -> list[ast.expr]:
    """The list and those that it was made from, or only the first of all if rows were left out on the way."""
    chain = row_lists.lineage(scope, rows)
    return [step.rows for step in (chain if chain[-1].aligned else chain[-1:])]


def _named_count(scope: Scope, at: ast.AST, siblings: Sequence[Entry]) -> Count | None:
    for each in siblings:
        if each.names == ("batch_size",) and is_path(each.value) and is_there(scope, each.value, at):
            return Count(scope.module.code(each.value), each.value)
    local = [target for target, _ in filter(None, map(assignment, scope.preceding(at)))]
    available = {*(each.arg for each in scope.parameters), *map(text, local)} if scope.declared else set()
    if size := next((name for name in ("batch_size", "bsz", "num_rows") if name in available), None):
        return Count(size, ast.Constant(None))
    for each in siblings:
        if (
            each.names
            and each.names[0] in ID_LISTS
            and (count := _length(scope, _items(scope, each.value), at))
        ):
            return count
    for name in (each for each in _ROW_LISTS if each in available):
        reads = (item_read(scope.parent[each]) for each in scope.reads(name))
        if not any(read and string(read[1]) for read in reads):
            return None if name == "batch" else Count(f"len({name})", ast.Constant(None))
        # It is a dict of columns, and its own length is their number.
        columns = (
            each.value
            for each in siblings
            if isinstance(each.value, ast.Subscript) and text(each.value.value) == name
        )
        return next(filter(None, (_length(scope, each, at) for each in columns)), None)
    return None


def count_by_tokens(scope: Scope, at: ast.AST, siblings: Sequence[Entry]) -> Count | None:
    """The first axis of a column of token ids."""
    columns = (each.value for each in siblings if each.names[0] == "input_ids")
    return next(filter(None, (_length(scope, each, at) for each in columns)), None)


def _length(scope: Scope, rows: ast.expr, at: ast.AST) -> Count | None:
    if isinstance(rows, ast.Call) and callee(rows) == "range" and len(rows.args) == 1:
        return Count(scope.module.operand(rows.args[0]), rows) if scope.unchanged(rows, at) else None
    if isinstance(rows, ast.Subscript) and isinstance(rows.slice, ast.Slice) and is_path(rows.value):
        known = is_there(scope, rows.value, at) and scope.unchanged(rows, at)
        return Count(f"len({scope.module.code(rows)})", rows) if known else None
    if is_path(rows) and _is_sized(scope, rows) and is_there(scope, rows, at):
        return Count(f"len({scope.module.code(rows)})", rows)
    return None


def _is_sized(scope: Scope, node: ast.expr) -> bool:
    value = scope.resolve(node)
    lazy = isinstance(value, ast.GeneratorExp) or callee(value) in ("map", "filter", "iter", "zip", "chain")
    return not lazy and not any(kind in scope.annotation(node) for kind in ("Itera", "Generator"))


def is_there(scope: Scope, path: ast.expr, at: ast.AST) -> bool:
    """Whether the list can be read at `at`, whichever way the conditions before it went."""
    if not scope.unchanged(path, at):
        return False
    before = {*scope.preceding(at), *scope.ancestors(at)}
    loops = (each.node for each in scope.bindings(text(root(path)), at) if isinstance(each.node, Loop))
    if any(each in scope.parent and not scope.inside(at, each) for each in loops):
        return False  # it is what the last pass of a loop left behind
    if any(_always_goes_through(scope, read, at, before) for read in scope.occurrences(path)):
        return True
    bindings = scope.bindings(text(root(path)), at)
    outer = (each.node not in scope.parent or each.kind == "parameter" for each in bindings)
    bound = not bindings or any(outer) or any(each.node in before for each in bindings)
    return bound and not any(_may_be_absent(scope, each) for each in _prefixes(path))


def _prefixes(path: ast.expr) -> Iterator[ast.expr]:
    yield path
    if isinstance(path, ast.Attribute | ast.Subscript):
        yield from _prefixes(path.value)


def _may_be_absent(scope: Scope, path: ast.expr) -> bool:
    made, binding = scope.resolve(path), scope.definition(path)
    if isinstance(made, ast.Call) and callee(made) in ("get", "getattr", "pop"):
        return len(made.args) < 2 or is_none(made.args[-1])
    given = scope.parent.get(binding.node) if binding else None
    if isinstance(given, ast.arguments) and any(
        is_none(value) and each.arg == text(path) for each, value in defaults(given)
    ):
        return True
    if scope.annotation(path).startswith("Optional") or scope.annotation(path).endswith("| None"):
        return True
    tests = filter(None, map(presence, (*scope.all(ast.Compare), *scope.all(ast.Call))))
    doubted = (each for each in tests if each.how != "truthy" or callee(each.subject) in ("get", "getattr"))
    return any(_asked_for(scope, each) == (field_read(made) or text(made)) for each in doubted)


def _always_goes_through(scope: Scope, read: ast.expr, at: ast.AST, before: set[ast.AST]) -> bool:
    """Whether this use, which None would not survive, is made on every way to `at`."""
    above = scope.parent[read]
    used = isinstance(above, Loop | ast.comprehension | ast.Subscript) or callee(above) in _GO_THROUGH
    for child, parent in itertools.pairwise([read, *scope.ancestors(read)]) if used else ():
        if child is at:
            return True
        if isinstance(parent, ast.stmt):
            return parent in before and not scope.inside(at, child)
        skippable = parent.values[1:] if isinstance(parent, ast.BoolOp) else []
        if child in skippable or (isinstance(parent, ast.IfExp) and child is not parent.test):
            return False
    return False
