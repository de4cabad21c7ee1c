"""Whatever the control flow of a declared producer, its fix leaves one key set and the old values."""

import contextlib
import itertools
import random
import textwrap

import pytest
from linted_projects import Project, executed

KEYS = ("image", "video")
ROWS = [{"id": "a"}, {"id": "b", "image": "cat"}, {"id": "c", "video": "run"}]
INPUTS = [(list(rows), mode) for rows in itertools.product(ROWS, repeat=2) for mode in (0, 1, 2)]

CONDITIONS = [
    'any("{key}" in row for row in rows)',
    'all("{key}" in row for row in rows)',
    '"{key}" in rows[0]',
    '"{key}" not in rows[0]',
    'mode and "{key}" in rows[0]',
    "mode == 1",
]
COLUMNS = ['[row.get("{key}") for row in rows]', '[row["{key}"] for row in rows]']
STATEMENTS = [
    'out["{key}"] = {column}',
    'out["{key}"] = {column}',
    'out.setdefault("{key}", {column})',
    'out.update({{"{key}": {column}}})',
    "out.update({key}={column})",
    'out |= {{"{key}": {column}}} if {condition} else {{}}',
    'out["{key}"] = {column} if {condition} else None',
    'out["{key}"] = {column} if {condition} else []',
    "mode and out.update({key}={column})",
    'out.pop("{key}", None)',
    'taken = out.pop("{key}", None)',
]
EXITS = ["return out", 'return {{"id": ids, "{key}": {column}}}', 'return {{"id": ids}}']
FORKS = [
    "if {condition}:\n{0}",
    "if {condition}:\n{0}\nelse:\n{1}",
    "if {condition}:\n{0}\nelif mode == 2:\n{1}",
    "match mode:\n    case 0:\n{2}\n    case 1:\n{3}",
    "match mode:\n    case 0:\n{2}\n    case _:\n{3}",
    "try:\n{0}\nexcept KeyError:\n    pass",
    "try:\n{0}\nexcept KeyError:\n{1}",
    "with suppress(KeyError):\n{0}",
    'for each in rows:\n    if "{key}" in each:\n{2}',
]


def block(chance, depth, indent):
    lines = [statement(chance, depth) for _ in range(chance.choice((1, 1, 2)))]
    if depth < 2 and chance.random() < 0.2:
        lines.append(filled(chance, chance.choice(EXITS)))
    return textwrap.indent("\n".join(lines), "    " * indent)


def statement(chance, depth):
    if depth and chance.random() < 0.4 * depth:
        blocks = (block(chance, depth - 1, indent) for indent in (1, 1, 2, 2))
        return filled(chance, chance.choice(FORKS), *blocks)
    return filled(chance, chance.choice(STATEMENTS))


def filled(chance, template, *blocks):
    key = chance.choice(KEYS)
    column, condition = (chance.choice(each).format(key=key) for each in (COLUMNS, CONDITIONS))
    return template.format(*blocks, key=key, column=column, condition=condition)


def random_producer(seed):
    return (
        "def produce(rows, mode):  # batchpact: producer\n"
        '    ids = [row["id"] for row in rows]\n'
        '    out = {"id": ids}\n'
        f"{block(random.Random(seed), 2, 1)}\n"
        "    return out\n"
    )


class Row(dict):
    missed = False

    def __missing__(self, key):
        self.missed = True
        raise KeyError(key)


def results(code):
    """By input, for those on which it does not raise: the batch, and whether an error was caught."""
    produce = executed(code, suppress=contextlib.suppress)["produce"]
    found = {}
    for place, (rows, mode) in enumerate(INPUTS):
        own = list(map(Row, rows))
        with contextlib.suppress(KeyError):
            found[place] = produce(own, mode), any(row.missed for row in own)
    return found


@pytest.mark.parametrize("seed", range(60))
def test_a_random_producer(tmp_path, seed):
    project, code = Project(tmp_path), random_producer(seed)
    fixed = project.fixed(code, unsafe=True)
    old, new = results(code), results(fixed)
    assert old.keys() <= new.keys()
    assert len({frozenset(batch) for batch, _ in new.values()}) <= 1
    assert all(len(column or ()) == 2 for batch, _ in new.values() for column in batch.values())
    for place, (before, caught) in old.items():
        assert caught or all(new[place][0][key] == column for key, column in before.items() if column)
    assert project.check(fixed) == []


def test_a_list_is_no_safe_fill_for_what_may_be_one_samples_own_value(tmp_path):
    assert Project(tmp_path).verdicts("""
        class Sample:
            def to_dict(self):  # batchpact: producer
                out = {"messages": [each.strip() for each in self.messages]}
                if self.image is not None:
                    out["image"] = self.image
                return out
    """) == [("BP201", "unsafe")]
