"""Random nested schemas, against a model that is a plain list of rows."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from rollouts import plain

from batchpact.contracts import (
    ContractError,
    Packed,
    Padded,
    Ragged,
    Reduced,
    RowIds,
    Rows,
    Shared,
    check_shards,
    concat,
    describe,
    ragged,
    select,
    split,
)
from batchpact.contracts.values import object_array

KINDS = ["dense", "array", "objects", "list", "ragged", "packed", "padded", "ids", "shared", "sum", "max"]
DTYPES = [torch.float32, torch.int64, torch.bfloat16, torch.uint8]


@dataclasses.dataclass
class Leaf:
    """A field whose value for a row follows from the row's number."""

    path: str
    kind: str
    dtype: torch.dtype
    dim: int
    salt: int

    def length(self, row):
        return (row * 7 + self.salt) % 4

    def cells(self, row, *shape):
        return ((torch.arange(int(np.prod(shape))) + row * 3 + self.salt) % 100).reshape(shape).to(self.dtype)

    def build(self, rows, total):
        if self.kind in ("dense", "padded"):
            return torch.cat([self.cells(0, 0, 2), *(self.cells(row, 1, 2) for row in rows)])
        if self.kind in ("ragged", "packed"):
            axis = self.dim - 1 if self.kind == "ragged" else 0
            parts = [self.cells(row, self.length(row), 3).movedim(0, axis) for row in rows]
            values = torch.cat([self.cells(0, 0, 3).movedim(0, axis), *parts], axis)
            return (
                values if self.kind == "packed" else ragged.from_parts(values, self.offsets(rows), self.dim)
            )
        return {
            "array": lambda: np.array(rows, dtype=np.int16) + self.salt,
            "objects": lambda: object_array([[row, self.salt] for row in rows]),
            "list": lambda: [{"row": row} if row % 3 else None for row in rows],
            "ids": lambda: [f"{self.salt}-{row}" for row in rows],
            "shared": lambda: self.cells(0, 5),
            "sum": lambda: total,
            "max": lambda: self.salt,
        }[self.kind]()

    def offsets(self, rows):
        return torch.tensor(np.cumsum([0, *map(self.length, rows)]))

    def marker(self):
        return {
            "ragged": Ragged(self.dim),
            "packed": Packed(self.path.rpartition(".")[2] + "_cuts"),
            "padded": Padded(1),
            "ids": RowIds(),
            "shared": Shared(),
            "sum": Reduced("sum"),
            "max": Reduced("max"),
        }.get(self.kind)


class RandomSchema:
    def __init__(self, rng):
        self.rng, self.leaves, self.fields = rng, [], {}
        self.root = self.node("", [*KINDS, "dense", *rng.choices(KINDS, k=3)], 0)

    def node(self, prefix, kinds, depth):
        self.rng.shuffle(kinds)
        children = {}
        while kinds:
            name = f"f{len(children)}"
            if depth < 3 and self.rng.random() < 0.3:
                count = self.rng.randint(1, len(kinds))
                children[name], kinds = self.node(f"{prefix}{name}.", kinds[:count], depth + 1), kinds[count:]
                self.fields[prefix + name] = Rows()
                continue
            leaf = Leaf(
                prefix + name, kinds.pop(), self.rng.choice(DTYPES), self.rng.randint(1, 2), len(self.leaves)
            )
            children[name] = leaf
            self.leaves.append(leaf)
            if leaf.marker():
                self.fields[leaf.path] = leaf.marker()
        names = [*children, *(f"{n}_cuts" for n, c in children.items() if getattr(c, "kind", "") == "packed")]
        record = dataclasses.make_dataclass("Record", [(name, object) for name in names], frozen=True)
        return self.rng.choice([dict, record]), children

    def build(self, rows, total=1, faults=None, node=None):
        container, children = node or self.root
        values = {}
        for name, child in children.items():
            if not isinstance(child, Leaf):
                values[name] = self.build(rows, total, faults, child)
                continue
            values[name] = (faults or {}).get(child.path, lambda value: value)(child.build(rows, total))
            if child.kind == "packed":
                values[f"{name}_cuts"] = (faults or {}).get(f"{child.path}_cuts", torch.clone)(
                    child.offsets(rows)
                )
        return container(**values)


