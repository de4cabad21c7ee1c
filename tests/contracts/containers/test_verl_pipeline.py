"""Batches made by verl's own collator and padding remover, text and multimodal, through its code and ours."""

import pickle

import numpy as np
import pytest
import torch
from rollouts import plain, refused
from verl import DataProto
from verl.protocol import pad_dataproto_to_divisor
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import collate_fn
from verl.workers.utils.padding import left_right_2_no_padding

from batchpact.contracts import Ragged, concat, pad_to_multiple, select, split

FIELDS = {"position_ids": Ragged(-1)}
ORDER = torch.tensor([5, 0, 3, 3])


def row(number, is_multimodal):
    left, length = number % 2, 3 + number % 3
    mask = torch.tensor([0] * left + [1] * length + [0] * (8 - left - length))
    positions = (mask.cumsum(0) - 1).clamp(0)
    images = {"pixel_values": torch.ones(number, 3), "image_grid_thw": torch.tensor([[1, 1, number]])}
    return {
        "input_ids": torch.arange(8) + number,
        "attention_mask": mask,
        "position_ids": positions.repeat(4, 1) if is_multimodal else positions,
        "response_mask": mask[4:],
        "raw_prompt": [{"role": "user", "content": str(number)}] * (1 + number // 4),
        "index": number,
        **({"multi_modal_inputs": images if left else {}} if is_multimodal else {}),
    }


@pytest.fixture(params=[False, True], ids=["text", "multimodal"])
def shards(request):
    batches = [collate_fn([row(number, request.param) for number in rows]) for rows in (range(4), (4, 5))]
    return [DataProto.from_single_dict(batch, meta_info={"temperature": 1.0}) for batch in batches]


def contents(td):
    def of(value):
        if isinstance(value, torch.Tensor):
            return [row.tolist() for row in value.unbind()]
        return type(value), plain(value.tolist() if hasattr(value, "tensordicts") else value.data)

    return td.batch_size, {key: of(value) for key, value in td.items()}


def test_data_protos(shards):
    data = DataProto.concat(shards)
    assert plain(concat(shards)) == plain(data)
    for indices in (ORDER, slice(1, 6, 2), slice(0, 0), torch.tensor([1, 0, 1, 0, 0, 1]).bool()):
        assert plain(select(data, indices)) == plain(data[indices])
    assert plain(select(data, np.arange(6).repeat(2))) == plain(data.repeat(2))
    assert plain(split(data, 3)) == plain(data.chunk(3))
    assert plain(split(data, [4, 2])) == plain(data.split(4))
    for n in (4, 16):
        assert plain(pad_to_multiple(data, n)[0]) == plain(pad_dataproto_to_divisor(data, n)[0])


def test_tensordicts_without_padding(shards):
    td = left_right_2_no_padding(DataProto.concat(shards).to_tensordict())
    chunks = tensordict_utils.chunk_tensordict(td, 3)
    assert list(map(contents, split(td, 3, fields=FIELDS))) == list(map(contents, chunks))
    assert contents(concat(chunks, fields=FIELDS)) == contents(tensordict_utils.concat_tensordict(chunks))
    selected = tensordict_utils.index_select_tensor_dict(td, ORDER)
    assert contents(select(td, ORDER, fields=FIELDS)) == contents(selected)


def test_indices_of_another_shard_are_refused_where_verl_keeps_the_first(shards):
    unpadded = [left_right_2_no_padding(shard.to_tensordict()) for shard in shards]
    assert len(tensordict_utils.concat_tensordict(unpadded)["indices"]) == len(unpadded[0]["indices"])
    with refused("shards 0 and 1 differ", "indices", 1):
        concat(unpadded, fields=FIELDS)


@pytest.mark.parametrize("shards", [True], indirect=True)
def test_a_tag_lost_on_the_way_to_a_worker_is_named(shards):
    td = tensordict_utils.contiguous(left_right_2_no_padding(shards[0].to_tensordict()))
    with refused("ragged.repack", "position_ids"):
        select(pickle.loads(pickle.dumps(td.consolidate())), [0], fields=FIELDS)
