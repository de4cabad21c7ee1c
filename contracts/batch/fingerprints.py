"""A hash of each row of each field: enough to tell later, or elsewhere, whether the rows only moved."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...triton_kernels.hashes import Hashes
from ..base.eager import eager
from ..base.errors import ContractError, Sentence, faults_of
from ..base.offsets import prefetch
from ..columns.column import Column
from ..columns.groups import GroupsColumn
from ..columns.outlined import holds_no_rows
from ..columns.row_ids import RowIdsColumn
from ..columns.undeclared import UndeclaredColumn
from ..containers.container import short_key
from ..values import join_path
from ..values.hashing import Hashed, Hasher
from .node import Node, open_root
from .rules import FieldMarkers, Rules
from .signature import Signature
from .tree import as_shard_list, check_each, device_offsets

# How many times in a row an id may have been repeated between the two sides of a check.
_MAX_STEMS = 4


class FieldHashes(NamedTuple):
    """One field's rows. `forms` say what its values were, and `path` is what errors call it."""

    path: str
    forms: tuple[str, ...]
    hashes: Hashes
    is_id: bool = False
    # A fresh number, unlike a fresh string, does not tell which group it repeats.
    is_numbered_group: bool = False
    # For ids that may be the fresh ones of repeats: the hashes of those they would stem from, nearest first.
    stems: tuple[Hashes, ...] = ()


class Track(NamedTuple):
    """The fields that have the same rows, by name, and the row count of each shard."""

    sizes: tuple[int, ...]
    fields: dict[str, FieldHashes]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fingerprint:
    """What `fingerprint` returns: 8 bytes for each row of each per-row field. Picklable.

    It is a message between processes of one version of batchpact, not a format to store.
    """

    rows: int
    # The batch itself is the track with no name.
    _tracks: dict[str, Track]
    _is_sharded: bool = False

    def __repr__(self) -> str:
        paths = [field.path for track in self._tracks.values() for field in track.fields.values()]
        return f"Fingerprint({self.rows} rows; {', '.join(paths)})"

    def __eq__(self, other: object) -> bool:
        """Whether both have the same fields, with the same rows in the same order."""
        return isinstance(other, Fingerprint) and self._contents() == other._contents()

    def __hash__(self) -> int:
        return hash(self.rows)

    def _contents(self) -> tuple[int, dict[str, bytes]]:
        fields = (item for track in self._tracks.values() for item in track.fields.items())
        return self.rows, {name: field.hashes.tobytes() for name, field in fields}


@eager
def fingerprint(batch: Any, *, schema: type | None = None, fields: FieldMarkers | None = None) -> Fingerprint:
    """Hash each row of a batch, or of a list of shards, for `check_moved`. It keeps nothing of them alive."""
    return fingerprints([batch], Rules(schema, fields, ids_may_repeat=True))[0]


def fingerprints(sides: Sequence[Any], rules: Rules) -> list[Fingerprint]:
    """One for each batch, list of shards or Fingerprint, with one wait for all their hashes."""
    opened, hasher = [list(_opened(side, rules)) for side in sides], Hasher()
    nodes = [node for parts in opened for part, _ in parts if isinstance(part, Node) for node in part.nodes()]
    with prefetch(device_offsets(nodes)):
        queued = [[_queue(part, blame, hasher) for part, blame in parts] for parts in opened]
    hasher.run()
    return [
        _joined(
            [part if isinstance(part, Fingerprint) else _finished(part) for part in parts],
            isinstance(side, list),
        )
        for side, parts in zip(sides, queued, strict=True)
    ]


class _Queued(NamedTuple):
    """A field whose hashes are under way: for each shard with rows, its own, then those of its stems."""

    column: Column
    shards: list[list[Hashed]]
    is_numbered_group: bool


_QueuedTracks = dict[str, tuple[Sequence[int], dict[str, _Queued]]]


_Blame = Callable[[], contextlib.AbstractContextManager[None]]


def _opened(side: Any, rules: Rules) -> Iterator[tuple[Fingerprint | Node, _Blame]]:
    """The shards of one side: together if all are batches, so that fills apply. Each with how to blame it."""
    shards = as_shard_list(side) if isinstance(side, list) else [side]
    if any(isinstance(shard, Signature) for shard in shards):
        holds_no_rows()
    if isinstance(side, list) and not any(isinstance(shard, Fingerprint) for shard in shards):
        yield open_root(shards, rules), contextlib.nullcontext
        return
    for number, shard in enumerate(shards):
        blame = functools.partial(_blaming, number if isinstance(side, list) else None)
        with blame():
            part = shard if isinstance(shard, Fingerprint) else open_root([shard], rules)
        yield part, blame


@contextlib.contextmanager
def _blaming(shard: int | None) -> Iterator[None]:
    try:
        yield
    except ContractError as error:
        for fault in faults_of(error):
            fault.shard = shard
        raise


def _queue(part: Fingerprint | Node, blame: _Blame, hasher: Hasher) -> Fingerprint | _QueuedTracks:
    with blame():
        return part if isinstance(part, Fingerprint) else _queue_tracks(part, hasher)


