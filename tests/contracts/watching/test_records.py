"""What reaches the disk, and how much."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from watched import command, quietly, report

from batchpact.contracts import Shared, ragged, watch
from batchpact.contracts.watching import journal, saving

STEP = "def step(batch): ..."
PROMPT = "What is the capital of Assyria?"


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def test_without_save_no_prompt_is_written(module, tmp_path):
    trainer, out = module(STEP), tmp_path / "out"
    healthy = {"ids": torch.ones(2, 3), "uid": [PROMPT] * 2, "text": np.array([PROMPT] * 2), "system": PROMPT}
    with quietly(trainer.step, out=out) as watching:
        trainer.step(healthy | {"by_prompt": {PROMPT: torch.ones(2)}})
        trainer.step(healthy | {"by_prompt": {PROMPT: torch.ones(1)}})
        trainer.step(healthy | {"uid": [PROMPT], PROMPT: 1, "ids": PROMPT})
    assert len(watching.violations) > 3
    assert b"Assyria" not in on_disk(out)


def test_save_keeps_the_first_offending_batch_in_plain_types(module, tmp_path):
    trainer, out = module(STEP), tmp_path / "out"
    with quietly(trainer.step, out=out, save=True):
        for number in range(3):
            trainer.step(
                {
                    "reward": torch.full((1,), float(number), requires_grad=True),
                    "tokens": ragged.pack([torch.ones(1), torch.zeros(2)], dim=1),
                    "inner": TensorDict({"done": torch.tensor([True, False])}, [2]),
                    "text": np.array([PROMPT, "b"], object),
                    "score": np.array([1.5, 2.5]),
                    "other": Shared(),
                }
            )
    (violation,) = report(out)["violations"]
    saved = torch.load(violation["saved"], weights_only=True)
    assert len(list(out.glob("*.pt"))) == 1
    assert (saved["reward"].tolist(), saved["text"], saved["score"].tolist()) == (
        [0],
        [PROMPT, "b"],
        [1.5, 2.5],
    )
    assert (saved["tokens"]["offsets"].tolist(), saved["tokens"]["values"].tolist()) == ([0, 1, 3], [1, 0, 0])
    assert (saved["inner"]["done"].tolist(), saved["other"]) == ([True, False], "not saved: Shared()")


def test_what_passes_the_size_limit_is_left_out(module, tmp_path):
    trainer, out = module(STEP), tmp_path / "out"
    pixels = torch.zeros(1).expand(4, saving.BYTES_PER_BATCH // 8)
    with quietly(trainer.step, out=out, save=True):
        trainer.step({"pixels": pixels, "view": torch.zeros(1 << 20)[:4], "reward": torch.ones(3)})
    saved = torch.load(report(out)["violations"][0]["saved"], weights_only=True)
    assert (saved["pixels"], len(saved["reward"])) == ("not saved: f32[4,8388608]", 3)
    assert len(on_disk(out)) < 20_000


def test_a_full_set_of_entries_is_counted_on(module, tmp_path):
    trainer, out, calls = module(STEP), tmp_path / "out", journal.MAX_ENTRIES + 50
    with pytest.warns(UserWarning), watch(trainer.step, out=out):
        for number in range(calls + 1):
            trainer.step({"ids": torch.ones(2)} | ({f"key{number}": 1} if number else {}))
    found = report(out)["violations"]
    assert (len(found), sum(each["count"] for each in found)) == (journal.MAX_ENTRIES + 1, calls)


def test_memory_and_disk_stop_growing(module, tmp_path):
    """`make bench ONLY=watching` does the same over a million calls."""
    trainer, out = module(STEP), tmp_path / "out"

    def after(numbers):
        for n in numbers:
            rows = 2 + n % 50
            trainer.step(
                {"ids": torch.ones(rows, 1 + n), "mask": torch.ones(rows), "reward": torch.ones(rows - n % 2)}
            )
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(on_disk(out))

    with quietly(trainer.step, out=out):
        after(range(100))
        tracemalloc.start()
        try:
            early, late = after(range(100, 150)), after(range(150, 550))
        finally:
            tracemalloc.stop()
    assert late[0] - early[0] < 400 * sys.getsizeof((0,))  # less than the least object a call
    assert late[1] == early[1]
    assert report(out)["violations"][0]["count"] == 275


def test_names_from_the_data_cannot_reach_the_terminal_as_codes(module, tmp_path):
    trainer, out, key = module(STEP), tmp_path / "out", "\x1b[2J\x9b\r\u202e"
    with pytest.warns(UserWarning) as caught, watch(trainer.step, out=out):
        for rows in (2, 1):
            trainer.step({"ids": torch.ones(2), "mask": torch.ones(2), key: torch.ones(rows)})
    shown = [str(caught[0].message), command("report", out)[1], command("infer", out)[1]]
    assert all(r"\x1b[2J" in text and text.replace("\n", "").isprintable() for text in shown)
    assert report(out)["violations"][0]["path"] == key


def test_training_goes_on_when_the_folder_cannot_be_written(module, tmp_path, capsys):
    trainer, out = module(STEP), tmp_path / "out"
    with quietly(trainer.step, out=out, save=True) as watching:
        watching._session.latest_journal.record._file = open("/dev/full", "wb", buffering=0)  # noqa: SIM115
        trainer.step({"ids": torch.ones(2), "mask": torch.ones(2), "reward": torch.ones(1)})
    assert len(watching.violations) == 1
    assert "can no longer write its record" in capsys.readouterr().err
