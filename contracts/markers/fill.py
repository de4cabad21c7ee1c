from typing import Any

from .marker import Marker


class Fill(Marker):
    """A shard or row that lacks this per-row field gets `value` for each row."""

    def __init__(self, value: Any) -> None:
        self.value = value
