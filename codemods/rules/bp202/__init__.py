"""BP202: a collator that silently drops a key, or lets a column come out short."""

from ..rule import Example, Rule
from .hazards import find

EXPLANATION = """\
A collator that appends only what each row has makes a short column, whose entries then belong to other rows.
One that takes its keys from the first row drops a field from every row. Both are reported here if the code
shows that rows differ, as `row.get("extra", {})` does. Otherwise they are BP203's or BP204's.

The fix gives every column one entry for each row, with None for what a row lacks. There is none where the
column becomes a tensor: use `collate`, and declare a default with `Fill`.
"""

FAILING = (
    Example(
        "columns that come out short",
        """
        def collate(rows):
            columns = defaultdict(list)
            for row in rows:
                for key, value in row.items():
                    columns[key].append(value)
            return dict(columns)
        """,
        """
        def collate(rows):
            columns = defaultdict(list)
            rows = list(rows)
            keys = dict.fromkeys(key for row in rows for key in row.keys())
            for row in rows:
                for key in keys:
                    columns[key].append(row.get(key))
            return dict(columns)
        """,
    ),
    Example(
        "log-probs that shift onto other tokens",
        """
        def flatten(turns):
            tokens, log_probs = [], []
            for turn in turns:
                tokens += turn.tokens
                if turn.log_probs is not None:
                    log_probs += turn.log_probs
            return Episode(tokens=tokens, log_probs=log_probs)
        """,
    ),
    Example(
        "optional keys from the first row",
        """
        def gather(outputs):
            extras = [output.get("extra", {}) for output in outputs]
            return {key: np.array([extra[key] for extra in extras]) for key in extras[0]}
        """,
    ),
)

PASSING = (
    Example(
        "values that are averaged",
        """
        def average(rows):
            seen = defaultdict(list)
            for row in rows:
                for key, value in row.items():
                    seen[key].append(value)
            return {key: mean(values) for key, values in seen.items()}
        """,
    ),
    Example(
        "columns that are padded with None",
        """
        def collate(rows):
            columns = {}
            for index, row in enumerate(rows):
                for key, value in row.items():
                    columns.setdefault(key, [None] * index).append(value)
                for key in columns.keys() - row.keys():
                    columns[key].append(None)
            return columns
        """,
    ),
)

RULE = Rule(
    code="BP202",
    name="keys-from-one-row",
    summary="a collator that silently drops a key, or lets a column come out short",
    explanation=EXPLANATION,
    find=find,
    failing=FAILING,
    passing=PASSING,
    formerly=("BP201",),
)
