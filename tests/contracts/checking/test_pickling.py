import copy
import pickle
import subprocess
import sys

import pytest
from jaxtyping import Float
from torch import Tensor, ones

from batchpact.contracts import ContractError, Fill, Packed, Padded, Ragged, Reduced, Rows, checked

SENDER = """
import dataclasses, pickle, sys
from typing import Annotated
import cloudpickle, torch
from jaxtyping import Float
from batchpact.contracts import Ragged, RowIds, checked

@checked
@dataclasses.dataclass
class Step:
    ids: Annotated[list[str], RowIds()]
    x: Float[torch.Tensor, " b"]
    tokens: Annotated[Float[torch.Tensor, "b n"], Ragged(1)] | None = None

@checked
def scale(step: Step, w: Float[torch.Tensor, " b"], depth: int = 1) -> Float[torch.Tensor, " b"]:
    return scale(step, w, depth - 1) if depth else step.x * w

@checked
class Worker:
    def run(self, x: Float[torch.Tensor, "2"]) -> int:
        return len(x)

scale(Step(["a"], torch.ones(1)), torch.ones(1))
assert pickle.loads(pickle.dumps(scale)) is scale
sys.stdout.buffer.write(cloudpickle.dumps((Step, scale, Worker)))
"""


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_functions_and_classes_of_a_script_travel_by_value(header):
    sent = subprocess.run([sys.executable, "-c", header + SENDER], stdout=subprocess.PIPE, check=True).stdout
    step_class, scale, worker_class = pickle.loads(sent)
    step = step_class(["a", "b"], ones(2))
    assert scale(step, ones(2) * 3).tolist() == [3, 3]
    assert worker_class().run(ones(2)) == 2
    for call, match in [
        (lambda: scale(step, ones(1)), "w: axis 0 is 1, but b is 2"),
        (lambda: step_class(["a", "a"], ones(2)), "repeats"),
        (lambda: worker_class().run(ones(3)), "must be 2"),
    ]:
        with pytest.raises(ContractError, match=match):
            call()


def test_an_error_keeps_its_fields():
    @checked
    def f(x: Float[Tensor, "2"]): ...

    with pytest.raises(ContractError) as caught:
        f(ones(3))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.path, error.shard, error.expected, error.found) == (
        "x",
        None,
        "Float[Tensor, '2']",
        "f32[3]",
    )
    assert str(error) == str(caught.value)


@pytest.mark.parametrize(
    "marker", [Rows("n"), Ragged(2), Packed("cu"), Padded(1, -100, "left"), Reduced(max), Fill(0.5)]
)
def test_markers_are_values(marker):
    assert pickle.loads(pickle.dumps(marker)) == copy.deepcopy(marker) == marker != Fill(None)


def test_fills_of_equal_but_unlike_values_differ():
    assert len({Fill(0), Fill(0.0), Fill(False), Fill(0)}) == 3
