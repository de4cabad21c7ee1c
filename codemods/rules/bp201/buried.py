"""A key that is set or removed too deep for one `if` to decide it.

It may be under several conditions, in a `match` or a `try`, or in a loop over the rows. Its fill goes where
the mapping is handed on, since only there is it known that nothing has set it.
"""

import ast
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ...analysis.forks import condition
from ...analysis.guards import Guard, presence
from ...analysis.rows import built, is_fill
from ...analysis.scope import Scope
from ...analysis.syntax import Loop, assignment, callee, is_empty, is_none, position, text
from ...edits import Insert
from ...findings import Fix, Hazard
from .counting import row_count
from .entries import (
    Entry,
    entries_before,
    is_complete,
)
from .filling import fill
from .handovers import Handover, gaps
from .producers import Producer, judge, may_matter
from .reporting import change, combined, hazard
from .sites import Site, is_upkeep, loop_over_rows, origins, sites, stored_fill, was_read

_STORES = re.compile(r"\]\s*=|\.(update|set|setdefault|pop)\(|\|=|del ")
_CHOICES = (ast.If, ast.Match, ast.Try, ast.With, ast.IfExp, ast.BoolOp)


class Decider(NamedTuple):
    node: ast.stmt | ast.expr
    test: ast.expr
    guard: Guard | None


class Uneven(NamedTuple):
    decider: ast.stmt | ast.expr
    producer: Producer
    entry: Entry
    fix: Fix | None


def find(scope: Scope, reported: Collection[ast.AST]) -> Iterator[Hazard]:
    """`reported` are the values and statements that a plainer form has taken care of."""
    if not _has_a_buried_choice(scope):
        return
    by_key: dict[tuple[str, tuple[str, ...]], list[Site]] = {}
    for site in sites(scope):
        for each in () if _opens_a_column(scope, site) or _is_a_field(scope, site) else _each_key(site.entry):
            by_key.setdefault((text(site.holder), each.names), []).append(site._replace(entry=each))
    by_decider: dict[ast.stmt | ast.expr, list[Uneven]] = {}
    for group in by_key.values():
        unreported = not any(each.node in reported or each.entry.value in reported for each in group)
        if unreported and (found := _uneven(scope, group)):
            by_decider.setdefault(found.decider, []).append(found)
    for node, keys in by_decider.items():
        yield hazard(
            node, keys[0].producer, [each.entry for each in keys], combined(each.fix for each in keys)
        )


def _each_key(stored: Entry) -> Iterator[Entry]:
    """The keys of a loop one by one. One that is not spelled out counts only if it is a constant."""
    if stored.names != (stored.key,):
        yield from (Entry(f'"{name}"', (name,), stored.value) for name in stored.names)
    elif stored.key.isupper():
        yield stored


def _opens_a_column(scope: Scope, site: Site) -> bool:
    """Whether it starts a list that the rows then append to, which is a collator's business."""
    value = site.entry.value
    growing = is_empty(value) or (is_fill(value) and built(scope, value) is None)
    return growing and loop_over_rows(scope, site.node, site.holder) is not None


def _is_a_field(scope: Scope, site: Site) -> bool:
    """Whether it is given to a class, whose objects have no `setdefault`."""
    given = scope.parent.get(site.entry.value)
    return isinstance(given, ast.keyword) and callee(scope.parent[given]) not in ("dict", "update")


def _has_a_buried_choice(scope: Scope) -> bool:
    """A quick test that lets most functions be passed over."""
    if scope.declared or scope.all(ast.Match):
        return True
    if not _STORES.search(scope.text):
        return False
    guarded = (each for each in scope.all(ast.Try, ast.With) if "] = " in scope.module.lines_of(each))
    if any((decided := condition(scope, each, each)) and decided[1] for each in guarded):
        return True
    merged = (
        each
        for each in scope.all(ast.IfExp)
        if isinstance(each.body, ast.Dict) or isinstance(each.orelse, ast.Dict)
    )
    if any(may_matter(scope, each.test) for each in merged):
        return True
    for branch in (each for each in scope.all(ast.If) if _STORES.search(scope.module.lines_of(each))):
        nests = any(isinstance(each, (*_CHOICES, ast.For)) for each in (*branch.body, *branch.orelse))
        repeats = any(isinstance(each, Loop) for each in scope.ancestors(branch))
        if (nests or repeats or ".setdefault(" in scope.text) and may_matter(scope, branch.test):
            return True
    return False


