"""Check offsets, indices and masks in Triton, and list the runs that they name.

Each program writes only entries of its own, and reads nothing that its launch writes. So there are no
atomics, no buffer needs clearing, and the result is the same every time. What a program reads from the user's
tensors decides no address before it has been found in range.
"""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs

from __future__ import annotations

import triton
import triton.language as tl

# One program sums a part's lengths, so it takes wide steps. 16 warps of 64 are the most that AMD allows.
SURVEY_OPTIONS = {"BLOCK": 2048, "num_warps": 16, "enable_fp_fusion": False}
MASK_OPTIONS = {"BLOCK": 1024, "num_warps": 4, "enable_fp_fusion": False}
# The words of a program's report.
REPORT_WORDS = 6
_REPORT_WORDS = tl.constexpr(REPORT_WORDS)
_FAULTS, _NUMBER, _TOTAL, _SHORTEST, _LONGEST, _TWIN = map(tl.constexpr, range(REPORT_WORDS))


@triton.jit
def _spans(offsets_ptr, lengths_ptr, row, live):
    """The start and the length of each row, unchecked."""
    start = tl.load(offsets_ptr + row, mask=live, other=0).to(tl.int64)
    if lengths_ptr is None:
        length = tl.load(offsets_ptr + row + 1, mask=live, other=0).to(tl.int64) - start
    else:
        length = tl.load(lengths_ptr + row, mask=live, other=0).to(tl.int64)
    return start, length


@triton.jit
def _check_rows(report_ptr, offsets_ptr, lengths_ptr, rows, size, BLOCK: tl.constexpr):
    faults = tl.zeros([BLOCK], tl.int32)
    totals = tl.zeros([BLOCK], tl.int64)
    done = rows * 0
    while done < rows:
        row = done + tl.arange(0, BLOCK)
        start, length = _spans(offsets_ptr, lengths_ptr, row, row < rows)
        faults |= ((start < 0) | (start > size) | (length < 0) | (length > size - start)).to(tl.int32)
        totals += length
        done += BLOCK
    tl.store(report_ptr + _FAULTS, tl.max(faults, 0).to(tl.int64))
    tl.store(report_ptr + _TOTAL, tl.sum(totals, 0))


@triton.jit
def _bounds(stops_ptr, part, parts, picks):
    """A part's first pick and its number of picks, which is -1 if it does not lie among the picks."""
    if stops_ptr is None:
        size, larger = picks // parts, picks % parts
        first = part * size + tl.minimum(part, larger)
        stop = first + size + (part < larger).to(tl.int64)
    else:
        first = tl.load(stops_ptr + part - 1, mask=part > 0, other=0)
        stop = tl.load(stops_ptr + part)
    return first, tl.where((first >= 0) & (first <= stop) & (stop <= picks), stop - first, -1)


@triton.jit
def _first_twin(offsets_ptr, lengths_ptr, stops_ptr, part, parts, rows, BLOCK: tl.constexpr):
    """The first part whose rows have the lengths of this one's."""
    first, number = _bounds(stops_ptr, part, parts, rows)
    twin = part
    other = part * 0
    while other < twin:
        other_first, other_number = _bounds(stops_ptr, other, parts, rows)
        same = other_number == number
        done = part * 0
        while same & (done < number):
            at = done + tl.arange(0, BLOCK)
            _, ours = _spans(offsets_ptr, lengths_ptr, first + at, at < number)
            _, theirs = _spans(offsets_ptr, lengths_ptr, other_first + at, at < number)
            same = tl.max((ours != theirs).to(tl.int32), 0) == 0
            done += BLOCK
        twin = tl.where(same, other, twin)
        other += 1
    return twin


@triton.jit(do_not_specialize=range(15))
def _survey_kernel(
    report_ptr,
    table_ptr,
    offsets_ptr,
    lengths_ptr,
    indices_ptr,
    flags_ptr,
    stops_ptr,
    table_pitch: tl.int64,
    rows: tl.int64,
    size: tl.int64,
    parts: tl.int64,
    picks: tl.int64,
    first_row: tl.int64,
    step: tl.int64,
    lowest_index: tl.int64,
    BLOCK: tl.constexpr,
):
    """Each of the first `parts` programs lists one part's runs, and one more checks every row.

    Pick `i` is the row `indices[i]`, or else the row `first_row + i * step` where `flags` are absent or set.
    """
    part = tl.program_id(0).to(tl.int64)
    rows, size, parts, picks = rows.to(tl.int64), size.to(tl.int64), parts.to(tl.int64), picks.to(tl.int64)
    report_ptr += part * _REPORT_WORDS
    if part == parts:
        _check_rows(report_ptr, offsets_ptr, lengths_ptr, rows, size, BLOCK)
    else:
        first, wanted = _bounds(stops_ptr, part, parts, picks)
        # Each part has one offset more than it has runs.
        starts_ptr = table_ptr + first + part
        ends_ptr = starts_ptr + table_pitch + 1
        faults = tl.zeros([BLOCK], tl.int32) + (wanted < 0).to(tl.int32)
        shortest, longest = tl.zeros([BLOCK], tl.int64) + size, tl.zeros([BLOCK], tl.int64)
        done, number, total = part * 0, part * 0, part * 0
        while done < wanted:
            place = done + tl.arange(0, BLOCK)
            live = place < wanted
            if indices_ptr is None:
                row = first_row + (first + place) * step
            else:
                index = tl.load(indices_ptr + first + place, mask=live, other=0).to(tl.int64)
                outside = live & ((index < lowest_index) | (index >= rows))
                faults |= outside.to(tl.int32)
                live = live & ~outside
                row = tl.where(index < 0, index + rows, index)
            if flags_ptr is not None:
                live = tl.load(flags_ptr + row, mask=live, other=0) != 0
                place = number + tl.cumsum(live.to(tl.int32), 0) - 1
            start, length = _spans(offsets_ptr, lengths_ptr, row, live)
            tl.store(starts_ptr + place, start, mask=live)
            tl.store(ends_ptr + place, total + tl.cumsum(length, 0), mask=live)
            shortest, longest = (
                tl.minimum(shortest, tl.where(live, length, size)),
                tl.maximum(longest, length),
            )
            number += tl.sum(live.to(tl.int32), 0)
            total += tl.sum(length, 0)
            done += BLOCK
        tl.store(ends_ptr - 1, part * 0, mask=wanted >= 0)
        tl.store(report_ptr + _FAULTS, tl.max(faults, 0).to(tl.int64))
        tl.store(report_ptr + _NUMBER, number)
        tl.store(report_ptr + _TOTAL, total)
        tl.store(report_ptr + _SHORTEST, tl.minimum(tl.min(shortest, 0), total))
        tl.store(report_ptr + _LONGEST, tl.max(longest, 0))
        tl.store(
            report_ptr + _TWIN, _first_twin(offsets_ptr, lengths_ptr, stops_ptr, part, parts, picks, BLOCK)
        )