def random_shards(rng, smallest=0):
    numbers = iter(rng.sample(range(100), 40))
    return [[next(numbers) for _ in range(rng.randint(smallest, 5))] for _ in range(rng.randint(3, 6))]


@pytest.mark.parametrize("seed", range(40))
def test_operations_follow_the_model(seed):
    rng = random.Random(seed)
    schema, parts = RandomSchema(rng), random_shards(rng)
    fields, rows = schema.fields, [row for part in parts for row in part]
    shards = [schema.build(part) for part in parts]
    whole = concat(shards, fields=fields)
    assert plain(whole) == plain(schema.build(rows, len(parts)))

    for sizes in (rng.randint(1, 8), [len(part) for part in parts]):
        assert plain(concat(split(whole, sizes, fields=fields), fields=fields)) == plain(whole)

    picks = [rng.sample(range(len(part)), rng.randint(0, len(part))) for part in parts]
    starts = np.cumsum([0, *map(len, parts)])
    indices = [int(start) + index for start, pick in zip(starts, picks, strict=False) for index in pick]
    selected = plain(select(whole, indices, fields=fields))
    assert selected == plain(schema.build([rows[index] for index in indices], len(parts)))
    each = [select(shard, pick, fields=fields) for shard, pick in zip(shards, picks, strict=True)]
    assert selected == plain(concat(each, fields=fields))

    rng.shuffle(shards)
    check_shards([describe(shard, fields=fields) for shard in shards])


def retagged(jagged):
    return ragged.pack([row.T for row in jagged.unbind()], dim=3 - jagged._ragged_idx)


def with_item(values, index, item):
    values[index] = item
    return values


# The kinds of field that a fault applies to, the change, and what the error's path adds to the field's.
FAULTS = {
    "shared value": (["shared"], lambda v: with_item(v, 2, 111), ".flat[2]"),
    "absent": (["dense", "array", "objects", "list", "ragged", "packed", "padded"], lambda v: None, ""),
    "twice the rows": (["dense", "padded"], lambda v: torch.cat([v, v]), ""),
    "a row short": (["array", "objects", "list"], lambda v: v[1:], ""),
    "dtype": (["dense", "padded", "packed", "ragged"], lambda v: v.double(), ""),
    "row shape": (["dense", "packed"], lambda v: v[:, :1], ""),
    "ragged axis": (["ragged"], retagged, ""),
    "packed length": (["packed"], lambda v: torch.cat([v, v.new_zeros(1, 3)]), ""),
    "falling offsets": (["packed"], lambda v: with_item(v, 1, 1000), "_cuts"),
    "repeated id": (["ids"], lambda v: with_item(v, 1, v[0]), "[1]"),
    "blank id": (["ids"], lambda v: with_item(v, 0, " "), "[0]"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_always_caught_at_its_path_in_any_order(fault):
    kinds, change, suffix = FAULTS[fault]
    for seed in range(15):
        rng = random.Random(f"{fault} {seed}")
        schema, parts = RandomSchema(rng), random_shards(rng, smallest=2)
        leaf = rng.choice([leaf for leaf in schema.leaves if leaf.kind in kinds])
        faulty = schema.build(parts[0], faults={leaf.path + "_cuts" * (suffix == "_cuts"): change})
        healthy = [schema.build(part) for part in [*parts[1:], []]]
        for position in range(len(healthy) + 1):
            rng.shuffle(healthy)
            shards = [*healthy[:position], faulty, *healthy[position:]]
            for call in (
                concat,
                lambda shards, fields: check_shards([describe(s, fields=fields) for s in shards]),
            ):
                with pytest.raises(ContractError) as caught:
                    call(shards, fields=schema.fields)
                assert caught.value.path == leaf.path + suffix, (seed, str(caught.value))
