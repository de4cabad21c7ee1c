"""verl's DataProto and TensorDict helpers. `transfer_queue.py` has the queue of its V1 trainer."""

from __future__ import annotations

from typing import Any

import torch

from ..base.errors import ContractError, check_all
from ..batch.signature import require_joinable
from ..watching.call import RETURN, Call, Steps
from ..watching.outlines import is_batch
from ..watching.requirements import NOTHING_DECLARED, fingerprint_of, require_only_moved, require_sound
from ._common import VERL_COLUMNS
from ._verl_config import computes_advantages, feeds_model
from ._verl_positions import blind_write


def _subject(call: Call) -> tuple[str, Any]:
    """What a function, a method of DataProto or one of BatchData works on."""
    if call.instance is None:
        return call.argument(0)
    return "self", getattr(call.instance, "_data", call.instance)


def _has_rows(batch: Any) -> bool:
    """Futures and the queue's handles stand for rows elsewhere, and a TensorDict of metrics has none."""
    return is_batch(batch) and len(getattr(batch, "batch_size", [0])) > 0


def _with_common_meta_info(shards: Any) -> list[Any]:
    """verl keeps an entry of `meta_info` that only some shards have."""
    views = list(shards)
    if all(getattr(shard, "meta_info", None) is not None for shard in shards):
        common = set.intersection(*(set(shard.meta_info) for shard in shards)) - {"metrics"}
        views = [object.__new__(type(shard)) for shard in shards]  # `copy` would serialise them
        for view, shard in zip(views, shards, strict=True):
            vars(view).update(vars(shard), meta_info={key: shard.meta_info[key] for key in common})
    return views


def _joins(call: Call) -> Steps:
    name, shards = _subject(call)
    if not (isinstance(shards, (list, tuple)) and any(map(_has_rows, shards))):
        call.learn(RETURN, (yield))
        return
    with call.checking(name, shards):
        require_joinable(views := _with_common_meta_info(shards), NOTHING_DECLARED)
    joined = yield
    if call.is_sound(name):
        with call.checking(RETURN, joined):
            require_only_moved(fingerprint_of(views), joined)
        call.learn(RETURN, joined)


def _takes_rows(call: Call) -> Steps:
    name, batch = _subject(call)
    if not _has_rows(batch):
        return
    with call.checking(name, batch):
        require_sound(batch)
    result = yield
    if call.is_sound(name):
        is_split = isinstance(result, (list, tuple))
        with call.checking(RETURN, result):
            after = list(result) if is_split else result
            require_only_moved(fingerprint_of(batch), after, is_selection=not is_split)


def _hands_on(call: Call) -> Steps:
    """`union` takes each worker's columns into the batch, and `left_right_2_no_padding` takes it to them."""
    name, batch = call.argument(0)
    with call.checking(name, batch):
        VERL_COLUMNS.require(batch)
    call.learn(name, batch)
    result = yield
    if call.is_sound(name):
        with call.checking(RETURN, result):
            require_sound(result)


def _collates(call: Call) -> Steps:
    name, rows = call.argument(0)

    def require_in_each_row(key: str) -> None:
        """verl takes its keys from the first row, and makes a column of objects where a tensor is None."""
        is_tensor = any(isinstance(row.get(key), torch.Tensor) for row in rows)
        has_it = [isinstance(row.get(key), torch.Tensor) if is_tensor else key in row for row in rows]
        if not all(has_it):
            lacking, holder = has_it.index(False), has_it.index(True)
            problem = f"{'is a tensor' if is_tensor else 'is'} in row {holder}, but not in row {lacking}"
            raise ContractError(problem, "absent", path=key, row=lacking)

    with call.checking(name, rows):
        check_all(require_in_each_row, dict.fromkeys(key for row in rows for key in row))
    batch = yield
    with call.checking(RETURN, batch):
        require_sound(batch)


CHECKS = {
    "verl.protocol:DataProto.concat": _joins,
    "verl.protocol:DataProto.chunk": _takes_rows,
    "verl.protocol:DataProto.union": _hands_on,
    "verl.protocol:BatchData.concat": _joins,
    "verl.protocol:BatchData.chunk": _takes_rows,
    "verl.utils.tensordict_utils:concat_tensordict": _joins,
    "verl.utils.tensordict_utils:chunk_tensordict": _takes_rows,
    "verl.utils.tensordict_utils:index_select_tensor_dict": _takes_rows,
    "verl.utils.tensordict_utils:list_of_dict_to_tensordict": _collates,
    "verl.utils.tensordict_utils:maybe_fix_3d_position_ids": blind_write,
    "verl.workers.utils.padding:left_right_2_no_padding": _hands_on,
    "verl.trainer.ppo.ray_trainer:compute_advantage": computes_advantages,
    "verl.trainer.ppo.v1.utils:compute_advantage_for_multi_trajectories": computes_advantages,
    "verl.workers.engine.base:BaseEngine.train_batch": feeds_model,
    "verl.workers.engine.base:BaseEngine.infer_batch": feeds_model,
}
