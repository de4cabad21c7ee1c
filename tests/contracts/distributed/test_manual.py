import pytest
from ranks_manual import snippet_under

pytestmark = pytest.mark.xdist_group("ranks")


def test_the_first_snippet_runs(two):
    snippet, _ = snippet_under("On torch.distributed")

    def job(rank):
        exec(snippet, names := {})
        return names["part"]["ids"], names["merged"] and names["merged"]["ids"]

    assert two.run(job) == [(["a", "b"], ["a", "b", "c"]), (["c"], None)]


def test_the_quoted_error_is_what_every_rank_raises(four):
    (setup, _), (snippet, quoted) = snippet_under("On torch.distributed"), snippet_under("Errors")
    error = four.error(lambda rank: exec(setup + snippet, {}))
    assert f"ContractError: {error}\n" == quoted
