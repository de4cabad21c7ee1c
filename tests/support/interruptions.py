"""Run a function at a chosen line of another, as Ctrl-C or a signal handler would."""

import collections
import re
import sys

# The code that changes a buffer. The rest of the engine only reads the caller's batch.
WRITERS = re.compile(r"contracts/replay/(?!test_)|/sum_tree/(?!arithmetic)|columns/(stores|column|row_ids)")


def _traced(call, on_line, files):
    def trace(frame, event, _):
        if event == "call":
            return trace if files.search(frame.f_code.co_filename) else None
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)


def lines_of(call, files=WRITERS):
    """Each line that the call runs, with the first and the last time that it does."""
    counts = collections.Counter()
    _traced(call, lambda line: counts.update([line]), files)
    return [(line, visit) for line, count in counts.items() for visit in sorted({1, count})]


def run_with(handler, call, point, files=WRITERS):
    """Run `call`, and `handler` just before this visit to a line."""
    counts = collections.Counter()

    def on_line(line):
        counts[line] += 1
        if (line, counts[line]) == point:
            handler()

    _traced(call, on_line, files)
    assert counts[point[0]] >= point[1], f"{point} was not reached"


def ctrl_c():
    raise KeyboardInterrupt
