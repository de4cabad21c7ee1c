import enum
import errno
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import released_batches
import safetensors
import torch
from PIL import Image
from replay_batches import Mode, contents, used

from batchpact.contracts import ContractError, Padded
from batchpact.contracts.replay import PrioritizedBuffer, folder, streaming

SAMPLE = Path(__file__).parent / "samples/checkpoint_v1"


@pytest.fixture
def small_parts(monkeypatch):
    """Each row is a part of its own."""
    monkeypatch.setattr(streaming, "SMALLEST_PART", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # it guards against a power cut, and is slow


def plain(first=0, **options):
    buffer = PrioritizedBuffer(4, **options)
    buffer.add({"x": torch.arange(6.0).view(3, 2) + first, "info": {"y": np.arange(3, dtype=np.int16)}})
    return buffer


def state(buffer):
    return contents(buffer.state_dict())


def test_the_version_1_sample_loads_and_continues():
    original, resumed = used(), PrioritizedBuffer(10)
    resumed.load(SAMPLE)
    assert state(resumed) == state(original)
    assert contents(resumed.sample(12)) == contents(original.sample(12))


@pytest.mark.parametrize("name", released_batches.CASES)
def test_every_kind_of_field_and_container_comes_back(name, tmp_path, small_parts):
    case = released_batches.CASES[name]
    original, resumed = case.used(), case.empty()
    original.save(tmp_path)
    assert len(list(tmp_path.glob("*/*.safetensors"))) == len(original)
    resumed.load(str(tmp_path), weights_only=case.weights_only)
    assert released_batches.contents(resumed.state_dict()) == released_batches.contents(original.state_dict())


def test_cells_of_any_plain_type_come_back(tmp_path):
    shared = torch.arange(6)
    cells = [b"\xff", 2**100, -np.inf, "\N{SNOWMAN}\ud800", {"tensor": 1, "\ud800": shared}, (), Mode.GREEDY]
    cells += [
        np.ones(2, ">i2"),
        np.ones((2, 3)).T,
        np.float32(1),
        np.array(2),
        np.zeros((0, 2)),
        torch.float16,
    ]
    cells += [torch.ones(2, 1, dtype=torch.complex128).conj(), torch.tensor(1).to(torch.uint16), shared[::2]]
    original, resumed = PrioritizedBuffer(20), PrioritizedBuffer(20)
    original.add({"cells": cells, "masses": torch.ones(len(cells))})
    original.save(tmp_path)
    resumed.load(tmp_path)
    assert state(resumed) == state(original)


def test_safetensors_reads_the_rows(tmp_path):
    plain().save(tmp_path)
    with safetensors.safe_open(next(tmp_path.glob("*/*.safetensors")), "np") as part:
        assert set(part.keys()) == {"0.x", "0.info.y", "masses", "structure"}
        assert part.get_tensor("0.x").tolist() == [[0, 1], [2, 3], [4, 5]]
        assert contents(part.get_tensor("0.info.y")) == contents(np.arange(3, dtype=np.int16))


def test_opaque_objects_load_only_on_trust(tmp_path):
    original, resumed = PrioritizedBuffer(4), plain()
    original.add({"images": [image := Image.new("RGB", (2, 2), "red")]})
    original.save(tmp_path)
    with pytest.raises(ContractError, match=r"(?s)only pickle can load.*weights_only=False"):
        resumed.load(tmp_path)
    assert state(resumed) == state(plain())
    original.add({"images": [lambda: None]})
    with pytest.raises(ContractError, match="can't be saved"):
        original.save(tmp_path)
    resumed.load(tmp_path, weights_only=False)
    assert resumed.sample(1)[0] == {"images": [image]}


@pytest.mark.parametrize("make", [plain, lambda: PrioritizedBuffer(4)])
@pytest.mark.parametrize(
    ("cell", "changed", "message"),
    [
        (Mode.GREEDY, enum.Enum("Mode", {"OTHER": object()}), "replay_batches:Mode no longer takes"),
        (Fraction(1, 2), None, "class is not defined here.*Fraction"),
    ],
)
def test_a_class_that_has_changed_or_gone_is_named(make, cell, changed, message, tmp_path, monkeypatch):
    (original := PrioritizedBuffer(4)).add({"cells": [cell]})
    original.save(tmp_path)
    name = f"{type(cell).__module__}.{type(cell).__name__}"
    with monkeypatch.context() as patch, pytest.raises(ContractError, match=message):
        patch.setattr(name, changed) if changed else patch.delattr(name)
        (buffer := make()).load(tmp_path, weights_only=False)
    assert state(buffer) == state(make())


def test_an_empty_checkpoint_empties_a_buffer(tmp_path):
    PrioritizedBuffer(4, seed=3).save(tmp_path / "new/folder")
    (buffer := plain()).load(tmp_path / "new/folder")
    assert state(buffer) == state(PrioritizedBuffer(4, seed=3))


def last_part(path):
    return max(path.glob("*/*.safetensors"))


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def link_to_itself(path):
    path.unlink()
    path.symlink_to(path)


def in_manifest(change):
    return lambda path: rewrite(path / folder.MANIFEST, change)


@pytest.mark.parametrize("make", [lambda: plain(first=9), lambda: PrioritizedBuffer(4, seed=9)])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: rewrite(last_part(path), lambda data: data[:-1] + b"?"), "changed since it was saved"),
        (lambda path: rewrite(last_part(path), lambda data: data[:-1]), r"it has \d+ bytes, but had"),
        (lambda path: last_part(path).unlink(), "00002.safetensors: is missing"),
        (lambda path: link_to_itself(last_part(path)), "00002.safetensors: can't be read"),
        (lambda path: shutil.copy(min(path.glob("*/*")), last_part(path)), "changed since it was saved"),
        (in_manifest(lambda text: text[:-9]), "not JSON"),
        (in_manifest(lambda text: b"[" * 10**5), "not JSON"),
        (in_manifest(lambda text: b"[]"), "not a state of this class"),
        (in_manifest(lambda text: text.replace(b'"draws": 0', b'"draws": 1')), "changed since it was saved"),
        (in_manifest(lambda text: text.replace(b'"version": 1', b'"version": 2')), "unknown version"),
        (shutil.rmtree, "has no batchpact-replay.json"),
        (lambda path: plain(alpha=1).save(path), "the same alpha"),
        (lambda path: PrioritizedBuffer(5).save(path), "the same capacity"),
        (lambda path: plain(fields={"x": Padded(1)}).save(path), "another marker"),
    ],
)
def test_a_damaged_or_mismatched_checkpoint_is_refused(make, damage, message, tmp_path, small_parts):
    plain().save(tmp_path)
    damage(tmp_path)
    with pytest.raises(ContractError, match=message):
        (buffer := make()).load(tmp_path)
    assert state(buffer) == state(make())


