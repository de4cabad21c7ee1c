"""BP201: producers are run before and after their rewrite."""

import cProfile

import pytest
from linted_projects import Project, dedented, executed
from producer_forms import BY_HAND, FILTERED, OPT_IN, QUIET, SAFE, UNSAFE

from batchpact.contracts import ContractError, check_shards, concat

IMAGE_ROWS = [{"id": "a", "image": "cat"}, {"id": "b", "image": "dog"}]
TEXT_ROWS = [{"id": "c"}, {"id": "d"}, {"id": "e"}]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def code_of(form):
    return OPT_IN.get(form, "BP202" if form in FILTERED else "BP201")


def producer(code):
    return executed(code, Conditions=lambda **columns: columns)["produce"]


@pytest.mark.parametrize("form", [*SAFE, *UNSAFE, *FILTERED])
def test_image_and_text_shards_merge_row_aligned_only_after_the_fix(project, form):
    code = (SAFE | UNSAFE | FILTERED)[form]
    project.extra = (code_of(form),)
    verdict = (code_of(form), "safe" if form in SAFE else "unsafe")
    assert project.verdicts(code) == [verdict]
    old = [producer(code)(rows) for rows in (IMAGE_ROWS, TEXT_ROWS)]
    with pytest.raises(ContractError):
        check_shards(old)

    fixed = project.fixed(code, unsafe=form not in SAFE)
    new = [producer(fixed)(rows) for rows in (IMAGE_ROWS, TEXT_ROWS)]
    # One producer gives `texts` to shards of text alone, as a matter of choice.
    merged = concat([{key: column for key, column in each.items() if key != "texts"} for each in new])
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
    project.extra = (code_of(form),)
    assert project.fixed(UNSAFE[form]) == dedented(UNSAFE[form])


@pytest.mark.parametrize("form", BY_HAND)
def test_without_a_fix_the_advice_names_the_key(project, form):
    project.extra = (code_of(form),)
    (finding,) = project.check(BY_HAND[form])
    assert (finding.code, finding.fix) == (code_of(form), None)
    assert "`pixels`" in finding.advice or "`image`" in finding.advice


LOOKALIKES = {
    "a dict on one way, and a tensor that is written to on the other": """
        def gather(parts):
            pieces = [load(part) for part in parts]
            if any(piece["packed"] for piece in pieces):
                return {"pieces": pieces}
            whole = torch.empty(9)
            for piece in pieces:
                whole[piece["place"]] = piece["values"]
            return whole
    """,
    "a named key that raises at once": """
        LABELS = "labels"

        def collate(rows):
            out = {}
            if LABELS in rows[0]:
                out[LABELS] = [row[LABELS] for row in rows]
            return out
    """,
    "keywords that a helper passes on": """
        def collate(self, rows):
            processor_kwargs = {"padding": True}
            if any(row.images for row in rows):
                processor_kwargs["images"] = [row.images for row in rows]
            batch = self.process(processor_kwargs)
            return batch
    """,
    "a loop over training steps": """
        def fit(batches, critic, learner):
            for batch in batches:
                step = {"input_ids": batch["input_ids"]}
                values = critic.estimate(step)
                if values is not None:
                    step["values"] = values
                learner.train(step)
    """,
    "a merge that has a stand-in for each part": """
        def merge(parts):
            finals = [part.get("final") for part in parts]
            final = None
            if any(each is not None for each in finals):
                final = join([part["obs"] if each is None else each for part, each in zip(parts, finals)])
            return {"obs": join([part["obs"] for part in parts]), "final": final}
    """,
    "a key that is passed on from a whole batch": """
        def inputs(group, pad):
            padded = pad([turn for turn in group.turns])
            batch = {"input_ids": padded["ids"]}
            if "weights" in padded:
                batch["weights"] = padded["weights"]
            return batch
    """,
    "a container's own bookkeeping": """
        def join(cls, parts):
            if any(part.marks is not None for part in parts):
                return cls(parts, marks=[len(part) for part in parts])
            return cls(parts)
    """,
    "a value that is replaced": """
        def rescale(batch, rows):
            if any(row.scale for row in rows):
                old = batch["rewards"]
                batch["rewards"] = [row.scale * each for row, each in zip(rows, old)]
            return batch
    """,
    "the lines of a report": """
        def dump(pairs, file):
            lines = []
            for pair in pairs:
                line = {"prompt": pair.prompt}
                if pair.gap is not None:
                    line["gap"] = pair.gap
                lines.append(line)
            json.dump(lines, file)
            return lines
    """,
    "one row, which is its collator's business": """
        class Prompts(Dataset):
            def __getitem__(self, index):
                item = {"prompt": self.rows[index]["text"]}
                if "image" in self.rows[index]:
                    item["image"] = self.rows[index]["image"]
                return item
    """,
    "mixed rows are refused": """
        def merge(parts):
            cached = parts[0].image_embeds is not None
            if any((part.image_embeds is not None) != cached for part in parts[1:]):
                raise ValueError("mixed")
            return Conditions(image_embeds=torch.cat([p.image_embeds for p in parts]) if cached else None)
    """,
}


