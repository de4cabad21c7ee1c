from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated, TypedDict

import pytest
from jaxtyping import Float
from rollouts import refused
from torch import Tensor, ones
from typing_extensions import NotRequired

from batchpact.contracts import Shared, check, checked, concat

if TYPE_CHECKING:
    from decimal import Decimal

    from batchpact.contracts import Reduced


@checked
def early(x: DefinedLater) -> Float[Tensor, " b"]:
    return x.values[1:] if len(x.values) > 2 else x.values


@dataclasses.dataclass
class DefinedLater:
    values: Float[Tensor, " b"]


def test_a_name_defined_after_the_function_resolves():
    early(DefinedLater(ones(2)))
    with refused("b is 3", "return"):
        early(DefinedLater(ones(3)))


def test_local_names_resolve():
    @dataclasses.dataclass
    class Inner:
        x: Float[Tensor, "b 2"]

    class Outer(TypedDict):
        inner: Inner
        extra: NotRequired[int]

    @checked
    def f(outer: Outer): ...

    f({"inner": Inner(ones(1, 2))})
    with refused("must be 2", "outer.inner.x"):
        f({"inner": Inner(ones(1, 3))})


def test_an_unresolved_name_is_reported_on_every_call():
    @checked
    def argument(x: Float[Tensor, " b"], price: Decimal | None = None): ...

    @checked
    def result() -> list[Decimal]:
        pytest.fail("the body must not run")

    for _ in range(2):
        with refused("'Decimal' is not defined", "price"):
            argument(ones(1))
    with refused("'Decimal' is not defined", "return"):
        result()


def test_a_shape_that_cannot_be_parsed_is_reported():
    @checked
    def commas(x: Float[Tensor, " a, b"]): ...

    @checked
    def syntax(x: Float[Tensor, "a+"]): ...

    @checked
    def bare_marker(x: Annotated[Tensor, Shared]): ...

    for function, match in [
        (commas, "not commas"),
        (syntax, "not an expression"),
        (bare_marker, r"write Shared\(\)"),
    ]:
        with refused(match, "x"):
            function(ones(1))


def test_operations_tolerate_a_missing_type_but_not_a_missing_marker():
    @dataclasses.dataclass
    class Priced:
        x: Tensor
        prices: Annotated[list[Decimal], Shared()]

    @dataclasses.dataclass
    class Timed:
        x: Tensor
        seconds: Annotated[float, Reduced("max")]

    assert concat([Priced(ones(1), [7])] * 2).prices == [7]
    with refused("'Decimal' is not defined", "prices"):
        check(Priced(ones(1), [7]))
    with refused("'Reduced' is not defined", "seconds"):
        concat([Timed(ones(1), 1.0)] * 2)
