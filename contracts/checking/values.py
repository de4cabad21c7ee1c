"""Check one value: `check`, and the instances of a checked class."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Sequence
from typing import Any, TypeVar

from ..base.errors import ContractError
from ..base.modes import Checker, Mode, report_to_caller
from ..batch.rules import FieldMarkers
from ..containers import container_for
from ..hints.records import as_record, fields_of
from ..hints.resolve import resolve
from ..hints.scope import Scope
from ..hints.shapes import is_array_annotation
from .batches import RecordCheck
from .checks import Check
from .compiler import Compiler, known_check, record_check
from .context import Context, Run
from .schema import Schema

T = TypeVar("T")


def check(value: T, hint: Any = None, *, fields: FieldMarkers | None = None) -> T:
    """Hold a value to a hint, or a batch to its own annotations and to `fields`. Returns the value.

    A TypedDict or a plain annotated class serves as the schema of any container.
    """
    caller = sys._getframe(1)
    report_to_caller(lambda: check_value(_check_for(value, hint, fields, caller), value))
    return value


def _check_for(value: Any, hint: Any, fields: FieldMarkers | None, caller: types.FrameType) -> Check:
    if hint is None and (container := container_for(type(value))):
        hint = container.schema(type(value))
    is_record = isinstance(hint, type) and as_record(hint) is not None
    if fields is None and is_record and (known := known_check(hint)):
        return known
    local_names = collections.ChainMap(*(frame.f_locals for frame in defining_frames(caller)))
    compiler = Compiler(local_names)
    is_schema = isinstance(hint, type) and not is_array_annotation(hint) and fields_of(hint, local_names)
    if hint is None or (fields is not None and is_schema):
        return compiler.schema(Schema(hint, fields))
    if is_schema and not is_record and not isinstance(value, hint):
        return compiler.schema(Schema(hint))
    if is_record:
        return record_check(hint, local_names)
    resolved = resolve(hint, collections.ChainMap(local_names, caller.f_globals))
    result = compiler.annotation(resolved, "the call to check")
    return result if fields is None else compiler.schema(Schema(None, fields), result)


def check_value(compiled: Check, value: Any) -> None:
    scope = Scope(compiled.names, {})
    run = Run(scope)
    compiled.check(value, "", Context(run, scope))
    run.finish()


def defining_frames(frame: types.FrameType | None) -> list[types.FrameType]:
    """The class bodies and functions whose local names a postponed annotation may use."""
    frames: list[types.FrameType] = []
    while frame is not None and frame.f_locals is not frame.f_globals:
        frames.append(frame)
        inner, frame = frame.f_code, frame.f_back
        if frame is not None and inner not in frame.f_code.co_consts:
            break
    return frames


class InstanceContract(Checker):
    """What the instances of one checked class must keep."""

    def __init__(self, cls: type, mode: Mode | None, frames: Sequence[types.FrameType]) -> None:
        self.__setstate__((cls, mode))
        self.frames = frames
        self.compile()

    def __getstate__(self) -> tuple[type, Mode | None]:
        return self.cls, self.mode

    def __setstate__(self, state: tuple[type, Mode | None]) -> None:
        self.cls, mode = state
        super().__init__(self.cls.__name__, mode)
        self.frames = ()
        self.is_complete = False

    def compile(self) -> None:
        if not self.is_complete:
            compiler = Compiler(collections.ChainMap(*(frame.f_locals for frame in self.frames)))
            self.record: RecordCheck = compiler.record(self.cls)
            if compiler.is_complete:
                self.is_complete, self.frames = True, ()

    def check(self, instance: Any) -> None:
        quick = self.record.quick if self.is_complete else None
        if quick is not None and quick(instance) is not None:
            return
        self.compile_now()
        try:
            check_value(self.record, instance)
        except ContractError as error:
            self.report(error)
