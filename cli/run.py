"""`batchpact run`: run a command with its trainer watched, and print the report."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

from .records import FORMAT, NOT_IMPORTED, SUFFIX, VERSION, RecordError, printable, read_run
from .report import as_text, refuse

# By its path, since to import anything from `contracts` would import torch.
_STARTUP = Path(__file__).absolute().parents[1] / "contracts" / "watching" / "startup"
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SI_KERNEL = 0x80


def _function(text: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not MODULE:FUNCTION, as in my.trainer:Trainer.step")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--mode", choices=["warn", "raise"], default="warn", help="go on after a violation (default), or stop"
    )
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="the folder for the records; by default a new one in batchpact-runs/",
    )
    add(
        "--watch",
        type=_function,
        action="append",
        default=[],
        metavar="MODULE:FUNCTION",
        help="also check this function, or Class.method; may be repeated",
    )
    add("--mend", action="store_true", help="put ragged.repack in place of verl's blind _ragged_idx write")
    add("--save", action="store_true", help="keep the first offending batch of each violation, text included")
    add("words", nargs=argparse.REMAINDER, metavar="-- COMMAND...", help="your usual command")


def run(args: argparse.Namespace) -> int:
    command = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not command:
        return refuse(["there is no command to run; write it last, as in: batchpact run -- python train.py"])
    if os.name != "posix":
        return refuse(
            ["`batchpact run` needs Linux or macOS; call batchpact.contracts.watch() in your script"]
        )
    name, functions = os.urandom(6).hex(), list(dict.fromkeys(args.watch))
    folder = args.out or Path("batchpact-runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name[:4]}")
    try:
        record = _start_record(folder, name, functions)
    except OSError as error:
        return refuse([f"cannot write to {folder}: {error.strerror}"])
    out = folder.absolute()
    request = {"run": name, "functions": functions, "out": str(out)}
    variables = {
        "BATCHPACT_WATCH": json.dumps(request | {key: vars(args)[key] for key in ("mode", "mend", "save")}),
        "PYTHONPATH": os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH")))),
    }
    try:
        status = _run_to_end(command, {**os.environ, **variables})
    except OSError as error:
        refuse([f"cannot run {command[0]}: {error.strerror}"])
        with contextlib.suppress(OSError):  # nothing ran, so there is no run to report
            record.unlink()
            if args.out is None:
                folder.rmdir()
        return 127 if isinstance(error, FileNotFoundError) else 126
    with contextlib.suppress(OSError):  # the terminal may be gone, and the status must still get through
        _print_report(folder, name)
    return status if status >= 0 else _die_of(-status)


def _start_record(folder: Path, name: str, functions: list[str]) -> Path:
    """The launcher's own record, so that the report can name what no process came to watch."""
    lines: list[dict[str, object]] = [{"format": FORMAT, "version": VERSION, "run": name}]
    lines += [{"kind": "status", "function": function, "status": NOT_IMPORTED} for function in functions]
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / f"run-{name}{SUFFIX}"
    record.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return record


def _print_report(folder: Path, name: str) -> None:
    try:
        records = read_run(folder, only_run=name)
    except RecordError as error:
        refuse([str(error)])
        return
    print(f"\nbatchpact report {printable(str(folder))}\n\n{as_text(records)}", file=sys.stderr, flush=True)
    refuse(records.damaged)


def _run_to_end(command: list[str], variables: dict[str, str]) -> int:
    """Returns the exit status, or minus the signal that ended the command.

    The command shares our terminal and process group, so a Ctrl-C reaches it by itself. Only the signals that
    another process sends to us are passed on.
    """
    awaited = {signal.SIGCHLD, *(signal.Signals[name] for name in _PASSED_ON)}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        ignored_by_python = signal.SIGPIPE, signal.SIGXFSZ
        child = os.posix_spawnp(
            command[0], command, variables, setsigmask=blocked, setsigdef=ignored_by_python
        )
        while (ended := os.waitpid(child, os.WNOHANG))[0] != child:
            if number := _next_signal(awaited):
                os.kill(child, number)
        for number in signal.sigpending() & awaited:
            signal.sigwait([number])
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    return os.waitstatus_to_exitcode(ended[1])


def _next_signal(awaited: set[signal.Signals]) -> int | None:
    """Wait for a signal, and return it if the command needs to be sent it."""
    keys = signal.SIGINT, signal.SIGQUIT
    if sys.platform == "darwin":  # which does not say where a signal came from
        number = signal.sigwait(awaited)
        return None if number in (signal.SIGCHLD, *keys) else number
    # With a timeout, since in a program with threads another may take the SIGCHLD.
    info = signal.sigtimedwait(awaited, 1)
    if (
        info is None
        or info.si_signo == signal.SIGCHLD
        or (info.si_signo in keys and info.si_code == _SI_KERNEL)
    ):
        return None
    return info.si_signo


def _die_of(number: int) -> int:
    """End as the command did, so that a shell or a scheduler sees the same."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core must not overwrite the command's
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    return 128 + number
