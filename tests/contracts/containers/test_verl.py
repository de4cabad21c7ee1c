"""Against verl's own DataProto and helpers: equal results on healthy shards, errors on faulty ones."""

import pickle
from typing import Annotated, TypedDict

import numpy as np
import pytest
import torch
from jaxtyping import Float, Int
from rollouts import plain, refused
from torch import Tensor
from transfer_queue import KVBatchMeta
from verdicts import merges, rejects
from verl import DataProto
from verl.protocol import DataProtoFuture
from verl.utils import tensordict_utils

from batchpact.contracts import (
    ContractWarning,
    Fill,
    Finite,
    Ragged,
    Reduced,
    RowIds,
    Rows,
    Schema,
    Shared,
    check,
    checked,
    concat,
    pad_to_multiple,
    repeat,
    select,
    split,
    union,
)
from batchpact.contracts.replay import PrioritizedBuffer
from batchpact.contracts.values import object_array


def worker_shard(worker, rows=2, tensors=(), columns=(), meta=()):
    generator = torch.Generator().manual_seed(worker)
    present = {
        "tensors": {
            "input_ids": torch.randint(100, (rows, 8), generator=generator),
            "position_ids": torch.arange(8).expand(rows, 4, 8),
            "rewards": torch.rand(rows, generator=generator),
            **dict(tensors),
        },
        "non_tensors": {
            "uid": object_array([f"w{worker}r{row}" for row in range(rows)]),
            "source": np.array(["ab" if worker else "abcdefghi"] * rows),
            "score": np.array([[True, 1, 0.5][worker % 3]] * rows),
            "raw_prompt": object_array([[{"role": "user"}] * (1 + worker)] * rows),
            "multi_modal_inputs": object_array([{"pixels": torch.ones(worker, 3)}] * rows),
            **dict(columns),
        },
        "meta_info": {"temperature": 1.0, "eos": [1, 2], "metrics": {"seconds": worker}, **dict(meta)},
    }
    kept = {part: {k: v for k, v in values.items() if v is not None} for part, values in present.items()}
    return pickle.loads(pickle.dumps(DataProto.from_dict(**kept)))


@pytest.mark.parametrize(
    "metrics", [lambda n: {"seconds": n}, lambda n: [{"a": n, "b": 0}, {"a": -n, "b": 1}]]
)
def test_concat_equals_verls(metrics):
    shards = [worker_shard(n, rows, meta={"metrics": metrics(n)}) for n, rows in enumerate((2, 1, 3))]
    assert plain(merges(shards)) == plain(DataProto.concat(shards))


def test_select_and_split_equal_verls():
    data = worker_shard(0, 6, meta={"metrics": None})
    assert plain(select(data, [5, 0, 0])) == plain(data.select_idxs([5, 0, 0]))
    assert plain(split(data, 3)) == plain(data.chunk(3))
    padded, is_real = pad_to_multiple(data, 4, fields={"uid": RowIds()})
    assert (len(padded), int(is_real.sum()), padded.non_tensor_batch["uid"][-1]) == (8, 6, "w0r1#1")


@pytest.mark.parametrize("interleave", [True, False])
def test_repeat_equals_verls_but_shares_no_cell(interleave):
    data = worker_shard(1, 3, columns={"boxes": np.arange(6).reshape(3, 2)})
    ours, theirs = repeat(data, 2, interleave=interleave), data.repeat(2, interleave)
    assert plain(ours) == plain(theirs)
    for batch, distinct in [(ours, 6), (theirs, 1)]:
        assert len(set(map(id, batch.non_tensor_batch["raw_prompt"]))) == distinct


@pytest.mark.parametrize(
    "make_result",
    [
        lambda: DataProto.from_dict({"values": torch.ones(2, 8)}, meta_info={"timing": {"gen": 1.0}}),
        lambda: DataProto.from_dict(non_tensors={"answer": object_array(["a", None])}),
        lambda: DataProto(meta_info={"temperature": 1.0, "step": 3}),
        lambda: worker_shard(1, tensors={"values": torch.ones(2)}, columns={"turns": np.ones(2)}),
    ],
)
def test_union_equals_verls_but_leaves_its_input_alone(make_result):
    # verl cannot compare arrays of strings, or cells that hold tensors.
    data, result = worker_shard(1, columns={"source": None, "multi_modal_inputs": None}), make_result()
    before, theirs = plain(data), pickle.loads(pickle.dumps(data))
    ours = union(data, result)
    assert plain(data) == before
    # Nor does it take a batch with no tensors.
    if result.batch is None:
        result.batch = theirs.batch.select()
    assert plain(ours) == plain(theirs.union(result))


def test_union_refuses_the_results_of_other_rows_that_verl_takes():
    data = worker_shard(1)
    result = DataProto.from_dict(non_tensors={"answer": object_array([*"abc"])})
    with refused("`b` has 3 rows, but `a` has 2", "", 1):
        union(data, result)
    result.batch = data.batch.select()
    assert len(data.union(result).non_tensor_batch["answer"]) == 3


