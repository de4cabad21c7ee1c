"""What `batchpact rule BP102` and the manual say. The tests run every example."""

from ..rule import Example

EXPLANATION = """\
Given a list, torch makes ragged the axis on which the rows differ. When they do not differ, or there is
one row, it takes the first. Rows shaped (4, length) are then ragged on the wrong axis in just those
batches, and no longer merge with the others. Stacking equal rows and nesting unequal ones has the same
effect: the layout follows the data.

Rows that are evidently 1-D, or cut on their first axis, can't go wrong and are not reported. Where the
code shows the axis, the fix is `ragged.pack`. Where it does not, as for rows read from bytes, store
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
