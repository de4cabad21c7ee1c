"""Positions: 0, 1, 2 along each row."""

from __future__ import annotations

from ...triton_kernels.rules import Kind
from ..base.errors import ContractError
from ..markers import Offsets
from ..ragged import layout
from .claim import Claim, show_number
from .subjects import Cutter, Subject


class PositionsClaim(Claim):
    kind = Kind.POSITIONS

    def prepare(self) -> None:
        of, subject = self.find(self.rule.of), self.frame.cut(self.subject)
        if of and subject.cutter and subject.cutter.path == of.path:
            of = None
        elif of and isinstance(of.layout.role, Offsets):
            if layout.is_jagged(subject.value):
                raise self.error(f"{self.rule!r} names offsets, but is on a jagged tensor", "declaration")
            cutter = Cutter(of.value, of.path, is_offsets=True, is_loose=subject.cutter is None)
            of, self.subject = (
                None,
                Subject(subject.value, subject.path, subject.layout, subject.has_rows, cutter),
            )
        self.read(of, is_sequence=True)
        self.ask()

    def misfit_fix(self) -> str | None:
        return super().misfit_fix() or f"if {self.rule.of} holds offsets, mark it Offsets()"

    def explain(self, row: int) -> ContractError:
        values, kept, _ = self.rows_at(row)
        token, line = self.first_bad_entry(values, kept) or (0, 0)
        entry, expected = values[0, token, line], int(kept[0, :token, line].sum())
        fix = None
        if entry.item() == token:
            fix = f"these positions count the padding; use {self.rule.of}.cumsum(-1) - 1"
        elif self.grid.starts is not None and entry.item() and not token:
            fix = "start again from 0 in each row"
        problem = f"is {show_number(entry)}, but must be {expected}"
        position = self.grid.position(token, line)
        return self.row_error(row, position, problem, expected=expected, found=entry.item(), fix=fix)
