"""`batchpact annotate`: watch a module, write its contracts into it, and run it again."""

import subprocess
import sys
import textwrap

import pytest
import torch
from watched import command, importable, quietly, write

from batchpact.contracts import ContractError

BEFORE = '''
    #!/usr/bin/env python
    # Licence.
    """A trainer."""

    import os

    import torch

    RATE   = float(os.environ.get("RATE", 1))  # as it was typed


    # Takes one step.
    @torch.no_grad()
    def step(batch, scale: float = RATE):
        return batch["reward"].sum() * scale
'''
AFTER = '''
    #!/usr/bin/env python
    # Licence.
    # ruff: noqa: F722, RUF100
    """A trainer."""

    import os
    from typing import Annotated, TypedDict

    import torch
    from batchpact.contracts import Finite, Within, checked
    from jaxtyping import Float32, Int64
    from torch import Tensor

    RATE   = float(os.environ.get("RATE", 1))  # as it was typed


    class StepBatch(TypedDict):
        ids: Annotated[Int64[Tensor, "b _"], Within(low=0)]
        reward: Annotated[Float32[Tensor, " b"], Finite()]


    # Takes one step.
    @torch.no_grad()
    @checked
    def step(batch: StepBatch, scale: float = RATE):
        return batch["reward"].sum() * scale
'''


def batch(rows=2):
    return {"ids": torch.ones(rows, rows + 1).long(), "reward": torch.zeros(rows)}


def steps(trainer):
    for rows in (2, 3):
        trainer.step(batch(rows))


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """Writes trainer.py, and leaves in out/ the records of driving it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def record(source, names=("step",), drive=steps, saved=str.encode):
        path = write(tmp_path / "trainer.py", source)
        path.write_bytes(saved(path.read_text()))
        with importable(tmp_path) as load, quietly(*(f"trainer:{name}" for name in names), out="out"):
            drive(load("trainer"))
        return path

    return record


def text(source):
    return textwrap.dedent(source).lstrip("\n")


def annotate_and_verify(path, drive=steps):
    """It passes ruff and the run that it came from, and a second time changes nothing."""
    status, _, err = command("annotate", "out")
    assert status == 0, err
    once = path.read_bytes()
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--target-version=py311"]
    subprocess.run([*ruff, "--select=E,F,I,W,UP,B,RUF", "--ignore=UP009", path], check=True)
    with importable(path.parent) as load:
        drive(load("trainer"))
    assert command("annotate", "out", "--diff")[:2] == (0, "")
    status, _, again = command("annotate", "out")
    assert (status, again.splitlines()[:-1]) == (0, err.splitlines()[:-1])
    assert path.read_bytes() == once
    return once.decode("latin-1")


@pytest.mark.parametrize(
    "saved",
    [str.encode, lambda s: s.replace("\n", "\r\n").encode(), lambda s: s.encode("utf-8-sig")],
    ids=["LF", "CRLF", "BOM"],
)
def test_the_contract_goes_in_and_the_rest_is_kept(watched, saved):
    path = watched(BEFORE, saved=saved)
    annotate_and_verify(path)
    assert path.read_bytes() == saved(text(AFTER))
    with importable(path.parent) as load, pytest.raises(ContractError, match="reward"):
        load("trainer").step(batch() | {"reward": torch.full((2,), torch.nan)})


def test_diff_prints_a_patch_that_applies(watched):
    path = watched(BEFORE)
    status, patch, err = command("annotate", "out", "--diff")
    assert (status, err, path.read_text()) == (1, "Would annotate 1 function in 1 file.\n", text(BEFORE))
    subprocess.run(["git", "apply"], input=patch, text=True, check=True)
    assert path.read_text() == text(AFTER)


@pytest.mark.parametrize(
    "start",
    [
        "",
        "# About the step.\n",
        "# Licence.\n\n\n",
        '"""Words."""\n\n\n',
        "from __future__ import annotations\n\n\n",
        "from typing import Any\n\nfrom torch import Tensor, nn\n\nUSED = Any, Tensor, nn\n\n\n",
        "from numpy import ndarray as Tensor\n\nFinite = StepBatch = checked = Tensor\n\n\n",
        'import os\n\nos.environ.get("A")\n\n\n',
        "RATE = 1\n\n\n",
    ],
)
def test_any_start_of_a_module_takes_the_imports(watched, start):
    source = annotate_and_verify(watched(start + "def step(batch):\n    return None\n"))
    assert "def step(batch: StepBatch" in source
    assert "# About" not in start or "# About the step.\n@checked\n" in source


def test_a_function_that_is_checked_already_gets_only_its_annotations(watched):
    path = watched(
        "from batchpact import contracts\n\n\n@contracts.checked(mode='warn')\ndef step(batch): ...\n"
    )
    assert annotate_and_verify(path).count("checked") == 1


def test_a_key_that_the_files_encoding_lacks_is_escaped(watched):
    def drive(trainer):
        trainer.step({"中": torch.ones(2)})

    path = watched(
        "# coding: latin-1\ndef step(batch): ...  # é\n", drive=drive, saved=lambda s: s.encode("latin-1")
    )
    assert command("annotate", "out")[0] == 0
    assert all(part in path.read_bytes() for part in (rb'"\u4e2d": ', b"# \xe9\n"))


def test_methods_results_lists_defaults_and_bare_arrays(watched):
    source = """
        from tensordict import TensorDict


        class Trainer:
            @staticmethod
            def merge(shards, extra=None):
                return dict(shards[0])

            def loss(self, log_probs, /, mask, weight, *rest, clip=0.2, **options):
                return log_probs.sum()

            def wrap(self, batch) -> TensorDict:
                return TensorDict(batch, len(batch["ids"]))

            def use(self, data):
                yield data
    """

    def drive(module):
        trainer = module.Trainer()
        for rows in (2, 3, 4):
            trainer.merge([batch(rows), batch(1)], batch(rows) if rows > 2 else None)
            trainer.loss(
                -torch.rand(rows, 9 - rows), torch.ones(rows, 9 - rows), torch.ones(1) if rows > 2 else 1.0
            )
            list(trainer.use(trainer.wrap(batch(rows))))

    names = [f"Trainer.{name}" for name in ("merge", "loss", "wrap", "use")]
    after = annotate_and_verify(watched(source, names, drive), drive)
    assert after.partition("class Trainer:\n")[2] == (
        """    @staticmethod
    @checked
    def merge(
        shards: list[MergeShards],
        extra: MergeShards | None = None,
    ) -> MergeShards:
        return dict(shards[0])

    @checked
    def loss(
        self,
        log_probs: Annotated[Float32[Tensor, "n m"], Finite(), Within(high=0)],
        /,
        mask: Annotated[Float32[Tensor, "n m"], Mask()],
        weight,
        *rest,
        clip=0.2,
        **options,
    ):
        return log_probs.sum()

    @checked
    def wrap(self, batch: MergeShards) -> TensorDict:
        return TensorDict(batch, len(batch["ids"]))

    @checked
    def use(self, data: Annotated[Any, Schema(MergeShards)]):
        yield data
