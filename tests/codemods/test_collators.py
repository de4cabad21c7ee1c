"""BP202 and BP203: collators are run before and after their rewrite."""

import contextlib
import itertools
from collections import defaultdict

import pytest
import torch
from collator_forms import QUIET, RAISING, SILENT, WITHOUT_A_FIX
from linted_projects import Project, dedented, executed
from tensordict import TensorDict

ROWS = [{"id": "a"}, {"id": "b", "image": "cat"}, {"id": "c"}]
COLLATORS = SILENT | RAISING


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, extra=("BP2",))


def collator(code):
    return executed(code, defaultdict=defaultdict)["produce"]


@pytest.mark.parametrize("form", COLLATORS)
def test_every_row_order_gives_whole_columns_only_after_the_fix(project, form):
    code, fix = COLLATORS[form], None if form in WITHOUT_A_FIX else "unsafe"
    assert project.verdicts(code) == [("BP202" if form in SILENT else "BP203", fix)]
    fixed = project.fixed(code, unsafe=True)
    for rows in map(list, itertools.permutations(ROWS)):
        whole = {key: [row.get(key) for row in rows] for key in ("id", "image")}
        with contextlib.suppress(KeyError):
            assert collator(code)(rows) != whole
        assert not fix or list(collator(fixed)(rows).items()) == list(whole.items())
    uniform = [ROWS[1], ROWS[1]]
    assert collator(fixed)(uniform) == collator(code)(uniform)
    assert bool(project.check(fixed)) == (not fix)


@pytest.mark.parametrize("form", RAISING)
def test_one_that_raises_at_once_is_not_reported_by_default(tmp_path, form):
    with pytest.raises(KeyError):
        collator(RAISING[form])(ROWS[1:])
    assert Project(tmp_path).check(RAISING[form]) == []


LOOKALIKES = {
    "a key is skipped if no row has it, and the other rows are padded": """
        def stack(rows, keys):
            out = {}
            for key in keys:
                like = None
                for row in rows:
                    if row.get(key) is not None:
                        like = row[key]
                if like is None:
                    continue
                out[key] = torch.stack([row.get(key, torch.zeros_like(like)) for row in rows])
            return out
    """,
    "the fields of a dataclass": """
        def gather(rows):
            return {name: [getattr(row, name) for row in rows] for name in rows[0].__dataclass_fields__}
    """,
    "weights that are summed by name": """
        def blend(models):
            out = {}
            for name in models[0]:
                out[name] = sum(model[name] for model in models)
            return out
    """,
    "one function makes every row": """
        def encode(texts):
            columns = defaultdict(list)
            for text in texts:
                for key, value in tokenize(text).items():
                    columns[key].append(value)
            return columns
    """,
    "a row that is left out of every column": """
        def load(rows, prompt_key, answer_key):
            prompts, answers, batch = [], [], {}
            for row in rows:
                if prompt_key not in row or answer_key not in row:
                    continue
                prompts.append(row[prompt_key])
                answers.append(row[answer_key])
            batch[prompt_key] = prompts
            batch[answer_key] = answers
            return batch
    """,
    "values that are averaged where they can be": """
        def merge(results, names):
            merged = {}
            for name in names:
                seen = [each[name] for each in results if name in each]
                try:
                    merged[name] = np.mean(seen)
                except TypeError:
                    merged[name] = seen
            return merged
    """,
    "steps that give no log-prob": """
        def sample(latents, steps):
            states, log_probs = [], []
            for index in range(steps):
                latents, log_prob = denoise(latents, index)
                states.append(latents)
                if log_prob is not None:
                    log_probs.append(log_prob)
            return Segment(states=torch.stack(states), log_probs=torch.stack(log_probs))
    """,
}


@pytest.mark.parametrize("form", [*QUIET, *LOOKALIKES])
def test_what_does_not_collate_uneven_rows_is_left_alone(project, form):
    assert project.check((QUIET | LOOKALIKES)[form]) == []


@pytest.mark.parametrize(
    ("code", "line"),
    [
        (
            """
            def step(model, batch):
                inputs = {}
                if "extras" in batch:
                    for key in batch["extras"][0]:
                        inputs[key] = torch.cat([each[key] for each in batch["extras"]])
                return model(**inputs)
            """,
            4,
        ),
        (
            """
            def join(parts):
                whole = Rollouts(ids=[], weights=None)
                for part in parts:
                    whole.ids += part.ids
                    if part.weights:
                        whole.weights = (whole.weights or []) + part.weights
                return whole
            """,
            5,
        ),
    ],
    ids=["optional rows", "a field that grows by +"],
)
def test_silent_faults_that_have_no_fix(project, code, line):
    assert [(each.code, each.line, each.fix) for each in project.check(code)] == [("BP202", line, None)]


