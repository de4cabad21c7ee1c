"""Holds: a test of the user's own."""

from __future__ import annotations

import torch

from ..base.errors import ContractError, call_theirs
from ..markers import Offsets
from ..ragged.layout import is_dense
from ..values import leading_size, show
from .claim import Claim
from .grids import read
from .numbers import NotNumbersError, cells_of, require_memory
from .subjects import Subject


class HoldsClaim(Claim):
    order = 3

    def prepare(self) -> None:
        rule, path = self.rule, self.subject.path
        if is_dense(self.subject.value):
            require_memory(self.subject.value)
        with torch.no_grad():
            name = f"the test of {rule.says!r}"
            verdict = call_theirs(name, "value", path, rule.test, self.subject.value, self.frame.batch)
        try:
            grid = read(Subject(verdict, path, has_rows=self.subject.has_rows), None, is_unordered=True)
        except NotNumbersError:
            grid = None
        if grid is None or _is_mixed(verdict) or not (grid.dtype is torch.bool or not grid.values.numel()):
            expected = "True or False, for the whole value or for each row"
            raise self.error(f"{name} gave no verdict", "declaration", expected=expected, found=show(verdict))
        self.grid, self.cut_grids = grid, [grid] if grid.verify else ()
        self.ask(low=1, high=1)

    def explain(self, row: int) -> ContractError:
        self._require_a_verdict_for_each_row()
        values, kept, _ = self.rows_at(row)
        position = self.grid.position(*self.first_bad_entry(values, kept) or (0, 0))
        return self.row_error(row, position, f"breaks the rule: {self.rule.says}", expected=self.rule.says)

    def tally(self, has_a_one: bool) -> None:
        self._require_a_verdict_for_each_row()

    def _require_a_verdict_for_each_row(self) -> None:
        if self.grid.has_rows and (rows := self._rows()) not in (None, self.grid.rows):
            problem = f"the test of {self.rule.says!r} gave {self.grid.rows} verdicts for {rows} rows"
            raise self.error(problem, "declaration", expected=rows, found=self.grid.rows)

    def _rows(self) -> int | None:
        if (rows := self.frame.rows()) is not None:
            return rows
        value, role = self.subject.value, self.subject.layout.role
        if cutter := self.frame.cut(self.subject).cutter:
            return len(cutter.value) - cutter.is_offsets
        if row_axis := self.subject.layout.row_axis:
            return int(value.shape[row_axis])
        return len(value) - 1 if isinstance(role, Offsets) else leading_size(value)


def _is_mixed(verdict: object) -> bool:
    """True for `[True, []]`, as `row and row[-1] == 1` gives it. An empty list of verdicts would pass."""
    cells = cells_of(verdict) or ()
    return len({leading_size(cell) is None for cell in cells if cell is not None}) > 1
