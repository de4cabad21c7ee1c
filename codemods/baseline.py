"""Findings that a project has accepted for now. They are known by their code, not by their line number."""

from __future__ import annotations

import ast
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from .files import write_atomically
from .findings import Finding, Hazard
from .project.settings import ConfigError
from .rules import RULES
from .source import Source

VERSION = 1
_MAX_BYTES = 64 * 2**20
_FIELDS = ("path", "code", "function", "source")
# Version 1 was defined when these findings were BP202's.
_STORED_AS = {"BP203": "BP202"}
_Key = tuple[str, ...]


def spellings(source: Source, hazard: Hazard) -> list[str]:
    """How a baseline knows a hazard. The first text is stored, and the others match older entries."""
    spans = map(source.first_line, (hazard.node, *hazard.also))
    pieces = (source.lines[line - 1][start:end].partition("  #")[0] for line, start, end in spans)
    first, *others = (" ".join(piece.split()) for piece in pieces)
    node = hazard.node
    header = (
        f"if {ast.unparse(node.test)}:" if isinstance(node, ast.If) else ast.unparse(node).partition("\n")[0]
    )
    # The first line serves unless it has a comment, or is only the beginning of what was wrapped.
    is_whole = _bare(first) == _bare(header)
    return [first if is_whole else header, first, *others]


def _bare(code: str) -> str:
    """Without what a formatter changes."""
    return re.sub(r"""^el(?=if\b)|[\s(),:'"]""", "", code)


def _unformatted(key: _Key) -> _Key:
    return *key[:-1], _bare(key[-1])


class Baseline:
    """Paths are kept relative to the baseline file, so it works from any folder and in any checkout."""

    def __init__(self, path: Path, *, must_exist: bool = True) -> None:
        self.path = Path(os.path.abspath(path))
        self.counts: Counter[_Key] = self._load(path) if must_exist or os.path.lexists(path) else Counter()
        self._unformatted = Counter(map(_unformatted, self.counts.elements()))

    @staticmethod
    def _load(path: Path) -> Counter[_Key]:
        try:
            with path.open("rb") as file:
                data = file.read(_MAX_BYTES + 1)
            if len(data) > _MAX_BYTES:
                raise ConfigError(f"{path} is larger than a baseline's limit of {_MAX_BYTES // 2**20} MiB")
            stored = json.loads(data)
            if stored["version"] != VERSION:
                raise ConfigError(
                    f"{path} is a baseline of version {stored['version']!r}; this reads version {VERSION}"
                )
            return Counter(tuple(str(each[field]) for field in _FIELDS) for each in stored["findings"])
        except FileNotFoundError:
            raise ConfigError(f"there is no baseline at {path}; make one with --update-baseline") from None
        except OSError as error:
            raise ConfigError(f"{path} can't be read: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ConfigError(
                f"{path} is not a batchpact baseline ({type(error).__name__}: {error})"
            ) from None

    def _relative(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.path.parent)).as_posix()

    def _key(self, finding: Finding) -> _Key:
        code = _STORED_AS.get(finding.code, finding.code)
        return self._relative(finding.path), code, finding.function, finding.spellings[0]

    def _other_keys(self, finding: Finding) -> list[_Key]:
        """An earlier release may have reported the same fault under another code, or at a related line."""
        codes = (finding.code, *RULES[finding.code].formerly)
        path = self._relative(finding.path)
        return [(path, code, finding.function, each) for code in codes for each in finding.spellings]

    def new(self, findings: Iterable[Finding]) -> list[Finding]:
        """Those that it does not hold. Each entry excuses one finding, so a second copy of a fault is new."""
        used: Counter[_Key] = Counter()

        def excused(keys: list[_Key]) -> bool:
            free = [key for key in map(_unformatted, keys) if used[key] < self._unformatted[key]][:1]
            used.update(free)
            return bool(free)

        inexact = [finding for finding in findings if not excused([self._key(finding)])]
        return [finding for finding in inexact if not excused(self._other_keys(finding))]

    def update(self, skipped: Mapping[Path, Collection[str]], findings: Iterable[Finding]) -> None:
        """Replace the entries of the files checked, and keep those of other files that still exist.

        `skipped` has each file that was checked, with the rules that this run left out. Their entries stay.
        """
        codes = {self._relative(p): {_STORED_AS.get(c, c) for c in own} for p, own in skipped.items()}
        kept = (key for key in self.counts.elements() if key[0] not in codes or key[1] in codes[key[0]])
        existing = Counter(key for key in kept if os.path.exists(self.path.parent / key[0]))
        # Two rules share a stored code, so a kept entry may be one of the findings.
        keys = (existing | Counter(map(self._key, findings))).elements()
        entries = [dict(zip(_FIELDS, key, strict=True)) for key in sorted(keys)]
        document = json.dumps({"version": VERSION, "findings": entries}, indent=2)
        write_atomically(self.path, document.encode() + b"\n")
