import dataclasses

import pytest
import torch
from unirl.types.conditions import TextEmbedCondition
from unirl.types.sample import Part, Sample
from unirl.types.sampling import ARSamplingParams
from unirl.types.segments import TextSegment
from watched import faults, quietly

from batchpact.contracts import concat, select, watch


def part(*ids, width=3, **fields):
    segment = TextSegment.pack(tokens=[torch.arange(2 + row) for row in range(len(ids))])
    conditions = {"text": TextEmbedCondition(embeds=torch.rand(len(ids), width, 2))}
    return Part(
        **{
            "sample_ids": list(ids),
            "segment": segment,
            "conditions": conditions,
            "rewards": torch.rand(len(ids)),
        }
        | fields
    )


def sample(root, **fields):
    return Sample(
        parts=[Part.input([root]), part(f"{root}/0", f"{root}/1", **fields)], reward_compute_s=len(root)
    )


def forked(branch, per_prompt):
    shell = Part.input(["a", "b"]).fork(
        branch, sampling_params=ARSamplingParams(samples_per_prompt=per_prompt)
    )
    return dataclasses.replace(shell, rewards=torch.tensor([torch.nan, 1.0] * branch))


def sampling(temperature):
    return {"sampling_params": ARSamplingParams(temperature=temperature)}


@pytest.mark.parametrize(
    ("action", "function", "path"),
    [
        (
            lambda: Part.concat([part("a", **sampling(1)), part("b", **sampling(2))]),
            "Batch.concat",
            "sampling_params.temperature",
        ),
        (
            lambda: Part.concat([part("a", output_version=1), part("b", output_version=2)]),
            "Batch.concat",
            "output_version",
        ),
        (lambda: Part.concat([part("a", "b"), part("c", rewards=None)]), "Batch.concat", "rewards"),
        (lambda: Part.concat([part("a", "b"), part("b")]), "Batch.concat", "sample_ids[0]"),
        (
            lambda: Part.concat([part(name, advantages=torch.ones(1)) for name in "aa"]),
            "Batch.concat",
            "sample_ids[0]",
        ),
        (lambda: part("a", "b", rewards=torch.ones(4)).select(torch.tensor([1])), "Batch.select", "rewards"),
        (lambda: part("a", "b", metadata=[{}]).slice(0, 1), "Batch.slice", "metadata"),
        (
            lambda: Sample.concat([sample("a"), sample("b", rewards=None)]),
            "Sample.concat",
            "parts[1].rewards",
        ),
        (lambda: Sample.concat([sample("a"), sample("a")]), "Sample.concat", "sample_ids[0]"),
        (lambda: forked(1, per_prompt=4).compute_advantages(), "Part.compute_advantages", "sample_ids"),
        (lambda: forked(3, per_prompt=2).compute_advantages(), "Part.compute_advantages", "sample_ids"),
    ],
)
def test_what_unirl_lets_through_is_named_once(action, function, path):
    with quietly() as watching:
        action()
    assert faults(watching) == [(function, path)]


def test_legal_oddities_are_silent():
    with watch(mode="raise") as watching:
        joined = Part.concat(
            [part("a", "b", advantages=torch.ones(2)), part("c", width=5, advantages=torch.ones(1))]
        )
        padding = dataclasses.replace(
            joined.select(torch.tensor([0, 0, 0])), advantages=torch.zeros(3), segment=None
        )
        padding.segment = joined.segment.select(torch.tensor([0, 0, 0]))
        assert Part.concat(Part.concat([joined, padding]).chunk(2)).sample_ids == list("abcaaa")
        trees = Sample.concat([sample("a"), sample("bb")])
        assert (
            trees.select(torch.tensor([1, 1])).parts[1].batch_size
            == trees.slice(0, 2).parts[1].batch_size
            == 4
        )
        assert select(concat([sample("a"), sample("b")]), [1]).parts[0].sample_ids == ["b"]
        for branch in (2, 6):
            forked(branch, per_prompt=2).compute_advantages()
        forked(1, per_prompt=2).compute_advantages(scope="global")
        part("a/0", "a/1").compute_advantages()
    assert all(count for name, count in watching.calls.items() if name.startswith("unirl"))
