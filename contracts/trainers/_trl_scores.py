"""Hold GRPOTrainer's batch to the rewards that it scored, and each micro-batch to that batch."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..base.errors import ContractError
from ..markers import Holds
from ..watching.requirements import Promises

_EPSILON = 1e-4  # as TRL adds to a standard deviation
_IN_PLACE = "each advantage is in the row of its reward"


class Scores:
    """One rank's completions, and the advantages that all ranks' rewards call for. It holds no tensor."""

    def __init__(self, trainer: Any, completions: Any, rewards: torch.Tensor, pad_id: int) -> None:
        self.pad_id = pad_id
        self.completions = [np.asarray(ids, np.int64) for ids in completions]
        ranks, self.rank = trainer.accelerator.num_processes, trainer.accelerator.process_index
        if len(rewards) != ranks * len(completions):
            problem = f"has {len(rewards)} rows, for {ranks * len(completions)} completions"
            raise ContractError(problem, "rows", path="rewards")
        in_eval = None if trainer.model.training else getattr(trainer, "num_generations_eval", None)
        self.group_size = in_eval or trainer.num_generations
        self.advantages = _advantages(trainer, rewards, self.group_size).reshape(ranks, -1)
        # An environment, or the user's own rollout, may give each row of a group a prompt of its own.
        self.shares_prompts = not any(
            getattr(trainer, name, None) for name in ("environments", "rollout_func")
        )

    def require_match(self, batch: Any) -> None:
        """A subclass may drop or reorder rows, mask tokens or have its own advantages. All that passes."""
        names = "prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "advantages"
        prompts, prompt_mask, ids, mask, advantages = (batch[name].detach().cpu() for name in names)
        sources = self._sources(ids.numpy())
        is_in_order = len(ids) == len(self.completions) and all(n in rows for n, rows in enumerate(sources))
        padded = ((prompts == self.pad_id) | prompt_mask.bool()).all(1).numpy()
        verdicts = {
            "prompt_mask": (padded, "only padding of the prompt is masked"),
            "completion_mask": (self._unshifted(mask.numpy(), sources), "it spans the completion, unshifted"),
            "advantages": (self._in_place(advantages, sources), _IN_PLACE),
        }
        if is_in_order and self.shares_prompts and padded.all():
            verdicts["prompt_ids"] = self._grouped(prompts), f"each {self.group_size} rows share a prompt"
        broken = {name: [Holds(_always(ok), says)] for name, (ok, says) in verdicts.items() if not ok.all()}
        if broken:
            Promises(broken).require(batch)

    def _sources(self, ids: Any) -> list[list[int]]:
        """For each row, the scored rows that had its completion."""
        scored = collections.defaultdict(list)
        for row, completion in enumerate(self.completions):
            scored[_unpadded(completion, self.pad_id)].append(row)
        return [scored[_unpadded(completion, self.pad_id)] for completion in ids]

    def _unshifted(self, mask: Any, sources: list[list[int]]) -> Any:
        if all(sources) and len(mask) > 1:
            lengths, kept = np.array([len(self.completions[rows[0]]) for rows in sources]), mask.sum(1)
            for shifted in (lengths - 1, np.minimum(lengths + 1, mask.shape[1])):
                if kept.any() and (kept == shifted).all():
                    return kept == lengths
        return np.ones(len(mask), bool)

    def _in_place(self, advantages: torch.Tensor, sources: list[list[int]]) -> Any:
        """Advantages are misplaced only if they are the very values that some rank's rewards call for."""
        found, own = (
            _first_of_each_row(advantages),
            self.advantages[self.rank],
        )
        if all(sources) and len(found) == len(own):
            is_ours = _close(np.sort(self.advantages), np.sort(found)).all(1)
            # A subclass may zero what it wants ignored, as another rank's equal rewards do.
            if is_ours.any() and found.any():
                return np.array(
                    [_close(own[rows], value).any() for rows, value in zip(sources, found, strict=True)]
                )
        return np.ones(len(found), bool)

    def _grouped(self, prompts: torch.Tensor) -> Any:
        """A group may begin on the rank before."""
        starts = (np.arange(len(prompts)) + self.rank * len(prompts)) % self.group_size == 0
        return starts | np.r_[True, (prompts[1:] == prompts[:-1]).all(1).numpy()]


class GeneratedRows:
    """The advantages that each completion of a generated batch had. It holds no tensor."""

    def __init__(self, batch: Any, pad_id: int) -> None:
        self.pad_id = pad_id
        self.advantages: dict[bytes, set[float]] = collections.defaultdict(set)
        for completion, advantage in self._pairs(batch):
            self.advantages[completion].add(advantage)
        self.all = {0.0}.union(*self.advantages.values())

    def _pairs(self, batch: Any) -> list[tuple[bytes, float]]:
        completions = [_unpadded(ids, self.pad_id) for ids in batch["completion_ids"].cpu().numpy()]
        return list(zip(completions, _first_of_each_row(batch["advantages"]).tolist(), strict=True))

    def require_kept(self, batch: Any) -> None:
        """No row of a micro-batch has another's advantage. A subclass may work out new ones, or zero some."""
        pairs = self._pairs(batch)
        if self.all.issuperset(value for _, value in pairs):
            # A row that is masked out may have been trimmed to look like another.
            is_masked = (~batch["completion_mask"].bool().any(1)).cpu().numpy()
            is_own = np.array(
                [not value or value in self.advantages.get(ids, [value]) for ids, value in pairs]
            )
            if not (is_own | is_masked).all():
                Promises({"advantages": [Holds(_always(is_own | is_masked), _IN_PLACE)]}).require(batch)


def _unpadded(ids: Any, pad_id: int) -> bytes:
    return bytes(ids[: np.flatnonzero(ids != pad_id).max(initial=-1) + 1].astype(np.int64).tobytes())


def _first_of_each_row(advantages: torch.Tensor) -> Any:
    return (advantages if advantages.ndim == 1 else advantages[:, 0]).detach().cpu().double().numpy()


def _always(verdict: Any) -> Callable[[Any, Any], Any]:
    return lambda value, batch: verdict


def _close(a: Any, b: Any) -> Any:
    return np.isclose(a, b, rtol=1e-3, atol=1e-3)


def _advantages(trainer: Any, rewards: torch.Tensor, group_size: int) -> Any:
    """As TRL defines them. If a version or a subclass does otherwise, no value matches, which passes."""
    each, weights = rewards.detach().cpu().double(), trainer.reward_weights.cpu().double()
    scale = getattr(trainer, "scale_rewards", "group")
    is_unscored = each.isnan().all(1)
    if getattr(trainer, "multi_objective_aggregation", "") == "normalize_then_sum":
        groups = each.view(-1, group_size, each.shape[1])
        each, group_size, scale = (_centred(groups) / _spread(groups)).view_as(each), len(each), "group"
    groups = (each * weights).nansum(1).masked_fill(is_unscored, torch.nan).view(-1, group_size)
    spread = {"group": _spread(groups), "batch": _spread(groups.view(1, -1))}.get(scale, 1)
    return (_centred(groups) / spread).nan_to_num(0).numpy().copy()


def _centred(groups: torch.Tensor) -> torch.Tensor:
    return groups - groups.nanmean(1, keepdim=True)


def _spread(groups: torch.Tensor) -> torch.Tensor:
    count = (~groups.isnan()).sum(1, keepdim=True)
    return (_centred(groups).square().nansum(1, keepdim=True) / (count - 1)).sqrt() + _EPSILON
