"""Where a rule may stand, what it may name, and what it refuses to apply to."""

import dataclasses
import gc
import math
import pickle
import weakref
from typing import Annotated, NamedTuple, TypedDict

import numpy as np
import pytest
import torch
from beartype.vale import Is
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from batchpact.contracts import (
    Close,
    ContractError,
    Fill,
    Finite,
    Groups,
    Holds,
    Mask,
    Offsets,
    Packed,
    Padded,
    Positions,
    Rows,
    Shared,
    Within,
    check,
    check_shards,
    checked,
    collate,
    concat,
    ragged,
    split,
)
from batchpact.contracts.batch.rules import Rules
from batchpact.contracts.batch.tree import parse_one

NAN = math.nan


def refusal(call, *arguments, **options):
    with pytest.raises(ContractError) as caught:
        call(*arguments, **options)
    return str(caught.value)


@pytest.fixture(params=[check, lambda batch, **k: check_shards([batch], **k)], ids=["check", "operation"])
def judge(request):
    return request.param


@pytest.mark.parametrize(
    "make",
    [
        Within,
        lambda: Within(2, 1),
        lambda: Within(NAN),
        lambda: Within("1 +"),
        lambda: Within(torch.ones(2)),
        lambda: Finite(where=torch.ones(2)),
        lambda: Mask("top"),
        lambda: Mask(nonempty=True),
        lambda: Close("x", atol=-1),
        lambda: Close(None, atol=1),
        lambda: Groups(0),
        lambda: Groups(2.0),
        lambda: Holds("x", "y"),
        lambda: Holds(len, ""),
        lambda: Finite() & Within(0, 1),
        lambda: Is[lambda value: True] | Finite(),
        lambda: ~Finite(),
    ],
)
def test_a_senseless_rule_is_refused_where_it_is_written(make):
    with pytest.raises((TypeError, ValueError), match=r"Within|Finite|Mask|Close|Groups|Holds"):
        make()


def test_rules_are_values():
    rule = Within(np.int64(0), "v-1", where="mask")
    assert pickle.loads(pickle.dumps(rule)) == rule == Within(0, "v-1", where="mask") != Within(0, "v")
    with pytest.raises(AttributeError):
        rule.low = 1


def test_a_bound_may_use_arguments_and_axes():
    @checked
    def train(
        versions: Annotated[Int[Tensor, " b"], Within("{step}-2", "{step}")],
        labels: Annotated[Int[Tensor, " b"], Within(0, "vocab-1")],
        logits: Float[Tensor, "b vocab"],
        step: int,
    ): ...

    logits, labels = torch.zeros(2, 5), torch.tensor([0, 4])
    train(torch.tensor([8, 10]), labels, logits, step=10)
    assert "row 0 is 8, but must be from {step}-2 = 9 to {step} = 11" in refusal(
        train, torch.tensor([8, 10]), labels, logits, 11
    )
    assert "row 1 is 5, but must be from 0 to vocab-1 = 4" in refusal(
        train, labels * 0, labels + 1, logits, 0
    )


def test_a_bound_in_a_batch_may_use_its_fields_axes_and_row_count(judge):
    fields = {
        "logits": Float[Tensor, "b vocab"],
        "labels": Within("{first}", "vocab-1"),
        "partner": [Rows("n"), Within(0, "n-1")],
    }
    batch = {"logits": torch.zeros(2, 5), "labels": [1, 4], "partner": [1, 0], "first": 1}
    judge(batch, fields=fields)
    assert "labels: row 0 is 0" in refusal(judge, batch | {"labels": [0, 4]}, fields=fields)
    assert "labels: row 1 is 5" in refusal(judge, batch | {"labels": [1, 5]}, fields=fields)
    assert "partner: row 0 is 2" in refusal(judge, batch | {"partner": [2, 0]}, fields=fields)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (Finite(where="maks"), "names 'maks', but there is no such field"),
        (Finite(where="nothing"), "needs nothing, which is None"),
        (Close("names", atol=1), "cannot apply to 'a'"),
        (Close("short", atol=1), r"cannot line f32[2,3] up with short"),
        (Mask(within="short"), "up with short"),
        (Within(0, "vocab"), "uses vocab, which no axis here is named"),
        (Within(0, "{limit}"), "names 'limit', but there is no such field"),
        (Within(0, "{nothing}"), "is None, which is not a number"),
        (Within(0, "{short}"), "which is not a number"),
        (Holds(lambda value, batch: value.sum(1), "x"), "gave no verdict"),
        (Holds(lambda value, batch: None, "x"), "gave no verdict"),
        (Holds(lambda value, batch: value[0] == 0, "x"), "gave 3 verdicts for 2 rows"),
        (Holds(lambda value, batch: batch["gone"], "x"), "the test of 'x' failed"),
    ],
)
def test_a_rule_that_cannot_apply_is_an_error(judge, rule, words):
    batch = {"x": torch.zeros(2, 3), "short": torch.ones(2, 2), "nothing": None, "names": ["a", "b"]}
    assert words in refusal(judge, batch, fields={"x": rule})


