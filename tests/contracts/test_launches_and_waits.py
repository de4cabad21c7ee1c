"""Each public call launches and waits as often as docs/gpu.md says, on a GPU or on the CPU in its place."""

import inspect
import re
from typing import Annotated, TypedDict

import pytest
import torch
from jaxtyping import Float, Int
from overlays import REPO
from rollouts import refused
from torch import Tensor
from traffic import counted_traffic

from batchpact import contracts
from batchpact.contracts import (
    Fill,
    Finite,
    Groups,
    Holds,
    Mask,
    Offsets,
    Packed,
    Padded,
    Ragged,
    Reduced,
    Within,
    ragged,
    replay,
)

pytestmark = pytest.mark.triton

GPU = "cuda"
# They move no tensor, or exist to print.
UNCOUNTED = {"register", "ragged.unlocked", "watch", "infer", "show"}


class Dense(TypedDict):
    tokens: Annotated[Int[Tensor, "b t"], Padded(1)]
    reward: Float[Tensor, " b"]


class Jagged(TypedDict):
    tokens: Annotated[Int[Tensor, "b t"], Ragged(1)]
    log_probs: Annotated[Float[Tensor, " n"], Packed("offsets")]
    offsets: Annotated[Int[Tensor, " b+1"], Offsets()]


class Ruled(TypedDict):
    tokens: Annotated[Int[Tensor, "b t"], Ragged(1), Mask(nonempty="batch")]
    log_probs: Annotated[Float[Tensor, " n"], Packed("offsets"), Finite(), Within(high=0, where="tokens")]
    offsets: Annotated[Int[Tensor, " b+1"], Offsets()]


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=GPU)


def jagged():
    return ragged.pack([ones(2, dtype=torch.int64), ones(1, dtype=torch.int64)], dim=1)


def batch_of(schema):
    if schema is Dense:
        return {"tokens": ones(2, 3, dtype=torch.int64), "reward": ones(2)}
    return {"tokens": jagged(), "log_probs": -ones(3), "offsets": torch.tensor([0, 2, 3], device=GPU)}


def batch_calls(schema):
    a, b = batch_of(schema), batch_of(schema)
    order, other = torch.tensor([1, 0], device=GPU), {"values": ones(2)}
    rows = [{"tokens": ones(n, dtype=torch.int64), "reward": ones()} for n in (1, 2)]
    markers = {Dense: Padded(1), Jagged: Ragged(1), Ruled: [Ragged(1), Mask()]}

    def step(batch): ...

    step.__annotations__["batch"] = schema
    step = contracts.checked(step)

    def call(name, *arguments, **options):
        return lambda: getattr(contracts, name)(*arguments, schema=schema, **options)

    return {
        "`@checked`, `check`": [lambda: step(a), lambda: contracts.check(a, schema)],
        "`check_shards`, `describe`": [call("check_shards", [a, b]), call("describe", a)],
        "`concat`": [call("concat", [a, b])],
        "`collate`": [lambda: contracts.collate(rows, fields={"tokens": markers[schema]})],
        "`split`": [call("split", a, 2), call("split", a, 2, copy=False)],
        "`select`, `pad_to_multiple`, `repeat`": [
            call("select", a, [1, 0]),
            call("pad_to_multiple", a, 3),
            call("repeat", a, 2),
        ],
        "`select`, with its indices on the GPU": [call("select", a, order)],
        "`unfuse`": [call("unfuse", a)],
        "`fuse`": [call("fuse", [a, b])],
        "`union`": [call("union", a, other)],
        "`union`, with fields in both": [call("union", a, b)],
        "`fingerprint`": [call("fingerprint", a)],
        "`check_moved`": [call("check_moved", a, b)],
    }


def other_calls():
    t, x, order = jagged(), ones(2, 3), torch.tensor([1, 0], device=GPU)
    gaps, parts = torch.tensor([[1, 0, 1]] * 2, device=GPU), ragged.to_parts(t)
    guessed = torch.nested.nested_tensor_from_jagged(ones(4, 3), torch.tensor([0, 2, 4], device=GPU))
    sampler, buffer, dense = (
        replay.PrioritizedSampler(9, device=GPU),
        replay.PrioritizedBuffer(9, device=GPU),
        batch_of(Dense),
    )
    sampler.add(2)
    buffer.add(dense)
    priorities, row = ones(2), {name: value[0] for name, value in dense.items()}
    return {
        "`ragged.pack`": [lambda: ragged.pack([x[0], x[1]], dim=1)],
        "`ragged.validate`, `ragged.lengths`, `ragged.to_parts`, `ragged.from_parts`": [
            lambda: ragged.validate(t),
            lambda: ragged.lengths(t),
            lambda: ragged.to_parts(t),
            lambda: ragged.from_parts(*parts),
        ],
        "`ragged.concat`, `ragged.repack`": [
            lambda: ragged.concat([t, t]),
            lambda: ragged.repack(guessed, dim=2),
        ],
        "`ragged.select`, `ragged.split`, `ragged.to_padded`": [
            lambda: ragged.select(t, order),
            lambda: ragged.select(t, [1, 0]),
            lambda: ragged.split(t, 2),
            lambda: ragged.to_padded(t),
        ],
        "`ragged.from_padded`": [lambda: ragged.from_padded(x, x, dim=1)],
        "`ragged.from_padded`, with gaps in a row": [lambda: ragged.from_padded(x, gaps, dim=1)],
        "`sampler.sample`": [lambda: sampler.sample(4), lambda: sampler.sample(4, shuffle=True)],
        "`sampler.sample`, of more than 1,024": [lambda: sampler.sample(1025)],
        "`sampler.add`, `sampler.update`, `buffer.update`": [
            lambda: sampler.add(2, priorities),
            lambda: sampler.update(order, priorities),
            lambda: buffer.update(order, priorities),
        ],
        "`buffer.add`, `buffer.add_row`": [
            lambda: buffer.add(dense, priorities),
            lambda: buffer.add_row(row),
        ],
        "`buffer.sample`": [lambda: buffer.sample(4)],
    }


