import collections
import dataclasses
import functools
import types
from typing import Annotated, NamedTuple

import numpy as np
import pytest
import torch
from rollouts import plain, refused
from torch import Tensor, ones, tensor
from verdicts import merges, rejects

from batchpact.contracts import (
    Fill,
    Reduced,
    Rows,
    Shared,
    Tracks,
    check,
    check_shards,
    concat,
    register,
    select,
    split,
)
from batchpact.contracts.values import object_array


class Pair(NamedTuple):
    x: Tensor
    name: str = "pair"


@pytest.mark.parametrize(
    "make",
    [
        collections.OrderedDict,
        collections.UserDict,
        types.MappingProxyType,
        functools.partial(collections.defaultdict, list),
        lambda fields: Pair(**fields),
        lambda fields: {"outer": Pair(**fields)},
    ],
)
def test_what_goes_in_comes_out(make):
    whole = make({"x": tensor([1, 2, 3])})
    parts = split(whole, 2)
    assert plain(parts[1]) == plain(make({"x": tensor([3])}))
    assert plain(merges(parts)) == plain(whole)


@pytest.mark.parametrize(
    "options", [{}, {"frozen": True}, {"slots": True}, {"frozen": True, "slots": True}, {"kw_only": True}]
)
def test_dataclass_flavours(options):
    @dataclasses.dataclass(**options)
    class Batch:
        x: Tensor
        scale: dataclasses.InitVar[int] = 2
        size: int = dataclasses.field(init=False)
        late: Tensor | None = dataclasses.field(init=False, default=None)
        step: int = dataclasses.field(init=False, default=0)

        def __post_init__(self, scale):
            object.__setattr__(self, "x", self.x * scale)
            object.__setattr__(self, "size", len(self.x))

    shards = [Batch(x=tensor([1])), Batch(x=tensor([2, 3]))]
    for shard in shards:
        object.__setattr__(shard, "late", -shard.x)
        object.__setattr__(shard, "step", 7)
    merged = merges(shards)
    assert (merged.x.tolist(), merged.size, merged.late.tolist(), merged.step) == (
        [2, 4, 6],
        3,
        [-2, -4, -6],
        7,
    )
    assert select(merged, [2]).size == 1
    object.__setattr__(shards[1], "step", 8)
    rejects(shards, "7 != 8", "step", 1)


def test_attributes_beside_the_fields():
    @dataclasses.dataclass
    class Batch:
        x: Tensor

        def __post_init__(self):
            self._size = len(self.x)

        @functools.cached_property
        def total(self):
            return int(self.x.sum())

    batch = Batch(tensor([1, 2]))
    batch.notes = ["a", "b"]
    assert batch.total == 3
    selected = select(batch, [1])
    assert (selected.notes, selected._size, selected.total) == (["b"], 1, 2)


def with_post_init(post_init, **annotations):
    return dataclasses.make_dataclass(
        "Batch", [("x", Tensor), *annotations.items()], namespace={"__post_init__": post_init}
    )


def test_a_post_init_never_touches_the_inputs_or_the_result():
    def post_init(self):
        self.x -= 1
        self.array *= 2
        self.log.append("built")
        self.size = len(self.x)

    cls = with_post_init(post_init, array=np.ndarray, log=Annotated[list, Shared()])
    merged = merges([cls(ones(n), np.ones(n), []) for n in (1, 2)])
    assert (merged.x.tolist(), merged.array.tolist(), merged.log, merged.size) == (
        [0] * 3,
        [2] * 3,
        ["built"],
        3,
    )


def test_what_was_assigned_after_post_init_is_not_reset():
    def post_init(self):
        self.version, self.meta, self._weights, self._cache = 0, {}, None, None

    cls = with_post_init(post_init)
    shards = [cls(tensor([1])), cls(tensor([2]))]
    for shard in shards:
        shard.version, shard.meta["adv"], shard._weights, shard._cache = 5, -shard.x, shard.x * 3, object()
    selected = select(merges(shards), [1])
    assert (selected.version, selected.meta["adv"].item(), selected._weights.item(), selected._cache) == (
        5,
        -2,
        6,
        None,
    )
    shards[1].version = 7
    rejects(shards, "5 != 7", "version", 1)


