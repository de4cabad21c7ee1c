"""Write a trainer's module, watch it, and read the report."""

import builtins
import contextlib
import importlib
import importlib.metadata
import io
import json
import os
import socket
import subprocess
import sys
import textwrap
import types
import warnings
from unittest import mock

from batchpact.cli.main import main
from batchpact.contracts import ContractWarning, watch

BATCHPACT = [sys.executable, "-c", "import sys, batchpact.cli.main as cli; sys.exit(cli.main())"]


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


@contextlib.contextmanager
def importable(folder):
    """Within the block the folder's modules can be imported. After it they are forgotten."""
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield importlib.import_module
    finally:
        sys.path.remove(str(folder))
        for file in folder.glob("*.py"):
            sys.modules.pop(file.stem, None)


@contextlib.contextmanager
def trainer_modules(*names, also=()):
    """Run a trainer's installed modules, whose other imports need a GPU's libraries or take many seconds.

    They get each other, the standard library, torch, NumPy and `also`. Any other import gives a placeholder.
    """

    def limited_import(name, *where):
        if name in names:
            return sys.modules[name]
        is_real = name in also or name.partition(".")[0] in {*sys.stdlib_module_names, "torch", "numpy"}
        return __import__(name, *where) if is_real else mock.MagicMock()

    try:
        for name in names:
            distribution = importlib.metadata.distribution(name.partition(".")[0])
            path = distribution.locate_file(name.replace(".", "/") + ".py")
            module = sys.modules[name] = types.ModuleType(name)
            module.__builtins__ = vars(builtins) | {"__import__": limited_import}
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        yield [sys.modules[name] for name in names]
    finally:
        for name in names:
            sys.modules.pop(name, None)


@contextlib.contextmanager
def quietly(*functions, **options):
    """`watch` without its warnings. A failure of batchpact's own fails the test."""
    with warnings.catch_warnings(record=True) as caught, watch(*functions, **options) as watching:
        warnings.simplefilter("always", ContractWarning)
        yield watching
    ours = [str(each.message) for each in caught if each.category is ContractWarning]
    assert len(ours) == len(watching.violations), ours


def faults(watching):
    """The function and the path of each violation."""
    return [(each["function"].rpartition(":")[2], each["path"]) for each in watching.violations]


def command(*words):
    """The exit status, output and error output of `batchpact`, in this process."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", newline=""), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(map(str, words)))
    out.seek(0)
    return status, out.read(), err.getvalue()


def report(folder):
    status, out, err = command("report", folder, "--format", "json")
    assert status != 2, err
    return json.loads(out)


def run(*words, cwd, **variables):
    """`batchpact run --out out WORDS...` in a process of its own."""
    words = [*BATCHPACT, "run", "--out", "out", *map(str, words)]
    return subprocess.run(
        words, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=600, check=False
    )


def torchrun():
    """The command for two ranks on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    return [
        "env",
        "GLOO_SOCKET_IFNAME=lo",
        sys.executable,
        "-c",
        "import gc; gc.disable(); from torch.distributed.run import main; main()",  # it starts sooner
        "--nproc-per-node=2",
        *address,
    ]


def line_of(path, text):
    """FILE:LINE of the one line that has the text."""
    (number,) = [n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line]
    return f"{path}:{number}"
