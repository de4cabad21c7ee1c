"""Compile the copy and survey kernels for GPUs that need not be present, as `compile_kernels` does."""

import functools
import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import torch
from compile_kernels import GPUS, _compile


def builds():
    env = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, __file__], env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def _launch_copies(surveys):
    from batchpact.triton_kernels.copies import Rows, gpu, run_kernels, segments, survey, survey_mask

    for count in (1, 16, 33):
        gpu.copy_segments(np.ones((segments.ENTRIES + 1, count), np.int64), torch.device("cpu"))
        table = torch.zeros(2, count + 1, dtype=torch.int64)
        out = torch.zeros(count, count, dtype=torch.bool)
        source = segments.source_of(out[0, 1:], 0)
        run_kernels.take_runs(table, count, source, count, count, out)
        run_kernels.pad_runs(table[1], source, out, count == 1, (count, -(2**40)))
        if not surveys:
            continue
        # No kernel runs, so the report is made up: it has no faults, and a row with two runs.
        with mock.patch.object(torch.Tensor, "tolist", lambda _, n=count: [[0, n, n, 0, 2, 0]] * 3):
            survey(Rows(table[1].int(), None, count, count), table[1], table[1])
            survey(Rows(table[1], None, count, count), out[-1])
            survey_mask(out)


if __name__ == "__main__":
    # Surveys are slow to build, so one GPU of each maker will do.
    launches = {gpu: functools.partial(_launch_copies, surveys=gpu != "sm_80") for gpu in GPUS}
    json.dump({gpu: _compile(launches[gpu], number, gpu) for number, gpu in enumerate(GPUS)}, sys.stdout)
