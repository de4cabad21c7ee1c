"""Follow a value forwards through one scope, and tell whether it ends up as a batch."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from . import vocabulary
from .scope import Scope
from .syntax import (
    Comprehension,
    Loop,
    callee,
    item_read,
    last_name,
    position,
    positional,
    receiver,
    root,
    string,
    text,
    walk,
)

ANY = "*"
Route = tuple[str, ...]
"""The keys that lead from an expression down to the value followed. Empty if it is that value."""

_COPIES = ("dict", "copy", "deepcopy", "list", "tuple", "to", "cpu", "cuda", "OrderedDict", "cast")
_AWAITS = ("ray.get", "asyncio.run", "asyncio.wait_for", "asyncio.create_task", "asyncio.ensure_future")
_MAX_ROUTE = 4


def is_constructor(call: ast.AST) -> bool:
    """Whether the call looks as if it makes an object that holds its arguments."""
    name = (
        "" if isinstance(getattr(call, "func", None), ast.Call) and callee(call) != "type" else callee(call)
    )
    owner = last_name(receiver(call))
    made_by_class = name.startswith("from_") and (owner[:1].isupper() or owner == "cls")
    return name.lstrip("_")[:1].isupper() or name in ("cls", "replace", "_replace", "type") or made_by_class


def follow(scope: Scope, start: ast.expr, route: Route = ()) -> Iterator[tuple[ast.expr, Route]]:
    """Every expression that is the value at `start`, or holds it. `start` may be an assignment's target."""
    written = isinstance(getattr(start, "ctx", None), ast.Store)
    queue = list(_stored(scope, start, route)) if written else [(start, route)]
    seen = set(queue)
    for node, way in queue:
        yield node, way
        for step in _steps(scope, node, way):
            if step not in seen and len(step[1]) <= _MAX_ROUTE:
                seen.add(step)
                queue.append(step)


def later_reads(scope: Scope, path: ast.expr) -> list[ast.expr]:
    """The reads of a name, attribute or item that can come after `path`."""
    base = root(path)
    if not isinstance(base, ast.Name):
        return []
    above = list(scope.ancestors(path))
    own = scope.bindings(base.id, base)
    if isinstance(base.ctx, ast.Store):
        own = [each for each in scope.bound.get(base.id, ()) if each.node in above[:3]]
    loops = [each for each in above if isinstance(each, Loop | ast.While | Comprehension)]
    return [
        each
        for each in scope.occurrences(path)
        if (position(each) > position(path) or (loops and scope.inside(each, loops[-1])))
        and (not own or any(binding in own for binding in scope.bindings(base.id, each)))
    ]


def follow_holder(scope: Scope, holder: ast.expr) -> Iterator[tuple[ast.expr, Route]]:
    """As `follow`, for a mapping that is being written to: any later read of it sees the write."""
    seen = set()
    for start, route in [(holder, ()), *_stored(scope, holder, ())]:
        for step in follow(scope, start, route):
            if step not in seen:
                seen.add(step)
                yield step


def _stored(scope: Scope, target: ast.expr, route: Route) -> Iterator[tuple[ast.expr, Route]]:
    if isinstance(target, ast.Tuple | ast.List):
        for index, element in enumerate(target.elts):
            if route and route[0] in (ANY, str(index)):
                yield from _stored(scope, element, route[1:])
        return
    yield from ((each, route) for each in later_reads(scope, target))
    if isinstance(target, ast.Attribute):
        yield from _stored(scope, target.value, (target.attr, *route))
    elif isinstance(target, ast.Subscript):
        yield from _stored(scope, target.value, (string(target.slice) or ANY, *route))


