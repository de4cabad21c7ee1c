"""Count what passes between the host and a GPU, or the CPU that stands in for one where there is none."""

import contextlib
import warnings

import torch
from launches import triton_launches
from stand_in_gpu import stand_in_gpu
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CROSSINGS = {"to", "cpu", "cuda", "numpy", "tolist", "item"}


class Traffic(TorchFunctionMode):
    """Of the last call: the names of its `launches` and `waits`, and the bytes of each of its transfers."""

    def __init__(self, stand_in):
        super().__init__()
        self._stand_in = stand_in
        self.launches, self.waits, self.uploads, self.downloads = [], [], [], []

    def of(self, call):
        self.uploads, self.downloads = [], []
        with triton_launches() as self.launches, self._counting_waits(), self:
            return call()

    @contextlib.contextmanager
    def _counting_waits(self):
        if self._stand_in:
            self._stand_in.waits.clear()
            yield
            self.waits = list(self._stand_in.waits)
            return
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self.waits = [f"{w.filename}:{w.lineno}" for w in caught if "called a synchron" in str(w.message)]

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _CROSSINGS:
            is_on_gpu = isinstance(result, Tensor) and result.is_cuda
            if args[0].is_cuda != is_on_gpu:
                (self.uploads if is_on_gpu else self.downloads).append(args[0].nbytes)
        return result


@contextlib.contextmanager
def counted_traffic():
    """Yield a `Traffic`. Make the inputs within the block, on `cuda`."""
    with contextlib.nullcontext() if torch.cuda.is_available() else stand_in_gpu() as stand_in:
        yield Traffic(stand_in)
