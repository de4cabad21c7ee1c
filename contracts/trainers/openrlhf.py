"""OpenRLHF's `Experience`."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from ..base.errors import ContractError
from ..batch.signature import require_joinable
from ..markers import Finite, Mask, Within
from ..watching.call import RETURN, Call, Steps
from ..watching.requirements import (
    NOTHING_DECLARED,
    Promises,
    fingerprint_of,
    require_only_moved,
    require_sound,
)
from ._common import LOG_PROBS

_PER_ACTION = Float[Tensor, "b t-1"]
_PROMISES = Promises(
    {
        "sequences": Annotated[Int[Tensor, "b t"], Within(0)],
        "attention_mask": Annotated[Shaped[Tensor, "b t"], Mask("right", nonempty="row")],
        "action_mask": Annotated[Shaped[Tensor, "b t-1"], Mask()],
        "rollout_log_probs": _PER_ACTION,
        **dict.fromkeys(("action_log_probs", "base_action_log_probs"), Annotated[(_PER_ACTION, *LOG_PROBS)]),
        **dict.fromkeys(("values", "returns", "advantages", "kl"), Annotated[_PER_ACTION, Finite()]),
        "rewards": [Finite()],
    }
)


def _widened(experience: Any, with_info: bool = True) -> Any:
    """A reward function may return 0 for one response and 0.5 for another. OpenRLHF promotes the 0."""

    def widen(value: Any) -> Any:
        return value.double() if isinstance(value, torch.Tensor) and value.ndim == 1 else value

    info = {key: widen(value) for key, value in experience.info.items()} if with_info else {}
    numbers = {name: widen(getattr(experience, name)) for name in ("rewards", "scores")}
    return dataclasses.replace(experience, info=info, **numbers)


def _check_made(call: Call, experience: Any) -> None:
    with call.checking(RETURN, experience):
        _PROMISES.require(experience)
    call.learn(RETURN, experience)


def _joins(call: Call) -> Steps:
    name, shards = call.argument(0)
    if shards:
        with call.checking(name, shards):
            require_joinable(list(map(_widened, shards)), NOTHING_DECLARED)
        joined = yield
        if call.is_sound(name):
            _check_made(call, joined)


def _collates(call: Call) -> Steps:
    """OpenRLHF takes the fields, and the keys of `info`, from the first item."""
    name, items = call.argument(0)
    with call.checking(name, items):
        require_joinable([_presence(item) for item in items], NOTHING_DECLARED)
    batch = yield
    if call.is_sound(name):
        _check_made(call, batch)


def _presence(item: Any) -> dict[str, Any]:
    """A batch of one row, with a cell for each tensor and each entry of `info` that the item has."""
    fields = {name: [0] for name, value in vars(item).items() if isinstance(value, torch.Tensor)}
    return {**fields, "info": {key: [0] for key in item.info}}


def _takes_batch(call: Call) -> Steps:
    name, experience = call.argument(0)
    with call.checking(name, experience):
        _PROMISES.require(experience)
    call.learn(name, experience)
    yield


def _balances(call: Call) -> Steps:
    """`info` comes out in another form than it went in, so only the other fields are matched."""
    name, shards = call.argument(0)
    with call.checking(name, shards):
        before = fingerprint_of([_widened(shard, with_info=False) for shard in shards])
    balanced = yield
    if call.is_sound(name):
        with call.checking(RETURN, balanced):
            require_only_moved(before, [_widened(each, with_info=False) for each in balanced])


def _computes_advantages(call: Call) -> Steps:
    name, shards = call.argument(0)
    with call.checking(name, shards):
        _require_groups(shards, call.instance.strategy.args.rollout.n_samples_per_prompt)
    yield


def _require_groups(shards: list[Any], size: int) -> None:
    """OpenRLHF puts each reward at its row's `index`, and takes each run of `size` for one prompt's group."""
    for shard in shards:
        require_sound(shard)
    order = [index for shard in shards for index in shard.index]
    if lacking := set(range(len(order))).difference(order):
        problem = f"no row has the index {min(lacking)}, so that reward would be read from unset memory"
        raise ContractError(problem, "ids", path="index")
    prompts = dict(zip(order, (prompt for shard in shards for prompt in shard.prompts), strict=False))
    for index in sorted(prompts) if len(prompts) == len(order) else ():
        if prompts[index] != prompts[first := index - index % size]:
            problem = (
                f"differs between index {first} and {index}, in one group of {size} (n_samples_per_prompt)"
            )
            raise ContractError(problem, "ids", path="prompts")


_MODULE = "openrlhf.trainer.ppo_utils.experience"
CHECKS = {
    f"{_MODULE}:Experience.concat_experiences": _joins,
    f"{_MODULE}:split_experience_batch": _takes_batch,
    f"{_MODULE}:make_experience_batch": _collates,
    f"{_MODULE}:balance_experiences": _balances,
    f"{_MODULE}_maker:RemoteExperienceMaker.compute_advantages_and_returns": _computes_advantages,
    "openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer.training_step": _takes_batch,
}
