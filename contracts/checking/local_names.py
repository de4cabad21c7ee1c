"""The local names that a postponed annotation may use, read without keeping the other locals alive."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def defining_frames(frame: types.FrameType | None) -> list[types.FrameType]:
    """This frame, and the class bodies and functions around it in the source."""
    frames: list[types.FrameType] = []
    while frame is not None and (_is_function(frame) or frame.f_locals is not frame.f_globals):
        frames.append(frame)
        inner, frame = frame.f_code, frame.f_back
        if frame is not None and inner not in frame.f_code.co_consts:
            break
    return frames


class LocalNames(Mapping[str, Any]):
    """Reads a frame only for a name that it has, and keeps only the values that were asked for."""

    def __init__(self, frames: Sequence[types.FrameType] = ()) -> None:
        # A class body's frame would keep the function around it, and its namespace does not.
        self.sources: list[Any] = [frame if _is_function(frame) else frame.f_locals for frame in frames]
        self.found: dict[str, Any] = {}
        self.unassigned: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        for source in () if name in self.found else self.sources:
            if not isinstance(source, types.FrameType):
                values = source
            else:
                values = _read_locals(source) if name in _variables(source) else {}
            if name in values:
                return self.found.setdefault(name, values[name])
        if name not in self.found:
            self.unassigned.add(name)
        return self.found[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.found)

    def __len__(self) -> int:
        return len(self.found)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.found,)

    def release(self, *, will_retry: bool = False) -> None:
        """Let go of the frames, except those that may yet assign a name which another try will need."""
        wanted = self.unassigned - self.found.keys()
        self.sources = [
            source
            for source in (self.sources if will_retry else ())
            if not isinstance(source, types.FrameType) or wanted.intersection(_variables(source))
        ]


def _is_function(frame: types.FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def _variables(frame: types.FrameType) -> tuple[str, ...]:
    return frame.f_code.co_varnames + frame.f_code.co_cellvars + frame.f_code.co_freevars


def _read_locals(frame: types.FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the snapshot that `f_locals` takes, and `del` then frees nothing."""
    snapshot = frame.f_locals
    values = dict(snapshot)
    # The frame, `snapshot` and the argument refer to it. Any more, and it is the user's own `locals()`.
    if sys.version_info < (3, 13) and sys.getrefcount(snapshot) <= 3:
        for name in _variables(frame):
            snapshot.pop(name, None)
    return values
