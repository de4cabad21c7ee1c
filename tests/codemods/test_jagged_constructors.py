"""BP102: the rewrites are run on rows of equal length, where torch guesses wrong."""

import pytest
import torch
from linted_projects import Project, dedented, executed

PADDED = torch.arange(2 * 4 * 6.0).view(2, 4, 6)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def building(rows, constructor="torch.nested.as_nested_tensor", options=""):
    return f"""
        import torch

        def build(x, lengths):
            masks = [torch.arange(6) < n for n in lengths]
            return {constructor}({rows}, layout=torch.jagged{options})
    """


def contents(tensor):
    return [row.tolist() for row in tensor.unbind()]


@pytest.mark.parametrize(
    "rows",
    [
        "[x[i, :, :n] for i, n in enumerate(lengths)]",
        "[row[..., :n].clone() for row, n in zip(x, lengths)]",
        "[row[:, mask] for row, mask in zip(x, masks)]",
        "[torch.ones(4, n) for n in lengths]",
        "[row.narrow(1, 0, n) for row, n in zip(x, lengths)]",
        "[torch.arange(n).expand(4, n) for n in lengths]",
        "[torch.stack([torch.arange(n)] * 3) for n in lengths]",
        "x[0].split(lengths, dim=1)",
        "[torch.arange(n)[None] for n in lengths]",
        "[row[0, :n].unsqueeze(0) for row, n in zip(x, lengths)]",
        "[torch.arange(n).repeat(3, 1) for n in lengths]",
    ],
)
def test_the_axis_no_longer_depends_on_the_lengths(project, rows):
    code = building(rows)
    assert [(each.code, each.fix) for each in project.check(code)] == [("BP102", "safe")]
    old, new = (executed(each)["build"] for each in (code, project.fixed(code)))
    assert [old(PADDED, lengths)._ragged_idx for lengths in ([3, 3], [2, 4])] == [1, 2]
    for lengths in ([3, 3], [2, 4]):
        assert new(PADDED, lengths)._ragged_idx == 2
        assert contents(new(PADDED, lengths)) == contents(old(PADDED, lengths))


@pytest.mark.parametrize("constructor", ["as_nested_tensor", "nested_tensor"])
def test_dtype_and_autograd_stay_as_the_constructor_made_them(project, constructor):
    rows = "[x[i, :, :n] for i, n in enumerate(lengths)]"
    code = building(rows, f"torch.nested.{constructor}", ", dtype=torch.float64")
    x = PADDED.clone().requires_grad_()
    old, new = (executed(each)["build"](x, [2, 4]) for each in (code, project.fixed(code)))
    assert (new.dtype, new.requires_grad, contents(new)) == (old.dtype, old.requires_grad, contents(old))
    assert torch.nested.to_padded_tensor(new, 0).shape == (2, 4, 4)


@pytest.mark.parametrize(
    "rows",
    [
        "[x[i, :n] for i, n in enumerate(lengths)]",
        "[row[mask] for row, mask in zip(x, masks)]",
        "[x[i][masks[i]] for i in range(2)]",
        "[torch.arange(n) for n in lengths]",
        "[torch.randn(n, 8) for n in lengths]",
        "[torch.randn(3), torch.randn(5)]",
        "[torch.tensor(each) for each in x]",
        "[torch.tensor([n, n + 1, 2 * n]) for n in lengths]",
        "[row.reshape(-1) for row in x]",
        "[torch.cat([row[:n], row[:n]], dim=-1) for row, n in zip(x, lengths)]",
        '[sample["input_ids"] for sample in x]',
        "x.split(lengths)",
        "[row[:, mask].T for row, mask in zip(x, masks)]",
        "[row[:, :n].transpose(1, 0) for row, n in zip(x, lengths)]",
        "[torch.arange(n)[:, None] for n in lengths]",
        "[torch.arange(n).unsqueeze(-1) for n in lengths]",
        "torch.zeros(2, 4, 6)",
    ],
)
def test_rows_that_are_flat_or_cut_on_their_first_axis_are_fine(project, rows):
    assert project.check(building(rows)) == []


@pytest.mark.parametrize("rows", ["x", "[decode(blob) for blob in x]", "[row[:, :lengths] for row in x]"])
def test_rows_of_unknown_shape_are_reported_on_request_and_without_a_fix(project, rows):
    assert project.check(building(rows)) == []
    project.extra = ("BP204",)
    assert project.verdicts(building(rows)) == [("BP204", None)]
    assert project.check(building(rows).replace("jagged)", "jagged)  # noqa: BP102")) == []


