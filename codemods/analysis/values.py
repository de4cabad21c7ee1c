"""What the dataflow pass can know about a value, and how two branches' values are joined.

    def collate(rows):                            # rows: Unknown, until something goes through it
        images = [row.image for row in rows]      # row: Row; images: Column
        seen = any(images)                        # Aggregate
        return {"images": images if seen else None}     # Mapping, with a Choice of Column and Absent

Values never change, and are compared with `is`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, NamedTuple

from .tables import Table, differing, updated

Rows = frozenset[Hashable]
"""Names the sequences that a value goes through. Two values are about the same rows if these overlap."""

Asks = Literal["truth", "none", "length", "contents", "other"]
"""What a test asks of a row's value: `x`, `x is None`, `len(x)`, `x is None or x.mode == ...`, or else."""

ANY_KEY = "*"
"""Stands for every key that is a variable."""
ALL_KEYS = "**"
"""Stands for a row's set of keys, as `row.keys()` reads it."""

# A value with more choices, or a mapping in which more keys differ, is given up as unknown, to stay quick.
_MAX_LEAVES = 64
_MAX_KEYS = 128


class Unknown(NamedTuple):
    """Equal `origin`s are one object. `strings` are the constants that it is one of, or is a list of."""

    origin: Hashable
    strings: tuple[str, ...] = ()


class Absent(NamedTuple):
    """No value: a missing key, None or an empty list.

    A missing key can be filled at `places`, the expressions through which its mapping is handed on. If it is
    `inherited`, the mapping came from elsewhere and may have the key after all.
    """

    how: Literal["missing", "none", "empty"]
    node: ast.expr | None = None
    places: tuple[ast.expr, ...] = ()
    inherited: bool = False


class Row(NamedTuple):
    """One row, or something worked out from it: the row of a loop, or with `first`, `rows[0]`."""

    rows: Rows
    first: bool = False
    fields: frozenset[str] = frozenset()
    """The fields of the row that it was read from."""
    part: Literal["stored", "optional", "computed"] = "stored"
    """It is optional if the code expects rows to lack it, as in `row.get("extra", {})`."""
    present: bool | None = True
    """As a test: True if it says that the row has the fields, False if that it lacks them, else None."""
    keys: ast.expr | None = None
    """For the row's keys, or one of them, the expression that lists them."""
    asks: Asks = "truth"


class Column(NamedTuple):
    """A list with an entry for each row, or what a function has made of one."""

    rows: Rows
    cell: Value
    form: Literal["list", "objects", "stack", "tensor", "joined", "other"] = "list"
    """`objects` is a NumPy array of them, `stack` a NonTensorStack, and `joined` the result of a `cat`."""
    makers: tuple[ast.expr, ...] = ()
    """The comprehension that makes it, or the expressions that are appended to it."""
    source: ast.expr | None = None
    """What it goes through, if that has the same length."""
    gaps: tuple[Fork, ...] = ()
    """The tests of a row that can leave it without an entry."""
    flat: bool = False
    """Whether a row adds many entries, as with `extend`."""
    growing: bool = False
    """Whether it was added to in this pass of a loop."""

    @property
    def can_hold_none(self) -> bool:
        return self.form in ("list", "objects", "stack")


class Count(NamedTuple):
    """`len(of)`."""

    of: Value
    source: ast.expr


class Aggregate(NamedTuple):
    """A test across rows: whether some row, every row or the first row has `fields`.

    It is the opposite test if `present` is False. `node` is where it is written, and it stands `alone` unless
    `and`, `or` or a branch joins it to another test.
    """

    rows: Rows
    across: Literal["some", "every", "first"]
    fields: frozenset[str]
    present: bool | None
    node: ast.expr | None = None
    alone: bool = True
    asks: Asks = "truth"


class Store(NamedTuple):
    """Code that gives a mapping a field. `holder` is None in a display or a call."""

    node: ast.expr | ast.stmt
    holder: ast.expr | None
    key: ast.expr | str
    """A string if it is an attribute or a keyword."""
    key_value: Value
    source: ast.expr | None
    value: Value
    replaces: bool = False
    """Whether the key was read before, and so was there already."""


class Mapping(NamedTuple):
    """A dict, or an object with fields. `maker` is its class, and `base` what it may have more keys from."""

    node: ast.AST | None
    fields: Table[Value]
    stores: Table[tuple[Store, ...]]
    base: Value | None = None
    maker: str = ""
    name: str = ""
    places: tuple[ast.expr, ...] = ()

    def get(self, key: str) -> Value:
        return self.fields.get(key) or Absent("missing", None, self.places, self.base is not None)

    def with_field(self, key: str, value: Value, *stores: Store) -> Mapping:
        stored = updated(self.stores, {key: (*self.stores.get(key, ()), *stores)})
        return self._replace(fields=updated(self.fields, {key: value}), stores=stored)


class Fork:
    """A place where control goes one of two ways. `test` is the value that decides."""

    def __init__(self, node: ast.expr | ast.stmt, test: Value) -> None:
        self.node = node
        self.test = test


class Choice(NamedTuple):
    """`yes` if the fork's test holds, else `no`."""

    fork: Fork
    yes: Value
    no: Value
    size: int


Value = Unknown | Absent | Row | Column | Count | Aggregate | Mapping | Choice
Sides = dict[Fork, bool]


