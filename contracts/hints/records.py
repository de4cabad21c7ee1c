"""The fields that a dataclass, NamedTuple, TypedDict or schema class declares."""

from __future__ import annotations

import collections
import collections.abc
import dataclasses
import inspect
import sys
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, get_args, get_origin

import numpy as np
import torch
from typing_extensions import is_typeddict

from ..base.caches import forget_classes, notes_on, per_class
from ..markers import Fill, Groups, Holds, Marker, Ragged, Rows
from ..markers.value_rules import ValueRule
from ..values import is_named_tuple, record_names
from .branches import is_mapping, item_options, marked_items, spares_none, union_options, with_choices
from .resolve import Missing, Resolved, own_annotations, resolve, tuple_items
from .shapes import ArraySpec, is_array_annotation

# A class that is pickled by value, as Ray does with those of a script, arrives where its annotations'
# names are not defined. Such a class carries its resolved hints in this attribute.
_CARRIED = "__batchpact_hints__"


@dataclasses.dataclass(frozen=True, eq=False)
class SchemaHint:
    """What an annotation can tell of a `Schema`."""

    cls: type | None = None
    fields: Mapping[str, Any] | None = None


class Declared:
    """What one annotation says about a field."""

    def __init__(
        self, resolved: Resolved, *, may_be_missing: bool = False, defaults_to_none: bool = False
    ) -> None:
        metadata: list[Any] = []
        options = list(union_options(resolved.hint, metadata))
        markers = [item for item in metadata if isinstance(item, Marker)]
        schemas = [item for item in metadata if isinstance(item, SchemaHint)]
        on_items = [found for found in marked_items(resolved.hint) if found[1] not in markers]
        # A rule on every item of a list is one on the list, whose rows they are.
        lifted = [
            (steps, rule)
            for steps, rule in on_items
            if isinstance(rule, ValueRule) and set(steps) == {None} and not isinstance(rule, (Groups, Holds))
        ]
        on_items = [found for found in on_items if found not in lifted]
        own = [marker for marker in markers if isinstance(marker, ValueRule)]
        self.item_rules = tuple(r.sparing_none() if spares_none(resolved.hint, r) else r for _, r in lifted)
        self.rules = (*with_choices(resolved.hint, own), *self.item_rules)
        markers = [marker for marker in markers if not isinstance(marker, ValueRule)]
        if not markers and any(isinstance(rule, Groups) for rule in self.rules):
            markers = [Rows()]
        # What only asserts something of an item can hold there. No operation acts on an item by itself.
        self.ragged_items = [(steps, m) for steps, m in on_items if isinstance(m, Ragged) and steps]
        for _, marker in on_items:
            name = isinstance(marker, Rows) and marker.name
            if not (isinstance(marker, Ragged) or (name and marker == Rows(name))):
                fix = (
                    f"mark the whole field, as in Annotated[list[...], {marker!r}], or make each item a field"
                )
                resolved = _refused(resolved, f"{marker!r} stands on the items of a collection", fix)
        if any(schema.fields for schema in schemas):
            fix = "put the markers in the Schema's class, or give the whole batch `fields` with dotted paths"
            resolved = _refused(resolved, "a Schema inside a batch takes no `fields`", fix)
        try:
            specs = [ArraySpec(option) for option in options if is_array_annotation(option)]
        except ValueError as cause:
            specs, resolved = [], resolved._replace(problem=str(cause), is_lost=True)
        self.resolved = resolved
        self.markers = tuple(markers)
        has_fill = any(isinstance(marker, Fill) for marker in markers)
        self.may_be_none = defaults_to_none or has_fill or type(None) in options or Any in options
        self.may_be_absent = may_be_missing or self.may_be_none
        options = [option for option in options if option is not type(None)]
        only = options[0] if len(options) == 1 else None
        self.spec = specs[0] if specs and only else None
        # The shapes that the field, or each value of a mapping, may have, and those of a list's items.
        values = [value for o in options if is_mapping(o) for value in union_options(get_args(o)[1], [])]
        self.array_specs = _shaped([*options, *values])
        self.item_specs = _shaped([item for option in options for item in item_options(option)])
        cells = [item for option in options for item in item_options(option) if item is not type(None)]
        # Whether a list has a sequence for each row. Its values cannot tell where all of them are None.
        self.holds_sequences = bool(cells) and all(_is_array(cell) or item_options(cell) for cell in cells)
        self.record = next((schema.cls for schema in schemas), None) or as_record(only)
        self.array_hint = only if _is_array(only) else None
        self.is_list = (get_origin(only) or only) in (list, collections.abc.Sequence)
        self.holds_arrays = any(map(_is_array, options))
        self.is_scalar = bool(options) and all(option in (bool, int, float, str) for option in options)
        items = tuple_items(only)
        is_fixed = not any(repeats for _, repeats in items)
        self.tuple_items = [Declared(Resolved(item)) for item, _ in items] if is_fixed else []
        self.mentions_arrays = _mentions_arrays(resolved.hint)

    def is_contract(self, seen: tuple[type, ...] = ()) -> bool:
        """Whether this field makes its class a batch."""
        if self.markers or self.mentions_arrays or self.resolved.fix:
            return True
        return self.record is not None and declares_batch(self.record, seen)


