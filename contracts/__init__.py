"""Runtime contracts for batches, and the operations that keep them."""

import gc
import importlib.util

if importlib.util.find_spec("torch") is None or importlib.util.find_spec("numpy") is None:
    raise ModuleNotFoundError(
        "batchpact.contracts needs torch and numpy: pip install 'batchpact[torch]'", name="torch"
    )

# Loading makes no garbage, but would set off a full collection over torch's objects: a third of its time.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from . import ragged
    from .batch.collate import collate
    from .batch.operations import concat, fuse, pad_to_multiple, select, split, unfuse
    from .batch.signature import Signature, check_shards, describe
    from .checking.decorator import checked
    from .checking.schema import Schema
    from .checking.values import check
    from .containers import register
    from .errors import ContractError, ContractWarning
    from .markers.fill import Fill
    from .markers.offsets import Offsets
    from .markers.packed import Packed
    from .markers.padded import Padded
    from .markers.ragged import Ragged
    from .markers.reduced import Reduced
    from .markers.row_ids import RowIds
    from .markers.rows import Rows
    from .markers.shared import Shared
    from .markers.tracks import Tracks
finally:
    if _was_collecting:
        gc.enable()

__all__ = [
    "ContractError",
    "ContractWarning",
    "Fill",
    "Offsets",
    "Packed",
    "Padded",
    "Ragged",
    "Reduced",
    "RowIds",
    "Rows",
    "Schema",
    "Shared",
    "Signature",
    "Tracks",
    "check",
    "check_shards",
    "checked",
    "collate",
    "concat",
    "describe",
    "fuse",
    "pad_to_multiple",
    "ragged",
    "register",
    "select",
    "split",
    "unfuse",
]
