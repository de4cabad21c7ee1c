"""What a fresh process pays, and where it can run."""

import os
import subprocess
import sys
import textwrap

import pytest
from overlays import REPO
from replay_model import history

from batchpact.contracts.replay import PrioritizedSampler
from batchpact.triton_kernels.sum_tree import cpu


def run(script, **variables):
    env = {**os.environ, **variables, "PYTHONPATH": str(REPO / "tests/support")}
    env.pop("BATCHPACT_BACKEND", None)
    preamble = "from replay_model import history\nfrom batchpact.contracts.replay import PrioritizedSampler\n"
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", preamble + textwrap.dedent(script)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr


def test_small_calls_load_numba_only_once_they_add_up_and_a_fork_works_before_and_after():
    run("""
        import multiprocessing, sys, torch

        def small():
            return history(PrioritizedSampler(100), rounds=3, batch_size=32)

        def large():
            return history(PrioritizedSampler(120_000), rounds=1, batch_size=40_000)

        def in_a_fork(function):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply_async(function).get(timeout=200)

        torch.set_num_threads(2)
        torch.ones(1 << 20).sum()  # starts the thread pool, which a child can't use
        uncompiled = small()
        assert in_a_fork(small) == uncompiled
        assert not {"numba", "triton"} & set(sys.modules)
        for _ in range(50):
            assert small() == uncompiled
        assert "numba" in sys.modules
        assert in_a_fork(large) == large()
    """)


def test_the_kernels_compile_where_no_cache_can_be_written():
    """Permissions don't bind root, so this refuses numba's own test of each folder."""
    run(
        """
        import os
        from unittest import mock
        from numba.core import caching
        from batchpact.triton_kernels.sum_tree import cpu

        uncompiled = history(PrioritizedSampler(100), rounds=2, batch_size=8)
        os.environ["BATCHPACT_BACKEND"] = "cpu"
        with mock.patch.object(caching.tempfile, "TemporaryFile", side_effect=PermissionError):
            assert history(PrioritizedSampler(100), rounds=2, batch_size=8) == uncompiled
        assert [loop.stats.cache_path for loop in cpu._compiled.values()] == [None, None]
        """,
        NUMBA_OPT="0",
    )


def test_torch_takes_over_where_numba_does_not_load(monkeypatch):
    expected = history(PrioritizedSampler(100), rounds=2, batch_size=8)
    monkeypatch.setattr(cpu, "_compiled", {})
    monkeypatch.setattr(cpu, "_plain_entries_left", 0)
    monkeypatch.setitem(sys.modules, "numba.extending", None)
    with pytest.warns(UserWarning, match="numba does not load"):
        assert history(PrioritizedSampler(100), rounds=2, batch_size=8) == expected
