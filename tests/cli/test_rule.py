from linted_projects import Project


def test_without_a_code_it_lists_the_rules(tmp_path):
    status, out, _ = Project(tmp_path).run("rule")
    assert (status, [line.split()[0] for line in out.splitlines()]) == (
        0,
        ["BP001", "BP101", "BP102", "BP201", "BP202", "BP203", "BP204"],
    )


def test_a_rule_is_explained_with_its_examples(tmp_path):
    status, out, _ = Project(tmp_path).run("rule", "bp201")
    assert status == 0
    for part in (
        "BP201 (data-dependent-keys)",
        "images if has_images else None",
        "becomes (safe fix)",
        "Not reported:",
    ):
        assert part in out


def test_an_unknown_code_exits_2_and_names_the_known_ones(tmp_path):
    status, _, errors = Project(tmp_path).run("rule", "BP999")
    assert status == 2
    assert "'BP999'; the codes are BP001, BP101, BP102, BP201, BP202, BP203, BP204" in errors
