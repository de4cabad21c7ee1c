"""An integer sum tree for prioritized replay, with the same bits on every backend.

`arithmetic` defines the numbers. `reference` (torch), `cpu` (numba) and `kernels` (Triton) apply them to
the storage in `tree`, and `dispatch` picks one of the three.
"""

from .dispatch import sample, write
from .tree import FAN_OUT, SumTree, bits_float

__all__ = ["FAN_OUT", "SumTree", "bits_float", "sample", "write"]
