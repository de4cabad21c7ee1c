"""`batchpact rule`: explain a rule, or list them all."""

from __future__ import annotations

import argparse
import sys
import textwrap

from ..codemods.rules import RULES
from ..codemods.rules.rule import Rule
from .linting import reporting_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "code", nargs="?", metavar="CODE", help="such as BP201; leave it out to list the rules"
    )


def run(args: argparse.Namespace) -> int:
    return reporting_errors(_explain, args)


def _explain(args: argparse.Namespace) -> int:
    if args.code is None:
        for each in RULES.values():
            print(f"{each.code}  {each.summary}" + ("" if each.default else " (off unless selected)"))
        return 0
    rule = RULES.get(args.code.upper())
    if rule is None:
        print(f"error: no rule has the code {args.code!r}; the codes are {', '.join(RULES)}", file=sys.stderr)
        return 2
    print(_describe(rule))
    return 0


def _describe(rule: Rule) -> str:
    parts = [f"{rule.code} ({rule.name}): {rule.summary}", rule.explanation.strip()]
    for example in rule.failing:
        parts += [f"Reported: {example.title}", _indented(example.before)]
        if example.after:
            parts += [f"  becomes ({'safe' if example.safe else 'unsafe'} fix)", _indented(example.after)]
    for example in rule.passing:
        parts += [f"Not reported: {example.title}", _indented(example.before)]
    return "\n\n".join(parts)


def _indented(code: str) -> str:
    return textwrap.indent(textwrap.dedent(code).strip("\n"), "    ").rstrip()
