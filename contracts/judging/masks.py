"""Mask: zeros and ones, in the right places."""

from __future__ import annotations

from collections.abc import Mapping

from ...triton_kernels.rules import Kind, Side
from ..base.errors import ContractError
from .claim import Claim, show_number

_SIDES = {None: Side.ANY, "right": Side.RIGHT, "left": Side.LEFT, "both": Side.BOTH}
_PATTERNS = {"right": "ones, then zeros", "left": "zeros, then ones", "both": "one run of ones"}


class MaskClaim(Claim):
    order, kind = 0, Kind.MASK

    def prepare(self) -> None:
        side, needs_a_one = self.rule.side, self.rule.nonempty == "row"
        # Only a batch or a marker can say that each entry is a row, which would leave no room for a 0.
        is_one_row = needs_a_one and self.frame.kind != "batch" and self.subject.layout.role is None
        self.spare_none(0)
        self.read(self.find(self.rule.within), is_sequence=side is not None, flat_is_one_row=is_one_row)
        self.ask(side=_SIDES[side], needs_a_one=needs_a_one)

    def explain(self, row: int) -> ContractError:
        values, kept, _ = self.rows_at(row)
        if (bad := self.first_bad_entry(values, kept)) is None:
            fix = "a mean over this row divides by zero; if that is allowed for, use nonempty='batch'"
            problem = "is all 0, from position 0 on" if values.numel() > 1 else "has no 1"
            return self.row_error(row, (), problem, expected="a 1 in every row", found=0, fix=fix)
        entry, side = values[0, bad[0], bad[1]], self.rule.side
        if entry.item() not in (0, 1):
            problem, expected = "but a mask holds only 0 and 1", "0 or 1"
        elif entry.item() and not kept[0, bad[0], bad[1]]:
            problem, expected = f"but {self.rule.within} is 0 there", f"0 wherever {self.rule.within} is 0"
        else:
            padding = "outside the ones" if side == "both" else f"on the {side}"
            problem = f"after a {int(not entry.item())}, but the padding must lie {padding}"
            expected = _PATTERNS[side]
        problem = f"is {show_number(entry)}, {problem}"
        return self.row_error(row, self.grid.position(*bad), problem, expected=expected, found=entry.item())

    def tally(self, has_a_one: bool) -> bool | None:
        return has_a_one if self.rule.nonempty == "batch" and self.grid.rows else None


def require_a_one(path: str, shards: Mapping[int | None, bool]) -> None:
    if not any(shards.values()):
        fix = "a mean over these tokens divides by zero"
        problem = "is all 0, in every row of the batch"
        raise ContractError(problem, "value", path=path, expected="a 1 in some row", found=0, fix=fix)