def test_what_post_init_cannot_work_out_again_is_refused():
    def scale(self):
        self.x = self.x * 2
        self.total = float(self.x.sum())

    def largest(self):
        self.largest = float(self.x.max())

    with refused("changes x each time", "total"):
        select(with_post_init(scale)(ones(2)), [0])
    parts = split(with_post_init(largest)(tensor([1, 5])), 3)
    assert ([part.largest for part in parts], merges(parts).largest) == ([1, 5, None], 5)

    @dataclasses.dataclass
    class Counted:
        x: Tensor
        pad: dataclasses.InitVar[int] = 0

        def __post_init__(self, pad):
            self.tokens = int((self.x != pad).sum())

    with refused("InitVar arguments are not known", "tokens"):
        select(Counted(tensor([5, 9]), 9), [0])


def test_a_mapping_subclass_keeps_its_attributes_or_is_refused():
    class Versioned(dict):
        version = 0

    class Named(dict):
        def __init__(self, name=None, **items):
            super().__init__(items)

    shards = [Versioned(x=ones(1)), Versioned(x=ones(1))]
    shards[0].version = shards[1].version = 5
    assert merges(shards).version == 5
    shards[1].version = 7
    rejects(shards, "5 != 7", "__dict__.version", 1)
    with refused("Named loses 'x'", ""):
        concat([Named(x=ones(1))])


def test_masked_arrays_keep_their_masks():
    assert concat([{"x": np.ma.array([1, 2], mask=[0, 1])}, {"x": np.array([3])}])["x"].tolist() == [
        1,
        None,
        3,
    ]


@dataclasses.dataclass
class Text:
    tokens: Tensor
    pad: int = 0

    @classmethod
    def concat(cls, items):
        width = max(item.tokens.shape[1] for item in items)
        rows = [row + [-1] * (width - len(row)) for item in items for row in item.tokens.tolist()]
        return cls(tensor(rows), items[0].pad)


def test_a_nested_class_merges_by_its_own_concat_once_checked():
    def shard(tokens, pad=0):
        return {"x": ones(1), "text": tokens and Text(tensor(tokens), pad)}

    assert merges([shard([[1]]), {}, shard([[2, 3]])])["text"].tokens.tolist() == [[1, -1], [2, 3]]
    rejects([shard([[1]]), shard([[2]], pad=5)], "0 != 5", "text.pad", 1)
    rejects([shard([[1]]), shard(None)], "absent", "text", 1)
    with refused("has 2 rows", "text.tokens", 1):
        concat([shard([[1]]), shard([[2], [3]])])


def test_an_own_concat_is_given_no_gap_to_fill_and_its_result_is_checked():
    @dataclasses.dataclass
    class Careless:
        x: Tensor
        images: list | None = None

        @staticmethod
        def concat(items):
            return items[0]

    full, bare = {"inner": Careless(ones(1), ["a"])}, {"inner": Careless(ones(1))}
    rejects([full, bare], "absent", "inner.images", 1, fields={"inner.images": Fill(None)})
    with refused("Careless.concat returned 1 rows", "inner"):
        concat([full, full])
    assert concat([full["inner"]] * 2).images == ["a", "a"]


def test_a_class_whose_own_concat_calls_ours():
    calls = []

    @dataclasses.dataclass
    class Batch:
        x: Tensor

        @staticmethod
        def concat(items):
            calls.append(len(items))
            check_shards(items)
            return concat(items)

    assert Batch.concat([Batch(ones(1))] * 2).x.shape == (2,)
    assert concat([{"inner": Batch(ones(1))}] * 3)["inner"].x.shape == (3,)
    assert calls == [2, 3]


def test_tracks_join_one_by_one():
    def shard(n):
        return {"tracks": {"prompt": {"x": ones(n)}, "image": {"x": ones(4 * n)}}}

    fields = {"tracks": Tracks()}
    assert plain(merges([shard(1), shard(2)], fields=fields)) == plain(shard(3))
    rejects([shard(1), {"tracks": {"image": {"x": ones(4)}}}], "absent", "tracks.prompt", 1, fields=fields)
    with refused("one index cannot serve both", "tracks.prompt"):
        select(shard(1), [0], fields=fields)


class Episode:
    def __init__(self, steps, seconds, tag):
        self.steps, self.seconds, self.tag = steps, seconds, tag


class EpisodeAdapter:
    def flatten(self, episode):
        return {"steps": episode.steps, "seconds": episode.seconds}, episode.tag

    def unflatten(self, fields, tag):
        return Episode(**fields, tag=tag)

    def rows(self, episode):
        return 2 if episode.tag == "two" else None

    def markers(self, episode):
        return {"seconds": Reduced("sum")}


