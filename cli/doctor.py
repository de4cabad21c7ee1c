"""`batchpact doctor`: show what is installed, and run every kernel against the reference."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import sys

PACKAGES = (
    *("batchpact", "torch", "numpy", "numba", "triton"),
    *("jaxtyping", "beartype", "libcst", "mypy", "tensordict"),
)
SETTINGS = ("BATCHPACT_MODE", "BATCHPACT_BACKEND", "TRITON_INTERPRET")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if a kernel fails or differs from the reference."


def run(args: argparse.Namespace) -> int:
    print(f"{'python':<18} {platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in PACKAGES:
        print(f"{package:<18} {_version(package)}")
    for name in SETTINGS:
        print(f"{name:<18} {os.environ.get(name) or 'not set'}")
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            print("\nNo kernel was run: that needs torch. pip install 'batchpact[torch]'")
            return 0
        print(f"\ntorch is installed, but does not load: {error}")
        return 1
    return _check_kernels()


def _version(package: str) -> str:
    # GPU builds of torch bring Triton under names of their own.
    names = (
        ("triton", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm")
        if package == "triton"
        else (package,)
    )
    for name in names:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return "not installed"


def _check_kernels() -> int:
    from ..triton_kernels.backend import choose_backend
    from .doctor_trials import TRIALS, devices, fault

    try:
        backends = [(device, label, choose_backend(device)) for device, label in devices()]
    except (ValueError, ImportError) as error:
        print(f"batchpact doctor: {error}", file=sys.stderr)
        return 2
    failures = 0
    for device, label, backend in backends:
        print(f"\n{label}: {backend} backend")
        if backend == "torch" and device.type == "cpu":
            print("  nothing to compare: this is the reference")
            continue
        for name, trial in TRIALS.items():
            problem = fault(trial, device, backend)
            failures += problem is not None
            print(f"  {name:<16} {'ok' if problem is None else f'FAILED: {problem}'}", flush=True)
    if failures:
        print(f"\n{failures} failed. BATCHPACT_BACKEND=torch runs without the kernels.")
    return 1 if failures else 0
