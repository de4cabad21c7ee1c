"""Check, split and join batches across torch.distributed ranks. A failure on one rank raises on all."""

from .agreement import agree
from .dispatch import gather, scatter

__all__ = ["agree", "gather", "scatter"]
