"""Derived: an attribute outside a dataclass's `__init__`, such as a size, that `__post_init__` may work out.

It counts as derived only where constructing the batch again gives the value that it has. Otherwise somebody
assigned it, and it is shared. A private one is a cache, and always starts afresh.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..equality import first_difference
from ..errors import ContractError
from ..values import MAX_DEPTH
from .column import Column, Field, Pending
from .marker import Marker
from .shared import Shared, SharedColumn

if TYPE_CHECKING:
    from ..batch.plan import Plan, Selection

_FIX = "give it a marker, such as Shared() or Reduced(how), or make it a property"


class _Stale(enum.Enum):
    RECOMPUTE = enum.auto()


RECOMPUTE = _Stale.RECOMPUTE


def construct(cls: Any, values: Mapping[str, Any], path: str) -> Any:
    """Run the constructor on copies, since `__post_init__` may change what it is given."""
    arguments = {field.name: _copied(values[field.name]) for field in dataclasses.fields(cls) if field.init}
    try:
        return cls(**arguments)
    except Exception as cause:
        problem = f"cannot be worked out again, since constructing {cls.__name__} fails"
        raise ContractError(problem, path=path, found=f"{type(cause).__name__}: {cause}", fix=_FIX) from cause


def _copied(value: Any, depth: int = 0) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is list and depth < MAX_DEPTH:
        return [_copied(item, depth + 1) for item in value]
    if type(value) is dict and depth < MAX_DEPTH:
        return {key: _copied(item, depth + 1) for key, item in value.items()}
    return value


class Derived(Shared):
    """The default marker of one instance's attributes."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self._again: Any = None

    def column(self, field: Field) -> Column:
        return _DerivedColumn(field)

    def reproduces(self, name: str, path: str) -> bool:
        batch = self._batch
        given = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch) if field.init}
        if self._again is None:
            self._again = construct(type(batch), given, path)
        if not hasattr(self._again, name):
            return False
        if first_difference(getattr(batch, name, None), getattr(self._again, name)) is None:
            return True
        declared = batch.__dataclass_fields__.get(name)
        is_default = declared is not None and getattr(self._again, name) is declared.default
        changed = [key for key, value in given.items() if first_difference(value, getattr(self._again, key))]
        if changed and not is_default:
            problem = (
                f"cannot be worked out again, since __post_init__ changes {changed[0]} each time it runs"
            )
            raise ContractError(problem, path=path, fix=_FIX)
        return False


class _DerivedColumn(SharedColumn):
    def _is_derived(self) -> bool:
        """Decided only when an operation needs it, so that a mere check constructs nothing."""
        name, parent = str(self.field.key), self.field.parent
        if self.values[self.live[0]] is RECOMPUTE:
            return True
        markers = [parent.opened[shard].markers.get(name) for shard in sorted([*self.live, *self.lacking()])]
        if name[0] != "_" and not all(
            isinstance(m, Derived) and m.reproduces(name, self.path) for m in markers
        ):
            return False
        self.values[:] = [RECOMPUTE] * len(self.values)
        return True

    def compare(self) -> None:
        if self.live and not self._is_derived():
            super().compare()

    def take(self, selection: Selection, plan: Plan) -> Pending:
        plan.once(self, self._is_derived)
        return super().take(selection, plan)

    def describe(self) -> tuple[Any, Marker | None]:
        return (None, Shared()) if self._is_derived() else super().describe()
