"""A checker keeps none of its caller's values alive, not even until the next collection."""

from __future__ import annotations

import dataclasses
import gc
import warnings
import weakref
from typing import TYPE_CHECKING

import pytest
from jaxtyping import Float
from rollouts import refused
from torch import Tensor, ones

from batchpact.contracts import check, check_shards, checked

if TYPE_CHECKING:
    from decimal import Decimal

Vector = Float[Tensor, " b"]


@pytest.fixture(autouse=True)
def no_collection():
    check(ones(1), "Vector | type[int]")  # imports keep frames of their own
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("hint", [None, dict[str, Vector], "dict[str, Local]"])
def test_check_frees_what_its_caller_deletes(hint):
    Local = Vector  # noqa: F841
    activations = ones(2)
    reference = weakref.ref(activations)
    check({"x": activations}, hint)
    del activations
    assert reference() is None


def test_checked_frees_the_locals_around_it():
    def define():
        Nested = list["Nested"] | Vector
        activations = ones(2)

        @checked
        def recursive(x: Nested): ...

        @checked
        def unresolved(x: Decimal): ...

        @checked
        @dataclasses.dataclass
        class Record:
            x: Nested
            price: Decimal

            def method(self, x: Decimal): ...

        reference = weakref.ref(activations)
        return reference, recursive, unresolved, Record

    reference, recursive, *_ = define()
    assert reference() is None
    recursive([[ones(2)]])


def test_a_local_that_is_assigned_later_resolves():
    Early = int

    @checked
    def f(x: tuple[Early, Late]): ...

    Late = Vector
    f((1, ones(2)))
    with refused("2 axes", "x[1]"):
        f((1, ones(2, 2)))


def test_the_callers_own_dict_of_locals_is_left_whole():
    Local = Vector
    names = locals()
    check(ones(2), "Local")
    assert names["Local"] is Local


def test_a_fault_in_warn_mode_keeps_nothing(monkeypatch):
    monkeypatch.setenv("BATCHPACT_MODE", "warn")

    @checked
    @dataclasses.dataclass
    class Pair:
        x: Vector
        y: Vector

    @checked
    def f(pair: Pair, z: Vector): ...

    for call in [
        lambda x: check({"x": x, "y": ones(3)}),
        lambda x: check_shards([{"x": x}, {"x": x.long()}]),
        lambda x: f(Pair(x, ones(3)), ones(4)),
    ]:
        activations = ones(2)
        reference = weakref.ref(activations)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call(activations)
        del activations
        assert reference() is None
