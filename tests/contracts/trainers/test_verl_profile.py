"""verl's containers and helpers. Its queue needs Ray, and is in tests/contracts/watching/test_on_ray.py."""

import importlib.metadata
import pickle
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from tensordict import TensorDict
from verl import DataProto
from verl.protocol import BatchData, DataProtoFuture
from verl.utils import tensordict_utils as tu
from verl.workers.utils import padding
from watched import command, faults, quietly, report, run, write

from batchpact.contracts import ContractError, watch

FIX = "maybe_fix_3d_position_ids"


def rows_of(*lengths, components=4):
    return [torch.arange(components * n).view(components, n) + 100 * row for row, n in enumerate(lengths)]


def guessed(rows):
    """As verl's padding helper and its queue build them."""
    return TensorDict({"position_ids": torch.nested.as_nested_tensor(rows, layout=torch.jagged)}, [len(rows)])


def sent(rows):
    """As a worker gets them, with the tag lost."""
    batch = TensorDict({"position_ids": tu.nested_tensor_from_tensor_list(rows)}, [len(rows)])
    return pickle.loads(pickle.dumps(batch.consolidate()))


def as_lists(batch):
    return [row.tolist() for row in batch["position_ids"].unbind()]


EQUAL = [rows_of(5, 5, 5), rows_of(8, 8), rows_of(4, 4), rows_of(5), rows_of(6, 6, components=3)]
HEALTHY = [(sent, rows) for rows in (*EQUAL, rows_of(3, 5), rows_of(1, 3), rows_of(2, 2))] + [
    (guessed, rows_of(3, 5)),
    (guessed, rows_of(4)),
]


@pytest.mark.parametrize("rows", EQUAL)
def test_the_write_that_corrupts_position_ids_is_named_and_still_made(rows):
    batch = guessed(rows)
    before = batch["position_ids"]
    with quietly() as watching:
        tu.maybe_fix_3d_position_ids(batch)
    assert faults(watching) == [(FIX, "position_ids")]
    assert watching.violations[0]["origin"].startswith(__file__)
    assert batch["position_ids"] is before
    assert before._ragged_idx == 2


@pytest.mark.parametrize("mend", [False, True])
@pytest.mark.parametrize(("make", "rows"), HEALTHY)
def test_healthy_position_ids_are_silent_and_right(make, rows, mend):
    batch = make(rows)
    with watch(mode="raise", mend=mend):
        for _ in range(2):
            tu.maybe_fix_3d_position_ids(batch)
    assert as_lists(batch) == [row.tolist() for row in rows]


@pytest.mark.parametrize("rows", EQUAL)
@pytest.mark.parametrize("is_locked", [False, True])
def test_mend_gives_the_right_rows_and_says_so(rows, is_locked, tmp_path):
    batch = guessed(rows).lock_() if is_locked else guessed(rows)
    with watch(mode="raise", mend=True, out=tmp_path):
        tu.maybe_fix_3d_position_ids(batch)
    assert (as_lists(batch), batch.is_locked) == ([row.tolist() for row in rows], is_locked)
    status, text, _ = command("report", tmp_path)
    assert (status, text.startswith("Mended: position_ids")) == (0, True)


def proto(rows=2, meta=None, columns=None, **tensors):
    tensors = {"responses": torch.randint(9, (rows, 3)), **tensors}
    return DataProto.from_dict(
        tensors, {"uid": np.array(["a"] * rows, object), **(columns or {})}, meta or {}
    )


def padded(**changes):
    mask = torch.tensor([[0, 1, 1, 1], [1, 1, 1, 0]])
    fields = {
        "input_ids": mask * 7,
        "attention_mask": mask,
        "response_mask": mask[:, 2:],
        "position_ids": mask.cumsum(1),
    }
    return TensorDict(fields | changes, [2])


def shortened():
    batch = proto(4)
    batch.non_tensor_batch["uid"] = batch.non_tensor_batch["uid"][:3]
    return batch


def dense(**fields):
    return TensorDict({"x": torch.ones(2), **fields}, [2])


