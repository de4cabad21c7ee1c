"""`batchpact annotate`: write the contracts that a run has shown into the source of its watched functions."""

from __future__ import annotations

import argparse
import collections
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..codemods.annotate import Contracts, Module
from ..codemods.source import Source, SourceError, read, room_to_recurse
from . import rewriting
from .infer import read_samples
from .linting import reporting_errors
from .records import RecordError, printable
from .report import counted, refuse

if TYPE_CHECKING:
    from ..contracts.watching.evidence import Sample

    Samples = dict[str, list[Sample]]

_INSTALLED = {"site-packages", "dist-packages"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="the folder that `batchpact run` wrote")
    add("paths", type=Path, nargs="*", metavar="PATH", help="change only files in these (default: .)")
    add("--diff", action="store_true", help="print a patch and change no file")


def run(args: argparse.Namespace) -> int:
    return reporting_errors(_annotate_all, args)


def _annotate_all(args: argparse.Namespace) -> int:
    if missing := [f"{path}: no such file or folder" for path in args.paths if not path.exists()]:
        return refuse(missing)
    try:
        records, samples = read_samples(args.folder)
    except RecordError as error:
        return refuse(str(error).splitlines())
    roots = [path.resolve() for path in args.paths or [Path()]]
    files: dict[Path, dict[str, Samples]] = collections.defaultdict(dict)
    for line in records.lines["definition"]:
        path = Path(line["file"]).resolve()
        if line["function"] in samples and path.suffix == ".py" and _is_chosen(path, roots):
            files[path][line["qualname"]] = samples[line["function"]]
    if not files:
        where = ", ".join(map(str, args.paths)) or "the current folder"
        return refuse(
            [f"no function that the run saw a batch in is defined in {where}; `infer` prints the contracts"]
        )
    counts, problems = [], []
    for path, functions in sorted(files.items()):
        try:
            with room_to_recurse():
                counts.append(_annotate(path, functions, args.diff))
        except SourceError as error:
            problems.append(f"{path}: {error}")
    verb, changed = "Would annotate" if args.diff else "Annotated", sum(map(bool, counts))
    print(f"{verb} {counted(sum(counts), 'function')} in {counted(changed, 'file')}.", file=sys.stderr)
    return refuse(problems) if problems else int(args.diff and changed > 0)


def _is_chosen(path: Path, roots: list[Path]) -> bool:
    """An installed package is the user's to change only if they name it, and not just a folder above it."""
    return any(
        path.is_relative_to(root) and _INSTALLED.isdisjoint(path.relative_to(root).parts) for root in roots
    )


def _annotate(path: Path, functions: dict[str, Samples], is_diff: bool) -> int:
    """Returns how many functions get a contract."""
    from ..contracts.watching import inference

    old = read(path)
    module = Module(old, Source(path, old).tree)
    open_names = {}
    for qualname in functions:
        if qualname not in module.functions:
            _note(path, f"{qualname} is left as it is: there is no such def at the top level or in a class")
        elif names := module.unresolved(qualname):
            _note(
                path, f"{qualname} is left as it is: @checked needs {', '.join(names)} outside TYPE_CHECKING"
            )
        else:
            open_names[qualname] = module.unannotated(qualname)
    source = inference.Source(module.names(list(open_names)))
    hints = {}
    for name in filter(open_names.__contains__, module.functions):  # in the order of the source
        if added := source.add_function(name, functions[name], open_names[name]):
            hints[name] = added
        elif not module.is_checked(name):
            reason = "its batches have annotations already, or were of several kinds"
            _note(path, f"{name} is left as it is: {reason}")
    if not hints:
        return 0
    decorators = {name: source.use("checked") for name in hints if not module.is_checked(name)}
    contracts = Contracts(hints, list(source.classes.values()), source.imports, decorators)
    folders = Path(), Path("src"), path.parent
    new = module.with_contracts(
        contracts, lambda name: any((at / name).is_dir() or (at / f"{name}.py").exists() for at in folders)
    )
    if is_diff:
        sys.stdout.buffer.write(rewriting.patch(path, old, new))
        sys.stdout.flush()
    else:
        rewriting.write(path, old, new)
    return len(hints)


def _note(path: Path, text: str) -> None:
    print(printable(f"note: {path}: {text}"), file=sys.stderr)
