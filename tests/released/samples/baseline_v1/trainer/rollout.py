"""Faults that baseline.json excuses."""

import torch


def unpad_positions(positions, masks):
    rows = [row[:, mask] for row, mask in zip(positions, masks, strict=True)]
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def restore_axis(batch):
    batch["position_ids"]._ragged_idx = 2  # twice, so the baseline has it twice
    batch["position_ids"]._ragged_idx = 2


class Worker:
    def score(self, samples):
        batch = {"rewards": [sample.reward for sample in samples]}
        if samples[0].critique is not None:
            batch["critiques"] = [sample.critique for sample in samples]
        return batch


def collate(rows):
    keys = rows[0].keys()
    return {key: [row[key] for row in rows] for key in keys}
