import itertools

import numpy as np
import pytest
from replay_batches import reloaded

from batchpact.contracts import Packed, Padded, concat
from batchpact.contracts.replay import PrioritizedBuffer


@pytest.mark.parametrize("dtype", [np.float32, str, object])
@pytest.mark.parametrize("fields", [{}, {"x": Packed(lengths="n")}])
def test_a_mask_is_kept_whichever_batch_brings_it_and_goes_with_its_row(dtype, fields):
    bare = np.array([[1, 2]]).astype(dtype)
    masked = np.ma.array(bare, mask=[[False, True]])
    for arrays in itertools.product([bare, masked], repeat=3):
        buffer = PrioritizedBuffer(2, fields=fields)
        for array in arrays:
            buffer.add({"x": array, "n": [1]})
        for each in (buffer, reloaded(buffer, PrioritizedBuffer(2, fields=fields))):
            assert each.sample(2)[0]["x"].tolist() == arrays[2].tolist() + arrays[1].tolist()


def test_padding_keeps_a_mask():
    shards, fields = [{"x": np.array([[1, 2]])}, {"x": np.ma.array([[3]], mask=True)}], {"x": Padded(1)}
    buffer = PrioritizedBuffer(2, fields=fields)
    for shard in shards:
        buffer.add(shard)
    for batch in (concat(shards, fields=fields), buffer.sample(2)[0]):
        assert batch["x"].tolist() == [[1, 2], [None, 0]]
