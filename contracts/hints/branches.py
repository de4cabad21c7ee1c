"""Walk one annotation: the options of its unions, the items of its collections, and the markers on each."""

from __future__ import annotations

import collections.abc
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, get_args, get_origin

from ..markers import Marker
from ..markers.value_rules import ValueRule
from .options import Choice, Option
from .resolve import is_union, unpacked

# The way from a field down to some of its items: a position in a tuple, or None for every item.
Steps = tuple[int | None, ...]


def union_options(hint: Any, metadata: list[Any]) -> Iterator[Any]:
    """The types that a hint allows, without `Annotated`. What stood beside them is added to `metadata`."""
    if get_origin(hint) is Annotated:
        metadata += get_args(hint)[1:]
        yield from union_options(get_args(hint)[0], metadata)
    elif is_union(hint):
        for option in get_args(hint):
            yield from union_options(option, metadata)
    elif isinstance(hint, typing.NewType):
        yield from union_options(hint.__supertype__, metadata)
    else:
        if is_mapping(hint):
            # A marker on a mapping reaches its values, so one on the values may as well be on the mapping.
            list(union_options(get_args(hint)[1], inner := []))  # type: ignore[var-annotated]
            metadata += [item for item in inner if isinstance(item, Marker)]
        yield hint


def item_options(hint: Any) -> list[Any]:
    """The types that the items of a list may have."""
    is_list = get_origin(hint) in (list, tuple, collections.abc.Sequence, collections.abc.MutableSequence)
    return [o for item in get_args(hint) if is_list and item is not ... for o in union_options(item, [])]


def is_mapping(hint: Any) -> bool:
    origin = get_origin(hint)
    return isinstance(origin, type) and issubclass(origin, Mapping) and len(get_args(hint)) == 2


def marked_items(hint: Any) -> Iterator[tuple[Steps, Marker]]:
    """The markers below the top of a hint. The steps are empty where the hint leaves the way open."""
    options = [option for option in union_options(hint, []) if option is not type(None)]
    for option in options:
        origin, arguments = get_origin(option), get_args(option)
        is_fixed = origin is tuple and not any(a is ... or unpacked(a) for a in arguments)
        for index, item in enumerate(() if origin is collections.abc.Callable else arguments):
            metadata: list[Any] = []
            kinds = [kind for kind in union_options(item, metadata) if kind is not type(None)]
            is_sure = len(options) == len(kinds) == 1 and (is_fixed or not unpacked(arguments[-1]))
            step = index if is_fixed else None
            yield from (((step,) * is_sure, m) for m in metadata if isinstance(m, Marker))
            yield from (((step, *steps) if is_sure and steps else (), m) for steps, m in marked_items(item))


def with_choices(hint: Any, rules: list[ValueRule]) -> list[ValueRule]:
    """The rules of a hint. One that only some options of a union have knows which those are."""
    branches = list(_branches(hint, (), ())) if rules else []
    owners = {rule: frozenset(n for n, (_, own) in enumerate(branches) if rule in own) for rule in rules}
    if not (partial := {rule: own for rule, own in owners.items() if len(own) < len(branches)}):
        return rules
    try:
        options = tuple(tuple(map(_option, hints)) for hints, _ in branches)
    except ValueError:  # whoever checks such an annotation reports it
        return rules
    ruled = frozenset().union(*partial.values())
    return [r.with_choice(Choice(options, partial[r], ruled)) if r in partial else r for r in owners]


def _option(hint: Any) -> Option:
    return Option.of(hint, tuple(map(_option, item_options(hint))))


def _branches(
    hint: Any, outer: tuple[Any, ...], metadata: tuple[Any, ...]
) -> Iterator[tuple[tuple[Any, ...], list[Marker]]]:
    """Each way through a hint's unions and the values of its mappings, with the markers along that way."""
    if get_origin(hint) is Annotated:
        yield from _branches(get_args(hint)[0], outer, metadata + get_args(hint)[1:])
    elif is_union(hint):
        for option in get_args(hint):
            yield from _branches(option, outer, metadata)
    elif isinstance(hint, typing.NewType):
        yield from _branches(hint.__supertype__, outer, metadata)
    elif is_mapping(hint):
        yield from _branches(get_args(hint)[1], (*outer, hint), metadata)
    elif hint is not type(None):
        yield (*outer, hint), [item for item in metadata if isinstance(item, Marker)]


def spares_none(hint: Any, rule: ValueRule) -> bool:
    """Whether None may take the place of a number with the rule, as in `Annotated[float, rule] | None`."""
    parts = get_args(hint)
    if get_origin(hint) is Annotated:
        return rule not in parts[1:] and spares_none(parts[0], rule)
    if is_union(hint) and type(None) in parts:
        annotated = [get_args(each) for each in parts if get_origin(each) is Annotated]
        if any(rule in metadata and not item_options(inner) for inner, *metadata in annotated):
            return True
    return any(spares_none(part, rule) for part in parts)
