"""Tell the classes and values that hold arrays and yet are no batch: weights, or one sample."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..containers import container_for
from ..containers.container import has_own_concat
from ..containers.data_classes import DataclassContainer
from ..containers.mappings import MappingContainer
from ..containers.openrlhf import ExperienceContainer
from ..containers.tuples import NamedTupleContainer
from ..hints.records import Declared, fields_of
from ..hints.row_axes import USUAL_NAMES
from ..markers import Close, Mask, Positions
from ..ragged import layout
from ..values import record_names

_WITHOUT_CONVENTIONS = (DataclassContainer, MappingContainer, NamedTupleContainer)


def has_rows(cls: type) -> bool:
    """Weights of shapes "i o" and "o" are no batch of rows, where those annotations are all that is said."""
    fields = fields_of(cls).values()
    specs = [field.spec for field in fields if field.spec and field.spec.axes]
    first_axes = {spec.axes[0][:2] for spec in specs}
    # Unlike names say that the sizes may differ, where "..." or a number says nothing of it.
    named = {spec.axes[0].value for spec in specs if spec.axes[0].kind == "named" and spec.variadic_at != 0}
    is_sample = len(named) > 1 and not named & USUAL_NAMES and any(field.is_scalar for field in fields)
    has_unshaped_rows = any(field.is_list or (field.holds_arrays and not field.spec) for field in fields)
    return len(first_axes) <= 1 or (has_unshaped_rows and not is_sample) or any(f.markers for f in fields)


def sample_test(cls: type) -> Callable[[Mapping[Any, Any]], bool] | None:
    """Tells by an instance's fields whether it is one sample. None for a class whose instances never are."""
    container, fields = container_for(cls), fields_of(cls)
    if isinstance(container, ExperienceContainer):
        # Its items are of the same class, and have one axis less: one in "step" fields, none in "episode".
        roles = {name: field.metadata.get("tensor_role") for name, field in cls.__dataclass_fields__.items()}  # type: ignore[attr-defined]
        axes = {name: int(role == "step") for name, role in roles.items() if role in ("step", "episode")}
        return lambda values: {_axes(values[n]) - axes[n] for n in axes if values.get(n) is not None} == {0}
    is_plain = type(container) in _WITHOUT_CONVENTIONS or record_names(cls) is not None
    if not is_plain or has_own_concat(cls) or not _may_be_sample(cls, ()):
        return None
    if sum(field.is_list or field.is_contract() for field in fields.values()) < 2 and not any(
        field.record for field in fields.values()
    ):
        return None  # it declares no two lengths that might differ
    arrays = [name for name, field in fields.items() if field.holds_arrays]
    required = [name for name in arrays if not fields[name].may_be_absent]
    texts = (
        [name for name, field in fields.items() if field.is_list and not field.may_be_absent]
        if required
        else []
    )

    def is_sample(values: Mapping[Any, Any]) -> bool:
        axes = [_axes(values[name]) for name in arrays if values.get(name) is not None]
        is_wide = any(_axes(values.get(name)) > 1 for name in required) or (len(axes) > 1 and min(axes) > 1)
        # Beside its arrays, one sample has a prompt where a batch has a list of them.
        firsts = [cells[0] for name in texts if isinstance(cells := values.get(name), list) and cells]
        return not (is_wide or any(isinstance(first, str) for first in firsts))

    return is_sample


def _may_be_sample(cls: type, seen: tuple[type, ...]) -> bool:
    """Whether nothing declares its rows, and it has a plain number or string, or needs no array."""
    fields = fields_of(cls).values()
    if any(field.markers or field.spec or _has_rule_about_rows(field) for field in fields):
        return False
    inner = [f.record for f in fields if f.record and f.record not in (*seen, cls) and f.is_contract()]
    needs_arrays = any(field.holds_arrays and not field.may_be_absent for field in fields)
    has_cells = any(field.is_list and not field.mentions_arrays for field in fields)
    is_like_one = any(field.is_scalar for field in fields) or (
        not needs_arrays and (has_cells or bool(inner))
    )
    return is_like_one and all(_may_be_sample(record, (*seen, cls)) for record in inner)


def _has_rule_about_rows(field: Declared) -> bool:
    """One about a batch, or about a run of tokens where the field is a list of such runs."""
    masks = [rule for rule in field.rules if isinstance(rule, Mask)]
    is_along_tokens = any(mask.side or mask.nonempty for mask in masks) or any(
        isinstance(rule, (Close, Positions)) for rule in field.rules
    )
    return any(mask.nonempty == "batch" for mask in masks) or (field.holds_sequences and is_along_tokens)


def _axes(value: Any) -> int:
    return len(layout.shape_of(value) or ())
