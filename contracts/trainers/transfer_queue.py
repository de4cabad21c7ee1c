"""TransferQueue, through which verl's V1 trainer passes each column by itself, under one key a row."""

from __future__ import annotations

from typing import Any

from ..base.errors import ContractError, check_all
from ..batch.rules import Rules
from ..batch.tree import parse_one
from ..markers import RowIds
from ..ragged import layout, lengths
from ..watching.call import RETURN, Call, Steps
from ..watching.drift import Baseline
from ..watching.requirements import require_sound, tensors_of
from ._common import VERL_COLUMNS

# By the tag that holds each row's length, the columns that have one entry a token.
_PER_TOKEN = {
    "prompt_len": ("prompts",),
    "seq_len": ("input_ids", "attention_mask"),
    "response_len": (
        *("responses", "response_mask", "rm_scores", "token_level_rewards", "advantages", "returns"),
        *("rollout_log_probs", "old_log_probs", "ref_log_prob"),
    ),
}
_KEYS = Rules(fields={"keys": RowIds()})


def _require_lengths(batch: Any, tags: Any = None) -> None:
    """A row has its tag's length in all columns of a kind. If not, it may be under another row's key."""
    tensors, pairs = tensors_of(batch), []
    for tag, names in _PER_TOKEN.items():
        found = {
            name: _lengths(tensors[name]) for name in names if name in tensors and tensors[name].ndim > 1
        }
        if tags and all(tag in (each or ()) for each in tags):
            found = {f"its tag {tag}": [each[tag] for each in tags], **found}
        pairs += [(next(iter(found.items())), other) for other in list(found.items())[1:]]
    check_all(_require_same_lengths, pairs)


def _lengths(tensor: Any) -> list[int]:
    return lengths(tensor).tolist() if layout.is_jagged(tensor) else [tensor.shape[1]] * len(tensor)


def _require_same_lengths(pair: tuple[tuple[str, list[int]], ...]) -> None:
    (model, wanted), (name, found) = pair
    for row, (expected, length) in enumerate(zip(wanted, found, strict=True)):
        if length != expected:
            problem = f"has {length} tokens in row {row}, but {model} has {expected}"
            raise ContractError(problem, "shape", path=name, row=row, expected=expected, found=length)


def _puts(call: Call) -> Steps:
    keys, batch, tags = (call.arguments.get(name) for name in ("keys", "fields", "tags"))
    with call.checking("fields", batch):
        parse_one({"keys": list(keys or ()), "tags": tags, "fields": batch}, _KEYS)
        if batch is not None:
            VERL_COLUMNS.require(batch)
    if batch is None or not call.is_sound("fields"):
        return
    if "responses" in tensors_of(batch) and not any(tag.get("is_padding") for tag in tags or ()):
        # These are new rows. A fetch leaves out, without a word, any column that one of its rows lacks.
        baseline = call.memory.baselines.setdefault(str(call.arguments.get("partition_id")), Baseline())
        call.hold_steady("fields", tensors_of(batch), baseline)
        call.learn("fields", batch)
    stored = yield
    with call.checking("fields", batch):
        _require_lengths(batch, tags or getattr(stored, "tags", None))


def _gets(call: Call) -> Steps:
    batch = yield
    with call.checking(RETURN, batch):
        require_sound(batch)
        _require_lengths(batch)


def _returns_columns(call: Call) -> Steps:
    """A worker's output is by sequence or by response, as it likes, so only its values can be held."""
    name, batch = call.argument(0)
    with call.checking(name, batch):
        VERL_COLUMNS.require(batch)
    yield


CHECKS = {
    "transfer_queue.interface:kv_batch_put": _puts,
    "transfer_queue.interface:async_kv_batch_put": _puts,
    "transfer_queue.interface:kv_batch_get": _gets,
    "transfer_queue.interface:async_kv_batch_get": _gets,
    "verl.utils.transferqueue_utils:_meta_to_realdata": _gets,
    "verl.utils.transferqueue_utils:_async_meta_to_realdata": _gets,
    "verl.utils.transferqueue_utils:_update_meta_with_output": _returns_columns,
    "verl.utils.transferqueue_utils:_async_update_meta_with_output": _returns_columns,
}
