"""Let an item of a locked TensorDict be replaced, as a write to its tag could be made."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def unlocked(*containers: object) -> Iterator[None]:
    """Within the block, locked TensorDicts take new items. Any other container is left as it is.

    tensordict refuses to unlock a part of a locked whole, so the whole is unlocked, and locked again after.
    """
    with contextlib.ExitStack() as relocking:
        for container in containers:
            _unlock(container, relocking)
        yield


def _unlock(container: Any, relocking: contextlib.ExitStack) -> None:
    if not hasattr(type(container), "unlock_"):
        return
    # tensordict has no public way from a part to the whole that locked it.
    for reference in list(getattr(container, "_lock_parents_weakrefs", ())) if container.is_locked else ():
        _unlock(reference(), relocking)
    if container.is_locked:
        container.unlock_()
        relocking.callback(container.lock_)
    elif container.is_consolidated():
        # One that arrives by pickle is not locked, and tensordict 0.10 would send its old storage on.
        container.unlock_()
