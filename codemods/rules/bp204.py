"""BP204: code that goes wrong silently if rows differ, where the source does not show that they do."""

from .rule import Example, Rule

EXPLANATION = """\
These are the faults of BP102, BP201 and BP202, without the evidence that those rules ask for. Mostly a run's
settings give the field to all rows or to none, the batch is never merged, or the jagged rows are 1-D. So this
rule is off unless you select it. Do so if one run mixes datasets, environments or agents.

`# noqa: BP102`, `# noqa: BP201`, `# noqa: BP202` and their baseline entries cover this rule too.
"""

FAILING = (
    Example(
        "a column that skips rows",
        """
        def collate(rows):
            tokens = [row.tokens for row in rows]
            values = [row.value for row in rows if row.value is not None]
            return Batch(tokens=tokens, values=values)
        """,
        """
        def collate(rows):
            tokens = [row.tokens for row in rows]
            values = [row.value for row in rows]
            return Batch(tokens=tokens, values=values)
        """,
    ),
    Example(
        "a field that one row can take from all",
        """
        def collate(rows):
            batch = {"tokens": [row.tokens for row in rows]}
            if all(row.mask is not None for row in rows):
                batch["masks"] = [row.mask[:512] for row in rows]
            return batch
        """,
    ),
    Example(
        "jagged rows of unknown shape",
        """
        def build(rows):
            return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        """,
    ),
)

PASSING = (
    Example(
        "mixed rows are refused",
        """
        def collate(rows):
            assert all(row.value is None for row in rows) or all(row.value is not None for row in rows)
            values = [row.value for row in rows if row.value is not None]
            return Batch(tokens=[row.tokens for row in rows], values=values)
        """,
    ),
)


RULE = Rule(
    code="BP204",
    name="rows-assumed-alike",
    summary="code that goes wrong silently if rows differ, where the source does not show that they do",
    explanation=EXPLANATION,
    failing=FAILING,
    passing=PASSING,
    default=False,
    formerly=("BP102", "BP201", "BP202"),
)
