"""What a repository's CI needs: baselines, suppressions, git's ignore rules, and no traceback."""

import json
import os
import subprocess
import sys

import pytest
from linted_projects import FAULTY, MENDED, PYPROJECT, Project

WRITE = "def mend(t):\n    t._ragged_idx = 2\n"
RAISING = "def collate(rows):\n    return {key: [row[key] for row in rows] for key in rows[0]}\n"
COMMAND = [sys.executable, "-c", "import sys; from batchpact.cli.main import main; sys.exit(main())"]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def reported(project, *arguments):
    return [
        f"{each['path']} {each['code']}"
        for each in json.loads(project.run("check", "--format", "json", *arguments)[1])
    ]


def configure(project, settings):
    project.write("pyproject.toml", f"{PYPROJECT}[tool.batchpact]\n{settings}\n")


def test_the_baseline_setting_is_obeyed_by_check_and_fix_on_named_files(project):
    configure(project, 'baseline = "known.json"')
    old = project.write("src/old.py", FAULTY)
    assert project.run("check", "--update-baseline") == (0, "", "Wrote 1 finding to known.json.\n")
    new = project.write("src/new.py", FAULTY.replace("image", "video").replace("collate", "gather"))
    assert reported(project, old, new) == ["src/new.py BP201"]
    assert project.run("fix", old, new) == (0, "", "Made 1 fix in 1 file.\n")
    assert old.read_text() == FAULTY
    project.write("none.json", '{"version": 1, "findings": []}')
    assert project.run("fix", old, "--baseline", "none.json")[0] == 0
    assert old.read_text() == MENDED


def test_an_entry_of_release_0_1_0_covers_a_fault_that_is_now_reported_at_another_line(project):
    project.write(
        "a.py",
        """
        def collate(rows):
            batch = {"ids": [row.id for row in rows]}
            tools = [row.tool for row in rows if row.tool is not None]
            if tools:
                batch["tools"] = tools
            return batch
    """,
    )
    entry = {"path": "a.py", "code": "BP201", "function": "collate", "source": "if tools:"}
    project.write("old.json", json.dumps({"version": 1, "findings": [entry]}))
    configure(project, 'extend-select = ["BP204"]')
    assert (reported(project), reported(project, "--baseline", "old.json")) == (["a.py BP204"], [])


@pytest.mark.parametrize(
    ("settings", "options", "count"),
    [
        ("", [], 0),
        ("", ["--select", "BP203"], 1),
        ("", ["--extend-select", "BP203"], 1),
        ('select = ["BP2"]', [], 1),
        ('extend-select = ["BP203"]', [], 1),
    ],
)
def test_bp203_is_off_unless_selected_and_the_noqa_of_bp202_covers_it(project, settings, options, count):
    configure(project, settings)
    project.write("a.py", RAISING)
    project.write("b.py", RAISING.rstrip() + "  # noqa: BP202\n")
    assert reported(project, *options) == ["a.py BP203"] * count


def test_per_file_ignores(project):
    configure(project, '[tool.batchpact.per-file-ignores]\n"tests" = ["BP2"]\n"*_old.py" = ["BP101"]')
    for name in ("tests/unit/a.py", "src/a_old.py"):
        project.write(name, WRITE + FAULTY)
    assert (
        reported(project)
        == reported(project, "--select", "BP1,BP2")
        == ["src/a_old.py BP201", "tests/unit/a.py BP101"]
    )


@pytest.mark.parametrize(
    ("code", "comment", "unused"),
    [
        (WRITE, "# noqa: BP101", []),
        ("t._ragged_idx = max(\n    1, 2\n)\n", "# noqa: BP101", []),
        (WRITE, "# noqa: E501, BP101, bp201", ["BP201"]),
        (RAISING, "# noqa: BP202", []),
        ("x = 1\n", "# noqa: BP101 BP999", ["BP101", "BP999"]),
        ("x = 1\n", "# noqa", []),
        ("x = '# noqa: BP101'\n", "", []),
    ],
)
def test_a_noqa_that_silences_nothing_is_reported_if_asked(project, code, comment, unused):
    project.write("a.py", f"{code.rstrip()}  {comment}\n")
    assert reported(project) == []
    records = json.loads(project.run("check", "--select", "BP001", "--format", "json")[1])
    assert [each["message"] for each in records] == [f"`noqa: {code}` silences nothing" for code in unused]


def test_a_noqa_that_only_the_mypy_plugin_needs_is_in_use(project):
    project.write("a.py", "del t._ragged_idx  # noqa: BP101\nprint(t._ragged_idx)  # noqa: BP101\n")
    records = json.loads(project.run("check", "--select", "BP001", "--format", "json")[1])
    assert [each["line"] for each in records] == [2]


