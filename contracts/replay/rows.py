"""Turn one row into a batch of one, in the form of the batches that a buffer holds already."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

from ..base.errors import ContractError, faults_of
from ..batch.arrays import Wanted, as_arrays
from ..batch.collate import as_mapping, collate_mappings, own_markers
from ..batch.node import Node
from ..batch.rules import Marking, Rules
from ..columns.column import Column
from ..columns.offsets import OffsetsColumn
from ..columns.packed import PackedColumn
from ..columns.undeclared import DerivedColumn
from ..containers import container_for
from ..containers.container import short_key
from ..containers.derived import RECOMPUTE
from ..hints.records import fields_of
from ..markers import Ragged, Rows, Shared
from ..ragged import layout
from ..values import is_named_tuple, join_path, object_array


def layout_rules(model: Node, rules: Rules) -> Rules:
    """The rules, and what the model's container says of its fields, which a row in a dict does not."""
    return rules.with_markings(_markings(model, ""))


def _markings(node: Node, parent: str) -> dict[str, Marking]:
    markings = {}
    for part in node.recipe.parts:
        path, value = join_path(parent, short_key(part.field.key)), node.values[part.index][0]
        if not part.per_row:
            markings[path] = Marking(Shared())
        elif inner := node.nested.get(part.index):
            markings |= _markings(inner, path)
        elif _holds_cells(part, value):
            markings[path] = Marking(Rows())
        elif value is not None:
            is_jagged = layout.is_jagged(value)
            markings[path] = Marking(Ragged(layout.tagged_dim(value)) if is_jagged else part.field.marker)
    return markings


def batch_of(row: Any, rules: Rules, model: Node | None) -> Any:
    """`collate([row])`, with the model's container and dtypes. With no model, in its class if the schema."""
    cls: Any = type(row)
    try:
        cells = as_mapping(row, 0)
        kept = [each for each in (dict, rules.schema, model and type(model.first)) if each]
        if cls not in kept and (own_markers([cls], rules) or _has_other_rules(cls, kept, rules)):
            problem = f"{cls.__name__} has markers or value rules, which the buffer's batches would not keep"
            raise ContractError(problem, "declaration", fix="give them to the buffer, as its fields")
        if model:
            cells = _typed(cells, model)
            return _housed(collate_mappings([cells], rules)[0], cells, model)
        batch, root = collate_mappings([cells], rules)
        _leave_open(batch, cells, root)
    except ContractError as error:
        for fault in faults_of(error):
            fault.shard = fault.row = None
        raise
    if (dataclasses.is_dataclass(type(row)) or is_named_tuple(type(row))) and cls is rules.schema:
        container: Any = container_for(type(row))
        return container.builder(list(batch), ())(list(batch.values()), container.flatten(row)[3], 1)
    return batch


def _has_other_rules(cls: type, kept: list[type], rules: Rules) -> bool:
    """Whether a row's class has a value rule that neither `fields` nor one of the `kept` classes has."""
    known = [(name, rule) for each in kept for name, field in fields_of(each).items() for rule in field.rules]
    return any(
        (name, rule) not in known and rule not in rules.paths.marking(name, name).rules
        for name, field in fields_of(cls).items()
        for rule in field.rules
    )


def _leave_open(batch: dict[Any, Any], cells: Mapping[Any, Any], node: Node) -> None:
    """Where the first row lacks a field with a number as its Fill, `collate` has made a list of that number.

    Later rows may bring arrays, so the first row to have the field must decide its form.
    """
    for part in node.recipe.parts:
        name, fill = part.field.key, part.field.fill
        if (inner := node.nested.get(part.index)) and isinstance(batch.get(name), dict):
            _leave_open(batch[name], cells.get(name) or {}, inner)
        elif fill and isinstance(fill.value, Number) and cells.get(name) is None:
            has_form = part.field.is_list or not isinstance(batch[name], list)
            batch[name] = batch[name] if has_form else None


def _holds_cells(part: Column, value: Any) -> bool:
    is_array_of_cells = isinstance(value, np.ndarray) and value.dtype.kind in "OSU" and value.ndim == 1
    is_sequence = isinstance(value, (list, tuple)) or is_array_of_cells
    return part.per_row and is_sequence and not isinstance(part, (PackedColumn, OffsetsColumn))


def _typed(cells: Mapping[Any, Any], node: Node) -> dict[Any, Any]:
    """Numbers and lists have no dtype of their own, so they get that of the stored rows."""
    typed = dict(cells.items())
    for part in node.recipe.parts:
        name, stored = short_key(part.field.key), node.values[part.index][0]
        if typed.get(name) is None or not part.per_row:
            continue
        if inner := node.nested.get(part.index):
            try:
                typed[name] = _typed(as_mapping(typed[name], 0), inner)
            except ContractError as error:
                error.path = error.path or part.path
                raise
        elif isinstance(stored, torch.Tensor) or getattr(stored, "dtype", np.dtype("O")).kind in "biufc":
            typed[name] = as_arrays([typed[name], stored], Wanted(), part.path)[0]
    return typed


def _housed(batch: dict[Any, Any], cells: Mapping[Any, Any], node: Node) -> Any:
    """The collated fields, in a container like the node's."""
    fields = {}
    cutters = [part.cutter for part in node.recipe.parts if isinstance(part, PackedColumn)]
    for part in node.recipe.parts:
        name, stored = short_key(key := part.field.key), node.values[part.index][0]
        value, cell = batch.pop(name, None), cells.get(name)
        if isinstance(part, DerivedColumn) and part.is_derived(node):
            value = RECOMPUTE
        elif not part.per_row or (stored is None and cell is None):
            value = cell
        elif (inner := node.nested.get(part.index)) and isinstance(value, dict):
            value = _housed(value, cell or {}, inner)
        elif part in cutters and cell is None and isinstance(value, torch.Tensor):  # collate has made it
            cuts = value.tolist()
            value = (
                cuts
                if isinstance(stored, (list, tuple))
                else as_arrays([cuts, stored], Wanted(), part.path)[0]
            )
        elif _holds_cells(part, stored):
            value = value if cell is None else _one_cell(cell, stored)
        elif cell is None and not inner:
            value = None  # collate has made a list, where an array is absent
        fields[key] = value
    batch = {
        name: value
        for name, value in batch.items()
        if cells.get(name) is not None or isinstance(value, torch.Tensor)
    }
    if batch and not isinstance(node.first, Mapping):
        path, problem = join_path(node.path, next(iter(batch))), f"is no field of {type(node.first).__name__}"
        raise ContractError(problem, "absent", path=path, fix="give the fields of the buffer's first batch")
    fields |= batch
    build = node.recipe.container.builder(list(fields), node.recipe.unrowed)
    return build(list(fields.values()), node.contexts[0], 1)


def _one_cell(cell: Any, stored: Any) -> Any:
    if not isinstance(stored, np.ndarray):
        return [cell]
    return object_array([cell]) if stored.dtype == object else np.array([cell])
