"""A column: what is done with one field, across all shards. A single batch is the case of one shard.

Columns are part of a recipe, and so hold no value. Their methods find the values in `at`.
"""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import torch

from ...triton_kernels.copies import Ints
from ..base.errors import ContractError, ErrorKind, Sentence
from ..base.plan import Output, Plan
from ..base.selections import Picks, Selection
from ..containers.kinds import LIST, NOTHING, TENSOR, Kind, tensor_len
from ..hints.shapes import ArraySpec
from ..markers import Fill, Marker
from ..markers.rows import WideningRows
from ..markers.value_rules import ValueRule
from ..ragged import layout
from ..values import leading_size, show
from .filling import fill_like
from .traits import Outline, Traits, compare_traits


@dataclasses.dataclass(frozen=True, slots=True)
class Field:
    """All that a structure and the declarations say about one field."""

    index: int
    key: Hashable
    path: str
    # Its one kind, if that and the dtype are the same in all shards.
    kind: Kind | None
    kinds: tuple[Kind, ...]
    marker: Any
    fill: Fill | None = None
    spec: ArraySpec | None = None
    # Whether it is annotated as a list or as an array. None where it is neither.
    is_list: bool | None = None
    # Whether a class's own concat will join it.
    joins_itself: bool = False
    rules: tuple[ValueRule, ...] = ()
    # Whether it is annotated as a list with a sequence for each row.
    holds_sequences: bool = False


class Leniency(Protocol):
    ids_may_repeat: bool
    dense_may_be_ragged: bool


class Shards:
    """One container in every shard, for the length of a call. `values` and `live` go by a field's index."""

    # None where a shard lacks the container, or the field.
    batches: Sequence[Any]
    values: list[Any]
    # Of each field that has a plain tensor or array in every shard, the lengths of those as they were given.
    lengths: list[Any]
    rows: Sequence[int]
    # The shards whose values make up the result.
    live: list[Sequence[int]]
    # What a column worked out in one step for the next.
    notes: dict[Hashable, Any]
    rules: Leniency
    # The values as they were given, of the fields that a form has changed.
    given: dict[int, Sequence[Any]]
    # The ragged fields whose value in each shard is one row, with no axis for the rows, as collate has them.
    lone_rows: Container[Any] = ()
    # Whether the shards' rows are kept apart, as in a buffer, and padded only when some are drawn.
    is_padded_later = False
    # What the shards have to say to the rules about a whole batch, by path and rule.
    tallies: Mapping[tuple[str, ValueRule], Mapping[Any, Any]] = types.MappingProxyType({})