@pytest.mark.parametrize(
    ("column", "keys", "code"),
    [
        ("torch.stack([row.get(key) for row in rows])", "rows[0]", "BP204"),
        ("torch.stack([row.extra[key] for row in rows])", "rows[0].extra or {}", "BP203"),
    ],
)
def test_keys_from_the_first_row_are_opt_in_without_a_sign_that_rows_differ(project, column, keys, code):
    source = f"def collate(rows):\n    return {{key: {column} for key in {keys}}}"
    assert [(each.code, each.line, each.fix) for each in project.check(source)] == [(code, 2, None)]


def test_a_column_that_is_made_if_any_row_has_a_value_must_not_skip_the_others(project):
    assert project.verdicts("""
        def collate(rows):
            batch = {"ids": [row.id for row in rows]}
            if any(row.label is not None for row in rows):
                batch["labels"] = torch.tensor([row.label for row in rows if row.label is not None])
            return batch
    """) == [("BP202", None)]


@pytest.mark.parametrize(
    "cell",
    [
        "torch.stack([row[key] for row in rows])",
        "[row[key].float() for row in rows]",
        "[row[key] or rows[0][key] for row in rows]",
    ],
)
def test_no_fix_sends_none_where_it_cannot_go(project, cell):
    assert project.verdicts(f"def produce(rows):\n    return {{key: {cell} for key in rows[0]}}\n") == [
        ("BP203", None)
    ]


def test_no_fix_leaves_an_assertion_to_fire_on_a_new_key(project):
    code = dedented(RAISING["nested loop"]).replace("out[key].append", "assert key in row; out[key].append")
    assert project.verdicts(code) == [("BP203", None)]


@pytest.mark.parametrize(
    "use",
    [
        'torch.stack(produce(rows)["image"])',
        'produce(rows)["image"][0].size',
        'len(produce(rows)["image"])',
        '[each.lower() for each in produce(rows)["image"]]',
        "{key: torch.stack(cells) for key, cells in produce(rows).items()}",
        'torch.cat(produce(rows)["image"])',
    ],
)
def test_a_caller_that_would_meet_the_none_leaves_no_fix(project, use):
    project.write("train.py", f"def step(rows):\n    return {use}\n")
    (finding,) = project.check(SILENT["defaultdict"])
    assert (finding.fix, [(each.path.name, each.line) for each in finding.consumers]) == (
        None,
        [("train.py", 2)],
    )


def test_so_does_one_that_reads_the_columns_from_an_attribute(project):
    assert project.verdicts("""
        class Store:
            def fill(self, rows):
                self.table = {key: [row[key] for row in rows] for key in rows[0]}

        def tensors(store):
            return [torch.stack(cells) for cells in store.table.values()]
    """) == [("BP203", None)]


def test_a_cat_in_the_same_file_is_rewritten_to_pass_over_none(project):
    code = (
        dedented(SILENT["defaultdict"])
        + 'def patches(rows):\n    return torch.cat(produce(rows)["pixels"])\n'
    )
    names = executed(project.fixed(code, unsafe=True), defaultdict=defaultdict, torch=torch)
    rows = [{"id": "a"}, {"id": "b", "pixels": torch.ones(3, 2)}]
    assert (len(names["produce"](rows)["pixels"]), names["patches"](rows).shape) == (2, (3, 2))


def test_rows_may_be_tensordicts_which_do_not_iterate_over_their_keys(project):
    fixed = project.fixed(RAISING["variable"], unsafe=True)
    rows = [TensorDict({"id": torch.tensor(0)}), TensorDict({"id": torch.tensor(1), "x": torch.tensor(2)})]
    assert collator(fixed)(rows) == {"id": [0, 1], "x": [None, 2]}


def test_keys_that_are_also_used_as_a_set_stay_one(project):
    assert project.verdicts("""
        def produce(rows):
            keys = rows[0].keys()
            return {key: [row[key] for row in rows] for key in keys}, keys - {"id"}
    """) == [("BP203", None)]


