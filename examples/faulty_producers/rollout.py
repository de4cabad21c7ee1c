"""A rollout worker with a fault for each rule. Try `batchpact check` and `batchpact fix --diff` here."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from tensordict import TensorDict


@dataclass
class Conditions:
    prompts: list
    images: list | None


def unpad_positions(positions, masks):
    rows = [row[:, mask] for row, mask in zip(positions, masks, strict=True)]
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def restore_axis(batch: TensorDict):
    batch["position_ids"]._ragged_idx = 2


def condition(samples):
    prompts = [sample.prompt for sample in samples]
    images = [sample.image for sample in samples]
    return Conditions(prompts=prompts, images=images if any(images) else None)


def score(samples):
    batch = {"rewards": [sample.reward for sample in samples]}
    if samples[0].critique is not None:
        batch["critiques"] = [sample.critique for sample in samples]
    return batch


def collate(rows):
    columns = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            columns[key].append(value)
    return dict(columns)
