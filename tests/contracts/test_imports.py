import subprocess
import sys

SMALL_JOB = """
import sys, torch
before = set(sys.modules)
from batchpact.contracts import concat, distributed, ragged, replay, select
rows = ragged.pack([torch.ones(4, 2), torch.ones(4, 3)], dim=2)
select(concat([{"x": torch.ones(2), "rows": rows}] * 2), [3, 0])
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""


def test_heavy_packages_wait_until_they_are_needed():
    imported = set(subprocess.check_output([sys.executable, "-c", SMALL_JOB], text=True).split())
    assert "batchpact" in imported
    assert not imported & {"triton", "numba", "libcst", "tensordict", "ray", "verl", "transformers"}
