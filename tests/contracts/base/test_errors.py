"""An error is data: a caller never needs to read its text."""

import ast
import pickle
import typing
from pathlib import Path

import pytest
import torch
from rollouts import rollout
from torch import ones

from batchpact import contracts
from batchpact.contracts import (
    ContractError,
    Fill,
    Packed,
    RowIds,
    Shared,
    check_shards,
    collate,
    concat,
    select,
    split,
)
from batchpact.contracts.base.errors import ErrorKind
from batchpact.contracts.distributed.blame import blame_the_odd_rank
from batchpact.contracts.distributed.call import Blamed


def joining(first, second, **fields):
    return lambda: concat([{"a": [0, 1], "x": first}, {"a": [2, 3], "x": second}], fields=fields)


# The call, then the kind, path, shard and row.
FAULTS = [
    (joining(ones(2), None), "absent", "x", 1, None),
    (joining(ones(2), ones(2).double()), "dtype", "x", 1, None),
    (joining(ones(2), ones(2, device="meta")), "device", "x", 1, None),
    (joining(ones(2, 1), ones(2, 3)), "shape", "x", 1, None),
    (joining(ones(2), ones(3)), "rows", "x", 1, None),
    (joining(ones(2), [1, 1]), "type", "x", 1, None),
    (joining(1, 2), "shared", "x", 1, None),
    (joining({"y": [1, 1]}, [1, 1]), "container", "x", 1, None),
    (joining(["p", "q"], ["r", "p"], x=RowIds()), "ids", "x[1]", 1, 1),
    (joining(rollout([1, 2]).input_ids, ones(2, 2)), "ragged", "x", 1, None),
    (joining(1, 1, x=[Shared(), Fill(0)]), "declaration", "x", None, None),
    (
        lambda: split({"x": ones(1), "n": [2, -1]}, 1, fields={"x": Packed(lengths="n")}),
        "offsets",
        "x",
        None,
        1,
    ),
    (lambda: collate([{"x": ones(1)}] * 2 + [{"x": ones(2)}]), "shape", "x", 2, 2),
    (lambda: concat([]), "argument", "", None, None),
    (lambda: select({"x": ones(1)}, torch.tensor([0.5])), "argument", "", None, None),
]


@pytest.mark.parametrize(("call", "kind", "path", "shard", "row"), FAULTS, ids=[f[1] for f in FAULTS])
def test_an_error_says_what_and_where_also_after_pickling(call, kind, path, shard, row):
    with pytest.raises(ContractError) as caught:
        call()
    error, copy = caught.value, pickle.loads(pickle.dumps(caught.value))
    for each in (error, copy):
        assert (each.kind, each.path, each.shard, each.row) == (kind, path, shard, row)
    assert (str(copy), copy.expected, copy.found) == (str(error), error.expected, error.found)


def test_every_error_in_the_source_is_given_a_known_kind():
    kinds = {}
    for file in Path(contracts.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "ContractError":
                given = [*node.args[1:], *(word.value for word in node.keywords if word.arg == "kind")]
                kinds[f"{file.name}:{node.lineno}"] = given[0] if given else None
    assert len(kinds) > 50
    assert [place for place, kind in kinds.items() if kind is None] == []
    literals = {kind.value for kind in kinds.values() if isinstance(kind, ast.Constant)}
    assert literals <= set(typing.get_args(ErrorKind))


def blamed(shards):
    with pytest.raises(Blamed) as caught:
        blame_the_odd_rank(check_shards, shards, {rank: repr(shard) for rank, shard in shards.items()})
    return pickle.loads(pickle.dumps(caught.value.args[0]))


def test_ranks_are_named_without_touching_values_that_look_like_shards():
    error = blamed({4: {"note": "shard 1 {0}"}, 5: {"note": "shard 0"}, 7: {"note": "shard 0"}})
    assert (error.kind, error.shard) == ("shared", 4)
    assert error.problem == "'shard 0' != 'shard 1 {0}' (shared, but ranks 5 and 4 differ)"


def test_the_one_rank_that_has_a_field_is_at_fault():
    error = blamed({2: {"x": [1]}, 3: {"x": [1], "shard 0": [1]}, 6: {"x": [1]}})
    assert (error.kind, error.path, error.shard) == ("absent", "shard 0", 3)
    assert error.problem == "absent in rank 2, which has 1 rows, but present in rank 3"
