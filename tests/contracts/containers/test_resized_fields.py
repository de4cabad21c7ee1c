import pytest
import torch
from rollouts import refused
from tensordict import TensorDict

from batchpact.contracts import check_shards, concat, describe, select
from batchpact.contracts.replay import PrioritizedBuffer


@pytest.mark.tensordict
@pytest.mark.parametrize("key", ["x", ("next", "x")])
def test_fields_resized_in_place_are_refused_although_their_rows_add_up(key):
    shards = [TensorDict({key: torch.zeros(3, 2)}, [3]) for _ in range(2)]
    concat(shards)
    for shard, rows in zip(shards, (2, 4), strict=True):
        shard[key].resize_(rows, 2)
    path = key if key == "x" else ".".join(key)
    for call in (concat, check_shards):
        with refused("has 2 rows", path, 0):
            call(shards)
    for call in (describe, lambda batch: select(batch, [0]), PrioritizedBuffer(8).add):
        with refused("has 4 rows", path):
            call(shards[1])
