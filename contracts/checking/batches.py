"""Checks of batches and marked values: the annotations field by field, and the rows through the tree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..base.errors import ContractError, check_all, faults_of
from ..base.modes import warn_of_skipped_rules
from ..batch.claims import claims_of
from ..batch.node import Node, open_root
from ..batch.rules import Rules
from ..batch.tree import check_each, device_offsets
from ..containers import container_for
from ..containers.container import short_key
from ..hints.records import Declared
from ..hints.scope import Scope
from ..markers import Marker, Offsets, Packed, Rows
from ..values import join_path, leading_size
from .checks import ANYTHING, Check, require_shallow
from .context import Context
from .value_rules import Declarations, frame_of


def _place_under(path: str, error: ContractError) -> None:
    for fault in faults_of(error):
        fault.path, fault.shard = join_path(path, fault.path), None


def check_rows(
    batch: Any,
    rules: Rules,
    path: str,
    at: Context,
    then: Callable[[Node], None] | None = None,
    *,
    annotations: bool = False,
) -> Node | None:
    """Check row counts and markers, once the offsets are on the host. torch.compile sees shapes only."""
    if torch.compiler.is_compiling():
        return None
    try:
        root = open_root([batch], rules)
    except ContractError as error:
        _place_under(path, error)
        raise

    def work() -> None:
        try:
            check_each(root, annotations=annotations, values=False)
        except ContractError as error:
            _place_under(path, error)
            raise
        if then is not None:
            then(root)

    at.run.defer(device_offsets(root.nodes()), work)
    return root


def _claim_for_tree(root: Node, path: str, at: Context) -> None:
    scope = at.scope
    at.run.ruled.append((path, root, lambda run: claims_of(root, path, frame_of(scope, run))))


class RecordCheck(Check):
    """A dataclass, NamedTuple or TypedDict, or any container under a Schema. It has its own names.

    `rules` is None for a class that is not a batch of rows.
    """

    is_plain = False

    def __init__(
        self, text: str, instance_of: type | None, rules: Rules | None, container: Check = ANYTHING
    ) -> None:
        super().__init__(text)
        self.container = container
        self.instance_of = instance_of
        self.rules = rules
        # Set after construction, since a field may lead back to this check.
        self.fields: list[tuple[str, Check, Declared]] = []
        self.declarations = Declarations({}, is_record=True)
        # Whether it has arrays, which without rows are those of one sample.
        self.has_arrays = False
        self.has_markers = False
        self.ruled_fields: frozenset[str] = frozenset()
        self.has_given_rules = bool(rules and any(each.rules for each in rules.paths.markings.values()))
        self.own_names: frozenset[str] = frozenset()
        self.bindable: frozenset[str] = frozenset()
        # Whether a value with these fields is one sample, which has no rows.
        self.is_sample: Callable[[Mapping[Any, Any]], bool] | None = None
        self.quick: Callable[[Any], tuple[Any, ...] | None] | None = None
        self.quick_names: tuple[str, ...] = ()
        # The same for the fields' annotations alone, and for each name the field that is sure to bind it.
        self.quick_fields: Callable[[Mapping[Any, Any]], tuple[Any, ...] | None] | None = None
        self.binders: tuple[tuple[str, str], ...] = ()
        self.of_subclass: Callable[[type], Check] | None = None

    def uses(self, seen: set[Check]) -> Iterator[tuple[str, bool]]:
        if self not in seen:
            seen.add(self)
            for _, check, _ in self.fields:
                yield from check.uses(seen)

    def fits(self, value: Any) -> bool:
        if self.instance_of is not None:
            return isinstance(value, self.instance_of)
        return isinstance(value, dict) or not (
            isinstance(value, (list, tuple)) or container_for(type(value)) is None
        )

    def check(self, value: Any, path: str, at: Context) -> None:
        if self.container is not ANYTHING:
            self.container.check(value, path, at._replace(in_tree=True))
        super().check(value, path, at)
        require_shallow(path, at)
        if not (is_compiling := torch.compiler.is_compiling()):
            if self.of_subclass is not None and type(value) is not self.instance_of:
                self.of_subclass(type(value)).check(value, path, at)
                return
            if self._passes_quickly(value, path, at):
                return
        fields = self._read(value)
        is_cell = at.in_batch and not self.has_markers
        is_sample = not is_compiling and self.is_sample and self.is_sample(fields)
        rules = None if at.in_tree or is_cell or is_sample else self.rules
        about = self.declarations, path, self.has_arrays and rules is None and not at.in_tree
        scope = Scope(self.bindable, {"self": value, **fields}, at.scope, at.linkable, about)
        at.run.scopes.append(scope)
        in_batch, in_tree = at.in_batch or rules is not None, at.in_tree or rules is not None
        inside = Context(at.run, scope, self.own_names | at.linkable, in_batch, in_tree, at.depth + 1)
        if rules is None or is_compiling:
            self._check_fields(fields, path, inside)
            if rules is not None and self.has_given_rules:
                warn_of_skipped_rules()
        else:
            self._check_batch(value, fields, rules, path, inside)

    def _check_batch(
        self, value: Any, fields: Mapping[Any, Any], rules: Rules, path: str, at: Context
    ) -> None:
        claimed = len(at.run.ruled)
        try:
            if not (is_quick := self._binds_quickly(fields, path, at.scope)):
                self._check_fields(fields, path, at)
            annotations = not self.fields or bool(rules.paths.annotations)
            root = check_rows(value, rules, path, at, annotations=annotations)
        except ContractError:
            # Warn mode goes on to judge the sound fields, which only a tree does as it is meant.
            if len(at.run.ruled) > claimed or self.has_given_rules:
                try:
                    _claim_for_tree(open_root([value], rules), path, at)
                except ContractError:
                    del at.run.ruled[claimed:]
            raise
        assert root is not None
        if is_quick and not self.ruled_fields <= root.recipe.by_name.keys():
            self._check_fields(fields, path, at)  # for the rules that the tree does not reach
        if at.run.ruled or root.has_rules():
            _claim_for_tree(root, path, at)

    def _binds_quickly(self, fields: Mapping[Any, Any], path: str, scope: Scope) -> bool:
        if self.quick_fields is None or (sizes := self.quick_fields(fields)) is None:
            return False
        for (name, field), size in zip(self.binders, sizes, strict=True):
            if size is not None and scope.bind(name, size, join_path(path, field)):
                return False
        return True

    def _check_fields(self, fields: Mapping[Any, Any], path: str, at: Context) -> None:
        check_all(lambda field: self._check_field(*field, fields, path, at), self.fields)

    def _check_field(
        self, name: str, check: Check, declared: Declared, fields: Mapping[Any, Any], path: str, at: Context
    ) -> None:
        if name not in fields and not declared.may_be_absent:
            raise ContractError(
                f"is missing from {self.text}", "absent", path=join_path(path, name), expected=check.text
            )
        value = fields.get(name)
        if value is not None or declared.resolved.problem or (name in fields and not declared.may_be_none):
            check.check(value, join_path(path, name), at)

    def _passes_quickly(self, value: Any, path: str, at: Context) -> bool:
        if self.quick is None or (sizes := self.quick(value)) is None:
            return False
        linked = [pair for pair in zip(self.quick_names, sizes, strict=True) if pair[0] in at.linkable]
        return not any(size is not None and at.scope.bind(name, size, path) for name, size in linked)

    def _read(self, value: Any) -> Mapping[Any, Any]:
        if type(value) is dict:
            return value
        if self.instance_of is not None and not hasattr(value, "_is_tensorclass"):
            return {name: getattr(value, name, None) for name, _, _ in self.fields}
        container = container_for(type(value))
        assert container is not None
        return {short_key(key): field for key, field in container.fields(value).items()}


class MarkedCheck(Check):
    """An argument, result or item that carries markers. A packed one is cut by the call's other arguments."""

    is_plain = False

    def __init__(self, inner: Check, markers: list[Marker], offsets_arguments: list[str]) -> None:
        super().__init__(inner.text, parts=[inner])
        self.inner = inner
        self.markers = markers
        self.is_per_row = all(marker.per_row for marker in markers)
        self.row_names = [marker.name for marker in markers if isinstance(marker, Rows) and marker.name]
        self.packed = next((marker for marker in markers if isinstance(marker, Packed)), None)
        self.offsets_arguments = offsets_arguments

    def uses(self, seen: set[Check]) -> Iterator[tuple[str, bool]]:
        yield from ((name, True) for name in self.row_names)
        yield from self.inner.uses(seen)

    def fits(self, value: Any) -> bool:
        return self.inner.fits(value)

    def check(self, value: Any, path: str, at: Context) -> None:
        self.inner.check(value, path, at if self.is_per_row else at._replace(in_batch=True, in_tree=False))
        if value is None or (at.in_tree and not self.row_names):
            return
        if (
            len(self.markers) == 1
            and self.row_names
            and not self.markers[0].row_axis
            and isinstance(value, (list, torch.Tensor))
        ):
            rows = leading_size(value)
            if rows is not None:
                self._bind(rows, path, at.scope)
                return
        if torch.compiler.is_compiling():
            return
        if self.row_names and isinstance(self.inner, RecordCheck):
            batch, rules, prefix = value, self.inner.rules or Rules(), path
        else:
            batch, markers = self._as_batch(value, path, at.scope.arguments)
            rules, prefix = Rules(fields=markers), ""
        check_rows(batch, rules, prefix, at, lambda root: self._bind(root.rows[0], path, at.scope))

    def _as_batch(
        self, value: Any, path: str, arguments: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        batch, markers = {path: value}, {path: self.markers}
        if self.packed is None:
            return batch, markers
        cutter: Any = self.packed.offsets or self.packed.lengths
        if cutter is None:
            offsets = {name: arguments.get(name) for name in self.offsets_arguments}
            return batch | offsets, markers | {name: [Offsets()] for name in offsets}
        if isinstance(cutter, str):
            return batch | {cutter: arguments.get(cutter)}, markers
        try:
            lengths = cutter(arguments)
        except Exception as cause:
            raise ContractError(
                f"its lengths function failed with {cause!r}", "offsets", path=path
            ) from cause
        return batch | {"lengths": lengths}, {path: [Packed(lengths="lengths")]}

    def _bind(self, rows: int, path: str, scope: Scope) -> None:
        for name in self.row_names:
            if conflict := scope.bind(name, rows, path):
                expected = scope.home(name)[name].size
                raise ContractError(
                    f"has {rows} rows, but {conflict}", "rows", path=path, expected=expected, found=rows
                )
