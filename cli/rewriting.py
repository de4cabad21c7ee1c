"""What `fix` and `annotate` share: replacing a source file, or giving the change as a patch."""

from __future__ import annotations

import difflib
import os
import re
from pathlib import Path

from ..codemods.files import write_atomically
from ..codemods.source import SourceError, read
from . import reports


def write(path: Path, old: bytes, new: bytes) -> None:
    if read(path) != old:
        raise SourceError("changed during the run, so it is left as it is")
    try:
        write_atomically(path, new)
    except OSError as error:
        raise SourceError(f"can't be written: {error.strerror}") from None


def patch(path: Path, old: bytes, new: bytes) -> bytes:
    """A unified diff that `git apply` and `patch -p1` accept."""
    real = path.resolve()  # neither writes through a link
    name = os.fsencode(
        Path(reports.shown(real if real.is_relative_to(Path.cwd()) else path)).as_posix()
    ).lstrip(b"/")
    before, after = (re.findall(rb"[^\n]*\n|[^\n]+", data) for data in (old, new))
    lines = difflib.diff_bytes(
        difflib.unified_diff, before, after, _quoted(b"a/" + name), _quoted(b"b/" + name)
    )
    return b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines
    )


def _quoted(name: bytes) -> bytes:
    """A file's name as git writes it in a patch."""
    if os.fsdecode(name).isprintable() and not re.search(rb'["\\]', name):
        return name + b"\t" * (b" " in name)
    return b'"%s"' % re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % ord(found[0]), name)
