"""Find and vet the files in a folder of prioritized replay dumps."""

from __future__ import annotations

import json
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUFFERS = ("prng", "indices", "tree")

_NAME = re.compile(rf"step_([0-9]+)_({'|'.join(BUFFERS)})\.bin")
_FORMAT = "batchpact.replay.dump"
_VERSION = 1
_STRUCT_CODES = {"u32": "I", "f32": "f", "i64": "q"}


class DumpError(Exception):
    """A dump is missing or malformed."""


@dataclass(frozen=True)
class Layout:
    """How to read a run's files. The defaults are those of a CUDA trainer, which writes no manifest."""

    types: tuple[str, ...] = ("u32", "u32", "f32")
    root: int = 1
    first_leaf: int | None = None
    nodes: int | None = None

    def __str__(self) -> str:
        if self.nodes is None:
            return "no manifest (a binary tree of f32)"
        return f"a manifest for {self.nodes} nodes of {self.types[-1]}, with leaves from {self.first_leaf}"


@dataclass(frozen=True)
class Buffer:
    path: Path
    code: str  # as in the struct module
    entries: int

    @property
    def width(self) -> int:
        return struct.calcsize(f"<{self.code}")


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _read_manifest(path: Path) -> tuple[Layout, dict[str, Any]]:
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        return Layout(), {}
    except (ValueError, RecursionError) as error:
        raise DumpError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        return Layout(), {}  # the trainer's own file of that name
    if not _is_count(version := manifest.get("version")):
        raise DumpError(f"{path} is damaged: its version is {version!r}, not a whole number")
    if version != _VERSION:
        raise DumpError(f"{path} has version {version}, and this batchpact reads {_VERSION}: upgrade it")
    try:
        types = tuple(manifest["types"][name] for name in BUFFERS)
        root, *_, first_leaf = manifest["tree"]["level_starts"]
        nodes, settings = manifest["tree"]["nodes"], dict(manifest["settings"])
        known_types = manifest["byte_order"] == "little" and set(types) <= set(_STRUCT_CODES)
    except KeyError as error:
        raise DumpError(f"{path} is damaged: it lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise DumpError(f"{path} is damaged: {error}") from None
    if not known_types:
        raise DumpError(f"{path} is damaged: types must be little-endian {', '.join(_STRUCT_CODES)}")
    if not (all(map(_is_count, (root, first_leaf, nodes))) and root < first_leaf < nodes):
        raise DumpError(f"{path} is damaged: its levels don't fit a tree of {nodes!r} nodes")
    return Layout(types, root, first_leaf, nodes), settings


class Run:
    """One folder of dumps."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise DumpError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
        self.folder = folder
        self.layout, self.settings = _read_manifest(folder / "manifest.json")
        self._names: dict[tuple[int, str], list[str]] = {}
        for path in folder.iterdir():
            if match := _NAME.fullmatch(path.name):
                self._names.setdefault((int(match[1]), match[2]), []).append(path.name)
        self.steps = {step for step, _ in self._names}
        if not self.steps:
            raise DumpError(f"{folder} holds no steps: no file is named like step_0_tree.bin")

    def buffer(self, step: int, name: str) -> Buffer:
        names = sorted(self._names.get((step, name), []))
        if len(names) > 1:
            raise DumpError(f"{self.folder} holds step {step} twice: {' and '.join(names)}")
        if not names:
            raise DumpError(f"{self.folder / f'step_{step}_{name}.bin'} is missing")
        path = self.folder / names[0]
        if not path.is_file():
            raise DumpError(f"{path} is not a file")
        kind = self.layout.types[BUFFERS.index(name)]
        size = path.stat().st_size
        entries, spare = divmod(size, struct.calcsize(f"<{_STRUCT_CODES[kind]}"))
        if spare:
            raise DumpError(f"{path} has {size} bytes, which is not a whole number of {kind} entries")
        # Our sampler has no indices to dump before its first draw.
        if not entries and not (name == "indices" and self.layout.nodes):
            raise DumpError(f"{path} is empty")
        if name == "tree" and self.layout.nodes is None and entries % 2:
            raise DumpError(f"{path} has {entries} entries, which is not twice a capacity")
        if name == "tree" and self.layout.nodes not in (None, entries):
            raise DumpError(f"{path} has {entries} entries, but the manifest gives {self.layout.nodes}")
        return Buffer(path, _STRUCT_CODES[kind], entries)
