import runpy

from overlays import REPO


def test_the_demo_shows_each_fault_and_the_healthy_merge(capsys):
    runpy.run_path(str(REPO / "examples/merge_rollouts.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert output.count("ContractError: ") == 9
    assert "sampling.sde_indices[1]: 1 != 2" in output
    assert "[(4, 3), (4, 5), (4, 8), (4, 8)]" in output
