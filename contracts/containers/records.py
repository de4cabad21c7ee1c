"""attrs classes, pydantic models and namespaces. As with dataclasses, no constructor or validator runs."""

from __future__ import annotations

import types
from collections.abc import Collection, Mapping
from typing import Any

from ..hints.records import as_record, declares_batch
from ..markers import Marker
from ..markers.shared import Undeclared
from ..values import leading_size, record_names
from .container import Container, Fields, Flat, has_own_concat


class RecordContainer(Container):
    def accepts(self, cls: type) -> bool:
        return record_names(cls) is not None or cls is types.SimpleNamespace

    def flatten(self, batch: Any) -> Flat:
        fields = {name: getattr(batch, name, None) for name in record_names(type(batch)) or ()}
        for others in ("__dict__", "__pydantic_extra__", "__pydantic_private__"):
            fields |= getattr(batch, others, None) or {}
        late = [
            a.name for a in getattr(batch, "__attrs_attrs__", ()) if not a.init and _may_be_derived(batch, a)
        ]
        return (tuple(fields), tuple(late)), tuple(fields.values()), None, batch

    def markers(self, cls: type, structure: Any) -> Mapping[Any, Marker]:
        # A private attribute may be a cache as well as a column.
        private = dict.fromkeys(getattr(cls, "__private_attributes__", ()), Undeclared())
        return private | dict.fromkeys(structure[1], Undeclared(may_be_stale=True))

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        if hasattr(context, "__pydantic_fields_set__"):
            private = {name: fields.pop(name) for name in context.__pydantic_private__ or ()}
            batch = context.model_copy(update=fields)
            for name, value in private.items():
                setattr(batch, name, value)
            return batch
        cls: Any = type(context)
        batch = cls.__new__(cls)
        for name, value in fields.items():
            object.__setattr__(batch, name, value)
        return batch

    def nests(self, cls: type) -> bool:
        return declares_batch(cls) or has_own_concat(cls)

    def schema(self, cls: type) -> type | None:
        return as_record(cls)


def _may_be_derived(batch: Any, attribute: Any) -> bool:
    is_computed = hasattr(batch, "__attrs_post_init__") or getattr(attribute.default, "takes_self", False)
    return is_computed and leading_size(getattr(batch, attribute.name, None)) is None
