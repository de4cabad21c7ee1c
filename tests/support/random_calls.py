"""Random calls of the public API. A seed fixes a structure, and a variant fills it with values."""

import contextlib
import dataclasses
import enum
import functools
import math
import random
import types
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypedDict

import numpy as np
import torch
from jaxtyping import Float, Shaped
from references import Reference
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from torch import Tensor
from verl import DataProto

from batchpact import contracts
from batchpact.contracts import (
    ContractError,
    Fill,
    Offsets,
    Packed,
    Padded,
    Ragged,
    Reduced,
    RowIds,
    Rows,
    Shared,
    Tracks,
    ragged,
)
from batchpact.contracts.replay import PrioritizedBuffer
from batchpact.contracts.values import object_array

COLUMNS = ["array", "strings", "objects", "list", "ids", "filled list"]
TENSORS = ["dense", "dense", "jagged", "ragged", "padded", "filled tensor"]
UNROWED = ["scalar", "shared", "config", "settings", "sum", "mean", "min", "max", "collect", "function"]
PACKED = ["packed", "packed by lengths"]
KINDS = [*COLUMNS, *TENSORS, *UNROWED, *PACKED, "tuple", "lazy", "unfused", "none", "padded array", "tracks"]
CONTAINERS = {
    "dict": KINDS,
    "dataclass": KINDS,
    "derived": KINDS,
    "named tuple": KINDS,
    "registered": KINDS,
    "unirl": ["dense", "list", "lazy", "shared", "scalar", "sum", "mean", "min", "max", "packed"],
    "openrlhf": ["dense", "padded", "list", "scalar", "none"],
    "tensordict": [*TENSORS, "list", "ids", "filled list", "scalar", "config", "sum", "spread"],
    "dataproto": [*TENSORS, *COLUMNS, "scalar", "settings", "max", "collect"],
}
DTYPES = [torch.float32, torch.float32, torch.float64, torch.int64, torch.uint8]
MISSING = object()

Convention = enum.Enum("Convention", "CONCAT PACKED SHARED MAX MIN SUM MEAN")
Name = enum.Enum("Name", {f"f{n}": f"f{n}" for n in range(10)}, type=str)

# Each takes a field's value. One that does not apply to the value raises, and is left out.
CHANGES = {
    "None": lambda v: None,
    "missing": lambda v: MISSING,
    "empty list": lambda v: [],
    "no axis": lambda v: v.sum() if isinstance(v, Tensor) else np.array(1.5),
    "one more axis": lambda v: torch.as_tensor(v)[None],
    "no rows": lambda v: v[:0],
    "a row short": lambda v: v[1:],
    "twice the rows": lambda v: torch.cat([v, v]) if isinstance(v, Tensor) else v + v,
    "dtype": lambda v: v.half() if isinstance(v, Tensor) else v.astype(np.float32),
    "row shape": lambda v: v[..., None],
    "reversed": lambda v: v.flip(0) if isinstance(v, Tensor) else v[::-1],
    "first row repeated": lambda v: [v[0], *v[:-1]],
    "list": lambda v: v.tolist() if hasattr(v, "tolist") else [v],
    "array": lambda v: v.numpy() if isinstance(v, Tensor) else np.array(v),
    "number": lambda v: 7,
    "dict": lambda v: {"f0": v},
    "reference": lambda v: Reference(range(len(v))),
    "parameter": torch.nn.Parameter,
    "dense": lambda v: v.to_padded_tensor(0),
}


@dataclasses.dataclass
class Config:
    steps: list
    temperature: float


class Registered:
    markers = types.MappingProxyType({})

    def __init__(self, **values):
        vars(self).update(values)


contracts.register(
    Registered,
    types.SimpleNamespace(
        flatten=lambda batch: (vars(batch), type(batch)),
        unflatten=lambda fields, cls: cls(**fields),
        markers=lambda batch: batch.markers,
    ),
)


def _count_fields(self):
    self.size = sum(isinstance(value, Tensor) and value.ndim and len(value) for value in vars(self).values())


