"""Whatever line an exception or a signal handler comes at, a call has done all or nothing."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from interruptions import WRITERS, ctrl_c, lines_of, run_with
from replay_batches import contents

from batchpact.contracts import ContractError, RowIds
from batchpact.contracts.replay import PrioritizedBuffer, streaming
from batchpact.triton_kernels.sum_tree import cpu


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """So that the tree's loops have lines too."""
    monkeypatch.delenv("BATCHPACT_BACKEND", raising=False)
    monkeypatch.setattr(cpu, "_compiled", {})
    monkeypatch.setattr(cpu, "_plain_entries_left", 1 << 60)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # it guards against a power cut, and is slow


def batch(numbers, *, ids):
    plain = {"x": torch.tensor(numbers), "y": np.array(numbers), "z": list(numbers)}
    return plain | ({"id": [f"row{n}" for n in numbers]} if ids else {})


def used(*, ids=False, first=0):
    """Ten of twelve slots are filled, so that three more rows wrap around."""
    buffer = PrioritizedBuffer(
        12, fields={"id": RowIds()} if ids else None, default_priority="largest_stored"
    )
    buffer.add(batch(range(first, first + 6), ids=ids), [1, 2, 3, 4, 5, 6])
    buffer.add(batch(range(first + 6, first + 9), ids=ids))
    buffer.add_row({key: column[0] for key, column in batch([first + 9], ids=ids).items()} | {"x": first + 9})
    return buffer


def observed(buffer):
    """The checksum covers every row, mass and counter, and the last part shows the ids that are taken."""
    state, tree = buffer.state_dict(), buffer._sampler._tree
    stores = buffer._storage.stores.values() if buffer._storage else ()
    taken = [sorted(store.slots.items()) for store in stores if hasattr(store, "slots")]
    return state["checksum"], tree.nodes.tolist(), tree.total, buffer._sampler._largest_mass(), taken


CALLS = {
    "first add": (lambda: PrioritizedBuffer(12), lambda b: b.add(batch([1, 2], ids=False))),
    "quick add": (used, lambda b: b.add(batch([10, 11, 12], ids=False), [7, 8, 9])),
    "add with ids": (lambda: used(ids=True), lambda b: b.add(batch([10, 11, 12], ids=True))),
    "add_row": (used, lambda b: b.add_row({"x": 10, "y": 10, "z": 10}, 0.5)),
    "update": (used, lambda b: b.update([5, 9, 5], [0.5, 7, 0], stamps=[5, 9, 5])),
}
# For the longer calls, the lines from which the buffer can be reached.
OWNERS = re.compile(r"replay/(buffer|ring|journal|priorities|streaming|folder)\.py|sum_tree/tree\.py")


def outcomes(make, call, files):
    call(make())  # so that what is cached runs no line that the later calls skip
    before, done = observed(make()), make()
    points = lines_of(lambda: call(done), files)
    assert observed(done) != before
    return points, [before, observed(done)]


def require_all_or_nothing(make, call, files=WRITERS):
    points, allowed = outcomes(make, call, files)
    seen = set()
    for point in points:
        buffer = make()
        with contextlib.suppress(KeyboardInterrupt):
            run_with(ctrl_c, lambda buffer=buffer: call(buffer), point, files)
        found = observed(buffer)
        assert found in allowed, point
        seen.add(allowed.index(found))
    return seen


@pytest.mark.parametrize("name", CALLS)
def test_an_exception_at_any_line(name):
    assert require_all_or_nothing(*CALLS[name]) == {0, 1}


@pytest.mark.parametrize("name", ["quick add", "update"])
def test_a_handler_that_takes_a_checkpoint_and_returns_at_any_line(name):
    make, call = CALLS[name]
    points, allowed = outcomes(make, call, WRITERS)
    for point in points:
        buffer, seen = make(), []
        run_with(lambda b=buffer, seen=seen: seen.append(observed(b)), lambda b=buffer: call(b), point)
        assert seen[0] in allowed and observed(buffer) == allowed[1], point


def test_gradients_stay_on():
    files, call = re.compile(r"grad_mode|_contextlib"), CALLS["first add"][1]
    for point in lines_of(lambda: call(PrioritizedBuffer(12)), files):
        with torch.enable_grad(), contextlib.suppress(KeyboardInterrupt):
            try:
                run_with(ctrl_c, lambda: call(PrioritizedBuffer(12)), point, files)
            finally:
                assert torch.is_grad_enabled(), point


def test_an_exception_at_any_line_of_a_load(tmp_path):
    (other := used(first=20)).sample(3)
    other.save(tmp_path)
    assert require_all_or_nothing(used, lambda buffer: buffer.load(tmp_path), OWNERS) == {0, 1}
    state = other.state_dict()
    assert require_all_or_nothing(used, lambda buffer: buffer.load_state_dict(state), OWNERS) == {0}


def test_an_exception_at_any_line_of_a_save_leaves_one_whole_checkpoint(tmp_path):
    old, new, loaded, files = used(), used(first=20), used(), re.compile(r"replay/(folder|streaming)\.py")
    old.save(tmp_path)
    seen = set()
    for point in lines_of(lambda: new.save(tmp_path), files):
        old.save(tmp_path)
        with contextlib.suppress(KeyboardInterrupt):
            run_with(ctrl_c, lambda: new.save(tmp_path), point, files)
        loaded.load(tmp_path)
        seen.add(loaded.state_dict()["checksum"])
    assert seen == {buffer.state_dict()["checksum"] for buffer in (old, new)}


@pytest.mark.parametrize("error", [TimeoutError, RuntimeError, SystemExit])
def test_a_handlers_exception_during_the_second_reading_loses_no_rows(error, tmp_path, monkeypatch):
    (other := used(first=20)).save(tmp_path)
    buffer, read_bytes = used(), Path.read_bytes

    def interrupted(path):
        if buffer._storage is None:
            raise error("time is up")
        return read_bytes(path)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Path, "read_bytes", interrupted)
        buffer.load(tmp_path)
    assert observed(buffer) == observed(other)


def test_a_load_that_cannot_be_finished_leaves_an_empty_buffer_that_works(tmp_path, monkeypatch):
    used(first=20).save(tmp_path)
    buffer = used()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(streaming.Saved, "restore", lambda *_: ctrl_c())
        buffer.load(tmp_path)
    next(tmp_path.glob("*/*.safetensors")).unlink()
    with pytest.raises(ContractError, match="is missing"):
        buffer.sample(1)
    assert len(buffer) == 0
    buffer.add({"other": [1]})
    assert contents(buffer.sample(1)[0]) == contents({"other": [1]})
