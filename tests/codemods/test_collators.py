"""BP202: collators are run before and after their rewrite."""

import contextlib
import itertools
from collections import defaultdict

import pytest
from linted_projects import Project, dedented, executed

ROWS = [{"id": "a"}, {"id": "b", "image": "cat"}, {"id": "c"}]

COLLATORS = {
    "comprehension": """
        def produce(rows):
            return {key: [row[key] for row in rows] for key in rows[0]}
    """,
    "variable": """
        def produce(rows):
            first = rows[0]
            keys = list(first.keys())
            out = {}
            for key in keys:
                out[key] = [row[key] for row in rows]
            return out
    """,
    "appends": """
        def produce(rows):
            out = {key: [] for key in rows[0]}
            for row in rows:
                for key in out:
                    out[key].append(row[key])
            return out
    """,
    "nested loop": """
        def produce(rows):
            out = defaultdict(list)
            for row in rows:
                for key in rows[0]:
                    out[key].append(row[key])
            return dict(out)
    """,
    "defaultdict": """
        def produce(rows):
            columns = defaultdict(list)
            for row in rows:
                for key, value in row.items():
                    columns[key].append(value)
            return dict(columns)
    """,
    "named": """
        def produce(rows):
            columns = defaultdict(list)
            for row in rows:
                columns["id"].append(row["id"])
                if "image" in row:
                    columns["image"].append(row["image"])
            return columns
    """,
    "key tuple": """
        def produce(rows):
            columns = defaultdict(list)
            for row in rows:
                for key in ("id", "image"):
                    if key in row:
                        columns[key].append(row[key])
            return columns
    """,
    "setdefault": """
        def produce(rows):
            columns = {}
            for row, _ in zip(rows, rows):
                for key, value in row.items(): columns.setdefault(key, []).append(value)
            return {key: list(values) for key, values in columns.items()}
    """,
    "opened by hand": """
        def produce(rows):
            columns = {}
            for i in range(len(rows)):
                for key, value in rows[i].items():
                    if key not in columns:
                        columns[key] = []
                    columns[key].append(value)
            return columns
    """,
}

QUIET = {
    "mean": """
        def f(rows):
            acc = defaultdict(list)
            for row in rows:
                for k, v in row.items():
                    acc[k].append(v)
            return {k: np.mean(v) for k, v in acc.items()}
    """,
    "checked": """
        def f(rows):
            assert all(row.keys() == rows[0].keys() for row in rows)
            return {key: [row[key] for row in rows] for key in rows[0]}
    """,
    "fixed literals": """
        def f(samples):
            rows = [{"id": sample.id} for sample in samples]
            return {key: [row[key] for row in rows] for key in rows[0]}
    """,
    "kwargs": """
        def f(rows, reward):
            reward_kwargs = {key: [row[key] for row in rows] for key in rows[0]}
            return reward(**reward_kwargs)
    """,
    "patches": """
        def f(rows):
            parts = defaultdict(list)
            for row in rows:
                for key, value in row.items():
                    parts[key].append(value)
            return {key: torch.cat(values) for key, values in parts.items()}
    """,
    "group": """
        def f(rows):
            groups = defaultdict(list)
            for row in rows:
                groups[row["uid"]].append(row)
            return groups
    """,
}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def collator(code):
    return executed(code, defaultdict=defaultdict)["produce"]


@pytest.mark.parametrize("form", COLLATORS)
def test_every_row_order_gives_whole_columns_only_after_the_fix(project, form):
    code = COLLATORS[form]
    assert [(each.code, each.fix) for each in project.check(code)] == [("BP202", "safe")]
    fixed = project.fixed(code)
    for rows in map(list, itertools.permutations(ROWS)):
        whole = {key: [row.get(key) for row in rows] for key in ("id", "image")}
        with contextlib.suppress(KeyError):
            assert collator(code)(rows) != whole
        assert list(collator(fixed)(rows).items()) == list(whole.items())
    uniform = [ROWS[1], ROWS[1]]
    assert collator(fixed)(uniform) == collator(code)(uniform)
    assert project.check(fixed) == []


@pytest.mark.parametrize("form", QUIET)
def test_what_does_not_collate_uneven_rows_is_left_alone(project, form):
    assert project.check(QUIET[form]) == []


def test_a_column_that_is_stacked_makes_the_fix_unsafe(project):
    (finding,) = project.check("""
        def produce(rows):
            return {key: torch.stack([row[key] for row in rows]) for key in rows[0].keys()}
    """)
    assert finding.risks == ["`torch.stack` on line 2 may not accept None"]


def test_so_does_a_column_that_is_appended_to_and_then_stacked(project):
    (finding,) = project.check("""
        def produce(rows):
            out = {}
            for key in rows[0]:
                column = []
                for row in rows:
                    column.append(row[key])
                out[key] = torch.stack(column)
            return out
    """)
    assert finding.risks == ["`torch.stack` on line 7 may not accept None"]


def test_a_caller_that_goes_through_a_short_column_makes_the_fix_unsafe(project):
    project.write("train.py", 'def step(rows):\n    return encode(produce(rows)["image"])\n')
    (finding,) = project.check(COLLATORS["defaultdict"])
    assert [(each.path.name, each.line) for each in finding.consumers] == [("train.py", 2)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("        for key,", "        if row.skipped:\n            continue\n        for key,"),
        ("    for row in", '    columns["id"].append("head")\n    for row in'),
    ],
    ids=["rows are skipped", "columns start with entries"],
)
def test_no_fix_where_the_row_number_is_not_the_column_length(project, old, new):
    code = dedented(COLLATORS["defaultdict"]).replace(old, new)
    assert [each.fix for each in project.check(code)] == [None]


def test_no_fix_where_the_first_rows_value_picks_the_branch(project):
    (finding,) = project.check("""
        def produce(rows):
            out = {}
            for key in rows[0]:
                if isinstance(rows[0][key], str):
                    out[key] = [row[key] for row in rows]
            return out
    """)
    assert (finding.code, finding.fix) == ("BP202", None)
