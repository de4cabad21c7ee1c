"""Run the rules over files, judge each fix against the code around it, and apply those allowed."""

from __future__ import annotations

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .analysis.scope import Module, Scope
from .baseline import Baseline, spellings
from .comments import Suppressions, declared_producers
from .edits import DropUse, Edit, Import, Insert, NodeEdit, builtins_used, settled
from .findings import Finding, Fix, Hazard
from .project.folders import Folder
from .project.settings import expand_codes
from .readers.search import Readers
from .rules import RULES
from .source import SourceError, read, room_to_recurse

_MAX_PASSES = 100
_CACHED_FILES = 256
_UNUSED_NOQA = "BP001"


class Fixed(NamedTuple):
    data: bytes
    applied: int
    remaining: list[Finding]


class Workspace:
    """The files of one run. `files` are those to check; `problems` are folders that can't be listed.

    The keywords are the command's options, which go before a project's settings.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        select: tuple[str, ...] = (),
        extend_select: tuple[str, ...] = (),
        ignore: tuple[str, ...] = (),
        baseline: Path | None = None,
    ) -> None:
        self._select, self._extend, self._ignore = map(expand_codes, (select, extend_select, ignore))
        self._baseline = baseline
        self._baselines: dict[Path, Baseline] = {}
        self._top = Folder(Path(os.path.abspath(os.sep)), {})
        self._contents: dict[str, bytes] = {}
        self._listed: dict[Path, list[tuple[str, bytes]]] = {}
        self._searched: dict[str, Module | None] = {}
        self.problems: list[tuple[Path, str]] = []
        self.excluded: list[Path] = []
        found = [file for path in paths for file in self._expand(Path(os.path.abspath(path)))]
        # Of the names that a file has, the first that is no link: a patch cannot be applied through one.
        names: dict[str, list[Path]] = defaultdict(list)
        for file in found:
            names[os.path.realpath(file)].append(file)
        self.files = [min(each, key=os.path.islink) for each in names.values()]

    def _expand(self, path: Path) -> Iterator[Path]:
        if not os.path.isdir(path):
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

    def baseline_path(self, path: Path) -> Path | None:
        """The baseline that holds for a file."""
        return self._baseline or self._top.folder(path.parent).settings.baseline

    def unexcused(self, path: Path, findings: list[Finding]) -> list[Finding]:
        """A file's findings, without those that its baseline holds."""
        if (stored := self.baseline_path(path)) is None:
            return findings
        if stored not in self._baselines:
            self._baselines[stored] = Baseline(stored)
        return self._baselines[stored].new(findings)

    def check(self, path: Path) -> list[Finding]:
        """All findings, those in a baseline too."""
        with room_to_recurse(), self._opened(path) as module:
            return self._findings(module)

    def fix(self, path: Path, *, unsafe: bool = False) -> Fixed:
        """The file as it would be after the fixes of its unexcused findings. Nothing is written."""
        allowed = ("safe", "unsafe") if unsafe else ("safe",)
        applied = 0
        with room_to_recurse(), self._opened(path) as original:
            module = original
            for _ in range(_MAX_PASSES):
                findings = self.unexcused(path, self._findings(module))
                chosen = _without_overlaps([each for each in findings if each.fix in allowed])
                if not chosen:
                    return Fixed(module.data, applied, findings)
                module = _rewritten(module, settled(edit for each in chosen for edit in each.edits))
                applied += len(chosen)
        raise SourceError(f"its fixes did not settle in {_MAX_PASSES} passes, so it is left as it was")

    def _opened(self, path: Path) -> contextlib.AbstractContextManager[Module]:
        return contextlib.closing(Module(path, self.contents(path)))

    def skipped_codes(self, path: Path) -> set[str]:
        """The rules that the settings choose for a file, and that the command's options leave out."""
        folder = self._top.folder(path.parent)
        return _chosen_by(folder) - folder.ignored_codes(path) - self._codes(folder, path)

    def _codes(self, folder: Folder, path: Path) -> set[str]:
        return (
            ((self._select or _chosen_by(folder)) | self._extend) - self._ignore - folder.ignored_codes(path)
        )

    def _findings(self, module: Module) -> list[Finding]:
        folder = self._top.folder(module.path.parent)
        codes, declared = self._codes(folder, module.path), declared_producers(module)
        suppressions = Suppressions(module)
        findings: dict[tuple[int, int, str, str], Finding] = {}
        finders = codes.union(*(RULES[code].formerly for code in codes))
        for scope in module.scopes:
            scope.declared = scope in declared or folder.declares(module.path, scope.qualified_name)
            for finder in (each for each in RULES.values() if each.code in finders or _UNUSED_NOQA in codes):
                for hazard in finder.find(scope):
                    code = hazard.moved_to or finder.code
                    if not suppressions.silence((code, *RULES[code].formerly), hazard) and code in codes:
                        found = self._finding(folder, scope, code, hazard)
                        findings.setdefault((found.line, found.column, code, found.message), found)
        for line, column, code in suppressions.unused() if _UNUSED_NOQA in codes else ():
            content, message = module.lines[line - 1], f"`noqa: {code}` silences nothing"
            place = (module.path, line, column + 1, len(content) + 1)
            found = Finding(
                *place, _UNUSED_NOQA, message, f"remove `{code}` from the comment", "", content, [code]
            )
            findings[line, column + 1, _UNUSED_NOQA, message] = found
        return [findings[place] for place in sorted(findings)]

    def _finding(self, folder: Folder, scope: Scope, code: str, hazard: Hazard) -> Finding:
        module = scope.module
        line, start, end = module.first_line(hazard.node)
        finding = Finding(
            *(module.path, line, start + 1, end + 1),
            *(code, hazard.message, hazard.advice, scope.qualified_name, module.lines[line - 1]),
            spellings=spellings(module, hazard),
        )
        return self._judged(folder, scope, finding, hazard.fix) if hazard.fix else finding

    def _judged(self, folder: Folder, scope: Scope, finding: Finding, fix: Fix) -> Finding:
        """The finding with its fix, or with the readers that keep it from having one."""
        edits, risks = list(fix.edits), list(fix.risks)
        imported = any(isinstance(edit, Import) and edit.module.startswith("batchpact") for edit in edits)
        if imported and not folder.depends_on_batchpact:
            risks.append("it imports batchpact, which the project does not list as a dependency")
        if fix.change:
            readers = Readers(scope, fix.change, lambda word: self._search(folder, scope.module, word, risks))
            if readers.broken:
                return finding._replace(consumers=sorted(readers.broken))
            edits += readers.mends
            risks += readers.risks
            finding = finding._replace(
                consumers=list({each[:2]: each for each in sorted(readers.others)}.values())
            )
        if hidden := next(filter(scope.shadows, builtins_used(edits)), None):
            return finding._replace(
                advice=f"{finding.advice}; the fix would need the builtin `{hidden}`", consumers=()
            )
        risks = list(dict.fromkeys(risks))
        return finding._replace(advice=fix.advice or finding.advice, edits=edits, risks=risks, fixable=True)

    def _search(self, folder: Folder, home: Module, words: str, risks: list[str]) -> Iterator[Module]:
        """The project's other files in which these whole words stand."""
        encoded = {words.encode(), words.encode("latin-1", "replace")}
        for name, data in self._files_around(folder):
            if name == os.fspath(home.path) or not any(_stand_in(each, data) for each in encoded):
                continue
            if module := self._kept(name, data):
                yield module
            else:
                risks.append(f"{os.path.basename(name)} may read the batch, but can't be parsed")

    def _kept(self, name: str, data: bytes) -> Module | None:
        """What one search has read is likely to be read by the next."""
        if name not in self._searched:
            if len(self._searched) >= _CACHED_FILES:
                del self._searched[next(iter(self._searched))]
            self._searched[name] = None
            with contextlib.suppress(SourceError):
                self._searched[name] = Module(Path(name), data)
        return self._searched[name]

    def _files_around(self, folder: Folder) -> list[tuple[str, bytes]]:
        """Smallest first, so that a search which ends at its first broken reader ends soon."""
        home = folder.root or folder
        if home.path not in self._listed:
            found = folder.root.python_files(with_excluded=True) if folder.root else folder.path.glob("*.py")
            files = {}
            for path in (*self.files, *found):
                with contextlib.suppress(SourceError):
                    if not isinstance(path, OSError):
                        files[os.fspath(path)] = self.contents(path)
            self._listed[home.path] = sorted(files.items(), key=lambda file: (len(file[1]), file[0]))
        return self._listed[home.path]


def _chosen_by(folder: Folder) -> set[str]:
    settings = folder.settings
    chosen = expand_codes(settings.select) or {code for code, rule in RULES.items() if rule.default}
    return (chosen | expand_codes(settings.extend_select)) - expand_codes(settings.ignore)


def _stand_in(words: bytes, data: bytes) -> bool:
    """Whether the words are there, however they are spaced, and not just as part of longer ones."""
    if words.rpartition(b" ")[2] not in data:
        return False
    first, *rest = map(re.escape, words.split(b" "))
    # A pattern that begins with a literal is found much faster, so this one looks back after its first word.
    pattern = rb"[\s\\]+".join([rb"%s(?<!\w%s)" % (first, first), *rest]) + rb"(?!\w)"
    return bool(re.search(pattern, data))


def _without_overlaps(findings: list[Finding]) -> list[Finding]:
    """Fixes that touch the same lines wait for the next pass, when the rules see the code as it then is."""
    taken: set[int] = set()
    chosen = []
    for finding in findings:
        nodes = (edit for edit in finding.edits if not isinstance(edit, Import | DropUse))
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
