"""Have the device check and measure the rows to be moved, and wait once for its report.

A survey only ever accepts. It returns None for a fault, and leaves it to the caller to say which.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..backend import launching_on
from .runs import Runs
from .segments import require_storage

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Floats are judged by their bits, so that no rounding or flushing to zero can pass a wrong one.
_BITS_OF_ONE = {
    torch.float16: 0x3C00,
    torch.bfloat16: 0x3F80,
    torch.float32: 0x3F80 << 16,
    torch.float64: 0x3FF0 << 48,
}


class Rows(NamedTuple):
    """`number` rows on an axis of `size` entries. Without `lengths`, they must cover it end to end."""

    offsets: Tensor
    lengths: Tensor | None
    number: int
    size: int


class Survey(NamedTuple):
    """One part of the rows. `twin` is the first part with the same lengths, which may be this one."""

    runs: Runs
    shortest: int
    longest: int
    twin: int


def survey(rows: Rows, picks: range | Tensor, parts: int | Tensor = 1) -> list[Survey] | None:
    """Check all the rows, and list those picked. One launch and one wait.

    Args:
        picks: A range within the rows, 1-D integer indices, or one bool for each row.
        parts: How many near-equal parts to make, or int64 numbers of the rows at which the parts stop. More
            than one part needs `picks` to be all the rows, in order.
    """
    from .survey_kernels import REPORT_WORDS, SURVEY_OPTIONS, _survey_kernel

    offsets, lengths, number, size = rows
    wanted = len(picks)
    # Past this, a sum of lengths might wrap and not be seen to.
    if max(number, wanted) * size >= 1 << 63:
        return None
    indices = flags = None
    if isinstance(picks, Tensor):
        listed, picks = _plain(picks), range(wanted)
        indices, flags = (None, listed.view(torch.uint8)) if listed.dtype is torch.bool else (listed, None)
    count, stops = (parts, None) if isinstance(parts, int) else (len(parts), _plain(parts))
    report = offsets.new_empty((count + 1, REPORT_WORDS), dtype=torch.int64)
    table = report.new_empty((2, wanted + count))
    with launching_on(offsets.device):
        _survey_kernel[(count + 1,)](
            *(report, table, _plain(offsets), None if lengths is None else _plain(lengths)),
            *(indices, flags, stops, wanted + count, number, size, count, wanted),
            *(picks.start if wanted else 0, picks.step if wanted > 1 else 1),
            # The kernel reads a huge unsigned index as a negative one.
            -number if indices is not None and indices.dtype.is_signed else 0,
            **SURVEY_OPTIONS,
        )
    *reports, (faults, _, extent, *_) = report.tolist()

    most = torch.iinfo(offsets.dtype).max
    # Rows that lie end to end within the axis, and are as long as it, begin at 0.
    if faults or extent > most or (lengths is None and extent != size):
        return None
    found, first = [], 0
    for part, (faults, taken, total, shortest, longest, twin) in enumerate(reports):
        if faults or total > most:
            return None
        runs = Runs(table[:, first + part :] if part else table, taken, total)
        found.append(Survey(runs, shortest, longest, twin))
        first += taken
    return found if flags is not None or first == wanted else None


def survey_mask(mask: Tensor) -> tuple[Survey, Runs] | None:
    """The rows that a 2-D mask keeps, and its runs, whose starts count through both of its axes.

    Two launches and one wait, and one launch more if a row has a gap.
    """
    from .survey_kernels import MASK_OPTIONS, _list_runs_kernel, _measure_mask_kernel

    one = _BITS_OF_ONE.get(mask.dtype, 0)
    if not one and (mask.is_floating_point() or mask.is_complex()):
        return None
    require_storage(mask)
    number, width = mask.shape
    bits = mask.detach().resolve_neg().view(_INTEGERS[mask.itemsize])
    # A float's sign does not count, since -0.0 is 0.
    layout = (bits, *bits.stride(), width, torch.iinfo(bits.dtype).max if one else -1)
    spans = bits.new_empty((2, 2 * number), dtype=torch.int64)
    with launching_on(mask.device):
        if number:
            _measure_mask_kernel[(number,)](spans, *layout, one, number, **MASK_OPTIONS)
        # The counts of runs are summed as if they were the lengths of as many rows again.
        both = survey(Rows(spans[0], spans[1], 2 * number, number * width), range(2 * number), 2)
        if both is None:
            return None
        rows, counts = both
        if counts.longest <= 1:
            return rows, rows.runs
        table = spans.new_empty((2, counts.runs.total + 1))
        _list_runs_kernel[(number,)](
            table, rows.runs.offsets, counts.runs.offsets, *layout, table.stride(0), **MASK_OPTIONS
        )
    return rows, Runs(table, counts.runs.total, rows.runs.total)


def _plain(tensor: Tensor) -> Tensor:
    require_storage(tensor)
    return tensor.resolve_neg().contiguous()
