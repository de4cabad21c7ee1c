"""Name each axis: one name for axes that vary together, a number for a fixed size, else `_`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from .evidence import ENOUGH_SIZES, ROWS, Axis, Evidence

ANY = "_"


def name_axes(evidence: Evidence) -> dict[Axis, str]:
    samples = [sample.sizes() for sample in evidence.samples]
    groups: list[list[Axis]] = [[ROWS]]
    for axis in dict.fromkeys(axis for sizes in samples for axis in sizes if axis != ROWS):
        tied = (group for group in groups if _belongs(axis, group, evidence, samples))
        if (group := next(tied, None)) is None:
            groups.append(group := [])
        group.append(axis)

    # A call's own arrays would bind their names to those of its batches, so the two share none.
    fresh = _names("nmk" if evidence.samples[0].container == "call" else "tsuv")
    names = dict.fromkeys(groups[0], "b")
    for group in groups[1:]:
        sizes = evidence.sizes[group[0]]
        if len(group) > 1 or any(isinstance(size, str) for size in sizes):
            names |= dict.fromkeys(group, next(fresh))
        else:
            names[group[0]] = str(*sizes) if _is_fixed(group[0], evidence) else ANY
    return names


def _names(letters: str) -> Iterator[str]:
    return itertools.chain(letters, (f"{letters[0]}{number}" for number in itertools.count(2)))


def _belongs(axis: Axis, group: list[Axis], evidence: Evidence, samples: list[dict[Axis, int | str]]) -> bool:
    """Equal sizes tie two axes only if they also changed together. A field's first axis needs no proof."""
    if any(evidence.have_differed(axis, member) for member in group):
        return False
    if group[0] == ROWS and axis[2] == 0:
        return ROWS in evidence.sizes
    return any(
        len({sizes[axis] for sizes in samples if axis in sizes and member in sizes}) > 1 for member in group
    )


def _is_fixed(axis: Axis, evidence: Evidence) -> bool:
    """Whether a size has stood still while its field's length varied.

    That the rows varied is not enough for an integer's or a mask's width, or for one as wide: responses may
    be cut at one length for a long time.
    """
    (path, rank, index), sizes = axis, evidence.sizes[axis]
    varied = [i for i in range(rank) if len(evidence.sizes[path, rank, i]) >= ENOUGH_SIZES]
    if len(sizes) > 1 or not varied:
        return False
    if varied != [0]:
        return True
    fields = [field for sample in evidence.samples for field in sample.fields.values()]
    return index > 0 and not any("float" not in f.dtype and sizes & set(f.shape[1:]) for f in fields)
