"""One small adapter for each kind of container. None imports its library before it meets an instance."""

from __future__ import annotations

from typing import Any

from ..base.caches import forget_classes, per_class
from .container import Container
from .data_classes import DataclassContainer
from .data_proto import DataProtoContainer
from .hugging_face import BatchEncodingContainer, ModelOutputContainer
from .mappings import MappingContainer
from .openrlhf import ExperienceContainer
from .records import RecordContainer
from .registered import Adapter, RegisteredContainer
from .self_joining import SelfJoiningContainer
from .tensor_dicts import TensorClassContainer, TensorDictContainer
from .tuples import NamedTupleContainer, TupleContainer
from .unirl import UniRLContainer
from .verl_handles import FutureContainer, KVBatchMetaContainer

# The first to accept a class serves it, so the specific come before the general.
_CONTAINERS: list[Container] = [
    DataProtoContainer(),
    KVBatchMetaContainer(),
    FutureContainer(),
    TensorClassContainer(),
    TensorDictContainer(),
    BatchEncodingContainer(),
    ModelOutputContainer(),
    MappingContainer(),
    UniRLContainer(),
    ExperienceContainer(),
    DataclassContainer(),
    NamedTupleContainer(),
    TupleContainer(),
    SelfJoiningContainer(),
    RecordContainer(),
]


@per_class
def container_for(cls: type) -> Container | None:
    return next((container for container in _CONTAINERS if container.accepts(cls)), None)


def add_container(container: Container) -> None:
    _CONTAINERS.insert(0, container)
    forget_classes()


def register(cls: type, adapter: Adapter[Any]) -> None:
    """Teach every operation and check to open `cls` and its subclasses. The latest registration wins.

    `adapter.flatten(batch)` returns a dict of fields and a context, and `adapter.unflatten(fields, context)`
    builds a batch. The context is the first non-empty shard's: what shards must agree on belongs in the dict.
    Optionally, `adapter.rows(batch)` gives the row count, and `adapter.markers` (a dict, or a function of
    the batch that returns one) gives the fields' default markers.
    """
    add_container(RegisteredContainer(cls, adapter))
