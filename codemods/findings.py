"""What a rule returns, and what the user is shown."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from .edits import DropUse, Edit

HAS_A_VALUE = "any(each is not None for each in {})"


class Change(NamedTuple):
    """What a fix does to a batch, so that the code which reads it can be asked."""

    keys: tuple[str, ...]
    """The fields that change. Empty if they have no names here, as in a collator."""
    before: Literal["missing", "none", "empty", "short"]
    """What a batch used to have there. Now it has a list with an entry for each row."""
    column: Sequence[ast.expr] = ()
    """The expressions in the producer that give the new list."""
    batch: Sequence[ast.expr] = ()
    """Those that give the mapping which has it."""
    maker: str = ""
    """The batch's class, if the fields are attributes."""
    adds_none: bool = False
    """Whether a list that had no None may now have some."""
    has_value: str = HAS_A_VALUE
    """Code that asks of the new list what the dropped condition asked. Empty if nothing can."""
    one_row: bool = False
    """Whether the mapping is one row, which gets a plain None in place of a list."""
    has_default: bool = False
    """Whether a row without a value has another entry than None, as with `row.get("images", [])`."""


class Fix(NamedTuple):
    """`risks` say why the edits could break working code. Only a fix on the manual's safe list has none."""

    edits: Sequence[Edit | DropUse]
    risks: Sequence[str] = ()
    change: Change | None = None
    advice: str = ""
    """What it does, if that is not what the hazard advises."""


class Hazard(NamedTuple):
    """One place that a rule objects to. A `# noqa` or a baseline counts on `node` and on each of `also`."""

    node: ast.expr | ast.stmt
    message: str
    advice: str
    """What to do by hand."""
    fix: Fix | None = None
    also: Sequence[ast.expr | ast.stmt] = ()
    moved_to: str = ""
    """The code of the opt-in rule that reports it, if it is not the rule's that found it."""


class Consumer(NamedTuple):
    """A line that could tell a batch after a fix from the batch before it."""

    path: Path
    line: int
    how: str


class Finding(NamedTuple):
    """A hazard, with the verdict on its fix. Lines and columns count from 1; `end_column` is exclusive."""

    path: Path
    line: int
    column: int
    end_column: int
    code: str
    message: str
    advice: str
    function: str
    source_line: str
    spellings: Sequence[str] = ()
    """The code of the hazard's `node` and `also`, by which a baseline knows it."""
    edits: Sequence[Edit | DropUse] = ()
    risks: Sequence[str] = ()
    consumers: Sequence[Consumer] = ()
    fixable: bool = False

    @property
    def fix(self) -> Literal["safe", "unsafe"] | None:
        if not self.fixable:
            return None
        return "unsafe" if self.risks or self.consumers else "safe"
