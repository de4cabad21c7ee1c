"""A rule lines a field up with its siblings axis by axis, even where their sizes coincide."""

import math
from typing import Annotated

import pytest
import torch
from jaxtyping import Float, Int
from rollouts import refused
from torch import Tensor

from batchpact.contracts import (
    Close,
    ContractError,
    Finite,
    Mask,
    Padded,
    Ragged,
    Rows,
    check,
    checked,
    ragged,
    select,
)


@pytest.mark.parametrize("shape", ["*b t", "*batch t", "... t"])
def test_any_number_of_leading_axes_are_rows(shape):
    @checked
    def train(mask: Annotated[Int[Tensor, shape], Mask(nonempty="row")]): ...

    with refused("row 1 is all 0", "mask"):
        train(torch.tensor([[1, 0], [0, 0]]))


@pytest.mark.parametrize("width", [4, 5])
@pytest.mark.parametrize(
    ("marker", "laid_out"),
    [
        (Padded(2), torch.clone),
        (Ragged(2), lambda x: ragged.pack(list(x), dim=2)),
        (Rows(dim=1), lambda x: x.transpose(0, 1)),
    ],
)
def test_a_sibling_that_declares_its_layout_is_not_read_transposed(marker, laid_out, width):
    x = torch.arange(8.0 * width).view(2, 4, width)
    fields = {"new": Close("old", atol=0), "old": marker}
    check({"new": x, "old": laid_out(x)}, fields=fields)
    with pytest.raises(ContractError):
        check({"new": x.mT, "old": laid_out(x)}, fields=fields)


def test_a_padded_mask_keeps_the_entry_that_it_stands_on():
    x = torch.zeros(2, 4, 4)
    x[1, 0, 3] = math.nan
    with refused(r"row 1, position \(0, 3\) is nan", "x"):
        check({"x": x, "mask": x.isnan()}, fields={"x": Finite(where="mask"), "mask": Padded(2)})


def test_a_mask_of_another_axis_is_not_laid_along_the_padded_one():
    fields = {
        "x": Annotated[Float[Tensor, "b n t"], Padded(2), Finite(where="mask")],
        "mask": Int[Tensor, "b n"],
    }
    with refused("another axis than the tokens'", "x"):
        check({"x": torch.zeros(2, 4, 4), "mask": torch.ones(2, 4).long()}, fields=fields)


@pytest.mark.parametrize("shape", ["3 *b t", "3 ... t"])
def test_sections_before_any_number_of_leading_axes_are_not_taken_for_rows(shape):
    fields = {"ids": Int[Tensor, "*b t"], "positions": Int[Tensor, shape]}
    batch = {"ids": torch.ones(3, 2).long(), "positions": torch.ones(3, 3, 2).long()}
    with refused("may hold rows", "positions"):
        select(batch, [2, 1, 0], fields=fields)


def test_a_fixed_number_of_rows_may_be_followed_by_any_axes():
    batch = {"x": torch.arange(3).view(3, 1, 1)}
    assert select(batch, [2, 1, 0], fields={"x": Int[Tensor, "3 ... t"]})["x"].flatten().tolist() == [2, 1, 0]
