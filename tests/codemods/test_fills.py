"""BP201: a fill has the batch's length, is of the column's kind, and overwrites nothing."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from linted_projects import Project, executed
from tensordict import NonTensorStack, TensorDict

from batchpact.contracts import ContractError, check_shards, concat

IMAGE_ROWS = [{"id": "a", "image": "cat"}, {"id": "b", "image": "dog"}]
TEXT_ROWS = [{"id": "c"}, {"id": "d"}, {"id": "e"}]
DECLARED = "# batchpact: producer\n"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def producing(body, parameters="rows"):
    return f"def produce({parameters}):\n    " + "\n    ".join([*body, "return out\n"])


@pytest.mark.parametrize(
    ("test", "images"),
    [
        ("images is not None and any(images)", "images"),
        ("images and any(images)", "images"),
        ('"images" in extra and any(extra["images"])', 'extra["images"]'),
    ],
)
@pytest.mark.parametrize("store", ['if {0}: out["images"] = {1}', 'out["images"] = {1} if {0} else None'])
def test_a_list_that_may_be_absent_is_not_counted(project, store, test, images):
    code = producing(
        ['out = {"prompts": prompts}', store.format(test, images)], "prompts, extra, images=None"
    )
    produce = executed(project.fixed(code))["produce"]
    assert produce(["a", "b"], {}) == {"prompts": ["a", "b"], "images": [None, None]}


@pytest.mark.parametrize("declared", ["", DECLARED])
@pytest.mark.parametrize(
    "column",
    [
        "[{} for row in rows for _ in range(2)]",
        "[{} for row in rows] * 2",
        "[{0} for row in rows] + [{0} for row in rows]",
        "[{} for row in rows if row['id'] != 'c']",
    ],
)
def test_the_fill_is_as_long_as_the_other_columns(project, declared, column):
    ids, images = (column.format(cell) for cell in ("row['id']", "row.get('image')"))
    code = producing(
        [
            f"out = {{'ids': {ids}}}",
            "if any('image' in row for row in rows):",
            f"    out['images'] = {images}",
        ]
    )
    made = executed(project.fixed(declared + code))["produce"](TEXT_ROWS)
    assert made["images"] == [None] * len(made["ids"]) != [None] * len(TEXT_ROWS)


@pytest.mark.parametrize(
    ("test", "cell", "expected"),
    [
        ("rows[0].weight", "float(row.weight)", [1.0, 0.0, None]),
        ("rows[0].weight is not None", "row.weight or 7", [1, 7, 7]),
        ('getattr(rows[0], "weight", None) is not None', "row.weight", [1, 0, None]),
        ("rows[0].weight is not None", "row.weight is not None", [True, True, False]),
    ],
)
def test_a_test_of_the_first_row_erases_no_value_of_the_others(project, test, cell, expected):
    code = producing(["out = {}", f"if {test}:", f'    out["weights"] = [{cell} for row in rows]'])
    produce = executed(project.fixed(code))["produce"]
    rows = [SimpleNamespace(weight=weight) for weight in (1, 0, None)]
    assert produce(rows) == {"weights": expected}
    assert produce(rows[::-1]) == {"weights": expected[::-1]}


def test_a_fill_that_leaves_the_first_row_to_decide_says_so(project):
    body = ["out = {}", 'if "image" in rows[0]:', '    out["images"] = []', "    for row in rows:"]
    body += ['        image = load(row["image"])', '        out["images"].append(image)']
    (finding,) = project.check(producing(body))
    assert "the first row still decides" in finding.risks[0]


@pytest.mark.parametrize("start", ["{}", '{"images": None}'])
def test_a_fill_spares_what_an_earlier_condition_stored(project, start):
    body = [f"out = {start}", "if first:", "    if rows:", '        out["images"] = ["own" for row in rows]']
    body += [
        'if any("image" in row for row in rows):',
        '    out["images"] = [row.get("image") for row in rows]',
    ]
    produce = executed(project.fixed(producing(body, "rows, first"), unsafe=True))["produce"]
    assert [produce(TEXT_ROWS, first)["images"] for first in (True, False)] == [["own"] * 3, [None] * 3]


def test_a_figure_about_the_whole_batch_gets_a_plain_none(project):
    body = ["out = {}", 'scores = [row["score"] for row in rows if "score" in row]', "if scores:"]
    code = DECLARED + producing([*body, '    out["mean"] = sum(scores) / len(scores)'])
    assert executed(project.fixed(code))["produce"](TEXT_ROWS) == {"mean": None}


def test_a_declared_row_stays_a_row_though_its_test_goes_through_a_list(project):
    body = ["out = {}", 'if any("image" in turn for turn in sample["turns"]):']
    body += ['    out["images"] = [turn["image"] for turn in sample["turns"] if "image" in turn]']
    produce = executed(project.fixed(DECLARED + producing(body, "sample")))["produce"]
    assert produce({"turns": [*TEXT_ROWS, IMAGE_ROWS[0]]}) == {"images": ["cat"]}
    assert produce({"turns": TEXT_ROWS}) == {"images": None}


def test_an_object_array_that_is_made_empty_and_then_set(project):
    body = [
        "out = {}",
        'if any("image" in row for row in rows):',
        "    array = np.empty(len(rows), dtype=object)",
    ]
    body += ['    array[:] = [row.get("image") for row in rows]', '    out["images"] = array']
    produce = executed(project.fixed("import numpy as np\n" + producing(body)))["produce"]
    images = concat([produce(IMAGE_ROWS), produce(TEXT_ROWS)])["images"]
    assert isinstance(images, np.ndarray)
    assert images.tolist() == ["cat", "dog", None, None, None]


def test_an_object_array_of_lists_may_not_merge_with_its_fill(project):
    body = ["out = {}", 'if any(row.get("images") for row in rows):']
    body += ['    out["images"] = np.array([row.get("images") for row in rows], dtype=object)']
    assert "second axis" in project.check(producing(body))[0].risks[0]


def in_a_tensordict(value):
    body = ["out = TensorDict({'x': torch.zeros(len(rows))}, batch_size=len(rows))"]
    return producing([*body, 'if all("image" in row for row in rows):', f'    out["images"] = {value}'])


@pytest.mark.tensordict
@pytest.mark.parametrize("declared", ["", DECLARED])
def test_a_tensordict_gets_a_stack_of_none(project, declared):
    code = declared + in_a_tensordict('NonTensorStack(*[row["image"] for row in rows])')
    names = {"torch": torch, "TensorDict": TensorDict, "NonTensorStack": NonTensorStack}
    old, new = (executed(each, **names)["produce"] for each in (code, project.fixed(code)))
    with pytest.raises(ContractError):
        check_shards([old(IMAGE_ROWS), old(TEXT_ROWS)])
    assert list(concat([new(IMAGE_ROWS), new(TEXT_ROWS)])["images"]) == ["cat", "dog", None, None, None]


@pytest.mark.tensordict
def test_a_tensor_in_a_tensordict_is_filled_only_if_declared_and_asked_for(project):
    code = in_a_tensordict('torch.tensor([len(row["image"]) for row in rows])')
    assert [[each.fix for each in project.check(head + code)] for head in ("", DECLARED)] == [
        [None],
        ["unsafe"],
    ]
    produce = executed(project.fixed(DECLARED + code, unsafe=True), torch=torch, TensorDict=TensorDict)[
        "produce"
    ]
    assert (produce(IMAGE_ROWS)["images"].tolist(), list(produce(TEXT_ROWS)["images"])) == (
        [3, 3],
        [None] * 3,
    )


@pytest.mark.parametrize(
    "merge",
    [
        "if wanted: out.update(extra)",
        "if wanted: out |= extra",
        "out.update(extra if wanted else {})",
        'out = {"ids": out["ids"], **(extra if wanted else {})}',
        "if wanted: out.update(more(rows))",
        'if wanted: out.update({key: extra[key] for key in ("ids", "images")})',
    ],
)
def test_a_declared_producer_fills_the_keys_of_what_it_would_have_merged(project, merge):
    code = producing(['out = {"ids": [row["id"] for row in rows]}', merge], "rows, extra, wanted")
    code = DECLARED + 'def more(rows): return {"ids": [1, 2, 3], "images": [4, 5, 6]}\n'.join(["\n", code])
    fixed = project.fixed(code, unsafe=True)
    extra = {"ids": [1, 2, 3], "images": [4, 5, 6]}
    assert executed(fixed)["produce"](TEXT_ROWS, extra, True) == extra
    assert executed(fixed)["produce"](TEXT_ROWS, extra, False) == {
        "ids": ["c", "d", "e"],
        "images": [None] * 3,
    }
    assert project.check(fixed) == []


@pytest.mark.parametrize(
    "merge", ["if extra is not None: out.update(extra)", "if rows: out.update(load(rows))"]
)
def test_keys_that_cannot_be_known_where_they_are_missing_have_no_fix(project, merge):
    (finding,) = project.check(DECLARED + producing(["out = {}", merge], "rows, extra"))
    assert finding.fix is None
    assert "not known here" in finding.advice


def test_fields_that_are_given_by_position_count(project):
    fixed = project.fixed("""
        @dataclass
        class Batch:
            ids: list
            images: list | None = None

        def produce(rows):
            ids = [row["id"] for row in rows]
            if any("image" in row for row in rows):
                return Batch(ids=ids, images=[row.get("image") for row in rows])
            return Batch(ids)
    """)
    assert executed(fixed, dataclass=dataclass)["produce"](TEXT_ROWS).images == [None] * 3


@pytest.mark.parametrize(
    ("value", "test", "expected"),
    [
        ("v", 'v is not None and not k.startswith("_")', {"prompt": "A", "image": None}),
        ("v.lower()", "v is not None", {"prompt": "a", "image": None, "_note": ""}),
        ("v", "v is not None if len(v)", {"prompt": "A", "image": None}),
    ],
)
def test_to_dict_keeps_its_other_filters_and_its_conversion(project, value, test, expected):
    fixed = project.fixed(f"""
        class Sample:
            def __init__(self, prompt, image):
                self.prompt, self.image, self._note = prompt, image, ""

            def to_dict(self):
                return {{k: {value} for k, v in vars(self).items() if {test}}}
    """)
    assert executed(fixed)["Sample"]("A", None).to_dict() == expected


def test_a_flattened_list_with_no_sibling_just_loses_its_condition(project):
    body = ["images = [row.image for group in groups for row in group]"]
    code = producing([*body, "out = Conditions(images=images if any(images) else None)"], "groups")
    assert project.fixed(code) == code.replace(" if any(images) else None", "")


def test_a_later_condition_that_looks_at_the_mapping_is_no_place_for_its_fill(project):
    body = ["out = {}", "if wanted:", "    if rows:", '        out["ids"] = [row["id"] for row in rows]']
    code = producing([*body, "elif not out or len(rows):", "    pass"], "rows, wanted")
    assert executed(project.fixed(DECLARED + code, unsafe=True))["produce"](TEXT_ROWS, False) == {
        "ids": [None] * 3
    }


@pytest.mark.parametrize(
    "body",
    [
        ["if any(images):", "    return made(non_tensors={'images': array})", "out = made()"],
        ["out = made(non_tensors={'images': array} if any(images) else None)"],
        ["extra = None", "if any(images):", "    extra = {'images': array}", "out = made(non_tensors=extra)"],
    ],
)
def test_a_mapping_of_columns_is_filled_with_a_mapping(project, body):
    from verl import DataProto

    code = producing(["images = [row.get('image') for row in rows]", *body])
    code = code.replace("array", "np.array(images, dtype=object)")
    code = code.replace("made(", "DataProto.from_dict(tensors={'x': torch.zeros(len(rows))}, ").replace(
        ", )", ")"
    )
    produce = executed(project.fixed("import numpy as np\n" + code), torch=torch, DataProto=DataProto)[
        "produce"
    ]
    merged = DataProto.concat([produce(TEXT_ROWS), produce(IMAGE_ROWS)])
    assert merged.non_tensor_batch["images"].tolist() == [None, None, None, "cat", "dog"]


@pytest.mark.parametrize(
    ("parameter", "given", "first", "fill"),
    [
        (
            "record",
            {"id": 1, "turns": "ab"},
            "'id': record['id'], 'turns': [t for t in record['turns']]",
            None,
        ),
        ("examples", {"text": "abc"}, "'text': examples['text']", [None] * 3),
    ],
)
def test_a_declared_producer_tells_a_row_from_a_dict_of_columns(project, parameter, given, first, fill):
    body = [f"out = {{{first}}}", f"if 'image' in {parameter}:", f"    out['image'] = {parameter}['image']"]
    code = DECLARED + producing(body, f"index, {parameter}")
    assert executed(project.fixed(code))["produce"](0, given)["image"] == fill


def test_each_chunk_is_filled_to_its_own_length(project):
    body = ["out = []", "for start in range(0, len(rows), 2):"]
    body += ["    chunk = {'ids': [row['id'] for row in rows[start : start + 2]]}", "    if wanted:"]
    body += [
        "        chunk['images'] = [row.get('image') for row in rows[start : start + 2]]",
        "    out.append(chunk)",
    ]
    chunks = executed(project.fixed(DECLARED + producing(body, "rows, wanted")))["produce"](TEXT_ROWS, False)
    assert [each["images"] for each in chunks] == [[None, None], [None]]


def test_joined_shards_are_counted_by_their_ids(project):
    body = ["out = {'ids': sum([shard['ids'] for shard in shards], [])}", "if 'images' in shards[0]:"]
    code = producing([*body, "    out['images'] = sum([shard['images'] for shard in shards], [])"], "shards")
    assert executed(project.fixed(code, unsafe=True))["produce"]([{"ids": [1, 2, 3]}])["images"] == [None] * 3


def test_each_of_several_returns_reads_the_values_of_all_rows(project):
    kinds = ("image", "video", "audio")
    body = [f"if '{kind}' in rows[0]: return {{'{kind}': [row['{kind}'] for row in rows]}}" for kind in kinds]
    produce = executed(project.fixed(producing([*body, "out = {'ids': [row['id'] for row in rows]}"])))[
        "produce"
    ]
    made = produce([{"id": 1, "image": "cat"}, {"id": 2, "audio": "hum"}])
    assert [made[kind] for kind in kinds] == [["cat", None], [None, None], [None, "hum"]]


@pytest.mark.parametrize(
    ("body", "risk"),
    [
        (
            [
                "out = {}",
                "if 'frames' in rows[0]: out['images'] = [row['frames'] for row in rows]",
                "elif 'image' in rows[0]: out['images'] = [row['image'] for row in rows]",
            ],
            "the first row still decides",
        ),
        (
            [
                "out = {}",
                "for key in ('image', 'frames'):",
                "    if key in rows[0]: out['images'] = [row[key] for row in rows]",
            ],
            "the first row still decides",
        ),
        (
            ["out = self.out", "if any(rows): self.out['images'] = [row.get('image') for row in rows]"],
            "may keep the fill of an earlier one",
        ),
        (
            ["out = {}", "if any(rows): out['images'] = NonTensorStack(*[row.get('image') for row in rows])"],
            "of no rows may raise",
        ),
    ],
)
def test_a_fill_that_may_be_wrong_for_some_input_says_why(project, body, risk):
    (finding,) = project.check(DECLARED + producing(body, "self, rows"))
    assert risk in finding.risks[0]


def test_a_fill_spares_the_mapping_that_it_is_merged_over(project):
    body = ["images = [row.get('image') for row in rows]"]
    code = producing([*body, "out = {**base, **({'images': images} if any(images) else {})}"], "rows, base")
    produce = executed(project.fixed(code, unsafe=True))["produce"]
    assert [produce(TEXT_ROWS, base)["images"] for base in ({"images": "abc"}, {})] == ["abc", [None] * 3]


@pytest.mark.parametrize("store", ["out.images = images", "out = replace(out, images=images)"])
@pytest.mark.parametrize("test", ["any(images)", "wanted and any(images)"])
def test_a_field_that_an_object_is_given_later(project, store, test):
    @dataclass
    class Batch:
        ids: list
        images: list | None = None

    body = ["images = [row.get('image') for row in rows]", "out = Batch(ids=[row['id'] for row in rows])"]
    code = "from dataclasses import replace\n" + producing(
        [*body, f"if {test}:", f"    {store}"], "rows, wanted=True"
    )
    produce = executed(project.fixed(code, unsafe=True), Batch=Batch)["produce"]
    assert concat([produce(TEXT_ROWS), produce(IMAGE_ROWS)]).images == [None, None, None, "cat", "dog"]


def test_many_merges_in_a_row(project):
    body = [f"if 'k{n}' in rows[0]: out |= {{'k{n}': [row['k{n}'] for row in rows]}}" for n in range(40)]
    assert len(project.check(DECLARED + producing(["out = {}", *body]))) == 40


@pytest.mark.parametrize("wrapped", ["return out", "return produce(input_ids, images)"])
def test_a_declared_producer_for_a_dataproto_counts_its_token_ids(project, wrapped):
    from verl import DataProto

    code = producing(
        ["out = {'input_ids': input_ids}", "if images is not None:", "    out['images'] = images"],
        "input_ids, images",
    )
    code += "def call(input_ids, images):\n    return produce(input_ids, images)\n"
    code = code.replace(wrapped, f"return DataProto.from_single_dict({wrapped.removeprefix('return ')})")
    call = executed(project.fixed(DECLARED + code), DataProto=DataProto)["call"]
    shards = [call(torch.zeros(2, 5), np.array(["cat", "dog"], dtype=object)), call(torch.zeros(3, 5), None)]
    assert DataProto.concat(shards).non_tensor_batch["images"].tolist() == ["cat", "dog", None, None, None]
