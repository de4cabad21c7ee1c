"""`check_moved` passes whatever only moves rows, and names the field or the rows where more happened."""

import collections
import contextlib
import pickle
import random

import numpy as np
import pytest
import torch
from released_batches import CASES
from rollouts import refused, rollout

from batchpact.contracts import (
    ContractError,
    ContractWarning,
    Fill,
    Finite,
    Groups,
    Packed,
    Padded,
    Ragged,
    RowIds,
    Rows,
    Tracks,
    check_moved,
    concat,
    describe,
    fingerprint,
    pad_to_multiple,
    ragged,
    select,
    split,
)

ORDER = [3, 5, 0, 2, 1, 4]


def episodes():
    return {
        "tokens": torch.arange(24).view(6, 4),
        "reward": torch.tensor([0.0, 1.0, 1.0, 0.0, float("nan"), 1.0]),
        "answer": [{"text": str(row // 2)} for row in range(6)],
        "mask": torch.ones(6, 4, dtype=torch.bool),
        "step": 7,
    }


@pytest.mark.parametrize("name", CASES)
def test_every_container_and_marker(name):
    case = CASES[name]
    # The concat of that class pads, and only declared padding is left out.
    declared = {
        "schema": case.schema,
        "fields": {"texts.tokens": Padded(1)} if name == "own_concat" else case.fields,
    }
    shards = [case.make([0, 1, 2, 3]), case.make([4, 5])]
    batch = concat(shards, **declared)
    before = pickle.loads(pickle.dumps(fingerprint(batch, **declared)))
    shuffled = select(batch, ORDER, **declared)
    check_moved(shards, shuffled, **declared)
    check_moved(before, split(shuffled, [1, 0, 5], **declared), **declared)
    check_moved(before, select(batch, [4, 4, 1], **declared), may_drop=True, may_repeat=True, **declared)
    with pytest.raises(ContractError, match="has lost rows 1, 4 of `before`"):
        check_moved(before, select(batch, [5, 0, 2, 3], **declared), **declared)
    with pytest.raises(ContractError, match="repeats row 4 of `before`, as its row 6"):
        check_moved(before, select(batch, [*ORDER, 4], **declared), **declared)
    with pytest.raises(ContractError, match="a value that no row had before, in row 1"):
        check_moved(before, case.make([4, 7]), may_drop=True, **declared)


@pytest.mark.parametrize("forgotten", ["tokens", "reward", "answer"])
def test_a_shuffle_that_forgets_one_field_names_it(forgotten):
    batch = episodes()
    with refused("came apart from", forgotten) as caught:
        check_moved(batch, select(batch, ORDER) | {forgotten: batch[forgotten]})
    assert caught.value.found == "the old order, while the others moved"


def test_of_two_fields_the_one_that_stayed_is_named_and_two_that_stayed_are_both_named():
    batch = {name: torch.arange(6) + shift for shift, name in enumerate("abcde")}
    with refused("came apart from b, in rows 0, 1, 2, 3, 4, 5\n", "a"):
        check_moved(batch, {"a": batch["a"], "b": batch["b"][ORDER]})
    with refused("came apart from a, c, e, in .*; so did d", "b"):
        check_moved(batch, select(batch, ORDER) | {"b": batch["b"], "d": batch["d"]})


def test_a_split_that_repeats_a_chunk_names_the_rows():
    batch = rollout(range(6))
    first, second, _ = split(batch, 3)
    problem = (
        "repeats rows 2, 3 of `before`, as its rows 0, 1 of shard 2; `after` has lost rows 4, 5 of `before`"
    )
    for after in ([first, second, second], [fingerprint(first), second, fingerprint(second)]):
        with refused(problem, "", 2) as caught:
            check_moved(batch, after)
        assert (caught.value.kind, caught.value.row) == ("rows", 0)
    with refused("has lost", ""):
        check_moved(batch, [first, second, second], may_repeat=True)
    with refused("repeats", "", 2):
        check_moved(batch, [first, second, second], may_drop=True)


def test_equal_rows_are_counted():
    batch = {"x": torch.tensor([1, 1, 2])}
    check_moved(batch, {"x": torch.tensor([1, 2, 1])})
    with refused("repeats row 2 .* has lost row 1", ""):
        check_moved(batch, {"x": torch.tensor([1, 2, 2])})


def test_fresh_ids_count_as_the_rows_that_they_repeat_only_where_rows_may_repeat():
    fields = {"uid": RowIds()}
    batch = {"uid": ["a", "a#1", "b"], "x": torch.arange(3)}
    padded, _ = pad_to_multiple(batch, 5, fields=fields)
    twice = select(padded, [0, 1, 2, 4, 4], fields=fields)
    assert twice["uid"] == ["a", "a#1", "b", "a#1#1", "a#1#1#1"]
    check_moved(batch, [padded, twice], may_repeat=True, fields=fields)
    with refused("no row had before, in row 2", "uid"):
        check_moved(batch, batch | {"uid": ["a", "a#1", "b#1"]}, fields=fields)
    with refused("came apart", "x"):
        check_moved(
            batch, padded | {"uid": ["a", "a#1", "b", "b#1", "a#1#1"]}, may_repeat=True, fields=fields
        )


@pytest.mark.parametrize("make", [torch.tensor, np.array, lambda rows: np.array(rows, dtype=object)])
def test_declared_padding_is_no_part_of_a_row(make):
    wide = {"prompt": make([[9, 9, 1], [9, 2, 9]]), "reply": make([[0, 3, 0], [4, 0, 0]])}
    trimmed = [
        {"prompt": make([[2, 9]]), "reply": make([[4]])},
        {"prompt": make([[1]]), "reply": make([[0, 3]])},
    ]
    fields = {"prompt": Padded(1, 9, "left"), "reply": Padded(1)}
    check_moved(wide, trimmed, fields=fields)
    with refused("no row had before", "prompt", 0):
        check_moved(wide, trimmed)
    with refused("no row had before, in row 1", "prompt"):
        check_moved(wide, wide | {"prompt": make([[9, 9, 1], [9, 9, 2]])}, fields=fields)


def test_a_row_is_the_same_in_every_layout_and_on_every_backend(device):
    rows = [torch.arange(1, 3 * n + 1, device=device).view(n, 3).half() for n in (2, 0, 5)]
    lengths = [len(row) for row in rows]
    jagged = ragged.pack(rows, dim=1)
    left = torch.stack([torch.nn.functional.pad(row, (0, 0, 6 - len(row), 0)) for row in rows])
    layouts = [
        fingerprint({"x": jagged}),
        fingerprint({"x": ragged.to_padded(jagged, -1)}, fields={"x": Padded(1, -1)}),
        fingerprint({"x": left}, fields={"x": Padded(1, 0, "left")}),
        fingerprint({"x": [row.cpu().numpy() for row in rows]}),
        fingerprint({"x": rows}),
    ]
    assert layouts.count(layouts[0]) == len(layouts)
    check_moved(layouts[0], {"x": torch.cat(rows), "n": lengths}, fields={"x": Packed(lengths="n")})
    check_moved(layouts[0], {"x": rows[2][None]}, may_drop=True, fields={"x": Ragged(1)})


def test_a_change_of_dtype_or_of_row_shape_is_shown():
    batch = {"x": torch.zeros(2, 2, 3)}
    for changed, found in [(batch["x"].int(), "i32[2,3]"), (batch["x"].view(2, 3, 2), "f32[3,2]")]:
        with refused("no row had before", "x") as caught:
            check_moved(batch, {"x": changed})
        assert (caught.value.expected, caught.value.found) == ("rows of f32[2,3]", f"rows of {found}")


def test_rows_on_another_axis():
    batch = {"positions": torch.arange(24).view(3, 2, 4), "x": torch.arange(2)}
    fields = {"positions": Rows(dim=1)}
    check_moved(batch, select(batch, [1, 0], fields=fields), fields=fields)
    with refused("came apart", "positions"):
        check_moved(batch, batch | {"x": torch.tensor([1, 0])}, fields=fields)


def test_a_fingerprint_sees_a_later_write_and_stays_small():
    batch = {"x": torch.zeros(100, 1000), "cells": [[row] for row in range(100)]}
    before = fingerprint(batch)
    assert repr(before) == "Fingerprint(100 rows; x, cells)"
    assert len(pickle.dumps(before)) < 2 * 100 * 8 + 1000
    batch["cells"][41].append(0)
    with refused("in row 41", "cells"):
        check_moved(before, batch)


def test_only_the_per_row_fields_of_both_sides_count():
    batch = episodes()
    check_moved(batch, {"tokens": batch["tokens"][ORDER], "advantage": torch.rand(6), "step": 8})
    with refused("no per-row field in common", ""):
        check_moved(batch, {"advantage": torch.rand(6), "step": 7})


def test_shards_in_a_tuple_are_told_from_a_list():
    batch = {"x": [1, 2]}
    with refused("no per-row field in common", "") as caught:
        check_moved(batch, tuple(split(batch, 2)))
    assert "as a list" in caught.value.fix


def test_zero_rows():
    batch = episodes()
    check_moved(select(batch, []), {})
    check_moved(batch, {}, may_drop=True)
    check_moved(batch, [{}, fingerprint({}), batch])
    with refused("has lost rows 0, 1, 2, 3, 4, 5", ""):
        check_moved(batch, {})
    with refused("`before` has no rows", ""):
        check_moved({}, batch, may_drop=True, may_repeat=True)


def test_a_shard_that_lost_a_field_is_named():
    batch = episodes()
    first, second = split(batch, 2)
    del second["reward"]
    for after in ([first, second], [fingerprint(first), fingerprint(second)]):
        with refused("absent in shard 1", "reward", 1):
            check_moved(batch, after)
    with refused("no row had before", "reward", 1):
        check_moved(batch, [first, second], fields={"reward": Fill(-1.0)})


def test_each_track_has_its_own_rows():
    fields = {"parts": Tracks()}
    batch = {"parts": {"text": episodes(), "image": {"size": [1, 2]}}}
    moved = {"text": select(episodes(), ORDER), "image": {"size": [2, 1]}}
    check_moved(batch, {"parts": moved}, fields=fields)
    with refused("has lost row 0", "parts.image"):
        check_moved(batch, {"parts": moved | {"image": {"size": [2]}}}, fields=fields)


def test_what_cannot_be_compared_is_refused():
    class Cache:
        def __init__(self):
            self.keys = torch.ones(6, 2)

    batch = episodes()
    with refused("may hold rows", "cache"):
        fingerprint(batch | {"cache": Cache()})
    with refused("row 1 cannot be hashed", "x"):
        fingerprint({"x": [1, (n for n in range(3))]})
    with refused("a Signature holds no rows", ""):
        check_moved(describe(batch), batch)
    with refused("neither dense nor jagged", "x"):
        fingerprint({"x": torch.eye(2).to_sparse()})
    with refused("has 5 rows", "reward"):
        check_moved(batch, batch | {"reward": torch.ones(5)})


def test_it_follows_the_mode(monkeypatch):
    monkeypatch.setenv("BATCHPACT_MODE", "warn")
    with pytest.warns(ContractWarning, match="has lost row 5"):
        check_moved(episodes(), select(episodes(), slice(5)))
    monkeypatch.setenv("BATCHPACT_MODE", "off")
    check_moved(episodes(), None)


def test_no_value_rule_is_judged():
    fields = {"reward": Finite(where="missing"), "uid": Groups(2)}
    batch = {"reward": torch.tensor([torch.nan, 1, 2]), "uid": [*"aba"]}
    assert fingerprint(batch, fields=fields) == fingerprint(batch)
    check_moved(batch, split(batch, 3), fields=fields)


@pytest.mark.parametrize(
    ("ids", "mixed"),
    [
        ([*"aabbcc"], "came apart from x, in row 6\n"),
        (torch.arange(6) // 2, "no row had before, in rows 6, 7"),
    ],
)
def test_a_repeated_group_is_traced_through_its_fresh_id(ids, mixed):
    fields = {"uid": Groups(2)}
    batch = {"uid": ids, "x": torch.tensor([1, 2, 1, 3, 4, 5])}
    after = select(batch, [0, 1, 2, 3, 4, 5, 2, 3], fields=fields)
    check_moved(batch, after, may_repeat=True, fields=fields)
    check_moved({"uid": ids}, after, may_repeat=True, fields=fields)
    with refused("repeats rows 2, 3 of `before`, as its rows 6, 7", ""):
        check_moved(batch, after, fields=fields)
    with refused("no row had before, in rows 2, 3", "uid"):
        check_moved(batch, select(after, [0, 1, 6, 7, 4, 5]), fields=fields)
    after["x"][6] = 4  # the fresh group now mixes two old ones
    with refused(mixed, "uid"):
        check_moved(batch, after, may_repeat=True, fields=fields)


def as_batch(rows):
    """Each row is five small numbers, one for each kind of field. So equal rows and values are common."""
    columns = list(zip(*rows, strict=True))
    return {
        "dense": torch.tensor([[n or torch.nan, 1.0] for n in columns[0]]),
        "padded": torch.tensor([[7] * n + [0] * (max(columns[1]) - n) for n in columns[1]]).long(),
        "jagged": ragged.pack([torch.arange(n) for n in columns[2]], dim=1),
        "array": np.array(columns[3]),
        "cells": [{"turns": ["hi"] * n} for n in columns[4]],
    }


def planted(rng, rows):
    """The rows in another order, with at most one fault at a random place."""
    rows = [list(row) for row in rng.sample(rows, len(rows))]
    (row, other), field = rng.sample(range(len(rows)), 2), rng.randrange(5)
    match rng.choice(["none", "swap", "change", "drop", "repeat", "overwrite"]):
        case "swap":
            rows[row][field], rows[other][field] = rows[other][field], rows[row][field]
        case "change":
            rows[row][field] += 1
        case "drop":
            del rows[row]
        case "repeat":
            rows.insert(row, rows[other])
        case "overwrite":
            rows[row] = rows[other]
    return list(map(tuple, rows))


def first_faulty_row(before, after, may_drop, may_repeat):
    """The first row of `after` that is new, else the first too many, else the first lost one of `before`."""

    def surplus(rows, others):
        seen = collections.Counter()
        return [n for n, row in enumerate(rows) if seen.update([row]) or seen[row] > others.count(row)]

    strangers = [n for n, row in enumerate(after) if row not in before]
    repeated, lost = surplus(after, before) * (not may_repeat), surplus(before, after) * (not may_drop)
    return next(iter(strangers + repeated + lost), None)


def test_a_planted_fault_is_caught_at_its_row_and_no_healthy_move_is_refused():
    rng, verdicts = random.Random(0), collections.Counter()
    for _ in range(200):
        highest = rng.choice([1, 3])
        before = [tuple(rng.randint(0, highest) for _ in range(5)) for _ in range(rng.randint(2, 12))]
        after, options = (
            planted(rng, before),
            {name: rng.random() < 0.3 for name in ("may_drop", "may_repeat")},
        )
        try:
            found = check_moved(as_batch(before), as_batch(after), fields={"padded": Padded(1)}, **options)
        except ContractError as error:
            found = error.row
            assert found is not None
        assert found == first_faulty_row(before, after, **options), (before, after, options)
        verdicts[found is None] += 1
    assert min(verdicts[True], verdicts[False]) > 50


@pytest.mark.parametrize(
    ("ids", "fresh", "rewards", "is_sound"),
    [
        ("aabb", ["a", "a", "b", "b", "a#1", "a#1"], [1, 2, 3, 4, 1, 2], True),
        ("aabb", ["a", "a", "b", "b", "b#1", "b#1"], [1, 2, 3, 4, 1, 2], False),
        ("aabb", "pqrs", [1, 2, 3, 4], False),
        ([0, 0, 1, 1], [0, 0, 1, 1, 2, 2], [1, 2, 3, 4, 1, 2], True),
        ([0, 0, 1, 1], [5, 6, 7, 8], [1, 2, 3, 4], False),
    ],
)
@pytest.mark.parametrize("make", [list, lambda ids: np.array(list(ids))], ids=["list", "array"])
def test_a_fresh_group_id_is_that_of_a_repeat_of_its_own_group(ids, fresh, rewards, is_sound, make):
    before, after = {"uid": make(ids), "r": [1, 2, 3, 4]}, {"uid": make(fresh), "r": rewards}
    with contextlib.nullcontext() if is_sound else pytest.raises(ContractError):
        check_moved(before, after, fields={"uid": Groups(2)}, may_repeat=True)


@pytest.mark.parametrize(
    ("ids", "marker"),
    [
        (torch.tensor([0, 0, 1, 1, 2, 2, 3, 3]), Groups(2)),
        (["a", "a", "b", "b", "c", "c", "a#1", "a#1"], Groups(2)),
        (["a", "b", "c", "d", "e", "f", "a#1", "b#1"], RowIds()),
    ],
)
def test_padding_may_take_the_id_of_what_a_filter_dropped(ids, marker):
    batch, fields = {"uid": ids, "answer": list("stuvwxyz"), "reward": torch.arange(8.0)}, {"uid": marker}
    padded, _ = pad_to_multiple(select(batch, slice(6), fields=fields), 4, fields=fields)
    assert list(padded["uid"]) == list(ids)
    check_moved(batch, padded, may_drop=True, may_repeat=True, fields=fields)
    for flag in ("may_drop", "may_repeat"):
        with refused("came apart", "uid"):
            check_moved(batch, padded, fields=fields, **{flag: True})
    swapped = batch | {"reward": batch["reward"][[2, 3, 0, 1, 4, 5, 6, 7]]}
    with refused("came apart", "reward"):
        check_moved(batch, swapped, may_drop=True, may_repeat=True, fields=fields)
    ids_left_behind = select(batch, [2, 3, 0, 1, 4, 5, 6, 7], fields=fields) | {"uid": ids}
    with refused("came apart", "uid"):
        check_moved(batch, ids_left_behind, may_drop=True, may_repeat=True, fields=fields)


class Sentence:
    __hash__ = None

    def __init__(self, *words):
        self.words = words

    def __eq__(self, other):
        return self.words == other.words


def test_cells_with_their_own_equality_go_by_their_contents():
    word = "hello world"
    check_moved({"x": [Sentence(word, word)]}, {"x": [Sentence(word, "".join(list(word)))]})
    with refused("no row had before", "x"):
        check_moved({"x": [Sentence(word, word)]}, {"x": [Sentence(word, "other")]})


def test_one_row_copied_over_all_groups_is_no_repeat_of_a_group():
    batch, fields = {"uid": torch.tensor([0, 0, 1, 1]), "reward": torch.arange(4.0)}, {"uid": Groups(2)}
    with pytest.raises(ContractError, match="came apart"):
        check_moved(batch, batch | {"reward": torch.zeros(4)}, may_drop=True, may_repeat=True, fields=fields)
