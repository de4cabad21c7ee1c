"""A fix is safe only if nothing in the project can tell, and is not offered if a reader would break."""

import textwrap
from contextlib import suppress
from types import SimpleNamespace

import pytest
from linted_projects import FAULTY, PYPROJECT, Project, dedented, executed
from torch.utils.data import DataLoader

from batchpact.codemods.workspace import Workspace

COLLAPSING = """
    def collate(rows):
        images = [row.get("image") for row in rows]
        return Conditions(images=images if any(each is not None for each in images) else None)
"""
NEEDS_IMPORT = (
    "import torch\nt = torch.nested.as_nested_tensor([x[:, :n] for n in ns], layout=torch.jagged)\n"
)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def verdict(project, producer, line):
    project.write("train/step.py", f"def step(data, rows):\n    {line}\n")
    (finding,) = project.check(producer)
    assert {(each.path.name, each.line) for each in finding.consumers} == (
        set() if finding.fix == "safe" else {("step.py", 2)}
    )
    return finding.fix


@pytest.mark.parametrize(
    ("producer", "line"),
    [
        (FAULTY, 'return "images" in data'),
        (FAULTY, 'return "images" not in data.keys()'),
        (FAULTY, 'return "images" in data.non_tensor_batch'),
        (FAULTY, 'return data.get("images") is None'),
        (FAULTY, 'return None is data.get("images")'),
        (FAULTY, 'return isinstance(data.get("images"), list)'),
        (FAULTY, 'data.setdefault("images", None)'),
        (FAULTY, 'ids, found = data["ids"], data.get("images"); return found is None'),
        (FAULTY, 'return data.get("images", [])'),
        (FAULTY, 'return data.pop("images", ())'),
        (FAULTY, 'return data.setdefault("images", [])'),
        (FAULTY, 'return 1 if data.get("images") else 0'),
        (FAULTY, 'found = data.get("images"); return found or []'),
        (FAULTY, 'try: return data["images"]\n    except KeyError: pass'),
        (FAULTY, 'return "images" in collate(rows)'),
        (FAULTY, 'collate(rows).setdefault("images", [])'),
        (COLLAPSING, "return data.images is None"),
        (COLLAPSING, "return not data.images"),
        (COLLAPSING, 'return getattr(data, "images", None) is not None'),
        (COLLAPSING, "return processor(images=data.images)"),
    ],
)
def test_there_is_no_fix_if_a_reader_in_another_file_would_break(project, producer, line):
    assert verdict(project, producer, line) is None


@pytest.mark.parametrize(
    ("producer", "line"),
    [
        (FAULTY, 'return [key for key in ("images", "videos") if key in data]'),
        (FAULTY, "return model(**collate(rows))"),
        (FAULTY, "return {**data, **collate(rows)}"),
        (FAULTY, "return data | collate(rows)"),
        (FAULTY, "data.update(collate(rows))"),
        (FAULTY, "return json.dumps(collate(rows))"),
        (FAULTY, "return [key for key in collate(rows)]"),
        (FAULTY, "made = collate(rows); return {key: value.cpu() for key, value in made.items()}"),
        (FAULTY, "return [len(each) for each in [collate(part) for part in rows]]"),
        (FAULTY, "return DataLoader(rows, collate_fn=collate)"),
        (FAULTY, "return DataProto.from_single_dict(collate(rows))"),
        (FAULTY, "from producer import collate as make; model(**make(rows))"),
        (FAULTY, 'return ["images" in row for row in rows]'),
        (FAULTY, 'return "images" in processor(data)'),
        (COLLAPSING, "return None in (data.images, data.prompts)"),
        (FAULTY, 'del data["images"]'),
        (COLLAPSING, "return encode(data.images)"),
        (COLLAPSING, "return collate(rows) == data"),
        (COLLAPSING, "return [v for v in collate(rows).__dict__.values() if v]"),
    ],
)
def test_a_reader_that_may_notice_makes_the_fix_unsafe(project, producer, line):
    assert verdict(project, producer, line) == "unsafe"


