"""Checkpoints that release 0.1.0 wrote, for each kind of field and each container."""

import json
from pathlib import Path

import pytest
import torch
from released_batches import (
    CAPACITY,
    CASES,
    OLD_DEFAULTS,
    STORED_ROWS,
    ByStage,
    by_stage,
    contents,
    every_row,
    go_on,
    numbers_of,
    rewards,
)
from replay_batches import as_version_1

from batchpact.contracts.replay import PrioritizedBuffer

SAMPLES = Path(__file__).parent / "samples"
CONTINUED = json.loads((SAMPLES / "continued.json").read_text())
NAMES = sorted({*CASES, *(path.stem for path in SAMPLES.glob("buffers/*.pt"))})

# Only loading is tried on the newest tensordict too: what a tensorclass holds differs between its versions.
each_case = pytest.mark.parametrize("name", NAMES)
each_case_on_each_tensordict = pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.tensordict] * name.startswith("tensor_")) for name in NAMES],
)


def stored(name):
    CASES[name].make([0])  # loading imports no class, and DataProto is imported only here
    return torch.load(SAMPLES / f"buffers/{name}.pt", weights_only=CASES[name].weights_only)


def resumed(name):
    buffer = CASES[name].empty()
    buffer.load_state_dict(stored(name))
    return buffer


@each_case_on_each_tensordict
def test_every_row_loads(name):
    assert contents(every_row(resumed(name))) == contents(CASES[name].sampled(STORED_ROWS))


@each_case_on_each_tensordict
def test_a_loaded_buffer_continues_as_the_release_did(name):
    buffer = resumed(name)
    samples = go_on(buffer, CASES[name].make)
    assert {"draws": numbers_of(samples), "stale_updates": buffer.stale_updates} == CONTINUED
    for batch, draw in samples:
        assert contents(batch) == contents(CASES[name].sampled(draw.stamps.tolist()))


@each_case
def test_the_same_calls_write_the_same_state(name):
    assert contents(as_version_1(CASES[name].used().state_dict())) == contents(stored(name))


@each_case
def test_a_loaded_buffer_writes_the_same_state(name):
    state = resumed(name).state_dict()
    assert contents(as_version_1(state)) == contents(stored(name))
    assert contents(state) == contents(CASES[name].used().state_dict())
    CASES[name].empty().load_state_dict(state)


def test_rows_load_although_their_derived_size_was_saved_wrong():
    """Release 0.1.0 saved the size of the first batch, 4, beside these 6 rows."""
    buffer = PrioritizedBuffer(CAPACITY)
    buffer.load_state_dict(torch.load(SAMPLES / "stale_size.pt", weights_only=True))
    assert contents(every_row(buffer).reward) == contents(rewards(STORED_ROWS))


@pytest.mark.parametrize("name", OLD_DEFAULTS)
def test_a_state_saved_under_an_old_default_opens_and_goes_on(name):
    make, buffer, again = OLD_DEFAULTS[name], PrioritizedBuffer(4), PrioritizedBuffer(4)
    buffer.load_state_dict(torch.load(SAMPLES / f"old_defaults/{name}.pt", weights_only=False))
    buffer.add(make(3))
    again.load_state_dict(buffer.state_dict())
    assert again.sample(4)[0]["x"].tolist() == [0, 1, 2, 3]
    row = again.sample(1)[0]
    assert contents(row) == contents(make(row["x"].item()))


def test_a_state_opens_although_the_release_passed_over_a_typed_dict_in_its_schema():
    buffer, again = PrioritizedBuffer(4, schema=ByStage), PrioritizedBuffer(4, schema=ByStage)
    buffer.load_state_dict(torch.load(SAMPLES / "unread_typed_dict.pt", weights_only=True))
    again.load_state_dict(buffer.state_dict())
    assert contents(again.sample(3)[0]) == contents(by_stage([0, 1, 2]))
