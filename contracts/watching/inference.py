"""Write the source of a contract from what was seen."""

from __future__ import annotations

import json
import keyword
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jaxtyping

from ..base.errors import ContractError
from ..ragged import layout
from ..values import show
from .axes import name_axes
from .evidence import BATCHES, Evidence, Sample
from .guesses import Guess
from .outlines import ARRAYS, Outline, Path, is_container, walk

WIDTH = 88
# Shape strings are no forward references. The second code keeps this quiet where the first is switched off.
NOQA = "# ruff: noqa: F722, RUF100"
_TYPING = "typing" if sys.version_info >= (3, 11) else "typing_extensions"
_HOMES = {
    **dict.fromkeys(("Annotated", "Any"), "typing"),
    **dict.fromkeys(("NotRequired", "TypedDict"), _TYPING),
    "Tensor": "torch",
    "ndarray": "numpy",
}
_PLAIN = ("bool", "int", "float", "str", "None")


def infer(batches: Iterable[Any], *, name: str = "Batch") -> str:
    """The source of a TypedDict that all the batches pass, with the imports that it needs.

    It fixes a size, or ties two, only where the batches give evidence, so pass some that differ in size.
    """
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"name must be a Python identifier, not {name!r}")
    if is_container(batches):
        raise ContractError("expected several batches", "argument", fix="for one batch, pass [batch]")
    evidence = Evidence()
    for number, batch in enumerate(batches):
        if not is_container(batch):
            raise ContractError("is not a known kind of batch", "container", shard=number, found=show(batch))
        for path, value in walk(batch):
            if layout.is_jagged(value):
                layout.inspect(value, path=".".join(path))
        evidence.observe(batch)
    if not evidence.samples:
        raise ContractError("there are no batches", "argument", expected="at least one", found=0)
    source = Source()
    _Writer(source, evidence.samples).define((), source.claim(name))
    return source.text()


class Source:
    """TypedDicts and annotations as text, and the names that they import, by module.

    `taken` has the names that the module binds already: to a MODULE:NAME that it imports, or to "".
    """

    def __init__(self, taken: Mapping[str, str] | None = None) -> None:
        self.classes: dict[str, str] = {}
        self.imports: dict[str, set[str]] = {}
        self._names_by_body: dict[str, str] = {}
        self._aliases: list[str] = []
        self._taken = dict(taken or {})

    def use(self, name: str, module: str = "batchpact.contracts") -> str:
        """Import a name, and return what the source calls it."""
        module, local = _HOMES.get(name, module), name
        while self._taken.get(local, f"{module}:{name}") != f"{module}:{name}":
            local += "_"
        if local not in self._taken:
            self._taken[local] = f"{module}:{name}"
            self.imports.setdefault(module, set()).add(name + f" as {local}" * (local != name))
        return local

    def claim(self, name: str) -> str:
        """A name for a class, as near to this one as is free."""
        while name in self._taken:
            name += "_"
        self._taken[name] = ""
        return name

    def add_class(self, name: str, body: str, is_class: bool) -> str:
        """Define a TypedDict, unless an equal one is there. Returns the name of the one to use."""
        name, base = self._names_by_body.setdefault(body, name), self.use("TypedDict")
        if is_class:
            self.classes[name] = f"class {name}({base}):\n{body or '    pass'}"
        else:
            self.classes[name] = f'{name} = {base}(\n    "{name}",\n    {{\n{body}\n    }},\n)'
        return name

    def add_batch(self, samples: list[Sample], name: str) -> str:
        """Define a TypedDict under a claimed name, and return the annotation for its batches."""
        wanted, name = name, _Writer(self, samples).define((), name)
        self._aliases += [f"{wanted} = {name}"] * (wanted != name)
        if all(sample.container == "dict" for sample in samples):
            return name
        return f"{self.use('Annotated')}[{self.use('Any')}, {self.use('Schema')}({name})]"

    def add_function(
        self, function: str, samples: Mapping[str, list[Sample]], only: Collection[str] | None = None
    ) -> dict[str, str]:
        """Define the TypedDicts of a MODULE:FUNCTION. Returns the annotations of its arguments and "return".

        In `samples`, "" has the call's bare arrays, and "name[]" the items of a list.
        """
        hints, stem = self._bare_arrays(samples.get("", []), only), re.split("[:.]", function)[-1]
        for argument, seen in samples.items():
            if not argument or argument.endswith("[]") or (only is not None and argument not in only):
                continue
            containers = {sample.container for sample in seen}
            is_list = containers - {"None"} == {"list"}
            items = (
                samples.get(f"{argument}[]", []) if is_list else [s for s in seen if s.container != "None"]
            )
            if items and all(sample.container in BATCHES for sample in items):
                name = self.claim(camel_case(f"{stem} {'result' if argument == 'return' else argument}"))
                hint = self.add_batch(items, name)
                hints[argument] = (f"list[{hint}]" if is_list else hint) + " | None" * ("None" in containers)
        return hints

    def _bare_arrays(self, samples: list[Sample], only: Collection[str] | None) -> dict[str, str]:
        if not samples or only is None:  # they need no class, so only `annotate` has a use for them
            return {}
        writer = _Writer(self, samples)
        paths = [path for path in writer.paths_in(()) if path[0] in only and writer.is_array(path)]
        return {path[0]: self.annotated(writer.hint(path, "")) for path in paths}

    def annotated(self, parts: list[str]) -> str:
        return f"{self.use('Annotated')}[{', '.join(parts)}]" if len(parts) > 1 else parts[0]

    def text(self) -> str:
        """A whole module. An argument whose contract is that of an earlier one gets a second name for it."""
        sections: dict[bool, list[str]] = {True: [], False: []}
        for module, names in sorted(self.imports.items()):
            line = f"from {module} import {', '.join(sorted(names))}"
            if len(line) > WIDTH:
                line = f"from {module} import (\n" + "".join(f"    {name},\n" for name in sorted(names)) + ")"
            sections[module == "typing"].append(line)
        header = "\n\n".join("\n".join(lines) for lines in sections.values() if lines)
        body = "\n\n\n".join(filter(None, [*self.classes.values(), "\n".join(self._aliases)]))
        return f"{NOQA}\n{header}\n\n" + "\n" * body.startswith("class ") + f"{body}\n"


