"""Merge the rollouts of two workers: first with each fault that a plain concat lets through, then healthy."""

import dataclasses
import textwrap
from collections.abc import Callable
from typing import Annotated

import torch
from jaxtyping import Float, Int
from torch import Tensor

from batchpact.contracts import ContractError, Ragged, Reduced, RowIds, Shared, checked, concat, ragged


@dataclasses.dataclass
class Sampling:
    sde_indices: list[int]


@dataclasses.dataclass
class Rollout:
    ids: Annotated[list[str], RowIds()]
    reward: Float[Tensor, " b"] | None
    embeds: Tensor
    position_ids: Annotated[Int[Tensor, "b 4 seq"], Ragged(2)]
    images: list[str | None] | None
    sampling: Annotated[Sampling, Shared()]
    seconds: Annotated[float, Reduced("max")]


@checked
def advantages(batch: Rollout, values: Float[Tensor, " b"]) -> Float[Tensor, " b"]:
    return batch.reward - values


def positions(*lengths: int) -> list[Tensor]:
    return [torch.arange(length).expand(4, length) for length in lengths]


def roll_out(worker: int, **faults: object) -> Rollout:
    healthy = Rollout(
        ids=[f"worker{worker}-{row}" for row in range(2)],
        reward=torch.tensor([0.0, 1.0]),
        embeds=torch.zeros(2, 16),
        position_ids=ragged.pack(positions(3, 5 + worker), dim=2),
        images=["cat.png", None] if worker == 0 else [None, None],
        sampling=Sampling([0, 1]),
        seconds=1.5 + worker,
    )
    return dataclasses.replace(healthy, **faults)


def show_refusal(title: str, call: Callable[[], object]) -> None:
    try:
        call()
    except ContractError as error:
        print(f"{title}\n{textwrap.indent(f'ContractError: {error}', '    ')}\n")
    else:
        raise SystemExit(f"not caught: {title}")


def main() -> None:
    guessed = torch.nested.as_nested_tensor(positions(8, 8), layout=torch.jagged)
    retagged = guessed.clone()
    retagged._ragged_idx = 2
    faults = {
        "A shared value differs": {"sampling": Sampling([0, 2])},
        "One worker has no rewards": {"reward": None},
        "A text-only worker sends None for its images": {"images": None},
        "Guidance doubled the rows": {"embeds": torch.zeros(4, 16)},
        "One worker's embeddings have another dtype": {"embeds": torch.zeros(2, 16, dtype=torch.bfloat16)},
        "A row id is used twice": {"ids": ["worker0-0", "worker1-1"]},
        "torch guessed the ragged axis": {"position_ids": guessed},
        "A blind _ragged_idx write hid that": {"position_ids": retagged},
    }
    for title, fault in faults.items():
        show_refusal(title, lambda fault=fault: concat([roll_out(0), roll_out(1, **fault)]))

    mended = ragged.repack(retagged, dim=2, row_shape=(4, None))
    batch = concat([roll_out(0), roll_out(1, position_ids=mended)])
    show_refusal("Values that would broadcast silently", lambda: advantages(batch, torch.zeros(1)))

    print("The healthy merge, with the retagged tensor mended by ragged.repack")
    print(f"    ids:          {batch.ids}")
    print(f"    position_ids: {[tuple(row.shape) for row in batch.position_ids.unbind()]}")
    print(f"    images:       {batch.images}")
    print(f"    seconds:      {batch.seconds}")
    print(f"    advantages:   {advantages(batch, torch.full((4,), 0.5)).tolist()}")


if __name__ == "__main__":
    main()
