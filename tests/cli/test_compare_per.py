import json
import math
import shutil
import struct
import subprocess
import sys

import pytest
from overlays import REPO

from batchpact.cli.main import main
from batchpact.contracts.replay import PrioritizedSampler

SAMPLE = REPO / "tests/contracts/replay/samples/dump_v1"
TREE = [0, 10, 3, 7, 1, 2, 3, 4]


def u32(*values):
    return struct.pack(f"<{len(values)}I", *values)


def tree(**changes):
    """TREE as f32, where `at3=1` moves entry 3 up by one ulp and `at3=1.0` sets it."""
    words = [struct.pack("<f", value) for value in TREE]
    for name, change in changes.items():
        index = int(name.removeprefix("at"))
        bits = int.from_bytes(words[index], "little")
        words[index] = struct.pack("<f", change) if isinstance(change, float) else u32(bits + change)
    return b"".join(words)


def write(folder, step, **buffers):
    folder.mkdir(exist_ok=True)
    for name, content in {"prng": u32(1, 2), "indices": u32(0, 3, 3), "tree": tree(), **buffers}.items():
        (folder / f"step_{step}_{name}.bin").write_bytes(content)


@pytest.fixture
def a(tmp_path):
    for step in (0, 2, 10):
        write(tmp_path / "a", step)
    return tmp_path / "a"


@pytest.fixture
def b(a):
    return shutil.copytree(a, a.with_name("b"))


@pytest.fixture
def compare(capsys):
    def run(*words):
        status = main(["compare-per", *map(str, words)])
        return status, "".join(capsys.readouterr())

    return run


def test_identical_runs_list_every_step_in_numeric_order(compare, a, b):
    (a / "notes.txt").write_text("other files are ignored")
    lines = [f"step {step}: prng equal, indices equal, tree equal\n" for step in (0, 2, 10)]
    assert compare(a, b, "--b-size", 3) == (0, "".join(lines) + "\nThe runs are identical over 3 steps.\n")


def test_the_whole_report_of_a_divergence(compare, a, b):
    write(b, 2, tree=tree(at1=2, at3=-1), indices=u32(0, 2, 3))
    write(b, 10, prng=u32(1, 9))
    status, output = compare(a, b)
    assert status == 1
    assert output.partition("Remedy: Keep the sums in integers")[0].splitlines() == [
        "step 0: prng equal, indices equal, tree equal",
        "step 2:",
        "  prng    equal",
        "  indices first differs at [1]: 3 != 2",
        "  tree    first differs at [1] (root): 10.0 (0x41200000) != 10.0000019 (0x41200002)",
        "step 10:",
        "  prng    first differs at [1]: 2 != 9",
        "  indices equal",
        "  tree    equal",
        "",
        "Diverged at step 2.",
        "HYPOTHESIS C: tree rebuild",
        "Only sums differ, over equal leaves: 2 sums differ by up to 2 ulps.",
    ]


@pytest.mark.parametrize(
    ("buffers", "verdict", "finding"),
    [
        ({"prng": u32(1, 3), "indices": u32(1, 1, 1), "tree": tree(at1=1)}, "A: seeding", "different states"),
        ({"indices": u32(0, 0, 3)}, "B: tree walk", "gave different indices"),
        ({"indices": u32(1, 2, 3)}, "B: tree walk", "gave different indices"),
        ({"indices": u32(3, 0, 3)}, "B: tree walk", "the same indices in another order"),
        ({"tree": tree(at3=1)}, "C: tree rebuild", "equal leaves: 1 sum differs by 1 ulp."),
        ({"tree": tree(at4=-5)}, "C: tree rebuild", "1 leaf differs by 5 ulps; 0 sums differ."),
        ({"tree": tree(at1=1, at5=3, at7=1)}, "C: tree rebuild", "2 leaves differ by up to 3 ulps; 1 sum"),
        ({"tree": tree(at4=-1.0)}, "C: tree rebuild", f"by {2 * 0x3F800000 + 1} ulps"),
        ({"tree": tree(at7=math.nan)}, "C: tree rebuild", "1 leaf differs (1 with a NaN)"),
        ({"tree": tree(at0=1)}, "C: tree rebuild", "the unused entry before the root"),
    ],
)
def test_verdicts(compare, a, b, buffers, verdict, finding):
    write(b, 2, **buffers)
    status, output = compare(a, b)
    assert status == 1 and output.count("HYPOTHESIS") == 1
    assert f"HYPOTHESIS {verdict}\n" in output and finding in output and "Remedy: " in output


