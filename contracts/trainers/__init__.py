"""One profile for each trainer: what to wrap, and what its batches promise."""
