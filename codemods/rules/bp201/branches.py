"""An `if` whose branches leave a mapping with different keys."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from ...analysis.scope import Scope
from ...analysis.syntax import (
    assignment,
    callee,
    contains,
    is_none,
    item_read,
    leaves,
    names,
    position,
    root,
    string,
    text,
    walk,
)
from ...edits import KEPT, AddElse, Insert, Replace, ReplaceStatement, Unwrap
from ...findings import Fix, Hazard
from .displays import add_entries
from .entries import (
    Entries,
    Entry,
    Store,
    entries_before,
    given,
    is_complete,
    is_display,
    lacks,
    store,
    stores,
)
from .filling import change, combined, fill, hazard, unconditional, without_flag
from .producers import Producer, judge, may_matter

_STORE = re.compile(r"\]\s*=|=[\s(]*(\{|[\w.]*(dict|[A-Z]\w*)\()|\.(update|set|setdefault)\(|\|=")


class Way(NamedTuple):
    """One way through a chain of `if`, `elif` and `else`, and what the mapping has at its end."""

    block: list[ast.stmt]
    entries: Entries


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
    before = entries_before(scope, holder, head)
    later = [each for each in stores(scope, _following(scope, head)) if text(each.holder) == text(holder)]
    later = later[: next((place for place, each in enumerate(later) if each.rebinds), len(later))]
    ways = [
        Way(block, given([*stores(scope, block), *([] if leaves(block) else later)], holder, before))
        for block in blocks
        if _delivers(scope, head, block, holder)
    ]
    rebound = [way for way in ways if any(each.rebinds for each in _own_stores(scope, way.block, holder))]
    if rebound and len({_splats(way) for way in ways}) > 1:
        return None
    wanted: Entries = {}
    for way in ways:
        wanted |= {
            name: each
            for name, each in way.entries.items()
            if name not in wanted or is_none(wanted[name].value)
        }
    uneven = {
        name: each
        for name, each in wanted.items()
        if any(lacks(way.entries, name, each) for way in ways)
        and (each.names or scope.declared)
        and not _is_upkeep(chain, holder, each)
        and (is_complete(before) or not _was_read(scope, head, holder, each))
    }
    producer = judge(scope, head.test, holder, list(uneven.values())) if uneven else None
    if producer is None:
        return None
    if producer.is_row:
        uneven = {name: each for name, each in uneven.items() if any(name not in way.entries for way in ways)}
    if not uneven:
        return None
    was_none = all(name in way.entries for way in ways for name in uneven)
    changes = [change(producer, holder, each, was_none=was_none) for each in uneven.values()]
    repair = _drop_condition(scope, chain, producer, holder, uneven) or combined(
        _fill_in(scope, chain, way, producer, holder, uneven) for way in ways
    )
    return hazard(head, producer, list(uneven.values()), combined([repair, *changes]), was_none=was_none)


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
    return isinstance(last, ast.Return) and _is_in(scope, last, holder)


def _is_in(scope: Scope, result: ast.Return, holder: ast.expr) -> bool:
    """Whether the mapping is returned, or what holds it, and not just something read out of it."""
    reads = (each for path in (holder, root(holder)) for each in scope.occurrences(path))
    whole = (each for each in reads if not isinstance(scope.parent[each], ast.Attribute | ast.Subscript))
    return any(scope.inside(each, result) for each in whole)


def _is_upkeep(chain: list[ast.If], holder: ast.expr, entry: Entry) -> bool:
    """Whether it only converts a key that is there, or supplies one that is not."""
    spelled = {f"{name!r}" for name in entry.names} | {entry.key}
    places = [entry.value, *(each.test for each in chain)]
    for node in walk(places):
        if isinstance(node, ast.Compare | ast.Subscript | ast.Call) and contains(node, holder):
            parts = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
            direct = any(
                text(each) in (text(holder), f"{text(holder)}.keys()", f"{text(holder)}.get")
                for each in parts
            )
            if direct and spelled & {text(each) for each in parts}:
                return True
    return False


def _was_read(scope: Scope, head: ast.If, holder: ast.expr, entry: Entry) -> bool:
    """Whether a mapping from elsewhere has had this key read, and so came with it."""
    above = (scope.parent[each] for each in scope.occurrences(holder) if position(each) < position(head))
    reads = (scope.parent[each] if isinstance(each, ast.Attribute) else each for each in above)
    items = (
        item_read(each)
        for each in reads
        if isinstance(getattr(each, "ctx", None), ast.Load) or callee(each) == "get"
    )
    return any(item and string(item[1]) in entry.names for item in items)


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
    entries = given(own, holder)
    if len(own) < len(made) or set(entries) != set(uneven) or any(each.rebinds for each in own):
        return None
    if _is_set_elsewhere(scope, head, holder, uneven):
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


def _is_set_elsewhere(scope: Scope, head: ast.If, holder: ast.expr, uneven: Entries) -> bool:
    """Whether an earlier statement or pass of a loop may have stored what a fill would overwrite."""
    wanted = {name for each in uneven.values() for name in each.names}
    for read in scope.occurrences(holder):
        statement = scope.statement(read)
        made = store(scope, statement) if position(statement) < position(head) else None
        if made and made.entries is not None and not is_complete(made.entries):
            return True
        if made and any(
            wanted & set(each.names) and not is_none(each.value) for each in (made.entries or {}).values()
        ):
            return True
        if (
            made is None
            and position(statement) < position(head)
            and isinstance(statement, ast.Assign | ast.Expr)
        ):
            above = scope.parent[read]
            if isinstance(getattr(above, "ctx", None), ast.Store) or isinstance(above, ast.Call):
                return True
    binding = scope.definition(holder)
    loops = (each for each in scope.ancestors(head) if isinstance(each, ast.For | ast.While))
    repeated = [loop for loop in loops if not (binding and scope.inside(binding.node, loop))]
    return any(
        not any(each.key in names(getattr(loop, "target", loop)) for each in uneven.values())
        for loop in repeated
    )


def _fill_in(
    scope: Scope, chain: list[ast.If], way: Way, producer: Producer, holder: ast.expr, uneven: Entries
) -> Fix | None:
    lacking = {name: each for name, each in uneven.items() if lacks(way.entries, name, each)}
    if producer.is_row:
        lacking = {name: each for name, each in lacking.items() if name not in way.entries}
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
        each for made in values for each in (made, *getattr(made, "args", [])[:1]) if is_display(each)
    )
    if display := next(displays, None):
        return combined(
            [
                *repairs,
                add_entries(scope, display, [(each, fills[name][0]) for name, each in pending.items()]),
            ]
        )
    careful = not is_complete(way.entries) or _is_set_elsewhere(scope, chain[0], holder, pending)
    target = scope.module.code(holder)
    code = "\n".join(
        f"{target}.setdefault({each.key}, {fills[name][0]})"
        if careful and name not in way.entries
        else f"{target}[{each.key}] = {fills[name][0]}"
        for name, each in pending.items()
    )
    if not way.block:
        return combined([*repairs, Fix([AddElse(chain[-1], code)])])
    if leaves(way.block):
        handed_on = next(each for each in way.block if each is way.block[-1] or _hands_on(each, holder))
        return combined([*repairs, Fix([Insert(handed_on, code, after=False)])])
    return combined([*repairs, Fix([Insert(way.block[-1], code)])])


def _hands_on(statement: ast.stmt, holder: ast.expr) -> bool:
    calls = (each for each in ast.walk(statement) if isinstance(each, ast.Call) and callee(each) != "len")
    return any(text(given) == text(holder) for call in calls for given in call.args)
