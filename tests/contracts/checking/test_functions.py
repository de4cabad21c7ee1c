import asyncio
import collections.abc
import contextlib
import inspect
import re
import threading
import typing
from typing import Annotated, Any, Literal, NewType, Protocol, TypeVar

import jaxtyping
import numpy as np
import pytest
import torch
from beartype import beartype
from beartype.roar import BeartypeCallHintParamViolation
from beartype.vale import Is
from jaxtyping import Float, Int, Shaped, jaxtyped
from rollouts import refused
from torch import Tensor, ones
from typing_extensions import Self

from batchpact.contracts import (
    ContractError,
    Fill,
    Offsets,
    Packed,
    Padded,
    Ragged,
    RowIds,
    Rows,
    check,
    checked,
    ragged,
)

Vector = Float[Tensor, " b"]


def jagged(*lengths, components=None):
    if components is None:
        return ragged.pack([ones(n) for n in lengths], dim=1)
    return ragged.pack([ones(components, n) for n in lengths], dim=2)


@checked
def weigh(x: Float[Tensor, "b d"], weights: Vector, scale: float = 1.0) -> Vector:
    """Weighted row sums."""
    return x.sum(1) * weights * scale


def test_the_error_is_a_diagnosis():
    with pytest.raises(ContractError) as caught:
        weigh(ones(2, 3), ones(5))
    assert str(caught.value) == (
        "weights: axis 0 is 5, but b is 2 in x (in weigh)\n"
        "  expected: Float[Tensor, 'b'] with b=2\n"
        "  found:    f32[5]"
    )
    assert caught.value.__cause__ is None


def test_signature_and_metadata_are_kept():
    assert inspect.signature(weigh) == inspect.signature(weigh.__wrapped__)
    assert typing.get_type_hints(weigh)["weights"] is Vector
    assert (weigh.__name__, weigh.__doc__) == ("weigh", "Weighted row sums.")
    assert weigh(weights=ones(2), x=ones(2, 3), scale=2).tolist() == [6, 6]
    with pytest.raises(TypeError, match=r"weigh\(\) missing 1 required positional argument: 'weights'"):
        weigh(ones(2, 3))


def test_every_kind_of_parameter():
    @checked
    def f(a: Vector, /, len: int = None, *rest: Vector, type: str = "", **named: Vector):  # noqa: RUF013
        return a

    f(ones(2), 1, ones(2), ones(2), type="x", a=ones(2))
    with refused("b is 2 in a", "rest[1]"):
        f(ones(2), None, ones(2), ones(3))
    with refused("b is 2 in a", "named.other"):
        f(ones(2), other=ones(3))
    with refused("int is not str", "type"):
        f(ones(2), type=3)


def test_the_result_is_held_to_the_arguments():
    @checked
    def shorten(x: Vector) -> tuple[Vector, Float[Tensor, " b-1"]]:
        return x, x[2:]

    with refused("axis 0 is 2, but b-1 is 3", "return[1]"):
        shorten(ones(4))


def test_an_expression_may_come_before_its_names():
    @checked
    def f(edges: Float[Tensor, " n+1"], bins: Float[Tensor, " n"] | None): ...

    f(ones(4), ones(3))
    f(ones(4), None)
    with refused(r"n\+1 is 3", "edges"):
        f(ones(4), ones(2))


def test_an_expression_with_a_name_that_nothing_binds_is_reported():
    @checked
    def f(x: Float[Tensor, " typo+1"]): ...

    with refused("uses typo, which nothing binds", "x"):
        f(ones(4))


def test_an_axis_may_use_an_attribute_of_self():
    class Layer:
        width = 3

        @checked
        def forward(self, x: Float[Tensor, "b {self.width}"]) -> Self:
            return self if len(x) else x

    Layer().forward(ones(2, 3))
    with refused("axis 1 is 4", "x"):
        Layer().forward(ones(2, 4))
    with refused("Tensor is not Self", "return"):
        Layer().forward(ones(0, 3))


