"""The value of a call, and what it does to the mapping or list that it is called on."""

from __future__ import annotations

import ast

from . import operations, vocabulary
from .expressions import Expressions
from .syntax import callee, is_constructor, last_name, receiver, root, text
from .values import (
    ANY_KEY,
    Absent,
    Column,
    Mapping,
    Row,
    Store,
    Unknown,
    Value,
    as_mapping,
    changed,
    main,
    rows_of,
)

_DICTS = ("dict", "OrderedDict", "defaultdict", "asdict", "vars")
_NO_MAPPINGS = (*operations.STACKING, "NonTensorStack", "Counter")
_CONTAINERS = ("get_tensordict",)


class Calls(Expressions):
    def _Call(self, node: ast.Call) -> Value:
        name, holder, given = callee(node), receiver(node), node.args
        if holder is not None and self._is_module(holder):
            holder = None
        if holder is not None and name == "update" and not given:
            self.merge_into(holder, node, self._with_keywords(Mapping(node, {}, {}), node))
            return Unknown(node)
        if holder is not None and given and (result := self._method(node, name, holder)):
            return result
        may_be_a_layer = isinstance(node.func, ast.Name | ast.Subscript) and not is_constructor(node)
        if may_be_a_layer and isinstance(self.value(node.func), Row):
            return Unknown(node)  # what can be called is a layer or a function, not a row
        if holder is None:
            name = self.scope.module.imports.get(name, name).rpartition(".")[2]
            if name in ("getattr", "hasattr") and len(given) > 1:
                if name == "getattr":
                    return self.item(node, self.value(given[0]), given[1])
                return operations.contained(node, self.key(given[1])[0], self.value(given[0]))
            if name == "map" and len(given) == 2 and isinstance(given[0], ast.Lambda):
                return self._mapped(node, given[0], given[1])
            if name in _DICTS:
                return self._dict(node, name)
            if name == "replace" and given and isinstance(old := self.value(given[0]), Mapping):
                return self._with_keywords(old, node)
        if (is_constructor(node) or name in _CONTAINERS) and name not in _NO_MAPPINGS:
            return self._constructed(node)
        values = [self.value(holder)] if holder else []
        if values and name in ("items", "values"):
            return values[0]
        if values and isinstance(mapping := main(values[0]), Mapping) and (not given or name == "to"):
            return mapping  # `to_dict()`, `copy()` and the like
        values += [self.whole(each) for each in given]
        count = len(values)
        values += [self.whole(each.value) for each in node.keywords]
        result = operations.called(node, values, count)
        if vocabulary.has(name, vocabulary.TRAINING):
            self.handed_on += values[:count]
        elif (
            isinstance(result, Unknown)
            and given
            and isinstance(first := values[-len(given) + count], Mapping)
        ):
            # What comes back from `pad(batch)` or `move(batch, device)` has the batch's keys.
            is_used_up = vocabulary.has(name, vocabulary.SENDING) or vocabulary.is_not_data(first.name)
            return result if is_used_up else first
        return result

    def _is_module(self, holder: ast.expr) -> bool:
        base = root(holder)
        if not isinstance(base, ast.Name) or base.id in self.variables:
            return False
        return base.id in self.scope.module.imports or base.id in ("torch", "np")

    def _method(self, node: ast.Call, name: str, holder: ast.expr) -> Value | None:
        """The result of a method of a dict or list that takes arguments, or None for any other."""
        key = node.args[0]
        if name in ("append", "extend"):
            self.grow(holder, key, node, many=name == "extend")
        elif name in ("get", "pop"):
            owner = self.value(holder)
            found = self.item(node, owner, key)
            if name == "pop":
                self.remove(holder, key)
            if isinstance(found, Unknown):
                self.optional.add(found.origin)
            has_default = len(node.args) > 1 and not getattr(node.args[1], "keys", True)
            return found._replace(part="optional") if isinstance(found, Row) and has_default else found
        elif name == "setdefault" and len(node.args) == 2:
            return self._set_default(node, holder, key, node.args[1])
        elif name == "update":
            self.merge_into(holder, node, self._with_keywords(as_mapping(self._pairs(key)), node))
        else:
            return None
        return Unknown(node)

    def _set_default(self, node: ast.Call, holder: ast.expr, key: ast.expr, source: ast.expr) -> Value:
        default, before = self.whole(source), as_mapping(main(self.value(holder))).get(self.key(key)[0])
        value = changed(
            before, lambda leaf: default if isinstance(leaf, Absent) and leaf.how == "missing" else leaf
        )
        if value is not before:
            self.store(node, holder, key, source, value)
        return value

    def remove(self, holder: ast.expr, key: ast.expr) -> None:
        """`del holder[key]`."""
        mapping, name = main(self.value(holder)), self.key(key)[0]
        if isinstance(mapping, Mapping) and (name in mapping.fields or name == ANY_KEY):
            self.update(holder, mapping.with_field(name, Absent("missing", key)))

    def merge_into(self, holder: ast.expr, site: ast.expr | ast.stmt, over: Value) -> None:
        """`holder.update(over)`."""
        if isinstance(under := main(self.value(holder)), Column | Absent):
            return
        if isinstance(over, Mapping):
            stores = {
                key: tuple(
                    each if each.holder else each._replace(node=site, holder=holder) for each in listed
                )
                for key, listed in over.stores.items()
            }
            over = over._replace(stores=stores)
        self.update(holder, self.merged(as_mapping(under), over))

    def _pairs(self, node: ast.expr) -> Value:
        """What `dict(node)` has."""
        pairs = node.elts if isinstance(node, ast.List) else [getattr(node, "elt", None)]
        items = [each.elts for each in pairs if isinstance(each, ast.Tuple) and len(each.elts) == 2]
        if items and isinstance(node, ast.ListComp | ast.GeneratorExp):
            return self.mapping_comprehension(node, node.generators, *items[0])
        if items:
            made = Mapping(node, {}, {})
            for key, source in items:
                made = self.with_item(made, key, source)
            return made
        if isinstance(node, ast.Call) and callee(node) == "zip" and len(node.args) == 2:
            keys, cells = map(self.value, node.args)
            if isinstance(keys, Row) and keys.first and keys.rows & rows_of(cells):
                keys = keys._replace(keys=keys.keys or node.args[0])
                self.stores.append(Store(node, None, node.args[0], keys, node, main(cells)))
            return Unknown(node)
        return self.value(node)

    def _dict(self, node: ast.Call, name: str) -> Value:
        made = Mapping(node, {}, {})
        if node.args and name != "defaultdict":
            given = self._pairs(node.args[0])
            made = self.merged(made, given)._replace(name=getattr(given, "name", ""))
        return self._with_keywords(made, node)

    def _with_keywords(self, made: Mapping, node: ast.Call) -> Mapping:
        for each in node.keywords:
            key, source = each.arg, each.value
            made = self.with_item(made, key, source) if key else self._spread(made, source)
        return made

    def _spread(self, made: Mapping, node: ast.expr) -> Mapping:
        """Add the fields of a mapping that is given to a class. A fix fills it, not the call."""
        given = main(self.whole(node))
        if not (isinstance(given, Mapping) and made.maker):
            return self.merged(made, given)
        for key, value in given.fields.items():
            made = made.with_field(key, value, *given.stores.get(key, ()))
        return made._replace(base=made.base or given.base)

    def _constructed(self, node: ast.Call) -> Value:
        name = callee(node)
        maker = last_name(receiver(node)) if name.startswith(("from_", "pack")) else name or text(node.func)
        owner = self.scope.owner
        made = Mapping(node, {}, {}, maker=owner.name if owner and maker == "cls" else maker, places=(node,))
        declared = self.scope.module.fields_of(made.maker)
        for place, each in enumerate(node.args):
            if place < len(declared) and not isinstance(each, ast.Starred):
                made = self.with_item(made, declared[place], each)
            else:
                made = self._spread(made, each)
        made = self._with_keywords(made, node)
        row = next((each for each in made.fields.values() if isinstance(each, Row)), None)
        return made._replace(base=made.base or row) if row else made

    def _mapped(self, node: ast.Call, function: ast.Lambda, over: ast.expr) -> Value:
        if len(function.args.args) != 1:
            return Unknown(node)
        loop = ast.comprehension(ast.Name(function.args.args[0].arg, ast.Store()), over, [], 0)
        return self.comprehension(node, [loop], lambda: self.value(function.body))
