"""The fix that keeps a condition, and gives the shards that fail it `[None] * len(rows)`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from keyword import iskeyword

from ...analysis import vocabulary
from ...analysis.batches import Field
from ...analysis.operations import SAME_LAYOUT
from ...analysis.scope import Scope
from ...analysis.syntax import callee, is_none, is_path, last_name, root, text
from ...analysis.values import ANY_KEY, Absent, Column, Row, Unknown, Value, columns, leaves
from ...edits import AddElse, AddItems, ChangeArguments, Edit, Insert, Replace
from ...findings import Fix
from .conditions import Condition


def filled(scope: Scope, group: Sequence[Condition]) -> Fix | None:
    """The fix, if every way on which a field is absent can be given one entry for each row."""
    edits: list[Edit] = []
    risks = [] if scope.declared else ["only a declared producer is filled safely"]
    otherwise: list[str] = []
    for found in group:
        if is_a_tensor(scope, found):
            return None
        one_row = is_one_row(scope, found)
        if not (isinstance(found.value, Column) or one_row or _is_given(scope, found)):
            risks.append(f"{found.field.shown} may be no list with one entry for each row")
        if one_row and "uid" in found.field.batch.fields:
            risks.append("it is taken to be one row, though `uid` may be a list")
        if not one_row and _may_be_a_rows_own(scope, found):
            risks.append(f"{found.field.shown} gets a list, though the mapping may be one row")
        if found.across in ("first", "every"):
            if not scope.declared:
                return None
            risks.append("one row still decides whether the others keep their values")
        if any(absent.inherited for absent in found.absent):
            risks.append("the mapping comes from elsewhere, and may be read there")
        if (line := _in_an_else(scope, found)) and len(found.absent) == 1:
            otherwise.append(line[0])
            edits += line[1]
            continue
        for absent in found.absent:
            made = _fill(scope, found, absent)
            if not made:
                return None
            edits += made
    if otherwise and isinstance(node := group[0].fork.node, ast.If):
        edits.append(AddElse(node, "\n".join(otherwise)))
    return Fix(edits, list(dict.fromkeys(risks)))


def is_one_row(scope: Scope, found: Condition) -> bool:
    """In a declared producer, a mapping with no column and no count of rows is taken to be one row."""
    if isinstance(found.value, Column):
        return False
    # A number or a string is one value for all rows, and so gets a plain None too.
    given = [scope.annotation(store.source) for store in found.field.stores if store.source]
    is_scalar = any(re.fullmatch(r"(Optional\[)?(int|float|bool|str)(\]| \| None)?", each) for each in given)
    return is_scalar or not any(_counts(scope, found, None))


def is_a_tensor(scope: Scope, found: Condition) -> bool:
    """Whether it is a column that evidently can't hold None."""
    if isinstance(found.value, Column):
        return not found.value.can_hold_none
    made = [scope.resolve(store.source) for store in found.field.stores if store.source]
    by_torch = any(text(root(each)) == "torch" or callee(each) in SAME_LAYOUT for each in made)
    return by_torch and not is_one_row(scope, found)


def _is_given(scope: Scope, found: Condition) -> bool:
    """What a declared producer is given is taken to have one entry for each row."""
    return all(store.source and is_path(scope.resolve(store.source)) for store in found.field.stores)


def _may_be_a_rows_own(scope: Scope, found: Condition) -> bool:
    """True for `self.image` in a `to_dict(self)`: the lists beside it may be one row's tokens or messages."""
    is_single = not isinstance(found.value, Column) and not vocabulary.is_plural(found.field.key)
    return is_single and scope.owner is not None and not scope.parameters


def _in_an_else(scope: Scope, found: Condition) -> tuple[str, list[Edit]] | None:
    """For `if ...: out[key] = value` with no `else`, the line that the `else` needs."""
    node, absent = found.fork.node, found.absent[0]
    if not (isinstance(node, ast.If) and found.holds and absent.how == "missing") or node.orelse:
        return None
    store, *others = found.field.stores or [None]
    if others or not (store and isinstance(store.node, ast.Assign) and store.node in node.body):
        return None
    if isinstance(node.body[-1], ast.Break | ast.Return):
        return None
    target = store.node.targets[0]
    if absent.inherited or not (is_path(target) and scope.unchanged(target, node.test)):
        return None
    if sum(1 for _ in leaves(found.field.value)) > 2 or not (value := _value(scope, found, node.test)):
        return None
    return f"{scope.module.code(target)} = {value[0]}", value[1]


