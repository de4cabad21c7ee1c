"""Run the rules over files, judge each fix against the code around it, and apply those allowed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from . import comments
from .analysis.consumers import ConsumerSearch
from .analysis.passing import Query, Search
from .analysis.scope import Module, Scope
from .edits import Edit, Import, Insert, NodeEdit, builtins_used
from .findings import Consumer, Finding, Fix, Hazard
from .project import Folder, expand_codes
from .rules import RULES
from .source import SourceError, read, room_to_recurse

_MAX_PASSES = 20
_CACHED_FILES = 256

_Files = list[tuple[str, bytes]]


class Fixed(NamedTuple):
    data: bytes
    applied: int
    remaining: list[Finding]


class Workspace:
    """The files of one run. `files` are those to check; `problems` are folders that can't be listed."""

    def __init__(
        self, paths: Sequence[Path], *, select: tuple[str, ...] = (), ignore: tuple[str, ...] = ()
    ) -> None:
        self._select, self._ignore = expand_codes(select), expand_codes(ignore)
        self._top = Folder(Path(os.path.abspath(os.sep)), {})
        self._contents: dict[str, bytes] = {}
        self._listed: dict[Path | None, _Files] = {}
        self._searched: dict[Path, list[Module]] = {}
        self.problems: list[tuple[Path, str]] = []
        self.excluded: list[Path] = []
        found = [file for path in paths for file in self._expand(Path(os.path.abspath(path)))]
        self.files = list({os.path.realpath(file): file for file in reversed(found)}.values())[::-1]

    def _expand(self, path: Path) -> Iterator[Path]:
        if not path.is_dir():
            if self._top.folder(path.parent).excludes(path):
                self.excluded.append(path)
            else:
                yield path
            return
        for found in self._top.folder(path).python_files():
            if isinstance(found, OSError):
                self.problems.append((Path(found.filename), f"can't be listed: {found.strerror}"))
            else:
                yield Path(found)

    def contents(self, path: Path | str) -> bytes:
        if (name := os.fspath(path)) not in self._contents:
            self._contents[name] = read(name)
        return self._contents[name]

    def supply(self, path: Path, data: bytes) -> None:
        """Use these bytes for a file, whatever is on disk."""
        self._contents[os.fspath(path)] = data
        self._searched.clear()
        self._listed.clear()

    def check(self, path: Path) -> list[Finding]:
        with room_to_recurse(), self._opened(path) as module:
            return self._findings(module)

    def fix(self, path: Path, *, unsafe: bool = False) -> Fixed:
        """The file as it would be after its fixes. Nothing is written."""
        allowed = ("safe", "unsafe") if unsafe else ("safe",)
        applied = 0
        with room_to_recurse(), self._opened(path) as original:
            module = original
            for _ in range(_MAX_PASSES):
                findings = self._findings(module)
                chosen = _without_overlaps([each for each in findings if each.fix in allowed])
                if not chosen:
                    return Fixed(module.data, applied, findings)
                module = _rewritten(module, [edit for each in chosen for edit in each.edits])
                applied += len(chosen)
        raise SourceError(f"its fixes did not settle in {_MAX_PASSES} passes, so it is left as it was")

    def _opened(self, path: Path) -> contextlib.AbstractContextManager[Module]:
        return contextlib.closing(Module(path, self.contents(path)))

    def _kept(self, path: Path, word: str) -> Module:
        """What one search has read is likely to be read by the next."""
        parts = self._searched[path] = self._searched.pop(path, [])
        if len(self._searched) > _CACHED_FILES:
            del self._searched[next(iter(self._searched))]
        if not (module := next((each for each in parts if each.around == word or each.covers(word)), None)):
            parts.append(module := Module(path, self.contents(path), around=word))
        return module

    def _findings(self, module: Module) -> list[Finding]:
        folder = self._top.folder(module.path.parent)
        settings = folder.settings
        codes = self._select or (expand_codes(settings.select) or set(RULES)) - expand_codes(settings.ignore)
        declared = comments.declared_producers(module)
        findings: dict[tuple[int, int, str, str], Finding] = {}
        for scope in module.scopes:
            scope.declared = scope in declared or folder.declares(module.path, scope.qualified_name)
            for code in sorted(codes - self._ignore):
                for hazard in RULES[code].find(scope):
                    if not comments.is_suppressed(module, code, hazard):
                        finding = self._finding(folder, scope, code, hazard)
                        findings.setdefault((finding.line, finding.column, code, finding.message), finding)
        return [findings[place] for place in sorted(findings)]

    def _finding(self, folder: Folder, scope: Scope, code: str, hazard: Hazard) -> Finding:
        module = scope.module
        (line, column), (last, end) = module.start(hazard.node), module.end(hazard.node)
        source_line = module.lines[line - 1]
        end = end if last == line else len(source_line.rstrip())
        place = (module.path, line, column + 1, end + 1)
        finding = Finding(*place, code, hazard.message, hazard.advice, scope.qualified_name, source_line)
        if hazard.fix is None:
            return finding
        if hidden := next(filter(scope.shadows, builtins_used(hazard.fix.edits)), None):
            return finding._replace(advice=f"{hazard.advice}; the fix would need the builtin `{hidden}`")
        edits, (risks, consumers) = hazard.fix.edits, self._objections(folder, scope, hazard.fix)
        return finding._replace(edits=edits, risks=risks, consumers=consumers, fixable=bool(edits))

    def _objections(self, folder: Folder, scope: Scope, fix: Fix) -> tuple[list[str], list[Consumer]]:
        risks = list(fix.risks)
        imported = any(isinstance(edit, Import) and edit.module.startswith("batchpact") for edit in fix.edits)
        if imported and not folder.depends_on_batchpact:
            risks.append("it imports batchpact, which the project does not list as a dependency")
        consumers: set[Consumer] = set()
        home = scope.module.path
        for change in fix.changes:
            consumers |= ConsumerSearch(
                scope, change, self._search(home, self._files_named(), set()), thorough=False
            ).consumers
        if fix.changes and not risks and not consumers:
            # Nothing among the files named objects. To call the fix safe, nothing in the project may.
            unreadable: set[Path] = set()
            search = self._search(home, self._files_around(folder), unreadable)
            for change in fix.changes:
                found = ConsumerSearch(scope, change, search, thorough=True)
                consumers |= found.consumers
                risks += sorted(found.doubts - set(risks))
            risks += [f"{path.name} may read the batch, but can't be parsed" for path in sorted(unreadable)]
        return risks, sorted({each[:2]: each for each in sorted(consumers)}.values())

    def _files_named(self) -> _Files:
        if None not in self._listed:
            self._listed[None] = self._smallest_first(self.files)
        return self._listed[None]

    def _files_around(self, folder: Folder) -> _Files:
        home = folder.root or folder
        if home.path not in self._listed:
            found = folder.root.python_files(with_excluded=True) if folder.root else folder.path.glob("*.py")
            around = (each for each in found if not isinstance(each, OSError))
            self._listed[home.path] = self._smallest_first([*self.files, *around])
        return self._listed[home.path]

    def _smallest_first(self, paths: Sequence[Path | str]) -> _Files:
        """So that a search which ends at its first consumers ends soon."""
        files = {}
        for path in paths:
            with contextlib.suppress(SourceError):
                files[os.fspath(path)] = self.contents(path)
        return sorted(files.items(), key=lambda file: len(file[1]))

    def _search(self, home: Path, files: _Files, unreadable: set[Path]) -> Search:
        def search(query: Query) -> Iterator[Module]:
            word, hints = query.word.encode(), [each.encode() for each in query.hints]
            for name, data in _mentioning(files, word, hints):
                if re.search(query.pattern.encode(), data) and (path := Path(name)) != home:
                    try:
                        yield self._kept(path, query.word)
                    except SourceError:
                        unreadable.add(path)

        return search


