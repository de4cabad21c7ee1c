"""Generate straight-line code that accepts healthy values in a microsecond or two.

The code never rejects: where it returns None, the exact checks run, and either explain or accept.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..base.host_copies import is_at_hand
from ..base.offsets import OffsetTable, read_offsets
from ..columns.row_ids import are_row_ids
from ..containers import container_for
from ..containers.data_classes import DataclassContainer
from ..containers.tuples import NamedTupleContainer
from ..hints.records import Declared
from ..hints.row_axes import is_by_row, row_axes
from ..hints.scope import Lengths
from ..hints.shapes import Axis, Expression
from ..markers import Offsets, Packed, Ragged, Reduced, RowIds, Shared
from ..markers.value_rules import ValueRule
from ..ragged import layout
from .batches import MarkedCheck, RecordCheck
from .checks import ANYTHING, ArrayCheck, Check, InstanceCheck, ItemsCheck, TupleCheck, UnionCheck
from .value_rules import RuledCheck

_SCALARS = {int, float, complex, bool, str, bytes, type(None)}
_ROWS = "the rows"  # a name that no axis can have


class NotQuickError(Exception):
    """The hint is left to the exact checks."""


# Offsets still on a device are left to the exact checks, which fetch all of a call's at once.
def _offsets_table(value: torch.Tensor) -> OffsetTable:
    if torch.compiler.is_compiling() or not is_at_hand(value):
        raise ValueError
    return read_offsets(value)


def _jagged_shape(value: Any, dim: int) -> tuple[Any, ...]:
    if torch.compiler.is_compiling():
        raise ValueError
    for offsets in layout.offsets_tensors(value):  # an AttributeError, for what is not jagged
        if not is_at_hand(offsets):
            raise ValueError
    dim = dim if dim > 0 else layout.counted_forward(value, dim)
    shape, table = layout.inspect(value, dim=dim)
    return (*shape[:dim], Lengths(table), *shape[dim + 1 :])


class Code:
    """The body of one function. Its own variables start with `_bp`, clear of the user's parameters."""

    def __init__(self, known: Sequence[str] = ()) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.variables = {name: f"_bpn{index}" for index, name in enumerate(known)}
        self.given = len(known)
        self.surely_bound: set[str] = set()
        self.expressions: list[tuple[str, Expression]] = []
        # The rules that a tree will judge, for the field whose code is being written.
        self.left_to_tree: Sequence[ValueRule] = ()
        self._depth = 0
        self._count = 0

    def constant(self, value: Any) -> str:
        name = f"_bpc{len(self.constants)}"
        self.constants[name] = value
        return name

    def temporary(self) -> str:
        self._count += 1
        return f"_bpt{self._count}"

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def require(self, condition: str) -> None:
        self.line(f"if not ({condition}): return None")

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Code that may not run, so the names that it binds are not sure to be bound after it."""
        self.line(header)
        self._depth += 1
        sure = set(self.surely_bound)
        self.line("pass")
        yield
        self.surely_bound = sure
        self._depth -= 1

    def bind(self, name: str, size: str) -> None:
        is_new = name not in self.variables and not self._depth
        variable = self.variables.setdefault(name, f"_bpn{len(self.variables)}")
        if name in self.surely_bound:
            self.require(f"{size} == {variable}")
        elif is_new:
            self.line(f"{variable} = {size}")
        else:
            self.line(f"if {variable} is None: {variable} = {size}")
            self.require(f"{size} == {variable}")
        self.surely_bound.add(name)

    def value(self, check: Check, value: str) -> str | None:
        """Emit the check of one value. For an array, return the variable that holds its first size."""
        if check is ANYTHING:
            return None
        if isinstance(check, InstanceCheck):
            self.require(f"{self.constant(isinstance)}({value}, {self.constant(check.classes)})")
        elif check.is_plain:
            self.require(f"{self.constant(check)}.accepts({value})")
        elif isinstance(check, ArrayCheck):
            return self._array(check, value)
        elif isinstance(check, RuledCheck) and all(rule in self.left_to_tree for rule in check.rules):
            return self.value(check.inner, value)
        elif isinstance(check, UnionCheck) and len(check.parts) == 2 and len(check.substantial) == 1:
            with self.block(f"if {value} is not None:"):
                self.value(check.substantial[0], value)
        elif isinstance(check, ItemsCheck) and check.classes[0] in (list, tuple):
            item = self.temporary()
            self.require(f"{value}.__class__ is {self.constant(check.classes[0])}")
            with self.block(f"for {item} in {value}:"):
                self.value(check.parts[0], item)
        elif isinstance(check, TupleCheck) and check.repeated is None:
            items = [self.temporary() for _ in check.parts]
            self.require(f"{value}.__class__ is {self.constant(tuple)}")
            self.line(f"[{', '.join(items)}] = {value}")
            for item_check, item in zip(check.parts, items, strict=True):
                self.value(item_check, item)
        else:
            raise NotQuickError
        return None

    def _array(self, check: ArrayCheck, value: str) -> str | None:
        spec = check.spec
        dtypes, shape = self.constant(spec.torch_dtypes), f"{value}.shape"
        if spec.array_type is np.ndarray and check.ragged_dim is None:
            allows = f"{self.constant(spec)}.allows_dtype({value}.dtype)"
            self.require(f"{value}.__class__ is {self.constant(np.ndarray)} and {allows}")
        elif spec.array_type is not torch.Tensor:
            raise NotQuickError
        elif check.ragged_dim is None:
            kinds = self.constant((torch.Tensor, torch.nn.Parameter))
            self.require(f"{self.constant(type)}({value}) in {kinds} and {value}.dtype in {dtypes}")
        else:
            self.line(
                f"{(shape := self.temporary())} = {self.constant(_jagged_shape)}({value}, {check.ragged_dim})"
            )
            self.require(f"{self.constant(layout.stored_values)}({value}).dtype in {dtypes}")
        sizes = [self.temporary() for _ in spec.axes]
        targets = [f"*{size}" if index == spec.variadic_at else size for index, size in enumerate(sizes)]
        self.line(f"[{', '.join(targets)}] = {shape}")
        for index, (axis, size) in enumerate(zip(spec.axes, sizes, strict=True)):
            if index != spec.variadic_at:
                with self.block(f"if {size} != 1:") if axis.broadcasts else contextlib.nullcontext():
                    self._axis(axis, size)
            elif axis.broadcasts:
                raise NotQuickError
            elif axis.kind == "named":
                self.bind(axis.value, f"(*{size},)")
        return sizes[0] if sizes and spec.variadic_at != 0 else None

    def _axis(self, axis: Axis, size: str) -> None:
        if axis.kind == "fixed":
            self.require(f"{size} == {axis.value}")
        elif axis.kind == "named":
            self.bind(axis.value, size)
        elif axis.kind == "expression":
            if self._depth or axis.value.uses_arguments:
                raise NotQuickError
            self.expressions.append((size, axis.value))

    def solve(self, bindable: frozenset[str]) -> None:
        """Let an expression such as `t-1` bind a name that no plain axis has."""
        for size, expression in self.expressions:
            if expression.slope == 1 and (name := expression.names[0]) in bindable - self.variables.keys():
                self.require(f"{size} >= {expression.offset}")
                self.bind(name, f"{size} - {expression.offset}")

    def function(self, parameters: str, name: str) -> Callable[..., Any]:
        """A function that returns the sizes bound to `self.variables`, or None."""
        for size, expression in self.expressions:
            if not self.variables.keys() >= set(expression.names):
                raise NotQuickError
            sizes = ", ".join(f"{name!r}: {self.variables[name]}" for name in expression.names)
            self.require(f"{size} == {self.constant(expression.evaluate)}({{{sizes}}}, None)")
        variables = list(self.variables.values())
        failures = self.constant((ValueError, TypeError, ArithmeticError, AttributeError, RuntimeError))
        body = [
            *(f"{variable} = None" for variable in variables[self.given :]),
            "try:",
            *(f"    {line}" for line in self.lines or ["pass"]),
            f"except {failures}: return None",
            f"return ({''.join(f'{variable}, ' for variable in variables)})",
        ]
        return define(name, parameters, body, self.constants)

    def result_function(self, check: Check, name: str) -> Callable[..., Any]:
        """A function of a result, and of the sizes that this code's own function returns."""
        code = Code(list(self.variables))
        code.surely_bound = set(self.surely_bound)
        code.line(f"[{', '.join(self.variables.values())}] = _bp_bound")
        code.value(check, "_bp_result")
        return code.function("_bp_result, _bp_bound", name)


