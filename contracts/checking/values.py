"""Check one value: `check`, and the instances of a checked class."""

from __future__ import annotations

import collections
import sys
import types
from collections.abc import Sequence
from typing import Any, TypeVar

from ..base.errors import ContractError
from ..base.modes import Checker, Mode, report_to_caller
from ..batch.rules import CACHE, FieldMarkers, Rules
from ..containers import container_for
from ..hints.records import as_record, fields_of, placed
from ..hints.resolve import resolve
from ..hints.scope import Scope
from ..hints.shapes import is_array_annotation
from ..judging.docket import judging
from .batches import RecordCheck
from .checks import Check, bindable_names
from .compiler import Compiler, known_check, record_check
from .context import Context, Run
from .local_names import LocalNames, defining_frames
from .schema import Schema

T = TypeVar("T")


def check(value: T, hint: Any = None, *, fields: FieldMarkers | None = None, mode: Mode | None = None) -> T:
    """Hold a value to a hint, or a batch to its own annotations and to `fields`. Returns the value.

    A TypedDict or a plain annotated class serves as the schema of any container. `mode` wins over
    BATCHPACT_MODE.
    """
    caller = sys._getframe(1)
    report_to_caller(lambda: check_value(_check_for(value, hint, fields, caller), value), mode)
    return value


def _check_for(value: Any, hint: Any, fields: FieldMarkers | None, caller: types.FrameType) -> Check:
    if hint is None and (container := container_for(type(value))):
        hint = container.schema(type(value))
    if fields is None and isinstance(hint, type) and as_record(hint) and (known := known_check(hint)):
        return known
    local_names = LocalNames(defining_frames(caller))
    try:
        return _compile(value, hint, fields, local_names, caller.f_globals)
    finally:
        local_names.release()  # what is kept on a class may refer to them


def _compile(
    value: Any, hint: Any, fields: FieldMarkers | None, local_names: Any, global_names: dict[str, Any]
) -> Check:
    is_record = isinstance(hint, type) and as_record(hint) is not None
    compiler = Compiler(local_names)
    is_schema = isinstance(hint, type) and not is_array_annotation(hint) and fields_of(hint, local_names)
    if hint is None:
        return _check_of_fields(compiler, fields)
    if fields is not None and is_schema:
        return compiler.schema(Schema(hint, fields))
    if is_schema and not is_record and not isinstance(value, hint):
        return compiler.schema(Schema(hint))
    if is_record:
        return record_check(hint, local_names)
    resolved = placed(resolve(hint, collections.ChainMap(local_names, global_names)), is_field=False)
    result = compiler.annotation(resolved, "the call to check")
    return result if fields is None else compiler.schema(Schema(None, fields), result)


def _check_of_fields(compiler: Compiler, fields: FieldMarkers | None) -> Check:
    """It is kept where the recipes are, and so only if `fields` holds no data and no class of the user's."""
    paths = Rules(None, fields).paths
    if (check := paths.recipes.get(key := (Check, paths.token))) is None:
        check = compiler.schema(Schema(None, fields))
        if paths.recipes is CACHE and compiler.is_complete:
            CACHE.put(key, check, len(paths.markings))
    return check


def check_value(compiled: Check, value: Any) -> None:
    scope = Scope(compiled.names and bindable_names([compiled]), {})
    run = Run(scope)
    try:
        compiled.check(value, "", Context(run, scope))
    except ContractError:
        if run.ruled:  # for warn mode, add what the rules find elsewhere
            with judging(run.claims(), (), {}, is_whole=True):
                raise
        raise
    run.finish()


class InstanceContract(Checker):
    """What the instances of one checked class must keep."""

    def __init__(self, cls: type, mode: Mode | None, frames: Sequence[types.FrameType]) -> None:
        self.__setstate__((cls, mode))
        self.local_names = LocalNames(frames)
        self.compile()

    def __getstate__(self) -> tuple[type, Mode | None]:
        return self.cls, self.mode

    def __setstate__(self, state: tuple[type, Mode | None]) -> None:
        self.cls, mode = state
        super().__init__(self.cls.__name__, mode)
        self.local_names = LocalNames()
        self.is_complete = False

    def compile(self) -> None:
        if not self.is_complete:
            compiler = Compiler(self.local_names)
            self.record: RecordCheck = compiler.record(self.cls)
            self.is_complete = compiler.is_complete
            self.local_names.release(will_retry=not self.is_complete)

    def check(self, instance: Any) -> None:
        quick = self.record.quick if self.is_complete else None
        if quick is not None and quick(instance) is not None:
            return
        self.compile_now()
        try:
            check_value(self.record, instance)
        except ContractError as error:
            self.report(error)
