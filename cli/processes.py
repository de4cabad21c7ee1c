"""Share the files of a long run among the cores."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# With fewer, a process costs more to start than it saves.
_ITEMS_PER_PROCESS = 40
# Each process parses again the files that its searches need, so more gain little.
_MAX_PROCESSES = 8

_inherited: list[Callable[[Any], Any]] = []


def mapped(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> Iterator[_Result]:
    """As `map`. The work may be done in forked processes, so its results must pickle and be all it gives."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    count = min(cores, len(items) // _ITEMS_PER_PROCESS, _MAX_PROCESSES)
    done = 0
    # A fork copies the locks of other threads, but not the threads that would release them.
    if count > 1 and not _has_threads():
        for result in _in_processes(work, items, count):
            done += 1
            yield result
    yield from map(work, items[done:])


def _in_processes(work: Callable[[_Item], _Result], items: Sequence[_Item], count: int) -> Iterator[_Result]:
    """The first results: all of them, unless processes can't be had here or one is killed."""
    import multiprocessing
    from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

    others = set(multiprocessing.active_children())
    with (
        contextlib.suppress(BrokenExecutor, OSError, NotImplementedError),
        ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (work,)) as pool,
    ):
        try:
            futures = [pool.submit(_do, items[start : start + 8]) for start in range(0, len(items), 8)]
            for future in futures:
                yield from future.result()
        except BaseException:
            for process in set(multiprocessing.active_children()) - others:
                process.kill()
            raise


def _has_threads() -> bool:
    try:
        return len(os.listdir("/proc/self/task")) > 1
    except OSError:
        return True


def _start(work: Callable[[Any], Any]) -> None:
    import multiprocessing
    import signal
    import threading

    def end_with_the_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # one traceback is enough
    threading.Thread(target=end_with_the_parent, daemon=True).start()
    _inherited.append(work)


def _do(items: Sequence[object]) -> list[Any]:
    return list(map(_inherited[0], items))
