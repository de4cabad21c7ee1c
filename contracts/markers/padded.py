from typing import Any, Literal

from .marker import Marker, require_axis


class Padded(Marker):
    """Per-row. Shards may differ in width on `dim`, and are padded to the widest with `value` on `side`."""

    def __init__(self, dim: int, value: Any = 0, side: Literal["left", "right"] = "right") -> None:
        if side not in ("left", "right"):
            raise ValueError(f"Padded: side must be 'left' or 'right', not {side!r}")
        self.dim = require_axis("Padded", dim)
        self.value = value
        self.side = side