def test_bits_are_compared_not_values(compare, a, b):
    write(a, 0, tree=tree(at4=math.nan, at5=0.0))
    write(b, 0, tree=tree(at4=math.nan, at5=0.0))
    assert compare(a, b)[0] == 0
    write(b, 0, tree=tree(at4=math.nan, at5=-0.0))
    status, output = compare(a, b)
    assert status == 1 and "[5] (leaf 1): 0.0 (0x00000000) != -0.0 (0x80000000)" in output
    write(b, 0, tree=tree(at4=-math.nan, at5=0.0))
    assert compare(a, b)[0] == 1


def test_differences_are_found_across_blocks(compare, a, b):
    count = 100_000
    write(a, 0, indices=u32(*range(count)), tree=bytes(8 * count))
    write(
        b, 0, indices=u32(*range(20_000), count - 1, *range(20_001, count - 1), 20_000), tree=bytes(8 * count)
    )
    assert (
        "first differs at [20000]: 20000 != 99999" in (output := compare(a, b)[1])
        and "another order" in output
    )
    write(
        b,
        0,
        indices=u32(*range(count)),
        tree=bytes(4 * count - 4) + u32(3, 1) + bytes(4 * count - 8) + u32(7),
    )
    assert "2 leaves differ by up to 7 ulps; 1 sum differs by 3 ulps" in compare(a, b)[1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "step_2_tree.bin").unlink(), "step_2_tree.bin is missing"),
        (lambda run: write(run, 1), "step_1_prng.bin is missing"),
        (lambda run: write(run, "02"), "holds step 2 twice"),
        (lambda run: write(run, 2, prng=b"12345"), "not a whole number of u32"),
        (lambda run: write(run, 2, indices=u32(0, 3)), "has 3 entries, but"),
        (lambda run: write(run, 2, indices=b""), "is empty"),
        (lambda run: write(run, 2, tree=tree()[:-4]), "not twice a capacity"),
        (lambda run: (run / "step_2_prng.bin").unlink() or (run / "step_2_prng.bin").mkdir(), "not a file"),
    ],
)
def test_what_was_not_compared_is_an_error_unless_an_earlier_step_diverged(compare, a, b, damage, message):
    damage(b)
    write(b, 10, prng=u32(7, 7))
    status, output = compare(a, b)
    assert status == 2 and message in output and "HYPOTHESIS" not in output and "identical" not in output
    write(b, 0, prng=u32(7, 7))
    status, output = compare(a, b)
    assert status == 1 and message in output and "Diverged at step 0" in output


def test_a_step_that_is_both_incomplete_and_different_gets_no_verdict(compare, a, b):
    write(b, 2, indices=u32(1, 1, 1))
    for run in (a, b):
        (run / "step_2_tree.bin").unlink()
    assert compare(a, b)[0] == 2


