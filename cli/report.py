"""`batchpact report`: say what a watched run found, and what it did not look at."""

from __future__ import annotations

import argparse
import json
import os
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .records import VERSION, RecordError, Run, printable, read_run

_NOTHING = "NOTHING WAS CHECKED: no known trainer and no --watch function was called with a batch."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder that `batchpact run` wrote")
    parser.add_argument("--format", choices=["text", "json"], default="text")


def run(args: argparse.Namespace) -> int:
    from .linting import reporting_errors  # not at the top, where it would slow the start of `batchpact run`

    return reporting_errors(_report, args)


def _report(args: argparse.Namespace) -> int:
    try:
        records = read_run(args.folder)
    except RecordError as error:
        return refuse([str(error)])
    if records.runs:
        print(json.dumps(as_json(records), indent=2) if args.format == "json" else as_text(records))
    if not any(records.total("checked").values()) and args.format == "json" and not records.damaged:
        print(_NOTHING, file=sys.stderr)
    return refuse(records.damaged) if records.damaged else int(bool(records.lines["violation"]))


def refuse(problems: Iterable[str]) -> int:
    for problem in problems:
        print(f"error: {printable(problem)}", file=sys.stderr)
    return 2


def as_json(records: Run) -> dict[str, Any]:
    return {
        "version": VERSION,
        "calls": records.total("calls"),
        "not_watched": records.not_watched(),
        "violations": records.merged("violation"),
        "mended": records.merged("mended"),
        "failures": records.merged("failure"),
    }


def as_text(records: Run) -> str:
    calls, not_watched = records.total("calls"), records.not_watched()
    watched = {name: count for name, count in calls.items() if name not in not_watched}
    violations, mended, failures = map(records.merged, ("violation", "mended", "failure"))
    sections = [_finding(entry) for entry in violations]
    sections += [_finding(entry, "Mended: ") for entry in mended]
    sections += [_finding(entry, "Not checked, since batchpact itself failed: ") for entry in failures]
    if watched:
        width = len(str(max(watched.values())))
        sections.append(
            ["Calls watched:", *(f"  {count:>{width}}  {name}" for name, count in watched.items())]
        )
    for reason in dict.fromkeys(not_watched.values()):
        names = [name for name in not_watched if not_watched[name] == reason]
        sections.append([f"Not watched ({reason}):", *_by_module(names)])
    sections.append([_summary(records, watched, len(violations), sum(entry["count"] for entry in failures))])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections)


def _by_module(names: list[str]) -> list[str]:
    modules: dict[str, list[str]] = {}
    for name in names:
        module, _, function = name.partition(":")
        modules.setdefault(module, []).append(function)
    lines = (f"  {module}:{', '.join(functions)}" for module, functions in modules.items())
    return [part for line in lines for part in textwrap.wrap(line, 110, subsequent_indent="    ")]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun[-1] == 's' else 's'}"


def _summary(records: Run, watched: dict[str, int], violations: int, failures: int) -> str:
    if not watched:
        return _NOTHING
    processes = len({line["process"] for line in records.lines["calls"]})
    verdict = counted(violations, "violation") if violations else "No violation"
    scope = f"{counted(sum(watched.values()), 'call')} by {counted(processes, 'process')}"
    scope += f" of {len(records.runs)} runs" * (len(records.runs) > 1)
    gaps = [f"{counted(failures, 'check')} failed"] * bool(failures)
    gaps += [f"{counted(len(records.damaged), 'record')} could not be read"] * bool(records.damaged)
    return f"{verdict} in {scope}" + (f", but {' and '.join(gaps)}." if gaps else ".")


def _finding(entry: dict[str, Any], label: str = "") -> list[str]:
    where = {"return": "the result of ", "": ""}.get(entry["argument"], f"argument {entry['argument']} of ")
    first, last, ranks = entry["first_call"], entry["last_call"], entry["ranks"]
    seen = "once" if entry["count"] == 1 else f"{entry['count']} times"
    seen += f", at call {first}" if first == last else f", from call {first} to call {last}"
    if ranks:
        seen += f", on rank{'s' * (len(ranks) > 1)} {_ranges(ranks)}"
    elif entry["processes"] > 1:
        seen += f", in {entry['processes']} processes"
    if isinstance(entry["shard"], int) and "shard" not in entry["problem"]:
        where = f"shard {entry['shard']} of {where}"
    details = {
        "in": where + entry["function"],
        "origin": _short(entry["origin"]),
        "seen": seen,
        "saved": _short(entry["saved"] or ""),
    }
    heading = label + ": ".join(filter(None, (entry["path"], entry["problem"])))
    return [heading, *(f"  {name + ':':<8}{text}" for name, text in details.items() if text)]


def _ranges(ranks: list[int]) -> str:
    """As in "0-6, 8"."""
    present = set(ranks)
    starts, ends = ([rank for rank in ranks if rank + step not in present] for step in (-1, 1))
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


def _short(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