class Variant:
    """What may differ between batches of one structure."""

    def __init__(self, case, number):
        self.rng = rng = random.Random(f"{case.seed} {number}")
        self.dtype, self.shape = rng.choice(DTYPES), rng.choice([(), (1,), (2,), (2, 3)])
        self.zero = rng.choice([0, 0.0, False, 1])
        self.scalar = rng.choice([1, 1.0, True, "text", torch.tensor(1.0), np.array(1)])
        self.spell = rng.choice([str, str, Name])
        self.one = rng.choice([1, 1, True, 1.0])
        numbers = iter(rng.sample(range(50), 20))
        self.parts = [
            [next(numbers) for _ in range(rng.choice([0, 1, 2, 2, 3, 4]))] for _ in range(rng.randint(1, 4))
        ]
        self.changes = {}
        for _ in range(rng.choice([0, 0, 1, 1, 2])):
            leaf, shard = rng.choice(case.leaves), rng.choice([None, 0, rng.randrange(len(self.parts))])
            self.changes[leaf, rng.random() < 0.3 and leaf.kind in PACKED] = shard, rng.choice(list(CHANGES))
        self.unmarked = rng.choice(case.leaves) if rng.random() < 0.1 else None

    def changed(self, leaf, is_cuts, shard, value):
        where, change = self.changes.get((leaf, is_cuts), (-1, None))
        if leaf.kind.startswith("filled") and shard % 2:
            return None
        if where in (None, shard):
            with contextlib.suppress(Exception):
                return CHANGES[change](value)
        return value


@dataclasses.dataclass(eq=False)
class Leaf:
    """A field whose value for a row follows from the row's number."""

    name: str
    path: str
    kind: str
    cuts: str
    # "fields", "glob", "schema", or "class" for an annotation or a container's own convention.
    declared_by: str

    def markers(self, zero=0):
        if self.kind in ("sum", "mean", "min", "max", "collect"):
            return [Reduced(self.kind)]
        return {
            "ids": [RowIds()],
            "ragged": [Ragged(2)],
            "padded": [Padded(1, zero, "left")],
            "padded array": [Padded(1), Fill(zero)],
            "filled list": [Fill(zero)],
            "filled tensor": [Fill(zero)],
            "shared": [Shared()],
            "settings": [Shared()],
            "function": [Reduced(_last)],
            "packed": [Packed(self.cuts)],
            "packed by lengths": [Packed(lengths=self.cuts)],
            "spread": [Rows()],
            "tracks": [Tracks()],
        }.get(self.kind, [])

    def hint(self, by):
        hint = {"dense": Shaped[Tensor, "b ..."], "filled tensor": Float[Tensor, "b ..."] | None}
        hint = (hint | {"list": list, "filled list": list | None}).get(self.kind, Any)
        return Annotated[(hint, *self.markers())] if self.declared_by == by and self.markers() else hint

    def lengths(self, rows):
        return [row % 3 for row in rows]

    def offsets(self, rows):
        return torch.tensor(np.cumsum([0, *self.lengths(rows)]))

    def build(self, rows, variant):
        def cells(*shape):
            return (torch.arange(math.prod(shape)) + sum(rows)).reshape(shape).to(variant.dtype)

        count, total, width = len(rows), sum(self.lengths(rows)), 1 + sum(rows) % 3
        if self.kind in PACKED:
            return cells(total, *variant.shape)
        return {
            "dense": lambda: cells(count, *variant.shape),
            "filled tensor": lambda: cells(count, *variant.shape).float(),
            "jagged": lambda: ragged.from_parts(cells(total, 2), self.offsets(rows), 1),
            "ragged": lambda: ragged.from_parts(cells(2, total), self.offsets(rows), 2),
            "padded": lambda: cells(count, width),
            "padded array": lambda: cells(count, width).numpy(),
            "array": lambda: cells(count, *variant.shape).numpy(),
            "strings": lambda: np.array(["x" * row for row in rows], dtype=str),
            "objects": lambda: object_array([[row] for row in rows]),
            "list": lambda: [{"row": row} if row % 3 else None for row in rows],
            "filled list": lambda: list(rows),
            "tuple": lambda: tuple(rows),
            "ids": lambda: [f"r{row}" for row in rows],
            "lazy": lambda: Reference(rows),
            "unfused": lambda: contracts.unfuse(cells(2 * count, 2)),
            "tracks": lambda: {"a": {"x": cells(count)}, "b": {"x": cells(count * (variant.zero + 1 > 1))}},
            "none": lambda: None,
            "scalar": lambda: variant.scalar,
            "spread": lambda: f"task {count}",
            "shared": lambda: torch.ones(variant.shape, dtype=variant.dtype),
            "config": lambda: Config([1, 2], variant.zero),
            "settings": lambda: {"eos": [1, 2], "limit" if variant.shape else "seconds": 3},
        }.get(self.kind, lambda: cells(*variant.shape).float() if variant.shape == (2,) else count / 2)()