def _may_be_decided(scope: Scope, group: list[Site]) -> bool:
    """Whether a condition that may look at the data is around a store, or around a way out before one."""
    exits = (each for each in scope.all(ast.Return) if position(each) < position(group[-1].node))
    around = (
        each
        for node in (*(site.node for site in group), *exits)
        for each in _around(scope, node, group[0].holder)
    )
    return any(each.guard or may_matter(scope, each.test) for each in around)


def _uneven(scope: Scope, group: list[Site]) -> Uneven | None:
    holder = group[0].holder
    if not scope.declared and not _may_be_decided(scope, group):
        return None
    given = [each for each in group if not each.removes and not is_none(each.entry.value)]
    if not given and is_complete(entries_before(scope, holder, group[0].node)):
        return None
    wanted = (given or group)[0].entry
    lacking = gaps(scope, group, wanted)
    if all(_binds_anew(each) for each in given or group):
        # On another way the name may hold anything at all.
        lacking = [each for each in lacking if is_complete(each.entries(scope, holder))]
    for decider in _deciders(scope, group, lacking) if lacking else ():
        head = scope.statement(decider.node)
        own = [each for each in lacking if scope.declared or position(each.statement) >= position(head)]
        known = is_complete(entries_before(scope, holder, head)) or not was_read(scope, head, holder, wanted)
        producer = judge(scope, decider.test, holder, [wanted], decider.guard) if own and known else None
        if producer and producer.takes_none(scope, wanted.value):
            own = [each for each in own if wanted.names[0] not in each.entries(scope, holder)]
        if producer and own:
            return Uneven(decider.node, producer, wanted, _fix(scope, producer, group, wanted, own))
    return None


def _binds_anew(site: Site) -> bool:
    return isinstance(site.holder, ast.Name) and site.holder is (assignment(site.node) or (None,))[0]


def _fix(
    scope: Scope, producer: Producer, group: list[Site], wanted: Entry, lacking: list[Handover]
) -> Fix | None:
    holder = group[0].holder
    if producer.guard and (len(group) > 1 or len(_around(scope, group[0].node, holder)) > 1):
        producer = producer._replace(guard=producer.guard._replace(alone=False))
    repairs = []
    for gap in lacking:
        size = row_count(scope, gap.statement, producer.guard, holder, [wanted], producer.siblings)
        code, entails = fill(scope, producer._replace(size=size), wanted, gap.statement)
        store = stored_fill(
            scope, holder, wanted, code, gap.entries(scope, holder), gap.statement, after=gap.after
        )
        repairs += [entails, Fix([Insert(gap.statement, store, gap.after)])]
    earlier = (each for each in scope.occurrences(holder) if position(each) < position(lacking[0].statement))
    return combined([*repairs, change(producer, holder, wanted, mended=tuple(earlier))])


def _deciders(scope: Scope, group: list[Site], lacking: list[Handover]) -> Iterator[Decider]:
    """The conditions around the stores, and then around the ways out, that no plainer form has looked at."""
    holder = group[0].holder
    places = [(each.node, each.entry) for each in group] + [(each.statement, None) for each in lacking]
    for node, stored in places:
        found = _around(scope, node, holder)
        plain = len(found) == 1 and isinstance(found[0].node, ast.If) and not scope.declared
        breaks = plain and isinstance(getattr(found[0].node, "body", [None])[-1], ast.Break)
        if plain and not breaks and not loop_over_rows(scope, found[0].node, holder):
            continue
        tests = [each.test for each in found if not _opens(scope, each, holder)]
        if not (stored and stored.value in scope.parent and is_upkeep(tests, holder, stored)):
            yield from reversed(found)


def _around(scope: Scope, node: ast.AST, holder: ast.expr) -> list[Decider]:
    """The conditions between the making of the mapping and `node`, innermost first."""
    made = next((each.node for each in origins(scope, holder, node)), scope.node)
    around = (
        each for each in scope.ancestors(node) if isinstance(each, _CHOICES) and not scope.inside(made, each)
    )
    return [Decider(each, *decided) for each in around if (decided := condition(scope, each, made))]


def _opens(scope: Scope, decider: Decider, holder: ast.expr) -> bool:
    """Whether it is the `if key not in out` with which a loop makes a column when a row first needs it."""
    asked = presence(decider.test)
    return (
        bool(asked and asked.key and not asked.wanted)
        and loop_over_rows(scope, decider.node, holder) is not None
    )
