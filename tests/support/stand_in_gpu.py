"""Let the CPU stand in for `cuda`, so that the code takes its paths for a GPU, with Triton's interpreter.

It watches torch's own functions, and so needs no help from the code under test. A tensor that was sent to
`cuda`, or made from one that was, says that it lies there. As on a GPU, it can't be mixed with the host's.
"""

import contextlib
import weakref
from unittest import mock

import torch
from launches import around_launches
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from batchpact.triton_kernels import backend

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
ATTRIBUTES = {Tensor.device: GPU, Tensor.is_cuda: True, Tensor.is_cpu: False}
# These hand a tensor's numbers to the host.
READS = {"numpy", "tolist", "item", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
# These need a number from the device before they can return.
SIZED_BY_DATA = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
VERDICTS = {"equal", "allclose", "is_nonzero"}
MAY_MIX = {"copy_", "_nested_view_from_jagged", "expand_as", "view_as", "split_with_sizes"}


def _memory(value):
    if isinstance(value, NestedTensor):
        return _memory(value._values)
    has_storage = isinstance(value, Tensor) and torch._C._has_storage(value) and not value._is_zerotensor()
    return [value.untyped_storage()] if has_storage else []


def _destination(name, args, kwargs):
    """The type of device that a call names, if any, and its arguments with the CPU in that place."""
    if name in ("cpu", "cuda"):
        return name, args[:1], {}
    if kwargs.get("device") is not None:
        named = torch.device(kwargs["device"]).type
        return named, args, kwargs | {"device": HOST} if named == "cuda" else kwargs
    if name == "to" and len(args) > 1 and isinstance(args[1], (str, torch.device)):
        named = torch.device(args[1]).type
        return named, (args[0], HOST, *args[2:]) if named == "cuda" else args, kwargs
    return None, args, kwargs


class StandIn(TorchFunctionMode):
    """`waits` names each call that would have waited for the GPU."""

    def __init__(self):
        super().__init__()
        self.waits = []
        self._memory = weakref.WeakValueDictionary()

    def holds(self, value):
        with torch._C.DisableTorchFunction():
            return any(id(memory) in self._memory for memory in _memory(value))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ in ATTRIBUTES and self.holds(args[0]):
            return ATTRIBUTES[func.__self__]
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        named, args, kwargs = _destination(name, args, kwargs or {})
        kwargs.pop("pin_memory", None)
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        on_gpu = list(map(self.holds, tensors))
        if any(on_gpu):
            self._require_possible(name, tensors, on_gpu, kwargs)
        result = (Tensor.contiguous if name == "cuda" else func)(*args, **kwargs)

        is_transfer = name in ("to", "cpu", "cuda", "tensor", "as_tensor") and named in ("cpu", "cuda")
        crosses = (
            len(set(on_gpu)) > 1 if name == "copy_" else is_transfer and any(on_gpu) != (named == "cuda")
        )
        if (crosses and not kwargs.get("non_blocking")) or (any(on_gpu) and self._waits(name, args, kwargs)):
            self.waits.append(name)
        if crosses and is_transfer:
            result = result.clone()
        if named == "cuda" or (any(on_gpu) and not named and name != "copy_"):
            with torch._C.DisableTorchFunction():
                self._memory.update({id(each): each for out in tree_leaves(result) for each in _memory(out)})
        return result.copy() if name == "numpy" and any(on_gpu) else result

    def _require_possible(self, name, tensors, on_gpu, kwargs):
        if name == "__array__" or (name == "numpy" and not kwargs.get("force")):
            raise TypeError("can't convert a cuda tensor to numpy")
        may_mix = name in MAY_MIX or (name in ("__getitem__", "__setitem__") and on_gpu[0])
        if not may_mix and any(tensor.ndim for tensor, held in zip(tensors, on_gpu, strict=True) if not held):
            raise RuntimeError(f"{name} got tensors on both cuda and the cpu")

    def _waits(self, name, args, kwargs):
        if name == "repeat_interleave":
            return "output_size" not in kwargs and isinstance(args[-1], Tensor)
        if name in ("__getitem__", "__setitem__"):
            indices = [index for index in tree_leaves(args[1]) if isinstance(index, Tensor)]
            return any(index.dtype is torch.bool or not self.holds(index) for index in indices)
        return name in READS or name in SIZED_BY_DATA or name in VERDICTS


@contextlib.contextmanager
def stand_in_gpu():
    stand_in, new = StandIn(), NestedTensor.__new__

    @contextlib.contextmanager
    def launching(name, arguments):
        if not all(stand_in.holds(value) for value in arguments if isinstance(value, Tensor)):
            raise ValueError(f"{name} got a tensor on the cpu")
        with torch._C.DisableTorchFunction():  # the interpreter copies its arguments to and fro
            yield

    def new_jagged(*args, **kwargs):
        with torch._C.DisableTorchFunction():  # it hands the values' device to C++
            return new(*args, **kwargs)

    with (
        mock.patch.multiple(torch.cuda, device=contextlib.nullcontext, is_current_stream_capturing=bool),
        mock.patch.object(backend, "interpreting", bool),
        mock.patch.object(NestedTensor, "__new__", staticmethod(new_jagged)),
        around_launches(launching),
        stand_in,
    ):
        yield stand_in
