"""Build the arrays that `collate` is asked for from Python's values, straight in the declared dtype."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args, get_origin

import numpy as np
import torch

from ..base.errors import ContractError
from ..columns.column import Field
from ..columns.filling import fill_like
from ..hints.records import Declared
from ..markers import Fill, Packed, Padded, Ragged
from ..ragged import layout
from ..values import dtype_name, object_array, show
from .node import Node

_ARRAYS = (torch.Tensor, np.ndarray)
_NUMBERS = (numbers.Number, np.bool_)
# Where an annotation refuses the values' own dtype, it gets the first of these that it allows.
_NAMES = "float32 float64 int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool float16 complex64 complex128"
_IN_NUMPY = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_FROM_NUMPY = {dtype: ours for ours, dtype in _IN_NUMPY.items()}


class Wanted(NamedTuple):
    """The array that an annotation asks for. `dtypes` is None for any, and empty for none that is numeric."""

    is_numpy: bool = False
    dtypes: tuple[torch.dtype, ...] | None = None
    has_shape: bool = False
    is_text: bool = False

    @classmethod
    def of(cls, declared: Declared | None) -> Wanted | None:
        if declared is None or (hint := declared.array_hint) is None:
            return None
        if spec := declared.spec:
            dtypes = [*_IN_NUMPY, *sorted(spec.torch_dtypes.difference(_IN_NUMPY), key=str)]
            allowed = None if spec.dtypes is None else tuple(filter(spec.allows_dtype, dtypes))
            return cls(
                spec.array_type is np.ndarray, allowed, len(spec.axes) > 1 or spec.variadic_at is not None
            )
        if (get_origin(hint) or hint) is not np.ndarray:
            dtype = getattr(hint, "dtype", None)  # as torch.LongTensor has
            return cls(False, (dtype,) if isinstance(dtype, torch.dtype) else None)
        scalar = next((item for argument in get_args(hint)[1:] for item in get_args(argument)), None)
        scalar = get_origin(scalar) or (np.object_ if scalar is object else scalar)
        if not (isinstance(scalar, type) and issubclass(scalar, np.generic)):
            return cls(True)
        allowed = tuple(ours for ours, dtype in _IN_NUMPY.items() if np.issubdtype(dtype, scalar))
        return cls(True, allowed, is_text=scalar is np.str_)

    def holds_objects(self, cells: list[Any], fill: Fill | None) -> bool:
        """Whether each row is one cell. A list is, unless a dtype or an axis is declared for its numbers."""
        if not self.is_numpy or self.dtypes is not None or self.has_shape:
            return self.is_numpy and self.dtypes == ()
        cells = [*(cell for cell in cells if cell is not None), fill.value] if fill else cells
        return not all(isinstance(cell, (*_NUMBERS, *_ARRAYS)) for cell in cells)

    def of_cells(self, cells: list[Any]) -> Any:
        return np.array(cells) if self.is_text and isinstance(cells[0], str) else object_array(cells)

    def is_whole(self) -> bool:
        return bool(self.dtypes) and not any(d.is_floating_point or d.is_complex for d in self.dtypes or ())

    def dtype_for(self, own: torch.dtype) -> torch.dtype:
        if not self.dtypes or own in self.dtypes:
            return own
        usual = torch.float64 if self.is_numpy else torch.get_default_dtype()
        return usual if usual in self.dtypes else self.dtypes[0]


def as_arrays(cells: list[Any], wanted: Wanted, path: str, fill: Fill | None = None) -> list[Any]:
    """Numbers and lists have no dtype of their own, so a column's all get one: its arrays', if any."""
    model = next((cell for cell in cells if isinstance(cell, _ARRAYS)), None)
    wanted = wanted if model is None else wanted._replace(is_numpy=isinstance(model, np.ndarray))
    exact, dtypes = {}, set()
    for index, cell in enumerate(cells):
        if not (cell is None or isinstance(cell, _ARRAYS)):
            exact[index], own = _read(cell, wanted, path, index)
            dtypes |= {own} if exact[index].numel() else set()
    if not exact:
        return cells
    if fill and isinstance(fill.value, _NUMBERS):
        dtypes.add(_read(fill.value, wanted, path, None)[1])
    dtype = wanted.dtype_for(_promoted(dtypes or {torch.int64}))
    if model is not None:
        dtype = _FROM_NUMPY.get(model.dtype, dtype) if isinstance(model, np.ndarray) else model.dtype
    _require_held(exact, dtype, model is not None or wanted.dtypes == (dtype,), path)
    built: dict[int, Any] = {
        index: tensor.to(getattr(model, "device", None), dtype) for index, tensor in exact.items()
    }
    if wanted.is_numpy:
        built = {index: tensor.numpy(force=True) for index, tensor in built.items()}
    return [built.get(index, cell) for index, cell in enumerate(cells)]


def _promoted(dtypes: set[torch.dtype]) -> torch.dtype:
    """torch refuses to promote its wide unsigned types, so beside others they count as int64."""
    if len(dtypes) > 1:
        dtypes = {torch.int64 if dtype in _WIDE_UNSIGNED else dtype for dtype in dtypes}
    return functools.reduce(torch.promote_types, dtypes)


def _read(cell: Any, wanted: Wanted, path: str, row: int | None) -> tuple[torch.Tensor, torch.dtype]:
    try:
        return _numbers(cell, wanted)
    except (TypeError, ValueError, RuntimeError, OverflowError) as cause:
        raise ContractError(
            f"is no array: {cause}", "type", path=path, shard=row, found=show(cell)
        ) from cause


def _numbers(cell: Any, wanted: Wanted) -> tuple[torch.Tensor, torch.dtype]:
    """The numbers with no digit lost, and the dtype that the wanted library would give them."""
    if isinstance(cell, torch.Tensor):
        return cell.reshape(()), cell.dtype
    if _holds_tensors(cell):  # stacked, so that gradients flow
        parts, dtypes = zip(*(_numbers(each, wanted) for each in cell), strict=True)
        own, device = _promoted(set(dtypes)), next((part.device for part in parts if not part.is_cpu), None)
        is_mixed = own.is_floating_point and len({part.dtype for part in parts}) > 1
        return torch.stack([part.to(device, torch.float64 if is_mixed else None) for part in parts]), own
    if (array := np.array(cell)).dtype.kind not in "biufc":
        raise TypeError("it holds None, text or something else that no dtype of numbers can")
    exact = torch.from_numpy(array.view(array.dtype.str))  # torch knows uint64 by one of its two names
    if array.dtype.kind not in "fc" or isinstance(cell, np.generic):
        return exact, exact.dtype
    if wanted.is_whole() and (abs(array) >= 2**53).any() and (np.array(cell, object) != array).any():
        raise ValueError("the floats beside a large integer would round it")
    return exact, exact.dtype if wanted.is_numpy else torch.as_tensor(cell).dtype


def _holds_tensors(cell: Any) -> bool:
    if not isinstance(cell, (list, tuple)) or (classes := set(map(type, cell))) <= {int, float, bool}:
        return False
    return any(issubclass(cls, torch.Tensor) for cls in classes) or any(map(_holds_tensors, cell))


def _require_held(exact: dict[int, torch.Tensor], dtype: torch.dtype, is_chosen: bool, path: str) -> None:
    for own in dict.fromkeys(tensor.dtype for tensor in exact.values() if tensor.dtype != dtype):
        rows = [row for row, tensor in exact.items() if tensor.dtype == own]
        given = torch.cat([exact[row].reshape(-1) for row in rows])
        for position in _lost(given, dtype, is_chosen).nonzero()[:1, 0].tolist():
            row = rows[np.cumsum([exact[row].numel() for row in rows]).searchsorted(position, "right")]
            value, name = given[position].item(), dtype_name(dtype)
            fix = "annotate the field with a dtype that holds it, such as Float64"
            problem = f"{value} is not a value of {name}"
            raise ContractError(problem, "dtype", path=path, shard=row, expected=name, found=value, fix=fix)


def _lost(given: torch.Tensor, dtype: torch.dtype, is_chosen: bool) -> torch.Tensor:
    """Floats may round, but not overflow. Unless the user chose the dtype, nothing may vanish either."""
    if given.is_complex() and not dtype.is_complex:
        return given == given
    if not (dtype.is_floating_point or dtype.is_complex):
        held = given.to(dtype)
        return (held.to(given.dtype) != given) | ((held.double() < 0) != (given.double() < 0))
    wide = given.to(torch.complex128 if given.is_complex() else torch.float64)
    held = wide.to(dtype) if dtype.is_complex else wide.to(dtype).double()
    overflows = wide.isfinite() & (wide.abs() > torch.finfo(dtype).max)
    # A float of 16 bits would round even small whole numbers.
    must_be_exact = dtype.itemsize < 4 and not (given.is_floating_point() or given.is_complex())
    return (
        overflows if is_chosen else overflows | (held != wide if must_be_exact else (wide != 0) & (held == 0))
    )


def fill_absent(node: Node, batch: dict[Any, Any]) -> None:
    """Fill the arrays that no row has, as far as their annotations and their siblings tell their shapes."""
    place = node.recipe.place
    declared: Mapping[Any, Declared] = node.rules.paths.annotate(
        place.nesting.fields(node.recipe.keys), {key: place.paths_of(key) for key in node.recipe.keys}
    )
    for part in node.recipe.parts:
        key, field = part.field.key, part.field
        if part.index in node.nested and batch.get(key):
            fill_absent(node.nested[part.index], batch[key])
        elif field.fill and batch.get(key) is None and (wanted := Wanted.of(declared.get(key))):
            batch[key] = _filled(field, field.fill, wanted, len(node.rows), _named_sizes(declared, batch))


def _filled(field: Field, fill: Fill, wanted: Wanted, rows: int, sizes: dict[Any, Any]) -> Any:
    role, spec, is_ragged = field.marker, field.spec, isinstance(field.marker, Ragged)
    shape: list[Any] = [rows, *np.shape(fill.value)]
    if spec and spec.variadic_at is None:
        axes = [axis for index, axis in enumerate(spec.axes) if index != role.row_axis % len(spec.axes)]
        shape[1:] = [axis.value if axis.kind == "fixed" else sizes.get(axis.value) for axis in axes]
    if isinstance(role, (Padded, Ragged)):
        if abs(role.dim) >= len(shape):
            return None
        shape[role.dim] = 0 if is_ragged else shape[role.dim] or 0
    if (
        None in shape
        or role.row_axis >= len(shape)
        or isinstance(role, Packed)
        or is_ragged != (fill.value is None)
    ):
        return None
    own = torch.int64 if is_ragged else _read(fill.value, wanted, field.path, None)[1]
    model = torch.empty(shape, dtype=wanted.dtype_for(own))
    if is_ragged:
        return layout.from_dense(model, role.dim % len(shape))
    filled = fill_like(fill, model.numpy() if wanted.is_numpy else model, rows, field.path, 0)
    if wanted.is_numpy:
        return np.moveaxis(filled, 0, role.row_axis).copy()
    return filled.movedim(0, role.row_axis).clone(memory_format=torch.contiguous_format)


def _named_sizes(declared: Mapping[str, Declared], batch: dict[Any, Any]) -> dict[Any, Any]:
    return {
        axis.value: size
        for key, field in declared.items()
        if field.spec and field.spec.variadic_at is None
        for axis, size in zip(field.spec.axes, getattr(batch.get(key), "shape", ()), strict=False)
        if axis.kind == "named" and type(size) is int
    }
