"""One call of a watched function, as its check sees it."""

from __future__ import annotations

import collections
import contextlib
import re
import time
from collections.abc import Callable, Generator, Iterator
from types import CodeType
from typing import Any, TypeVar

from ..base.errors import ContractError, faults_of
from .drift import Baseline
from .evidence import Evidence
from .journal import Journal, Place
from .origins import calling_line, making_line
from .settings import Settings
from .wording import printable

T = TypeVar("T")

RETURN = "return"
# Trying value rules costs ten times what the checks do. If, after this many calls, learning has taken more
# than this share of the time, they are given up. None is then inferred, since not every call was held to it.
FREE_CALLS = 10_000
_SHARE_FOR_LEARNING = 0.05

Steps = Generator[None, Any, None]
Check = Callable[["Call"], Steps]
"""A generator function. It checks the arguments, gets the result from its one `yield`, and checks that."""


def also_inner(check: Check) -> Check:
    """Have a check run too for a call inside one that it is checking, such as an override's `super()`."""
    check.also_inner = True  # type: ignore[attr-defined]
    return check


class Memory:
    """What the calls of one function have had in each argument, and in the result."""

    def __init__(self, notes: dict[type, Any]) -> None:
        self.notes = notes
        self.baselines: dict[str, Baseline] = {}
        self.evidence: dict[str, Evidence] = collections.defaultdict(Evidence)
        self.tries_rules = True
        self.started = self.seconds_learning = 0.0


class Call:
    """`arguments` are by name, in the order of the signature, and leave out `instance`: the self or cls."""

    replacement: Callable[[], Any] | None = None
    """Set this to run something else in the function's place."""

    is_inner = False
    """See `also_inner`."""

    result: Any = None
    """What the caller gets, once the function has run. A check may put a proxy here."""

    def __init__(
        self,
        place: Place,
        code: CodeType | None,
        instance: Any,
        arguments: dict[str, Any],
        journal: Journal,
        memory: Memory,
    ) -> None:
        self.place, self.code, self.instance, self.arguments = place, code, instance, arguments
        self.settings: Settings = journal.settings
        self.memory, self._journal = memory, journal
        self.faulty_paths: set[str] = set()
        self._faulty: set[str] = set()
        self._went_in: set[tuple[str, str]] = set()

    def argument(self, position: int) -> tuple[str, Any]:
        """The name and the value of an argument. Overrides and versions differ in the names."""
        return list(self.arguments.items())[position]

    def notes(self, cls: type[T]) -> T:
        """The session's one instance of a class, in which several checks can share what they have seen."""
        notes: dict[type, T] = self.memory.notes
        return notes.get(cls) or notes.setdefault(cls, cls())

    def is_sound(self, argument: str) -> bool:
        """Whether its checks have passed so far. What goes in broken is not reported on its way out too."""
        return argument not in self._faulty

    @contextlib.contextmanager
    def checking(self, argument: str, batch: Any) -> Iterator[None]:
        """Record each fault that the block raises, and in warn mode go on after it."""
        self._journal.note_check(self.place.function)
        try:
            yield
        except ContractError as error:
            self._faulty.add(argument)
            for fault in faults_of(error):
                self.faulty_paths.add(fault.path)
                if argument != RETURN:
                    self._went_in.add((fault.path, fault.kind))
                elif (fault.path, fault.kind) in self._went_in:
                    continue  # the function only handed it on
                self.note("violation", argument, fault, batch)
            if self.settings.mode == "raise":
                error.path = printable(error.path)
                error.problem = f"{printable(error.problem)} (in {self.place.function})"
                raise
            _forget_frames(error)
        except Exception as error:
            self._faulty.add(argument)
            if self.settings.mode == "raise":
                raise
            self.fail(error)

    def note(self, kind: str, argument: str, fault: ContractError, batch: Any) -> None:
        """A result's fault stems from a line of the function, and an argument's from the calling line."""
        key = re.sub(r"\[\d+\]", "", fault.path).rpartition(".")[2]
        origin = making_line(self.code, key) if self.code and argument == RETURN else calling_line(self.code)
        self._journal.add_fault(kind, self.place._replace(argument=argument, origin=origin), fault, batch)

    def fail(self, error: Exception) -> None:
        """Our own code failed. In warn mode, that must not stop the trainer."""
        with contextlib.suppress(Exception):
            self._journal.add_failure(self.place, error)
        if self.settings.mode == "raise":
            raise error
        _forget_frames(error)

    def hold_steady(self, argument: str, batch: Any, baseline: Baseline) -> None:
        """Hold keys, dtypes and ranks to those of the baseline's first batch."""
        was_sound = self.is_sound(argument)
        with self.checking(argument, batch):
            baseline.compare(batch)
        if was_sound:
            self._faulty.discard(argument)  # a key that comes and goes is worth learning

    def learn(self, argument: str, value: Any) -> None:
        """Keep evidence for `infer`, unless the value was at fault."""
        if self.settings.out is None or not self.is_sound(argument.removesuffix("[]")):
            return
        memory, start = self.memory, time.perf_counter()
        with self._journal.lock:
            memory.started = memory.started or start
            is_costly = memory.seconds_learning > _SHARE_FOR_LEARNING * (start - memory.started)
            if memory.tries_rules and is_costly and self.place.call > FREE_CALLS:
                memory.tries_rules = False
                self._journal.record.append({"kind": "too_frequent", "function": self.place.function})
            options = {"may_quote": self.settings.save, "tries_rules": memory.tries_rules}
            if sample := memory.evidence[argument].observe(value, is_call=not argument, **options):
                self._journal.add_sample(self.place._replace(argument=argument), sample)
            memory.seconds_learning += time.perf_counter() - start

    def finish(self) -> Any:
        """The result. A proxy in its place may refer to this call, which must then hold nothing."""
        result = self.result
        self.result, self.arguments, self.instance, self.replacement = None, {}, None, None
        return result


def _forget_frames(error: Exception) -> None:
    """An error's frames form cycles, which would keep the batch alive until the collector runs."""
    for each in faults_of(error) if isinstance(error, ContractError) else [error]:
        each.__traceback__ = each.__context__ = each.__cause__ = None