@pytest.mark.parametrize(
    "value",
    [
        ["1.5"],
        "text",
        np.array(["1"]),
        [{"a": "1"}],
        torch.ones(2, dtype=torch.complex64),
        [1j],
        torch.ones(2, device="meta"),
        torch.ones(2).to_sparse(),
        np.ma.array([1.0], mask=[True]),
        [10**400],
    ],
)
def test_what_is_not_real_numbers_is_refused(value):
    assert "Finite() cannot apply to" in refusal(check, value, Annotated[object, Finite()])


def test_a_list_that_holds_itself_is_refused():
    cycle = [1.0]
    cycle.append(cycle)
    assert "levels deep" in refusal(check, cycle, Annotated[object, Finite()])


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (NAN, "is nan"),
        (np.float32("inf"), "is inf"),
        (torch.tensor(NAN), "is nan"),
        ([1.0, None], "row 1 is None"),
        ((1, NAN), "row 1 is nan"),
        ([torch.tensor(1.0, requires_grad=True), torch.tensor(NAN)], "row 1 is nan"),
        ([[1], None, [2, NAN]], "row 2, position 1 is nan"),
        ([torch.ones(2, 2), torch.tensor([[1, 1, NAN]])], "row 1, position 2 is nan"),
        (np.array([[1, 1], [1, NAN]], dtype=">f4"), "row 1, position 1 is nan"),
        (np.broadcast_to(np.array([1, NAN], dtype=np.longdouble), (2, 2)), "row 0, position 1 is nan"),
        (torch.tensor([[[1, 1], [NAN, 1]]]), "row 0, position (1, 0) is nan"),
        ({"kl": 1.0, "more": {"entropy": NAN}}, "more.entropy: is nan"),
    ],
)
def test_values_of_every_form(value, words):
    assert refusal(check, value, Annotated[object, Finite()]).startswith(words)


def test_bounds_are_exact():
    check(torch.tensor([2**53 + 1]), Annotated[Tensor, Within(low=2**53 + 1)])
    assert "must be at most" in refusal(check, [2**53 + 1], Annotated[list, Within(high=2**53)])
    assert "is 1.0000001," in refusal(check, torch.tensor([1 + 1e-7]), Annotated[Tensor, Within(0, 1)])
    # What was clamped to a bound keeps it, though 0.2 is a little more in bfloat16.
    check(torch.ones(1, dtype=torch.bfloat16).clamp(max=0.2), Annotated[Tensor, Within(high=0.2)])


def test_holds_gives_one_verdict_or_one_for_each_row(judge):
    batch = {"advantages": torch.tensor([1.0, -1.0], requires_grad=True), "reward": torch.tensor([1.0, 1.0])}
    centred = Holds(lambda value, batch: not (value * 2).requires_grad and value.sum() == 0, "they sum to 0")
    judge(batch, fields={"advantages": centred})
    assert "reward: breaks the rule: they sum to 0" in refusal(judge, batch, fields={"reward": centred})
    signed = Holds(lambda value, batch: value.sign() == batch["reward"].sign(), "it has its reward's sign")
    assert "row 1 breaks the rule: it has" in refusal(judge, batch, fields={"advantages": [centred, signed]})
    texts = Holds(lambda value, batch: [bool(text) for text in value], "it is not empty")
    assert "row 1 breaks" in refusal(judge, {"text": ["a", ""]}, fields={"text": texts})


def test_a_rule_keeps_no_batch_alive(judge):
    batch = {"x": torch.tensor([1.0, NAN]), "y": torch.ones(2)}
    alive = weakref.ref(batch["x"])
    gc.disable()
    try:
        judge(batch, fields={"y": Finite(), "x": Holds(lambda value, batch: True, "always")})
        del batch
        assert alive() is None
    finally:
        gc.enable()


def test_a_test_that_refers_to_its_owner_does_not_keep_it_alive():
    class Trainer:
        def __init__(self):
            self.rules = Rules(fields={"x": Holds(lambda value, batch: bool(self), "always")})

    trainer = Trainer()
    parse_one({"x": torch.ones(2)}, trainer.rules)
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None