@pytest.mark.parametrize(
    ("producer", "line"),
    [
        (FAULTY, 'return collate(rows)["prompts"]'),
        (FAULTY, 'return "videos" in collate(rows)'),
        (FAULTY, 'data["images"] = []'),
        (FAULTY, "return model(**data)"),
        (FAULTY, 'return [each for each in data["images"]]'),
        (FAULTY, 'return "images" in data and any(data["images"])'),
        (FAULTY, "from batchpact.contracts import concat; return concat([collate(rows)])"),
        (COLLAPSING, "return data.images or [None] * len(rows)"),
        (COLLAPSING, "return data.images is not None and any(data.images)"),
        (COLLAPSING, "return data.images is None or all(each is None for each in data.images)"),
        (COLLAPSING, "if data.images is not None: rows.images = data.images"),
    ],
)
def test_a_reader_that_cannot_tell_leaves_the_fix_safe(project, producer, line):
    assert verdict(project, producer, line) == "safe"


@pytest.mark.parametrize(
    ("producer", "test"),
    [
        (FAULTY, '"images" in batch'),
        (FAULTY, 'not "images" not in batch.keys()'),
        (FAULTY, 'batch.get("images") is not None'),
        (FAULTY, 'not batch.get("images") is None'),
        (COLLAPSING, "batch.images is not None"),
        (COLLAPSING, "not (True and batch.images is None)"),
        (COLLAPSING, "bool(batch.images)"),
        (COLLAPSING, "not not batch.images"),
    ],
)
def test_a_reader_in_the_same_file_is_rewritten_to_answer_as_before(project, producer, test):
    code = dedented(producer) + f"def has_images(batch):\n    return {test}\n"
    assert project.verdicts(code) == [("BP201", "unsafe")]
    fixed = project.fixed(code, unsafe=True)
    names = executed(fixed, Conditions=SimpleNamespace)
    batches = [names["collate"]([{"prompt": "a"}, {"prompt": "b", **row}]) for row in ({}, {"image": "cat"})]
    assert list(map(names["has_images"], batches)) == [False, True]
    assert project.check(fixed) == []


def test_a_reader_of_one_declared_row_is_rewritten_too(project):
    fixed = project.fixed(
        """
        def item(row):  # batchpact: producer
            out = {"prompt": row["text"]}
            if "image" in row:
                out["pixels"] = list(row["image"])
            return out

        def count(out):
            return len(out["pixels"]) if "pixels" in out else 0
    """,
        unsafe=True,
    )
    names = executed(fixed)
    items = [names["item"]({"text": "a", **row}) for row in ({}, {"image": (1, 2)})]
    assert ([each["pixels"] for each in items], list(map(names["count"], items))) == ([None, [1, 2]], [0, 2])


def test_a_test_that_may_be_of_one_row_is_not_rewritten(project):
    code = FAULTY.replace('"image"', '"images"') + 'def load(sample):\n    return "images" in sample\n'
    assert project.verdicts(code) == [("BP201", None)]


def test_a_test_of_the_variable_in_the_producer_keeps_its_answer(project):
    fixed = project.fixed(
        """
        def collate(rows):
            images = [row.get("image") for row in rows]
            if not any(images):
                images = None
            return dict(kind="text" if images is None else "vision", images=images)
    """,
        unsafe=True,
    )
    assert executed(fixed)["collate"]([{"image": ""}]) == {"kind": "text", "images": [""]}


@pytest.mark.parametrize(
    "code",
    [
        "def run(rows): train(collate(rows))\ndef train(data):\n    model(**data)",
        "def load(rows): return collate(rows)\n\nmodel(**load([]))",
        'def run(data): embed(data.get("images"))\ndef embed(x):\n    if x: pass',
        'def run(x): return {"pics": x.get("images")}\ndef show(r):\n    return r.get("pics") is None',
        "def f():\n    b = collate([])\n    def g(): model(**b)",
        "B = collate([])\n\ndef f(): model(**B)",
    ],
    ids=["argument", "result", "value", "under another key", "closure", "global"],
)
def test_the_batch_and_its_list_are_followed_into_other_functions(project, code):
    project.write("other.py", code + "\n")
    (finding,) = project.check(FAULTY)
    assert ("other.py", 3) in [(each.path.name, each.line) for each in finding.consumers]


