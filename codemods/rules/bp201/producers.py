"""Tell a producer of training data from the many other places where a key is conditional."""

import ast
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from ...analysis import rows as row_lists
from ...analysis import vocabulary
from ...analysis.flow import Destination, destination
from ...analysis.guards import Guard, over_rows, presence
from ...analysis.scope import Scope
from ...analysis.syntax import (
    Loop,
    argument,
    callee,
    integer,
    is_none,
    is_path,
    item_read,
    last_name,
    names,
    receiver,
    root,
    text,
    words,
)
from .counting import Count, count_by_tokens, is_whole, row_count
from .entries import Entry, display_entries, entries_before

_TO_DICT = (
    "to_dict",
    "as_dict",
    "asdict",
    "todict",
    "to_row",
    "as_row",
    "to_record",
    "to_sample",
    "to_batch",
)
_MAPPED = (re.compile(r"\[\s*(?:self\.)?(\w+)\(\w+\)\s+for\b"), re.compile(r"\.map\(\s*(?:self\.)?(\w+)"))
_CHOICES = ("if ", "if(", "if\n", "if\t", "or None", "case ", "except", "suppress(")
_ACROSS_ROWS = ("for ", "None in", "None not in", "any(", "all(", "[0]", "[-1]", "next(")


class Producer(NamedTuple):
    """A mapping that is one row, or a batch with its `size` where that is evident.

    `siblings` are the entries that it has whatever the condition.
    """

    test: ast.expr
    is_row: bool
    guard: Guard | None
    size: Count | None
    destination: Destination
    siblings: Sequence[Entry] = ()

    def takes_none(self, scope: Scope, value: ast.expr) -> bool:
        """Whether a plain None can stand for the value: in one row, or for a figure about the whole batch."""
        return self.is_row or row_lists.is_scalar(scope.resolve(value))

    def has_whole(self, scope: Scope, value: ast.expr) -> bool:
        """Whether the list has one entry for each of its rows."""
        return is_whole(scope, value, [each.value for each in self.siblings], self.guard)


def may_produce(scope: Scope) -> bool:
    """A quick test that lets most functions be passed over: nothing in them looks at rows."""
    if scope.declared or scope.name.strip("_") in _TO_DICT:
        return True
    if not any(sign in scope.text for sign in _CHOICES):
        return False
    return any(sign in scope.text for sign in _ACROSS_ROWS) or _is_per_row_function(scope)


def may_matter(scope: Scope, test: ast.expr) -> bool:
    """A quick test that lets most conditions be passed over."""
    return scope.declared or bool(over_rows(scope, test) or _row_names(scope, test))


def judge(
    scope: Scope, test: ast.expr, mapping: ast.expr, entries: Sequence[Entry], guard: Guard | None = None
) -> Producer | None:
    """The producer, if `test` decides on data whether `mapping` gets these entries."""
    guard = guard or over_rows(scope, test)
    row_names = _row_names(scope, test)
    if not (scope.declared or guard or row_names):
        return None
    if isinstance(mapping, ast.Attribute) and text(root(mapping)) in scope.module.imports:
        return None  # such as `os.environ`
    known = (display_entries(scope, mapping) or entries_before(scope, mapping, test)).values()
    own = {name for each in entries for name in each.names}
    siblings = [each for each in known if each.names and own.isdisjoint(each.names)]
    keys = [name for each in (*siblings, *entries) for name in each.names]
    from_rows = guard is not None and _draws_on(scope, guard, entries)
    if not (scope.declared or from_rows or row_names):
        return None
    where = destination(scope, mapping)
    # A function that is mapped over shards makes batches: its guard goes through its own argument.
    over_argument = from_rows and guard is not None and text(guard.rows) in row_names
    is_row = bool(row_names) and not over_argument and _is_row(scope, mapping, keys, where, from_rows)
    if scope.declared:
        # The `to_dict` of a class whose fields are lists of rows gives a batch, and so may a loop.
        is_row = (
            is_row and not (from_rows and row_names == {"self"}) and not _is_a_chunk(scope, entries, siblings)
        )
        if is_row or (not from_rows and _has_single_fields(scope, mapping, siblings)):
            return Producer(test, True, guard, None, where)
        count = row_count(scope, test, guard, mapping, entries, siblings)
        called_one = vocabulary.has(f"{scope.name} {text(mapping)}", vocabulary.BATCH)
        is_a_batch = from_rows or called_one or where.object_arrays or where.tensors_only
        # In one row, `input_ids` counts tokens.
        count = count or (count_by_tokens(scope, test, siblings) if is_a_batch else None)
        return Producer(
            test, count is None and not (from_rows or where.object_arrays), guard, count, where, siblings
        )
    if not where.is_data or all(map(vocabulary.is_not_data, own)):
        return None
    if all(_is_stacked_within_rows(scope, each.value) for each in entries):
        return None
    if _asks_if_there_are_rows(scope, test, siblings):
        return None
    if not where.collated and any(_is_a_setting_or_a_tag(scope, each) for each in siblings):
        return None
    if is_row:
        varies = _depends_on(scope, test, row_names) and isinstance(mapping, ast.Name | ast.Dict | ast.Call)
        counts = bool(own) and all(words(name)[:1] in (("num",), ("max",), ("n",)) for name in own)
        return Producer(test, True, None, None, where) if varies and where.whole and not counts else None
    # Any program has lists that may be empty, so with nothing known of single rows the names must agree.
    named = [scope.qualified_name, text(mapping), text(guard.rows) if guard else "", *keys]
    if guard and guard.test is None and not vocabulary.speaks_of_rows(named):
        return None
    in_a_cell = not where.whole and (_is_per_row_function(scope) or _loop_around(scope, mapping) is not None)
    if guard and from_rows and not (in_a_cell and not vocabulary.has(text(mapping), vocabulary.BATCH)):
        return Producer(
            test, False, guard, row_count(scope, test, guard, mapping, entries, siblings), where, siblings
        )
    return None