def _shaped(hints: list[Any]) -> list[ArraySpec]:
    try:
        return [spec for hint in hints if is_array_annotation(hint) and (spec := ArraySpec(hint)).axes]
    except ValueError:  # whoever checks such an annotation reports it
        return []


def placed(resolved: Resolved, default: Any = None, *, is_field: bool = True) -> Resolved:
    """The annotation, refused if a marker stands where it would declare nothing."""
    as_types: list[Any] = []
    metadata: list[Any] = []
    for hint in (pending := [resolved.hint]):
        is_annotated = get_origin(hint) is Annotated
        pending += get_args(hint)[: 1 if is_annotated else None]
        metadata += get_args(hint)[1:] if is_annotated else ()
        as_types += [hint] * _is_marker(hint)
    # A marker may be a value like any other, as for `pad: Padded = Padded(1)`.
    classes = tuple(hint for hint in as_types if isinstance(hint, type))
    is_value = isinstance(default, classes) or not is_field
    strays = [
        *(
            (hint, "is the type")
            for hint in as_types
            if not ((hint in classes and is_value) or hint is Marker)
        ),
        *((item, "is the default") for item in _unwrapped(default) if not classes),
        *((m, "is in a list") for item in metadata if not _is_marker(item) for m in _unwrapped(item)),
        *((item, "is a class") for item in metadata if isinstance(item, type)),
    ]
    for stray, where in strays:
        if _is_marker(stray):
            text = f"{stray.__name__}()" if isinstance(stray, type) else repr(stray)
            problem = f"the marker {getattr(stray, '__name__', text)} {where}"
            return _refused(
                resolved, problem, f"write {text} after the type, as in Annotated[Tensor, {text}]"
            )
    return resolved


def _is_marker(item: Any) -> bool:
    cls = item if isinstance(item, type) and get_origin(item) is None else type(item)
    return Marker in cls.__mro__ or SchemaHint in cls.__mro__


def _unwrapped(item: Any) -> collections.abc.Sequence[Any]:
    return item if type(item) in (list, tuple) else [item]


def _refused(resolved: Resolved, problem: str, fix: str) -> Resolved:
    return resolved if resolved.is_lost else resolved._replace(problem=problem, is_lost=True, fix=fix)


def markers_among(metadata: list[Any]) -> list[Marker]:
    for item in metadata:
        if isinstance(item, type) and issubclass(item, Marker):
            raise TypeError(f"a marker is an instance: write {item.__name__}(), not {item.__name__}")
    return [item for item in metadata if isinstance(item, Marker)]


def _is_array(hint: Any) -> bool:
    cls = get_origin(hint) or hint
    if isinstance(cls, Missing) or type(cls) is type(torch.LongTensor):
        return bool(cls.__name__.lower().endswith(("tensor", "ndarray")))
    return is_array_annotation(cls) or (isinstance(cls, type) and issubclass(cls, (torch.Tensor, np.ndarray)))


def _mentions_arrays(hint: Any) -> bool:
    if get_origin(hint) is collections.abc.Callable:
        return False
    return _is_array(hint) or any(map(_mentions_arrays, get_args(hint)))


def as_record(hint: Any) -> type | None:
    """The dataclass, NamedTuple, TypedDict, attrs class or pydantic model that a hint names, if any."""
    cls = get_origin(hint) or hint
    if isinstance(cls, type) and (
        dataclasses.is_dataclass(cls) or is_typeddict(cls) or is_named_tuple(cls) or record_names(cls)
    ):
        return cls
    return None


