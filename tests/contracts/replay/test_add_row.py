import dataclasses
import math
import random
from typing import Annotated, NamedTuple

import numpy as np
import pytest
import torch
from jaxtyping import Bool, Float, Int
from released_batches import contents
from torch import Tensor

from batchpact.contracts import (
    ContractError,
    Fill,
    Finite,
    Groups,
    Holds,
    Mask,
    Offsets,
    Packed,
    Padded,
    Ragged,
    RowIds,
    Within,
    collate,
    ragged,
)
from batchpact.contracts.replay import PrioritizedBuffer, quick, storage


@dataclasses.dataclass
class Steps:
    obs: Float[Tensor, "b 4"]
    action: Int[Tensor, " b"]
    done: Bool[Tensor, " b"]


class Pair(NamedTuple):
    x: Tensor
    note: list


def stored(buffer):
    return contents(buffer._storage.read(np.arange(len(buffer))))


def test_a_transition_is_one_row_and_its_slot_goes_round_the_ring():
    buffer = PrioritizedBuffer(3)
    slots = [buffer.add_row({"obs": torch.full((4,), n), "reward": n / 2}) for n in range(5)]
    assert slots == [0, 1, 2, 0, 1] and type(slots[0]) is int and len(buffer) == 3
    expected = {"obs": torch.tensor([[3] * 4, [4] * 4, [2] * 4]), "reward": [1.5, 2.0, 1.0]}
    assert stored(buffer) == contents(expected)


def test_rows_are_stored_as_collate_would_batch_them():
    fields = {
        "id": RowIds(),
        "tokens": Ragged(1),
        "mask": Padded(1),
        "logp": Packed("cuts"),
        "cuts": Offsets(),
    }
    fields["image"] = Fill(None)
    rows = [
        {"id": f"r{n}", "tokens": torch.arange(n), "mask": torch.ones(n), "logp": torch.ones(n) * n}
        | {"info": {"depth": np.full(2, n), "tags": ["a"] * n}, "image": "cat" if n == 2 else None}
        for n in range(1, 5)
    ]
    by_row, by_batch = PrioritizedBuffer(3, fields=fields), PrioritizedBuffer(3, fields=fields)
    for n, row in enumerate(rows):
        by_row.add_row(row, torch.tensor(n + 0.5) if n % 2 else None)
        by_batch.add(collate([row], fields=fields), [n + 0.5] if n % 2 else None)
    assert contents(by_row.state_dict()) == contents(by_batch.state_dict())


def test_a_row_of_the_schema_class_gives_batches_of_it():
    buffer = PrioritizedBuffer(4, schema=Steps)
    for n in range(3):
        buffer.add_row(Steps(torch.ones(4), np.int64(n), n == 1))
    buffer.add_row({"done": False, "action": 3, "obs": [1, 1, 1, 1]})
    assert stored(buffer) == contents(Steps(torch.ones(4, 4), torch.arange(4), torch.arange(4) == 1))


def test_a_row_joins_the_container_and_dtypes_of_the_first_batch():
    buffer = PrioritizedBuffer(4)
    buffer.add(Pair(torch.tensor([0.5], dtype=torch.float64), [torch.ones(1)]))
    buffer.add_row({"x": 0.1, "note": torch.ones(2)})
    buffer.add_row(Pair(3, {"a": 1}))
    expected = Pair(
        torch.tensor([0.5, 0.1, 3], dtype=torch.float64), [torch.ones(1), torch.ones(2), {"a": 1}]
    )
    assert stored(buffer) == contents(expected)
    with pytest.raises(ContractError, match="y: is no field of Pair"):
        buffer.add_row({"x": 1, "note": 1, "y": 1})


def test_shared_and_ragged_fields_of_the_first_batch_stay_so():
    buffer = PrioritizedBuffer(4)
    buffer.add({"tokens": ragged.pack([torch.ones(2, 3)], dim=2), "temperature": 0.7})
    buffer.add_row({"tokens": torch.ones(2, 5), "temperature": 0.7})
    expected = {"tokens": ragged.pack([torch.ones(2, 3), torch.ones(2, 5)], dim=2), "temperature": 0.7}
    assert stored(buffer) == contents(expected)
    with pytest.raises(ContractError, match=r"0\.7 != 0\.8"):
        buffer.add_row({"tokens": torch.ones(2, 5), "temperature": 0.8})


