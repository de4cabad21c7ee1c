"""Hold a buffer's markers to those under which a state was saved, perhaps by another process."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

from ..base.errors import ContractError
from ..batch.node import open_root
from ..batch.rules import Marking, Rules
from ..columns.column import Field
from ..containers.patches import PIXEL_KEYS
from ..containers.records import RecordContainer
from ..markers.reduced import BroadcastReduced
from ..markers.shared import Shared, Undeclared
from ..values.equality import SCALARS, Elements, Parts, take_apart
from .storage import Addition, Storage, checked, storage_like

_DEPTH = 8
_LONGEST = 200


def arguments_of(storage: Storage | None) -> dict[str, dict[str, str]]:
    """For each field, the text of each argument of its markers, as in `{"Padded.side": "'left'"}`."""
    found: dict[str, dict[str, str]] = {}
    for node in storage.model.nodes() if storage else ():
        for column in node.recipe.columns:
            texts = found[column.path] = {"row axis": str(column.field.marker.row_axis)}
            for marker in filter(None, (column.field.marker, column.field.fill)):
                for name, value in marker._arguments().items():
                    key = f"{type(marker).__name__}.{name}"
                    if name != "name" or value is not None:  # naming the row count changes no row
                        texts[key] = _text(value, with_code=False)
                        # Bytecode is compared only with that of the same Python.
                        if (coded := _text(value, with_code=True)) != texts[key]:
                            texts[f"{key}, as {sys.implementation.cache_tag} code,"] = coded
    return found


class Loader:
    """Stores saved batches one after another, and holds them to the markers that they were saved under."""

    def __init__(
        self,
        rules: Rules,
        capacity: int,
        kinds: Mapping[str, str],
        arguments: Mapping[str, Mapping[str, str]],
    ) -> None:
        self._rules, self._capacity, self._kinds, self._arguments = rules, capacity, kinds, arguments
        self._storage: Storage | None = None
        self._added = 0

    def rules_for(self, batch: Any) -> Rules:
        return self._storage.rules if self._storage else _as_saved(self._rules, batch, self._kinds)

    def add(self, batch: Any) -> Addition:
        start, rules = self._added % self._capacity, self.rules_for(batch)
        addition = checked(self._storage, batch, start, self._capacity, rules, from_buffer=True)
        self._storage, self._added = addition.commit(), self._added + addition.rows
        return addition

    def finish(self) -> tuple[Storage | None, Rules]:
        _require_same(self._storage, self._kinds, self._arguments)
        return self._storage, self._storage.rules if self._storage else self._rules


def _as_saved(rules: Rules, batch: Any, kinds: Mapping[str, str]) -> Rules:
    """The rules, read as version 0.1 read them if only that fits what was saved."""
    for reading in (rules, rules.made_shallow()):
        with contextlib.suppress(ContractError):
            pinned = _with_old_defaults(reading, batch, kinds)
            _require_same(storage_like(batch, pinned), kinds, {})
            return pinned
    return _with_old_defaults(rules, batch, kinds)  # loading will say what is wrong


def _with_old_defaults(rules: Rules, batch: Any, kinds: Mapping[str, str]) -> Rules:
    """The rules, with `Shared()` for what was saved as shared by a default that has changed since.

    Version 0.1 took deques, attrs and pydantic objects, a TensorDict's `metrics` and any other object so.
    """
    pinned = {
        part.path: Marking(Shared())
        for node in open_root([batch], rules).nodes()
        for part in node.recipe.parts
        if kinds.get(part.path) == "shared" and _has_new_default(part.field)
    }
    return rules.with_markings(pinned) if pinned else rules


def _has_new_default(field: Field) -> bool:
    is_new_kind = any(kind.is_listable or isinstance(kind.container, RecordContainer) for kind in field.kinds)
    return is_new_kind or isinstance(field.marker, (BroadcastReduced, Undeclared))


def _require_same(
    storage: Storage | None, kinds: Mapping[str, str], arguments: Mapping[str, Mapping[str, str]]
) -> None:
    """An argument that only one side has is no difference: a Fill may be added, say."""
    own = storage.kinds() if storage else {}
    pairs = [
        (path, "marker", own.get(path, "nothing"), kinds.get(path, "nothing"))
        for path in sorted({*own, *kinds})
    ]
    # Version 0.1 saved pixels that are packed by image as rows, which they are with one image to a row.
    pairs = [pair for pair in pairs if not (pair[2:] == ("packed", "rows") and pair[0].endswith(PIXEL_KEYS))]
    for path, texts in arguments_of(storage).items():
        pairs += [(path, key, text, arguments.get(path, {}).get(key, text)) for key, text in texts.items()]
    for path, what, expected, found in pairs:
        if expected != found:
            problem = f"was saved under another {what}".rstrip(",")
            fix = "construct this buffer with the same schema and fields"
            raise ContractError(problem, "state", path=path, expected=expected, found=found, fix=fix)


def _text(value: Any, depth: int = 0, *, with_code: bool) -> str:
    """Part of the stored format. It holds no address and no module, and does not depend on a set's order."""
    if depth > _DEPTH:
        return "..."
    inner = functools.partial(_text, depth=depth + 1, with_code=with_code)
    parts = _callable_apart(value, with_code) if callable(value) else take_apart(value)
    if isinstance(parts, Elements):
        return inner((value.to_dense() if isinstance(value, torch.Tensor) else value).tolist())
    if isinstance(parts, Parts):
        named = sorted(
            f"{inner(key)}: {inner(item)}" for key, item in parts.parts.items() if key != "__new__"
        )
        text = parts.kind + (f"({', '.join(named)})" if named else "")
    elif isinstance(parts, (list, set, frozenset)):
        items = list(map(inner, parts))
        text = f"[{', '.join(items)}]" if isinstance(parts, list) else f"{{{', '.join(sorted(items))}}}"
    elif isinstance(parts, SCALARS):
        plain = parts.item() if hasattr(parts, "item") else parts  # type: ignore[union-attr]
        text = ascii(int(plain) if isinstance(plain, float) and plain.is_integer() else plain)
    else:
        text = re.sub(r" at 0x\w+", "", ascii(parts))
    return (
        text if len(text) <= _LONGEST else f"{text[:60]}... {hashlib.sha256(text.encode()).hexdigest()[:32]}"
    )


def _callable_apart(value: Any, with_code: bool) -> Any:
    """Its name and the constants that it was given. What it changes as it runs would not last a restart."""
    given: dict[Any, Any]
    if isinstance(value, functools.partial):
        name, given = "partial", dict([("func", value.func), *enumerate(value.args), *value.keywords.items()])
    elif isinstance(value, types.FunctionType):
        name, given = value.__name__, {"defaults": value.__defaults__ or (), **(value.__kwdefaults__ or {})}
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                given[key] = cell.cell_contents
        # A function of a module may be edited. Lambdas and local functions share their names with others.
        if with_code and "<" in value.__qualname__:
            given["code"] = value.__code__
    elif inspect.isroutine(value) or inspect.isclass(value):
        name, given = getattr(value, "__name__", ""), {}
    else:
        return Parts(type(value).__name__, {}) if repr(value) == object.__repr__(value) else value
    return Parts(name, {key: item for key, item in given.items() if item is not value and _is_constant(item)})


def _is_constant(value: Any) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return bool(value) and all(map(_is_constant, value))
    return callable(value) or isinstance(value, (*SCALARS, types.CodeType))
