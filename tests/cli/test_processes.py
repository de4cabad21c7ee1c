"""A run that is shared among processes says what a run in one says."""

import subprocess
import sys

import pytest
from linted_projects import FAULTY, Project

# Two cores are claimed whatever the machine has, and each fork leaves a mark.
CHECK = """
import os, sys
from batchpact.cli.main import main

os.sched_getaffinity = lambda _: range(int(sys.argv[1]))
os.register_at_fork(before=lambda: os.write(2, b"~"))
sys.exit(main(["check", "--format", "json"]))
"""


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    for number in range(100):
        project.write(
            f"part_{number}.py", FAULTY.replace("images", f"images_{number}") if number % 10 == 0 else ""
        )
    project.write("deep.py", FAULTY.replace('row["prompt"]', 'row["prompt"]' + ".a" * 380))
    project.write("train.py", 'def step(data):\n    return encode(data["images_10"])\n')
    project.write("broken.py", "def f(:\n")
    return project


def run(project, cores):
    done = subprocess.run(
        [sys.executable, "-c", CHECK, str(cores)],
        cwd=project.root,
        capture_output=True,
        text=True,
        check=False,
    )
    return done.returncode, done.stdout, done.stderr


def test_findings_problems_and_their_order_are_the_same(project):
    (status, findings, errors), shared = run(project, 1), run(project, 2)
    assert shared == (status, findings, "~~" + errors)
    assert (status, findings.count('"safe"'), findings.count('"unsafe"')) == (2, 10, 1)
    assert "broken.py: syntax error" in errors


def test_a_wrong_setting_that_a_process_meets_ends_the_run(project):
    project.write("sub/pyproject.toml", '[tool.batchpact]\nproducers = ["a\\\\"]\n')
    project.write("sub/a.py", FAULTY)
    status, findings, errors = run(project, 2)
    assert (status, findings) == (2, "")
    assert errors.startswith("~~error: ")
    assert "pyproject.toml" in errors


# The work of the fiftieth file sends a signal, as a user or the kernel might at that moment.
INTERRUPTED = """
import os, signal, sys
from batchpact.cli.processes import mapped

os.sched_getaffinity, parent = lambda _: range(2), os.getpid()
signal.signal(signal.SIGINT, signal.default_int_handler)

def work(number):
    if number == 50 and os.getpid() != parent:
        os.kill(parent if sys.argv[1] == "parent" else os.getpid(), getattr(signal, sys.argv[2]))
        signal.pause()
    return number

print(sum(mapped(work, range(100))))
"""


@pytest.mark.parametrize(
    ("whom", "name", "printed"),
    [("worker", "SIGKILL", "4950\n"), ("parent", "SIGINT", ""), ("parent", "SIGKILL", "")],
)
def test_no_process_is_left_waiting_for_one_that_is_gone(whom, name, printed):
    # The pipes close, and so this returns, only when every process has ended.
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTED, whom, name],
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert done.stdout == printed
