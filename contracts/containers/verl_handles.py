"""What verl passes in place of a batch whose rows are elsewhere."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ..base.errors import ContractError
from ..markers import Marker, Shared
from .container import Container, Fields, Flat, Structure, comes_from


class KVBatchMetaContainer(Container):
    """TransferQueue's handle. `keys` and `tags` are per-row, and `fields` names the stored columns."""

    _NAMES = ("keys", "tags", "partition_id", "fields", "extra_info")

    def accepts(self, cls: type) -> bool:
        return (
            cls.__name__ == "KVBatchMeta" and tuple(getattr(cls, "__dataclass_fields__", ())) == self._NAMES
        )

    def flatten(self, batch: Any) -> Flat:
        columns = batch.fields and sorted(batch.fields)  # their order means nothing
        leaves = batch.keys, batch.tags, batch.partition_id, columns, batch.extra_info or None
        return (self._NAMES, None), leaves, len(batch.keys), batch

    def markers(self, cls: type, structure: Structure) -> Mapping[Any, Marker]:
        return dict.fromkeys(self._NAMES[2:], Shared())

    def defers(self, cls: type, method: str, *, is_nested: bool) -> bool:
        return False

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        if len(set(fields["keys"])) < rows:
            problem = "a key of the queue would stand for two rows"
            raise ContractError(problem, "ids", path="keys", fix="store each repeat under a key of its own")
        extra_info = fields["extra_info"] or (None if context.extra_info is None else {})
        return type(context)(
            **fields | {"fields": context.fields and list(context.fields), "extra_info": extra_info}
        )


class FutureContainer(Container):
    """A DataProtoFuture lists one promise for each worker, which are no rows."""

    def accepts(self, cls: type) -> bool:
        return comes_from(cls, "verl", "DataProtoFuture")

    def flatten(self, batch: Any) -> Flat:
        return ((), None), (), None, None

    def nests(self, cls: type) -> bool:
        return False

    def defers(self, cls: type, method: str, *, is_nested: bool) -> bool:
        return False

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        problem = "a DataProtoFuture has no rows until it is fetched"
        raise ContractError(problem, "container", fix="call its get(), or use its own concat and chunk")
