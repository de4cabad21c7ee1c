"""The check of a function that no profile knows: all that holds without a declaration."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import wrapt

from ..base.errors import ContractError, check_all, faults_of
from ..ragged import layout
from .call import RETURN, Call, Steps
from .drift import Baseline
from .outlines import is_array, is_batch, is_container, walk
from .recognition import are_shards, looks_like_a_batch, require_sound_as_guessed
from .wrapper import advance

_MAX_RESULTS = 8
"""A longer tuple is a sequence of like things, and not a few results."""

_OTHER = object()


class UndeclaredCheck:
    """One for each watched function, since it remembers what each argument has held."""

    def __init__(self) -> None:
        self._holds_shards: dict[str, bool] = {}

    def __call__(self, call: Call) -> Steps:
        if call.instance is not None:
            self._check(call, "self", call.instance)
        # Before the function runs: it may change its arguments, but an annotation is about them as they came.
        for name, value in call.arguments.items():
            self._check(call, name, value)
            self._learn(call, name, value)
        if "" in call.memory.evidence or any(map(is_array, call.arguments.values())):
            given = [(name, value) for name, value in call.arguments.items() if call.is_sound(name)]
            call.learn(
                "", {name: value if value is None or is_array(value) else _OTHER for name, value in given}
            )
        result = yield
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            proxy = _CheckedItems if inspect.isgenerator(result) else _CheckedAsyncItems
            call.result = proxy(result, lambda item: advance(call, self._check_item(call, item)))
        else:
            self._check(call, RETURN, result)
        self._learn(call, RETURN, result)

    def _learn(self, call: Call, name: str, value: Any) -> None:
        call.learn(name, value if name in call.memory.baselines or not is_container(value) else _OTHER)
        if type(value) is list and self._holds_shards.get(f"{name}[]"):
            for item in value:
                call.learn(f"{name}[]", item)

    def _check_item(self, call: Call, item: Any) -> Steps:
        self._check(call, RETURN, item)
        yield

    def _check(self, call: Call, name: str, value: Any, part: str = "") -> None:
        """`part` is the position in a tuple, as in "[0]"."""
        place, baselines = name + part, call.memory.baselines
        if is_array(value):
            with call.checking(name, value):
                _require_sound_arrays({place: value})
            call.hold_steady(name, {place: value}, _baseline(call, f"{place} array"))
        elif is_container(value):
            if place in baselines or looks_like_a_batch(value, is_self=name == "self"):
                with call.checking(name, value):
                    require_sound_as_guessed(value)
                call.hold_steady(name, value, _baseline(call, place))
        elif type(value) is tuple and not part and len(value) <= _MAX_RESULTS:
            for index, item in enumerate(value):
                self._check(call, name, item, f"[{index}]")
        elif isinstance(value, (list, tuple)) and value and (is_batch(value[0]) or is_array(value[0])):
            self._check_items(call, name, value, f"{place}[]")

    def _check_items(self, call: Call, name: str, items: Any, place: str) -> None:
        """A list holds shards or single rows. The first call decides which."""
        if place not in self._holds_shards:
            self._holds_shards[place] = are_shards(items)
        require = require_sound_as_guessed if self._holds_shards[place] else _require_sound_arrays
        numbered = [(n, item if is_container(item) else {name: item}) for n, item in enumerate(items)]
        with call.checking(name, items):
            _for_each(require, numbered)
        with call.checking(name, items):
            _for_each(_baseline(call, place).compare, numbered)


def _baseline(call: Call, place: str) -> Baseline:
    baselines = call.memory.baselines
    return baselines.get(place) or baselines.setdefault(place, Baseline())


def _for_each(require: Callable[[Any], None], numbered: list[tuple[int, Any]]) -> None:
    def require_one(pair: tuple[int, Any]) -> None:
        try:
            require(pair[1])
        except ContractError as error:
            for fault in faults_of(error):
                fault.shard = pair[0]
            raise

    check_all(require_one, numbered)


def _require_sound_arrays(fields: Mapping[str, Any]) -> None:
    for path, value in walk(fields):
        if layout.is_jagged(value):
            layout.inspect(value, path=".".join(path))


class _Checked(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A generator, whose items are checked as they come."""

    def __init__(self, generator: Any, check: Callable[[Any], None]) -> None:
        super().__init__(generator)
        self._self_check = check


class _CheckedItems(_Checked):
    def __iter__(self) -> _CheckedItems:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        item = self.__wrapped__.send(value)
        self._self_check(item)
        return item


class _CheckedAsyncItems(_Checked):
    def __aiter__(self) -> _CheckedAsyncItems:
        return self

    def __anext__(self) -> Any:
        return self.asend(None)

    async def asend(self, value: Any) -> Any:
        item = await self.__wrapped__.asend(value)
        self._self_check(item)
        return item
