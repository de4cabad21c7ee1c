"""Write one process's record: a file of JSON lines, which docs/watching.md describes and `report` reads.

Each fact is written as it becomes known, and its counters are then overwritten in place. So the file is whole
whenever the process dies, and grows with the number of distinct facts, not with the number of calls.
"""

from __future__ import annotations

import json
import os
import re
import socket
import sys
from io import FileIO
from pathlib import Path
from typing import Any

from .settings import Settings

VERSION = 1
SUFFIX = ".batchpact.jsonl"


class Line:
    """A fact and its counters. `position` is where it starts in the file."""

    def __init__(self, facts: dict[str, Any], counters: dict[str, int]) -> None:
        self.facts = facts
        self.counters = counters
        self.position: int | None = None

    def start(self) -> bytes:
        """The part that changes. Its width is fixed."""
        return ("{" + "".join([f'"{name}": {count:15d}, ' for name, count in self.counters.items()])).encode()


class Record:
    """The file of this process. With no folder, nothing is written. The caller holds a lock."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        host = re.sub(r"[^\w.-]", "_", socket.gethostname())[:64]
        self.name = f"{host}-{os.getpid()}-{os.urandom(4).hex()}"
        self._file: FileIO | None = None
        self._is_writing = settings.out is not None

    def append(self, facts: dict[str, Any], **counters: int) -> Line:
        line = Line(facts, counters)
        line.position = self._write(line.start() + json.dumps(facts)[1:].encode() + b"\n")
        return line

    def update(self, line: Line) -> None:
        if line.position is not None:
            self._write(line.start(), line.position)

    def close(self) -> None:
        self._is_writing = False
        if self._file is not None:
            self._file.close()

    def _write(self, data: bytes, position: int | None = None) -> int | None:
        """Write at `position`, or at the end. Returns where, or None if there is no file to write to."""
        if not self._is_writing:
            return None
        try:
            file = self._file or self._create()
            position = file.seek(0, os.SEEK_END) if position is None else file.seek(position)
            if file.write(data) != len(data):
                raise OSError("the disk is full")
        except OSError as error:
            self.close()
            print(
                f"batchpact: process {os.getpid()} can no longer write its record: {error}", file=sys.stderr
            )
            return None
        return position

    def _create(self) -> FileIO:
        folder = Path(self.settings.out or "")
        folder.mkdir(parents=True, exist_ok=True)
        self._file = FileIO(folder / f"{self.name}{SUFFIX}", "x")
        header = {"format": "batchpact run", "version": VERSION, "run": self.settings.run}
        self._file.write(json.dumps(header).encode() + b"\n")
        return self._file