def _mentioning(files: _Files, word: bytes, hints: list[bytes]) -> Iterator[tuple[str, bytes]]:
    """Those with a hint come as they are met, so that a search may end before all files are sifted."""
    later = []
    for name, data in files:
        if (first := data.find(word)) < 0:
            continue
        if not hints or any(data.find(hint, first) >= 0 for hint in hints):
            yield name, data
        else:
            later.append((name, data))
    yield from later


def _without_overlaps(findings: list[Finding]) -> list[Finding]:
    """Fixes that touch the same lines wait for the next pass, when the rules see the code as it then is."""
    taken: set[int] = set()
    chosen = []
    for finding in findings:
        nodes = (edit for edit in finding.edits if not isinstance(edit, Import))
        lines = {line for edit in nodes for line in _lines(edit)}
        if taken.isdisjoint(lines):
            taken |= lines
            chosen.append(finding)
    return chosen


def _lines(edit: NodeEdit) -> range:
    last = edit.node.lineno if isinstance(edit, Insert) else edit.node.end_lineno or 0
    return range(edit.node.lineno, last + 1)


def _rewritten(module: Module, edits: list[Edit]) -> Module:
    from .rewrite import rewrite  # libcst takes longer to import than a file takes to check

    data = rewrite(module, edits)
    try:
        return Module(module.path, data)
    except SourceError as error:
        raise SourceError(f"a fix would have broken it ({error}), so it is left as it was") from None