def _last(values):
    return values[-1]


class Group:
    """One container, with its fields and the containers in it."""

    def __init__(self, case, prefix="", depth=0, within=None):
        rng = case.rng
        self.container = rng.choice(within or ["dict", "dict", *CONTAINERS])
        self.children, self.has_number_key = {}, self.container == "dict" and rng.random() < 0.3
        inner = {"tensordict": ["tensordict"], "dataproto": [], "unirl": ["unirl"]}.get(self.container)
        for index in range(rng.randint(1, 5)):
            name = f"f{index}"
            if index and depth < 2 and inner != [] and rng.random() < 0.25:
                self.children[name] = child = Group(case, f"{prefix}{name}.", depth + 1, inner)
                if child.container in ("dataclass", "derived", "named tuple"):
                    case.nested.append(prefix + name)
                continue
            kind = rng.choice(CONTAINERS[self.container]) if index else "dense"
            ways = ["fields", "glob"] + ["schema"] * (not depth and case.has_schema)
            ways += ["class"] * 2 * (self.container in ("dataclass", "derived", "named tuple", "registered"))
            way, cuts = rng.choice(ways), f"f{index + 5}"
            if self.container in ("unirl", "openrlhf"):
                way, cuts = "class", "_packed_cu_seqlens"
            self.children[name] = Leaf(name, prefix + name, kind, cuts, way)
            case.leaves.append(self.children[name])
        self.leaves = [child for child in self.children.values() if isinstance(child, Leaf)]
        self.cls = self._class()

    def _class(self):
        hints = dict.fromkeys(self.children, Any) | {leaf.name: leaf.hint("class") for leaf in self.leaves}
        if self.container in ("unirl", "openrlhf"):
            fields = [(name, Any, dataclasses.field(metadata=self._metadata(name))) for name in hints]
            return dataclasses.make_dataclass("Experience", fields)
        for leaf in self.leaves:
            if leaf.kind in PACKED:
                hints[leaf.cuts] = Annotated[Any, Offsets()] if leaf.kind == "packed" else Any
        if self.container == "named tuple":
            return NamedTuple("Record", list(hints.items()))
        if self.container == "registered":
            own = [leaf for leaf in self.leaves if leaf.declared_by == "class" and leaf.markers()]
            return type("Own", (Registered,), {"markers": {leaf.name: leaf.markers()[0] for leaf in own}})
        if self.container in ("dataclass", "derived"):
            namespace = {"__post_init__": _count_fields} if self.container == "derived" else {}
            return dataclasses.make_dataclass("Record", hints.items(), namespace=namespace)
        return None

    def _metadata(self, name):
        kind = getattr(self.children[name], "kind", "")
        if self.container == "openrlhf":
            return {"tensor_role": {"padded": "step", "dense": "episode"}.get(kind, "")}
        name = "SHARED" if kind == "scalar" else kind.upper()
        return {"kind": Convention.__members__.get(name, Convention.CONCAT)}

    def build(self, rows, variant, shard):
        values = {}
        for name, child in self.children.items():
            if isinstance(child, Group):
                values[name] = child.build(rows, variant, shard)
                continue
            values[name] = variant.changed(child, False, shard, child.build(rows, variant))
            if child.kind in PACKED:
                cuts = child.offsets(rows) if child.kind == "packed" else child.lengths(rows)
                values[child.cuts] = variant.changed(child, True, shard, cuts)
        present = {name: value for name, value in values.items() if value is not MISSING}
        if self.container == "dict":
            numbered = {variant.one: list(rows)} if self.has_number_key else {}
            return {variant.spell(name): value for name, value in present.items()} | numbered
        if self.container == "tensordict":
            return _tensordict(present, len(rows))
        if self.container == "dataproto":
            return self._data_proto(present, len(rows))
        if self.container == "registered":
            return self.cls(**present)
        batch = self.cls(**{name: present.get(name) for name in values if name[0] != "_"})
        if "_packed_cu_seqlens" in present:
            batch._packed_cu_seqlens = present["_packed_cu_seqlens"]
        return batch

    def _data_proto(self, values, rows):
        batch, tensors = DataProto(), {}
        for name, value in values.items():
            kind = self.children[name].kind
            if kind in COLUMNS and isinstance(value, list | np.ndarray):
                batch.non_tensor_batch[name] = object_array(value) if isinstance(value, list) else value
            elif kind not in COLUMNS:
                (tensors if kind in TENSORS else batch.meta_info)[name] = value
        batch.batch = _tensordict(tensors, rows)
        batch.meta_info["metrics"] = {"seconds": rows}
        return batch

    def row(self, number, variant, shard):
        """What `collate` takes."""
        values = {}
        for name, child in self.children.items():
            if isinstance(child, Group):
                values[name] = child.row(number, variant, shard)
            elif child.kind not in ("lazy", "unfused", "tracks"):
                value = child.build([number], variant)
                if child.kind in (*COLUMNS, *TENSORS, "tuple", "padded array"):
                    value = value.values() if getattr(value, "is_nested", False) else value[0]
                values[name] = variant.changed(child, False, shard, value)
        return {variant.spell(name): value for name, value in values.items() if value is not MISSING}


