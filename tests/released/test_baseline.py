"""A baseline that release 0.1.0 wrote, with a finding of each of its rules."""

import json
import shutil
from pathlib import Path

import pytest
from released_interface import batchpact

SAMPLE = Path(__file__).parent / "samples/baseline_v1"


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "project")


def check(project, *options):
    return batchpact("check", "--select", "BP101,BP102,BP201,BP202,BP203", *options, cwd=project)


def test_it_excuses_every_finding(project):
    findings = json.loads(check(project, "--format", "json").stdout)
    # The collator that the baseline has under BP202 raises at once, and so is BP203's.
    assert {finding["code"] for finding in findings} == {"BP101", "BP102", "BP201", "BP203"}
    result = check(project, "--baseline", "baseline.json")
    assert (result.returncode, result.stdout) == (0, "")


def test_the_same_project_gets_the_same_file(project):
    assert check(project, "--baseline", "new.json", "--update-baseline").returncode == 0
    assert (project / "new.json").read_bytes() == (SAMPLE / "baseline.json").read_bytes()
