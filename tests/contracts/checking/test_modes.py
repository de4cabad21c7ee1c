import warnings
from typing import Annotated, TypedDict

import pytest
from jaxtyping import Float
from torch import Tensor, ones

from batchpact.contracts import ContractError, ContractWarning, Packed, check, check_shards, checked, concat

MISMATCHED = [{"x": ones(1)}, {"x": ones(1).long()}]


def add(x: Float[Tensor, " b"], ys: list[Float[Tensor, " b"]]) -> int:
    return len(ys)


def warned(*calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in calls:
            call()
    assert all(warning.category is ContractWarning and warning.filename == __file__ for warning in caught)
    return [str(warning.message).partition(":")[0] for warning in caught]


def test_warn_mode_runs_the_function_and_warns_once_per_place():
    f, g = checked(mode="warn")(add), checked(add, mode="warn")
    results = []
    assert warned(
        lambda: results.append(f(ones(2), [ones(3)])),
        lambda: results.append(f(ones(2), [ones(2), ones(4)])),
        lambda: f(ones(2, 2), []),
        lambda: g(ones(2), [ones(3)]),
    ) == ["ys[0]", "x", "ys[0]"]
    assert results == [1, 2]


def test_the_environment_sets_the_mode_of_checkers_but_not_of_operations(monkeypatch):
    monkeypatch.setenv("BATCHPACT_MODE", "warn")
    f = checked(add)
    calls = [lambda: f(1, []), lambda: check({"a": ones(1), "b": ones(3)}), lambda: check_shards(MISMATCHED)]
    assert warned(*calls, *calls) == ["x", "b", "x"]
    with pytest.raises(ContractError):
        concat(MISMATCHED)
    with pytest.raises(ContractError):
        checked(add, mode="raise")(1, [])


def test_off_returns_the_function_itself(monkeypatch):
    assert checked(mode="off")(add) is add
    monkeypatch.setenv("BATCHPACT_MODE", "off")
    assert checked(add) is add
    assert check("text", int) == "text"
    assert check_shards(MISMATCHED) is None


def test_an_unknown_mode_is_named(monkeypatch):
    with pytest.raises(ValueError, match="mode is 'loud'"):
        checked(mode="loud")
    monkeypatch.setenv("BATCHPACT_MODE", "1")
    with pytest.raises(ValueError, match="BATCHPACT_MODE is '1'"):
        checked(add)


def test_warn_mode_reports_every_faulty_field(monkeypatch):
    class Pair(TypedDict):
        a: Float[Tensor, "2"]
        b: Float[Tensor, "2"]

    monkeypatch.setenv("BATCHPACT_MODE", "warn")

    @checked
    def f(pair: Pair): ...

    shards = [{"x": ones(1), "y": ["a"], "lr": 1}, {"x": ones(1).long(), "lr": 2}]
    assert warned(lambda: check_shards(shards)) == ["x", "y", "lr"]
    assert warned(lambda: f({"a": ones(1), "b": ones(1)})) == ["pair.a", "pair.b"]


def test_a_lengths_function_that_fails_is_a_breach_like_any_other():
    def total(flat: Annotated[Tensor, Packed(lengths=lambda given: given["sizes"]["rows"])], sizes: dict):
        return len(flat)

    assert checked(total)(ones(3), {"rows": [1, 2]}) == 3
    with pytest.raises(ContractError, match="add up to 2"):
        checked(total)(ones(3), {"rows": [1, 1]})
    with pytest.raises(ContractError, match="its lengths function failed with KeyError"):
        checked(total)(ones(3), {})
    assert warned(lambda: checked(total, mode="warn")(ones(3), {})) == ["flat"]


def test_a_second_and_different_fault_of_a_field_warns_too(monkeypatch):
    monkeypatch.setenv("BATCHPACT_MODE", "warn")

    @checked
    def f(x: Float[Tensor, "2 2"]): ...

    values = [
        ones(2, 2).long(),
        ones(2),
        ones(3, 2),
        ones(2, 3),
        ones(2, 2, 2),
        ones(4, 2),
        ones(2, 2).long(),
    ]
    for call in (f, lambda x: check({"x": x}, fields={"x": Float[Tensor, "2 2"]})):
        assert [len(warned(lambda x=x, call=call: call(x))) for x in values] == [1, 1, 1, 1, 0, 0, 0]


def test_one_fault_with_ever_new_values_does_not_flood(monkeypatch):
    monkeypatch.setenv("BATCHPACT_MODE", "warn")
    values = [(n, n / 7, f"step {'x' * n}") for n in range(1, 20)]
    calls = [
        lambda a=a, b=b: check_shards([{"lr": a}, {"lr": b}])
        for v in values
        for a, b in [(0, v[0]), (0, v[1]), ("", v[2])]
    ]
    assert warned(*calls) == ["lr"]
