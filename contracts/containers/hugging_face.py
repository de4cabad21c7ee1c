"""Hugging Face's BatchEncoding, whose per-row encodings sit outside its dict, and its ModelOutput."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from ..markers import Fill, Marker
from ..markers.rows import Layers
from ..markers.shared import Undeclared
from .container import Container, Fields, Flat, comes_from
from .mappings import MappingContainer
from .patches import patch_markers, pixels_of

_ENCODINGS = "_encodings"


class BatchEncodingContainer(Container):
    def accepts(self, cls: type) -> bool:
        return comes_from(cls, "transformers", "BatchEncoding")

    def flatten(self, batch: Any) -> Flat:
        context = type(batch), batch.n_sequences
        return ((*batch, _ENCODINGS), pixels_of(batch)), (*batch.values(), batch.encodings), None, context

    def markers(self, cls: type, structure: Any) -> Mapping[Any, Marker]:
        return {**patch_markers(*structure), _ENCODINGS: Fill(None)}

    def rebuild(self, fields: Fields, context: Any, rows: int, unrowed: Collection[Any]) -> Any:
        cls, n_sequences = context
        encodings = fields.pop(_ENCODINGS, None)
        # A slow tokenizer gives none, and BatchEncoding has no way to hold them for only some rows.
        complete = encodings and all(encoding is not None for encoding in encodings)
        return cls(fields, encoding=encodings if complete else None, n_sequences=n_sequences)


class ModelOutputContainer(MappingContainer):
    """A tuple of tensors has one for each layer or step, and each of those has the rows."""

    def accepts(self, cls: type) -> bool:
        return comes_from(cls, "transformers", "ModelOutput")

    def flatten(self, batch: Any) -> Flat:
        (keys, pixels), leaves, rows, context = super().flatten(batch)
        layered = tuple(key for key, value in zip(keys, leaves, strict=True) if _are_layers(key, value))
        return (keys, (pixels, layered)), leaves, rows, context

    def markers(self, cls: type, structure: Any) -> Mapping[Any, Marker]:
        keys, (pixels, layered) = structure
        # A beam search's indices point at rows of `scores`, and would point at others once those have moved.
        beams = {"beam_indices": Undeclared()}
        return {**super().markers(cls, (keys, pixels)), **dict.fromkeys(layered, Layers()), **beams}


def _are_layers(key: Any, value: Any) -> bool:
    if str(key).endswith(("hidden_states", "attentions", "past_key_values")):
        return type(value) in (tuple, list)
    items = value if type(value) is tuple else ()
    return any(isinstance(item, (torch.Tensor, np.ndarray)) or _are_layers(key, item) for item in items)
