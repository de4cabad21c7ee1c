"""The claims that a tree's value rules make, shard by shard."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from ..base.errors import ContractError, faults_of
from ..columns.column import Field
from ..containers.container import short_key
from ..hints.records import fields_of
from ..hints.scope import Array, Scope
from ..judging import claim_class
from ..judging.claim import Claim
from ..judging.docket import judging, overlaps
from ..judging.subjects import Frame, Subject, is_absent
from ..markers import Groups, Holds, Padded, Reduced, Within
from ..markers.value_rules import ValueRule
from ..ragged import layout
from ..values import join_path
from .counting import count_rows
from .node import Node, open_root

_WORDS = re.compile(r"\w+")


class _Roster:
    """What a node's recipe says of its fields' rules, worked out once."""

    def __init__(self, node: Node) -> None:
        recipe = node.recipe
        self.indices = [(name, part.index) for name, part in recipe.by_name.items()]
        self.ruled = [
            (key, recipe.by_name[key].path, recipe.layouts[key], [(claim_class(r), r, r.choice) for r in own])
            for key, own in recipe.ruled
        ]
        self.words = {word for _, own in recipe.ruled for rule in own for word in _words(rule)}
        self.known = set(_known_rules(node))


def _known_rules(node: Node) -> Iterator[tuple[str, ValueRule | type]]:
    """By each field's path with and without a section: its rules, and the classes of rules that give way."""
    place, container, given = node.recipe.place, node.recipe.container, node.rules.paths.marking
    enclosing = [each for each in (*(above.place for above, _ in node.outer), place) if each.depth]
    replaced = [cls for each in enclosing for cls in given(each.path, each.short_path).replaced()]
    # The class's own rules are the tree's, unless a schema has taken their place.
    of_class = fields_of(container.schema(type(node.first)) or dict)
    for field in (part.field for part in node.recipe.parts):
        paths = node.recipe.paths_of(field.key)
        own = of_class[name].rules if (name := short_key(field.key)) in of_class else ()
        classes = *replaced, *given(*paths).replaced(), *map(type, own)
        yield from itertools.product(paths, (*field.rules, *place.marking.rules, *classes))


def _roster(node: Node) -> _Roster:
    if not isinstance(roster := node.recipe.roster, _Roster):
        roster = node.recipe.roster = _Roster(node)
    return roster


def _words(rule: ValueRule) -> set[str]:
    """Those in its bounds and in the names that it gives."""
    texts = [] if isinstance(rule, Holds) else [each for each in vars(rule).values() if type(each) is str]
    return set(_WORDS.findall(" ".join(texts)))


class ShardFrame(Frame):
    """One shard of one node. `path` goes before the paths of its fields."""

    def __init__(self, node: Node, shard: int, path: str, parent: Frame | None) -> None:
        self.node, self.index, self.roster = node, shard, _roster(node)
        fields = node.values
        if node.recipe.forms:
            fields = [node.given.get(index) or each for index, each in enumerate(fields)]
        values = {name: fields[index][shard] for name, index in self.roster.indices}
        Frame.__init__(self, node.batches[shard], values, node.recipe.layouts, path, parent)
        self.shard = parent.shard if parent else shard

    def add_claims(self, claims: list[Claim]) -> None:
        for key, path, declared, rules in self.roster.ruled:
            if not is_absent(value := self.values[key]):
                subject = Subject(value, join_path(self.path, path), declared, declared.per_row)
                self.subjects[key] = subject
                for make, rule, choice in rules:
                    claim = make(rule, subject, self)
                    if choice is None or self._is_chosen(claim):
                        claims.append(claim)
        for node in self.node.nested.values():
            if node.has_rules():
                ShardFrame(node, self.index, self.path, self).add_claims(claims)

    def _is_chosen(self, claim: Claim) -> bool:
        """Whether the value must keep a rule that only some options of a union have."""
        rule, values = claim.rule, [claim.subject.value]
        for frame in self.outwards():  # up to the field on which the union is written
            if not (isinstance(frame, ShardFrame) and frame.inherits(rule)):
                break
            values.insert(0, frame.batch)
        has_row_axis = claim.subject.has_rows and not claim.subject.layout.is_packed
        own, fitting = rule.choice.own, rule.choice.fitting(values, has_row_axis)
        if not (fitting & own and fitting <= rule.choice.ruled):
            return False
        if not fitting <= own:
            if isinstance(rule, Groups) or getattr(rule, "nonempty", None) == "batch":
                problem = f"fits several options of its union, and so cannot tell whether to keep {rule!r}"
                raise claim.error(problem, "declaration", shard=self.shard, fix="put it on the whole union")
            claim.options = own, fitting
        return True

    def inherits(self, rule: ValueRule) -> bool:
        return any(each is rule for each in self.node.recipe.place.marking.rules)

    def path_of(self, name: Any) -> str:
        part = self.node.recipe.by_name.get(name)
        return join_path(self.path, part.path if part else join_path(self.node.path, name))

    def find_inside(self, name: str, rest: str) -> Subject | None:
        node = self.node.nested.get(self.node.recipe.by_name[name].index)
        return ShardFrame(node, self.index, self.path, self).find_here(rest) if node else None

    def rows(self) -> int | None:
        counted = getattr(self.node, "rows", None)
        return None if counted is None else int(counted[self.index])

    def own_size(self, name: str) -> Any:
        if name in self._scope.bound:
            return self._scope.bound[name].size
        return self.rows() if name in self.node.recipe.row_names else None

    @functools.cached_property
    def _scope(self) -> Scope:
        annotated = self.node.recipe.annotated
        scope = Scope(frozenset(name for _, spec in annotated for name in spec.names), {})
        # A shape that does not match is reported by the check of annotations, and before any rule.
        with contextlib.suppress(ContractError):
            for column, spec in annotated:
                if layout.is_jagged(value := self.values[column.field.key]):
                    dtype, shape = layout.stored_values(value).dtype, layout.inspect_shape(value)
                    scope.match(Array(spec, dtype, shape, column.path))
                elif layout.shape_of(value) is not None:
                    scope.match(Array(spec, value.dtype, value.shape, column.path))
            scope.solve()
        return scope