def _tensordict(values, rows):
    batch = TensorDict({}, batch_size=[rows])
    for name, value in values.items():
        if isinstance(value, list | np.ndarray) and np.shape(value)[:1] == (rows,) and rows:
            batch[name] = NonTensorStack(*(NonTensorData(cell) for cell in value))
        elif isinstance(value, Tensor | TensorDictBase) and value.shape[:1] == (rows,):
            batch[name] = value
        elif value is not None and (rows or not isinstance(value, list)):
            batch[name] = NonTensorData(value, batch_size=[rows])
    return batch


class Case:
    """One structure. All its variants use the same classes, and one `fields` dict that they rewrite."""

    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        self.leaves, self.nested, self.fields = [], [], {}
        self.has_schema, self.is_pair = self.rng.random() < 0.3, self.rng.random() < 0.1
        self.root = Group(self)
        hints = {leaf.name: leaf.hint("schema") for leaf in self.root.leaves if leaf.declared_by != "class"}
        self.schema = TypedDict("Columns", hints) if self.has_schema and hints else None

    def _declare(self, variant, *, everything):
        self.fields.clear()
        self.fields.update(dict.fromkeys(self.nested, Rows()))
        for leaf in self.leaves:
            markers = leaf.markers(variant.zero)
            if markers and leaf is not variant.unmarked:
                if leaf.declared_by == "glob":
                    self.fields["?" + leaf.path[1:]] = markers
                elif leaf.declared_by == "fields" or everything:
                    self.fields[leaf.path] = markers[0] if len(markers) == 1 else markers
            if leaf.kind == "settings":
                self.fields["*.seconds"] = Reduced("sum")
        return {"schema": self.schema, "fields": self.fields or None}

    def _batch(self, rows, variant, shard):
        batch = self.root.build(rows, variant, shard)
        return (batch, self.root.build(rows, variant, shard + 1)) if self.is_pair else batch

    def call(self, operation, number):
        """The input of an operation in one variant, and a function that makes the call."""
        variant = Variant(self, number)
        options = self._declare(variant, everything=operation == "collate")
        rows = [row for part in variant.parts for row in part]
        if operation == "collate":
            given = [self.root.row(row, variant, shard) for shard, row in enumerate(rows[:4])]
        elif operation in OF_SHARDS:
            given = [self._batch(part, variant, shard) for shard, part in enumerate(variant.parts)]
        else:
            given = self._batch(rows, variant, 0)
        return given, functools.partial(OPERATIONS[operation], given, len(rows), variant.rng, options)

    def outcome(self, operation, number, facts=("kind", "path", "shard", "row", "expected", "found")):
        """What came back or what was raised, as plain data."""
        given, call = self.call(operation, number)
        outline = Outliner()
        outline(given)
        try:
            return "result", outline(call())
        except ContractError as error:
            return "error", str(error), {name: repr(getattr(error, name)) for name in facts}


