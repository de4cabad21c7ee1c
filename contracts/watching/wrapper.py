"""Run a check around each call of a function."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..base.errors import ContractError
from ..judging.docket import why_unreadable
from .call import Call, Check, Memory, Steps
from .journal import Journal, Place
from .origins import code_of, definition_of

# The watchers whose functions are running, or None while a check is: what that calls is not watched.
_running: contextvars.ContextVar[tuple[Watcher, ...] | None] = contextvars.ContextVar("running", default=())


class Watcher:
    """The wrapper of one function. `journal` gives this process's journal, or None once watching ends."""

    owner: Any = None
    """The instance that has the function as its own attribute, and so does not pass itself."""

    def __init__(
        self, name: str, function: Any, check: Check, memory: Memory, journal: Callable[[], Journal | None]
    ) -> None:
        self.name, self.check, self.memory, self.journal = name, check, memory, journal
        self.code, self.definition = code_of(function), definition_of(function)
        self.is_async = inspect.iscoroutinefunction(function)
        self.signatures: dict[bool, inspect.Signature] = {}
        self.token = journal, check

    def __call__(self, function: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Where torch traces, transforms or captures a call, a check would read no data, or become part of it.
        if torch.compiler.is_compiling() or why_unreadable():
            return function(*args, **kwargs)
        if (running := _running.get()) is None or (journal := self.journal()) is None:
            return function(*args, **kwargs)
        # Inside a call that has the same check, this one is covered. Under the same name it is a `super()`.
        covering = [outer.name for outer in running if outer.token == self.token]
        if self.name in covering:
            number = journal.latest_call(self.name)
        else:
            number = journal.count_call(self.name, self.definition)
        if covering and not getattr(self.check, "also_inner", False):
            journal.note_check(self.name)
            return function(*args, **kwargs)
        place, arguments = Place(self.name, number), self._named(function, instance, args, kwargs)
        call = Call(
            place, self.code, instance if self.owner is None else self.owner, arguments, journal, self.memory
        )
        call.is_inner = bool(covering)
        if self.is_async:
            return self._await(call, function, args, kwargs)
        steps = self.check(call)
        advance(call, steps)
        outside = _running.set((*running, self))
        try:
            call.result = call.replacement() if call.replacement else function(*args, **kwargs)
        finally:
            _running.reset(outside)
        advance(call, steps, call.result)
        return call.finish()

    async def _await(self, call: Call, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        steps = self.check(call)
        advance(call, steps)
        call.result = await function(*args, **kwargs)
        advance(call, steps, call.result)
        return call.finish()

    def _named(self, function: Any, instance: Any, args: Any, kwargs: Any) -> dict[str, Any]:
        try:
            if (signature := self.signatures.get(instance is None)) is None:
                signature = self.signatures[instance is None] = inspect.signature(function)
            arguments = signature.bind(*args, **kwargs).arguments
        except (TypeError, ValueError):  # it has no signature, or is about to refuse these arguments
            return {f"args[{index}]": value for index, value in enumerate(args)} | dict(kwargs)
        flat: dict[str, Any] = {}
        for name, value in arguments.items():
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                flat |= {f"{name}[{index}]": item for index, item in enumerate(value)}
            else:
                flat |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
        return flat


def advance(call: Call, steps: Steps, value: Any = None) -> None:
    """Run a check up to its `yield`, or from there to its end."""
    outside = _running.set(None)
    try:
        steps.send(value)
    except StopIteration:
        pass
    except Exception as error:
        if isinstance(error, ContractError) and call.settings.mode == "raise":
            raise
        call.fail(error)
    finally:
        _running.reset(outside)
