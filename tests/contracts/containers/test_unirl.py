"""UniRL's own batches, and each operation beside its own."""

import dataclasses
from collections.abc import Mapping

import pytest
import torch
from rollouts import plain, refused
from torch import ones, tensor
from unirl.distributed.tensor.batch import Batch, concat_field, mean_field, sum_field
from unirl.distributed.tensor.ref import TensorRef, map_tree
from unirl.models.bagel.conditions import BagelDiffusionConditions
from unirl.models.qwen_vl.conditions import QwenVLARConditions
from unirl.types.conditions import TextEmbedCondition, TextTokenCondition
from unirl.types.media import MediaRef, MediaRefs
from unirl.types.media_preview import MediaPreview
from unirl.types.primitives import Audio, Audios, Image, Images, Texts, Video, Videos
from unirl.types.reward import RewardResponse
from unirl.types.sample import Part, Sample
from unirl.types.sampling import ARSamplingParams, DiffusionSamplingParams
from unirl.types.segments import LatentSegment, TextSegment

from batchpact.contracts import check, check_shards, concat, describe, pad_to_multiple, select, split
from batchpact.contracts.replay import PrioritizedBuffer


class Handle:
    """UniRL's protocol for a tensor that lives elsewhere."""

    def __init__(self, held):
        self.held, self.shape, self.dtype, self.device = held, held.shape, held.dtype, held.device

    def local(self):
        return self.held


