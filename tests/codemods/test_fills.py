"""BP201: a fill has the batch's length, is of the column's kind, and overwrites nothing."""

import numpy as np
import pytest
import torch
from linted_projects import Project, executed
from tensordict import NonTensorStack, TensorDict

from batchpact.contracts import concat

IMAGE_ROWS = [{"id": "a", "image": "cat"}, {"id": "b", "image": "dog"}]
TEXT_ROWS = [{"id": "c"}, {"id": "d"}, {"id": "e"}]
MERGED = ["cat", "dog", None, None, None]
DECLARED = "# batchpact: producer\n"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def producing(body, parameters="rows"):
    return f"def produce({parameters}):\n    " + "\n    ".join([*body, "return out\n"])


def wanted(first, value, parameters="rows, wanted"):
    return producing([f"out = {first}", "if wanted:", f'    out["images"] = {value}'], parameters)


@pytest.mark.parametrize(
    "column",
    [
        "[{} for row in rows for _ in range(2)]",
        "[{} for row in rows] * 2",
        "[{0} for row in rows] + [{0} for row in rows]",
        "[{} for row in rows if row['id'] != 'c']",
        "[{} for row in rows[1:]]",
    ],
)
def test_the_fill_is_as_long_as_the_other_columns(project, column):
    ids, images = (column.format(cell) for cell in ("row['id']", "row.get('image')"))
    made = executed(project.fixed(DECLARED + wanted(f"{{'ids': {ids}}}", images)))["produce"](
        TEXT_ROWS, False
    )
    assert made["images"] == [None] * len(made["ids"]) != [None] * len(TEXT_ROWS)


@pytest.mark.parametrize(
    ("parameters", "sibling", "fill"),
    [
        ("rows", '"ids": [row.id for row in rows]', '[None] * len(out["ids"])'),
        ("batch_size, pixel_values", '"pixel_values": pixel_values', "[None] * batch_size"),
        ("uids, pixel_values", '"pixel_values": pixel_values, "uid": uids', "[None] * len(uids)"),
        ("prompt", '"prompt": prompt', "None"),
        ("input_ids", '"input_ids": input_ids', "None"),
    ],
)
def test_a_declared_producer_is_fixed_safely_whatever_its_condition(project, parameters, sibling, fill):
    code = wanted(f"{{{sibling}}}", "images", f"{parameters}, images, wanted")
    assert project.check(code) == []
    assert f'    else:\n        out["images"] = {fill}\n' in project.fixed(DECLARED + code)


def test_a_list_that_may_be_absent_is_not_counted(project):
    body = ['out = {"prompts": prompts}', 'if images is not None and any(images): out["images"] = images']
    produce = executed(project.fixed(producing(body, "prompts, images=None"), unsafe=True))["produce"]
    assert produce(["a", "b"]) == {"prompts": ["a", "b"], "images": [None, None]}


def test_a_count_that_has_gone_stale_gives_no_fix(project):
    assert project.verdicts("""
        def produce(rows):
            if any("image" in row for row in rows):
                return {"pixels": [row.get("image") for row in rows]}
            rows = None
            return {"size": [0 for _ in range(3)]}
    """) == [("BP201", None)]


def test_an_object_array_is_filled_with_one(project):
    from verl import DataProto

    column = 'numpy.array([row.get("image") for row in rows], dtype=object)'
    code = wanted('{"ids": numpy.array([row["id"] for row in rows], dtype=object)}', column)
    code = "import numpy\n" + DECLARED + code.replace("return out", "return DataProto(non_tensor_batch=out)")
    produce = executed(project.fixed(code), DataProto=DataProto)["produce"]
    images = DataProto.concat([produce(IMAGE_ROWS, True), produce(TEXT_ROWS, False)]).non_tensor_batch[
        "images"
    ]
    assert (type(images), images.tolist()) == (np.ndarray, MERGED)


@pytest.mark.tensordict
def test_a_tensordict_gets_a_stack_of_none(project):
    first = "TensorDict({'x': torch.zeros(len(rows))}, batch_size=len(rows))"
    code = DECLARED + wanted(first, 'NonTensorStack(*[row["image"] for row in rows])')
    names = {"torch": torch, "TensorDict": TensorDict, "NonTensorStack": NonTensorStack}
    produce = executed(project.fixed(code, unsafe=True), **names)["produce"]
    assert list(concat([produce(IMAGE_ROWS, True), produce(TEXT_ROWS, False)])["images"]) == MERGED


