"""`@checked`: wrap functions, methods and classes in their contracts."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from typing import Any, TypeVar, overload

from typing_extensions import is_typeddict

from ..base.modes import Mode, current_mode
from ..hints.records import as_record, declares_batch
from ..hints.resolve import own_annotations
from ..values import is_named_tuple
from .compiler import IS_CHECKED
from .functions import Bound, Contract
from .local_names import defining_frames
from .values import InstanceContract

Target = TypeVar("Target", bound=Callable[..., Any])
Frames = Sequence[types.FrameType]


@overload
def checked(target: Target, /, *, mode: Mode | None = None) -> Target: ...
@overload
def checked(*, mode: Mode | None = None) -> Callable[[Target], Target]: ...
def checked(target: Any = None, /, *, mode: Mode | None = None) -> Any:
    """Check a function's arguments and result on every call. On a class, check its methods and its fields.

    `mode` wins over BATCHPACT_MODE. Where it is "off", the target is returned as it is.
    """
    is_off = current_mode(mode) == "off"

    def decorate(target: Any, depth: int = 1) -> Any:
        return target if is_off else _decorate(target, mode, defining_frames(sys._getframe(depth)))

    return decorate if target is None else decorate(target, 2)


def _decorate(target: Any, mode: Mode | None, frames: Frames, owner: dict[str, type] | None = None) -> Any:
    if isinstance(target, type):
        return _decorate_class(target, mode, frames)
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(_decorate(target.__func__, mode, frames, owner))
    if isinstance(target, property):
        getter, setter = (
            part and _decorate(part, mode, frames, owner) for part in (target.fget, target.fset)
        )
        return property(getter, setter, target.fdel, target.__doc__)
    if not (inspect.isroutine(target) or hasattr(target, "__wrapped__")):
        raise TypeError(f"@checked goes on a function, method or class, not on a {type(target).__name__}")
    return _wrap(target, Contract(target, mode, frames, owner or {}))


def _wrap(function: Any, contract: Contract) -> Any:
    def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        bound = contract.accept_arguments(*args, **kwargs)
        return contract.check_arguments(args, kwargs) if bound is None else bound

    def call(*args: Any, **kwargs: Any) -> Any:
        # Written out, since every further call would add a tenth to the overhead.
        bound = contract.accept_arguments(*args, **kwargs)
        if bound is None:
            scope = contract.check_arguments(args, kwargs)
            result = function(*args, **kwargs)
            contract.check_result(result, scope)
            return result
        result = function(*args, **kwargs)
        if contract.accept_result(result, bound) is None:
            contract.check_result(result, bound)
        return result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        bound = arguments(args, kwargs)
        result = await function(*args, **kwargs)
        contract.check_result(result, bound)
        return result

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        bound = arguments(args, kwargs)
        generator = function(*args, **kwargs)
        resume, sent = generator.send, None
        try:
            while True:
                try:
                    item = resume(sent)
                except StopIteration as stop:
                    contract.check_result(stop.value, bound)
                    return stop.value
                contract.check_result(item, bound, "yield")
                try:
                    resume, sent = generator.send, (yield item)
                except GeneratorExit:
                    raise
                except BaseException as thrown:
                    resume, sent = generator.throw, thrown
        finally:
            generator.close()

    async def generate_async(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        bound = arguments(args, kwargs)
        generator = function(*args, **kwargs)
        resume, sent = generator.asend, None
        try:
            while True:
                try:
                    item = await resume(sent)
                except StopAsyncIteration:
                    return
                contract.check_result(item, bound, "yield")
                try:
                    resume, sent = generator.asend, (yield item)
                except GeneratorExit:
                    raise
                except BaseException as thrown:
                    resume, sent = generator.athrow, thrown
        finally:
            await generator.aclose()

    wrapper: Any = call
    if inspect.iscoroutinefunction(function):
        wrapper = call_async
    elif inspect.isgeneratorfunction(function):
        wrapper = generate
    elif inspect.isasyncgenfunction(function):
        wrapper = generate_async
    # torch.compile caches by code object and gives up after a few entries, so each wrapper has its own.
    wrapper.__code__ = wrapper.__code__.replace(
        co_name=f"checked_{getattr(function, '__name__', 'function')}"
    )
    functools.update_wrapper(wrapper, function)
    setattr(wrapper, IS_CHECKED, True)
    return wrapper


def _decorate_class(cls: type, mode: Mode | None, frames: Frames) -> type:
    is_record, fields = as_record(cls) is not None, own_annotations(cls)
    if not is_record and cls.__init__ is object.__init__ and fields and declares_batch(cls):  # type: ignore[misc]
        raise TypeError(
            f"{cls.__name__} has annotated fields but no constructor: put @checked above @dataclass"
        )
    setattr(cls, IS_CHECKED, True)
    constructor = ("__new__" if is_named_tuple(cls) else "__init__") if is_record else None
    for name, member in list(vars(cls).items()):
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        is_method = isinstance(function, types.FunctionType) and name != constructor and name not in fields
        if is_method and own_annotations(function) and not hasattr(function, IS_CHECKED):
            setattr(cls, name, _decorate(member, mode, frames, {cls.__name__: cls}))
    if constructor:
        _check_instances(cls, constructor, mode, frames)
    return cls


def _check_instances(cls: type, constructor: str, mode: Mode | None, frames: Frames) -> None:
    """Check an instance once it is built, `__post_init__` included."""
    # On the class, not in the closure, where torch.compile could not reach it.
    setattr(cls, IS_CHECKED, InstanceContract(cls, mode, frames))
    if is_typeddict(cls):
        return  # its instances are plain dicts, checked where a hint names the class
    build = getattr(cls, constructor)

    @functools.wraps(build)
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        # A subclass's own constructor may not have finished.
        if type(self).__init__ is init:
            getattr(self, IS_CHECKED).check(self)

    @functools.wraps(build)
    def new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        getattr(kind, IS_CHECKED).check(instance := build(kind, *args, **kwargs))
        return instance

    setattr(cls, constructor, init if constructor == "__init__" else staticmethod(new))