@pytest.mark.parametrize(
    "code",
    [
        FAULTY.replace("    if", "    alias = batch\n    if").replace(
            "return batch", "print(len(alias))\n    return batch"
        ),
        FAULTY.replace("return batch", 'return {"inner": batch}') + 'model(**collate([])["inner"])\n',
        FAULTY + 'match data:\n    case {"images": _}: pass\n',
        dedented(COLLAPSING) + "match data:\n    case Conditions(images=None): pass\n",
        "@ray.remote\n" + FAULTY,
        'def fill(batch, images):\n    batch["images"] = images if any(images) else None\n',
    ],
    ids=[
        "a second name",
        "inside a larger batch",
        "a mapping pattern",
        "a class pattern",
        "a decorator",
        "the caller's",
    ],
)
def test_other_ways_in_which_a_batch_may_be_seen(project, code):
    assert project.verdicts(code) == [("BP201", "unsafe")]


def test_a_reader_that_filters_out_none_itself_is_only_a_doubt(project):
    project.write(
        "model.py",
        """
        def join(images):
            if images is None:
                return []
            return [each for each in images if each is not None]

        def step(conditions):
            return join(conditions.images)
    """,
    )
    assert project.verdicts(COLLAPSING) == [("BP201", "unsafe")]


@pytest.mark.parametrize("setting", ["", '[tool.batchpact]\nexclude = ["train"]\n'])
def test_naming_one_file_still_searches_the_whole_project(tmp_path, setting):
    project = Project(tmp_path, PYPROJECT + setting)
    project.write("train/step.py", 'def step(data):\n    return "images" in data\n')
    path = project.write("data/collate.py", FAULTY)
    (finding,) = Workspace([path]).check(path)
    assert [each.path.name for each in finding.consumers] == ["step.py"]


def test_a_loose_file_is_judged_with_the_files_beside_it(tmp_path):
    (tmp_path / "step.py").write_text('def step(data):\n    return "images" in data\n')
    (path := tmp_path / "collate.py").write_text(FAULTY)
    assert Workspace([path]).check(path)[0].fix is None


def test_a_possible_reader_that_cannot_be_parsed_makes_the_fix_unsafe(project):
    project.write("old.py", 'print "images" in data\n')
    assert project.check(FAULTY)[0].risks == ["old.py may read the batch, but can't be parsed"]


@pytest.mark.parametrize("line", ["print images_seen, all_images", "print Conditions", "class ConditionsOf"])
def test_a_file_that_only_has_like_words_is_not_read(project, line):
    project.write("old.py", line + "\n")
    assert project.check(COLLAPSING)[0].risks == []


def test_the_readers_of_an_imported_key_cannot_all_be_found(project):
    (finding,) = project.check(FAULTY.replace('["images"]', "[IMAGES]"))
    assert "not spelled out" in finding.risks[0]


@pytest.mark.parametrize(
    ("name", "other"), [("forward", ""), ("__call__", ""), ("collate", "def collate(): pass")]
)
def test_a_fix_is_unsafe_if_the_callers_cannot_be_told(project, name, other):
    project.write("other.py", other)
    code = "class Pack:\n" + textwrap.indent(FAULTY.replace("collate(", f"{name}(self, "), "    ")
    assert project.check(code)[0].risks == [f"the callers of `{name}` can't all be told"]


@pytest.mark.parametrize(
    ("definition", "fix"),
    [
        ("class Conditions:\n    images: list | None = None", "safe"),
        ("class Other:\n    def has(self): return self.images is None", "safe"),
        ("class Conditions(BaseModel):\n    images: list[str] | None = None", "unsafe"),
        ("class Conditions:\n    def __init__(self, **given): self.plain = not given", "unsafe"),
        ("class Base:\n    def __init__(self, **given): pass\nclass Conditions(Base): pass", "unsafe"),
        ("class Conditions(Conditions): pass", "safe"),
        ("class \\\n\tConditions(BaseModel): pass", "unsafe"),
        ("class Conditions:\n    def has(self): return self.images is None", None),
    ],
)
def test_the_class_that_is_built_is_a_reader_too(project, definition, fix):
    project.write("conditions.py", definition + "\n")
    assert project.verdicts(COLLAPSING) == [("BP201", fix)]


