"""Prioritized replay that gives the same draws on every run, backend and device."""

from .sampler import Draw, PrioritizedSampler

__all__ = ["Draw", "PrioritizedSampler"]
