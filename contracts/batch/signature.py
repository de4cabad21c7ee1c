"""A batch without its data: enough to tell, in another process, whether it can be joined with others."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from ..base.eager import eager
from ..base.errors import ContractError, check_all
from ..base.modes import Mode, report_to_caller
from ..columns.outlined import Outlined, holds_no_rows
from ..columns.traits import Outline
from ..containers import add_container
from ..containers.container import Container, Flat
from ..judging.docket import Tallies, judge_merged
from ..markers import Marker, RowIds, Rows, Tracks
from ..values.digests import digest
from .node import Node
from .rules import FieldMarkers, Rules
from .tree import Judge, as_shard_list, parse, parse_one


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Signature:
    """What `describe` returns: layout, row ids, small shared values and digests of large ones. Picklable.

    It is a message between processes of one version of batchpact, not a format to store.
    """

    rows: int
    _type_name: str
    _fields: dict[Hashable, Any]
    _markers: dict[Hashable, Marker]
    _declared: frozenset[str]
    # For the rules that are judged on the merged batch.
    _tallies: Tallies

    def __repr__(self) -> str:
        fields = ", ".join(f"{key}: {self._show(key)}" for key in self._fields)
        return f"Signature({self._type_name} of {self.rows} rows; {fields})"

    def _show(self, key: Hashable) -> str:
        value = self._fields[key]
        return repr(value if isinstance(value, (Outline, Signature)) else self._markers[key])


@eager
def describe(batch: Any, *, schema: type | None = None, fields: FieldMarkers | None = None) -> Signature:
    """Check a batch and summarise it, so that `check_shards` can compare it without its tensors."""
    return signature_of(parse_one(batch, Rules(schema, fields), judge="part"))


def check_shards(
    shards: Iterable[Any],
    *,
    schema: type | None = None,
    fields: FieldMarkers | None = None,
    mode: Mode | None = None,
) -> None:
    """Raise unless the shards, or their Signatures, could be joined. Nothing is copied or changed.

    `mode` wins over BATCHPACT_MODE.
    """
    rules = Rules(schema, fields)
    report_to_caller(lambda: require_joinable(shards, rules), mode)


@eager
def require_joinable(shards: Iterable[Any], rules: Rules, *, judge: Judge = "batch") -> None:
    """`check_shards`, whatever the mode."""
    shards = as_shard_list(shards)
    if any(isinstance(shard, Signature) for shard in shards):
        for shard, batch in enumerate(shards):
            if isinstance(batch, Signature) and (missed := rules.summary() - batch._declared):
                problem = f"this Signature was made without {', '.join(sorted(missed))}"
                raise ContractError(
                    problem, "argument", shard=shard, fix="give describe the same schema and fields"
                )
        shards = _signatures(shards, rules)
        whole = shards if judge == "batch" else ()
        try:
            parse(shards, Rules())  # a Signature has its markers already
        except ContractError as error:
            require_whole_batch(whole, error)
        require_whole_batch(whole)
    else:
        parse(shards, rules, judge=judge)


def _signatures(shards: list[Any], rules: Rules) -> list[Signature]:
    """Describe those that are batches. In warn mode, a fault in one must not hide those of the next."""
    signatures = list(shards)

    def replace(shard: int) -> None:
        signatures[shard] = signature_of(parse_one(shards[shard], rules, shard, judge="part"))

    check_all(replace, (shard for shard, batch in enumerate(shards) if not isinstance(batch, Signature)))
    return signatures


def require_whole_batch(signatures: Iterable[Signature], earlier: ContractError | None = None) -> None:
    """Judge the rules that are about the merged batch. An `earlier` error is raised with their faults."""
    merged: Tallies = {}
    for shard, signature in enumerate(signatures):
        for key, own in signature._tallies.items():
            merged.setdefault(key, {})[shard] = own[0]
    judge_merged(merged, earlier)


def needs_the_others(signature: Signature) -> bool:
    """Whether it has groups, or a mask whose 1 must be in another shard."""
    return any(own[0] is not True for own in signature._tallies.values())


def signature_of(node: Node) -> Signature:
    fields: dict[Hashable, Any] = {}
    markers: dict[Hashable, Marker] = {}
    for key, part in zip(node.recipe.keys, node.recipe.parts, strict=True):
        if inner := node.nested.get(part.index):
            fields[key], markers[key] = signature_of(inner), Tracks() if inner.recipe.holds_tracks else Rows()
        elif node.live[part.index]:
            value, marker = part.describe(node)
            fields[key], markers[key] = _portable(value), marker or Outlined()
    type_name = node.recipe.container.type_name(node.first)
    return Signature(node.rows[0], type_name, fields, markers, node.rules.summary(), node.own_tallies or {})


def _portable(value: Any) -> Any:
    """Each worker has its own GPU, so only the type of a device is compared."""
    if isinstance(value, Outline) and (device := value.traits.get("device")) is not None:
        kind = (
            f"{device.device_type} mesh"
            if hasattr(device, "device_type")
            else getattr(device, "type", device)
        )
        return dataclasses.replace(value, traits=value.traits | {"device": kind})
    return value


def layout_digest(signature: Signature) -> bytes:
    """Sixteen bytes. Equal ones mean that batches join, row ids apart; unequal ones prove nothing."""
    parts: list[Any] = [signature._type_name]
    for key in sorted(signature._fields, key=str):
        value, marker = signature._fields[key], signature._markers[key]
        if isinstance(value, Signature):
            value = layout_digest(value)
        elif isinstance(value, Outline):
            value = repr(value.traits)
        elif isinstance(marker, RowIds):
            value = type(value).__name__
        parts.append([str(key), type(marker).__name__, value])
    return digest(parts)


class _SignatureContainer(Container):
    def accepts(self, cls: type) -> bool:
        return cls is Signature

    def flatten(self, batch: Signature) -> Flat:
        structure = tuple(batch._fields), (batch._type_name, tuple(batch._markers.values()))
        return structure, tuple(batch._fields.values()), batch.rows, None

    def markers(self, cls: type, structure: Any) -> Mapping[Any, Marker]:
        return dict(zip(structure[0], structure[1][1], strict=True))

    rebuild = holds_no_rows

    def type_name(self, batch: Any) -> str:
        return str(getattr(batch, "_type_name", ""))


add_container(_SignatureContainer())
