import torch

__all__ = ["JaggedTensor"]

# The plugin gives these members to torch's own tensor classes, so their annotations may use only `torch` and
# builtins.
class JaggedTensor(torch.Tensor):
    """A tensor with the `torch.jagged` layout. It exists for type checkers only."""

    @property
    def _ragged_idx(self) -> int:
        """The ragged axis. To change it, call `ragged.repack`."""

    def offsets(self) -> torch.Tensor:
        """Where each row starts on the ragged axis, and where the last one ends."""

    def lengths(self) -> torch.Tensor | None:
        """The length of each row, or None unless the tensor has holes between its rows."""
