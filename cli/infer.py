"""`batchpact infer`: print TypedDicts for the batches that a watched run saw."""

from __future__ import annotations

import argparse
import collections
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .linting import reporting_errors
from .records import RecordError, Run, printable, read_run
from .report import refuse

if TYPE_CHECKING:
    from ..contracts.watching.evidence import Sample


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder that `batchpact run` wrote")


def run(args: argparse.Namespace) -> int:
    return reporting_errors(_infer, args)


def _infer(args: argparse.Namespace) -> int:
    try:
        _, samples = read_samples(args.folder)
    except RecordError as error:
        return refuse(str(error).splitlines())
    from ..contracts.watching.inference import Source

    source = Source()
    for function, arguments in samples.items():
        source.add_function(function, arguments)
    if not source.classes:
        return refuse(
            [f"{args.folder}: the run saw bare arrays, but no batch; `annotate` writes their types"]
        )
    print(source.text(), end="")
    return 0


def read_samples(folder: Path) -> tuple[Run, dict[str, dict[str, list[Sample]]]]:
    """The records, and their samples by function and argument. With one missing, a contract may be wrong."""
    records = read_run(folder)
    if records.damaged:
        raise RecordError("\n".join(records.damaged))
    if not any(line["fields"] for line in records.lines["sample"]):
        raise RecordError(f"{folder}: the run saw no healthy batch to learn from")
    try:
        from ..contracts.watching.evidence import Sample
    except ModuleNotFoundError as error:
        raise RecordError(str(error)) from None

    samples: dict[str, dict[str, list[Sample]]] = collections.defaultdict(
        lambda: collections.defaultdict(list)
    )
    for line in records.lines["sample"]:
        try:
            samples[line["function"]][line["argument"]].append(Sample.from_json(line))
        except (ValueError, TypeError, KeyError):
            raise RecordError(f"{folder}: a sample of {line['function']} is damaged") from None
    for function in sorted({line["function"] for line in records.lines["too_frequent"]}):
        print(printable(f"note: {function} was called too often to learn value rules from"), file=sys.stderr)
    return records, {
        name: seen for name, seen in samples.items() if any(s.fields for each in seen.values() for s in each)
    }
