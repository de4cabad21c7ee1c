"""The `batchpact` command."""
