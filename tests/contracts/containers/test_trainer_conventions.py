"""Dataclasses written to UniRL's and OpenRLHF's conventions, and TRL's dicts."""

# ruff: noqa: RUF009
import enum
from dataclasses import dataclass, field
from typing import Annotated, TypedDict

import pytest
import torch
from jaxtyping import Float
from rollouts import plain, refused
from torch import ones, tensor
from transformers import AutoTokenizer, BatchEncoding, BatchFeature
from transformers.modeling_outputs import BaseModelOutput, ModelOutput
from verdicts import merges, rejects

from batchpact.contracts import Fill, Padded, RowIds, Shared, check, checked, collate, concat, select, split

Kind = enum.Enum("Kind", "CONCAT PACKED SHARED MAX MIN SUM MEAN")


def kind(name, default=None):
    return field(default=default, metadata={"kind": Kind[name]})


class Base:
    _packed_cu_seqlens = None

    @property
    def batch_size(self):
        raise AssertionError("the general count is not needed")

    @classmethod
    def concat(cls, items):
        raise AssertionError("the general concat is not needed")


@dataclass
class TensorRef(Base):
    spans: list = kind("CONCAT")
    shape: tuple = kind("SHARED")
    dtype: torch.dtype = kind("SHARED", torch.int64)

    @classmethod
    def of(cls, spans, width=1):
        return cls(list(spans), (len(spans), width))

    @classmethod
    def concat(cls, items):
        return cls.of([span for item in items for span in item.spans])

    def select(self, indices):
        return self.of([self.spans[index] for index in indices.tolist()])


@dataclass
class Segment(Base):
    tokens: "NotImported" = kind("PACKED")  # noqa: F821
    rewards: torch.Tensor = kind("CONCAT")
    conditions: dict = kind("CONCAT")
    sigmas: torch.Tensor = None
    seconds: float = kind("MAX", 0.0)
    calls: int = kind("SUM", 1)


def segment(*rows, **fields):
    tokens = [token for row in rows for token in [row] * row]
    result = Segment(**{"tokens": tensor(tokens), "rewards": tensor(rows), "sigmas": ones(2), **fields})
    result._packed_cu_seqlens = tensor([0, *rows]).cumsum(0)
    return result


def test_field_kinds_and_hidden_offsets():
    merged = merges([segment(1, 2, seconds=3.0), Segment(calls=0), segment(3)])
    assert plain(merged) == plain(segment(1, 2, 3, seconds=3.0, calls=2))
    assert merged._packed_cu_seqlens.tolist() == [0, 1, 3, 6]
    selected = select(merged, [2, 0])
    assert (selected.tokens.tolist(), selected._packed_cu_seqlens.tolist()) == ([3, 3, 3, 1], [0, 3, 4])


def test_the_faults_that_its_own_concat_lets_through():
    rejects([segment(1, 2), segment(1, 2, sigmas=tensor([1.0, 0.5]))], "1.0 != 0.5", "sigmas.flat[1]", 1)
    rejects([segment(1), segment(2, tokens=None)], "absent", "tokens", 1)
    with refused("unfuse", "conditions.text.rewards", 0):
        concat([segment(1, 2, conditions={"text": Segment(rewards=ones(4))})])
    with refused("'_packed_cu_seqlens' is absent", "tokens", 0):
        concat([Segment(tokens=ones(3), rewards=ones(2))])


def test_references_are_leaves_per_row_or_packed():
    first = segment(1, 2, tokens=TensorRef.of("abc"), rewards=TensorRef.of("xy", width=5))
    merged = merges([first, segment(1, tokens=TensorRef.of("d"), rewards=TensorRef.of("z", width=9))])
    selected = select(merged, [2, 1])
    assert (selected.tokens.spans, selected.rewards.spans) == (["d", "b", "c"], ["z", "y"])
    with refused("has 4 rows", "rewards", 0):
        concat([segment(1, 2, rewards=TensorRef.of("wxyz"))])


@dataclass
class Response(Base):
    tracks: dict | list = kind("CONCAT")

    @property
    def batch_size(self):
        tracks = self.tracks.values() if isinstance(self.tracks, dict) else self.tracks
        return min(len(track.rewards) for track in tracks)


@pytest.mark.parametrize("hold", [list, lambda tracks: dict(zip(("prompt", "image"), tracks, strict=True))])
def test_tracks_and_parts_differ_in_row_count(hold):
    merged = merges([Response(hold([segment(n), segment(n, n + 1)])) for n in (1, 3)])
    assert plain(merged) == plain(Response(hold([segment(1, 3, calls=2), segment(1, 2, 3, 4, calls=2)])))


def test_a_list_that_batch_size_counts_is_per_row():
    @dataclass
    class Items(Base):
        items: list = kind("CONCAT")

        @property
        def batch_size(self):
            return len(self.items)

    shards = [Items([segment(1), segment(2)]), Items([segment(3), segment(4)])]
    assert [item.rewards.item() for item in merges(shards).items] == [1, 2, 3, 4]


@dataclass
class Indexed(Base):
    ids: Annotated[list, RowIds()] = kind("CONCAT")
    positions: list = kind("CONCAT")
    calls: int = kind("SUM", 0)

    @property
    def batch_size(self):
        return len(self.positions)

    @classmethod
    def of(cls, ids, calls):
        return cls(list(ids), list(range(len(ids))), calls)

    @classmethod
    def concat(cls, items):
        merged = concat(items)
        return cls.of(merged.ids, merged.calls)

    def select(self, indices):
        return self.of([self.ids[index] for index in indices], self.calls)


