"""Runtime contracts for batches, and the operations that keep them."""

import gc
import importlib.util
import sys
import typing

if importlib.util.find_spec("torch") is None or importlib.util.find_spec("numpy") is None:
    raise ModuleNotFoundError(
        "batchpact.contracts needs torch and numpy: pip install 'batchpact[torch]'", name="torch"
    )

# Loading makes no garbage, but would set off a full collection over torch's objects: a third of its time.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from . import ragged
    from .base import errors
    from .base.errors import ContractError, ContractWarning
    from .batch.collate import collate
    from .batch.fingerprints import Fingerprint, fingerprint
    from .batch.moved import check_moved
    from .batch.operations import concat, fuse, pad_to_multiple, select, split, unfuse
    from .batch.repeat import repeat
    from .batch.signature import Signature, check_shards, describe
    from .batch.union import union
    from .checking.decorator import checked
    from .checking.schema import Schema
    from .checking.values import check
    from .containers import register
    from .markers import (
        Close,
        Fill,
        Finite,
        Groups,
        Holds,
        Mask,
        Offsets,
        Packed,
        Padded,
        Positions,
        Ragged,
        Reduced,
        RowIds,
        Rows,
        Shared,
        Tracks,
        Within,
    )
finally:
    if _was_collecting:
        gc.enable()

if typing.TYPE_CHECKING:
    from .trainers import watch
    from .watching.inference import infer
    from .watching.table import show
else:
    _ON_DEMAND = {"watch": ".trainers", "infer": ".watching.inference", "show": ".watching.table"}

    def __getattr__(name):
        """Nothing of watching is loaded until it is asked for."""
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_ON_DEMAND[name], __name__), name)


# Pickled errors may name this path.
sys.modules[f"{__name__}.errors"] = errors

__all__ = [
    "Close",
    "ContractError",
    "ContractWarning",
    "Fill",
    "Fingerprint",
    "Finite",
    "Groups",
    "Holds",
    "Mask",
    "Offsets",
    "Packed",
    "Padded",
    "Positions",
    "Ragged",
    "Reduced",
    "RowIds",
    "Rows",
    "Schema",
    "Shared",
    "Signature",
    "Tracks",
    "Within",
    "check",
    "check_moved",
    "check_shards",
    "checked",
    "collate",
    "concat",
    "describe",
    "fingerprint",
    "fuse",
    "infer",
    "pad_to_multiple",
    "ragged",
    "register",
    "repeat",
    "select",
    "show",
    "split",
    "unfuse",
    "union",
    "watch",
]
