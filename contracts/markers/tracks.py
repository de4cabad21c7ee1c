"""Tracks: sibling batches that each have their own row count."""

from __future__ import annotations

from ..errors import ContractError
from ..values import show
from .column import Column, Field
from .marker import Marker
from .shared import SharedColumn


class Tracks(Marker):
    """A mapping or list of batches that may differ in row count. On concat they join one by one."""

    def column(self, field: Field) -> Column:
        # The tree opens whatever is a mapping or a list, so only other values get here.
        for shard, value in enumerate(field.values):
            if value is not None:
                problem = "Tracks() needs a mapping or list of batches"
                raise ContractError(problem, path=field.path, shard=shard, found=show(value))
        return SharedColumn(field)
