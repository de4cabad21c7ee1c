"""Move numbers and bytes over a process group, on whichever devices its backends serve."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ...triton_kernels.copies import Ints
from ..base.errors import ContractError

_CPU = torch.device("cpu")
# Gloo matches a receive to a send by tag. This one keeps our messages apart from the trainer's own.
_TAG = 0xBA7C


class Link:
    """Every rank here is a global rank, as `src` and `dst` are in torch.distributed.

    What lives on the host travels from `host_wire`, and what lives on an accelerator from `device_wire`.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        # No other rank waits for a process that has no group, so these errors are its own.
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("there is no process group: call torch.distributed.init_process_group first")
        self.rank = dist.get_rank()
        group = _unwrapped(group)
        outsider: object = dist.GroupMember.NON_GROUP_MEMBER
        if group == outsider:
            raise ValueError(f"rank {self.rank} is not in this group: call it on the group's own ranks only")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup or None, not a {type(group).__name__}")
        self.group = group
        try:
            self.ranks, config = dist.get_process_group_ranks(group), dist.get_backend_config(group)
        except (KeyError, ValueError) as cause:
            raise _unusable(group, "is not a group that torch.distributed knows") from cause
        self.host_wire, self.device_wire = wire_devices(config, group.bound_device_id)

    def all_gather(self, own: np.ndarray[tuple[int, ...], np.dtype[np.generic]]) -> Tensor:
        """Each rank's array, stacked on the host in the group's order."""
        # Gloo writes from a thread of its own, which may not touch inference tensors.
        with torch.inference_mode(False):
            sent = torch.from_numpy(own).to(self.host_wire)
            received = sent.new_empty((len(self.ranks), *own.shape))
            dist.all_gather(list(received), sent, group=self.group)
            return received.cpu()

    def all_gather_bytes(self, own: bytes, lengths: Sequence[int]) -> list[bytes]:
        """Each rank's message, where every rank knows all their lengths."""
        padded = np.frombuffer(bytearray(own.ljust(max(lengths), b"\0")), np.uint8)
        rows = self.all_gather(padded).numpy()
        return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]

    def all_to_all(self, rows: Ints, counts: Ints) -> Ints:
        """Send each rank, in the group's order, its count of the rows. Returns those sent here, likewise."""
        with torch.inference_mode(False):
            sizes, sent = (torch.from_numpy(array).to(self.host_wire) for array in (counts, rows))
            dist.all_to_all_single(coming := torch.empty_like(sizes), sizes, group=self.group)
            incoming = coming.tolist()
            received = sent.new_empty((sum(incoming), *rows.shape[1:]))
            dist.all_to_all_single(received, sent, incoming, counts.tolist(), group=self.group)
            return received.cpu().numpy()

    def connect_devices(self) -> None:
        """NCCL sets itself up in its first call, which all ranks must make. A transfer may leave some out."""
        if self.device_wire != self.host_wire:
            dist.all_reduce(torch.zeros(1, device=self.device_wire), group=self.group)

    def transfer(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        """Send and receive one tensor a peer, all at once. Both sides skip an empty one."""
        operations = [
            dist.P2POp(operation, tensor, peer, self.group, _TAG)
            for operation, tensors in ((dist.isend, sends), (dist.irecv, receives))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        for request in dist.batch_isend_irecv(operations) if operations else ():
            request.wait()


def _unwrapped(group: Any) -> Any:
    """The group inside a wrapper such as slime's, which swaps it between calls, and torch does not know."""
    if "group" not in getattr(group, "__dict__", ()) or group in list(dist.distributed_c10d._world.pg_map):
        return group
    if group.group is None:  # which must not be taken for the default group
        raise _unusable(group, "holds no group at present")
    return _unwrapped(group.group)


def _unusable(group: object, problem: str) -> ContractError:
    fix = "pass a group that has not been destroyed; reload a wrapper first, or pass the group inside it"
    return ContractError(f"this {type(group).__name__} {problem}", "argument", path="group", fix=fix)


def wire_devices(backend_config: str, bound: torch.device | None) -> tuple[torch.device, torch.device]:
    """Where host data and accelerator data travel from, under a config such as "cpu:gloo,cuda:nccl"."""
    backends = dict(pair.split(":") for pair in backend_config.split(","))
    # Gloo claims CUDA too, but sends and receives only from the host.
    direct = [torch.device(kind) for kind, name in backends.items() if kind != "cpu" and name != "gloo"]
    # A device without an index is the current one.
    device = (bound or direct[0]) if direct else _CPU
    return _CPU if "cpu" in backends else device, device
