"""Start watching. Beside this file is a profile for each trainer, named for the package that it watches.

A profile has `CHECKS`, a check for each MODULE:FUNCTION. If it needs more, it also has `attach(session)`.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import wrapt

from ..watching.session import NOT_CALLED, Session
from ..watching.settings import Settings
from ..watching.startup import batchpact_startup as startup
from ..watching.undeclared import UndeclaredCheck


def watch(
    *functions: str | Callable[..., Any],
    mode: Literal["warn", "raise"] = "warn",
    out: str | os.PathLike[str] | None = None,
    mend: bool = False,
    save: bool = False,
) -> Watch:
    """Do what `batchpact run` does, from here on: check the known trainers, and these functions.

    Each is a function, or its name as "MODULE:FUNCTION". `out` is the folder for `batchpact report` and
    `infer`; without it nothing is written. Use the result in a `with` statement, or call its `stop`.
    """
    if mode not in ("warn", "raise"):
        raise ValueError(f"mode is {mode!r}; use warn or raise")
    if save and out is None:
        raise ValueError("save=True needs a folder: pass out=")
    names = list(dict.fromkeys(map(_name_of, functions)))
    if out is not None:
        os.makedirs(out := os.path.abspath(out), exist_ok=True)
    return Watch(Settings(os.urandom(6).hex(), names, mode, out, mend, save))


def _name_of(function: str | Callable[..., Any]) -> str:
    if isinstance(function, str):
        name = function
    else:
        function = function.__func__ if inspect.ismethod(function) else function
        module, qualname = (getattr(function, part, None) for part in ("__module__", "__qualname__"))
        name = (
            f"{module}:{qualname}" if module and qualname else f"an object of type {type(function).__name__}"
        )
    if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name):
        raise ValueError(f"cannot watch {name!r}: name a function of a module or class, as MODULE:FUNCTION")
    return name


class Watch:
    """What `watch` returns."""

    _active: ClassVar[list[Watch]] = []

    def __init__(self, settings: Settings) -> None:
        self._session = _start(settings)
        self._active.append(self)
        variables = {
            startup.VARIABLE: json.dumps(dataclasses.asdict(settings)),
            "PYTHONPATH": startup.with_our_folder(os.environ.get("PYTHONPATH")),
        }
        self._replaced = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        startup.reach_ray_workers()

    @property
    def calls(self) -> dict[str, int]:
        """How often this process has called each watched function."""
        journal = self._session.latest_journal
        counts = {name: line.counters["calls"] for name, line in journal.calls.items()}
        return dict.fromkeys(journal.statuses, 0) | counts

    @property
    def violations(self) -> list[dict[str, Any]]:
        """Those of this process, each with the keys that it has in the JSON report."""
        return self._session.latest_journal.listed("violation")

    def stop(self) -> None:
        """Put the functions back. Processes that have been started go on watching."""
        if self._session.is_active:
            self._say_what_was_not_wrapped()
        self._session.stop()
        # Each one's wrappers and variables lie on top of those before it, so they come off last first.
        while self._active and not self._active[-1]._session.is_active:
            self._active.pop()._undo()

    def _say_what_was_not_wrapped(self) -> None:
        """Without a report, a mistyped name would pass for a function with no violation."""
        statuses = self._session.latest_journal.statuses
        for name in self._session.settings.functions:
            if statuses.get(name) not in (None, NOT_CALLED):
                print(f"batchpact: {name} was not watched in this process: {statuses[name]}", file=sys.stderr)

    def _undo(self) -> None:
        self._session.unwrap()
        for name, value in self._replaced.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()


def resume(request: str) -> Session:
    """Watch in a process that was started below `run` or `watch`. `request` is their settings, as JSON."""
    return _start(Settings(**json.loads(request)))


def _start(settings: Settings) -> Session:
    session, packages = Session(settings), startup.profiled_packages()
    named = {name.partition(":")[0].partition(".")[0] for name in settings.functions}.intersection(packages)
    profiled = {name for package in named for name in _profile(package).CHECKS}
    session.watch({name: UndeclaredCheck() for name in settings.functions if name not in profiled})
    for package in packages:
        wrapt.register_post_import_hook(functools.partial(_attach, session, package), package)
    return session


def _profile(package: str) -> Any:
    return importlib.import_module(f".{package}", __name__)


def _attach(session: Session, package: str, module: object) -> None:
    """This runs inside the user's `import`, which must not fail."""
    try:
        if session.is_active:
            profile = _profile(package)
            session.watch(profile.CHECKS)
            getattr(profile, "attach", lambda session: None)(session)
    except Exception as error:
        session.set_status(package, f"its profile failed to load: {error!r}")
