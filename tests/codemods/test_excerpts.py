"""A file that is parsed around a word gives the same functions, in the same places, as the whole."""

import ast
import importlib.util
from pathlib import Path

import pytest

from batchpact.codemods.analysis.scope import Module

VERL = Path(importlib.util.find_spec("verl").origin).parent
READER = 'def reader(batch):\n    return "images" in batch\n'


def functions_with(word, module):
    return {
        (scope.qualified_name, ast.dump(scope.node, include_attributes=True))
        for scope in module.scopes[1:]
        if word in scope.text
    }


@pytest.mark.parametrize(
    ("before", "hollow"),
    [
        ("def other(\n    a,\n) -> int:\n    return a\n\n# note\n", True),
        ('def other():\n    return """\ndef fake():\n"""\n', True),
        ('EXAMPLE = """\ndef fake():\n    pass\n"""\ndef other():\n    return 1\n', True),
        ('def other():\n    # it\'s """ open\n    return \'#\' + "\\""\n', True),
        ("def other():\n    return 1 + \\\n2\n", True),
        ("@wrap\nasync def other(): return 1\n", True),
        ("class A:\n\tdef other(self):\n\t\treturn 1\n\tsize = 2\n", True),
        ("def other():\n    return [\n1, 2,\n    ]\n", False),
    ],
)
def test_other_functions_are_hollow_unless_their_end_is_unclear(before, hollow):
    whole, part = (Module(Path("a.py"), (before + READER).encode(), around) for around in ("", "images"))
    assert functions_with("images", part) == functions_with("images", whole) != set()
    (other,) = (scope for scope in part.scopes if scope.name == "other")
    assert bool(other.all(ast.Return)) != hollow
    assert [scope.name for scope in part.whole.scopes if scope.all(ast.Return)] == ["other", "reader"]


def test_on_the_source_of_a_trainer():
    found = 0
    for path in sorted((VERL / "trainer").rglob("*.py")):
        whole, part = (Module(path, path.read_bytes(), around) for around in ("", "response_mask"))
        assert functions_with("response_mask", part) == functions_with("response_mask", whole)
        found += len(functions_with("response_mask", part))
    assert found > 20


@pytest.mark.parametrize(
    ("word", "covered"),
    [("batch", True), ("def reader", True), ("rows", False), ("def other", False), ("", False)],
)
def test_an_excerpt_serves_for_another_word_only_if_it_has_all_its_functions(word, covered):
    part = Module(Path("a.py"), f"def other(rows):\n    return rows\n{READER}".encode(), "images")
    assert part.covers(word) == covered
