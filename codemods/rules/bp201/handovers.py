"""The places where a function is done with a mapping, and whether a key may be missing there."""

import ast
from typing import NamedTuple

from ...analysis.forks import ends
from ...analysis.guards import presence
from ...analysis.scope import Scope
from ...analysis.syntax import Function, Loop, callee, position, root, text
from .entries import (
    Entries,
    Entry,
    entries_added,
    entries_after,
    entries_before,
    lacks,
)
from .sites import Site, is_returned, loop_over_rows, origins


class Handover(NamedTuple):
    """The mapping leaves the function's hands in this statement, or just `after` it."""

    statement: ast.stmt
    after: bool = False

    def entries(self, scope: Scope, holder: ast.expr) -> Entries:
        """Those that the mapping is sure to have here."""
        before = entries_before(scope, holder, self.statement)
        return (
            entries_after(scope, [self.statement], holder, before)
            if self.after
            else before | entries_added(scope, self.statement)
        )


def gaps(scope: Scope, group: list[Site], wanted: Entry) -> list[Handover]:
    """Where the key that these sites set may be missing, without those that an earlier fill would mend."""
    handovers = _handovers(scope, group)
    if all(_was_taken_out(scope, group, each.statement) for each in handovers):
        return []
    found: list[Handover] = []
    for handover in handovers:
        passed = any(Handover(each) in found or ends([each]) for each in scope.preceding(handover.statement))
        if not passed and lacks(handover.entries(scope, group[0].holder), wanted.names[0], wanted):
            found.append(handover)
    return found


def _was_taken_out(scope: Scope, group: list[Site], handover: ast.stmt) -> bool:
    """Whether the last that happens to the key, on every way to this statement, is that it is removed."""
    site = next((each for each in group[::-1] if position(each.node) < position(handover)), None)
    if site is None or not site.removes:
        return False
    statement = scope.statement(site.node)
    above = scope.parent[statement]
    asked = presence(above.test) if isinstance(above, ast.If) else None
    if asked and asked.key and text(asked.subject) == text(site.holder):
        return True
    chosen = any(isinstance(each, ast.IfExp | ast.BoolOp) for each in scope.ancestors(site.node))
    before = [handover, *scope.preceding(handover)]
    return not chosen and (statement in before or (isinstance(above, Loop) and above in before))


def _handovers(scope: Scope, group: list[Site]) -> list[Handover]:
    holder, last = group[0].holder, scope.statement(group[-1].node)
    nodes: set[ast.AST] = {site.node for site in group}
    versions = {each for node in nodes for each in origins(scope, holder, node)}
    versions |= {each for each in scope.bound.get(text(holder), ()) if each.node in nodes}
    found: set[ast.stmt] = {each for each in scope.all(ast.Return) if is_returned(scope, each, holder)}
    filling = loop_over_rows(scope, last, holder)
    for read in (each for each in scope.occurrences(holder) if _takes_it_whole(scope, each)):
        if position(scope.statement(read)) > position(last) and not (filling and scope.inside(read, filling)):
            found.add(scope.statement(read))
    ours = [each for each in found if not versions or versions & set(origins(scope, holder, each))]
    shared = text(root(holder)) == "self" or any(each.kind == "parameter" for each in versions)
    end = []
    if shared and isinstance(scope.node, Function):
        # The caller holds it too, and sees it on every way out.
        later = (each for each in scope.all(ast.Return) if position(each) > position(group[0].node))
        ours += [each for each in later if each not in found]
        end = [] if ends(scope.node.body) else [Handover(scope.node.body[-1], after=True)]
    return [*map(Handover, sorted(ours, key=position)), *end]


def _takes_it_whole(scope: Scope, read: ast.expr) -> bool:
    above, statement = scope.parent[read], scope.statement(read)
    if isinstance(statement, ast.If | ast.While):
        return False  # a condition only looks at it
    if isinstance(above, ast.Attribute):
        return above.attr in ("items", "values", "copy")
    return not isinstance(above, ast.Subscript | ast.Compare) and callee(above) not in ("len", "print")
