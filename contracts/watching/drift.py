"""Notice a key, a dtype or a rank that is not what it was at the first call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..base.errors import ContractError, ErrorKind, check_all
from ..ragged import layout
from ..values import dtype_name
from .outlines import MAX_FIELDS, Path, is_array, walk

Form = tuple[str, int] | None
"""An array's dtype and rank. None for any other value."""


def form_of(value: Any) -> Form:
    if layout.is_jagged(value):
        return dtype_name(layout.stored_values(value).dtype), layout.stored_values(value).ndim + 1
    return (dtype_name(value.dtype), value.ndim) if isinstance(value, (torch.Tensor, np.ndarray)) else None


class Baseline:
    """The fields that one argument or result had first. A field that is None counts as absent."""

    def __init__(self, may_come_and_go: Callable[[str], bool] = lambda key: False) -> None:
        self.may_come_and_go = may_come_and_go
        self.keys: set[Path] | None = None
        self.forms: dict[Path, Form] = {}

    def compare(self, batch: Any) -> None:
        # Inside a nested dict, such as one of metrics, only the arrays count.
        forms = {
            path: form_of(value)
            for path, value in walk(batch)
            if value is not None and (len(path) == 1 or is_array(value))
        }
        keys = {path for path in forms if not self.may_come_and_go(path[0])}
        if self.keys is None:
            self.keys = keys
        faults = [_changed(path, "absent", "present") for path in sorted(self.keys - keys)]
        faults += [_changed(path, "present", "absent") for path in sorted(keys - self.keys)]
        check_all(_raise, faults + self._changed_forms(forms))

    def _changed_forms(self, forms: Mapping[Path, Form]) -> list[ContractError]:
        faults = []
        for path, now in forms.items():
            first = (
                self.forms.setdefault(path, now)
                if len(self.forms) < MAX_FIELDS
                else self.forms.get(path, now)
            )
            if now == first:
                continue
            if now is None or first is None:
                words = ["an array" if form else "no array" for form in (now, first)]
                faults.append(_changed(path, words[0], words[1], "type"))
                continue
            if now[0] != first[0]:
                faults.append(_changed(path, now[0], first[0], "dtype"))
            if now[1] != first[1]:
                faults.append(_changed(path, f"of rank {now[1]}", f"of rank {first[1]}", "shape"))
        return faults


def _changed(path: Path, now: str, first: str, kind: ErrorKind = "absent") -> ContractError:
    return ContractError(f"is {now}, but was {first} at the first call", kind, path=".".join(path))


def _raise(fault: ContractError) -> None:
    raise fault
