"""A claim: that one value keeps one rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels.rules import Kind, Side, Task, reference
from ..base.errors import ContractError, ErrorKind
from ..ragged.layout import is_jagged
from ..values import show
from .grids import Grid, read
from .numbers import are_numbers, cells_of, farthest, without_none
from .subjects import Frame, Subject


class Claim:
    """The steps are `prepare`, which waits for no device, then `explain` if a row is bad, else `tally`."""

    # Faults are reported in this order, so that a cause comes before what follows from it.
    order: ClassVar[int] = 2
    # What it asks the kernel.
    kind: ClassVar[Kind] = Kind.RANGE

    task: Task | None = None
    device: torch.device
    grid: Grid
    mask: Grid | None = None
    other: Grid | None = None
    # The siblings that it has read.
    named: tuple[Subject | None, ...] = ()
    # The grids whose offsets are still to be checked.
    cut_grids: Sequence[Grid] = ()
    # Integer tensors that `tally` reads on the host.
    fetched: Sequence[Tensor] = ()
    # If the value fits several options of a union: those that have this rule, and all of them.
    options: tuple[frozenset[int], frozenset[int]] | None = None

    def __init__(self, rule: Any, subject: Subject, frame: Frame) -> None:
        self.rule, self.subject, self.frame = rule, subject, frame

    def is_ready(self) -> bool:
        """Whether the axis names that the rule uses are bound by now."""
        return True

    def prepare(self) -> None:
        """`read` the values, and `ask` the kernel."""
        raise NotImplementedError

    def explain(self, row: int) -> ContractError:
        """Word the error for the row that the kernel found. This alone may copy values to the host."""
        raise NotImplementedError

    def tally(self, has_a_one: bool) -> Any:
        """What must be known of this shard to judge the merged batch, or None."""
        return None

    def find(self, name: str | None) -> Subject | None:
        return None if name is None else self.frame.find(name, self.subject.path, self.rule)

    def spare_none(self, number: float) -> None:
        """Read None as this number, which keeps the rule, if the rule says nothing of None."""
        old = self.subject
        # Among sequences, None is an empty row already.
        if self.rule.spares_none and not (
            old.layout.holds_sequences and are_numbers(cells_of(old.value) or ())
        ):
            value = without_none(old.value, number)
            self.subject = Subject(value, old.path, old.layout, old.has_rows, old.cutter)

    def read(
        self,
        mask: Subject | None = None,
        other: Subject | None = None,
        *,
        is_sequence: bool = False,
        flat_is_one_row: bool = False,
    ) -> None:
        """Read the subject, and its siblings along the same axis.

        A sequence has its tokens on the last axis, even if that is the only one. With `flat_is_one_row`,
        so has any value of one axis.
        """
        subject = self.subject
        if (grid := subject.only_grid) is None:
            if subject.layout.is_packed:
                self.frame.cut(subject)
            named = _named_axis(subject, mask) if mask else None
            axis = -1 if named is None and is_sequence else named
            grid = read(subject, axis, is_unordered=not (is_sequence or mask or other))
            if (is_sequence or flat_is_one_row) and grid.axis is None:
                grid = read(subject, axis, as_one_row=True)
            if grid.row_ndim > 1 and subject.cutter is None:
                grid = self._along_siblings(grid, mask, other)
                if mask and named is not None and named % grid.row_ndim != grid.axis:
                    raise self._of_another_axis(mask)
        self.grid, self.named = grid, (mask, other)
        if grid.verify:
            self.cut_grids = [grid]
        if mask:
            self.mask = self._read_beside(mask, may_spread=True)
        if other:
            self.other = self._read_beside(other, may_spread=False)

    def _along_siblings(self, grid: Grid, *siblings: Subject | None) -> Grid:
        """The subject, with its tokens where a sibling of as many axes declares them. Its own word wins."""
        for sibling in filter(None, siblings):
            if sibling.layout.token_axis is not None or is_jagged(sibling.value):
                beside = read(sibling, None, as_one_row=not grid.has_rows)
                grid = read(self.subject, beside.axis) if beside.row_ndim == grid.row_ndim else grid
        return grid

    def _of_another_axis(self, mask: Subject) -> ContractError:
        problem = f"{self.rule!r} cannot apply: {mask.path} is annotated with another axis than the tokens'"
        return self.error(problem, "declaration", fix="give the mask all the axes of the field")

    def _read_beside(self, sibling: Subject, *, may_spread: bool) -> Grid:
        """A mask `may_spread` one entry over a row's tokens, or over a token's further axes."""
        grid = self.grid
        beside = (grid.has_rows and sibling.only_grid) or read(sibling, None, as_one_row=not grid.has_rows)
        if grid.axis is not None and beside.axis != grid.axis and beside.row_ndim == grid.row_ndim:
            beside = read(sibling, grid.axis, as_one_row=not grid.has_rows)
        if beside.verify:
            self.cut_grids = [*self.cut_grids, beside]
        if beside.rows == grid.rows and beside.shape == grid.shape:
            return beside
        if not may_spread and not beside.has_rows and beside.axis is None:
            # One number, such as a Fill, stands for every entry.
            number = beside.values.to(farthest([beside.values, grid.values]), non_blocking=True)
            return Grid(number[0, 0].expand(grid.shape), grid.axis, grid.has_rows, grid.starts, grid.stops)
        (_, tokens, *rest), (_, own_tokens, *own_rest) = beside.shape, grid.shape
        is_cut = grid.starts is not None or beside.starts is not None
        # Rows that are all empty have no shape to compare.
        is_empty = is_cut and not (tokens and own_tokens)
        if not (
            (beside.rows == grid.rows or not beside.has_rows)
            and (is_cut or tokens == own_tokens or (may_spread and tokens == 1))
            and (rest == own_rest or is_empty or (may_spread and set(rest) <= {1}))
        ):
            raise self.error(
                f"{self.rule!r} cannot line {show(self.subject.value)} up with {sibling.path}",
                "shape",
                expected=f"{sibling.path} with the same rows and tokens",
                found=show(sibling.value),
                fix=self.misfit_fix(),
            )
        if is_empty and rest != own_rest:
            zeros = beside.values.new_zeros(len(beside.values), tokens, *own_rest)
            beside = Grid(zeros, beside.axis, beside.has_rows, beside.starts, beside.stops)
        return beside

    def misfit_fix(self) -> str | None:
        is_wide = self.grid.row_ndim > 1 and self.grid.starts is None
        return "give the axis of tokens the same name in both annotations" if is_wide else None

    def ask(self, low: float = 0, high: float = 0, side: Side = Side.ANY, needs_a_one: bool = False) -> None:
        """Have the kernel look for the first bad row of what was read."""
        grid, mask, other = self.grid, self.mask, self.other
        self.device, place = grid.device, grid.place
        self.task = task = Task(self.kind, grid, mask, other, low, high, side, needs_a_one)
        if place is None or (mask and mask.place != place) or (other and other.place != place):
            self.device = device = farthest([each.values for each in (grid, mask, other) if each])
            task.subject = grid.operand(device, grid.rows)
            task.mask = mask.operand(device, grid.rows) if mask else None
            task.other = other.operand(device, grid.rows) if other else None

    def error(self, problem: str, kind: ErrorKind = "value", **details: Any) -> ContractError:
        return ContractError(problem, kind, path=self.subject.path, **details)

    def row_error(self, row: int, position: Sequence[int], problem: str, **details: Any) -> ContractError:
        """`problem` follows the place, as in "row 3, position 7 is nan"."""
        words = [f"row {row}"] if self.grid.has_rows else []
        words += [f"position {position[0] if len(position) == 1 else tuple(position)}"] if position else []
        return self.error(
            f"{', '.join(words)} {problem}".lstrip(), row=row if self.grid.has_rows else None, **details
        )

    def rows_at(self, row: int) -> tuple[Tensor, Tensor, Tensor]:
        """A bad row's values, which of them the mask keeps, and the other field's. Raises if they misfit."""
        values = self.grid.row(row)
        for grid, name in ((self.mask, "its mask"), (self.other, getattr(self.rule, "to", ""))):
            tokens = values.shape[1] if grid is None else grid.row(row).shape[1]
            is_spread = grid is self.mask and grid is not None and grid.starts is None and tokens == 1
            if tokens != values.shape[1] and not is_spread:
                problem = f"has {values.shape[1]} tokens, but {tokens} in {name}"
                error = self.row_error(row, (), problem, expected=tokens, found=values.shape[1])
                error.kind = "shape"
                raise error
        kept = torch.ones_like(values, dtype=torch.bool) if self.mask is None else self.mask.row(row) != 0
        return values, kept.expand_as(values), values if self.other is None else self.other.row(row)

    def first_bad_entry(self, values: Tensor, kept: Tensor) -> tuple[int, int] | None:
        """Its token, and its line: the flat index among that token's further axes."""
        assert self.task is not None
        bad = reference.bad_entries(self.task, values, kept).flatten()
        return divmod(int(bad.byte().argmax()), values.shape[2]) if bad.any() else None


def _named_axis(subject: Subject, mask: Subject) -> int | None:
    """The axis of the subject's rows that is annotated with the name of the mask's tokens."""
    spec, mask_spec = subject.layout.spec, mask.layout.spec
    if not (spec and mask_spec and 0 < len(mask_spec.axes) < len(spec.axes) and subject.cutter is None):
        return None
    names = [axis.value if axis.kind == "named" else None for axis in spec.axes]
    if (name := mask_spec.axes[-1].value) is None or name not in names:
        return None
    index = names.index(name)
    if spec.variadic_at is not None and index >= spec.variadic_at:
        return index - len(names) if index > spec.variadic_at else None
    if not subject.has_rows:
        return index
    row_axis = subject.layout.row_axis % len(names)
    return None if index == row_axis else index - (index > row_axis)


def show_number(entry: Tensor) -> str:
    """With as many digits as tell it from its neighbours."""
    number = entry.item()
    return str(np.float32(number)) if entry.is_floating_point() and entry.itemsize <= 4 else str(number)
