"""Each module or package named for a code defines one `RULE`; nothing else needs to know of it."""

from __future__ import annotations

import importlib
from pathlib import Path

from .rule import Rule

_NAMES = sorted(path.stem for path in Path(__file__).parent.glob("bp[0-9]*"))

RULES: dict[str, Rule] = {name.upper(): importlib.import_module(f".{name}", __name__).RULE for name in _NAMES}
