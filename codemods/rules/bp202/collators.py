"""Find the collators that take their keys from one row, and the columns that skip rows."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ...analysis import vocabulary
from ...analysis.batches import Field, fields, is_checked
from ...analysis.flow import flow_of
from ...analysis.operations import is_a_summary, truth
from ...analysis.scope import Scope
from ...analysis.state import KeyedRead
from ...analysis.syntax import Loop
from ...analysis.values import (
    ALL_KEYS,
    ANY_KEY,
    Absent,
    Aggregate,
    Choice,
    Column,
    Count,
    Fork,
    Row,
    Value,
    leaves,
    main,
    tests_own_field,
)


class FirstRowKeys(NamedTuple):
    """`keys` lists the first row's keys, and `reads` look each of them up in every row."""

    keys: ast.expr
    field: Field | None
    column: Column
    reads: list[KeyedRead]
    opt_in_rule: str
    """Empty if the code expects rows to differ. Else BP203 if a row that does makes it raise, or BP204."""


class ShortColumn(NamedTuple):
    """`column` gets no entry from the rows that fail the test of `gap`."""

    field: Field
    column: Column
    gap: Fork

    @property
    def takes_any_key(self) -> bool:
        """Whether the gap is a loop over the row's own keys."""
        return _is_a_loop_over_keys(self.gap)

    @property
    def forms(self) -> list[Column]:
        """The column as each store has it, and as it is handed on."""
        stored = (main(store.value) for store in self.field.stores)
        return [each for each in (*stored, *leaves(self.field.value)) if isinstance(each, Column)]

    def opt_in_rule(self, scope: Scope) -> str:
        """Empty if the source shows that rows differ, or that nothing could notice the shift. Else BP204."""
        field, test = self.field, self.gap.test
        assert isinstance(test, Row)
        asked = field.value.fork.test if isinstance(field.value, Choice) else None
        asks_any = isinstance(asked, Aggregate) and asked.across == "some" and asked.node is not None
        is_media = field.is_named(vocabulary.MEDIA, test.fields)
        rows_differ = asks_any or is_media or self._by_own_keys(scope, test)
        return "" if scope.declared or rows_differ or self.column.flat else "BP204"

    def _by_own_keys(self, scope: Scope, row: Row) -> bool:
        """Whether rows bring their own keys, to a plain collator or past a test of whether they have any."""
        stays_a_list = all(each.can_hold_none for each in self.forms)
        if self.field.names or not (self.takes_any_key or stays_a_list):
            return False
        is_given = any(each.arg in row.rows for each in scope.parameters)
        is_a_collator = is_given and row.part != "computed" and set(self.field.batch.fields) == {ANY_KEY}
        tests = (gap.test for gap in self.column.gaps if gap is not self.gap)
        return is_a_collator or any(isinstance(each, Row) and each.fields != {ANY_KEY} for each in tests)


def first_row_keys(scope: Scope) -> Iterator[FirstRowKeys]:
    if vocabulary.is_reporting(scope.name) and not scope.declared:
        return
    flow, seen = flow_of(scope), set()
    handed_on = {store.node: field for field in fields(scope) for store in field.stores}
    for store in flow.stores:
        field = handed_on.get(store.node)
        key, column = store.key_value, main(store.value)
        if field and isinstance(column, Column) and column.growing:
            column = main(field.value)  # as the loop that appends to it leaves it
        if not (isinstance(key, Row) and key.first and key.keys and isinstance(column, Column)):
            continue
        if (
            key.keys in seen
            or not key.rows & column.rows
            or is_checked(scope, key.rows, frozenset([ALL_KEYS]))
        ):
            continue
        optional = key.part == "optional"
        if field is None and not optional:
            continue
        seen.add(key.keys)
        reads = [each for each in flow.keyed_reads if each.keys is key.keys]
        tolerant = any(not (each.row.first or each.raises) for each in reads)
        guarded = any(ANY_KEY in getattr(test, "fields", ()) for test in flow.checks)
        is_silent = tolerant and not guarded
        rule = "" if optional or (is_silent and scope.declared) else "BP204" if is_silent else "BP203"
        yield FirstRowKeys(key.keys, field, column, reads, rule)