def _indices(rows, rng):
    picks = [rng.randrange(rows) for _ in range(rng.randint(0, 4) if rows else 0)]
    return rng.choice([picks, picks, slice(1, 3), torch.arange(rows) % 2 == 0])


def _unfuse_and_fuse(batch, rows, rng, options):
    parts = contracts.unfuse(batch, 2 + rows % 2, **options)
    return parts, contracts.fuse(parts, **options)


def _describe(shards, rows, rng, options):
    signatures = [contracts.describe(shard, **options) for shard in shards]
    contracts.check_shards(signatures)
    return list(map(repr, signatures))


def _replay(shards, rows, rng, options):
    buffer = PrioritizedBuffer(6, **options)
    return [buffer.add(shard) for shard in shards], buffer.sample(5)[0]


OF_SHARDS = {
    "concat": lambda shards, rows, rng, options: contracts.concat(shards, **options),
    "check_shards": lambda shards, rows, rng, options: contracts.check_shards(shards, **options),
    "describe": _describe,
    "replay": _replay,
}
OPERATIONS = OF_SHARDS | {
    "split": lambda batch, rows, rng, options: contracts.split(batch, 1 + rows % 3, **options),
    "views": lambda batch, rows, rng, options: contracts.split(batch, 1 + rows % 3, copy=False, **options),
    "select": lambda batch, rows, rng, options: contracts.select(batch, _indices(rows, rng), **options),
    "pad_to_multiple": lambda batch, rows, rng, options: contracts.pad_to_multiple(batch, 4, **options),
    "unfuse": _unfuse_and_fuse,
    "collate": lambda given, rows, rng, options: contracts.collate(given, **options),
    "check": lambda batch, rows, rng, options: contracts.check(
        batch, options["schema"], fields=options["fields"]
    ),
}


class Outliner:
    """Turns values into plain data: types, keys in order, dtypes, values, and what was met before."""

    def __init__(self):
        self.met = {}

    def _first_met(self, identity, keep, path):
        first, _ = self.met.setdefault(identity, (path, keep))
        return None if first == path else first

    def __call__(self, value, path=None):
        path = path or f"#{len(self.met)}"
        if value is None or isinstance(value, int | float | str | np.generic | torch.Size):
            return repr(value)
        is_repeat = not isinstance(value, tuple) and self._first_met(id(value), value, path)
        return {"type": type(value).__name__, "is": is_repeat or None, **self._contents(value, path)}

    def _contents(self, value, path):
        if isinstance(value, Tensor) and value.is_nested:
            parts = {"values": value._values, "offsets": value._offsets, "dim": value._ragged_idx}
        elif isinstance(value, Tensor):
            memory = value.numel() and self._first_met(
                ("memory", value.untyped_storage().data_ptr()), value, path
            )
            return {
                "data": repr((value.dtype, value.shape, value.requires_grad, value.tolist())),
                "in": memory,
            }
        elif isinstance(value, np.ndarray):
            owner = value if value.base is None else value.base
            cells = list(value.flat) if value.dtype == object else repr(value.tolist())
            return {
                "data": repr((value.dtype, value.shape)),
                "cells": cells if isinstance(cells, str) else [self(cell, f"{path}[]") for cell in cells],
                "in": value.size and self._first_met(("memory", id(owner)), owner, path),
            }
        elif isinstance(value, NonTensorStack):
            parts = dict(enumerate(value.tensordicts))
        elif isinstance(value, NonTensorData):
            parts = {"data": value.data, "size": value.batch_size}
        elif isinstance(value, TensorDictBase):
            parts = {**dict(value.items()), "size": value.batch_size}
        elif isinstance(value, Mapping | list | tuple):
            parts = value if isinstance(value, Mapping) else dict(enumerate(value))
        else:
            parts = vars(value)
        inside = {repr(key): self(part, f"{path}.{key}") for key, part in parts.items()}
        return {"keys": list(inside), **inside}
