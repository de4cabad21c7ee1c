"""GRPOTrainer trains for real, with faults planted as bugs arrive: through overrides and patched helpers."""

import gc
import re
import runpy
import shutil
import sys
import types
import weakref
from pathlib import Path

import pytest
import torch
import trl.trainer.grpo_trainer as grpo
from datasets import Dataset
from overlays import REPO
from trl import GRPOTrainer
from watched import faults, importable, line_of, quietly, report, run, torchrun, write

from batchpact.contracts import ContractError, ContractWarning, check, infer, watch
from batchpact.contracts.watching.patching import wrappers_of

pytestmark = pytest.mark.xdist_group("trl")

EXAMPLE = types.SimpleNamespace(**runpy.run_path(str(REPO / "examples/trl_grpo.py")))
GENERATE = "GRPOTrainer._generate_and_score_completions"
# Two micro-batches a generation, each used twice, so that old log-probs are kept.
OPTIONS = {"per_device_train_batch_size": 4, "steps_per_generation": 2, "num_iterations": 2, "max_steps": 5}


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """For so small a model, more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def build(tmp_path):
    return lambda cls=GRPOTrainer, parts=None, **options: EXAMPLE.build(
        cls, str(tmp_path), parts, **OPTIONS | options
    )


def spoiling(spoil, from_call=1):
    """A subclass that changes the generated batch in place, or returns fields to replace."""

    class Spoils(GRPOTrainer):
        generations = 0

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            self.generations += 1
            if self.generations >= from_call:
                batch = {key: value.clone() for key, value in batch.items()}
                batch.update(spoil(batch) or {})
            return batch

    return Spoils


def put(key, index, value):
    return lambda batch: batch[key].__setitem__(index, value)


def changed(key, change):
    return lambda batch: {key: change(batch[key])}


def pad_right(batch):
    row = int(batch["prompt_mask"].sum(1).argmin())
    for key in ("prompt_ids", "prompt_mask"):
        batch[key] = torch.nn.functional.pad(batch[key], (1, 0))
        batch[key][row] = batch[key][row].roll(-1)


def swap_prompts(batch):
    return {key: batch[key].roll(1, 0) for key in ("prompt_ids", "prompt_mask")}


def shift_left(mask):
    return torch.nn.functional.pad(mask[:, 1:], (0, 1))


SPOILED = {
    "short advantages": (changed("advantages", lambda a: a[:-1]), "advantages"),
    "wrongly shaped advantages": (changed("advantages", lambda a: a[:, None].expand(-1, 3)), "advantages"),
    "advantages of three axes": (changed("advantages", lambda a: a[:, None, None]), "advantages"),
    "rolled advantages": (changed("advantages", lambda a: a.roll(1)), "advantages"),
    "NaN advantage": (put("advantages", 2, torch.nan), "advantages"),
    "vanished key": (lambda batch: batch.__delitem__("old_per_token_logps"), "old_per_token_logps"),
    "vanished mask": (lambda batch: batch.__delitem__("prompt_mask"), "prompt_mask"),
    "NaN log-prob": (put("old_per_token_logps", (1, 0), torch.nan), "old_per_token_logps"),
    "positive log-probs": (changed("old_per_token_logps", torch.exp), "old_per_token_logps"),
    "mask rolled": (changed("completion_mask", lambda mask: mask.roll(1, 1)), "completion_mask"),
    "mask shifted left": (changed("completion_mask", shift_left), "completion_mask"),
    "empty mask": (changed("completion_mask", torch.zeros_like), "completion_mask"),
    "token outside the vocabulary": (put("completion_ids", (0, 0), len(EXAMPLE.WORDS)), "completion_ids"),
    "mixed padding sides": (pad_right, "prompt_mask"),
    "mixed prompts": (swap_prompts, "prompt_ids"),
}


@pytest.mark.parametrize("name", SPOILED)
def test_a_fault_of_an_override_is_stopped_at_the_generation_that_has_it(build, name):
    spoil, path = SPOILED[name]
    with watch(mode="raise") as watching, pytest.raises(ContractError):
        build(spoiling(spoil, from_call=2), per_device_train_batch_size=8, steps_per_generation=1).train()
    assert set(faults(watching)) == {(GENERATE, path)}
    assert watching.violations[0]["first_call"] == 2
    assert watching.violations[0]["origin"].startswith(__file__)


def forgets_a_field(shuffle):
    return lambda batch, *more: shuffle(batch, *more) | {"advantages": batch["advantages"]}


def loses_a_field(shuffle):
    return lambda batch: {key: value for key, value in shuffle(batch).items() if key != "old_per_token_logps"}


def repeats_a_chunk(split):
    return lambda batch, chunks: [split(batch, chunks)[0]] * chunks


@pytest.mark.parametrize(
    ("helper", "patch", "path", "problem"),
    [
        ("shuffle_sequence_dict", forgets_a_field, "advantages", "came apart from"),
        ("permute_sequence_dict", forgets_a_field, "advantages", "came apart from"),
        ("shuffle_sequence_dict", loses_a_field, "old_per_token_logps", "did not come out"),
        ("split_tensor_dict", repeats_a_chunk, "", "the result repeats rows 0, 1, 2, 3 of the input"),
    ],
)
def test_a_patched_helper_is_caught_each_time_under_one_entry(build, helper, patch, path, problem):
    with quietly() as watching, pytest.MonkeyPatch.context() as patching:
        trainer = build()
        patching.setattr(grpo, helper, patch(getattr(grpo, helper)))
        trainer.train()
    assert faults(watching) == [(helper, path)]
    assert (problem in watching.violations[0]["problem"], watching.violations[0]["count"]) == (True, 2)


def test_an_infinite_reward_is_seen_before_it_is_hidden(build):
    def reward(completions, **columns):
        return [float("inf"), *[1.0] * (len(completions) - 1)]

    with quietly() as watching:
        build(parts={"reward_funcs": reward}, max_steps=1).train()
    assert faults(watching) == [("GRPOTrainer._calculate_rewards", "rewards")]


def test_inputs_out_of_order_give_mixed_groups(build):
    with quietly() as watching:
        trainer = build(max_steps=1)
        generate = trainer._generate_and_score_completions
        trainer._generate_and_score_completions = lambda inputs: generate(inputs[1:] + inputs[:1])
        trainer.train()
    assert faults(watching) == [(GENERATE, "prompt_ids")]


def test_faults_after_the_generation_are_caught_at_the_loss(build):
    class Late(GRPOTrainer):
        def _prepare_inputs(self, batch):
            return super()._prepare_inputs(batch) | {"advantages": torch.ones(1)}

        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            logps, *rest = GRPOTrainer._get_per_token_logps_and_entropies(self, *args, **kwargs)
            return -logps if torch.is_grad_enabled() else logps, *rest

    with quietly() as watching:
        build(Late, max_steps=1).train()
    assert faults(watching) == [
        ("GRPOTrainer.compute_loss", "advantages"),
        ("GRPOTrainer._get_per_token_logps_and_entropies", "per_token_logps"),
    ]


@pytest.mark.parametrize("method", ["compute_loss", "_compute_loss"])
@pytest.mark.parametrize("name", ["NaN advantage", "rolled advantages"])
def test_a_fault_that_an_override_hands_to_super_is_caught(build, method, name):
    def override(self, model, inputs, **options):
        inputs.update(SPOILED[name][0](inputs) or {})
        return getattr(GRPOTrainer, method)(self, model, inputs, **options)

    with watch(mode="raise") as watching, pytest.raises(ContractError):
        build(type("Spoils", (GRPOTrainer,), {method: override})).train()
    assert faults(watching) == [(f"GRPOTrainer.{method}", "advantages")]
    assert watching.violations[0]["origin"] == line_of(
        Path(__file__), "return getattr(" + "GRPOTrainer, method)"
    )


def test_a_fault_is_not_reported_again_downstream(build):
    with quietly() as watching:
        build(spoiling(changed("old_per_token_logps", torch.exp))).train()
    assert faults(watching) == [(GENERATE, "old_per_token_logps")]


def none_at_times(completions, **columns):
    return [None if len(text) % 3 == 0 else float(len(text)) for text in completions]


TWO_REWARDS = {"reward_funcs": [EXAMPLE.likes_cats, none_at_times]}
AGGREGATIONS = [
    {"scale_rewards": "batch", "reward_weights": [1.0, -0.5]},
    {"scale_rewards": "none"},
    {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [2.0, 0.5]},
]


@pytest.mark.parametrize("options", AGGREGATIONS)
def test_rolled_advantages_are_caught_however_rewards_are_combined(build, options):
    with quietly() as watching:
        build(spoiling(SPOILED["rolled advantages"][0]), TWO_REWARDS, **options, max_steps=1).train()
    assert faults(watching) == [(GENERATE, "advantages")]


def reordered(batch):
    order = torch.arange(len(batch["advantages"])).roll(3)
    return {key: value[order] for key, value in batch.items() if value.ndim}


def per_token(batch):
    return {"advantages": batch["advantages"][:, None] * batch["completion_mask"]}


def penalised(batch):
    return {"advantages": batch["advantages"] - batch["completion_mask"].sum(1)}


def with_sampler_gaps(batch):
    return {
        "sampling_per_token_logps": batch["old_per_token_logps"].where(
            batch["completion_ids"] != 2, torch.nan
        )
    }


HEALTHY = {
    **{f"aggregation {n}": (GRPOTrainer, TWO_REWARDS, options) for n, options in enumerate(AGGREGATIONS)},
    "rewards of None": (GRPOTrainer, {"reward_funcs": none_at_times}, {}),
    "equal rewards": (GRPOTrainer, {"reward_funcs": lambda completions, **_: [1.0] * len(completions)}, {}),
    "truncated rows masked": (
        GRPOTrainer,
        None,
        {"mask_truncated_completions": True, "max_completion_length": 1},
    ),
    "one prompt in all groups": (
        GRPOTrainer,
        {"train_dataset": Dataset.from_dict({"prompt": ["a cat"] * 4})},
        {},
    ),
    "padded widths": (GRPOTrainer, None, {"pad_to_multiple_of": 6}),
    "evaluation": (
        GRPOTrainer,
        {"eval_dataset": Dataset.from_dict({"prompt": EXAMPLE.PROMPTS[:3]})},
        {
            "eval_strategy": "steps",
            "eval_steps": 1,
            "num_generations_eval": 2,
            "per_device_eval_batch_size": 4,
        },
    ),
    "rows reordered whole": (spoiling(reordered), None, {}),
    "advantages as a column": (spoiling(changed("advantages", lambda a: a[:, None])), None, {}),
    "advantages by token": (spoiling(per_token), None, {"steps_per_generation": 1}),
    "advantages of its own": (spoiling(penalised), None, {}),
    "NaN from the sampler": (spoiling(with_sampler_gaps), None, {}),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_legal_oddities_are_silent(build, name):
    cls, parts, options = HEALTHY[name]
    with watch(mode="raise") as watching:
        build(cls, parts, **{"max_steps": 2} | options).train()
    assert watching.calls[f"trl.trainer.grpo_trainer:{GENERATE}"] >= 1


def test_a_watched_run_trains_to_the_same_bits_and_lets_go_of_the_trainer(build, tmp_path):
    def weights():
        trainer = build()
        trainer.train()
        return weakref.ref(trainer), [each.detach().clone() for each in trainer.model.parameters()]

    _, alone = weights()
    with watch(mode="raise", out=tmp_path / "out"):
        trainer, watched = weights()
        gc.collect()
        assert trainer() is None
    assert all(map(torch.equal, alone, watched))
    assert not all(map(torch.equal, alone, EXAMPLE.tiny_model()["model"].parameters()))
    calls = {
        name.rpartition(":")[2]: n for name, n in report(tmp_path / "out")["calls"].items() if "trl" in name
    }
    assert calls == {
        GENERATE: 2,
        "GRPOTrainer._calculate_rewards": 2,
        "GRPOTrainer._get_per_token_logps_and_entropies": 7,
        "GRPOTrainer.compute_loss": 5,
        "GRPOTrainer._compute_loss": 5,
        "shuffle_sequence_dict": 2,
        "permute_sequence_dict": 4,
        "split_tensor_dict": 2,
    }


def test_the_second_half_of_a_run_passes_the_contract_of_the_first(build, tmp_path):
    batches = []
    build(
        spoiling(lambda batch: batches.append(dict(batch))),
        max_steps=8,
        num_iterations=1,
        steps_per_generation=1,
    ).train()
    source = infer(batches[:4])
    with importable(tmp_path) as load:
        schema = load(write(tmp_path / "learnt.py", source).stem).Batch
        for batch in batches[4:]:
            check(batch, schema)
    assert 'prompt_mask: Annotated[Int64[Tensor, "b t"], Mask(' in source


def test_pixels_cut_by_patch_move_silently():
    grid = torch.tensor([[1, 2, 2], [1, 2, 4], [1, 4, 2]])
    batch = {"prompt_ids": torch.arange(8).view(4, 2), "num_images": [1, 0, 2, 0], "image_grid_thw": grid}
    with watch(mode="raise") as watching:
        rows = grpo.split_pixel_values_by_grid(batch | {"pixel_values": torch.rand(20, 3)})
        grpo.split_tensor_dict(grpo.shuffle_sequence_dict(rows), 2)
    assert watching.calls["trl.trainer.utils:split_tensor_dict"] == 1


def test_two_watchers_at_once_each_see_every_call(build):
    with pytest.warns(ContractWarning), watch() as outer, watch() as inner:
        build(spoiling(SPOILED["positive log-probs"][0])).train()
        depth = len(list(wrappers_of(grpo.split_tensor_dict)))
    assert (faults(outer), outer.calls, depth) == (faults(inner), inner.calls, 2)


def test_the_readme_shows_the_report_of_the_example(tmp_path):
    shutil.copytree(REPO / "examples", tmp_path / "examples")
    done = run("--", sys.executable, "examples/trl_grpo.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "trained for 4 steps\n")
    shown = re.search(r"```text\n(.*?)```", (REPO / "README.md").read_text(), re.DOTALL)[1]
    assert done.stderr.endswith(f"batchpact report out\n\n{shown}")


TWO_RANKS = """
import gc; gc.disable()  # collecting takes a fifth of the imports' time
import tempfile, trl, trl_grpo

class RollsLater(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        if self.state.global_step == 2 and self.accelerator.process_index == 1:
            batch["advantages"] = batch["advantages"].roll(1)
        return batch

with tempfile.TemporaryDirectory() as folder:
    trl_grpo.build(RollsLater, folder, per_device_train_batch_size=6, max_steps=3, ddp_backend="gloo").train()
"""


def test_groups_may_span_the_ranks_of_torchrun_and_one_rank_alone_is_blamed(tmp_path):
    shutil.copy(REPO / "examples/trl_grpo.py", tmp_path)
    done = run("--", *torchrun(), write(tmp_path / "train.py", TWO_RANKS), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = report(tmp_path / "out")
    assert [[each[key] for key in ("path", "first_call", "ranks")] for each in found["violations"]] == [
        ["advantages", 3, [1]]
    ]
    assert (found["failures"], found["calls"][f"trl.trainer.grpo_trainer:{GENERATE}"]) == ([], 6)
