"""Every Python snippet of the manual runs, and every error that it quotes is what the code says."""

import re
import sys
import types

import pytest
from overlays import REPO

from batchpact.contracts import ContractError

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]
# A snippet, and the error that is shown right after it, if it ends in one.
SNIPPET = re.compile(
    r"^```python\n(.*?)^```\n(?:\n```text\nContractError: (.*?)\n```)?", re.DOTALL | re.MULTILINE
)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if SNIPPET.search(p.read_text())], ids=lambda page: page.name
)
def test_snippets_run(page, tmp_path, monkeypatch):
    module = types.ModuleType(f"docs_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    for snippet, quoted_error in SNIPPET.findall(page.read_text()):
        code = compile(snippet, page.name, "exec")
        if not quoted_error:
            exec(code, vars(module))
            continue
        with pytest.raises(ContractError) as caught:
            exec(code, vars(module))
        assert str(caught.value) == quoted_error


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
