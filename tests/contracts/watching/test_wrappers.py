"""A watched function behaves as it did, and is put back afterwards."""

import asyncio
import copy
import gc
import inspect
import os
import pickle
import threading
import warnings
import weakref

import pytest
import torch
from watched import faults, quietly, report, write

from batchpact.contracts import ContractWarning, watch

KINDS = '''
    import functools

    def plain(batch, *more, scale=1, **options):
        """Its docstring."""
        return batch

    async def later(batch):
        return batch

    def stream(batches):
        for batch in batches:
            if (yield batch):
                return "stopped"

    async def trickle(batches):
        for batch in batches:
            try:
                if (yield batch):
                    return
            except KeyError:
                yield "caught"

    def fails(batch):
        raise KeyError("theirs")

    partial = functools.partial(plain, scale=2)
    RATE = 1

    class Trainer:
        def method(self, batch): return batch
        @staticmethod
        def static(batch): return batch
        @classmethod
        def of_class(cls, batch): return cls, batch

    class Child(Trainer): ...
'''
METHODS = [f"trainer:Trainer.{name}" for name in ("method", "static", "of_class")]


def short():
    return {"ids": torch.ones(4, 2), "mask": torch.ones(4, 2), "reward": torch.ones(3)}


def test_functions_and_methods_of_every_kind_are_checked(module):
    trainer, batch = module(KINDS), short()
    with quietly("trainer:partial", "trainer:later", *METHODS) as watching:
        child = trainer.Child()
        assert child.method(batch) is trainer.Trainer.method(child, batch=batch) is batch
        assert child.static(batch) is trainer.Child.static(batch) is batch
        assert child.of_class(batch) == trainer.Child.of_class(batch) == (trainer.Child, batch)
        assert inspect.iscoroutinefunction(trainer.later)
        assert asyncio.run(trainer.later(batch)) is trainer.partial(batch) is batch
    ours = {name: count for name, count in watching.calls.items() if name.startswith("trainer:")}
    assert ours == {"trainer:partial": 1, "trainer:later": 1, **dict.fromkeys(METHODS, 2)}
    assert {each["function"] for each in watching.violations if each["argument"] == "batch"} == set(ours)


def test_a_generator_is_checked_item_by_item_and_keeps_its_protocol(module):
    trainer = module(KINDS)
    with quietly(trainer.stream) as watching:
        items = trainer.stream(iter([short() | {"reward": torch.ones(4)}, short()]))
        next(items)
        assert not watching.violations
        next(items)
        with pytest.raises(StopIteration, match="stopped"):
            items.send(True)
    assert faults(watching) == [("stream", "reward")]


@pytest.mark.parametrize("home", ["trainer", "__main__"], ids=["imported", "sent by value"])
def test_so_is_an_async_generator(module, home):
    trainer = module(KINDS)
    trainer.trickle.__module__ = home

    async def drive():
        items = trainer.trickle(iter([1, short(), 3, 4]))
        assert await anext(items) == 1
        assert await items.athrow(KeyError()) == "caught"
        assert (await anext(items)).keys() == short().keys()
        with pytest.raises(StopAsyncIteration):
            await items.asend(True)
        items = trainer.trickle(iter([1, 2]))
        await anext(items)
        await items.aclose()
        return [item async for item in items] + [item async for item in trainer.trickle(iter([5, 6]))]

    with quietly("trainer:trickle") as watching:
        assert inspect.isasyncgenfunction(trainer.trickle)
        assert asyncio.run(drive()) == [5, 6]
    assert faults(watching) == [("trickle", "reward")]


def test_signatures_errors_and_pickles_are_as_before(module):
    trainer = module(KINDS)
    signature = inspect.signature(trainer.plain)
    with quietly(trainer.plain, trainer.fails, *METHODS) as watching:
        assert (inspect.signature(trainer.plain), trainer.plain.__doc__) == (signature, "Its docstring.")
        with pytest.raises(KeyError, match="theirs"):
            trainer.fails(1)
        with pytest.raises(TypeError, match="missing 1 required"):
            trainer.plain()
        for function in (trainer.plain, trainer.Trainer.static, trainer.Trainer().method):
            assert pickle.loads(pickle.dumps(function))(1) == copy.deepcopy(function)(1) == 1
        assert pickle.loads(pickle.dumps(trainer.Child.of_class))(1) == (trainer.Child, 1)
    assert watching.calls["trainer:Trainer.static"] == 2


def test_a_module_is_wrapped_when_it_loads_and_wherever_it_was_imported_by_name(module):
    module(KINDS)
    early = module("from trainer import plain as step", "early")
    with quietly("trainer:plain", "late:step") as watching:
        early.step(1)
        module("def step(batch): ...", "late")
        module("from late import step", "user").step(short())
    assert (watching.calls["trainer:plain"], faults(watching)) == (1, [("step", "reward")])


