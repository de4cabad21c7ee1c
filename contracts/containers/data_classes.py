"""Dataclasses: frozen or not, with slots, with fields outside `__init__`, with `__post_init__`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from ..errors import ContractError
from ..hints.records import declares_batch, fields_of
from ..values import is_lazy, leading_size
from .container import Container, Fields, Opened, per_class


class _Layout(NamedTuple):
    names: tuple[str, ...]
    # The unmarked attributes outside __init__ that __post_init__ mentions: it can work them out again.
    derivable: frozenset[str]
    post_init_arguments: tuple[Any, ...]


@per_class
def _layout(cls: Any) -> _Layout:
    fields = dataclasses.fields(cls)
    names = tuple(field.name for field in fields)
    hooks = [
        inspect.unwrap(vars(base)["__post_init__"]) for base in cls.__mro__ if "__post_init__" in vars(base)
    ]
    init_vars = len(inspect.signature(hooks[0]).parameters) - 1 if hooks else 0
    pseudo_fields = [field for name, field in cls.__dataclass_fields__.items() if name not in names]
    arguments = tuple(field.default for field in pseudo_fields if "InitVar" in str(field.type))[:init_vars]
    if any(argument is dataclasses.MISSING for argument in arguments):
        return _Layout(names, frozenset(), ())
    codes = [hook.__code__ for hook in hooks]
    mentioned = {
        word for code in codes for word in (*code.co_names, *code.co_consts) if isinstance(word, str)
    }
    carried = {
        field.name for field in fields if field.init or field.metadata or fields_of(cls)[field.name].markers
    }
    return _Layout(names, frozenset(mentioned - carried), arguments)


def overrides(cls: type, name: str) -> bool:
    """Whether `name` is more than what a base class without fields gives to all its subclasses."""
    owners = [base for base in cls.__mro__ if name in vars(base)]
    return len(owners) > 1 or any(vars(owner).get("__dataclass_fields__") for owner in owners)


class DataclassContainer(Container):
    """The result is assembled field by field, since a constructor may transform its arguments once more."""

    def accepts(self, cls: type) -> bool:
        return dataclasses.is_dataclass(cls)

    def open(self, batch: Any) -> Opened:
        cls = type(batch)
        names, derivable, _ = _layout(cls)
        fields = {name: getattr(batch, name, None) for name in names}
        extras = getattr(batch, "__dict__", {})
        if len(extras) > len(fields) or (extras and derivable):
            fields |= {name: value for name, value in extras.items() if _is_data(cls, name, derivable)}
        derived = [name for name in derivable if name in fields and not _has_rows(fields[name])]
        for name in derived:
            del fields[name]
        return Opened(fields, (cls, {name: getattr(batch, name, None) for name in derived}))

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        cls, derived = context
        batch = object.__new__(cls)
        _assign(batch, derived | fields)
        if derived:
            tensors = {n: v for n, v in fields.items() if type(v) is torch.Tensor and not v.is_inference()}
            versions = {name: tensor._version for name, tensor in tensors.items()}
            batch.__post_init__(*_layout(cls).post_init_arguments)
            for name, tensor in tensors.items():
                if tensor._version != versions[name]:
                    problem = (
                        f"{cls.__name__}.__post_init__ changes it in place, so it cannot run a second time"
                    )
                    raise ContractError(
                        problem, path=name, fix=f"assign a new tensor, or mark {', '.join(derived)}"
                    )
            _assign(batch, fields)
        return batch

    def nests(self, cls: type) -> bool:
        return declares_batch(cls) or self.own_method(cls, "concat") is not None

    def schema(self, cls: type) -> type:
        return cls

    def own_method(self, cls: type, name: str) -> Any:
        if not isinstance(inspect.getattr_static(cls, "concat", None), (classmethod, staticmethod)):
            return None
        method = getattr(cls, name, None)
        return method if isinstance(method, (types.FunctionType, types.MethodType)) else None


def _is_data(cls: type, name: str, derivable: frozenset[str]) -> bool:
    """Attributes beside the fields travel too, except private ones and cached properties."""
    is_cache = isinstance(getattr(cls, name, None), functools.cached_property)
    return name in derivable or not (is_cache or name.startswith("_"))


def _has_rows(value: Any) -> bool:
    return is_lazy(value) or (not isinstance(value, tuple) and leading_size(value) is not None)


def _assign(batch: object, fields: Fields) -> None:
    for name, value in fields.items():
        object.__setattr__(batch, name, value)
