"""Replace a file so that a reader sees the old bytes or the new, never a part."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Keep the file's mode and, if allowed, its owner. A link stays a link; a read-only file raises."""
    path = Path(os.path.realpath(path))
    old = path.stat() if path.exists() else None
    if old and not (old.st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, "the file is read-only", str(path))
    temporary = path.with_name(f".batchpact-{os.urandom(6).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            if old:
                with contextlib.suppress(OSError, AttributeError):
                    os.chown(temporary, old.st_uid, old.st_gid)
                temporary.chmod(stat.S_IMODE(old.st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
