"""What a rule is."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..analysis.scope import Scope
from ..findings import Hazard


class Example(NamedTuple):
    """Code that a rule reports, with the result of `fix --unsafe-fixes` if there is a fix."""

    title: str
    before: str
    after: str | None = None
    safe: bool = False


class Rule(NamedTuple):
    code: str
    name: str
    summary: str
    explanation: str
    failing: Sequence[Example]
    passing: Sequence[Example]
    find: Callable[[Scope], Iterable[Hazard]] = lambda scope: ()
    default: bool = True
    """Whether it runs when no rules are selected."""
    formerly: tuple[str, ...] = ()
    """The codes that release 0.1.0 gave its findings. Their `noqa` and baseline entries cover it.

    These rules run whenever it does, since they may find hazards that are `moved_to` it.
    """
