"""`split(..., copy=False)`: the same parts, over the batch's own memory."""

import numpy as np
import pytest
import torch
from random_calls import Case
from rollouts import plain, rollout
from tensordict import NonTensorStack, TensorDict
from verl import DataProto

from batchpact.contracts import Packed, ragged, split
from batchpact.contracts.values import object_array


def memory(tensor):
    return (tensor.values() if tensor.is_nested else tensor).untyped_storage().data_ptr()


@pytest.mark.parametrize("parts", [1, 3, [4, 0, 2]])
@pytest.mark.parametrize("name", ["reward", "input_ids", "position_ids", "log_probs"])
def test_dense_packed_and_jagged_fields_share_memory_only_if_asked(name, parts, backend, device):
    batch = rollout(range(6), device)
    views, copies = split(batch, parts, copy=False), split(batch, parts)
    assert plain(views) == plain(copies)
    assert {memory(getattr(part, name)) for part in views} == {memory(getattr(batch, name))}
    assert memory(getattr(batch, name)) not in {memory(getattr(part, name)) for part in copies}


def test_a_write_to_a_part_reaches_its_rows_of_the_batch():
    batch = {"x": torch.zeros(2, 4).T, "inner": {"y": np.zeros(4)}, "objects": object_array([0] * 4)}
    last = split(batch, [3, 1], copy=False)[1]
    last["x"][:], last["inner"]["y"][:], last["objects"][:] = 1, 1, 1
    assert batch["x"][:, 0].tolist() == batch["inner"]["y"].tolist() == list(batch["objects"]) == [0, 0, 0, 1]


@pytest.mark.parametrize("parts", [1, 2])
def test_lists_and_containers_are_new(parts):
    batch = {"inner": {"cells": [[0], [1]]}}
    first = split(batch, parts, copy=False)[0]
    assert first["inner"]["cells"][0] is batch["inner"]["cells"][0]
    first["inner"]["cells"].clear()
    first["inner"].clear()
    first.clear()
    assert batch == {"inner": {"cells": [[0], [1]]}}


def test_gradients_flow_through_the_views():
    dense, packed, values = (torch.ones(n, requires_grad=True) for n in (2, 3, 3))
    cuts = torch.tensor([0, 1, 3])
    batch = {"dense": dense, "packed": packed, "cuts": cuts, "jagged": ragged.from_parts(values, cuts, 1)}
    parts = split(batch, 2, copy=False, fields={"packed": Packed("cuts")})
    sums = [part["dense"].sum() + part["packed"].sum() + part["jagged"].values().sum() for part in parts]
    (2 * sums[0] + 3 * sums[1]).backward()
    assert dense.grad.tolist() == [2, 3]
    assert packed.grad.tolist() == values.grad.tolist() == [2, 3, 3]


@pytest.mark.tensordict
def test_a_tensordict_splits_as_its_own_chunk_does():
    contents = {"x": torch.arange(8).view(4, 2), "inner": {"y": torch.arange(4)}}
    batch = TensorDict({**contents, "uid": NonTensorStack(*"abcd")}, [4])
    for part, chunk in zip(split(batch, 2, copy=False), batch.chunk(2), strict=True):
        assert (part.batch_size, part.get("uid").tolist()) == (chunk.batch_size, chunk.get("uid").tolist())
        for key in ("x", ("inner", "y")):
            assert (plain(part[key]), part[key].data_ptr()) == (plain(chunk[key]), chunk[key].data_ptr())


def test_a_data_proto_splits_as_its_own_chunk_does():
    columns = {"uid": object_array(list("abcd")), "score": np.arange(4.0)}
    batch = DataProto.from_dict({"x": torch.arange(8).view(4, 2)}, columns, {"temperature": 1.0})
    for part, chunk in zip(split(batch, 2, copy=False), batch.chunk(2), strict=True):
        assert plain(part) == plain(chunk)
        assert part.batch["x"].data_ptr() == chunk.batch["x"].data_ptr()
        for name, column in batch.non_tensor_batch.items():
            assert np.shares_memory(part.non_tensor_batch[name], column)


def without_aliasing(outline):
    if isinstance(outline, dict):
        return {key: without_aliasing(part) for key, part in outline.items() if key not in ("in", "is")}
    return list(map(without_aliasing, outline)) if isinstance(outline, list | tuple) else outline


def test_random_batches_give_the_same_parts_with_and_without_a_copy():
    for case in map(Case, range(60)):
        views, copies = (without_aliasing(case.outcome(name, 0)) for name in ("views", "split"))
        assert views == copies, f"seed {case.seed}"
