"""Pixels that are packed by image, tile or patch, as TRL and the processors of vision models have them.

`num_images` counts each row's images. The other keys, and the number of axes, tell the model's layout.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..base.offsets import as_integer_tensor, host_ints
from ..markers import Marker, Packed
from ..values import leading_size

_BY_IMAGE, _BY_TILE, _BY_VIDEO = (Packed(lengths=name) for name in ("num_images", "num_tiles", "num_videos"))
_BY_PATCH = Packed(lengths=lambda batch: _patches_per_row(batch, "image_grid_thw", "num_images"))
_BY_VIDEO_PATCH = Packed(lengths=lambda batch: _patches_per_row(batch, "video_grid_thw", "num_videos"))
# The first of these keys that a batch has decides, in TRL's own order.
_LAYOUTS: dict[str, dict[str, Marker]] = {
    "image_grid_thw": {"pixel_values": _BY_PATCH, "image_grid_thw": _BY_IMAGE},
    "image_position_ids": {"pixel_values": _BY_IMAGE, "image_position_ids": _BY_IMAGE},
    "spatial_shapes": dict.fromkeys(("pixel_values", "pixel_attention_mask", "spatial_shapes"), _BY_TILE),
    "num_tiles": {"pixel_values": _BY_TILE},
}
PIXEL_KEYS = ("image_sizes", "pixel_mask", "pixel_values", "pixel_attention_mask", *_LAYOUTS)


class Pixels(NamedTuple):
    """What a batch's values say of its layout. `listed` are the keys that hold a list with a cell per row."""

    axes: int
    listed: tuple[str, ...]
    unset: tuple[str, ...]


def pixels_of(batch: Mapping[Any, Any]) -> Pixels | None:
    # A single number called `num_images` is a setting.
    if leading_size(batch.get("num_images")) is None or (pixels := batch.get("pixel_values")) is None:
        return None
    unset = tuple(key for key in PIXEL_KEYS if batch.get(key) is None)
    # TRL makes a list of each row's stack of images or patches. A processor may list single ones.
    least = 5 if set(_LAYOUTS) <= set(unset) else 3
    lists = [key for key, value in batch.items() if isinstance(value, (list, tuple))]
    is_listed = "pixel_values" in lists and _axes(pixels) >= least
    by_row = [key for key in lists if is_listed or (key == "image_sizes" and _axes(batch[key]) > 2)]
    return Pixels(min(_axes(pixels), 5), tuple(by_row), unset)


def _axes(value: Any, depth: int = 0) -> int:
    """Counting through lists. An empty one may be a row without images, and any other object is an image."""
    if not isinstance(value, (list, tuple)) or depth > 5:
        return 0 if isinstance(value, (int, float)) else getattr(value, "ndim", 3)
    return 1 + next((_axes(cell, depth + 1) for cell in value if cell is not None), 4)


def patch_markers(keys: Collection[Any], pixels: Pixels | None = None) -> dict[str, Marker]:
    markers: dict[str, Marker] = {}
    keys = set(keys).difference(pixels.unset if pixels else ())
    if "num_images" in keys:
        markers |= next((layout for key, layout in _LAYOUTS.items() if key in keys), {})
        if "num_tiles" not in keys:
            markers = {key: _BY_IMAGE if marker is _BY_TILE else marker for key, marker in markers.items()}
        # More than four axes are rows of images (Idefics), unless each image has its size (LLaVA-NeXT).
        if pixels and (markers or pixels.axes <= 4 or "image_sizes" in keys):
            markers = dict.fromkeys(("pixel_values", "pixel_mask", "image_sizes"), _BY_IMAGE) | markers
    if "num_videos" in keys and "video_grid_thw" in keys:
        markers |= {"video_grid_thw": _BY_VIDEO, "pixel_values_videos": _BY_VIDEO_PATCH}
    return {key: marker for key, marker in markers.items() if not (pixels and key in pixels.listed)}


def _patches_per_row(batch: Mapping[str, Any], grid: str, counts: str) -> Any:
    """The grid has a line for each image, which stands for t * h * w patches."""
    if batch.get(grid) is None or batch.get(counts) is None:
        return None
    patches = host_ints(torch.as_tensor(batch[grid]), path=grid).reshape(-1, 3).prod(axis=1)
    images = host_ints(as_integer_tensor(batch[counts], counts))
    # Counts that overrun the grid are reported by the grid's own check.
    ends = np.concatenate([[0], images.cumsum()]).clip(0, len(patches))
    return np.diff(np.concatenate([[0], patches.cumsum()])[ends])
