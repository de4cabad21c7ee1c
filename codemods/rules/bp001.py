"""BP001: a `# noqa` that silences nothing. The workspace reports it, once the other rules have run."""

from .rule import Example, Rule

EXPLANATION = """\
A `# noqa: BP201` that no finding needs would hide the next real one on its line. This rule is off unless you
select it. It tries every other rule, selected or not, and leaves a bare `# noqa` and other tools' codes
alone.
"""

RULE = Rule(
    code="BP001",
    name="unused-noqa",
    summary="a `# noqa: BP…` that silences nothing",
    explanation=EXPLANATION,
    failing=(
        Example(
            "a comment that outlived its fault",
            """
            def condition(rows):
                return Conditions(images=[row.image for row in rows])  # noqa: BP201
            """,
        ),
    ),
    passing=(
        Example(
            "a comment that is needed",
            """
            def mend(positions):
                positions._ragged_idx = 2  # noqa: BP101
            """,
        ),
    ),
    default=False,
)