def test_without_tensors_or_without_anything():
    columns = DataProto(non_tensor_batch={"a": np.arange(2)})
    assert plain(merges([columns, columns])) == plain(DataProto.concat([columns, columns]))
    shard = worker_shard(0, meta={"metrics": None})
    assert plain(merges([DataProto(), shard])) == plain(shard)


@pytest.mark.parametrize(
    ("changes", "match", "path"),
    [
        ({"meta": {"eos": [1, 3]}}, "2 != 3", "meta_info.eos[1]"),
        ({"meta": {"temperature": None}}, "1.0 != None", "meta_info.temperature"),
        ({"tensors": {"rewards": None}}, "absent", "batch.rewards"),
        ({"tensors": {"input_ids": torch.ones(2, 8)}}, "float32 in shard 1, but int64", "batch.input_ids"),
        ({"columns": {"multi_modal_inputs": None}}, "absent", "non_tensor_batch.multi_modal_inputs"),
        ({"columns": {"score": np.array(["1", "0"])}}, "dtype is str", "non_tensor_batch.score"),
        ({"columns": {"score": np.array([2**53 + 1, 0])}}, "would round", "non_tensor_batch.score"),
        ({"columns": {"uid": object_array(["x", "w2r0"])}}, "'w2r0' repeats", "non_tensor_batch.uid[1]"),
    ],
)
def test_faulty_shards(changes, match, path):
    rejects([worker_shard(2), worker_shard(1, **changes)], match, path, 1, fields={"uid": RowIds()})


def test_a_column_with_twice_the_rows():
    shard = worker_shard(0)
    shard.non_tensor_batch["score"] = np.ones(4)
    with refused("has 4 rows, but the batch has 2", "non_tensor_batch.score", 0):
        concat([shard])


def test_fields_may_name_the_section_or_not():
    shards = [
        worker_shard(0, meta={"timing": {"gen": 1.0}}),
        worker_shard(1, columns={"multi_modal_inputs": None}, meta={"timing": {"gen": 3.0}}),
    ]
    for fields in (
        {"timing.*": Reduced("max"), "multi_modal_inputs": Fill(None)},
        {"meta_info.timing": Reduced("max"), "non_tensor_batch.multi_*": Fill(None)},
    ):
        merged = merges(shards, fields=fields)
        assert merged.meta_info["timing"] == {"gen": 3.0}
        assert merged.non_tensor_batch["multi_modal_inputs"][2:].tolist() == [None, None]


def test_metrics_are_counted_once_after_a_split():
    merged = concat([worker_shard(n) for n in range(3)])
    assert (
        concat(split(merged, 4)).meta_info["metrics"] == merged.meta_info["metrics"] == {"seconds": [0, 1, 2]}
    )


class Columns(TypedDict):
    input_ids: Int[Tensor, "b seq"]
    position_ids: Int[Tensor, "b 4 seq"]
    uid: Annotated[np.ndarray, RowIds()]
    temperature: float


def test_schema_holds_a_data_proto_to_a_contract():
    @checked
    def score(data: Annotated[DataProto, Schema(Columns)]) -> Float[Tensor, " b"]:
        return data.batch["rewards"][:2]

    score(check(worker_shard(0)))
    with refused("b is 3", "return"):
        score(worker_shard(0, 3))
    with refused("seq is 8", "data.position_ids"):
        score(worker_shard(0, tensors={"position_ids": torch.ones(2, 4, 9).long()}))


def jagged_shard(lengths):
    rows = [torch.arange(4 * n).reshape(4, n) for n in lengths]
    tensors = {
        "input_ids": torch.nested.as_nested_tensor([row[0] for row in rows], layout=torch.jagged),
        "position_ids": tensordict_utils.nested_tensor_from_tensor_list(rows, ragged_idx=2),
        "rewards": torch.tensor(lengths).float(),
        "uid": [f"u{n}" for n in lengths],
    }
    return tensordict_utils.get_tensordict(tensors, {"pad_token_id": 0})


def rows_of(td):
    jagged = [[row.tolist() for row in td[key].unbind()] for key in ("input_ids", "position_ids")]
    return td.batch_size, jagged, td["rewards"].tolist(), td.get("uid").tolist(), td["pad_token_id"]


@pytest.mark.tensordict
def test_bare_tensordicts_equal_verls_helpers():
    shards = [jagged_shard(lengths) for lengths in ([3, 3], [5], [2, 7, 4])]
    merged = concat(shards, fields={"position_ids": Ragged(2)})
    assert rows_of(merged) == rows_of(tensordict_utils.concat_tensordict(shards))
    assert rows_of(select(merged, [4, 0])) == rows_of(
        tensordict_utils.index_select_tensor_dict(merged, [4, 0])
    )


@pytest.mark.tensordict
def test_a_shard_whose_axis_torch_guessed():
    guessed = jagged_shard([3, 3])
    guessed["position_ids"] = torch.nested.as_nested_tensor(
        guessed["position_ids"].unbind(), layout=torch.jagged
    )
    with refused("ragged axis is 1", "position_ids", 1):
        concat([jagged_shard([2, 5]), guessed])


