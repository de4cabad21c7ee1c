"""The folder that `run` puts on PYTHONPATH. Nothing in it imports torch, or the rest of batchpact, at once."""
