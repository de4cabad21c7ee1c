"""`@checked` and `check`: hold arguments, results and batches to their annotations."""
