"""TensorDict and tensorclass. A NonTensorStack is per-row, and a NonTensorData is shared."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from operator import countOf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.caches import per_class
from ..base.errors import ContractError
from ..markers import Marker, Rows
from ..markers.reduced import BroadcastReduced
from ..markers.shared import Broadcast
from ..values import is_lazy, show
from .container import Container, Fields, Flat, comes_from

_PLAIN_CELLS = {type(None), bool, int, float, str, dict, list, tuple}


@per_class
def _non_tensor_kind(cls: type) -> str | None:
    if not getattr(cls, "_is_non_tensor", False):
        return None
    return "stack" if comes_from(cls, "tensordict", "NonTensorStack") else "data"


class TensorDictContainer(Container):
    keeps_rows_first = True

    def accepts(self, cls: type) -> bool:
        return comes_from(cls, "tensordict", "TensorDictBase") and not getattr(cls, "_is_non_tensor", False)

    def flatten(self, batch: Any) -> Flat:
        fields, stacked = entries_of(batch)
        return (
            (tuple(fields), stacked),
            [*fields.values()],
            size[0] if (size := batch.batch_size) else None,
            batch,
        )

    def markers(self, cls: type, structure: Any) -> Mapping[Any, Marker]:
        marker: dict[Any, Marker] = {True: Rows(), False: Broadcast(), None: BroadcastReduced("collect")}
        return {key: marker[is_stack] for key, is_stack in structure[1]}

    def type_name(self, batch: Any) -> str:
        # A lazy one comes out of every operation as a plain one.
        return "TensorDict" if self.schema(type(batch)) is None else super().type_name(batch)

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        size, device = context.batch_size, context.device
        if len(size) > 1:
            size = _size_of(fields, context, rows, unrowed)
        elif size and size[0] != rows:
            size = torch.Size((rows,))
        if unrowed or countOf(map(type, fields.values()), Tensor) < len(fields):
            fields = _entries(fields, size, unrowed, device)
        cls = type(context) if isinstance(context, plain := _plain_class()) else plain
        # The shapes are checked already, and tensordict 0.10 would refuse a column of no rows.
        batch = cls._new_unsafe(None, size, device, context.names if context._has_names() else None)
        batch._tensordict.update(fields)
        return batch


def _size_of(fields: Fields, model: Any, rows: int, unrowed: Collection[Any]) -> torch.Size:
    """A batch size of several axes, of which a further one may have been padded."""
    from tensordict import is_tensor_collection

    rowed = (value for key, value in fields.items() if key not in unrowed)
    shaped = (value for value in rowed if type(value) is Tensor or is_tensor_collection(value))
    return torch.Size((rows, *next(shaped, model).shape[1 : len(model.batch_size)]))


def entries_of(batch: Any) -> tuple[Fields, tuple[tuple[str, bool | None], ...]]:
    """A TensorDict's values, unwrapped, and each non-tensor key with whether it has a cell for each row.

    That is None for a mapping called `metrics`, of which each of verl's workers sends its own.
    """
    if type(fields := getattr(batch, "_tensordict", None)) is not dict:  # a lazy one
        fields = _stacked_entries(batch)
    for value in fields.values():
        if type(value) is not Tensor:
            return _unwrapped(fields)
    return fields, ()


def _unwrapped(fields: Fields) -> tuple[Fields, tuple[tuple[str, bool | None], ...]]:
    kinds = {key: kind for key, value in fields.items() if (kind := _non_tensor_kind(type(value)))}
    fields = fields | {
        key: _cells(fields[key]) if kind == "stack" else fields[key].data for key, kind in kinds.items()
    }
    stacked: dict[str, bool | None] = {
        key: kind == "stack" for key, kind in kinds.items() if fields[key] is not None
    }
    if "metrics" in stacked and isinstance(fields["metrics"], Mapping):
        stacked["metrics"] = None
    return fields, tuple(stacked.items())


def _stacked_entries(batch: Any) -> Fields:
    """A lazy stack would leave out the keys that only some of its members have."""
    members = [dict(member.items()) for member in getattr(batch, "tensordicts", ())]
    for key in dict.fromkeys(key for member in members for key in member):
        has = [key in member for member in members]
        if not all(has):
            lacking, holder = has.index(False), has.index(True)
            raise ContractError(
                f"absent in member {lacking} of a lazy stack, but present in member {holder}",
                "absent",
                path=key,
                row=None if batch.stack_dim else lacking,
                expected=show(members[holder][key]),
                found="a missing key",
                fix="emit it in every member, or collate the members with Fill(value)",
            )
        tensors = [show(m[key]) if isinstance(m[key], Tensor) else "no tensor" for m in members]
        if odd := [text for text in tensors if text != tensors[0]]:
            problem = "differs between the members of a lazy stack"
            fix = "collate them, with Padded or Ragged"
            raise ContractError(problem, "shape", path=key, expected=tensors[0], found=odd[0], fix=fix)
    return dict(batch.items())


@functools.cache
def _plain_class() -> Any:
    from tensordict import TensorDict

    return TensorDict


def _cells(stack: Any) -> list[Any]:
    """`stack.tolist()`, which takes 6 µs for each row."""
    if not stack.batch_size[0]:
        return []
    members = stack.tensordicts
    if len(stack.batch_size) == 1 and {cls.__name__ for cls in set(map(type, members))} == {"NonTensorData"}:
        return [member._non_tensordict["data"] for member in members]
    return list(stack.tolist())


def _entries(fields: Fields, size: torch.Size, unrowed: Collection[Any], device: Any) -> Fields:
    return {key: _entry(value, size, key in unrowed, device) for key, value in fields.items()}


def _entry(value: Any, size: torch.Size, is_unrowed: bool, device: torch.device | None) -> Any:
    from tensordict import NonTensorData, NonTensorStack, is_tensor_collection

    if hasattr(type(value), "_pass_through"):  # an UnbatchedTensor, which has a batch size all the same
        value = value.copy()
        value.batch_size = size
        return value
    if isinstance(value, Tensor) and not (is_unrowed and size):
        return value
    if is_tensor_collection(value) and not is_unrowed:
        return value
    if is_unrowed or not size or is_lazy(value) or not isinstance(value, (list, tuple, np.ndarray)):
        return NonTensorData(value, batch_size=size, device=device)
    if not len(value):
        return NonTensorStack()
    if len(size) > 1:
        return NonTensorStack(*(_entry(row, size[1:], False, device) for row in value))
    return _stack(value, device)


def _stack(cells: Sequence[Any] | np.ndarray[Any, Any], device: torch.device | None) -> Any:
    """A NonTensorStack. Its constructors take 10 µs for each row, so plain cells copy one model instead."""
    from tensordict import NonTensorData, NonTensorStack

    model = NonTensorData("", device=device)
    state, inner, contents = vars(model), vars(model._tensordict), model._non_tensordict
    new, inner_class, members = object.__new__, type(model._tensordict), []
    for cell in cells:
        if type(cell) in _PLAIN_CELLS:
            member, empty = new(NonTensorData), new(inner_class)
            vars(empty).update(inner, _tensordict={})
            vars(member).update(state, _tensordict=empty, _non_tensordict={**contents, "data": cell})
        else:
            member = NonTensorData(cell, device=device)
        members.append(member)
    stack = NonTensorStack(model)
    stack.tensordicts, stack._batch_size = members, torch.Size((len(members),))
    return stack


class TensorClassContainer(TensorDictContainer):
    def accepts(self, cls: type) -> bool:
        return getattr(cls, "_is_tensorclass", False) and not getattr(cls, "_is_non_tensor", False)

    def flatten(self, batch: Any) -> Flat:
        fields, stacked = entries_of(batch._tensordict)
        fields, size = batch._non_tensordict | fields, batch.batch_size
        return (tuple(fields), stacked), [*fields.values()], size[0] if size else None, batch

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        present = {key: value for key, value in fields.items() if value is not None}
        inner = super().rebuild(present, context._tensordict, rows, unrowed)
        return type(context).from_tensordict(inner, {key: None for key in fields if key not in present})

    def schema(self, cls: type) -> type:
        return cls