def test_a_new_keyword_may_not_take_the_place_of_a_default(project):
    project.write("conditions.py", "class Conditions:\n    images: list = field(default_factory=list)\n")
    assert project.verdicts("""
        def collate(rows):
            if any(row.image for row in rows):
                return Conditions(ids=[row.id for row in rows], images=[row.image for row in rows])
            return Conditions(ids=[row.id for row in rows])
    """) == [("BP201", None)]


@pytest.mark.parametrize(
    ("name", "content", "declared"),
    [
        ("pyproject.toml", '[project]\ndependencies = ["BatchPact[torch] >= 0.1"]', True),
        ("pyproject.toml", '[project]\ndependencies = ["batchpact @ file:///wheels/b.whl"]', True),
        ("pyproject.toml", '[tool.poetry.dependencies]\nbatchpact = "*"', True),
        ("requirements.txt", "torch\nbatchpact==0.1  # contracts\n", True),
        ("requirements.txt", "\ufeffbatchpact==0.1 \\\r\n    --hash=sha256:00\r\n", True),
        ("requirements.txt", "-e git+file:///src#egg=batchpact\n", True),
        ("setup.py", 'setup(install_requires=["torch[extra]", "batchpact"])\n', True),
        ("setup.py", 'needs = [\n    "batchpact",\n]\nsetup(install_requires=needs)\n', True),
        ("setup.cfg", "[options]\ninstall_requires =\n    torch\n    batchpact\n", True),
        ("pyproject.toml", "[tool.batchpact]", False),
        ("pyproject.toml", '[project.optional-dependencies]\ndev = ["batchpact"]', False),
        ("pyproject.toml", '[project]\ndependencies = ["batchpact-extras", 1]', False),
        ("pyproject.toml", "[tool.poetry.dependencies]\nbatchpact = { optional = true }", False),
        ("setup.py", 'setup(install_requires=[], extras_require={"dev": ["batchpact"]})\n', False),
        ("requirements.txt", "# batchpact\nbatchpact; extra == 'dev'\n", False),
    ],
)
def test_a_new_import_is_safe_only_if_the_project_declares_it(tmp_path, name, content, declared):
    project = Project(tmp_path, "")
    project.write(name, content)
    assert project.check(NEEDS_IMPORT)[0].fix == ("safe" if declared else "unsafe")


@pytest.mark.parametrize(
    "reader",
    [
        "return (x := collate(rows).images) is None or any(x)",
        "x = collate(rows).images; return x is None or any(x)",
        "x = collate(rows).images; return x is not None and all(each is None for each in x)",
        "return collate(rows).images or [None] * 5",
        "try: return len(collate(rows).images)\n    except TypeError: return 0",
        "with suppress(TypeError): return [each for each in collate(rows).images]",
        "made, given = collate(rows), {}\n"
        "    if made.images is not None: given['images'] = made.images\n"
        "    return sorted(**given) if given else None",
        "last = Conditions(images=None)\n"
        "    for _ in rows: seen = repr(last); last = collate(rows)\n"
        "    return seen",
        "def keep():\n        global LAST; LAST = collate(rows)\n    keep(); return repr(LAST)",
        "made = collate(rows)\n"
        "    def f():\n        def g(): return repr(made)\n        return g()\n    return f()",
        "class A:\n        def f(self, x): pass\n"
        "    class B:\n        def f(self, x): return repr(x)\n"
        "    return B().f(collate(rows))",
        "def format(x): pass\n    return '{}'.format(collate(rows))",
        "return repr(globals()['collate'](rows))",
    ],
)
def test_a_reader_that_gives_another_answer_after_the_fix_keeps_it_from_being_safe(project, reader):
    def answer(producer):
        try:
            return executed(producer + use, Conditions=SimpleNamespace, suppress=suppress)["use"]([{}, {}])
        except TypeError:
            return "raises"

    use = f"def use(rows):\n    {reader}\n"
    assert answer(dedented(COLLAPSING)) != answer(project.fixed(COLLAPSING))
    assert project.verdicts(dedented(COLLAPSING) + use) in ([("BP201", "unsafe")], [("BP201", None)])


def test_so_does_a_read_in_the_producers_next_pass(project):
    assert project.verdicts("""
        def collate(shards):
            batch = {}
            for rows in shards:
                print(len(batch))
                batch = {"ids": [row.id for row in rows]}
                if any(row.image for row in rows):
                    batch["images"] = [row.image for row in rows]
            return batch
    """) == [("BP201", "unsafe")]


