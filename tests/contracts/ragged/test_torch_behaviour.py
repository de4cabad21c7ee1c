"""What we rely on in torch's jagged tensors, and the faults that we route around."""

import pytest
import torch

from batchpact.contracts import ragged


def test_torch_guesses_the_axis_from_the_lengths():
    def tag(*lengths):
        return torch.nested.as_nested_tensor(
            [torch.zeros(4, n) for n in lengths], layout=torch.jagged
        )._ragged_idx

    assert (tag(5, 6), tag(5, 5), tag(5)) == (2, 1, 1)


def test_a_written_tag_leaves_the_cached_shape_stale():
    tensor = torch.nested.nested_tensor_from_jagged(torch.zeros(4, 10), torch.tensor([0, 2, 10]))
    tensor._ragged_idx = 2
    assert isinstance(tensor.shape[1], torch.SymInt)
    assert isinstance(tensor.clone().shape[2], torch.SymInt)


def test_torch_truncates_when_padding_with_no_max_cached():
    tensor = torch.nested.nested_tensor_from_jagged(torch.ones(4, 12), torch.tensor([0, 5, 12]), jagged_dim=2)
    assert tensor.to_padded_tensor(0).shape == (2, 4, 4)
    assert ragged.repack(tensor, dim=2).to_padded_tensor(0).shape == (2, 4, 7)


def test_only_tensors_that_share_offsets_combine():
    a, b = (ragged.pack([torch.ones(2), torch.ones(3)], dim=1) for _ in range(2))
    with pytest.raises(RuntimeError):
        a - b
    assert (a - ragged.from_parts(b.values(), a.offsets(), 1)).values().eq(0).all()


def test_the_version_counter_misses_some_writes():
    tensor = torch.zeros(2)
    tensor.data[0] = tensor.numpy()[1] = 1
    assert tensor._version == 0
    with torch.inference_mode(), pytest.raises(RuntimeError):
        _ = torch.zeros(2)._version
