"""Evaluate postponed annotations one by one, and remember by name what could not be resolved."""

from __future__ import annotations

import builtins
import collections
import inspect
import re
import sys
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

import typing_extensions
from typing_extensions import Unpack

from ..base.errors import ContractError

_TRANSPARENT = (
    typing_extensions.Required,
    typing_extensions.NotRequired,
    typing_extensions.ReadOnly,
    typing.Final,
)


class Resolved(NamedTuple):
    """`problem` says why `hint` is not all that was written. `is_lost` means that it may hide a contract."""

    hint: Any
    text: str = ""
    problem: str | None = None
    is_lost: bool = False
    # What to write instead, where the fault is a marker in the wrong place.
    fix: str | None = None

    def error(self, path: str, owner: str) -> ContractError:
        return ContractError(
            f"its annotation in {owner} cannot be {'obeyed' if self.fix else 'resolved'}: {self.problem}",
            "declaration",
            path=path,
            found=self.text,
            fix=self.fix or "make the name available when the program runs, not only under TYPE_CHECKING",
        )


class Missing(type):
    """Stands for a name that is not defined, so that the rest of its annotation can still be read."""

    def __getattr__(cls, name: str) -> Missing:
        if name.startswith("_"):
            raise AttributeError(name)
        return Missing(name, (), {})

    def __getitem__(cls, item: Any) -> Missing:
        parts = item if isinstance(item, tuple) else (item,)
        if cls.__name__ == "Annotated" or (len(parts) == 2 and isinstance(parts[1], str)):
            raise NameError(cls.__name__)
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NameError(cls.__name__)


def resolve(annotation: Any, namespace: Mapping[str, Any]) -> Resolved:
    text = (
        annotation
        if isinstance(annotation, str)
        else getattr(annotation, "__forward_arg__", repr(annotation))
    )
    names = _Names(namespace)
    try:
        hint, lost = _evaluate(annotation, names, ()), None
    except Exception as cause:  # an annotation is arbitrary code
        hint, lost = Any, f"{type(cause).__name__}: {cause}"
        for name in re.findall(r"\w+", text):
            namespace.get(name)  # a later try may need the locals that this one did not reach
    missing = f"{', '.join(map(repr, names.missing))} is not defined" if names.missing else None
    return Resolved(hint, text, missing or lost, lost is not None)


class _Names(dict[str, Any]):
    """`parameters` has the arguments of the generic alias that is being expanded."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.namespace = namespace
        self.missing: dict[str, None] = {}
        self.parameters: dict[Any, Any] = {}

    def inside(self, alias: Any, arguments: tuple[Any, ...]) -> _Names:
        parameters = alias.__type_params__
        for at, parameter in enumerate(parameters):
            if type(parameter).__name__ == "TypeVarTuple" and arguments:
                end = len(arguments) - len(parameters[at + 1 :])
                arguments = (*arguments[:at], types.GenericAlias(tuple, arguments[at:end]), *arguments[end:])
        own = {parameter.__name__: parameter for parameter in parameters}
        module = getattr(sys.modules.get(alias.__module__), "__dict__", {})
        names = _Names(collections.ChainMap(own, {alias.__name__: alias}, self.namespace, module))  # type: ignore[arg-type]
        names.missing, names.parameters = self.missing, dict(zip(parameters, arguments, strict=False))
        return names

    def __missing__(self, name: str) -> Any:
        if name in self.namespace:
            return self.namespace[name]
        if hasattr(builtins, name):
            return getattr(builtins, name)
        self.missing[name] = None
        return Missing(name, (), {})


def _evaluate(hint: Any, names: _Names, expanding: tuple[Any, ...]) -> Any:
    """typing's own evaluation caches forward references across modules, and stops at the first failure."""
    if isinstance(hint, typing.ForwardRef):
        hint = hint.__forward_arg__
    if isinstance(hint, str):
        if (hint, names.parameters) in expanding:
            return Recursive(names[hint] if hint.isidentifier() else hint, names.namespace)
        # In a tuple, since `*Ts` is no expression by itself.
        value = eval(f"({hint},)[0]" if hint.startswith("*") else hint, {}, names)
        return _evaluate(value, names, (*expanding, (hint, names.parameters)))
    if type(hint).__name__ in ("TypeVar", "TypeVarTuple"):
        return names.parameters.get(hint, hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if type(alias := origin or hint).__name__ == "TypeAliasType":
        arguments = tuple(_evaluate(argument, names, expanding) for argument in arguments)
        if alias in expanding:
            return Recursive(alias[arguments] if arguments else alias, names.namespace)
        return _evaluate(alias.__value__, names.inside(alias, arguments), (*expanding, alias))
    if origin is tuple and getattr(hint, "__unpacked__", False):
        return Unpack[_evaluate(types.GenericAlias(tuple, arguments), names, expanding)]
    if origin in _TRANSPARENT:
        return _evaluate(arguments[0], names, expanding)
    if origin is Annotated:
        return Annotated[(_evaluate(arguments[0], names, expanding), *arguments[1:])]
    if origin in (None, typing.Literal) or not arguments or any(isinstance(a, list) for a in arguments):
        return type(None) if hint is None else hint
    evaluated = tuple(_evaluate(argument, names, expanding) for argument in arguments)
    if all(new is old for new, old in zip(evaluated, arguments, strict=True)):
        return hint
    if unpacked(hint):
        return Unpack[evaluated[0]]
    return Union[evaluated] if is_union(hint) else origin[evaluated]  # noqa: UP007


class Recursive:
    """The place where an alias refers to itself. It is resolved when a value nests that far."""

    def __init__(self, annotation: Any, namespace: Mapping[str, Any]) -> None:
        self.annotation = annotation
        self.namespace = namespace

    def __call__(self) -> Resolved:  # Python 3.10 admits only callables into a Union
        return resolve(self.annotation, self.namespace)


def is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, types.UnionType)


def unpacked(hint: Any) -> Any:
    """What a resolved `*hint` or `Unpack[hint]` unpacks, and None for any other hint."""
    return get_args(hint)[0] if get_origin(hint) in (Unpack, getattr(typing, "Unpack", Unpack)) else None


def tuple_items(hint: Any) -> list[tuple[Any, bool]]:
    """The hints of a tuple's items, each with whether it stands for any number of them."""
    arguments = get_args(hint) if get_origin(hint) is tuple else (Any, ...)
    if arguments[-1:] == (...,):
        return [(arguments[0], True)]
    parts = [tuple_items(inner) if (inner := unpacked(a)) else [(a, False)] for a in arguments if a != ()]
    return [item for part in parts for item in part]


def own_annotations(owner: Any) -> dict[str, Any]:
    """The annotations as written, without failing on a name that is not defined yet."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(owner)
