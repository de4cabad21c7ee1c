"""The two places where verl has a batch beside the settings that it must fit: groups, and the vocabulary."""

from __future__ import annotations

import weakref
from typing import Any

from ..base.errors import ContractError
from ..judging.groups import require_groups
from ..markers import Groups
from ..watching.call import RETURN, Call, Steps
from ..watching.requirements import Promises
from ._common import VERL_COLUMNS, vocabulary


def computes_advantages(call: Call) -> Steps:
    """V1's function calls the older trainer's. They have one check, so that the inner call is passed over."""
    (name, batch), given = call.argument(0), call.arguments
    with call.checking(name, batch):
        VERL_COLUMNS.require(batch)
        # GAE compares a response with its critic's values, and not with its group.
        if "uid" in batch.non_tensor_batch and given.get("adv_estimator") != "gae":
            ids = batch.non_tensor_batch["uid"].tolist()
            if "batch_keys" in given:
                _require_ids_of_keys(ids, given["batch_keys"])
            elif "num_repeat" in given:
                _require_whole_groups(ids, given["num_repeat"])
    result = yield
    if call.is_sound(name):
        with call.checking(RETURN, result):
            VERL_COLUMNS.require(result)


def _require_whole_groups(ids: list[Any], size: int) -> None:
    """Balancing the ranks has put a group's rows apart."""
    try:
        require_groups("non_tensor_batch.uid", Groups(size, adjacent=False), {None: ids})
    except ContractError as error:
        error.problem, error.fix = f"{error.problem} (rollout.n)", None
        raise


def _require_ids_of_keys(ids: list[Any], keys: list[str]) -> None:
    """A key is UID_SESSION_INDEX. V1's groups have any size: sessions fail, and a prompt may set its own."""
    for row, (uid, key) in enumerate(zip(ids, keys, strict=True)):
        if key.rsplit("_", 2)[0] != str(uid):
            problem = f"row {row} has another uid than its key, so it would be scored in the wrong group"
            raise ContractError(problem, "ids", path="non_tensor_batch.uid", row=row)


class _Engines:
    """What each engine's model takes. To count a tokenizer's entries is too slow for every call."""

    def __init__(self) -> None:
        self.tokens: weakref.WeakKeyDictionary[Any, Promises] = weakref.WeakKeyDictionary()


def feeds_model(call: Call) -> Steps:
    """Only the tokens are checked, since `position_ids` has yet to get back the tag that it lost."""
    (name, batch), known = call.argument(0), call.notes(_Engines).tokens
    model: Any = getattr(call.instance, "model_config", None)
    # A diffusion model has neither.
    if getattr(model, "hf_config", None) is not None and "input_ids" in batch:
        with call.checking(name, batch):
            if call.instance not in known:
                known[call.instance] = Promises({"input_ids": [vocabulary(model.hf_config, model.tokenizer)]})
            known[call.instance].require({"input_ids": batch["input_ids"]})
    yield
