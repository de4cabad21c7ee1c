"""TensorDict and tensorclass. A NonTensorStack is per-row, and a NonTensorData is shared."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from ..markers.marker import Marker
from ..markers.rows import Rows
from ..values import is_lazy
from .container import BROADCAST, Container, Fields, Opened, comes_from

_ROWS = Rows()
_PLAIN = {torch.Tensor}


class TensorDictContainer(Container):
    is_plain = True

    def accepts(self, cls: type) -> bool:
        return comes_from(cls, "tensordict", "TensorDictBase") and not getattr(cls, "_is_non_tensor", False)

    def open(self, batch: Any) -> Opened:
        fields, size = getattr(batch, "_tensordict", None), batch.batch_size
        if type(fields) is not dict:  # a lazy one
            fields = dict(batch.items())
        rows = size[0] if size else None
        if _PLAIN.issuperset(map(type, fields.values())):
            return Opened(fields, batch, rows)
        fields = dict(fields)
        markers: dict[str, Marker] = {}
        for key, value in fields.items():
            if isinstance(value, torch.Tensor) or not getattr(type(value), "_is_non_tensor", False):
                continue
            if comes_from(type(value), "tensordict", "NonTensorStack"):
                fields[key], markers[key] = value.tolist() if value.batch_size[0] else [], _ROWS
            else:
                fields[key] = value.data
                if value.data is not None:
                    markers[key] = BROADCAST
        return Opened(fields, batch, rows, markers)

    def type_name(self, batch: Any) -> str:
        # A lazy one comes out of every operation as a plain one.
        return "TensorDict" if self.schema(type(batch)) is None else super().type_name(batch)

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        from tensordict import TensorDict

        size = context.batch_size
        if size:
            # A further batch axis may have been padded.
            tensors = (
                value for key, value in fields.items() if type(value) is torch.Tensor and key not in unrowed
            )
            size = next(tensors, context).shape[: len(size)] if len(size) > 1 else size
            size = torch.Size((rows, *size[1:]))
        entries = {
            key: value
            if isinstance(value, torch.Tensor) and not (key in unrowed and size)
            else _entry(value, size, key in unrowed, context.device)
            for key, value in fields.items()
        }
        cls = type(context) if isinstance(context, TensorDict) else TensorDict
        # The shapes are checked already, and tensordict 0.10 would refuse a column of no rows.
        names = context.names if context._has_names() else None
        return cls._new_unsafe(entries, batch_size=size, device=context.device, names=names, nested=False)


def _entry(value: Any, size: torch.Size, is_unrowed: bool, device: torch.device | None) -> Any:
    from tensordict import NonTensorData, NonTensorStack, is_tensor_collection

    if is_tensor_collection(value) and not is_unrowed:
        return value
    if is_unrowed or not size or is_lazy(value) or not isinstance(value, (list, tuple, np.ndarray)):
        return NonTensorData(value, batch_size=size, device=device)
    if not len(value):
        return NonTensorStack()
    if len(size) > 1:
        return NonTensorStack(*(_entry(row, size[1:], False, device) for row in value))
    return NonTensorStack(*(NonTensorData(cell, device=device) for cell in value))


class TensorClassContainer(TensorDictContainer):
    def accepts(self, cls: type) -> bool:
        return getattr(cls, "_is_tensorclass", False) and not getattr(cls, "_is_non_tensor", False)

    def open(self, batch: Any) -> Opened:
        opened = super().open(batch._tensordict)
        return opened._replace(fields={**batch._non_tensordict, **opened.fields}, context=batch)

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        present = {key: value for key, value in fields.items() if value is not None}
        inner = super().rebuild(present, context._tensordict, rows, unrowed)
        return type(context).from_tensordict(inner, {key: None for key in fields if key not in present})

    def schema(self, cls: type) -> type:
        return cls
