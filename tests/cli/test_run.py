"""`batchpact run`, on real processes."""

import contextlib
import importlib.metadata
import json
import os
import pty
import signal
import subprocess
import sys

import pytest
import torch
from watched import BATCHPACT, command, line_of, report, run, torchrun, write

from batchpact.cli.main import main

PYTHON = sys.executable
STEPS = """
    import torch

    def batch(rows=4):
        return {"ids": torch.ones(4, 2), "mask": torch.ones(4, 2), "reward": torch.ones(rows)}

    def step(batch): ...
"""


def test_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (
        0,
        f"batchpact {importlib.metadata.version('batchpact')}\n",
    )


def test_installed_but_not_asked_for_nothing_is_imported():
    script = "import sys; print(*sys.modules); import batchpact.contracts; print(*sys.modules)"
    at_start, later = subprocess.check_output([PYTHON, "-c", script], text=True).splitlines()
    assert not [name for name in at_start.split() if name.startswith(("batchpact", "wrapt"))]
    assert not {"wrapt", "batchpact.contracts.watching", "batchpact.contracts.trainers"} & set(later.split())


def test_the_users_path_sitecustomize_and_status_are_kept_and_torch_is_not_imported(tmp_path):
    write(tmp_path / "site/sitecustomize.py", "THEIRS = True")
    script = """
import json, sys, sitecustomize
print(json.dumps([sitecustomize.THEIRS, sys.path, sys.argv[1:], "torch" in sys.modules, sys.gettrace()]))
sys.exit(7)"""
    words = [PYTHON, "-c", script, "--mode", "a b", "--", "$HOME"]
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    done = run("--watch", "steps:step", "--", *words, cwd=tmp_path, PYTHONPATH=path)
    alone = subprocess.run(
        words, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout) == (7, alone.stdout)
    assert json.loads(done.stdout)[::3] == [True, False]
    assert "NOTHING WAS CHECKED" in done.stderr
    assert "Not watched (its module was never imported):\n  steps:step" in done.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "no command to run"),
        (["--", "no-such-program"], 127, "cannot run no-such-program"),
        (["--", "/"], 126, "cannot run /"),
        (["--watch", "steps.step", "--", "true"], 2, "is not MODULE:FUNCTION"),
        (["--out", "/dev/null/out", "--", "true"], 2, "cannot write to /dev/null/out"),
    ],
)
def test_bad_usage_names_the_cause(tmp_path, words, status, message):
    done = run(*words, cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (status, True)
    assert not list(tmp_path.glob("*/*"))


@contextlib.contextmanager
def started(script, folder, **streams):
    words = [*BATCHPACT, "run", "--", PYTHON, "-u", "-c", script]
    with subprocess.Popen(words, cwd=folder, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
@pytest.mark.parametrize("is_handled", [True, False])
def test_a_signal_is_passed_on_and_so_is_dying_of_it(tmp_path, name, is_handled):
    handler = "lambda *_: sys.exit(5)" if is_handled else "signal.SIG_DFL"
    script = f"import signal, sys, time; signal.signal(signal.{name}, {handler}); print(); time.sleep(60)"
    with started(script, tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.Signals[name])
        assert process.wait(60) == (5 if is_handled else -signal.Signals[name])
        assert "batchpact report batchpact-runs/" in process.stderr.read()


def test_the_command_has_the_terminal_and_gets_one_ctrl_c(tmp_path):
    script = """
import os, signal, time
signals = []
signal.signal(signal.SIGINT, lambda *_: signals.append(1))
print("ready", os.tcgetpgrp(0) == os.getpgrp(), input())
while not signals: time.sleep(0.01)
time.sleep(0.3)
print("signals", len(signals))"""
    ours, theirs = pty.openpty()
    take_terminal = f"os.setsid(); os.close(os.open({os.ttyname(theirs)!r}, os.O_RDWR))"
    launcher = f"import os, sys; {take_terminal}; os.execv(sys.argv[1], sys.argv[1:])"
    words = [PYTHON, "-c", launcher, *BATCHPACT, "run", "--", PYTHON, "-c", script]
    with (
        subprocess.Popen(words, cwd=tmp_path, stdin=theirs, stdout=theirs) as process,
        open(ours, "r+b", 0) as terminal,
    ):
        os.close(theirs)
        terminal.write(b"typed\n")
        assert next(line for line in terminal if b"ready" in line).split() == [b"ready", b"True", b"typed"]
        terminal.write(b"\x03")
        assert next(line for line in terminal if b"signals" in line).split()[-1] == b"1"
        assert process.wait(60) == 0


def test_the_script_its_children_and_a_killed_process_all_leave_records(tmp_path):
    write(tmp_path / "steps.py", STEPS)
    script = write(
        tmp_path / "train.py",
        """
        import multiprocessing, os, signal
        from steps import batch, step

        class Trainer:
            def update(self, batch): ...

        def work(batch):
            step(batch)  # in a child

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                child = multiprocessing.get_context(method).Process(target=work, args=[batch(3)])
                child.start()
                child.join()
            for rows in (4, 2, 3):
                Trainer().update(batch(rows))
            os.kill(os.getpid(), signal.SIGKILL)
        """,
    )
    names = ["steps:step", "train:Trainer.update", "__main__:work"]
    done = run(*(f"--watch={name}" for name in names), "--", PYTHON, script, cwd=tmp_path)
    found = report(tmp_path / "out")
    assert (done.returncode, found["calls"]) == (-signal.SIGKILL, dict(zip(names, [2, 3, 2], strict=True)))
    by_function = {each["function"]: each for each in found["violations"]}
    assert (len(by_function), found["failures"]) == (3, [])
    assert [by_function["steps:step"][key] for key in ("count", "processes", "origin")] == [
        2,
        2,
        line_of(script, "in a child"),
    ]
    assert [by_function[names[1]][key] for key in ("count", "first_call", "last_call")] == [2, 2, 3]
    assert "violations in 7 calls by 3 processes." in done.stderr


def test_torchrun_ranks_share_an_entry_and_need_not_call_alike(tmp_path):
    write(tmp_path / "steps.py", STEPS)
    write(
        tmp_path / "train.py",
        """
        import torch, torch.distributed as dist
        from steps import batch, step

        dist.init_process_group("gloo")
        rank, total = dist.get_rank(), torch.ones(1)
        for rows in [4, 3, 2][: 2 + rank]:
            step(batch(rows))
        if rank:
            step(batch() | {"ids": torch.ones(4, 2).long()})
        dist.all_reduce(total)
        assert total == 2
        dist.destroy_process_group()
        """,
    )
    done = run("--watch", "steps:step", "--", *torchrun(), "train.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = report(tmp_path / "out")
    assert found["calls"] == {"steps:step": 6}
    summary = [[each[key] for key in ("path", "count", "rank", "ranks")] for each in found["violations"]]
    assert summary == [["reward", 3, 0, [0, 1]], ["ids", 1, 1, [1]]]
    assert "3 times, from call 2 to call 3, on ranks 0-1" in command("report", tmp_path / "out")[1]


def test_raise_mode_ends_the_command_and_a_reused_folder_does_not_mix_into_its_report(tmp_path):
    write(tmp_path / "steps.py", STEPS)
    script = "import steps; steps.step(steps.batch(3)); print('trained')"
    done = run(
        "--mode=raise", "--save", "--mend", "--watch=steps:step", "--", PYTHON, "-c", script, cwd=tmp_path
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert "ContractError: reward: has 3 rows" in done.stderr
    assert (
        len(torch.load(report(tmp_path / "out")["violations"][0]["saved"], weights_only=True)["reward"]) == 3
    )
    assert "reward" not in run("--", "true", cwd=tmp_path).stderr
