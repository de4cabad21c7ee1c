"""Offsets that have been checked, kept on the host beside their tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels.copies import Ints, is_freed, mesh_of, upload
from .errors import ContractError, not_local
from .host_copies import INTEGER_DTYPES, current_copy, host_copy, prefetch, remember

__all__ = ["OffsetTable", "as_integer_tensor", "host_ints", "prefetch", "read_offsets"]


# Where and how to make the offsets' tensor, when it is first asked for.
_Placement = tuple[torch.device, torch.dtype]


class OffsetTable:
    """`rows + 1` offsets that start at 0 and never fall. `host` and `lengths` are read-only arrays.

    For a tensor with holes, `starts` says where each row lies in its values.
    """

    __slots__ = ("_tensor", "host", "lengths", "rows", "starts", "total")

    def __init__(self, host: Ints, lengths: Ints, tensor: Tensor | _Placement) -> None:
        self.host = host
        self.lengths = lengths
        self._tensor = tensor
        self.starts: Ints | None = None
        self.rows = len(lengths)
        self.total: int = host.item(-1)

    @classmethod
    def from_lengths(
        cls, lengths: Ints | Sequence[int], device: torch.device | str, dtype: torch.dtype = torch.int64
    ) -> OffsetTable:
        own = np.array(lengths, dtype=np.int64)
        table = _unchecked_table(own, (torch.device(device), dtype))
        if np.count_nonzero(negative := own < 0):
            row = int(negative.argmax())
            raise ContractError(
                f"row {row} has a negative length",
                "offsets",
                row=row,
                expected="0 or more",
                found=int(own[row]),
            )
        if np.count_nonzero(table.host < 0) or (
            dtype is not torch.int64 and table.total > torch.iinfo(dtype).max
        ):
            raise ContractError(
                f"the total length does not fit in {dtype} offsets",
                "offsets",
                expected=f"at most {torch.iinfo(dtype).max}",
                found=sum(own.tolist()),
                fix=None if dtype is torch.int64 else "use int64 offsets",
            )
        return table

    @classmethod
    def concat(cls, tables: Sequence[OffsetTable]) -> OffsetTable:
        """The tables' rows, in order, on the first one's device. Offsets of mixed dtypes become int64."""
        placements = [table._placement() for table in dict.fromkeys(tables)]
        device, dtype = placements[0]
        if any(other is not dtype for _, other in placements):
            dtype = torch.int64
        return cls.from_lengths(np.concatenate([table.lengths for table in tables]), device, dtype)

    def take(self, indices: Ints) -> OffsetTable:
        lengths, placement = self.lengths[indices], self._placement()
        if placement[1] is not torch.int64 or len(lengths) * self.total >= 1 << 63:
            return self.from_lengths(lengths, *placement)  # which sees whether the total fits
        return _unchecked_table(lengths, placement)

    def like(self, tensor: Tensor) -> OffsetTable:
        """The same offsets, with this tensor's device and dtype."""
        return OffsetTable(self.host, self.lengths, (tensor.device, tensor.dtype))

    def part(self, start: int, stop: int) -> OffsetTable:
        return _unchecked_table(self.lengths[start:stop].copy(), self._placement())

    @property
    def tensor(self) -> Tensor:
        if isinstance(self._tensor, tuple):
            device, dtype = self._tensor
            array = self.host if dtype is torch.int64 else self.host.astype(str(dtype).removeprefix("torch."))
            if torch.is_inference_mode_enabled():
                # An inference tensor would have no version counter, which a CUDA graph's capture goes by.
                with torch.inference_mode(False):
                    self._tensor = upload(array, device)
            else:
                self._tensor = upload(array, device)
            remember(self._tensor, self.host).lengths = self.lengths
        return self._tensor

    # On small arrays, argmin and argmax are several times faster than min and max.
    @property
    def min_length(self) -> int:
        return self.lengths.item(self.lengths.argmin()) if self.rows else 0

    @property
    def max_length(self) -> int:
        return self.lengths.item(self.lengths.argmax()) if self.rows else 0

    def same_lengths(self, other: OffsetTable) -> bool:
        return self.host is other.host or self.host.tobytes() == other.host.tobytes()

    def _placement(self) -> _Placement:
        tensor = self._tensor
        return tensor if isinstance(tensor, tuple) else (tensor.device, tensor.dtype)


