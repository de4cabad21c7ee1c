"""BP202: collators are run before and after their rewrite."""

import asyncio
import contextlib
import itertools
from collections import defaultdict

import pytest
import torch
from linted_projects import Project, dedented, executed
from tensordict import TensorDict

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
    "items": """
        def produce(rows):
            return {key: [row[key] for row in rows] for key, _ in rows[0].items()}
    """,
    "pairs": """
        def produce(rows):
            first, *_ = rows
            return dict((key, [row[key] for row in rows]) for key in first)
    """,
    "filtered": """
        def produce(rows):
            return {key: [row[key] for row in rows if key in row] for key in rows[0]}
    """,
    "filtered on the value": """
        def produce(rows):
            return {key: [row[key] for row in rows if row.get(key) is not None] for key in rows[0]}
    """,
    "guarded append": """
        def produce(rows):
            out = defaultdict(list)
            for key in rows[0]:
                for row in rows:
                    if key in row:
                        out[key].append(row[key])
            return out
    """,
    "added in place": """
        def produce(rows):
            columns = defaultdict(lambda: [])
            for row in rows:
                for key, value in row.items():
                    columns[key] += [value]
            return columns
    """,
    "extended by one": """
        def produce(rows):
            columns = defaultdict(list)
            for row in rows:
                for key in row:
                    columns[key].extend([row[key]])
            return columns
    """,
    "rows are left out": """
        def produce(rows):
            columns = defaultdict(list)
            for row in [None, *rows]:
                if row is None:
                    continue
                for key, value in row.items():
                    columns[key].append(value)
            return columns
    """,
    "beside a whole column": """
        def produce(rows):
            out = {"id": [row["id"] for row in rows]}
            for row in rows:
                if "image" in row:
                    out.setdefault("image", []).append(row["image"])
            return out
    """,
    "if there are rows": """
        def produce(rows):
            keys = rows[0].keys() if rows else []
            return {key: [row[key] for row in rows] for key in keys}
    """,
    "computed cells": """
        def produce(rows):
            return {key: [row[key].lower() for row in rows] for key in rows[0]}
    """,
    "all keys, filtered": """
        def produce(rows):
            keys = dict.fromkeys(key for row in rows for key in row)
            return {key: [row[key] for row in rows if key in row] for key in keys}
    """,
    "paired by position": """
        def produce(rows):
            return dict(zip(rows[0], map(list, zip(*[row.values() for row in rows]))))
    """,
    "keys that are built": """
        def produce(rows):
            columns = defaultdict(list)
            for row in rows:
                for key, value in row.items():
                    columns[f"{key}"].append(value)
            return columns
    """,
    "opened with its first entry": """
        def produce(rows):
            columns = {}
            for row in rows:
                for key, value in row.items():
                    if key in columns:
                        columns[key].append(value)
                    else:
                        columns[key] = [value]
            return columns
    """,
    "among the rows that are picked": """
        def produce(rows):
            columns = defaultdict(list)
            for row in [{}, *rows]:
                if row:
                    columns["id"].append(row["id"])
                    if "image" in row:
                        columns["image"].append(row["image"])
            return columns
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
    "a list of lists": """
        def f(rows):
            chunks = [[] for _ in range(8)]
            for row in rows:
                for step in range(8):
                    if keep[row.index, step]:
                        chunks[step].append(row.actions[step])
            return chunks
    """,
    "stacked for a mean": """
        def f(rows):
            return {key: torch.stack([row[key] for row in rows]).mean() for key in rows[0]}
    """,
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
    "extended by many": """
        def f(rows):
            columns = defaultdict(list)
            for row in rows:
                for key, values in row.items():
                    columns[key] += values
            return columns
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


@pytest.mark.parametrize(
    "use", ['encode(produce(rows)["image"])', 'produce(rows)["image"][0].size', 'len(produce(rows)["image"])']
)
def test_a_caller_that_goes_through_a_short_column_makes_the_fix_unsafe(project, use):
    project.write("train.py", f"def step(rows):\n    return {use}\n")
    (finding,) = project.check(COLLATORS["defaultdict"])
    assert [(each.path.name, each.line) for each in finding.consumers] == [("train.py", 2)]