@pytest.mark.parametrize("bonus", [torch.ones(2), np.ones(2), 1.5])
@pytest.mark.parametrize("lacking", [{}, {"bonus": None}])
def test_a_fill_field_that_the_first_row_lacks_takes_its_form_from_a_later_one(bonus, lacking):
    fields = {"bonus": Fill(0), "info.bonus": Fill(0)}
    rows = [{"x": 1, **extra, "info": {"y": 2, **extra}} for extra in (lacking, {"bonus": bonus}, lacking)]
    buffer = PrioritizedBuffer(3, fields=fields)
    for row in rows:
        buffer.add_row(row)
    assert stored(buffer) == contents(collate(rows, fields=fields))


def test_a_fill_field_that_is_annotated_is_there_from_the_first_row():
    fields = {"a": Annotated[list[float], Fill(0.5)], "b": Annotated[Float[Tensor, " b"], Fill(0.5)]}
    (buffer := PrioritizedBuffer(3, fields=fields)).add_row({"x": 1})
    assert stored(buffer) == contents({"x": [1], "a": [0.5], "b": torch.tensor([0.5])})


@pytest.mark.parametrize("zeros", [torch.zeros(1), np.zeros(1, np.float32)])
@pytest.mark.parametrize("fields", [None, {"x": Finite()}])
def test_a_tiny_number_is_stored_where_numpy_is_set_to_raise(zeros, fields):
    """A write that can't be carried through would fail again in every later call."""
    (buffer := PrioritizedBuffer(3, fields=fields)).add({"x": zeros})
    with np.errstate(all="raise"):
        for _ in range(2):  # the full way, and then the quick one
            buffer.add_row({"x": np.float64(2.0**-140 + 2.0**-160)})
    assert buffer.sample(3)[0]["x"].tolist() == [0, 2.0**-140, 2.0**-140]


def test_a_value_rule_in_a_rows_class_is_judged_or_refused():
    @dataclasses.dataclass
    class Step:
        reward: Annotated[float, Within(0, 1)]

    with pytest.raises(ContractError, match=r"(?s)Step has markers or value rules.*as its fields"):
        PrioritizedBuffer(3).add_row(Step(5.0))
    buffer = PrioritizedBuffer(3, fields={"reward": Within(0, 1)})
    assert [buffer.add_row(Step(0.5)) for _ in range(2)] == [0, 1]
    with pytest.raises(ContractError, match=r"reward.*5\.0|reward.*outside"):
        buffer.add_row(Step(5.0))


@pytest.mark.parametrize("offsets", [lambda cuts: torch.tensor(cuts).int(), np.array, list])
def test_offsets_are_worked_out_and_a_fill_field_may_come_late(offsets):
    buffer = PrioritizedBuffer(4, fields={"x": Packed("cuts"), "bonus": Fill(-1.0)})
    buffer.add({"x": torch.ones(1), "cuts": offsets([0, 1])})
    for extra in ({}, {"bonus": torch.tensor(5.0)}, {"bonus": None}):
        buffer.add_row({"x": [1, 1]} | extra)
    expected = {
        "x": torch.ones(7),
        "cuts": offsets([0, 1, 3, 5, 7]),
        "bonus": torch.tensor([-1.0, -1, 5, -1]),
    }
    assert stored(buffer) == contents(expected)


@pytest.mark.tensordict
def test_a_row_joins_a_tensordict():
    from tensordict import TensorDict

    def batch(count):
        return TensorDict({"x": torch.arange(count), "next": {"y": torch.ones(count, 2)}}, [count])

    buffer = PrioritizedBuffer(4)
    buffer.add(batch(1))
    buffer.add_row({"x": 1, "next": {"y": [1, 1]}})
    buffer.add_row(batch(3)[2])
    buffer.add_row(batch(4)[3])
    assert stored(buffer) == contents(batch(4))


@pytest.mark.parametrize(
    ("change", "priority", "message"),
    [
        ({"obs": torch.ones(3)}, None, "obs: "),
        ({"obs": torch.ones(1, 4)}, None, "obs: "),
        ({"obs": torch.ones(4).double()}, None, "obs: dtype is float64"),
        ({"obs": np.ones(4, np.float32)}, None, "obs: kind is NumPy array"),
        ({"obs": None}, None, "obs: absent"),
        ({"action": 1.5}, None, "1.5 is not a value of int8"),
        ({"action": 128}, None, "128 is not a value of int8"),
        ({"reward": 1e39}, None, "not a value of float32"),
        ({"reward": "high"}, None, "reward: is no array"),
        ({"extra": 1}, None, "extra: absent"),
        ({}, math.nan, "priority: is not a valid value"),
        ({}, -1, "priority: is not a valid value"),
        ({}, [1.0], "priority: is not a valid value"),
    ],
)
def test_a_bad_row_is_refused_and_changes_nothing(change, priority, message):
    buffer, row = PrioritizedBuffer(2), {"obs": torch.ones(4), "action": 1, "reward": 1.0}
    buffer.add({"obs": torch.ones(1, 4), "action": torch.ones(1, dtype=torch.int8), "reward": torch.ones(1)})
    buffer.add_row(row)
    before = contents(buffer.state_dict())
    with pytest.raises(ContractError, match=message):
        buffer.add_row(row | change, priority)
    assert contents(buffer.state_dict()) == before