def claims_of(root: Node, path: str = "", outer: Frame | None = None) -> list[Claim]:
    claims: list[Claim] = []
    for shard in range(len(root.batches)):
        ShardFrame(root, shard, path, outer).add_claims(claims)
    return claims


def rules_known(root: Node, outer: str) -> set[tuple[str, ValueRule | type]]:
    """By path, each rule that a tree at `outer` sees to, and each class of rules that it has replaced."""
    return {(join_path(outer, path), rule) for node in root.nodes() for path, rule in _roster(node).known}


def judge_additions(root: Node, result: object, *, is_whole: bool, is_real: bool = True) -> None:
    """Judge the result of a join, if it has values that no shard had: padding, fills, or what was reduced.

    Unless it `is_real`, no user will see this batch, so the rules that depend on all of it are left out.
    """
    fields = [column.field for _, column in root.live_columns()]
    is_filled = any(field.fill or isinstance(field.marker, Padded) for field in fields)
    reduced = [f for f in fields if isinstance(f.marker, Reduced) and f.marker.how != "collect"]
    names = _names(reduced)
    is_named = any(names & _roster(node).words for node in root.nodes())
    # A rule on a metric must not cost a second pass over the rows.
    judges_all = is_filled or is_named or any(field.joins_itself for field in fields)
    paths = [field.path for field in reduced if field.rules]
    if not (judges_all or paths):
        return
    try:
        merged = open_root([result], root.rules)
        claims = [claim for claim in claims_of(merged) if judges_all or overlaps(claim.subject.path, paths)]
        claims = [claim for claim in claims if is_real or not _depends_on_the_batch(claim.rule)]
        with judging(_apart_from_collected(claims, fields), (), {}, is_whole=is_whole):
            count_rows(merged)
    except ContractError as error:
        for fault in faults_of(error):
            is_reduced = overlaps(fault.path, paths) or (is_named and not is_filled)
            how = "reduced" if is_reduced else "padded and filled" if is_filled else "joined by its class"
            fault.problem, fault.shard = f"{fault.problem} (in the merged batch, once {how})", None
        raise


def _depends_on_the_batch(rule: ValueRule) -> bool:
    """True for Holds, and for bounds such as "b-1" and "{step}"."""
    return isinstance(rule, Holds) or (isinstance(rule, Within) and str in (type(rule.low), type(rule.high)))


def _apart_from_collected(claims: list[Claim], fields: list[Field]) -> list[Claim]:
    """A rule speaks of one shard's value, and not of the list of them all that "collect" makes."""
    collected = [f for f in fields if isinstance(f.marker, Reduced) and f.marker.how == "collect"]
    if not collected:
        return claims
    paths, names = [field.path for field in collected], _names(collected)
    return [c for c in claims if not (overlaps(c.subject.path, paths) or names & _words(c.rule))]


def _names(fields: list[Field]) -> set[str]:
    return {word for field in fields for word in _WORDS.findall(str(short_key(field.key)))}
