"""Random annotations, each with a way to make values that keep it or nearly do."""

import collections
import contextlib
import dataclasses
from typing import Annotated, NamedTuple, TypedDict

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from batchpact.contracts import Offsets, Packed, Ragged, Reduced, RowIds, Shared, Within, ragged

AXES = ["b", "b", "n", "n", "d", "2", "_", "#b", "#n", "n+1", "2*b"]
# One that does not apply to a value raises, and is left out.
NEAR_MISSES = [
    lambda v: None,
    lambda v: v[1:],
    lambda v: v[:1],
    lambda v: v[:0],
    lambda v: v[0],
    lambda v: v[None],
    lambda v: v[..., 1:],
    lambda v: v.long() if v.is_floating_point() else v.float(),
    lambda v: v.numpy() if isinstance(v, Tensor) else torch.from_numpy(v),
    lambda v: v.flip(0),
    lambda v: v + 1,
    lambda v: v + v,
    lambda v: [*v[:-1], v[0]],
    lambda v: [*v[:-1], " "],
    lambda v: tuple(v) if isinstance(v, list) else [v],
    lambda v: v.to_padded_tensor(0),
    lambda v: v.transpose(1, 2),
    torch.nn.Parameter,
]


class Values:
    """The sizes of one call. One of the values that it makes may be slightly off."""

    def __init__(self, rng):
        self.rng, self.countdown = rng, rng.randint(-1, 6)
        self.sizes = {name: rng.choice([0, 1, 2, 2, 3, 3]) for name in "bnd"}
        self.lead = [rng.randint(1, 2) for _ in range(rng.randint(0, 2))]
        self.lengths = [rng.randint(0, 3) for _ in range(self.sizes["b"])]

    def shape(self, axes):
        b, n = self.sizes["b"], self.sizes["n"]
        sizes = self.sizes | {"2": 2, "_": self.rng.randint(0, 3), "n+1": n + 1, "2*b": 2 * b}
        sizes |= {"#b": self.rng.choice([1, b]), "#n": self.rng.choice([1, n])}
        return [size for axis in axes for size in ([sizes[axis]] if axis in sizes else self.lead)]

    def offsets(self):
        return torch.tensor(np.cumsum([0, *self.lengths]))

    def make(self, hint):
        value = hint.make(self)
        self.countdown -= 1
        for change in self.rng.sample(NEAR_MISSES, 5) if self.countdown == 0 else ():
            with contextlib.suppress(Exception):
                return change(value)
        return value


Hint = collections.namedtuple("Hint", "annotation make")


def array(rng, first=None):
    axes = rng.choices(AXES, k=rng.randint(0, 2))
    if rng.random() < 0.25:
        axes.insert(rng.randint(0, len(axes)), rng.choice(["...", "*lead"]))
    axes = [first, *axes] if first else axes
    family, dtype = rng.choice([(Float, torch.float32), (Int, torch.int64), (Shaped, torch.bool)])
    if rng.random() < 0.2:
        return Hint(
            family[np.ndarray, " ".join(axes)], lambda v: torch.ones(v.shape(axes), dtype=dtype).numpy()
        )
    return Hint(family[Tensor, " ".join(axes)], lambda v: torch.ones(v.shape(axes), dtype=dtype))


def jagged(rng):
    dim = rng.randint(1, 2)

    def make(v):
        return ragged.from_parts(torch.ones(sum(v.lengths), 2).movedim(0, dim - 1), v.offsets(), dim)

    return Hint(Annotated[Float[Tensor, "b seq 2" if dim == 1 else "b 2 seq"], Ragged(dim)], make)


def scalar(rng):
    cls, value = rng.choice([(int, 1), (float, 0.5), (float, 1), (str, "text"), (int | None, None)])
    return Hint(cls, lambda v: value)


def optional(inner):
    return Hint(inner.annotation | None, lambda v: v.make(inner) if v.rng.random() < 0.7 else None)


def marked(inner, marker):
    return Hint(Annotated[inner.annotation, marker], inner.make)


def listed(inner):
    return Hint(list[inner.annotation], lambda v: [v.make(inner) for _ in range(v.sizes["b"])])


def pair(first, second):
    return Hint(tuple[first.annotation, second.annotation], lambda v: (v.make(first), v.make(second)))


def argument(rng, depth=0):
    leaves = [array, array, array, array, jagged, scalar]
    branches = [
        lambda rng: optional(argument(rng, depth + 1)),
        lambda rng: listed(argument(rng, depth + 1)),
        lambda rng: pair(argument(rng, depth + 1), argument(rng, depth + 1)),
    ]
    return rng.choice(leaves + branches * (depth < 2))(rng)


def field(rng):
    ids = Hint(list[str], lambda v: [f"r{row}" for row in range(v.sizes["b"])])
    hint = rng.choice(
        [
            *[array(rng, "b")] * 3,
            array(rng),
            jagged(rng),
            scalar(rng),
            listed(scalar(rng)),
            listed(array(rng)),
            marked(ids, RowIds()),
            marked(array(rng), Shared()),
            marked(scalar(rng), Reduced(rng.choice(["max", "mean", "collect"]))),
        ]
    )
    return optional(hint) if rng.random() < 0.25 else hint


def typed_dict(rng):
    """A TypedDict whose fields may be missing, and may have a rule that some near misses break."""
    hints = {f"f{index}": field(rng) for index in range(rng.randint(1, 4))}
    hints = {name: marked(h, Within(0, 1)) if rng.random() < 0.3 else h for name, h in hints.items()}
    if rng.random() < 0.3:
        hints["items"] = listed(marked(scalar(rng), Within(0, 0.5)))
    cls = TypedDict(
        "Batch", {name: hint.annotation for name, hint in hints.items()}, total=rng.random() < 0.7
    )
    return Hint(cls, lambda v: {name: v.make(hint) for name, hint in hints.items() if v.rng.random() < 0.95})


def record(rng):
    """A dataclass or a NamedTuple."""
    hints = {f"f{index}": field(rng) for index in range(rng.randint(1, 4))}
    if rng.random() < 0.3:
        tokens = marked(Hint(Float[Tensor, " tokens"], lambda v: torch.ones(sum(v.lengths))), Packed("cuts"))
        hints["tokens"] = optional(tokens) if rng.random() < 0.3 else tokens
        hints["cuts"] = marked(Hint(Int[Tensor, rng.choice(["_", "b+1"])], Values.offsets), Offsets())
    fields = [(name, hint.annotation) for name, hint in hints.items()]
    if rng.random() < 0.3:
        cls = NamedTuple("Record", fields)
    else:
        cls = dataclasses.make_dataclass("Record", fields, slots=rng.random() < 0.3)

    def make(v):
        batch = cls(*map(v.make, hints.values()))
        if hasattr(batch, "__dict__") and v.rng.random() < 0.1:
            batch.extra = torch.ones(2)
        return batch

    return Hint(cls, make)
