"""Turn a resolved hint into a Check."""

from __future__ import annotations

import collections.abc
import re
import sys
import typing
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_args, get_origin

import numpy as np
import torch
import typing_extensions
from beartype.roar import BeartypeException
from beartype.vale import Is

from ..base.caches import notes_on
from ..batch.rules import Rules
from ..containers import container_for
from ..containers.container import comes_from
from ..containers.kinds import class_kind
from ..hints.records import Declared, as_record, declares_batch, declares_rules, fields_of, markers_among
from ..hints.resolve import Recursive, Resolved, is_union, resolve, tuple_items
from ..hints.shapes import ArraySpec, is_array_annotation
from ..markers import Marker, Offsets, Ragged
from ..markers.marker import Validator
from ..markers.value_rules import ValueRule
from .batches import MarkedCheck, RecordCheck
from .checks import (
    ANYTHING,
    AllCheck,
    ArrayCheck,
    BeartypeCheck,
    BrokenCheck,
    Check,
    InstanceCheck,
    ItemsCheck,
    LateCheck,
    MappingCheck,
    SelfCheck,
    TupleCheck,
    UnionCheck,
    bindable_names,
)
from .quick import quick_fields, quick_record
from .samples import has_rows, sample_test
from .schema import Schema
from .value_rules import Declarations, RuledCheck, RuledItemsCheck

IS_CHECKED = "__batchpact_checked__"
_STRINGS: dict[Any, str] = {np.str_: "U", np.bytes_: "S"}
# As for type checkers, an int will do for a float.
_NUMBERS: dict[type, tuple[type, ...]] = {float: (float, int), complex: (complex, float, int)}


