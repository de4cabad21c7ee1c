"""The one error type, and the one warning type, of every contract."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch

T = TypeVar("T")

ErrorKind = Literal[
    "absent",
    "argument",
    "call",
    "container",
    "declaration",
    "device",
    "dtype",
    "ids",
    "offsets",
    "other",
    "ragged",
    "rows",
    "shape",
    "shared",
    "state",
    "type",
    "value",
]


class Sentence(NamedTuple):
    """A problem that names shards, kept in parts so that a caller can still turn those into ranks.

    In `template`, `{0}` and `{1}` are the shards, `{both}` is the pair, and other names are `facts`.
    """

    template: str
    shards: tuple[int, ...]
    facts: Mapping[str, object]
    unit: str = "shard"

    def __str__(self) -> str:
        both = f"{self.unit}s {' and '.join(map(str, self.shards))}"
        return self.template.format(*(f"{self.unit} {n}" for n in self.shards), both=both, **self.facts)


class ContractError(ValueError):
    """A batch or an argument breaks its contract.

    ``kind`` says what sort of fault it is, and ``path`` names the field. ``shard`` is the position of the
    shard (or the rank) at fault and ``row`` that of the row, or None. ``expected`` and ``found`` are short
    descriptions or small values, never a whole tensor.
    """

    def __init__(
        self,
        problem: str | Sentence = "",
        kind: ErrorKind = "other",
        *,
        path: str = "",
        shard: int | None = None,
        row: int | None = None,
        expected: object = None,
        found: object = None,
        fix: str | None = None,
    ) -> None:
        # No super().__init__, which torch.compile cannot trace: __new__ has set `args` already.
        self._problem = problem
        self.kind = kind
        self.path = path
        self.shard = shard
        self.row = row
        self.expected = expected
        self.found = found
        self.fix = fix
        # Further faults that the same check found, for warn mode.
        self._others: list[ContractError] = []
        if not torch.compiler.is_compiling():
            self.args = (self.problem,)

    @property
    def problem(self) -> str:
        return str(self._problem)

    @problem.setter
    def problem(self, problem: str | Sentence) -> None:
        self._problem = problem

    def _name_ranks(self, ranks: Sequence[int]) -> list[int]:
        """Replace each position in a list of shards by that shard's rank. Returns the ranks that it names."""
        named = []
        if isinstance(self._problem, Sentence):
            named = [ranks[shard] for shard in self._problem.shards]
            self._problem = self._problem._replace(shards=tuple(named), unit="rank")
        if self.shard is not None and 0 <= self.shard < len(ranks):
            self.shard = ranks[self.shard]
            if self.shard not in named:
                self.problem = f"on rank {self.shard}, {self.problem}"
        return named

    def __str__(self) -> str:
        details = {"shard": self.shard, "expected": self.expected, "found": self.found, "fix": self.fix}
        lines = [f"{self.path}: {self.problem}" if self.path else self.problem]
        lines += [f"  {label + ':':<9} {value}" for label, value in details.items() if value is not None]
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problem,), self.__dict__ | {"_others": []}


class ContractWarning(UserWarning):
    """A violation found by a checker in warn mode."""


# Trainers catch running out of memory by its type, and retry.
PASSED_ON = (ContractError, MemoryError, torch.OutOfMemoryError)


def call_theirs(name: str, kind: ErrorKind, path: str, function: Callable[..., T], *arguments: Any) -> T:
    """Call the user's code, and word its failure as a ContractError."""
    try:
        return function(*arguments)
    except PASSED_ON:
        raise
    except Exception as cause:
        summary = "".join(traceback.format_exception_only(cause)).strip()
        raise ContractError(f"{name} failed", kind, path=path, found=summary) from cause


def not_local(use: str, path: str) -> ContractError:
    fix = "use .full_tensor(), or .to_local() for this rank's share"
    return ContractError(f"is a DTensor, which cannot {use}", "type", path=path, found="DTensor", fix=fix)


def check_all(check: Callable[[T], object], items: Iterable[T]) -> None:
    """Check every item, and raise the first fault with the others attached."""
    found: list[ContractError] = []
    for item in items:
        try:
            check(item)
        except ContractError as error:
            found += faults_of(error)
            error._others = []
    if found:
        found[0]._others = found[1:]
        raise found[0]


def faults_of(error: ContractError) -> list[ContractError]:
    return [error, *error._others]
