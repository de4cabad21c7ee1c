import copy
import pickle

import numpy as np
import pytest
import torch
from launches import triton_launches
from syncs import counted_syncs
from tensor_bits import DTYPES, assert_rows, bits, noise

from batchpact.contracts import ContractError, concat, ragged, select
from batchpact.contracts.ragged import layout, masks

ROW_SHAPES = [(None,), (None, 3), (4, None), (2, None, 3), (2, 3, None)]


def make_rows(lengths, row_shape=(4, None), **options):
    shapes = [[length if size is None else size for size in row_shape] for length in lengths]
    return [noise(*shape, seed=seed, **options) for seed, shape in enumerate(shapes)]


def with_holes():
    values = noise(4, 12)
    tensor = torch.nested.nested_tensor_from_jagged(
        values, torch.tensor([1, 6, 12]), lengths=torch.tensor([2, 5]), jagged_dim=2
    )
    return tensor, [values[:, 1:3], values[:, 6:11]]


@pytest.mark.parametrize("row_shape", ROW_SHAPES, ids=str)
def test_every_operation_moves_whole_rows(device, row_shape):
    dim, rows = row_shape.index(None) + 1, make_rows([2, 0, 5], row_shape, device=device)
    packed = ragged.pack(rows, dim=dim)
    assert_rows(packed, rows, dim)
    assert ragged.lengths(packed).tolist() == [2, 0, 5]
    assert_rows(ragged.select(packed, [2, 1, 2]), [rows[2], rows[1], rows[2]], dim)
    first, nothing, rest = ragged.split(packed, [1, 0, 2])
    assert_rows(nothing, [], dim)
    assert_rows(rest, rows[1:], dim)
    assert_rows(ragged.concat([rest, nothing, first]), [*rows[1:], rows[0]], dim)
    mask = torch.arange(6, device=device).flip(0) < ragged.lengths(packed)[:, None]
    padded = ragged.to_padded(packed, -1, length=6, side="left")
    assert padded.movedim(dim, 1)[~mask].eq(-1).all()
    assert_rows(ragged.from_padded(padded, mask, dim=dim), rows, dim)
    assert_rows(ragged.from_parts(*ragged.to_parts(packed)), rows, dim)


