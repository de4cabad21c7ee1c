"""See which Triton kernels really run."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def around_launches(context):
    """Run each launch, compiled or interpreted, within `context(kernel_name, arguments)`."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    def wrapped(run):
        def launch(kernel, *args, **kwargs):
            if kwargs.get("warmup"):
                return run(kernel, *args, **kwargs)
            with context(kernel.fn.__name__, [*args, *kwargs.values()]):
                return run(kernel, *args, **kwargs)

        return launch

    with contextlib.ExitStack() as stack:
        for kind in (InterpretedFunction, JITFunction):
            # In Triton 3.2, the interpreter launches straight from `kernel[grid]`.
            method = "run" if hasattr(kind, "run") else "__getitem__"
            stack.enter_context(mock.patch.object(kind, method, wrapped(getattr(kind, method))))
        yield


@contextlib.contextmanager
def triton_launches():
    """Yield a list that gains a kernel's name at each launch."""
    names = []

    @contextlib.contextmanager
    def record(name, _):
        yield
        names.append(name)

    with around_launches(record):
        yield names
