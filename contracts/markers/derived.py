"""Derived: an attribute outside a dataclass's `__init__`, such as a size, that `__post_init__` may work out.

It counts as derived only where constructing the batch again gives the value that it has. Otherwise somebody
assigned it, and it is shared. A private one that construction leaves unset is a cache, and starts afresh.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
import io
import pickle
import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..equality import first_difference
from ..errors import ContractError
from ..values import is_lazy
from .column import Column, Field, Pending
from .marker import Marker
from .shared import Shared, SharedColumn

if TYPE_CHECKING:
    from ..batch.plan import Plan, Selection

_FIX = "give it a marker, such as Shared() or Reduced(how), or make it a property"


class _Stale(enum.Enum):
    RECOMPUTE = enum.auto()


RECOMPUTE = _Stale.RECOMPUTE


def may_be_cache(cls: Any, name: str) -> bool:
    return name[0] == "_" and name not in cls.__dataclass_fields__


def recompute(cls: Any, values: Mapping[str, Any], names: list[str], rows: int) -> dict[str, Any]:
    """The derived attributes of a batch of these values."""
    if not hasattr(cls, "__post_init__"):
        return {}
    try:
        fresh = _construct(cls, values, names[0])
    except ContractError:
        if rows:
            raise
        return dict.fromkeys(names)  # the largest of no rows, say
    return {name: getattr(fresh, name) for name in names if hasattr(fresh, name)}


def _construct(cls: Any, values: Mapping[str, Any], path: str) -> Any:
    """Run the constructor on copies, since `__post_init__` may change what it is given."""
    try:
        return cls(
            **_copied({field.name: values[field.name] for field in dataclasses.fields(cls) if field.init})
        )
    except Exception as cause:
        problem = f"cannot be worked out again, since constructing {cls.__name__} fails"
        raise ContractError(problem, path=path, found=f"{type(cause).__name__}: {cause}", fix=_FIX) from cause


def _copied(value: Any) -> Any:
    """A deep copy. `copy.deepcopy` would refuse a tensor with a history, and might fetch a reference."""
    kept: list[Any] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if isinstance(item, torch.Tensor):
                kept.append(item.clone())
            elif isinstance(item, (type, types.FunctionType, types.ModuleType)) or is_lazy(item):
                kept.append(item)
            else:
                return None
            return len(kept) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return kept[index]

    stream = io.BytesIO()
    Writer(stream).dump(value)
    stream.seek(0)
    copy = Reader(stream).load()
    kept.clear()  # the classes above outlive this call
    return copy


class Derived(Shared):
    """The default marker of one instance's attributes."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self._again: Any = None

    def column(self, field: Field) -> Column:
        return _DerivedColumn(field)

    def reproduces(self, name: str, path: str) -> bool:
        batch, cls = self._batch, type(self._batch)
        if not hasattr(cls, "__post_init__"):
            return True
        given = {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch) if field.init}
        if self._again is None:
            self._again = _construct(cls, given, path)
        fresh = getattr(self._again, name, None)
        if fresh is None and may_be_cache(cls, name):
            return True
        if hasattr(self._again, name) and first_difference(getattr(batch, name, None), fresh) is None:
            return True
        if fresh is None or fresh is getattr(cls.__dataclass_fields__.get(name), "default", None):
            return False
        # It was assigned later, unless our construction differed from the first one.
        if len(inspect.signature(cls.__post_init__).parameters) > 1:
            reason = "the InitVar arguments are not known"
        elif changed := [
            key for key, value in given.items() if first_difference(value, getattr(self._again, key))
        ]:
            reason = f"__post_init__ changes {changed[0]} each time it runs"
        else:
            return False
        raise ContractError(f"cannot be worked out again, since {reason}", path=path, fix=_FIX)


class _DerivedColumn(SharedColumn):
    def settle(self, rows: Sequence[int]) -> None:
        # None, too, may be what was derived.
        self.rows = rows
        present = [shard for shard, batch in enumerate(self.field.parent.batches) if batch is not None]
        self.live = [shard for shard in present if rows[shard]] or present

    def _is_derived(self) -> bool:
        """Decided only when an operation needs it, so that a mere check constructs nothing."""
        name, opened = str(self.field.key), self.field.parent.opened
        if self.values[self.live[0]] is RECOMPUTE:
            return True
        markers = [opened[shard].markers.get(name) for shard in self.live if self.rows[shard]]
        # A shard that lacks the attribute has no marker for it, which only a cache may.
        is_cache = may_be_cache(type(self.field.parent.first), name)
        if not all(m.reproduces(name, self.path) if isinstance(m, Derived) else is_cache for m in markers):
            return False
        self.values[:] = [RECOMPUTE] * len(self.values)
        return True

    def compare(self) -> None:
        if not self._is_derived():
            super().compare()

    def take(self, selection: Selection, plan: Plan) -> Pending:
        plan.once(self, self._is_derived)
        return super().take(selection, plan)

    def describe(self) -> tuple[Any, Marker | None]:
        return (None, Shared()) if self._is_derived() else super().describe()
