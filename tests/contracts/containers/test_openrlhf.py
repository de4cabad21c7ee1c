"""OpenRLHF's own experiences, and each operation beside its own."""

import copy
import dataclasses
import types

import pytest
import torch
from openrlhf.trainer.ppo_utils.experience import (
    Experience,
    balance_experiences,
    make_experience_batch,
    remove_padding_in_sequences,
    split_experience_batch,
)
from rollouts import plain, refused
from torch import tensor
from verdicts import merges, rejects

from batchpact.contracts import Fill, Padded, check, concat, pad_to_multiple, select, split
from batchpact.contracts.replay import PrioritizedBuffer

PAD = 99


def response(row, has_images=False, **fields):
    """One response, laid out as by its sample generator, which does not import without vLLM."""
    length, has_image = 3 + row, has_images and row % 2
    pixels = {"pixel_values": torch.full((4 * row, 2), float(row)), "image_grid_thw": tensor([[row, 2, 2]])}
    return Experience(
        **{
            "sequences": torch.arange(length)[None] + 10 * row + 1,
            "attention_mask": torch.ones(1, length, dtype=torch.int64),
            "action_mask": (torch.arange(length - 1) > 0).long()[None],
            "rollout_log_probs": -torch.arange(length - 1.0)[None] - row,
            "prompts": [f"prompt {row}"],
            "labels": [str(row)],
            "images": [[f"{row}.png"] if has_image else None],
            "mm_train_inputs": [pixels if has_image else None],
            "rewards": tensor([row / 2]),
            "response_length": tensor([length - 2]),
            "truncated": tensor([row == 3]),
            "total_length": tensor([float(length)]),
            "info": {"response_clip_ratio": tensor([row == 3]), "reward": tensor([row / 2])},
            **fields,
        }
    )


@pytest.fixture(params=[False, True], ids=["text", "images"])
def responses(request):
    return [response(row, request.param) for row in range(6)]


@pytest.fixture
def batch(responses):
    return Experience.concat_experiences(responses, PAD)


def their_rows(batch, rows):
    items = split_experience_batch(copy.copy(batch))
    return make_experience_batch([items[row] for row in rows])


def stacked(batch):
    """`make_experience_batch` leaves each metric as a list of tensors with no axis."""
    return plain(
        dataclasses.replace(batch, info={name: torch.stack(cells) for name, cells in batch.info.items()})
    )


def test_concat_gives_what_its_own_does(responses):
    for row, each in enumerate(responses):
        each.index = [row]
    theirs = Experience.concat_experiences(responses, PAD)
    assert plain(check(merges(responses, fields={"sequences": Padded(1, PAD)}))) == plain(theirs)
    assert plain(merges(responses)) == plain(Experience.concat_experiences(responses, 0))


def test_rows_move_as_through_its_own_items(batch):
    for rows in ([4, 0, 5], [3], [1, 1]):
        assert plain(select(batch, rows)) == stacked(their_rows(batch, rows))
    assert plain(select(batch, slice(1, 4))) == stacked(their_rows(batch, [1, 2, 3]))
    assert list(map(plain, split(batch, [1, 5]))) == [
        stacked(their_rows(batch, r)) for r in ([0], range(1, 6))
    ]
    assert plain(pad_to_multiple(batch, 4)[0]) == stacked(their_rows(batch, [0, 1, 2, 3, 4, 5, 0, 1]))


def test_its_training_batches_move_as_through_its_own_items(batch):
    items = remove_padding_in_sequences(split_experience_batch(batch))
    short, long = make_experience_batch(items[:2]), make_experience_batch(items[2:])
    assert plain(check(merges([short, long]))) == plain(make_experience_batch(items))
    assert plain(select(long, [3, 0])) == plain(their_rows(long, [3, 0]))


def test_its_balanced_shards_are_selections(batch):
    actor = types.SimpleNamespace(num_nodes=1, num_gpus_per_node=2)
    engine = types.SimpleNamespace(ring_attn_size=1, tensor_parallel_size=1)
    shards = balance_experiences([batch], types.SimpleNamespace(actor=actor, ds=engine))
    merged = merges(shards)
    assert stacked(merged) == plain(select(batch, list(map(int, merged.labels))))


def test_a_buffer_pads_as_its_own_does(responses):
    buffer = PrioritizedBuffer(8)
    for each in responses:
        buffer.add(each)
    drawn, draw = buffer.sample(4)
    assert plain(drawn) == plain(Experience.concat_experiences([responses[row] for row in draw.indices], 0))


def test_steps_with_more_axes_are_padded_along_the_steps():
    """Its own pads the last axis, and so refuses these."""
    shards = [response(row, values=torch.ones(1, 2 + row, 2)) for row in (0, 1)]
    assert concat(shards).values.sum(-1).tolist() == [[2, 2, 0], [2, 2, 2]]
    with pytest.raises(RuntimeError, match="Sizes"):
        Experience.concat_experiences(shards, PAD)


def test_the_faults_that_its_own_concat_lets_through():
    unscored = [response(0, rewards=None), response(1)]
    assert Experience.concat_experiences(unscored, PAD).rewards is None
    rejects(unscored, "absent", "rewards", 0)

    logged = [response(0, info={}), response(1, info={"turns": tensor([2])})]
    assert Experience.concat_experiences(logged, PAD).info["turns"].tolist() == [2]
    rejects(logged, "absent", "info.turns", 0)
    assert merges(logged, fields={"info.*": Fill(0)}).info["turns"].tolist() == [0, 2]

    with refused("has 1 rows", "info.turns"):
        check(Experience.concat_experiences(logged, PAD))


def test_a_reward_that_is_an_int_in_one_response_is_not_promoted():
    shards = [response(0, rewards=tensor([1])), response(1)]
    assert Experience.concat_experiences(shards, PAD).rewards.tolist() == [1.0, 0.5]
    rejects(shards, "dtype", "rewards", 1)