@triton.jit
def _read_mask(row_ptr, column, stride, width, magnitude):
    """The mask's bits, which entries it keeps, and which of those begin a run."""
    bits = tl.load(row_ptr + column * stride, mask=column < width, other=0)
    before = tl.load(row_ptr + (column - 1) * stride, mask=(column > 0) & (column < width), other=0)
    magnitude = magnitude.to(tl.int64).to(bits.dtype)
    kept = (bits & magnitude) != 0
    return bits, kept, kept & ((before & magnitude) == 0)


@triton.jit(do_not_specialize=range(8))
def _measure_mask_kernel(
    spans_ptr,
    mask_ptr,
    row_stride: tl.int64,
    stride: tl.int64,
    width: tl.int64,
    magnitude: tl.int64,
    one: tl.int64,
    rows: tl.int64,
    BLOCK: tl.constexpr,
):
    """Write four lines of `rows` entries: where each row's first run starts, zeros, its length, and its runs.

    Entries are read as integers, of which only the `magnitude` bits count. Unless `one` is 0, a row that
    keeps any other value than `one` gets the length -1.
    """
    row, rows, width = tl.program_id(0).to(tl.int64), rows.to(tl.int64), width.to(tl.int64)
    lengths, runs, faults = (
        tl.zeros([BLOCK], tl.int32),
        tl.zeros([BLOCK], tl.int32),
        tl.zeros([BLOCK], tl.int32),
    )
    first = tl.zeros([BLOCK], tl.int64) + width
    done = row * 0
    while done < width:
        column = done + tl.arange(0, BLOCK)
        bits, kept, begins = _read_mask(mask_ptr + row * row_stride, column, stride, width, magnitude)
        lengths += kept.to(tl.int32)
        runs += begins.to(tl.int32)
        faults |= (kept & (bits != one.to(tl.int64).to(bits.dtype))).to(tl.int32)
        first = tl.minimum(first, tl.where(kept, column, width))
        done += BLOCK
    is_sound = (one == 0) | (tl.max(faults, 0) == 0)
    tl.store(spans_ptr + row, row * width + tl.min(first, 0))
    tl.store(spans_ptr + rows + row, row * 0)
    tl.store(spans_ptr + 2 * rows + row, tl.where(is_sound, tl.sum(lengths.to(tl.int64), 0), -1))
    tl.store(spans_ptr + 3 * rows + row, tl.sum(runs.to(tl.int64), 0))


@triton.jit(do_not_specialize=range(9))
def _list_runs_kernel(
    table_ptr,
    row_offsets_ptr,
    run_offsets_ptr,
    mask_ptr,
    row_stride: tl.int64,
    stride: tl.int64,
    width: tl.int64,
    magnitude: tl.int64,
    table_pitch: tl.int64,
    BLOCK: tl.constexpr,
):
    """List each run of a mask with gaps, given how many entries and runs come before each row."""
    row, width = tl.program_id(0).to(tl.int64), width.to(tl.int64)
    offset, run = tl.load(row_offsets_ptr + row), tl.load(run_offsets_ptr + row)
    done = row * 0
    while done < width:
        column = done + tl.arange(0, BLOCK)
        _, kept, begins = _read_mask(mask_ptr + row * row_stride, column, stride, width, magnitude)
        place = run + tl.cumsum(begins.to(tl.int32), 0) - 1
        tl.store(table_ptr + place, row * width + column, mask=begins)
        tl.store(table_ptr + table_pitch + place, offset + tl.cumsum(kept.to(tl.int32), 0) - 1, mask=begins)
        offset += tl.sum(kept.to(tl.int32), 0)
        run += tl.sum(begins.to(tl.int32), 0)
        done += BLOCK
    tl.store(table_ptr + table_pitch + run, offset, mask=row == tl.num_programs(0) - 1)
