"""The user's own code fails inside an operation."""

import dataclasses
import enum

import pytest
import torch

from batchpact.contracts import ContractError, Reduced, concat, register, select, split
from batchpact.contracts.replay import PrioritizedBuffer

Kind = enum.Enum("Kind", "CONCAT")


def operations(error):
    """For each operation that ends in `error`: the call, its words and its path."""

    def fail(*_):
        raise error

    @dataclasses.dataclass
    class Own:
        rows: list = dataclasses.field(metadata={"kind": Kind.CONCAT})
        concat = classmethod(fail)
        select = fail

    @dataclasses.dataclass
    class Joins:
        rows: list
        concat = classmethod(fail)

    @dataclasses.dataclass
    class Counts(Own):
        batch_size = property(fail)

    class Reference:
        shape, dtype = (2,), torch.int64
        concat = classmethod(fail)
        select = slice = fail

    def registered(method):
        class Episodes:
            pass

        class Adapter:
            def flatten(self, batch):
                return {"rows": [1]}, None

            def unflatten(self, fields, context):
                return Episodes()

        setattr(Adapter, method, fail)
        register(Episodes, Adapter())
        return lambda: concat([Episodes(), Episodes()]), f"{method} for Episodes", ""

    def sample():
        buffer = PrioritizedBuffer(4)
        buffer.add({"x": Joins([1, 2])})
        buffer.sample(2)

    return [
        (lambda: concat([{"x": Own([1])}] * 2), "Own.concat", "x"),
        (lambda: select({"x": Own([1, 2])}, [0]), "Own.select", "x"),
        (lambda: split(Own([1, 2]), 2), "Own.select", ""),
        (lambda: split(Counts([1, 2]), 2), "Counts.batch_size", ""),
        (sample, "Joins.concat", "x"),
        (lambda: concat([{"x": Reference()}] * 2), "Reference.concat", "x"),
        (lambda: select({"x": Reference()}, [1, 0]), "Reference", "x"),
        (lambda: split({"x": Reference()}, 2), "Reference", "x"),
        (lambda: concat([{"x": 1}] * 2, fields={"x": Reduced(fail)}), "Reduced function", "x"),
        *map(registered, ("flatten", "unflatten", "rows", "markers")),
    ]


@pytest.mark.parametrize("cls", [KeyError, ValueError, AssertionError])
def test_the_error_names_the_code_and_keeps_its_cause(cls):
    error = cls("lost")
    for call, words, path in operations(error):
        with pytest.raises(ContractError, match=f"(?s){words}.*lost") as caught:
            call()
        assert caught.value.path == path
        assert caught.value.__cause__ is error
        assert caught.value.kind != "other"


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), KeyboardInterrupt(), ContractError("own", "value")]
)
def test_what_callers_catch_by_type_passes_as_it_is(error):
    for call, _, _ in operations(error):
        with pytest.raises(type(error)) as caught:
            call()
        assert caught.value is error
