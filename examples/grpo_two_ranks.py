"""A few GRPO steps on distilgpt2, on two CPU ranks, with every hand-over of the batch checked.

    pip install 'batchpact[torch]' transformers
    python examples/grpo_two_ranks.py
    python examples/grpo_two_ranks.py --fault stale-policy micro-batches

The model is rewarded for ending its sentence soon. Each --fault spoils one more step, to show where it stops.
"""

import argparse
import copy
import dataclasses
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import torch.distributed as dist
from jaxtyping import Bool, Float, Int
from torch import Tensor

from batchpact.contracts import (
    Close,
    ContractError,
    Finite,
    Groups,
    Positions,
    Ragged,
    Reduced,
    RowIds,
    Rows,
    Within,
    check_moved,
    checked,
    concat,
    ragged,
    select,
    split,
)
from batchpact.contracts.distributed import agree, gather, scatter

PROMPTS = [
    ["After the game we all went", "I think that this film is very"],
    ["Thank you very", "She closed the door and", "Nobody in the village knew what had", "It was late"],
]
SAMPLES_PER_PROMPT = 4
MAX_NEW_TOKENS = 8
MICRO_BATCH_ROWS = 6
VOCABULARY = 50_257
CLIP = 0.2

PerToken = Annotated[Float[Tensor, "b new"], Ragged(1)]


@checked
@dataclasses.dataclass
class Rollout:
    ids: Annotated[list[str], RowIds()]
    prompts: Annotated[list[str], Groups(SAMPLES_PER_PROMPT)]
    input_ids: Annotated[Int[Tensor, "b seq"], Ragged(1), Within(0, VOCABULARY - 1)]
    # GPT-2 has one position a token. A multimodal model would have three or four here.
    position_ids: Annotated[Int[Tensor, "b 1 seq"], Ragged(2), Positions()]
    old_log_probs: Annotated[PerToken, Finite(), Within(high=0)]
    reward: Annotated[Float[Tensor, " b"], Finite()]
    finished: Bool[Tensor, " b"] | None
    policy_version: int
    advantages: Annotated[Float[Tensor, " b"], Finite()] | None = None


@checked
def grpo_loss(
    # One update follows each rollout, so the policy is still the one that sampled.
    log_probs: Annotated[PerToken, Close("old_log_probs", atol=0.01)],
    old_log_probs: PerToken,
    advantages: Float[Tensor, " b"],
) -> Float[Tensor, ""]:
    """The clipped objective, summed over rows. The name `new` holds both tensors to the same row lengths."""
    lengths = ragged.lengths(log_probs)
    ratio = (log_probs.values() - old_log_probs.values()).exp()
    weight = (advantages / lengths).repeat_interleave(lengths)
    return -torch.minimum(ratio * weight, ratio.clamp(1 - CLIP, 1 + CLIP) * weight).sum()


def group_advantages(batch: Rollout) -> Tensor:
    # This reshape is right only because of Groups.
    reward = batch.reward.view(-1, SAMPLES_PER_PROMPT)
    return ((reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-6)).flatten()


def shuffle_groups(batch: Rollout) -> Rollout:
    groups = torch.arange(len(batch.ids)).view(-1, SAMPLES_PER_PROMPT)
    return select(batch, groups[torch.randperm(len(groups))].flatten())


