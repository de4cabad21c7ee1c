"""Markers are parts of cache keys, so they compare by value and never change."""

import copy
import functools
import pickle

import pytest
import torch

from batchpact.contracts import Fill, Offsets, Packed, Padded, Ragged, Reduced, RowIds, Rows, Shared, Tracks


def markers():
    return [
        *(Fill(value) for value in (0, 0.0, -0.0, False, "0", None, float("nan"), 10**30)),
        *(Padded(1), Padded(2), Padded(1, 0.0), Padded(1, side="left")),
        *(Packed(), Packed("n"), Packed(lengths="n"), Packed(lengths=len)),
        *(Reduced("max"), Reduced(max), Ragged(1), Ragged(2), Rows(), Rows("n")),
        *(Offsets(), RowIds(), Shared(), Tracks()),
    ]


@pytest.mark.parametrize(
    "again", [lambda _: markers(), copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_markers_are_equal_and_hash_alike_only_where_their_arguments_are(again):
    positions = {marker: index for index, marker in enumerate(markers())}
    assert [positions[marker] for marker in again(list(positions))] == list(range(len(markers())))


@pytest.mark.parametrize("make", [list, dict, lambda: torch.zeros(2)])
def test_a_mutable_argument_counts_by_identity(make):
    value = make()
    assert len({Fill(value), Fill(value), Fill(make())}) == 2


ARGUMENTS = [(Fill(0), "value"), (Padded(1), "side"), (Packed(), "offsets"), (Reduced("max"), "how")]


@pytest.mark.parametrize(("marker", "name"), ARGUMENTS)
def test_an_argument_cannot_be_assigned(marker, name):
    marker = copy.copy(marker)
    with pytest.raises(AttributeError, match="cannot be changed"):
        setattr(marker, name, "other")


def test_an_argument_cannot_be_deleted():
    marker = Fill(0)
    with pytest.raises(AttributeError):
        del marker.value
    assert marker.value == 0


class Pad(Fill):
    value = property(lambda self: self._value)
    _doubled = functools.cached_property(lambda self: 2 * self._value)

    def __init__(self, value):
        self._value = value


def test_an_argument_in_a_private_attribute_counts():
    used = Pad(1)
    assert (used._doubled, used) == (2, Pad(1))
    assert used != Pad(2)
    assert pickle.loads(pickle.dumps(Pad(2))).value == 2
