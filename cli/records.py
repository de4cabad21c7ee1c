"""Read the records that the processes of a run have written, and merge them."""

from __future__ import annotations

import collections
import dataclasses
import json
from pathlib import Path
from typing import Any

FORMAT = "batchpact run"
VERSION = 1
SUFFIX = ".batchpact.jsonl"
_MAX_BYTES = 256 << 20

_FINDING = {
    **dict.fromkeys(("function", "argument", "path", "problem", "topic", "origin"), (str,)),
    **dict.fromkeys(("count", "first_call", "last_call"), (int,)),
    "rank": (int, type(None)),
    "saved": (str, type(None)),
}
# The keys that each kind of line must have, and their types.
_KINDS: dict[str, dict[str, tuple[type, ...]]] = {
    "status": {"function": (str,), "status": (str,)},
    "calls": {"function": (str,), "calls": (int,), "checked": (int,)},
    "too_frequent": {"function": (str,)},
    "definition": dict.fromkeys(("function", "file", "qualname"), (str,)),
    "sample": {"function": (str,), "argument": (str,), "container": (str,), "fields": (list,)},
    **dict.fromkeys(("violation", "mended", "failure"), _FINDING),
}
NOT_IMPORTED = "its module was never imported"
_NOT_CALLED = "never called"


class RecordError(ValueError):
    """A folder or a file is no record that this version can read."""


@dataclasses.dataclass
class Run:
    """All the records of a folder. `damaged` says what could not be read."""

    folder: Path
    runs: set[str] = dataclasses.field(default_factory=set)
    damaged: list[str] = dataclasses.field(default_factory=list)
    # By kind. Each line also has "process", the number of its file.
    lines: dict[str, list[dict[str, Any]]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )

    def total(self, counter: str) -> dict[str, int]:
        """For each function, its "calls", or how many processes have "checked" something of it."""
        counts = dict.fromkeys(self._statuses(), 0)
        for line in self.lines["calls"]:
            counts[line["function"]] = counts.get(line["function"], 0) + line[counter]
        return counts

    def not_watched(self) -> dict[str, str]:
        """Each function of which nothing was checked, and why."""
        calls, statuses = self.total("calls"), self._statuses()
        return {
            name: "called, but with no batch to check" if calls[name] else statuses.get(name, _NOT_CALLED)
            for name, checks in self.total("checked").items()
            if not checks
        }

    def _statuses(self) -> dict[str, str]:
        """Of each process's last word on a function, the one that came nearest to watching it."""
        last = {(line["process"], line["function"]): line["status"] for line in self.lines["status"]}
        best: dict[str, str] = {}
        for (_, name), status in last.items():
            if best.get(name, NOT_IMPORTED) == NOT_IMPORTED or status == _NOT_CALLED:
                best[name] = status
        return best

    def merged(self, kind: str) -> list[dict[str, Any]]:
        """One entry for each fault, in the words of the process that met it at the earliest call."""
        groups = collections.defaultdict(list)
        for line in sorted(self.lines[kind], key=lambda line: (line["first_call"], line["rank"] or 0)):
            groups[line["function"], line["argument"], line["origin"], line["topic"]].append(line)
        return [self._entry(lines) for lines in groups.values()]

    def _entry(self, lines: list[dict[str, Any]]) -> dict[str, Any]:
        first = lines[0]
        saved = next((line["saved"] for line in lines if line["saved"]), None)
        return {
            **{
                key: first.get(key)
                for key in ("function", "argument", "path", "problem", "shard", "row", "expected", "found")
            },
            "count": sum(line["count"] for line in lines),
            "first_call": first["first_call"],
            "last_call": max(line["last_call"] for line in lines),
            "rank": first["rank"],
            "ranks": sorted({line["rank"] for line in lines} - {None}),
            "processes": len({line["process"] for line in lines}),
            "origin": first["origin"],
            "saved": saved and str(self.folder / saved),
        }


def read_run(folder: Path, only_run: str | None = None) -> Run:
    """Read every record in a folder, or just those of one run."""
    try:
        files = sorted(path for path in folder.iterdir() if path.name.endswith(SUFFIX))
    except OSError as error:
        raise RecordError(f"{folder}: {error.strerror}") from None
    if not files:
        inner = max((path.parent for path in folder.glob(f"*/*{SUFFIX}")), default=None)
        cause = f"name one of those in it, such as {inner}" if inner else f"it has no *{SUFFIX} file"
        raise RecordError(f"{folder} is no folder that `batchpact run` wrote: {cause}")
    run = Run(folder)
    for process, path in enumerate(files):
        try:
            _read_record(path, run, process, only_run)
        except (RecordError, OSError) as error:
            run.damaged.append(f"{path}: {getattr(error, 'strerror', error)}")
    return run


def _read_record(path: Path, run: Run, process: int, only_run: str | None) -> None:
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        raise RecordError(f"is no record: it is not a file of at most {_MAX_BYTES >> 20} MiB")
    lines = [(number, line) for number, line in enumerate(path.read_bytes().splitlines(), 1) if line.strip()]
    header = _parsed(*lines[0]) if lines else {}
    if header.get("format") != FORMAT or not isinstance(header.get("run"), str):
        raise RecordError("is no record of `batchpact run`" if lines else "is empty")
    if only_run not in (None, header["run"]):
        return
    if header.get("version") != VERSION:
        raise RecordError(
            f"has version {header.get('version')!r}, but this batchpact reads {VERSION}; upgrade it"
        )
    run.runs.add(header["run"])
    for number, text in lines[1:]:
        line = _parsed(number, text)
        keys = _KINDS.get(str(line.get("kind")))
        if keys is None or not all(type(line.get(key, ...)) in types for key, types in keys.items()):
            raise RecordError(f"line {number} is damaged: it is not an entry of a record")
        run.lines[line["kind"]].append(line | {"process": process})


def _parsed(number: int, text: bytes) -> dict[str, Any]:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        line = None
    if not isinstance(line, dict):
        raise RecordError(f"line {number} is damaged: it is not a JSON object")
    return line


def printable(text: str) -> str:
    """The text, with each control character written as its escape. Names in a record come from the data."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
