"""An integer sum tree for prioritized replay, with the same bits on every backend.

`arithmetic` defines the numbers. `reference` (torch), `cpu` (numba) and `kernels` (Triton) apply them to
the storage in `tree`, and `dispatch` picks one of the three.
"""

from .dispatch import largest_mass, owners, points, sample, weights, write
from .tree import FAN_OUT, Longs, SumTree, Vector, Written, as_bits, bits_float, float_bits, on_host

__all__ = [
    "FAN_OUT",
    "Longs",
    "SumTree",
    "Vector",
    "Written",
    "as_bits",
    "bits_float",
    "float_bits",
    "largest_mass",
    "on_host",
    "owners",
    "points",
    "sample",
    "weights",
    "write",
]