@pytest.mark.parametrize("form", [*QUIET, *LOOKALIKES])
def test_what_is_not_a_batch_is_left_alone(project, form):
    project.extra = ("BP204",)
    assert project.check((QUIET | LOOKALIKES)[form]) == []


@pytest.mark.parametrize("name", ["sample", "row", "batch", "metrics"])
def test_how_a_parameter_is_used_decides_not_its_name(project, name):
    assert project.verdicts(f"""
        def conditions(self, {name}):
            pixels = []
            for each in self.encode({name}.ids):
                pixels.append(each.get("pixels"))
            return Conditions(pixels=pixels if any(p is not None for p in pixels) else None).to_dict()
    """) == [("BP201", "safe")]


def test_keywords_that_are_spread_into_a_batch_are_its_fields(project):
    assert project.verdicts("""
        def collate(rows):
            more_kwargs = {}
            if any(row.get("clip") is not None for row in rows):
                more_kwargs["clips"] = [row.get("clip") for row in rows]
            return Columns(prompts=[row["prompt"] for row in rows], **more_kwargs)
    """) == [("BP201", "unsafe")]


def test_a_list_that_the_function_is_given(project):
    code = "def make(images):\n    return Conditions(images=images if any(images) else None)\n"
    assert project.fixed(code) == code.replace(" if any(images) else None", "")


@pytest.mark.parametrize(
    ("key", "result"), [("margin", "batch"), ("image", "batch"), ("margin", "DataProto.from_dict(batch)")]
)
def test_a_first_row_that_decides_on_a_tensor_raises_at_once_whatever_the_field(tmp_path, key, result):
    assert Project(tmp_path, extra=("BP203",)).verdicts(f"""
        def collate(rows):
            batch = {{}}
            if "{key}" in rows[0]:
                batch["{key}"] = torch.stack([row["{key}"] for row in rows])
            return {result}
    """) == [("BP203", None)]


TWO_USES = """
    def produce(rows):
        pixels, grids, seen = [], [], []
        answers = []
        for row in rows:
            pixels.append(row.get("pixels"))
            grids.append(row.get("grid"))
            answers.append("pixels" in row)

        has_image = any(answers)

        return Conditions(pixels=pixels if has_image else None, grids=grids if has_image else None%s)
"""


def test_a_flag_goes_with_its_last_use_and_so_does_the_list_that_fed_it(project):
    fixed = project.fixed(TWO_USES % "")
    assert "has_image" not in fixed
    assert "answers" not in fixed
    assert fixed.endswith('"grid"))\n\n    return Conditions(pixels=pixels, grids=grids)\n')


SEARCHING = """\
def produce(rows):
    images = [row.get("image") for row in rows]
    seen = False
    for row in rows:
        if row.get("image") is not None:
            seen = True%s
    return Conditions(images=images if seen else None%s)
"""


