"""`batchpact compare-per`: find where two prioritized replay runs first diverge, and say why."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import per_bits
from .per_bits import Difference, Spread
from .per_dumps import BUFFERS, Buffer, DumpError, Layout, Run

_CAUSES = {"A": "seeding", "B": "tree walk", "C": "tree rebuild"}
_REMEDIES = {
    "A": "Give both runs one seed, and draw from a counter-based generator keyed by that seed, the draw "
    "number and the position in the batch. Take nothing from the clock, a thread id or a global generator.",
    "B": "Walk the tree with integer masses and half-open intervals, so no float comparison picks a leaf.",
    "reordered": "Write each index at its own position in the batch, not through an atomic counter or in "
    "the order that threads finish.",
    "C": "Keep the sums in integers, or rebuild each parent from its children in a fixed order. Float "
    "atomics add in a different order on every run.",
    "leaves": "The runs wrote different priorities. Check that the TD errors are deterministic, that one "
    "rule picks the winner among duplicate indices, and that priority**alpha is computed in one way.",
    "unused": "Clear the tree's memory when it is allocated, then dump both runs again.",
}
_EXIT_CODES = {"identical": 0, "diverged": 1, "error": 2}


@dataclass
class Step:
    number: int
    pairs: dict[str, tuple[Buffer, Buffer]] = field(default_factory=dict)
    differences: dict[str, Difference] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


@dataclass
class Verdict:
    step: int
    hypothesis: str
    finding: str
    remedy: str
    details: dict[str, object] = field(default_factory=dict)


@dataclass
class Report:
    steps: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    verdict: Verdict | None = None
    error: str | None = None

    @property
    def status(self) -> str:
        return "diverged" if self.verdict else "error" if self.error else "identical"


def _batch_size(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_a", type=Path, metavar="RUN_A", help="a folder of step_N_{prng,indices,tree}.bin"
    )
    parser.add_argument("run_b", type=Path, metavar="RUN_B", help="the same from another run")
    parser.add_argument("--b-size", type=_batch_size, metavar="N", help="require N indices at every step")
    parser.add_argument("--format", choices=["text", "json"], default="text")


def _compare_step(runs: tuple[Run, Run], number: int, batch_size: int | None) -> Step:
    step = Step(number)
    for name in BUFFERS:
        try:
            a, b = (run.buffer(number, name) for run in runs)
            for buffer in (a, b):
                if name == "indices" and batch_size not in (None, buffer.entries):
                    raise DumpError(
                        f"{buffer.path} has {buffer.entries} indices, but --b-size is {batch_size}"
                    )
            if a.entries != b.entries:
                raise DumpError(f"{a.path} has {a.entries} entries, but {b.path} has {b.entries}")
            step.pairs[name] = a, b
            if difference := per_bits.first_difference(a, b, range(a.entries)):
                step.differences[name] = difference
        except (DumpError, OSError) as error:
            step.problems[name] = str(error)
    return step


def _first_leaf(layout: Layout, tree: Buffer) -> int:
    return layout.first_leaf or tree.entries // 2


def _node_name(index: int, layout: Layout, tree: Buffer) -> str:
    if index >= (first_leaf := _first_leaf(layout, tree)):
        return f"leaf {index - first_leaf}"
    return "unused" if index < layout.root else "root" if index == layout.root else "a sum"


def _describe(spread: Spread, singular: str, plural: str, unit: str) -> str:
    text = f"1 {singular} differs" if spread.differing == 1 else f"{spread.differing} {plural} differ"
    if spread.differing > spread.with_nan:
        bound = "by" if spread.differing == 1 else "by up to"
        text += f" {bound} {spread.max_distance} {unit}{'s' * (spread.max_distance != 1)}"
    return text + (f" ({spread.with_nan} with a NaN)" if spread.with_nan else "")


def _explain_tree(step: Step, layout: Layout) -> Verdict:
    a, b = step.pairs["tree"]
    first_leaf, unit = _first_leaf(layout, a), "ulp" if a.code == "f" else "unit"
    sums = per_bits.spread(a, b, range(layout.root, first_leaf))
    leaves = per_bits.spread(a, b, range(first_leaf, a.entries))
    about_sums = _describe(sums, "sum", "sums", unit)
    if leaves.differing:
        finding, remedy = (
            f"The leaves differ: {_describe(leaves, 'leaf', 'leaves', unit)}; {about_sums}.",
            "leaves",
        )
    elif sums.differing:
        finding, remedy = f"Only sums differ, over equal leaves: {about_sums}.", "C"
    else:
        finding, remedy = "Every node is equal, but not the unused entry before the root.", "unused"
    details: dict[str, object] = {
        "unit": unit,
        "leaves": dataclasses.asdict(leaves),
        "sums": dataclasses.asdict(sums),
    }
    return Verdict(step.number, "C", finding, _REMEDIES[remedy], details)


def _explain(step: Step, layout: Layout) -> Verdict:
    if "prng" in step.differences:
        return Verdict(step.number, "A", "The generators are in different states.", _REMEDIES["A"])
    if "tree" in step.differences:
        return _explain_tree(step, layout)
    reordered = per_bits.is_reordering(*step.pairs["indices"])
    outcome = "the same indices in another order" if reordered else "different indices"
    finding = f"Equal generators and trees gave {outcome}."
    return Verdict(
        step.number, "B", finding, _REMEDIES["reordered" if reordered else "B"], {"reordered": reordered}
    )


def _outcome(step: Step, name: str, layout: Layout) -> tuple[str, dict[str, object]]:
    """One buffer's result, as text and as JSON."""
    if name in step.problems:
        return f"not compared: {step.problems[name]}", {"status": "error", "error": step.problems[name]}
    if (found := step.differences.get(name)) is None:
        return "equal", {"status": "equal"}
    node = f" ({_node_name(found.index, layout, step.pairs[name][0])})" if name == "tree" else ""
    record = {"status": "differs", "index": found.index, "a": found.a.as_json(), "b": found.b.as_json()}
    return f"first differs at [{found.index}]{node}: {found.a} != {found.b}", record


