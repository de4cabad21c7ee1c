"""An `if` whose branches leave a mapping with different keys."""

import ast
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...analysis.rows import additions
from ...analysis.scope import Scope
from ...analysis.syntax import (
    assignment,
    callee,
    is_empty,
    is_none,
    leaves,
    names,
    position,
    positional,
    root,
    text,
    walk,
)
from ...edits import KEPT, AddElse, Insert, Replace, ReplaceStatement, Unwrap
from ...findings import Before, Fix, Hazard
from .always import unconditional, widened, without_flag
from .displays import add_entries
from .entries import (
    Entries,
    Entry,
    Store,
    entries_added,
    entries_after,
    entries_before,
    is_complete,
    is_display,
    lacks,
    merged_parts,
    store,
    stores,
)
from .filling import fill, filled_keys
from .producers import Producer, judge, may_matter
from .reporting import change, combined, hazard
from .sites import is_returned, is_upkeep, may_be_set, may_come_later, stored_fill, was_read

_STORE = re.compile(r"\]\s*=|=[\s(]*(\{|[\w.]*(dict|[A-Z]\w*)\()|\.(update|set|setdefault)\(|\|=|\| \{")


class Way(NamedTuple):
    """One way through a chain of `if`, `elif` and `else`, and what the mapping has at its end."""

    block: list[ast.stmt]
    entries: Entries

    def lacks(self, scope: Scope, name: str, wanted: Entry) -> bool:
        """As `lacks`, or if this way stores it empty."""
        own = self.entries.get(name)
        emptied = (
            own and _is_hollow(scope, own.value) and any(scope.inside(own.value, each) for each in self.block)
        )
        return lacks(self.entries, name, wanted) or bool(emptied and not _is_hollow(scope, wanted.value))


def _is_hollow(scope: Scope, value: ast.expr) -> bool:
    empty = is_empty(value) or (isinstance(value, ast.Dict) and not value.keys)
    return is_none(value) or (empty and not additions(scope, value))


def find(scope: Scope) -> Iterator[Hazard]:
    if not _STORE.search(scope.text):
        return
    reported: set[tuple[ast.If, str]] = set()
    for head in sorted(scope.all(ast.If), key=position):
        chain = [head]
        while len(chain[-1].orelse) == 1 and isinstance(chain[-1].orelse[0], ast.If):
            chain.append(chain[-1].orelse[0])
        blocks = [*(each.body for each in chain), chain[-1].orelse]
        if not _touches_a_mapping(scope, head, blocks) or not may_matter(scope, head.test):
            continue
        after = _following(scope, head)
        searched = [*blocks, after] if any(map(leaves, blocks)) else blocks
        holders = {
            text(each.holder): each.holder for b in searched for each in stores(scope, b) if each.entries
        }
        for name, holder in holders.items():
            if (head, name) not in reported and (found := _compare(scope, chain, blocks, holder)):
                reported.update((each, name) for each in chain)
                yield found


def _touches_a_mapping(scope: Scope, head: ast.If, blocks: list[list[ast.stmt]]) -> bool:
    last = head.body[-1]
    if isinstance(last, ast.Continue) or (isinstance(last, ast.Return) and last.value and names(last.value)):
        blocks = [*blocks, _following(scope, head)]
    elif not _STORE.search(scope.module.lines_of(head)):
        return False
    return any(each.entries for block in blocks for each in stores(scope, block))


def _following(scope: Scope, head: ast.If) -> list[ast.stmt]:
    while isinstance(above := scope.parent[head], ast.If) and above.orelse == [head]:
        head = above
    return scope.following(head)


def _compare(
    scope: Scope, chain: list[ast.If], blocks: list[list[ast.stmt]], holder: ast.expr
) -> Hazard | None:
    head = chain[0]
    targets = (pair[0] for pair in map(assignment, walk([head])) if pair)
    if not isinstance(holder, ast.Name) and text(holder) in map(text, targets):
        return None  # only a plain name is followed through being bound anew
    start = entries_before(scope, holder, head)
    later = list(itertools.takewhile(lambda each: not _rebinds(scope, each, holder), _following(scope, head)))
    ways = [
        _way(scope, block, later, holder, start) for block in blocks if _delivers(scope, head, block, holder)
    ]
    rebound = [way for way in ways if any(each.rebinds for each in _own_stores(scope, way.block, holder))]
    if rebound and len({_splats(way) for way in ways}) > 1:
        return None
    wanted: Entries = {}
    for way in ways:
        wanted |= {
            name: each
            for name, each in way.entries.items()
            if name not in wanted or _is_hollow(scope, wanted[name].value)
        }
    uneven = {
        name: each
        for name, each in wanted.items()
        if any(way.lacks(scope, name, each) for way in ways)
        and (each.names or scope.declared)
        and not is_upkeep([branch.test for branch in chain], holder, each)
        and not may_come_later(scope, head, holder, each)
        and name in entries_after(scope, later, holder, {name: each})
        and (is_complete(start) or not was_read(scope, head, holder, each))
    }
    producer = judge(scope, head.test, holder, list(uneven.values())) if uneven else None
    if producer is None:
        return None
    uneven = {
        name: each
        for name, each in uneven.items()
        if any(name not in way.entries for way in ways) or not producer.takes_none(scope, each.value)
    }
    if not uneven:
        return None
    had = [way.entries.get(name) for way in ways for name in uneven]
    before: Before = (
        "missing" if None in had else "none" if any(each and is_none(each.value) for each in had) else "short"
    )
    changes = [change(producer, holder, each, before=before) for each in uneven.values()]
    repair = _drop_condition(scope, chain, producer, holder, uneven)
    if repair is None:
        only_stores = not head.orelse and len(_own_stores(scope, head.body, holder)) == len(head.body) == len(
            uneven
        )
        wider = widened(scope, producer, [each.value for each in uneven.values()]) if only_stores else None
        filled, widening = wider or (producer, Fix([]))
        repair = combined([widening, *(_fill_in(scope, chain, way, filled, holder, uneven) for way in ways)])
    return hazard(head, producer, list(uneven.values()), combined([repair, *changes]), before=before)