def test_custom_dtype_classes():
    class Narrow(jaxtyping.AbstractDtype):
        dtypes = (re.compile("float8.*"), "bfloat16")

    check(ones(1).to(torch.float8_e4m3fn), Narrow[Tensor, "1"])
    check(ones(1).bfloat16(), Narrow[Any, "1"])
    with refused("dtype is float32, which is not Narrow", ""):
        check(ones(1), Narrow[Tensor, "1"])


@pytest.mark.parametrize("position", range(8))
@pytest.mark.parametrize(
    ("hint", "build", "path"),
    [
        (list[Vector], list, "x[{}]"),
        (tuple[Vector, ...], tuple, "x[{}]"),
        (collections.abc.Sequence[Vector], list, "x[{}]"),
        (typing.Iterable[Vector], list, "x[{}]"),
        (dict[str, Vector], lambda items: {f"k{i}": item for i, item in enumerate(items)}, "x.k{}"),
        (list[list[Vector]], lambda items: [[], items], "x[1][{}]"),
    ],
)
def test_every_item_is_checked_on_every_call(hint, build, path, position):
    @checked
    def f(size: Vector, x: hint): ...

    items = [ones(2) for _ in range(8)]
    f(ones(2), build(items))
    items[position] = ones(3)
    with refused("axis 0 is 3", path.format(position)):
        f(ones(2), build(items))


class Sized(Protocol):
    def __len__(self): ...


Json = typing.Union[int, list["Json"], dict[str, "Json"]]  # noqa: UP007


@pytest.mark.parametrize(
    ("hint", "good", "bad", "path"),
    [
        (int, 1, 1.5, "x"),
        (float, 1, "1", "x"),
        (None, None, 0, "x"),
        (Literal["a", "b"], "a", "c", "x"),
        (int | str | None, None, 1.5, "x"),
        (type[int], bool, str, "x"),
        (typing.Callable[[int], int], abs, 3, "x"),
        (NewType("Step", int), 3, "3", "x"),
        (TypeVar("V", bound=Vector), ones(2), ones(2, 2), "x"),
        (typing.runtime_checkable(Sized), [], 3, "x"),
        (Annotated[int, Is[lambda n: n > 0]], 1, 0, "x"),
        (list[int], [1] * 50, [1] * 49 + ["1"], "x[49]"),
        (list[Literal[1]], [1] * 50, [1] * 49 + [2], "x[49]"),
        (set[int], {1}, {"1"}, "x[0]"),
        (dict[str, int], {"a": 1}, {"a": 1, 2: 1}, "x[2] (the key)"),
        (tuple[int, str], (1, "a"), (1, 2), "x[1]"),
        (tuple[()], (), (1,), "x"),
        (np.typing.NDArray[np.float32], np.ones(2, "f4"), np.ones(2, "i4"), "x"),
        (Json, {"a": [1, {"b": [2]}]}, {"a": [1, {"b": [2.5]}]}, "x.a[1].b[0]"),
    ],
)
def test_hints_that_are_not_arrays(hint, good, bad, path):
    @checked
    def f(x: hint):
        return x

    assert f(good) is good
    with refused(None, path):
        f(bad)


def test_an_iterator_is_not_consumed():
    @checked
    def total(numbers: collections.abc.Iterable[int]) -> int:
        return sum(numbers)

    assert total(iter([1, 2])) == 3


def test_a_failed_option_of_a_union_binds_nothing():
    @checked
    def f(x: Float[Tensor, "a 2"] | Float[Tensor, "3 a"], y: Float[Tensor, " a"]): ...

    f(ones(3, 5), ones(5))
    with refused("a is 5 in x", "y"):
        f(ones(3, 5), ones(3))


