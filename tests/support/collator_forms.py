"""Collators, by their rule: SILENT ones are BP202's and RAISING ones BP203's."""

SILENT = {
    "defaultdict": """
        def produce(rows):
            columns = defaultdict(list)
            for row in rows:
                for key, value in row.items():
                    columns[key].append(value)
            return dict(columns)
    """,
    "named": """
        def produce(rows):
            columns = defaultdict(list)
            for row in rows:
                columns["id"].append(row["id"])
                if "image" in row:
                    columns["image"].append(row["image"])
            return columns
    """,
    "key tuple": """
        def produce(rows):
            columns = defaultdict(list)
            for row in rows:
                for key in ("id", "image"):
                    if key in row:
                        columns[key].append(row[key])
            return columns
    """,
    "setdefault": """
        def produce(rows):
            columns = {}
            for row, _ in zip(rows, rows):
                for key, value in row.items(): columns.setdefault(key, []).append(value)
            return {key: list(values) for key, values in columns.items()}
    """,
    "filtered": """
        def produce(rows):
            return {key: [row[key] for row in rows if key in row] for key in rows[0]}
    """,
    "filtered on the value": """
        def produce(rows):
            return {key: [row[key] for row in rows if row.get(key) is not None] for key in rows[0]}
    """,
    "guarded append": """
        def produce(rows):
            out = defaultdict(list)
            for key in rows[0]:
                for row in rows:
                    if key in row:
                        out[key].append(row[key])
            return out
    """,
    "added in place": """
        def produce(rows):
            columns = defaultdict(lambda: [])
            for row in rows:
                for key, value in row.items():
                    columns[key] += [value]
            return columns
    """,
    "extended by one": """
        def produce(rows):
            columns = defaultdict(list)
            for row in rows:
                for key in row:
                    columns[key].extend([row[key]])
            return columns
    """,
    "rows are left out": """
        def produce(rows):
            columns = defaultdict(list)
            for row in [None, *rows]:
                if row is None:
                    continue
                for key, value in row.items():
                    columns[key].append(value)
            return columns
    """,
    "beside a whole column": """
        def produce(rows):
            out = {"id": [row["id"] for row in rows]}
            for row in rows:
                if "image" in row:
                    out.setdefault("image", []).append(row["image"])
            return out
    """,
    "all keys, filtered": """
        def produce(rows):
            keys = dict.fromkeys(key for row in rows for key in row)
            return {key: [row[key] for row in rows if key in row] for key in keys}
    """,
    "opened with its first entry": """
        def produce(rows):
            columns = {}
            for row in rows:
                for key, value in row.items():
                    if key in columns:
                        columns[key].append(value)
                    else:
                        columns[key] = [value]
            return columns
    """,
    "opened by hand": """
        def produce(rows):
            columns = {}
            for i in range(len(rows)):
                for key, value in rows[i].items():
                    if key not in columns:
                        columns[key] = []
                    columns[key].append(value)
            return columns
    """,
}

RAISING = {
    "comprehension": """
        def produce(rows):
            return {key: [row[key] for row in rows] for key in rows[0]}
    """,
    "variable": """
        def produce(rows):
            first = rows[0]
            keys = list(first.keys())
            out = {}
            for key in keys:
                out[key] = [row[key] for row in rows]
            return out
    """,
    "appends": """
        def produce(rows):
            out = {key: [] for key in rows[0]}
            for row in rows:
                for key in out:
                    out[key].append(row[key])
            return out
    """,
    "nested loop": """
        def produce(rows):
            out = defaultdict(list)
            for row in rows:
                for key in rows[0]:
                    out[key].append(row[key])
            return dict(out)
    """,
    "items": """
        def produce(rows):
            return {key: [row[key] for row in rows] for key, _ in rows[0].items()}
    """,
    "pairs": """
        def produce(rows):
            first, *_ = rows
            return dict((key, [row[key] for row in rows]) for key in first)
    """,
    "if there are rows": """
        def produce(rows):
            keys = rows[0].keys() if rows else []
            return {key: [row[key] for row in rows] for key in keys}
    """,
    "popped": """
        def produce(rows):
            rows = [row.copy() for row in rows]
            return {key: [row.pop(key) for row in rows] for key in list(rows[0].keys())}
    """,
    "computed cells": """
        def produce(rows):
            return {key: [row[key].lower() for row in rows] for key in rows[0]}
    """,
}

QUIET = {
    "the layers of a model": """
        def forward(self, hidden):
            states, routes = (), ()
            for layer in self.layers:
                output = layer(hidden)
                states += (output.hidden,)
                if output.routes is not None:
                    routes += (output.routes,)
            return Output(states=states, routes=routes)
    """,
    "a list of lists": """
        def f(rows):
            chunks = [[] for _ in range(8)]
            for row in rows:
                for step in range(8):
                    if keep[row.index, step]:
                        chunks[step].append(row.actions[step])
            return chunks
    """,
    "stacked for a mean": """
        def f(rows):
            return {key: torch.stack([row[key] for row in rows]).mean() for key in rows[0]}
    """,
    "mean": """
        def f(rows):
            acc = defaultdict(list)
            for row in rows:
                for k, v in row.items():
                    acc[k].append(v)
            return {k: np.mean(v) for k, v in acc.items()}
    """,
    "checked": """
        def f(rows):
            assert all(row.keys() == rows[0].keys() for row in rows)
            return {key: [row[key] for row in rows] for key in rows[0]}
    """,
    "fixed literals": """
        def f(samples):
            rows = [{"id": sample.id} for sample in samples]
            return {key: [row[key] for row in rows] for key in rows[0]}
    """,
    "kwargs": """
        def f(rows, reward):
            reward_kwargs = {key: [row[key] for row in rows] for key in rows[0]}
            return reward(**reward_kwargs)
    """,
    "patches": """
        def f(rows):
            parts = defaultdict(list)
            for row in rows:
                for key, value in row.items():
                    parts[key].append(value)
            return {key: torch.cat(values) for key, values in parts.items()}
    """,
    "extended by many": """
        def f(rows):
            columns = defaultdict(list)
            for row in rows:
                for key, values in row.items():
                    columns[key] += values
            return columns
    """,
    "group": """
        def f(rows):
            groups = defaultdict(list)
            for row in rows:
                groups[row["uid"]].append(row)
            return groups
    """,
}

WITHOUT_A_FIX = (
    "setdefault",
    "filtered",
    "filtered on the value",
    "guarded append",
    "items",
    "pairs",
    "popped",
    "extended by one",
    "rows are left out",
    "beside a whole column",
    "computed cells",
    "opened with its first entry",
    "opened by hand",
)