def test_an_unknown_container_is_refused_until_registered():
    shards = [Episode(tensor([1]), 1, "a"), Episode(tensor([2]), 2, "a")]
    with refused(r"Episode is not a known kind of batch(?s:.*)register", "", 0):
        concat(shards)
    with pytest.raises(TypeError, match="no method flatten"):
        register(Episode, object())
    register(Episode, EpisodeAdapter())
    merged = merges([{"episode": shard} for shard in shards])["episode"]
    assert (merged.steps.tolist(), merged.seconds, merged.tag) == ([1, 2], 3, "a")
    with refused("the batch has 2", "steps"):
        check(Episode(tensor([1]), 1, "two"))


def test_a_cycle_is_named():
    batch = {"x": ones(1), "inner": {}}
    batch["inner"]["back"] = batch
    with refused("cycle: it is the same object as the batch itself", "inner.back", 0):
        concat([batch])


def nested(depth):
    return {"x": ones(1)} if depth == 0 else {"a": nested(depth - 1)}


def test_nesting_has_a_stated_limit():
    assert plain(concat([nested(32)])) == plain(nested(32))
    with refused("more than 32 levels", ".".join("a" * 33), None):
        concat([nested(33)])
    with refused("more than 32 levels", "a", 1):
        concat([nested(40), nested(40)], fields={"a": Shared()})


def test_a_marked_class_nests_and_a_plain_one_is_shared():
    @dataclasses.dataclass
    class Marked:
        names: list[str]
        seconds: Annotated[int, Reduced("max")]

    @dataclasses.dataclass
    class Unmarked:
        names: list[str]

    merged = concat([{"m": Marked(["a"], n), "u": Unmarked(["a"])} for n in (1, 2)])
    assert merged == {"m": Marked(["a", "a"], 2), "u": Unmarked(["a"])}


def test_post_init_reaches_no_input_through_any_container():
    def post_init(self):
        self.inner["r"] *= 10
        self.cells[0].append("eos")
        self.warning = None if len(self.x) < 2 else "large"

    cls = with_post_init(post_init, inner=collections.OrderedDict, cells=np.ndarray)
    shards = [
        cls(ones(1, requires_grad=True) * 2, collections.OrderedDict(r=ones(1)), object_array([[]]))
        for _ in "ab"
    ]
    merged = merges(shards)
    assert (merged.inner["r"].tolist(), merged.cells.tolist(), merged.warning) == (
        [10, 10],
        [["eos"]] * 2,
        "large",
    )


def test_a_declared_private_field_is_no_cache():
    @dataclasses.dataclass
    class Batch:
        x: Tensor
        _version: int = dataclasses.field(init=False, default=0)

    shards = [Batch(ones(1)), Batch(ones(1))]
    shards[0]._version, shards[1]._version, shards[1]._scratch = 7, 8, object()
    assert select(shards[1], [0])._version == 8
    rejects(shards, "7 != 8", "_version", 1)


def test_any_class_with_its_own_concat_nests():
    class Plain:
        def __init__(self, x):
            self.x = x

        @classmethod
        def concat(cls, items):
            return cls(torch.cat([item.x for item in items]))

    merged = merges([{"a": ones(1), "inner": Plain(ones(1))} for _ in range(3)])
    assert (len(merged["inner"].x), len(select(merged, [0, 2])["inner"].x)) == (3, 2)
    with refused("has 2 rows", "inner.x", 0):
        concat([{"a": ones(1), "inner": Plain(ones(2))}])


def test_a_lone_tensor_is_a_batch():
    assert merges([ones(1), ones(2)]).shape == (3,)
    rejects([ones(1), ones(2).long()], "dtype", "", 1)


def test_a_chain_map_moves_as_a_mapping():
    batch = collections.ChainMap({"x": [1, 2]}, {"y": tensor([3, 4])})
    assert plain(dict(select(batch, [1]))) == plain({"x": [2], "y": tensor([4])})
    assert concat([batch, batch])["x"] == [1, 2, 1, 2]


def test_a_list_beside_a_mappings_items_is_shared_unless_it_is_marked():
    batch = type("Batch", (dict,), {})(x=tensor([10, 20]))
    batch.uids = ["a", "b"]
    assert select(batch, [1, 0]).uids == ["a", "b"]
    assert select(batch, [1, 0], fields={"__dict__.uids": Rows()}).uids == ["b", "a"]


def test_a_shard_of_no_rows_does_not_decide_whether_a_field_is_a_deque():
    assert concat([{"x": collections.deque()}, {"x": ones(2)}])["x"].tolist() == [1, 1]
    assert concat([{"x": ones(0)}, {"x": collections.deque([1])}])["x"] == collections.deque([1])
