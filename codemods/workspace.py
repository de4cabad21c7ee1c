"""Run the rules over files, judge each fix against the code around it, and apply those allowed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from . import comments
from .analysis.consumers import ConsumerSearch, Search
from .analysis.scope import Module, Scope
from .edits import Edit, Import, Insert, NodeEdit
from .findings import Consumer, Finding, Fix, Hazard
from .project import Folder, expand_codes
from .rules import RULES
from .source import SourceError, read, room_to_recurse

_MAX_PASSES = 20
_CACHED_MODULES = 128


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
        self._contents: dict[Path, bytes] = {}
        self._wider: dict[Path, list[Path]] = {}
        self._searched: dict[Path, Module] = {}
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
                yield found

    def contents(self, path: Path) -> bytes:
        if path not in self._contents:
            self._contents[path] = read(path)
        return self._contents[path]

    def supply(self, path: Path, data: bytes) -> None:
        """Use these bytes for a file, whatever is on disk."""
        self._contents[path] = data
        self._searched.pop(path, None)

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
        if path in self._searched:
            return contextlib.nullcontext(self._searched[path])
        return contextlib.closing(Module(path, self.contents(path)))

    def _kept(self, path: Path) -> Module:
        """A file that one search has read is likely to be read by the next."""
        module = self._searched.pop(path, None) or Module(path, self.contents(path))
        self._searched[path] = module
        if len(self._searched) > _CACHED_MODULES:
            del self._searched[next(iter(self._searched))]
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
        risks, consumers = self._objections(folder, scope, hazard.fix)
        return finding._replace(edits=hazard.fix.edits, risks=risks, consumers=consumers)

    def _objections(self, folder: Folder, scope: Scope, fix: Fix) -> tuple[list[str], list[Consumer]]:
        risks = list(fix.risks)
        imported = any(isinstance(edit, Import) and edit.module.startswith("batchpact") for edit in fix.edits)
        if imported and not folder.depends_on_batchpact:
            risks.append("it imports batchpact, which the project does not list as a dependency")
        consumers: set[Consumer] = set()
        home = scope.module.path
        for change in fix.changes:
            consumers |= ConsumerSearch(
                scope, change, self._search(home, self.files, set()), thorough=False
            ).consumers
        if fix.changes and not risks and not consumers:
            # Nothing among the files named objects. To call the fix safe, nothing in the project may.
            unreadable: set[Path] = set()
            search = self._search(home, [*self.files, *self._files_around(folder)], unreadable)
            for change in fix.changes:
                found = ConsumerSearch(scope, change, search, thorough=True)
                consumers |= found.consumers
                risks += sorted(found.doubts - set(risks))
            risks += [f"{path.name} may read the batch, but can't be parsed" for path in sorted(unreadable)]
        return risks, sorted({each[:2]: each for each in sorted(consumers)}.values())

    def _files_around(self, folder: Folder) -> list[Path]:
        home = folder.root or folder
        if home.path not in self._wider:
            found = folder.root.python_files(with_excluded=True) if folder.root else folder.path.glob("*.py")
            self._wider[home.path] = [each for each in found if isinstance(each, Path)]
        return self._wider[home.path]

    def _search(self, home: Path, paths: Collection[Path], unreadable: set[Path]) -> Search:
        def search(word: str, pattern: re.Pattern[bytes]) -> Iterator[Module]:
            needle = word.encode()
            matching = {}
            for path in paths:
                with contextlib.suppress(SourceError):
                    if path != home and needle in (data := self.contents(path)) and pattern.search(data):
                        matching[path] = len(data)
            for path in sorted(matching, key=matching.__getitem__):
                try:
                    yield self._kept(path)
                except SourceError:
                    unreadable.add(path)

        return search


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

    module.check_depth()
    data = rewrite(module, edits)
    try:
        return Module(module.path, data)
    except SourceError as error:
        raise SourceError(f"a fix would have broken it ({error}), so it is left as it was") from None
