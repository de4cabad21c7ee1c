"""The work that `batchpact doctor` gives each device. It is small enough for Triton's interpreter."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..contracts import ragged
from ..contracts.replay import PrioritizedSampler
from ..triton_kernels import copies
from ..triton_kernels.backend import Backend, interpreting
from ..triton_kernels.hashes import Runs, hash_rows
from ..triton_kernels.rules import NO_ROW, Kind, Operand, Side, Task, bounds_in, judge

Trial = Callable[[torch.device], list[Tensor]]

# One dtype for each width of access, and lengths that are aligned, odd, empty and longer than a tile.
DTYPES = (torch.uint8, torch.float16, torch.float32, torch.int64)
LENGTHS = (16, 0, 7, 1031)


def devices() -> Iterator[tuple[torch.device, str]]:
    """Each device, and how to show it."""
    yield torch.device("cpu"), f"cpu ({torch.get_num_threads()} threads)"
    if torch.accelerator.is_available() and (accelerator := torch.accelerator.current_accelerator()):
        for index in range(torch.accelerator.device_count()):
            device = torch.device(accelerator.type, index)
            yield (
                device,
                f"{device} ({torch.cuda.get_device_name(index)})" if device.type == "cuda" else str(device),
            )


def fault(trial: Trial, device: torch.device, backend: Backend) -> str | None:
    """What goes wrong when `backend` runs `trial` on `device`, if anything."""
    try:
        with _forced("torch"):
            expected = trial(torch.device("cpu"))
        with _forced(backend):
            found = [tensor.cpu() for tensor in trial(device)]
    # A driver or a compiler can raise anything, and the other trials should still run.
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    for index, (ours, reference) in enumerate(zip(found, expected, strict=True)):
        if ours.dtype != reference.dtype or not torch.equal(ours, reference):
            return f"output {index} ({reference.dtype}) differs from the reference"
    return None


@contextlib.contextmanager
def _forced(backend: Backend) -> Iterator[None]:
    """Left to choose, a backend hands work this small to torch."""
    before = os.environ.get("BATCHPACT_BACKEND")
    os.environ["BATCHPACT_BACKEND"] = backend
    try:
        yield
    finally:
        if before is None:
            del os.environ["BATCHPACT_BACKEND"]
        else:
            os.environ["BATCHPACT_BACKEND"] = before


def _for_each_dtype(work: Callable[[list[Tensor]], list[Tensor]]) -> Trial:
    def trial(device: torch.device) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        rows = [torch.randint(256, (4, length), generator=generator) for length in LENGTHS]
        return [out for dtype in DTYPES for out in work([row.to(dtype).to(device) for row in rows])]

    return trial


def _concat(rows: list[Tensor]) -> list[Tensor]:
    return copies.run([copies.Concat(rows, 1), copies.ConcatPadded(rows[:3], 1, 9, "left")])


def _select(rows: list[Tensor]) -> list[Tensor]:
    return [ragged.select(ragged.pack(rows, dim=2), [3, 1, 0, 2, 0]).values()]


def _repack(rows: list[Tensor]) -> list[Tensor]:
    guessed = torch.nested.as_nested_tensor([rows[2], rows[3][:, :7]], layout=torch.jagged)  # noqa: BP102
    return [ragged.repack(guessed, dim=2).values()]


def _pad_and_unpad(rows: list[Tensor]) -> list[Tensor]:
    padded = ragged.to_padded(ragged.pack(rows[:3], dim=2), 9)
    return [padded, ragged.from_padded(padded, padded[:, 0] != 9, dim=2).values()]


def _large_select(device: torch.device) -> list[Tensor]:
    """Large enough for the CPU kernel's threads and streaming stores."""
    length = 1001 if interpreting() else 1_000_001
    rows = torch.arange(2 * length).view(2, length).to(device)
    return [ragged.select(ragged.repack(rows, dim=1), [1, 0]).values()]


def _row_hashes(rows: list[Tensor]) -> list[Tensor]:
    """Dense rows of three widths, packed rows that start at odd bytes, and rows padded on either side."""
    jobs = [Runs.dense(row) for row in rows]
    jobs.append(Runs.packed(torch.cat(rows, 1), np.cumsum([0, *LENGTHS]), 1))
    padding = torch.zeros((), dtype=rows[0].dtype)
    padded = torch.nn.functional.pad(rows[2], (3, 5))
    jobs += [Runs.dense(padded, 1, padding, "left"), Runs.dense(padded, 1, padding, "right")]
    return [torch.from_numpy(hashes.view(np.int64)) for hashes in hash_rows(jobs)]


def _value_rules(device: torch.device) -> list[Tensor]:
    """Each kind of rule on dense and packed rows: healthy, and with one entry of the last row changed."""
    width, tasks = 601, []  # longer than a tile
    ones = torch.arange(width) >= torch.tensor([[0], [width - 200]])
    offsets = torch.tensor([0, width, 2 * width], device=device)
    for dtype, is_packed in zip(DTYPES, (False, True, False, True), strict=True):

        def operand(rows: Tensor, dtype: torch.dtype = dtype, is_packed: bool = is_packed) -> Operand:
            values = rows.to(dtype).to(device)[..., None]
            return Operand(values.view(1, -1, 1), offsets[:-1], offsets[1:]) if is_packed else Operand(values)

        mask, counts = operand(ones), (ones.cumsum(1) - 1).clamp(0, 255)
        low, high = bounds_in(dtype, 1, 1)
        for shift in (0, 9):
            fault = torch.zeros(2, width, dtype=torch.int64)
            fault[1, -2] = shift
            subject = operand(ones + fault)
            tasks += [
                Task(Kind.RANGE, subject, mask, low=low, high=high),
                Task(Kind.MASK, subject, mask, side=Side.LEFT, needs_a_one=True),
                Task(Kind.CLOSE, subject, mask, mask, high=0.01),
                Task(Kind.POSITIONS, operand(counts + fault), operand(ones & (ones.cumsum(1) <= 256))),
            ]
    rows, has_a_one = judge(tasks, device)[:, :2].unbind(1)
    return [rows, has_a_one * (rows == NO_ROW)]


def _replay(device: torch.device) -> list[Tensor]:
    sampler = PrioritizedSampler(300, seed=1, device=device)
    sampler.add(200, (torch.arange(200) % 17 / 4).to(device))
    first = sampler.sample(64)
    sampler.add(150)
    sampler.update(first.indices, (torch.arange(64) / 8).to(device), stamps=first.stamps)
    return [*first, *sampler.sample(1100, beta=0.7, shuffle=True), sampler.state_dict()["masses"]]


TRIALS: dict[str, Trial] = {
    "concat": _for_each_dtype(_concat),
    "select": _for_each_dtype(_select),
    "large select": _large_select,
    "repack": _for_each_dtype(_repack),
    "pad and unpad": _for_each_dtype(_pad_and_unpad),
    "row hashes": _for_each_dtype(_row_hashes),
    "value rules": _value_rules,
    "replay": _replay,
}