def declares_batch(cls: type, seen: tuple[type, ...] = ()) -> bool:
    """Whether a class's annotations hold a marker or an array, directly or in a class that they name."""
    return cls not in seen and any(field.is_contract((*seen, cls)) for field in fields_of(cls).values())


def declares_rules(cls: type) -> bool:
    """Whether a class's annotations hold a value rule, directly or in a class that they name."""
    return any(field.rules for field in _fields_below(cls))


def declares_markers(cls: type) -> bool:
    """The same for a marker."""
    return any(field.markers for field in _fields_below(cls))


def _fields_below(cls: type) -> Iterator[Declared]:
    for each in (classes := [cls]):
        for field in fields_of(each).values():
            yield field
            classes += [named for named in _records_in(field.resolved.hint) if named not in classes]


def _records_in(hint: Any) -> Iterator[type]:
    metadata: list[Any] = []
    for option in union_options(hint, metadata):
        if record := as_record(option):
            yield record
        elif get_origin(option) not in (collections.abc.Callable, type):
            for argument in get_args(option):
                yield from _records_in(argument)
    yield from (item.cls for item in metadata if isinstance(item, SchemaHint) and item.cls)


def fields_of(cls: type, local_names: Mapping[str, Any] | None = None) -> dict[str, Declared]:
    """A class's annotated fields. `local_names` are those of the function that defines it."""
    if not _is_annotated(cls):
        return {}
    known: dict[str, Declared] | None = notes_on(cls).get("fields")
    if known is not None and (local_names is None or not _problems(known)):
        return known
    optional = getattr(cls, "__optional_keys__", ())
    fields = notes_on(cls)["fields"] = {
        name: Declared(
            placed(resolved, _default(cls, name)),
            may_be_missing="NotRequired[" in resolved.text
            or (name in optional and "Required[" not in resolved.text),
            defaults_to_none=as_record(cls) is not None
            and not is_typeddict(cls)
            and _default(cls, name) is None,
        )
        for name, resolved in _resolve_class(cls, {} if local_names is None else local_names).items()
    }
    if known is not None and _problems(known) != _problems(fields):
        forget_classes()
    return fields


@per_class
def _is_annotated(cls: type) -> bool:
    return any(map(own_annotations, cls.__mro__))


def _problems(fields: dict[str, Declared]) -> list[str]:
    return [field.resolved.problem for field in fields.values() if field.resolved.problem]


def _resolve_class(cls: type, local_names: Mapping[str, Any]) -> dict[str, Resolved]:
    hints: dict[str, Resolved] = dict(vars(cls).get(_CARRIED, {}))
    carried = set(hints)
    is_postponed = False
    for base in reversed(cls.__mro__):
        for name, annotation in own_annotations(base).items():
            if name in carried or not _is_field(cls, name, annotation):
                continue
            # A TypedDict copies its bases' annotations, with the module that each came from.
            module = sys.modules.get(getattr(annotation, "__forward_module__", None) or base.__module__)
            inner_classes = {key: value for key, value in vars(base).items() if isinstance(value, type)}
            parameters = {parameter.__name__: parameter for parameter in getattr(base, "__type_params__", ())}
            scopes = (
                {base.__name__: base},
                parameters,
                inner_classes,
                local_names,
                vars(module) if module else {},
            )
            hints[name] = resolve(annotation, collections.ChainMap(*scopes))  # type: ignore[arg-type]
            is_postponed |= hints[name].hint is not annotation
    if is_postponed and (cls.__module__ == "__main__" or "<locals>" in cls.__qualname__):
        setattr(cls, _CARRIED, {name: hint for name, hint in hints.items() if not hint.problem})
    return hints


def _is_field(cls: type, name: str, annotation: Any) -> bool:
    if dataclasses.is_dataclass(cls):
        return any(field.name == name for field in dataclasses.fields(cls))
    if (names := record_names(cls)) is not None:
        return name in names
    return not (get_origin(annotation) is typing.ClassVar or "ClassVar[" in str(annotation)[:20])


def _default(cls: type, name: str) -> Any:
    if dataclasses.is_dataclass(cls):
        field = cls.__dataclass_fields__[name]
        return field.default_factory if field.default is dataclasses.MISSING else field.default
    if record_names(cls) is not None:
        fields = getattr(cls, "model_fields", None) or {
            a.name: a for a in getattr(cls, "__attrs_attrs__", ())
        }
        return getattr(fields.get(name), "default", ...)
    return getattr(cls, "_field_defaults", {}).get(name, inspect.getattr_static(cls, name, ...))
