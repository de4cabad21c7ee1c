"""`batchpact run` on a local Ray that was started before it. The job is tests/support/watched_ray_job.py."""

import os
import signal
import subprocess
import sys
import tempfile

import pytest
from overlays import REPO
from watched import BATCHPACT, line_of, report, write

pytestmark = pytest.mark.xdist_group("watched-ray")

JOB = REPO / "tests/support/watched_ray_job.py"
WATCHED = ["steps:step", "__main__:in_script", "__main__:task", "__main__:Actor.update"]
CLUSTER = """
import subprocess, sys
from ray_driver import start_ray
ray = start_ray(sys.argv[1], cpus=2)
try:
    subprocess.run([*sys.argv[2:], ray.get_runtime_context().gcs_address], check=True)
finally:
    ray.shutdown()
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    write(folder / "steps.py", "def step(batch): ...")
    job = [
        *BATCHPACT,
        "run",
        "--out=out",
        *(f"--watch={name}" for name in WATCHED),
        "--",
        sys.executable,
        JOB,
    ]
    path = os.pathsep.join(filter(None, [str(JOB.parent), os.environ.get("PYTHONPATH")]))
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        words, variables = [sys.executable, "-c", CLUSTER, home, *job], os.environ | {"PYTHONPATH": path}
        with subprocess.Popen(words, cwd=folder, env=variables, start_new_session=True) as cluster:
            try:
                assert cluster.wait(timeout=600) == 0
            finally:
                if cluster.poll() is None:
                    os.killpg(cluster.pid, signal.SIGKILL)
    return report(folder / "out")


@pytest.mark.parametrize("name", WATCHED)
def test_workers_are_watched(found, name):
    (violation,) = [each for each in found["violations"] if each["function"] == name]
    assert (found["calls"][name], violation["path"]) == (1, "reward")
    assert violation["origin"].startswith(f"{JOB}:")


def test_the_queue_is_silent_on_healthy_rows_and_names_each_fault(found):
    queue = {
        (each["function"].rpartition(":")[2], each["path"]): each
        for each in found["violations"]
        if each["function"] not in WATCHED
    }
    assert set(queue) == {
        ("kv_batch_put", "old_log_probs"),
        ("kv_batch_get", "old_log_probs"),
        ("kv_batch_put", "returns"),
        ("maybe_fix_3d_position_ids", "position_ids"),
        ("_update_meta_with_output", "values"),
        ("async_kv_batch_put", "rm_scores"),
    }
    assert [each["count"] for each in queue.values()] == [1] * 6
    misordered = queue["kv_batch_put", "old_log_probs"]
    assert misordered["problem"] == "has 5 tokens in row 0, but its tag response_len has 3"
    assert misordered["origin"] == line_of(JOB, "tq.kv_batch_put(")
    assert found["failures"] == []
    assert not [name for name in found["not_watched"] if "queue" in name]
