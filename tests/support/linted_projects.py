"""A scratch project on disk, for the tests of `check` and `fix`."""

import io
import textwrap
from pathlib import Path

import pytest

from batchpact.cli.main import main
from batchpact.codemods.workspace import Workspace

PYPROJECT = '[project]\nname = "trainer"\ndependencies = ["batchpact"]\n'

FAULTY = """\
def collate(rows):
    batch = {"prompts": [row["prompt"] for row in rows]}
    if any("image" in row for row in rows):
        batch["images"] = [row.get("image") for row in rows]
    return batch
"""

MENDED = """\
def collate(rows):
    batch = {"prompts": [row["prompt"] for row in rows]}
    batch["images"] = [row.get("image") for row in rows]
    return batch
"""


def dedented(code):
    return textwrap.dedent(code).lstrip("\n")


class Project:
    def __init__(self, root: Path, pyproject=PYPROJECT, extra=()):
        """`extra` are rules to run beside the default ones."""
        self.root, self.extra = root, extra
        (root / ".git").mkdir(parents=True, exist_ok=True)
        self.write("pyproject.toml", pyproject)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else dedented(content).encode())
        return path

    def check(self, code):
        path = self.write("producer.py", code)
        return Workspace([self.root], extend_select=self.extra).check(path)

    def verdicts(self, code):
        return [(each.code, each.fix) for each in self.check(code)]

    def fixed(self, code, *, unsafe=False):
        path = self.write("producer.py", code)
        return Workspace([self.root], extend_select=self.extra).fix(path, unsafe=unsafe).data.decode()

    def run(self, *arguments, stdin=b""):
        """The exit status, stdout and stderr of the command, run in the project's folder."""
        streams = [io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="") for data in (stdin, b"", b"")]
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.root)
            for name, stream in zip(("stdin", "stdout", "stderr"), streams, strict=True):
                patch.setattr(f"sys.{name}", stream)
            status = main(list(map(str, arguments)))
        for stream in streams[1:]:
            stream.flush()
        return status, *(stream.buffer.getvalue().decode() for stream in streams[1:])


def executed(code, **names):
    namespace = dict(names)
    exec(dedented(code), namespace)
    return namespace
