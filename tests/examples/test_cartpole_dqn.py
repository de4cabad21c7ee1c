import functools
import importlib
import re
import subprocess
import sys

import torch
from overlays import REPO

from batchpact.cli.main import main


def test_the_dqn_learns_and_a_killed_run_resumes_to_the_same_weights(tmp_path, capsys, request, monkeypatch):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.syspath_prepend(REPO / "examples")
    train = importlib.import_module("cartpole_dqn").train
    dumps, checkpoints = [str(tmp_path / name) for name in "ab"], tmp_path / "checkpoints"
    (videos := checkpoints / "replay_videos").mkdir(parents=True)

    script = f"from cartpole_dqn import *; train(750, 0, {dumps[1]!r}, Path({str(checkpoints)!r}))"
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=REPO / "examples", stdout=subprocess.PIPE, text=True) as process:
        try:
            # It reports just before it saves, so the kill may well land in the second save.
            assert any(line.startswith("step 500") for line in process.stdout)
        finally:
            process.kill()
    unbroken, resumed = train(750, 0, dumps[0]), train(750, 0, dumps[1], checkpoints)

    assert all(map(torch.equal, unbroken.parameters(), resumed.parameters()))
    assert videos.exists() and not (checkpoints / "replay_500").exists()
    assert main(["compare-per", *dumps, "--b-size", "128"]) == 0
    output = capsys.readouterr().out
    assert re.search("resumed at step (250|500)", output) and "identical over 3 steps" in output
    # Acting at random gets about 22.
    assert max(map(int, re.findall(r"mean return (\d+)", output))) > 100
