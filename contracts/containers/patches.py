"""Pixels packed by patch, as TRL and the Qwen-VL processors have them.

`num_images` counts each row's images. `image_grid_thw` has a line for each image, and `pixel_values` has
t * h * w patches for each line. Videos follow the same scheme.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from ..base.offsets import as_integer_tensor, host_ints
from ..markers import Marker, Packed


def _patches_per_row(batch: Mapping[str, Any], grid: str, counts: str) -> Any:
    if batch.get(grid) is None or batch.get(counts) is None:
        return None
    patches = host_ints(torch.as_tensor(batch[grid]), path=grid).reshape(-1, 3).prod(axis=1)
    images = host_ints(as_integer_tensor(batch[counts], counts))
    # Counts that overrun the grid are reported by the grid's own check.
    ends = np.concatenate([[0], images.cumsum()]).clip(0, len(patches))
    return np.diff(np.concatenate([[0], patches.cumsum()])[ends])


_IMAGES: dict[str, Marker] = {
    "image_grid_thw": Packed(lengths="num_images"),
    "pixel_values": Packed(lengths=lambda batch: _patches_per_row(batch, "image_grid_thw", "num_images")),
}
_VIDEOS: dict[str, Marker] = {
    "video_grid_thw": Packed(lengths="num_videos"),
    "pixel_values_videos": Packed(
        lengths=lambda batch: _patches_per_row(batch, "video_grid_thw", "num_videos")
    ),
}


def patch_markers(keys: Collection[Any]) -> dict[str, Marker]:
    images = _IMAGES if "num_images" in keys and "image_grid_thw" in keys else {}
    return images | _VIDEOS if "num_videos" in keys and "video_grid_thw" in keys else images
