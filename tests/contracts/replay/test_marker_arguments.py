"""A state loads only under the arguments that it was saved under."""

import functools
import operator
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from replay_batches import contents, per_row, reloaded, with_arguments
from rollouts import refused
from torch import ones, tensor

from batchpact.contracts import Fill, Packed, Padded, Reduced, Rows
from batchpact.contracts.replay import PrioritizedBuffer


def saved_under(marker):
    buffer = PrioritizedBuffer(4, fields={"x": marker} if marker else None)
    buffer.add({"x": ones(2, 2, 2), "a": tensor([1, 1]), "b": tensor([1, 1]), "lengths": tensor([1, 1])})
    return buffer


def lengths_in(name):
    return lambda batch: batch[name]


@pytest.mark.parametrize(
    "markers",
    [
        lambda: (Padded(1, 0), Padded(1, -1, "left")),
        lambda: (Padded(1, side="left"), Padded(1)),
        lambda: (Padded(1), Padded(2)),
        lambda: (Rows("n"), Rows("m")),
        lambda: (Rows(), Rows(dim=1)),
        lambda: (Rows(dim=1), Rows()),
        lambda: (Fill(0), Fill(None)),
        lambda: (Fill(torch.arange(500)), Fill(torch.arange(500).clamp(max=498))),
        lambda: (Fill(types.SimpleNamespace(a=1)), Fill(types.SimpleNamespace(a=2))),
        lambda: (Reduced("min"), Reduced("max")),
        lambda: (Reduced(min), Reduced(max)),
        lambda: (Reduced(np.mean), Reduced(np.median)),
        lambda: (Reduced(lambda v: v[0] + 2), Reduced(lambda v: v[0] * 2)),
        lambda: (
            Reduced(functools.partial(np.quantile, q=0.5)),
            Reduced(functools.partial(np.quantile, q=0.9)),
        ),
        lambda: (Packed(lengths="a"), Packed(lengths="b")),
        lambda: (Packed(lengths=lambda batch: batch["a"]), Packed(lengths=lambda batch: batch["b"])),
        lambda: (Packed(lengths=lengths_in("a")), Packed(lengths=lengths_in("b"))),
        lambda: (Packed(lengths=operator.itemgetter("a")), Packed(lengths=operator.itemgetter("b"))),
        lambda: (Packed(lengths="lengths"), Packed(lengths=functools.partial(per_row, scale=1))),
    ],
)
def test_other_arguments_are_refused_and_the_same_made_afresh_are_not(markers):
    (saved, other), (again, _) = markers(), markers()
    buffer = saved_under(saved)
    assert len(reloaded(buffer, PrioritizedBuffer(4, fields={"x": again}))) == 2
    with refused("saved under another", "x"):
        reloaded(buffer, resumed := PrioritizedBuffer(4, fields={"x": other}))
    assert not len(resumed)


@pytest.mark.parametrize(
    ("saved", "other"),
    [(Padded(1, 0), Padded(1, 0.0)), (None, Fill(0)), (Fill(0), Rows()), (None, Rows("n"))],
)
def test_a_change_that_alters_no_row_is_accepted(saved, other):
    assert len(reloaded(saved_under(saved), PrioritizedBuffer(4, fields={"x": other}))) == 2


def test_what_a_function_has_logged_is_no_part_of_it():
    def logging():
        log = []
        return Packed(lengths=lambda batch: log.append(1) or batch["a"])

    assert len(reloaded(saved_under(logging()), PrioritizedBuffer(4, fields={"x": logging()}))) == 2


def test_the_version_2_sample_still_loads_and_is_what_we_write():
    stored = torch.load(Path(__file__).parent / "samples/buffer_v2.pt", weights_only=True)
    fields, batch = with_arguments()
    original, resumed = PrioritizedBuffer(2, fields=fields), PrioritizedBuffer(2, fields=fields)
    original.add(batch)
    assert contents(original.state_dict()) == contents(stored)
    resumed.load_state_dict(stored)
    assert contents(resumed.sample(2)[0]) == contents(batch | {"peak": None})
