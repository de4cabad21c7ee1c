"""Prioritized replay in plain lists and unbounded integers, written from the documentation alone."""

import bisect
import itertools

import torch


def philox(counter, key):
    """Philox4x32-10."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * c0, 2**32), divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def expected_indices(masses, batch_size, *, seed, draw):
    ends = list(itertools.accumulate(masses))
    indices = []
    for position in range(batch_size):
        first, second, _, _ = philox((position, 0, draw % 2**32, draw >> 32), (seed % 2**32, seed >> 32))
        fraction = (first >> 1 << 31) + (second >> 1)
        point = ((position << 62) + fraction) * ends[-1] // (batch_size << 62)
        indices.append(bisect.bisect_right(ends, point))
    return indices


def expected_mass(priority, *, capacity, alpha=0.6, max_priority=1e6):
    """To be met within one unit, or the documented relative error."""
    top = 2 ** min(60, 62 - (capacity - 1).bit_length())
    return max(1, top * (priority / max_priority) ** alpha) if priority else 0


def masses(sampler):
    return sampler.state_dict()["masses"].tolist()


def plain(value):
    """A state or a draw in a form that == compares exactly."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value


def history(sampler, *, rounds, batch_size):
    """The draws and the final state of a fixed run with wrap-around, duplicates and stale updates."""
    ticks = itertools.count(1)

    def priorities(count):
        # Exact in binary, so the same on every platform. One in 97 is zero.
        return [tick * 7919 % 97 * 2.0 ** (tick * 31 % 33 - 20) for tick in itertools.islice(ticks, count)]

    third = -(-sampler.capacity // 3)
    draws = []
    for _ in range(rounds):
        sampler.add(third, priorities(third))
        draws.append(draw := sampler.sample(batch_size, beta=0.7))
        sampler.add(third // 2)
        sampler.update(draw.indices, priorities(batch_size), stamps=draw.stamps)
    return plain(draws), plain(sampler.state_dict())
