"""However a file is saved, its findings are the same, and a fix leaves its other bytes alone."""

import re

import pytest
from linted_projects import FAULTY, MENDED, Project, dedented

from batchpact.codemods.source import MAX_BYTES, SourceError

GROWING = """\
# café
def collate(rows):
    batch = {"é": [row.prompt for row in rows]}
    if any(row.image for row in rows):
        images = [load(row.image) for row in rows]
        batch["images"] = images
%s    return batch
"""
FILL = '    else:\n        batch["images"] = [None] * len(rows)\n'

SAVED = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace("\n", "\r\n", 2).encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: text.replace("# café", "# coding: latin-1 café").encode("latin-1"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "two spaces": lambda text: text.replace("    ", "  ").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "odd separators": lambda text: text.replace("café", "a\u2028b\x0cc\x85").encode() + b"\x0c\n  \n",
}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize("form", SAVED)
def test_a_fix_keeps_the_way_the_file_is_saved(project, form):
    saved = SAVED[form]
    assert [(each.code, each.line) for each in project.check(saved(GROWING % ""))] == [("BP201", 4)]
    assert project.run("fix", "--unsafe-fixes")[0] == 0
    assert (project.root / "producer.py").read_bytes() == saved(GROWING % FILL)


def test_columns_count_characters(project):
    code = 'def f():\n    t = make("é☃"); t._ragged_idx = 2\n'
    assert project.check(code)[0].column == code.splitlines()[1].index("t._") + 1
    assert '    t = make("é☃")\n    t = ragged.repack(t, dim=2)\n' in project.fixed(code, unsafe=True)


@pytest.mark.parametrize(
    "newer",
    [
        "type Rows[T] = list[T]\n",
        "class Box[\n    T: int = int,\n    *Ts,\n](Base): ...\n",
        'name = f"{row["é"]!r:{width}}" f"""{\n  other # why\n}"""\n',
        'greeting = t"hello {name}"\n',
        "try: pass\nexcept* OSError: pass\n",
        "try: pass\nexcept OSError, ValueError: pass\n",
        "def f[T](*args: *Ts) -> tuple[*Ts]: ...\n",
    ],
)
def test_syntax_newer_than_the_running_python_is_checked_and_fixed(project, newer):
    generic = "def collate[T]("
    code = newer + FAULTY.replace("def collate(", generic) + "t._ragged_idx = 2  # noqa\n"
    assert [(each.line, each.column) for each in project.check(code)] == [(newer.count("\n") + 3, 5)]
    assert project.fixed(code) == code.replace(FAULTY[12:], MENDED[12:])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"def f(:\n", "syntax error at line 1"),
        (b"print 'old'\n", "syntax error at line 1"),
        (b"x = 1\ny = 2\nz = '\xe9'\n", "can't be decoded"),
        ("x = 1".encode("utf-16"), "can't be decoded"),
        (b"x = 1\x00", "null bytes"),
        (b"#" * (MAX_BYTES + 1), "larger than the limit of 2 MiB"),
        (b"x = " + b"(" * 5000 + b")" * 5000, "nested more than"),
        (b"x = " + b"1 + " * 1000 + b"1", "nested more than"),
        (b"x = " + b"a." * 20_000 + b"a", "nested more than"),
        (b"type T = int\nx = " + b"-" * 100_000 + b"1", "nested more than"),
        (b"x = (1" + b"\n + 1" * 450 + b")", "nested more than"),
        (b"def f():\n  if (1" + b"\n + 1" * 450 + b"):\n    def g(): 'doc'", "nested more than"),
        (b"@wrap(1" + b"\n + 1" * 450 + b")\ndef f():\n  'doc'", "nested more than"),
        (b"if a: pass\n" + b"elif a: pass\n" * 450, "nested more than"),
    ],
    ids=range(14),
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(project, content, cause):
    with pytest.raises(SourceError, match=cause):
        project.check(content)


def test_a_file_just_within_the_nesting_limit_is_fixed(project):
    deep = "x = " + "1 + " * 390 + "1\n"
    assert project.fixed(deep + FAULTY) == deep + MENDED


def test_no_comment_is_lost(project):
    fixed = project.fixed("""
        def collate(rows):
            # one
            has_images = any(row.image for row in rows)  # two
            batch = {}
            if has_images:  # three
                # four
                batch["images"] = [
                    row.image  # five
                    for row in rows
                ]
                # six
            return batch
    """)
    assert "has_images" not in fixed
    assert re.findall(r"# (\w+)\n", fixed) == ["one", "two", "three", "four", "five", "six"]
    assert "        row.image  # five\n        for row in rows\n    ]\n" in fixed


def test_an_added_item_follows_the_layout_and_leaves_a_comment_with_its_own(project):
    fixed = project.fixed(
        """
        def collate(rows):
            if any(row.image for row in rows):
                return {"ids": [r.id for r in rows], "images": [row.image for row in rows]}
            return {
                "ids": [r.id for r in rows],  # always
            }
    """,
        unsafe=True,
    )
    assert fixed.endswith(
        '{\n        "ids": [r.id for r in rows],  # always\n        "images": [None] * len(rows),\n    }\n'
    )


WRITES = "def f():\n    t = make()\n    t._ragged_idx = 2\n    u = make()\n    u._ragged_idx = 2\n"
IMPORT = "from batchpact.contracts import ragged\n"


@pytest.mark.parametrize(
    ("head", "fixed_head", "name"),
    [
        ("#!/bin/env python\n# about f\n", f"#!/bin/env python\n{IMPORT}\n\n# about f\n", "ragged"),
        ('"""Doc."""\n\n\n', f'"""Doc."""\n\n{IMPORT}\n\n', "ragged"),
        (
            "from __future__ import annotations\n\n\n",
            f"from __future__ import annotations\n\n{IMPORT}\n\n",
            "ragged",
        ),
        (f"{IMPORT[:-1]} as R\n", f"{IMPORT[:-1]} as R\n", "R"),
        ("import ragged\n\n", f"import ragged\n{IMPORT[:-1]} as ragged_\n\n", "ragged_"),
    ],
)
def test_the_import_is_added_once_and_shadows_nothing(project, head, fixed_head, name):
    fixed = project.fixed(head + WRITES, unsafe=True)
    assert fixed.startswith(fixed_head + "def f")
    assert fixed.count(f" = {name}.repack(") == 2
    assert project.fixed(fixed, unsafe=True) == dedented(fixed)
