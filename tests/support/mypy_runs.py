"""Run real mypy on sample code whose lines say what mypy should report."""

import json
import os
import re
import subprocess
import sys

from overlays import overlay_env

MYPY_VERSIONS = ["newest", "oldest"]
PLUGIN = 'plugins = ["batchpact.stubs.plugin"]'

# Each line that ends in `# !` is a write to report, whether or not torch's types are known.
WRITES = """\
import builtins
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Final, TypeVar

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor

KEY: Final = "_ragged_idx"
Either = TypeVar("Either", int, str)


def objects(t: Tensor, nt: NestedTensor, batch: dict[str, Tensor], value: Any, maybe: Tensor | None) -> None:
    t._ragged_idx = 2  # !
    nt._ragged_idx = 2  # !
    batch["position_ids"]._ragged_idx = 2  # !
    value._ragged_idx = 2  # !
    value["position_ids"]._ragged_idx = 2  # !
    maybe._ragged_idx = 2  # !
    torch.ones(2).sum()._ragged_idx = 2  # !


def untyped(data):  # type: ignore[no-untyped-def, unused-ignore]
    data["position_ids"]._ragged_idx = 2  # !


def forms(t: Tensor, value: Any) -> None:
    t._ragged_idx += 1  # !
    first = t._ragged_idx = 2  # !
    first, t._ragged_idx = 1, 2  # !
    [first, (t._ragged_idx, first)] = value  # !
    first, *t._ragged_idx = value  # !
    del t._ragged_idx  # !
    for t._ragged_idx in range(2):  # !
        pass
    with nullcontext(2) as t._ragged_idx:  # !
        pass
    print([first for t._ragged_idx in range(2)])  # !
    print({first: 0 for t._ragged_idx in range(2)})  # !


def by_name(t: Tensor, value: Any) -> None:
    setattr(t, "_ragged_idx", 2)  # !
    setattr(value["position_ids"], "_ragged_idx", 2)  # !
    setattr(t, KEY, 2)  # !
    builtins.setattr(t, "_ragged_idx", 2)  # !
    delattr(t, "_ragged_idx")  # !
    object.__setattr__(t, "_ragged_idx", 2)  # !
    t.__setattr__("_ragged_idx", 2)  # !
    t.__dict__["_ragged_idx"] = 2  # !
    vars(t)["_ragged_idx"] = 2  # !
    t.__dict__.update(_ragged_idx=2)  # !
    vars(t).update({"_ragged_idx": 2})  # !
    print(lambda: setattr(t, "_ragged_idx", 2))  # !


async def places(t: Tensor, count: int, id: str) -> None:
    while count:
        try:
            t._ragged_idx = 2  # !
        except KeyError:
            t._ragged_idx = 2  # !
        else:
            t._ragged_idx = 2  # !
        finally:
            t._ragged_idx = 2  # !
    else:
        t._ragged_idx = 2  # !
    match id:
        case "a":
            t._ragged_idx = 2  # !
    for _ in id:
        with nullcontext():
            if t.is_nested:
                t._ragged_idx = 2  # !
            else:
                t._ragged_idx = 2  # !


def checked_once_per_type(t: Tensor, either: Either) -> Either:
    t._ragged_idx = 2  # !
    return either


class Holder:
    tensor: Tensor

    @property
    def axis(self) -> int:
        return int(self.tensor._ragged_idx)

    @axis.setter
    def axis(self, axis: int) -> None:
        self.tensor._ragged_idx = axis  # !


class Retagged(NestedTensor):  # type: ignore[misc, unused-ignore]
    def retag(self) -> None:
        self._ragged_idx = 2  # !


class Layout:
    def __init__(self) -> None:
        self._ragged_idx = 1


@dataclass
class Settings:
    _ragged_idx: int = 1


def own_attributes(layout: Layout, settings: Settings | None, either: Layout | Tensor) -> None:
    layout._ragged_idx = 2
    setattr(layout, "_ragged_idx", 2)
    Settings._ragged_idx = 2
    setattr(settings, "_ragged_idx", 2)
    either._ragged_idx = 2  # !


def harmless(t: Tensor, nt: NestedTensor, options: dict[str, int]) -> None:
    print(t._ragged_idx, t.offsets(), t.lengths(), nt._ragged_idx, nt.offsets(), nt.lengths())
    print(getattr(t, "_ragged_idx", 1), id(t) + 1)
    options["_ragged_idx"] = t._ragged_idx
    options.update(_ragged_idx=2)
    setattr(t, "note", "_ragged_idx")


def silenced(t: Tensor, nt: NestedTensor, value: Any) -> None:
    t._ragged_idx = 2  # type: ignore[ragged-write]
    nt._ragged_idx = 2  # type: ignore[ragged-write]
    value._ragged_idx = 2  # type: ignore[misc, ragged-write, unused-ignore]
    value._ragged_idx = 2  # type: ignore
    setattr(t, "_ragged_idx", 2)  # type: ignore[ragged-write]
    t._ragged_idx = 2  # noqa: BP101
    value._ragged_idx = 2  # noqa: E501, BP101
    t._ragged_idx = (
        2
    )  # noqa: BP101
    value._ragged_idx += len(
        "x"
    )  # type: ignore[ragged-write]
    t._ragged_idx = 2  # noqa: BP201  # !
    t._ragged_idx = len("# noqa: BP101")  # !
    t._ragged_idx = 2  # type: ignore[attr-defined, unused-ignore]  # !


torch.ones(2)._ragged_idx = 2  # !
"""


def following_torch_and(*modules):
    """Settings that follow only torch's tensor classes and these modules: all of torch takes too long."""
    torch = ["torch", "torch._C.*", "torch._tensor", "torch.types", "torch.nested._internal.nested_tensor"]
    return (
        'follow_imports = "skip"\n[[tool.mypy.overrides]]\n'
        f"module = {json.dumps([*torch, *modules])}\n"
        'follow_imports = "normal"\n'
    )


def marked(path, source):
    """The errors that the `# !` comments of a sample ask for."""
    lines = enumerate(source.splitlines(), 1)
    return [(path, number, "ragged-write") for number, line in lines if line.endswith("# !")]


def errors(output):
    """Path, line and code of each error that mypy printed."""
    found = re.findall(r"^(.+?):(\d+)(?::\d+)?: error: .*?(?:  \[([\w-]+)\])?$", output, re.MULTILINE)
    return sorted((path, int(line), code) for path, line, code in found)


def mypy_env(version):
    return overlay_env("mypy-oldest") if version == "oldest" else dict(os.environ)


def run_module(version, folder, *words, **variables):
    """Run `python -m WORDS` in a folder, with that version of mypy."""
    env = {**mypy_env(version), **variables}
    command = [sys.executable, "-m", *words]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
