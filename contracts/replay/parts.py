"""Some rows of a buffer and their masses, as the bytes of one safetensors file.

Tensors and arrays are named by their paths. The entry `structure` is JSON, and says how they and all other
values fit together. Objects that have no plain form are in `objects`, as `torch.save` writes them.
"""

from __future__ import annotations

import io
import json
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.errors import ContractError
from . import plain

# Those that every version of safetensors has. Any other is stored as its bytes.
_NATIVE = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"}


class Encoder(plain.Encoder):
    """Keeps an array's dtype and shape, so that other programs can read it."""

    def _array(self, value: Any) -> tuple[Any, ...]:
        if type(value) is np.ndarray and value.dtype.name in _NATIVE and value.dtype.isnative:
            return "ndarray", torch.from_numpy(np.require(value, requirements=["C", "W"]))
        return super()._array(value)


def to_bytes(batches: list[Any], masses: Tensor) -> bytes:
    """`batches` come from an `Encoder`."""
    import safetensors.torch  # here, so that the rest of replay works without it

    writer = _Writer()
    writer.tensors["masses"] = masses
    structure = json.dumps([writer.as_json(batch, str(number)) for number, batch in enumerate(batches)])
    writer.tensors["structure"] = _as_tensor(structure.encode())
    if writer.objects:
        writer.tensors["objects"] = _as_tensor(_pickled(writer.objects))
    return safetensors.torch.save(writer.tensors)


class _Writer:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.objects: list[Any] = []
        self._addresses: set[int] = set()

    def as_json(self, value: Any, path: str) -> Any:
        if type(value) is dict:
            paths = (f"{path}.{ascii(key)[1:-1]}" for key in value)
            return {"dict": dict(zip(value, map(self.as_json, value.values(), paths), strict=True))}
        if type(value) is Tensor and not value.is_quantized:
            return {"tensor": self._reference(value, path)}
        if isinstance(value, Tensor) or (type(value) is tuple and value[0] == "opaque"):
            self.objects.append(value)
            return {"object": len(self.objects) - 1}
        if type(value) is tuple:
            return {"tagged": [self.as_json(item, path) for item in value]}
        if type(value) is list and not plain.SCALARS.issuperset(map(type, value)):
            return [self.as_json(item, path) for item in value]
        return value

    def _reference(self, tensor: Tensor, path: str) -> list[Any]:
        dtype = str(tensor.dtype).removeprefix("torch.")
        name = path if path not in self.tensors else f"{path}#{len(self.tensors)}"
        # safetensors refuses views, and tensors that share their memory.
        storage = tensor.untyped_storage()
        is_whole = tensor.is_contiguous() and storage.nbytes() == tensor.nbytes and dtype in _NATIVE
        if not is_whole or tensor.is_neg() or storage.data_ptr() in self._addresses:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        if tensor.numel():
            self._addresses.add(tensor.data_ptr())
            self.tensors[name] = tensor if dtype in _NATIVE else tensor.view(-1).view(torch.uint8)
        return [name, dtype, list(tensor.shape)]


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _pickled(objects: list[Any]) -> bytes:
    try:
        torch.save(objects, stream := io.BytesIO())
    except (pickle.PickleError, TypeError, AttributeError) as cause:
        problem = f"the buffer holds an object that can't be saved: {cause}"
        raise ContractError(problem, "value", fix="store plain data, or a key for the object") from cause
    return stream.getvalue()


def from_bytes(data: bytes, *, weights_only: bool) -> tuple[list[Any], Tensor]:
    """The batches, for a `plain.Decoder`, and the masses."""
    import safetensors.torch

    tensors = safetensors.torch.load(data)
    objects = _unpickled(tensors["objects"], weights_only) if "objects" in tensors else []
    structure = json.loads(tensors["structure"].numpy().tobytes())
    return _from_json(structure, tensors, objects), tensors["masses"]


def _from_json(value: Any, tensors: dict[str, Tensor], objects: list[Any]) -> Any:
    if type(value) is list and not plain.SCALARS.issuperset(map(type, value)):
        return [_from_json(item, tensors, objects) for item in value]
    if type(value) is not dict:
        return value
    ((tag, contents),) = value.items()
    if tag == "dict":
        return {key: _from_json(item, tensors, objects) for key, item in contents.items()}
    if tag != "tensor":
        return objects[contents] if tag == "object" else tuple(_from_json(contents, tensors, objects))
    name, dtype, shape = contents[0], vars(torch)[contents[1]], contents[2]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return tensors[name].view(dtype).view(shape)


def _unpickled(data: Tensor, weights_only: bool) -> Any:
    try:
        return torch.load(io.BytesIO(data.numpy().tobytes()), map_location="cpu", weights_only=weights_only)
    except pickle.UnpicklingError as cause:
        raise ContractError(
            "the checkpoint holds objects that only pickle can load, which may run any code",
            "state",
            fix="if you trust it, call load(folder, weights_only=False)",
        ) from cause
    except (ImportError, AttributeError) as cause:
        problem = f"the checkpoint holds an object whose class is not defined here: {cause}"
        fix = "install or define the class, under the name that it had"
        raise ContractError(problem, "state", fix=fix) from cause
