"""Carry a change through, whatever interrupts it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Journal:
    """Remembers how to redo the change that is under way. A redo must work from any point of the change.

    Ctrl-C can raise at any line, and a signal handler can run there and save a checkpoint. So whoever reads
    or changes the guarded state calls `finish` first, and never sees half of a change.
    """

    _redo: Callable[[], object] | None = None

    def apply(self, change: Callable[[], T], redo: Callable[[], object], *, is_long: bool = False) -> T:
        """Make a change. If it raises, it is finished before the exception goes on, unless it `is_long`."""
        try:
            return self._attempt(change, redo)
        except BaseException:
            self._redo = redo
            if not is_long:
                self.finish()
            raise

    def finish(self) -> None:
        if (redo := self._redo) is not None:
            self._attempt(redo, redo)

    def _attempt(self, change: Callable[[], T], redo: Callable[[], object]) -> T:
        self._redo = redo
        result = change()
        # A signal handler has finished the change and returned, so its remainder was applied twice.
        while self._redo is None:
            self._redo = redo
            redo()
        self._redo = None
        return result