class Compiler:
    """Compiles the hints of one function or value. `is_complete` is False once one could not be resolved."""

    def __init__(
        self, local_names: Mapping[str, Any] | None = None, offsets_arguments: list[str] | None = None
    ) -> None:
        self.local_names = {} if local_names is None else local_names
        self.offsets_arguments = offsets_arguments or []
        self.is_complete = True
        self._records: dict[type, RecordCheck] = {}

    def annotation(self, resolved: Resolved, owner: str) -> Check:
        if resolved.problem is None:
            try:
                return self.hint(resolved.hint)
            except (BeartypeException, TypeError, ValueError) as cause:
                resolved = resolved._replace(problem=str(cause))
        self.is_complete = False
        return BrokenCheck(resolved, owner)

    def hint(self, hint: Any) -> Check:
        origin, arguments, text = get_origin(hint), get_args(hint), _show_hint(hint)
        if hint is Any or hint is object or hint is typing.NoReturn:
            return ANYTHING
        if hint is typing_extensions.Self:
            return SelfCheck("Self")
        if isinstance(hint, Recursive):
            return LateCheck(lambda: self.annotation(hint(), "a recursive alias"))
        if isinstance(hint, TypeVar) and hint.__bound__ is not None:
            namespace = getattr(sys.modules.get(hint.__module__), "__dict__", {})
            return self.annotation(resolve(hint.__bound__, namespace), hint.__name__)
        if isinstance(hint, typing.NewType):
            return self.hint(hint.__supertype__)
        if origin is Annotated:
            return self._annotated(arguments[0], list(arguments[1:]))
        if is_union(hint):
            return _union([self.hint(option) for option in arguments])
        if is_array_annotation(hint):
            return ArrayCheck(ArraySpec(hint))
        if (record := as_record(hint)) and self._has_checked_fields(record):
            return self.record(record)
        if (
            isinstance(origin, type)
            and arguments
            and (collection := self._collection(hint, origin, arguments, text))
        ):
            return collection
        if type(hint) is type(torch.LongTensor):
            # By convention on any device, and FloatTensor of any precision, which isinstance denies.
            return InstanceCheck(text, (torch.Tensor,))
        if origin is None and isinstance(hint, type) and not getattr(hint, "_is_protocol", False):
            return InstanceCheck(text, _NUMBERS.get(hint, (hint,)))
        if origin is np.ndarray and (kind := _STRINGS.get(next(iter(get_args(arguments[-1])), None))):
            # beartype would ask for strings of width zero.
            return BeartypeCheck(Annotated[np.ndarray, Is[lambda array: array.dtype.kind == kind]], text)
        return BeartypeCheck(hint, text)

    def _collection(self, hint: Any, origin: type, arguments: tuple[Any, ...], text: str) -> Check | None:
        if origin is tuple and arguments[-1] is not ...:
            items = tuple_items(hint)
            check = TupleCheck(text, (tuple,), [self.hint(item) for item, _ in items])
            check.repeated = next((index for index, (_, repeats) in enumerate(items) if repeats), None)
            return check
        if origin.__module__ not in ("builtins", "collections", "collections.abc"):
            return None
        if issubclass(origin, collections.abc.Mapping) and len(arguments) == 2:
            return MappingCheck(text, (origin,), [self.hint(arguments[0]), self.hint(arguments[1])])
        has_items = issubclass(origin, collections.abc.Collection) or origin is collections.abc.Iterable
        if has_items and (len(arguments) == 1 or origin is tuple):
            whole = ItemsCheck(text, (origin,), [self.hint(arguments[0])])
            if whole.is_plain or not (declared := Declared(Resolved(hint))).item_rules:
                return whole
            return RuledItemsCheck(whole, declared.item_rules, declared)
        return None

    def _annotated(self, inner: Any, metadata: list[Any]) -> Check:
        if is_union(inner):
            options = get_args(inner)
            return _union(
                [self.hint(o) if o is type(None) else self._annotated(o, metadata) for o in options]
            )
        rules = [marker for marker in markers_among(metadata) if isinstance(marker, ValueRule)]
        markers = [marker for marker in markers_among(metadata) if not isinstance(marker, ValueRule)]
        if is_array_annotation(inner):
            dim = next((marker.dim for marker in markers if isinstance(marker, Ragged)), None)
            check: Check = ArrayCheck(ArraySpec(inner), dim, any(isinstance(m, Offsets) for m in markers))
            markers = [marker for marker in markers if not isinstance(marker, Ragged)]
        else:
            check = self.hint(inner)
        for item in metadata:
            if isinstance(item, Schema):
                quick_fields(check := self.schema(item, check))
            elif isinstance(item, Ragged) and item in markers:
                check = AllCheck(check.text, parts=[check, ArrayCheck(_any_tensor(), item.dim)])
                markers.remove(item)
            elif isinstance(item, Validator) and not isinstance(item, Marker):
                check = AllCheck(
                    check.text, parts=[check, BeartypeCheck(Annotated[object, item], _show_hint(item))]
                )
        check = MarkedCheck(check, markers, self.offsets_arguments) if markers else check
        if not rules:
            return check
        return RuledCheck(check, rules, Declared(Resolved(Annotated[(inner, *metadata)])))

    def _has_checked_fields(self, cls: type) -> bool:
        """Other classes' annotations, a library's configuration say, are often not meant to be enforced."""
        fields = fields_of(cls, self.local_names)
        if comes_from(cls, "transformers", "ModelOutput") and IS_CHECKED not in vars(cls):
            # Its bare tensors and tuples of layers are no batch.
            return any(field.markers or field.rules or field.spec for field in fields.values())
        return (
            typing_extensions.is_typeddict(cls)
            or IS_CHECKED in vars(cls)
            or any(field.resolved.is_lost for field in fields.values())
            or self._is_batch(cls)
            or declares_rules(cls)
        )

    def _is_batch(self, cls: type) -> bool:
        for field in fields_of(cls, self.local_names).values():
            if field.record:
                fields_of(field.record, self.local_names)
        container = container_for(cls)
        return declares_batch(cls) or bool(container and container.nests(cls) and not issubclass(cls, dict))

    def record(self, cls: type) -> RecordCheck:
        if cls not in self._records:
            instance_of = None if typing_extensions.is_typeddict(cls) else cls
            rules = Rules(None if instance_of else cls) if self._is_batch(cls) and has_rows(cls) else None
            check = self._records[cls] = RecordCheck(cls.__name__, instance_of, rules)
            self._add_fields(check, fields_of(cls, self.local_names))
            check.is_sample = sample_test(cls) if rules else None
            quick_record(check, cls)
            quick_fields(check)
            check.of_subclass = record_check if instance_of else None
        return self._records[cls]

    def schema(self, schema: Schema, container: Check = ANYTHING) -> RecordCheck:
        """`container` is what the hint says besides the Schema."""
        cls = schema.cls
        fields = fields_of(cls, self.local_names) if cls else {}
        rules = Rules(cls, schema.fields, dense_may_be_ragged=False)
        check = RecordCheck(cls.__name__ if cls else "a batch", None, rules, container)
        # The tree holds a glob or a nested path to its dtype and shape, as in the operations.
        paths = rules.paths
        self._add_fields(check, fields | {p: d for p, d in paths.annotations.items() if p not in paths.globs})
        return check

    def keywords(self, cls: type) -> RecordCheck:
        """The check of `**kwargs: Unpack[cls]`. Arguments are no batch."""
        check = RecordCheck(cls.__name__, None, None)
        self._add_fields(check, fields_of(cls, self.local_names))
        check.has_arrays = False
        return check

    def _add_fields(self, check: RecordCheck, fields: Mapping[str, Declared]) -> None:
        for name, declared in fields.items():
            check.fields.append((name, self.annotation(declared.resolved, check.text), declared))
        check.declarations = Declarations(fields, is_record=True)
        check.has_arrays = any(declared.holds_arrays for declared in fields.values())
        check.has_markers = any(declared.markers for declared in fields.values())
        check.ruled_fields = frozenset(name for name, declared in fields.items() if declared.rules)
        check.own_names = frozenset().union(*(field.names for _, field, _ in check.fields))
        check.bindable = bindable_names([check])


def record_check(cls: type, local_names: Mapping[str, Any] | None = None) -> Check:
    """The check of a class by itself, kept from the time that all its annotations resolve."""
    if (check := known_check(cls)) is None:
        compiler = Compiler(local_names)
        check = compiler.record(cls)
        if compiler.is_complete:
            notes_on(cls)["check"] = class_kind(cls), check
    return check


def known_check(cls: type) -> Check | None:
    # A class gets a new kind when `register` has changed what classes mean.
    kind, check = notes_on(cls).get("check", (None, None))
    return check if kind is class_kind(cls) else None


def _union(options: list[Check]) -> Check:
    if ANYTHING in options:
        return ANYTHING
    union = UnionCheck(options)
    if all(isinstance(option, InstanceCheck) for option in options):
        return InstanceCheck(union.text, tuple(cls for option in options for cls in option.classes))
    return union


def _any_tensor() -> ArraySpec:
    from jaxtyping import Shaped

    return ArraySpec(Shaped[torch.Tensor, "..."])


def _show_hint(hint: Any) -> str:
    if hint is type(None):
        return "None"
    if isinstance(hint, type) and get_origin(hint) is None:
        return hint.__name__
    return re.sub(r"\b(typing|collections\.abc|jaxtyping|__main__)\.", "", repr(hint))
