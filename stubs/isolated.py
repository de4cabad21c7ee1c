"""Run mypy on single files, apart from their project: no settings are read and no imports are followed."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from mypy import build
from mypy.errors import CompileError
from mypy.modulefinder import BuildSource
from mypy.nodes import MypyFile
from mypy.options import Options
from mypy.plugin import FunctionContext
from mypy.server.subexpr import get_subexpressions

from .plugin import MESSAGE, RAGGED_WRITE, RaggedPlugin, has_noqa
from .writes import is_mark

# What would make mypy's parser drop code or give up, and a harmless text of the same length.
_DISARMED = (
    (r"^#(?= mypy: (?!.*ragged-write)).", "##"),  # `ignore-errors` drops the bodies of functions
    (r"^([ \t]*#[ \t]*type):", r"\1 "),  # an ignore on a line of its own drops the file
    (r"(#[ \t]*type):(?![ \t]*ignore\b)", r"\1 "),  # prose after `# type:` is a syntax error
    (r"^assert\b(?=.*\bsys\.)", "not   "),  # an assertion of another platform drops the rest of the file
)
# A relative import that climbs out of the top package would stop mypy, so each file is given a deep one.
_PACKAGE = "_." * 16
_NEWEST_SYNTAX = (3, 14)


class _RecordingPlugin(RaggedPlugin):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.allowed: set[tuple[str, int, int]] = set()

    def allow(self, ctx: FunctionContext) -> None:
        self.allowed.add((ctx.api.path, ctx.context.line, ctx.context.column))


class Write(NamedTuple):
    path: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}: error: {MESSAGE}  [{RAGGED_WRITE.code}]"


def check_sources(sources: Mapping[str, str]) -> tuple[list[Write], list[str]]:
    """Return the findings in these texts, given by path, and the errors that kept any from being checked."""
    os.environ.pop("MYPYPATH", None)
    sys.setrecursionlimit(2**14)  # as the `mypy` command does
    try:
        return list(_findings(sources)), []
    except CompileError as error:
        if len(sources) == 1:
            (path,) = sources
            return [], [message.replace(_alias(0), path) for message in error.messages]
    # One syntax error stops a whole run, and the other files still deserve an answer.
    findings, failures = [], []
    for path, text in sources.items():
        found, failed = check_sources({path: text})
        findings += found
        failures += failed
    return findings, failures


def _findings(sources: Mapping[str, str]) -> Iterator[Write]:
    """Every marked write that mypy did not allow.

    mypy's own errors would leave out code that it takes for unreachable, as it often does in untyped code.
    """
    options = _options()
    plugin = _RecordingPlugin(options)
    modules = [
        BuildSource(_alias(number), f"{_PACKAGE}file{number}", _disarm(text))
        for number, text in enumerate(sources.values())
    ]
    # With `alt_lib_path` mypy leaves the working directory alone, where a `types.py` would stop it.
    result = build.build(modules, options, alt_lib_path=os.devnull, extra_plugins=[plugin])
    for path, module in zip(sources, modules, strict=True):
        if RAGGED_WRITE in result.graph[module.module].options.disabled_error_codes:
            continue
        tree = result.files[module.module]
        marks = [node for node in get_subexpressions(tree) if is_mark(node)]
        for line, column, end_line in sorted({(m.line, m.column, m.end_line or m.line) for m in marks}):
            silenced = _is_ignored(tree, line, end_line) or has_noqa(sources[path], line, end_line)
            if (tree.path, line, column) not in plugin.allowed and not silenced:
                yield Write(path, line, column + 1)


def _options() -> Options:
    options = Options()
    options.cache_dir = str(Path(".mypy_cache", "batchpact"))
    options.check_untyped_defs = True
    options.follow_imports = "skip"
    options.ignore_missing_imports = True
    options.preserve_asts = True
    options.python_executable = None  # no site-packages
    options.python_version = max(sys.version_info[:2], _NEWEST_SYNTAX)
    return options


def _alias(number: int) -> str:
    """A path that doesn't exist: given a real one, mypy reads the file and not the text it was handed."""
    return f"<file{number}>"


def _disarm(text: str) -> str:
    for pattern, replacement in _DISARMED:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return text


def _is_ignored(tree: MypyFile, first_line: int, last_line: int) -> bool:
    comments = (tree.ignored_lines.get(line) for line in range(first_line, last_line + 1))
    return any(codes == [] or RAGGED_WRITE.code in codes for codes in comments if codes is not None)
