"""The folder that `run` puts on PYTHONPATH. At start-up it imports neither torch nor batchpact."""
