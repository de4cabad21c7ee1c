"""Find the collators that take their keys from one row, and the columns that skip rows."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ...analysis import vocabulary
from ...analysis.batches import Field, fields, is_checked, may_make_batches
from ...analysis.flow import flow_of
from ...analysis.scope import Scope
from ...analysis.state import KeyedRead
from ...analysis.values import ALL_KEYS, ANY_KEY, Absent, Column, Fork, Row, leaves, main, tests_own_field


class FirstRowKeys(NamedTuple):
    """`keys` lists the first row's keys, and `reads` look each of them up in every row."""

    keys: ast.expr
    field: Field | None
    column: Column
    reads: list[KeyedRead]
    silent: bool
    """False if a row that differs makes it raise, and nothing in the code says that rows do differ."""


class ShortColumn(NamedTuple):
    """`column` gets no entry from the rows that fail the test of `gap`."""

    field: Field
    column: Column
    gap: Fork

    @property
    def takes_any_key(self) -> bool:
        """Whether the gap is a loop over the row's own keys."""
        return _is_a_loop_over_keys(self.gap)

    def rule(self, scope: Scope) -> str:
        """BP202, unless a row that differs is unlikely, and would show in the count of rows (BP204)."""
        field, test = self.field, self.gap.test
        assert isinstance(test, Row)
        if scope.declared or self.takes_any_key or field.is_merged or self.column.flat:
            return "BP202"
        joins_any_tensor = not field.names and not self.column.can_hold_none
        return "BP204" if joins_any_tensor or field.is_made_for_all(test.fields) else "BP202"


def first_row_keys(scope: Scope) -> Iterator[FirstRowKeys]:
    if not may_make_batches(scope):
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
        yield FirstRowKeys(key.keys, field, column, reads, optional or (tolerant and not guarded))


def short_columns(scope: Scope) -> Iterator[ShortColumn]:
    listed = list(fields(scope))
    whole = [each for field in listed if isinstance(each := main(field.value), Column) and not each.gaps]
    for field in listed:
        column = main(field.value)
        if not isinstance(column, Column):
            continue
        for gap in [each for each in column.gaps if _is_a_loop_over_keys(each)] or column.gaps:
            found, test = ShortColumn(field, column, gap), gap.test
            if not (isinstance(test, Row) and tests_own_field(test, column.cell)):
                continue
            is_short = (
                _of_any_key(found, test) if found.takes_any_key else _beside_a_whole_one(found, test, whole)
            )
            if is_short and not is_checked(scope, test.rows, test.fields | {ALL_KEYS}):
                yield found
                break


def _is_a_loop_over_keys(gap: Fork) -> bool:
    return isinstance(gap.test, Row) and gap.node is gap.test.keys


def _of_any_key(found: ShortColumn, row: Row) -> bool:
    """`for key, value in row.items(): columns[key].append(value)`, unless that is harmless."""
    stored = [main(store.value) for store in found.field.stores]
    columns = [each for each in (*stored, *leaves(found.field.value)) if isinstance(each, Column)]
    if any(each.form == "joined" or each.flat or isinstance(each.cell, Absent) for each in columns):
        return False  # joined by patch, or padded with None
    # What one call returns for each row has the same keys, unless the code itself tests it.
    return row.part != "computed" or not all(map(_is_a_loop_over_keys, found.column.gaps))


def _beside_a_whole_one(found: ShortColumn, test: Row, whole: list[Column]) -> bool:
    """`if "mask" in row: masks.append(row["mask"])`, where another column has an entry for every row."""
    field, column = found.field, found.column
    if test.keys or test.part == "computed" or not test.fields or field.key in vocabulary.ID_LISTS:
        return False
    if field.is_media and (column.flat or not column.can_hold_none):
        return False  # joined by patch or by image
    by_row = column.form not in ("joined", "other") and not column.flat
    if by_row and test.fields == {field.key} == {ANY_KEY} and len(field.names) != 1:
        return True  # the other keys of the same loop are its siblings
    return any(each.rows & column.rows for each in whole)
