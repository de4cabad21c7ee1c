from typing import Any

from ..base.errors import ContractError
from ..ragged import layout
from .marker import Marker, require_axis


class Ragged(Marker):
    """A sound jagged tensor, ragged at `dim`, counted as torch's `jagged_dim` is. -1 is the last axis."""

    def __init__(self, dim: int) -> None:
        self.dim = require_axis("Ragged", dim, may_count_back=True)

    def holds_for(self, value: Any) -> bool:
        if not layout.is_jagged(value):
            return value is None  # the hint itself decides whether None is allowed
        try:
            layout.inspect(value, dim=layout.counted_forward(value, self.dim))
        except ContractError:
            return False
        return True
