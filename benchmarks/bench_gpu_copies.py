"""The copy kernel on a GPU, beside a device-to-device copy and plain torch. No GPU, no results."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator

import torch
from harness import Result, race, speedup
from torch import Tensor

from batchpact import contracts
from batchpact.contracts import ragged

FIELDS = 12


def require_equal(ours: Tensor, theirs: Tensor) -> None:
    if not torch.equal(ours.values() if ours.is_nested else ours, theirs):
        raise AssertionError("the contenders disagree")


def make_rows(device: str, count: int, shortest: int, longest: int) -> list[Tensor]:
    lengths = torch.randint(shortest, longest + 1, (count,), generator=torch.Generator().manual_seed(0))
    return [torch.randint(1 << 40, (4, length), device=device) for length in lengths.tolist()]


def bandwidth(
    device: str, synchronize: Callable[[], object], count: int = 512, longest: int = 65536
) -> Iterator[Result]:
    """Whole calls, with their checks and planning. The smallest output is about 500 MB."""
    rows, even = make_rows(device, count, 1, longest), make_rows(device, count, longest // 2, longest // 2)
    packed, order = ragged.pack(rows, dim=2), torch.randperm(count).numpy()
    shards, guessed = ragged.split(packed, 8), torch.nested.as_nested_tensor(even, layout=torch.jagged)
    width = max(row.shape[1] for row in rows)
    work = {
        "concat": (lambda: ragged.concat(shards), lambda: torch.cat(rows, 1)),
        "repack": (lambda: ragged.repack(guessed, dim=2), lambda: torch.cat(even, 1)),
        "select": (lambda: ragged.select(packed, order), lambda: torch.cat([rows[row] for row in order], 1)),
        "to_padded": (
            lambda: ragged.to_padded(packed),
            lambda: torch.stack([torch.nn.functional.pad(row, (0, width - row.shape[1])) for row in rows]),
        ),
    }
    for name, (ours, plain) in work.items():
        expected = plain()
        require_equal(ours(), expected)
        # Padding is written but not read, so the copy is cut to move as many bytes in all.
        read = packed.values().numel() if name == "to_padded" else expected.numel()
        source = expected.flatten()[: (read + expected.numel()) // 2]
        target = torch.empty_like(source)
        times = race({"ours": ours, "theirs": lambda s=source, t=target: t.copy_(s)}, synchronize=synchronize)
        label = f"{device}: ragged `{name}` of {expected.nbytes / 1e6:.0f} MB"
        yield speedup(label, "a device-to-device copy", **times, at_least=0.8)


def select_beside_unbind(device: str, synchronize: Callable[[], object]) -> Iterator[Result]:
    packed, order = ragged.pack(make_rows(device, 4096, 1, 256), dim=2), torch.randperm(4096).tolist()

    def rebuild() -> Tensor:
        rows = packed.unbind()
        return torch.nested.as_nested_tensor([rows[row] for row in order], layout=torch.jagged)

    require_equal(ragged.select(packed, order), rebuild().values())
    times = race({"ours": lambda: ragged.select(packed, order), "theirs": rebuild}, synchronize=synchronize)
    yield speedup(f"{device}: ragged `select`, 4096 rows", "unbind and rebuild", **times, at_least=10)


def concat_beside_cat(
    device: str, synchronize: Callable[[], object], count: int, shape: tuple[int, int]
) -> Iterator[Result]:
    shards = [
        {f"f{field}": torch.randn(shape, device=device) for field in range(FIELDS)} for _ in range(count)
    ]
    if importlib.util.find_spec("tensordict"):
        from tensordict import TensorDict

        shards = [TensorDict(shard, batch_size=shape[:1]) for shard in shards]
        against, target, cat = "`torch.cat` of TensorDicts", 1, lambda: torch.cat(shards)
    else:
        against, target = "`torch.cat` of each field, unchecked", None
        cat = lambda: {key: torch.cat([shard[key] for shard in shards]) for key in shards[0]}  # noqa: E731
    merged = contracts.concat(shards)
    for key, expected in cat().items():
        require_equal(merged[key], expected)
    times = race({"ours": lambda: contracts.concat(shards), "theirs": cat}, synchronize=synchronize)
    yield speedup(
        f"{device}: `concat`, {FIELDS} fields, {count} shards of {shape}", against, **times, at_least=target
    )


def run() -> Iterator[Result]:
    if not torch.cuda.is_available():
        return
    yield from bandwidth("cuda", torch.cuda.synchronize)
    yield from select_beside_unbind("cuda", torch.cuda.synchronize)
    for count, shape in (
        (8, (16, 128)),
        (64, (16, 128)),
        (8, (128, 4096)),
        (64, (128, 4096)),
        (8, (1024, 4096)),
    ):
        yield from concat_beside_cat("cuda", torch.cuda.synchronize, count, shape)
