"""verl's DataProto: a TensorDict, per-row NumPy columns, and a `meta_info` shared but for `metrics`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection
from typing import Any

from ..errors import ContractError
from ..markers.marker import Marker
from ..markers.reduced import Reduced
from ..markers.rows import WideningRows
from ..markers.shared import Shared
from ..values import object_array
from .container import Container, Fields, Opened, Sectioned
from .tensor_dicts import TensorDictContainer

_SECTIONS = ("batch", "non_tensor_batch", "meta_info")
_METRICS = Sectioned("meta_info", "metrics")
_COLUMN, _SHARED, _COLLECTED = WideningRows(), Shared(), Reduced("collect")
_TENSORS = TensorDictContainer()
_key = functools.lru_cache(maxsize=4096, typed=True)(Sectioned)


class DataProtoContainer(Container):
    def accepts(self, cls: type) -> bool:
        # By its fields, since many trainers carry their own copy of the class.
        declared = getattr(cls, "__dataclass_fields__", {})
        return tuple(declared) == _SECTIONS and hasattr(cls, "concat")

    def open(self, batch: Any) -> Opened:
        tensors = Opened({}) if batch.batch is None else _TENSORS.open(batch.batch)
        fields = {_key("batch", name): value for name, value in tensors.fields.items()}
        markers: dict[Any, Marker] = {_key("batch", name): value for name, value in tensors.markers.items()}
        for section, marker in (("non_tensor_batch", _COLUMN), ("meta_info", _SHARED)):
            for name, value in (getattr(batch, section) or {}).items():
                key = _key(section, name)
                fields[key], markers[key] = value, marker
        if _METRICS in fields:
            fields[_METRICS], markers[_METRICS] = _by_name(fields[_METRICS]), _COLLECTED
        return Opened(fields, batch, tensors.rows, markers)

    def own_method(self, cls: type, name: str, *, is_nested: bool) -> None:
        return None

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        sections: dict[str, Fields] = {section: {} for section in _SECTIONS}
        for key, value in fields.items():
            section = sections[key.section]
            if key.section != "non_tensor_batch":
                # A copy, since trainers write to the dicts in meta_info.
                section[key.name] = copy.copy(value) if type(value) is dict else value
            elif key in unrowed:
                raise ContractError(
                    "non_tensor_batch holds only per-row columns", path=str(key), fix="use meta_info"
                )
            elif value is not None:
                section[key.name] = object_array(value) if isinstance(value, list) else value
        tensors, template = sections.pop("batch"), context.batch
        if template is None and tensors:
            from tensordict import TensorDict

            template = TensorDict({}, batch_size=[rows])
        shared = {key.name for key in unrowed if key.section == "batch"}
        return type(context)(
            batch=None if template is None else _TENSORS.rebuild(tensors, template, rows, shared), **sections
        )


def _by_name(metrics: Any) -> Any:
    """Workers report a dict or a list of dicts, and verl merges both into a dict of lists."""
    if not (isinstance(metrics, list) and all(isinstance(report, dict) for report in metrics)):
        return metrics
    collected: dict[Any, list[Any]] = {}
    for report in metrics:
        for name, value in report.items():
            collected.setdefault(name, []).extend(value if isinstance(value, list) else [value])
    return collected
