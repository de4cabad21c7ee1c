"""Groups are judged on the merged batch, and the operations keep them whole."""

import collections
import dataclasses
import itertools
import math
import pickle
import random
import threading
from typing import Annotated, TypedDict

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, TensorDict

from batchpact.contracts import (
    ContractError,
    Groups,
    Mask,
    Packed,
    Padded,
    RowIds,
    Rows,
    check,
    check_shards,
    checked,
    concat,
    describe,
    fuse,
    pad_to_multiple,
    ragged,
    repeat,
    select,
    split,
    unfuse,
)

FORMS = {
    "list": list,
    "objects": lambda ids: np.array(list(ids), dtype=object),
    "strings": lambda ids: np.array(list(ids), dtype=str),
    "integers": lambda ids: torch.tensor(list(map(ord, ids)), dtype=torch.int32),
    "floats": lambda ids: np.array(list(map(ord, ids)), dtype=np.float32),
}
PROMPTS = {
    "tokens": lambda ids: torch.tensor([[1, ord(each)] for each in ids]),
    "messages": lambda ids: [[{"role": "user", "content": each}] for each in ids],
}


def batch_of(ids, form=list):
    return {"uid": form(ids), "reward": torch.arange(len(ids), dtype=torch.float32)}


def grouped(*arguments, **options):
    return {"fields": {"uid": Groups(*arguments, **options)}}


def ids_of(batch):
    return "".join(batch["uid"])


@pytest.mark.parametrize("form", [*FORMS.values(), *PROMPTS.values()], ids=[*FORMS, *PROMPTS])
def test_ids_that_form_no_groups_are_refused(form):
    check(batch_of("aabbcc", form), **grouped(2))
    check(batch_of("abcabc", form), **grouped(2, adjacent=False))
    check(batch_of("aabbbc", form), **grouped())
    for ids, row, words in [
        ("abcabc", 3, "is apart from"),
        ("aabbbc", 4, "has 3 rows"),
        ("abb", 0, "has 1 row"),
    ]:
        with pytest.raises(ContractError, match=words) as caught:
            check(batch_of(ids, form), **grouped(2))
        assert (caught.value.path, caught.value.row, caught.value.kind) == ("uid", row, "ids")


@pytest.mark.parametrize("ids", [["a", None], [1.0, math.nan], torch.tensor([1.0, math.nan])])
def test_none_and_nan_are_no_ids(ids):
    with pytest.raises(ContractError, match=r"row 1 is (None|nan), which is no group's id"):
        check({"uid": ids}, **grouped())


def as_signatures(shards, **declared):
    check_shards([pickle.loads(pickle.dumps(describe(shard, **declared))) for shard in shards])


@pytest.mark.parametrize("merge", [concat, check_shards, as_signatures])
def test_a_group_may_span_shards(merge):
    merge([batch_of("aab"), batch_of(""), batch_of("bcc")], **grouped(2))
    with pytest.raises(ContractError, match="'a', but is apart") as caught:
        merge([batch_of("aabb"), batch_of("ccaa")], **grouped())
    assert (caught.value.shard, caught.value.row) == (1, 2)


@pytest.mark.parametrize("merge", [concat, check_shards, as_signatures])
def test_one_shard_with_a_one_keeps_the_batch_from_being_empty(merge):
    fields, empty = {"mask": Mask(nonempty="batch")}, {"mask": torch.zeros(2, 3)}
    merge([empty, {"mask": torch.eye(3)}], fields=fields)
    merge([{"mask": torch.zeros(0, 3)}], fields=fields)
    with pytest.raises(ContractError, match="mask: is all 0, in every row"):
        merge([empty, empty], fields=fields)


@pytest.mark.parametrize(
    ("ids", "parts", "expected"),
    [
        ("aaaaabcc", 2, ["aaaaa", "bcc"]),
        ("aabbccdd", 3, ["aabb", "cc", "dd"]),
        ("aabb", 3, ["aa", "bb", ""]),
        ("abcdeeeeeeeeee", 3, ["ab", "cd", "eeeeeeeeee"]),
        ("", 2, ["", ""]),
        ("aabb", [2, 0, 2], ["aa", "", "bb"]),
    ],
)
def test_split_cuts_between_groups(ids, parts, expected):
    assert list(map(ids_of, split(batch_of(ids), parts, **grouped()))) == expected


