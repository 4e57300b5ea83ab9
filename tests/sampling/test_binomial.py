"""`binomial`: its reference, the margins of its screen, its exact step, and whole calls."""

from functools import cache

import mpmath as mp
import numpy as np
import pytest
from ops.judge import DEFAULT_TARGET, assert_same, mostly_slow
from poisson.probe import TARGETS, bits_at, on, probe
from sampling import binomial_series

import lanewise as lw
from lanewise import reference
from lanewise.formats import FORMATS
from lanewise.kernels.sampling import binomial
from lanewise.kernels.sampling.coefficients import BINOMIAL_SKEW
from lanewise.kernels.sampling.counts import LEAST_TAIL, UNDECIDED, rough_normal_quantile
from lanewise.kernels.schedules.sample import RegisterBatch
from lanewise.lang import F32, F64

BINOMIAL = reference.BINOMIAL
SAMPLER = binomial.Binomial((FORMATS["int64"], FORMATS["float64"]), FORMATS["int64"], False)
DENSITIES = pytest.mark.parametrize("count", mostly_slow([150, 3000], 150))


def parameters(count, low, high, seed=0):
    """n and p whose mean is from `low` to `high`, with p near 0, near 1/2 and between."""
    random = np.random.default_rng(seed)
    mean = np.geomspace(low, high, count)
    p = np.choose(
        random.integers(4, size=count),
        [0.5, *random.uniform(0, 0.5, (2, count)), 10 ** random.uniform(-15, -1, count)],
    )
    n = np.ceil(mean / p).clip(1, 2**53)
    return n.astype("int64"), np.nextafter(mean / n, 1).clip(0, 0.5)


def steps(n, p, reach, count):
    """Flat arrays: n, p, k, whether F(k - 1) is above 1/2, and its nearer tail."""
    n, p, z = n[:, None], p[:, None], np.linspace(-reach, reach, count)
    k = (n * p + np.sqrt(n * p * (1 - p)) * z + (1 - 2 * p) * z * z / 6).clip(1, n).astype("int64")
    fresh = np.diff(k, prepend=0) != 0
    n, p, k = (x[fresh] for x in np.broadcast_arrays(n, p, k))
    below, above = BINOMIAL.cdf(k - 1, n, p), BINOMIAL.sf(k - 1, n, p)
    return n, p, k, above < below, np.minimum(below, above)


def true_tail(k, n, p):
    """The nearer tail, by summing terms or, where they are too many, by integrating."""
    k, n, p, is_upper = mp.mpf(k), mp.mpf(n), mp.mpf(p), k >= n * p
    std, way = mp.sqrt(n * p * (1 - p)), 1 if is_upper else -1
    if std > 50:
        scale = mp.loggamma(n + 1) - mp.loggamma(k + 1) - mp.loggamma(n - k)
        return is_upper, -way * mp.quad(
            lambda t: mp.exp(scale + k * mp.log(t) + (n - k - 1) * mp.log1p(-t)),
            [p - way * x * std / n for x in (0, 1, 3, 13)],
            method="gauss-legendre",
        )
    j, total = k + is_upper, 0
    term = mp.binomial(n, j) * p**j * mp.exp((n - j) * mp.log1p(-p))
    while term > total * 1e-20:
        total += term
        term *= (n - j) / (j + 1) * p / (1 - p) if is_upper else j / (n - j + 1) * (1 - p) / p
        j += way
    return is_upper, total


CASES = [(20, 0.3), (3900, 0.5), (4100, 0.5), (2**53, 1e-13), (10**9, 1 - 9e-7), (2**53, 0.3)]


@pytest.mark.parametrize("case", mostly_slow(CASES, (20, 0.3), (4100, 0.5)))
def test_the_reference_agrees_with_mpmath(case):
    n, p = case
    for z in -9, -0.01, 1, 9:
        k = int(np.clip(n * p + z * (n * p * (1 - p)) ** 0.5, 0, n - 1))
        with mp.workdps(50):
            is_upper, tail = true_tail(k, n, p)
        found = (BINOMIAL.sf if is_upper else BINOMIAL.cdf)(k, n, p)
        assert found == pytest.approx(float(tail), rel=5e-12, abs=0)


@pytest.mark.slow
def test_the_series_is_the_derived_one():
    assert binomial_series.coefficients() == BINOMIAL_SKEW


def share_of_margin(mean, p, high, k):
    whole, excess, margin = binomial.estimate(mean, p.to(F32), rough_normal_quantile(high))
    return abs((whole - k).to(F64) + 0.5 + excess.to(F64)) / margin.to(F64)


@cache
def expanded_steps(count):
    ranges = parameters(count, 8, 2**29 - 64), parameters(4 * count, 8, 100)
    return steps(*np.concatenate(ranges, axis=1), 3.7, 60)


@DENSITIES
@pytest.mark.parametrize("target", TARGETS)
def test_estimate_at_a_step_is_within_its_margin(target, count):
    n, p, k, upper, tail = expanded_steps(count)
    high = (bits_at(upper, tail) >> 32).astype("u4")
    with on(target):
        shares = probe(share_of_margin, "float64", n * p, p, high, k.astype("i4"))
    assert 0.25 < shares[tail > LEAST_TAIL].max() < 0.5


