"""Value rules on arguments, results and the fields of what is no batch. A batch's tree has its own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..base.errors import ContractError
from ..base.modes import warn_of_skipped_rules
from ..batch.recipe import layouts_of
from ..containers import container_for
from ..containers.container import short_key
from ..hints.records import Declared, fields_of
from ..hints.scope import Scope
from ..judging import claim_class
from ..judging.claim import Claim
from ..judging.numbers import are_numbers, cells_of
from ..judging.subjects import Frame, Layout, Subject, is_absent
from ..markers import Holds
from ..markers.value_rules import ValueRule
from ..values import MAX_DEPTH, join_path
from .checks import Check
from .context import Context, Run


class Declarations:
    """The annotations of a call's arguments or a record's fields."""

    def __init__(self, declared: Mapping[str, Declared], *, is_record: bool) -> None:
        self.declared, self.is_record = declared, is_record

    @functools.cached_property
    def layouts(self) -> Mapping[Any, Layout]:
        return layouts_of(self.declared)


class _NamedFrame(Frame):
    """Values that have annotations but no tree. Only those of a scope bind names."""

    scope: Scope | None = None

    def __init__(
        self, batch: Any, values: Mapping[Any, Any], said: Declarations, path: str, parent: Frame | None
    ) -> None:
        super().__init__(batch, values, said.layouts, path, parent)
        self.declared, self.kind = said.declared, "record" if said.is_record else "call"

    def own_size(self, name: str) -> Any:
        binding = self.scope.home(name).get(name) if self.scope else None
        return binding.size if binding else None

    def find_inside(self, name: str, rest: str) -> Subject | None:
        value, wanted = self.values[name], rest.partition(".")[0]
        fields = _fields(value) or {}
        # A module's buffer, say, or a property.
        if wanted not in fields and not isinstance(value, Mapping) and hasattr(value, wanted):
            fields[wanted] = getattr(value, wanted)
        record = (self.declared[name].record if name in self.declared else None) or type(value)
        said = Declarations(fields_of(record), is_record=True)
        return _NamedFrame(value, fields, said, self.path_of(name), self).find_here(rest)


def _fields(value: Any) -> dict[Any, Any] | None:
    container = container_for(type(value))
    if container is None or container.is_positional:
        return None
    return {short_key(key): field for key, field in container.fields(value).items()}


_NOTHING_SAID = Declarations({}, is_record=False)


def frame_of(scope: Scope, run: Run) -> Frame:
    if scope not in run.frames:
        said, path, is_one_row = scope.about or (_NOTHING_SAID, "", False)
        batch = scope.arguments["self"] if said.is_record else scope.arguments
        parent = frame_of(scope.parent, run) if scope.parent else None
        frame = run.frames[scope] = _NamedFrame(batch, scope.arguments, said, path, parent)
        frame.scope, frame.is_one_row = scope, is_one_row
    return run.frames[scope]


class RuledCheck(Check):
    """Its claims are judged as the run finishes, unless a tree has seen to its rules by then."""

    is_plain = False

    def __init__(self, inner: Check, rules: Sequence[ValueRule], declared: Declared) -> None:
        super().__init__(inner.text, parts=[inner])
        self.inner, self.rules = inner, rules
        self.alone = Declarations({"": declared}, is_record=False)

    def fits(self, value: Any) -> bool:
        return self.inner.fits(value)

    def check(self, value: Any, path: str, at: Context) -> None:
        self.inner.check(value, path, at)
        if torch.compiler.is_compiling():
            warn_of_skipped_rules()
        elif not is_absent(value):
            at.run.ruled.append((path, None, functools.partial(self._claims, value, path, at.scope)))

    def _claims(self, value: Any, path: str, scope: Scope, run: Run) -> list[Claim]:
        if not (rules := self._rules_to_judge(value, path, scope, run)):
            return []
        frame = frame_of(scope, run)
        layout = frame.layouts.get(path.removeprefix(frame.path).lstrip(".")) or self.alone.layouts[""]
        return [claim for rule in rules for claim in _claims(rule, value, path, layout, frame, 0)]

    def _rules_to_judge(self, value: Any, path: str, scope: Scope, run: Run) -> list[ValueRule]:
        rules = [rule for rule in self.rules if not run.is_left_to_a_tree(path, rule)]
        return [rule for rule in rules if not run.is_left_to_a_list(path, rule)] if run.lifted else rules


class RuledItemsCheck(RuledCheck):
    """A list whose items have rules. Each item is judged by itself, unless only the whole list makes sense.

    That is so for numbers, which have no order by themselves, and where a rule names another list.
    """

    def check(self, value: Any, path: str, at: Context) -> None:
        place = len(at.run.ruled)
        super().check(value, path, at)
        # The list must speak before its items do.
        if len(at.run.ruled) > place:
            at.run.ruled.insert(place, at.run.ruled.pop())

    def _rules_to_judge(self, value: Any, path: str, scope: Scope, run: Run) -> list[ValueRule]:
        rules = super()._rules_to_judge(value, path, scope, run)
        if not rules or cells_of(value) is None:
            return []
        if not _holds_numbers(value):
            rules = [rule for rule in rules if _names_a_list(rule, frame_of(scope, run))]
        run.lifted.update((path, rule) for rule in rules)
        return rules


def _holds_numbers(value: Any, depth: int = 0) -> bool:
    cells = cells_of(value)
    if cells is None or depth > MAX_DEPTH:
        return value is None
    return are_numbers(cells) or all(_holds_numbers(cell, depth + 1) for cell in cells)


def _names_a_list(rule: ValueRule, frame: Frame) -> bool:
    for name in filter(None, (getattr(rule, key, None) for key in ("where", "within", "of", "to"))):
        with contextlib.suppress(ContractError):  # the claim will report a name that is missing
            if (cells := cells_of(frame.find(name, "", rule).value)) and not are_numbers(cells):
                return True
    return False


def _claims(
    rule: ValueRule, value: Any, path: str, layout: Layout, frame: Frame, depth: int
) -> Iterator[Claim]:
    """A rule on a mapping or a record is meant for each of its values."""
    fields = None if isinstance(rule, Holds) or depth > MAX_DEPTH else _fields(value)
    if fields is None:
        yield claim_class(rule)(rule, frame.subject(value, path, layout), frame)
    for key, field in (fields or {}).items():
        if not is_absent(field):
            yield from _claims(rule, field, join_path(path, key), layout, frame, depth + 1)
