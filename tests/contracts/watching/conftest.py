import pytest
from watched import importable, write


@pytest.fixture
def module(tmp_path):
    """Writes `trainer.py`, and imports it."""
    with importable(tmp_path) as load:
        yield lambda source, name="trainer": load(write(tmp_path / f"{name}.py", source).stem)