def with_reader(reader, test='any(row.get("image") for row in rows)', key='"images"'):
    return f"""\
KEY = "images"
def collate(rows):
    batch = {{"ids": [row["id"] for row in rows]}}
    if {test}:
        batch[{key}] = [row.get("image") for row in rows]
    return batch
{reader}
"""


@pytest.mark.parametrize(
    "code",
    [
        with_reader("def read(data): return KEY in data", key="KEY"),
        with_reader("def read(data): return bool(data.get(KEY))", key="KEY"),
        with_reader('def read(data): return None is data.get("images")'),
        with_reader('def read(data):\n    ids, x = data["ids"], data.get("images")\n    return x is None'),
        with_reader('def read(data):\n    if "images" in data: del data["images"]\n    return [*data]'),
        with_reader('def read(data): return "images" in data', 'any(row["image"] != [] for row in rows)'),
        with_reader('def read(data): return "images" in data', 'any(len(row["image"]) > 0 for row in rows)'),
        with_reader(
            "def read(data): return run(**collate(ROWS))\ndef run(ids, images=None): return not images"
        ),
        with_reader('def read(data): return has("a/images")\ndef has(path): return "images" in path'),
        with_reader('def read(data): return has(str(1))\ndef has(path: str): return "images" in path'),
    ],
    ids=["in", "get", "yoda", "unpacked", "removed", "empty", "length", "spread", "a literal", "annotated"],
)
@pytest.mark.parametrize("image", [[], ["cat"]])
def test_a_reader_in_another_spelling_answers_as_before(project, code, image):
    rows = [{"id": 1, "image": image}]
    assert project.verdicts(code) == [("BP201", "unsafe")]
    old, new = (executed(each, ROWS=rows) for each in (code, project.fixed(code, unsafe=True)))
    assert "images" in new["collate"](rows)
    assert new["read"](new["collate"](rows)) == old["read"](old["collate"](rows))


@pytest.mark.parametrize(
    "code",
    [
        with_reader('def read(data):\n    match data:\n        case {"images": _}: return True'),
        with_reader('def read(data): return "images" in data', 'any(row.get("video") for row in rows)'),
        with_reader(
            'def read(data): return "images" in data', 'any(is_ok(row.get("image")) for row in rows)'
        ),
        with_reader('def read(data): return "images" in data', 'all(row.get("image") for row in rows)'),
        FAULTY.replace('get("image")', 'get("image", [])') + 'def read(data): return "images" in data\n',
        FAULTY.replace(
            "    return", '    batch["sizes"] = [len(x) for x in batch.pop("images", [])]\n    return'
        ),
    ],
    ids=[
        "a pattern",
        "another field",
        "a call",
        "a test of all rows",
        "a default",
        "its own pop",
    ],
)
def test_there_is_no_fix_if_the_reader_cannot_be_given_its_old_answer(project, code):
    assert project.verdicts(code) == [("BP201", None)]


def test_a_loop_that_used_to_find_the_list_empty_makes_the_fix_unsafe(project):
    reader = "def count(rows): return sum(each is None for each in collate(rows).images)\n"
    code = dedented(COLLAPSING).replace("else None", "else []")
    assert (project.verdicts(code), project.verdicts(code + reader)) == (
        [("BP201", "safe")],
        [("BP201", "unsafe")],
    )


def test_a_reader_that_is_ready_for_none_may_notice_entries_with_a_default(project):
    code = dedented(COLLAPSING).replace("any(each is not None for each in images)", "any(images)")
    code += "def read(rows): return collate(rows).images or [None] * len(rows)\n"
    assert project.verdicts(code) == [("BP201", "safe")]
    assert project.verdicts(code.replace('get("image")', 'get("image", [])')) == [("BP201", "unsafe")]


def test_there_is_no_fill_of_one_row_whose_values_are_all_moved(project):
    assert project.verdicts("""
        def to_row(sample):  # batchpact: producer
            row = {"id": sample.id}
            if sample.image is not None:
                row["image"] = sample.image
            return row

        def use(sample):
            return {key: value.to("cpu") for key, value in to_row(sample).items()}
    """) == [("BP201", None)]


