import subprocess
import sys

import pytest

SMALL_JOBS = """
import sys, torch
from batchpact.contracts import concat, distributed, ragged, replay, select
select(concat([{"x": torch.ones(2), "names": ["a", "b"]}] * 2), [3, 0])
print(*sys.modules)
rows = ragged.pack([torch.ones(4, 2), torch.ones(4, 3)], dim=2)
select(concat([{"rows": rows}] * 2), [3, 0])
print(*sys.modules)
"""
HEAVY = {"numba", "libcst", "tensordict", "ray", "verl", "transformers"}


def test_heavy_packages_wait_until_they_are_needed():
    output = subprocess.check_output([sys.executable, "-c", SMALL_JOBS], text=True)
    after_dense, after_jagged = (set(line.split()) for line in output.splitlines())
    assert "batchpact.contracts.replay" in after_dense
    assert not after_dense & {*HEAVY, "triton", "torch._dynamo"}
    # To build any jagged tensor, torch imports its compiler, and that imports triton.
    assert not after_jagged & HEAVY


@pytest.mark.parametrize("switch", ["enable", "disable"])
def test_importing_leaves_the_collector_as_it_was(switch):
    script = f"import gc; gc.{switch}(); import batchpact.contracts; print(gc.isenabled())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(
        switch == "enable"
    )