@pytest.mark.parametrize(
    ("grow", "field", "code"),
    [
        ("append", "advantage", "BP204"),
        ("append", "tools", "BP204"),
        ("append", "image_embeds", "BP202"),
        ("extend", "log_probs", "BP202"),
    ],
)
def test_a_short_column_is_reported_by_default_only_where_rows_may_differ(tmp_path, grow, field, code):
    source = f"""
        def collate(rows):
            column = []
            for row in rows:
                if row.{field} is not None:
                    column.{grow}(row.{field})
            return Batch(ids=[row.id for row in rows], {field}=column)
    """
    project = Project(tmp_path, extra=("BP2",))
    assert [each.code for each in project.check(source)] == [code]
    assert project.check(source.replace("None:", "None:  # noqa: BP202")) == []
    assert bool(Project(tmp_path).check(source)) == (code == "BP202")


@pytest.mark.parametrize(
    ("test", "result", "code"),
    [
        ("wanted", "columns", "BP202"),
        ("wanted", "{'text': text, **columns}", "BP204"),
        ("isinstance(row, dict)", "{'text': text, **columns}", "BP202"),
    ],
)
def test_a_loop_over_each_rows_keys_counts_in_a_collator_or_past_a_test(project, test, result, code):
    findings = project.check(f"""
        def gather(rows, text, wanted):
            columns = defaultdict(list)
            for row in rows:
                if {test}:
                    for key, value in row.items():
                        columns[key].append(value)
            return {result}
    """)
    assert [each.code for each in findings] == [code]


def test_a_merge_of_whatever_tensors_the_parts_have_is_not_reported_by_default(project):
    assert project.verdicts("""
        def merge(parts, keys):
            return {key: torch.stack([part[key] for part in parts if key in part]) for key in keys}
    """) == [("BP204", None)]


def test_a_fixed_collator_still_takes_a_generator(project):
    fixed = project.fixed(SILENT["defaultdict"], unsafe=True)
    assert collator(fixed)(iter(ROWS)) == {"id": ["a", "b", "c"], "image": [None, "cat", None]}


def with_short_images(sibling="[row.text for row in rows]", check="pass", images=None):
    return f"""
        def collate(rows):
            images = {images or "[row.image for row in rows if row.image is not None]"}
            {check}
            return {{"ids": [row.id for row in rows], "other": {sibling}, "images": images}}
    """


@pytest.mark.parametrize(
    ("code", "is_reported"),
    [
        (with_short_images(), True),
        (with_short_images(images="list(filter(None, (row.image for row in rows)))"), True),
        (with_short_images(check="assert all(r.image is None or r.image.mode == 'L' for r in rows)"), True),
        (with_short_images(check="assert len(images) in (0, len(rows))"), False),
        (
            with_short_images(check="if not all(r.image and r.image.mode == 'L' for r in rows): raise E"),
            False,
        ),
        (with_short_images("[row.image is not None for row in rows]"), False),
        (with_short_images("[n for n, row in enumerate(rows) if row.image is not None]"), False),
    ],
    ids=["bare", "filter", "a check of contents", "a check of the count", "of both", "flags", "row numbers"],
)
def test_a_short_column_is_sound_if_it_is_checked_or_another_says_whose_it_is(project, code, is_reported):
    assert bool(project.check(code)) == is_reported


@pytest.mark.parametrize(
    ("line", "codes"),
    [
        ("columns[key] = columns.get(key, []) + [value]", ["BP202"]),
        ("columns[key].append((value, 1))", ["BP202"]),
        ("columns[key].append((n, value))", []),
    ],
)
def test_entries_that_carry_their_row_cannot_shift(project, line, codes):
    findings = project.check(f"""
        def collate(rows):
            columns = defaultdict(list)
            for n, row in enumerate(rows):
                for key, value in row.items():
                    {line}
            return columns
    """)
    assert [each.code for each in findings] == codes


@pytest.mark.parametrize("grow", ["extend(row.warnings)", "append(row.grad_clip)"])
def test_what_is_neither_media_nor_along_tokens_is_not_reported_by_default(tmp_path, grow):
    field = grow.removesuffix(")").partition(".")[2]
    assert not Project(tmp_path).check(f"""
        def gather(rows):
            kept = []
            for row in rows:
                if row.{field}:
                    kept.{grow}
            return {{"names": [row.name for row in rows], "{field}": kept}}
    """)
