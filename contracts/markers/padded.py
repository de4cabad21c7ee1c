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


class PaddedAcross(Padded):
    """`Padded` beside `Rows(dim=)`. Here `dim` counts with the rows' axis moved to the front."""

    def __init__(self, padded: Padded, rows_at: int) -> None:
        super().__init__(padded.dim + (padded.dim < rows_at), padded.value, padded.side)
        self.rows_at = rows_at

    @property
    def row_axis(self) -> int:
        return self.rows_at