@pytest.mark.parametrize(("key", "code"), [("name", "BP102"), ("'parts'", "BP204")])
def test_a_constructor_that_makes_every_field_meets_rows_of_every_shape(project, key, code):
    project.extra = ("BP204",)
    assert project.verdicts(f"""
        def load(stored, out):
            for name, blobs in stored.items():
                out[{key}] = torch.nested.as_nested_tensor(list(map(decode, blobs)), layout=torch.jagged)
    """) == [(code, None)]


def test_a_strided_nested_tensor_in_place_of_a_stack_is_reported_on_request(project):
    project.extra = ("BP204",)
    code = f"def build(rows):\n    return torch.stack(rows) if {SAME} else torch.nested.nested_tensor(rows)"
    assert project.verdicts(code) == [("BP204", None)]


@pytest.mark.parametrize(
    ("imports", "call", "count"),
    [
        ("import torch as T", "T.nested.nested_tensor(rows, layout=T.jagged)", 1),
        ("import torch.nested as N, torch", "N.as_nested_tensor(rows, None, None, torch.jagged)", 1),
        ("from torch.nested import as_nested_tensor as make", "make(rows, layout=other.layout)", 1),
        ("from torch.nested import *", "nested_tensor(rows, layout=layout)", 1),
        ("import torch; make = torch.nested.nested_tensor", "make(rows, layout=torch.jagged)", 1),
        ("import torch", "torch.nested.nested_tensor(rows)", 0),
        ("import torch", "torch.nested.nested_tensor(rows, layout=torch.strided)", 0),
        ("from mine import nested_tensor", "nested_tensor(rows, layout=jagged)", 0),
    ],
)
def test_the_constructor_is_known_by_what_was_imported(project, imports, call, count):
    project.extra = ("BP204",)
    assert len(project.check(f"{imports}\n\ndef build(rows):\n    return {call}\n")) == count


def test_a_check_that_rows_are_flat_is_believed(project):
    project.extra = ("BP204",)
    assert not project.check("""
        import torch

        def build(rows):
            if rows[0].dim() == 1:
                return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    """)


JAGGED = "torch.nested.as_nested_tensor(rows, layout=torch.jagged)"
SAME = "len({row.shape for row in rows}) == 1"


@pytest.mark.parametrize(
    "choice",
    [
        f"return torch.stack(rows) if {SAME} else {JAGGED}",
        f"if {SAME}:\n        return torch.stack(rows)\n    return {JAGGED}",
        f"same = {SAME}\n    if same: t = torch.stack(rows)\n    else: t = {JAGGED}\n    return t",
    ],
)
def test_stack_if_equal_becomes_always_jagged(project, choice):
    code = f"import torch\n\ndef build(x, lengths):\n    rows = [x[0, :n] for n in lengths]\n    {choice}\n"
    assert [(each.code, each.fix) for each in project.check(code)] == [("BP102", "unsafe")]
    old, new = (executed(each)["build"](PADDED, [3, 3]) for each in (code, project.fixed(code, unsafe=True)))
    assert (old.is_nested, new.is_nested) == (False, True)
    assert contents(new) == contents(old)


def test_stack_or_fall_back_on_an_error_is_reported(project):
    (finding,) = project.check(f"""
        import torch

        def build(rows):
            try:
                return torch.stack(rows)
            except RuntimeError:
                return {JAGGED}
    """)
    assert "dense when the rows have equal lengths" in finding.message


def test_one_row_repeated_is_reported(project):
    fixed = project.fixed(building("[torch.arange(8)[None]] * len(lengths)"))
    assert executed(fixed)["build"](PADDED, [1, 1])._ragged_idx == 2


@pytest.mark.parametrize("cut", [":, :n", "..., :n"])
def test_rows_that_are_arrays_are_still_taken(project, cut):
    code = building(f"[row[{cut}] for row, n in zip(x, lengths)]", "torch.nested.nested_tensor")
    old, new = (executed(each)["build"](PADDED.numpy(), [3, 3]) for each in (code, project.fixed(code)))
    assert (old._ragged_idx, new._ragged_idx, contents(new)) == (1, 2, contents(old))


def test_rows_that_are_evidently_tensors_are_not_converted(project):
    fixed = project.fixed(building("[torch.ones(4, n) for n in lengths]", "torch.nested.nested_tensor"))
    assert "ragged.pack([torch.ones(4, n) for n in lengths], dim=2)" in fixed


def test_rows_indexed_out_of_a_nested_tensor_keep_its_axis(project):
    fixed = project.fixed("""
        import torch

        def pick(t, indices):
            if t.is_nested:
                return torch.nested.as_nested_tensor([t[i] for i in indices], layout=torch.jagged)
    """)
    t = torch.nested.as_nested_tensor([torch.ones(4, 2), torch.ones(4, 3)], layout=torch.jagged)
    picked = executed(fixed)["pick"](t, [1])
    assert (picked._ragged_idx, contents(picked)) == (2, contents(t)[1:])


