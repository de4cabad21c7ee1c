"""OpenRLHF's convention: `field.metadata["tensor_role"]` is "step" or "episode"."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..markers.marker import Marker
from ..markers.padded import Padded
from ..markers.rows import Rows
from .container import Opened, per_class
from .data_classes import DataclassContainer

_BY_ROLE: dict[str, Marker] = {"step": Padded(1), "episode": Rows()}


@per_class
def _markers(cls: Any) -> dict[str, Marker]:
    roles = {field.name: field.metadata.get("tensor_role", "") for field in dataclasses.fields(cls)}
    return {name: _BY_ROLE[role] for name, role in roles.items() if role in _BY_ROLE}


class ExperienceContainer(DataclassContainer):
    def accepts(self, cls: type) -> bool:
        return dataclasses.is_dataclass(cls) and bool(_markers(cls))

    def open(self, batch: Any) -> Opened:
        opened = super().open(batch)
        return opened._replace(markers={**opened.markers, **_markers(type(batch))})

    def nests(self, cls: type) -> bool:
        return True