@pytest.mark.parametrize(
    "value", ["torch.stack([row.image for row in rows])", "torch.zeros(3, 4)", "x.cuda()"]
)
def test_a_tensor_is_never_filled_with_none(project, value):
    (finding,) = project.check(DECLARED + wanted("{'ids': [row.id for row in rows]}", value))
    assert finding.fix is None
    assert 'fields={"images": Fill(...)}' in finding.advice


def test_a_fill_does_not_overwrite_what_the_caller_gave(project):
    body = [
        "out = batch",
        "if any('image' in row for row in rows):",
        "    out['images'] = [row.get('image') for row in rows]",
    ]
    code = producing(body, "rows, batch")
    assert project.verdicts(code) == [("BP201", "unsafe")]
    produce = executed(project.fixed(code, unsafe=True))["produce"]
    assert [produce(TEXT_ROWS, given)["images"] for given in ({"images": "own"}, {})] == ["own", [None] * 3]


def test_a_fill_spares_what_an_earlier_condition_stored(project):
    body = ["out = {}", "if first:", '    out["images"] = ["own" for row in rows]']
    body += [
        'if any("image" in row for row in rows):',
        '    out["images"] = [row.get("image") for row in rows]',
    ]
    produce = executed(project.fixed(DECLARED + producing(body, "rows, first"), unsafe=True))["produce"]
    assert [produce(TEXT_ROWS, first)["images"] for first in (True, False)] == [["own"] * 3, [None] * 3]


def test_a_fill_that_leaves_the_first_row_to_decide_says_so(project):
    body = ["out = {}", 'if "image" in rows[0]:', '    out["images"] = [load(row["image"]) for row in rows]']
    assert "one row still decides" in project.check(DECLARED + producing(body))[0].risks[0]


def test_many_conditions_in_a_row(project):
    body = [f"if 'k{n}' in rows[0]: out |= {{'k{n}': [row['k{n}'] for row in rows]}}" for n in range(40)]
    assert len(project.check(DECLARED + producing(["out = {}", *body]))) == 40


def test_even_a_declared_producer_has_code_that_is_no_field(project):
    body = ["if rows:", '    os.environ["RANK"] = "0"', "out = {}"]
    assert project.check("import os\n" + DECLARED + producing(body)) == []


def test_one_rows_id_is_not_taken_for_a_list_of_ids(project):
    code = """
        def to_row(uid, image):  # batchpact: producer
            row = {"uid": uid}
            if image is not None:
                row["image"] = image
            return row
    """
    assert project.verdicts(code) == [("BP201", "unsafe")]
    assert executed(project.fixed(code, unsafe=True))["to_row"]("abc", None) == {"uid": "abc", "image": None}


def test_the_length_is_not_asked_of_what_may_be_an_iterator(project):
    fixed = project.fixed("""
        def make(rows, wanted):  # batchpact: producer
            batch = {"ids": [row["id"] for row in rows]}
            if wanted:
                batch["images"] = [load(each) for each in batch["ids"]]
            return batch
    """)
    assert executed(fixed)["make"](iter(TEXT_ROWS), False)["images"] == [None] * 3


@pytest.mark.parametrize(
    "body",
    [
        ['out = {"letters": [c for row in rows for c in row["id"] * 2], "ids": [row["id"] for row in rows]}'],
        ['out = {"stops": [each for each in wanted], "ids": [row["id"] for row in rows]}'],
        ['out = {"ids": [row["id"] for row in rows]}', "rows.clear()"],
    ],
    ids=["a flat column", "a column of other things", "rows that are emptied"],
)
def test_the_fill_has_one_entry_for_each_row_whatever_stands_beside_it(project, body):
    body = [*body, "if wanted:", '    out["images"] = [row["image"] for row in rows]']
    produce = executed(project.fixed(DECLARED + producing(body, "rows, wanted")))["produce"]
    assert produce(list(TEXT_ROWS), ())["images"] == [None] * 3


@pytest.mark.parametrize(("annotation", "fill"), [("list", [None] * 3), ("int | None", None)])
def test_an_early_return_is_filled_by_row_unless_the_value_is_one_number(project, annotation, fill):
    fixed = project.fixed(f"""
        def make(rows, extra: {annotation}):  # batchpact: producer
            if extra is None:
                return {{"ids": [row["id"] for row in rows]}}
            return {{"ids": [row["id"] for row in rows], "extra": extra}}
    """)
    assert executed(fixed)["make"](TEXT_ROWS, None)["extra"] == fill


def test_the_length_is_not_asked_of_what_may_be_none(project):
    assert project.verdicts("""
        def make(images):  # batchpact: producer
            return {"images": [load(each) for each in images] if images else None}
    """) == [("BP201", None)]
