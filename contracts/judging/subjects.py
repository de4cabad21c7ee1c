"""The values that rules speak of, and where a rule finds the ones that it names."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ..base.errors import ContractError, call_theirs
from ..hints.shapes import ArraySpec
from ..markers import Fill, Marker, Offsets, Packed, Padded, Ragged
from ..values import join_path


class Layout:
    """What is declared of how a value lies, and what follows from that. It is worked out once."""

    def __init__(
        self,
        role: Marker | None = None,
        fill: Fill | None = None,
        spec: ArraySpec | None = None,
        holds_sequences: bool = False,
    ) -> None:
        self.role, self.spec, self.holds_sequences = role, spec, holds_sequences
        self.per_row = role is None or role.per_row
        self.is_packed = isinstance(role, Packed)
        self.row_axis = role.row_axis if role else 0
        # Among a row's own axes.
        self.token_axis = role.dim - (role.dim > 0) if isinstance(role, (Padded, Ragged)) else None
        # The number that stands for the value where that is absent.
        self.stand_in = fill.value if fill and isinstance(fill.value, numbers.Real) else None


_UNDECLARED = Layout()


class Cutter(NamedTuple):
    """The offsets or the lengths that cut a packed value into rows."""

    value: Any
    path: str
    is_offsets: bool
    # Whether the value is not declared as packed, and so may have its tokens on another axis than the first.
    is_loose: bool = False


@dataclasses.dataclass(slots=True, eq=False)
class Subject:
    value: Any
    path: str
    layout: Layout = _UNDECLARED
    # False for a shared value, and for a field of one sample.
    has_rows: bool = True
    cutter: Cutter | None = None
    # The ways in which it was read so far, since several rules may read one mask.
    grids: dict[Hashable, Any] | None = None
    # The grid of a value that every rule reads alike.
    only_grid: Any = None


class Frame:
    """The named values around a rule: a batch's fields or a call's arguments, and then the parent's."""

    # A "record" has fields, but is not a batch of rows.
    kind: Literal["batch", "record", "call"] = "batch"
    # Which of several shards this is, for errors.
    shard: int | None = None
    is_one_row = False

    def __init__(
        self,
        batch: Any,
        values: Mapping[Any, Any],
        layouts: Mapping[Any, Layout],
        path: str,
        parent: Frame | None,
    ) -> None:
        self.batch, self.values, self.layouts, self.path, self.parent = batch, values, layouts, path, parent
        self.subjects: dict[Any, Subject] = {}

    def find_inside(self, name: str, rest: str) -> Subject | None:
        """The field at the dotted path `rest`, inside the value that is called `name` here."""
        raise NotImplementedError

    def own_size(self, name: str) -> Any:
        """What an axis name is bound to here, or None."""
        raise NotImplementedError

    def rows(self) -> int | None:
        """The row count, where it is that of a checked batch."""
        return None

    def path_of(self, name: Any) -> str:
        return join_path(self.path, name)

    def outwards(self) -> Iterator[Frame]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    def size(self, name: str) -> Any:
        return next((size for frame in self.outwards() if (size := frame.own_size(name)) is not None), None)

    def arguments(self) -> dict[Any, Any]:
        """What the braces in a bound may name. As in a shape, `self` is the batch if that is an object."""
        arguments = self.parent.arguments() if self.parent else {}
        if self.kind == "batch" and not isinstance(self.batch, Mapping):
            arguments["self"] = self.batch
        return {**arguments, **self.values}

    def _own(self, name: Any) -> Subject:
        layout = self.layouts.get(name, _UNDECLARED)
        subject = self.subjects[name] = self.subject(self.values.get(name), self.path_of(name), layout)
        return subject

    def subject(self, value: Any, path: str, layout: Layout) -> Subject:
        if layout.stand_in is not None and is_absent(value):
            return Subject(layout.stand_in, path, has_rows=False)
        return Subject(value, path, layout, layout.per_row and not self.is_one_row)

    def cut(self, subject: Subject) -> Subject:
        """The subject, which knows its cutter from now on if it is packed."""
        role = subject.layout.role
        if subject.cutter is not None or not isinstance(role, Packed):
            return subject
        name = role.offsets or role.lengths
        if callable(name):
            lengths = call_theirs("its lengths function", "offsets", subject.path, name, self.batch)
            subject.cutter = Cutter(lengths, f"the lengths of {subject.path}", False)
            return subject
        offsets = [key for key, layout in self.layouts.items() if isinstance(layout.role, Offsets)]
        name = name or next(iter(offsets), "its Offsets() field")
        found = self.find(name, subject.path, role)
        subject.cutter = Cutter(found.value, found.path, bool(role.offsets) or name in offsets)
        return subject

    def find(self, name: str, path: str, marker: Marker, *, prefers_another: bool = False) -> Subject:
        """The value that a marker on `path` names. With `prefers_another`, that at `path` comes last."""
        found, frame = self.find_here(name), self.parent
        while frame is not None and (found is None or (prefers_another and found.path == path)):
            found, frame = frame.find_here(name) or found, frame.parent
        if found is None:
            raise self._no_such(name, path, marker)
        if found.value is None:
            problem = f"{marker!r} needs {found.path}, which is None"
            raise ContractError(problem, "absent", path=path, fix="set it, or give it a Fill")
        return found

    def _no_such(self, name: str, path: str, marker: Marker) -> ContractError:
        names = list({str(key): None for frame in self.outwards() for key in frame.values if key != "self"})
        return ContractError(
            f"{marker!r} names {name!r}, but there is no such field or argument",
            "absent",
            path=path,
            expected=f"one of {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}",
            found=name,
        )

    def find_here(self, name: str) -> Subject | None:
        if name in self.values or name in self.layouts:
            subject = self.subjects.get(name) or self._own(name)
            return self.cut(subject) if subject.layout.is_packed and subject.value is not None else subject
        head, _, rest = name.partition(".")
        return self.find_inside(head, rest) if rest and head in self.values else None


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, (list, tuple)) and not value)
