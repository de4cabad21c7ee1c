"""A fix is safe only if nothing in the project can tell, and any import that it adds is declared."""

import textwrap

import pytest
from linted_projects import FAULTY, PYPROJECT, Project

from batchpact.codemods.workspace import Workspace

COLLAPSING = """
    def collate(rows):
        images = [row.image for row in rows]
        return Conditions(images=images if any(images) else None)
"""
PER_ROW = """
    class Sample:
        def to_dict(self):
            out = {"prompt": self.prompt}
            if self.images is not None:
                out["images"] = self.images
            return out
"""
NEEDS_IMPORT = "def build():\n    t = make()\n    t._ragged_idx = 2\n    return t\n"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def consumers(project, producer, line):
    project.write("train/step.py", f'KEY = "images"\n\ndef step(data, rows):\n    {line}\n')
    (finding,) = project.check(producer)
    assert (finding.fix == "safe") == (not finding.consumers)
    return [(each.path.name, each.line) for each in finding.consumers]


@pytest.mark.parametrize(
    "line",
    [
        'return "images" in data',
        'return "images" not in data.keys()',
        "return KEY in data",
        'return [key for key in ("images", "videos") if key in data]',
        'return data.get("images") is None',
        'return data.get("images", [])',
        'return data.pop("images", ())',
        'return data.setdefault("images", [])',
        'return 1 if data.get("images") else 0',
        'found = data.get("images"); return found or []',
        'return isinstance(data.get("images"), list)',
        'try: return data["images"]\n    except KeyError: pass',
        "return model(**collate(rows))",
        "return {**data, **collate(rows)}",
        "return data | collate(rows)",
        "data.update(collate(rows))",
        "return json.dumps(collate(rows))",
        'return any([data.get("images")])',
        "return [key for key in collate(rows)]",
        "made = collate(rows); return {key: value.cpu() for key, value in made.items()}",
        "return [len(each) for each in [collate(part) for part in rows]]",
        "return model(**ray.get(data.collate.remote(rows)))",
        "return [model(**each) for each in asyncio.run(asyncio.gather(*[collate(r) for r in rows]))]",
        "return tree_map(str.lower, collate(rows))",
        "data.put(collate(rows))",
    ],
)
def test_code_that_would_notice_a_new_key_is_listed(project, line):
    assert consumers(project, FAULTY, line) == [("step.py", 4)]


@pytest.mark.parametrize(
    "line",
    [
        'return collate(rows)["images"]',
        'return "videos" in collate(rows)',
        'data["images"] = []',
        'return lambda: "images"',
        "return model(**data)",
        'return encode(collate(rows)["images"])',
        'return ray.get(data.collate.remote(rows))["prompts"]',
        "from batchpact.contracts import concat; return concat([collate(rows)])",
        "return [each for each in [collate(part) for part in rows]]",
    ],
)
def test_code_that_would_not_notice_leaves_the_fix_safe(project, line):
    assert consumers(project, FAULTY, line) == []


@pytest.mark.parametrize(
    ("producer", "line", "notices"),
    [
        (COLLAPSING, "return data.images is None", True),
        (COLLAPSING, "return not data.images", True),
        (COLLAPSING, 'return getattr(data, "images", None) is not None', True),
        (COLLAPSING, "return None in (data.images, data.prompts)", True),
        (COLLAPSING, "return processor(images=data.images)", True),
        (COLLAPSING, "return Encoder()(data.images)", True),
        (COLLAPSING, "return [v for v in collate(rows).__dict__.values() if v]", True),
        (COLLAPSING, "match collate(rows):\n        case Conditions(images=None): pass", True),
        (COLLAPSING, 'return "images" in data', False),
        (PER_ROW, 'return "images" in data', True),
        (PER_ROW, 'return data.get("images", [])', True),
        (PER_ROW, 'return data.get("images") is None', False),
    ],
)
def test_only_tests_whose_answer_changes_count(project, producer, line, notices):
    assert bool(consumers(project, producer, line)) == notices


