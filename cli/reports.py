"""Findings as full or concise text, JSON, GitHub annotations and SARIF."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..codemods.findings import Finding
from ..codemods.rules import RULES

Problems = Sequence[tuple[Path, str]]
_MAX_CONSUMERS = 8


def shown(path: Path) -> str:
    """Relative to the working folder if it is inside it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def printable(words: str) -> str:
    """One line that neither a terminal nor a CI runner can take for a command."""
    if not words.isprintable():
        words = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in words)
    return f"./{words}" if words.lstrip().startswith("::") else words


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("x") else "s")


def fix_hint(findings: Sequence[Finding]) -> str:
    safe, unsafe = (sum(each.fix == kind for each in findings) for kind in ("safe", "unsafe"))
    hints = [f" `batchpact fix` fixes {safe}." if safe else ""]
    return "".join([*hints, f" `batchpact fix --unsafe-fixes` fixes {safe + unsafe}." if unsafe else ""])


def _notes(finding: Finding, limit: int | None = None) -> list[str]:
    label = {"safe": "fix (safe)", "unsafe": "fix (unsafe)", None: "fix (by hand)"}[finding.fix]
    notes = [f"{label}: {finding.advice}", *(f"unsafe: {risk}" for risk in finding.risks)]
    verdict = "unsafe" if finding.fix else "a rewrite could break"
    notes += [f"{verdict}: {shown(each.path)}:{each.line} {each.how}" for each in finding.consumers[:limit]]
    if limit and len(finding.consumers) > limit:
        notes.append(f"and {len(finding.consumers) - limit} more, which --format json lists")
    return list(map(printable, notes))


def text(findings: Sequence[Finding], problems: Problems = ()) -> str:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    bold, red, plain = ("\x1b[1m", "\x1b[1;31m", "\x1b[0m") if colour else ("", "", "")
    lines = []
    for each in findings:
        gutter = " " * len(str(each.line))
        start, end = (
            len(printable(each.source_line[: column - 1].expandtabs(4)))
            for column in (each.column, each.end_column)
        )
        lines += [
            f"{bold}{_place(each)}{plain} {red}{each.code}{plain} {printable(each.message)}",
            f" {each.line} | {printable(each.source_line.expandtabs(4))}",
            f" {gutter} | {' ' * start}{red}{'^' * max(1, end - start)}{plain}",
            *(f" {gutter} = {note}" for note in _notes(each, _MAX_CONSUMERS)),
            "",
        ]
    return "".join(line + "\n" for line in lines)


def _place(finding: Finding) -> str:
    return f"{printable(shown(finding.path))}:{finding.line}:{finding.column}:"


def _concise(findings: Sequence[Finding], problems: Problems) -> str:
    endings = {"safe": " [safe fix]", "unsafe": " [unsafe fix]", None: ""}
    return "".join(
        f"{_place(each)} {each.code} {printable(each.message)}{endings[each.fix]}\n" for each in findings
    )


def _dumped(document: object) -> str:
    import json

    return json.dumps(document, indent=2) + "\n"


def _json(findings: Sequence[Finding], problems: Problems) -> str:
    records = [
        {
            "path": shown(each.path),
            "line": each.line,
            "column": each.column,
            "code": each.code,
            "message": each.message,
            "fix": each.fix,
            "advice": each.advice,
            "unsafe_because": list(each.risks),
            "consumers": [{"path": shown(c.path), "line": c.line, "how": c.how} for c in each.consumers],
        }
        for each in findings
    ]
    return _dumped(records)


def _github(findings: Sequence[Finding], problems: Problems) -> str:
    def escaped(value: object, special: str = "%\r\n") -> str:
        return "".join(f"%{ord(each):02X}" if each in special else printable(each) for each in str(value))

    def command(message: str, **properties: object) -> str:
        listed = ",".join(name + "=" + escaped(value, "%\r\n:,") for name, value in properties.items())
        return f"::error {listed}::{escaped(message)}\n"

    lines = [
        command(
            "\n".join([f"{each.code} {each.message}", *_notes(each, _MAX_CONSUMERS)]),
            file=shown(each.path),
            line=each.line,
            col=each.column,
            endColumn=each.end_column,
            title=f"batchpact {each.code}",
        )
        for each in findings
    ]
    return "".join(
        [*lines, *(command(cause, file=shown(path), title="batchpact") for path, cause in problems)]
    )


def _sarif(findings: Sequence[Finding], problems: Problems) -> str:
    from importlib.metadata import version
    from urllib.parse import quote

    def location(path: Path, **region: int) -> dict[str, Any]:
        relative = Path(shown(path))
        uri = path.as_uri() if relative.is_absolute() else quote(os.fsencode(relative.as_posix()))
        return {
            "physicalLocation": {"artifactLocation": {"uri": uri}, **({"region": region} if region else {})}
        }

    rules = [
        {
            "id": rule.code,
            "name": rule.name,
            "shortDescription": {"text": rule.summary},
            "fullDescription": {"text": " ".join(rule.explanation.split("\n\n")[0].split())},
            "help": {"text": rule.explanation},
        }
        for rule in RULES.values()
    ]
    results = [
        {
            "ruleId": each.code,
            "ruleIndex": list(RULES).index(each.code),
            "level": "error",
            "message": {"text": "\n".join([each.message, *_notes(each, _MAX_CONSUMERS)])},
            "locations": [
                location(each.path, startLine=each.line, startColumn=each.column, endColumn=each.end_column)
            ],
            "relatedLocations": [
                {
                    "id": index,
                    "message": {"text": consumer.how},
                    **location(consumer.path, startLine=consumer.line),
                }
                for index, consumer in enumerate(each.consumers)
            ],
            "properties": {"fix": each.fix},
        }
        for each in findings
    ]
    notices = [
        {"level": "error", "message": {"text": cause}, "locations": [location(path)]}
        for path, cause in problems
    ]
    run = {
        "tool": {"driver": {"name": "batchpact", "version": version("batchpact"), "rules": rules}},
        "columnKind": "unicodeCodePoints",
        # GitHub drops the whole upload of a run that says it failed, so a bad file is only a notification.
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notices}],
        "results": results,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return _dumped({"$schema": schema, "version": "2.1.0", "runs": [run]})


FORMATS: dict[str, Callable[[Sequence[Finding], Problems], str]] = {
    "text": text,
    "concise": _concise,
    "json": _json,
    "github": _github,
    "sarif": _sarif,
}
