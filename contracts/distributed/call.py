"""One call on all ranks, in steps. The ranks meet after each, so that all go on or all raise."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ..base.errors import ContractError
from ..base.rows import whole_number
from ..values import show
from ..values.equality import Text
from .blame import Blamed, majority_first
from .link import Link

# Each operation, and what it calls the rank that holds the whole batch.
_ROOT_NAMES = {"agree": "", "scatter": "src", "gather": "dst"}
_ROOT_NAMES |= dict.fromkeys(("sample", "update", "save", "load"), "")
_OPERATIONS = tuple(_ROOT_NAMES)
_NO_ROOT = -1
_NOTE_WORDS = 3


class _Report(NamedTuple):
    """What a rank tells all others after a step. It has one size, so even different calls can meet."""

    operation: int
    root: int
    error_bytes: int
    note: Sequence[int]

    def show_call(self) -> str:
        name = _OPERATIONS[self.operation]
        return f"{name}({_ROOT_NAMES[name]}={self.root})" if _ROOT_NAMES[name] else f"{name}()"


@dataclasses.dataclass
class Step:
    """Set `note` to up to three int64 numbers inside the step. After it, `notes` has those of every rank."""

    note: Sequence[int] = ()
    notes: Sequence[Sequence[int]] = ()


class Call:
    def __init__(self, operation: str, group: dist.ProcessGroup | None) -> None:
        self.operation = operation
        self.link = Link(group)
        self.root = _NO_ROOT

    def choose_root(self, rank: int) -> bool:
        """Take `src` or `dst`, inside a step. Returns whether it is this rank."""
        name, ranks = _ROOT_NAMES[self.operation], self.link.ranks
        with contextlib.suppress(TypeError):
            if whole_number(rank) in ranks:
                self.root = whole_number(rank)
                return self.root == self.link.rank
        raise ContractError(
            f"{name}={show(rank)} is not a rank of the group",
            "argument",
            expected=f"one of {show(ranks)}",
            found=rank,
            fix=f"{name} is a global rank: see torch.distributed.get_global_rank",
        )

    @contextlib.contextmanager
    def step(self) -> Iterator[Step]:
        """Local work, then one small collective. If it failed anywhere, all raise the first rank's error."""
        step, cause, message = Step(), None, b""
        try:
            yield step
        except Exception as error:
            # A ContractError is raised again as a copy, so what lies behind it says more.
            cause = error.__cause__ if isinstance(error, ContractError) and error.__cause__ else error
            message = pickle.dumps(self._portable(error))
        words = [_OPERATIONS.index(self.operation), self.root, len(message), *step.note]
        words += [0] * (_NOTE_WORDS - len(step.note))
        rows = self.link.all_gather(np.array(words, np.int64)).tolist()
        reports = [_Report(row[0], row[1], row[2], row[3:]) for row in rows]
        self._require_one_call(reports)
        if any(lengths := [report.error_bytes for report in reports]):
            first = next(filter(None, self.link.all_gather_bytes(message, lengths)))
            raise pickle.loads(first) from cause
        step.notes = [report.note for report in reports]

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, in the group's order. It is a step of its own, for values that are small."""
        with self.step() as step:
            message = pickle.dumps(value)
            step.note = [len(message)]
        return list(map(pickle.loads, self.link.all_gather_bytes(message, [note[0] for note in step.notes])))

    def _require_one_call(self, reports: Sequence[_Report]) -> None:
        if len({(report.operation, report.root) for report in reports}) == 1:
            return
        # A rank that failed before it had a root has a better story to tell.
        calls = {
            rank: report.show_call()
            for rank, report in zip(self.link.ranks, reports, strict=True)
            if not (report.error_bytes and report.root == _NO_ROOT)
        }
        model = next(iter(majority_first(calls)), self.link.rank)
        for rank, call in calls.items():
            if call != calls[model]:
                raise ContractError(
                    f"rank {rank} called {call}, but rank {model} called {calls[model]}",
                    "call",
                    shard=rank,
                    expected=calls[model],
                    found=call,
                    fix="every rank of the group makes the same calls, in the same order",
                )

    def _portable(self, error: Exception) -> ContractError:
        """The error as one that any rank can unpickle, and that names a rank."""
        rank = self.link.rank
        # Even a failure to describe the error must not keep this rank from the meeting.
        with contextlib.suppress(Exception):
            if isinstance(error, Blamed):
                return _plain_copy(error.args[0], error.args[0].shard, "")
            if isinstance(error, ContractError):
                return _plain_copy(error, rank, f"on rank {rank}, ")
        frame = traceback.extract_tb(error.__traceback__)[-1]
        # Unlike str(), this survives an exception whose __str__ fails.
        summary = "".join(traceback.format_exception_only(error)).strip()
        problem = f"{self.operation} failed on rank {rank}, at {frame.filename}:{frame.lineno}"
        return ContractError(problem, "call", shard=rank, found=summary)


def _plain_copy(error: ContractError, rank: int | None, prefix: str) -> ContractError:
    return ContractError(
        f"{prefix}{error.problem}",
        error.kind,
        path=str(error.path),
        shard=rank,
        row=error.row,
        expected=_plain(error.expected),
        found=_plain(error.found),
        fix=str(error.fix) if error.fix else None,
    )


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    is_plain = type(value) in (type(None), bool, int, float, complex, str, bytes, Text, torch.dtype)
    return value if is_plain else Text(show(value))