@pytest.mark.parametrize("forced", ["", "cpu"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(monkeypatch, forced, dtype):
    monkeypatch.setenv("BATCHPACT_BACKEND", forced)
    rows = make_rows([2, 3], dtype=dtype)
    swapped = ragged.concat(ragged.split(ragged.select(ragged.pack(rows, dim=2), [1, 0]), 2))
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    assert_rows(ragged.from_padded(ragged.to_padded(swapped), mask, dim=2), rows[::-1], 2)


@pytest.mark.parametrize("count", [128, 1])
def test_pack_keeps_the_declared_axis_when_lengths_are_equal(count):
    rows = torch.arange(count * 4 * 34135, dtype=torch.int32).view(count, 4, 34135).unbind()
    packed = ragged.pack(rows, dim=2)
    assert (packed._ragged_idx, packed.shape[:2]) == (2, (count, 4))
    assert all(torch.equal(found, row) for found, row in zip(packed.unbind(), rows, strict=True))


def test_zero_rows_go_through_every_operation(device):
    empty = ragged.select(ragged.pack(make_rows([2], device=device), dim=2), [])
    padded = ragged.to_padded(empty, length=3)
    assert padded.shape == (0, 4, 3)
    assert ragged.lengths(empty).tolist() == []
    for result in (
        ragged.concat([empty, empty]),
        *ragged.split(empty, 2),
        ragged.repack(empty, dim=2),
        ragged.repack(padded, dim=2),
        ragged.from_padded(padded, padded[:, 0], dim=2),
    ):
        assert_rows(result, [], 2)
        assert result.values().shape == (4, 0)


def test_results_are_contiguous_copies_that_torch_can_use():
    rows = make_rows([2, 3, 1])
    packed = ragged.pack(rows, dim=2)
    for part in (*ragged.split(packed, [3]), ragged.select(packed, slice(None)), ragged.concat([packed])):
        assert part.is_contiguous()
        assert part.values().data_ptr() != packed.values().data_ptr()
        for same in (pickle.loads(pickle.dumps(part)), copy.deepcopy(part), part + 0, part.clone()):
            assert_rows(same, rows, 2)
        assert torch.equal(part.to_padded_tensor(0), ragged.to_padded(part))


def test_holes_are_closed(device):
    tensor, rows = with_holes()
    tensor = tensor.to(device)
    ragged.validate(tensor, dim=2, row_shape=(4, None))
    assert ragged.lengths(tensor).tolist() == [2, 5]
    assert_rows(ragged.select(tensor, [1]), rows[1:], 2)
    assert_rows(ragged.repack(tensor, dim=2), rows, 2)
    assert_rows(ragged.from_parts(*ragged.to_parts(tensor)), rows, 2)


def test_to_padded_loses_nothing_when_no_max_is_cached(device):
    rows = make_rows([5, 7], device=device)
    offsets = torch.tensor([0, 5, 12], device=device)
    tensor = torch.nested.nested_tensor_from_jagged(torch.cat(rows, 1), offsets, jagged_dim=2)
    padded = ragged.to_padded(tensor)
    assert padded.shape == (2, 4, 7)
    assert [bits(padded[0, :, :5]), bits(padded[1])] == [bits(row) for row in rows]
    assert padded[0, :, 5:].eq(0).all()
    with pytest.raises(ContractError, match="length=6 would cut row 1 short") as caught:
        ragged.to_padded(tensor, length=6)
    assert (caught.value.expected, caught.value.found) == ("7 or more", 6)


@pytest.mark.parametrize("value", [np.int64(3), torch.tensor(3), 3.0])
def test_a_fill_value_may_be_any_scalar(value):
    assert ragged.to_padded(
        ragged.pack([torch.ones(1, dtype=torch.int8)], dim=1), value, length=2
    ).tolist() == [[1, 3]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.uint8, torch.bfloat16], ids=str)
def test_masks_may_have_gaps_anywhere(monkeypatch, dtype):
    monkeypatch.setattr(masks, "BLOCK", 30)
    x, keep = noise(11, 4, 9), noise(9, 11, dtype=torch.bool).T
    keep[3], keep[4], keep[5] = False, True, True
    # An integer mask may number its documents.
    mask = keep.to(dtype) if dtype is not torch.int64 else keep * 256
    assert_rows(
        ragged.from_padded(x, mask, dim=2), [row[:, kept] for row, kept in zip(x, keep, strict=True)], 2
    )
    assert masks._edges_on_device(mask).tolist() == masks._edges_on_host(mask).tolist()


def test_gradients_flow_through_every_operation(device):
    rows = [torch.randn(2, length, device=device, requires_grad=True) for length in (2, 3, 1)]
    chosen = ragged.select(ragged.pack(rows, dim=2) * 2, [1, 0, 1])
    joined = ragged.from_parts(*ragged.to_parts(ragged.concat(ragged.split(chosen, 2))))
    mask = torch.tensor([[1, 1, 1], [0, 1, 1], [1, 0, 0]], device=device)
    ragged.from_padded(ragged.to_padded(joined), mask, dim=2).values().sum().backward()
    assert [row.grad.tolist() for row in rows] == [[[0, 2]] * 2, [[4, 2, 2]] * 2, [[0]] * 2]


def test_a_detached_tensor_stays_detached():
    packed = ragged.pack([torch.ones(2, requires_grad=True)], dim=1)
    assert not ragged.select(packed.detach(), [0]).requires_grad
    with torch.no_grad():
        assert not ragged.to_parts(packed)[0].requires_grad


@pytest.mark.parametrize(("made_inside", "used_inside"), [(True, True), (True, False), (False, True)])
def test_inference_mode(monkeypatch, made_inside, used_inside):
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    rows = make_rows([2, 3])
    with torch.inference_mode(made_inside):
        tensor = torch.nested.nested_tensor_from_jagged(
            torch.cat(rows, 1), torch.tensor([0, 2, 5]), jagged_dim=2
        )
    with torch.inference_mode(used_inside):
        results = [
            ragged.repack(tensor, dim=2),
            ragged.select(tensor, [0, 1]),
            ragged.from_parts(*ragged.to_parts(tensor)),
        ]
        for result in results:
            assert_rows(result, rows, 2)


def test_a_call_costs_one_transfer():
    shards = [torch.nested.as_nested_tensor(make_rows([2, 3]), layout=torch.jagged), with_holes()[0]]
    with counted_syncs() as syncs:
        joined = ragged.concat(shards)
        assert len(syncs) == 1
        for tensor in (joined, shards[1]):
            for call in (
                ragged.validate,
                ragged.to_padded,
                ragged.lengths,
                ragged.to_parts,
                lambda t: ragged.repack(t, dim=2),
                lambda t: ragged.select(t, [1]),
                lambda t: ragged.split(t, 2),
                lambda t: ragged.concat([t, *shards]),
                lambda t: concat([{"x": t}, {"x": shards[1]}]),
                lambda t: select({"x": t}, [1]),
            ):
                syncs.clear()
                call(tensor)
                assert len(syncs) == 1


def test_writes_that_leave_the_version_alone_are_seen(backend):
    rows = make_rows([2, 3])
    with counted_syncs():
        packed = ragged.pack(rows, dim=2)
        packed.offsets().data[1:] = 1 << 40
        with pytest.raises(ContractError, match=f"sum to {1 << 40}"):
            ragged.select(packed, [1])
        packed.offsets().data[1:] = torch.tensor([1, 5])
        assert_rows(ragged.select(packed, [1]), [torch.cat(rows, 1)[:, 1:]], 2)
        packed._values.data = packed._values[:, :3]
        with pytest.raises(ContractError, match="sum to 5"):
            ragged.select(packed, [1])


def test_public_operations_launch_the_forced_kernel(backend, device):
    packed = ragged.pack(make_rows([2, 2], device=device), dim=2)
    guessed = torch.nested.as_nested_tensor(list(packed.unbind()), layout=torch.jagged)
    padded = ragged.to_padded(packed)
    for call, kernels in (
        (lambda: ragged.concat([packed, packed]), ["copy_segments"]),
        (lambda: ragged.repack(guessed, dim=2), ["copy_segments"]),
        (lambda: ragged.select(packed, [1]), ["survey", "take_runs"]),
        (lambda: ragged.split(packed, 2), ["survey", "copy_segments"]),
        (lambda: ragged.to_padded(packed), ["survey", "pad_runs"]),
        (lambda: ragged.from_padded(padded, padded[:, 0], dim=2), ["measure_mask", "survey", "take_runs"]),
    ):
        with triton_launches() as launches:
            call()
        assert launches == [f"_{name}_kernel" for name in kernels if backend == "triton"]


def test_operations_run_between_compiled_graphs():
    def step(tensor):
        return ragged.to_padded(ragged.select(tensor * 2, [1, 0])) + 1

    compiled = torch.compile(step, backend="eager")
    for lengths in ([2, 3], [4, 2]):
        packed = ragged.pack(make_rows(lengths), dim=2)
        assert torch.equal(compiled(packed), step(packed))


def test_the_shape_check_compiles_into_one_graph():
    def step(tensor):
        return tensor.values() * layout.inspect_shape(tensor, dim=2, row_shape=(layout.ANY_SIZE, None))[1]

    packed = ragged.pack(make_rows([2, 3]), dim=2)
    assert torch.equal(torch.compile(step, backend="eager", fullgraph=True)(packed), packed.values() * 4)


A = torch.zeros(4, 2)


def jagged(*rows, dim=2):
    return ragged.pack(rows, dim=dim)


def raw(offsets, lengths=None):
    lengths = None if lengths is None else torch.tensor(lengths)
    return torch.nested.nested_tensor_from_jagged(torch.zeros(5), torch.tensor(offsets), lengths)


FAULTS = {
    "no rows": (jagged, "no rows", "", None),
    "dim 0": (lambda: jagged(A, dim=0), "1 to 2", "", None),
    "dim 3": (lambda: jagged(A, dim=3), "1 to 2", "", None),
    "dim None": (lambda: jagged(A, dim=None), "dim=None", "", None),
    "repack dim None": (lambda: ragged.repack(A, dim=None), "dim=None", "", None),
    "scalar rows": (lambda: jagged(A[0, 0], dim=1), "which have none", "", None),
    "a list as a row": (lambda: jagged(A, [1]), "list", "rows[1]", None),
    "row dtype": (lambda: jagged(A, A.long()), "dtype", "rows[1]", None),
    "row device": (lambda: jagged(A, A.to("meta")), "device", "rows[1]", None),
    "row shape": (lambda: jagged(A, A, A[:3]), r"\(3, None\)", "rows[2]", None),
    "row axes": (lambda: jagged(A, A[:, 0]), "number of axes", "rows[1]", None),
    "no shards": (lambda: ragged.concat([]), "no tensors", "", None),
    "mixed axes": (
        lambda: ragged.concat([jagged(A, dim=1), jagged(A)]),
        "axis 2, but shard 0 at axis 1",
        "",
        1,
    ),
    "shard dtype": (lambda: ragged.concat([jagged(A.long()), jagged(A)]), "dtype", "", 1),
    "shard shape": (lambda: ragged.concat([jagged(A), jagged(A[:3])]), "row shape", "", 1),
    "dense shard": (lambda: ragged.concat([jagged(A), A]), "dense tensor", "", 1),
    "None shard": (lambda: ragged.concat([None, jagged(A)]), "NoneType", "", 0),
    "broken shard": (lambda: ragged.concat([raw([0, 5]), raw([0, 9])]), "sum to 9", "", 1),
    "falling offsets": (lambda: ragged.select(raw([0, 9, 5]), [0]), "fall", "", None),
    "offsets short of the values": (lambda: ragged.validate(raw([0, 4]), name="x"), "sum to 4", "x", None),
    "row past the values": (lambda: ragged.validate(raw([3, 5], [3]), name="x"), "entry 6", "x", None),
    "negative start": (lambda: ragged.validate(raw([-1, 5], [3]), name="x"), "negative", "x", None),
    "negative length": (lambda: ragged.validate(raw([0, 5], [-3]), name="x"), "negative", "x", None),
    "row_shape without None": (lambda: ragged.validate(jagged(A), row_shape=(4, 2)), "None at", "", None),
    "row_shape against dim": (
        lambda: ragged.repack(jagged(A), dim=1, row_shape=(4, None)),
        "dim=1",
        "",
        None,
    ),
    "index": (lambda: ragged.select(jagged(A), [1]), "out of range", "", None),
    "sizes": (lambda: ragged.split(jagged(A), [1, 1]), "sum to", "", None),
    "fill": (lambda: ragged.to_padded(jagged(A.byte()), -100), "can't hold", "", None),
    "side": (lambda: ragged.to_padded(jagged(A), side="top"), "'top'", "", None),
    "length": (lambda: ragged.to_padded(jagged(A), length=2.5), "whole number", "", None),
    "mask shape": (lambda: ragged.from_padded(A, A.T, dim=1), r"\(2, 4\)", "mask", None),
    "additive mask": (lambda: ragged.from_padded(A, A - torch.inf, dim=1), "mask == 0", "mask", None),
    "parts": (lambda: ragged.from_parts(A, torch.tensor([0, 2]), 1), "sum to 2", "values", None),
    "float offsets": (lambda: ragged.from_parts(A, torch.tensor([0.0, 4.0]), 1), "integer", "offsets", None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_input_names_its_cause(fault):
    call, message, path, shard = FAULTS[fault]
    with pytest.raises(ContractError, match=message) as caught:
        call()
    assert (caught.value.path, caught.value.shard) == (path, shard)


@pytest.mark.parametrize("dim", [np.int64(2), np.array(2)])
def test_an_axis_or_a_size_may_come_from_numpy(dim):
    rows, row_shape = make_rows([2, 2]), (np.int32(4), None)
    packed = ragged.pack(rows, dim=dim)
    ragged.validate(packed, dim=dim, row_shape=row_shape)
    for result in (
        packed,
        ragged.from_parts(packed.values(), packed.offsets(), dim),
        ragged.from_padded(torch.stack(rows), torch.ones(2, 2), dim=dim),
        ragged.repack(torch.stack(rows), dim=dim, row_shape=row_shape),
    ):
        assert_rows(result, rows, 2)
        assert type(result._ragged_idx) is int


def test_new_lengths_recompile_no_more_than_they_do_for_torchs_own_tensors():
    def graphs(build):
        made = []
        torch.compiler.reset()
        compiled = torch.compile(lambda t: t * 2, backend=lambda graph, _: made.append(graph) or graph)
        for lengths in ([2, 5], [3, 9], [4, 13]):
            compiled(build([torch.ones(length, 6) for length in lengths]))
        return len(made)

    theirs = graphs(lambda rows: torch.nested.nested_tensor(rows, layout=torch.jagged))
    assert graphs(lambda rows: ragged.pack(rows, dim=1)) == theirs == 1
