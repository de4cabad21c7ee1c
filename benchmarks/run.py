"""Run the benchmarks and print a Markdown table: `python benchmarks/run.py [NAME...] [--json FILE]`."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
from pathlib import Path

from harness import Result

NAMES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))


def table_row(result: Result) -> str:
    unit = "×" if result.unit == "x" else f" {result.unit}"  # noqa: RUF001
    bounds = (("≥", result.at_least), ("≤", result.at_most))
    target = ", ".join(f"{sign} {bound:g}{unit}" for sign, bound in bounds if bound is not None)
    verdict = "" if result.met else " **missed**"
    cells = (result.work, result.against, f"{result.value:.3g}{unit}", target + verdict, result.detail)
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)}")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    print("| Work | Against | Measured | Target | Detail |\n|---|---|---|---|---|")
    records = []
    for name in args.names or NAMES:
        for result in importlib.import_module(f"bench_{name}").run():
            print(table_row(result), flush=True)
            records.append({"benchmark": name, "met": result.met, **dataclasses.asdict(result)})
    if args.json:
        args.json.write_text(json.dumps(records, indent=1))


if __name__ == "__main__":
    main()
