"""A healthy GRPO batch, and its value rules."""

from typing import Annotated, TypedDict

import torch
from jaxtyping import Float, Int
from torch import Tensor

from batchpact.contracts import Close, Finite, Groups, Mask, Positions, Within


class Experience(TypedDict):
    uid: Annotated[list[str], Groups(2)]
    input_ids: Annotated[Int[Tensor, "b t"], Within(0, 49)]
    attention_mask: Annotated[Int[Tensor, "b t"], Mask("left")]
    loss_mask: Annotated[Int[Tensor, "b t"], Mask(within="attention_mask", nonempty="row")]
    position_ids: Annotated[Int[Tensor, "b t"], Positions("attention_mask")]
    log_probs: Annotated[Float[Tensor, "b t"], Finite(), Within(high=0, where="loss_mask")]
    rollout_log_probs: Annotated[Float[Tensor, "b t"], Close("log_probs", atol=0.1, where="loss_mask")]
    reward: Annotated[Float[Tensor, " b"], Finite()]


def experience(uid="aabb"):
    """Row r has r % 3 tokens of padding, of 8, and its last four tokens count in the loss."""
    rows, generator = len(uid), torch.Generator(torch.get_default_device()).manual_seed(0)
    attention = (torch.arange(8) >= torch.arange(rows)[:, None] % 3).long()
    log_probs = -1.0 - (torch.arange(8) % 3).expand(rows, 8) - torch.rand(rows, 8, generator=generator)
    return {
        "uid": list(uid),
        "input_ids": torch.randint(50, (rows, 8), generator=generator),
        "attention_mask": attention,
        "loss_mask": (torch.arange(8) >= 4).long().repeat(rows, 1),
        "position_ids": (attention.cumsum(1) - 1).clamp(min=0),
        "log_probs": log_probs,
        "rollout_log_probs": log_probs + 0.01,
        "reward": torch.rand(rows, generator=generator),
    }