def test_async_functions():
    @checked
    async def halve(x: Vector) -> Vector:
        await asyncio.sleep(0)
        return x[: max(1, len(x) // 2)]

    assert inspect.iscoroutinefunction(halve)
    assert asyncio.run(halve(ones(1))).shape == (1,)
    with refused("b is 4 in x", "return"):
        asyncio.run(halve(ones(4)))


def test_generators_keep_send_throw_close_and_their_result():
    events = []

    @checked
    def echo(x: Vector) -> collections.abc.Generator[Float[Tensor, "b n"], int, str]:
        try:
            width = 1
            while width:
                try:
                    width = yield ones(len(x) if width > 0 else 9, abs(width))
                except KeyError:
                    width = 7
            return "done"
        finally:
            events.append("closed")

    assert inspect.isgeneratorfunction(echo)
    generator = echo(ones(2))
    assert [next(generator).shape, generator.send(3).shape, generator.throw(KeyError()).shape] == [
        (2, 1),
        (2, 3),
        (2, 7),
    ]
    with pytest.raises(StopIteration, match="done"):
        generator.send(0)
    generator = echo(ones(2))
    next(generator)
    with refused("b is 2 in x", "yield"):
        generator.send(-1)
    assert events == ["closed", "closed"]


def test_async_generators():
    @checked
    async def shrink(x: Vector) -> collections.abc.AsyncIterator[Vector]:
        yield x
        yield x[1:]

    async def consume():
        async for item in shrink(ones(2)):
            seen.append(item)

    seen = []
    assert inspect.isasyncgenfunction(shrink)
    with refused("b is 2 in x", "yield"):
        asyncio.run(consume())
    assert len(seen) == 1


def test_a_class_has_all_its_methods_checked():
    @checked
    class Worker:
        def __init__(self, x: Vector) -> None:
            self.x = x

        def merged(self, other: "Worker") -> "Worker":
            return other

        @staticmethod
        def static(n: int): ...

        @classmethod
        def build(cls, n: int): ...

        @property
        def size(self) -> str:
            return len(self.x)

    worker = Worker(ones(2))
    assert worker.merged(worker) is worker
    for call, path in [
        (lambda: Worker(ones(2, 2)), "x"),
        (lambda: worker.merged(3), "other"),
        (lambda: worker.static("1"), "n"),
        (lambda: Worker.build("1"), "n"),
        (lambda: worker.size, "return"),
    ]:
        with refused(None, path):
            call()


def test_threads_do_not_share_names():
    barrier, failures = threading.Barrier(4), []

    @checked
    def wait(x: Vector, extra: Shaped[Tensor, "*#any"]) -> Vector:
        barrier.wait()  # every thread is now between its two checks
        return x

    def work(size):
        try:
            for _ in range(50):
                wait(ones(size), ones(size))
        except Exception as error:
            failures.append(error)
            barrier.abort()

    threads = [threading.Thread(target=work, args=(size,)) for size in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []


@checked
def attend(
    ids: Annotated[Float[Tensor, "b seq"], Ragged(1)],
    positions: Annotated[Float[Tensor, "b 4 seq"], Ragged(2)],
): ...


def test_a_ragged_name_binds_lengths_by_value():
    attend(jagged(2, 3), jagged(2, 3, components=4))
    with refused(r"seq is ragged\(2,3\) in ids \(row 0: 3 != 2\)", "positions"):
        attend(jagged(2, 3), jagged(3, 2, components=4))
    with refused("not a jagged tensor", "ids"):
        attend(ones(2, 3), jagged(3, 3, components=4))


def test_a_guessed_or_retagged_axis_is_refused():
    guessed = torch.nested.as_nested_tensor([ones(4, 8), ones(4, 8)], layout=torch.jagged)
    with refused("ragged at axis 1, not at axis 2", "positions"):
        attend(jagged(8, 8), guessed)
    guessed._ragged_idx = 2
    with refused("axis 1 is 8, but must be 4", "positions"):
        attend(jagged(8, 8), guessed)


def test_right_rows_with_a_stale_cached_shape_pass():
    stale = torch.nested.nested_tensor_from_jagged(ones(4, 5), torch.tensor([0, 2, 5]))
    stale._ragged_idx = 2
    attend(jagged(2, 3), stale)


def test_expressions_of_ragged_lengths():
    @checked
    def shift(
        x: Annotated[Float[Tensor, "b n"], Ragged(1)], y: Annotated[Float[Tensor, "b n-1"], Ragged(1)]
    ): ...

    shift(jagged(3, 5), jagged(2, 4))
    with refused(r"n-1 is ragged\(2,4\)", "y"):
        shift(jagged(3, 5), jagged(3, 3))


def test_markers_on_plain_arguments():
    @checked
    def f(
        flat: Annotated[Tensor, Packed("cuts")],
        cuts: Annotated[Int[Tensor, " b+1"], Offsets()],
        ids: Annotated[list[str], RowIds(), Rows("b")],
        positions: Annotated[Tensor | None, Ragged(2)] = None,
        mask: Annotated[Tensor | None, Padded(1)] = None,
    ) -> Vector:
        return ones(len(ids))

    cuts = torch.tensor([0, 2, 5])
    f(ones(5), cuts, ["a", "b"], jagged(1, 2, components=3), ones(2, 2))
    for arguments, match, path in [
        ((ones(6), cuts, ["a", "b"]), "add up to 5", "flat"),
        ((ones(5), torch.tensor([0, 6, 5]), ["a", "b"]), "offsets fall", "cuts"),
        ((ones(5), cuts, ["a", "a"]), "repeats", "ids[1]"),
        ((ones(5), cuts, ["a"]), "has 1 rows, but b is 2", "ids"),
        ((ones(5), cuts, ["a", "b"], jagged(1, 2)), "dim=2", "positions"),
        ((ones(5), cuts, ["a", "b"], None, ones(2)), "cannot be padded", "mask"),
    ]:
        with refused(match, path):
            f(*arguments)


@pytest.mark.parametrize("decorate", [beartype, jaxtyped(typechecker=beartype)])
@pytest.mark.parametrize("metadata", [(Ragged(2),), (Fill(None), Ragged(2)), (Ragged(2), Rows("b"))])
def test_ragged_works_under_beartype_alone(decorate, metadata):
    @decorate
    def f(x: Annotated[(Float[Tensor, "b c s"], *metadata)]):
        return x

    f(jagged(2, 3, components=4))
    guessed = torch.nested.as_nested_tensor([ones(4, 5)] * 3, layout=torch.jagged)
    retagged = torch.nested.as_nested_tensor([ones(4, 5)] * 3, layout=torch.jagged)
    retagged._ragged_idx = 2
    for bad in (guessed, retagged, ones(3, 4, 5)):
        with pytest.raises((BeartypeCallHintParamViolation, jaxtyping.TypeCheckError)):
            f(bad)


def test_context_managers_and_operators_of_a_checked_class():
    @checked
    class Timer:
        @contextlib.contextmanager
        def running(self, name: str) -> collections.abc.Iterator[str]:
            yield name

        def __lt__(self, other: object) -> bool:
            return NotImplemented

    with Timer().running("gen") as name:
        assert name == "gen"
    with refused("int is not str", "name"):
        Timer().running(1)
    assert Timer().__lt__(1) is NotImplemented


@pytest.mark.parametrize(
    "hint", [Annotated[collections.abc.Iterator[Vector], "steps"], collections.abc.Iterator[Vector] | None]
)
def test_a_generators_hint_may_be_annotated_or_optional(hint):
    @checked
    def steps(*items) -> hint:
        yield from items

    assert len(list(steps(ones(2)))) == 1
    with pytest.raises(ContractError, match="yield"):
        list(steps(ones(2, 2)))
