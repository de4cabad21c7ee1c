"""Count what passes between the host and a GPU, or a CPU that stands in for one.

It watches torch's own functions, so it needs no help from the code under test. Without a GPU, a tensor counts
as the device's if it was made from one that does, or with a `torch.device`; the string "cpu" means the host.
"""

import contextlib
import sys
import warnings
import weakref
from unittest import mock

import torch
from launches import around_launches
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from batchpact.triton_kernels.copies import upload

# These hand a tensor's numbers to the host.
READS = {"cpu", "numpy", "tolist", "item", "__array__", "__bool__", "__int__", "__float__", "__index__"}
# These need a number from the device before they can return.
SIZED_BY_DATA = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
VERDICTS = {"equal", "allclose", "is_nonzero"}


def _memory(value):
    if isinstance(value, Tensor) and value.layout is torch.jagged:
        return [value._values.untyped_storage(), value._offsets.untyped_storage()]
    return [value.untyped_storage()] if isinstance(value, Tensor) and value.layout is torch.strided else []


class Traffic(TorchFunctionMode):
    """`waits` names each call that waited, and `crossed` is the bytes that went either way."""

    def __init__(self, device):
        super().__init__()
        self.is_real = device.type == "cuda"
        self.waits, self.crossed, self.launches = [], 0, []
        self._device_memory = weakref.WeakValueDictionary()

    def of(self, call):
        """Count one call afresh."""
        self.waits, self.crossed, self.launches = [], 0, []
        if not self.is_real:
            return call()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = call()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.waits = [
            f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
        ]
        return result

    def place(self, values):
        with torch._C.DisableTorchFunction():
            for value in tree_leaves(values):
                self._device_memory.update({id(memory): memory for memory in _memory(value)})
        return values

    def holds(self, value):
        with torch._C.DisableTorchFunction():
            if self.is_real:
                return isinstance(value, Tensor) and value.is_cuda
            return any(id(memory) in self._device_memory for memory in _memory(value))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            if func.__self__ is Tensor.is_cpu and self.holds(args[0]):
                return False
            return func(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        result, from_device = func(*args, **kwargs), any(map(self.holds, given))
        names_host = any(isinstance(value, str) and value == "cpu" for value in given)
        if from_device and (name in READS or (name == "to" and names_host)):
            self._cross(name, args[0])
            return result.clone() if isinstance(result, Tensor) else result
        if name == "copy_" and self.holds(args[0]) != self.holds(args[1]):
            self._cross(None if kwargs.get("non_blocking") else name, args[1])
            return result
        if from_device and self._waits_for_a_number(name, args, kwargs):
            self.waits.append(name)
        is_sent = any(isinstance(value, torch.device) for value in given) and not from_device
        if is_sent and name in ("to", "tensor", "as_tensor"):
            self._cross(None if kwargs.get("non_blocking") else name, result)
            result = result.clone()
        return self.place(result) if (from_device or is_sent) and not names_host else result

    def _waits_for_a_number(self, name, args, kwargs):
        if name == "repeat_interleave":
            return "output_size" not in kwargs and isinstance(args[-1], Tensor)
        if name == "__getitem__":
            return any(isinstance(i, Tensor) and i.dtype is torch.bool for i in tree_leaves(args[1]))
        return name in SIZED_BY_DATA or name in VERDICTS

    def _cross(self, wait, tensor):
        self.crossed += tensor.nbytes
        self.waits += [wait] if wait else []


@contextlib.contextmanager
def counted_traffic(device):
    """Yield a `Traffic`. Make the inputs within the block, by naming `device`."""
    traffic, from_numpy = Traffic(device), torch.from_numpy

    def uploading(array):
        """On a CPU, `upload` calls nothing that the mode would see."""
        tensor = from_numpy(array)
        if sys._getframe(1).f_code is upload.__code__:
            traffic.crossed += array.nbytes
            traffic.place(tensor)
        return tensor

    @contextlib.contextmanager
    def launching(name, _):
        traffic.launches.append(name)
        with torch._C.DisableTorchFunction():  # the interpreter copies its arguments to and fro
            yield

    with around_launches(launching), mock.patch.object(torch, "from_numpy", uploading), traffic:
        yield traffic
