"""The cache of recipes changes no outcome, stays small, and keeps nothing of the user's alive."""

import collections
import dataclasses
import enum
import gc
import random
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, NamedTuple, TypedDict

import pytest
import torch
from jaxtyping import Float
from random_calls import OPERATIONS, Case
from rollouts import plain, refused, rollout
from torch import Tensor, ones

from batchpact.contracts import (
    ContractError,
    Fill,
    Packed,
    Reduced,
    Rows,
    Shared,
    check,
    check_shards,
    collate,
    concat,
    describe,
    register,
    select,
    split,
)
from batchpact.contracts.base import caches
from batchpact.contracts.batch.recipe import Recipe
from batchpact.contracts.batch.rules import CACHE

# Random paths often come close to random keys.
pytestmark = pytest.mark.filterwarnings("ignore:.*matches nothing:batchpact.contracts.ContractWarning")


def make_cold():
    CACHE.clear()
    caches.forget_classes()


@pytest.fixture
def compiled(monkeypatch):
    """The path of each recipe that gets compiled, from a cold start."""
    paths, compile_recipe = [], Recipe.__init__

    def counted(self, *args):
        compile_recipe(self, *args)
        paths.append(self.place.path)

    monkeypatch.setattr(Recipe, "__init__", counted)
    make_cold()
    return paths


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_outcome_does_not_depend_on_earlier_calls(operation):
    first = 25 * list(OPERATIONS).index(operation)
    calls = [(case, variant) for case in map(Case, range(first, first + 25)) for variant in range(4)]
    cold = {}
    for case, variant in calls:
        make_cold()
        cold[case, variant] = case.outcome(operation, variant)
    for case, variant in [*calls, *random.Random(0).sample(calls, len(calls))]:
        assert case.outcome(operation, variant) == cold[case, variant], f"seed {case.seed}, variant {variant}"
    tally = collections.Counter(outcome[0] for outcome in cold.values())
    assert tally["result"] > 0.4 * len(calls)
    assert tally["error"] > 0.08 * len(calls)


def test_equal_keys_of_another_type_come_back_as_they_went_in():
    name = enum.Enum("Name", {"x": "x"}, type=str)
    for key in (1, True, 1.0, 1, "x", name.x, "x", (1,), (True,)):
        [found] = concat([{"inner": {key: ones(1)}}] * 2)["inner"]
        assert repr(found) == repr(key)


def test_markers_that_differ_only_in_the_type_of_an_argument_are_told_apart():
    fields = {}
    for value in (0, 0.0, False, -0.0, "0", 0):
        fields["x"] = Fill(value)
        merged = concat([{"a": [1], "x": [5]}, {"a": [2]}], fields=fields)
        assert repr(merged["x"]) == repr([5, value])


def test_a_structure_compiles_once_whatever_its_values_and_the_operation(compiled):
    for rows, dtype in [(2, torch.int64), (5, torch.float32), (0, torch.bool)]:
        batch = {"x": ones(rows, 3, dtype=dtype), "inner": {"y": [0] * rows, "seconds": rows}}
        fields = {"*.seconds": Reduced("max")}
        concat([batch] * (2 + rows), fields=fields)
        split(batch, 2, fields=fields)
        select(batch, [], fields=fields)
        check_shards([batch, batch], fields=fields)
    assert compiled == ["", "inner"]


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(caches, "MAX_CACHED_FIELDS", 50)
    make_cold()
    for n in range(200):
        assert concat([{f"x{n}": [n]}] * 2, fields={f"x{n}": Fill(n)}) == {f"x{n}": [n, n]}
        assert 0 < len(CACHE) <= 50


def test_a_structure_too_wide_for_the_cache_still_works(monkeypatch):
    monkeypatch.setattr(caches, "MAX_CACHED_FIELDS", 50)
    assert concat([{n: [n] for n in range(60)}] * 2) == {n: [n, n] for n in range(60)}
    assert not CACHE


def test_threads_share_a_cache_that_keeps_starting_afresh(monkeypatch):
    monkeypatch.setattr(caches, "MAX_CACHED_FIELDS", 40)

    def work(worker):
        for n in range(30):
            rows = [worker, 10 + n]
            assert plain(concat(split(rollout(rows), 2))) == plain(rollout(rows))
            shards = [{"a": [0], n % 3: {"x": [n]}}, {"a": [1], n % 3: {}}]
            assert concat(shards, fields={"*x": Fill(worker)})[n % 3] == {"x": [n, worker]}
            if n % 10 == worker:
                make_cold()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)


USES = {
    "concat": lambda batch, **options: concat([batch, batch], **options),
    "select": lambda batch, **options: select(batch, [1, 1], **options),
    "describe": describe,
    "check": lambda batch, schema=None, fields=None: check(batch, schema, fields=fields),
    "collate": lambda batch, **options: collate([{"row": batch} if not options else batch] * 2, **options),
}


def with_default(tensor):
    return lambda values, tensor=tensor: values[0]


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor

    def first(self, values):
        return values[0]


HOLDING = {
    "nothing": lambda tensor: {"seconds": Reduced("max")},
    "closure": lambda tensor: {"tokens": Packed(lengths=lambda batch: tensor.long())},
    "default": lambda tensor: {"seconds": Reduced(with_default(tensor))},
    "method": lambda tensor: {"seconds": Reduced(Holder(tensor).first)},
    "fill": lambda tensor: {"inner": Fill(tensor)},
    "fill in a list": lambda tensor: {"absent": [Rows(), Fill([tensor])]},
}


