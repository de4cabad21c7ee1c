"""What a checker does with a violation: raise it, warn once, or nothing."""

from __future__ import annotations

import itertools
import os
import re
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Literal, cast, get_args

import torch

from .errors import ContractError, ContractWarning, ErrorKind, faults_of

Mode = Literal["raise", "warn", "off"]

# A warning points past these. torch's decorators wrap some of our methods.
_PACKAGES = (
    os.path.dirname(os.path.dirname(__file__)),
    os.path.join(os.path.dirname(torch.__file__), "utils", "_contextlib.py"),
)
_warned: dict[Hashable, dict[str, object]] = {}
# What varies between calls that have the same fault: values, sizes, and the numbers of rows and shards.
_VALUES = re.compile(r"""'[^']*'|"[^"]*"|\[[^\]]*\]| ?\([^)]*\)|(?<!axis )-?\b\d[\d.e+-]*""")
_MAX_WORDINGS = 8


def current_mode(chosen: Mode | None = None) -> Mode:
    """The mode given, else that of BATCHPACT_MODE, else "raise"."""
    mode = chosen or os.environ.get("BATCHPACT_MODE") or "raise"
    if mode not in get_args(Mode):
        raise ValueError(f"{'mode' if chosen else 'BATCHPACT_MODE'} is {mode!r}; use raise, warn or off")
    return cast(Mode, mode)


def warn_once(message: str, topic: Hashable, wording: str = "") -> None:
    """Warn the first time that a topic is worded so. There is a limit, since a wording may quote data."""
    wordings, token = _warned.setdefault(topic, {}), object()
    # setdefault is atomic, so only one thread finds its own token.
    if len(wordings) < _MAX_WORDINGS and wordings.setdefault(wording, token) is token:
        warnings.warn(message, ContractWarning, stacklevel=_stack_level())


def _warn_of(fault: ContractError, place: Hashable) -> None:
    """Warn once of each fault of a field at a place. The items of one list count as one field."""
    field = re.sub(r"\[\d+\]", "", fault.path)
    warn_once(str(fault), (place, field, fault.kind), _VALUES.sub("", fault.problem))


def _without_tracebacks(error: ContractError) -> list[ContractError]:
    """The faults of an error that goes no further. Its frames form cycles, which hold the caller's values."""
    faults = faults_of(error)
    for fault in faults:
        fault.__traceback__ = fault.__context__ = fault.__cause__ = None
    return faults


def report_to_caller(checks: Callable[[], object], chosen: Mode | None = None) -> None:
    """Run a public checker's work under the current mode. Its place is the line that called it."""
    mode = current_mode(chosen)
    if mode == "off":
        return
    try:
        checks()
    except ContractError as error:
        if mode == "raise":
            raise
        caller = sys._getframe(2)
        for fault in _without_tracebacks(error):
            _warn_of(fault, (caller.f_code.co_filename, caller.f_lineno))


def _stack_level() -> int:
    """The level of the nearest frame outside this package, as `warnings.warn` counts from our caller."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    outside = (not frame.f_code.co_filename.startswith(_PACKAGES) for frame in frames)
    return next((level for level, is_outside in enumerate(outside, start=1) if is_outside), 1)


def _outside_trace(function: Callable[..., None]) -> Callable[..., None]:
    """Have torch.compile run a function, not trace it: `assume_constant_result`, without importing dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_outside_trace
def warn_of_skipped_rules() -> None:
    problem = "value rules are skipped under torch.compile, which sees dtypes and shapes only"
    warn_once(f"{problem}\n  fix:      check the values before the compiled function", "compiled")


class _TracedContractError(ContractError, AssertionError):
    """torch.compile lets an AssertionError through, and wraps other errors as internal ones of its own."""


class Checker:
    """A checked function or class.

    torch.compile hands only plain constants to code outside its trace: the key, made one by formatting it.
    """

    def __init__(self, name: str, mode: Mode | None) -> None:
        self.name = name
        self.mode = mode
        self.key = str(next(_keys))
        _checkers[self.key] = self

    def compile(self) -> object:
        raise NotImplementedError

    def compile_now(self) -> None:
        _compile(f"{self.key}")

    def report(self, error: ContractError) -> None:
        """Raise or warn. The checker is the place."""
        for fault in faults_of(error) if torch.compiler.is_compiling() else _without_tracebacks(error):
            details = {name: getattr(fault, name) for name in ("path", "row", "expected", "found", "fix")}
            _report(f"{self.key}", fault.problem, fault.kind, **details)


_keys = itertools.count()
_checkers: weakref.WeakValueDictionary[str, Checker] = weakref.WeakValueDictionary()


@_outside_trace
def _compile(key: str) -> None:
    _checkers[key].compile()


@_outside_trace
def _report(key: str, problem: str, kind: ErrorKind, **details: Any) -> None:
    checker = _checkers[key]
    cls = _TracedContractError if torch.compiler.is_compiling() else ContractError
    error = cls(f"{problem} (in {checker.name})", kind, **details)
    mode = current_mode(checker.mode)
    if mode == "raise":
        raise error from None
    if mode == "warn":
        _warn_of(error, key)