@pytest.mark.parametrize(
    "files",
    [
        {
            "a.py": "def run(rows):\n    train(collate(rows))\n",
            "z.py": "def train(data):\n    model(**data)\n",
        },
        {
            "a.py": "def load(rows):\n    return collate(rows), 1\n",
            "z.py": "data, _ = load([])\nmodel(**data)\n",
        },
        {
            "a.py": 'def run(data):\n    embed(data.get("images"))\n',
            "z.py": "def embed(x):\n    if x: pass\n",
        },
        {
            "a.py": 'def run(data):\n    embed({"pixels": data.get("images")})\n',
            "z.py": 'def embed(x):\n    if x["pixels"]: pass\n',
        },
        {"z.py": "from producer import collate as make\nmodel(**make([]))\n"},
        {"z.py": "def train(batch):\n    model(**batch)\n"},
    ],
    ids=["argument", "result", "value", "under another key", "alias", "unlinked"],
)
def test_the_batch_is_followed_into_other_functions(project, files):
    for name, code in files.items():
        project.write(name, code)
    (finding,) = project.check(FAULTY)
    assert [(each.path.name, each.line) for each in finding.consumers] == [("z.py", 2)]


def test_a_collator_that_is_handed_to_a_loader_is_unsafe(project):
    project.write("train.py", "loader = DataLoader(rows, collate_fn=collate)\n")
    assert "callers can't be found" in project.check(FAULTY)[0].risks[0]


def test_a_test_of_the_variable_in_the_producer_counts(project):
    (finding,) = project.check("""
        def collate(rows):
            images = [row.image for row in rows]
            if not any(images):
                images = None
            kind = "text" if images is None else "vision"
            return Conditions(kind=kind, images=images)
    """)
    assert [each.line for each in finding.consumers] == [5]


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
    assert Workspace([path]).check(path)[0].fix == "unsafe"


def test_a_possible_consumer_that_cannot_be_parsed_makes_the_fix_unsafe(project):
    project.write("old.py", 'print "images" in data\n')
    assert project.check(FAULTY)[0].risks == ["old.py may read the batch, but can't be parsed"]


@pytest.mark.parametrize(
    ("name", "content", "declared"),
    [
        ("pyproject.toml", '[project]\ndependencies = ["BatchPact[torch] >= 0.1"]', True),
        ("pyproject.toml", '[project]\ndependencies = ["batchpact @ file:///wheels/b.whl"]', True),
        ("pyproject.toml", '[tool.poetry.dependencies]\nbatchpact = "*"', True),
        ("requirements.txt", "torch\nbatchpact==0.1  # contracts\n", True),
        ("setup.py", 'setup(install_requires=["torch[extra]", "batchpact"])\n', True),
        ("setup.py", 'needs = [\n    "batchpact",\n]\nsetup(install_requires=needs)\n', True),
        ("setup.cfg", "[options]\ninstall_requires =\n    torch\n    batchpact\n", True),
        ("pyproject.toml", "[tool.batchpact]", False),
        ("pyproject.toml", '[project.optional-dependencies]\ndev = ["batchpact"]', False),
        ("pyproject.toml", '[project]\ndependencies = ["batchpact-extras"]', False),
        ("setup.py", 'setup(install_requires=[], extras_require={"dev": ["batchpact"]})\n', False),
        ("requirements.txt", "# batchpact\n", False),
    ],
)
def test_a_new_import_is_safe_only_if_the_project_declares_it(tmp_path, name, content, declared):
    project = Project(tmp_path, "")
    project.write(name, content)
    assert project.check(NEEDS_IMPORT)[0].fix == ("safe" if declared else "unsafe")


@pytest.mark.parametrize(
    "store",
    ["if any(images): out[IMAGES] = images", "out[IMAGES] = images if any(images) else None"],
)
def test_the_readers_of_an_imported_key_cannot_all_be_found(project, store):
    (finding,) = project.check(f"""
        from keys import IMAGES

        def collate(rows):
            out, images = {{}}, [row.image for row in rows]
            {store}
            return out
    """)
    assert "`IMAGES` is not spelled out" in finding.risks[0]


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("def __init__(self, images=None):\n        self.count = len(images) if images else 0", 3),
        (
            "def __init__(self, images=None):\n        self.x = images\n    def has(self): not self.x",
            4,
        ),
        ("def __post_init__(self):\n        check(vars(self))", 3),
        ("images: list = field(default_factory=list)", 2),
        ("def __init__(self, *, images=()): ...", 2),
        ("images: list | None = field(default=None)", None),
    ],
)
def test_the_class_that_is_built_is_a_consumer_too(project, body, line):
    project.write("conditions.py", f"class Conditions:\n    {body}\n")
    (finding,) = project.check("""
        def collate(rows):
            if any(row.image for row in rows):
                return Conditions(images=[row.image for row in rows])
            return Conditions()
    """)
    assert [each.line for each in finding.consumers] == ([line] if line else [])


