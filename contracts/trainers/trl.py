"""TRL's GRPOTrainer and its subclasses."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Collection
from typing import Annotated, Any, Literal

from jaxtyping import Float, Int, Shaped
from torch import Tensor

from ..base.errors import ContractError, check_all
from ..markers import Finite, Holds, Mask
from ..watching.call import RETURN, Call, Check, Steps, also_inner
from ..watching.drift import Baseline
from ..watching.requirements import Promises, fingerprint_of, require_only_moved
from ..watching.session import Session
from ._common import LOG_PROBS, vocabulary
from ._trl_scores import GeneratedRows, Scores

_MODULE = "trl.trainer.grpo_trainer"
_TRAINER = f"{_MODULE}:GRPOTrainer"
_REQUIRED = ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "advantages")
# These come with images or tool calls, which not every batch has.
_OPTIONAL = ("pixel_", "image_", "num_images", "num_tiles", "spatial_", "token_type_", "mm_", "tool_mask")

# NaN stands for a reward of None. An infinite one would turn its group's advantages into zeros.
_REWARDS = Promises({"rewards": [Holds(lambda rewards, _: ~rewards.isinf().any(1), "no reward is infinite")]})
_LOG_PROBS = Promises({"per_token_logps": LOG_PROBS})
_NOT_POSITIVE = Holds(lambda logps, _: ~(logps > 1e-3).any(1), "no log-probability is positive")


class _Trainer:
    """What one trainer's configuration promises, and what its latest generation left to remember."""

    def __init__(self, trainer: Any) -> None:
        model = trainer.accelerator.unwrap_model(trainer.model)
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        tokens = vocabulary(model.config, tokenizer)
        nonempty: Literal["row"] | None = None if trainer.args.mask_truncated_completions else "row"
        promises = {
            "input_ids": [tokens],
            "prompt_ids": Annotated[Int[Tensor, "b p"], tokens],
            "prompt_mask": Annotated[Shaped[Tensor, "b p"], Mask("left", nonempty="row")],
            "completion_ids": Annotated[Int[Tensor, "b t"], tokens],
            "completion_mask": Annotated[Shaped[Tensor, "b t"], Mask("right", nonempty=nonempty)],
            "tool_mask": Annotated[Shaped[Tensor, "b t"], Mask()],
            "advantages": Annotated[Float[Tensor, " b"], Finite()],
            "old_per_token_logps": Annotated[(Float[Tensor, "b t"], *LOG_PROBS)],
            "ref_per_token_logps": Annotated[(Float[Tensor, "b t"], *LOG_PROBS)],
            # vLLM gives None for some tokens, which becomes NaN.
            "sampling_per_token_logps": Annotated[Float[Tensor, "b t"], _NOT_POSITIVE],
        }
        per_token = Annotated[Float[Tensor, "b #t"], Finite()]  # noqa: F821
        self.promises, self.per_token = Promises(promises), Promises(promises | {"advantages": per_token})
        self.generated, self.trained_on = (Baseline(lambda key: key.startswith(_OPTIONAL)) for _ in range(2))
        self.pad_id = tokenizer.pad_token_id
        self.scores: Scores | None = None
        # Of training and of evaluation, which may come between two micro-batches of one generation.
        self.rows: dict[bool, GeneratedRows] = {}
        self.stamp: list[tuple[str, int, int]] = []

    def require_batch(self, batch: Any, reported: Collection[str] = ()) -> None:
        check_all(
            _refuse_absent, [key for key in _REQUIRED if batch.get(key) is None and key not in reported]
        )
        is_per_token = getattr(batch.get("advantages"), "ndim", 1) > 1
        (self.per_token if is_per_token else self.promises).require(_without(reported, batch))


class _Notes:
    def __init__(self) -> None:
        self.trainers: weakref.WeakKeyDictionary[Any, _Trainer] = weakref.WeakKeyDictionary()
        # The fields of the latest generation that were at fault. The steps after it do not report them again.
        self.reported: set[str] = set()


def _state(call: Call) -> _Trainer:
    trainers = call.notes(_Notes).trainers
    return trainers.get(call.instance) or trainers.setdefault(call.instance, _Trainer(call.instance))


