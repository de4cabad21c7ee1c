"""Findings that a project has accepted for now. They are known by their code, not by their line number."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from .files import write_atomically
from .findings import Finding
from .project import ConfigError

VERSION = 1
_FIELDS = ("path", "code", "function", "source")
_Key = tuple[str, ...]


class Baseline:
    """Paths are kept relative to the baseline file, so it works from any folder and in any checkout."""

    def __init__(self, path: Path, *, must_exist: bool = True) -> None:
        self.path = Path(os.path.abspath(path))
        self.counts: Counter[_Key] = self._load(path) if must_exist or path.exists() else Counter()

    @staticmethod
    def _load(path: Path) -> Counter[_Key]:
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] != VERSION:
                raise ConfigError(
                    f"{path} is a baseline of version {stored['version']}; this reads version {VERSION}"
                )
            return Counter(tuple(str(each[field]) for field in _FIELDS) for each in stored["findings"])
        except FileNotFoundError:
            raise ConfigError(f"there is no baseline at {path}; make one with --update-baseline") from None
        except OSError as error:
            raise ConfigError(f"{path} can't be read: {error.strerror}") from None
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(
                f"{path} is not a batchpact baseline ({type(error).__name__}: {error})"
            ) from None

    def _relative(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.path.parent)).as_posix()

    def _key(self, finding: Finding) -> _Key:
        code = finding.source_line[finding.column - 1 : finding.end_column - 1].partition("  #")[0]
        return self._relative(finding.path), finding.code, finding.function, " ".join(code.split())

    def new(self, findings: Iterable[Finding]) -> list[Finding]:
        """Those that it does not hold. Each entry excuses one finding, so a second copy of a fault is new."""
        left = self.counts.copy()
        fresh = []
        for finding in findings:
            left[self._key(finding)] -= 1
            if left[self._key(finding)] < 0:
                fresh.append(finding)
        return fresh

    def update(self, checked: Collection[Path], findings: Iterable[Finding]) -> None:
        """Replace the entries of the files checked, and keep those of other files that still exist."""
        replaced = set(map(self._relative, checked))
        kept = (key for key in self.counts.elements() if key[0] not in replaced)
        keys = [key for key in kept if (self.path.parent / key[0]).exists()] + list(map(self._key, findings))
        entries = [dict(zip(_FIELDS, key, strict=True)) for key in sorted(keys)]
        document = json.dumps({"version": VERSION, "findings": entries}, indent=2)
        write_atomically(self.path, document.encode() + b"\n")
