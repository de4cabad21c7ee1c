"""Merge, shuffle and split verl's own batches, on the GPU if there is one, and compare with verl's code."""

import numpy as np
import torch
from tensordict import TensorDict
from verl import DataProto
from verl.utils import tensordict_utils

from batchpact.contracts import ContractError, Ragged, concat, ragged, select, split

WORKERS, ROWS, WIDTH = 4, 64, 4096


def rollout(worker: int, device: torch.device) -> DataProto:
    """One worker's padded output. It is large enough for the kernels to serve it."""
    lengths = torch.randint(WIDTH // 4, WIDTH, (ROWS, 1), device=device)
    return DataProto.from_dict(
        tensors={
            "input_ids": torch.randint(50_000, (ROWS, WIDTH), device=device),
            "attention_mask": (torch.arange(WIDTH, device=device) < lengths).long(),
            "log_probs": -torch.rand(ROWS, WIDTH, device=device),
        },
        non_tensors={"uid": np.array([f"w{worker}-{row}" for row in range(ROWS)], dtype=object)},
        meta_info={"temperature": 1.0},
    )


def without_padding(data: DataProto) -> TensorDict:
    """The form in which verl hands a batch to its training workers."""
    mask = data.batch["attention_mask"]
    positions = (mask.cumsum(1) - 1)[:, None].expand(-1, 4, -1)
    per_row = {
        "input_ids": ragged.from_padded(data.batch["input_ids"], mask, dim=1),
        "position_ids": ragged.from_padded(positions, mask, dim=2),
        "uid": data.non_tensor_batch["uid"].tolist(),
    }
    return tensordict_utils.get_tensordict(per_row, data.meta_info)


def contents(batch: DataProto | TensorDict) -> list[object]:
    if isinstance(batch, DataProto):
        tensors, others = batch.batch.values(), [batch.non_tensor_batch["uid"].tolist(), batch.meta_info]
    else:
        jagged = [batch[key] for key in ("input_ids", "position_ids")]
        tensors = [part for tensor in jagged for part in (tensor.values(), tensor.offsets())]
        others = [batch.get("uid").tolist(), batch["temperature"]]
    return [*(tensor.cpu().numpy().tobytes() for tensor in tensors), *others]


def compare(step: str, ours: list, theirs: list) -> None:
    if list(map(contents, ours)) != list(map(contents, theirs)):
        raise SystemExit(f"{step}: the result differs from verl's")
    print(f"    {step:<28}{len(ours)} x {len(ours[0])} rows, the same as verl's")


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    shards, order = [rollout(worker, device) for worker in range(WORKERS)], torch.randperm(WORKERS * ROWS)

    print(f"\nverl's DataProto, on {device}")
    merged = concat(shards)
    compare("concat", [merged], [DataProto.concat(shards)])
    shuffled = select(merged, order)
    compare("select", [shuffled], [merged.select_idxs(order)])
    compare("split, as views", split(shuffled, 8, copy=False), shuffled.chunk(8))

    print("verl's TensorDict, with jagged and non-tensor fields")
    unpadded, fields = list(map(without_padding, shards)), {"position_ids": Ragged(2)}
    merged = concat(unpadded, fields=fields)
    compare("concat", [merged], [tensordict_utils.concat_tensordict(unpadded)])
    shuffled = select(merged, order, fields=fields)
    compare("select", [shuffled], [tensordict_utils.index_select_tensor_dict(merged, order)])
    compare("split", split(shuffled, 8, fields=fields), tensordict_utils.chunk_tensordict(shuffled, 8))

    shards[2].batch["log_probs"] = shards[2].batch["log_probs"].bfloat16()
    print(f"One worker sends bfloat16, which verl makes {DataProto.concat(shards).batch['log_probs'].dtype}")
    try:
        concat(shards)
    except ContractError as error:
        print(f"    ContractError: {error.path}: {error.problem}")


if __name__ == "__main__":
    main()