def test_a_manifest_that_an_editor_saved_again_still_loads(tmp_path):
    plain().save(tmp_path)
    text = json.dumps(json.loads((tmp_path / folder.MANIFEST).read_text()), indent="\t", sort_keys=True)
    (tmp_path / folder.MANIFEST).write_text(text, "utf-8-sig", newline="\r\n")
    (buffer := PrioritizedBuffer(4)).load(tmp_path)
    assert state(buffer) == state(plain())


def test_a_full_disk_leaves_the_last_checkpoint_and_nothing_else(tmp_path, small_parts, monkeypatch):
    plain().save(tmp_path)
    (tmp_path / "notes.txt").write_text("the user's own")
    before = sorted(tmp_path.rglob("*"))

    def fills_up(path, data, write=folder.write_part):
        if path.name == folder.MANIFEST:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(folder, "write_part", fills_up)
    with pytest.raises(OSError, match="No space"):
        plain(first=9).save(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_kill_leaves_the_last_checkpoint_and_the_next_save_clears_up(tmp_path, small_parts):
    plain().save(tmp_path)
    newer, buffer = plain(first=9), PrioritizedBuffer(4)

    def killed_while_saving():
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        newer.save(tmp_path)

    (process := multiprocessing.get_context("fork").Process(target=killed_while_saving)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and len(list(tmp_path.iterdir())) == 3
    buffer.load(tmp_path)
    assert state(buffer) == state(plain())
    newer.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


def test_save_and_load_take_a_tenth_more_memory_than_the_buffer_at_most(tmp_path):
    script = f"""
        import os, re, torch
        from pathlib import Path
        from batchpact.contracts.replay import PrioritizedBuffer

        torch.set_num_threads(1)
        os.fsync = lambda descriptor: None

        def memory(name):
            return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

        def filled(rows):
            buffer = PrioritizedBuffer(rows)
            for _ in range(rows // 8):
                buffer.add({{"x": torch.ones(8, 16384), "cells": [torch.ones(8192)] * 8}})
            return buffer

        for call in (filled(8).save, filled(8).load):  # they import modules
            call({str(tmp_path)!r})
        start, buffer = memory("VmRSS"), filled(1024)
        size = memory("VmRSS") - start
        buffer.save({str(tmp_path)!r})
        buffer.load({str(tmp_path)!r})
        print((memory("VmHWM") - start) / size)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], stdout=subprocess.PIPE, check=True)
    assert 1 <= float(done.stdout) <= 1.1