def test_a_mask_spreads_over_the_axes_that_it_lacks(judge):
    logits = torch.zeros(2, 3, 4)
    logits[1, 2, 3] = NAN
    batch = {"logits": logits, "mask": torch.tensor([[1, 1, 1], [1, 1, 0]]), "valid": [True, False]}
    judge(batch, fields={"logits": [Finite(where="mask"), Within(0, 1, where="valid")]})
    assert "row 1, position (2, 3)" in refusal(
        judge, batch | {"valid": [0, 1]}, fields={"logits": Finite(where="valid")}
    )


def test_a_sibling_that_is_absent_has_its_fill(judge):
    fields = {"x": Finite(where="mask"), "mask": Fill(0)}
    judge({"x": torch.tensor([NAN]), "mask": None}, fields=fields)
    judge({"x": torch.tensor([NAN])}, fields=fields)
    assert "is nan" in refusal(
        judge, {"x": torch.tensor([NAN]), "mask": None}, fields=fields | {"mask": Fill(1)}
    )


@pytest.mark.parametrize("shape", ["3 b t", "b 3 t"])
def test_positions_with_sections(judge, shape):
    mask = torch.tensor([[0, 1, 1], [1, 1, 1], [1, 1, 0]])  # as many rows and tokens as sections
    positions = torch.stack([mask.cumsum(1) - 1] * 3, shape.split().index("3"))
    hint = Annotated[Int[Tensor, shape], Positions("mask"), Within(0, 2, where="mask")]

    @checked
    def forward(positions: hint, mask: Int[Tensor, "b t"]): ...

    def in_a_batch(positions, mask):
        judge({"positions": positions, "mask": mask}, fields={"positions": hint, "mask": Int[Tensor, "b t"]})

    for call in (forward, in_a_batch):
        call(positions, mask)
        wrong = positions.clone()
        wrong.movedim(shape.split().index("b"), 0)[1, 2, 0] = 1
        assert "row 1, position (2, 0) is 1, but must be 0" in refusal(call, wrong, mask)


def test_packed_positions_among_arguments():
    @checked
    def packed(positions: Annotated[Tensor, Packed("cu_seqlens"), Positions("cu_seqlens")], cu_seqlens): ...

    @checked
    def flattened(
        positions: Annotated[Tensor, Positions("cu_seqlens")], cu_seqlens: Annotated[Tensor, Offsets()]
    ): ...

    offsets, good, bad = torch.tensor([0, 2, 5]), torch.tensor([0, 1, 0, 1, 2]), torch.arange(5)
    for call, shape in ((packed, -1), (flattened, -1), (flattened, (1, -1))):
        call(good.view(shape), offsets)
        assert "row 1, position" in refusal(call, bad.view(shape), offsets)
        assert "add up to 4" in refusal(call, good.view(shape), torch.tensor([0, 2, 4]))
    undeclared = {"positions": Positions("cuts"), "cuts": Shared()}
    assert "mark it Offsets()" in refusal(check, {"positions": good, "cuts": offsets}, fields=undeclared)


def test_ragged_rows_must_be_as_long_as_their_mask_s():
    values, mask = (ragged.pack([torch.ones(2), torch.ones(n)], dim=1) for n in (3, 4))
    words = refusal(check, {"x": values, "mask": mask}, fields={"x": Finite(where="mask")})
    assert "row 1 has 3 tokens, but 4 in its mask" in words


def test_an_unsound_jagged_tensor_is_not_judged():
    value = torch.nested.nested_tensor_from_jagged(torch.ones(3), torch.tensor([0, 2, 9]))
    assert "the lengths sum to 9" in refusal(check, value, Annotated[Tensor, Finite()])


def test_concat_judges_the_padding_and_the_fills_that_it_adds():
    masks = [{"mask": torch.tensor([[0, 1]])}, {"mask": torch.tensor([[1, 1, 1]])}]
    concat(masks, fields={"mask": [Padded(1, side="left"), Mask("left")]})
    words = refusal(concat, masks, fields={"mask": [Padded(1), Mask("left")]})
    assert "row 0, position 2 is 0, after a 1" in words
    assert "once padded and filled" in words
    shards = [{"x": [1], "y": [1.0]}, {"x": [2]}]
    assert "y: row 1 is nan" in refusal(concat, shards, fields={"y": [Fill(NAN), Finite()]})


def test_one_sample_is_one_sequence():
    @dataclasses.dataclass
    class Sample:
        prompt: str
        mask: Annotated[Tensor, Mask("right")]
        log_probs: Annotated[Tensor, Close("old", atol=0.3)]
        old: Tensor

    check(Sample("p", torch.tensor([1, 1, 0]), torch.tensor([0.0, 0.5]), torch.zeros(2)))
    assert "mask: position 2 is 1" in refusal(check, Sample("p", torch.tensor([1, 0, 1]), *torch.zeros(2, 2)))