def test_an_overridden_batch_size_concat_and_select_are_used():
    merged = merges([Indexed.of("a", 4), Indexed.of("bc", 6)])
    assert merged == Indexed.of("abc", 10)
    assert split(merged, [1, 2]) == [Indexed.of("a", 10), Indexed.of("bc", 0)]
    assert select(merged, [2, 2]) == Indexed.of(["c", "c#1"], 10)
    with refused("the batch has 2", "ids", 0):
        concat([Indexed(["a"], [0, 1])])


@dataclass
class Experience:
    sequences: torch.Tensor = field(default=None, metadata={"tensor_role": "step"})
    values: torch.Tensor = field(default=None, metadata={"tensor_role": "step"})
    rewards: torch.Tensor = field(default=None, metadata={"tensor_role": "episode"})
    index: list[int] = None
    prompts: list[str] = field(default_factory=list)
    images: list = field(default_factory=list)
    info: dict = field(default_factory=dict)


def experience(*rows, **fields):
    scores = tensor([float(sum(row)) for row in rows])
    return Experience(
        **{
            "sequences": tensor(rows),
            "rewards": scores,
            "prompts": ["p"] * len(rows),
            "info": {"score": scores},
            **fields,
        }
    )


def test_step_tensors_are_right_padded():
    shards = [experience([1]), Experience(), experience([2, 3], [4, 5])]
    assert plain(check(merges(shards))) == plain(experience([1, 0], [2, 3], [4, 5]))
    assert concat(shards, fields={"sequences": Padded(1, 99)}).sequences[0].tolist() == [1, 99]
    rejects([experience([1]), experience([2], info={})], "absent", "info.score", 1)
    rejects([experience([1], images=["a.png"]), experience([2])], "absent", "images", 1)


def pixels(*rows):
    """Each row lists its images, by patch count."""
    sizes = [size for row in rows for size in row]
    return {
        "input_ids": tensor([[len(row)] for row in rows]),
        "pixel_values": tensor([[float(size)] for size in sizes for _ in range(size)]).reshape(-1, 1),
        "image_grid_thw": tensor([[1, 2, size // 2] for size in sizes], dtype=torch.int64).reshape(-1, 3),
        "num_images": [len(row) for row in rows],
    }


@pytest.mark.parametrize("container", [dict, BatchFeature, BatchEncoding])
def test_pixels_packed_by_patch_follow_their_rows(container):
    merged = merges([container(pixels([4, 2], [])), container(pixels([])), container(pixels([6]))])
    assert plain(merged) == plain(container(pixels([4, 2], [], [], [6])))
    assert plain(select(merged, [3, 1, 0, 3])) == plain(container(pixels([6], [], [4, 2], [6])))
    with refused("add up to 4", "pixel_values"):
        check(container(pixels([4]) | {"pixel_values": ones(6, 1)}))


def test_a_tokenizer_output_keeps_its_encodings():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    texts = ["one two", "three", "four five six"]
    selected = select(concat([tokenizer(texts[:1]), tokenizer(texts[1:])]), [2, 0])
    expected = tokenizer([texts[2], texts[0]])
    assert plain(selected) == plain(expected)
    assert [selected.tokens(row) for row in (0, 1)] == [expected.tokens(row) for row in (0, 1)]


def test_a_text_only_shard_is_filled_with_no_pixels():
    fields = {"pixel_values": Fill(None), "image_grid_thw": Fill(None), "num_images": Fill(0)}
    for text in ({"input_ids": tensor([[0]]), "num_images": [0]}, {"input_ids": tensor([[0]])}):
        assert plain(merges([text, pixels([4])], fields=fields)) == plain(pixels([], [4]))


def test_rows_of_pixels_collate_by_patch():
    rows = [
        pixels(row) | {"input_ids": tensor([len(row)]), "num_images": len(row)} for row in ([4], [], [2, 2])
    ]
    assert plain(collate(rows)) == plain(pixels([4], [], [2, 2]))
    with refused("lengths function failed", "pixel_values"):
        check(pixels([4]) | {"image_grid_thw": tensor([[2, 2]])})


def test_model_outputs():
    @dataclass
    class Marked(ModelOutput):
        ids: Annotated[list[str], RowIds()] = None
        stops: Annotated[list[int], Shared()] = None

    @checked
    def forward(mask: torch.LongTensor) -> BaseModelOutput:
        return BaseModelOutput(last_hidden_state=ones(2, 3).bfloat16(), hidden_states=(ones(2, 3),) * 7)

    assert len(forward(ones(2, device="meta").long()).hidden_states) == 7
    assert merges([Marked(["a"], [0]), Marked(["b"], [0])]) == Marked(["a", "b"], [0])
    rejects([Marked(["a"], [0]), Marked(["b"], [1])], "0 != 1", "stops[0]", 1)


@dataclass
class RTensor:
    """AReaL's reference: it can be fetched, but not joined or cut."""

    shard: str
    data: torch.Tensor
    shape = property(lambda self: self.data.shape)
    dtype = property(lambda self: self.data.dtype)

    def to_local(self):
        raise AssertionError("a lazy reference was fetched")


def test_a_reference_that_can_only_be_fetched():
    class Trajectory(TypedDict):
        input_ids: Float[torch.Tensor, "b t"]

    batch = {"input_ids": RTensor("node 0", ones(2, 3, device="meta")), "rewards": ones(2)}
    check(batch, Trajectory)
    with refused("has 3 rows", "rewards"):
        check(batch | {"rewards": ones(3)})
    for call in (lambda: select(batch, [0]), lambda: concat([batch, batch])):
        with refused("fetch it first", "input_ids"):
            call()