def test_no_other_cuts_are_more_even():
    rng = random.Random(0)
    for _ in range(300):
        sizes = [rng.choice([1, 1, 2, 3, 7, 12]) for _ in range(rng.randint(1, 8))]
        parts, edges = rng.randint(1, len(sizes)), list(itertools.accumulate(sizes))
        ids = [group for group, size in enumerate(sizes) for _ in range(size)]
        found = [len(part["uid"]) for part in split(batch_of(ids), parts, **grouped())]
        options = [
            np.diff([0, *cuts, edges[-1]]).tolist() for cuts in itertools.combinations(edges[:-1], parts - 1)
        ]
        assert found in options
        assert (max(found), -min(found)) == min((max(option), -min(option)) for option in options)


def test_split_refuses_what_would_cut_a_group():
    with pytest.raises(ContractError, match="row 3 would be parted from the rest of its group, 'b'"):
        split(batch_of("aabb"), [3, 1], **grouped())
    with pytest.raises(ContractError, match="interleaved"):
        split(batch_of("abcabc"), 2, **grouped(adjacent=False))
    assert list(map(ids_of, split(batch_of("ababcc"), 2, **grouped(adjacent=False)))) == ["abab", "cc"]


def test_select_takes_whole_groups():
    batch = batch_of("aabbcc")
    assert ids_of(select(batch, [5, 4, 0, 1], **grouped(2))) == "ccaa"
    assert ids_of(select(batch, [0, 2, 1, 3], **grouped(2, adjacent=False))) == "abab"
    assert select(batch, [0, 1, 0, 1], **grouped(2))["uid"] == ["a", "a", "a#1", "a#1"]
    assert ids_of(select(batch, [], **grouped(2))) == ""
    for indices, words in [
        ([0, 1, 2], "row 3 would be parted"),
        (slice(1, 4), "row 0 would be parted"),
        (batch["reward"] < 5, "row 5 would be parted"),
        ([0, 1, 1], "row 0 would be taken less often"),
        ([0, 2, 1, 3], "row 1 would not be beside"),
    ]:
        with pytest.raises(ContractError, match=words):
            select(batch, indices, **grouped(2))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_padding_is_a_group_with_a_fresh_id(form):
    batch = batch_of("aabbcc", form)
    padded, is_real = pad_to_multiple(batch, 4, **grouped(2))
    check(padded, **grouped(2))
    assert is_real.tolist() == [True] * 6 + [False] * 2
    assert list(padded["uid"][:6]) == list(batch["uid"])
    assert padded["reward"].tolist() == [0, 1, 2, 3, 4, 5, 0, 1]
    assert type(padded["uid"]) is type(batch["uid"])


def test_padding_is_as_few_whole_groups_as_will_do():
    rng = random.Random(0)
    for _ in range(200):
        sizes = [rng.choice([2, 3, 4, 8]) for _ in range(rng.randint(1, 4))]
        ids = [str(group) for group, size in enumerate(sizes) for _ in range(size)]
        n, adjacent = rng.randint(1, 9), rng.random() < 0.5
        ids = ids if adjacent else rng.sample(ids, len(ids))
        padded, is_real = pad_to_multiple(batch_of(ids), n, **grouped(adjacent=adjacent))
        check(padded, **grouped(adjacent=adjacent))
        extra = collections.Counter(padded["uid"][len(ids) :])
        assert padded["uid"][: len(ids)] == ids
        assert all(size == sizes[int(name.partition("#")[0])] and "#" in name for name, size in extra.items())
        sums = {
            sum(each) for count in range(n) for each in itertools.combinations_with_replacement(sizes, count)
        }
        assert (~is_real).sum() == min(total for total in sums if (len(ids) + total) % n == 0)


def test_a_fresh_id_is_no_id_that_is_in_use():
    padded, _ = pad_to_multiple({"uid": ["a", "a#1", "a#2"]}, 4, **grouped())
    assert padded["uid"][3] == "a#3"
    for ids in (
        torch.tensor([1, 2, 255], dtype=torch.uint8),
        [1.0, 2.0, 1e20],
        torch.tensor([1, 2, 2**63 - 1]),
    ):
        with pytest.raises(ContractError, match="cannot hold"):
            pad_to_multiple({"uid": ids}, 4, **grouped())
    with pytest.raises(ContractError, match="only for strings and numbers"):
        pad_to_multiple(batch_of("abc", PROMPTS["tokens"]), 4, **grouped())


class Grouped(TypedDict):
    uid: Annotated[list[str], Groups(2)]


def test_rows_lifts_the_rule_for_micro_batches():
    lifted = {"schema": Grouped, "fields": {"uid": Rows()}}
    parts = split(batch_of("aabbcc"), 2, **lifted)
    assert list(map(ids_of, parts)) == ["aab", "bcc"]
    check(parts[0], Grouped, fields={"uid": Rows()})
    with pytest.raises(ContractError, match=r"Rows\(\) in `fields`"):
        check(parts[0], Grouped)


