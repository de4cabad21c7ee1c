"""Find the fields that a condition on the data gives to some shards and not to others."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ...analysis.batches import Field, fields, is_checked
from ...analysis.flow import flow_of
from ...analysis.scope import Scope
from ...analysis.values import (
    Absent,
    Aggregate,
    Choice,
    Column,
    Count,
    Fork,
    Row,
    Unknown,
    Value,
    leaves,
    main,
    tests_own_field,
)
from ...analysis.vocabulary import COMPUTED, MEDIA


class Condition(NamedTuple):
    """`field` is `value` where the test of `fork` comes out as `holds`, and one of `absent` otherwise."""

    field: Field
    fork: Fork
    holds: bool
    value: Value
    absent: tuple[Absent, ...]
    is_only_condition: bool
    """Whether the field is sure to be there where the test comes out so."""

    @property
    def across(self) -> str:
        """Which rows must have the value: `some`, `every` or the `first`. Empty if the rows do not decide."""
        return self.fork.test.across if isinstance(self.fork.test, Aggregate) else ""

    @property
    def only_replaces(self) -> bool:
        """Whether the mapping came from elsewhere, and the function reads this key before it stores it."""
        return any(each.inherited for each in self.absent) and any(
            each.replaces for each in self.field.stores
        )


def conditions(scope: Scope) -> Iterator[Condition]:
    """One for each field: the outermost that counts."""
    for field in fields(scope):
        counts = _varies if scope.declared else _depends_on_rows
        found = [each for each in _conditions(field, field.value) if counts(scope, each)]
        if scope.declared and found:
            absent = [each for each in leaves(field.value) if isinstance(each, Absent)]
            yield found[0]._replace(absent=tuple(dict.fromkeys(absent)))
        elif field.names:
            yield from found[:1]
        else:
            yield from {each.fork: each for each in found}.values()


def _conditions(field: Field, value: Value) -> Iterator[Condition]:
    if not isinstance(value, Choice):
        return
    for holds, side, other in ((True, value.yes, value.no), (False, value.no, value.yes)):
        absent = tuple(each for each in leaves(other) if isinstance(each, Absent))
        if len(absent) == sum(1 for _ in leaves(other)):
            given, test = main(side), value.fork.test
            if isinstance(given, Unknown) and isinstance(test, Aggregate) and given.origin in test.rows:
                given = Column(test.rows, Row(test.rows))  # the test itself shows it to be a list of rows
            if not isinstance(given, Absent) or absent[0].how == "missing" != given.how:
                is_sure = not any(isinstance(each, Absent) for each in leaves(side))
                yield Condition(field, value.fork, holds, given, absent, is_sure)
    yield from _conditions(field, value.yes)
    yield from _conditions(field, value.no)


def _varies(scope: Scope, found: Condition) -> bool:
    """In a declared producer any condition counts. None is a fault only in place of a list."""
    if found.only_replaces:
        return False
    return isinstance(found.value, Column) or any(each.how == "missing" for each in found.absent)


def _depends_on_rows(scope: Scope, found: Condition) -> bool:
    """Whether the test asks what the rows have, and the field is a list that is made of those rows."""
    test, column = found.fork.test, found.value
    if not (isinstance(test, Aggregate) and isinstance(column, Column) and test.rows & column.rows):
        return False
    if test.present is not found.holds or found.only_replaces:
        return False
    if any(tests_own_field(gap.test, column.cell) for gap in column.gaps):
        return False  # a list that skips the rows without the field is BP202's
    if found.across == "some":
        # A tensor, or a list of all rows' images, has no entry for each row: text rightly adds nothing.
        by_row = column.rows <= test.rows if column.flat else not isinstance(column.cell, Unknown | Count)
        return column.can_hold_none and by_row
    if found.across == "every" and not (test.alone and (column.can_hold_none or found.field.is_merged)):
        return False
    return not is_checked(scope, test.rows, test.fields)


def opt_in_rule(scope: Scope, found: Condition, asked_of_media: set[int]) -> str:
    """Empty if the source shows the harm. Else BP203 if a row that differs raises at once, or BP204.

    `asked_of_media` has the ids of the tests that guard media, since a test's fields come and go together.
    """
    field, test, column = found.field, found.fork.test, found.value
    if scope.declared:
        return ""
    assert isinstance(test, Aggregate) and isinstance(column, Column)
    is_media = id(test) in asked_of_media or field.is_named(MEDIA, test.fields)
    if found.across == "some":
        return "" if is_media or field.is_merged else "BP204"
    strict = not flow_of(scope).required.isdisjoint(product(test.rows, test.fields))
    if found.across == "first" and (strict or not column.can_hold_none or column.flat):
        return "BP203"
    is_given = not field.names or (field.is_beside_rows and not field.is_named(COMPUTED, test.fields))
    return "" if column.can_hold_none and (is_media or is_given) else "BP204"
