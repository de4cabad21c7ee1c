"""Count one process's calls, and enter what its checks find in its record."""

from __future__ import annotations

import os
import re
import sys
import threading
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..base.errors import ContractError, ContractWarning
from .evidence import Sample
from .origins import Definition
from .record import Line, Record
from .saving import BYTES_PER_PROCESS, save_batch
from .settings import Settings
from .wording import printable, words_of

MAX_ENTRIES = 200
"""Distinct entries for one function in one process. Further ones are only counted."""


class Place(NamedTuple):
    """Where something was found: `argument` is a parameter's name or "return"."""

    function: str
    call: int
    argument: str = ""
    origin: str = ""


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


class Journal:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.record = Record(settings)
        self.pid = os.getpid()
        # Reentrant, since a signal handler may call a watched function.
        self.lock = threading.RLock()
        self.calls: dict[str, Line] = {}
        self.entries: dict[str, dict[tuple[str, ...], Line]] = {}
        self.statuses: dict[str, str] = {}
        self._definitions: set[tuple[str, Definition]] = set()
        self._saved_bytes = self._saved_files = 0

    def set_status(self, function: str, status: str) -> None:
        """Say why a function is not watched, should it have no calls in the end."""
        with self.lock:
            if self.statuses.get(function) != status:
                self.statuses[function] = status
                self.record.append({"kind": "status", "function": function, "status": status})

    def count_call(self, function: str, definition: Definition) -> int:
        """Returns the call's number, from 1. With its overrides, a function may have several definitions."""
        with self.lock:
            if (function, definition) not in self._definitions:
                self._definitions.add((function, definition))
                self.record.append({"kind": "definition", "function": function, **definition._asdict()})
            if (line := self.calls.get(function)) is None:
                line = self.record.append({"kind": "calls", "function": function}, calls=0, checked=0)
                self.calls[function] = line
            return self._count(line, "calls")

    def latest_call(self, function: str) -> int:
        """0 in a process that was forked inside the call."""
        return line.counters["calls"] if (line := self.calls.get(function)) else 0

    def note_check(self, function: str) -> None:
        """The function was given something that can be checked."""
        if (line := self.calls.get(function)) and not line.counters["checked"]:
            with self.lock:
                self._count(line, "checked")

    def _count(self, line: Line, counter: str) -> int:
        line.counters[counter] += 1
        self.record.update(line)
        return line.counters[counter]

    def listed(self, kind: str) -> list[dict[str, Any]]:
        with self.lock:
            lines = [line for entries in self.entries.values() for line in entries.values()]
            return [line.facts | line.counters for line in lines if line.facts["kind"] == kind]

    def add_sample(self, place: Place, sample: Sample) -> None:
        facts = {"kind": "sample", "function": place.function, "argument": place.argument}
        with self.lock:
            self.record.append(facts | sample.to_json())

    def add_fault(self, kind: str, place: Place, fault: ContractError, batch: Any) -> None:
        """`kind` is "violation" or "mended"."""
        words = words_of(fault, may_quote=self.settings.save)
        words |= {"shard": fault.shard, "row": fault.row}
        self._add(kind, place, words, batch if self.settings.save else None)

    def add_failure(self, place: Place, error: Exception) -> None:
        """Our own code failed. Its message may quote the batch, so only its type and line are kept."""
        frame = traceback.extract_tb(error.__traceback__)[-1]
        topic = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
        problem = f"{topic}: {error}"[:600] if self.settings.save else topic
        self._add("failure", place, {"path": "", "problem": problem, "topic": topic}, None)

    def _add(self, kind: str, place: Place, words: dict[str, Any], batch: Any) -> None:
        key: tuple[str, ...] = kind, place.argument, place.origin, words["topic"]
        with self.lock:
            entries = self.entries.setdefault(place.function, {})
            if key not in entries and len(entries) >= MAX_ENTRIES:
                problem = f"more than {MAX_ENTRIES} distinct faults; the rest are only counted"
                key, words, batch = (kind,), {"path": "", "problem": problem, "topic": problem}, None
                place = place._replace(argument="", origin="")
            if (line := entries.get(key)) is not None:
                line.counters["last_call"] = place.call
                self._count(line, "count")
                return
            facts = {"kind": kind, "function": place.function, "argument": place.argument, **words}
            facts |= {"origin": place.origin, "first_call": place.call, "rank": _rank()}
            facts |= {"saved": self._save(place, batch)}
            entries[key] = self.record.append(facts, count=1, last_call=place.call)
        if self.settings.mode == "warn" and kind != "mended":
            _warn(facts)

    def _save(self, place: Place, batch: Any) -> str | None:
        room = BYTES_PER_PROCESS - self._saved_bytes
        if batch is None or self.settings.out is None or room <= 0:
            return None
        self._saved_files += 1
        path = Path(self.settings.out, f"{self.record.name}-{self._saved_files}.pt")
        try:
            self._saved_bytes += save_batch(batch, path, room)
        except Exception as error:  # the violation matters more than its batch
            self.add_failure(place, error)
            return None
        return path.name


def _warn(facts: dict[str, Any]) -> None:
    what = "batchpact could not check this call" if facts["kind"] == "failure" else facts["path"]
    problem = re.sub(r"^: ", "", f"{what}: {facts['problem']}")
    message = printable(f"{problem} (in {facts['function']}, call {facts['first_call']})")
    file, _, line = facts["origin"].rpartition(":")
    try:
        warnings.warn_explicit(message, ContractWarning, printable(file) or "batchpact", int(line or 0))
    except ContractWarning:  # a filter makes warnings errors, but warn mode never stops training
        print(f"ContractWarning: {message}", file=sys.stderr)
