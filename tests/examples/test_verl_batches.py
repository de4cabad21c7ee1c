import runpy
from unittest import mock

from overlays import REPO

from batchpact.triton_kernels.copies import launch


def test_the_demo_agrees_with_verl_and_goes_through_the_kernels(capsys):
    with mock.patch.object(launch, "_launch", wraps=launch._launch) as launched:
        runpy.run_path(str(REPO / "examples/verl_batches.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert output.count("the same as verl's") == 6
    assert "batch.log_probs: dtype is bfloat16 in shard 2" in output
    jobs = {type(item.job).__name__ for call in launched.call_args_list for item in call.args[2]}
    assert jobs >= {"Concat", "Take", "Unpad"}
