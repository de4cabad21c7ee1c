"""What checks are made of. Each raises ContractError, whatever BATCHPACT_MODE says."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..base.errors import ContractError
from ..batch.fingerprints import Fingerprint, fingerprints
from ..batch.moved import require_moved
from ..batch.rules import Rules
from ..batch.tree import parse_one
from ..markers import Reduced
from .outlines import fields_of

NOTHING_DECLARED = Rules()
_PLAIN = (str, int, float, type(None), np.number, torch.Tensor)


def require_sound(batch: Any) -> None:
    """Row counts agree, and every jagged tensor is sound."""
    parse_one(batch, NOTHING_DECLARED)


def fingerprint_of(side: Any) -> Fingerprint:
    """Of a batch or a list of them, without its columns of objects: to hash those may be slow, or fail."""
    batches = side if isinstance(side, list) else [side]
    names = {name for batch in batches for name, cells in fields_of(batch).items() if _has_objects(cells)}
    return fingerprints([side], _leaving_out(tuple(sorted(map(str, names)))))[0]


def _has_objects(cells: Any) -> bool:
    if isinstance(cells, np.ndarray):
        cells = cells.ravel().tolist() if cells.dtype == object else ()
    return isinstance(cells, (list, tuple)) and not all(
        issubclass(cls, _PLAIN) for cls in set(map(type, cells))
    )


@functools.lru_cache(maxsize=64)
def _leaving_out(names: tuple[str, ...]) -> Rules:
    return Rules(fields=dict.fromkeys(names, Reduced(len)))  # what is reduced has no rows, and may differ


def require_only_moved(before: Fingerprint, after: Any, *, is_selection: bool = False) -> None:
    """`check_moved`, in the words of one call. A selection may drop rows and repeat them."""
    options = {"may_drop": is_selection, "may_repeat": is_selection}
    try:
        require_moved(before, fingerprint_of(after), NOTHING_DECLARED, **options)
    except ContractError as error:
        if error.kind != "argument":  # else no column was hashed
            error.problem = error.problem.replace("`before`", "the input").replace("`after`", "the result")
            error.fix = None
            raise


def tensors_of(batch: Any) -> dict[str, torch.Tensor]:
    """A batch's own tensors by name, and not those of the batches inside it."""
    return {name: value for name, value in fields_of(batch).items() if isinstance(value, torch.Tensor)}


class Promises:
    """By name, an annotation or a list of rules for each tensor that a trainer's batch may have."""

    def __init__(self, promises: Mapping[str, Any]) -> None:
        self.promises = promises
        self._rules: dict[tuple[str, ...], Rules] = {}

    def require(self, batch: Any) -> None:
        """The batch is sound, and its tensors keep their promises."""
        tensors = tensors_of(batch)
        names = tuple(name for name in self.promises if name in tensors)
        if names not in self._rules:
            self._rules[names] = Rules(fields={name: self.promises[name] for name in names})
        parse_one(batch, self._rules[names])
