"""What the user asked `run` or `watch` for. It travels to other processes as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Settings:
    run: str
    """Tells this run's records from those of others in the same folder."""

    functions: Sequence[str] = ()
    mode: str = "warn"
    out: str | None = None
    mend: bool = False
    save: bool = False
