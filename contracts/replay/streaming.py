"""Move a ring's rows to and from the parts of a checkpoint, one part at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...triton_kernels.sum_tree import Longs
from ..base.errors import ContractError
from ..batch.rules import Rules
from . import checkpoint, declarations, folder, parts, plain
from .priorities import Priorities
from .slots import Piece
from .storage import Addition, Storage, rows_of

# A part is held a few times over on its way, so it is a small share of the buffer, within these sizes.
_PARTS = 256
SMALLEST_PART, _LARGEST_PART = 1 << 18, 1 << 26
_ROWS_MEASURED_AT_ONCE = 4096

Ids = set[tuple[str, str]]
"""Row ids, each with the path of its field."""


def write_shard(parts_in: Path, shard: int, sampler: Priorities, storage: Storage | None) -> dict[str, Any]:
    """Write one ring's parts, and return its entry in the manifest."""
    written, encoder = [], parts.Encoder(sampler.device)
    for number, (start, stop) in enumerate(_spans(storage) if storage else ()):
        assert storage is not None
        data = parts.to_bytes(
            list(map(encoder.encode, storage.batches(start, stop))),
            torch.from_numpy(sampler._masses(start, stop)),
        )
        path = folder.part_path(parts_in, shard, number)
        written.append({"rows": stop - start, **folder.write_part(path, data)})
        del data
    folder.sync(parts_in)
    return {
        **sampler._own_counters(),
        "kinds": storage.kinds() if storage else {},
        "markers": declarations.arguments_of(storage),
        "parts": written,
    }


def _spans(storage: Storage) -> Iterator[tuple[int, int]]:
    """Runs of rows that hold about the same number of bytes."""
    windows = list(itertools.pairwise([*range(0, storage.count, _ROWS_MEASURED_AT_ONCE), storage.count]))
    total = sum(int(storage.row_bytes(*window).sum()) for window in windows)
    budget = min(max(total // _PARTS, SMALLEST_PART), _LARGEST_PART)
    start = passed = 0
    for first, stop in windows:
        ends = passed + storage.row_bytes(first, stop).cumsum()
        for row in np.flatnonzero(np.diff(ends // budget, prepend=passed // budget)).tolist():
            yield start, first + row + 1
            start = first + row + 1
        passed = int(ends[-1])
    if start < storage.count:
        yield start, storage.count


def _note_ids(added: Addition, seen: Ids) -> None:
    for path, row_id in added.storage.ids(added.start, added.rows) if added.storage else ():
        if (path, row_id) in seen:
            problem = f"row id {row_id!r} is in two shards, which this world size would join"
            fix = "load it at the world size that saved it, and put the rank in new ids"
            raise ContractError(problem, "ids", path=path, found=row_id, fix=fix)
        seen.add((path, row_id))


class Saved:
    """A checkpoint whose manifest is sound. Each part is checked as it is read."""

    def __init__(self, path: Path, sampler: Priorities, rules: Rules, *, weights_only: bool) -> None:
        self.path, self.manifest = path.absolute(), folder.read_manifest(path)
        self.shards: list[dict[str, Any]] = self.manifest["shards"]
        settings = self.manifest["settings"]
        checkpoint.require_settings(
            settings | {"capacity": settings["capacity"] * len(self.shards)},
            sampler._settings() | {"capacity": sampler._whole_capacity},
            "settings",
        )
        self._rules, self._weights_only = rules, weights_only
        self._decoder = plain.Decoder(sampler.device, [rules.schema] if rules.schema else [])

    def rehearse(self, pieces: Sequence[Piece]) -> None:
        """Raise whatever `restore` would. The rows pass through a ring that holds one part."""
        sizes = [part["rows"] for piece in pieces for part in self.shards[piece.shard]["parts"]]
        # That ring forgets its ids, and two shards may have had the same one.
        ids: Ids | None = set() if len({piece.shard for piece in pieces}) > 1 else None
        self._store(pieces, max(sizes, default=1), None, ids)

    def restore(self, pieces: Sequence[Piece], sampler: Priorities) -> tuple[Storage | None, Rules]:
        """Lay the pieces end to end in a new storage, and give their masses to an empty sampler."""
        restored = self._store(pieces, sampler.capacity, sampler)
        sampler._tree.rebuild()
        return restored

    def _store(
        self, pieces: Sequence[Piece], capacity: int, sampler: Priorities | None, ids: Ids | None = None
    ) -> tuple[Storage | None, Rules]:
        sources = [self.shards[shard] for shard in sorted({piece.shard for piece in pieces})]
        kinds, markers = (
            {path: each for source in sources for path, each in source[name].items()}
            for name in ("kinds", "markers")
        )
        loader = declarations.Loader(self._rules, capacity, kinds, markers)
        position = 0
        for piece in pieces:
            for batches, masses, first in self._parts_of(piece):
                start, stop = max(piece.start - first, 0), min(piece.stop - first, len(masses))
                if stop - start < len(masses):
                    batches[:] = rows_of(batches, loader.rules_for(batches[0]), start, stop)
                while batches:
                    added = loader.add(batches.pop(0))
                    if ids is not None:
                        _note_ids(added, ids)
                if sampler is not None:
                    sampler._set_masses(position, masses[start:stop])
                position += stop - start
        return loader.finish()

    def _parts_of(self, piece: Piece) -> Iterator[tuple[list[Any], Longs, int]]:
        """The batches, masses and first position of each part that has rows of the piece."""
        first, entries = 0, self.shards[piece.shard]["parts"]
        for number, entry in enumerate(entries):
            if first < piece.stop and piece.start < first + entry["rows"]:
                yield *self._read(piece.shard, number, entry), first
            first += entry["rows"]

    def _read(self, shard: int, number: int, entry: Mapping[str, int]) -> tuple[list[Any], Longs]:
        path = folder.part_path(self.path / self.manifest["parts_in"], shard, number)
        stored, masses = parts.from_bytes(folder.read_part(path, entry), weights_only=self._weights_only)
        return list(map(self._decoder.decode, stored)), masses.numpy()
