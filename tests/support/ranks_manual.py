"""The snippets of docs/ranks.md need a cluster, so the tests that have one run them."""

import re

from overlays import REPO


def snippet_under(heading):
    """The first snippet below a heading, and the text that is shown after it, if any."""
    section = (REPO / "docs/ranks.md").read_text().partition(f"# {heading}\n")[2]
    return re.search(r"```py\n(.*?)```\n(?:\n```text\n(.*?)```)?", section, re.DOTALL).groups()