def contents(value):
    """`plain`, with the hidden offsets and what references point to."""
    if isinstance(value, TensorRef):
        return "reference", value.shape[0], plain(value.materialize())
    if isinstance(value, Batch):
        fields = {field.name: contents(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return type(value), fields, plain(value.cu_seqlens)
    if isinstance(value, Mapping):
        return {key: contents(item) for key, item in value.items()}
    return list(map(contents, value)) if isinstance(value, list) else plain(value)


def numbered(row, *shape):
    return torch.arange(torch.Size(shape).numel()).view(shape) + 100.0 * row


def stacked(rows, *shape):
    return torch.stack([numbered(row, *shape) for row in rows])


def tokens(rows):
    return TextSegment.pack(
        tokens=[numbered(row, row % 3).long() for row in rows],
        log_probs=[numbered(row, row % 3) for row in rows],
        status=tensor(rows),
    )


def prompt(rows):
    ids = stacked(rows, 2 + rows[0]).long()
    return TextTokenCondition(input_ids=ids, attention_mask=torch.ones_like(ids))


def images(rows):
    return Images.from_list([Image(numbered(row, 3, 1 + row % 2, 2)) for row in rows])


def vision(rows):
    return QwenVLARConditions(
        prompt=prompt(rows),
        pixel_values=[numbered(row, 4, 2) if row % 2 else None for row in rows],
        image_grid_thw=[tensor([[1, 2, 2]]) if row % 2 else None for row in rows],
    )


def part(rows, **fields):
    return Part(**{"sample_ids": [f"p{row // 2}/{row % 2}" for row in rows], **fields})


def text_part(rows):
    return part(
        rows,
        segment=tokens(rows),
        primitives={"text": Texts([f"answer {row}" for row in rows])},
        conditions={"prompt": prompt(rows)},
        rewards=stacked(rows),
        component_rewards={"format": stacked(rows)},
        metadata=[{"row": row} for row in rows],
        sampling_params=ARSamplingParams(),
        output_version=3,
    )


def latents(rows):
    return LatentSegment(
        latents=stacked(rows, 2, 2), sde_logp=stacked(rows, 2), sigmas=ones(4), sde_indices=tensor([0, 1])
    )


def diffusion_part(rows):
    return part(
        rows,
        segment=latents(rows),
        primitives={
            "image": images(rows),
            "video": Videos.from_list([Video(numbered(row, 1 + row, 3, 2, 2)) for row in rows]),
            "audio": Audios.from_list([Audio(numbered(row, 2 + row)) for row in rows]),
            "media": MediaRefs([[MediaRef("image", "prompt", f"{row}.png")] * (row % 2) for row in rows]),
        },
        primitive_metadata={"audio": {"sample_rate": 16_000}},
        conditions={
            "text": TextEmbedCondition(embeds=stacked(rows, 2 + rows[0], 2), pooled=stacked(rows, 2))
        },
        sampling_params=DiffusionSamplingParams(sigmas=ones(4)),
    )


def sample(rows):
    """Each row is a prompt with two answers."""
    root = Part.input(
        [f"p{row}" for row in rows], primitives={"text": Texts(list(map(str, rows))), "image": images(rows)}
    )
    answers = [2 * row + branch for row in rows for branch in (0, 1)]
    request = Sample.request(root).fork(2, sampling_params=ARSamplingParams())
    answered = request.parts[1].fill(segment=tokens(answers), conditions=vision(answers).to_dict())
    return Sample([root, answered], reward_compute_s=float(rows[0]))


def dehydrated(build):
    def refer(value):
        return TensorRef.from_handles([Handle(value)]) if isinstance(value, torch.Tensor) else value

    return lambda rows: map_tree(build(rows), refer)


BUILDERS = {
    "tokens": tokens,
    "latents": latents,
    "images": images,
    "prompt": prompt,
    "vision": vision,
    "text part": text_part,
    "diffusion part": diffusion_part,
    "vision part": lambda rows: part(rows, conditions=vision(rows).to_dict()),
    "shell": lambda rows: part(rows, sampling_params=ARSamplingParams()),
    "bagel": lambda rows: BagelDiffusionConditions(
        prompts=list(map(str, rows)), image_shapes=[(2, 2)] * len(rows)
    ),
    "rewards": lambda rows: RewardResponse(
        rows, {"format": rows}, [True] * len(rows), [None] * len(rows), rows[0]
    ),
    "preview": lambda rows: part(rows, media_preview=MediaPreview(images=rows, prompts=list(map(str, rows)))),
    "sample": sample,
    "references to text": dehydrated(text_part),
    "references to images": dehydrated(diffusion_part),
    "references in a sample": dehydrated(sample),
}


@pytest.fixture(params=BUILDERS)
def shards(request):
    return [BUILDERS[request.param](rows) for rows in ([0, 1], [2], [3, 4, 5])]


@pytest.fixture
def batch(shards):
    return type(shards[0]).concat(shards)


def test_concat_gives_what_its_own_does(shards, batch):
    check_shards(shards)
    check_shards([describe(shard) for shard in shards])
    assert contents(concat(shards)) == contents(batch)


@pytest.mark.parametrize("rows", [[4, 0, 5], [3], [5, 4, 3, 2, 1, 0]], ids=str)
def test_select_gives_what_its_own_does(batch, rows):
    assert contents(select(batch, rows)) == contents(batch.select(tensor(rows)))


def test_slices_and_parts_are_its_own_slices_and_chunks(batch):
    assert contents(select(batch, slice(1, 4))) == contents(batch.slice(1, 4))
    for copy in (True, False):
        assert contents(split(batch, 3, copy=copy)) == contents(batch.chunk(3))


def test_no_rows_join_as_nothing(batch):
    nothing, whole = split(batch, [0, 6])
    assert nothing.batch_size == 0
    assert contents(concat([nothing, whole, nothing])) == contents(batch)


def test_repeated_rows_are_its_own(batch):
    assert contents(pad_to_multiple(batch, 4)[0]) == contents(batch.select(torch.arange(8) % 6))
    if not isinstance(batch, Sample):
        assert contents(select(batch, torch.arange(12) // 2)) == contents(batch.repeat_interleave(2))


@pytest.mark.parametrize(
    "name", ["tokens", "latents", "images", "text part", "diffusion part", "vision part"]
)
def test_a_buffer_gives_back_its_own_selection(name):
    buffer, batch = PrioritizedBuffer(8), BUILDERS[name]([0, 1, 2, 3])
    buffer.add(batch)
    drawn, draw = buffer.sample(5)
    assert contents(drawn) == contents(batch.select(draw.indices))


def test_packed_references_are_cut_by_run_and_never_fetched():
    huge = torch.empty(3 << 40, device="meta")
    batch = Images(TensorRef.from_handles([Handle(huge)]), ones(3, 3))
    batch._packed_cu_seqlens = torch.arange(4) << 40
    spans = select(batch, [2, 0]).packed_pixels.spans
    assert [(span.start >> 40, span.stop >> 40) for span in spans] == [(2, 3), (0, 1)]


def test_the_faults_that_its_own_concat_lets_through():
    def differ(path, match, **changes):
        shards = [text_part([0, 1]), dataclasses.replace(text_part([2]), **changes)]
        assert Part.concat(shards).batch_size == 3
        with refused(match, path, 1):
            concat(shards)

    differ("output_version", "3 != 4", output_version=4)
    differ("sampling_params.temperature", "0.7 != 1.0", sampling_params=ARSamplingParams(temperature=1.0))
    differ("rewards", "absent", rewards=None)
    differ("rewards", "dtype", rewards=ones(1).double())
    differ("component_rewards", "absent", component_rewards=None)
    differ(
        "segment.log_probs", "absent", segment=TextSegment.pack(tokens=[ones(2).long()], status=tensor([2]))
    )


def test_a_sample_with_more_parts_is_not_cut_short():
    shards = [Sample(sample([0]).parts[:1]), sample([1])]
    assert len(Sample.concat(shards).parts) == 1
    with refused("absent", "parts[1]", 0):
        concat(shards)


def test_a_field_with_twice_the_rows_is_not_left_unmoved():
    guided = part([0, 1], advantages=torch.arange(4.0))
    assert len(guided.select(tensor([1])).advantages) == 4
    with refused("unfuse", "advantages"):
        select(guided, [1])


def test_a_mean_is_weighted_by_rows_and_a_sum_is_counted_once():
    @dataclasses.dataclass
    class Totals(Batch):
        rows: list = concat_field()  # noqa: RUF009
        loss: float = mean_field()
        calls: int = sum_field()

    shards = [Totals([0], 4.0, 1), Totals([1, 2, 3], 0.0, 1)]
    ours, theirs = concat(shards), Totals.concat(shards)
    assert (ours.loss, theirs.loss) == (1.0, 2.0)
    assert (concat(split(ours, 2)).calls, Totals.concat(theirs.chunk(2)).calls) == (2, 4)


def test_check_holds_a_part_to_an_annotation_that_its_vision_models_break():
    with refused("list is not Condition", "conditions.pixel_values"):
        check(BUILDERS["vision part"]([0, 1]))
    for name in ("text part", "diffusion part", "references to text", "references to images", "vision"):
        check(BUILDERS[name]([0, 1]))


def test_its_own_refusal_becomes_a_contract_error():
    shards = [part([row], advantages=ones(1, 1 + row)) for row in (0, 1)]
    with refused("(?s)Part.concat failed.*RuntimeError: Sizes", ""):
        concat(shards)
