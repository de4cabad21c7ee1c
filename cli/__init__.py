"""The `batchpact` command."""

RARELY = 500_000
"""New objects between two runs of the garbage collector."""
