"""What `batchpact rule BP202` and the manual say. The tests run every example."""

from ..rule import Example

EXPLANATION = """\
A collator that reads its keys from the first row drops a field, or raises, depending on which row comes
first. One that appends what each row has makes short columns, whose values belong to other rows.

After the fix the keys are the union of all rows' keys, in the order first seen, and every column has
one entry per row, with None for what a row lacks. The fix is unsafe where a column goes to a function
such as `torch.stack`, which takes no None.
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
        safe=True,
    ),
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
            for index, row in enumerate(rows):
                for key, value in row.items():
                    if key not in columns:
                        columns[key] = [None] * index
                    columns[key].append(value)
                for column in columns.values():
                    column.extend([None] * (index + 1 - len(column)))
            return dict(columns)
        """,
        safe=True,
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
)
