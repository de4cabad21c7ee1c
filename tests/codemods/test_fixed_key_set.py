"""BP201: producers are run before and after their rewrite."""

from dataclasses import asdict, dataclass, fields

import numpy as np
import pytest
import torch
from linted_projects import Project, dedented, executed
from producer_forms import QUIET, ROWS, SAFE, UNSAFE

from batchpact.contracts import ContractError, check_shards, concat

IMAGE_ROWS = [{"id": "a", "image": "cat"}, {"id": "b", "image": "dog"}]
TEXT_ROWS = [{"id": "c"}, {"id": "d"}, {"id": "e"}]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def producer(code):
    return executed(code, Conditions=lambda **columns: columns)["produce"]


@pytest.mark.parametrize("form", [*SAFE, *UNSAFE])
def test_image_and_text_shards_merge_row_aligned_only_after_the_fix(project, form):
    code = (SAFE | UNSAFE)[form]
    assert [(each.code, each.fix) for each in project.check(code)] == [
        ("BP201", "safe" if form in SAFE else "unsafe")
    ]
    old = [producer(code)(rows) for rows in (IMAGE_ROWS, TEXT_ROWS)]
    with pytest.raises(ContractError):
        check_shards(old)

    fixed = project.fixed(code, unsafe=form in UNSAFE)
    new = [producer(fixed)(rows) for rows in (IMAGE_ROWS, TEXT_ROWS)]
    merged = concat(new)
    assert merged.get("pixels", merged.get("image")) == ["cat", "dog", None, None, None]
    assert {len(column) for column in merged.values()} == {5}
    for before, after in zip(old, new, strict=True):
        assert all(after[key] == value for key, value in before.items() if value not in (None, []))
    for mixed in ([TEXT_ROWS[0], IMAGE_ROWS[0]], [IMAGE_ROWS[0]]):
        made = producer(fixed)(mixed)
        assert {key: len(column) for key, column in made.items()} == dict.fromkeys(merged, len(mixed))
        assert made.get("pixels", made.get("image")) == [row.get("image") for row in mixed]
    assert project.check(fixed) == []


@pytest.mark.parametrize("form", UNSAFE)
def test_an_unsafe_fix_is_not_made_unasked(project, form):
    assert project.fixed(UNSAFE[form]) == dedented(UNSAFE[form])


@pytest.mark.parametrize("form", QUIET)
def test_what_is_not_a_batch_is_left_alone(project, form):
    assert project.check(QUIET[form]) == []


@pytest.mark.parametrize("form", ROWS)
def test_to_dict_keeps_a_field_that_is_none(project, form):
    def as_dict(code, image):
        names = executed(code, dataclass=dataclass, asdict=asdict, fields=fields)
        return names.get("Sample", names.get("TextConditions"))("prompt", image).to_dict()

    fixed = project.fixed(ROWS[form])
    assert "image" not in as_dict(ROWS[form], None)
    assert as_dict(fixed, None) == {**as_dict(ROWS[form], None), "image": None}
    assert as_dict(fixed, "cat") == as_dict(ROWS[form], "cat")


def test_a_dataset_row_gets_none_but_its_unseen_collator_makes_that_unsafe(project):
    code = """
        class Prompts(Dataset):
            def __getitem__(self, index):
                row = self.rows[index]
                item = {"prompt": row["id"]}
                if "image" in row:
                    item["image"] = row["image"]
                return item
    """
    assert [each.fix for each in project.check(code)] == ["unsafe"]
    dataset = executed(project.fixed(code, unsafe=True), Dataset=object)["Prompts"]()
    dataset.rows = [IMAGE_ROWS[0], TEXT_ROWS[0]]
    assert [dataset[0], dataset[1]] == [{"prompt": "a", "image": "cat"}, {"prompt": "c", "image": None}]


def test_a_function_that_is_mapped_over_rows_gives_a_plain_none(project):
    fixed = project.fixed("""
        def encode(source):
            out = {"id": source["id"]}
            if source.get("image"):
                out["image"] = source["image"].upper()
            return out

        def produce(rows):
            return [encode(row) for row in rows]
    """)
    rows = producer(fixed)([IMAGE_ROWS[0], TEXT_ROWS[0]])
    assert rows == [{"id": "a", "image": "CAT"}, {"id": "c", "image": None}]


@pytest.mark.parametrize(
    "body",
    [
        'if wanted:\n        key = "image"\n        out[key] = load(wanted)',
        'if wanted:\n        out = {"kind": "image"}\n    else:\n        out = {"kind": None, "size": 0}',
    ],
    ids=["key named in the branch", "a constant or None"],
)
def test_a_fix_settles_with_the_same_keys_on_both_ways(project, body):
    fixed = project.fixed(
        f"def produce(wanted):  # batchpact: producer\n    out = {{}}\n    {body}\n    return out\n"
    )
    produce = executed(fixed, load=str)["produce"]
    assert produce(True).keys() == produce(False).keys()


def test_three_returns_end_with_the_same_keys(project):
    fixed = project.fixed("""
        def produce(rows):
            if all("image" in row for row in rows):
                return {"images": [row["image"] for row in rows]}
            if any("image" in row for row in rows):
                return {"some": [row.get("image") for row in rows]}
            return {"texts": [row["id"] for row in rows]}
    """)
    for rows in (IMAGE_ROWS, TEXT_ROWS, IMAGE_ROWS + TEXT_ROWS):
        assert producer(fixed)(rows).keys() == {"images", "some", "texts"}


