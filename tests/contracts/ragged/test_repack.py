"""Each way in which a jagged tensor goes wrong, made as trainers make it."""

import pickle

import pytest
import torch
from tensor_bits import assert_rows, bits, noise

from batchpact.contracts import ContractError, ragged


def make_rows(components, lengths, device="cpu"):
    return [noise(components, length, seed=seed, device=device) for seed, length in enumerate(lengths)]


def joined(rows, tag):
    offsets = torch.tensor([0, *(row.shape[1] for row in rows)], device=rows[0].device).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(torch.cat(rows, 1), offsets, jagged_dim=tag)


def guessed(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def retagged(tensor):
    tensor._ragged_idx = 2
    return tensor


def pickled(tensor):
    return pickle.loads(pickle.dumps(tensor))


UNEVEN, EVEN = (2, 3, 5), (5, 5, 5)
# How it is made, from rows of which lengths, and the sum and size that `validate` finds at odds.
STATES = {
    "canonical": (lambda rows: joined(rows, 2), UNEVEN, None),
    "wrong axis": (guessed, EVEN, None),
    "wrong axis, retagged": (lambda rows: retagged(guessed(rows)), EVEN, lambda c: (2, 3 * c, 5)),
    "then pickled": (lambda rows: pickled(retagged(guessed(rows))), EVEN, lambda c: (2, 3 * c, 5)),
    "then cloned": (lambda rows: retagged(guessed(rows)).clone(), EVEN, lambda c: (2, 3 * c, 5)),
    "then detached": (lambda rows: retagged(guessed(rows)).detach(), EVEN, lambda c: (2, 3 * c, 5)),
    "lost tag": (lambda rows: joined(rows, 1), UNEVEN, lambda c: (1, 10, c)),
    "lost tag, even": (lambda rows: joined(rows, 1), EVEN, lambda c: (1, 15, c)),
    "lost tag, retagged": (lambda rows: retagged(joined(rows, 1)), UNEVEN, None),
}


def fingerprint(tensor):
    return bits(tensor._values), bits(tensor._offsets), tensor._ragged_idx, str(tensor.shape)


@pytest.mark.parametrize("state", STATES)
def test_repack_gives_the_original_rows(device, state):
    make, lengths, _ = STATES[state]
    for components in range(1, 9):
        rows = make_rows(components, lengths, device)
        tensor = make(rows)
        before = fingerprint(tensor)
        assert_rows(ragged.repack(tensor, dim=2), rows, 2)
        assert fingerprint(tensor) == before


@pytest.mark.parametrize("components", range(1, 9))
@pytest.mark.parametrize("state", STATES)
def test_validate_names_the_field_the_axis_and_both_sums(state, components):
    make, lengths, fault = STATES[state]
    rows = make_rows(components, lengths)
    tensor, declared = make(rows), {"dim": 2, "row_shape": (components, None)}
    assert_rows(ragged.repack(tensor, **declared), rows, 2)
    if fault:
        axis, total, size = fault(components)
        message = f"^position_ids: the lengths sum to {total}, .* have {size} entries on ragged axis {axis}"
        for options in ({}, declared):
            with pytest.raises(ContractError, match=message) as caught:
                ragged.validate(tensor, name="position_ids", **options)
            assert (caught.value.path, caught.value.expected, caught.value.found) == (
                "position_ids",
                total,
                size,
            )
        with pytest.raises(ContractError, match="lengths sum to"):
            ragged.select(tensor, [0])
    elif state == "wrong axis":
        ragged.validate(tensor)
        with pytest.raises(ContractError, match="position_ids: ragged at axis 1, not at axis 2"):
            ragged.validate(tensor, dim=2, name="position_ids")
    else:
        ragged.validate(tensor, **declared)
        assert_rows(ragged.select(tensor, [2, 0]), [rows[2], rows[0]], 2)


@pytest.mark.parametrize(
    ("make", "components", "lengths"),
    [
        (lambda rows: retagged(guessed(rows)), 4, (8, 8)),
        (guessed, 4, (8, 8)),
        (lambda rows: joined(rows, 1), 4, (2, 2)),
        (lambda rows: joined(rows, 1), 4, (1, 3)),
        (lambda rows: retagged(joined(rows, 1)), 4, (1, 3)),
    ],
)
def test_two_readings_raise_until_row_shape_decides(make, components, lengths):
    rows = make_rows(components, lengths)
    tensor = make(rows)
    for undecided in (None, (-1, None)):
        with pytest.raises(ContractError, match=r"(?s)more than one way.*\(4, None\).*as row_shape"):
            ragged.repack(tensor, dim=2, row_shape=undecided)
    assert_rows(ragged.repack(tensor, dim=2, row_shape=(components, None)), rows, 2)


@pytest.mark.parametrize("transit", [lambda tensor: tensor, pickled])
def test_only_row_shape_exposes_rows_that_unbind_wrongly(transit):
    rows = make_rows(4, (8, 8))
    tensor = transit(retagged(guessed(rows)))
    assert [row.shape for row in tensor.unbind()] == [(8, 4)] * 2
    ragged.validate(tensor, dim=2)
    with pytest.raises(ContractError, match=r"shape \(8, None\)"):
        ragged.validate(tensor, dim=2, row_shape=(4, None))
    assert_rows(ragged.repack(tensor, dim=2, row_shape=(4, None)), rows, 2)


def test_with_row_shape_every_small_case_comes_back(monkeypatch):
    monkeypatch.delenv("BATCHPACT_BACKEND", raising=False)
    for count in (1, 2, 3):
        for components in (1, 2, 4):
            for length in (0, 1, 2, 4, 6):
                rows = make_rows(components, [length] * count)
                for make, _, _ in STATES.values():
                    assert_rows(ragged.repack(make(rows), dim=2, row_shape=(components, None)), rows, 2)


def test_one_row_needs_no_row_shape():
    for length in (4, 7):
        rows = make_rows(4, [length])
        assert_rows(ragged.repack(retagged(guessed(rows)), dim=2), rows, 2)


def test_a_healthy_tensor_is_not_copied():
    rows = make_rows(8, (4, 4))
    healthy = ragged.pack(rows, dim=2)
    assert ragged.repack(healthy, dim=2) is healthy
    assert ragged.repack(healthy, dim=2, row_shape=[8, None]) is healthy
    understated = torch.nested.nested_tensor_from_jagged(
        healthy.values(), healthy.offsets(), jagged_dim=2, max_seqlen=1
    )
    for tensor in (joined(rows, 2), joined(rows, 1), understated):
        mended = ragged.repack(tensor, dim=2, row_shape=(8, None))
        assert_rows(mended, rows, 2)
        assert mended.values().data_ptr() == tensor.values().data_ptr()
        assert mended.offsets() is tensor.offsets()


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("source", [1, 2, 3, "dense", "strided"])
def test_rows_of_one_shape_move_to_any_axis(source, dim):
    dense = noise(2, 3, 5, 7) if source != "strided" else noise(7, 5, 3, 2).permute(3, 2, 1, 0)
    tensor = dense if isinstance(source, str) else ragged.pack(dense, dim=source)
    assert_rows(ragged.repack(tensor, dim=dim), list(dense), dim)


def test_a_write_meant_for_another_field_is_undone():
    rows = [noise(length, 4) for length in (2, 3)]
    assert_rows(ragged.repack(retagged(guessed(rows)), dim=1), rows, 1)
    flat = [row[:, 0] for row in rows]
    with pytest.raises(ContractError, match="axis 2, which it does not have"):
        ragged.validate(retagged(guessed(flat)))
    assert_rows(ragged.repack(retagged(guessed(flat)), dim=1), flat, 1)


@pytest.mark.parametrize(
    ("tensor", "row_shape", "message"),
    [
        (guessed([noise(2, 4), noise(3, 4)]), None, "differ in length on axis 1"),
        (joined(make_rows(4, UNEVEN), 2), (3, None), "no reading"),
        (noise(2, 4, 5), (3, None), r"shape \(4, None\)"),
        (torch.nested.nested_tensor_from_jagged(noise(4, 5), torch.tensor([0, 7])), None, "do not belong"),
        (make_rows(4, UNEVEN), None, r"ragged\.pack"),
    ],
    ids=["ragged elsewhere", "other rows", "other dense rows", "foreign offsets", "a list"],
)
def test_what_cannot_be_mended_raises(tensor, row_shape, message):
    with pytest.raises(ContractError, match=message) as caught:
        ragged.repack(tensor, dim=2, row_shape=row_shape, name="position_ids")
    assert caught.value.path == "position_ids"


@pytest.mark.parametrize("state", [state for state in STATES if not state.startswith("then")])
def test_gradients_reach_the_original_rows(device, state):
    make, lengths, _ = STATES[state]
    rows = [torch.randn(4, length, device=device, requires_grad=True) for length in lengths]
    ragged.repack(make(rows), dim=2).values().square().sum().backward()
    assert all(torch.equal(row.grad, 2 * row) for row in rows)