def _steps(scope: Scope, node: ast.expr, route: Route) -> Iterator[tuple[ast.expr, Route]]:
    above = scope.parent.get(node)
    if isinstance(above, ast.Assign) and node is above.value:
        for target in above.targets:
            yield from _stored(scope, target, route)
    elif isinstance(above, ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and node is above.value:
        yield from _stored(scope, above.target, route)
        if isinstance(above, ast.NamedExpr):
            yield above, route
    elif isinstance(above, Loop | ast.comprehension):
        if node is above.iter and route:
            yield from _stored(scope, above.target, route[1:])
    elif isinstance(above, ast.BoolOp | ast.Await | ast.Starred | ast.BinOp):
        yield above, route
    elif isinstance(above, ast.IfExp):
        if node is not above.test:
            yield above, route
    elif isinstance(above, ast.Dict) and node in above.values:
        key = above.keys[above.values.index(node)]
        yield above, route if key is None else (string(key) or ANY, *route)
    elif isinstance(above, ast.Tuple):
        yield above, (str(above.elts.index(node)), *route)
    elif isinstance(above, ast.List | ast.Set | ast.SetComp | ast.ListComp | ast.GeneratorExp | ast.DictComp):
        yield above, (ANY, *route)
    elif isinstance(above, ast.Attribute | ast.Subscript) and node is above.value:
        yield from _read_from(scope, above, route)
    elif isinstance(above, ast.keyword | ast.Call):
        yield from _passed(scope, node, above, route)


def _read_from(
    scope: Scope, read: ast.Attribute | ast.Subscript, route: Route
) -> Iterator[tuple[ast.expr, Route]]:
    call = scope.parent[read]
    found: ast.expr = read
    if isinstance(read, ast.Attribute) and isinstance(call, ast.Call) and call.func is read:
        if read.attr in (*_COPIES, "result"):
            yield call, route
        if read.attr == "items" and not route:
            yield from _rebuilt(scope, call)
        if read.attr not in ("get", "pop"):
            return
        found = call
    elif not isinstance(read.ctx, ast.Load):
        return
    elif not route and last_name(read) == "value" and isinstance(node := read.value, ast.Attribute):
        yield from [(read, route)] if node.attr.isupper() else []  # a member of an enum
    item = item_read(found)
    key = (string(item[1]) or ANY) if item else last_name(found)
    if item and isinstance(item[1], ast.Slice):
        yield found, route
    elif route and (key == route[0] or (item and ANY in (key, route[0]))):
        yield found, route[1:]


def _rebuilt(scope: Scope, items: ast.Call) -> Iterator[tuple[ast.expr, Route]]:
    """A mapping that is made from these items, key for key, has the same keys."""
    loop = scope.parent[items]
    if not isinstance(loop, ast.For | ast.comprehension) or not isinstance(loop.target, ast.Tuple):
        return
    key, made = text(loop.target.elts[0]), scope.parent[loop]
    if isinstance(made, ast.DictComp) and text(made.key) == key:
        yield made, ()
    for node in walk(loop.body) if isinstance(loop, ast.For) else ():
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and text(node.slice) == key:
            yield from _stored(scope, node.value, ())


def _passed(
    scope: Scope, node: ast.expr, above: ast.keyword | ast.Call, route: Route
) -> Iterator[tuple[ast.expr, Route]]:
    call = scope.parent[above] if isinstance(above, ast.keyword) else above
    if not isinstance(call, ast.Call) or node is call.func:
        return
    keyword = above.arg if isinstance(above, ast.keyword) else None
    within = (keyword, *route) if keyword else route
    if holder := receiver(call, "append", "add", "put", "setdefault"):
        yield from _stored(scope, holder, (ANY, *route))
    elif holder := receiver(call, "update", "extend"):
        yield from _stored(scope, holder, within)
    elif callee(call) in _COPIES or is_constructor(call) or scope.dotted(call.func) in _AWAITS:
        yield call, within
    elif callee(call) in ("next", "iter", "set", "frozenset", "sorted", "reversed") and route:
        yield call, route[1:] if callee(call) == "next" else route
    elif scope.dotted(call.func) == "asyncio.gather":
        yield call, route if isinstance(node, ast.Starred) else (ANY, *route)
    elif callee(call) in ("enumerate", "zip") and route and node in call.args:
        yield call, (ANY, str(call.args.index(node) + (callee(call) == "enumerate")), *route[1:])


def kept_in(scope: Scope, node: ast.expr, route: Route) -> Iterator[tuple[ast.expr, Route]]:
    """The names and the attributes of `self` in which this statement puts the value, with its route there."""
    above = scope.parent[node]
    targets = (
        [getattr(above, "target", None), *getattr(above, "targets", ())]
        if node is getattr(above, "value", None)
        else []
    )
    if node in positional(above) and (holder := receiver(above, "append", "add", "put", "extend", "update")):
        targets, route = [holder], route if callee(above) in ("extend", "update") else (ANY, *route)
    for target in targets:
        place, way = target, route
        while isinstance(place, ast.Subscript) or (
            isinstance(place, ast.Attribute) and text(place.value) != "self"
        ):
            step = place.attr if isinstance(place, ast.Attribute) else string(place.slice) or ANY
            place, way = place.value, (step, *way)
        if isinstance(place, ast.Name | ast.Attribute):
            yield place, way


def is_followed_through(scope: Scope, call: ast.Call) -> bool:
    """Whether `follow` knows all that the call does with its arguments."""
    return callee(call) in _COPIES or scope.dotted(call.func) in (*_AWAITS, "asyncio.gather")


class Destination(NamedTuple):
    """`escapes`: it leaves the function. `elsewhere`: it is keyword arguments, a log or a request.

    `whole`: it is returned or collated as it is, or in a list, and not only under a key of something else.
    """

    escapes: bool
    elsewhere: bool
    collated: bool
    whole: bool
    object_arrays: bool
    tensors_only: bool

    @property
    def is_data(self) -> bool:
        return self.escapes and not self.elsewhere


def destination(scope: Scope, mapping: ast.expr) -> Destination:
    """Where a mapping, or an object under construction, goes from here."""
    signs: set[str] = set()
    for node, route in follow_holder(scope, mapping):
        here = set(_signs(scope, node, route))
        if here & {"collated", "returned", "escapes"} and all(
            step == ANY or step.isdigit() for step in route
        ):
            here.add("whole")
        signs |= here
    if "returned" in signs and _is_wrapped_by_a_caller(scope):
        signs |= {"collated", "object_arrays"}
    base, made = root(mapping), scope.resolve(mapping)
    if isinstance(made, ast.Call) and "TensorDict" in text(made.func):
        signs.add("tensors_only")
    if isinstance(base, ast.Name) and not isinstance(mapping, ast.Call):
        shared = any(each.kind == "parameter" for each in scope.bindings(base.id, base))
        if shared or vocabulary.has(text(mapping), vocabulary.BATCH):
            signs.add("escapes")
    if vocabulary.is_reporting(scope.name) and "collated" not in signs:
        signs.add("elsewhere")
    if ("named" in signs and "fields" not in signs) or (
        "sent" in signs and not signs & {"collated", "returned"}
    ):
        signs.add("elsewhere")
    if signs & {"collated", "returned"}:
        signs.add("escapes")
    return Destination(*(field in signs for field in Destination._fields))


def goes_into_a_dataproto(scope: Scope, node: ast.expr) -> bool:
    """Whether the mapping is given to one for its columns, which must then be tensors or object arrays."""
    above = scope.parent.get(node)
    call = scope.parent[above] if isinstance(above, ast.keyword) else above
    if not isinstance(call, ast.Call) or node is call.func or "DataProto" not in text(call.func):
        return False
    return getattr(above, "arg", None) != "meta_info"


def _is_wrapped_by_a_caller(function: Scope) -> bool:
    """Whether another function of this file makes a DataProto of the result."""
    if not function.name or not function.module.mentions("DataProto"):
        return False
    for scope in (
        each for each in function.module.scopes if function.name in each.text and "DataProto" in each.text
    ):
        results = (
            step
            for call in scope.all(ast.Call)
            if callee(call) == function.name
            for step in follow(scope, call)
        )
        if any(not route and goes_into_a_dataproto(scope, node) for node, route in results):
            return True
    return False


def _signs(scope: Scope, node: ast.expr, route: Route) -> Iterator[str]:
    above = scope.parent.get(node)
    call = scope.parent[above] if isinstance(above, ast.keyword) else above
    labels = [] if len(route) > 1 else list(route)
    if not route:
        labels.append(last_name(node) if not isinstance(node, ast.Call) or is_constructor(node) else "")
        labels.append(above.arg or "" if isinstance(above, ast.keyword) else "")
    if any(map(vocabulary.is_not_data, labels)):
        yield "named"
    if not route and any(label.startswith("non_tensor") for label in labels):
        yield "object_arrays"
    if not route and last_name(node) == "batch" and isinstance(node, ast.Attribute):
        yield "tensors_only"
    if isinstance(above, ast.Return | ast.Yield) or isinstance(scope.parent.get(node), ast.Lambda):
        yield "returned"
    if isinstance(above, ast.Assign) and any(text(root(target)) == "self" for target in above.targets):
        yield "escapes"
    if text(root(node)) == "self":
        yield "escapes"
    if isinstance(node, ast.Call) and is_constructor(node) and not route:
        yield from _made_by(node)
    if isinstance(call, ast.Call) and node is not call.func:
        name = callee(call)
        if vocabulary.has(name, vocabulary.BATCH) and not vocabulary.is_not_data(name):
            yield "collated"
        if vocabulary.has(name, vocabulary.TRAINING):
            yield "escapes"
        splat = isinstance(above, ast.keyword) and above.arg is None
        if splat and is_constructor(call) and vocabulary.has(name, vocabulary.BATCH | vocabulary.ROW):
            yield "elsewhere" if vocabulary.is_not_data(name) else "fields"
        if splat and not route and not is_constructor(call) and name not in ("dict", "update"):
            yield "sent"
        if name in vocabulary.SENDING or vocabulary.is_reporting(name) or "json" in labels:
            yield "sent"
        if not route and is_constructor(call):
            yield from _made_by(call)


def _made_by(call: ast.Call) -> Iterator[str]:
    maker = text(call.func)
    if vocabulary.has(maker, vocabulary.BATCH):
        yield "collated"
    if "DataProto" in maker:
        yield "object_arrays"
    if "TensorDict" in maker:
        yield "tensors_only"