def _fill(scope: Scope, found: Condition, absent: Absent) -> list[Edit]:
    """Replace a None or `[]`, or add a missing key wherever its mapping is handed on."""
    if absent.how != "missing":
        if is_one_row(scope, found) or absent.node is None:
            return []
        value = _value(scope, found, absent.node)
        return [Replace(absent.node, value[0]), *value[1]] if value else []
    edits: list[Edit] = []
    for place in absent.places:
        value, name = _value(scope, found, place), found.field.key
        if value is None or name == ANY_KEY:
            return []
        code, key = value[0], scope.module.spell(ast.Constant(name))
        edits += value[1]
        if isinstance(place, ast.Dict) and None not in place.keys:
            edits.append(AddItems(place, (f"{key}: {code}",)))
        elif (
            isinstance(place, ast.Call) and all(each.arg for each in place.keywords) and not absent.inherited
        ):
            if not name.isidentifier() or iskeyword(name) or not (found.field.batch.maker or not place.args):
                return []
            edits.append(ChangeArguments(place, (f"{name}={code}",)))
        elif is_path(place) and not found.field.batch.maker:
            line = f"{scope.module.code(place)}.setdefault({key}, {code})"
            edits.append(Insert(scope.statement(place), line))
        else:
            return []
    return edits


def _value(scope: Scope, found: Condition, at: ast.expr) -> tuple[str, list[Edit]] | None:
    """Code for the fill, of the kind that the field has elsewhere, and the imports that it needs."""
    if is_one_row(scope, found):
        return "None", []
    count = next(_counts(scope, found, at), None)
    if count is None:
        return None
    form = found.value.form if isinstance(found.value, Column) else _form_for(found.field)
    if form == "objects":
        numpy, imports = scope.module.reference("numpy", None, "np")
        return f"{numpy}.full({count}, None, dtype=object)", [*imports]
    if form == "stack":
        stack, imports = scope.module.reference("tensordict", "NonTensorStack", "NonTensorStack")
        return f"{stack}(*[None] * {count})", [*imports]
    return f"[None] * {count}", []


def _form_for(field: Field) -> str:
    return "objects" if "DataProto" in field.makers else "stack" if field.is_merged else "list"


def _counts(scope: Scope, found: Condition, at: ast.expr | None) -> Iterator[str]:
    """Code for the number of rows that is valid `at` a place, best first."""

    def length(node: ast.expr | None) -> Iterator[str]:
        whole = node.value if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice) else node
        is_sized = whole and is_path(whole) and not scope.is_an_iterator(whole)
        if node and is_sized and (at is None or scope.unchanged(node, at)):
            yield f"len({scope.module.code(node)})"

    batch = found.field.batch
    for key, column in columns(batch).items():
        if key == found.field.key or not _is_as_long(column, found.value):
            continue
        # What the column was made of reads best, but by now it may be used up, or emptied.
        yield from length(None if scope.declared else column.source)
        for store in batch.stores.get(key, ())[:1] if isinstance(batch.fields[key], Column) else ():
            yield from length(store.source)
            made = scope.statement(store.node)
            if batch.name and not batch.maker and at and scope.precedes(made, at):
                yield f"len({batch.name}[{scope.module.spell(ast.Constant(key))}])"
        yield from length(column.source)
    if isinstance(found.value, Column) and not _may_be_none(scope, found, found.value.source):
        yield from length(found.value.source)
    if any(each.arg == "batch_size" for each in scope.parameters):
        yield "batch_size"
    for key in vocabulary.ID_LISTS:
        is_a_list = key != found.field.key and (key != "input_ids" or found.field.is_merged)
        if is_a_list and isinstance(batch.fields.get(key), Unknown) and not isinstance(found.value, Row):
            for store in batch.stores.get(key, ())[:1]:
                # `{"uid": uid, "image": image}` is one row.
                is_plural = any(map(vocabulary.is_plural, (key, last_name(store.source))))
                yield from length(store.source if is_plural or found.field.is_merged else None)


def _may_be_none(scope: Scope, found: Condition, rows: ast.expr | None) -> bool:
    """True under `if rows`, and wherever the function asks whether they are None."""
    test = getattr(found.fork.node, "test", None)
    asked = [getattr(each, "operand", each) for each in getattr(test, "values", [test])]
    asked += [each.left for each in scope.all(ast.Compare) if is_none(each.comparators[0])]
    return rows is not None and any(each and text(each) == text(rows) for each in asked)


def _is_as_long(column: Column, value: Value) -> bool:
    """Whether another column has an entry for each of the rows that the value has one for."""
    if isinstance(value, Column):
        return column.form != "joined" and column.flat == value.flat and bool(column.rows & value.rows)
    return column.form != "joined" and not column.flat
