"""Moving and hashing rows on a GPU, each public call beside its peer. No GPU, no results."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from harness import Result, race, speedup
from torch import Tensor

from batchpact.contracts import concat, fingerprint, ragged, select, split

SHARDS = 8
BATCH_DTYPES = [torch.float32] * 7 + [torch.int64] * 4 + [torch.bool]
A_COPY = "a device-to-device copy"


def contents(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value.values(), value.offsets()] if value.is_nested else [value]
    parts = value if isinstance(value, list) else [value[key] for key in sorted(value.keys())]
    return [tensor for part in parts for tensor in contents(part)]


def require_equal(ours: Any, theirs: Any) -> None:
    if not all(torch.equal(a, b) for a, b in zip(contents(ours), contents(theirs), strict=True)):
        raise AssertionError("the contenders disagree")


def jagged(rows: list[Tensor]) -> Tensor:
    """Rows of the shape (4, length), joined by plain torch."""
    offsets = torch.tensor([0, *itertools.accumulate(row.shape[1] for row in rows)], device=rows[0].device)
    return torch.nested.nested_tensor_from_jagged(torch.cat(rows, 1), offsets, jagged_dim=2)


class Bench:
    def __init__(self, device: str, **timing: Any) -> None:
        self.device = device
        self.timing = timing | {"synchronize": torch.get_device_module(device).synchronize}

    def noise(self, *shape: int, dtype: torch.dtype) -> Tensor:
        high = 2 if dtype is torch.bool else 200
        return torch.randint(high, shape, dtype=torch.uint8, device=self.device).to(dtype)

    def beside(
        self, work: str, peer: str, ours: Callable[[], Any], theirs: Callable[[], Any], target: float | None
    ) -> Result:
        require_equal(ours(), theirs())
        return speedup(work, peer, **race({"ours": ours, "theirs": theirs}, **self.timing), at_least=target)

    def beside_a_copy(self, work: str, ours: Callable[[], Any], traffic: int, target: float) -> Result:
        """`traffic` is the bytes that the call must read and write. The copy moves as many."""
        source, out = torch.zeros(2, traffic // 32 * 16, dtype=torch.uint8, device=self.device)
        times = race({"ours": ours, "theirs": lambda: out.copy_(source)}, **self.timing)
        return speedup(work, A_COPY, **times, at_least=target)

    def ragged_bandwidth(
        self, size: int, dtype: torch.dtype, *, is_odd: bool, count: int
    ) -> Iterator[Result]:
        """About `size` bytes of rows, whose lengths are all odd or all multiples of 16."""
        mean = size // (count * 4 * dtype.itemsize * 16) + 1
        lengths = (16 * torch.randint(mean // 2, mean * 3 // 2 + 2, (count,)) + 16 + is_odd).tolist()
        rows = [self.noise(4, length, dtype=dtype) for length in lengths]
        even = list(self.noise(count, 4, 16 * mean + is_odd, dtype=dtype))
        packed, order, width = jagged(rows), torch.randperm(count, device=self.device), max(lengths)
        shards, guessed = (
            ragged.split(packed, SHARDS),
            torch.nested.as_nested_tensor(even, layout=torch.jagged),
        )
        work = {
            "concat": (lambda: ragged.concat(shards), lambda: packed),
            "repack": (lambda: ragged.repack(guessed, dim=2), lambda: jagged(even)),
            "select": (
                lambda: ragged.select(packed, order),
                lambda: jagged([rows[i] for i in order.tolist()]),
            ),
            "to_padded": (
                lambda: ragged.to_padded(packed),
                lambda: torch.stack([torch.nn.functional.pad(r, (0, width - r.shape[1])) for r in rows]),
            ),
        }
        for name, (ours, plain) in work.items():
            require_equal(ours(), expected := plain())
            written = contents(expected)[0].nbytes
            # Padding is written but not read.
            read = packed.values().nbytes if name == "to_padded" else written
            label = f"ragged `{name}` of {written / 1e6:.0f} MB, {describe_rows(dtype, is_odd=is_odd)}"
            yield self.beside_a_copy(label, ours, read + written, 0.85)

    def dense_bandwidth(self, size: int, dtype: torch.dtype, *, is_odd: bool, count: int) -> Iterator[Result]:
        width = size // (count * dtype.itemsize * 16) * 16 + 16 + is_odd
        batch, order = {"x": self.noise(count, width, dtype=dtype)}, torch.randperm(count, device=self.device)
        shards, size = split(batch, SHARDS), batch["x"].nbytes
        require_equal(concat(shards), batch)
        require_equal(select(batch, order), batch["x"][order])
        if fingerprint(batch) != fingerprint({"x": batch["x"].cpu()}):
            raise AssertionError("the device and the CPU hash differently")
        label = f"of {size / 1e6:.0f} MB, {describe_rows(dtype, is_odd=is_odd)}"
        yield self.beside_a_copy(f"`concat` {label}", lambda: concat(shards), 2 * size, 0.85)
        yield self.beside_a_copy(f"`select` {label}", lambda: select(batch, order), 2 * size, 0.85)
        yield self.beside_a_copy(f"`fingerprint` {label}", lambda: fingerprint(batch), 2 * size, 0.5)

    def row_by_row(self, count: int, longest: int) -> Iterator[Result]:
        """The peers take a tensor apart into rows and join those again, as verl does."""
        lengths = torch.randint(1, longest + 1, (count, 1), device=self.device)
        padded = self.noise(count, 4, longest, dtype=torch.int64)
        mask = (torch.arange(longest, device=self.device) < lengths).long()
        packed, order = ragged.from_padded(padded, mask, dim=2), torch.randperm(count).tolist()

        def selected() -> Tensor:
            rows = packed.unbind()
            return jagged([rows[row] for row in order])

        def parts() -> list[Tensor]:
            rows, size = list(packed.unbind()), count // SHARDS
            return [jagged(rows[start : start + size]) for start in range(0, count, size)]

        def unpadded() -> Tensor:
            return jagged([row[:, kept.bool()] for row, kept in zip(padded, mask, strict=True)])

        for name, ours, theirs in [
            ("select", lambda: ragged.select(packed, order), selected),
            ("split", lambda: ragged.split(packed, SHARDS), parts),
            ("from_padded", lambda: ragged.from_padded(padded, mask, dim=2), unpadded),
        ]:
            work = f"ragged `{name}`, {count} rows of (4, ≤{longest})"
            yield self.beside(work, "row by row, as verl does it", ours, theirs, 10)

    def whole_batches(self, count: int, shape: tuple[int, int]) -> Iterator[Result]:
        from tensordict import TensorDict  # here, so that the other races run without it

        fields = list(enumerate(BATCH_DTYPES))
        shards = [
            TensorDict({f"f{n}": self.noise(*shape, dtype=dtype) for n, dtype in fields}, shape[:1])
            for _ in range(count)
        ]
        whole, label = torch.cat(shards), f"{len(fields)} fields"
        work = f"`concat`, {label}: {count} shards of {shape}"
        yield self.beside(work, "TensorDict", lambda: concat(shards), lambda: torch.cat(shards), 1)
        for home in dict.fromkeys(["cpu", self.device]):
            order = torch.randperm(len(whole), device=home)
            work = f"`select`, {label} of {len(whole), shape[1]}, indices on {home}"
            yield self.beside(
                work, "TensorDict", lambda o=order: select(whole, o), lambda o=order: whole[o], 1
            )

    def results(
        self, sizes: list[int], rows: int, many_rows: int, batches: list[tuple[int, tuple[int, int]]]
    ) -> Iterator[Result]:
        torch.manual_seed(0)
        kinds = [(torch.bfloat16, False), (torch.int64, True), (torch.bfloat16, True), (torch.uint8, True)]
        for size, (dtype, is_odd) in itertools.product(sizes, kinds):
            yield from self.ragged_bandwidth(size, dtype, is_odd=is_odd, count=rows)
            yield from self.dense_bandwidth(size, dtype, is_odd=is_odd, count=rows)
        yield from self.row_by_row(many_rows, 256)
        for count, shape in batches:
            yield from self.whole_batches(count, shape)


def describe_rows(dtype: torch.dtype, *, is_odd: bool) -> str:
    return f"{'odd' if is_odd else 'aligned'} rows of {str(dtype).removeprefix('torch.')}"


def run() -> Iterator[Result]:
    if torch.cuda.is_available():
        batches = [(8, (16, 128)), (64, (16, 128)), (8, (128, 4096)), (64, (128, 4096)), (8, (1024, 4096))]
        yield from Bench("cuda").results([256 << 20, 1 << 30], 512, 4096, batches)
