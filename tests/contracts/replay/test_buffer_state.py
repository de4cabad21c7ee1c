import collections
import copy
import dataclasses
import io
import pickle
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from replay_batches import Mode, as_version_1, contents, reloaded, rollout, used

from batchpact.contracts import ContractError, Padded
from batchpact.contracts.replay import PrioritizedBuffer, PrioritizedSampler


def future(buffer):
    draws = [buffer.sample(size) for size in (1, 1, 1, 12)]
    return contents([draws, buffer.add(rollout(range(12, 16))), buffer.sample(12), buffer.state_dict()])


@pytest.mark.parametrize(
    "resume",
    [
        lambda buffer: reloaded(buffer, PrioritizedBuffer(10)),
        lambda buffer: reloaded(buffer, used(seed=1)),
        copy.deepcopy,
        lambda buffer: pickle.loads(pickle.dumps(buffer)),
    ],
)
def test_a_buffer_continues_with_identical_batches(resume):
    original = used()
    resumed = resume(original)
    assert future(resumed) == future(original)


def test_the_version_1_sample_still_loads_and_is_what_we_write():
    stored = torch.load(Path(__file__).parent / "samples/buffer_v1.pt", weights_only=True)
    assert contents(stored) == contents(as_version_1(used().state_dict()))
    resumed = PrioritizedBuffer(10)
    resumed.load_state_dict(stored)
    assert future(resumed) == future(used())


def test_an_empty_state_lifts_the_contract():
    buffer = reloaded(PrioritizedBuffer(10), used())
    buffer.add({"x": [1]})
    assert buffer.sample(1)[0] == {"x": [1]}


def tensors_in(value):
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif isinstance(value, torch.Tensor):
        yield value


def test_a_state_shares_no_memory_with_a_buffer():
    original, resumed = used(), PrioritizedBuffer(10)
    resumed.load_state_dict(state := original.state_dict())
    for tensor in tensors_in(state):
        tensor.zero_()
    assert future(original) == future(resumed) == future(used())


@pytest.mark.parametrize(
    "cell",
    [
        b"",
        2**100,
        "\N{SNOWMAN}",
        frozenset({1}),
        ("opaque", 1),
        {1: 2, (3,): 4},
        collections.OrderedDict(b=1, a=2),
        collections.UserDict(a=1),
        types.SimpleNamespace(a=[1]),
        Mode.GREEDY,
        np.str_("x"),
        np.zeros((0, 3), ">i2"),
        np.array([(1, 2.0)], [("a", "i1"), ("b", "f4")]),
        np.array([[None], [{}]]),
        np.arange(6).reshape(2, 3).T,
        torch.ones(3, 3, dtype=torch.bool)[:1, 0],
        torch.float16,
    ],
    ids=lambda cell: type(cell).__name__,
)
def test_ordinary_cells_load_with_weights_only(cell):
    buffer = PrioritizedBuffer(1)
    buffer.add({"cells": [cell]})
    assert contents(reloaded(buffer, PrioritizedBuffer(1)).sample(1)[0]) == contents({"cells": [cell]})


def test_opaque_cells_need_a_trusting_load():
    buffer, resumed, stream = PrioritizedBuffer(2), PrioritizedBuffer(2), io.BytesIO()
    buffer.add({"images": [image := Image.new("RGB", (2, 2), "red")]})
    with pytest.raises(pickle.UnpicklingError, match=r"PIL\.Image\.Image"):
        reloaded(buffer, resumed)
    torch.save(buffer.state_dict(), stream)
    resumed.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=False))
    assert resumed.sample(1)[0] == {"images": [image]}


def test_a_class_is_found_by_name_or_as_the_schema():
    @dataclasses.dataclass
    class Local:
        x: torch.Tensor

    buffer = PrioritizedBuffer(2)
    buffer.add(Local(torch.ones(2)))
    with pytest.raises(
        ContractError, match=r"(?s)needs the class .*Local.*give the class as the buffer's schema"
    ):
        reloaded(buffer, PrioritizedBuffer(2))
    for resumed in (reloaded(buffer, PrioritizedBuffer(2, schema=Local)), copy.deepcopy(buffer)):
        assert contents(resumed.sample(2)[0]) == contents(Local(torch.ones(2)))
    grown = dataclasses.make_dataclass("Local", [("x", torch.Tensor), ("y", torch.Tensor)])
    with pytest.raises(ContractError, match="had y"):
        reloaded(buffer, PrioritizedBuffer(2, schema=grown))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: next(tensors_in(state["batches"])).add_(1), "changed since it was saved"),
        (lambda state: state["batches"].pop(), "changed since it was saved"),
        (lambda state: state["batches"][0][2]["ids"].reverse(), "changed since it was saved"),
        (lambda state: state.update(batches=None), "changed since it was saved"),
        (
            lambda state: state.update(sampler=PrioritizedSampler(10).state_dict()),
            "changed since it was saved",
        ),
        (lambda state: state["sampler"]["masses"].zero_(), "changed since it was saved"),
        (lambda state: state.pop("kinds"), "lacks 'kinds'"),
        (lambda state: state.update(version=3), "unknown version"),
        (lambda state: state.update(version=1), "has unknown 'markers'"),
        (lambda state: state["markers"].clear(), "changed since it was saved"),
        (lambda state: state.update(state["sampler"]), "not a state of this class"),
        (lambda state: state.update(used(alpha=1).state_dict()), "the same alpha"),
        (
            lambda state: state.update(used(fields={"extras.pixels": Padded(1)}).state_dict()),
            "another marker",
        ),
    ],
)
def test_a_damaged_or_mismatched_state_is_refused_and_changes_nothing(damage, message):
    buffer = used(seed=1)
    before, state = contents(buffer.state_dict()), used().state_dict()
    damage(state)
    with pytest.raises(ContractError, match=message):
        buffer.load_state_dict(state)
    assert contents(buffer.state_dict()) == before
