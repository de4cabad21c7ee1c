from collections.abc import Callable
from typing import Any, Literal

from .marker import Marker

_NAMES = ("sum", "mean", "min", "max", "collect")


class Reduced(Marker):
    """A per-worker value. `how` names the reduction, or is a function of the list of the shards' values."""

    per_row = False

    def __init__(
        self, how: Literal["sum", "mean", "min", "max", "collect"] | Callable[[list[Any]], Any]
    ) -> None:
        if not callable(how) and how not in _NAMES:
            raise ValueError(f"Reduced({how!r}): use one of {', '.join(_NAMES)}, or a function")
        self.how = how

    def reaches_into_mappings(self) -> bool:
        return not callable(self.how)


class BroadcastReduced(Reduced):
    is_broadcast = True
