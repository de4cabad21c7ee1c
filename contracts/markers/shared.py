from .marker import Marker


class Shared(Marker):
    """The same in every shard, compared by structure and value."""

    per_row = False

    def reaches_into_mappings(self) -> bool:
        return False


class Broadcast(Shared):
    is_broadcast = True


class Undeclared(Shared):
    """Shared only because nothing says otherwise. One that may be stale was worked out from the rows."""

    def __init__(self, *, may_be_stale: bool = False) -> None:
        if may_be_stale:
            self.may_be_stale = True


class Derived(Shared):
    """An attribute outside a dataclass's `__init__`, which `__post_init__` may work out."""