"""
    )


@pytest.mark.parametrize(
    ("source", "note"),
    [
        ("def step(batch: dict) -> None: ...", "have annotations already"),
        (
            "import typing\nif typing.TYPE_CHECKING:\n    import lazy\ndef step(batch, x: 'lazy.X' = 0): ...",
            "needs lazy outside",
        ),
        ("def make():\n    def step(batch): ...\n    return step\nstep = make()", "no such def"),
    ],
)
def test_a_function_that_cannot_take_a_contract_is_left_with_a_note(watched, source, note):
    path = watched(source)
    status, _, err = command("annotate", "out")
    assert (status, note in err, path.read_text()) == (0, True, source)


def test_only_the_given_paths_and_no_installed_package_are_changed(watched, tmp_path):
    path = watched(BEFORE)
    installed = write(tmp_path / "env/site-packages/library.py", "def step(batch): ...")
    with importable(installed.parent) as load, quietly("library:step", out="out"):
        steps(load("library"))
    assert command("annotate", "out", "env")[0] == command("annotate", "out", "nowhere")[0] == 2
    assert (command("annotate", "out")[0], path.read_text()) == (0, text(AFTER))
    assert installed.read_text() == "def step(batch): ..."


@pytest.mark.parametrize(("change", "cause"), [("def (", "trainer.py: "), (None, "can't be read")])
def test_a_file_that_broke_since_is_named(watched, change, cause):
    path = watched(BEFORE)
    path.write_text(change) if change else path.unlink()
    status, _, err = command("annotate", "out")
    assert (status, cause in err) == (2, True)