def _without(keys: Collection[str], batch: Any) -> Any:
    return {key: value for key, value in batch.items() if key not in keys} if keys else batch


def _refuse_absent(key: str) -> None:
    raise ContractError("is absent, but the loss needs it", "absent", path=key)


def _rewards(call: Call) -> Steps:
    state = _state(call)
    state.scores = None
    rewards = yield
    with call.checking(RETURN, {"rewards": rewards}):
        _REWARDS.require({"rewards": rewards})
        state.scores = Scores(call.instance, call.argument(3)[1], rewards, state.pad_id)


def _generation(call: Call) -> Steps:
    state = _state(call)
    state.scores = None
    reported = call.notes(_Notes).reported = set()
    batch = yield
    with call.checking(RETURN, batch):
        state.require_batch(batch)
        if state.scores:
            state.scores.require_match(batch)
    if call.is_sound(RETURN):
        state.rows[call.instance.model.training] = GeneratedRows(batch, state.pad_id)
        call.hold_steady(RETURN, batch, state.generated)
    call.learn(RETURN, batch)
    reported.update(call.faulty_paths)


def _log_probs(call: Call) -> Steps:
    name, ids = call.argument(1)
    if call.notes(_Notes).reported.isdisjoint(("prompt_ids", "completion_ids")):
        with call.checking(name, {"input_ids": ids}):  # before the embedding fails, on a GPU without a word
            _state(call).promises.require({"input_ids": ids})
    result = yield
    logps = {"per_token_logps": result[0].detach()}
    with call.checking(RETURN, logps):
        _LOG_PROBS.require(logps)


@also_inner
def _loss(call: Call) -> Steps:
    """An override may change the batch before it hands it on. Then it is checked again."""
    name, batch = call.argument(1)
    state, reported = _state(call), call.notes(_Notes).reported
    earlier, state.stamp = state.stamp, [(key, id(value), _version(value)) for key, value in batch.items()]
    with call.checking(name, batch):
        if not (call.is_inner and earlier == state.stamp):
            state.require_batch(batch, reported)
            if not reported and (rows := state.rows.get(call.instance.model.training)):
                rows.require_kept(batch)
    if call.is_sound(name) and not (reported or call.is_inner):
        call.hold_steady(name, batch, state.trained_on)
        call.learn(name, batch)
    yield


def _version(value: Any) -> int:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def _moves_rows(call: Call) -> Steps:
    (name, batch), notes = call.argument(0), call.notes(_Notes)
    with call.checking(name, batch):
        before = fingerprint_of(_without(notes.reported, batch))
    keys = [key for key, value in batch.items() if value is not None]
    result = yield
    if call.is_sound(name):
        parts = result if isinstance(result, list) else [result]
        with call.checking(RETURN, result):
            check_all(_refuse_lost, [key for key in keys if any(part.get(key) is None for part in parts)])
            after = [_without(notes.reported, part) for part in parts]
            require_only_moved(before, after if parts is result else after[0])
    if notes.trainers:  # else no generation will come to clear them
        notes.reported.update(call.faulty_paths)


def _refuse_lost(key: str) -> None:
    raise ContractError("went in, but did not come out", "absent", path=key)


_METHODS: dict[str, Check] = {
    "_calculate_rewards": _rewards,
    "_generate_and_score_completions": _generation,
    "_get_per_token_logps_and_entropies": _log_probs,
    "compute_loss": _loss,
    "_compute_loss": _loss,
}
_HELPERS = ("shuffle_sequence_dict", "permute_sequence_dict", "split_tensor_dict")
CHECKS = {
    **{f"{_TRAINER}.{name}": check for name, check in _METHODS.items()},
    **{f"trl.trainer.utils:{name}": _moves_rows for name in _HELPERS},
}


def attach(session: Session) -> None:
    def wrap_overrides(trainer: Any) -> None:
        """A wrapper on the base class would miss what a subclass or a patch does afterwards."""
        for name in _METHODS:
            session.wrap(f"{_TRAINER}.{name}", trainer if name in vars(trainer) else type(trainer), name)
        for name in _HELPERS:
            session.wrap(f"trl.trainer.utils:{name}", sys.modules[_MODULE], name)

    session.before([f"{_TRAINER}.{name}" for name in ("train", "training_step", "__init__")], wrap_overrides)