@pytest.mark.parametrize("holder", HOLDING)
def test_no_batch_is_kept_alive_by_fields(holder):
    tensor = ones(2)
    batch, alive = {"tokens": tensor, "inner": {"x": tensor}, "seconds": 1.0}, weakref.ref(tensor)
    for name in ("concat", "select", "describe", "check"):
        USES[name](batch, fields=HOLDING[holder](tensor))
    del batch, tensor
    gc.collect()
    assert alive() is None


class Box:
    def __init__(self, contents, markers):
        self.contents, self.markers = contents, markers


@pytest.mark.parametrize("key", ["tokens", "inner", "absent"])
def test_no_batch_is_kept_alive_by_the_markers_of_an_adapter(key):
    adapter = types.SimpleNamespace(
        flatten=lambda box: (box.contents, None),
        unflatten=lambda fields, context: Box(fields, {}),
        markers=lambda box: box.markers,
    )
    register(Box, adapter)
    tensor = ones(2)
    alive = weakref.ref(tensor)
    concat([Box({"tokens": tensor, "inner": {"x": tensor}}, {key: Fill(tensor)})] * 2)
    del tensor
    gc.collect()
    assert alive() is None


def a_dataclass():
    @dataclasses.dataclass
    class Batch:
        x: Tensor
        seconds: Annotated[float, Reduced("max")]

        def __post_init__(self):
            self.size = len(self.x)

    return Batch, Batch(ones(2), 1.0), {}


def a_nested_dataclass():
    inner = dataclasses.make_dataclass("Inner", [("x", Tensor)])
    outer = dataclasses.make_dataclass("Outer", [("inner", inner)])
    return inner, outer(inner(ones(2))), {}


def a_named_tuple():
    class Batch(NamedTuple):
        x: Tensor

    return Batch, Batch(ones(2)), {}


def a_schema():
    class Columns(TypedDict):
        x: Tensor

    return Columns, {"x": ones(2)}, {"schema": Columns}


def a_nested_schema():
    class Inner(TypedDict):
        x: Tensor

    class Columns(TypedDict):
        inner: Inner

    return Inner, {"inner": {"x": ones(2)}}, {"schema": Columns}


def a_shared_value():
    cls = dataclasses.make_dataclass("Config", ["steps"])
    return cls, {"x": ones(2), "config": cls(1)}, {"fields": {"config": Shared()}}


def a_list_subclass():
    cls = type("Cells", (list,), {})
    return cls, {"x": cls([1, 2])}, {}


def a_tensor_subclass():
    cls = type("Tagged", (Tensor,), {})
    return cls, {"x": ones(2).as_subclass(cls)}, {}


def a_key():
    cls = type("Key", (str,), {})
    return cls, {cls("x"): {"y": ones(2)}}, {}


CLASSES = [
    a_dataclass,
    a_nested_dataclass,
    a_named_tuple,
    a_schema,
    a_nested_schema,
    a_shared_value,
    a_list_subclass,
    a_tensor_subclass,
    a_key,
]


def test_no_class_is_kept_alive():
    alive = {}
    for make in CLASSES:
        for name, use in USES.items():
            cls, batch, options = make()
            use(batch, **options)
            alive[make.__name__, name] = weakref.ref(cls)
    del cls, batch, options
    gc.collect()
    assert [case for case, cls in alive.items() if cls() is not None] == []


def test_register_takes_effect_after_a_class_was_first_used():
    @dataclasses.dataclass
    class Scores:
        values: list

    shards = [{"x": [n], "scores": Scores([n])} for n in (1, 2)]
    with refused("shared", "scores.values[0]", 1):
        concat(shards)
    adapter = types.SimpleNamespace(
        flatten=lambda batch: ({"all": batch.values}, None), unflatten=lambda fields, _: Scores(fields["all"])
    )
    register(Scores, adapter)
    assert concat(shards)["scores"] == Scores([1, 2])
    adapter = types.SimpleNamespace(**vars(adapter), markers={"all": Reduced(len)})
    register(Scores, adapter)
    assert concat(shards)["scores"] == Scores(2)


@pytest.mark.parametrize("order", [(0, 1, 0), (1, 0, 1)])
def test_an_own_concat_that_calls_ours_runs_once_whoever_calls_it(order):
    class Joining:
        def __init__(self, x):
            self.x = x

        @classmethod
        def concat(cls, items):
            calls.append(len(items))
            return concat(items)

    for join in [(concat, Joining.concat)[index] for index in order]:
        calls = []
        assert join([Joining([1]), Joining([2])]).x == [1, 2]
        assert calls == [2]
    calls = []
    assert concat([{"inner": Joining([n])} for n in (1, 2, 3)])["inner"].x == [1, 2, 3]
    assert calls == [3]


def test_a_kept_check_of_fields_judges_each_call_by_its_own_annotations():
    batch = {"x": torch.ones(2)}
    for _ in range(2):
        check(batch, fields={"x": Float[torch.Tensor, " b"]})
        with pytest.raises(ContractError, match="needs 2"):
            check(batch, fields={"x": Float[torch.Tensor, "b t"]})