def camel_case(words: str) -> str:
    name = "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", words))
    return name if name[:1].isalpha() else f"Batch{name}"


def _quoted(text: object) -> str:
    """A literal, in double quotes as formatters want it."""
    is_plain = isinstance(text, str) and text.isprintable()
    return json.dumps(text, ensure_ascii=False) if is_plain else ascii(text)


class _Writer:
    """Words the evidence of one argument or result."""

    def __init__(self, source: Source, samples: Iterable[Sample]) -> None:
        self.source, self.use, self.evidence = source, source.use, Evidence()
        for sample in samples:
            self.evidence.add(sample)
        self.samples = self.evidence.samples
        self.is_call = self.samples[0].container == "call"
        self.axes = name_axes(self.evidence)

    def paths_in(self, parent: Path) -> list[Path]:
        return [
            *dict.fromkeys(path for sample in self.samples for path in sample.fields if path[:-1] == parent)
        ]

    def forms(self, path: Path) -> list[Outline]:
        return [sample.fields[path] for sample in self.samples if path in sample.fields]

    def is_array(self, path: Path) -> bool:
        types = {form.type for form in self.forms(path)} - {"None"}
        return bool(types) and types.issubset(ARRAYS)

    def define(self, parent: Path, name: str) -> str:
        holders = [
            s for s in self.samples if not parent or (parent in s.fields and s.fields[parent].type != "None")
        ]
        lines, keys = [], [path[-1] for path in self.paths_in(parent)]
        # A class body would mangle a name that starts with two underscores.
        is_class = all(
            key.isidentifier() and key.isascii() and not keyword.iskeyword(key) and key[:2] != "__"
            for key in keys
        )
        for key in keys:
            is_optional = any((*parent, key) not in sample.fields for sample in holders)
            parts = self.hint((*parent, key), name + camel_case(key))
            start, end = (f"    {key}: ", "") if is_class else (f"        {_quoted(key)}: ", ",")
            lines.append(self._field(start, parts, is_optional) + end)
        return self.source.add_class(name, "\n".join(lines), is_class)

    def _field(self, start: str, parts: list[str], is_optional: bool) -> str:
        hint, indent = self.source.annotated(parts), " " * (len(start) - len(start.lstrip()))
        line = f"{start}{self.use('NotRequired')}[{hint}]" if is_optional else start + hint
        if len(line) < WIDTH or len(parts) == 1:
            return line
        inner = indent + "    " * is_optional
        hint = (
            f"{self.use('Annotated')}[\n" + "".join(f"{inner}    {part},\n" for part in parts) + f"{inner}]"
        )
        return f"{start}{self.use('NotRequired')}[\n{inner}{hint}\n{indent}]" if is_optional else start + hint

    def hint(self, path: Path, class_name: str) -> list[str]:
        """A field's type, and then its markers and rules."""
        forms = [form for form in self.forms(path) if form.type != "None"]
        types = list(dict.fromkeys(form.type for form in forms))
        or_none = " | None" * (len(forms) < len(self.forms(path)))
        if types and set(types) <= {"dict", "batch"}:
            return [self.define(path, self.source.claim(class_name)) + or_none]
        is_shared = not self.is_call and not all(self._has_rows(path, form) for form in forms)
        markers = [f"{self.use('Shared')}()"] if is_shared else []
        if not types or not set(types) <= {*ARRAYS, "list", "tuple", *_PLAIN}:
            return [self.use("Any"), *markers]
        options = [self._type(path, [form for form in forms if form.type == each]) for each in types]
        ragged = {tuple(i for i, size in enumerate(form.shape) if isinstance(size, str)) for form in forms}
        if len(ragged) == 1 and (axes := ragged.pop()) and not is_shared:
            markers.append(f"{self.use('Ragged')}({axes[0]})")
        return [" | ".join(options) + or_none, *markers, *self._rules(path)]

    def _has_rows(self, path: Path, form: Outline) -> bool:
        """Whether the field passes unmarked. Plain values do, since they are shared by default."""
        if not form.shape:
            return form.type in (*ARRAYS, *_PLAIN)
        names = [self.axes[path, len(form.shape), index] for index in range(len(form.shape))]
        is_only_form = (
            len({(each.type, len(each.shape)) for each in self.forms(path) if each.type != "None"}) == 1
        )
        return names[0] == "b" or (
            is_only_form and names.count("b") == 1 and self.samples[0].container == "dict"
        )

    def _type(self, path: Path, forms: list[Outline]) -> str:
        """The annotation for forms of one type."""
        kind, dtypes = forms[0].type, {name for form in forms for name in form.dtype.split("|") if name}
        if kind in _PLAIN:
            return kind
        if kind not in ARRAYS:
            is_plain = dtypes - {"None"} and dtypes.issubset(_PLAIN)
            cell = " | ".join(name for name in _PLAIN if name in dtypes) if is_plain else self.use("Any")
            return f"list[{cell}]" if kind == "list" else f"tuple[{cell}, ...]"
        layouts = {tuple(map(type, form.shape)) for form in forms}
        rank = len(forms[0].shape)
        if len(layouts) == 1:
            shape = " ".join(self.axes[path, rank, index] for index in range(rank))
        else:
            has_rows = all(form.shape and self.axes[path, len(form.shape), 0] == "b" for form in forms)
            shape = "b ..." if has_rows else "..."
        array = self.use("Tensor" if kind == "tensor" else "ndarray")
        # A lone name gets a space, or ruff would take it for a variable.
        return f'{self._dtype(dtypes)}[{array}, "{" " * (shape != "" and " " not in shape)}{shape}"]'

    def _dtype(self, dtypes: set[str]) -> str:
        sized = [name for name in dir(jaxtyping) if re.fullmatch(r"Bool|(B?Float|U?Int|Complex)\d+", name)]
        by_dtype = {dtype: name for name in sized for dtype in getattr(jaxtyping, name).dtypes}
        exact = {by_dtype.get(dtype, "Shaped") for dtype in dtypes}
        families = (name for name in ("Float", "Int") if dtypes.issubset(getattr(jaxtyping, name).dtypes))
        return self.use(exact.pop() if len(exact) == 1 else next(families, "Shaped"), "jaxtyping")

    def _rules(self, path: Path) -> list[str]:
        obeyed, rules = self.evidence.obeyed.get(path, frozenset()), []
        if Guess("Mask") in obeyed:
            rules.append(f"{self.use('Mask')}({', '.join(self._mask_arguments(path, obeyed))})")
        for rule in ("Finite", "Within", "Positions", "Groups"):
            for guess in sorted(guess for guess in obeyed if guess.rule == rule)[:1]:
                if guess.keyword != "of" or self._has_shape_of(path, str(guess.value)):
                    label = f"{guess.keyword}=" * (guess.keyword in ("low", "high"))
                    rules.append(f"{self.use(rule)}({label}{_quoted(guess.value) if guess.keyword else ''})")
        return rules

    def _mask_arguments(self, path: Path, obeyed: frozenset[Guess]) -> list[str]:
        """A mask that was all ones has shown no side, and two that were equal have shown no order."""
        sides = {guess.value for guess in obeyed if guess.keyword == "side"}
        arguments = [_quoted(side) for side in sides - {"both"} or sides] if len(sides) < 3 else []
        for other in sorted(str(guess.value) for guess in obeyed if guess.keyword == "within"):
            of_other = self.evidence.obeyed.get((*path[:-1], other), frozenset())
            has_zeros = sum(guess.keyword == "side" for guess in of_other) < 3
            if (
                Guess("Mask", "within", path[-1]) not in of_other
                and has_zeros
                and self._has_shape_of(path, other)
            ):
                return [*arguments, f"within={_quoted(other)}"]
        return arguments

    def _has_shape_of(self, path: Path, sibling: str) -> bool:
        """Whether a rule may name the sibling: it is always there, and its axes are tied to the field's."""
        other = (*path[:-1], sibling)
        is_there = all(other in s.fields and s.fields[other].shape for s in self.samples if path in s.fields)
        names = [[self.axes.get((each, 2, index), "_") for index in (0, 1)] for each in (path, other)]
        return is_there and sibling.isidentifier() and names[0] == names[1] and "_" not in names[0]
