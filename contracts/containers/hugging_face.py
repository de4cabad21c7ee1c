"""Hugging Face's BatchEncoding, whose per-row encodings sit outside its dict."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ..markers.fill import Fill
from .container import Container, Fields, Opened, comes_from
from .patches import patch_markers

_ENCODINGS = "_encodings"


class BatchEncodingContainer(Container):
    def accepts(self, cls: type) -> bool:
        return comes_from(cls, "transformers", "BatchEncoding")

    def open(self, batch: Any) -> Opened:
        markers = {**patch_markers(batch), _ENCODINGS: Fill(None)}
        return Opened({**batch, _ENCODINGS: batch.encodings}, (type(batch), batch.n_sequences), None, markers)

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        cls, n_sequences = context
        encodings = fields.pop(_ENCODINGS, None)
        # A slow tokenizer gives none, and BatchEncoding has no way to hold them for only some rows.
        complete = encodings and all(encoding is not None for encoding in encodings)
        return cls(fields, encoding=encodings if complete else None, n_sequences=n_sequences)  # noqa: BP201