def extras():
    """For each, what one shard has besides, and how it is declared."""
    return {
        "A shared tensor": (lambda shard: ones(), None),
        'A `Reduced("sum")` of integers': (lambda shard: ones(dtype=torch.int64), Reduced("sum")),
        "A `Fill`": (lambda shard: ones(2) if shard else None, Fill(0)),
        "`Groups` of ids in a tensor": (lambda shard: ones(2) * shard, Groups(2)),
        "A value rule": (lambda shard: ones(2), Finite()),
        "A value rule on a field that is padded or filled": (
            lambda shard: ones(2, shard + 1),
            [Padded(1), Finite()],
        ),
        "A `Holds` test": (lambda shard: ones(2), Holds(lambda value, batch: value > 0, "is positive")),
    }


def documented(heading):
    """The rows of the table under a heading, each as its first cell and the numbers in each of the others."""
    section = (REPO / "docs/gpu.md").read_text().split(f"### {heading}\n")[1].split("\n#")[0]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]
    return {name: [tuple(map(int, re.findall(r"\d+", cell))) for cell in cells] for name, *cells in rows}


@pytest.fixture
def traffic(monkeypatch):
    monkeypatch.delenv("BATCHPACT_BACKEND", raising=False)
    with counted_traffic() as traffic:
        yield traffic


def cost(traffic, calls):
    """The most launches, then the waits: one number if all these calls agree, whatever serves the copies."""
    launches, waits = set(), set()
    for forced in ("", "triton"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("BATCHPACT_BACKEND", forced)
            for call in calls:
                traffic.of(call)
                launches.add(len(traffic.launches))
                waits.add(len(traffic.waits))
    return max(launches), *sorted(waits)


@pytest.mark.parametrize(("column", "schema"), list(enumerate([Dense, Jagged, Ruled])))
def test_batches(traffic, column, schema):
    counted = {name: cost(traffic, calls) for name, calls in batch_calls(schema).items()}
    assert counted == {name: cells[column] for name, cells in documented("Batches").items()}


def test_ragged_tensors_and_replay(traffic):
    counted = {name: cost(traffic, calls) for name, calls in other_calls().items()}
    assert counted == {name: cell for name, (cell,) in documented("Ragged tensors and replay").items()}


def test_more_fields_and_shards_cost_no_more(traffic):
    def shard():
        return {f"{name}{n or ''}": value for n in range(3) for name, value in batch_of(Ruled).items()}

    fields = {"tokens*": [Ragged(1), Mask()], "log*": [Packed("offsets"), Finite()], "offsets*": Offsets()}
    shards = [shard() for _ in range(3)]
    assert (
        cost(traffic, [lambda: contracts.concat(shards, fields=fields)])
        == documented("Batches")["`concat`"][2]
    )


def test_what_adds_a_wait(traffic):
    counted = {}
    for name, (make, marker) in extras().items():
        shards = [{"uid": [*"ab"], "x": make(shard)} for shard in range(5)]
        traffic.of(lambda: contracts.concat(shards, fields=marker and {"x": marker}))  # noqa: B023
        counted[name] = [(len(traffic.waits),)]
    assert counted == documented("What adds a wait")


def test_a_shared_tensor_that_differs_on_a_gpu_is_still_refused(traffic):
    assert contracts.concat([{"uid": [0], "x": ones() * torch.nan} for _ in range(3)])["x"].isnan()
    for odd in (ones() * 2, ones(dtype=torch.bfloat16), None):
        with refused("differ", "x", 2):
            contracts.concat([{"uid": [0], "x": x} for x in (ones(), ones(), odd)])


def test_a_fill_on_a_gpu_has_the_value_and_dtype_of_its_field(traffic):
    for dtype, value in [(torch.bool, False), (torch.bfloat16, -0.5), (torch.int64, [2**40 + 1, -1])]:
        joined = contracts.concat([{"x": ones(1, 2, dtype=dtype)}, {"y": [0]}], fields={"?": Fill(value)})
        assert torch.equal(joined["x"][1].cpu(), torch.tensor(value, dtype=dtype).expand(2))


def test_no_public_function_is_left_out():
    public = {
        prefix + name
        for prefix, module in (("", contracts), ("ragged.", ragged))
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    rows = " ".join([*documented("Batches"), *documented("Ragged tensors and replay")])
    assert public - UNCOUNTED <= set(re.findall(r"`@?([\w.]+)`", rows))
