"""Write batches in the few types that `torch.load(weights_only=True)` accepts, and read them back.

Numbers, strings, lists and dicts with string keys stand for themselves. Anything else is a tuple that starts
with a tag. Classes are stored by name, and found among the modules already imported: none is imported.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import sys
import types
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.errors import ContractError
from ..base.offsets import read_offsets
from ..containers import container_for
from ..containers.registered import RegisteredContainer
from ..containers.tensor_dicts import TensorClassContainer, TensorDictContainer, entries_of
from ..containers.tuples import Unfused
from ..ragged import layout
from ..values import is_named_tuple, object_array
from ..values.copying import attributes, copied_shared

SCALARS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "unfused": Unfused}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered dict": collections.OrderedDict}
_TAGS = {cls: tag for tag, cls in (_COLLECTIONS | _MAPPINGS).items()}
# Stands for the sampler's device, wherever that is.
_HOME = "home"


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _is_record(cls: type) -> bool:
    """Whether an instance is no more than its attributes."""
    is_dataclass = dataclasses.is_dataclass(cls) and not issubclass(cls, dict)
    return is_dataclass or cls is types.SimpleNamespace or issubclass(cls, collections.UserDict)


class Encoder:
    def __init__(self, home: torch.device) -> None:
        self._home = home
        self.classes: set[type] = set()

    def encode(self, value: Any) -> Any:
        cls = type(value)
        if cls in SCALARS:
            return value
        if cls is list:
            return list(value) if SCALARS.issuperset(map(type, value)) else list(map(self.encode, value))
        if cls is dict and all(type(key) is str for key in value):
            return {key: self.encode(item) for key, item in value.items()}
        if cls in _TAGS:
            return _TAGS[cls], self.encode(
                [list(item) for item in value.items()] if isinstance(value, dict) else list(value)
            )
        if cls is bytes:
            return "bytes", value.decode("latin-1")
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return self._array(value)
        return self._instance(value)

    def _device(self, device: torch.device | None) -> str | None:
        return None if device is None else _HOME if device == self._home else str(device)

    def _array(self, value: Any) -> tuple[Any, ...]:
        if layout.is_jagged(value):
            values, table, dim = layout.read(value)
            return "jagged", self._array(values), self._array(table.tensor), dim
        if isinstance(value, Tensor):
            if value.layout is not torch.strided or value.is_nested:
                return "opaque", value
            return "tensor", value.detach().cpu(), self._device(value.device)
        if isinstance(value, np.generic):
            return "scalar", self._array(np.asarray(value))
        if type(value) is np.ma.MaskedArray:
            parts = np.asarray(value), np.ma.getmaskarray(value), np.asarray(value.fill_value)
            return "masked", *map(self._array, parts)
        if value.dtype == object:
            return "objects", self.encode(value.ravel().tolist()), list(value.shape)
        if value.dtype.hasobject or type(value) is not np.ndarray:
            return "opaque", value
        raw = torch.from_numpy(np.frombuffer(bytearray(value.tobytes()), dtype=np.uint8))
        return "array", raw, self.encode(np.lib.format.dtype_to_descr(value.dtype)), list(value.shape)

    def _instance(self, value: Any) -> tuple[Any, ...]:
        cls: type = type(value)
        container = container_for(cls)
        if isinstance(container, RegisteredContainer):
            tag, contents = "registered", [container.fields(value), container.flatten(value)[3]]
        elif isinstance(container, TensorClassContainer):
            tag, contents = "tensorclass", [value._tensordict, dict(value._non_tensordict)]
        elif isinstance(container, TensorDictContainer):
            fields, stacked = entries_of(value)
            shared = [key for key, is_stack in stacked if not is_stack]
            options = [list(value.batch_size), list(value.names), self._device(value.device)]
            return "tensordict", *map(self.encode, [dict(fields), shared, *options])
        elif isinstance(value, enum.Enum):
            tag, contents = "enum", [value.value]
        elif is_named_tuple(cls):
            tag, contents = "named tuple", [value._asdict()]
        elif _is_record(cls):
            tag, contents = "record", [attributes(value)]
        else:
            return "opaque", value
        self.classes.add(cls)
        return tag, _name(cls), *map(self.encode, contents)


class Decoder:
    """`classes` are tried before the modules, since one defined inside a function has no path to it."""

    def __init__(self, home: torch.device, classes: Iterable[type]) -> None:
        self._home = home
        self._classes = list(classes)

    def decode(self, stored: Any) -> Any:
        if type(stored) is list:
            return list(map(self.decode, stored))
        if type(stored) is dict:
            return {key: self.decode(item) for key, item in stored.items()}
        if type(stored) is not tuple:
            return stored
        tag, *contents = stored
        if tag == "opaque":
            return copied_shared(contents[0])
        if tag in _COLLECTIONS or tag in _MAPPINGS:
            return (_COLLECTIONS | _MAPPINGS)[tag](self.decode(contents[0]))
        return self._build([tag, *map(self.decode, contents)])

    def _build(self, entry: list[Any]) -> Any:
        match entry:
            case "bytes", text:
                return text.encode("latin-1")
            case "tensor", tensor, device:
                return tensor.to(self._device(device))
            case "jagged", values, offsets, dim:
                return layout.build(layout.Jagged(values, read_offsets(offsets), dim))
            case "ndarray", tensor:
                return tensor.numpy()
            case "scalar", array:
                return array[()]
            case "masked", array, mask, fill:
                return np.ma.array(array, mask=mask, fill_value=fill[()], copy=True)
            case "objects", cells, shape:
                return object_array(cells).reshape(shape)
            case "array", raw, description, shape:
                dtype = np.lib.format.descr_to_dtype(description)
                return np.frombuffer(raw.numpy(force=True), dtype=dtype).reshape(shape)
            case "tensordict", fields, shared, size, names, device:
                from tensordict import TensorDict

                empty = TensorDict(
                    {}, size, device=device and self._device(device), names=names if any(names) else None
                )
                return TensorDictContainer().rebuild(fields, empty, size[0] if size else 0, shared)
        try:
            return self._instance(entry)
        except ContractError:
            raise
        except (ValueError, TypeError, AttributeError) as cause:  # an enum has lost a member, say
            problem = f"holds a value that {entry[1]} no longer takes: {cause}"
            fix = "define the class as it was"
            raise ContractError(problem, "state", path="state.batches", fix=fix) from cause

    def _instance(self, entry: list[Any]) -> Any:
        match entry:
            case "registered", name, fields, context:
                cls = self._class(name, lambda cls: isinstance(container_for(cls), RegisteredContainer))
                return container_for(cls).rebuild(fields, context, 0, ())  # type: ignore[union-attr]
            case "tensorclass", name, inner, absent:
                cls = self._class(name, lambda cls: isinstance(container_for(cls), TensorClassContainer))
                return cls.from_tensordict(inner, absent)
            case "enum", name, value:
                return self._class(name, lambda cls: issubclass(cls, enum.Enum))(value)
            case "named tuple", name, fields:
                cls = self._class(name, lambda cls: is_named_tuple(cls) and list(cls._fields) == list(fields))
                return cls._make(fields.values())
            case "record", name, fields:
                cls = self._class(name, _is_record)
                declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
                if lacking := [field.name for field in declared if field.init and field.name not in fields]:
                    raise ContractError(
                        f"was saved before {name} had {', '.join(lacking)}", "state", path="state.batches"
                    )
                record = cls.__new__(cls)
                for key, value in fields.items():
                    object.__setattr__(record, key, value)
                return record
        raise ContractError(f"is damaged: it has an entry tagged {entry[0]!r}", "state", path="state.batches")

    def _device(self, name: str) -> torch.device:
        if name == _HOME:
            return self._home
        device = torch.device(name)
        present = device.type == "cpu" or (device.index or 0) < torch.get_device_module(device).device_count()
        return device if present else self._home

    def _class(self, name: str, fits: Callable[[Any], bool]) -> Any:
        module, _, qualname = name.partition(":")
        given = [cls for cls in self._classes if _name(cls) == name]
        # Through `vars`, since a lazy module imports whatever `getattr` asks for.
        imported = functools.reduce(
            lambda scope, part: getattr(scope, "__dict__", {}).get(part),
            qualname.split("."),
            sys.modules.get(module),
        )
        moved = [cls for cls in self._classes if cls.__name__ == qualname.rpartition(".")[2]]
        for cls in [*given, imported, *moved]:
            if isinstance(cls, type) and fits(cls):
                return cls
        raise ContractError(
            f"needs the class {name}, which is not defined here, or not as it was",
            "state",
            path="state.batches",
            fix=f"import {module} before loading, or give the class as the buffer's schema",
        )


def checksum(stored: Any, value: int = 0) -> int:
    """A CRC of everything but opaque objects, which have no lasting bytes."""
    if isinstance(stored, Tensor):
        flat = stored.detach().cpu().resolve_conj().resolve_neg().reshape(-1).contiguous()
        value = checksum([str(stored.dtype), *stored.shape], value)
        return zlib.crc32(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data, value)
    if type(stored) is dict:
        stored = ["dict", list(stored), *stored.values()]
    if type(stored) is tuple and stored and type(stored[0]) is str and stored[0] == "opaque":
        stored = "opaque"
    if type(stored) not in (list, tuple) or SCALARS.issuperset(map(type, stored)):
        return zlib.crc32(ascii(stored).encode(), value)
    value = checksum(f"{type(stored).__name__} of {len(stored)}", value)
    for item in stored:
        value = checksum(item, value)
    return value
