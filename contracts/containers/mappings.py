"""Dicts and other mappings."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from ..errors import ContractError
from .container import Container, Fields, Opened
from .patches import patch_markers


class MappingContainer(Container):
    is_unannotated = True

    def accepts(self, cls: type) -> bool:
        return issubclass(cls, Mapping)

    def open(self, batch: Any) -> Opened:
        return Opened(batch, batch, None, patch_markers(batch))

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        cls = type(context)
        if cls is dict:
            return fields
        try:
            if isinstance(context, collections.defaultdict):
                return cls(context.default_factory, fields)
            return cls(**fields) if dataclasses.is_dataclass(cls) else cls(fields)
        except TypeError as cause:
            problem = f"{cls.__name__} cannot be built from a dict: {cause}"
            raise ContractError(problem, fix="say how with register(cls, adapter)") from cause