def test_the_sizes_that_decide_on_stacking_name_the_axis(project):
    code = """
        import torch

        def build(rows):
            lengths = {row.shape[-1] for row in rows}
            if len(lengths) == 1:
                return torch.stack(rows)
            return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    """
    built = executed(project.fixed(code, unsafe=True))["build"](list(PADDED))
    assert (built._ragged_idx, contents(built)) == (2, PADDED.tolist())


@pytest.mark.parametrize(("test", "count"), [("len({part.shape for part in parts}) == 1", 1), ("wanted", 0)])
def test_a_jagged_tensor_that_is_stacked_when_its_rows_happen_to_be_equal(project, test, count):
    findings = project.check(f"""
        def densify(tensor, wanted):
            parts = list(tensor.unbind())
            if {test}:
                tensor = torch.stack(parts)
            return tensor
    """)
    assert [(each.code, each.line) for each in findings] == [("BP102", 3)] * count


@pytest.mark.parametrize(
    "cut", [": row.shape[1] // 2", ": row.size(1) - 1", "i : i + 2", "i : width + i", ":width"]
)
def test_no_fix_takes_a_cut_of_one_width_for_the_ragged_axis(project, cut):
    code = f"""
        import torch

        def build(given, config):
            rows = []
            for i, row in enumerate(given):
                width = config["width"]
                rows.append(row[:, {cut}])
            return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    """
    assert project.fixed(code, unsafe=True) == dedented(code)


@pytest.mark.parametrize(
    "body",
    [
        "rows = [x[0][:, :width], x[1][:, :width]]",
        "rows = []\n    for row in x:\n        size = min(width, 8)\n        rows.append(row[:, :size])",
        "rows = [width @ row[:, :n] for row, n in x]",
        "rows = [row[:, :n] for row, n in x]\n    for i in range(2):\n        rows[i] = rows[i].T",
        "rows = [row[0, :] for row in x.unbind()]",
    ],
    ids=["cut alike", "a fixed width", "a product", "replaced", "an axis less"],
)
def test_a_cut_that_does_not_show_the_ragged_axis_gives_no_finding(project, body):
    made = "torch.nested.as_nested_tensor(rows, layout=torch.jagged)"
    assert project.check(f"import torch\ndef build(x, width):\n    {body}\n    return {made}\n") == []


@pytest.mark.parametrize(
    ("row", "fix"),
    [
        ('each["position_ids"][:, : each["size"]]', "safe"),
        ('each["position_ids"][:, : each["size"]] + 1', "safe"),
        ('each["position_ids"][:, : each["size"]] + each["shift"]', "unsafe"),
        ('each["position_ids"][:, : each.width()]', "safe"),
        ('each["logits"][:, : each["size"]]', "unsafe"),
        ('each["state"][:, : each["state_dim"]]', "unsafe"),
        ('each["state"][: each["size"]][:, : each["width"]]', "unsafe"),
    ],
)
def test_the_fix_is_unsafe_where_something_suggests_another_axis(project, row, fix):
    assert project.verdicts(f"""
        import torch

        def build(outputs):
            rows = [{row} for each in outputs]
            return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    """) == [("BP102", fix)]


@pytest.mark.parametrize(
    "body",
    [
        "rows = [x[0][:, :width], x[1][:, : width + 0]]",
        "rows = []\n    for row in x:\n        kept = abs(width)\n        rows.append(row[:, :kept])",
    ],
    ids=["outside a loop", "by a call that ignores the row"],
)
def test_a_cut_whose_size_is_not_the_rows_own_has_no_safe_fix(project, body):
    made = "torch.nested.as_nested_tensor(rows, layout=torch.jagged)"
    code = f"import torch\ndef build(x, width):\n    {body}\n    return {made}\n"
    assert project.verdicts(code) == [("BP102", "unsafe")]
    assert executed(project.fixed(code))["build"]([torch.ones(2, 8), torch.ones(3, 8)], 4)._ragged_idx == 1


@pytest.mark.parametrize("before", ["step = torch.compile(print)", "x[0].squeeze_(0)"])
def test_the_fix_is_unsafe_beside_compiled_code_and_axes_that_change_in_place(project, before):
    code = building("[row[:, :n] for row, n in zip(x, lengths)]").replace("masks =", f"{before}; masks =")
    assert project.verdicts(code) == [("BP102", "unsafe")]
