"""Close: two fields that differ little in each row."""

from __future__ import annotations

from torch import Tensor

from ...triton_kernels.rules import Kind
from ..base.errors import ContractError
from .claim import Claim, show_number


class CloseClaim(Claim):
    def prepare(self) -> None:
        self.read(self.find(self.rule.where), self.find(self.rule.to))
        self.ask(Kind.CLOSE, high=self.rule.atol)

    def explain(self, row: int) -> ContractError:
        values, kept, others = self.rows_at(row)
        gaps, to, atol = _gaps(values, others, kept), self.rule.to, self.rule.atol
        mean = float(gaps.sum() / kept.sum())
        token, line = divmod(int(gaps.argmax()), values.shape[2])
        ours, theirs = (show_number(each[0, token, line]) for each in (values, others))
        problem = f"is {ours}, but {theirs} in {to}, and the row's mean gap is {mean:.4g}"
        fix, both = None, kept[:, 1:] & kept[:, :-1]
        late = _gaps(values[:, 1:], others[:, :-1], both).sum() / both.sum()
        early = _gaps(values[:, :-1], others[:, 1:], both).sum() / both.sum()
        if late <= atol or early <= atol:
            problem += "; a shift by one token would mend it"
            order = "later" if late <= atol and not early < late else "earlier"
            fix = f"its entries stand one token {order} than those of {to}"
        expected = f"a mean gap of at most {atol:g} in each row"
        return self.row_error(
            row, self.grid.position(token, line), problem, expected=expected, found=mean, fix=fix
        )


def _gaps(values: Tensor, others: Tensor, kept: Tensor) -> Tensor:
    values, others = values.double(), others.double()
    # Equal infinities are no gap.
    return (values - others).abs().where(kept & (values != others), 0)
