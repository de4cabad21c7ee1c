"""Watch functions that Ray sends to its workers by value: those of the script, and those that it decorates.

cloudpickle would look through a wrapt proxy and send the bare function, so these get a plain one around them.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from .startup.batchpact_startup import SCRIPTS
from .wrapper import Watcher


def sent_by_value(owner: Any, attribute: str) -> tuple[Any, str] | None:
    """The owner and attribute of the function that would be sent, or None if workers import their own."""
    if actor := vars(owner).get("__ray_metadata__"):
        return actor.modified_class, attribute
    function = getattr(owner, attribute)
    if type(function).__module__ == "ray.remote_function":
        return function, "_function"
    is_in_script = inspect.isroutine(function) and function.__module__ in SCRIPTS
    return (owner, attribute) if is_in_script else None


class _Traveller:
    """Stands for a watcher. In another process it finds the one there, if that process is watched."""

    def __init__(self, name: str, watcher: Watcher | None = None) -> None:
        self.name, self.watcher = name, watcher

    def __reduce__(self) -> tuple[Any, ...]:
        return _Traveller, (self.name,)

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.watcher is None:
            startup = sys.modules.get("batchpact_startup")
            if (session := startup and startup.session()) is None:
                return function(*args, **kwargs)
            self.watcher = session.watcher(self.name, function)
        return self.watcher(function, None, args, kwargs)


def travelling(function: Any, watcher: Watcher) -> Any:
    """The function, or static or class method, with the watcher around it."""
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(travelling(function.__func__, watcher))
    run = _Traveller(watcher.name, watcher)

    def call(*args: Any, **kwargs: Any) -> Any:
        return run(function, args, kwargs)

    async def call_and_await(*args: Any, **kwargs: Any) -> Any:
        return await run(function, args, kwargs)

    def call_and_yield(*args: Any, **kwargs: Any) -> Any:
        return (yield from run(function, args, kwargs))

    async def call_and_stream(*args: Any, **kwargs: Any) -> Any:
        """`yield from`, which an async generator lacks."""
        items = run(function, args, kwargs)
        step = items.asend(None)
        while True:
            try:
                item = await step
            except StopAsyncIteration:
                return
            try:
                step = items.asend((yield item))
            except BaseException as error:
                step = items.athrow(error)

    # Ray and other callers ask a function of what kind it is, so the wrapper must be of the same.
    kinds: dict[Callable[[Any], bool], Callable[..., Any]] = {
        inspect.iscoroutinefunction: call_and_await,
        inspect.isgeneratorfunction: call_and_yield,
        inspect.isasyncgenfunction: call_and_stream,
    }
    return functools.wraps(function)(next((each for is_it, each in kinds.items() if is_it(function)), call))
