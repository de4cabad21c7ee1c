"""The settings that the manual says to paste."""

import json
import re
import sys

from mypy_runs import PLUGIN
from overlays import REPO
from wheels import run

MANUAL = REPO / "docs/mypy-and-pre-commit.md"
SHAPES = """\
from __future__ import annotations

from jaxtyping import Float
from torch import Tensor

two_names: Float[Tensor, "b seq"]
with_space: Float[Tensor, " b"]
without_space: Float[Tensor, "b"]
deliberate = 1  # noqa: BP201
"""


def toml_blocks():
    return re.findall(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)


def test_the_plugin_line_is_the_one_that_is_tested():
    assert f"[tool.mypy]\n{PLUGIN}\n" in toml_blocks()


def test_ruff_accepts_shape_strings_and_our_codes_with_the_settings(tmp_path):
    def findings(settings):
        (tmp_path / "pyproject.toml").write_text(f'{settings}\nselect = ["F", "RUF", "UP"]\n')
        output = run(sys.executable, "-m", "ruff", "check", "--output-format=json", cwd=tmp_path, status=1)
        return {(item["location"]["row"], item["code"]) for item in json.loads(output)}

    (tmp_path / "shapes.py").write_text(SHAPES)
    (documented,) = (block for block in toml_blocks() if "ruff" in block)
    assert findings(documented) == {(8, "F821"), (8, "UP037")}
    assert findings("[tool.ruff.lint]") == {
        (6, "F722"),
        (7, "F722"),
        (8, "F821"),
        (8, "UP037"),
        (9, "RUF102"),
    }