@pytest.mark.parametrize(
    ("annotation", "fix"),
    [("list[str] | None", "unsafe"), ("Optional[list[str]]", "unsafe"), ("list[str | None] | None", "safe")],
)
def test_a_class_that_validates_its_fields_may_refuse_the_new_none(project, annotation, fix):
    project.write("conditions.py", f"class Conditions(BaseModel):\n    images: {annotation} = None\n")
    assert project.check(COLLAPSING)[0].fix == fix


def test_the_callers_of_a_modules_forward_cannot_be_found(project):
    code = "class Pack(nn.Module):\n" + textwrap.indent(FAULTY.replace("collate(", "forward(self, "), "    ")
    assert project.check(code)[0].risks == ["the callers of `forward` can't be found"]


@pytest.mark.parametrize(
    "code",
    [
        'class T:\n    KEYS = ("images",)\n    def f(self, x): return any(k in x for k in self.KEYS)',
        'class T:\n    def __init__(self): self.ks = ["images"]\n    def f(self, x): return self.ks[0] in x',
        'class K(Enum):\n    IMAGES = "images"\ndef f(x): return K.IMAGES.value in x',
        'def f(x, key="images"):\n\n    return key in x',
        'def f(x): return has(x, "images")\n\ndef has(x, key): return key in x',
        "class T:\n    def f(self): self.b: dict = collate([])\n    def g(self): model(**self.b)",
        "class T:\n    def f(self): self.all.append(collate([]))\n    def g(self): model(**self.all[0])",
        "class T:\n    def f(self): self.by['a'] = collate([])\n    def g(self): model(**self.by['a'])",
        "B = collate([])\n\ndef f(): model(**B)",
        "def f():\n    b = collate([])\n    def g(): model(**b)",
        "def f(): Runner(collate([]))\nclass Runner:\n    def __init__(self, d): model(**d)",
        "def f(): yield from (collate(r) for r in [])\n\ndef g(): model(**next(f()))",
        "def f(t): t.eval(collate([]))\nclass T:\n    def eval(self, d): model(**d)",
        "def f(t): t.append(collate([]))\nclass T:\n    def append(self, d): model(**d)",
        'def f(xs):\n\n    return any(x.get("images") for x in xs)',
        'def f(x): Encoder(x.get("images"))\nclass Encoder:\n    def __init__(self, v): self.on = v is None',
        'def f(x): return {"pics": x.get("images")}\n\ndef g(r): return r["pics"] is None',
    ],
)
def test_the_key_the_value_and_the_batch_are_followed_through_where_they_are_kept(project, code):
    project.write("other.py", code + "\n")
    (finding,) = project.check(FAULTY)
    assert [(each.path.name, each.line) for each in finding.consumers] == [("other.py", 3)]


def test_a_producer_that_changes_its_rows_is_their_consumer_too(project):
    (finding,) = project.check("""
        def prepare(rows):  # batchpact: producer
            for row in rows:
                if "path" in row:
                    row["image"] = load(row["path"])
            return sum("image" in row for row in rows)
    """)
    assert [each.line for each in finding.consumers] == [5]


def test_a_search_that_would_not_end_soon_gives_up_and_says_so(project):
    for number in range(450):
        project.write(f"many/reader_{number}.py", 'def show(data):\n    print(data["images"])\n')
    assert "too widely" in project.check(FAULTY)[0].risks[0]


@pytest.mark.parametrize(
    "line", ['return [each.size for each in data["images"]]', 'return len(data["images"])']
)
def test_code_that_goes_through_a_list_which_skipped_rows_is_listed(project, line):
    filtered = FAULTY.replace('"image" in rows[0]', 'any("image" in row for row in rows)')
    assert consumers(project, filtered, line) == []
    filtered = filtered.replace('["image"] for row in rows', '["image"] for row in rows if "image" in row')
    assert consumers(project, filtered, line) == [("step.py", 4)]


def test_a_dataproto_in_another_file_would_refuse_a_list(project):
    assert consumers(project, FAULTY, "return DataProto.from_single_dict(collate(rows))") == [("step.py", 4)]


def test_the_callers_of_a_lambda_cannot_be_found(project):
    (finding,) = project.check(
        "load(rows, collate_fn=lambda rows: {k: [r[k] for r in rows] for k in rows[0]})\n"
    )
    assert "lambda" in finding.risks[0]
