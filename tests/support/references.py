"""A lazy reference for tests. Any attempt to read its data fails."""

import torch


class Reference:
    dtype = torch.float32

    def __init__(self, rows, width=3):
        self.rows = list(rows)
        self.shape = (len(self.rows), width)

    @classmethod
    def concat(cls, references):
        rows = [row for reference in references for row in reference.rows]
        return cls(rows, max(reference.shape[1] for reference in references))

    def select(self, indices):
        return Reference([self.rows[index] for index in indices], self.shape[1])

    def __eq__(self, other):
        raise AssertionError("a lazy reference was fetched")

    __array__ = __getitem__ = __iter__ = __repr__ = __hash__ = __eq__