def test_a_later_default_of_the_producer_keeps_its_say(project):
    code = FAULTY.replace("    return", '    if BLANK: batch.setdefault("images", [BLANK])\n    return')
    fixed = project.fixed(code, unsafe=True)
    made = [executed(fixed, BLANK=blank)["collate"]([{"prompt": "a"}])["images"] for blank in ("white", "")]
    assert made == [["white"], [None]]


OPTIONAL = """\
def collate(rows):
    images = [row.get("image") for row in rows]
    return dict(images=images if any(images) else None)
"""
UPPER = '"text" if {0} is None else [each.upper() for each in {0}]'


@pytest.mark.parametrize(
    "reader",
    [
        f"""
class Request:
    def __init__(self, images):
        self.kind = {UPPER.format("images")}
def use(rows):
    return Request(images=collate(rows)["images"]).kind
""",
        f"""
class Step:
    def run(self, rows):
        self.images = collate(rows)["images"]
        return self.kind()
    def kind(self):
        return {UPPER.format("self.images")}
use = Step().run
""",
        f"""
def encode(images=None):
    return {UPPER.format("images")}
def arguments(batch):
    given = {{}}
    given["images"] = batch["images"]
    return given
def use(rows):
    return encode(**arguments(collate(rows)))
""",
    ],
    ids=["a constructor", "an attribute", "keyword arguments"],
)
def test_a_list_is_followed_into_what_holds_it_under_the_same_name(project, reader):
    assert project.verdicts(OPTIONAL + reader) == [("BP201", "unsafe")]
    use = executed(project.fixed(OPTIONAL + reader, unsafe=True))["use"]
    assert [use([{}]), use([{"image": "a"}])] == ["text", ["A"]]


@pytest.mark.parametrize(
    "loop",
    [
        "for each in DataLoader(rows, collate_fn=collate)",
        "for step, each in enumerate(DataLoader(rows, collate_fn=collate))",
        "for each in [collate([row]) for row in rows]",
        "for each in stream(rows)",
    ],
)
def test_a_batch_is_followed_through_a_loader_a_list_and_a_generator(project, loop):
    code = f"""{FAULTY}
def stream(rows):
    for row in rows:
        yield collate([row])
def use(rows):
    return ["images" in each {loop}]
"""
    use = executed(project.fixed(code, unsafe=True), DataLoader=DataLoader)["use"]
    assert "if any(" not in project.fixed(code, unsafe=True).partition("def stream")[0]
    assert use([{"prompt": "a"}, {"prompt": "b", "image": "cat"}]) == [False, True]


@pytest.mark.parametrize(
    "line",
    [
        'if "images" in batch: show(batch.pop("images"))',
        'if rows and "images" in batch: batch.pop("images")',
        'if "images" in batch: del batch["images"], batch["prompts"]',
    ],
)
def test_no_fix_leaves_a_list_where_a_reader_took_the_key_out(project, line):
    reader = f"def use(rows):\n    batch = collate(rows)\n    {line}\n"
    assert project.verdicts(FAULTY + reader) == [("BP201", None)]


@pytest.mark.parametrize(
    "line", ["@loads(collate_fn=collate)\nclass A: ...", "class A(B, collate_fn=collate): ..."]
)
def test_a_collator_that_is_given_to_a_decorator_or_a_class_has_unknown_callers(project, line):
    assert project.verdicts(f"{FAULTY}{line}\n") == [("BP201", "unsafe")]


@pytest.mark.parametrize(
    "use",
    [
        "torch.stack(list(column))",
        "torch.stack([each for each in column])",
        "[torch.as_tensor(each) for each in column]",
        "[width for width, height in column]",
        "[each.size for n, each in enumerate(column)]",
        "[each.size for row, each in zip(rows, column)]",
    ],
)
def test_no_fix_sends_none_through_a_wrapper_to_what_takes_none(project, use):
    assert project.verdicts(f"""
        def collate(rows):
            return {{"ids": [r["id"] for r in rows], "images": [r["image"] for r in rows if "image" in r]}}
        def use(rows):
            column = collate(rows)["images"]
            return {use}
    """) == [("BP202", None)]
