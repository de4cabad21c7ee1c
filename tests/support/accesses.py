"""Watch each load and store of interpreted kernels, as compute-sanitizer would on a GPU."""

import contextlib
import weakref
from unittest import mock

import numpy as np
import torch
from launches import around_launches
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class Sanitizer(TorchFunctionMode):
    """Fails a launch that leaves the living tensors, is misaligned, or could race: it may write a byte only
    once, and not read it.

    `stored` has the bytes written by accesses of each width. A block of `[n, 2]` words counts as 16.
    """

    def __init__(self):
        super().__init__()
        self.stored = dict.fromkeys((1, 2, 4, 8, 16), 0)
        self.loads, self.stores = [], []
        self._storages = weakref.WeakValueDictionary()

    def allow(self, values):
        with torch._C.DisableTorchFunction():
            for value in tree_leaves(values):
                if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                    self._storages[id(value.untyped_storage())] = value.untyped_storage()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.allow((args, result))
        return result

    def access(self, pointers, mask, is_store):
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        addresses = pointers.data.astype(np.int64)
        live = np.broadcast_to(mask.data, addresses.shape).astype(bool)
        if addresses.shape[1:] == (2,) and size == 8:
            addresses, live, size = addresses[:, 0], live[:, 0], 16
        addresses = addresses[live]
        assert not (addresses % size).any(), "a misaligned access"
        inside = (self._starts <= addresses[:, None]) & (addresses[:, None] + size <= self._stops)
        assert inside.any(1).all(), "an access outside every tensor"
        touched = (addresses[:, None] + np.arange(size)).ravel()
        (self.stores if is_store else self.loads).append(touched)
        self.stored[size] += len(touched) * is_store

    @contextlib.contextmanager
    def launch(self, name, arguments):
        self.allow(arguments)
        spans = [(storage.data_ptr(), storage.nbytes()) for storage in self._storages.values()]
        self._starts, self._stops = np.array(spans).cumsum(1).T
        self.loads, self.stores = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        with torch._C.DisableTorchFunction():
            yield
        written, read = np.hstack(self.stores), np.hstack(self.loads)
        assert len(np.unique(written)) == len(written), f"{name} writes a byte twice"
        assert not np.isin(read, written).any(), f"{name} reads what it writes"


@contextlib.contextmanager
def sanitized():
    """Yield a `Sanitizer`. Compiled kernels run unwatched."""
    from triton.runtime.interpreter import InterpreterBuilder

    sanitizer = Sanitizer()
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def loading(builder, pointers, mask, *rest):
        sanitizer.access(pointers, mask, is_store=False)
        return load(builder, pointers, mask, *rest)

    def storing(builder, pointers, value, mask, *rest):
        sanitizer.access(pointers, mask, is_store=True)
        return store(builder, pointers, value, mask, *rest)

    watching = mock.patch.multiple(
        InterpreterBuilder, create_masked_load=loading, create_masked_store=storing
    )
    with watching, around_launches(sanitizer.launch), sanitizer:
        yield sanitizer


@contextlib.contextmanager
def only_the_last_programs(count):
    """Have the interpreter skip all but a grid's last programs, to reach far offsets in little time."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    run, set_index, skipped = InterpretedFunction.run, InterpreterBuilder.set_grid_idx, [0]

    def shortened(kernel, *args, grid, **kwargs):
        skipped[0] = max(grid[0] - count, 0)
        return run(kernel, *args, grid=(grid[0] - skipped[0],), **kwargs)

    def shifted(builder, x, y, z):
        set_index(builder, x, y, z)
        builder.grid_idx = (x + skipped[0], y, z)

    with (
        mock.patch.object(InterpretedFunction, "run", shortened),
        mock.patch.object(InterpreterBuilder, "set_grid_idx", shifted),
    ):
        yield
