"""Pickles that release 0.1.0 wrote. They name classes by the modules that defined them then."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from released_batches import (
    ERROR,
    MARKERS,
    PICKLED_CASE,
    SCHEMA,
    STORED_ROWS,
    contents,
    every_row,
    go_on,
    numbers_of,
    unfused,
    used_sampler,
)

from batchpact.contracts import ContractError, Schema
from batchpact.contracts.replay import Draw, PrioritizedBuffer, PrioritizedSampler

SAMPLES = Path(__file__).parent / "samples"
CONTINUED = json.loads((SAMPLES / "continued.json").read_text())


def unpickled(name):
    return pickle.loads((SAMPLES / f"pickles/{name}.pkl").read_bytes())


def test_a_buffer_has_every_row():
    buffer = unpickled("buffer")
    assert type(buffer) is PrioritizedBuffer
    assert contents(buffer.state_dict()) == contents(PICKLED_CASE.used().state_dict())
    assert contents(every_row(buffer)) == contents(PICKLED_CASE.sampled(STORED_ROWS))


def test_a_buffer_continues_as_the_release_did():
    buffer = unpickled("buffer")
    samples = go_on(buffer, PICKLED_CASE.make)
    assert {"draws": numbers_of(samples), "stale_updates": buffer.stale_updates} == CONTINUED
    for batch, draw in samples:
        assert contents(batch) == contents(PICKLED_CASE.sampled(draw.stamps.tolist()))


def test_a_buffer_keeps_its_schema_and_its_ids():
    buffer, batch = unpickled("buffer"), PICKLED_CASE.make([8])
    with pytest.raises(ContractError, match=r"Int\[Tensor, 'b seq'\]") as caught:
        buffer.add(batch | {"tokens": torch.ones(1, 2)})
    assert caught.value.path == "tokens"
    with pytest.raises(ContractError, match="'row7' repeats"):
        buffer.add(PICKLED_CASE.make([7]))


def test_a_sampler_continues_as_the_release_did():
    sampler = unpickled("sampler")
    assert type(sampler) is PrioritizedSampler
    assert contents(sampler.state_dict()) == contents(used_sampler().state_dict())
    assert {"draws": numbers_of(go_on(sampler, len)), "stale_updates": sampler.stale_updates} == CONTINUED


def test_a_draw_keeps_its_fields():
    draw = unpickled("draw")
    assert type(draw) is Draw
    assert numbers_of([draw]) == CONTINUED["draws"][:1]


def test_an_unfused_pair_keeps_its_type():
    assert contents(unpickled("unfused")) == contents(unfused([1, 2]))


def test_markers_equal_new_ones():
    markers = unpickled("markers")
    assert markers == MARKERS
    assert [(hash(each), repr(each)) for each in markers] == [(hash(each), repr(each)) for each in MARKERS]


def test_a_schema_keeps_its_class_and_markers():
    schema = unpickled("schema")
    assert (type(schema), schema.cls, schema.fields) == (Schema, SCHEMA.cls, SCHEMA.fields)


def test_an_error_keeps_its_parts():
    error = unpickled("error")
    assert type(error) is ContractError
    assert (error.path, error.shard, error.expected, error.found) == ("a.b", 1, "2 rows", 0)
    assert (error.problem, error.fix) == ("is absent", "mark it Fill(None)")
    assert str(error) == str(ERROR)
