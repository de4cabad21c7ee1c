"""No verdict depends on layout, on comments or on what a local is called."""

import ast
import io
import random
import tokenize

import collator_forms
import producer_forms
import pytest
from linted_projects import Project, dedented

from batchpact.codemods.rules import RULES

EXAMPLES = {
    f"{code} {each.title}": each.before
    for code, rule in RULES.items()
    for each in (*rule.failing, *rule.passing)
    if code != "BP001"  # which is about comments
}
for module, groups in (
    (producer_forms, "SAFE UNSAFE BY_HAND FILTERED QUIET"),
    (collator_forms, "SILENT RAISING QUIET"),
):
    for group in groups.split():
        EXAMPLES |= {
            f"{module.__name__} {group} {title}": code for title, code in getattr(module, group).items()
        }
# A returned dict of lists, with nothing to tell it from a batch but its name.
TIES = {"producer_forms QUIET metrics"}

NAMES = ["sample", "row", "rows", "batch", "item", "x", "data", "out", "flag", "keys", "output", "example"]
COMMENTS = [
    "# one list object for each key",
    "# rows = [convert(row) for row in table]",
    "# metrics",
    "# t._ragged_idx = 2",
]


def renamed(code, chance):
    tree = ast.parse(code)
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        nodes = [node for node in ast.walk(function) if isinstance(node, ast.Name | ast.arg)]
        spelled = {node: getattr(node, "id", None) or node.arg for node in nodes}
        bound = {spelled[node] for node in nodes if not isinstance(getattr(node, "ctx", None), ast.Load)}
        bound = sorted(bound - {"self", "cls"})
        free = [name for name in NAMES if name in bound or name not in spelled.values()]
        new = dict(
            zip(bound, chance.sample(free + [f"v{n}" for n in range(len(bound))], len(bound)), strict=True)
        )
        for node, name in spelled.items():
            setattr(node, "id" if isinstance(node, ast.Name) else "arg", new.get(name, name))
    return ast.unparse(tree)


def respaced(code, chance):
    """With spaces, line breaks inside brackets, and comments."""
    pieces, depth, indent, starts = [], 0, 0, True
    for kind, word, *_ in tokenize.generate_tokens(io.StringIO(ast.unparse(ast.parse(code)) + "\n").readline):
        indent += (kind == tokenize.INDENT) - (kind == tokenize.DEDENT)
        if kind == tokenize.NEWLINE:
            pieces.append(
                chance.choice(["\n", f"  {chance.choice(COMMENTS)}\n", f"\n{chance.choice(COMMENTS)}\n"])
            )
            starts = True
        elif word.strip():
            gaps = [" ", "  ", *([f"  {chance.choice(COMMENTS)}\n"] if depth else [])]
            pieces.append(("\t" * indent if starts else chance.choice(gaps)) + word)
            depth += (word in "([{") - (word in ")]}")
            starts = False
    return "".join(pieces)


@pytest.mark.parametrize("title", EXAMPLES)
def test_a_respelled_example_gets_the_same_verdicts(tmp_path, title):
    project, code, chance = (
        Project(tmp_path, extra=("BP2",)),
        dedented(EXAMPLES[title]),
        random.Random(title),
    )
    expected = project.verdicts(code)
    assert project.verdicts(respaced(code, chance)) == expected
    for _ in range(0 if title in TIES else 2):
        assert project.verdicts(respaced(renamed(code, chance), chance)) == expected