@pytest.mark.parametrize("leaves", ["", "\n            break"])
def test_a_loop_that_only_set_the_flag_goes_with_it(project, leaves):
    assert project.fixed(SEARCHING % (leaves, "")).splitlines()[1:] == [
        '    images = [row.get("image") for row in rows]',
        "    return Conditions(images=images)",
    ]


def test_a_loop_stays_if_the_row_that_it_found_is_read(project):
    fixed = project.fixed(SEARCHING % ("\n            break", ", found=row"))
    assert "seen" not in fixed
    assert producer(fixed)([{}, {"image": 1}, {}])["found"] == {"image": 1}


@pytest.mark.parametrize("use", [", kind=has_image", ", kind=lambda: has_image"])
def test_a_flag_with_another_use_stays(project, use):
    made = producer(project.fixed(TWO_USES % use))([{}])
    assert (made["pixels"], made["kind"]() if callable(made["kind"]) else made["kind"]) == ([None], False)


def test_a_flag_that_the_next_pass_of_a_loop_reads_stays(project):
    fixed = project.fixed(
        """
        def produce(shards):
            seen = False
            for rows in shards:
                yield seen
                images = [row.get("image") for row in rows]
                seen = any(images)
                yield Conditions(images=images if seen else None)
    """,
        unsafe=True,
    )
    assert "Conditions(images=images)" in fixed
    assert list(producer(fixed)([IMAGE_ROWS, TEXT_ROWS]))[::2] == [False, True]


@pytest.mark.parametrize("use", ["del has_image", "has_image |= True"])
def test_a_flag_that_is_deleted_or_updated_stays(project, use):
    code = (TWO_USES % "").replace("return Conditions", "made = Conditions") + f"        {use}; return made\n"
    assert producer(project.fixed(code))([{}])["pixels"] == [None]


@pytest.mark.parametrize(
    ("test", "cell", "row"),
    [
        ("row and row.get('image')", "row.get('image')", None),
        ("row is not None and row.image", "row.image", None),
        ("'image' in row and row['image']", "row['image']", {}),
        ("'image' in row", "row.get('image', row['blank'])", {}),
    ],
)
def test_no_fix_reads_a_row_that_the_condition_kept_from_being_read(project, test, cell, row):
    code = f"""
        def produce(rows):
            out = {{}}
            if any({test} for row in rows):
                out["images"] = [{cell} for row in rows]
            return out
    """
    assert project.verdicts(code) == [("BP201", "unsafe")]
    assert producer(project.fixed(code, unsafe=True))([row]) == {"images": [None]}


@pytest.mark.parametrize(("field", "fix"), [("image", "safe"), ("depth", "unsafe")])
def test_an_array_of_other_entries_may_refuse_their_shapes(project, field, fix):
    assert project.verdicts(f"""
        def produce(rows):
            out = {{}}
            if any(row.get("image") for row in rows):
                out["maps"] = np.array([row.get("{field}") for row in rows], dtype=object)
            return out
    """) == [("BP201", fix)]


@pytest.mark.parametrize(
    ("test", "field", "result", "code"),
    [
        ("all(row.FIELD is not None for row in rows)", "log_probs", "batch", "BP204"),
        ("rows[0].FIELD is not None", "log_probs", "batch", "BP204"),
        ("rows[0].FIELD is not None", "routed_experts", "dict(batch, input_ids=ids)", "BP204"),
        ("any(row.FIELD is not None for row in rows)", "log_probs", "batch", "BP204"),
        ("any(row.FIELD is not None for row in rows)", "log_probs", "DataProto.from_dict(batch)", "BP201"),
        ("any(row.FIELD is not None for row in rows)", "audio", "batch", "BP201"),
        ("all(row.FIELD is not None for row in rows)", "tools", "dict(batch, input_ids=ids)", "BP201"),
        ("all(row.FIELD is not None for row in rows)", "tools", "batch", "BP204"),
        ("all(row.FIELD is not None for row in rows)", "entropies", "dict(batch, input_ids=ids)", "BP204"),
        ("all(row.FIELD is not None for row in rows)", "log_probs", "DataProto.from_dict(batch)", "BP204"),
    ],
)
def test_a_condition_is_reported_by_default_only_where_rows_may_differ(tmp_path, test, field, result, code):
    source = f"""
        def collate(rows):
            batch = {{}}
            if {test}:
                batch["inputs"] = [row.FIELD for row in rows]
            return {result}
    """.replace("FIELD", field)
    assert [each.code for each in Project(tmp_path, extra=("BP2",)).check(source)] == [code]
    assert bool(Project(tmp_path).check(source)) == (code == "BP201")


