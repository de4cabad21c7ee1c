"""Word the finding for a condition, and choose its fix."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from ...analysis import syntax
from ...analysis.scope import Scope
from ...analysis.syntax import Loop, callee, listed, position
from ...analysis.values import Aggregate, Choice, Column, Row, Value, main
from ...analysis.vocabulary import MEDIA
from ...findings import HAS_A_VALUE, Change, Fix, Hazard
from . import fills, guards
from .conditions import Condition, conditions, opt_in_rule

_WHEN = {
    "some": "in a shard where no row has it, so merged shards do not line up row for row",
    "every": "in a whole shard if one row lacks it, so the other rows lose their values",
    "first": "in a whole shard if its first row lacks it, so the other rows lose their values",
    "": "for some inputs of this producer, so its shards do not merge row for row",
}
_ASKING = {
    "truth": "any({})",
    "none": HAS_A_VALUE,
    "length": "any(each is not None and len(each) for each in {})",
}


def find(scope: Scope) -> Iterator[Hazard]:
    """One hazard for each condition and rule, however many fields the condition guards."""
    groups: dict[tuple[ast.expr | ast.stmt, str], dict[str, Condition]] = {}
    every = list(conditions(scope))
    asked_of_media = {id(each.fork.test) for each in every if each.field.is_named(MEDIA)}
    for found in every:
        rule = opt_in_rule(scope, found, asked_of_media)
        groups.setdefault((found.fork.node, rule), {}).setdefault(found.field.key, found)
    for (node, rule), by_key in groups.items():
        group = list(by_key.values())
        keys = listed([each.field.shown for each in group])
        how = {"missing": "left out", "none": "None", "empty": "empty"}[group[0].absent[0].how]
        message = f"{keys} {'are' if group[1:] else 'is'} {how} {_WHEN[group[0].across]}"
        stores = [store.node for each in group for store in each.field.stores]
        also = [each for each in stores if position(each) > position(node) or scope.inside(node, each)]
        yield Hazard(node, message, _advice(scope, group[0], keys), _fix(scope, group, keys), also, rule)


def _advice(scope: Scope, found: Condition, keys: str) -> str:
    name = repr((*found.field.names, "KEY")[0]).replace("'", '"')
    if fills.is_a_tensor(scope, found):
        return (
            f"raise unless all rows or none have {keys}, or give the others a default, as "
            f"`collate(rows, fields={{{name}: Fill(...)}})` does"
        )
    if found.across in ("first", "every"):
        return f"always give {keys} one entry for each row, with None where a row lacks it"
    return (
        f"always give {keys} one entry for each row, or merge the shards with "
        f"`concat(shards, fields={{{name}: Fill(None)}})`"
    )


def _fix(scope: Scope, group: Sequence[Condition], keys: str) -> Fix | None:
    if fix := guards.dropped(scope, group):
        advice = f"drop the condition, to give {keys} one entry for each row in every shard"
    elif fix := fills.filled(scope, group):
        advice = f"give {keys} None for each row where the condition fails"
    else:
        return None
    if group[0].field.batch.node is None and not fix.risks:
        fix = fix._replace(risks=["the mapping comes from elsewhere, and may be read there"])
    return fix._replace(change=_change(scope, group), advice=advice)


def _change(scope: Scope, group: Sequence[Condition]) -> Change:
    found = group[0]
    absent = [each for one in group for each in one.absent]
    stores = [store for each in group for store in each.field.stores]
    keys = tuple(name for each in group for name in each.field.names)
    adds_none = found.across in ("first", "every")
    column = [each.node for each in absent if each.node and each.how != "missing"]
    column += [store.source for store in stores if store.source and adds_none]
    batch = [place for each in absent for place in each.places]
    for store in stores:
        reads = scope.uses(store.holder, keys) if store.holder else []
        # An earlier read counts if it gives the mapping a second name.
        kept = [each for each in reads if isinstance(scope.parent[each], ast.Assign | ast.Dict | ast.keyword)]
        batch += [*kept, *(each for each in reads if position(each) > position(found.fork.node))]
        if isinstance(store.holder, ast.Name):  # or if it comes in the next pass of a loop
            made = [each.node for each in scope.bindings(store.holder.id, store.holder)]
            looped = [
                each for each in made if any(isinstance(up, Loop | ast.While) for up in scope.ancestors(each))
            ]
            seen = (read for each in looped for read in scope.reads_of(store.holder.id, each))
            batch += [read for read in seen if position(read) < position(looped[0])]
    makers = (m for each in group if isinstance(each.value, Column) for m in each.value.makers)
    entries = (getattr(maker, "elt", maker) for maker in makers)
    has_default = any(callee(each) in ("get", "getattr") and syntax.has_default(each) for each in entries)
    return Change(
        keys=keys,
        before=min((each.how for each in absent), key=("missing", "empty", "none").index),
        column=column,
        batch=batch,
        maker=found.field.batch.maker,
        adds_none=adds_none,
        has_value=_has_value(group, has_default=has_default),
        has_default=has_default,
        one_row=fills.is_one_row(scope, found),
    )


def _has_value(group: Sequence[Condition], *, has_default: bool) -> str:
    """How a reader can ask of each list what the condition asked of the rows. Empty if it cannot."""
    test = group[0].fork.test
    cells = [each.value.cell for each in group if isinstance(each.value, Column)]
    if not isinstance(test, Aggregate):
        return (
            HAS_A_VALUE if all(isinstance(each, Choice | Row) for each in cells) and not has_default else ""
        )
    # Where one row decided for all, a reader that kept its answer would go on dropping the others' values.
    if test.across != "some" or (has_default and test.asks == "none"):
        return ""
    answers = {_asked_of(cell, test) for cell in cells}
    return answers.pop() if len(answers) == 1 else ""


def _asked_of(cell: Value, test: Aggregate) -> str:
    entry = main(cell)
    if not (isinstance(entry, Row) and entry.fields == test.fields):
        return ""
    if entry.part != "computed":
        return _ASKING.get(test.asks, "")
    if isinstance(cell, Choice):  # `load(row.image) if row.image else None`
        return HAS_A_VALUE
    return {"other": "any({})", "none": HAS_A_VALUE}.get(test.asks, "")
