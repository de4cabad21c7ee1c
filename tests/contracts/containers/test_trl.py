"""Against TRL's own helpers, on each layout of pixels that its GRPOTrainer makes."""

import itertools

import pytest
import torch
from rollouts import plain, refused
from trl.trainer.utils import (
    permute_sequence_dict,
    split_pixel_values_by_grid,
    split_tensor_dict,
    unsplit_pixel_values_by_grid,
)
from verdicts import merges

from batchpact.contracts import check, select, split


def numbered(*shape):
    return torch.arange(torch.Size(shape).numel()).reshape(shape)


def grpo_batch(model, images):
    """Tiles and patches come two to an image, so their counts coincide with the row count too."""
    rows, count, tiles = len(images), sum(images), [2 * n for n in images]
    pixels = {
        "text": {},
        "gemma3": {"pixel_values": numbered(count, 3, 2, 2)},
        "llava_next": {"pixel_values": numbered(count, 2, 3, 2, 2), "image_sizes": numbered(count, 2)},
        "gemma4": {"pixel_values": numbered(count, 4, 6), "image_position_ids": numbered(count, 4, 2)},
        "qwen": {
            "pixel_values": numbered(2 * count, 6),
            "image_grid_thw": torch.tensor([[1, 1, 2], [1, 2, 1]] * count)[:count],
        },
        "internvl": {"pixel_values": numbered(2 * count, 3, 2, 2), "num_tiles": tiles},
        "lfm2": {
            "pixel_values": numbered(2 * count, 4, 6),
            "pixel_attention_mask": numbered(2 * count, 4),
            "spatial_shapes": numbered(2 * count, 2),
            "num_tiles": tiles,
        },
    }[model]
    text = {"prompt_ids": numbered(rows, 4), "advantages": numbered(rows).float(), "tool_mask": None}
    return (
        text | {"num_items_in_batch": torch.tensor(7)} | pixels | ({"num_images": images} if pixels else {})
    )


MODELS = ["text", "gemma3", "llava_next", "gemma4", "qwen", "internvl", "lfm2"]
IMAGES = [[2, 0], [1, 0], [1, 1], [0, 3, 0, 1], [1, 0, 1, 0], [2, 1, 3, 1]]


@pytest.mark.parametrize(("model", "images"), list(itertools.product(MODELS, IMAGES)))
def test_each_row_keeps_its_own_pixels(model, images):
    batch, order = check(grpo_batch(model, images)), torch.arange(len(images)).roll(1)
    listed = split_pixel_values_by_grid(batch)
    shuffled, parts = permute_sequence_dict(listed, order), split_tensor_dict(listed, 2)
    assert plain(select(batch, order)) == plain(unsplit_pixel_values_by_grid(shuffled))
    assert plain(split(batch, 2)) == plain(list(map(unsplit_pixel_values_by_grid, parts)))
    assert plain(merges(split(batch, 2))) == plain(batch)
    # Between those two calls, TRL holds a list with a cell for each row.
    assert plain(select(listed, order)) == plain(shuffled)
    assert plain(split(listed, 2, copy=False)) == plain(parts)
    assert plain(merges(parts)) == plain(listed)


@pytest.mark.parametrize("images", [[2, 0], [2, 1]])
def test_pixels_that_are_padded_by_row_stay_so_whatever_the_counts(images):
    """TRL itself takes the first for one image a line, since the counts add up to the rows."""
    batch = {
        "pixel_values": numbered(2, 2, 3, 2, 2),
        "pixel_attention_mask": numbered(2, 2, 2, 2),
        "num_images": images,
    }
    assert plain(select(batch, [0])) == plain({key: value[:1] for key, value in batch.items()})


def test_a_list_of_single_images_is_cut_by_image():
    batch = {"pixel_values": list(numbered(2, 3, 2, 2)), "num_images": [2, 0]}
    assert [len(part["pixel_values"]) for part in split(batch, 2)] == [2, 0]


def test_a_lost_image_is_refused_though_as_many_are_left_as_there_are_rows():
    batch = grpo_batch("gemma3", [2, 1]) | {"pixel_values": numbered(2, 3, 2, 2)}
    with refused("add up to 3", "pixel_values"):
        select(batch, [0])


def test_a_single_number_of_images_is_a_setting():
    batch = {"pixel_values": numbered(2, 3, 2, 2), "num_images": 4}
    assert plain(select(batch, [1])) == plain(batch | {"pixel_values": batch["pixel_values"][1:]})


@pytest.mark.parametrize("images", [[2, 0], [0, 2], [2, 1]])
def test_a_list_of_images_for_each_row(images):
    sizes = [[(2, 2)] * count for count in images]
    batch = {"num_images": images, "pixel_values": [list(numbered(n, 3, 2, 2)) for n in images]}
    assert plain(select(batch, [0])) == plain({key: value[:1] for key, value in batch.items()})
    flat = {"num_images": images, "pixel_values": numbered(sum(images), 3, 2, 2), "image_sizes": sizes}
    assert select(flat, [1])["image_sizes"] == sizes[1:]


def test_a_key_that_is_none_chooses_no_layout():
    batch = grpo_batch("gemma3", [2, 0]) | {"num_tiles": None, "image_grid_thw": None}
    assert len(select(batch, [0])["pixel_values"]) == 2
