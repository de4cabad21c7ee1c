import copy
import io
import json
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from replay_model import history, masses, plain

from batchpact.contracts import ContractError
from batchpact.contracts.replay import PrioritizedSampler

SAMPLES = Path(__file__).parent / "samples"


def used(**options):
    sampler = PrioritizedSampler(**{"capacity": 12, "seed": 2**63 + 1, **options})
    history(sampler, rounds=3, batch_size=5)
    return sampler


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_state_loads_with_weights_only_and_continues_with_identical_draws(monkeypatch, device):
    original, stream = used(device=device), io.BytesIO()
    torch.save(original.state_dict(), stream)
    expected = history(original, rounds=2, batch_size=5)
    monkeypatch.delenv("BATCHPACT_BACKEND")
    resumed = PrioritizedSampler(12, seed=99)
    resumed.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    assert history(resumed, rounds=2, batch_size=5) == expected


def test_the_version_1_sample_still_loads_and_is_what_we_write():
    stored = torch.load(SAMPLES / "sampler_v1.pt", weights_only=True)
    assert plain(stored) == plain(used().state_dict())
    resumed = PrioritizedSampler(12)
    resumed.load_state_dict(stored)
    assert plain(resumed.sample(8)) == plain(used().sample(8))


def test_a_state_shares_no_memory_with_a_sampler():
    original, resumed = used(), PrioritizedSampler(12)
    state = original.state_dict()
    before = plain(state)
    resumed.load_state_dict(state)
    original.add(3)
    assert plain(state) == before
    state["masses"].zero_()
    state["last_indices"].zero_()
    assert plain(resumed.state_dict()) == before


def test_an_empty_state_empties_a_used_sampler():
    sampler = used()
    sampler.load_state_dict(PrioritizedSampler(12).state_dict())
    assert history(sampler, rounds=2, batch_size=5) == history(PrioritizedSampler(12), rounds=2, batch_size=5)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_continues_on_its_own(clone):
    original = used()
    twin = clone(original)
    assert history(twin, rounds=2, batch_size=5) == history(original, rounds=2, batch_size=5)


def assert_refused(state, match):
    sampler = used(seed=3)
    with pytest.raises(ContractError, match=match):
        sampler.load_state_dict(state)
    assert history(sampler, rounds=1, batch_size=5) == history(used(seed=3), rounds=1, batch_size=5)


@pytest.mark.parametrize("key", PrioritizedSampler(1).state_dict())
def test_damage_to_any_entry_is_refused_and_changes_nothing(key):
    state = used().state_dict()
    value = state.pop(key)
    assert_refused(state, "state")
    changed = value + "s" if isinstance(value, str) else value + 1
    for damaged in (changed, None, torch.ones(2, 2)):
        assert_refused({**state, key: damaged}, "state")


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda state: {**state, "version": 2}, "unknown version"),
        (lambda state: {**state, "extra": 1}, "has unknown 'extra'"),
        (lambda state: {**state, "masses": state["masses"][:-1]}, "12 entries"),
        (lambda state: {**state, "masses": state["masses"].float()}, "torch.float32"),
        (lambda state: {**state, "masses": -state["masses"]}, "state.masses: is damaged"),
        (lambda state: {**state, "masses": state["masses"].flip(0)}, "changed since it was saved"),
        (lambda state: [state], "found:    list"),
        (lambda state: used(capacity=13).state_dict(), "the same capacity"),
        (lambda state: used(alpha=0.5).state_dict(), "the same alpha"),
        (lambda state: used(max_priority=1e7).state_dict(), "the same max_priority"),
    ],
)
def test_the_refusal_names_the_cause(change, match):
    assert_refused(change(used().state_dict()), match)


def test_every_backend_dumps_the_version_1_sample(device, tmp_path):
    used(device=device).dump(tmp_path / "new" / "run", 3)
    assert files(tmp_path / "new" / "run") == files(SAMPLES / "dump_v1")


def test_the_manifest_is_enough_to_read_a_dump(tmp_path):
    sampler = used(capacity=100)
    draw = sampler.sample(7)
    sampler.dump(str(tmp_path), 0)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    prng, indices, tree = (
        np.fromfile(tmp_path / f"step_0_{name}.bin", {"u32": "<u4", "i64": "<i8"}[kind])
        for name, kind in manifest["types"].items()
    )
    assert prng.tolist() == [1, 2**31, 4, 0]
    assert indices.tolist() == draw.indices.tolist()
    *_, parents, leaves = np.split(tree, manifest["tree"]["level_starts"])
    assert leaves[:100].tolist() == masses(sampler) and tree[0] == leaves.sum()
    assert parents[:13].tolist() == leaves.reshape(-1, manifest["tree"]["fan_out"]).sum(axis=1).tolist()


def test_a_folder_of_other_dumps_is_left_alone(tmp_path):
    used().dump(tmp_path, 0)
    for sampler in (used(alpha=0.5), used()):
        before = files(tmp_path)
        with pytest.raises(ContractError, match="a folder of its own"):
            sampler.dump(tmp_path, 0)
        assert files(tmp_path) == before
        (tmp_path / "manifest.json").unlink(missing_ok=True)


def test_a_full_disk_leaves_no_half_of_a_step(tmp_path):
    sampler = used()
    sampler.dump(tmp_path, 0)
    before, write_bytes = files(tmp_path), Path.write_bytes

    def fail_on_the_tree(path, content):
        write_bytes(path, content)
        if "tree" in path.name:
            raise OSError("No space left on device")

    with mock.patch.object(Path, "write_bytes", fail_on_the_tree), pytest.raises(OSError, match="No space"):
        sampler.dump(tmp_path, 1)
    assert files(tmp_path) == before
