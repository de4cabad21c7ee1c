"""Write the files that `batchpact compare-per` reads."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...triton_kernels.sum_tree import FAN_OUT, SumTree, Vector, on_host
from ..base.errors import ContractError

_TYPES = {"prng": "u32", "indices": "u32", "tree": "i64"}


def _manifest(tree: SumTree, settings: Mapping[str, float]) -> dict[str, Any]:
    return {
        "format": "batchpact.replay.dump",
        "version": 1,
        "byte_order": "little",
        "types": _TYPES,
        "prng": {"generator": "philox4x32-10", "words": ["seed low", "seed high", "draws low", "draws high"]},
        "tree": {"fan_out": FAN_OUT, "level_starts": tree.level_starts, "nodes": len(tree.nodes)},
        "settings": dict(settings),
    }


def _replace(folder: Path, contents: Mapping[str, bytes | memoryview]) -> None:
    """Write every file in full before any takes its name, so that a full disk leaves no half of a step."""
    partial = {name: folder / f".{name}.{os.getpid()}.partial" for name in contents}
    try:
        for name, content in contents.items():
            partial[name].write_bytes(content)
        for name, path in partial.items():
            path.replace(folder / name)
    finally:
        for path in partial.values():
            path.unlink(missing_ok=True)


def write_step(
    folder: Path,
    step: int,
    tree: SumTree,
    settings: Mapping[str, float],
    seed: int,
    draws: int,
    indices: Vector,
) -> None:
    manifest = (json.dumps(_manifest(tree, settings), indent=1) + "\n").encode()
    folder.mkdir(parents=True, exist_ok=True)
    contents: dict[str, bytes | memoryview] = {}
    if (path := folder / "manifest.json").exists():
        is_ours = path.read_bytes().split() == manifest.split()
    else:
        is_ours = not any(folder.glob("step_*_*.bin"))
        contents[path.name] = manifest
    if not is_ours:
        raise ContractError(
            "holds the dumps of a sampler with other settings, or of another program",
            "argument",
            path=str(folder),
            fix="dump each run to a folder of its own",
        )
    contents[f"step_{step}_prng.bin"] = np.array([seed, draws], dtype="<u8").data
    contents[f"step_{step}_indices.bin"] = on_host(indices).astype("<u4").data
    contents[f"step_{step}_tree.bin"] = tree.nodes.numpy(force=True).astype("<i8", copy=False).data
    _replace(folder, contents)
