import decimal

import numpy as np
import pytest
import replay_model

from batchpact.triton_kernels.sum_tree import arithmetic


# The known answers published with Random123.
@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ((0,) * 4, (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_the_generator_is_philox(counter, key, expected):
    assert arithmetic.philox(*counter, *key) == replay_model.philox(counter, key) == expected


def test_no_maths_library_could_build_another_table():
    """Each exact value is so far from a rounding tie that an error of 8 ulps wouldn't move its entry."""
    with decimal.localcontext() as context:
        context.prec = 22
        ln2 = decimal.Decimal(2).ln()
        edges = [decimal.Decimal(cell) / arithmetic.CELLS for cell in range(arithmetic.CELLS + 1)]
        exact = [(1 + x).ln() / ln2 for x in edges] + [(x * ln2).exp() for x in edges]
        entries = arithmetic.lookup_table().tolist()
        worst = max(abs(value * 2**32 - entry) for value, entry in zip(exact, entries, strict=True))
    assert worst < 0.5 - 8 * 2.0**-52 * 2**32


@pytest.mark.parametrize("alpha", [0.01, 0.6, 1, 16])
def test_a_larger_priority_never_has_a_smaller_mass(alpha):
    table, limit = arithmetic.lookup_table(), np.float64(1e6).view(np.int64)
    cell_edges = np.arange(np.float64(1e4).view(np.int64) >> 40, limit >> 40) << 40
    bits = np.sort(np.concatenate([cell_edges - 1, cell_edges, np.arange(0, limit, 2**48), [1, limit]]))
    masses = arithmetic.mass(table, bits, arithmetic.log2(table, limit), round(alpha * 2**32), 60)
    assert (np.diff(masses) >= 0).all()
    assert masses[0] == 0 and masses[1] >= 1 and masses[-1] == 2**60
    assert (masses.astype(np.float32).astype(np.int64) == masses).all()


def test_weights_are_as_exact_as_a_float32_over_the_whole_range():
    masses = np.floor(2 ** np.random.default_rng(0).uniform(0, 60, 100_000)).astype(np.float32)
    bits, one = masses.view(np.int32).astype(np.int64), np.int64(np.float32(1).view(np.int32))
    for beta in (0.4, 1):
        found = arithmetic.weight(arithmetic.lookup_table(), bits, one, round(beta * 2**32))
        np.testing.assert_allclose(
            found.astype(np.int32).view(np.float32), masses.astype(float) ** -beta, rtol=1e-7
        )
