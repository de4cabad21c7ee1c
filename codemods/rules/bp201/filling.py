"""The repair that keeps the condition: put a fill where the value was missing."""

from __future__ import annotations

import ast
import itertools

from ...analysis import rows as row_lists
from ...analysis.guards import Guard, over_rows
from ...analysis.scope import Scope
from ...analysis.syntax import (
    callee,
    field_read,
    is_path,
    receiver,
    text,
    words,
)
from ...findings import Fix
from .always import for_other_rows, is_guarded_list, realigned
from .counting import is_there
from .entries import Entry, is_complete, splatted
from .producers import Producer
from .reporting import combined
from .sites import values_under

_TENSOR_MAKERS = ("cat", "concat", "stack", "tensor", "as_tensor", "from_numpy", "zeros", "zeros_like")
_STILL_DECIDES = {
    "first": "the first row still decides, so the values of later rows may be lost without a word",
    "every": "one row without the value still costs the others theirs",
}


def fill(scope: Scope, producer: Producer, entry: Entry, at: ast.AST | None = None) -> tuple[str, Fix | None]:
    """Code for the key on a way that lacks it, and what that entails. It goes at `at`, or at the test."""
    value, at = entry.value, at or producer.test
    if not entry.names and not (is_path(value) and is_there(scope, value, at)):
        return "", None
    only_tensors = producer.destination.tensors_only and not _is_a_list(scope, value)
    if producer.takes_none(scope, value):
        risks = ["the TensorDict gets an item that is no tensor"] if only_tensors else []
        return ("", None) if only_tensors and not scope.declared else ("None", Fix([], risks))
    made = scope.resolve(value)
    if entry.names and (isinstance(made, ast.Dict | ast.DictComp) or callee(made) == "dict"):
        return _inner_mapping(scope, producer, entry, at)
    # A list of None in one shard would still not merge with a tensor in another.
    if (only_tensors or _is_a_tensor(scope, producer, value)) and not scope.declared:
        return "", None
    again, still_decides = _from_the_other_rows(scope, producer, entry, at)
    if again:
        return again
    step, whole = row_lists.built(scope, value), producer.has_whole(scope, value)
    aligning = realigned(scope, value) if step and not step.aligned and not whole else Fix([])
    if producer.size is None or aligning is None or not scope.unchanged(producer.size.source, at):
        return "", None
    risks = list(still_decides)
    evident = whole or aligning.edits or row_lists.is_fill(value)
    if not evident and (only_tensors or not _is_per_row(scope, producer, value)):
        name = entry.names[0] if entry.names else text(value)
        risks.append(f"`{name}` is not evidently one entry per row, so its fill may not merge with it")
    elif _may_have_two_axes(made, producer.guard):
        risks.append("an object array of equally long lists has a second axis, and won't merge with the fill")
    code, needs = _nones(scope, producer, made, producer.size.code)
    return code, combined([aligning, Fix([], risks), needs])


def _inner_mapping(scope: Scope, producer: Producer, outer: Entry, at: ast.AST) -> tuple[str, Fix | None]:
    """For a value that is itself a mapping of columns, one with a fill for each."""
    entries = splatted(scope, outer.value)
    if not entries or not is_complete(entries) or any(len(each.names) > 1 for each in entries.values()):
        return "", None
    if outer.names[0].startswith("non_tensor"):
        producer = producer._replace(destination=producer.destination._replace(object_arrays=True))
    fills = {each.key: fill(scope, producer, each, at) for each in entries.values()}
    items = ", ".join(f"{key}: {code}" for key, (code, _) in fills.items())
    return f"{{{items}}}", combined(entails for _, entails in fills.values())