def _record(step: Step, layout: Layout, report: Report, show: bool) -> None:
    outcomes = {name: _outcome(step, name, layout) for name in BUFFERS}
    report.steps.append({"step": step.number} | {name: record for name, (_, record) in outcomes.items()})
    if show and (step.problems or step.differences):
        print(
            f"step {step.number}:", *(f"  {name:<7} {text}" for name, (text, _) in outcomes.items()), sep="\n"
        )
    elif show:
        print(f"step {step.number}:", ", ".join(f"{name} equal" for name in BUFFERS))


def _compare(args: argparse.Namespace, report: Report) -> None:
    a, b = runs = Run(args.run_a), Run(args.run_b)
    if a.layout != b.layout:
        raise DumpError(
            f"the runs can't be compared: {a.folder} has {a.layout}, and {b.folder} has {b.layout}"
        )
    if a.folder.samefile(b.folder):
        report.notes.append("RUN_A and RUN_B are the same folder")
    for name in sorted(a.settings.keys() | b.settings.keys()):
        if a.settings.get(name) != b.settings.get(name):
            report.notes.append(
                f"the runs differ in {name}: {a.settings.get(name)} != {b.settings.get(name)}"
            )
    for number in sorted(a.steps | b.steps):
        step = _compare_step(runs, number, args.b_size)
        _record(step, a.layout, report, show=args.format == "text")
        # After a step that wasn't compared, a divergence may not be the first, so it gets no verdict.
        if report.status == "identical" and step.problems:
            report.error = next(iter(step.problems.values()))
        elif report.status == "identical" and step.differences:
            report.verdict = _explain(step, a.layout)


def _print_conclusion(report: Report) -> None:
    for note in report.notes:
        print(f"note: {note}")
    if verdict := report.verdict:
        print(f"\nDiverged at step {verdict.step}.")
        print(f"HYPOTHESIS {verdict.hypothesis}: {_CAUSES[verdict.hypothesis]}")
        print(f"{verdict.finding}\nRemedy: {verdict.remedy}")
    elif report.error:
        print(f"error: {report.error}", file=sys.stderr)
    else:
        print(f"\nThe runs are identical over {len(report.steps)} step{'s' * (len(report.steps) != 1)}.")


def run(args: argparse.Namespace) -> int:
    report = Report()
    try:
        _compare(args, report)
    except (DumpError, OSError) as error:
        report.error = str(error)
    if args.format == "json":
        verdict = report.verdict and {"cause": _CAUSES[report.verdict.hypothesis], **vars(report.verdict)}
        print(
            json.dumps({"version": 1, "status": report.status, **vars(report), "verdict": verdict}, indent=1)
        )
    else:
        _print_conclusion(report)
    return _EXIT_CODES[report.status]