def _way(scope: Scope, block: list[ast.stmt], later: list[ast.stmt], holder: ast.expr, start: Entries) -> Way:
    run = block if leaves(block) else [*block, *later]
    entries = entries_after(scope, run, holder, start)
    adds = run and text(root(holder)) in names(run[-1]) and leaves(block)
    return Way(block, entries | entries_added(scope, run[-1]) if adds else entries)


def _rebinds(scope: Scope, statement: ast.stmt, holder: ast.expr) -> bool:
    made = store(scope, statement)
    return made is not None and made.rebinds and text(made.holder) == text(holder)


def _own_stores(scope: Scope, block: list[ast.stmt], holder: ast.expr) -> list[Store]:
    return [each for each in stores(scope, block) if text(each.holder) == text(holder)]


def _splats(way: Way) -> frozenset[str]:
    return frozenset(name for name, each in way.entries.items() if not each.names)


def _delivers(scope: Scope, head: ast.If, block: list[ast.stmt], holder: ast.expr) -> bool:
    """Whether the mapping is still of use to anyone after this block."""
    name = text(root(holder))
    bound = name == "self" or scope.bindings(name, head) or _own_stores(scope, block, holder)
    if not bound or not leaves(block):
        return bool(bound)
    last = block[-1]
    if isinstance(last, ast.Continue):
        loop = next(
            each for each in scope.ancestors(head) if isinstance(each, ast.For | ast.AsyncFor | ast.While)
        )
        over_keys = isinstance(loop, ast.For) and any(
            each.key in names(loop.target)
            for made in stores(scope, loop.body)
            for each in (made.entries or {}).values()
        )
        return over_keys or any(name in names(each) for each in block)
    return isinstance(last, ast.Return) and is_returned(scope, last, holder)


def _drop_condition(
    scope: Scope, chain: list[ast.If], producer: Producer, holder: ast.expr, uneven: Entries
) -> Fix | None:
    """Run the branch for every input, if all that it does is store values that can be made to hold."""
    head = chain[0]
    made = [store(scope, each) for each in head.body]
    if (
        len(chain) > 1
        or scope.is_elif(head)
        or not all(made)
        or not is_complete(entries_before(scope, holder, head))
    ):
        return None
    own = _own_stores(scope, head.body, holder)
    entries = entries_after(scope, head.body, holder, {})
    if len(own) < len(made) or set(entries) != set(uneven) or any(each.rebinds for each in own):
        return None
    if any(may_be_set(scope, holder, each, head) for each in uneven.values()):
        return None
    repairs = [
        unconditional(scope, producer, head.test, each.value, taken_when=True) for each in entries.values()
    ]
    if not head.orelse:
        return combined([*repairs, Fix([Unwrap(head)]), without_flag(scope, head.test)])
    pairs = [assignment(each) for each in (*head.body, *head.orelse)]
    if (
        len(pairs) != 2
        or not (pairs[0] and pairs[1] and is_none(pairs[1][1]))
        or text(pairs[0][0]) != text(pairs[1][0])
    ):
        return None
    only = ReplaceStatement(head, f"{scope.module.code(pairs[0][0])} = {KEPT}", keep=pairs[0][1])
    return combined([*repairs, Fix([only]), without_flag(scope, head.test)])


def _fill_in(
    scope: Scope, chain: list[ast.If], way: Way, producer: Producer, holder: ast.expr, uneven: Entries
) -> Fix | None:
    lacking = {name: each for name, each in uneven.items() if way.lacks(scope, name, each)}
    lacking = {
        name: each
        for name, each in lacking.items()
        if name not in way.entries or not producer.takes_none(scope, each.value)
    }
    fills = {
        name: fill(scope, producer, each, way.block[-1] if way.block else None)
        for name, each in lacking.items()
    }
    repairs: list[Fix | None] = [fix for _, fix in fills.values()]
    pending: dict[str, Entry] = {}
    for name, each in lacking.items():
        if name in way.entries and way.entries[name].value in walk(way.block):
            repairs.append(Fix([Replace(way.entries[name].value, fills[name][0])]))
        else:
            pending[name] = each
    if not pending:
        return combined(repairs)
    values = (pair[1] for pair in map(assignment, way.block) if pair and text(pair[0]) == text(holder))
    displays = (
        each
        for made in values
        for each in (made, *positional(made)[:1])
        if is_display(each) or merged_parts(each)
    )
    if display := next(displays, None):
        return combined(
            [
                *repairs,
                add_entries(scope, display, [(each, fills[name][0]) for name, each in pending.items()]),
            ]
        )
    leaving = leaves(way.block)
    place = next((each for each in way.block if leaving and _hands_on(each, holder)), None)
    place = place or (way.block[-1] if way.block else chain[0])
    target, after = scope.module.code(holder), bool(way.block) and not leaving
    code = "\n".join(
        stored_fill(scope, holder, each, fills[name][0], way.entries, place, after=after)
        if each.names
        else f"{target}.update({filled_keys(scope, each, fills[name][0], target)})"
        for name, each in pending.items()
    )
    return combined([*repairs, Fix([Insert(place, code, after) if way.block else AddElse(chain[-1], code)])])


def _hands_on(statement: ast.stmt, holder: ast.expr) -> bool:
    calls = (each for each in ast.walk(statement) if isinstance(each, ast.Call) and callee(each) != "len")
    return any(text(given) == text(holder) for call in calls for given in call.args)