def _is_a_chunk(scope: Scope, entries: Sequence[Entry], siblings: Sequence[Entry]) -> bool:
    """Whether a list of ids goes through the same rows as these entries do."""
    ids = [each.value for each in siblings if each.names[0] in (*vocabulary.ID_LISTS, "id")]
    steps = [row_lists.built(scope, each) for each in (*ids[:1], *(each.value for each in entries))]
    return bool(ids) and all(steps) and len({text(each.rows) for each in steps if each}) == 1


def _has_single_fields(scope: Scope, mapping: ast.expr, siblings: Sequence[Entry]) -> bool:
    """Whether it has one `prompt` or one `id`, or is itself what a loop goes through."""
    binding = scope.definition(mapping)
    single = (each for each in siblings if each.names[0] in ("id", "prompt") and is_path(each.value))
    own = any(
        last_name(each.value) == each.names[0] and not text(root(each.value)).endswith(("s", "batch"))
        for each in single
    )
    counted = any(each.arg in ("batch_size", "bsz", "num_rows") for each in scope.parameters)
    return (own and not counted) or (binding is not None and binding.kind == "element")


def _asks_if_there_are_rows(scope: Scope, test: ast.expr, siblings: Sequence[Entry]) -> bool:
    """The list that the other columns go through is the batch itself, and an empty batch may lack any key."""
    asked = presence(test)
    steps = filter(None, (row_lists.built(scope, each.value) for each in siblings))
    return (
        asked is not None
        and asked.how == "truthy"
        and any(text(each.rows) == text(asked.subject) for each in steps)
    )


def _is_a_setting_or_a_tag(scope: Scope, entry: Entry) -> bool:
    """A request has its model and its limits. The parts of a message have keys that follow their `type`."""
    if entry.names[0] in ("type", "role"):
        return isinstance(entry.value, ast.Constant) or text(root(entry.value))[:1].isupper()
    return entry.names[0] in vocabulary.SETTINGS_KEYS and row_lists.built(scope, entry.value) is None


def _is_stacked_within_rows(scope: Scope, value: ast.expr) -> bool:
    """`stack(parts, dim=1)` puts its parts inside each row: they are steps or layers, and not the rows."""
    node: ast.expr | None = scope.resolve(value)
    while isinstance(node, ast.Call) and callee(node) != "stack":
        if callee(node) == "unsqueeze" and integer(argument(node, 0, "dim")) == 0:
            return callee(receiver(node)) == "stack"
        node = receiver(node)
    return isinstance(node, ast.Call) and integer(argument(node, 1, "dim", "axis")) not in (None, 0)


def _draws_on(scope: Scope, guard: Guard, entries: Iterable[Entry]) -> bool:
    rows = {text(step.rows) for step in row_lists.lineage(scope, guard.rows)}
    drawn = {source for each in entries for source in row_lists.sources(scope, each.value)}
    # `x[0]` is a first row only if something goes through `x`.
    return not rows.isdisjoint(drawn) and (guard.kind != "first" or _is_iterated(scope, guard.rows))


def _is_iterated(scope: Scope, rows: ast.expr) -> bool:
    above = (scope.parent[each] for each in scope.occurrences(rows))
    goes_through = ("zip", "enumerate", "len", "stack", "cat", "array")
    return bool(row_lists.built(scope, rows)) or any(
        isinstance(each, Loop | ast.comprehension) or callee(each) in goes_through for each in above
    )