class Trainer:
    def __init__(self, model_name: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer, logging

        logging.disable_progress_bar()
        self.rank = dist.get_rank()
        self.tokenizer = AutoTokenizer.from_pretrained(model_name)
        self.stops = [self.tokenizer.encode(text)[0] for text in (".", "!", "?", "\n")]
        self.model = AutoModelForCausalLM.from_pretrained(model_name).eval().requires_grad_(False)
        # Training the last block alone keeps this quick on a laptop.
        self.weights = list(self.model.transformer.h[-1].requires_grad_().parameters())
        self.optimizer = torch.optim.Adam(self.weights, lr=1e-4)
        self.version = 0

    @torch.no_grad()
    def roll_out(self, prompt: str) -> Rollout:
        """One shard: several answers to one prompt, each of its own length."""
        encoded = self.tokenizer([prompt] * SAMPLES_PER_PROMPT, return_tensors="pt")
        output = self.model.generate(
            **encoded,
            do_sample=True,
            top_k=0,
            max_new_tokens=MAX_NEW_TOKENS,
            eos_token_id=self.stops,
            pad_token_id=self.tokenizer.eos_token_id,
            return_dict_in_generate=True,
            output_logits=True,
        )
        answers = output.sequences[:, encoded.input_ids.shape[1] :]
        is_stop = torch.isin(answers, torch.tensor(self.stops))
        in_answer = is_stop.cumsum(1) - is_stop.long() == 0
        in_row = torch.cat([encoded.attention_mask.bool(), in_answer], dim=1)
        log_probs = torch.stack(output.logits, 1).log_softmax(-1).gather(2, answers[..., None])[..., 0]
        return Rollout(
            ids=[f"{prompt} #{sample}" for sample in range(SAMPLES_PER_PROMPT)],
            prompts=[prompt] * SAMPLES_PER_PROMPT,
            input_ids=ragged.from_padded(output.sequences, in_row, dim=1),
            position_ids=ragged.pack([torch.arange(length)[None] for length in in_row.sum(1)], dim=2),
            old_log_probs=ragged.from_padded(log_probs, in_answer, dim=1),
            reward=is_stop.any(1).float() - in_answer.sum(1) / MAX_NEW_TOKENS,
            finished=is_stop.any(1),
            policy_version=self.version,
        )

    def log_probs(self, batch: Rollout) -> Tensor:
        """The log-probability of each answer token, as a jagged tensor with gradients."""
        tokens, positions = ragged.to_padded(batch.input_ids), ragged.to_padded(batch.position_ids)[:, 0]
        ends = ragged.lengths(batch.input_ids)[:, None]
        starts = ends - ragged.lengths(batch.old_log_probs)[:, None]
        columns = torch.arange(tokens.shape[1])
        logits = self.model(tokens, attention_mask=columns < ends, position_ids=positions).logits[:, :-1]
        of_next = logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
        return ragged.from_padded(of_next, ((starts <= columns) & (columns < ends))[:, 1:], dim=1)

    def sample(self) -> list[Rollout]:
        return [self.roll_out(prompt) for prompt in PROMPTS[self.rank]]

    def step(self, shards: list[Rollout], plant: Callable[[str, Any], Any]) -> str | None:
        """One update. `plant(place, value)` returns the value, unless a fault belongs there."""
        own = concat([plant("shard", shards[0]), *shards[1:]])

        batch = gather(plant("rollout", own))
        if batch is not None:
            batch = shuffle_groups(batch)
            batch.advantages = plant("advantages", group_advantages(batch))
        part = plant("part", scatter(batch))

        # Each micro-batch ends in an all-reduce, so a rank with one more would wait for ever.
        count = plant("micro-batches", -(-len(part.ids) // MICRO_BATCH_ROWS))
        agree(part, same={"micro_batches": count})
        self.optimizer.zero_grad()
        drift = 0.0
        micro_batches = plant("cut", split(part, count, fields={"prompts": Rows()}))
        check_moved(part, micro_batches)
        for micro in micro_batches:
            log_probs = plant("log-probs", self.log_probs(micro))
            loss = grpo_loss(log_probs, micro.old_log_probs, micro.advantages)
            (loss / len(part.ids)).backward()
            self.average_gradients()
            # The policy has not moved since it sampled, so this is near zero if every row kept its own data.
            drift = max(drift, (log_probs.values() - micro.old_log_probs.values()).abs().max().item())
        norm = torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimizer.step()
        self.version += 1
        agree({}, same={"weights": [weight.sum() for weight in self.weights]})

        report = {"reward": part.reward, "tokens": ragged.lengths(part.old_log_probs), "drift": drift}
        report = gather(report, fields={"drift": Reduced("max")})
        if report is None:
            return None
        reward, tokens = report["reward"], report["tokens"]
        return (
            f"{len(reward)} rows, answers of {tokens.min()} to {tokens.max()} tokens, "
            f"reward {reward.mean():.3f}, gradient norm {norm:.3f}, drift {report['drift']:.1e}"
        )

    def average_gradients(self) -> None:
        for weight in self.weights:
            dist.all_reduce(weight.grad)
            weight.grad /= dist.get_world_size()


class Fault(NamedTuple):
    story: str
    place: str
    ranks: tuple[int, ...]
    spoil: Callable[[Any], Any]


def overwrite(name: str, value: Callable[[Rollout], Any]) -> Callable[[Rollout], Rollout]:
    def spoil(batch: Rollout) -> Rollout:
        spoiled = copy.copy(batch)
        setattr(spoiled, name, value(batch))
        return spoiled

    return spoil


def equal_positions(batch: Rollout) -> Tensor:
    return torch.nested.as_nested_tensor([torch.arange(8)[None]] * len(batch.ids), layout=torch.jagged)  # noqa: BP102


# concat and @checked know nothing of other ranks, so the faults that they stop are planted on both.
FAULTS = {
    "dropped-field": Fault(
        "a shard leaves a field out", "shard", (0, 1), overwrite("finished", lambda batch: None)
    ),
    "guessed-axis": Fault(
        "torch guesses the ragged axis from equal lengths",
        "shard",
        (0, 1),
        overwrite("position_ids", equal_positions),
    ),
    "stale-policy": Fault(
        "rank 1 samples from older weights",
        "rollout",
        (1,),
        overwrite("policy_version", lambda batch: batch.policy_version - 1),
    ),
    "repeated-id": Fault(
        "rank 1 repeats a row of rank 0",
        "rollout",
        (1,),
        overwrite("ids", lambda batch: [f"{PROMPTS[0][0]} #0", *batch.ids[1:]]),
    ),
    "doubled-rows": Fault(
        "the advantages have twice the rows", "advantages", (0,), lambda value: value.repeat(2)
    ),
    "dtype": Fault(
        "rank 1 casts a field",
        "part",
        (1,),
        overwrite("advantages", lambda batch: batch.advantages.bfloat16()),
    ),
    "micro-batches": Fault(
        "rank 1 cuts one more micro-batch", "micro-batches", (1,), lambda count: count + 1
    ),
    "nan-reward": Fault(
        "the reward function fails on one of rank 1's rows",
        "rollout",
        (1,),
        overwrite("reward", lambda batch: batch.reward.index_fill(0, torch.tensor(5), torch.nan)),
    ),
    "mixed-groups": Fault(
        "rank 1's prompts are one row off",
        "rollout",
        (1,),
        overwrite("prompts", lambda batch: [*batch.prompts[1:], batch.prompts[0]]),
    ),
    "repeated-chunk": Fault(
        "one micro-batch is used twice", "cut", (0, 1), lambda parts: [parts[0], parts[0]]
    ),
    "rolled-tokens": Fault(
        "the log-probabilities are one token late",
        "log-probs",
        (0, 1),
        lambda value: ragged.pack([row.roll(1) for row in value.unbind()], dim=1),
    ),
    "shifted-tokens": Fault(
        "the log-probabilities lose each row's first token",
        "log-probs",
        (0, 1),
        lambda value: ragged.pack([row[1:] for row in value.unbind()], dim=1),
    ),
}


def show_fault(trainer: Trainer, shards: list[Rollout], name: str) -> None:
    fault = FAULTS[name]

    def plant(place: str, value: Any) -> Any:
        return fault.spoil(value) if place == fault.place and trainer.rank in fault.ranks else value

    try:
        trainer.step(shards, plant)
    except ContractError as error:
        line = next(frame.line for frame in traceback.extract_tb(error.__traceback__) if frame.name == "step")
        outcome = f"stopped at `{line}`\n{error}"
    else:
        sys.exit(f"{name} was not stopped on rank {trainer.rank}")
    outcomes = [""] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome)
    if trainer.rank == 0:
        print(f"\n--fault {name}: {fault.story}")
        if len(set(outcomes)) == 1:
            print(f"both ranks {outcome}", flush=True)
        else:
            print("\n".join(f"rank {rank} {text}" for rank, text in enumerate(outcomes)), flush=True)


def run(rank: int, store: str, options: argparse.Namespace) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(max(1, torch.get_num_threads() // len(PROMPTS)))
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=len(PROMPTS))
    trainer = Trainer(options.model)
    torch.manual_seed(rank)
    for step in range(options.steps):
        if report := trainer.step(trainer.sample(), lambda place, value: value):
            print(f"step {step}: {report}", flush=True)
    if options.fault:
        shards = trainer.sample()
        for name in FAULTS if "all" in options.fault else options.fault:
            show_fault(trainer, shards, name)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hugging Face Hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=3, help="healthy steps, which come before any fault")
    parser.add_argument(
        "--fault", nargs="+", default=[], choices=[*FAULTS, "all"], help="faults to plant in turn"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (Path(folder, "store").as_uri(), options), nprocs=len(PROMPTS))


if __name__ == "__main__":
    main()