def short_columns(scope: Scope) -> Iterator[ShortColumn]:
    listed = list(fields(scope))
    whole = [each for field in listed if isinstance(each := main(field.value), Column) and not each.gaps]
    indexed = {each for field in listed for each in _fields_told_of(main(field.value))}
    for field in listed:
        column = main(field.value)
        if not isinstance(column, Column) or any(map(is_a_summary, leaves(field.value))):
            continue
        for gap in [each for each in column.gaps if _is_a_loop_over_keys(each)] or column.gaps:
            found, test = ShortColumn(field, column, gap), gap.test
            if not (isinstance(test, Row) and tests_own_field(test, column.cell)):
                continue
            if found.takes_any_key:
                is_short = _of_any_key(found, test)
            else:
                is_short = test.fields not in indexed and _beside_a_whole_one(scope, found, test, whole)
            if is_short and not is_checked(scope, test.rows, test.fields | {ALL_KEYS}):
                yield found
                break


def _is_a_loop_over_keys(gap: Fork) -> bool:
    return isinstance(gap.test, Row) and gap.node is gap.test.keys


def _of_any_key(found: ShortColumn, row: Row) -> bool:
    """`for key, value in row.items(): columns[key].append(value)`, unless that is harmless."""
    if any(each.form == "joined" or each.flat or isinstance(each.cell, Absent) for each in found.forms):
        return False  # joined by patch, or padded with None
    # What one call returns for each row has the same keys, unless the code itself tests it.
    return row.part != "computed" or not all(map(_is_a_loop_over_keys, found.column.gaps))


def _beside_a_whole_one(scope: Scope, found: ShortColumn, test: Row, whole: list[Column]) -> bool:
    """`if "mask" in row: masks.append(row["mask"])`, where another column has an entry for every row."""
    field, column = found.field, found.column
    if test.keys or test.part == "computed" or not test.fields or field.key in vocabulary.ID_LISTS:
        return False
    if field.is_named(vocabulary.MEDIA) and (column.flat or not column.can_hold_none):
        return False  # joined by patch or by image
    by_row = column.form not in ("joined", "other") and not column.flat
    if by_row and test.fields == {field.key} == {ANY_KEY} and _has_many_keys(scope, field):
        return True  # the other keys of the same loop are its siblings
    # Many entries for a row are out of step only with others that are as many, as log-probs with tokens.
    needs_flat = column.flat and not field.is_named(vocabulary.ALONG_TOKENS)
    return any(each.rows & column.rows and each.flat >= needs_flat for each in whole)


def _fields_told_of(column: Value) -> Iterator[frozenset[str]]:
    """The fields of which a column says what rows have them: by their numbers, or by a flag or a count."""
    if not isinstance(column, Column):
        return
    cell = main(column.cell)
    asked = truth(cell, cell.source) if isinstance(cell, Count) else cell
    if isinstance(asked, Row) and asked.present is None and not asked.fields:
        yield from (gap.test.fields for gap in column.gaps if isinstance(gap.test, Row))
    elif isinstance(asked, Row) and asked.asks in ("none", "length") and not column.gaps:
        yield asked.fields


def _has_many_keys(scope: Scope, field: Field) -> bool:
    """True for `batch[key]` in a loop that sets `key`, but not for `batch[self.prompt_key]`."""
    keys = (store.key for store in field.stores if isinstance(store.key, ast.expr))
    names = (each for key in keys for each in ast.walk(key) if isinstance(each, ast.Name))
    setters = (binding.node for name in names for binding in scope.bindings(name.id, name))
    around = (each for node in setters for each in (node, *scope.ancestors(node)))
    return len(field.names) != 1 and any(isinstance(each, Loop | ast.comprehension) for each in around)
