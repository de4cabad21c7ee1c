"""Print a batch as a table."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch

from .. import values
from ..base.errors import ContractError, faults_of
from ..batch.rules import Rules
from ..batch.signature import require_joinable
from ..ragged import layout
from .outlines import MAX_FIELDS, fields_of, is_container, is_nested_batch, usual_rows
from .wording import printable

_MAX_DEPTH = 4


def show(batch: Any) -> str:
    """A table of a batch's fields, with a mark on each that disagrees. For a list of shards, one table each.

    It never raises, so it is safe in a log line or an exception handler.
    """
    try:
        if isinstance(batch, (list, tuple)) and not is_container(batch) and any(map(is_container, batch)):
            return _shards(list(batch))
        return _table(batch) if is_container(batch) else printable(values.show(batch))
    except Exception as error:
        return printable(f"{type(batch).__name__}, which cannot be shown: {type(error).__name__}")


def _faults(shards: list[Any]) -> list[ContractError]:
    try:
        require_joinable(shards, Rules())
    except ContractError as error:
        return faults_of(error)
    except Exception:  # a field that fails is shown as such
        return []
    return []


def _shards(shards: list[Any]) -> str:
    tables = [f"shard {number}: {show(shard)}" for number, shard in enumerate(shards)]
    marks = [printable(f"! {fault.path}: {fault.problem}") for fault in _faults(shards)]
    return "\n\n".join([*tables, *["\n".join(marks)] * bool(marks)])


def _table(batch: Any) -> str:
    faults, fields, rows = _faults([batch]), _flat(batch, "", 0), None
    with contextlib.suppress(Exception):
        rows = next((fault.expected for fault in faults if fault.kind == "rows"), None) or usual_rows(batch)
    miscounted = any(fault.kind == "rows" for fault in faults)
    lines = [["field", "holds", "device", "values", ""]]
    for path, value in list(fields.items())[:MAX_FIELDS]:
        try:
            own = [fault for fault in faults if f".{fault.path}".endswith(f".{path}")]
            faults = [fault for fault in faults if fault not in own]
            mark = _mark(value, own, rows if miscounted else None)
            device = str(value.device) if isinstance(value, torch.Tensor) else ""
            lines.append([path, values.show(value), device, _range(value), mark and f"! {mark}"])
        except Exception as error:
            lines.append([path, type(value).__name__, "", "", f"! cannot be shown: {type(error).__name__}"])
    lines = [[printable(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    body = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    rest = [f"and {len(fields) - MAX_FIELDS} more fields"] * (len(fields) > MAX_FIELDS)
    rest += [printable(f"! {fault.path}: {fault.problem}") for fault in faults]
    title = printable(type(batch).__name__) + ("" if rows is None else f" of {rows} rows")
    return "\n".join([title, *body, *rest])


def _flat(batch: Any, above: str, depth: int) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in fields_of(batch).items():
        path, inner = values.join_path(above, key), None
        with contextlib.suppress(Exception):
            inner = _flat(value, path, depth + 1) if depth < _MAX_DEPTH and is_nested_batch(value) else None
        flat |= inner or {path: value}
    return flat


def _mark(value: Any, faults: list[ContractError], rows: object) -> str:
    """The engine stops at the first field that is miscounted, so here each is looked at by itself."""
    if rows is not None and (count := values.leading_size(value)) not in (None, rows):
        return f"has {count} rows, not {rows}"
    if not faults and layout.is_jagged(value):
        try:
            layout.inspect(value)
        except ContractError as error:
            return error.problem
    return faults[0].problem if faults else ""


def _range(value: Any) -> str:
    """The least and greatest finite entry, and how many are not finite."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.astype(np.float64))
    value = layout.stored_values(value) if layout.is_jagged(value) else value
    if type(value) is not torch.Tensor or not layout.is_dense(value) or value.is_meta or value.is_complex():
        return ""
    numbers = value.detach().cpu().double()
    finite = numbers[numbers.isfinite()]
    ends = [f"{end:.0f}" if end.is_integer() and abs(end) < 1e15 else f"{end:.4g}" for end in _ends(finite)]
    counts = {"NaN": int(numbers.isnan().sum()), "infinite": int(numbers.isinf().sum())}
    return ", ".join([*[" to ".join(ends)] * bool(ends), *(f"{n} {name}" for name, n in counts.items() if n)])


def _ends(numbers: torch.Tensor) -> list[float]:
    return sorted({float(numbers.min()), float(numbers.max())}) if numbers.numel() else []