@pytest.mark.parametrize(("codes", "count"), [("ragged-write", 0), ("misc, ragged-write", 0), ("misc", 1)])
def test_the_comment_that_allows_a_write_in_mypy_allows_it_here(project, codes, count):
    assert len(project.check(f"{WRITE.rstrip()}  # type: ignore[{codes}]\n")) == count


FILES = ["a.py", "z_pb.py", "build/lib/a.py", "src/a.py", "src/kept_pb.py", "src/x/a.py", "src/x/build.py"]


@pytest.mark.parametrize("is_a_repository", [True, False])
@pytest.mark.parametrize(
    ("top", "inner"),
    [
        ("*\n!*/\n!*.py\n", ""),
        ("[z-a]\nbuild\\\n!\n", ""),
        ("build/\r\n*_pb.py\r\n", "!kept_pb.py\n/a.py\n"),
        ("/*\n!/src\n*.py\n!a.py\n", ""),
        ("src/*\n!src/x/\n**/lib/**\nbuild.py/\n", ""),
        ("*.py\n!src\n", ""),
    ],
)
def test_gitignore_means_what_it_does_to_git(project, top, inner, is_a_repository):
    for name in FILES:
        project.write(name, WRITE)
    project.write(".gitignore", top.encode())
    project.write("src/.gitignore", inner)
    subprocess.run(["git", "init", "-q"], cwd=project.root, check=True)
    listed = subprocess.check_output(
        ["git", "ls-files", "--others", "--exclude-standard", "*.py"], cwd=project.root, text=True
    )
    if not is_a_repository:
        (project.root / ".git/HEAD").unlink()
    assert sorted(reported(project)) == [f"{name} BP101" for name in sorted(listed.split())]


def test_git_has_the_last_word_but_a_named_path_is_checked(project):
    for name in ("tracked.py", "mine.py", "build/lib/a.py", "env/a.py"):
        project.write(name, WRITE)
    project.write("env/pyvenv.cfg", "")
    for command in (["init", "-q"], ["add", "tracked.py"]):
        subprocess.run(["git", *command], cwd=project.root, check=True)
    project.write(".gitignore", "tracked.py\nbuild\n")
    project.write(".git/info/exclude", "mine.py\n")
    assert reported(project) == ["tracked.py BP101"]
    assert reported(project, "build/lib", "mine.py") == ["build/lib/a.py BP101", "mine.py BP101"]


@pytest.mark.parametrize("command", ["check", "fix"])
def test_a_run_that_checks_no_file_says_so(project, command):
    project.write(".gitignore", "*\n")
    project.write("a.py", WRITE)
    status, _, errors = project.run(command)
    assert (status, errors.partition(";")[0]) == (0, "warning: no Python file was checked")


@pytest.mark.parametrize("name", ["loop.py", ".gitignore", "pyproject.toml", "requirements.txt"])
def test_a_link_to_itself_costs_at_most_its_own_file(project, name):
    project.write("a.py", WRITE)
    (project.root / name).unlink(missing_ok=True)
    (project.root / name).symlink_to(name)
    status, out, errors = project.run("check")
    assert (status, "BP101" in out) == (2 if name == "loop.py" else 1, True)
    assert ("loop.py: can't be read: Too many levels" in errors) == (name == "loop.py")


@pytest.mark.parametrize(
    ("content", "table"),
    [("tool = 1", "tool"), ("tool.batchpact = []", "tool.batchpact"), ("project = 1", "project")],
)
def test_a_table_that_is_none_is_named(project, content, table):
    project.write("pyproject.toml", content)
    project.write("a.py", f"{WRITE}    return t\n")
    status, _, errors = project.run("check")
    assert status == 2
    assert f"pyproject.toml: [{table}] must be a table" in errors


@pytest.mark.parametrize("arguments", [["check"], ["fix", "--diff"], ["rule", "BP201"], ["--version"]])
def test_a_full_disk_or_a_closed_pipe_gives_no_traceback(project, arguments):
    project.write("a.py", FAULTY)
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full, open(writer, "w") as closed:
        results = [
            subprocess.run(
                [*COMMAND, *arguments],
                cwd=project.root,
                stdout=each,
                stderr=subprocess.PIPE,
                text=True,
                check=False,
            )
            for each in (full, closed)
        ]
    assert [(each.returncode, each.stderr) for each in results] == [
        (2, "error: input or output: No space left on device\n"),
        (1, ""),
    ]


