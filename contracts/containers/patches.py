"""Pixels packed by patch, as TRL and the Qwen-VL processors have them.

`num_images` counts each row's images. `image_grid_thw` has a line for each image, and `pixel_values` has
t * h * w patches for each line. Videos follow the same scheme.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..markers.marker import Marker
from ..markers.offsets import as_integer_tensor
from ..markers.packed import Packed
from ..offsets import host_ints


@dataclasses.dataclass(frozen=True)
class _PatchesPerRow:
    grid: str
    counts: str

    def __call__(self, batch: Mapping[str, Any]) -> np.ndarray[Any, Any] | None:
        if batch.get(self.grid) is None or batch.get(self.counts) is None:
            return None
        patches = host_ints(torch.as_tensor(batch[self.grid]), path=self.grid).reshape(-1, 3).prod(axis=1)
        counts = host_ints(as_integer_tensor(batch[self.counts], self.counts))
        # Counts that overrun the grid are reported by the grid's own check.
        ends = np.concatenate([[0], counts.cumsum()]).clip(0, len(patches))
        lengths: np.ndarray[Any, Any] = np.diff(np.concatenate([[0], patches.cumsum()])[ends])
        return lengths


def _markers(pixels: str, grid: str, counts: str) -> dict[str, Marker]:
    return {grid: Packed(lengths=counts), pixels: Packed(lengths=_PatchesPerRow(grid, counts))}


_IMAGES = _markers("pixel_values", "image_grid_thw", "num_images")
_VIDEOS = _markers("pixel_values_videos", "video_grid_thw", "num_videos")


def patch_markers(batch: Mapping[Any, Any]) -> dict[str, Marker]:
    images = _IMAGES if "num_images" in batch and "image_grid_thw" in batch else {}
    return images | _VIDEOS if "num_videos" in batch and "video_grid_thw" in batch else images
