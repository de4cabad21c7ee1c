"""Join, gather, pad and unpad tensors. Each job lists its segments, and one launch copies them all."""

from .concat import Concat, ConcatPadded
from .job import Job, Side, check_side
from .launch import direct_bytes, run
from .memory import beside, home_of, is_spread, mesh_of, upload
from .padding import Pad, Unpad
from .segments import Ints, check_fill, run_positions, run_starts
from .take import RUN_ELEMENTS, Take, gather_all

__all__ = [
    "RUN_ELEMENTS",
    "Concat",
    "ConcatPadded",
    "Ints",
    "Job",
    "Pad",
    "Side",
    "Take",
    "Unpad",
    "beside",
    "check_fill",
    "check_side",
    "direct_bytes",
    "gather_all",
    "home_of",
    "is_spread",
    "mesh_of",
    "run",
    "run_positions",
    "run_starts",
    "upload",
]
