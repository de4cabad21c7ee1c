"""What a rule returns, and what the user is shown."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from .edits import Edit

Before = Literal["missing", "none", "short"]


class Change(NamedTuple):
    """What a fix does to a batch, so that code which could notice it can be looked for.

    `before` is what used to be at `keys` and `after` what is there now. No keys means any key.
    `value` is the new value, if it passes through a variable on its way into the batch.
    `mended` are the reads of the batch that the fix takes care of, or that come before it.
    """

    batch: ast.expr
    keys: tuple[str, ...]
    before: Before
    after: Literal["none", "rows"]
    value: ast.expr | None = None
    mended: tuple[ast.expr, ...] = ()


class Fix(NamedTuple):
    """`risks` are the reasons, evident on the spot, why the edits could break working code.

    It `lengthens` a column if that gets a None for each row that it used to skip.
    """

    edits: Sequence[Edit]
    risks: Sequence[str] = ()
    changes: Sequence[Change] = ()
    lengthens: bool = False


class Hazard(NamedTuple):
    """One place that a rule objects to. A `# noqa` counts on `node` and on each of `also`."""

    node: ast.expr | ast.stmt
    message: str
    advice: str
    fix: Fix | None = None
    also: Sequence[ast.expr | ast.stmt] = ()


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
    edits: Sequence[Edit] = ()
    risks: Sequence[str] = ()
    consumers: Sequence[Consumer] = ()
    fixable: bool = False

    @property
    def fix(self) -> Literal["safe", "unsafe"] | None:
        if not self.fixable:
            return None
        return "unsafe" if self.risks or self.consumers else "safe"
