"""Find the readers of a changed batch: those that it is followed to, and those that use one of its keys."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from ..analysis import vocabulary
from ..analysis.scope import Scope
from ..analysis.syntax import argument, callee, item_read, last_name, receiver, root, string, text
from ..findings import Change
from .following import LOOKUPS, Following, Search
from .verdicts import Objection

_MAKING = ("__init__", "__post_init__", "__new__", "__setattr__")
_NO_MAPPINGS = ("str", "list", "set", "frozenset", "tuple", "sequence", "path")


class Readers(Following):
    def __init__(self, scope: Scope, change: Change, search: Search) -> None:
        super().__init__(scope, change, search)
        for node in change.column:
            self._column(scope, node)
        for node in change.batch:
            self._batch(scope, node)
        if not change.keys and change.before != "short":
            self.risks.append("the key is not spelled out, so its readers can't be found")
        if change.maker:
            self._class(change.maker)
        for key in self._keys:
            for other in self._scopes(key):
                if other is not scope:
                    self._by_attribute(other, key)
                    self._by_key(other, key, other.spelled(key, ast.Constant))
            for alias in (name for name, value in scope.module.constants.items() if string(value) == key):
                for other in self._scopes(alias):
                    if other is not scope:
                        self._by_key(other, key, other.reads(alias))

    def _class(self, name: str) -> None:
        """A class can tell too, unless it does nothing but hold its fields."""
        tops = (scope for scope in self._scopes(f"class {name}") if scope.outer is None)
        found = [(scope, scope.module.classes[name]) for scope in tops if name in scope.module.classes]
        was_missing = self._change.before == "missing"
        if not found and was_missing and name == self._change.maker and name not in vocabulary.MERGED:
            self.risks.append(f"`{name}` may have its own default")
        for scope, definition in (each for each in found if self._is_new("class", each[1])):
            for parent in filter(None, map(last_name, definition.bases)):
                self._class(parent)
            if any("Model" in text(base) for base in definition.bases):
                self._object(scope, definition, "validates its fields")
            for part in definition.body:
                if getattr(part, "name", "") in _MAKING:
                    self._object(scope, part, "is given the field when the batch is made")
                elif isinstance(part, ast.AnnAssign) and text(part.target) in self._change.keys:
                    has_default = was_missing and part.value and "None" not in text(part.value)
                    self._object(
                        scope, part, Objection("has a default for it", True) if has_default else None
                    )

    def _by_attribute(self, scope: Scope, key: str) -> None:
        for read in scope.spelled(key, ast.Attribute) if self._change.maker else ():
            if isinstance(read.ctx, ast.Load):
                self._unlinked(scope, key, read.value, read)
        for pattern in scope.all(ast.MatchClass):
            self._object(scope, pattern, "matches on it" if key in pattern.kwd_attrs else None)

    def _by_key(self, scope: Scope, key: str, constants: Sequence[ast.expr]) -> None:
        """`constants` give the key: as a string, or by a name that holds it."""
        for constant in constants:
            above = scope.parent[constant]
            if (
                isinstance(above, ast.Compare)
                and isinstance(above.ops[0], ast.In | ast.NotIn)
                and above.left is constant
            ):
                self._unlinked(scope, key, above.comparators[0], above)
            elif isinstance(above, ast.Call) and callee(above) in LOOKUPS and constant in above.args[:2]:
                self._unlinked(scope, key, receiver(above) or above.args[0], above)
            elif isinstance(above, ast.Subscript) and isinstance(above.ctx, ast.Load):
                self._unlinked(scope, key, above.value, above)
            elif isinstance(above, ast.MatchMapping) and self._change.before == "missing":
                match = next(each for each in scope.ancestors(above) if isinstance(each, ast.Match))
                self._unlinked(scope, key, match.subject, above)
            elif not isinstance(above, ast.Expr) and not _is_written(above, constant):
                self._object(scope, constant, "names the key")

    def _unlinked(self, scope: Scope, key: str, holder: ast.expr, use: ast.expr | ast.pattern) -> None:
        """A use of the key that the batch was not followed to, and which may belong to another."""
        by_attribute = isinstance(use, ast.Attribute) or callee(use).endswith("attr")
        if by_attribute and self._is_of_another_class(scope, holder):
            return
        base = root(scope.resolve(holder))
        binding = scope.definition(base)
        # What the function has made itself, or takes from a loop, is more likely a row or a model's inputs.
        is_given = text(base) == "self" or (binding is not None and binding.kind == "parameter")
        is_given = is_given and not vocabulary.is_not_data(text(base)) and not self._is_made(scope, holder)
        self._sure = (
            is_given and by_attribute == bool(self._change.maker) and not _is_no_mapping(scope, holder)
        )
        # If the producer's rows have this key too, `holder` may be a row, whose value is no list.
        self._may_mend = not self._rows_have(key) or vocabulary.has(text(holder), vocabulary.BATCH)
        if isinstance(use, ast.pattern):
            self._object(scope, use, Objection("matches on the key", True))
        elif isinstance(use, ast.Compare):
            self._membership(scope, use)
        else:
            self._lookup(scope, use)
        self._sure = self._may_mend = True

    @staticmethod
    def _is_made(scope: Scope, holder: ast.expr) -> bool:
        """Whether it is the result of a call, or an entry of a list."""
        made = scope.resolve(receiver(holder, "keys") or holder)
        read = item_read(made)
        return not string(read[1]) if read else isinstance(made, ast.Call)

    def _rows_have(self, key: str) -> bool:
        producer = self._producer
        items = (producer.parent[each] for each in producer.spelled(key, ast.Constant))
        reads = [*producer.spelled(key, ast.Attribute), *filter(item_read, items)]
        return any(not isinstance(getattr(each, "ctx", None), ast.Store) for each in reads)

    def _is_of_another_class(self, scope: Scope, holder: ast.expr) -> bool:
        maker = self._change.maker
        if text(holder) == "self" and scope.owner:
            return maker not in (scope.owner.name, *map(last_name, scope.owner.bases))
        annotation = scope.annotation(holder)
        return annotation not in ("", "Any", "object") and maker not in annotation


def _is_no_mapping(scope: Scope, holder: ast.expr) -> bool:
    """Whether an annotation or a call shows a parameter to be text or a list, as in `"images" in path`."""
    if scope.annotated_class(holder).lower() in _NO_MAPPINGS:
        return True
    calls = (
        each for other in scope.module.scopes for each in other.all(ast.Call) if callee(each) == scope.name
    )
    places = [place for place, each in enumerate(scope.parameters) if each.arg == text(holder)]
    given = (argument(call, place, text(holder)) for call in (calls if places else ()) for place in places)
    return any(
        string(each) or isinstance(each, ast.JoinedStr | ast.List | ast.ListComp | ast.Set) for each in given
    )


def _is_written(above: ast.AST, key: ast.expr) -> bool:
    """`{key: ...}` or `batch[key] = ...`."""
    in_a_display = isinstance(above, ast.Dict) and key in above.keys
    return in_a_display or (isinstance(above, ast.Subscript) and isinstance(above.ctx, ast.Store))