def screen(n, p, high):
    return SAMPLER.screen(RegisterBatch(None, high, lambda *kind: high, [n, p])).value


@DENSITIES
@pytest.mark.parametrize("target", TARGETS)
def test_a_sum_is_undecided_within_half_its_margin_of_a_step(target, count):
    """So its error is under half the margin. Well outside the margin, it is decided."""
    n, p, k, upper, tail = steps(*parameters(count, 1e-3, 7.999), 12, 100)
    n, p, k, step = (x[tail > 2.0**-12] for x in (n, p, k, np.where(upper, 1 - tail, tail)))
    for distance, expected in (-1.5, k - 1), (-0.5, UNDECIDED), (0.5, UNDECIDED), (1.5, k):
        high = ((step + distance * binomial.SUM_MARGIN) * 2**32).astype("u4")
        with on(target):
            assert (probe(screen, "int32", n, p, high) == expected).all(), distance


def assert_settled(n, p, bits):
    words = (bits >> 32).astype("u4"), bits.astype("u4")
    counts = probe(SAMPLER.quantile, "int64", *words, n, p)
    assert BINOMIAL.allows(counts, bits, n, p, band=2e-11).all()
    return counts


@DENSITIES
@pytest.mark.parametrize("target", TARGETS)
def test_the_exact_step_on_both_sides_of_each_step(target, count):
    """Its band is a fifth of the documented one, and all targets give the same counts."""
    ranges = [parameters(count // 6, *ends) for ends in ((1e-9, 2**52), (1, 1000), (470, 490))]
    n, p, _, upper, tail = steps(*np.concatenate(ranges, axis=1), 9.2, 25)
    bits = bits_at(upper, tail * np.array([[1 - 3e-11], [1 + 3e-11]]))
    n = n.astype("int64")
    with on(target):
        counts = assert_settled(n, p, bits)
        assert_settled(n, 1 - p, ~bits)
    with on(*DEFAULT_TARGET):
        assert_same(counts, assert_settled(n, p, bits))


def test_the_exact_step_at_both_ends():
    n, p = (x[:, None] for x in parameters(60, 1e-12, 2**52))
    bits = np.append(np.uint64(0), np.uint64(1) << np.arange(0, 64, 3, dtype="uint64"))
    assert_settled(n, p, np.append(bits, ~bits))


@pytest.mark.parametrize("target", TARGETS)
def test_mixed_parameters_give_the_reference_counts(target):
    n, p = parameters(6001, 1e-4, 2**52)
    order = np.random.default_rng(1).permutation(n.size)
    n, p = n[order], np.where(order % 3, p[order], 1 - p[order])
    with on(target):
        counts = lw.binomial(n, p, seed=5, offset=3)
    assert reference.binomial_accepts(counts, n, p, seed=5, offset=3).all()
    with on(*DEFAULT_TARGET):
        assert_same(counts, lw.binomial(n, p, seed=5, offset=3))


def test_extreme_parameters():
    n = np.repeat([0, 1, 7, 2**31 - 1, 2**31, 2**53], 500)
    for p, share in (0.0, 0), (-0.0, 0), (5e-324, 0), (1e-300, 0), (1.0, 1):
        assert (lw.binomial(n, np.full(n.size, p), seed=1) == share * n).all()


@pytest.mark.parametrize("types", mostly_slow(["f4 f4", "u2 f2", "f8 ?", "u8 f8"], "f4 f4"))
def test_any_real_types_broadcast_and_may_be_overwritten(types):
    n, p = map(np.ndarray.astype, (np.arange(900), np.linspace(0, 1, 7)[:, None]), types.split())
    n = np.tile(n, (7, 1))
    expected = reference.binomial(n, p, seed=2, dtype=n.dtype)
    assert_same(expected, lw.binomial(n, p, seed=2, dtype=n.dtype, out=n))


@pytest.mark.parametrize(
    ("n", "p", "message"),
    [
        ([3, -1], [0.5, 0.5], r"n\[1\] is -1, but n must be a whole number"),
        ([3, 2**53 + 1], [0.5, 0.5], r"n\[1\] is 9007199254740993"),
        ([3, 2.5], [0.5, 0.5], r"n\[1\] is 2.5"),
        ([3, np.inf], [0.5, 0.5], r"n\[1\] is inf"),
        ([3, 3], [0.5, np.nan], r"p\[1\] is nan, but p must be from 0 to 1"),
        ([3, 3], [0.5, 1 + 2**-52], r"p\[1\] is 1.0000000000000002"),
        ([3, 3], [0.5, -5e-324], r"p\[1\] is -5e-324"),
    ],
)
def test_invalid_parameters_are_refused_or_marked(n, p, message):
    out = np.full(2, 77)
    with pytest.raises(ValueError, match=message):
        lw.binomial(n, p, out=out)
    assert (out == 77).all()
    assert lw.binomial(n, p, invalid="mark", seed=1).tolist() == [lw.binomial(3, 0.5, seed=1), -1]