def define(name: str, parameters: str, body: Sequence[str], constants: dict[str, Any]) -> Callable[..., Any]:
    source = "\n    ".join([f"def _bp_function({parameters}):", *body])
    exec(compile(source, f"<batchpact: {name}>", "exec"), constants)
    function: Callable[..., Any] = constants.pop("_bp_function")
    # Python's own error for a missing argument names the function by this.
    function.__qualname__ = name
    return function


def quick_record(check: RecordCheck, cls: type) -> None:
    """Give a dataclass or NamedTuple its quick path, if all its fields and markers allow one."""
    if type(container_for(cls)) not in (DataclassContainer, NamedTupleContainer):
        return
    plain = {name: d for name, _, d in check.fields if all(is_by_row(m) for m in d.markers)}
    if check.rules and row_axes(plain):
        return
    code = Code()
    code.require(f"batch.__class__ is {code.constant(cls)}")
    if dataclasses.is_dataclass(cls) and hasattr(cls, "__weakref__") and "__slots__" not in vars(cls):
        code.require(f"len(batch.__dict__) <= {len(check.fields)}")  # other attributes are fields too
    tables = {name: code.temporary() for name, _, declared in check.fields if Offsets() in declared.markers}
    with contextlib.suppress(NotQuickError):
        # Offsets first, since the packed fields are held to them.
        for name, field_check, declared in sorted(check.fields, key=lambda field: field[0] not in tables):
            value = code.temporary()
            code.line(f"{value} = batch.{name}")
            with code.block(f"if {value} is not None:") if declared.may_be_none else contextlib.nullcontext():
                if check.rules is None:
                    code.value(field_check, value)
                else:
                    _field(code, _unwrapped(field_check), declared, value, tables.get(name), tables)
        check.quick = code.function("batch", cls.__qualname__)
        check.quick_names = tuple(code.variables)