def test_what_is_no_row_is_refused():
    @dataclasses.dataclass
    class Marked:
        tokens: Annotated[Tensor, Padded(1)]

    for row, message in (
        (torch.ones(4), "not a mapping"),
        ({}, "nothing to store"),
        (Marked([1]), "markers"),
    ):
        with pytest.raises(ContractError, match=message):
            PrioritizedBuffer(2).add_row(row)


@pytest.mark.parametrize("second", [{"reward": 2.0}, {"action": torch.ones(2)}])
def test_the_errors_of_a_transition_given_to_add_point_to_add_row(second):
    buffer, transition = PrioritizedBuffer(100), {"obs": torch.ones(4), "reward": 1.0}
    buffer.add(transition)
    with pytest.raises(ContractError, match="single transition, use add_row"):
        buffer.add(transition | second)


def test_plain_steps_skip_the_full_checks_once_they_have_passed_them(monkeypatch):
    monkeypatch.delenv("BATCHPACT_BACKEND", raising=False)
    buffer, row = PrioritizedBuffer(9, schema=Steps), Steps(torch.ones(4), 1, False)
    buffer.add_row(row)
    buffer.add(batch := buffer.sample(4)[0])
    monkeypatch.setattr(storage, "_parse", None)
    monkeypatch.setattr(storage, "_build", None)
    buffer.add_row(row)
    buffer.add(batch)
    assert contents(buffer.sample(4)[0]) == contents(batch)


def test_a_row_count_that_an_annotation_forbids_is_refused_every_time():
    buffer = PrioritizedBuffer(9, fields={"x": Float[Tensor, "b 2"], "y": Float[Tensor, "b b"]})
    buffer.add({"x": torch.ones(1, 2), "y": torch.ones(1, 1)})
    for _ in range(2):
        with pytest.raises(ContractError, match="y: "):
            buffer.add({"x": torch.ones(2, 2), "y": torch.ones(2, 1)})


@pytest.mark.parametrize("width", [4, 400])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_value_rules_are_judged_by_add_and_add_row_however_many_have_passed(bad, width):
    buffer = PrioritizedBuffer(8, fields={"obs": Finite(), "reward": Finite()})
    batch, row = (
        {"obs": torch.ones(2, width), "reward": torch.ones(2)},
        {"obs": torch.ones(width), "reward": 1},
    )
    spoilt = torch.ones(2, width)
    spoilt[1, 2] = bad
    for _ in range(3):
        before = contents(buffer.state_dict())
        for add, given, message in (
            (buffer.add, batch | {"obs": spoilt}, f"obs: row 1, position 2 is {bad}"),
            (buffer.add_row, row | {"obs": spoilt[1]}, f"obs: row 0, position 2 is {bad}"),
            (buffer.add_row, row | {"reward": bad}, f"reward: row 0 is {bad}"),
        ):
            with pytest.raises(ContractError, match=message):
                add(given)
        assert contents(buffer.state_dict()) == before
        buffer.add(batch)
        buffer.add_row(row)


def test_rules_about_a_whole_batch_hold_for_add_but_not_for_rows_samples_or_checkpoints(tmp_path):
    fields = {"uid": Groups(2), "mask": Mask(nonempty="batch"), "n": Holds(lambda n, _: n < 9, "n is small")}
    buffer, resumed = (PrioritizedBuffer(5, fields=fields) for _ in range(2))
    row = {"uid": "c", "mask": torch.zeros(3), "n": torch.tensor(1)}
    batch = {"uid": ["a", "a"], "mask": torch.ones(2, 3), "n": torch.ones(2, dtype=torch.int64)}
    for _ in range(3):
        buffer.add_row(row)
        buffer.add(batch)
        for bad in (batch | {"uid": ["a", "b"]}, batch | {"mask": torch.zeros(2, 3)}, collate([row])):
            with pytest.raises(ContractError, match=r"^(uid|mask): "):
                buffer.add(bad)
        for change in ({"mask": torch.full((3,), 2.0)}, {"n": 9}):
            with pytest.raises(ContractError, match=f"^{next(iter(change))}: row 0"):
                buffer.add_row(row | change)
    buffer.save(tmp_path)
    resumed.load(tmp_path)
    resumed.load_state_dict(resumed.state_dict())
    assert buffer.sample(5)[0]["uid"] == resumed.sample(5)[0]["uid"] == ["a", "c", "a", "a", "a"]


