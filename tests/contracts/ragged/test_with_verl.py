"""Our results beside those of verl's own helpers, on real TensorDicts."""

import pickle

import pytest
import tensordict
import torch
from tensor_bits import assert_rows, bits, noise
from tensordict import TensorDict
from verl.utils import tensordict_utils as verl
from verl.workers.utils.padding import left_right_2_no_padding

from batchpact.contracts import ContractError, ragged

pytestmark = pytest.mark.tensordict

KEY = "position_ids"
LENGTHS = pytest.mark.parametrize("lengths", [(3, 9, 1, 6), (5, 5, 5, 5)], ids=["uneven", "even"])


def make_rows(lengths, leading=(4,)):
    return [noise(*leading, length, seed=seed) for seed, length in enumerate(lengths)]


def batch_of(tensor):
    return TensorDict({KEY: tensor}, batch_size=[tensor.shape[0]])


def sent_to_a_worker(batch):
    return pickle.loads(pickle.dumps(batch.consolidate()))


@LENGTHS
@pytest.mark.parametrize("leading", [(), (3,), (4,)])
@pytest.mark.parametrize("builder", ["verl", "ours"])
def test_select_split_and_concat_equal_verls(lengths, leading, builder):
    rows, dim = make_rows(lengths, leading), len(leading) + 1
    tensor = verl.nested_tensor_from_tensor_list(rows) if builder == "verl" else ragged.pack(rows, dim=dim)
    ragged.validate(tensor, dim=dim, row_shape=(*leading, None))
    order = [3, 0, 3]
    assert_rows(
        ragged.select(tensor, order),
        verl.index_select_tensor_dict(batch_of(tensor), order)[KEY].unbind(),
        dim,
    )
    chunks = [chunk[KEY] for chunk in verl.chunk_tensordict(batch_of(tensor), 2)]
    for part, chunk in zip(ragged.split(tensor, 2), chunks, strict=True):
        assert_rows(part, chunk.unbind(), dim)
    assert_rows(ragged.concat(chunks), verl.concat_nested_tensors(ragged.split(tensor, 2)).unbind(), dim)


@LENGTHS
def test_from_padded_equals_verls_unpadding(lengths):
    columns = torch.arange(12)
    mask = ((columns >= 2) & (columns < 2 + torch.tensor(lengths)[:, None])).long()
    tokens, positions = noise(4, 12), noise(4, 4, 12)
    fields = {"input_ids": tokens, "attention_mask": mask, "response_mask": mask, KEY: positions}
    theirs = left_right_2_no_padding(TensorDict(fields, batch_size=[4]))
    assert_rows(ragged.from_padded(tokens, mask, dim=1), theirs["input_ids"].unbind(), 1)
    assert_rows(ragged.from_padded(positions, mask, dim=2), theirs[KEY].unbind(), 2)
    # verl's offsets are int32.
    assert_rows(ragged.select(theirs["input_ids"], [2]), theirs["input_ids"].unbind()[2:3], 1)


@LENGTHS
@pytest.mark.parametrize("blind_write", [False, True])
@pytest.mark.parametrize("builder", ["torch", "verl", "ours"])
def test_repack_mends_whatever_reaches_a_worker(lengths, builder, blind_write):
    rows = make_rows(lengths)
    tensor = {
        "torch": lambda: torch.nested.as_nested_tensor(rows, layout=torch.jagged),
        "verl": lambda: verl.nested_tensor_from_tensor_list(rows),
        "ours": lambda: ragged.pack(rows, dim=2),
    }[builder]()
    batch = sent_to_a_worker(batch_of(tensor))
    if blind_write:
        verl.maybe_fix_3d_position_ids(batch)
    mended = ragged.repack(batch[KEY], dim=2)
    assert_rows(mended, rows, 2)
    with batch.unlock_():
        batch[KEY] = mended
    assert [bits(row) for row in verl.index_select_tensor_dict(batch, [1])[KEY].unbind()] == [bits(rows[1])]


def test_a_tag_lost_in_transit_is_reported():
    arrived = sent_to_a_worker(batch_of(ragged.pack(make_rows((2, 3, 5)), dim=2)))[KEY]
    if tensordict.__version__.startswith("0.10."):
        assert arrived._ragged_idx == 1
    if arrived._ragged_idx == 1:
        with pytest.raises(ContractError, match="position_ids: the lengths sum to 10, but the values have 4"):
            ragged.validate(arrived, dim=2, name=KEY)
    else:
        ragged.validate(arrived, dim=2, row_shape=(4, None))


def test_verls_blind_write_corrupts_equal_rows_and_we_say_so():
    rows = make_rows((8, 8))
    batch = batch_of(torch.nested.as_nested_tensor(rows, layout=torch.jagged))
    verl.maybe_fix_3d_position_ids(batch)
    assert verl.index_select_tensor_dict(batch, [0])[KEY].unbind()[0].shape == (8, 4)
    with pytest.raises(ContractError, match=r"position_ids: its rows have the shape \(8, None\)"):
        ragged.validate(batch[KEY], dim=2, row_shape=(4, None), name=KEY)
    assert_rows(ragged.repack(batch[KEY], dim=2, row_shape=(4, None)), rows, 2)


def test_what_verls_collator_returns_is_read_either_way():
    for lengths in ((5, 5), (5, 6)):
        rows = make_rows(lengths)
        assert_rows(
            ragged.repack(verl.list_of_dict_to_tensordict([{KEY: row} for row in rows])[KEY], dim=2), rows, 2
        )
