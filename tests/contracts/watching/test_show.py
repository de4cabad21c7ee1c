import numpy as np
import pytest
import torch
from tensordict import TensorDict

from batchpact.contracts import show


def marked(text):
    return {line.split()[0]: line.partition("! ")[2] for line in text.splitlines() if "! " in line}


def test_a_batch_is_a_table_with_a_mark_on_each_field_that_disagrees():
    batch = {
        "ids": torch.arange(8).view(4, 2),
        "mask": np.ones((4, 2), bool),
        "done": torch.zeros(4),
        "reward": torch.tensor([0.5, torch.nan, torch.inf]),
        "inner": {"value": torch.zeros(5)},
        "step": 7,
    }
    assert show(batch).splitlines() == [
        "dict of 4 rows",
        "field        holds            device  values",
        "ids          i64[4,2]         cpu     0 to 7",
        "mask         numpy bool[4,2]          1",
        "done         f32[4]           cpu     0",
        "reward       f32[3]           cpu     0.5, 1 NaN, 1 infinite  ! has 3 rows, not 4",
        "inner.value  f32[5]           cpu     0                       ! has 5 rows, not 4",
        "step         7",
    ]


def test_a_corrupt_jagged_tensor_is_marked():
    tensor = torch.nested.as_nested_tensor([torch.ones(4, 5)] * 3, layout=torch.jagged)
    assert marked(show(TensorDict({"position_ids": tensor}, [3]))) == {}
    tensor._ragged_idx = 2
    assert "lengths sum to 12" in marked(show(TensorDict({"position_ids": tensor}, [3])))["position_ids"]


def test_shards_are_compared():
    text = show([{"reward": torch.ones(2)}, {"reward": torch.ones(3).half()}])
    assert text.count("rows") == 2
    assert text.splitlines()[-1].startswith("! reward: dtype is float16 in shard 1")


class Hostile:
    def __repr__(self):
        raise RuntimeError

    def __getattr__(self, name):
        raise RuntimeError


def looped(container):
    container.update(me=container, x=torch.ones(1)) if isinstance(container, dict) else container.extend(
        [container, {}]
    )
    return container


@pytest.mark.parametrize(
    "make",
    [
        Hostile,
        lambda: {"x": torch.ones(2), "odd": Hostile()},
        lambda: looped({}),
        lambda: looped([]),
        lambda: {1: torch.ones(2, device="meta"), (2, 3): torch.eye(2).to_sparse(), None: torch.ones(0)},
        lambda: {"\x1b[2J": torch.ones(2), "text": ["\x1b[2J", "\x9b"]},
        lambda: None,
        dict,
    ],
)
def test_anything_is_shown_without_an_error_or_an_escape_code(make):
    text = show(make())
    assert text
    assert text.replace("\n", "").isprintable()