def test_folders_without_steps_are_errors(compare, a, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    for other, message in [
        (empty, "holds no steps"),
        (tmp_path / "absent", "does not exist"),
        (a / "step_0_prng.bin", "is not a folder"),
    ]:
        for pair in [(a, other), (other, other)]:
            status, output = compare(*pair)
            assert status == 2 and message in output


def test_the_batch_size_is_checked_when_given(compare, a, b):
    status, output = compare(a, b, "--b-size", 4)
    assert status == 2 and "has 3 indices, but --b-size is 4" in output
    with pytest.raises(SystemExit, match="2"):
        compare(a, b, "--b-size", 0)


def test_a_folder_compared_with_itself_is_pointed_out(compare, a):
    assert "note: RUN_A and RUN_B are the same folder" in compare(a, a)[1]


def test_json(compare, a, b):
    write(b, 2, tree=tree(at6=math.inf))
    status, output = compare(a, b, "--format", "json")
    report = json.loads(output, parse_constant=pytest.fail)
    assert (status, report["version"], report["status"], report["error"]) == (1, 1, "diverged", None)
    assert [step["step"] for step in report["steps"]] == [0, 2, 10]
    assert report["steps"][1]["prng"] == {"status": "equal"}
    assert report["steps"][1]["tree"] == {
        "status": "differs",
        "index": 6,
        "a": {"value": 3.0, "bits": "0x40400000"},
        "b": {"value": "inf", "bits": "0x7f800000"},
    }
    verdict = report["verdict"]
    assert (verdict["step"], verdict["hypothesis"], verdict["cause"]) == (2, "C", "tree rebuild")
    assert verdict["details"]["leaves"] == {"differing": 1, "max_distance": 0x3F400000, "with_nan": 0}

    status, output = compare(a, b / "absent", "--format", "json")
    assert (status, json.loads(output)["status"]) == (2, "error")


def dump_run(folder, *, seed=0, alpha=0.6, capacity=100, priority=2.0):
    sampler = PrioritizedSampler(capacity, seed=seed, alpha=alpha)
    sampler.add(50)
    sampler.dump(folder, 0)
    sampler.update([9], [priority])
    sampler.sample(4)
    sampler.dump(folder, 1)
    return folder


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({}, 0, "identical over 2 steps"),
        ({"seed": 1}, 1, "Diverged at step 0.\nHYPOTHESIS A"),
        ({"priority": 3}, 1, "Diverged at step 1.\nHYPOTHESIS C: tree rebuild\nThe leaves differ: 1 leaf"),
        ({"alpha": 0.5}, 1, "note: the runs differ in alpha: 0.6 != 0.5"),
        ({"capacity": 1000}, 2, "can't be compared"),
    ],
)
def test_our_own_dumps(compare, tmp_path, options, status, message):
    found, output = compare(dump_run(tmp_path / "a"), dump_run(tmp_path / "b", **options))
    assert found == status and message in output


def test_the_version_1_sample_is_read_by_its_manifest(compare, tmp_path, a):
    copy = shutil.copytree(SAMPLE, tmp_path / "copy")
    nodes = list(struct.unpack("<32q", (copy / "step_3_tree.bin").read_bytes()))
    nodes[16 + 5] += 2**40
    (copy / "step_3_tree.bin").write_bytes(struct.pack("<32q", *nodes))
    status, output = compare(SAMPLE, copy)
    assert status == 1 and "[21] (leaf 5)" in output and f"1 leaf differs by {2**40} units" in output
    assert compare(SAMPLE, a)[0] == 2
    (copy / "step_3_tree.bin").write_bytes(bytes(80))
    assert "the manifest gives 32" in compare(copy, copy)[1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "upgrade it"),
        ('"version": 1', '"version": "1"', "its version is '1', not a whole number"),
        ('"types"', '"kinds"', "it lacks 'types'"),
        ('"i64"', '"f16"', "types must be"),
        ('"i64"', "[]", "is damaged"),
        ('"little"', '"big"', "little-endian"),
        ('"nodes": 32', '"nodes": "32"', "don't fit"),
        ("}\n}", "}", "not valid JSON"),
    ],
)
def test_a_damaged_manifest_is_an_error(compare, tmp_path, old, new, message):
    manifest = shutil.copytree(SAMPLE, tmp_path / "copy") / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    status, output = compare(manifest.parent, manifest.parent)
    assert status == 2 and message in output


def test_a_trainers_own_manifest_is_not_mistaken_for_ours(compare, a, b):
    (a / "manifest.json").write_text('{"version": 7, "git": "1f3a"}')
    assert compare(a, b)[0] == 0


def test_gigabyte_dumps_need_little_memory_and_neither_torch_nor_numpy(a, b):
    for run, last in ((a, 0), (b, 3)):
        with (run / "step_10_tree.bin").open("wb") as sparse:
            sparse.seek(2**30 - 4)
            sparse.write(u32(last))
    script = """if True:
        import sys, tracemalloc
        sys.modules.update(torch=None, numpy=None)
        tracemalloc.start()
        from batchpact.cli.main import main
        print(main(sys.argv[1:]), tracemalloc.get_traced_memory()[1])
    """
    command = [sys.executable, "-c", script, "compare-per", a, b]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    status, peak = map(int, output.splitlines()[-1].split())
    assert status == 1 and f"(leaf {2**27 - 1})" in output and "1 leaf differs by 3 ulps" in output
    assert peak < 20e6
