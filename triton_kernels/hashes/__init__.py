"""A hash of each row, with the same bits on every backend."""