def _queue_tracks(root: Node, hasher: Hasher) -> _QueuedTracks:
    # Rows that break a value rule may move as well as any.
    check_each(root, values=False)
    tracks: _QueuedTracks = {"": (root.rows, {})}
    for track, name, node, column in _named_columns(root, "", ""):
        _, fields = tracks.setdefault(track, (node.rows, {}))
        if isinstance(column, UndeclaredColumn):
            column.compare(node)  # it refuses an object that may hold rows
        elif column.per_row and any(node.rows) and (queued := _queue_field(node, column, hasher)):
            fields[column.path if name in fields else name] = queued
    return tracks


def _named_columns(node: Node, track: str, parent: str) -> Iterator[tuple[str, str, Node, Column]]:
    """The live columns with their track and name. A name has no section, and so fits any container."""
    for part in node.recipe.parts:
        name = join_path(parent, short_key(part.field.key))
        if inner := node.nested.get(part.index):
            yield from _named_columns(inner, name if node.recipe.holds_tracks else track, name)
        elif node.live[part.index]:
            yield track, name, node, part


def _queue_field(node: Node, column: Any, hasher: Hasher) -> _Queued | None:
    if column.lacking(node):
        column.compare(node)  # it fills the gaps, or says which shard lacks the field
    shards, is_named = [], True
    for shard in node.live[column.index]:
        try:
            hashed = column.hashed(node, shard, hasher)
        except ContractError as error:
            error.shard = shard
            raise
        if hashed is None:
            return None
        names = _names(node, column, shard)
        is_named &= names is not None
        shards.append([hashed, *(hasher.rows(ids, column.path) for ids in _stems(names or ()))])
    return _Queued(column, shards, isinstance(column, GroupsColumn) and not is_named)


def _names(node: Node, column: Column, shard: int) -> Sequence[str] | None:
    """The ids of rows or of groups, if they are strings."""
    if isinstance(column, RowIdsColumn):
        return column.ids(node, shard)
    value = node.values[column.index][shard]
    if not isinstance(column, GroupsColumn) or not isinstance(value, (list, tuple, np.ndarray)):
        return None
    ids = value.tolist() if isinstance(value, np.ndarray) else value
    return ids if all(isinstance(each, str) for each in ids) else None


def _stems(ids: Sequence[str]) -> list[list[str]]:
    """The ids with one `#n` taken off, then with two, and so on, for as long as that changes any."""
    stems: list[list[str]] = []
    while len(stems) < _MAX_STEMS and "#" in "".join(ids):
        cuts = [row_id.rpartition("#") for row_id in ids]
        shorter = [stem if stem and n.isdigit() else stem + mark + n for stem, mark, n in cuts]
        if shorter == list(ids):
            break
        stems.append(ids := shorter)
    return stems


def _finished(queued: _QueuedTracks) -> Fingerprint:
    tracks = {}
    for track, (sizes, fields) in queued.items():
        tracks[track] = Track(tuple(sizes), {})
        for name, (column, shards, is_numbered_group) in fields.items():
            roles = isinstance(column, RowIdsColumn), is_numbered_group
            parts = [
                FieldHashes(column.path, (own.form,), own.hashes(), *roles, tuple(s.hashes() for s in stems))
                for own, *stems in shards
            ]
            tracks[track].fields[name] = _end_to_end(parts)
    return Fingerprint(sum(tracks[""].sizes), tracks)


def _end_to_end(parts: list[FieldHashes]) -> FieldHashes:
    if len(parts) == 1:
        return parts[0]
    chains = [(part.hashes, *part.stems) for part in parts]
    hashes, *stems = (
        np.concatenate([chain[min(step, len(chain) - 1)] for chain in chains])
        for step in range(max(map(len, chains)))
    )
    forms = tuple(dict.fromkeys(form for part in parts for form in part.forms))
    return parts[0]._replace(forms=forms, hashes=hashes, stems=tuple(stems))


def _joined(parts: list[Fingerprint], is_sharded: bool) -> Fingerprint:
    """The fingerprints of shards as one."""
    if len(parts) == 1:
        return dataclasses.replace(parts[0], _is_sharded=True) if is_sharded else parts[0]
    tracks = {}
    for track in dict.fromkeys(name for part in parts for name in part._tracks):
        shards = [part._tracks.get(track, Track((part.rows,), {})) for part in parts]
        with_rows = {number: shard.fields for number, shard in enumerate(shards) if any(shard.sizes)}
        holders = {name: number for number, fields in with_rows.items() for name in fields}
        for name, holder in holders.items():
            if lacking := [number for number, fields in with_rows.items() if name not in fields]:
                raise ContractError(
                    Sentence("absent in {0}, but present in {1}", (lacking[0], holder), {}),
                    "absent",
                    path=with_rows[holder][name].path,
                    shard=lacking[0],
                    fix="emit it in every shard. A Fill applies only to shards that are hashed together",
                )
        fields = {name: _end_to_end([fields[name] for fields in with_rows.values()]) for name in holders}
        tracks[track] = Track(tuple(sum(shard.sizes) for shard in shards), fields)
    return Fingerprint(sum(part.rows for part in parts), tracks, _is_sharded=True)
