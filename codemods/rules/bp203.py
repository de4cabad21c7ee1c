"""BP203: a collator that takes its keys from one row, where a row that differs makes it raise at once."""

from .rule import Example, Rule

EXPLANATION = """\
Most collators take their keys from the first row. If rows differ, one soon raises a `KeyError` on that very
line, so the fault is seldom hidden, and this rule is off unless you select it. Do so if your rows can
differ: a batch whose first row lacks a key still loses that key without a word.

`# noqa: BP201`, `# noqa: BP202` and their baseline entries cover this rule too.
"""

FAILING = (
    Example(
        "keys from the first row",
        """
        def collate(rows):
            keys = rows[0].keys()
            return {key: [row[key] for row in rows] for key in keys}
        """,
        """
        def collate(rows):
            keys = dict.fromkeys(key for row in rows for key in row.keys())
            return {key: [row.get(key) for row in rows] for key in keys}
        """,
    ),
    Example(
        "one key that the first row decides",
        """
        def collate(rows):
            batch = {"input_ids": torch.stack([row["input_ids"] for row in rows])}
            if "margin" in rows[0]:
                batch["margin"] = torch.tensor([row["margin"] for row in rows])
            return batch
        """,
    ),
)

PASSING = (
    Example(
        "rows that are first shown to have the same keys",
        """
        def collate(rows):
            assert all(row.keys() == rows[0].keys() for row in rows)
            return {key: [row[key] for row in rows] for key in rows[0]}
        """,
    ),
    Example(
        "rows that the function itself makes",
        """
        def collate(samples):
            rows = [{"prompt": sample.prompt} for sample in samples]
            return {key: [row[key] for row in rows] for key in rows[0]}
        """,
    ),
)


RULE = Rule(
    code="BP203",
    name="raises-on-uneven-rows",
    summary="a collator that takes its keys from one row, where a row that differs makes it raise at once",
    explanation=EXPLANATION,
    failing=FAILING,
    passing=PASSING,
    default=False,
    formerly=("BP202", "BP201"),
)
