"""Finite and Within: every entry lies in a range."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import numpy as np
import torch

from ...triton_kernels.rules import bounds_in
from ..base.errors import ContractError
from ..hints.shapes import Expression
from ..values import show
from .claim import Claim, show_number
from .numbers import cells_of

_expression = functools.lru_cache(maxsize=1024)(Expression)


class _RangeClaim(Claim):
    order = 1
    low: float = -sys.float_info.max
    high: float = sys.float_info.max

    def prepare(self) -> None:
        self.spare_none(min(max(0, self.low), self.high))
        self.read(self.find(self.rule.where))
        low, high = bounds_in(self.grid.dtype, self.low, self.high)
        self.ask(low, high)

    def wanted(self) -> str:
        raise NotImplementedError

    def explain(self, row: int) -> ContractError:
        values, kept, _ = self.rows_at(row)
        token, line = self.first_bad_entry(values, kept) or (0, 0)
        entry, position = values[0, token, line], self.grid.position(token, line)
        is_none = self._cell(row, position) is None
        where = f" where {self.rule.where} is not 0" if self.rule.where else ""
        return self.row_error(
            row,
            position,
            f"is {'None' if is_none else show_number(entry)}, but must be {self.wanted()}",
            expected=self.wanted() + where,
            found="None" if is_none else entry.item(),
        )

    def _cell(self, row: int, position: tuple[int, ...]) -> Any:
        """The entry as a list holds it, where None is not yet NaN."""
        cell = self.subject.value
        for index in (row, *position) if self.grid.has_rows else position:
            cells = cells_of(cell) if self.subject.cutter is None else None
            cell = cells[index] if cells and index < len(cells) else ...
        return cell


class FiniteClaim(_RangeClaim):
    def wanted(self) -> str:
        return "finite"


class WithinClaim(_RangeClaim):
    def is_ready(self) -> bool:
        for bound in (self.rule.low, self.rule.high):
            if isinstance(bound, str) and any(self.frame.size(n) is None for n in _expression(bound).names):
                return False
        return True

    def prepare(self) -> None:
        self.low, self.high = self._bound(self.rule.low, -math.inf), self._bound(self.rule.high, math.inf)
        super().prepare()

    def _bound(self, bound: float | str | None, default: float) -> float:
        if not isinstance(bound, str):
            return default if bound is None else bound
        expression = _expression(bound)
        sizes = {name: self.frame.size(name) for name in expression.names}
        for name in (name for name, size in sizes.items() if size is None):
            problem = f"the bound {bound!r} uses {name}, which no axis here is named"
            raise self.error(problem, "declaration", fix=f"for an argument or a field, write {{{name}}}")
        given = {name: _signed(value) for name, value in self.frame.arguments().items()}
        try:
            number = expression.evaluate(sizes, given)
        except KeyError as cause:
            problem = f"the bound {bound!r} names {cause}, but there is no such field or argument"
            raise self.error(problem, "absent") from None
        except (AttributeError, IndexError, TypeError, ValueError, ArithmeticError, RuntimeError) as cause:
            raise self.error(f"the bound {bound!r} cannot be evaluated: {cause!r}", "declaration") from cause
        if isinstance(number, (torch.Tensor, np.ndarray, np.generic)) and not number.ndim:
            number = number.item()
        if not isinstance(number, (int, float)) or number != number:
            raise self.error(f"the bound {bound!r} is {show(number)}, which is not a number", "declaration")
        return number

    def wanted(self) -> str:
        low, high = (
            f"{given} = {value}" if isinstance(given, str) else str(value)
            for given, value in ((self.rule.low, self.low), (self.rule.high, self.high))
        )
        if self.rule.low is None or self.rule.high is None:
            return f"at most {high}" if self.rule.low is None else f"at least {low}"
        return f"from {low} to {high}"


def _signed(value: Any) -> Any:
    """An unsigned step of 1, less 2, would wrap around."""
    if isinstance(value, torch.Tensor):
        return value if value.dtype is not torch.uint8 or value.ndim else value.long()
    is_unsigned = isinstance(value, (np.generic, np.ndarray)) and not value.ndim and value.dtype.kind == "u"
    return value.astype(np.int64) if is_unsigned and value < 2**63 else value
