import numpy as np
import pytest
import torch

from batchpact.contracts import ContractError
from batchpact.contracts.base.rows import part_sizes, row_indices


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([2, 0, 2], [2, 0, 2]),
        ((-1, -3), [2, 0]),
        (range(2, -1, -2), [2, 0]),
        (slice(None, None, -1), [2, 1, 0]),
        (slice(1, 99), [1, 2]),
        (np.array([2, 1], np.uint8), [2, 1]),
        (np.array([-1], np.int8), [2]),
        (torch.tensor([1, -1], dtype=torch.int32), [1, 2]),
        ([torch.tensor(1), torch.tensor(0)], [1, 0]),
        ([True, False, True], [0, 2]),
        (torch.tensor([False, True, False]), [1]),
        ([], []),
        (torch.tensor([]), []),
    ],
)
def test_ways_to_name_rows(indices, expected):
    chosen = row_indices(indices, 3)
    assert (chosen.tolist(), chosen.dtype) == (expected, np.int64)


def test_the_callers_indices_are_not_written_or_shared():
    indices = np.array([-1, 0])
    assert not np.shares_memory(row_indices(indices, 3), indices)
    assert indices.tolist() == [-1, 0]


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([0, 3], "index 3 is out of range for 3 rows"),
        ([-4], "index -4 is out of range"),
        (np.array([2**64 - 1], np.uint64), "out of range"),
        ([True, False], "one entry per row"),
        ([1.0], "float64"),
        (1, r"pass \[1\]"),
        ([[0, 1]], r"shape \(1, 2\)"),
        ([[0], [0, 1]], "not row indices"),
        ({0, 1}, "set"),
        (None, "NoneType"),
        (slice(0, 3, 0), "step cannot be zero"),
        (torch.tensor([1, 0, 1], dtype=torch.uint8), r"\.bool\(\) or \.long\(\)"),
    ],
)
def test_bad_indices(indices, message):
    with pytest.raises(ContractError, match=message):
        row_indices(indices, 3)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (1, [7]),
        (3, [3, 2, 2]),
        (np.int64(7), [1] * 7),
        (8, [1] * 7 + [0]),
        ([0, 7], [0, 7]),
        (torch.tensor([5, 2]), [5, 2]),
    ],
)
def test_part_sizes(parts, expected):
    assert part_sizes(parts, 7) == expected


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (0, "at least one"),
        ([], "at least one"),
        ([8, -1], "negative"),
        ([3, 3], "sum to"),
        (2.0, "float"),
        (True, "bool"),
        ("7", "str"),
    ],
)
def test_bad_parts(parts, message):
    with pytest.raises(ContractError, match=message):
        part_sizes(parts, 7)
