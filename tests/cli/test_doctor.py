import os
import sys

import pytest
import torch
from launches import triton_launches

from batchpact.cli import doctor_trials
from batchpact.cli.main import main
from batchpact.triton_kernels.copies import cpu, segments
from batchpact.triton_kernels.hashes import cpu as cpu_hashes
from batchpact.triton_kernels.rules import NO_ROW, Kind
from batchpact.triton_kernels.rules import cpu as cpu_rules
from batchpact.triton_kernels.rules import launch as rule_launch
from batchpact.triton_kernels.rules import table as rule_table

TRIALS = (
    "concat",
    "select",
    "large select",
    "repack",
    "pad and unpad",
    "row hashes",
    "value rules",
    "replay",
)


def test_versions_and_every_trial_are_shown(monkeypatch, capsys):
    monkeypatch.delenv("BATCHPACT_BACKEND", raising=False)
    assert main(["doctor"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert any(line.startswith(f"torch {torch.__version__.split('+')[0]}") for line in lines)
    start = lines.index(f"cpu ({torch.get_num_threads()} threads): cpu backend")
    assert lines[start + 1 : start + 1 + len(TRIALS)] == [f"{trial} ok" for trial in TRIALS]
    assert "BATCHPACT_BACKEND" not in os.environ


@pytest.mark.triton
def test_every_triton_kernel_is_run(monkeypatch):
    from triton.runtime import KernelInterface

    from batchpact.triton_kernels.copies import gpu, run_kernels, survey_kernels
    from batchpact.triton_kernels.hashes import gpu as hashes
    from batchpact.triton_kernels.rules import gpu as rules
    from batchpact.triton_kernels.sum_tree import kernels

    monkeypatch.setenv("BATCHPACT_BACKEND", "triton")
    with triton_launches() as launches:
        assert main(["doctor"]) == 0
    modules = gpu, run_kernels, survey_kernels, kernels, hashes, rules
    assert set(launches) == {
        name
        for module in modules
        for name, value in vars(module).items()
        if name.endswith("_kernel") and isinstance(value, KernelInterface)
    }


def test_a_kernel_that_copies_wrongly_is_reported(monkeypatch, capsys):
    kernel = cpu._copy_bytes_kernel

    def repeats_the_first_line(table, *share):
        table[segments.SOURCE_PITCH] = 0
        kernel(table, *share)

    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    monkeypatch.setattr(cpu, "_copy_bytes_kernel", repeats_the_first_line)
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert out.count("differs from the reference") == 4
    assert "4 failed. BATCHPACT_BACKEND=torch" in out


def test_a_kernel_that_hashes_wrongly_is_reported(monkeypatch, capsys):
    kernel = cpu_hashes._hash_rows_kernel

    def counts_the_padding(out, first, last, geometry, spans, padding):
        kernel(out, first, last, geometry, spans, padding[:0])

    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    monkeypatch.setattr(cpu_hashes, "_hash_rows_kernel", counts_the_padding)
    assert main(["doctor"]) == 1
    [failure] = (line for line in capsys.readouterr().out.splitlines() if "FAILED" in line)
    assert "row hashes" in failure and "differs from the reference" in failure


@pytest.mark.parametrize("kind", Kind)
def test_a_kernel_that_misses_the_faults_of_one_rule_is_reported(monkeypatch, kind):
    judge = cpu_rules.judge_table

    def passes_them_all(table, device):
        verdicts = judge(table, device)
        verdicts[verdicts[:, rule_table.KIND] == kind, rule_table.FIRST_BAD] = NO_ROW
        return verdicts

    monkeypatch.setattr(rule_launch, "_numba_kernel", lambda required: passes_them_all)
    found = doctor_trials.fault(doctor_trials.TRIALS["value rules"], torch.device("cpu"), "cpu")
    assert found == "output 0 (torch.int64) differs from the reference"


def test_a_kernel_that_raises_is_reported(monkeypatch, capsys):
    monkeypatch.setenv("BATCHPACT_BACKEND", "cpu")
    monkeypatch.setattr(cpu, "_copy_bytes_kernel", None)
    assert main(["doctor"]) == 1
    assert "FAILED: TypeError" in capsys.readouterr().out


def test_an_unknown_backend_is_bad_usage(monkeypatch, capsys):
    monkeypatch.setenv("BATCHPACT_BACKEND", "gpu")
    assert main(["doctor"]) == 2
    assert "BATCHPACT_BACKEND is 'gpu'" in capsys.readouterr().err


def test_without_torch_it_says_how_to_get_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["doctor"]) == 0
    assert "pip install 'batchpact[torch]'" in capsys.readouterr().out