FAULTS = {
    "column that the first shard lacks": (
        lambda: DataProto.concat([proto(), proto(score=torch.ones(2))]),
        ("DataProto.concat", "batch.score"),
    ),
    "array that a later shard lacks": (
        lambda: BatchData([proto(columns={"image": [1, 2]}), proto()]).concat(),
        ("BatchData.concat", "non_tensor_batch.image"),
    ),
    "promoted dtype": (
        lambda: tu.concat_tensordict([dense(), dense(x=torch.ones(2).long())]),
        ("concat_tensordict", "x"),
    ),
    "settings that differ": (
        lambda: DataProto.concat([proto(meta={"temperature": 1.0}), proto(meta={"temperature": 0.5})]),
        ("DataProto.concat", "meta_info.temperature"),
    ),
    "short column": (lambda: BatchData(shortened()).chunk(2), ("BatchData.chunk", "non_tensor_batch.uid")),
    "lost tag": (lambda: tu.chunk_tensordict(sent(rows_of(3, 5)), 2), ("chunk_tensordict", "position_ids")),
    "NaN from a worker": (
        lambda: (batch := proto()).union(proto(**batch.batch, old_log_probs=torch.full((2, 3), torch.nan))),
        ("DataProto.union", "batch.old_log_probs"),
    ),
    "infinite advantages": (
        lambda: padding.left_right_2_no_padding(padded(advantages=torch.full((2, 2), torch.inf))),
        ("left_right_2_no_padding", "advantages"),
    ),
    "key that the first row lacks": (
        lambda: tu.list_of_dict_to_tensordict([{"a": 1}, {"a": 2, "b": 3}]),
        ("list_of_dict_to_tensordict", "b"),
    ),
    "tensor that is None": (
        lambda: tu.list_of_dict_to_tensordict([{"rm_scores": torch.ones(2)}, {"rm_scores": None}]),
        ("list_of_dict_to_tensordict", "rm_scores"),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(name):
    action, expected = FAULTS[name]
    with watch(mode="raise") as watching, pytest.raises(ContractError):
        action()
    assert set(faults(watching)) == {expected}


def test_legal_oddities_are_silent(tmp_path):
    first = proto(
        meta={"metrics": {"loss": 1}, "only_here": 1}, columns={"score": [0, 1], "name": np.array(["a", "b"])}
    )
    second = proto(
        meta={"metrics": {"loss": 2}}, columns={"score": [0.5, 1], "name": np.array(["long", "er"])}
    )
    outputs = [tu.get_tensordict({"x": torch.ones(2)}, {"metrics": {"loss": n}}) for n in range(2)]
    with watch(mode="raise", out=tmp_path):
        BatchData(BatchData([first, second]).concat()).chunk(2)
        DataProto.concat([proto(0), proto()])
        BatchData(outputs).concat()
        tu.concat_tensordict([tu.get_tensordict({}, {"metrics": {"loss": n}}) for n in range(2)])
        parts = BatchData(padding.left_right_2_no_padding(padded())).chunk(2)
        tu.index_select_tensor_dict(tu.concat_tensordict(list(parts)), [1, 1, 0])
        assert pickle.loads(pickle.dumps(DataProtoFuture.concat([]))).collect_fn is DataProto.concat
    unwatched = {
        name.rpartition(":")[2] for name in report(tmp_path)["not_watched"] if name.startswith("verl.p")
    }
    assert unwatched == {"DataProto.union"}


class Opaque:
    __slots__ = ()


def test_columns_and_settings_of_any_object_are_silent():
    def shard(number):
        cells = [
            Image.new("RGB", (2, 2), number),
            {"pixel_values": torch.rand(number + 1, 2)},
            Opaque(),
            len,
            None,
        ]
        cells += [
            [{"role": "user", "content": "Hi"}],
            threading.Lock(),
            {1, 2},
            np.arange(number),
            float("nan"),
        ]
        columns = {f"column{n}": np.fromiter([cell] * 2, object) for n, cell in enumerate(cells)}
        return proto(meta={"tokenizer": settings, "global_token_num": [1, 2, 3]}, columns=columns)

    settings = Opaque()
    with watch(mode="raise") as watching:
        DataProto.concat([shard(0), shard(1)]).chunk(2)
        rows = [{**shard(number).non_tensor_batch, "x": torch.ones(number + 1)} for number in range(2)]
        batch = tu.list_of_dict_to_tensordict([{key: cells[0] for key, cells in row.items()} for row in rows])
        tu.assign_non_tensor(batch, tokenizer=settings)
        tu.index_select_tensor_dict(tu.concat_tensordict(list(tu.chunk_tensordict(batch, 2))), [1])
        only_objects = tu.get_tensordict({"chats": [[{"role": "user"}], []]})
        tu.concat_tensordict([only_objects, only_objects])
    assert watching.calls["verl.utils.tensordict_utils:concat_tensordict"] == 2


def test_a_chunk_that_takes_its_ids_from_elsewhere_is_caught(monkeypatch):
    split = np.array_split
    monkeypatch.setattr(np, "array_split", lambda column, cuts: split(column[::-1], cuts))
    batch = proto(4, columns={"uid": np.array(list("abcd"), object)}, responses=torch.arange(4))
    with quietly() as watching:
        batch.chunk(2)
    assert "came apart" in watching.violations[0]["problem"]


def test_verls_own_container_tests_pass_under_run(tmp_path):
    """verl's wheel has them. Two join shards whose settings differ: verl refuses one, and drops the other."""
    files = [
        importlib.metadata.distribution("verl").locate_file(f"tests/test_protocol{v}_on_cpu.py")
        for v in ("", "_v2")
    ]
    # Collecting garbage takes a fifth of the imports' time.
    start = "import gc, sys, pytest; gc.disable(); sys.exit(pytest.main())"
    pytest_command = [sys.executable, "-c", start, "-q", "-p", "no:cacheprovider", "--noconftest"]
    options = ["-c", write(tmp_path / "pytest.ini", ""), "--import-mode=importlib", "--rootdir", tmp_path]
    done = run("--", *pytest_command, *options, *files, cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    found = report(tmp_path / "out")
    assert sum(found["calls"].values()) > 30
    assert found["failures"] == []
    assert {each["path"] for each in found["violations"]} == {"meta_info.config", "temp"}, done.stderr
