"""A field, its mask and the field that it is compared with need only have equally long rows."""

import math
import random

import pytest
import torch

from batchpact.contracts import Close, ContractError, Finite, Mask, Offsets, Packed, Positions, check, ragged
from batchpact.contracts.values import object_array

# For each rule: a healthy entry, given whether the mask keeps it and how many it kept before, and a fault.
RULES = [
    (Finite(where="mask"), lambda is_kept, before: 1 if is_kept else math.nan, math.inf),
    (Positions("mask"), lambda is_kept, before: before if is_kept else 9, 50),
    (Close("ones", atol=0.1, where="mask"), lambda is_kept, before: 1 if is_kept else 9, 50),
    (Mask(within="mask"), lambda is_kept, before: is_kept and before % 2, 2),
]


def with_holes(rows):
    width = max(map(len, rows)) + 1
    values = torch.cat(
        [torch.cat([row, row.new_full((width - len(row), *row.shape[1:]), 7)]) for row in rows]
    )
    offsets, lengths = torch.arange(len(rows) + 1) * width, torch.tensor([len(row) for row in rows])
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths=lengths), []


RAGGED = [
    with_holes,
    lambda rows: (ragged.pack(rows, dim=1), []),
    lambda rows: (torch.cat(rows), [Packed("offsets")]),
    lambda rows: (torch.cat(rows).numpy(), [Packed(lengths="lengths")]),
    lambda rows: (rows, []),
    lambda rows: ([row.tolist() for row in rows], []),
    lambda rows: (object_array([row.numpy() for row in rows]), []),
]
DENSE = [
    lambda rows: (torch.stack(rows), []),
    lambda rows: (torch.stack(rows, 1).transpose(0, 1), []),
    lambda rows: (torch.stack(rows[::-1]).numpy()[::-1], []),
]


def laid_out(lay, rows, further_axes, dtype):
    tensors = [torch.tensor(row, dtype=dtype).reshape(len(row), *[1] * len(further_axes)) for row in rows]
    return lay([row.expand(len(row), *further_axes).contiguous() for row in tensors])


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_the_verdict_does_not_depend_on_how_each_field_lies(backend, monkeypatch):
    monkeypatch.setenv("BATCHPACT_BACKEND", backend)
    draw = random.Random(0)
    for _ in range(400):
        lengths = [draw.randint(0, 3) for _ in range(draw.randint(1, 4))]
        lengths = lengths[:1] * len(lengths) if draw.random() < 0.4 else lengths
        layouts = RAGGED + DENSE * 2 * (len(set(lengths)) == 1)
        rule, healthy, fault = draw.choice(RULES)
        axes = () if isinstance(rule, Positions) else draw.choice([(), (1,), (2,), (2, 3)])
        mask = [[draw.random() < 0.7 for _ in range(length)] for length in lengths]
        rows = [[healthy(is_kept, sum(row[:at])) for at, is_kept in enumerate(row)] for row in mask]
        kept = [(row, at) for row in range(len(mask)) for at in range(lengths[row]) if mask[row][at]]
        bad_row, at = draw.choice(kept) if kept and draw.random() < 0.5 else (None, None)
        if bad_row is not None:
            rows[bad_row][at] = fault

        batch = {"offsets": torch.tensor([0, *lengths]).cumsum(0), "lengths": torch.tensor(lengths)}
        fields = {"offsets": [Offsets()]}
        for name, *content in (
            ("x", rows, axes, torch.float32),
            ("mask", mask, (), draw.choice([torch.bool, torch.int64, torch.float16])),
            ("ones", [[1] * length for length in lengths], axes, torch.int32),
        ):
            batch[name], fields[name] = laid_out(draw.choice(layouts), *content)
        fields = {name: markers for name, markers in fields.items() if markers} | {"x": [*fields["x"], rule]}
        if bad_row is None:
            check(batch, fields=fields)
        else:
            with pytest.raises(ContractError) as caught:
                check(batch, fields=fields)
            assert (caught.value.path, caught.value.kind, caught.value.row) == ("x", "value", bad_row)
