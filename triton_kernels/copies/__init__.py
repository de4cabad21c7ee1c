"""Join, gather, pad and unpad tensors. Each job lists its segments, and one launch copies them all."""

from .concat import Concat, ConcatPadded
from .job import Job, Side, check_side
from .launch import run
from .memory import HUGE_BYTES, upload
from .padding import Pad, Unpad
from .segments import Ints, check_fill, run_positions, run_starts
from .take import RUN_ELEMENTS, Take, index_select

__all__ = [
    "HUGE_BYTES",
    "RUN_ELEMENTS",
    "Concat",
    "ConcatPadded",
    "Ints",
    "Job",
    "Pad",
    "Side",
    "Take",
    "Unpad",
    "check_fill",
    "check_side",
    "index_select",
    "run",
    "run_positions",
    "run_starts",
    "upload",
]
