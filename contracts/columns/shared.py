"""Shared: the same in every shard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..base.errors import ContractError, Sentence
from ..base.plan import Output, Plan
from ..base.selections import Selection
from ..containers.kinds import ATOM
from ..markers import Marker, Shared
from ..ragged import layout
from ..values import MAX_DEPTH, show
from ..values.digests import SNAPSHOT_ERRORS, snapshot
from ..values.equality import TooDeepError, comparable, first_difference, plainly_equal
from .column import Column, Shards, is_empty_list


class SharedColumn(Column):
    per_row = False

    def settle(self, at: Shards) -> Sequence[int]:
        # A zero-row shard may lack the value, but may not contradict it.
        present, values = self.present(at), at.values[self.index]
        return [shard for shard in present if at.rows[shard] or not is_empty_list(values[shard])] or present

    def compare(self, at: Shards) -> None:
        values = at.values[self.index]
        if not (
            (self.kind is ATOM and values.count(values[0]) == len(values))
            or not at.live[self.index]
            or plainly_equal(values)
            or _equal_on_their_device(values)
        ):
            self._require_equal(at)

    def _require_equal(self, at: Shards) -> None:
        values, live = at.values[self.index], at.live[self.index]
        first = next((shard for shard in live if at.rows[shard]), live[0])
        for shard in sorted([*live, *self.lacking(at)]):
            try:
                difference = first_difference(values[first], values[shard])
            except TooDeepError:
                raise self.error(f"nests more than {MAX_DEPTH} levels deep", "container", shard) from None
            if difference:
                facts = {"left": repr(difference.left), "right": repr(difference.right)}
                raise ContractError(
                    Sentence("{left} != {right} (shared, but {both} differ)", (first, shard), facts),
                    "shared",
                    path=self.path + difference.path,
                    shard=shard,
                    expected=difference.left,
                    found=difference.right,
                    fix="if it may vary, make it per-row or mark it Reduced(how)",
                )

    def join(self, at: Shards, plan: Plan) -> Output:
        return [at.values[self.index][at.live[self.index][0]]]

    def take(self, at: Shards, selection: Selection, plan: Plan) -> Output:
        return [at.values[self.index][0]] * len(selection.sizes)

    def describe(self, at: Shards) -> tuple[Any, Marker | None]:
        value = at.values[self.index][0]
        try:
            return snapshot(value), Shared()
        except TooDeepError:
            raise self.error(f"nests more than {MAX_DEPTH} levels deep", "container", None) from None
        except SNAPSHOT_ERRORS as cause:
            problem = f"{show(value)} cannot be compared across processes: {cause}"
            raise self.error(problem, "shared", None, fix="leave it out of the batch") from cause


def _equal_on_their_device(values: Sequence[Any]) -> bool:
    """One wait for a GPU, however many shards there are. False proves nothing."""
    first = values[0]
    if type(first) is not torch.Tensor or first.is_cpu or first.is_meta or first.is_quantized:
        return False
    tensors = {id(value): value for value in values}.values()
    if len(tensors) < 3 or not all(type(t) is torch.Tensor and layout.is_dense(t) for t in tensors):
        return False
    if len({(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors}) > 1:
        return False
    together = torch.stack([comparable(tensor.detach()) for tensor in tensors])
    return torch.equal(together[1:], together[:-1])


class TracksColumn(SharedColumn):
    """The recipe opens whatever is a mapping or a list, so only other values get here."""

    is_checked = True

    def check(self, at: Shards, shard: int) -> None:
        found = show(at.values[self.index][shard])
        raise self.error("Tracks() needs a mapping or list of batches", "container", shard, found=found)
