"""The examples beside each rule are true, and the manual shows them."""

from pathlib import Path

import pytest
from linted_projects import Project, dedented

from batchpact.codemods.rules import RULES

MANUAL = Path(__file__).parents[2] / "docs" / "rules.md"


def examples(kind):
    pairs = [(code, example) for code, rule in RULES.items() for example in getattr(rule, kind)]
    return pytest.mark.parametrize(("code", "example"), pairs, ids=[f"{c} {e.title}" for c, e in pairs])


@examples("failing")
def test_a_failing_example_is_reported_and_fixed_as_shown(tmp_path, code, example):
    project = Project(tmp_path, extra=(code,))
    verdict = example.after and ("safe" if example.safe else "unsafe")
    assert [(each.code, each.fix) for each in project.check(example.before)] == [(code, verdict)]
    assert project.fixed(example.before, unsafe=True) == dedented(example.after or example.before)
    if example.after:
        assert project.check(example.after) == []


@examples("passing")
def test_a_passing_example_is_not_reported(tmp_path, code, example):
    assert Project(tmp_path, extra=(code,)).check(example.before) == []


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_the_manual_has_each_explanation_and_first_example(rule):
    manual = MANUAL.read_text()
    for part in (rule.summary, rule.explanation, *map(dedented, filter(None, rule.failing[0][1:3]))):
        assert part.strip() in manual
