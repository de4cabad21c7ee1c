"""The traits of a field that shards must share, and their comparison."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ...triton_kernels.copies import home_of
from ..base.errors import ContractError, ErrorKind, Sentence
from ..values import dtype_name, is_lazy

Traits = dict[str, Hashable]

_FAULTS: dict[str, tuple[ErrorKind, str | None]] = {
    "kind": ("type", "emit the same kind of value in every shard"),
    "dtype": ("dtype", "cast it where it is produced; nothing is promoted"),
    "device": ("device", "move the shards to one device first"),
    "shape": ("shape", None),
    "row shape": ("shape", "if the width may differ, mark it Padded(dim) or Ragged(dim)"),
    "ragged axis": ("ragged", "build it with ragged.pack(rows, dim=...), or mend it with ragged.repack"),
    "row axis": ("declaration", None),
    "marker": ("declaration", None),
}
# NumPy gives a column of lists a further axis if they happen to be of one length.
_CELLS = "that of any cell"
DENSE_BESIDE_JAGGED = "mark it Ragged(dim), which takes a dense tensor as rows of equal length"


@dataclasses.dataclass(frozen=True)
class Outline:
    """Stands for a field's data in a Signature."""

    text: str
    traits: Traits
    per_row: bool
    may_be_absent: bool

    def __repr__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Widening:
    """The dtype of a column of numbers, strings or objects that may widen so long as no value changes."""

    dtype: str
    exact_as_float: bool

    @classmethod
    def of(cls, column: np.ndarray[Any, Any]) -> Widening:
        # Only 64-bit integers can change: NumPy widens every other pair to a type that holds both.
        large = column[(column > 2**53) | (column < -(2**53))] if column.dtype.str[1:] in ("i8", "u8") else ()
        name = "str" if column.dtype.kind == "U" else column.dtype.name
        return cls(name, all(int(float(number)) == int(number) for number in large))

    def joins(self, other: object) -> bool:
        if not isinstance(other, Widening):
            return False
        if {self.dtype, other.dtype} & {"object", "str"}:
            return "object" in (self.dtype, other.dtype)
        exact = self.exact_as_float and other.exact_as_float
        return exact or np.result_type(self.dtype, other.dtype).kind != "f"

    def __str__(self) -> str:
        return self.dtype + ("" if self.exact_as_float else " with values that float64 would round")


@functools.lru_cache(maxsize=256)
def _array_dtype_name(dtype: np.dtype[Any]) -> str:
    """Without its byte order, which NumPy makes the native one as it joins."""
    return str(dtype if dtype.isnative else dtype.newbyteorder("="))


def traits_of(value: Any, *, free_axes: Sequence[int] | None = (), widens: bool = False) -> Traits:
    """The traits of a per-row value. `free_axes` may differ between shards; None frees them all."""
    traits: Traits
    if isinstance(value, torch.Tensor):
        traits = {"kind": "tensor", "dtype": dtype_name(value.dtype), "device": home_of(value)}
        if value.is_quantized and value.qscheme() == torch.per_tensor_affine:
            traits["dtype"] = f"{traits['dtype']} of scale {value.q_scale()} from {value.q_zero_point()}"
    elif isinstance(value, np.ndarray):
        kind = value.dtype.kind
        dtype = {"U": "str", "S": "bytes"}.get(kind) or _array_dtype_name(value.dtype)
        traits = {
            "kind": "NumPy array",
            "dtype": Widening.of(value) if widens and kind in "biufUO" else dtype,
        }
    elif is_lazy(value):
        return {"kind": f"lazy {type(value).__name__}", "dtype": str(value.dtype).removeprefix("torch.")}
    else:
        return {"kind": "list"}
    if free_axes is not None:
        sizes = enumerate(value.shape[1:], start=1)
        traits["row shape"] = tuple(None if axis in free_axes else size for axis, size in sizes)
        if widens and value.dtype == object:
            traits["row shape"] = _CELLS
    return traits


def compare_traits(path: str, shards: Iterable[tuple[int, Traits]]) -> None:
    # Each new variant meets every earlier one, so the verdict does not depend on the order.
    known_shards: list[int] = []
    known_traits: list[Traits] = []
    for shard, traits in shards:
        if traits in known_traits:
            continue
        for earlier, known in zip(known_shards, known_traits, strict=True):
            for name, expected in known.items():
                found = traits.get(name)
                is_free = _CELLS in (found, expected) or (
                    isinstance(expected, Widening) and expected.joins(found)
                )
                if found != expected and not is_free:
                    raise _differs(path, name, shard, found, earlier, expected)
        known_shards.append(shard)
        known_traits.append(traits)


def _differs(path: str, trait: str, shard: int, found: Any, earlier: int, expected: Any) -> ContractError:
    kind, fix = _FAULTS[trait]
    fix = DENSE_BESIDE_JAGGED if {expected, found} == {"tensor", "jagged tensor"} else fix
    facts = {"trait": trait, "found": str(found), "expected": str(expected)}
    problem = Sentence("{trait} is {found} in {0}, but {expected} in {1}", (shard, earlier), facts)
    return ContractError(
        problem, kind, path=path, shard=shard, expected=str(expected), found=str(found), fix=fix
    )
