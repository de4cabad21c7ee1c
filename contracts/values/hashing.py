"""Hash each row of a field: arrays by their bits, in a kernel, and cells by their value."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels.copies import Ints, Side
from ...triton_kernels.hashes import Hashes, Runs, hash_rows
from . import show_array, tensor_view
from .cell_hashes import CellHasher, hash_of, is_numeric

# A cell this large is hashed where it lies. Smaller ones are joined first, to share a launch.
_LARGE_CELL_BYTES = 1 << 18


class Hashed(NamedTuple):
    """One field of one shard. `form` tells a reader what its rows are. Call `hashes` after `Hasher.run`."""

    form: str
    hashes: Callable[[], Hashes]


class Hasher:
    """Gathers the arrays of all fields and cells, so that `run` waits for each device once.

    A row has the same hash in a dense, padded, packed or jagged array, and as a cell of its own.
    """

    def __init__(self, *, floats_by_value: bool = False) -> None:
        """With `floats_by_value`, all NaNs hash alike, and so do 0.0 and -0.0. That takes a copy."""
        self._as_tensor = _with_one_nan if floats_by_value else _as_tensor
        self._jobs: list[Runs] = []
        self._sums: list[Hashes] = []
        self._small_cells: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
        self._cell_sums: dict[tuple[torch.dtype, torch.device], Callable[[], Hashes]] = {}
        self._cells = CellHasher(self._array_cell)

    def rows(self, value: Any, path: str, *, by_value: bool = False) -> Hashed:
        """A row for each index of axis 0. A NumPy array of one axis goes by value, as a list does."""
        if isinstance(value, np.ndarray) and np.ma.is_masked(value):
            # A row with nothing masked keeps the hash that it has in a shard with no mask.
            hashed = self.rows(np.asarray(value), path, by_value=by_value)
            rows = np.flatnonzero(np.ma.getmaskarray(value).reshape(len(value), -1).any(1))
            masked = self._cells.hashes(value[rows].tolist(), path)
            return Hashed(hashed.form, lambda: _replaced(hashed.hashes(), rows, masked()))
        if isinstance(value, Tensor) or (is_numeric(value) and value.ndim > 1 and not by_value):
            tensor = self._as_tensor(value)
            form = f"rows of {show_array(tensor.dtype, tensor.shape[1:])}"
            return Hashed(form, self._salted(Runs.dense(tensor), tensor.dtype, tensor.shape[1:], 0))
        return Hashed("cells", self._cells.hashes(value, path))

    def padded(self, value: Any, dim: int, padding: Any, side: Side, path: str) -> Hashed:
        """`rows`, without the padding on one side of axis `dim`."""
        if isinstance(value, Tensor) or (is_numeric(value) and not padding.ndim):
            tensor = self._as_tensor(value)
            padding = self._as_tensor(padding).reshape(())
            return self._varying(Runs.dense(tensor, dim, padding, side), tensor, tensor.shape[1:], dim - 1)
        is_padding = np.ma.filled((value == padding) | ((value != value) & (padding != padding)), False)
        is_kept: Any = ~np.moveaxis(is_padding, dim, 1).all(tuple(range(2, value.ndim)))
        is_kept = is_kept.cumsum(1) > 0 if side == "left" else is_kept[:, ::-1].cumsum(1)[:, ::-1] > 0
        rows = [row.compress(kept, dim - 1) for row, kept in zip(value, is_kept, strict=True)]
        return self._pieces(rows, path)

    def packed(self, values: Any, offsets: Ints, dim: int, path: str) -> Hashed:
        """Rows laid end to end on axis `dim`."""
        if isinstance(values, Tensor) or is_numeric(values):
            tensor = self._as_tensor(values)
            return self._varying(Runs.packed(tensor, offsets, dim), tensor, tensor.shape, dim)
        return self._pieces([values[a:b] for a, b in itertools.pairwise(offsets.tolist())], path)

    def run(self) -> None:
        for key, cells in self._small_cells.items():
            offsets = np.cumsum([0, *(cell.numel() for cell in cells)])
            self._cell_sums[key] = self._queued(Runs.packed(torch.cat(cells), offsets))
        self._sums = hash_rows(self._jobs)

    def _pieces(self, rows: list[Any], path: str) -> Hashed:
        """Rows that were cut from an array which no kernel reads, or from a list."""
        cells = [row if isinstance(row, (list, tuple)) or is_numeric(row) else row.tolist() for row in rows]
        return Hashed("cells", self._cells.hashes(cells, path))

    def _varying(self, runs: Runs, tensor: Tensor, row_shape: Sequence[int], axis: int) -> Hashed:
        form = f"rows of {show_array(tensor.dtype, [*row_shape[:axis], 'length', *row_shape[axis + 1 :]])}"
        return Hashed(form, self._salted(runs, tensor.dtype, row_shape, axis))

    def _queued(self, runs: Runs) -> Callable[[], Hashes]:
        number = len(self._jobs)
        self._jobs.append(runs)
        return lambda: self._sums[number]

    def _salted(self, runs: Runs, dtype: Any, row_shape: Sequence[int], axis: int) -> Callable[[], Hashes]:
        sums, salt = self._queued(runs), np.uint64(_salt(dtype, row_shape, axis))
        return lambda: np.bitwise_xor(sums(), salt)

    def _array_cell(self, array: Any) -> Callable[[], int]:
        tensor = self._as_tensor(array)
        salt, key = _salt(tensor.dtype, tensor.shape, 0), (tensor.dtype, tensor.device)
        if tensor.nbytes >= _LARGE_CELL_BYTES:
            sums = self._queued(Runs.dense(tensor[None]))
            return lambda: sums().item() ^ salt
        cells = self._small_cells.setdefault(key, [])
        cells.append(tensor.detach().reshape(-1))
        number = len(cells) - 1
        return lambda: self._cell_sums[key]().item(number) ^ salt


def _salt(dtype: torch.dtype, row_shape: Sequence[int], axis: int) -> int:
    """What the bytes of a row do not tell: its dtype, and its sizes other than that of `axis`."""
    return hash_of(f"{dtype} {len(row_shape)} {[*row_shape[:axis], *row_shape[axis + 1 :]]} {axis}".encode())


def _as_tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.dequantize() if array.is_quantized else array
    return tensor_view(array)


def _with_one_nan(array: Any) -> Tensor:
    if not (tensor := _as_tensor(array)).is_floating_point() or tensor.itemsize < 2:
        return tensor
    return (tensor.detach() + 0.0).masked_fill_(tensor.isnan(), torch.nan)  # -0.0 + 0.0 is 0.0


def _replaced(hashes: Hashes, rows: Any, others: Hashes) -> Hashes:
    hashes[rows] = others
    return hashes
