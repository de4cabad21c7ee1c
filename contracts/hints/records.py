"""The fields that a dataclass, NamedTuple, TypedDict or schema class declares."""

from __future__ import annotations

import collections
import collections.abc
import dataclasses
import sys
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, get_args, get_origin

import numpy as np
import torch
from typing_extensions import is_typeddict

from ..base.caches import forget_classes, notes_on, per_class
from ..markers import Fill, Marker
from ..values import is_named_tuple, record_names
from .resolve import Missing, Resolved, is_union, own_annotations, resolve
from .shapes import ArraySpec, is_array_annotation

# A class that is pickled by value, as Ray does with those of a script, arrives where its annotations'
# names are not defined. Such a class carries its resolved hints in this attribute.
_CARRIED = "__batchpact_hints__"


class Declared:
    """What one annotation says about a field."""

    def __init__(
        self, resolved: Resolved, *, may_be_missing: bool = False, defaults_to_none: bool = False
    ) -> None:
        markers: list[Marker] = []
        options = list(_options(resolved.hint, markers))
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
        self.record = as_record(only)
        self.is_list = (get_origin(only) or only) in (list, collections.abc.Sequence)
        self.holds_arrays = any(map(_is_array, options))
        items = get_args(only) if get_origin(only) is tuple else ()
        self.tuple_items = [] if ... in items else [Declared(Resolved(item)) for item in items]
        self.mentions_arrays = _mentions_arrays(resolved.hint)

    def is_contract(self, seen: tuple[type, ...] = ()) -> bool:
        """Whether this field makes its class a batch."""
        if self.markers or self.mentions_arrays:
            return True
        return self.record is not None and declares_batch(self.record, seen)


def _options(hint: Any, markers: list[Marker]) -> Iterator[Any]:
    if get_origin(hint) is Annotated:
        inner, *metadata = get_args(hint)
        markers += markers_among(metadata)
        yield from _options(inner, markers)
    elif is_union(hint):
        for option in get_args(hint):
            yield from _options(option, markers)
    else:
        origin, arguments = get_origin(hint), get_args(hint)
        if isinstance(origin, type) and issubclass(origin, Mapping) and len(arguments) == 2:
            # A marker on a mapping reaches its values, so one on the values may as well be on the mapping.
            list(_options(arguments[1], markers))
        yield hint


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
            resolved,
            may_be_missing="NotRequired[" in resolved.text
            or (name in optional and "Required[" not in resolved.text),
            defaults_to_none=_defaults_to_none(cls, name),
        )
        for name, resolved in _resolve_class(cls, local_names or {}).items()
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


def _defaults_to_none(cls: type, name: str) -> bool:
    if dataclasses.is_dataclass(cls):
        return cls.__dataclass_fields__[name].default is None
    return getattr(cls, "_field_defaults", {}).get(name, ...) is None
