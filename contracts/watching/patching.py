"""Put a wrapper in a function's place, in its class or module and wherever it was imported by name."""

from __future__ import annotations

import copy
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, SupportsIndex

import wrapt

Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
"""As in wrapt: it gets the bound function, its instance or class or None, and the arguments."""

_MISSING = object()


# wrapt's wrappers refuse to be pickled, but trainers send functions such as `DataProto.concat` to workers.
class _BoundWrapper(wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if (bound_to := getattr(self.__wrapped__, "__self__", None)) is None:
            return self._self_parent.__reduce_ex__(protocol)
        return getattr, (bound_to, self._self_parent._self_attribute)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return (
            self if self._self_instance is None else getattr(*copy.deepcopy(self.__reduce_ex__(4)[1], memo))
        )


class _FunctionWrapper(wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __bound_function_wrapper__ = _BoundWrapper

    def __init__(self, wrapped: Any, wrapper: Wrapper, owner: Any, attribute: str) -> None:
        super().__init__(wrapped, wrapper)
        self._self_home, self._self_attribute = owner, attribute

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        owner, attribute = self._self_home, self._self_attribute
        if isinstance(owner, ModuleType):
            return pkgutil.resolve_name, (f"{owner.__name__}:{attribute}",)
        return (
            (getattr, (owner, attribute))
            if isinstance(owner, type)
            else self.__wrapped__.__reduce_ex__(protocol)
        )

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self


def proxy(owner: Any, attribute: str, wrapper: Wrapper) -> Callable[[Any], Any]:
    """What puts the wrapper around this attribute's function, for a `Patch`."""

    def wrap(function: Any) -> Any:
        # A static method stays one, so that it is the same object each time, as pickling by name needs.
        if isinstance(function, staticmethod):
            return staticmethod(wrap(function.__func__))
        return _FunctionWrapper(function, wrapper, owner, attribute)

    return wrap


def wrappers_of(function: Any) -> Iterator[Wrapper]:
    """The wrappers that see what the function's caller gets: those with nobody else's around them."""
    while type(function) in (_FunctionWrapper, _BoundWrapper):
        yield function._self_wrapper
        function = function.__wrapped__


class Patch:
    """One attribute of a module, a class or an instance, wrapped until `undo`."""

    def __init__(self, owner: Any, attribute: str, wrap: Callable[[Any], Any]) -> None:
        self.owner, self.attribute = owner, attribute
        self.is_global = isinstance(owner, ModuleType)
        self.replaced = vars(owner).get(attribute, _MISSING)
        self.original = (inspect.getattr_static if isinstance(owner, type) else getattr)(owner, attribute)
        self.wrapped = wrap(self.original)
        setattr(owner, attribute, self.wrapped)

    def is_in_place(self) -> bool:
        return vars(self.owner).get(self.attribute) is self.wrapped

    def undo(self) -> None:
        if not self.is_in_place():
            return  # someone has patched it since, and may still call ours
        if self.replaced is _MISSING:
            delattr(self.owner, self.attribute)
        else:
            setattr(self.owner, self.attribute, self.replaced)


def rebind_imports(pairs: list[tuple[Any, Any]]) -> None:
    """In every module, replace each old function by its new one: what `from module import name` copied."""
    new_by_id = {id(old): new for old, new in pairs}
    for module in list(sys.modules.values()) if pairs else ():
        # Not `vars`, which would make a lazy module load.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if not new_by_id.keys().isdisjoint(map(id, list(names.values()))):
            names.update(
                {name: new_by_id[id(old)] for name, old in list(names.items()) if id(old) in new_by_id}
            )
