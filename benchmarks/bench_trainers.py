"""The checked operations on verl's and TRL's own batches, against those trainers' unchecked code."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from harness import Result, race, speedup
from tensordict import TensorDict
from trl.trainer.utils import shuffle_sequence_dict, split_tensor_dict
from verl import DataProto
from verl.utils import tensordict_utils

from batchpact.contracts import concat, select, split

TOKENS = ("prompts", "responses", "input_ids", "attention_mask", "position_ids", "response_mask")
SCORES = (
    "old_log_probs",
    "ref_log_prob",
    "token_level_scores",
    "token_level_rewards",
    "advantages",
    "returns",
)


def data_proto(rows: int, width: int, **meta_info: object) -> DataProto:
    """What verl's PPO trainer holds before the update."""
    tensors = {name: torch.randint(1000, (rows, width)) for name in TOKENS}
    tensors |= {name: torch.rand(rows, width) for name in SCORES}
    columns = {
        "uid": np.array([f"prompt {row // 4}" for row in range(rows)], dtype=object),
        "data_source": np.array(["gsm8k"] * rows),
        "reward_model": np.array([{"ground_truth": str(row)} for row in range(rows)]),
        "num_turns": np.full(rows, 2),
    }
    return DataProto(
        TensorDict(tensors, [rows]), columns, {"temperature": 1.0, "eos_token_id": [1, 2], **meta_info}
    )


def jagged_tensordict(rows: int, seed: int) -> TensorDict:
    """What a verl worker gets once the padding is removed."""
    lengths = np.random.default_rng(seed).integers(16, 128, rows).tolist()
    nest = tensordict_utils.nested_tensor_from_tensor_list
    per_row = {
        "input_ids": nest([torch.randint(1000, (n,)) for n in lengths]),
        "loss_mask": nest([torch.randint(2, (n,)) for n in lengths]),
        "position_ids": nest([torch.arange(n).repeat(4, 1) for n in lengths], ragged_idx=2),
        "advantages": torch.rand(rows, 64),
        "uid": [f"{seed}/{row}" for row in range(rows)],
        "data_source": ["gsm8k"] * rows,
    }
    return tensordict_utils.get_tensordict(per_row, {"temperature": 1.0, "pad_token_id": 0})


def grpo_batch(rows: int, prompt: int, completion: int) -> dict[str, Any]:
    """What TRL's GRPOTrainer makes of one generation."""
    return {
        "prompt_ids": torch.randint(1000, (rows, prompt)),
        "prompt_mask": torch.randint(2, (rows, prompt)),
        "completion_ids": torch.randint(1000, (rows, completion)),
        "completion_mask": torch.randint(2, (rows, completion)),
        "advantages": torch.rand(rows),
        "num_items_in_batch": torch.tensor(rows * completion),
        "old_per_token_logps": torch.rand(rows, completion),
        "ref_per_token_logps": torch.rand(rows, completion),
    }


def contents(value: Any) -> Any:
    if isinstance(value, DataProto):
        return [contents(part) for part in (value.batch, value.non_tensor_batch, value.meta_info)]
    if isinstance(value, (dict, TensorDict)):
        return {key: contents(item) for key, item in value.items()}
    if isinstance(value, list):
        return [contents(item) for item in value]
    if isinstance(value, torch.Tensor):
        return [row.numpy().tobytes() for row in value.unbind()] if value.ndim else value.item()
    return value.tolist() if hasattr(value, "tolist") else value


def against(
    work: str, peer: str, ours: Callable[[], Any], theirs: Callable[[], Any], target: float | None = 1
) -> Result:
    results = []
    for call in (ours, theirs):
        torch.manual_seed(0)
        results.append(contents(call()))
    assert results[0] == results[1], work
    return speedup(work, f"`{peer}`", **race({"ours": ours, "theirs": theirs}, rounds=31), at_least=target)


def joining(count: int, rows: int, width: int, *, metrics: bool = False, target: float | None = 1) -> Result:
    reports = [
        {"metrics": {"seconds": 0.5 * n, "tokens": n, "turns": 2}} if metrics else {} for n in range(count)
    ]
    shards = [data_proto(rows, width, **report) for report in reports]
    work = f"`concat` of {count} DataProtos of {rows, width}" + (", with `metrics`" if metrics else "")
    return against(work, "DataProto.concat", lambda: concat(shards), lambda: DataProto.concat(shards), target)


def selecting(rows: int, width: int) -> Result:
    data, order = data_proto(rows, width), torch.randperm(rows)
    work = f"`select` on a DataProto of {rows, width}"
    return against(work, "select_idxs", lambda: select(data, order), lambda: data.select_idxs(order))


def splitting(rows: int, width: int, parts: int) -> Result:
    data = data_proto(rows, width)
    work = f"`split(copy=False)` of a DataProto of {rows, width} in {parts}"
    return against(work, "chunk", lambda: split(data, parts, copy=False), lambda: data.chunk(parts))


def joining_jagged(count: int, rows: int) -> Result:
    shards = [jagged_tensordict(rows, seed) for seed in range(count)]
    work = f"`concat` of {count} TensorDicts of {rows} rows, with jagged and non-tensor fields"
    theirs = tensordict_utils.concat_tensordict
    return against(work, "concat_tensordict", lambda: concat(shards), lambda: theirs(shards), 3)


def on_trl(rows: int, prompt: int, completion: int, parts: int) -> Iterator[Result]:
    batch, name = grpo_batch(rows, prompt, completion), f"a GRPO batch of {rows, completion}"
    yield against(
        f"`select` on {name}",
        "shuffle_sequence_dict",
        lambda: select(batch, torch.randperm(rows)),
        lambda: shuffle_sequence_dict(batch),
    )
    yield against(
        f"`split(copy=False)` of {name} in {parts}",
        "split_tensor_dict",
        lambda: split(batch, parts, copy=False),
        lambda: split_tensor_dict(batch, parts),
    )


def run() -> Iterator[Result]:
    yield joining(8, 16, 128)
    yield joining(8, 16, 128, metrics=True)
    yield joining(64, 16, 128)
    yield joining(8, 128, 4096, target=None)
    yield selecting(16, 128)
    yield selecting(128, 128)
    yield splitting(16, 128, 2)
    yield splitting(128, 128, 8)
    yield splitting(512, 4096, 8)
    yield joining_jagged(8, 16)
    yield joining_jagged(8, 128)
    yield from on_trl(32, 64, 128, 4)
    yield from on_trl(64, 128, 256, 8)
