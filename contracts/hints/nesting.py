"""Which class describes a nested batch, where the batch itself cannot say: a TypedDict's value is a dict."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, Union, get_args, get_origin

from typing_extensions import is_typeddict

from ..base.caches import weakly
from .records import Declared, SchemaHint, as_record, fields_of, is_mapping, item_options, union_options
from .resolve import Resolved, tuple_items

Reference = Callable[[], type | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Nesting:
    """The classes that an annotation gives to a value and to what is inside. It keeps none of them alive.

    For `Track | dict[str, Track]`, `options` has `Track`, and `values` is the nesting of `Track`.
    """

    # The class that describes the value whatever its keys are.
    schema: Reference = types.NoneType
    # The TypedDicts of a union, and whether it also allows a mapping that is none of them.
    options: tuple[Reference, ...] = ()
    is_open: bool = False
    # For a mapping's values or a list's items, and for each item of a tuple of fixed length.
    values: Nesting | None = None
    items: tuple[Nesting, ...] = ()

    def fields(self, keys: Collection[Any]) -> dict[str, Declared]:
        """What is declared of a mapping with these keys."""
        if schema := self.schema():
            return fields_of(schema)
        options = [fields_of(cls) for reference in self.options if (cls := reference())]
        complete = [own for own in options if all(name in keys or own[name].may_be_absent for name in own)]
        # An operation takes a mapping that lacks a key. No declaration is waived for that.
        options = complete or ([] if self.is_open else options)
        scores = [sum(name in keys for name in own) for own in options]
        return _common([own for own, score in zip(options, scores, strict=True) if 0 < score == max(scores)])

    def of_field(self, declared: Declared | None) -> Nesting:
        """For a field of this batch, given its annotation if it has one."""
        if declared is None:
            return self.values or UNKNOWN
        return Nesting(weakly(declared.record)) if declared.record else _nesting([declared.resolved.hint])

    def of_item(self, position: Hashable) -> Nesting:
        """For an item of this tuple or list. A schema is meant for each of them."""
        if self.schema():
            return self
        return dict[Hashable, Nesting](enumerate(self.items)).get(position) or self.values or UNKNOWN

    @property
    def is_indirect(self) -> bool:
        """Whether it has classes that a field names only inside a union or a collection."""
        return not self.schema() and any(self.classes())

    def classes(self) -> Iterator[type]:
        yield from filter(None, (reference() for reference in (self.schema, *self.options)))
        for inner in filter(None, (self.values, *self.items)):
            yield from inner.classes()


UNKNOWN = Nesting()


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
    items = tuple_items(options[0]) if len(options) == 1 else []
    return Nesting(
        options=tuple(map(weakly, typed)),
        is_open=any(map(_allows_any_keys, options)),
        values=_nesting(values) if values else None,
        items=() if any(repeats for _, repeats in items) else tuple(_nesting([item]) for item, _ in items),
    )


def _allows_any_keys(hint: Any) -> bool:
    cls = get_origin(hint) or hint
    is_class = isinstance(cls, type) and not is_typeddict(cls)
    return cls is Any or cls is object or (is_class and issubclass(cls, Mapping))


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