def test_a_result_may_name_an_argument_and_a_field_inside_one():
    @checked
    def log_probs(batch: dict, noise: float) -> Annotated[Tensor, Close("batch.old", atol=0.1)]:
        return batch["old"] + noise

    log_probs({"old": torch.zeros(2, 3)}, 0.05)
    assert "return: row 0" in refusal(log_probs, {"old": torch.zeros(2, 3)}, 0.5)


class Stats(NamedTuple):
    kl: Annotated[float, Within(0, "{limit}")]


class Nested(TypedDict):
    mask: Shaped[Tensor, " b"]
    limit: float
    rewards: dict[str, Annotated[Tensor, Finite(where="mask")]]
    scores: list[Annotated[float, Within(0, 1)]]
    stats: Stats


@pytest.mark.parametrize("call", [lambda b: check(b, Nested), lambda b: split(b, 2, schema=Nested)])
def test_rules_inside_mappings_lists_and_records(call):
    rewards = {"math": torch.tensor([1.0, NAN])}
    batch = {
        "mask": torch.tensor([1, 0]),
        "limit": 1.0,
        "rewards": rewards,
        "scores": [0.0, 1.0],
        "stats": Stats(0.5),
    }
    call(batch)
    assert "rewards.math: row 1 is nan" in refusal(call, batch | {"mask": torch.ones(2)})
    assert "scores: row 1 is 2.0" in refusal(call, batch | {"scores": [0.0, 2.0]})
    assert "stats.kl: is 1.5" in refusal(call, batch | {"stats": Stats(1.5)})


def test_a_rule_on_one_item_of_a_tuple_is_obeyed_or_refused():
    hint = tuple[Annotated[Tensor, Finite()], Tensor]
    pair = torch.tensor([NAN]), torch.ones(1)
    assert "[0]: row 0 is nan" in refusal(check, pair, hint)
    assert "stands on the items" in refusal(concat, [{"pair": pair}], fields={"pair": hint})


class Scored(TypedDict):
    score: Annotated[Tensor, Finite(), Within(0, 1)]


def test_a_rule_in_fields_replaces_only_its_own_sort():
    for call in (lambda b, **k: check(b, Scored, **k), lambda b, **k: concat([b], schema=Scored, **k)):
        call({"score": torch.tensor([5.0])}, fields={"score": Within(low=0)})
        assert "must be finite" in refusal(
            call, {"score": torch.tensor([math.inf])}, fields={"*": Within(low=0)}
        )


def test_a_union_takes_the_option_whose_rules_hold():
    hint = Annotated[float, Within(0, 1)] | Annotated[float, Within(5, 6)] | None
    for value in (0.5, 5.5, None):
        check(value, hint)
    assert "is 3.0" in refusal(check, 3.0, hint)


def test_a_checked_class_and_a_configuration_are_held_to_their_rules():
    @checked
    @dataclasses.dataclass
    class Config:
        clip: Annotated[float, Within(0, 1)] = 0.2

    config = Config()
    assert "clip: is 2.0" in refusal(Config, 2.0)
    config.clip = NAN
    assert "config.clip: is nan" in refusal(concat, [{"config": config, "x": torch.ones(1)}])


def test_holds_that_gives_no_verdict_for_some_rows_is_refused(judge):
    nothing = Holds(lambda value, batch: [cell > 0 for cell in value if cell is None], "it is positive")
    assert "gave 0 verdicts for 2 rows" in refusal(judge, {"x": [1.0, -1.0]}, fields={"x": nothing})
    judge({"x": torch.zeros(0)}, fields={"x": nothing})


def test_close_to_a_field_of_its_own_name_means_the_enclosing_one(judge):
    batch = {"log_probs": torch.zeros(2, 3), "rollout": {"log_probs": torch.ones(2, 3)}}
    fields = {"rollout.log_probs": Close("log_probs", atol=0.1)}
    assert "rollout.log_probs: row 0" in refusal(judge, batch, fields=fields)
    # A glob may well match the field that the others are compared with.
    judge({"log_probs": torch.zeros(2, 3)}, fields={"*log_probs": Close("log_probs", atol=0)})


@pytest.mark.parametrize("form", [torch.tensor, list, lambda rows: ragged.pack([*torch.tensor(rows)], dim=1)])
def test_close_to_an_absent_field_is_close_to_its_fill(judge, form):
    fields = {"kl": Close("old_kl", atol=0.1), "old_kl": Fill(1)}
    judge({"kl": form([[1.0, 1.1], [1.0, 1.0]])}, fields=fields)
    words = "row 1, position 1 is 3.0, but 1 in old_kl"
    assert words in refusal(judge, {"kl": form([[1.0, 1.1], [1.0, 3.0]])}, fields=fields)


