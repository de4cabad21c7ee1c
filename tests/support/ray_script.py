"""A user's script, which `ray_driver.py` runs as `__main__`, with and without postponed annotations."""

import dataclasses
import pickle
from collections.abc import Iterator
from typing import Annotated, TypedDict

import ray
import torch
from jaxtyping import Float, Int
from torch import Tensor

from batchpact.contracts import ContractError, Ragged, RowIds, check_shards, checked, concat, describe, ragged


@checked
@dataclasses.dataclass
class Rollout:
    ids: Annotated[list[str], RowIds()]
    reward: Float[Tensor, " b"]
    position_ids: Annotated[Int[Tensor, "b 4 seq"], Ragged(2)]
    temperature: float = 1.0


@dataclasses.dataclass
class Undecorated:
    ids: Annotated[list[str], RowIds()]


@dataclasses.dataclass
class NeverChecked:
    ids: Annotated[list[str], RowIds()]


class Scores(TypedDict):
    ids: Annotated[list[str], RowIds()]


def make(names, length=4, **changes):
    positions = ragged.pack([torch.zeros(4, length, dtype=torch.int64)] * len(names), dim=2)
    return Rollout(
        **{"ids": list(names), "reward": torch.ones(len(names)), "position_ids": positions, **changes}
    )


@ray.remote
@checked
def advantages(batch: Rollout, values: Float[Tensor, " b"]) -> Float[Tensor, " b"]:
    return batch.reward - values


@ray.remote
@checked
def drop_a_row(x: Float[Tensor, " b"]) -> Float[Tensor, " b"]:
    return x[1:]


@ray.remote
@checked
def count(batch: Undecorated, scores: Scores) -> int:
    return len(batch.ids) + len(scores["ids"])


@ray.remote
@checked
def repeat(x: Float[Tensor, " b"], sizes: list[int]) -> Iterator[Float[Tensor, " b"]]:
    for size in sizes:
        yield x[:size]


@ray.remote
def build(names, **changes):
    return make(names, **changes)


@ray.remote
def merge(*shards):
    return concat(shards)


@ray.remote
def relay(references):
    return ray.get(references[0])


@ray.remote(num_returns=2)
def generate(names, **changes):
    batch = make(names, length=20_000, **changes)
    return batch, describe(batch)


@ray.remote
@checked
class Critic:
    def __init__(self, bias: Float[Tensor, ""]):
        self.bias = bias

    def values(self, batch: Rollout, weights: Float[Tensor, " b"]) -> Float[Tensor, " b"]:
        return batch.reward * weights + self.bias

    @ray.method(num_returns=2)
    @checked
    async def ends(self, x: Float[Tensor, "b 2"]) -> tuple[Float[Tensor, " b"], Float[Tensor, " b"]]:
        return x[:, 0], x[:, 1]


def cases():
    """By name, functions that return plain values or raise."""
    good, critic = make("ab"), Critic.remote(torch.tensor(0.5))
    guessed = make("ab")
    guessed.position_ids = torch.nested.as_nested_tensor([torch.zeros(4, 4).long()] * 2, layout=torch.jagged)

    def merged():
        batch = ray.get(merge.remote(build.remote("ab"), build.remote("c")))
        return type(batch) is Rollout, batch.ids, [tuple(row.shape) for row in batch.position_ids.unbind()]

    def relayed():
        # Finished first, or Ray would start a second worker for it.
        failed, _ = ray.wait([merge.remote(good, make("c", temperature=0.5))])
        return ray.get(relay.remote(failed))

    def signatures(names, **changes):
        batches, described = zip(generate.remote("ab"), generate.remote(names, **changes), strict=True)
        described = ray.get(list(described))
        check_shards(described)
        stored = ray.experimental.get_object_locations(list(batches))
        return (
            [s.rows for s in described],
            len(pickle.dumps(described)),
            [stored[b]["object_size"] for b in batches],
        )

    return {
        "function": lambda: ray.get(advantages.remote(good, torch.ones(2))).tolist(),
        "bad argument": lambda: ray.get(advantages.remote(good, torch.ones(3))),
        "bad field": lambda: ray.get(advantages.remote(guessed, torch.ones(2))),
        "bad result": lambda: ray.get(drop_a_row.remote(torch.ones(3))),
        "bad constructor call": lambda: ray.get(build.remote("aa")),
        "undecorated classes": lambda: ray.get(count.remote(Undecorated(["a"]), {"ids": ["b"]})),
        "bad undecorated class": lambda: ray.get(count.remote(Undecorated(["a", "a"]), {"ids": ["b"]})),
        "bad TypedDict": lambda: ray.get(count.remote(Undecorated(["a"]), {"ids": [" "]})),
        "class that was never checked": lambda: ray.get(merge.remote(*[NeverChecked(["a"])] * 2)),
        "generator": lambda: [len(ray.get(item)) for item in repeat.remote(torch.ones(2), [2, 2])],
        "bad yield": lambda: [ray.get(item) for item in repeat.remote(torch.ones(2), [2, 1])],
        "concat": merged,
        "bad shard": lambda: ray.get(merge.remote(good, make("c", temperature=0.5))),
        "relayed error": relayed,
        "bad method argument": lambda: ray.get(critic.values.remote(good, torch.ones(3))),
        "method": lambda: ray.get(critic.values.remote(good, torch.ones(2))).tolist(),
        "async method": lambda: [end.tolist() for end in ray.get(critic.ends.remote(torch.eye(2)))],
        "bad async argument": lambda: ray.get(critic.ends.remote(torch.eye(3))),
        "signatures": lambda: signatures("cde"),
        "bad dtype in a signature": lambda: signatures("c", reward=torch.ones(1).double()),
        "repeated id in a signature": lambda: signatures("ca"),
    }


def outcome(case):
    try:
        return case()
    except ContractError as error:
        return {"path": error.path, "shard": error.shard, "expected": error.expected, "found": error.found}
    except Exception as error:
        return f"crashed: {error}"


if __name__ == "__main__":
    OUTCOMES = {name: outcome(case) for name, case in cases().items()}