@pytest.mark.parametrize("format", ["text", "concise", "github", "json", "sarif"])
def test_a_users_text_stays_text(project, format):
    name = '::error "a"\n::warning b\x1b[2J\u2028'
    project.write(
        f"{name}.py",
        FAULTY.replace("images", r"\x1b[1m\n::x").replace("rows):\n     ", "rows):  # \x1b[0m\n     "),
    )
    project.write(f"{name}_broken.py", "(")
    _, out, errors = project.run("check", "--format", format)
    assert all(line.isprintable() for line in (out + errors).split("\n"))
    assert sum(line.lstrip().startswith("::") for line in (out + errors).split("\n")) == 2 * (
        format == "github"
    )
    if format == "json":
        assert json.loads(out)[0]["path"] == f"{name}.py"


CONDITION = 'if any("image" in row for row in rows):'
WRAPPED = 'if (\n        any("image" in row for row in rows)\n    ):'


@pytest.mark.parametrize(
    "line", [CONDITION + " # it's rare", CONDITION.replace('"', "'"), CONDITION.replace("(", "( "), WRAPPED]
)
def test_a_baseline_survives_a_formatter(project, line):
    configure(project, 'baseline = "known.json"')
    project.write("a.py", FAULTY)
    project.run("check", "--update-baseline")
    project.write("a.py", FAULTY.replace(CONDITION, line))
    assert reported(project) == []
    project.write("a.py", FAULTY.replace(CONDITION, line).replace("image", "video"))
    assert reported(project) == ["a.py BP201"]


def test_a_baseline_tells_wrapped_findings_apart_and_survives_their_unwrapping(project):
    configure(project, 'baseline = "known.json"')
    project.write("a.py", FAULTY.replace(CONDITION, WRAPPED))
    project.run("check", "--update-baseline")
    project.write("a.py", FAULTY)
    assert reported(project) == []
    project.write("a.py", FAULTY.replace(CONDITION, WRAPPED).replace("image", "video"))
    assert reported(project) == ["a.py BP201"]


@pytest.mark.parametrize("option", ["--select", "--ignore"])
def test_an_update_neither_doubles_nor_drops_an_entry_that_is_stored_under_another_code(project, option):
    configure(project, 'baseline = "known.json"\nextend-select = ["BP203"]')
    project.write("a.py", RAISING)
    project.run("check", "--update-baseline")
    project.run("check", "--update-baseline", option, "BP203")
    assert len(json.loads((project.root / "known.json").read_text())["findings"]) == 1


@pytest.mark.parametrize("options", [("--select", "BP101"), ("--ignore", "BP201")])
def test_updating_a_baseline_keeps_the_entries_of_rules_that_did_not_run(project, options):
    configure(project, 'baseline = "known.json"')
    project.write("a.py", FAULTY)
    project.run("check", "--update-baseline")
    project.write("a.py", FAULTY + WRITE)
    project.run("check", "--update-baseline", *options)
    assert reported(project) == []


@pytest.mark.parametrize(
    "code",
    [
        FAULTY.replace(CONDITION, WRAPPED + "COMMENT"),
        'def f(x):\n    return {"images": (COMMENT\n        x if any(x) else None\n    )}\n',
        'def f(x):\n    return {"images": (\n        x if any(x) else None\n    )}COMMENT\n',
    ],
)
def test_a_noqa_counts_on_the_parentheses_that_a_formatter_adds(project, code):
    for comment, expected in (("", ["a.py BP201"]), ("  # noqa: BP201", [])):
        project.write("a.py", code.replace("COMMENT", comment))
        assert reported(project, "--extend-select", "BP001") == expected


@pytest.mark.parametrize("pattern", ["./tests/*.py", "!src/**", "!./src"])
def test_per_file_ignores_take_a_dot_and_a_negation(project, pattern):
    configure(project, f'per-file-ignores = {{ "{pattern}" = ["BP2"] }}')
    for name in ("src/a.py", "tests/a.py"):
        project.write(name, FAULTY)
    assert reported(project) == ["src/a.py BP201"]


def test_a_patch_names_a_file_and_not_a_link_to_it(project):
    (project.root / "a_link.py").symlink_to(project.write("src/a.py", FAULTY))
    assert project.run("fix", "--diff")[1].startswith("--- a/src/a.py\n")


def test_an_excluded_folder_may_have_a_pyproject_that_is_a_template(project):
    configure(project, 'exclude = ["template"]')
    project.write("template/pyproject.toml", "name = {{ name }}")
    names = [project.write(name, FAULTY) for name in ("a.py", "template/a.py")]
    assert reported(project, *names) == ["a.py BP201"]


def test_a_patch_names_a_file_by_its_real_folder(project):
    project.write("real/a.py", FAULTY)
    (project.root / "link").symlink_to("real")
    assert project.run("fix", "--diff", "link")[1].startswith("--- a/real/a.py\n")
