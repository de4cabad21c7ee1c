"""BP101: the rewrites are run on real jagged tensors."""

import pickle

import pytest
import torch
from linted_projects import Project, dedented, executed
from tensordict import TensorDict, tensorclass

EQUAL = [torch.arange(20).view(4, 5) + 100 * row for row in range(3)]
UNEQUAL = [torch.arange(4 * length).view(4, length) for length in (5, 7)]

WRITES = [
    "t._ragged_idx = 2",
    "t._ragged_idx: int = 2",
    "t._ragged_idx += 1",
    "t._ragged_idx, other = 2, 3",
    "other = t._ragged_idx = 2",
    "other = 3; t._ragged_idx = 2",
    "if rows: t._ragged_idx = 2",
    'setattr(t, "_ragged_idx", 2)',
    "setattr(t, TAG, 2)",
    'object.__setattr__(t, "_ragged_idx", 2)',
    't.__setattr__("_ragged_idx", 2)',
    't.__dict__["_ragged_idx"] = 2',
    'vars(t)["_ragged_idx"] = 2',
    "t.__dict__.update(_ragged_idx=2)",
    't.__dict__.update({"_ragged_idx": 2})',
]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def guessed(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def assert_rows(tensor, rows):
    assert [row.tolist() for row in tensor.unbind()] == [row.tolist() for row in rows]
    assert tensor._ragged_idx == 2


@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_corrupted_equal_rows_becomes_a_repack(project, write):
    code = f"""
        TAG = "_ragged_idx"

        def build(rows):
            t = guessed(rows)
            {write}
            return t
    """
    with pytest.raises(RuntimeError):
        executed(code, guessed=guessed)["build"](EQUAL).unbind()
    assert [(each.code, each.fix) for each in project.check(code)] == [("BP101", "unsafe")]
    assert_rows(executed(project.fixed(code, unsafe=True), guessed=guessed)["build"](EQUAL), EQUAL)


@pytest.mark.parametrize(
    "write",
    [
        "for t._ragged_idx in axes: pass",
        "t._ragged_idx, other = pair",
        "load()._ragged_idx = 2",
        "self._ragged_idx = 2",
        't.__dict__ |= {"_ragged_idx": 2}',
        "done = setattr(t, '_ragged_idx', 2)",
        "outer._ragged_idx = 2",
        "rest[0]._ragged_idx = 2",
    ],
)
def test_a_write_with_no_equivalent_assignment_is_reported_without_a_fix(project, write):
    findings = project.check(f"outer = load()\n\ndef mend(self, t, *rest):\n    {write}\n")
    assert [(each.code, each.fix) for each in findings] == [("BP101", None)]


@pytest.mark.parametrize(
    "read",
    ["axis = t._ragged_idx", "t._ragged_idx: int", 'names["_ragged_idx"] = 2', "note = 't._ragged_idx = 2'"],
)
def test_other_uses_of_the_name_are_fine(project, read):
    assert project.check(read) == []


@pytest.mark.parametrize(
    "arguments",
    ["values, offsets", "values, lengths=offsets.diff()", "values, offsets.clone(), jagged_dim=1"],
)
def test_a_folded_write_pads_without_truncating(project, arguments):
    code = f"""
        from torch.nested import nested_tensor_from_jagged as from_jagged

        def build(values, offsets):
            t = from_jagged({arguments})
            t._ragged_idx = 2
            return t
    """
    fixed = project.fixed(code)
    assert "batchpact" not in fixed
    tensor = executed(fixed)["build"](torch.cat(UNEQUAL, dim=1), torch.tensor([0, 5, 12]))
    assert_rows(tensor, UNEQUAL)
    padded = torch.nested.to_padded_tensor(tensor, -1)
    assert padded.shape == (2, 4, 7)
    assert torch.equal(padded[1], UNEQUAL[1])


@pytest.mark.parametrize("write", WRITES[:6] + WRITES[7:])
def test_every_spelling_of_the_write_is_folded(project, write):
    fixed = project.fixed(f"""
        import torch

        TAG = "_ragged_idx"

        def build(values, offsets):
            t = torch.nested.nested_tensor_from_jagged(values, offsets)
            {write}
            return t
    """)
    assert "batchpact" not in fixed
    assert_rows(executed(fixed)["build"](torch.cat(UNEQUAL, dim=1), torch.tensor([0, 5, 12])), UNEQUAL)


def test_a_write_is_not_folded_past_a_use_of_the_tensor(project):
    fixed = project.fixed(
        """
        import torch

        def build(values, offsets):
            t = torch.nested.nested_tensor_from_jagged(values, offsets)
            rank = t.dim()
            t._ragged_idx = rank - 1
            return t
    """,
        unsafe=True,
    )
    assert "t = ragged.repack(t, dim=rank - 1)" in fixed


@pytest.mark.tensordict
@pytest.mark.parametrize("annotation", ["", ": TensorDict"])
@pytest.mark.parametrize("rows", [EQUAL, UNEQUAL], ids=["equal", "unequal"])
def test_the_rewrite_of_an_item_works_on_a_locked_tensordict(project, annotation, rows):
    code = f'def mend(batch{annotation}):\n    batch["positions"]._ragged_idx = 2\n'
    mend = executed(project.fixed(code, unsafe=True), TensorDict=TensorDict)["mend"]
    locked = TensorDict({"positions": guessed(rows)}, [len(rows)]).consolidate()
    sent = pickle.loads(pickle.dumps(locked))
    for batch in (locked, sent, *([] if annotation else [{"positions": guessed(rows)}])):
        was_locked = getattr(batch, "is_locked", False)
        mend(batch)
        assert_rows(batch["positions"], rows)
        assert getattr(batch, "is_locked", False) == was_locked
        again = pickle.loads(pickle.dumps(batch))
        assert again["positions"].values().shape == batch["positions"].values().shape
        mend(again)
        assert_rows(again["positions"], rows)
    assert locked.is_locked


def test_a_repack_is_not_made_unasked_since_the_caller_may_hold_the_tensor(project):
    code = 'def mend(batch):\n    batch["positions"]._ragged_idx = 2\n'
    (finding,) = project.check(code)
    assert "keeps the old tensor" in finding.risks[0]
    assert "without `row_shape`" in finding.risks[1]
    assert project.fixed(code) == dedented(code)


def test_the_row_shape_that_an_annotation_shows_settles_square_values(project):
    code = """
        from __future__ import annotations

        def mend(t: Int[Tensor, "b 4 seq"]):
            t._ragged_idx = 2
            return t
    """
    rows = [torch.arange(4).view(4, 1), torch.arange(12).view(4, 3)]
    square = torch.nested.nested_tensor_from_jagged(torch.cat(rows, 1), torch.tensor([0, 1, 4]), jagged_dim=2)
    square._ragged_idx = 1
    assert_rows(executed(project.fixed(code, unsafe=True))["mend"](square), rows)


@pytest.mark.parametrize(
    ("before", "shape"),
    [
        ("t = torch.nested.as_nested_tensor([x.view(3, -1) for x in t])", ", row_shape=(3, None)"),
        ("assert t.dim() == 3 and t.size(1) == 4", ", row_shape=(4, None)"),
        ("axes = 4; assert t.ndim == 3; assert t.shape[1] == axes", ", row_shape=(4, None)"),
        ("assert t.size(1) == 4", ""),
        ("assert t.dim() == 3", ""),
        ("assert t.dim() == 3 or t.size(1) == 4", ""),
    ],
)
def test_a_row_shape_is_given_only_if_every_other_axis_is_known(project, before, shape):
    fixed = project.fixed(f"def mend(t):\n    {before}\n    t._ragged_idx = 2\n    return t\n", unsafe=True)
    assert f"ragged.repack(t, dim=2{shape})" in fixed


@pytest.mark.tensordict
@pytest.mark.parametrize(
    "item",
    [
        'batch["inputs"]["positions"]',
        'batch["inputs", "positions"]',
        'inputs = batch["inputs"]; inputs["positions"]',
        'inputs = batch.get("inputs"); inputs["positions"]',
        'for inputs in batch.values(): inputs["positions"]',
        'for _, inputs in batch.items(): inputs["positions"]',
    ],
)
def test_the_rewrite_unlocks_the_tensordict_around_the_one_it_writes_to(project, item):
    mend = executed(project.fixed(f"def mend(batch):\n    {item}._ragged_idx = 2\n", unsafe=True))["mend"]
    batch = TensorDict({"inputs": {"positions": guessed(EQUAL)}}, [len(EQUAL)]).consolidate()
    mend(batch)
    assert_rows(batch["inputs", "positions"], EQUAL)
    assert batch.is_locked
    assert batch["inputs"].is_locked


@pytest.mark.tensordict
def test_the_rewrite_works_on_a_part_of_a_locked_tensordict(project):
    mend = executed(project.fixed('def mend(part):\n    part["positions"]._ragged_idx = 2\n', unsafe=True))[
        "mend"
    ]
    batch = TensorDict({"a": {"b": {"positions": guessed(EQUAL)}}}, [len(EQUAL)]).consolidate()
    mend(batch["a", "b"])
    assert_rows(batch["a", "b", "positions"], EQUAL)
    assert batch.is_locked
    assert batch["a", "b"].is_locked
    # A whole that still counted as consolidated would send the old values.
    assert pickle.loads(pickle.dumps(batch))["a", "b", "positions"].values().shape == (4, 15)


@pytest.mark.parametrize(("imports", "parameter"), [("from torch import max", ""), ("", "max")])
def test_there_is_no_fix_where_a_builtin_that_it_calls_is_shadowed(project, imports, parameter):
    (finding,) = project.check(f"""
        import torch
        {imports}

        def build(values, offsets, {parameter}):
            t = torch.nested.nested_tensor_from_jagged(values, offsets)
            t._ragged_idx = 2
            return t
    """)
    assert finding.fix is None
    assert "the builtin `max`" in finding.advice


@tensorclass
class Inputs:
    positions: torch.Tensor


@pytest.mark.tensordict
@pytest.mark.parametrize(
    ("write", "container"),
    [
        ('batch.get("positions")', TensorDict),
        ('t = batch["positions"]; t', TensorDict),
        ('t = batch.get("positions", None)\n    if t is not None: t', TensorDict),
        ("batch.positions", Inputs),
    ],
)
def test_the_mended_tensor_ends_up_in_its_locked_container(project, write, container):
    fixed = project.fixed(f"def mend(batch):\n    {write}._ragged_idx = 2\n", unsafe=True)
    batch = container(positions=guessed(EQUAL), batch_size=[len(EQUAL)]).lock_()
    executed(fixed)["mend"](batch)
    assert_rows(batch.get("positions"), EQUAL)
    assert batch.is_locked


@pytest.mark.parametrize(
    "code",
    [
        "def mend(t):\n    t._ragged_idx = 2\n",
        "def mend(batch):\n    for key, t in batch.items():\n        t._ragged_idx = 2\n    return batch\n",
    ],
)
def test_there_is_no_fix_whose_result_nothing_would_read(project, code):
    assert project.verdicts(code) == [("BP101", None)]


@pytest.mark.parametrize("place", ["data[key]", "data.position_ids"])
def test_there_is_no_fix_that_would_mend_only_a_second_name(project, place):
    code = f"def mend(data, key):\n    t = {place}\n    t._ragged_idx = 2\n    return data\n"
    assert project.verdicts(code) == [("BP101", None)]


@pytest.mark.parametrize(("lengths", "longest"), [(None, 3), (torch.tensor([1, 2]), 2)])
def test_the_fold_takes_lengths_that_are_none(project, lengths, longest):
    fixed = project.fixed("""
        import torch

        def build(values, offsets, lengths):
            t = torch.nested.nested_tensor_from_jagged(values, offsets, lengths)
            t._ragged_idx = 2
            return t
    """)
    assert "_ragged_idx" not in fixed
    assert executed(fixed)["build"](torch.ones(4, 5), torch.tensor([0, 2, 5]), lengths)._max_seqlen == longest


def test_a_write_is_not_folded_into_the_tensor_under_another_key(project):
    assert project.verdicts("""
        def build(out, values, offsets, key, other):
            out[key] = torch.nested.nested_tensor_from_jagged(values, offsets)
            key = other
            out[key]._ragged_idx = 1
    """) == [("BP101", "unsafe")]


@pytest.mark.parametrize(
    ("above", "below", "fix"),
    [
        ("", "pattern = re.compile(build.__doc__)", "safe"),
        ("@torch.compile", "", "unsafe"),
        ("@torch.compile(fullgraph=True)", "", "unsafe"),
        ("", "fast = torch.compile(lambda *given: build(*given))", "unsafe"),
        ("@partial(torch.compile, fullgraph=True)", "", "unsafe"),
        ("", "model.compile(fullgraph=True)", "unsafe"),
    ],
)
def test_the_fold_is_unsafe_in_a_file_that_compiles(project, above, below, fix):
    assert project.verdicts(f"""
        import re, torch
        {above}
        def build(values, offsets):
            t = torch.nested.nested_tensor_from_jagged(values, offsets)
            t._ragged_idx = 2
            return t
        {below}
    """) == [("BP101", fix)]


def test_a_parameter_that_only_an_assert_reads_afterwards_is_not_repacked(project):
    code = "def mend(t):\n    t._ragged_idx = 2\n    assert t._ragged_idx == 2\n"
    assert project.verdicts(code) == [("BP101", None)]


def test_the_fold_keeps_the_order_in_which_arguments_are_worked_out(project):
    fixed = project.fixed("""
        import torch

        def load(parts):
            t = torch.nested.nested_tensor_from_jagged(next(parts), next(parts))
            t._ragged_idx = 2
            return t
    """)
    assert "_ragged_idx" not in fixed
    assert_rows(executed(fixed)["load"](iter([torch.cat(UNEQUAL, 1), torch.tensor([0, 5, 12])])), UNEQUAL)


def test_a_loops_variable_is_not_repacked_where_its_batch_is_returned(project):
    assert project.verdicts("""
        def mend(batch):
            for key, t in batch.items():
                t._ragged_idx = 2
                print(t.shape)
            return batch
    """) == [("BP101", None)]
