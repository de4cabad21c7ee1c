"""Prioritized replay that gives the same draws on every run, backend and device."""

from .buffer import PrioritizedBuffer
from .sampler import Draw, PrioritizedSampler
from .sharded import ShardedBuffer

__all__ = ["Draw", "PrioritizedBuffer", "PrioritizedSampler", "ShardedBuffer"]
