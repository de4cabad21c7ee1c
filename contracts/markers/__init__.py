"""Markers: small, immutable declarations of how a field relates to its rows. `columns` acts on them."""

from .fill import Fill
from .marker import Marker
from .offsets import Offsets
from .packed import Packed
from .padded import Padded
from .ragged import Ragged
from .reduced import Reduced
from .row_ids import RowIds
from .rows import Rows
from .shared import Shared
from .tracks import Tracks

__all__ = [
    "Fill",
    "Marker",
    "Offsets",
    "Packed",
    "Padded",
    "Ragged",
    "Reduced",
    "RowIds",
    "Rows",
    "Shared",
    "Tracks",
]
