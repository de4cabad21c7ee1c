"""Hugging Face's BatchEncoding, whose per-row encodings sit outside its dict."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ..markers import Fill, Marker
from .container import Container, Fields, Flat, Structure, comes_from
from .patches import patch_markers

_ENCODINGS = "_encodings"


class BatchEncodingContainer(Container):
    def accepts(self, cls: type) -> bool:
        return comes_from(cls, "transformers", "BatchEncoding")

    def flatten(self, batch: Any) -> Flat:
        context = type(batch), batch.n_sequences
        return ((*batch, _ENCODINGS), None), (*batch.values(), batch.encodings), None, context

    def markers(self, cls: type, structure: Structure) -> Mapping[Any, Marker]:
        return {**patch_markers(structure[0]), _ENCODINGS: Fill(None)}

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        cls, n_sequences = context
        encodings = fields.pop(_ENCODINGS, None)
        # A slow tokenizer gives none, and BatchEncoding has no way to hold them for only some rows.
        complete = encodings and all(encoding is not None for encoding in encodings)
        return cls(fields, encoding=encodings if complete else None, n_sequences=n_sequences)  # noqa: BP201
