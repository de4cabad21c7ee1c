"""What a shard or a row gets for a per-row field that it lacks."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch

from ...triton_kernels.copies import beside, upload
from ..base.errors import ContractError
from ..markers import Fill
from ..values import dtype_name, object_array, show


def fill_cells(fill: Fill, rows: int) -> list[Any]:
    # Rows must not share one mutable cell.
    return [copy.copy(fill.value) for _ in range(rows)]


def fill_like(fill: Fill, template: Any, rows: int, path: str, shard: int) -> Any:
    """`rows` rows of the value, of the same kind as another shard's."""
    if isinstance(template, (list, tuple)):
        return fill_cells(fill, rows) if isinstance(template, list) else tuple(fill_cells(fill, rows))
    if not isinstance(template, (torch.Tensor, np.ndarray)):
        raise ContractError(f"{fill} cannot stand in for {show(template)}", "type", path=path, shard=shard)
    shape = (rows, *template.shape[1:])
    if not rows:
        return template[:0]
    if fill.value is np.ma.masked and isinstance(template, np.ndarray):
        return np.ma.array(np.zeros(shape, template.dtype), mask=True)
    if template.dtype == object and template.ndim == 1:
        return object_array(fill_cells(fill, rows))
    row = exact_scalar(fill.value, template, path, shard)
    one_row = (1, *shape[1:])  # first, or an axis of the fill could be spread over the rows
    try:
        if isinstance(row, torch.Tensor):
            return beside(template, _sent(row, template)).expand(one_row).expand(shape)
        return np.broadcast_to(np.broadcast_to(row, one_row), shape)
    except (RuntimeError, ValueError):
        problem = f"the fill {show(row)} does not fit rows of shape {shape[1:]}"
        raise ContractError(problem, "shape", path=path, shard=shard) from None


def _sent(row: torch.Tensor, template: Any) -> torch.Tensor:
    """`row` on the template's device. `to` would wait for a GPU's queued work."""
    if template.is_cpu or row.requires_grad or not row.numel():
        return row.to(template.device)
    data = row.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8).numpy()
    return upload(data, template.device).view(row.dtype).view(row.shape)


def exact_scalar(value: Any, template: Any, path: str, shard: int | None) -> Any:
    """`value` on the host, in the dtype of a tensor or array. Floats may round; nothing else may change."""
    name = dtype_name(template.dtype)
    try:
        if isinstance(template, torch.Tensor):
            result: Any = torch.as_tensor(value, dtype=template.dtype, device="cpu")
        else:
            result = np.array(
                value, dtype=template.dtype.kind if name in ("str_", "bytes_") else template.dtype
            )
        given = value.tolist() if hasattr(value, "tolist") else value
        rounds = value is not None and not isinstance(value, str) and ("float" in name or "complex" in name)
        if rounds and not _is_finite(result) and _is_finite(torch.as_tensor(given, dtype=torch.complex128)):
            raise OverflowError
        if name.startswith("float8") and _saturates(given, result):
            raise OverflowError
        if rounds or name == "object_" or result.tolist() == given:
            return result
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise ContractError(
        f"{show(value)} is not a value of {name}",
        "dtype",
        path=path,
        shard=shard,
        expected=name,
        found=show(value),
        fix="give a value that the dtype holds, or keep the field as a per-row list",
    )


def _saturates(given: Any, result: torch.Tensor) -> bool:
    """Whether a number was too large, and became the largest of its dtype."""
    wide = torch.as_tensor(given, dtype=torch.float64, device="cpu")
    return bool(((wide.abs() > torch.finfo(result.dtype).max) & (result.double() != wide)).any())


def _is_finite(array: Any) -> bool:
    return bool(np.isfinite(np.array(array.tolist())).all())