def test_the_copies_of_a_fused_batch_each_have_the_groups():
    fused = fuse([batch_of("aabb")] * 2, schema=Grouped)
    assert list(map(ids_of, unfuse(fused, schema=Grouped))) == ["aabb", "aabb"]
    with pytest.raises(ContractError, match="has 1 row"):
        unfuse(batch_of("aabbcc"), schema=Grouped)


def test_each_argument_has_groups_of_its_own():
    @checked
    def merge(first: Grouped, rest: list[Grouped], uid: Annotated[list[str], Groups(2)]): ...

    merge(batch_of("aa"), [batch_of("aa"), batch_of("aa")], ["a", "a"])
    with pytest.raises(ContractError, match=r"rest\[1\]\.uid: row 0"):
        merge(batch_of("aa"), [batch_of("aa"), batch_of("a")], ["a", "a"])


def test_one_id_that_a_tensordict_holds_for_all_rows_is_one_group():
    batch = TensorDict({"uid": NonTensorData("a", batch_size=[2]), "reward": torch.ones(2)}, [2])
    assert list(pad_to_multiple(batch, 4, **grouped(2))[0]["uid"]) == ["a", "a", "a#1", "a#1"]


def test_row_ids_cannot_be_groups():
    with pytest.raises(ContractError, match="cannot go with RowIds"):
        check(batch_of("ab"), fields={"uid": [RowIds(), Groups()]})


def test_unsigned_ids_beyond_int64_keep_their_values():
    ids = torch.tensor([2**63 + 1] * 2, dtype=torch.uint64)
    with pytest.raises(ContractError, match=f"the id {2**63 + 1},"):
        check({"uid": ids}, fields={"uid": Groups(3)})


def test_repeats_share_no_id_that_can_change_though_the_class_selects_for_itself():
    @dataclasses.dataclass
    class Prompts:
        messages: Annotated[list, Groups(2)]

        @classmethod
        def concat(cls, parts):
            return cls([row for part in parts for row in part.messages])

        def select(self, indices):
            return Prompts([self.messages[index] for index in indices])

    first, second = repeat({"prompts": Prompts([["hello"]])}, 2)["prompts"].messages
    assert first == second
    assert first is not second


def prompts_as(layout, ids):
    """A prompt of one token for "a", two for "b" and so on."""
    rows = [torch.full((ord(each) - 96,), 7) for each in ids]
    if layout == "jagged":
        return {"uid": ragged.pack(rows, dim=1)}, []
    if layout == "packed":
        return {"uid": torch.cat(rows), "lengths": list(map(len, rows))}, [Packed(lengths="lengths")]
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=layout)
    return {"uid": padded}, [Padded(1, -1, layout)]


@pytest.mark.parametrize("layout", ["jagged", "packed", "left", "right"])
def test_prompts_of_any_layout_are_ids(layout):
    (first, markers), (second, _) = prompts_as(layout, "aab"), prompts_as(layout, "bcc")
    fields = {"uid": [*markers, Groups(2)]}
    merged = concat([first, second], fields=fields)
    assert [describe(part, fields=fields).rows for part in split(merged, 2, fields=fields)] == [4, 2]
    with pytest.raises(ContractError, match="row 3 would be parted"):
        select(merged, [0, 1, 2], fields=fields)
    with pytest.raises(ContractError, match=r"row 0 has the id \(7, 7\), whose group has 1 row"):
        check(second, fields=fields)


@pytest.mark.parametrize(
    "make",
    [
        lambda first: [{"type": "text", "text" if first else "".join("text"): "hi"}],
        lambda first: {"a": 1, "b": 2} if first else {"b": 2, "a": 1.0},
        lambda first: {"ids": torch.tensor([1, 2])},
    ],
    ids=["a string that is one object or two", "another order", "tensors"],
)
def test_equal_prompts_are_one_group_however_they_were_built(make):
    batch = {"prompt": [make(True), make(False), {"a": 2}, {"a": 2}]}
    assert [len(part["prompt"]) for part in split(batch, 3, fields={"prompt": Groups(2)})] == [2, 2, 0]


def test_an_id_that_cannot_be_compared_is_named():
    with pytest.raises(ContractError, match="row 1 cannot be compared") as caught:
        check({"prompt": [{}, {"lock": threading.Lock()}]}, fields={"prompt": Groups()})
    assert (caught.value.path, caught.value.row) == ("prompt", 1)
