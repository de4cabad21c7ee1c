"""OpenRLHF's convention: `field.metadata["tensor_role"]` is "step" or "episode"."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..markers import Marker, Padded, Rows
from .container import Structure
from .data_classes import DataclassContainer

_BY_ROLE: dict[str, Marker] = {"step": Padded(1), "episode": Rows()}


def _markers(cls: Any) -> dict[str, Marker]:
    roles = {field.name: field.metadata.get("tensor_role", "") for field in dataclasses.fields(cls)}
    return {name: _BY_ROLE[role] for name, role in roles.items() if role in _BY_ROLE}


class ExperienceContainer(DataclassContainer):
    def accepts(self, cls: type) -> bool:
        return dataclasses.is_dataclass(cls) and bool(_markers(cls))

    def markers(self, cls: type, structure: Structure) -> Mapping[Any, Marker]:
        return {**super().markers(cls, structure), **_markers(cls)}

    def nests(self, cls: type) -> bool:
        return True
