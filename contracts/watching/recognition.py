"""Guess, where nothing is declared, what is a batch and which of its fields have rows.

These guesses only decide what is checked. They never change a result.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch

from ..base.errors import ContractError
from ..batch.rules import Rules
from ..batch.tree import parse_one
from ..markers import Rows, Shared
from ..ragged import layout
from .outlines import fields_of, is_array, is_batch, is_container, walk
from .requirements import require_sound, tensors_of

_WEIGHTS = re.compile(r"(.*\.)?bias|.*\.weight")
# By convention these go by image, patch or token boundary.
_NOT_BY_ROW = re.compile(
    r"pixel_values(_videos)?|(image|video)_grid_thw|image_sizes|(\w+_)?(cu_seq\w*|offsets)"
)


def looks_like_a_batch(container: Any, *, is_self: bool) -> bool:
    """A model's weights are none, and nor is a trainer that happens to be a dataclass."""
    if is_self and not any(hasattr(type(container), name) for name in ("__len__", "batch_size", "concat")):
        return False
    fields = fields_of(container)
    if any(isinstance(each, torch.nn.Parameter) for each in fields.values()) or (
        fields and sum(bool(_WEIGHTS.fullmatch(str(key))) for key in fields) * 2 >= len(fields)
    ):
        return False
    # Lists alone are settings or metrics, unless they agree in length.
    lengths = [len(each) for each in fields.values() if type(each) is list]
    return is_batch(container) or (len(lengths) > 1 and min(lengths) == max(lengths) > 1)


def require_sound_as_guessed(batch: Any) -> None:
    """`require_sound`, but for the fields whose name or type says that they need not have the rows."""
    try:
        require_sound(batch)
    except ContractError as error:
        tensors = {name: each for name, each in tensors_of(batch).items() if not each.is_nested}
        apart = tuple(_fields_apart(batch)) if is_batch(batch) else ()
        has_mrope = (
            "position_ids" in tensors
            and tensors["position_ids"].ndim == 3
            and len(tensors["position_ids"]) in (3, 4)
        )
        if error.kind != "rows" or not (apart or has_mrope):
            raise
    else:
        return
    parse_one(batch, _rules(apart, has_mrope and _is_on_axis_1(tensors)))


def _fields_apart(batch: Any) -> Iterator[str]:
    """A tuple is more often a shape or a cache than a column. A container with no array holds settings."""
    for path, value in walk(batch):
        is_settings = type(value) is tuple or (is_container(value) and not is_batch(value))
        if is_settings or (layout.is_dense(value) and _NOT_BY_ROW.fullmatch(path[-1])):
            yield ".".join(path)


def _is_on_axis_1(tensors: dict[str, torch.Tensor]) -> bool:
    """Hugging Face has mRoPE's positions as (3, b, t), and verl as (b, 3, t)."""
    rows = tensors["position_ids"].shape[1]
    return any(each.shape[:1] == (rows,) for name, each in tensors.items() if name != "position_ids")


@functools.lru_cache(maxsize=64)
def _rules(apart: tuple[str, ...], has_positions_on_axis_1: bool) -> Rules:
    fields: dict[str, Any] = dict.fromkeys(apart, Shared())
    return Rules(fields=fields | ({"position_ids": Rows(dim=1)} if has_positions_on_axis_1 else {}))


def are_shards(items: Any) -> bool:
    """Whether the items have rows. A single row's fields may agree by chance, so one is no proof."""
    sound = [item for item in items if is_container(item) and _has_rows(item)]
    if any(is_array(value) and value.ndim > 1 for item in sound for _, value in walk(item)):
        return 2 * len(sound) >= len(items)
    return len(sound) > 1 and 2 * len(sound) > len(items)


def _has_rows(item: Any) -> bool:
    try:
        require_sound_as_guessed(item)
    except ContractError as error:
        return error.kind != "rows"
    return True
