"""`unlocked` lets an item be replaced, and leaves every lock as it found it."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass

from batchpact.contracts import ragged

pytestmark = pytest.mark.tensordict


@tensorclass
class Holder:
    part: TensorDict


def part():
    return TensorDict({"x": torch.zeros(2)}, [2])


@pytest.mark.parametrize(
    "around",
    [
        lambda inner: inner,
        lambda inner: TensorDict({"a": {"b": inner}}, [2]),
        lambda inner: TensorDict({"a": inner.lock_()}, [2]),
        lambda inner: Holder(inner, batch_size=[2]),
        lambda inner: lazy_stack([inner, part()]),
    ],
    ids=["alone", "nested", "locked twice", "tensorclass", "lazy stack"],
)
def test_the_whole_is_locked_again_even_after_an_error(around):
    inner = part()
    whole = around(inner).lock_()
    with pytest.raises(ZeroDivisionError), ragged.unlocked(inner):
        inner["x"] = torch.ones(2)
        raise ZeroDivisionError
    assert inner["x"].tolist() == [1, 1]
    assert whole.is_locked
    with pytest.raises(RuntimeError, match="lock"):
        inner["y"] = torch.ones(2)


def test_what_was_not_locked_stays_so():
    inner = part()
    with ragged.unlocked(inner), ragged.unlocked({}):
        inner["y"] = torch.ones(2)
    assert not inner.is_locked
