"""BP101: a write to `_ragged_idx`."""

from ..rule import Example, Rule
from .fixes import find

EXPLANATION = """\
`_ragged_idx` tells torch which axis of a jagged tensor is ragged. Writing it mends a tensor that lost
its tag in transit, but corrupts one that was built on another axis, as happens when all rows have the
same length. That tensor then raises far from the write, or comes apart into wrong rows without a word.

A write just after `nested_tensor_from_jagged` is folded into that call. Any other becomes
`ragged.repack`, which moves the values when they need it. It is given `row_shape` where a test, an annotation
or the rows' constructor shows it. If none does, add it yourself: without it `repack` raises on values that
can be cut into rows in two ways, as square ones can.
"""

FAILING = (
    Example(
        "a write after the constructor",
        """
        import torch


        def build(values, offsets):
            positions = torch.nested.nested_tensor_from_jagged(values, offsets)
            positions._ragged_idx = 2
            return positions
        """,
        """
        import torch


        def build(values, offsets):
            positions = torch.nested.nested_tensor_from_jagged(
                values,
                offsets,
                jagged_dim=2,
                max_seqlen=max(offsets.diff().tolist(), default=0),
            )
            return positions
        """,
        safe=True,
    ),
    Example(
        "an item of a TensorDict, which may be locked",
        """
        from tensordict import TensorDict


        def mend(batch: TensorDict):
            batch["position_ids"]._ragged_idx = 2
        """,
        """
        from tensordict import TensorDict
        from batchpact.contracts import ragged


        def mend(batch: TensorDict):
            with ragged.unlocked(batch):
                batch["position_ids"] = ragged.repack(batch["position_ids"], dim=2)
        """,
    ),
    Example(
        "a tensor whose annotation shows the shape of a row",
        """
        def mend(positions: Int[Tensor, "b 4 seq"]):
            setattr(positions, "_ragged_idx", 2)
            return positions
        """,
        """
        from batchpact.contracts import ragged


        def mend(positions: Int[Tensor, "b 4 seq"]):
            positions = ragged.repack(positions, dim=2, row_shape=(4, None))
            return positions
        """,
    ),
)

PASSING = (
    Example(
        "a read",
        """
        def axis(positions):
            return getattr(positions, "_ragged_idx", 1)
        """,
    ),
)

RULE = Rule(
    code="BP101",
    name="ragged-idx-write",
    summary="a write to `_ragged_idx`",
    explanation=EXPLANATION,
    find=find,
    failing=FAILING,
    passing=PASSING,
)