def test_a_declared_producer_may_build_its_keys(project):
    code = """
        def produce(rows):  # batchpact: producer
            out = {}
            for kind in ("image", "video"):
                if any(kind in row for row in rows):
                    out[f"{kind}s"] = [row.get(kind) for row in rows]
            return out
    """
    made = producer(project.fixed(code, unsafe=True))(IMAGE_ROWS)
    assert made == {"images": ["cat", "dog"], "videos": [None, None]}


def test_a_fill_does_not_overwrite_what_the_caller_gave(project):
    code = """
        def produce(rows, batch):
            if any("image" in row for row in rows):
                batch["pixels"] = [row.get("image") for row in rows]
            return batch
    """
    produce = producer(project.fixed(code, unsafe=True))
    assert produce(TEXT_ROWS, {"pixels": [1, 2, 3]}) == {"pixels": [1, 2, 3]}
    assert produce(TEXT_ROWS, {}) == {"pixels": [None] * 3}


@pytest.mark.parametrize("text_only", ["batch", "{**batch}"])
def test_nor_does_an_early_return_of_it(project, text_only):
    fixed = project.fixed(f"""
        def produce(rows, batch):
            if not any("image" in row for row in rows):
                return {text_only}
            return {{**batch, "pixels": [row.get("image") for row in rows]}}
    """)
    given = {}
    assert producer(fixed)(TEXT_ROWS, {"pixels": [1, 2, 3]}) == {"pixels": [1, 2, 3]}
    assert (producer(fixed)(TEXT_ROWS, given), given) == ({"pixels": [None] * 3}, {})


@pytest.mark.parametrize("merged", ["{**batch, **extra}", "batch | extra", "dict(batch, **extra)"])
def test_a_part_that_is_merged_over_the_callers_batch_is_unsafe_to_fill(project, merged):
    (finding,) = project.check(f"""
        def produce(rows, batch):
            extra = {{}}
            if any("image" in row for row in rows):
                extra["pixels"] = [row.get("image") for row in rows]
            return {merged}
    """)
    assert [each.line for each in finding.consumers] == [5]


@pytest.mark.parametrize(
    "body",
    [
        'if rows:\n        os.environ["RANK"] = "0"',
        'best = None\n    for row in rows:\n        if row: best = row\n    return {"best": best}',
    ],
    ids=["a module's own mapping", "a value kept across passes"],
)
def test_even_a_declared_producer_has_code_that_is_no_field(project, body):
    assert project.check(f"import os\n\ndef produce(rows):  # batchpact: producer\n    {body}\n") == []


def test_a_fill_for_dataproto_is_an_object_array(project):
    from verl import DataProto

    code = """
        import numpy

        def produce(rows):
            extra = {"ids": numpy.array([row["id"] for row in rows], dtype=object)}
            if any("image" in row for row in rows):
                pixels = [row.get("image") for row in rows]
                extra["pixels"] = numpy.array(pixels, dtype=object)
            return DataProto(non_tensor_batch=extra)
    """
    produce = executed(project.fixed(code), DataProto=DataProto)["produce"]
    pixels = DataProto.concat([produce(TEXT_ROWS), produce(IMAGE_ROWS)]).non_tensor_batch["pixels"]
    assert isinstance(pixels, np.ndarray)
    assert pixels.tolist() == [None, None, None, "cat", "dog"]


PATCHES = """
    def produce(rows):
        batch = {"ids": [row["id"] for row in rows]}
        if any("image" in row for row in rows):
            batch["pixel_values"] = torch.cat([row["image"] for row in rows if "image" in row])
        return batch
"""


def test_a_tensor_is_reported_but_filled_only_in_a_declared_producer(project):
    assert [each.fix for each in project.check(PATCHES)] == [None]
    declared = PATCHES.replace("(rows):", "(rows):  # batchpact: producer")
    assert [each.fix for each in project.check(declared)] == ["unsafe"]
    assert (
        executed(project.fixed(declared, unsafe=True), torch=torch)["produce"](TEXT_ROWS)["pixel_values"]
        == [None] * 3
    )


@pytest.mark.parametrize(
    ("parameters", "sibling", "fill"),
    [
        ("rows", '"ids": [row.id for row in rows]', "[None] * len(rows)"),
        ("batch_size, pixel_values", '"pixel_values": pixel_values', "[None] * batch_size"),
        ("uid, pixel_values", '"pixel_values": pixel_values, "uid": uid', "[None] * len(uid)"),
        ("prompt", '"prompt": prompt', "None"),
    ],
)
def test_a_declared_producer_is_fixed_whatever_its_guard(project, parameters, sibling, fill):
    code = f"""
        def make({parameters}, captions, wanted):
            out = {{{sibling}}}
            if wanted:
                out["captions"] = captions
            return out
    """
    assert project.check(code) == []
    assert f'out["captions"] = {fill}\n' in project.fixed("# batchpact: producer\n" + dedented(code))


def test_a_count_that_has_gone_stale_gives_no_fix(project):
    code = """
        def produce(rows):
            if any("image" in row for row in rows):
                return {"ids": [row["id"] for row in rows], "pixels": [row.get("image") for row in rows]}
            ids = [row["id"] for row in rows]
            rows = None
            return {"ids": ids}
    """
    assert [each.fix for each in project.check(code)] == [None]