def test_the_fields_that_one_test_guards_are_judged_together(project):
    project.extra = ("BP204",)
    assert [
        each.code
        for each in project.check("""
        def collate(rows):
            waves, rates = [row.wave for row in rows], [row.rate for row in rows]
            seeds = [row.seed for row in rows]
            heard = any(waves)
            return Conditions(
                audio=waves if heard else None,
                rates=rates if heard else None,
                seeds=seeds if any(seeds) else None,
            )
    """)
    ] == ["BP201", "BP201", "BP204"]


def test_a_function_without_a_loop_is_read_too(project):
    code = "def make(images):\n    return Conditions(images=None if images[0] is None else images)\n"
    assert [each.code for each in project.check(code)] == ["BP201"]


def test_the_work_grows_no_faster_than_the_number_of_keys(project):
    project.extra = ("BP204",)

    def calls(keys):
        step = '    v{0} = [row.get("k{0}") for row in rows]\n    if any(v{0}):\n        out["k{0}"] = v{0}\n'
        code = "def f(rows):\n    out = {}\n" + "".join(map(step.format, range(keys))) + "    return out\n"
        with cProfile.Profile() as profile:
            assert project.verdicts(code) == [("BP204", "safe")] * keys
        return sum(each.callcount for each in profile.getstats())

    assert calls(200) < 4.5 * calls(50)


def guarded(test, function="collate", column="ids"):
    return f"""
        def {function}(rows):
            batch = {{"{column}": [row["id"] for row in rows]}}
            images = [row.get("image") for row in rows]
            if {test}:
                batch["images"] = images
            return batch
    """


@pytest.mark.parametrize(
    "code",
    [
        guarded("sum(each is not None for each in images) > 0"),
        guarded("any(each != [] for each in images)"),
        guarded("None not in images"),
        guarded("any(images)", column="model"),
        guarded("any(images)", function="collate_with_logging"),
        guarded("any(images)", function="build_batch_from_config"),
    ],
    ids=["a sum", "not empty", "no None", "a column named as a setting", "logging", "from a config"],
)
def test_other_spellings_and_names_do_not_hide_a_condition(project, code):
    assert [each.code for each in project.check(code)] == ["BP201"]


@pytest.mark.parametrize(
    "loop",
    [
        "if row is None: continue\n        if row.image: seen = True",
        "if row is not None:\n            if row.image: seen = True",
        "if row and row.image: seen = True",
    ],
)
def test_a_flag_is_not_dropped_if_its_loop_guards_the_read_of_a_row(project, loop):
    code = f"""\
def collate(rows):
    seen = False
    for row in rows:
        {loop}
    batch = {{"ids": [id(row) for row in rows]}}
    if seen:
        batch["images"] = [row.image for row in rows]
    return batch
"""
    assert executed(project.fixed(code, unsafe=True))["collate"]([None])["images"] == [None]


@pytest.mark.parametrize("media", ["rows", '[row["media"] for row in rows]'])
def test_a_condition_stays_if_it_keeps_the_list_from_reading_none(project, media):
    fixed = project.fixed(
        f"""
        def collate(rows):
            batch = {{"ids": [id(row) for row in rows]}}
            media = {media}
            if any(each is not None for each in media):
                batch["images"] = [each.get("image") for each in media]
            return batch
    """,
        unsafe=True,
    )
    assert executed(fixed)["collate"]([None if media == "rows" else {"media": None}])["images"] == [None]


