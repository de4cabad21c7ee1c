"""The names, signatures and commands of release 0.1.0. They may be added to, but not removed or changed."""

import json
from pathlib import Path

import pytest
from released_batches import MARKERS
from released_interface import export_breaks, exports, parameter_breaks, parameters, usage

SAMPLES = Path(__file__).parent / "samples"
EXPORTS = json.loads((SAMPLES / "exports.json").read_text())
COMMANDS = json.loads((SAMPLES / "commands.json").read_text())
# How the operations talk to a marker. These have no underscore, but no user can use them.
MARKER_HOOKS = {"cells", "column", "holds_for", "like", "makes_cells", "per_row", "reaches_into_mappings"}


@pytest.fixture(scope="module")
def today():
    return exports()


@pytest.mark.parametrize("name", EXPORTS)
def test_an_exported_name_can_be_used_as_before(name, today):
    released = EXPORTS[name]
    if name in {f"batchpact.contracts.{type(marker).__name__}" for marker in MARKERS}:
        members = {key: value for key, value in released["members"].items() if key not in MARKER_HOOKS}
        released = released | {"members": members}
    assert export_breaks(released, today.get(name)) == []


@pytest.mark.parametrize("name", COMMANDS)
def test_a_subcommand_takes_what_it_took(name):
    released, now = COMMANDS[name], usage(name)
    assert set(released["flags"]) <= set(now["flags"])
    assert now["arguments"] == released["arguments"]


@pytest.mark.parametrize(
    ("later", "is_compatible"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a, b=1, d=3, *, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b=1.0, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda z, b=1, *, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_only_new_optional_parameters_count_as_compatible(later, is_compatible):
    breaks = parameter_breaks(parameters(lambda a, b=1, *, c=2: None), parameters(later))
    assert (not breaks) == is_compatible
