from collections.abc import Callable
from typing import Any

from ..values import show
from .marker import Marker


class Packed(Marker):
    """Rows laid end to end on axis 0, cut by the sibling field `offsets` or by `lengths`.

    `lengths` is a sibling's name or a function of the batch. With neither, the one Offsets() sibling cuts.
    """

    def __init__(
        self, offsets: str | None = None, *, lengths: str | Callable[[Any], Any] | None = None
    ) -> None:
        if offsets is not None and lengths is not None:
            raise ValueError("Packed takes offsets or lengths, not both")
        if not isinstance(offsets, (str, type(None))):
            raise TypeError(f"Packed takes the name of the offsets field, not {show(offsets)}")
        if not (isinstance(lengths, (str, type(None))) or callable(lengths)):
            raise TypeError(f"Packed takes as lengths a field's name or a function, not {show(lengths)}")
        self.offsets = offsets
        self.lengths = lengths
