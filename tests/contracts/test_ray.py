"""Checked code on a real local Ray. The cases are in tests/support/ray_script.py, run as `__main__`."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ranks_manual import snippet_under

pytestmark = pytest.mark.xdist_group("ray")

DRIVER = Path(__file__).parents[1] / "support" / "ray_driver.py"
FRESH_ID = "a non-blank string that no other row has"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    file = tmp_path_factory.mktemp("ray") / "results.pickle"
    with subprocess.Popen([sys.executable, DRIVER, file], start_new_session=True) as driver:
        try:
            assert driver.wait(timeout=600) == 0
        finally:
            if driver.poll() is None:
                os.killpg(driver.pid, signal.SIGKILL)
    return pickle.loads(file.read_bytes())


@pytest.fixture(params=["evaluated", "postponed"])
def outcomes(request, results):
    return results[request.param]


def test_the_cluster_is_on_loopback(results):
    assert results["addresses"] == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("function", [0.0, 0.0]),
        ("generator", [2, 2]),
        ("undecorated classes", 2),
        ("method", [1.5, 1.5]),
        ("async method", [[1.0, 0.0], [0.0, 1.0]]),
        ("concat", (True, ["a", "b", "c"], [(4, 4)] * 3)),
    ],
)
def test_healthy_calls_return_their_results(outcomes, case, expected):
    assert outcomes[case] == expected


@pytest.mark.parametrize(
    ("case", "path", "shard", "expected", "found"),
    [
        ("bad argument", "values", None, "Float[Tensor, 'b'] with b=2", "f32[3]"),
        ("bad field", "batch.position_ids", None, 2, 1),
        ("bad result", "return", None, "Float[Tensor, 'b'] with b=3", "f32[2]"),
        ("bad yield", "yield", None, "Float[Tensor, 'b'] with b=2", "f32[1]"),
        ("bad constructor call", "ids[1]", None, FRESH_ID, "'a'"),
        ("bad undecorated class", "batch.ids[1]", None, FRESH_ID, "'a'"),
        ("bad TypedDict", "scores.ids[0]", None, FRESH_ID, "' '"),
        ("bad method argument", "weights", None, "Float[Tensor, 'b'] with b=2", "f32[3]"),
        ("bad async argument", "x", None, "Float[Tensor, 'b 2']", "f32[3,3]"),
        ("bad shard", "temperature", 1, 1.0, 0.5),
        ("relayed error", "temperature", 1, 1.0, 0.5),
        ("bad dtype in a signature", "reward", 1, "float32", "float64"),
        ("repeated id in a signature", "ids[1]", 1, FRESH_ID, "'a'"),
    ],
)
def test_the_driver_catches_a_contract_error_with_its_fields(outcomes, case, path, shard, expected, found):
    assert outcomes[case] == {"path": path, "shard": shard, "expected": expected, "found": found}


def test_the_driver_checks_signatures_while_the_batches_stay_in_the_object_store(outcomes):
    rows, fetched_bytes, stored_bytes = outcomes["signatures"]
    assert rows == [2, 3]
    assert fetched_bytes < 4000
    assert min(stored_bytes) > 1_000_000


def test_markers_that_a_worker_cannot_read_are_an_error_and_not_ignored(results):
    evaluated, postponed = (
        results[style]["class that was never checked"] for style in ("evaluated", "postponed")
    )
    assert (evaluated["path"], evaluated["shard"]) == ("ids[0]", 1)
    assert (postponed["path"], postponed["found"]) == ("ids", "Annotated[list[str], RowIds()]")


def test_the_manual_prints_what_it_shows(results):
    assert snippet_under("On Ray")[1] in results["manual"]
