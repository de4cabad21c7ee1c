"""Join jagged tensors, and take rows from one. The ragged and the batch operations both end here."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..base.offsets import OffsetTable
from ..base.plan import Output, Plan, then
from ..base.selections import Selection
from .layout import Jagged, build


def join(values: Sequence[Tensor], table: OffsetTable, dim: int, plan: Plan) -> Output:
    """One jagged tensor over all these values, which `table` cuts into rows."""
    return _built(plan.concat(values, dim - 1), [table], dim, plan)


def take(jagged: Jagged, selection: Selection, plan: Plan) -> Output:
    values, table, dim = jagged
    [taken] = selection.within(table).of_tensors([values], plan, dim - 1)
    return _built(taken, selection.of_table(table), dim, plan)


def _built(values: Output, tables: list[OffsetTable], dim: int, plan: Plan) -> Output:
    def wrap(part: Tensor, table: OffsetTable) -> Tensor:
        # To torch, equal lengths are the same size only if they are the same offsets tensor.
        return build(Jagged(part, plan.shared.setdefault((part.device, table.host.tobytes()), table), dim))

    return then(values, lambda parts: list(map(wrap, parts, tables)))