def quick_fields(check: RecordCheck) -> None:
    """Give a batch a quick path for its fields' annotations. Its tree sees to rows, markers and rules."""
    if check.rules is None or not check.fields:
        return
    code = Code()
    binders: dict[str, str] = {}
    with contextlib.suppress(NotQuickError):
        for name, field_check, declared in check.fields:
            value, key = code.temporary(), code.constant(name)
            if declared.resolved.problem:
                return
            code.left_to_tree = declared.rules
            code.line(f"{value} = fields.get({key})")
            if not declared.may_be_absent:
                code.require(f"{key} in fields")
            is_there = f"if {value} is not None:" if declared.may_be_none else f"if {key} in fields:"
            with code.block(is_there) if declared.may_be_absent else contextlib.nullcontext():
                code.value(_unwrapped(field_check, is_ruled=True), value)
            binders = dict.fromkeys(code.surely_bound, name) | binders
        check.quick_fields = code.function("fields", check.text)
        check.binders = tuple((name, binders.get(name, "")) for name in code.variables)


def _unwrapped(check: Check, *, is_ruled: bool = False) -> Check:
    """Without what a tree would check: its markers, and its rules if the tree `is_ruled`."""
    if isinstance(check, UnionCheck) and len(check.substantial) == 1:
        check = check.substantial[0]
    if is_ruled and isinstance(check, RuledCheck):
        check = check.inner
    if isinstance(check, MarkedCheck) and not check.row_names:
        return check.inner
    return check


def _field(
    code: Code, check: Check, declared: Declared, value: str, table: str | None, tables: dict[str, str]
) -> None:
    """Emit what the tree would check of one field, besides its hint."""
    if len(declared.markers) > 1:
        raise NotQuickError
    marker = declared.markers[0] if declared.markers else None
    classes = set(check.classes) if isinstance(check, InstanceCheck) else {object}
    first_size = code.value(check, value)
    is_list = isinstance(check, ItemsCheck) and check.classes == (list,)
    is_dense = isinstance(check, ArrayCheck) and check.ragged_dim is None
    if isinstance(marker, Shared) or (isinstance(marker, Reduced) and classes <= {int, float, type(None)}):
        return
    if marker is None and (classes <= _SCALARS or (isinstance(check, ArrayCheck) and not check.spec.axes)):
        return
    if is_list and (marker is None or isinstance(marker, RowIds)):
        code.bind(_ROWS, f"len({value})")
        if marker is not None:
            code.require(f"{code.constant(are_row_ids)}({value})")
    elif first_size and (marker is None or isinstance(marker, Ragged)):
        code.bind(_ROWS, first_size)
    elif is_dense and table and not declared.may_be_none:
        code.line(f"{table} = {code.constant(_offsets_table)}({value})")
        code.bind(_ROWS, f"{table}.rows")
    elif is_dense and first_size and isinstance(marker, Packed) and marker.offsets in tables:
        code.require(f"{first_size} == {tables[marker.offsets]}.total")
    else:
        raise NotQuickError
