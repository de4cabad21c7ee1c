"""Remember just the batches that taught something new, so that a contract can be written from few samples.

Every conclusion only ever weakens, so the samples stop growing, and those of many processes can be pooled.
"""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from .guesses import Guess, propose, surviving
from .outlines import MAX_FIELDS, Outline, Path, is_container, outline, usual_rows, walk
from .wording import is_text

ENOUGH_SIZES = 3
"""No conclusion needs more distinct sizes of one axis than this."""

Axis = tuple[Path, int, int]
"""A field, its rank and the index of one axis."""

ROWS: Axis = (), 0, 0
BATCHES = ("dict", "batch", "call")


class Sample(NamedTuple):
    """One batch without its values. `container` is "dict", "batch", or "call" for a call's bare arrays.

    For a value that is no batch it is "None", "list" or "other", and there are no fields.
    """

    container: str
    rows: int | None
    fields: dict[Path, Outline]
    obeyed: dict[Path, frozenset[Guess]]

    def sizes(self) -> dict[Axis, int | str]:
        sizes = {
            (path, len(field.shape), index): size
            for path, field in self.fields.items()
            for index, size in enumerate(field.shape)
        }
        return sizes if self.rows is None else {ROWS: self.rows, **sizes}

    def to_json(self) -> dict[str, Any]:
        fields = [[path, *field, sorted(self.obeyed.get(path, ()))] for path, field in self.fields.items()]
        return {"container": self.container, "rows": self.rows, "fields": fields}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Sample:
        """Raises ValueError, TypeError or KeyError if it is not what `to_json` gives."""
        sample = cls(data["container"], None if data["rows"] is None else int(data["rows"]), {}, {})
        for path, type_name, dtype, shape, obeyed in data["fields"]:
            are_names = path and all(type(name) is str for name in (*path, type_name, dtype))
            if not are_names or not {int, str}.issuperset(map(type, shape)):
                raise ValueError("this is no outline of a field")
            sample.fields[tuple(path)] = Outline(type_name, dtype, tuple(shape))
            sample.obeyed[tuple(path)] = frozenset(Guess.from_json(*guess) for guess in obeyed)
        return sample


class Evidence:
    """What was seen at one argument or result."""

    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self.obeyed: dict[Path, frozenset[Guess]] = {}
        self.sizes: dict[Axis, set[int | str]] = collections.defaultdict(set)
        self._facts: set[object] = set()
        self._recent: collections.deque[tuple[str, dict[Path, Outline]]] = collections.deque(maxlen=8)
        self._paths: dict[Path, None] = {}
        # A bit for each axis, and for each the bits of those from which it has differed.
        self._bits: dict[Axis, int] = {}
        self._apart: dict[Axis, int] = collections.defaultdict(int)

    def have_differed(self, a: Axis, b: Axis) -> bool:
        return bool(self._apart[a] & self._bits.get(b, 0))

    def observe(
        self, batch: Any, *, is_call: bool = False, may_quote: bool = True, tries_rules: bool = True
    ) -> Sample | None:
        """Learn from a batch. Returns its sample if that taught something."""
        if not is_container(batch):
            container = "None" if batch is None else "list" if type(batch) is list else "other"
            if container in self._facts:
                return None
            self.add(sample := Sample(container, None, {}, {}))
            return sample
        values = {
            path: value
            for path, value in walk(batch)
            if path in self._paths or self._has_room(path, may_quote)
        }
        fields = {path: outline(value) for path, value in values.items()}
        container = "call" if is_call else "dict" if type(batch) is dict else "batch"
        is_known = (container, fields) in self._recent
        rows = None if is_call or is_known else usual_rows(batch)
        guesses = {
            path: self.obeyed[path] if path in self.obeyed else propose(path, values[path], fields, rows)
            for path, field in fields.items()
            if field.type != "None"
        }
        obeyed = surviving(guesses, values) if tries_rules else dict.fromkeys(guesses, frozenset())
        if is_known and obeyed == guesses:
            return None
        self._recent.append((container, fields))
        sample = Sample(container, None if is_call else usual_rows(batch), fields, obeyed)
        return sample if self.add(sample) else None

    def _has_room(self, path: Path, may_quote: bool) -> bool:
        if len(self._paths) < MAX_FIELDS and (may_quote or not any(map(is_text, path))):
            self._paths[path] = None
        return path in self._paths

    def add(self, sample: Sample) -> bool:
        """Keep the sample if it changes any conclusion, and say whether it did."""
        changes = [sample.container not in self._facts]
        self._facts.add(sample.container)
        if sample.container in BATCHES:
            changes += self._add_forms(sample), self._add_sizes(sample), self._add_rules(sample)
        if any(changes):
            self.samples.append(sample)
        return any(changes)

    def _add_forms(self, sample: Sample) -> bool:
        known, fields = len(self._facts), sample.fields
        self._paths.update(dict.fromkeys(fields))
        self._facts.update((path, f.type, f.dtype, tuple(map(type, f.shape))) for path, f in fields.items())
        self._facts.update(
            path for path in self._paths if path not in fields and (len(path) == 1 or path[:-1] in fields)
        )
        return len(self._facts) > known

    def _add_sizes(self, sample: Sample) -> bool:
        sizes, is_new = sample.sizes(), False
        by_size: dict[int | str, int] = collections.defaultdict(int)
        for axis, size in sizes.items():
            by_size[size] |= self._bits.setdefault(axis, 1 << len(self._bits))
        present = sum(by_size.values())
        for axis, size in sizes.items():
            seen, apart = self.sizes[axis], self._apart[axis] | (present & ~by_size[size])
            if apart != self._apart[axis] or (size not in seen and len(seen) < ENOUGH_SIZES):
                self._apart[axis], is_new = apart, True
                seen.add(size)
        return is_new

    def _add_rules(self, sample: Sample) -> bool:
        before = dict(self.obeyed)
        for path, field in sample.fields.items():
            if field.type != "None":
                obeyed = sample.obeyed.get(path, frozenset())
                self.obeyed[path] = self.obeyed.get(path, obeyed) & obeyed
        return self.obeyed != before
