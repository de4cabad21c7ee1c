"""Operations on `torch.jagged` tensors that never guess the ragged axis."""

from .operations import (
    concat,
    from_padded,
    from_parts,
    lengths,
    pack,
    select,
    split,
    to_padded,
    to_parts,
    validate,
)
from .repair import repack
from .unlocking import unlocked

__all__ = [
    "concat",
    "from_padded",
    "from_parts",
    "lengths",
    "pack",
    "repack",
    "select",
    "split",
    "to_padded",
    "to_parts",
    "unlocked",
    "validate",
]
