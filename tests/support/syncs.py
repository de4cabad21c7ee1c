"""Count transfers to the host, without a GPU."""

import contextlib
from unittest import mock

from batchpact.contracts.base import host_copies


@contextlib.contextmanager
def counted_syncs():
    """Treat CPU tensors as a device's, and yield a list that gains each transfer's tensor count."""
    transfers = []
    to_host = host_copies._to_host

    def counting(tensors):
        transfers.append(len(tensors))
        return to_host(tensors)

    with mock.patch.multiple(host_copies, _on_host=lambda tensor: False, _to_host=counting, _copies={}):
        yield transfers
