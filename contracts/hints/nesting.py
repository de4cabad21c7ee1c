"""Which class describes a nested batch, where the batch itself cannot say: a TypedDict's value is a dict."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Union, get_args, get_origin

from typing_extensions import is_typeddict

from ..base.caches import weakly
from .branches import is_mapping, item_options, union_options
from .records import Declared, SchemaHint, as_record, declares_batch, fields_of
from .resolve import Resolved, tuple_items

Reference = Callable[[], type | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Nesting:
    """The classes that an annotation gives to a value and to what is inside. It keeps none of them alive.

    For `Track | dict[str, Track]`, `options` has `Track`, and `values` is the nesting of `Track`.
    """

    # The class that describes the value whatever its keys are.
    schema: Reference = types.NoneType
    # The TypedDicts of a union, and the classes of the other mappings that it allows, whatever they hold.
    options: tuple[Reference, ...] = ()
    others: tuple[Reference, ...] = ()
    # For a mapping's values or a list's items, and for each item of a tuple of fixed length.
    values: Nesting | None = None
    items: tuple[Nesting, ...] = ()
    # Whether a tuple's items are arrays or batches that move together, and not a cell for each row.
    holds_batches: bool = False
    # Whether to look into no union or collection from here on, as version 0.1 did when it saved a buffer.
    is_shallow: bool = False

    def fields(self, keys: Collection[Any], cls: type = dict) -> dict[str, Declared]:
        """What is declared of a mapping of this class and with these keys."""
        if schema := self.schema():
            return fields_of(schema)
        if any(issubclass(cls, other) for other in _alive(self.others)):
            return {}
        options = list(map(fields_of, _alive(self.options)))
        complete = [own for own in options if all(name in keys or own[name].may_be_absent for name in own)]
        # An operation takes a mapping that lacks a key. No declaration is waived for that.
        options = complete or ([] if self.values else options)
        scores = [sum(name in keys for name in own) for own in options]
        return _common([own for own, score in zip(options, scores, strict=True) if 0 < score == max(scores)])

    def of_field(self, declared: Declared | None) -> Nesting:
        """For a field of this batch, given its annotation if it has one."""
        if declared is None:
            return self.values or Nesting(is_shallow=self.is_shallow)
        if declared.record or self.is_shallow:
            items = declared.tuple_items
            holds_batches = bool(items) and all(item.is_contract() for item in items)
            return Nesting(weakly(declared.record), holds_batches=holds_batches, is_shallow=self.is_shallow)
        return _nesting([declared.resolved.hint])

    def of_item(self, position: int) -> Nesting:
        """For an item of this tuple or list. A schema is meant for each of them."""
        if self.schema():
            return self
        return self.items[position] if position < len(self.items) else self.of_field(None)

    def classes(self) -> Iterator[type]:
        yield from _alive((self.schema, *self.options))
        for inner in filter(None, (self.values, *self.items)):
            yield from inner.classes()


UNKNOWN = Nesting()


def _alive(references: tuple[Reference, ...]) -> list[type]:
    return [cls for reference in references if (cls := reference())]


def _nesting(hints: list[Any]) -> Nesting:
    """For a value that fits one of these hints. A dataclass is left out, since its instances speak for it."""
    metadata: list[Any] = []
    options = [o for hint in hints for o in union_options(hint, metadata) if o is not type(None)]
    if named := [item.cls for item in metadata if isinstance(item, SchemaHint) and item.cls]:
        return Nesting(weakly(named[0]))
    typed = [cls for option in options if is_typeddict(cls := as_record(option))]
    if len(typed) == len(options) == 1:
        return Nesting(weakly(typed[0]))
    values = [get_args(option)[1] for option in options if is_mapping(option)]
    values += [item for option in options for item in item_options(option)]
    sequences = [o for o in options if item_options(o) or o in (list, tuple)]
    listed = tuple_items(sequences[0]) if len(sequences) == 1 else []
    items = [] if any(repeats for _, repeats in listed) else [item for item, _ in listed]
    return Nesting(
        options=tuple(map(weakly, typed)),
        others=tuple(map(weakly, filter(None, map(_open_mapping, options)))),
        values=_nesting(values) if values else None,
        items=tuple(_nesting([item]) for item in items),
        holds_batches=bool(items) and all(map(_is_a_batch, items)),
    )


def _is_a_batch(hint: Any) -> bool:
    return Declared(Resolved(hint)).is_contract() or any(map(declares_batch, _nesting([hint]).classes()))


def _open_mapping(hint: Any) -> type | None:
    """The class of a mapping that might be taken for a TypedDict. One whose values are records cannot be."""
    cls = object if hint is Any else get_origin(hint) or hint
    if not isinstance(cls, type) or is_typeddict(cls) or not (cls is object or issubclass(cls, Mapping)):
        return None
    values = union_options(get_args(hint)[1], []) if is_mapping(hint) else [Any]
    return None if all(as_record(each) or each is type(None) for each in values) else cls


def _common(options: list[dict[str, Declared]]) -> dict[str, Declared]:
    """Of TypedDicts that the keys do not tell apart, the markers and rules that all of them have."""
    if len(options) < 2:
        return options[0] if options else {}
    common = {}
    for name in (name for name in options[0] if all(name in own for own in options)):
        given = [own[name] for own in options]
        either = Resolved(Union[tuple(each.resolved.hint for each in given)])  # noqa: UP007
        field = common[name] = Declared(next((e.resolved for e in given if e.resolved.is_lost), either))
        field.markers = tuple(m for m in given[0].markers if all(m in each.markers for each in given))
        field.rules = tuple(rule for rule in given[0].rules if all(rule in each.rules for each in given))
    return common
