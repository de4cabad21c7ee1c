import dataclasses
from typing import Annotated, Literal

import pytest
import torch
from jaxtyping import Float, Shaped
from rollouts import rollout
from torch import Tensor, ones

from batchpact.contracts import (
    ContractError,
    ContractWarning,
    Ragged,
    RowIds,
    Rows,
    check,
    check_shards,
    checked,
    concat,
    ragged,
    select,
)

Vector = Float[Tensor, " b"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="eager", **options)


@checked
def quick(x: Float[Tensor, "b d"], w: Vector, mask: Vector | None = None, names: list[str] = ()) -> Vector:
    return x.sum(1) * w


@checked
def exact(
    x: Float[Tensor, "*#many b d"], w: Vector, how: Literal["sum"] = "sum", n: int = 1
) -> Shaped[Tensor, " b+{n}-1"]:
    return x.sum(1) * w


@checked
def late(x: "DefinedLater", w: Vector) -> Vector:
    return x.sum(1) * w


DefinedLater = Float[Tensor, "b d"]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [quick, exact, late])
def test_healthy_calls_pass_and_a_shape_that_would_broadcast_is_rejected(function, dynamic):
    f = compiled(function, dynamic=dynamic)
    for rows in (2, 3, 4):
        assert f(ones(rows, 3), ones(rows)).tolist() == [3] * rows
    with pytest.raises(ContractError, match="w: axis 0 is 1, but b is 4 in x"):
        f(ones(4, 3), ones(1))
    assert f(ones(4, 3), ones(4)).shape == (4,)


def test_a_checked_function_inside_a_compiled_one():
    f = compiled(lambda x, w: quick(x * 2, w, w, ["a"]) + exact(x, w, "sum"))
    assert f(ones(2, 3), ones(2)).tolist() == [9, 9]
    with pytest.raises(ContractError, match="b is 2"):
        f(ones(2, 3), ones(1))


def test_many_checked_functions_do_not_exhaust_the_recompile_limit():
    for power in range(12):

        @checked
        def f(x: Vector, power: int = power) -> Vector:
            return x**power

        assert compiled(f)(ones(2) * 2).tolist() == [2**power] * 2


@checked
@dataclasses.dataclass
class Step:
    ids: Annotated[list[str], RowIds()]
    x: Float[Tensor, "b d"]


def test_batches_and_methods():
    class Model(torch.nn.Module):
        @checked
        def forward(self, step: Annotated[Step, Rows("n")], w: Vector) -> Step:
            return Step(step.ids, step.x * w[:, None])

    model = compiled(Model())
    assert model(Step(["a", "b"], ones(2, 3)), ones(2) * 2).x.sum() == 12
    with pytest.raises(ContractError, match="b is 2"):
        model(Step(["a", "b"], ones(2, 3)), ones(1))


def test_jagged_arguments():
    @checked
    def double(
        x: Annotated[Float[Tensor, "b 4 seq"], Ragged(2)],
    ) -> Annotated[Float[Tensor, "b 4 seq"], Ragged(2)]:
        return x * 2

    f = compiled(double)
    assert f(ragged.pack([ones(4, 2), ones(4, 3)], dim=2)).values().sum() == 40
    with pytest.raises(ContractError, match="must be 4"):
        f(ragged.pack([ones(3, 2), ones(3, 3)], dim=2))


def test_warn_mode():
    f = compiled(checked(quick.__wrapped__, mode="warn"))
    with pytest.warns(ContractWarning, match="b is 2"):
        assert f(ones(2, 3), ones(1)).tolist() == [3, 3]


def test_operations_and_check_work_between_graphs():
    def step(a, b):
        check_shards([a, b])
        return check(select(concat([a, b]), [2, 0])).reward * 2

    assert torch.compile(step, backend="eager")(rollout([1]), rollout([2, 3])).tolist() == [6, 2]
    with pytest.raises(ContractError, match="repeats"):
        torch.compile(step, backend="eager")(rollout([1]), rollout([1]))


def test_an_expression_binds_its_name_while_tracing():
    @checked
    def f(logp: Float[Tensor, " t-1"], pairs: Float[Tensor, " 2*t"]):
        return logp + pairs.sum()

    assert compiled(f, dynamic=True)(ones(3), ones(8)).shape == (3,)
    with pytest.raises(ContractError, match=r"2\*t is 8"):
        compiled(f)(ones(3), ones(6))