def is_row_class(scope: Scope) -> bool:
    """Whether this is the `to_dict` of a class that holds training data."""
    owner = scope.owner
    if owner is None or scope.name.strip("_") not in _TO_DICT or vocabulary.is_not_data(owner.name):
        return False
    fields = [text(each.target) for each in owner.body if isinstance(each, ast.AnnAssign)]
    for method in scope.module.scopes:
        if method.owner is owner and method.name == "__init__":
            fields += [each.arg for each in method.parameters]
    known = sum(vocabulary.has(field, vocabulary.FIELDS) for field in fields)
    named = vocabulary.has(owner.name, vocabulary.ROW | vocabulary.BATCH)
    return (named and known > 0) or words(owner.name)[-1:] in (("sample",), ("experience",), ("trajectory",))


def _is_per_row_function(scope: Scope) -> bool:
    if scope.name == "__getitem__" or _is_mapped(scope):
        return True
    first = scope.parameters[0].arg if scope.parameters else ""
    return first in (
        "sample",
        "example",
        "row",
        "item",
        "record",
        "ex",
        "episode",
        "trajectory",
        "transition",
    )


def _is_mapped(scope: Scope) -> bool:
    """Whether the file calls this function once for each of some rows."""
    if (
        not scope.name
        or len(scope.parameters) != 1
        or vocabulary.has(scope.parameters[0].arg, vocabulary.BATCH)
    ):
        return False
    return scope.name in _mapped_functions(scope.module.text)


@lru_cache(maxsize=1)
def _mapped_functions(code: str) -> set[str]:
    return {name for pattern in _MAPPED for name in pattern.findall(code)}


def _loop_around(scope: Scope, node: ast.expr) -> Loop | ast.ListComp | None:
    """The loop in each pass of which this mapping is made afresh."""
    binding = scope.definition(node)
    around = scope.ancestors(binding.node if binding else node)
    made = isinstance(node, ast.Dict | ast.Call) or (binding and binding.kind == "value")
    return next((each for each in around if isinstance(each, Loop | ast.ListComp)), None) if made else None


def _row_names(scope: Scope, test: ast.expr) -> set[str]:
    """The names that would stand for one row here, if a row is what is being made."""
    if scope.owner and scope.name.strip("_") in _TO_DICT:
        return {"self"}
    found = {scope.parameters[0].arg} if _is_per_row_function(scope) and scope.parameters else set()
    for above in scope.ancestors(test):
        if isinstance(above, Loop) and not isinstance(above.iter, ast.Tuple | ast.List):
            found |= names(above.target)
        elif isinstance(above, ast.ListComp):
            found |= names(above.generators[0].target)
    return found


def _is_row(scope: Scope, mapping: ast.expr, keys: list[str], where: Destination, from_rows: bool) -> bool:
    if scope.owner and scope.name.strip("_") in _TO_DICT:
        return scope.declared or is_row_class(scope)
    fields = len({key for key in keys if vocabulary.has(key, vocabulary.FIELDS)})
    if scope.name == "__getitem__":
        kinds = [scope.owner.name, *map(text, scope.owner.bases)] if scope.owner else []
        return scope.declared or fields > 1 or any("Dataset" in each for each in kinds)
    if _is_per_row_function(scope):
        return scope.declared or fields > (0 if _is_mapped(scope) else 1)
    if from_rows or _loop_around(scope, mapping) is None:
        return False
    return scope.declared or fields > 1 or (where.collated and fields > 0)


def _depends_on(scope: Scope, test: ast.expr, rows: set[str]) -> bool:
    """Whether anything that goes into the test comes from the row, other than by way of a setting."""
    queue = [test]
    for node in queue:
        if vocabulary.has(last_name(node), vocabulary.SWITCHES):
            continue
        for name in (each for each in ast.walk(node) if isinstance(each, ast.Name)):
            if name.id in rows and not vocabulary.has(
                getattr(scope.parent[name], "attr", ""), vocabulary.SWITCHES
            ):
                return True
            values = _deciders(scope, name)
            values += [
                each for call in scope.calls_on(name, "append", "setdefault", "update") for each in call.args
            ]
            queue += [value for value in values if value not in queue and value in scope.parent]
    return False


def _deciders(scope: Scope, name: ast.Name) -> list[ast.expr]:
    """What gives a name its value. If it starts as None, what counts is the branch that sets it."""
    values = [each.value for each in scope.bindings(name.id, name) if each.value]
    if not any(map(is_none, values)):
        return values
    deciders = [value for value in values if item_read(value) or isinstance(value, ast.Attribute)]
    for value in values:
        branches = (each for each in scope.ancestors(value) if isinstance(each, ast.If | ast.For))
        outer = [each for each in branches if not scope.inside(name, each)][-1:]
        deciders += [each.test if isinstance(each, ast.If) else each.iter for each in outer]
    return deciders
