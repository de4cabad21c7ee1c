"""A NonTensorStack in a result behaves like one from tensordict's own constructors."""

import copy
import pickle

import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from batchpact.contracts import concat, select, split

pytestmark = pytest.mark.tensordict

CELLS = {
    "strings": ["a", "b", "c"],
    "mixed": [1, None, 2.5],
    "collections": [{"role": "user"}, [1, 2], (3,)],
    "objects": [range(1), "b", range(3)],
}
OPERATIONS = {
    "concat": lambda batch: concat([batch[:1], batch[1:]]),
    "select": lambda batch: select(batch, [0, 1, 2]),
    "split": lambda batch: split(batch, 1)[0],
    "views": lambda batch: split(batch, 1, copy=False)[0],
}


def constructed(cells, device=None):
    stack = NonTensorStack(*(NonTensorData(cell, device=device) for cell in cells))
    return TensorDict({"x": torch.arange(len(cells)), "cells": stack}, [len(cells)], device=device)


def seen(batch):
    stack = batch.get("cells")
    members = [(type(m), m.batch_size, m.device, m.is_locked) for m in getattr(stack, "tensordicts", ())]
    return type(stack), stack.batch_size, stack.device, stack.is_locked, stack.names, stack.tolist(), members


def assign_a_row(batch):
    batch[1] = batch[0].clone()
    return batch


def assign_a_cell(batch):
    batch.get("cells")[1] = NonTensorData("new")
    return batch


def change_a_member(batch):
    batch.get("cells").tensordicts[1].data = "new"
    return batch


def lock_a_member(batch):
    batch.get("cells").tensordicts[1].lock_()
    return batch


def name_the_axis(batch):
    batch.names = ["rows"]
    return batch


USES = {
    "as it is": lambda batch: batch,
    "index": lambda batch: batch[1],
    "slice": lambda batch: batch[1:],
    "gather": lambda batch: batch[torch.tensor([2, 0])],
    "assign a row": assign_a_row,
    "assign a cell": assign_a_cell,
    "change a member": change_a_member,
    "lock a member": lock_a_member,
    "name the axis": name_the_axis,
    "lock": lambda batch: batch.lock_(),
    "lock and unlock": lambda batch: assign_a_cell(batch.lock_().unlock_()),
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
    "pickle and change": lambda batch: change_a_member(pickle.loads(pickle.dumps(batch))),
    "deepcopy": copy.deepcopy,
    "clone": lambda batch: batch.clone(),
    "to cpu": lambda batch: batch.to("cpu"),
    "to meta": lambda batch: batch.to("meta"),
    "consolidate": lambda batch: batch.consolidate(),
    "cat": lambda batch: torch.cat([batch, batch]),
}


@pytest.mark.parametrize("use", USES)
def test_a_result_behaves_like_a_constructed_stack(use):
    for cells in CELLS.values():
        for device in (None, "cpu"):
            result = select(constructed(cells, device), [0, 1, 2])
            assert seen(USES[use](result)) == seen(USES[use](constructed(cells, device)))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_result_shares_no_member_with_its_input(operation):
    for cells in CELLS.values():
        batch = constructed(cells)
        result = OPERATIONS[operation](batch)
        members = [*batch.get("cells").tensordicts, *result.get("cells").tensordicts]
        assert len(set(map(id, members))) == 2 * len(cells)
        change_a_member(result).lock_()
        assert seen(batch) == seen(constructed(cells))


def mutable_state(member):
    values = [*vars(member).values(), *vars(member._tensordict).values(), *member._non_tensordict.values()]
    return {id(value) for value in values if isinstance(value, dict | list | set | TensorDict)}


def test_the_members_of_a_repeated_row_share_no_state():
    result = select(constructed(["a", "b"]), [0, 0, 0])
    first, second, _ = result.get("cells").tensordicts
    assert not mutable_state(first) & mutable_state(second)
    assert change_a_member(result).get("cells").tolist() == ["a", "new", "a"]