NUMBERS = [0, 1, -1, 255, 2**24 + 1, 2**63, True, 0.1, 1e-50, 1e39, math.inf, math.nan, 3.0]
CELLS = [
    *NUMBERS,
    np.float32(0.1),
    np.float64(0.1),
    np.int64(300),
    np.int32(-1),
    np.True_,
    None,
    "a",
    [1],
    {},
]
CELLS += [torch.tensor(1.0), torch.ones(2), torch.ones(2, requires_grad=True), np.ones(2), np.array(1.0)]
COLUMNS = [
    torch.ones(1, dtype=d) for d in (torch.float32, torch.float64, torch.bfloat16, torch.uint8, torch.bool)
]
COLUMNS += [torch.ones(1, 2), np.ones(1), np.ones((1, 2)), np.ones(1, np.int64), np.ones(1, np.float16)]
COLUMNS += [[1.0], 1, "a", None, {"inner": [1]}]


def outcome(buffer, call):
    try:
        call(buffer)
    except ContractError as error:
        return str(error)
    return repr(stored(buffer))  # in which NaN equals NaN


@pytest.mark.parametrize("rules", [None, {"x": [Finite(), Within(0.1, 2**24)]}], ids=["plain", "ruled"])
@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: repr(column)[:40])
def test_the_quick_way_and_the_full_way_agree(column, rules, monkeypatch):
    monkeypatch.delenv("BATCHPACT_BACKEND", raising=False)
    first, rules = {"n": torch.ones(1), "x": column}, None if isinstance(column, str) else rules
    fast, full = (PrioritizedBuffer(2, fields=rules) for _ in range(2))
    fast.add(first)
    with monkeypatch.context() as patch:
        patch.setattr(quick, "_Container", lambda *_: None)
        full.add(first)
    others = [*COLUMNS, torch.ones(1).to_sparse(), torch.ones(1, device="meta"), np.ma.ones(1), [[1]], [1, 2]]
    others += [torch.zeros(1), np.full((1, 2), np.nan), [math.inf], ["a"]]
    calls = [lambda b, cell=cell: b.add_row({"n": 1.0, "x": cell}) for cell in CELLS]
    calls += [lambda b, other=other: b.add(first | {"x": other}) for other in others]
    for call in calls + random.Random(0).sample(calls, len(calls)):
        assert outcome(fast, call) == outcome(full, call)


@pytest.mark.parametrize("marker", [Ragged(1), Padded(1, -1)])
def test_an_empty_completion_is_a_row(marker):
    buffer = PrioritizedBuffer(4, fields={"tokens": marker})
    buffer.add_row({"tokens": [1, 2]}, 0.0)
    buffer.add_row({"tokens": []}, 1.0)
    assert [row.tolist() for row in buffer.sample(1)[0]["tokens"].unbind()] == [[]]


@pytest.mark.parametrize("step", [1, -1])
def test_a_packed_field_with_a_fill_may_come_and_go(step):
    fields = {"pixels": [Packed("cuts"), Fill(None)], "cuts": [Offsets(), Fill(None)]}
    rows = [{"n": 0, "pixels": torch.tensor([1, 2])}, {"n": 1}][::step]
    buffer = PrioritizedBuffer(2, fields=fields)
    for row in rows:
        buffer.add_row(row)
    for batch in (buffer.sample(2)[0], collate(rows, fields=fields)):
        assert (batch["pixels"].tolist(), batch["cuts"].diff().tolist()) == ([1, 2], [2, 0][::step])


@pytest.mark.parametrize("step", [1, -1])
def test_a_stored_fill_is_as_wide_as_its_own_row(step):
    fields = {
        "ids": Annotated[Int[Tensor, "b t"], Padded(1)],
        "weight": Annotated[Int[Tensor, "b t"], Padded(1), Fill(1)],
    }
    wide, narrow = torch.full((1, 5), 7), torch.full((1, 2), 7)
    buffer = PrioritizedBuffer(2, fields=fields)
    for batch in [{"ids": wide, "weight": wide}, {"ids": narrow}][::step]:
        buffer.add(batch)
    assert buffer.sample(2)[0]["weight"].tolist() == [[7] * 5, [1, 1, 0, 0, 0]][::step]
