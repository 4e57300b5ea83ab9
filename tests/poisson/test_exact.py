"""The exact pass, on uniforms at the steps and at both ends, for rates from 0 to 2^62."""

from functools import cache

import numpy as np
import pytest
from ops.judge import DEFAULT_TARGET, mostly_slow
from poisson.probe import TARGETS, bits_at, on, probe, steps

from lanewise import reference
from lanewise.formats import FORMATS
from lanewise.kernels.sampling.counts import INVALID
from lanewise.kernels.sampling.poisson import EXACTLY_SUMMED_BELOW as SUMMED_BELOW
from lanewise.kernels.sampling.poisson import Poisson

# A tenth of what the docs allow, and as much as the reference vouches for.
BAND = 1e-11
RATE_TYPES = mostly_slow(["float64", "float32", "int64"], "float64")


def settled(rate, bits):
    quantile = Poisson((), FORMATS["int64"], marks_invalid=False).quantile
    return probe(quantile, "int64", (bits >> 32).astype("u4"), bits.astype("u4"), rate)


@cache
def rates_of(dtype):
    wide = np.geomspace(SUMMED_BELOW, 2**62, 120)[:-1]
    rates = [*np.geomspace(1e-20, 1, 30), *np.linspace(1, 400, 80), *wide, SUMMED_BELOW, 2**62]
    if dtype == "int64":
        return np.array([*map(int, rates[29:]), 255, 2**53 + 1, 2**62 - 1])
    return np.array([*rates, np.nextafter(np.array(SUMMED_BELOW, dtype), 0)], dtype)


@cache
def around_steps(dtype, distances):
    rate, _, upper, tail = steps(rates_of(dtype), 9.2, 120)
    return rate[:, None], bits_at(upper[:, None], tail[:, None] * (1 + np.array(distances)))


def assert_exact(rate, bits):
    right = reference.POISSON.allows(settled(rate, bits), bits, rate, band=BAND)
    rate, bits = np.broadcast_arrays(rate, bits)
    assert right.all(), (rate[~right], bits[~right])


@pytest.mark.parametrize("dtype", RATE_TYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_both_sides_of_each_step(target, dtype):
    with on(target):
        assert_exact(*around_steps(dtype, (-1e-6, -1.1e-11, 0, 1.1e-11, 1e-6)))


@pytest.mark.parametrize("dtype", RATE_TYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_the_ends_and_the_middle_of_u(target, dtype):
    near = [0, *(2**n + d for n in range(64) for d in (-1, 0))]
    bits = np.array([*near, *(2**64 - 1 - n for n in near)], "u8")
    tiny = [] if dtype == "int64" else [-0.0, np.finfo(dtype).smallest_subnormal, 1e-38, 1e-30]
    rates = np.concatenate([np.array([0, *tiny], dtype), rates_of(dtype)])
    with on(target):
        assert_exact(rates[:, None], bits)


@pytest.mark.parametrize("target", [t for t in TARGETS if t.values[0] not in DEFAULT_TARGET])
def test_targets_pick_the_same_side_within_the_band(target):
    """One fused or misrounded operation would show here."""
    rate, bits = around_steps("float64", tuple(np.linspace(-2e-14, 2e-14, 41)))
    expected = settled(rate, bits)
    assert (expected[:, 0] != expected[:, -1]).mean() > 0.1
    with on(target):
        np.testing.assert_array_equal(settled(rate, bits), expected)


def test_a_count_does_not_depend_on_the_lanes_beside_it():
    rate, bits = map(np.ravel, np.broadcast_arrays(*around_steps("float64", (-1e-15, 0, 1e-15))))
    order = np.random.default_rng(0).permutation(rate.size)
    np.testing.assert_array_equal(settled(rate[order], bits[order]), settled(rate, bits)[order])


@pytest.mark.parametrize("target", TARGETS)
def test_invalid_rates_end_at_once(target):
    rates = np.array([np.nan, np.inf, -np.inf, -5e-324, -1, np.nextafter(2.0**62, np.inf), 1e308])
    bits = np.array([0, 1, 2**63, 2**64 - 1] * 8, "u8")
    with on(target):
        assert (settled(rates[:, None], bits) == INVALID).all()
