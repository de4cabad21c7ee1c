import functools
import re
import runpy

import torch
from overlays import REPO

from batchpact.cli.main import main


def test_the_dqn_learns_and_dumps_the_same_twice(tmp_path, capsys, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    train = runpy.run_path(str(REPO / "examples/cartpole_dqn.py"))["train"]
    runs = [str(tmp_path / name) for name in "ab"]
    for run in runs:
        train(steps=750, seed=0, dump=run)
    assert main(["compare-per", *runs, "--b-size", "128"]) == 0
    output = capsys.readouterr().out
    assert "identical over 3 steps" in output
    # Acting at random gets about 22.
    assert max(map(int, re.findall(r"mean return (\d+)", output))) > 100
