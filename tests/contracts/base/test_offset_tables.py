import concurrent.futures
import contextlib
import pickle
import weakref

import numpy as np
import pytest
import torch
from syncs import counted_syncs

from batchpact.contracts import ContractError
from batchpact.contracts.base import host_copies
from batchpact.contracts.base.offsets import OffsetTable, host_ints, prefetch, read_offsets
from batchpact.contracts.base.selections import Ranges


def test_a_table_describes_its_rows():
    offsets = torch.tensor([0, 2, 2, 7], dtype=torch.int32)
    table = read_offsets(offsets)
    assert (table.rows, table.total, table.min_length, table.max_length) == (3, 7, 0, 5)
    assert table.tensor is offsets
    assert not table.host.flags.writeable
    assert not table.lengths.flags.writeable
    assert table.same_lengths(OffsetTable.from_lengths([2, 0, 5], "cpu"))
    assert not table.same_lengths(OffsetTable.from_lengths([2, 5, 0], "cpu"))
    derived = [
        table.take(np.array([2, 0])),
        OffsetTable.concat([table, table]),
        *Ranges([1, 0, 2]).of_table(table),
    ]
    assert [each.tensor.tolist() for each in derived] == [
        [0, 5, 7],
        [0, 2, 2, 7, 9, 9, 14],
        [0, 2],
        [0],
        [0, 0, 5],
    ]
    assert {each.tensor.dtype for each in derived} == {torch.int32}


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        (torch.tensor([1, 2]), "start at 0"),
        (torch.tensor([0, 3, 2]), "fall at entry 2"),
        (torch.tensor([0, 2**63 - 1, -2]), "fall at entry 2"),
        (torch.tensor([0.0, 1.0]), "float32"),
        (torch.tensor([False, True]), "bool"),
        (torch.tensor([[0, 1]]), r"shape \(1, 2\)"),
        (torch.tensor([], dtype=torch.int64), r"shape \(0,\)"),
        (torch.zeros(2, dtype=torch.int64, device="meta"), "meta"),
        ([0, 1], "list"),
    ],
)
def test_bad_offsets_raise_every_time(offsets, message):
    for _ in range(2):
        with pytest.raises(ContractError, match=message) as caught:
            read_offsets(offsets, path="cu_seqlens")
        assert caught.value.path == "cu_seqlens"


@pytest.mark.parametrize(
    ("lengths", "dtype", "message"),
    [
        ([1, -1], torch.int64, "row 1"),
        ([2**30] * 2, torch.int32, "does not fit"),
        ([2**62] * 4, torch.int64, "does not fit"),
    ],
)
def test_lengths_never_wrap(lengths, dtype, message):
    with pytest.raises(ContractError, match=message):
        OffsetTable.from_lengths(lengths, "cpu", dtype)


@pytest.mark.parametrize(("length", "dtype"), [(2**30, torch.int32), (2**62, torch.int64)])
def test_repeated_rows_never_wrap(length, dtype):
    with pytest.raises(ContractError, match="does not fit"):
        OffsetTable.from_lengths([length], "cpu", dtype).take(np.zeros(2, np.int64))


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.__setitem__(1, 9),
        lambda t: t.numpy().__setitem__(1, 9),
        lambda t: t.data.__setitem__(1, 9),
        lambda t: setattr(t, "data", torch.tensor([0, 9, 5])),
    ],
    ids=["in place", "numpy", "data", "new data"],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor([0, 2, 5]),
        lambda: torch.tensor([0, 0, 2, 2, 5])[::2],
        lambda: OffsetTable.from_lengths([2, 3], "cpu").tensor,
    ],
    ids=["plain", "strided", "ours"],
)
@pytest.mark.parametrize("place", [contextlib.nullcontext, counted_syncs], ids=["cpu", "device"])
def test_no_write_fools_the_cache(make, write, place):
    with place():
        offsets = make()
        before = read_offsets(offsets)
        write(offsets)
        with pytest.raises(ContractError, match="fall"):
            read_offsets(offsets)
    assert before.host.tolist() == [0, 2, 5]


def test_device_offsets_are_fetched_once_for_a_block():
    offsets = torch.tensor([0, 2, 5])
    with counted_syncs() as syncs:
        with prefetch([offsets]):
            assert [read_offsets(offsets).total, host_ints(offsets)[-1], len(syncs)] == [5, 5, 1]
        assert [read_offsets(offsets).total, len(syncs)] == [5, 2]


@pytest.mark.parametrize("inference", [False, True])
def test_a_graph_capture_goes_by_the_last_read_and_fetches_nothing(inference, monkeypatch):
    read = torch.tensor([0, 2, 5])
    with counted_syncs() as syncs, torch.inference_mode(inference):
        read_offsets(read)
        built = OffsetTable.from_lengths([2, 3], "cpu").tensor
        monkeypatch.setattr(host_copies, "capturing", lambda device: True)
        assert [read_offsets(read).total, read_offsets(built).total, syncs] == [5, 5, [1]]
        read[1:].add_(1)
        assert host_copies.current_copy(read) is None


@pytest.mark.parametrize("inference", [False, True])
def test_prefetch_is_one_transfer(inference):
    with counted_syncs() as syncs, torch.inference_mode(inference):
        a, b, grid = (
            torch.tensor([0, 2]),
            torch.tensor([0, 1, 4], dtype=torch.int32),
            torch.tensor([[3], [4]]),
        )
        with prefetch([a, b, a, grid, torch.ones(2)]), prefetch([b]):
            assert (read_offsets(a).total, read_offsets(b).total, host_ints(grid).tolist()) == (
                2,
                4,
                [[3], [4]],
            )
        assert syncs == [3]
        a[1] = 7
        assert read_offsets(a).total == 7


def test_the_cache_keeps_nothing_alive_and_leaves_no_mark():
    offsets = torch.tensor([0, 2])
    size = len(pickle.dumps(offsets))
    read_offsets(offsets)
    assert len(pickle.dumps(offsets)) == size
    key, alive = id(offsets), weakref.ref(offsets)
    assert key in host_copies._copies
    del offsets
    assert alive() is None
    assert key not in host_copies._copies


def test_threads_read_their_own_offsets():
    def totals(first):
        return [read_offsets(torch.tensor([0, total])).total for total in range(first, first + 500)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = [total for chunk in pool.map(totals, range(0, 2000, 500)) for total in chunk]
    assert found == list(range(2000))


@pytest.mark.parametrize("was_read", [False, True])
def test_offsets_whose_storage_was_freed_are_refused(was_read):
    offsets = torch.arange(100_000)
    if was_read:
        read_offsets(offsets)
    offsets.untyped_storage().resize_(0)
    with pytest.raises(ContractError, match="storage freed"), counted_syncs(), prefetch([offsets]):
        read_offsets(offsets)
    with pytest.raises(ContractError, match="storage freed"):
        read_offsets(offsets)
