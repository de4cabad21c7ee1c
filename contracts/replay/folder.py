"""A checkpoint on disk: a manifest, and a subfolder of the parts that it names.

A save fills a new subfolder and then replaces the manifest, which is one step. So the manifest always names
a whole checkpoint, whenever the process or the machine stops.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..base.errors import ContractError
from .checkpoint import check_header

MANIFEST = "batchpact-replay.json"
_FORMAT = "batchpact.replay.checkpoint"
_KEYS = ["parts_in", "settings", "seed", "draws", "stale_updates", "runs", "shards", "checksum"]
_PARTS = re.compile(r"batchpact-replay-[0-9a-f]{16}")
_RESTORE = "copy the checkpoint again, or load an earlier one"
# The subfolders that this process is filling. A signal handler may save in the middle of a save.
_unfinished: set[str] = set()


@contextlib.contextmanager
def saving(folder: Path) -> Iterator[Path]:
    """A new subfolder for the parts of a save. It is removed again unless the block calls `commit`."""
    folder.mkdir(parents=True, exist_ok=True)
    _tidy(folder)
    name = f"batchpact-replay-{secrets.token_hex(8)}"
    try:
        _unfinished.add(name)
        (folder / name).mkdir()
        yield folder / name
    finally:
        _unfinished.discard(name)
        _tidy(folder)


def _tidy(folder: Path) -> None:
    """Remove the parts that the manifest does not name. If it is there but can't be read, keep them all."""
    with contextlib.suppress(ContractError, OSError):
        found = [path for path in folder.iterdir() if _PARTS.fullmatch(path.name)]
        current = read_manifest(folder)["parts_in"] if (folder / MANIFEST).exists() else None
        for path in found:
            if path.name != current and path.name not in _unfinished:
                shutil.rmtree(path, ignore_errors=True)


def part_path(parts: Path, shard: int, number: int) -> Path:
    return parts / f"{shard:05}-{number:05}.safetensors"


def write_part(path: Path, data: bytes) -> dict[str, int]:
    """Returns what the manifest must hold for `read_part`."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": len(data), "crc32": zlib.crc32(data)}


def commit(parts: Path, contents: Mapping[str, Any]) -> None:
    folder = parts.parent
    manifest = {"format": _FORMAT, "version": 1, "parts_in": parts.name, **contents}
    text = json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1) + "\n"
    write_part(staged := parts / MANIFEST, text.encode())
    sync(parts)
    sync(folder)
    staged.replace(folder / MANIFEST)
    sync(folder)


def sync(folder: Path) -> None:
    """Make the names in a folder last. Windows and some network file systems have no way to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _checksum(manifest: Mapping[str, Any]) -> int:
    """Of the contents, so that line ends and spacing don't matter."""
    contents = {key: value for key, value in manifest.items() if key != "checksum"}
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        fix = "give the folder that save wrote; a file from torch.save is for load_state_dict"
        raise ContractError(f"has no {MANIFEST}", "state", path=str(folder), fix=fix) from None
    except (ValueError, RecursionError) as cause:
        raise _damaged(path, f"it is not JSON ({cause})") from None
    check_header(manifest, _FORMAT, [_KEYS], str(path))
    if manifest["checksum"] != _checksum(manifest) or not _PARTS.fullmatch(manifest["parts_in"]):
        raise _damaged(path, "it has changed since it was saved")
    return manifest


def read_part(path: Path, expected: Mapping[str, int]) -> bytes:
    try:
        if (size := path.stat().st_size) != expected["bytes"]:
            raise _damaged(path, f"it has {size} bytes, but had {expected['bytes']}")
        data = path.read_bytes()
    except FileNotFoundError:
        raise ContractError("is missing", "state", path=str(path), fix=_RESTORE) from None
    except OSError as cause:
        if cause.errno is None:  # not the system's: a signal handler has raised TimeoutError, say
            raise
        raise ContractError(f"can't be read: {cause.strerror}", "state", path=str(path)) from cause
    if zlib.crc32(data) != expected["crc32"]:
        raise _damaged(path, "it has changed since it was saved")
    return data


def _damaged(path: Path, how: str) -> ContractError:
    return ContractError(f"is damaged: {how}", "state", path=str(path), fix=_RESTORE)