def test_stopping_puts_everything_back(module):
    trainer, user = module(KINDS), module("from trainer import plain", "user")
    before = dict(vars(trainer)), dict(vars(trainer.Trainer)), dict(vars(trainer.Child)), dict(os.environ)
    with quietly(trainer.plain, "trainer:Child.method", *METHODS) as watching:
        kept = user.plain
    after = vars(trainer), vars(trainer.Trainer), vars(trainer.Child), os.environ
    for old, new in zip(before[:3], after[:3], strict=True):
        assert old.keys() == new.keys()
        assert all(old[name] is new[name] for name in old)
    assert (dict(os.environ), user.plain is trainer.plain) == (before[3], True)
    kept(short())
    assert watching.violations == []


def test_watches_may_stop_in_the_order_that_they_began(module):
    trainer = module(KINDS)
    plain, variables = trainer.plain, dict(os.environ)
    first, second = watch(trainer.plain), watch(trainer.plain)
    first.stop()
    trainer.plain(1)
    second.stop()
    assert (first.calls["trainer:plain"], second.calls["trainer:plain"]) == (0, 1)
    assert (trainer.plain is plain, dict(os.environ)) == (True, variables)


def test_what_cannot_be_watched_is_reported_with_the_reason(module, tmp_path, capsys):
    trainer = module(KINDS)
    names = ["trainer:plain", "trainer:later", "trainer:gone", "trainer:RATE", "absent:step"]
    with quietly(*names, out=tmp_path / "out"):
        trainer.plain(1)
    assert [report(tmp_path / "out")["not_watched"][name] for name in names] == [
        "called, but with no batch to check",
        "never called",
        "its module has no such function",
        "it cannot be wrapped: it is of type int, not a function",
        "its module was never imported",
    ]
    assert [line.split()[1] for line in capsys.readouterr().err.splitlines()] == names[2:]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["trainer.step"], {}, "MODULE:FUNCTION"),
        ([lambda: 0], {}, "MODULE:FUNCTION"),
        ([3], {}, "an object of type int"),
        ([], {"mode": "off"}, "warn or raise"),
        ([], {"save": True}, "needs a folder"),
    ],
)
def test_bad_requests_are_refused(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        watch(*arguments, **options)


@pytest.mark.parametrize("rows", [3, 4])
def test_no_tensor_is_kept_alive(module, tmp_path, rows):
    trainer = module(KINDS)
    gc.disable()
    try:
        with quietly(trainer.plain, out=tmp_path / "out", save=True):
            batch = short() | {"reward": torch.ones(rows)}
            references = [weakref.ref(value) for value in batch.values()]
            trainer.plain(batch)
            del batch
            assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


class Unreadable(dict):
    def keys(self):
        raise RuntimeError("a secret prompt")

    items = values = __iter__ = keys


def test_a_failure_of_ours_is_recorded_and_training_goes_on(module, tmp_path, capsys):
    trainer, batch = module(KINDS), Unreadable(a=1)
    with warnings.catch_warnings(), watch(trainer.plain, out=tmp_path / "out"):
        warnings.simplefilter("error", ContractWarning)
        assert trainer.plain(batch) is batch
        trainer.plain(short())
    found = report(tmp_path / "out")
    assert [each["problem"].split()[0] for each in found["failures"]] == ["RuntimeError"]
    assert {each["path"] for each in found["violations"]} == {"reward"}
    assert "could not check this call" in capsys.readouterr().err
    assert "secret" not in str(found)


def test_threads_lose_no_count(module, tmp_path):
    trainer = module("def step(batch): ...")
    with quietly(trainer.step, out=tmp_path / "out"):
        threads = [
            threading.Thread(target=lambda: [trainer.step(short()) for _ in range(50)]) for _ in range(4)
        ]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
    found = report(tmp_path / "out")
    assert found["calls"]["trainer:step"] == found["violations"][0]["count"] == 200


def test_a_compiled_caller_stays_one_graph(module):
    trainer = module("def scale(batch): return batch['x'] * 2\ndef step(batch): return scale(batch) + 1")
    with quietly(trainer.scale):
        compiled = torch.compile(trainer.step, fullgraph=True, backend="eager")
        assert compiled({"x": torch.ones(2)}).tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "transform", [torch.func.vmap, lambda f: torch.jit.trace(f, torch.ones(3), check_trace=False)]
)
def test_a_call_that_torch_transforms_or_traces_is_left_alone(module, tmp_path, transform):
    trainer = module("def scale(batch): return batch['x'] * 2\ndef step(x): return scale({'x': x})")
    with quietly(trainer.scale, out=tmp_path / "out") as watching:
        assert transform(trainer.step)(torch.ones(1, 2)).tolist() == [[2, 2]]
    assert watching.calls["trainer:scale"] == 0


def test_a_function_that_its_module_replaces_later_is_still_watched(module, tmp_path):
    write(tmp_path / "helper.py", "def other(): ...")
    with quietly("trainer:step", "helper:other") as watching:
        module("def step(batch): ...\nimport helper\ndef step(batch): ...").step(short())
    assert faults(watching) == [("step", "reward")]