def test_the_lists_of_one_sample_are_its_tokens():
    @dataclasses.dataclass
    class Sample:
        reward: float
        mask: Annotated[list[int], Mask(nonempty="row")]
        log_probs: Annotated[list[float], Close("old", atol=0.3, where="mask")]
        old: list[float]

    check(Sample(1.0, [1, 0, 1], [0.5, 9.0, 0.0], [0.0] * 3))
    assert "mask: is all 0" in refusal(check, Sample(1.0, [0, 0], [0.0] * 2, [0.0] * 2))
    assert "log_probs: position 1 is 9.0" in refusal(check, Sample(1.0, [1, 1], [0.0, 9.0], [0.0] * 2))


def test_a_flat_mask_that_must_not_be_empty_is_one_row_unless_it_has_rows():
    mask, rule = torch.tensor([1, 0]), Mask(nonempty="row")
    check(mask, Annotated[Tensor, rule])
    assert "is all 0" in refusal(check, mask * 0, Annotated[Tensor, rule])
    assert "row 1 has no 1" in refusal(check, mask, Annotated[Tensor, Rows(), rule])
    assert "row 1 has no 1" in refusal(check, {"mask": mask}, fields={"mask": rule})


def test_close_says_how_to_declare_that_a_flat_argument_is_one_row():
    @checked
    def by_row(new: Annotated[Tensor, Close("old", atol=0.3)], old: Tensor): ...

    @checked
    def whole(new: Annotated[Tensor, Shared(), Close("old", atol=0.3)], old: Tensor): ...

    assert "mark it Shared()" in refusal(by_row, torch.tensor([0.0, 0.5]), torch.zeros(2))
    whole(torch.tensor([0.0, 0.5]), torch.zeros(2))


def test_a_rule_reaches_the_values_of_each_row_s_mapping(judge):
    fields = {"scores": list[dict[str, Annotated[float | None, Finite()]]]}
    judge({"scores": [{"math": 1.0}, {}, {"math": 0.0, "code": None}]}, fields=fields)
    with pytest.raises(ContractError, match=r"scores(: row 1, position 1|\[1\]\.b:) is nan"):
        judge({"scores": [{"math": 1.0}, {"a": 0, "b": NAN}]}, fields=fields)


def test_a_bound_may_name_the_batch_as_self(judge):
    @dataclasses.dataclass
    class Batch:
        tokens: Annotated[Tensor, Rows(), Within(0, "{self.last}")]
        extra: dict[str, Annotated[Tensor, Within(0, "{self.last}")]]
        last: int

    judge(Batch(torch.tensor([3]), {"a": torch.tensor([3])}, 3))
    assert "tokens: row 1 is 4" in refusal(judge, Batch(torch.tensor([3, 4]), {}, 3))


@pytest.mark.parametrize("name", ["self.buffer", "self.weight", "self.computed", "self.child.buffer"])
def test_a_rule_may_name_any_attribute_of_an_argument(name):
    class Head(torch.nn.Module):
        computed = property(lambda self: self.buffer)

        def __init__(self, child=None):
            super().__init__()
            self.register_buffer("buffer", torch.tensor([1, 0]))
            self.weight, self.child = torch.nn.Parameter(torch.tensor([1.0, 0.0])), child

        @checked
        def forward(self, x: Annotated[Tensor, Finite(where=name)]): ...

    Head(Head())(torch.tensor([0.0, NAN]))
    assert "row 0 is nan" in refusal(Head(Head()), torch.tensor([NAN, 0.0]))


def test_a_bound_may_be_beyond_any_float():
    check(torch.ones(2), Annotated[Tensor, Within(-(10**400), 10**400)])
    assert "row 0 is inf" in refusal(check, torch.tensor([math.inf]), Annotated[Tensor, Within(0, 10**400)])


def test_collate_keeps_the_rules_of_the_rows_class():
    class Row(NamedTuple):
        score: Annotated[float, Within(0, 1)]

    class Tested(NamedTuple):
        text: Annotated[str, Holds(lambda value, row: bool(value), "it is not empty")]

    assert collate([Row(0.5)]) == {"score": [0.5]}
    assert "score: row 1 is 5.0" in refusal(collate, [Row(0.5), Row(5.0)])
    collate([Row(5.0)], fields={"score": Within(low=0)})
    assert "is a test of one row" in refusal(collate, [Tested("a")])
