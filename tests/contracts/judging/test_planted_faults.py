"""One fault at a random place, in every layout and dtype, against an oracle in plain Python."""

import itertools
import math
import random
import re

import numpy as np
import pytest
import torch

from batchpact.contracts import (
    Close,
    ContractError,
    Finite,
    Mask,
    Offsets,
    Packed,
    Padded,
    Positions,
    Rows,
    Within,
    check,
    check_shards,
    ragged,
)

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
]
DENSE = ["dense", "strided", "padded", "across", "numpy"]
CUT = ["packed", "lengths", "jagged", "holes", "lists", "tensors", "objects"]


def is_bad(rule, values, mask, other):
    kept = [value for value, keep in zip(values, mask, strict=True) if keep]
    if isinstance(rule, Finite):
        return not all(map(math.isfinite, kept if rule.where else values))
    if isinstance(rule, Within):
        return not all(rule.low <= value <= rule.high for value in (kept if rule.where else values))
    if isinstance(rule, Positions):
        return kept != list(range(len(kept)))
    if isinstance(rule, Close):
        gaps = [abs(a - b) for a, b, keep in zip(values, other, mask, strict=True) if keep or not rule.where]
        return not sum(gaps) <= rule.atol * len(gaps)
    text = "".join({0: "0", 1: "1"}.get(value, "?") for value in values)
    pattern = {None: "[01]*", "right": "1*0*", "left": "0*1*", "both": "0*1*0*"}[rule.side]
    is_outside = rule.within and sum(kept) != sum(values)
    return not re.fullmatch(pattern, text) or bool(is_outside) or (rule.nonempty == "row" and "1" not in text)


def random_rule(rng):
    where = rng.choice([None, "mask"])
    side, nonempty = rng.choice([None, "right", "left", "both"]), rng.choice([None, "row"])
    return rng.choice(
        [
            Finite(where=where),
            Within(1, 5, where=where),
            Positions("mask"),
            Close("other", atol=0.25, where=where),
            Mask(side, within=where, nonempty=nonempty),
        ]
    )


def healthy_row(rng, rule, length):
    mask = [int(rng.random() < 0.7) for _ in range(length)]
    values = [rng.randint(1, 5) for _ in range(length)]
    if isinstance(rule, Positions):
        values = [
            n - 1 if keep else v for n, keep, v in zip(itertools.accumulate(mask), mask, values, strict=True)
        ]
    elif isinstance(rule, Mask):
        start = 0 if rule.side == "right" or not length else rng.randrange(length)
        stop = length if rule.side == "left" or not length else rng.randint(start + 1, length)
        values = [int(start <= token < stop) for token in range(length)]
        mask = list(map(max, mask, values))
    return values, mask, list(values)


def laid_out(layout, rows, width, dtype):
    """The field, and its markers."""
    tensors = [torch.tensor(row, dtype=torch.float64).to(dtype) for row in rows]
    if layout in DENSE:
        dense = torch.stack(tensors) if rows else torch.empty(0, width, dtype=dtype)
        if layout == "numpy":
            array = (dense.float() if dtype is torch.bfloat16 else dense).numpy()
            return array[::-1].copy()[::-1], []
        strided = torch.stack([dense, dense], 2)[..., 0] if layout == "strided" else dense
        return (
            (dense.T, [Rows(dim=1)]) if layout == "across" else (strided, [Padded(1)] * (layout == "padded"))
        )
    if layout in ("packed", "lengths"):
        packed = torch.cat([*tensors, torch.empty(0, dtype=dtype)])
        return packed, [Packed("cuts") if layout == "packed" else Packed(lengths="lengths")]
    if layout in ("lists", "tensors") or not rows:
        return (rows if layout == "lists" else tensors), []
    if layout == "objects":
        return np.fromiter(map(np.array, rows), dtype=object, count=len(rows)), []
    if layout == "jagged":
        return ragged.pack(tensors, dim=1), []
    gapped = torch.cat([part for row in tensors for part in (row, torch.full((1,), 77).to(dtype))])
    offsets = torch.tensor([0, *itertools.accumulate(len(row) + 1 for row in rows)])
    lengths = torch.tensor(list(map(len, rows)))
    return torch.nested.nested_tensor_from_jagged(gapped, offsets, lengths), []


def test_every_planted_fault_is_caught_at_its_row_and_no_healthy_batch_is_refused(backend, device):
    rng, seen = random.Random(0), set()
    for _ in range(150 if backend == "triton" else 2000):
        rule, dtype = random_rule(rng), rng.choice(FLOATS * 2 + INTEGERS)
        layouts, width = rng.choice([DENSE + CUT, CUT]), rng.randint(2, 12)
        shortest = 1 if getattr(rule, "nonempty", None) else 0
        lengths = [rng.randint(shortest, 12) if layouts is CUT else width for _ in range(rng.randint(0, 6))]
        rows = [healthy_row(rng, rule, length) for length in lengths]
        if any(lengths) and rng.random() < 0.7:
            values = rng.choice([row for row in rows if row[0]])[0]
            odd = [math.nan, math.inf, -math.inf, 0.5, -1] if dtype.is_floating_point else []
            values[rng.randrange(len(values))] = rng.choice([0, 1, 6, 40, *odd])
        expected = next((index for index, row in enumerate(rows) if is_bad(rule, *row)), None)

        batch = {"lengths": lengths, "cuts": torch.tensor([0, *itertools.accumulate(lengths)])}
        fields, chosen = {"cuts": Offsets()}, rng.choices(layouts, k=3)
        dtypes = dtype, rng.choice([torch.bool, *FLOATS, *INTEGERS]), rng.choice(FLOATS + INTEGERS)
        for index, name in enumerate(["values", "mask", "other"]):
            value, markers = laid_out(chosen[index], [row[index] for row in rows], width, dtypes[index])
            batch[name] = value.to(device) if isinstance(value, torch.Tensor) else value
            fields[name] = [*(markers or [Rows()]), *[rule] * (name == "values")]
        try:
            check(batch, fields=fields) if rng.random() < 0.5 else check_shards([batch], fields=fields)
            found = None
        except ContractError as error:
            assert (error.path, error.kind) == ("values", "value"), error
            found = error.row
        assert found == expected, (rule, chosen, dtypes, rows)
        seen.add((type(rule), expected is None))
    assert len(seen) == 10


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_floats_of_eight_bits(dtype):
    check({"x": torch.tensor([1.0, 2.0]).to(dtype)}, fields={"x": Within(1, 2)})
    with pytest.raises(ContractError, match="row 1 is nan"):
        check({"x": torch.tensor([1.0, math.nan]).to(dtype)}, fields={"x": Finite()})
