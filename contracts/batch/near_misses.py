"""Find the paths in `fields` that match nothing, and look like a slip for a key that is there."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

_SHORTEST, _LONG = 4, 12  # the letters that a name needs to be allowed one slip, and two


def glob_regex(glob: str) -> re.Pattern[str]:
    # Not fnmatch, to which the brackets of `parts[0]` would be a set of characters.
    return re.compile(re.escape(glob).replace(r"\*", ".*").replace(r"\?", "."))


@functools.lru_cache(maxsize=64)  # for the calls whose recipes are not kept
def near_misses(
    patterns: tuple[str, ...], keys: tuple[tuple[str, str], ...], optional: frozenset[str]
) -> list[tuple[str, str]]:
    """Pairs of a pattern and a path. `keys` has both paths of each field. `optional` are no slips."""
    by_name: dict[str, set[tuple[str, str]]] = {}
    for key in keys:
        for name in key:
            by_name.setdefault(name, set()).add(key)

    @functools.cache
    def matched(pattern: str) -> set[tuple[str, str]]:
        names = filter(glob_regex(pattern).fullmatch, by_name) if is_glob(pattern) else [pattern]
        return {key for name in names for key in by_name.get(name, ())}

    # A key that has a declaration of its own, or holds one, is not what another path was meant for.
    named = {key for p in patterns if p.rpartition(".")[2] != "*" for key in matched(p)}
    parents = {parent for p in patterns if matched(p) for parent in parents_of(p)}
    free = [key for key in keys if key not in named and parents.isdisjoint(key)]
    misses = []
    for pattern in (p for p in patterns if not matched(p) and p not in optional):
        for path, short_path in free:
            is_moved = short_path.endswith("." + pattern) or (
                path != short_path and pattern.partition(".")[2] == short_path and path[0] != "["
            )
            if is_moved or any(_is_misspelt(pattern, name, matched) for name in {path, short_path}):
                misses.append((pattern, path))
                break
    return misses


def dead_ends(
    patterns: Iterable[str], keys: Sequence[tuple[str, str]], with_cells: Iterable[tuple[str, str]]
) -> Iterator[tuple[str, str, str]]:
    """Each pattern that names data which is there, but no field, with the reason and the fix."""
    present = {name for key in keys for name in key}
    sections = {path.removesuffix(f".{short_path}") for path, short_path in keys if path != short_path}
    closed = {name for key in with_cells for name in key}
    for pattern in (p for p in patterns if p not in present):
        if pattern in sections:
            yield pattern, "since it is a section, and no field", f"write '{pattern}.*'"
        elif (parent := next(filter(closed.__contains__, parents_of(pattern)), None)) and not any(
            map(glob_regex(pattern).fullmatch, present)
        ):
            fix = "make it a field of its own, or test the cells with Holds"
            yield pattern, f"since the cells of {parent!r} are not opened", fix


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


@functools.lru_cache(maxsize=4096)
def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name)


def parents_of(path: str) -> Iterator[str]:
    return (path[:end] for end, char in enumerate(path) if char == ".")


def _is_misspelt(pattern: str, path: str, matched: Callable[[str], object]) -> bool:
    """Whether the pattern, or the part of it that would name a parent, is this path with a slip in it."""
    meant = path.split(".")
    written = pattern.split(".")[: len(meant)]
    if matched(".".join(written)):
        return False
    # What they share does not make the rest more alike.
    for end in (0, -1):
        while written and meant and written[end] == meant[end]:
            del written[end], meant[end]
    a, b = ".".join(written).lower(), ".".join(meant).lower()
    if is_glob(a):
        letters = len(_letters(a))
    else:
        a, b = _letters(a), _letters(b)
        letters = max(len(a), len(b))
        if len(set(a) ^ set(b)) > 4:  # more than two slips can do, which spares the search
            return False
    return bool(a) and _is_within(a, b, (letters >= _SHORTEST) + (letters >= _LONG))


def _is_within(a: str, b: str, slips: int) -> bool:
    """Whether so many letters added, lost, changed or swapped make the glob `a` match `b`. No digit slips."""
    same = 0
    while same < min(len(a), len(b)) and a[same] in (b[same], "?"):
        same += 1
    a, b = a[same:], b[same:]
    if a.startswith("*"):
        return any(_is_within(a[1:], b[start:], slips) for start in range(len(b) + 1))
    if not slips or not (a or b):
        return not (a or b)
    edits = [(1, 0), (0, 1), (1, 1), *[(2, 2)] * (a[:2] == b[1::-1])]
    return any((a[:i] + b[:j]).isalpha() and _is_within(a[i:], b[j:], slips - 1) for i, j in edits)
