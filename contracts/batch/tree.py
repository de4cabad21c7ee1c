"""Check a tree of nodes: each shard by itself, then all against each other."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch

from ...triton_kernels.copies import mesh_of
from ..base.errors import ContractError, check_all, faults_of, not_local
from ..base.offsets import prefetch
from ..columns.column import Column, absence_error
from ..columns.offsets import OffsetsColumn
from ..columns.row_ids import RowIdsColumn
from ..containers import container_for
from ..containers.container import short_key
from ..containers.kinds import ARRAY, LIST
from ..containers.tuples import Unfused
from ..hints.branches import Steps
from ..hints.scope import Array, Scope
from ..judging.docket import Tallies, judge_merged, judging
from ..values import is_lazy, join_path, show
from .assemble import join
from .claims import claims_of
from .counting import count_rows
from .node import Node, open_root
from .rules import Rules

T = TypeVar("T")


Judge = Literal["batch", "part", "nothing"]
"""Which value rules to judge. Groups and `nonempty="batch"` say nothing of a part of a batch."""


def parse(shards: Sequence[Any], rules: Rules, *, judge: Judge = "batch") -> Node:
    """Check each shard, and that all can be joined."""
    root = open_root(shards, rules)
    if judge == "nothing" or not root.has_rules():
        check_each(root, values=False)
        _compare_all(root)
        return root
    # All in one block, so that in warn mode no fault hides another.
    with judging(claims_of(root), device_offsets(root.nodes()), {}, is_whole=judge == "batch"):
        check_each(root, values=False)
        _compare_all(root)
    return root


def require_whole(root: Node, tallies: Tallies) -> None:
    """Judge the shards as one batch. From now on, taking rows keeps its groups whole."""
    judge_merged(tallies)
    for node in root.nodes():
        node.tallies = tallies


def _compare_all(root: Node) -> None:
    check_all(_compare, [(node, part) for node in root.nodes() for part in node.recipe.parts])


def check_and_join(root: Node, *, judge: Judge = "batch") -> Any:
    """Check and join. A block is compared as it is joined, and by us only to explain a failure."""
    tallies = check_each(root, values=judge != "nothing")
    try:
        for node in root.nodes():
            for part in node.recipe.others:
                _compare((node, part))
        joined = join(root)
    except (ValueError, RuntimeError, IndexError):
        try:
            _compare_all(root)
        except ContractError as error:
            raise error from error.__cause__
        raise
    if tallies and judge == "batch":
        judge_merged(tallies)
    return joined


def parse_one(batch: Any, rules: Rules, shard: int | None = None, *, judge: Judge = "batch") -> Node:
    """Check a single batch. `shard` is what its errors call it."""
    try:
        root = open_root([batch], rules)
        root.own_tallies = tallies = check_each(root, values=judge != "nothing")
        if tallies and judge == "batch":
            require_whole(root, tallies)
    except ContractError as error:
        for fault in faults_of(error):
            fault.shard = shard
        raise
    return root


def as_shard_list(shards: Iterable[T]) -> list[T]:
    if type(shards) is list and shards:
        return shards
    is_batch = container_for(type(shards)) and not isinstance(shards, (list, tuple))
    if is_batch or isinstance(shards, (torch.Tensor, str)) or not isinstance(shards, Iterable):
        raise ContractError(
            "expected a list of shards", "argument", found=show(shards), fix="for one shard, pass [batch]"
        )
    if not (shards := list(shards)):
        raise ContractError(
            "there are no shards", "argument", expected="at least one, which may have zero rows", found=0
        )
    return shards


def require_local(root: Node, use: str) -> None:
    """Refuse rows that are DTensors, for uses that one rank makes by itself."""
    for at, column in root.live_columns():
        if column.per_row and mesh_of(at.values[column.index][0]) is not None:
            raise not_local(use, column.path)


def device_offsets(nodes: list[Node]) -> list[torch.Tensor]:
    return [t for node in nodes for column in node.recipe.with_offsets for t in column.device_offsets(node)]


def check_each(root: Node, *, annotations: bool = True, values: bool = True) -> Tallies | None:
    """Check every shard by itself, with at most one transfer from a device.

    Returns what `require_whole` needs, if any rule is about the whole batch.
    """
    nodes = root.nodes()
    if values and root.has_rules():
        tallies: Tallies = {}
        with judging(claims_of(root), device_offsets(nodes), tallies):
            check_each(root, annotations=annotations, values=False)
        return tallies
    if root.rules.paths.has_new_keys:
        _warn_of_near_misses(root)
    checked: list[tuple[Node, Column]] = []
    for node in nodes:
        if node.recipe.checked:
            checked += [(node, column) for column in node.recipe.checked]
    if checked:
        offsets = device_offsets(nodes)
        with prefetch(offsets) if offsets else contextlib.nullcontext():
            count_rows(root)
            check_all(_check_column, checked)
    else:
        count_rows(root)
    for node in nodes:
        recipe = node.recipe
        if annotations and (recipe.annotated or recipe.required or recipe.ragged_items):
            _require_schema_keys(node)
            _check_annotations(node)
            _check_ragged_items(node)
        if recipe.container.is_positional and not (recipe.holds_tracks or isinstance(node.first, Unfused)):
            _require_same_ids(node)
    return None


def _warn_of_near_misses(root: Node) -> None:
    keys: list[tuple[str, str]] = []
    optional = []
    for recipe in (node.recipe for node in root.nodes()):
        place = recipe.place
        keys += map(recipe.paths_of, recipe.keys)
        optional += [path for name in place.nesting.fields(recipe.keys) for path in place.paths_of(name)]
    root.rules.paths.warn_of_near_misses(keys, optional, paths_with_cells(root))


def paths_with_cells(root: Node) -> Iterator[tuple[str, str]]:
    """Both paths of each list and NumPy array, into whose cells no declaration reaches."""
    for recipe in (node.recipe for node in root.nodes()):
        for field in (column.field for column in recipe.columns):
            if LIST in field.kinds or ARRAY in field.kinds:
                yield recipe.paths_of(field.key)


def _check_column(where: tuple[Node, Column]) -> None:
    node, column = where
    for shard in node.live[column.index]:
        try:
            column.check(node, shard)
        except ContractError as error:
            error.shard = shard
            raise


def _compare(where: tuple[Node, Column]) -> None:
    node, part = where
    if (inner := node.nested.get(part.index)) is None:
        part.compare(node)
    elif None in inner.structures:
        # A missing nested batch is reported as one field, not as the first field inside it.
        lacking = [shard for shard, batch in enumerate(inner.batches) if batch is None and node.rows[shard]]
        holders = [at.live[c.index][0] for at, c in inner.live_columns() if not c.may_be_absent(at)]
        if lacking and holders:
            raise absence_error(part.path, holders[0], inner.batches[holders[0]], lacking[0], node.rows)


def _check_annotations(node: Node) -> None:
    """Hold arrays to their jaxtyping annotations. The checkers do more: here other hints may be loose."""
    annotated = [(column, spec, set(node.live[column.index])) for column, spec in node.recipe.annotated]
    names = frozenset(name for _, spec, _ in annotated for name in spec.names)
    passed = set()
    for shard, batch in enumerate(node.batches):
        present = [(c, spec, node.values[c.index][shard]) for c, spec, live in annotated if shard in live]
        layouts = tuple((column, type(value), column.array(node, shard)) for column, _, value in present)
        if layouts in passed:
            continue
        fields = {
            short_key(key): each[shard] for key, each in zip(node.recipe.keys, node.values, strict=True)
        }
        scope = Scope(names, {**fields, "self": batch})
        try:
            for (column, spec, value), (_, _, array) in zip(present, layouts, strict=True):
                if array is None or not (spec.allows_type(value) or is_lazy(value)):
                    problem = "is not of the annotated type"
                    raise column.error(problem, "type", shard, expected=spec.text, found=show(value))
                scope.match(Array(spec, *array, column.path), is_offsets=isinstance(column, OffsetsColumn))
            # A name that only an enclosing batch or call binds is not known here.
            scope.names |= {name for _, _, expression in scope.expressions for name in expression.names}
            scope.finish()
        except ContractError as error:
            error.shard = shard
            raise
        passed.add(layouts)


def _check_ragged_items(node: Node) -> None:
    for part, steps, marker in node.recipe.ragged_items:
        for shard, value in enumerate(node.values[part.index]):
            for path, item in _items_at(steps, part.path, value):
                if not (marker.holds_for(item) or is_lazy(item)):
                    problem = "is not a sound jagged tensor, ragged at the annotated axis"
                    raise ContractError(
                        problem, "ragged", path=path, shard=shard, expected=repr(marker), found=show(item)
                    )


def _items_at(steps: Steps, path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not steps:
        yield path, value
    elif isinstance(value, (Mapping, Sequence)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if steps[0] in (None, key):
                yield from _items_at(steps[1:], join_path(path, key), item)


def _require_schema_keys(node: Node) -> None:
    for name, text, indices in node.recipe.required if any(node.rows) else ():
        if all(value is None for index in indices for value in node.values[index]):
            raise ContractError(
                f"is absent, but {getattr(node.rules.schema, '__name__', '')} requires it",
                "absent",
                path=name,
                shard=next(shard for shard, count in enumerate(node.rows) if count),
                expected=text,
                found="a missing key or None",
            )


def _require_same_ids(node: Node) -> None:
    """The batches of a tuple describe the same rows."""
    first: dict[str, tuple[Node, RowIdsColumn]] = {}
    for batch in node.nested.values():
        ids = [(at, column) for at, column in batch.live_columns() if isinstance(column, RowIdsColumn)]
        # A batch with several id fields is matched by their names.
        for at, column in ids:
            home, model = first.setdefault("" if len(ids) == 1 else str(column.field.key), (at, column))
            for shard in sorted(set(at.live[column.index]) & set(home.live[model.index])):
                pairs = zip(model.ids(home, shard), column.ids(at, shard), strict=True)
                for row, (expected, found) in enumerate(pairs):
                    if expected != found:
                        raise ContractError(
                            f"row id {found!r} is not {expected!r}, as in {model.path}",
                            "ids",
                            path=f"{column.path}[{row}]",
                            shard=shard,
                            row=row,
                            expected=expected,
                            found=found,
                            fix="batches that are split together must have the same rows in the same order",
                        )
