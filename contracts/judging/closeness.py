"""Close: two fields that differ little in each row."""

from __future__ import annotations

from torch import Tensor

from ...triton_kernels.rules import Kind
from ..base.errors import ContractError
from .claim import Claim, show_number


class CloseClaim(Claim):
    kind = Kind.CLOSE

    def prepare(self) -> None:
        to = self.frame.find(self.rule.to, self.subject.path, self.rule, prefers_another=True)
        # The lists of a record that is no batch are one sample's tokens.
        is_sample = self.frame.kind == "record" and isinstance(self.subject.value, (list, tuple))
        self.read(self.find(self.rule.where), to, flat_is_one_row=is_sample)
        self.ask(high=self.rule.atol)

    def explain(self, row: int) -> ContractError:
        values, kept, others = self.rows_at(row)
        gaps, to, atol = _gaps(values, others, kept), self.rule.to, self.rule.atol
        mean = float(gaps.sum() / kept.sum())
        token, line = divmod(int(gaps.argmax()), values.shape[2])
        ours, theirs = (show_number(each[0, token, line]) for each in (values, others))
        problem = f"is {ours}, but {theirs} in {to}, and the row's mean gap is {mean:.4g}"
        fix = None
        if order := _mending_shift(values, others, kept, atol):
            problem += "; a shift by one token would mend it"
            fix = f"its entries stand one token {order} than those of {to}"
        elif self.grid.has_rows and self.grid.axis is None and self.frame.kind == "call":
            fix = "each entry counts as a row; if they are one row's tokens, mark it Shared()"
        expected = f"a mean gap of at most {atol:g} in each row"
        return self.row_error(
            row, self.grid.position(token, line), problem, expected=expected, found=mean, fix=fix
        )


def _mending_shift(values: Tensor, others: Tensor, kept: Tensor, atol: float) -> str | None:
    """Whether the values stand one token "later" or "earlier" than the others."""
    both, head, tail = kept[:, 1:] & kept[:, :-1], slice(-1), slice(1, None)

    def mean_gap(ours: slice, theirs: slice) -> float:
        return float(_gaps(values[:, ours], others[:, theirs], both).sum() / both.sum())

    # A shift also leaves out one entry. Where that alone closes the gap, the fault is in that entry.
    shifts = [
        (gap, order)
        for order, ours, theirs in (("later", tail, head), ("earlier", head, tail))
        if (gap := mean_gap(ours, theirs)) <= atol and not mean_gap(ours, ours) <= atol
    ]
    return min(shifts)[1] if shifts else None


def _gaps(values: Tensor, others: Tensor, kept: Tensor) -> Tensor:
    values, others = values.double(), others.double()
    # Equal infinities are no gap.
    return (values - others).abs().where(kept & (values != others), 0)