class Column:
    """A per-row field. The steps are `counts`, `settle`, `check`, `compare`, then `join` or `take`."""

    per_row = True
    sets_row_count: ClassVar[bool] = False
    # The recipe skips `check` and `device_offsets` where these are false.
    is_checked = reads_offsets = False

    def __init__(self, field: Field) -> None:
        self.field = field
        self.index = field.index
        self.path = field.path
        self.kind = field.kind
        self.is_counted = self.per_row and field.kinds != (NOTHING,)
        # Whether `settle` has work to do even where all shards have rows, and agree on them.
        self.has_gaps = NOTHING in field.kinds

    def link(self, siblings: Mapping[Any, Column]) -> None:
        """Find the other fields that this one depends on. `siblings` has them by name."""

    def error(self, problem: str | Sentence, kind: ErrorKind, shard: int | None, **details: Any) -> Exception:
        return ContractError(problem, kind, path=self.path, shard=shard, **details)

    def may_be_absent(self, at: Shards) -> bool:
        # A class that joins itself would never see the fill.
        return self.field.fill is not None and not self.field.joins_itself

    def live_values(self, at: Shards) -> Sequence[Any]:
        values, live = at.values[self.index], at.live[self.index]
        return values if len(live) == len(values) else [values[shard] for shard in live]

    def first_live(self, at: Shards) -> Any:
        return at.values[self.index][at.live[self.index][0]]

    def counts(self, at: Shards) -> list[Any]:
        """The row count that each shard's value claims. An empty list claims none: it may mean absent."""
        values = at.values[self.index]
        sizes: list[Any]
        if self.kind in (TENSOR, LIST) and all(
            sizes := list(map(len if self.kind is LIST else tensor_len, values))
        ):
            return sizes
        sizes = [leading_size(value) for value in values]
        for shard, (value, size) in enumerate(zip(values, sizes, strict=True)):
            if size is None and value is not None:
                raise self.error(
                    "has no rows, but is declared or found per-row",
                    "rows",
                    shard,
                    expected="a tensor, array or list with one entry per row",
                    found=show(value),
                    fix="emit one entry per row in every shard, or mark the field Shared()",
                )
        return [None if is_empty_list(value) else size for value, size in zip(values, sizes, strict=True)]

    def settle(self, at: Shards) -> Sequence[int]:
        """The live shards. Those of zero rows matter only if all are such, to keep the schema."""
        present = self.present(at)
        if not any(at.rows):
            return present[:1]
        return [s for s in present if at.rows[s] and not is_empty_list(at.values[self.index][s])]

    def present(self, at: Shards) -> list[int]:
        return [shard for shard, value in enumerate(at.values[self.index]) if value is not None]

    def device_offsets(self, at: Shards) -> list[torch.Tensor]:
        """The integer tensors that `check` will read, so that one transfer can bring them all."""
        return []

    def check(self, at: Shards, shard: int) -> None:
        """Raise if one shard's value is unsound in itself."""

    def array(self, at: Shards, shard: int) -> tuple[Any, Sequence[Any]] | None:
        """The dtype and shape that an annotation is held against, or None if the value has none."""
        value = at.values[self.index][shard]
        if (shape := layout.shape_of(value)) is None:
            return None
        axis = self.field.marker.row_axis % (len(shape) or 1)
        return value.dtype, (*shape[1 : axis + 1], shape[0], *shape[axis + 1 :]) if axis else shape

    def traits(self, at: Shards, shard: int) -> Traits:
        """What must be the same in every shard."""
        raise NotImplementedError

    def variants(self, at: Shards) -> Sequence[int]:
        """Live shards among which every set of traits occurs. The fewer, the faster `compare` is."""
        return at.live[self.index]

    def compare(self, at: Shards) -> None:
        """Raise if the shards cannot be joined, and fill those that may lack the field."""
        live, lacking = at.live[self.index], self.lacking(at)
        if lacking and not self.may_be_absent(at):
            raise absence_error(self.path, live[0], self.first_live(at), lacking[0], at.rows)
        if variants := self.variants(at):
            compare_traits(self.path, ((shard, self.traits(at, shard)) for shard in variants))
        if lacking and self.per_row and self.field.fill:
            values = at.values[self.index] = list(at.values[self.index])
            for shard in lacking:
                values[shard] = self.filled(at, shard, self.field.fill)
            at.live[self.index], at.notes[self, "filled"] = sorted([*live, *lacking]), True
            for shard in lacking:
                self.check(at, shard)

    def gains_values(self, at: Shards) -> bool:
        """Whether the join has values that no shard has. `compare` must have run."""
        return (self, "filled") in at.notes

    def lacking(self, at: Shards) -> list[int]:
        """The shards that have rows but not this field, which another has."""
        live = at.live[self.index]
        if len(live) in (0, len(at.rows)):
            return []
        return sorted({shard for shard, count in enumerate(at.rows) if count}.difference(live))

    def filled(self, at: Shards, shard: int, fill: Fill) -> Any:
        """The value for a shard that lacks the field."""
        return fill_like(fill, self.first_live(at), at.rows[shard], self.path, shard)

    def absent(self, at: Shards, rows: int) -> Any:
        """The result where no shard has the field."""
        return None

    def join(self, at: Shards, plan: Plan) -> Output:
        """All live shards' rows, in order."""
        raise NotImplementedError

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        """Some rows of the one shard."""
        raise NotImplementedError

    def amends(self, at: Shards, selection: Selection, part: int) -> bool:
        """Whether `take` makes more of this part than a class's own `select` would."""
        return False

    def store(self, at: Shards, capacity: int) -> Store:
        """Room in a replay buffer for rows like the one shard's."""
        raise NotImplementedError

    def describe(self, at: Shards) -> tuple[Any, Marker | None]:
        """What stands for the one shard's value in a Signature, and the marker to read that with."""
        text = show(at.values[self.index][0])
        return Outline(text, self.traits(at, 0), self.per_row, self.may_be_absent(at)), None


class Store:
    """One field's rows in a replay buffer. `ring` has an entry for each slot; `kind` is in the stored format.

    It takes new rows in two steps, so that every field can refuse them before any is changed: `cut` copies
    the first shard of a column, and `put` can't fail, and may be repeated.
    """

    kind = "rows"

    def __init__(self, column: Any, at: Shards, capacity: int) -> None:
        self.column = column
        self.model = at.values[column.index][0]
        self.ring = self.allocate(capacity)

    def allocate(self, capacity: int) -> Any:
        return np.empty(capacity, dtype=object)

    def is_outgrown(self, rows: Any) -> bool:
        """Whether these rows, which join with the model, need a store of objects or of cells to hold them."""
        if not (isinstance(rows, np.ndarray) and isinstance(self.column.field.marker, WideningRows)):
            return False
        is_reshaped = self.model.ndim > 1 and rows.shape[1:] != self.model.shape[1:]
        return is_reshaped or bool(rows.dtype == object and self.model.dtype != object)

    def cut(self, at: Shards, column: Any, slots: Ints) -> Any:
        raise NotImplementedError

    def put(self, slots: slice, rows: Any) -> None:
        self.ring[slots] = rows

    def get(self, picks: Picks, plan: Plan) -> Output:
        raise NotImplementedError

    def groups(self, start: int, stop: int) -> list[Hashable] | None:
        """A label for each of these rows, if joining rows with different labels would change them."""
        return None


def is_empty_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not value


def absence_error(path: str, holder: int, value: Any, shard: int, rows: Sequence[int]) -> ContractError:
    return ContractError(
        Sentence(
            "absent in {0}, which has {n} rows, but present in {1}", (shard, holder), {"n": rows[shard]}
        ),
        "absent",
        path=path,
        shard=shard,
        expected=value.text if isinstance(value, Outline) else show(value),
        found="a missing key, None or an empty list",
        fix="emit it in every shard (a per-row list may hold None), or opt in with Fill(value)",
    )