def _unchecked_table(lengths: Ints, placement: _Placement) -> OffsetTable:
    """The table takes over `lengths`."""
    host = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=host[1:])
    host.setflags(write=False)
    lengths.setflags(write=False)
    return OffsetTable(host, lengths, placement)


def as_integer_tensor(value: Any, path: str) -> Tensor:
    """Offsets or lengths as a tensor, be they a list or an array."""
    if isinstance(value, (list, tuple, np.ndarray)):
        numbers = list(value)
        if all(isinstance(n, (int, np.integer)) and not isinstance(n, bool) for n in numbers):
            return torch.from_numpy(np.array(numbers, dtype=np.int64))
    elif isinstance(value, Tensor) and value.ndim == 1 and value.dtype in INTEGER_DTYPES:
        return value
    found = type(value).__name__ + (f" of {value.dtype}" if hasattr(value, "dtype") else "")
    raise ContractError(
        "is not a flat list of integers", "offsets", path=path, expected="integers", found=found
    )


def host_ints(tensor: Tensor, *, path: str = "") -> Ints:
    """An integer tensor as a read-only int64 array."""
    _require_readable(tensor, path)
    return host_copy(tensor).array


def read_offsets(tensor: Tensor, *, path: str = "") -> OffsetTable:
    """Check offsets. Those with a current copy that was checked before are not checked again."""
    if (copy := current_copy(tensor) if isinstance(tensor, Tensor) else None) is None or copy.lengths is None:
        _require_readable(tensor, path)
        if tensor.ndim != 1 or not len(tensor):
            raise ContractError(
                "offsets are 1-D, with one entry more than there are rows",
                "offsets",
                path=path,
                expected="shape (rows + 1,)",
                found=f"shape {tuple(tensor.shape)}",
            )
        copy = host_copy(tensor)
        if copy.lengths is None:
            copy.lengths = _checked_lengths(copy.array, path)
    return OffsetTable(copy.array, copy.lengths, tensor)


def _require_readable(tensor: Tensor, path: str) -> None:
    found: object = None
    if not isinstance(tensor, Tensor) or tensor.is_nested:
        found = type(tensor).__name__
    elif tensor.layout is not torch.strided:
        found = tensor.layout
    elif tensor.dtype not in INTEGER_DTYPES:
        found = tensor.dtype
    if found is not None:
        raise ContractError(
            "offsets and lengths are integers",
            "offsets",
            path=path,
            expected="an integer tensor",
            found=found,
        )
    if mesh_of(tensor) is not None:
        raise not_local("serve as offsets or lengths", path)
    if is_freed(tensor):
        raise ContractError("offsets or lengths have had their storage freed", "offsets", path=path)
    if tensor.is_meta and current_copy(tensor) is None:
        raise ContractError(
            "offsets and lengths on the meta device hold no numbers to check", "offsets", path=path
        )


def _checked_lengths(host: Ints, path: str) -> Ints:
    if host[0]:
        raise ContractError("offsets must start at 0", "offsets", path=path, expected=0, found=int(host[0]))
    if np.count_nonzero(falls := host[1:] < host[:-1]):
        at = int(falls.argmax()) + 1
        raise ContractError(
            f"offsets fall at entry {at}",
            "offsets",
            path=path,
            expected=f"{host[at - 1]} or more",
            found=int(host[at]),
        )
    lengths = host[1:] - host[:-1]
    lengths.setflags(write=False)
    return lengths
