"""verl's DataProto: a TensorDict, per-row NumPy columns, and a `meta_info` shared but for `metrics`."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..base.errors import ContractError
from ..markers import Marker, Reduced, Shared
from ..markers.rows import WideningRows
from ..values import object_array
from .container import Builder, Container, Flat, Sectioned
from .tensor_dicts import TensorDictContainer, entries_of

_SECTIONS = ("batch", "non_tensor_batch", "meta_info")
_TENSORS = TensorDictContainer()


class DataProtoContainer(Container):
    """The structure's detail is the TensorDict's, then the number of tensors and of columns."""

    keeps_rows_first = True

    def accepts(self, cls: type) -> bool:
        # By its fields, since many trainers carry their own copy of the class.
        declared = getattr(cls, "__dataclass_fields__", {})
        return tuple(declared) == _SECTIONS and hasattr(cls, "concat")

    def flatten_as_it_is(self, batch: Any) -> Flat:
        return self.flatten(batch, joins=False)

    def flatten(self, batch: Any, joins: bool = True) -> Flat:
        tensors, columns, meta = batch.batch, batch.non_tensor_batch or {}, batch.meta_info or {}
        fields, stacked = ({}, ()) if tensors is None else entries_of(tensors)
        if joins and "metrics" in meta and isinstance(meta["metrics"], list):
            meta = {**meta, "metrics": _by_name(meta["metrics"])}
        return (
            ((*fields, *columns, *meta), (stacked, len(fields), len(columns))),
            [*fields.values(), *columns.values(), *meta.values()],
            size[0] if tensors is not None and (size := tensors.batch_size) else None,
            batch,
        )

    def keys(self, structure: Any) -> tuple[Any, ...]:
        names, (_, tensors, columns) = structure
        sections = [*[_SECTIONS[0]] * tensors, *[_SECTIONS[1]] * columns, *[_SECTIONS[2]] * len(names)]
        return tuple(map(Sectioned, sections, names))

    def markers(self, cls: type, structure: Any) -> Mapping[Any, Marker]:
        in_batch = _TENSORS.markers(cls, ((), structure[1][0]))
        by_section = {"non_tensor_batch": WideningRows(), "meta_info": Shared()}
        return {
            **{Sectioned("batch", name): marker for name, marker in in_batch.items()},
            **{key: by_section[key.section] for key in self.keys(structure) if key.section != "batch"},
            Sectioned("meta_info", "metrics"): Reduced("collect"),
        }

    def defers(self, cls: type, method: str, *, is_nested: bool) -> bool:
        return False

    def builder(self, keys: Sequence[Any], unrowed: Collection[Any]) -> Builder:
        tensors, columns, meta = (
            [(key.name, index) for index, key in enumerate(keys) if key.section == section]
            for section in _SECTIONS
        )
        shared = {key.name for key in unrowed if key.section == "batch"}
        misplaced = [key for key in unrowed if key.section == "non_tensor_batch"]

        def build(leaves: Sequence[Any], context: Any, rows: int) -> Any:
            if misplaced:
                problem = "non_tensor_batch holds only per-row columns"
                raise ContractError(problem, "declaration", path=str(misplaced[0]), fix="use meta_info")
            batch, arrays, info = context.batch, {}, {}
            if batch is None and tensors:
                from tensordict import TensorDict

                batch = TensorDict({}, batch_size=[rows])
            if batch is not None:
                fields = {}
                for name, index in tensors:
                    fields[name] = leaves[index]
                batch = _TENSORS.rebuild(fields, batch, rows, shared)
            for name, index in columns:
                if (value := leaves[index]) is not None:
                    arrays[name] = object_array(value) if isinstance(value, list) else value
            for name, index in meta:
                # A copy, since trainers write to the dicts in meta_info.
                info[name] = dict(value) if type(value := leaves[index]) is dict else value
            if len(vars(context)) > len(_SECTIONS):
                return type(context)(batch=batch, non_tensor_batch=arrays, meta_info=info)
            # A constructor that adds nothing would only count the rows again.
            result = object.__new__(type(context))
            vars(result).update(batch=batch, non_tensor_batch=arrays, meta_info=info)
            return result

        return build


def _by_name(reports: list[Any]) -> Any:
    """Workers report a dict or a list of dicts, and verl merges both into a dict of lists."""
    if not all(isinstance(report, dict) for report in reports):
        return reports
    collected: dict[Any, list[Any]] = {}
    for report in reports:
        for name, value in report.items():
            collected.setdefault(name, []).extend(value if isinstance(value, list) else [value])
    return collected
