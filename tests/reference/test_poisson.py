"""The Poisson reference against published answers and against mpmath."""

import math
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest

from lanewise import reference

ONES = 2**32 - 1


def tail(k, rate, upper):
    """P(X > k) or P(X ≤ k): the gamma density of shape k + 1, integrated away from the rate."""
    with mpmath.workdps(45):
        rate, direction = mpmath.mpf(rate), -1 if upper else 1
        peak = k * mpmath.log(rate) - rate - mpmath.loggamma(k + 1)
        width = 1 / (abs(k / rate - 1) + mpmath.sqrt(k) / rate)
        ends = [min(n * width, rate) if upper else n * width for n in (0, 1, 3, 8, 20, 50)]

        def density(t):
            step = direction * t
            return mpmath.exp(k * mpmath.log1p(step / rate) - step)

        area = mpmath.quad(density, sorted(set(ends)), method="gauss-legendre", maxdegree=3)
        return float(area * mpmath.exp(peak))


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((ONES,) * 4, (ONES, ONES), (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    ],
)
def test_philox_known_answers(counter, key, words):
    assert tuple(reference.philox(counter, key).tolist()) == words


def test_known_samples():
    counts = reference.poisson([0.5, 4, 4, 30, 1000, 1e6, 1e12], seed=42)
    assert counts.tolist() == [1, 4, 1, 28, 1072, 999552, 1000000034864]


def test_which_words_an_index_takes():
    hi, lo = (reference.philox((5, 6, half, 7), (8, 9)).tolist() for half in (0, 1))
    bits = reference.uniform_bits(9 * 2**32 + 8, 7, [4 * (6 * 2**32 + 5) + i for i in range(4)])
    assert bits.tolist() == [h * 2**32 + low for h, low in zip(hi, lo, strict=True)]


def test_a_tile_has_the_positions_of_its_part_of_the_frame():
    tile = SimpleNamespace(origin=(1, 2), frame=(5, 7))
    assert reference.positions((2, 2), 100, tile).tolist() == [[109, 110], [116, 117]]
    assert reference.positions((2,), 2**64 - 2).tolist() == [2**64 - 2, 2**64 - 1]
    with pytest.raises(ValueError, match="offset"):
        reference.positions((3,), 2**64 - 2)


@pytest.mark.parametrize("rate", [1e-15, 0.3, 7.0, 60.5, 800.0, 1999.0, 2000.0])
def test_tails_against_sums_of_the_mass_function(rate):
    with mpmath.workdps(60):
        mass, below, cdf, sf = mpmath.exp(-rate), 0, [], []
        for k in range(int(rate + 10 * math.sqrt(rate) + 15)):
            below, mass = below + mass, mass * rate / (k + 1)
            cdf.append(float(below))
            sf.append(float(1 - below))
    for function, expected in [(reference.POISSON.cdf, cdf), (reference.POISSON.sf, sf)]:
        k = np.flatnonzero(np.array(expected) > 1e-22)
        np.testing.assert_allclose(function(k, rate), np.array(expected)[k], rtol=1e-11)


@pytest.mark.parametrize("rate", [2500.5, 1e4, 1e6, 1e8, 1e12, 1e16, 2**60 + 1, 2.0**62])
def test_tails_against_the_integral_of_the_gamma_density(rate):
    for z in (-9.5, -5, -0.3, 0, 1, 5, 9.5):
        k = int(rate) + int(z * math.sqrt(rate))
        function = reference.POISSON.sf if z > 0 else reference.POISSON.cdf
        assert function(k, rate) == pytest.approx(tail(k, rate, z > 0), rel=1e-12, abs=0)


@pytest.mark.parametrize("rate", [0.0, 5e-324, 0.01, 9.0, 1999.0, 1e7, 2.0**62])
def test_a_count_is_allowed_and_its_neighbours_are_not(rate):
    counts = reference.poisson(rate, samples=500, seed=3)
    bits = reference.uniform_bits(3, 0, np.arange(500))
    assert reference.POISSON.allows(counts, bits, rate).all()
    for other in (counts - 1, counts + 1):
        assert not reference.POISSON.allows(other, bits, rate, band=0).any()
    assert reference.poisson_accepts(counts, rate, samples=500, seed=3).all()
    assert not reference.poisson_accepts(counts + 2, rate, samples=500, seed=3).any()


@pytest.mark.parametrize("k", [2, 25])
def test_either_neighbour_is_allowed_only_within_the_band(k):
    lower = k < 9
    step = float((reference.POISSON.cdf if lower else reference.POISSON.sf)(k, 9.0))
    for distance, allowed in [(0.5e-10, 2), (-0.5e-10, 2), (2e-10, 1), (-2e-10, 1)]:
        bits = int(step * (1 + distance) * 2**64)
        bits = bits if lower else 2**64 - 1 - bits
        assert reference.POISSON.allows([k - 1, k, k + 1, k + 2], bits, 9.0).sum() == allowed


def test_invalid_rates_and_narrow_types():
    rates = [1e6, -1.0, np.nan, 2.0**63]
    assert reference.poisson(rates, dtype="int8", invalid="mark").tolist() == [127, -1, -1, -1]
    with pytest.raises(ValueError, match=r"\(1,\) is -1"):
        reference.poisson(rates)