def test_a_key_inside_the_first_rows_mapping_that_every_row_must_have_raises_at_once(project):
    project.extra = ("BP203",)
    assert project.verdicts("""
        def convert(rows):
            batch = {"tokens": [row.tokens for row in rows]}
            if rows[0].extra and "turn" in rows[0].extra:
                batch["turn"] = [row.extra["turn"] for row in rows]
            return batch
    """) == [("BP203", None)]


@pytest.mark.parametrize(
    "setting",
    [
        "seen = False\n    if wanted:\n        seen = any(row.image for row in rows)",
        "seen = any(row.image for row in rows) if wanted else False",
        "seen = False\n    if wanted:\n        for row in rows:\n            if row.image: seen = True",
        "try: seen = any(row.image for row in rows)\n    except AttributeError: seen = False",
    ],
)
def test_a_flag_that_more_than_the_rows_decide_is_filled_and_not_dropped(project, setting):
    code = f"""\
def produce(rows, wanted):
    {setting}
    return Conditions(ids=[id(row) for row in rows], images=[row.image for row in rows] if seen else None)
"""
    assert project.verdicts(code) == [("BP201", "unsafe")]
    assert producer(project.fixed(code, unsafe=True))([object()], False)["images"] == [None]


def test_no_fix_takes_the_length_of_rows_that_the_function_tests_for_none(project):
    assert project.verdicts("""
        def produce(rows):
            seen = False if rows is None else any(row.image for row in rows)
            return Conditions(images=[row.image for row in rows] if seen else None)
    """) == [("BP201", None)]


def test_dropping_the_condition_is_unsafe_if_a_setting_can_leave_the_list_empty(project):
    assert project.verdicts("""
        def produce(rows, wanted):
            images = [row.image for row in rows] if wanted else []
            return Conditions(images=images if any(images) else None)
    """) == [("BP201", "unsafe")]


@pytest.mark.parametrize(
    "search",
    [
        "for row in rows:\n        if row.image: pixels = True\n        if row.video: frames = True",
        "for row in rows:\n        pixels = pixels or bool(row.image)\n"
        "        frames = frames or bool(row.video)",
        "for n, row in enumerate(rows):\n        found = row.image\n        if found: pixels = True; break\n"
        "    for n in range(len(rows)):\n        if rows[n].video: frames = True",
    ],
)
def test_loops_go_with_all_the_flags_that_they_set(project, search):
    fixed = project.fixed(f"""\
def produce(rows):
    images, videos = [row.image for row in rows], [row.video for row in rows]
    pixels = False
    frames = False
    {search}
    return Conditions(images=images if pixels else None, videos=videos if frames else None)
""")
    assert fixed.splitlines()[2:] == ["    return Conditions(images=images, videos=videos)"]


@pytest.mark.parametrize("names", ["locals", "vars"])
def test_a_flag_that_may_be_read_by_its_name_stays(project, names):
    assert producer(project.fixed(SEARCHING % ("", f", seen={names}()['seen']")))([{}])["seen"] is False


@pytest.mark.parametrize(
    ("header", "step"),
    [
        ("row in rows", "ack = queue.get()"),
        ("row in rows", '_ = row["uid"]'),
        ("row, other in zip(rows, others, strict=True)", "found = 0"),
        ("log.index, row in enumerate(rows)", "found = 0"),
    ],
)
def test_a_loop_that_does_more_than_set_the_flag_stays(project, header, step):
    code = (SEARCHING % ("", "")).replace("for row in rows:\n", f"for {header}:\n        {step}\n")
    fixed = project.fixed(code)
    assert ("seen" in fixed, f"for {header}:\n        {step}\n" in fixed) == (False, True)