def join(fork: Fork, yes: Value, no: Value, known: Sides | None = None) -> Value:
    """The value after a fork. `known` says which way the forks around it went."""
    if yes is no:
        return yes
    known = known or {}
    yes, no = _given(yes, {**known, fork: True}), _given(no, {**known, fork: False})
    if yes is no or (type(yes) is type(no) is Absent and yes == no):
        return yes
    if pair := _alike(yes, no):
        first, second = pair
        keys = differing(first.fields, second.fields)
        if len(keys) > _MAX_KEYS:
            return Unknown(fork)
        fields = updated(
            first.fields, {key: join(fork, first.get(key), second.get(key), known) for key in keys}
        )
        united = {key: _united(first.stores.get(key, ()), second.stores.get(key, ())) for key in keys}
        stores = updated(first.stores, united)
        places = tuple(dict.fromkeys(first.places + second.places))
        return first._replace(fields=fields, stores=stores, base=first.base or second.base, places=places)
    if isinstance(yes, Unknown | Row | Count | Aggregate) and isinstance(
        no, Unknown | Row | Count | Aggregate
    ):
        if isinstance(fork.test, Row) and type(yes) is type(no) is Unknown:
            return fork.test  # a flag
        kept = next((each for each in (yes, no) if isinstance(each, Row | Aggregate)), Unknown(fork))
        return kept._replace(alone=False) if isinstance(kept, Aggregate) else kept
    size = sum(each.size if isinstance(each, Choice) else 1 for each in (yes, no))
    return Choice(fork, yes, no, size) if size <= _MAX_LEAVES else Unknown(fork)


def _given(value: Value, known: Sides) -> Value:
    while isinstance(value, Choice) and value.fork in known:
        value = value.yes if known[value.fork] else value.no
    return value


def _alike(yes: Value, no: Value) -> tuple[Mapping, Mapping] | None:
    """Both as mappings, if they can be joined key by key."""
    if isinstance(yes, Mapping) and isinstance(no, Mapping):
        # One that is written out here and one from elsewhere need not be the same kind of thing.
        unrelated = (yes.node is None) != (no.node is None) and (yes.base is None) != (no.base is None)
        return (yes, no) if yes.maker == no.maker and not unrelated else None
    if isinstance(yes, Mapping) and isinstance(no, Unknown | Row) and yes.base == no:
        return yes, as_mapping(no)
    if isinstance(no, Mapping) and isinstance(yes, Unknown | Row) and no.base == yes:
        return as_mapping(yes), no
    return None


def _united(first: tuple[Store, ...], second: tuple[Store, ...]) -> tuple[Store, ...]:
    return first if first is second else tuple({id(each): each for each in first + second}.values())


def as_mapping(value: Value) -> Mapping:
    return value if isinstance(value, Mapping) else Mapping(None, {}, {}, base=value)


def leaves(value: Value) -> Iterator[Value]:
    """Each value that it may be."""
    if isinstance(value, Choice):
        yield from leaves(value.yes)
        yield from leaves(value.no)
    else:
        yield value


def changed(value: Value, change: Callable[[Value], Value]) -> Value:
    """The same choices between changed leaves."""
    if isinstance(value, Choice):
        yes, no = changed(value.yes, change), changed(value.no, change)
        return value if yes is value.yes and no is value.no else join(value.fork, yes, no)
    return change(value)


def without_absent(value: Value, kinds: tuple[str, ...]) -> Value:
    """What is left of a choice once a test has ruled out these kinds of absence."""
    if not isinstance(value, Choice):
        return value
    yes, no = without_absent(value.yes, kinds), without_absent(value.no, kinds)
    if isinstance(yes, Absent) and yes.how in kinds:
        return no
    return yes if isinstance(no, Absent) and no.how in kinds else join(value.fork, yes, no)


def main(value: Value) -> Value:
    """The leaf that says most about a choice."""
    if not isinstance(value, Choice):
        return value
    return min(leaves(value), key=lambda leaf: _RANKS.get(type(leaf), len(_RANKS)))


_RANKS: dict[type, int] = {Column: 0, Mapping: 1, Row: 2, Aggregate: 3, Count: 4, Unknown: 5}


def rows_of(value: Value) -> Rows:
    """The rows that a loop over this value goes through."""
    value = main(value)
    if isinstance(value, Column):
        return value.rows
    if isinstance(value, Mapping) and value.base:
        return rows_of(value.base)
    if isinstance(value, Row):
        return frozenset([(value.rows, value.fields, value.first)])
    return frozenset([value.origin] if isinstance(value, Unknown) else ())


def columns(mapping: Mapping) -> dict[str, Column]:
    """The fields that may be columns."""
    return {key: leaf for key, value in mapping.fields.items() if isinstance(leaf := main(value), Column)}


def negated(test: Value) -> Value:
    if isinstance(test, Row | Aggregate) and test.present is not None:
        return test._replace(present=not test.present)
    return test


def tests_own_field(test: Value, cell: Value) -> bool:
    """Whether a test asks if the row has the very field that `cell` is read from."""
    cell = main(cell)
    if not (isinstance(test, Row) and isinstance(cell, Row)) or test.present is None:
        return False
    return test.fields == cell.fields or not test.fields.isdisjoint(cell.fields)
