"""Second versions of some packages, which `make test` installs beside the virtual environment's own."""

import os
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]


def overlay_env(name):
    """An environment in which subprocesses import the overlay `name` first."""
    folder = Path(sys.prefix, "overlays", name)
    assert folder.is_dir(), f"{folder} is missing: run `make test`"
    return {**os.environ, "PYTHONPATH": str(folder)}
