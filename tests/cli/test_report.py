"""`batchpact report`, on a stored record of version 1 and on damaged ones."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from watched import command, quietly, report

from batchpact.cli.main import main

SAMPLE = Path(__file__).parent / "samples/run_v1"
TEXT = """\
reward: has 3 rows, but the per-row fields must agree: ids has 4, mask has 4, reward has 3
  in:     argument batch of steps:step
  origin: /job/train.py:9
  seen:   3 times, from call 2 to call 3, on ranks 0-1

Calls watched:
  5  steps:step

Not watched (its module has no such function):
  steps:gone

1 violation in 5 calls by 2 processes.
"""


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "run")


def test_version_1_opens(folder):
    assert command("report", folder) == (1, TEXT, "")
    found = report(folder)
    assert (found["version"], found["calls"]) == (1, {"steps:step": 5, "steps:gone": 0})
    keys = "function", "path", "count", "first_call", "last_call", "rank", "origin"
    assert [found["violations"][0][key] for key in keys] == [
        "steps:step",
        "reward",
        3,
        2,
        3,
        0,
        "/job/train.py:9",
    ]
    assert 'reward: Annotated[Float32[Tensor, " b"], Finite()]' in command("infer", folder)[1]


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\n\n").rstrip(),
    ],
    ids=["CRLF", "BOM", "blank lines"],
)
def test_a_record_that_an_editor_saved_reads_the_same(folder, resave):
    for path in folder.iterdir():
        path.write_bytes(resave(path.read_bytes()))
    assert command("report", folder) == (1, TEXT, "")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:-20], "is damaged"),
        (lambda text: "\0" * 99, "line 1 is damaged"),
        (lambda text: "[" * 100_000, "line 1 is damaged"),
        (lambda text: '{"format": "other"}', "is no record of"),
        (
            lambda text: text.replace('"version": 1', '"version": 2'),
            "has version 2, but this batchpact reads 1",
        ),
        (lambda text: text.replace('"first_call": 2', '"first_call": "2"'), "is damaged"),
    ],
)
def test_a_damaged_record_is_named_and_the_others_are_still_shown(folder, damage, cause):
    path = folder / "rank1.batchpact.jsonl"
    path.write_text(damage(path.read_text()))
    status, out, err = command("report", folder)
    assert (status, err.startswith(f"error: {path}: "), cause in err) == (2, True, True)
    assert "reward: has 3 rows" in out
    assert "but 1 record could not be read" in out
    for name in ("infer", "annotate"):
        assert command(name, folder) == (2, "", err)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"Finite"', '"__import__"'), ('"Finite", ""', '"Finite", "x"'), ('"tensor"', "7"), ("[4]", "[[4]]")],
)
def test_a_damaged_sample_gives_no_contract(folder, old, new):
    path = folder / "rank0.batchpact.jsonl"
    path.write_text(path.read_text().replace(old, new))
    status, out, err = command("infer", folder)
    assert (status, out, "a sample of steps:step is damaged" in err) == (2, "", True)


@pytest.mark.parametrize("name", ["report", "infer", "annotate"])
@pytest.mark.parametrize(
    ("target", "cause"),
    [("missing", "No such file"), ("notes.txt", "Not a directory"), (".", "is no folder that")],
)
def test_a_foreign_folder_is_refused(tmp_path, name, target, cause):
    (tmp_path / "notes.txt").write_text("{}")
    status, out, err = command(name, tmp_path / target)
    assert (status, out, cause in err) == (2, "", True)


def test_the_folder_above_the_runs_points_to_one(folder):
    assert command("report", folder.parent)[2].endswith(f"name one of those in it, such as {folder}\n")


def test_a_narrow_encoding_a_closed_pipe_or_a_full_disk_gives_no_traceback(folder, monkeypatch, capsys):
    for path in folder.iterdir():
        path.write_text(path.read_text().replace("reward", r"\u00e9"))
    for name, status in (("report", 1), ("infer", 0)):
        reader, writer = os.pipe()
        os.close(reader)
        for target, expected in ((folder / name, status), (writer, 1), ("/dev/full", 2)):
            with open(target, "w", encoding="ascii") as out, monkeypatch.context() as patching:
                patching.setattr(sys, "stdout", out)
                assert main([name, str(folder)]) == expected
        assert r"\xe9" in (folder / name).read_text()
    assert capsys.readouterr().err == "error: input or output: No space left on device\n" * 2


def test_a_run_that_checked_nothing_does_not_look_clean(tmp_path):
    with quietly("absent:step", out=tmp_path):
        pass
    text = command("report", tmp_path)[1]
    assert "NOTHING WAS CHECKED" in text
    assert "No violation" not in text
    _, out, err = command("report", tmp_path, "--format", "json")
    assert (json.loads(out)["calls"]["absent:step"], "NOTHING WAS CHECKED" in err) == (0, True)
    assert command("infer", tmp_path)[0] == 2
