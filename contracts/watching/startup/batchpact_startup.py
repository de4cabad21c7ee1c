"""Carry the request to watch into other processes, and act on it there once a watched module is imported.

Most processes below a trainer never see a batch, so nothing here imports torch before then.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import wrapt

VARIABLE = "BATCHPACT_WATCH"
"""Holds the fields of `Settings` as JSON. `batchpact run` and `watch` set it."""

FOLDER = os.path.dirname(os.path.abspath(__file__))
SCRIPTS = ("__main__", "__mp_main__")
# While one of these is half imported, `batchpact.contracts` cannot be.
_NEEDED = ("numpy", "torch", "batchpact.contracts")


def profiled_packages() -> list[str]:
    """Each profile's file is named for the package that it watches."""
    files = os.listdir(os.path.join(FOLDER, "..", "..", "trainers"))
    return sorted(name[:-3] for name in files if name.endswith(".py") and name[0] != "_")


def with_our_folder(python_path: str | None) -> str:
    others = [entry for entry in python_path.split(os.pathsep) if entry != FOLDER] if python_path else []
    return os.pathsep.join([FOLDER, *others])


def names_script(module: str, script: dict[str, Any]) -> bool:
    """Whether `module` is a name for the running script, whose globals these are: `train` for train.py."""
    parts = os.path.splitext(os.path.abspath(script.get("__file__") or ""))[0].split(os.sep)
    return module == "__main__" or parts[-len(module.split(".")) :] == module.split(".")


def arm() -> None:
    if VARIABLE not in os.environ or importlib.util.find_spec("batchpact") is None:
        return
    _STARTER.request = os.environ[VARIABLE]
    functions = [name.split(":") for name in json.loads(_STARTER.request)["functions"]]
    for name in _NEEDED:
        wrapt.register_post_import_hook(functools.partial(_STARTER.note_loaded, name), name)
    for name in profiled_packages():
        wrapt.register_post_import_hook(_STARTER.start_with_torch, name)
    for name in {module for module, _ in functions} - {"__main__"}:
        wrapt.register_post_import_hook(_STARTER.start, name)
    if functions and sys.gettrace() is None:
        sys.settrace(_ScriptTracer(functions, _STARTER.start).on_call)
    reach_ray_workers()


def session() -> Any:
    """This process's session, started now if need be. None if the process was not asked to watch."""
    if _STARTER.request:
        _STARTER.start()
    return _STARTER.session


class _Starter:
    """Starts watching, or has it look again, as soon as `batchpact.contracts` can be imported."""

    def __init__(self) -> None:
        self.request = ""
        self.loaded: set[str] = set()
        self.is_due = False
        self.is_starting = False
        self.session: Any = None

    def note_loaded(self, name: str, module: object) -> None:
        self.loaded.add(name)
        if self.is_due and "torch" in self.loaded:
            self.start()

    def start_with_torch(self, module: object) -> None:
        """A trainer's package may import lazily, and the script may yet set what torch reads as it loads."""
        self.is_due = True
        if "torch" in self.loaded:
            self.start()

    def start(self, module: object = None) -> None:
        self.is_due = any(name in sys.modules and name not in self.loaded for name in _NEEDED)
        try:
            if self.session is not None:
                self.session.wrap_what_is_loaded()
            elif not (self.is_due or self.is_starting):
                self.is_starting = True
                self.session = importlib.import_module("batchpact.contracts.trainers").resume(self.request)
        except Exception as error:  # this runs inside the user's `import`
            print(f"batchpact: process {os.getpid()} is not watched: {error!r}", file=sys.stderr)


_STARTER = _Starter()


class _ScriptTracer:
    """No import hook sees the script itself. This follows its top level until the watched names are bound."""

    def __init__(self, functions: list[list[str]], look_again: Callable[[], None]) -> None:
        self.functions = functions
        self.look_again = look_again
        self.awaited: set[str] = set()

    def on_call(self, frame: FrameType, event: str, value: object) -> Any:
        script = frame.f_globals
        if self.awaited or frame.f_code.co_name != "<module>" or script.get("__name__") not in SCRIPTS:
            return None
        names = {name.partition(".")[0] for module, name in self.functions if names_script(module, script)}
        self.awaited = names.intersection(frame.f_code.co_names)
        if self.awaited:
            return self.on_line
        # A spawned process starts with a line of multiprocessing's, which then runs the script.
        if "--multiprocessing-fork" not in sys.argv:
            sys.settrace(None)
        return None

    def on_line(self, frame: FrameType, event: str, value: object) -> Any:
        if bound := self.awaited.intersection(frame.f_globals):
            self.awaited -= bound
            self.look_again()
        if self.awaited and event != "return":
            return self.on_line
        if sys.gettrace() == self.on_call:  # else the script has started a debugger
            sys.settrace(None)
        return None


def reach_ray_workers() -> None:
    """A cluster that was started earlier has its own environment, so ours goes into the job's."""
    wrapt.register_post_import_hook(_extend_jobs, "ray.job_config")


def _extend_jobs(module: Any) -> None:
    if not isinstance(vars(module.JobConfig)["set_runtime_env"], wrapt.FunctionWrapper):
        wrapt.wrap_function_wrapper(module.JobConfig, "set_runtime_env", _set_with_our_variables)
        wrapt.wrap_function_wrapper(module.JobConfig, "from_json", _read_without_our_variables)


def _set_with_our_variables(wrapped: Any, config: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    if VARIABLE in os.environ:
        variables = dict(config.runtime_env.get("env_vars") or {})
        # Ray expands `${NAME}` in each value, on the worker's node.
        variables["PYTHONPATH"] = with_our_folder(variables.get("PYTHONPATH", "${PYTHONPATH}"))
        variables[VARIABLE] = os.environ[VARIABLE].replace("$", r"\u0024")
        config.runtime_env = {**config.runtime_env, "env_vars": variables}


def _read_without_our_variables(wrapped: Any, cls: Any, args: Any, kwargs: Any) -> Any:
    """Ray merges a submitted job's environment with the driver's, and refuses a variable that both set."""
    config = wrapped(*args, **kwargs)
    submitted = args[0] if args else next(iter(kwargs.values()))
    config.runtime_env = submitted.get("runtime_env") or {}
    return config
