"""The value rules of a GRPO batch, against the same asserts written in torch. `--device cuda` for a GPU."""

import argparse
from collections.abc import Iterator
from typing import Annotated, TypedDict

import torch
from harness import Result, race, speedup
from jaxtyping import Float, Int
from torch import Tensor

from batchpact.contracts import Close, ContractError, Finite, Groups, Mask, Positions, Within, checked

VOCABULARY, GROUP = 151_936, 8


class Experience(TypedDict):
    uid: Annotated[list[str], Groups(GROUP)]
    input_ids: Annotated[Int[Tensor, "b t"], Within(0, VOCABULARY - 1)]
    attention_mask: Annotated[Int[Tensor, "b t"], Mask("right")]
    loss_mask: Annotated[Int[Tensor, "b t"], Mask(within="attention_mask", nonempty="batch")]
    position_ids: Annotated[Int[Tensor, "b t"], Positions("attention_mask")]
    log_probs: Annotated[Float[Tensor, "b t"], Finite(), Within(high=0, where="loss_mask")]
    rollout_log_probs: Annotated[Float[Tensor, "b t"], Close("log_probs", atol=0.1, where="loss_mask")]


@checked(mode="raise")
def with_rules(batch: Experience) -> None:
    pass


def with_asserts(batch: Experience) -> None:
    groups = [batch["uid"][start : start + GROUP] for start in range(0, len(batch["uid"]), GROUP)]
    assert all(group.count(group[0]) == GROUP for group in groups)
    assert len({group[0] for group in groups}) == len(groups)
    tokens, attention, loss = batch["input_ids"], batch["attention_mask"], batch["loss_mask"]
    assert ((tokens >= 0) & (tokens < VOCABULARY)).all()
    assert ((attention == 0) | (attention == 1)).all()
    assert (attention[:, 1:] <= attention[:, :-1]).all()
    assert ((loss == 0) | (loss == 1)).all()
    assert (loss <= attention).all()
    assert loss.any()
    assert ((batch["position_ids"] == attention.cumsum(1) - 1) | (attention == 0)).all()
    assert batch["log_probs"].isfinite().all()
    assert ((batch["log_probs"] <= 0) | (loss == 0)).all()
    gaps = (batch["rollout_log_probs"] - batch["log_probs"]).abs() * loss
    assert (gaps.sum(1) <= 0.1 * loss.sum(1)).all()


def experience(rows: int, tokens: int, device: str) -> Experience:
    torch.manual_seed(0)
    with torch.device(device):
        columns, lengths = torch.arange(tokens), torch.randint(tokens // 2, tokens + 1, (rows, 1))
        attention, log_probs = (columns < lengths).long(), -torch.rand(rows, tokens) * 5
        return {
            "uid": [f"prompt {row // GROUP}" for row in range(rows)],
            "input_ids": torch.randint(VOCABULARY, (rows, tokens)),
            "attention_mask": attention,
            "loss_mask": attention * (columns >= tokens // 4),
            "position_ids": (attention.cumsum(1) - 1).clamp(min=0),
            "log_probs": log_probs,
            "rollout_log_probs": log_probs + 0.01 * torch.randn(rows, tokens),
        }


def require_same_verdicts(batch: Experience) -> None:
    """Both refuse a fault in each field, so neither is fast for looking away."""
    for name, value in batch.items():
        spoiled = {**batch, name: value[::-1][1:] + ["stray"] if name == "uid" else value + VOCABULARY}  # noqa: RUF005
        for check, error in ((with_rules, ContractError), (with_asserts, AssertionError)):
            try:
                check(spoiled)
            except error:
                continue
            raise RuntimeError(f"{check.__name__} missed a fault in {name}")


def run(device: str = "cpu") -> Iterator[Result]:
    synchronize = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
    for rows, tokens, target in ((256, 2048, 3), (16, 256, None)):
        batch = experience(rows, tokens, device)
        require_same_verdicts(batch)
        times = race(
            {"ours": lambda b=batch: with_rules(b), "theirs": lambda b=batch: with_asserts(b)},
            synchronize=synchronize,
        )
        work = f"Value rules of a GRPO batch, {rows} × {tokens}, {device}"  # noqa: RUF001
        yield speedup(work, "the same asserts in torch", **times, at_least=target)


if __name__ == "__main__":
    from run import table_row

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    for result in run(parser.parse_args().device):
        print(table_row(result))
