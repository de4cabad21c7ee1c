"""Hash each row of a tensor to 64 bits, the same on every backend. `arithmetic` defines the hash."""

from .arithmetic import Hashes, mixed
from .launch import hash_rows
from .runs import Runs

__all__ = ["Hashes", "Runs", "hash_rows", "mixed"]
