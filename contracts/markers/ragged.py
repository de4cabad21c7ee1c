from typing import Any

from ..base.errors import ContractError
from ..ragged import layout
from .marker import Marker, require_axis


class Ragged(Marker):
    """A sound jagged tensor, ragged at `dim`, counted as torch's `jagged_dim` is."""

    def __init__(self, dim: int) -> None:
        self.dim = require_axis("Ragged", dim)

    def holds_for(self, value: Any) -> bool:
        if not layout.is_jagged(value):
            return value is None  # the hint itself decides whether None is allowed
        try:
            layout.inspect(value, dim=self.dim)
        except ContractError:
            return False
        return True
