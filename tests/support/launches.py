"""See which Triton kernels really run."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def triton_launches():
    """Yield a list that gains a kernel's name at each launch, compiled or interpreted."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    names = []

    def recording(run):
        def record(kernel, *args, **kwargs):
            result = run(kernel, *args, **kwargs)
            if not kwargs.get("warmup"):
                names.append(kernel.fn.__name__)
            return result

        return record

    with contextlib.ExitStack() as stack:
        for kind in (InterpretedFunction, JITFunction):
            # In Triton 3.2, the interpreter launches straight from `kernel[grid]`.
            method = "run" if hasattr(kind, "run") else "__getitem__"
            stack.enter_context(mock.patch.object(kind, method, recording(getattr(kind, method))))
        yield names