def _from_the_other_rows(
    scope: Scope, producer: Producer, entry: Entry, at: ast.AST
) -> tuple[tuple[str, Fix] | None, list[str]]:
    """Where one row decides for all, code that reads the value from the rest, or else the risk."""
    values = [each for each in (entry.value, *values_under(scope, entry)) if not row_lists.is_fill(each)]
    guarded = [
        (each, guard)
        for each in values
        if (guard := _guard_of(scope, producer, each)) and guard.kind != "some"
    ]
    copies = [for_other_rows(scope, producer, guard, each, at) for each, guard in guarded]
    if len({each[0] for each in copies if each}) == 1:
        return next(filter(None, copies)), []
    return None, [_STILL_DECIDES[guard.kind] for _, guard in guarded[:1]]


def filled_keys(scope: Scope, splat: Entry, code: str, unless_in: str | None) -> str:
    """A dict with the fill under each key of a mapping that is merged in only on another way."""
    key = scope.fresh("key", "name")
    spared = f" if {key} not in {unless_in}" if unless_in else ""
    return f"{{{key}: {code} for {key} in {scope.module.code(splat.value)}{spared}}}"


def _nones(scope: Scope, producer: Producer, made: ast.expr, size: str) -> tuple[str, Fix]:
    """A None for each row, in the kind of column that the mapping takes."""
    if row_lists.non_tensor_items(made) or producer.destination.tensors_only:
        stack, imports = scope.module.reference("tensordict", "NonTensorStack", "NonTensorStack")
        has_rows = producer.guard is not None and producer.guard.kind != "some"
        return f"{stack}(*[None] * {size})", Fix(
            imports, [] if has_rows else ["a `NonTensorStack` of no rows may raise"]
        )
    if producer.destination.object_arrays or row_lists.is_object_array(made):
        numpy, imports = scope.module.reference("numpy", None, "np")
        return f"{numpy}.full({size}, None, dtype=object)", Fix(imports)
    return f"[None] * {size}", Fix([])


def _guard_of(scope: Scope, producer: Producer, value: ast.expr) -> Guard | None:
    """The guard under which the value is stored because rows have it, and not because they lack something."""
    if producer.guard is None or producer.guard.kind == "some":
        return producer.guard
    for child, above in itertools.pairwise([value, *scope.ancestors(value)]):
        if isinstance(above, ast.If | ast.IfExp) and (own := over_rows(scope, above.test)):
            taken = child is above.body or (isinstance(above, ast.If) and child in above.body)
            return own if taken == own.wanted else None
    # After an early return, it is stored when the condition does not hold.
    follows = isinstance(scope.parent[producer.test], ast.If)
    return None if follows and producer.guard.wanted else producer.guard


def _is_per_row(scope: Scope, producer: Producer, value: ast.expr) -> bool:
    """For a value whose making can't be seen. In a declared producer, what it is given is taken to be so."""
    handed_in = is_path(scope.resolve(value)) and "Tensor" not in scope.annotation(value)
    return is_guarded_list(scope, producer.guard, value) or (scope.declared and handed_in)


def _may_have_two_axes(made: ast.expr, guard: Guard | None) -> bool:
    items = row_lists.object_array_items(made)
    cell = items.elt if isinstance(items, ast.ListComp) else None
    read = field_read(cell) if cell else None
    plural = read is not None and read[1].rstrip("'").endswith("s")
    return plural and callee(made) != "fromiter" and bool(guard and guard.test and guard.test.how == "truthy")


def _is_a_list(scope: Scope, value: ast.expr) -> bool:
    return row_lists.non_tensor_items(scope.resolve(value)) is not None


def _is_a_tensor(scope: Scope, producer: Producer, value: ast.expr) -> bool:
    """Or an array of numbers, other than among the object arrays of a DataProto."""
    array = scope.resolve(value)
    if callee(array) in ("array", "asarray") and not row_lists.is_object_array(array):
        return not producer.destination.object_arrays
    made = (
        [each.value for each in scope.bindings(value.id, value)] if isinstance(value, ast.Name) else [value]
    )
    calls = (node for each in made if isinstance(each, ast.Call) for node in (each, receiver(each)))
    return any(callee(node) in _TENSOR_MAKERS or "pad" in words(callee(node)) for node in calls)