def test_so_does_a_caller_that_catches_the_error_of_an_uneven_row(project):
    project.write("train.py", "def step(rows):\n    try: produce(rows)\n    except KeyError: pass\n")
    (finding,) = project.check(COLLATORS["comprehension"])
    assert [(each.path.name, each.line) for each in finding.consumers] == [("train.py", 2)]


@pytest.mark.parametrize(
    "loop",
    ['columns["id"].append("head")\n    for row in rows:', "while more():\n      for row in rows:"],
    ids=["columns start with entries", "the loop is repeated"],
)
def test_no_fix_where_the_row_number_is_not_the_column_length(project, loop):
    code = dedented(COLLATORS["defaultdict"]).replace("for row in rows:", loop)
    assert [each.fix for each in project.check(code)] == [None]


@pytest.mark.parametrize("form", ["named", "key tuple", "beside a whole column"])
def test_a_column_that_the_code_names_is_in_every_shard(project, form):
    assert collator(project.fixed(COLLATORS[form]))(ROWS[:1]) == {"id": ["a"], "image": [None]}


def test_a_row_that_leaves_the_loop_early_keeps_its_place(project):
    code = """
        def produce(rows):
            out = defaultdict(list)
            for row in rows:
                out["id"].append(row["id"])
                if "image" not in row:
                    continue
                out["image"].append(row["image"])
            return out
    """
    fixed = project.fixed(code, unsafe=True)
    assert collator(fixed)(ROWS) == {"id": ["a", "b", "c"], "image": [None, "cat", None]}


@pytest.mark.parametrize(
    "header", ["key in rows[0]:\n        value = rows[0][key]", "key, value in rows[0].items():"]
)
def test_the_first_row_with_the_key_picks_the_branch(project, header):
    code = f"""def produce(rows):
    out = {{}}
    for {header}
        out[key] = [row[key] for row in rows] if isinstance(value, str) else value
    return out
"""
    assert [each.fix for each in project.check(code)] == ["unsafe"]
    rows = [{"id": "a", "step": 1}, {"id": "b", "image": "cat", "step": 2}]
    fixed = project.fixed(code, unsafe=True)
    assert collator(fixed)(rows) == {"id": ["a", "b"], "step": 1, "image": [None, "cat"]}


def test_rows_may_be_tensordicts_which_do_not_iterate_over_their_keys(project):
    fixed = project.fixed(COLLATORS["variable"])
    rows = [TensorDict({"id": torch.tensor(0)}), TensorDict({"id": torch.tensor(1), "x": torch.tensor(2)})]
    assert collator(fixed)(rows) == {"id": [0, 1], "x": [None, 2]}


@pytest.mark.parametrize(
    "picked",
    [
        "key in rows[0] if isinstance(rows[0][key], str)",
        "key, cell in rows[0].items() if isinstance(cell, str)",
    ],
)
def test_keys_that_are_picked_by_their_value_are_picked_from_every_row(project, picked):
    code = f"""
        def produce(rows):
            keys = [key for {picked}]
            return {{key: [row[key] for row in rows] for key in keys}}
    """
    rows = [{"id": "a", "step": 1}, ROWS[1]]
    assert collator(project.fixed(code, unsafe=True))(rows) == {"id": ["a", "b"], "image": [None, "cat"]}


@pytest.mark.parametrize("reset", ["columns = defaultdict(list)", "columns.clear()"])
def test_columns_that_start_again_within_the_loop(project, reset):
    fixed = project.fixed(f"""
        def produce(rows):
            columns = defaultdict(list)
            for index, row in enumerate(rows):
                for key, value in row.items():
                    columns[key].append(value)
                if index % 3 == 2:
                    yield dict(columns)
                    {reset}
    """)
    assert list(collator(fixed)(ROWS * 2)) == [{"id": ["a", "b", "c"], "image": [None, "cat", None]}] * 2


def test_rows_that_arrive_asynchronously(project):
    async def arriving():
        for row in ROWS:
            yield row

    code = COLLATORS["defaultdict"].replace("def ", "async def ").replace("for row", "async for row")
    assert asyncio.run(collator(project.fixed(code))(arriving()))["image"] == [None, "cat", None]


def test_columns_that_an_object_keeps(project):
    code = """
        class Buffer:
            def __init__(self):
                self.columns = defaultdict(list)

            def add(self, rows):
                for row in rows:
                    for key, value in row.items():
                        self.columns[key].append(value)
    """
    buffer = executed(project.fixed(code, unsafe=True), defaultdict=defaultdict)["Buffer"]()
    buffer.add(ROWS[:1])
    buffer.add(ROWS[1:])
    assert buffer.columns == {"id": ["a", "b", "c"], "image": [None, "cat", None]}


