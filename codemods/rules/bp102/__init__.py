"""BP102: a layout left to the data."""

from ..rule import Example, Rule
from .constructors import find

EXPLANATION = """\
Given a list, torch makes ragged the axis on which the rows differ. When they do not differ, or there is
one row, it takes the first. Rows shaped (4, length) are then ragged on the wrong axis in just those
batches, and no longer merge with the others. Stacking equal rows and nesting unequal ones has the same
effect: the layout follows the data.

It is reported if the code shows that a row can have a later ragged axis: it cuts the rows there, unbinds
them from another tensor, or builds every field of a batch in this way. Rows of unknown shape are BP204's.
Where the code shows the axis, the fix is `ragged.pack`. Where it does not, as for rows read from bytes, store
the axis with them: see `ragged.to_parts`.
"""

FAILING = (
    Example(
        "rows cut on a later axis",
        """
        import torch


        def unpad(positions, lengths):
            rows = [row[:, :length] for row, length in zip(positions, lengths)]
            return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        """,
        """
        import torch
        from batchpact.contracts import ragged


        def unpad(positions, lengths):
            rows = [row[:, :length] for row, length in zip(positions, lengths)]
            return ragged.pack(rows, dim=2)
        """,
        safe=True,
    ),
    Example(
        "rows unbound from a tensor whose axis is forgotten",
        """
        from torch import jagged, nested


        def reorder(data, order):
            rows = data.unbind()
            return nested.as_nested_tensor([rows[i] for i in order], layout=jagged)
        """,
        """
        from torch import jagged, nested
        from batchpact.contracts import ragged


        def reorder(data, order):
            rows = data.unbind()
            return ragged.pack([rows[i] for i in order], dim=getattr(data, "_ragged_idx", 1))
        """,
        safe=True,
    ),
    Example(
        "stack if equal, else jagged",
        """
        import torch


        def join(rows):
            if all(row.shape == rows[0].shape for row in rows):
                return torch.stack(rows)
            return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        """,
    ),
)

PASSING = (
    Example(
        "rows cut on their first axis",
        """
        import torch


        def unpad(padded, lengths):
            rows = [padded[i, :length] for i, length in enumerate(lengths)]
            return torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        """,
    ),
)

RULE = Rule(
    code="BP102",
    name="layout-left-to-data",
    summary="a jagged constructor that guesses the axis, or dense if lengths are equal and jagged if not",
    explanation=EXPLANATION,
    find=find,
    failing=FAILING,
    passing=PASSING,
)
