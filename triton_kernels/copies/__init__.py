"""Join, gather, pad and unpad tensors.

Where the host knows what to move, each job lists its segments, and one launch copies them all. Where only a
GPU does, a survey lists the runs there, and they are copied without the host having seen them.
"""

from .concat import Concat, ConcatPadded
from .job import Job, Side, check_side
from .launch import direct_bytes, run
from .memory import beside, home_of, is_spread, mesh_of, triton_reaches, upload
from .padding import Pad, Unpad
from .runs import PadRuns, Runs, TakeRuns
from .segments import Ints, check_fill, is_freed, require_storage, run_positions, run_starts
from .surveys import Rows, Survey, survey, survey_mask
from .take import RUN_ELEMENTS, Take, gather_all

__all__ = [
    "RUN_ELEMENTS",
    "Concat",
    "ConcatPadded",
    "Ints",
    "Job",
    "Pad",
    "PadRuns",
    "Rows",
    "Runs",
    "Side",
    "Survey",
    "Take",
    "TakeRuns",
    "Unpad",
    "beside",
    "check_fill",
    "check_side",
    "direct_bytes",
    "gather_all",
    "home_of",
    "is_freed",
    "is_spread",
    "mesh_of",
    "require_storage",
    "run",
    "run_positions",
    "run_starts",
    "survey",
    "survey_mask",
    "triton_reaches",
    "upload",
]