@pytest.mark.parametrize(
    "merge",
    [
        "for shard in shards:\n        for key, cells in shard.items():\n            out[key].extend(cells)",
        "for key in shards[0]:\n        for shard in shards:\n            out[key].extend(shard[key])",
        "out = {key: [cell for shard in shards for cell in shard[key]] for key in shards[0]}",
        "out = {key: sum((shard[key] for shard in shards), []) for key in shards[0]}",
    ],
)
def test_a_shard_that_lacks_a_column_gets_none_for_each_of_its_rows(project, merge):
    code = f"def produce(shards):\n    out = defaultdict(list)\n    {merge}\n    return out\n"
    merged = collator(project.fixed(code, unsafe=True))(
        [{"id": ["a", "b"]}, {"id": ["c"], "image": ["cat"]}] * 2
    )
    assert merged == {"id": ["a", "b", "c"] * 2, "image": [None, None, "cat"] * 2}


def test_keys_that_are_also_used_as_a_set_stay_one(project):
    code = """
        def produce(rows):
            keys = rows[0].keys()
            return {key: [row[key] for row in rows] for key in keys}, keys - {"id"}
    """
    assert collator(project.fixed(code, unsafe=True))(ROWS)[1] == {"image"}


@pytest.mark.parametrize("use", ['[each.lower() for each in columns["image"]]', 'len(columns["image"])'])
def test_a_later_use_of_a_column_in_the_collator_makes_the_fix_unsafe(project, use):
    code = dedented(COLLATORS["defaultdict"]).replace("    return", f"    seen = {use}\n    return")
    assert project.check(code)[0].risks == ["line 6 reads a column that may now be longer and hold None"]


def test_columns_that_the_branches_name_are_in_every_shard(project):
    code = dedented(COLLATORS["named"]).replace(
        "    return", '        else:\n            columns["text"].append(row["id"])\n    return'
    )
    assert collator(project.fixed(code))(ROWS[:1]) == {"id": ["a"], "image": [None], "text": ["a"]}


def test_a_table_that_is_looked_up_by_the_key_makes_the_fix_unsafe(project):
    (finding,) = project.check(COLLATORS["comprehension"].replace("{key:", "{NAMES[key]:"))
    assert finding.risks == ["`NAMES[key]` may raise for a new key"]


@pytest.mark.parametrize(
    ("form", "line", "fix"),
    [
        ("comprehension", 'return "image" in data', "unsafe"),
        ("defaultdict", 'return [each.size for each in data["image"]]', "unsafe"),
        ("defaultdict", 'return len(data["id"])', "safe"),
    ],
)
def test_a_function_that_takes_data_may_be_given_the_columns(project, form, line, fix):
    project.write("train.py", f"def step(data):\n    {line}\n")
    assert project.check(COLLATORS[form])[0].fix == fix


def test_a_column_that_was_never_short_may_be_used_freely(project):
    project.write("train.py", 'def step(rows):\n    return encode(produce(rows)["name"])\n')
    assert project.check(COLLATORS["named"].replace('columns["id"]', 'columns["name"]'))[0].fix == "safe"


@pytest.mark.parametrize(
    "body",
    [
        "out = {key: list(map(lambda row: row[key], rows)) for key in rows[0]}",
        "out = {key: [value] for key, value in rows[0].items()}\n"
        "    for row in rows[1:]:\n        for key in out:\n            out[key].append(row[key])",
    ],
    ids=["map", "opened with the first row"],
)
def test_other_ways_to_go_through_the_rows(project, body):
    fixed = project.fixed(f"def produce(rows):\n    {body}\n    return out\n", unsafe=True)
    for rows in map(list, itertools.permutations(ROWS)):
        assert collator(fixed)(rows) == {key: [row.get(key) for row in rows] for key in ("id", "image")}


def test_defaultdict_under_another_name(project):
    code = "from collections import defaultdict as dd\n" + dedented(COLLATORS["defaultdict"])
    assert collator(project.fixed(code.replace("defaultdict(", "dd(")))(ROWS)["image"] == [None, "cat", None]
