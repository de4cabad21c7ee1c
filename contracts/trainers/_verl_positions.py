"""verl's `maybe_fix_3d_position_ids`, which tags any 3-D jagged `position_ids` as ragged at axis 2.

That mends a tag that was lost on the way to a worker. It corrupts rows that torch joined on axis 1, as it
does when all have one length.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ..base.errors import ContractError
from ..ragged import layout, repack, unlocked
from ..watching.call import Call, Steps

_KEY = "position_ids"
_COMPONENTS = (4, 3)  # of mRoPE, with and without the text position


def _as_made(positions: torch.Tensor) -> torch.Tensor:
    """Where the values can be cut in two ways, the one that gives mRoPE's rows is right."""
    try:
        return repack(positions, dim=2, name=_KEY)
    except ContractError:
        for count in _COMPONENTS:
            with contextlib.suppress(ContractError):
                return repack(positions, dim=2, row_shape=(count, None), name=_KEY)
        raise


def _is_cut_wrongly(positions: torch.Tensor, mended: torch.Tensor) -> bool:
    """Whether its values or its offsets, and not just its tag, differ from the right ones."""
    shape, (offsets, *lengths) = layout.stored_values(mended).shape, layout.offsets_tensors(positions)
    return not lengths and (layout.stored_values(positions).shape != shape or int(offsets[-1]) != shape[1])


def blind_write(call: Call) -> Steps:
    name, data = call.argument(0)
    with call.checking(name, data):
        positions: Any = data.get(_KEY, None)
        if layout.is_jagged(positions) and layout.stored_values(positions).ndim == 2:
            mended = _as_made(positions)
            if call.settings.mend:
                call.replacement = lambda: _store(data, mended)
            if _is_cut_wrongly(positions, mended):
                if not call.settings.mend:
                    raise _fault("which `_ragged_idx = 2` corrupts; --mend repacks them")
                call.note("mended", name, _fault("which is now undone"), data)
    yield


def _fault(outcome: str) -> ContractError:
    return ContractError(
        f"its rows have one length, so torch joined them on axis 1, {outcome}", "ragged", path=_KEY
    )


def _store(data: Any, positions: torch.Tensor) -> None:
    if data[_KEY] is not positions:
        with unlocked(data):
            data[_KEY] = positions
