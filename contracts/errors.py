"""The one error type, and the one warning type, of every contract."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


class ContractError(ValueError):
    """A batch or an argument breaks its contract.

    ``path`` names the field, and ``shard`` is the position of the shard (or the rank) at fault, or None.
    ``expected`` and ``found`` are short descriptions or small values, never a whole tensor.
    """

    def __init__(
        self,
        problem: str = "",
        *,
        path: str = "",
        shard: int | None = None,
        expected: object = None,
        found: object = None,
        fix: str | None = None,
    ) -> None:
        # No super().__init__, which torch.compile cannot trace: __new__ has set `args` already.
        self.problem = problem
        self.path = path
        self.shard = shard
        self.expected = expected
        self.found = found
        self.fix = fix
        # Further faults that the same check found, for warn mode.
        self._others: list[ContractError] = []

    def __str__(self) -> str:
        details = {"shard": self.shard, "expected": self.expected, "found": self.found, "fix": self.fix}
        lines = [f"{self.path}: {self.problem}" if self.path else self.problem]
        lines += [f"  {label + ':':<9} {value}" for label, value in details.items() if value is not None]
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problem,), self.__dict__ | {"_others": []}


class ContractWarning(UserWarning):
    """A violation found by a checker in warn mode."""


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
