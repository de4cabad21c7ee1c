"""The public API as mypy --strict and pyright see it in an installed wheel, with no plugin."""

import json
import sys

import pytest
from mypy_runs import errors, following_torch_and
from wheels import Release, run

# A checker must refuse the lines that end in `# wrong`, and no others. `assert_type` refuses Any.
USAGE = """\
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from jaxtyping import Float, Int
from torch import Tensor
from typing_extensions import assert_type

from batchpact.contracts import (
    ContractError, Fill, Offsets, Packed, Padded, Ragged, Reduced, RowIds, Rows, Schema, Shared, Signature,
    check, check_shards, checked, collate, concat, describe, distributed, fuse, pad_to_multiple, ragged,
    select, split, unfuse,
)
from batchpact.contracts.replay import Draw, PrioritizedBuffer, PrioritizedSampler

if TYPE_CHECKING:
    from batchpact.stubs.jagged import JaggedTensor


@checked
@dataclass
class Rollout:
    ids: Annotated[list[str], RowIds()]
    reward: Float[Tensor, " b"]
    position_ids: Annotated[Int[Tensor, "b 4 seq"], Ragged(2)]
    log_probs: Annotated[Float[Tensor, " tokens"], Packed("cu_seqlens")]
    cu_seqlens: Annotated[Int[Tensor, " b+1"], Offsets()]
    mask: Annotated[Int[Tensor, "b width"], Padded(1), Fill(0)]
    sigmas: Annotated[Float[Tensor, " steps"], Shared()]
    seconds: Annotated[float, Reduced("max")]

    @checked
    def scaled(self, by: float) -> Float[Tensor, " b"]:
        return self.reward * by


@checked
def advantages(batch: Annotated[Rollout, Rows("b")], *, gamma: float = 1.0) -> Float[Tensor, " b"]:
    return batch.reward * gamma


@checked(mode="warn")
def count(batch: Annotated[dict[str, Tensor], Schema(Rollout)]) -> int:
    return len(batch)


@checked
async def fetch(batch: Rollout) -> Rollout:
    return batch


@checked
def stream(batch: Rollout) -> Iterator[Rollout]:
    yield batch


async def signatures(batch: Rollout, t: Tensor) -> None:
    assert_type(advantages(batch, gamma=0.9), Tensor)
    assert_type(count({"reward": t}), int)
    assert_type(batch.scaled(2.0), Tensor)
    assert_type(await fetch(batch), Rollout)
    assert_type(stream(batch), Iterator[Rollout])
    assert_type(Rollout(["a"], t, t, t, t, t, t, 1.0), Rollout)
    advantages(t)  # wrong
    advantages(batch, beta=0.9)  # wrong
    count()  # wrong
    batch.scaled("twice")  # wrong
    Rollout(["a"])  # wrong
    checked(mode="loudly")  # wrong


def fields(batch: Rollout) -> None:
    assert_type(batch.reward, Tensor)
    assert_type(batch.position_ids, Tensor)
    assert_type(batch.log_probs, Tensor)
    assert_type(batch.cu_seqlens, Tensor)
    assert_type(batch.mask, Tensor)
    assert_type(batch.sigmas, Tensor)
    assert_type(batch.ids, list[str])
    assert_type(batch.seconds, float)


def operations(batch: Rollout, shards: list[Rollout], dicts: list[dict[str, Tensor]], t: Tensor) -> None:
    assert_type(concat(shards), Rollout)
    concat(dicts, fields={"x": Annotated[Tensor, Shared()], "names": list[str]})
    assert_type(concat(dicts, schema=Rollout, fields={"sigmas": Shared()}), dict[str, Tensor])
    assert_type(split(batch, 2), list[Rollout])
    assert_type(select(batch, t), Rollout)
    assert_type(select(batch, [0, 1]), Rollout)
    assert_type(pad_to_multiple(batch, 8), tuple[Rollout, Tensor])
    assert_type(unfuse(batch), tuple[Rollout, ...])
    assert_type(fuse(unfuse(batch)), Rollout)
    assert_type(collate(dicts), dict[Any, Any])
    assert_type(check(batch), Rollout)
    assert_type(describe(batch), Signature)
    assert_type(distributed.gather(batch), Rollout | None)
    check_shards(shards)
    concat(batch)  # wrong
    concat(shards, fields={"sigmas": "shared"})  # wrong
    split(batch, "two")  # wrong


def scattered(batch: Rollout | None) -> None:
    assert_type(distributed.scatter(batch), Rollout)


def jagged(t: Tensor, rows: list[Tensor], known: "JaggedTensor") -> None:
    assert_type(ragged.pack(rows, dim=2), Tensor)
    assert_type(ragged.repack(t, dim=2, row_shape=(4, None)), Tensor)
    assert_type(ragged.concat(rows), Tensor)
    assert_type(ragged.split(t, 2), list[Tensor])
    assert_type(ragged.to_parts(t), tuple[Tensor, Tensor, int])
    assert_type(known.offsets(), Tensor)
    assert_type(known.sum(), Tensor)
    ragged.pack(rows)  # wrong
    known._ragged_idx = 2  # wrong


def replay(batch: Rollout, buffer: PrioritizedBuffer[Rollout], error: ContractError) -> None:
    assert_type(PrioritizedSampler(8).sample(4).indices, Tensor)
    assert_type(buffer.add(batch), Tensor)
    assert_type(buffer.sample(4), tuple[Rollout, Draw])
    assert_type(error.shard, int | None)
"""
WRONG = {number for number, line in enumerate(USAGE.splitlines(), 1) if line.endswith("# wrong")}


@pytest.fixture
def checker(tmp_path, tmp_path_factory):
    """Run a checker on the sample, against the Python that has the wheel, and return its findings."""
    release = Release.of(tmp_path_factory)
    (tmp_path / "usage.py").write_text(USAGE)

    def check(*words):
        command = [sys.executable, "-m", *words, release.install("wheel") / "bin/python", "usage.py"]
        path = str(release.requirements("torch"))
        return run(*command, cwd=tmp_path, status=1, PYTHONPATH=path, PYRIGHT_PYTHON_IGNORE_WARNINGS="1")

    return check


def test_mypy_strict_refuses_only_the_wrong_calls(checker, tmp_path):
    no_grad = ["torch.autograd", "torch.autograd.grad_mode", "torch.utils._contextlib"]
    settings = following_torch_and("batchpact.*", "jaxtyping.*", "numpy.*", *no_grad)
    (tmp_path / "pyproject.toml").write_text(f"[tool.mypy]\n{settings}")
    output = checker("mypy", "--strict", "--python-executable")
    assert {line for _, line, _ in errors(output)} == WRONG, output


def test_pyright_refuses_only_the_wrong_calls(checker):
    findings = json.loads(checker("pyright", "--outputjson", "--pythonpath"))["generalDiagnostics"]
    refused = {item["range"]["start"]["line"] + 1 for item in findings if item["severity"] == "error"}
    assert refused == WRONG, [item["message"] for item in findings]
