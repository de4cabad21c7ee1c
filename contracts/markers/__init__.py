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
from .value_rules import Close, Finite, Groups, Holds, Mask, Positions, Within

__all__ = [
    "Close",
    "Fill",
    "Finite",
    "Groups",
    "Holds",
    "Marker",
    "Mask",
    "Offsets",
    "Packed",
    "Padded",
    "Positions",
    "Ragged",
    "Reduced",
    "RowIds",
    "Rows",
    "Shared",
    "Tracks",
    "Within",
]
