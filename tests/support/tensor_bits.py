"""Make and compare tensors bit by bit, whatever their dtype."""

import math

import torch

DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
        *(
            "float8_e4m3fn",
            "float8_e5m2",
            "float16",
            "bfloat16",
            "float32",
            "float64",
            "complex64",
            "complex128",
        ),
    )
]


def noise(*shape, dtype=torch.int64, device="cpu", seed=0):
    """Random bits, NaN payloads included."""
    generator = torch.Generator().manual_seed(seed)
    size = (math.prod(shape) * dtype.itemsize,)
    raw = torch.randint(2 if dtype is torch.bool else 256, size, dtype=torch.uint8, generator=generator)
    return raw.view(dtype).view(shape).to(device)


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return tensor.dtype, tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()


def assert_rows(jagged, rows, dim):
    """`jagged` holds these rows, and everything that torch caches about it is right."""
    lengths = [row.shape[dim - 1] for row in rows]
    assert jagged.layout == torch.jagged
    assert jagged.lengths() is None
    assert jagged._ragged_idx == dim
    assert [isinstance(size, torch.SymInt) for size in jagged.shape].index(True) == dim
    assert jagged.shape[0] == len(rows)
    assert jagged._maybe_min_seqlen == min(lengths, default=0)
    assert jagged._maybe_max_seqlen == max(lengths, default=0)
    assert [bits(row) for row in jagged.unbind()] == [bits(row) for row in rows]
