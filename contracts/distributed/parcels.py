"""A batch as two flat buffers of bytes: one for what lives on the host, one for what lives on an accelerator.

Only the structure is pickled. Tensors and arrays, however deep they sit, are copied into the buffers, so
any backend can carry any dtype, and a thousand cells are still two messages.
"""

from __future__ import annotations

import copyreg
import io
import math
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...triton_kernels.copies.memory import allocate, is_spread
from .. import ragged
from ..containers import container_for
from ..containers.container import comes_from
from ..containers.data_proto import DataProtoContainer
from ..ragged import layout
from ..values import is_named_tuple

_CPU = torch.device("cpu")
# The widest dtype is complex128, and a view of bytes must be aligned to its dtype.
_ALIGNMENT = 16
# Up to this size, pickling an array costs less than giving it a slot.
_SMALL_ARRAY_BYTES = 1024
_TRAILER_BYTES = 8


class Parcel(NamedTuple):
    """`host` holds the CPU tensors, then the pickled structure, then the position where that starts."""

    host: Tensor
    device: Tensor


class _Slot(NamedTuple):
    """Where a tensor lies. The type of its device says in which buffer."""

    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def view(self, parcel: Parcel) -> Tensor:
        buffer = parcel.host if self.device_type == "cpu" else parcel.device
        return buffer[self.start : self.end].view(self.dtype).view(self.shape)


def new_buffer(size: int, device: torch.device) -> Tensor:
    return allocate([size], torch.empty(0, dtype=torch.uint8, device=device))


@torch.no_grad()
def pack(value: Any, host_wire: torch.device, device_wire: torch.device) -> Parcel:
    stream = io.BytesIO()
    packer = _Packer(stream)
    packer.dump(value)
    host_bytes, device_bytes = packer.sizes.values()
    stream.write(host_bytes.to_bytes(_TRAILER_BYTES, "little"))
    parcel = Parcel(new_buffer(host_bytes + stream.tell(), _CPU), new_buffer(device_bytes, device_wire))
    parcel.host[host_bytes:].numpy()[:] = np.frombuffer(stream.getbuffer(), np.uint8)
    for slot, tensor in packer.tensors:
        slot.view(parcel).copy_(tensor)
    return parcel._replace(host=parcel.host.to(host_wire))


def unpack(parcel: Parcel) -> Any:
    """The value that was packed. Accelerator tensors land on this rank's own device."""
    host = parcel.host.cpu()
    start = int.from_bytes(host[-_TRAILER_BYTES:].numpy().tobytes(), "little")
    return _Unpacker(io.BytesIO(host[start:].numpy().tobytes()), Parcel(host, parcel.device)).load()


class _ArrivalDevice:
    """Unpickles as the device on which a tensor arrives."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.tensor, "device")


class _Packer(pickle.Pickler):
    """Pickle remembers each object, so jagged tensors that share their offsets arrive sharing them."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[tuple[_Slot, Tensor]] = []
        self.sizes = {"host": 0, "device": 0}

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if isinstance(value, Tensor):
            return self._reduce_tensor(value)
        if cls is np.ndarray and value.nbytes > _SMALL_ARRAY_BYTES and not value.dtype.hasobject:
            raw = np.require(value, requirements=["C", "W"]).reshape(-1).view(np.uint8)
            return _as_array, (torch.from_numpy(raw), value.dtype, value.shape)
        # Left to themselves these two pickle one consolidated storage, which loses the ragged axis.
        if isinstance(container_for(cls), DataProtoContainer):
            return _as_instance, (cls, vars(value))
        if comes_from(cls, "tensordict", "TensorDict"):
            state = {name: item for name, item in value.__getstate__().items() if name != "_consolidated"}
            if value.device is not None:
                # Or it would move whatever the receiver assigns to it onto the sender's GPU.
                state["_device"] = _ArrivalDevice(torch.empty(0, device=value.device))
            return copyreg.__newobj__, (cls,), state  # type: ignore[attr-defined]
        if is_named_tuple(cls):
            # This protocol spares the constructor, which under @checked would take a part for a whole batch.
            return value.__reduce_ex__(1)
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        if layout.is_jagged(tensor):
            return ragged.from_parts, ragged.to_parts(tensor)
        if is_spread(tensor):
            raise TypeError("it holds one rank's share of a DTensor: use .full_tensor() or .to_local()")
        cls = type(tensor)
        wraps_others = cls.__torch_dispatch__ is not Tensor.__torch_dispatch__
        if wraps_others or not layout.is_dense(tensor) or tensor.is_quantized or tensor.is_meta:
            return NotImplemented  # the dense tensors inside come back here
        if cls is not Tensor:
            if cls.__reduce_ex__ is not Tensor.__reduce_ex__:
                return NotImplemented
            return _as_subclass, (tensor.as_subclass(Tensor), cls, vars(tensor))
        home = _device_type(tensor)
        lane = "host" if home == "cpu" else "device"
        slot = _Slot(self.sizes[lane], tuple(tensor.shape), tensor.dtype, home)
        self.sizes[lane] = slot.end + -slot.end % _ALIGNMENT
        self.tensors.append((slot, tensor))
        return _Unpacker.tensor, tuple(slot)


class _Unpacker(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, parcel: Parcel) -> None:
        super().__init__(stream)
        self.parcel = parcel

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        # A closure, since a bound method in the unpickler's own memo would keep the buffers in a cycle.
        parcel = self.parcel
        return (lambda *slot: found(parcel, _Slot(*slot))) if found is _Unpacker.tensor else found

    @staticmethod
    def tensor(parcel: Parcel, slot: _Slot) -> Tensor:
        """A copy. A view would keep the whole buffer alive, and carry it into every pickle of one field."""
        view = slot.view(parcel)
        if view.device.type != slot.device_type:
            return view.to(slot.device_type)
        return allocate(slot.shape, view).copy_(view)


def _device_type(tensor: Tensor) -> str:
    return tensor.device.type


def _as_array(raw: Tensor, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray[Any, Any]:
    return raw.numpy().view(dtype).reshape(shape)


def _as_instance(cls: type, attributes: dict[str, Any]) -> Any:
    instance: Any = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


def _as_subclass(data: Tensor, cls: type[Tensor], attributes: dict[str, Any]) -> Tensor:
    tensor = data.as_subclass(cls)
    vars(tensor).update(attributes)
    return tensor
