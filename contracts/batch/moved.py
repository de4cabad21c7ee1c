"""Check that an operation only moved rows: each is still whole, and none was lost or repeated."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...triton_kernels.hashes import Hashes, mixed
from ..base.eager import eager
from ..base.errors import ContractError, ErrorKind
from ..base.modes import report_to_caller
from .fingerprints import FieldHashes, Fingerprint, Track, fingerprints
from .rules import FieldMarkers, Rules

_LISTED = 8


def check_moved(
    before: Any,
    after: Any,
    *,
    may_drop: bool = False,
    may_repeat: bool = False,
    schema: type | None = None,
    fields: FieldMarkers | None = None,
) -> None:
    """Raise unless each row of `after` is one whole row of `before`, and each of those is there once.

    Each side is a batch, a list of shards or a Fingerprint. Only the per-row fields that both have count.
    """
    rules = Rules(schema, fields, ids_may_repeat=True)
    report_to_caller(lambda: require_moved(before, after, rules, may_drop=may_drop, may_repeat=may_repeat))


@eager
def require_moved(
    before: Any, after: Any, rules: Rules, *, may_drop: bool = False, may_repeat: bool = False
) -> None:
    """`check_moved`, whatever the mode."""
    old, new = fingerprints([before, after], rules)
    moves = [
        _Move(name, _Side(old, track), _Side(new, new._tracks[name]), may_drop, may_repeat)
        for name, track in old._tracks.items()
        if name in new._tracks
    ]
    # A batch of tracks has no rows of its own to compare.
    moves = [move for move in moves if move.names or not (move.old.rows and move.new.rows)]
    if not moves:
        has_tuple = tuple in (type(before), type(after))
        raise ContractError(
            "the two sides have no per-row field in common, so their rows cannot be matched",
            "argument",
            expected=repr(old),
            found=repr(new),
            fix="pass shards as a list, since a tuple is one batch" if has_tuple else None,
        )
    for move in moves:
        move.check()


class _Side:
    """One track of one side."""

    def __init__(self, whole: Fingerprint, track: Track) -> None:
        self.fields, self.sizes, self.rows = track.fields, track.sizes, sum(track.sizes)
        self.is_sharded = whole._is_sharded

    def locate(self, row: int) -> tuple[int | None, int]:
        """The shard of a row, and its number there."""
        if not self.is_sharded:
            return None, row
        shard = int(np.searchsorted(np.cumsum(self.sizes), row, side="right"))
        return shard, row - sum(self.sizes[:shard])

    def name(self, rows: Sequence[int]) -> str:
        """As in "rows 2, 3 of shard 1"."""
        by_shard: dict[int | None, list[str]] = {}
        for shard, row in map(self.locate, rows[:_LISTED]):
            by_shard.setdefault(shard, []).append(str(row))
        named = [
            f"row{'s' * (len(numbers) > 1)} {', '.join(numbers)}" + ("" if n is None else f" of shard {n}")
            for n, numbers in by_shard.items()
        ]
        return " and ".join(named + [f"{len(rows) - _LISTED} more"] * (len(rows) > _LISTED))


class _Pair(NamedTuple):
    """The hashes of one or more fields, on both sides."""

    old: Hashes
    new: Hashes

    def strangers(self) -> Any:
        """For each new row, whether no old one equals it."""
        return ~is_among(self.new, self.old)


def is_among(hashes: Hashes, others: Hashes) -> Any:
    """`np.isin` in linear time."""
    return np.fromiter(map(set(others.tolist()).__contains__, hashes.tolist()), bool, len(hashes))


def _together(pairs: Iterable[_Pair]) -> _Pair:
    old, new = (np.zeros(1, np.uint64),) * 2
    for pair in pairs:
        old, new = mixed(old + pair.old + 1), mixed(new + pair.new + 1)
    return _Pair(old, new)


def _surplus(hashes: Hashes, others: Hashes) -> list[int]:
    """The rows that are left once each of `others` has been matched with the first one that equals it."""
    unmatched, rows = collections.Counter(others.tolist()), []
    for row, value in enumerate(hashes.tolist()):
        if unmatched.get(value):
            unmatched[value] -= 1
        else:
            rows.append(row)
    return rows


def _under_old_ids(old: FieldHashes, new: FieldHashes, rest: _Pair | None) -> Hashes:
    """The new hashes, with each fresh id of a repeated row replaced by the id that it stems from.

    Given the `rest` of the rows, a fresh id may also be that of a row which was dropped.
    """
    hashes = new.hashes
    for stems in new.stems:
        hashes = np.where(is_among(hashes, old.hashes), hashes, stems)
    if rest is None:
        return hashes
    for stems in new.stems:
        as_it_is, as_a_repeat = (_together([_Pair(old.hashes, ids), rest]) for ids in (hashes, stems))
        is_a_repeat = as_it_is.strangers() & is_among(as_a_repeat.new, as_it_is.new)
        hashes = np.where(is_a_repeat, stems, hashes)
    return hashes


def _under_old_groups(
    pairs: dict[str, _Pair], groups: list[str], *, may_drop: bool, may_reuse: bool
) -> dict[str, _Pair]:
    """The group fields, with each fresh id replaced by that of an old group which has all its rows.

    A fresh number does not tell which group it repeats, so the other fields must.
    """
    is_unknown = np.any([pairs[name].strangers() for name in groups], axis=0)
    if not (may_reuse or is_unknown.any()):
        return {}
    label = _together(map(pairs.__getitem__, groups))
    rest = _together(pair for name, pair in pairs.items() if name not in groups)
    old, new = (
        _members(zip(labels.tolist(), np.broadcast_to(rows, len(labels)).tolist(), strict=True))
        for labels, rows in zip(label, rest, strict=True)
    )
    sources = _sources({group: new[group] for group in label.new[is_unknown].tolist()}, old, may_drop)
    if may_reuse:  # the number of a dropped group, for a whole copy of one that is there too
        changed = {group: rows for group, rows in new.items() if group in old and not rows <= old[group]}
        sources |= _sources(
            changed, {group: rows for group, rows in new.items() if old.get(group) == rows}, False
        )
    old_row, new_labels = dict(zip(label.old.tolist(), itertools.count())), label.new.tolist()
    traced = [row for row, group in enumerate(new_labels) if group in sources]
    origins = [old_row[sources[new_labels[row]]] for row in traced]
    result = {name: _Pair(pairs[name].old, pairs[name].new.copy()) for name in groups}
    for before, after in result.values():
        after[traced] = before[origins]
    return result


def _members(rows: Iterable[tuple[int, int]]) -> dict[int, set[int]]:
    """For each first number, the second ones that it comes with."""
    members: dict[int, set[int]] = collections.defaultdict(set)
    for group, row in rows:
        members[group].add(row)
    return members


def _sources(new: dict[int, set[int]], old: dict[int, set[int]], may_drop: bool) -> dict[int, int]:
    """For each new group, an old one with the same rows or, failing that and with `may_drop`, with more."""
    by_rows = {frozenset(rows): group for group, rows in old.items()}
    sources = {group: by_rows[key] for group, rows in new.items() if (key := frozenset(rows)) in by_rows}
    if may_drop and len(sources) < len(new):
        holders = _members((row, group) for group, rows in old.items() for row in rows)
        for group in new.keys() - sources.keys():
            fewest = min(map(holders.__getitem__, new[group]), key=len)
            if (source := next((each for each in fewest if old[each] >= new[group]), None)) is not None:
                sources[group] = source
    return sources


class _Move:
    """One track, before and after."""

    def __init__(self, track: str, old: _Side, new: _Side, may_drop: bool, may_repeat: bool) -> None:
        self.track, self.old, self.new = track, old, new
        self.may_drop, self.may_repeat = may_drop, may_repeat
        self.names = [name for name in new.fields if name in old.fields]

    def check(self) -> None:
        old, new = self.old.fields, self.new.fields
        groups = [name for name in self.names if old[name].is_numbered_group or new[name].is_numbered_group]
        pairs = {name: _Pair(old[name].hashes, new[name].hashes) for name in self.names}
        may_reuse = self.may_drop and self.may_repeat
        stemmed = [name for name in self.names if new[name].stems]
        others = (pair for name, pair in pairs.items() if name not in (*stemmed, *groups))
        rest = _together(others) if stemmed and may_reuse else None
        for name in stemmed:
            pairs[name] = _Pair(old[name].hashes, _under_old_ids(old[name], new[name], rest))
        if groups:
            pairs |= _under_old_groups(pairs, groups, may_drop=self.may_drop, may_reuse=may_reuse)
        self._check(pairs)
        if not self.may_repeat and any(pairs[name].new is not new[name].hashes for name in self.names):
            # Nothing was repeated, so no id had a reason to change.
            self._check({name: _Pair(old[name].hashes, new[name].hashes) for name in self.names})

    def _check(self, pairs: dict[str, _Pair]) -> None:
        whole = _together(pairs.values())
        if not pairs:  # one side has no rows
            whole = _Pair(np.zeros(self.old.rows, np.uint64), np.zeros(self.new.rows, np.uint64))
        # The order of its terms does not change a sum.
        if len(whole.old) == len(whole.new) and whole.old.sum() == whole.new.sum():
            return
        if (strangers := whole.strangers()).any():
            raise self._broken_rows(pairs, strangers)
        lost = [] if self.may_drop else _surplus(whole.old, whole.new)
        repeated = [] if self.may_repeat else _surplus(whole.new, whole.old)
        if lost or repeated:
            raise self._miscount(whole, lost, repeated)

    def _error(self, problem: str, kind: ErrorKind, path: str, row: int, **details: Any) -> ContractError:
        shard, row = self.new.locate(row)
        return ContractError(problem, kind, path=path, shard=shard, row=row, **details)

    def _paths(self, names: Sequence[str]) -> str:
        paths = [self.new.fields[name].path for name in names]
        return ", ".join(paths[:_LISTED] + [f"{len(paths) - _LISTED} more"] * (len(paths) > _LISTED))

    def _miscount(self, whole: _Pair, lost: list[int], repeated: list[int]) -> ContractError:
        problems, options = [], []
        if repeated:
            first = {value: row for row, value in reversed(list(enumerate(whole.old.tolist())))}
            sources = list(dict.fromkeys(first[value] for value in whole.new[repeated].tolist()))
            problems += [
                f"`after` repeats {self.old.name(sources)} of `before`, as its {self.new.name(repeated)}"
            ]
            options += ["may_repeat=True"]
        if lost:
            problems += [f"`after` has lost {self.old.name(lost)} of `before`"]
            options += ["may_drop=True"]
        shard, row = self.new.locate(repeated[0]) if repeated else self.old.locate(lost[0])
        return ContractError(
            "; ".join(problems),
            "rows",
            path=self.track,
            shard=shard,
            row=row,
            expected=f"each of {self.old.rows} rows once",
            found=f"{self.new.rows} rows"
            + f", {len(repeated)} repeated" * bool(repeated)
            + f", {len(lost)} lost" * bool(lost),
            fix=f"if that is meant, pass {' and '.join(options)}",
        )

    def _broken_rows(self, pairs: dict[str, _Pair], strangers: Any) -> ContractError:
        row = int(strangers.argmax())
        if not pairs:
            problem = f"`before` has no rows, but `after` has {self.new.rows}"
            return self._error(problem, "rows", self.track, row, expected=0, found=self.new.rows)
        changed = [name for name, pair in pairs.items() if not (pair.old == pair.new[row]).any()]
        if changed:
            return self._changed(changed, pairs[changed[0]], row)
        return self._came_apart(pairs, strangers)

    def _changed(self, names: list[str], pair: _Pair, row: int) -> ContractError:
        old, new = self.old.fields[names[0]], self.new.fields[names[0]]
        rows = np.flatnonzero(pair.strangers()).tolist()
        problem = f"has a value that no row had before, in {self.new.name(rows)}"
        problem += f"; so has {self._paths(names[1:])}" if names[1:] else ""
        if set(old.forms) == set(new.forms):
            fix = "if it is meant to change, leave it out of one side"
            return self._error(problem, "value", new.path, row, fix=fix)
        forms = {"expected": " or ".join(old.forms), "found": " or ".join(new.forms)}
        fix = "if only padding was added or cut, mark it Padded(dim, value, side); a cast is no move"
        return self._error(problem, "value", new.path, row, fix=fix, **forms)

    def _came_apart(self, pairs: dict[str, _Pair], strangers: Any) -> ContractError:
        """Sort the fields into sets that moved together, and blame those outside the main one."""
        row = int(strangers.argmax())
        is_known = ~np.any([pair.strangers() for pair in pairs.values()], axis=0)
        known = {name: _Pair(pair.old, pair.new[is_known]) for name, pair in pairs.items()}
        variety = {name: len(set(pair.old.tolist())) for name, pair in pairs.items()}
        sets: list[tuple[list[str], _Pair]] = []
        # A field of few values may fit with any other by chance, so those that tell rows apart go first.
        for name in sorted((name for name in pairs if variety[name] > 1), key=lambda name: -variety[name]):
            for number, (names, joint) in enumerate(sets):
                if not (joint := _together([joint, known[name]])).strangers().any():
                    sets[number] = [*names, name], joint
                    break
            else:
                sets.append(([name], known[name]))

        def moved_share(names: list[str]) -> float:
            old, new = _together(map(pairs.__getitem__, names))
            return float(np.mean(old != new)) if len(old) == len(new) else 1.0

        def standing(names: list[str]) -> tuple[int, bool, bool]:
            return len(names), moved_share(names) > 0.5, any(self.new.fields[name].is_id for name in names)

        main = max((names for names, _ in sets), key=standing)
        joint = _together(map(pairs.__getitem__, main))
        apart = {name: _together([joint, pairs[name]]).strangers() for name in pairs if name not in main}
        names = sorted(apart, key=lambda name: not apart[name][row])
        name, *others = [name for name in names if (apart[name] & is_known).any()] or names
        rows = np.flatnonzero(apart[name] & is_known).tolist() or [row]
        problem = f"came apart from {self._paths(main)}, in {self.new.name(rows)}"
        problem += f"; so did {self._paths(others)}" if others else ""
        found = "the old order, while the others moved" if not moved_share([name]) else "another row's value"
        return self._error(
            problem,
            "rows",
            self.new.fields[name].path,
            row,
            expected="the value that this row had before",
            found=found,
            fix="move all fields with the same indices, as select and split do",
        )