def test_a_per_row_list_in_meta_info_stays_there():
    shards = [worker_shard(n, meta={"global_token_num": [n, n + 5]}) for n in (0, 1)]
    merged = merges(shards, fields={"global_token_num": Rows()})
    assert merged.meta_info["global_token_num"] == [0, 5, 1, 6]
    assert "global_token_num" not in merged.non_tensor_batch


def test_the_metrics_of_workers_tensordicts_are_collected():
    outputs = [
        tensordict_utils.get_tensordict({"x": torch.ones(2)}, {"metrics": {"mfu": mfu, "loss": [mfu]}})
        for mfu in (0.25, 0.5)
    ]
    merged = merges(outputs)
    assert merged["metrics"] == {"mfu": [0.25, 0.5], "loss": [0.25, 0.5]}
    assert concat(split(merged, 2))["metrics"] == select(merged, [0])["metrics"] == merged["metrics"]
    without_rows = [tensordict_utils.get_tensordict({}, {"metrics": {"mfu": mfu}}) for mfu in (0.25, 0.5)]
    assert merges(without_rows)["metrics"] == {"mfu": [0.25, 0.5]}


def test_a_list_of_metrics_stays_a_list_until_it_is_merged():
    data = worker_shard(0, 4, meta={"metrics": [{"seconds": n} for n in range(4)]})
    assert plain(select(data, [3, 0])) == plain(data.select_idxs([3, 0]))
    parts = split(data, 2)
    assert [part.meta_info["metrics"] for part in parts] == [data.meta_info["metrics"], []]
    assert merges(parts).meta_info == DataProto.concat([data]).meta_info


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.array([0.5, 1.0]), np.array([0.5, None])),
        (np.array([2**53 + 1, 0]), np.array([0.5, None])),
        (np.array(["a", "bc"]), np.array(["a", None])),
        (np.array([[1], [2]], dtype=object), np.array([[1], [2, 3]], dtype=object)),
        (np.array([[1], [2]], dtype=object), np.array([[1, 2], [3, 4]], dtype=object)),
        (np.array([[1], [2]]), np.array([[1], [2, 3]], dtype=object)),
    ],
)
def test_a_column_whose_form_numpy_chose_from_its_values(first, second, flipped):
    columns = [second, first] if flipped else [first, second]
    shards = [DataProto(non_tensor_batch={"reward": column}) for column in columns]
    expected = plain(object_array([*columns[0].tolist(), *columns[1].tolist()]))
    assert plain(merges(shards).non_tensor_batch["reward"]) == expected
    buffer = PrioritizedBuffer(4)
    for shard in shards:
        buffer.add(shard)
    buffer.load_state_dict(buffer.state_dict())
    assert plain(buffer.sample(4)[0].non_tensor_batch["reward"]) == expected


def test_numbers_of_unlike_shapes_are_still_refused():
    shards = [DataProto(non_tensor_batch={"a": np.ones((2, width))}) for width in (1, 2)]
    rejects(shards, "row shape", "non_tensor_batch.a", 1)


def test_a_future_has_no_rows():
    @checked
    def dispatch(data: DataProtoFuture) -> DataProtoFuture:
        return data

    future = check(dispatch(DataProtoFuture.concat(["from worker 0", "from worker 1"])))
    assert select({"x": torch.ones(2), "pending": future}, [0])["pending"] is future
    with refused("no rows until it is fetched", ""):
        split(future, 2)


@pytest.mark.parametrize("columns", [["a", "b"], ["b", "c", "a"]])
def test_the_column_names_of_a_queue_handle_are_no_rows(columns):
    def handle(*keys, fields=columns):
        return KVBatchMeta(list(keys), [{"of": key} for key in keys], "train", fields, {"stops": [1, 2]})

    whole = check(handle("x", "y"))
    assert split(whole, 2) == whole.chunk(2)
    assert select(whole, [1]) == whole.select_keys(["y"])
    shards = [whole, handle("z", fields=columns[::-1])]
    assert (merges(shards), len(merges(shards))) == (KVBatchMeta.concat(shards), 3)
    with refused("two rows", "keys"):
        select(whole, [0, 0])


def test_a_path_that_names_a_whole_section_is_warned_of():
    with pytest.warns(ContractWarning, match=r"write 'batch\.\*'"):
        check(DataProto.from_dict({"x": torch.ones(2)}), fields={"batch": Finite()})


def test_the_markers_of_a_typed_dict_in_meta_info_win_over_its_being_shared():
    class Info(TypedDict):
        seconds: Annotated[float, Reduced("sum")]
        lengths: Annotated[list[int], Rows()]

    class Batch(TypedDict):
        info: Info

    shard = DataProto.from_dict({"x": torch.ones(2)}, meta_info={"info": {"seconds": 1.0, "lengths": [3, 4]}})
    assert concat([shard] * 2, schema=Batch).meta_info["info"] == {"seconds": 2.0, "lengths": [3, 4, 3, 4]}
    assert concat([shard] * 2, schema=Batch, fields={"info": Shared()}).meta_info == shard.meta_info
