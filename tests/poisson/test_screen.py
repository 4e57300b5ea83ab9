"""Each bound in docs/count-bounds.md on the screening pass, and then its verdicts."""

import numpy as np
import pytest
from ops.judge import mostly_slow
from poisson.probe import TARGETS, bits_at, on, probe, steps
from scipy import special

from lanewise import reference
from lanewise.formats import FORMATS
from lanewise.kernels.sampling import poisson
from lanewise.kernels.sampling.coefficients import ROUGH_SKEW
from lanewise.kernels.sampling.counts import LEAST_TAIL, UNDECIDED, rough_normal_quantile
from lanewise.kernels.sampling.elementary import exp_minus
from lanewise.kernels.schedules.sample import RegisterBatch
from lanewise.lang import F64, I32, U32, Variable, constant, loop, maximum, multiply_add, where

EPSILON = 2.0**-24
NORMAL_ERROR = 3e-7
RUN = 4096

RATE_TYPES = ["float32", "float64", "int64"]


def rates_between(low, high, count, dtype):
    """Evenly in the logarithm, with the values next to both ends."""
    rates = np.geomspace(low, high, count).astype(dtype)
    if dtype == "int64":
        return np.unique([*rates, high - 1])
    return np.append(rates, np.nextafter(rates[[0, -1]], rates[[-1, 0]]))


def worst_in_run(first, w, slope, curve):
    """The error of the normal quantile over `RUN` words, against a parabola through the truth."""
    worst = Variable(constant(0, F64, first.width))
    for n in loop(0, RUN):
        step = n.to(I32).to(F64) - (RUN - 1) / 2
        error = abs(
            rough_normal_quantile(first + n.to(U32)).to(F64) - (w + step * (slope + step * curve))
        )
        worst.value = maximum(where(error == error, error, 1), worst.value)
    return worst.value


@pytest.mark.parametrize("every", mostly_slow([101, 1], 101))
@pytest.mark.parametrize("target", TARGETS)
def test_normal_quantile_of_every_word(target, every):
    if every == 1 and target == "scalar":
        every = (
            7  # Its arithmetic is that of a vector target without fusing, at a quarter the speed.
        )
    edge = int(LEAST_TAIL * 2**32)
    first = np.arange(edge, 2**32 - edge, RUN)
    first = np.append(first[::every], first[-1])
    w = special.ndtri((first + RUN / 2) / 2**32)
    slope = np.sqrt(2 * np.pi) * np.exp(w * w / 2) / 2**32
    with on(target):
        worst = probe(worst_in_run, "float64", first.astype("u4"), w, slope, w * slope**2 / 2)
    # The low word moves u by up to half a word; the parabola is off by under 1e-9.
    assert ((worst + slope * 0.51 + 1e-9) / (w * w + 2)).max() <= NORMAL_ERROR


@pytest.mark.parametrize("target", TARGETS)
def test_far_tails_have_no_normal_quantile(target):
    edge = int(LEAST_TAIL * 2**32)
    words = np.arange(-edge + 1, edge).astype("u4")
    with on(target):
        assert np.isnan(probe(rough_normal_quantile, "float32", words)).all()


def series(rate, w):
    """The expansion in float64, less the rate, and the bound on its error."""
    y, t = w / np.sqrt(rate), w * w + 2
    a, b, c = (np.polyval(terms[::-1], y) for terms in ROUGH_SKEW)
    bound = t * (8e-4 * (t / rate) ** 2 + 1e-9 * np.sqrt(rate))
    return np.sqrt(rate) * w + t * a + (b + t * c) / rate, bound


def test_series_against_the_continuous_quantile():
    rate, z = np.meshgrid(np.geomspace(8 - 8 * EPSILON, 1e4, 400), np.linspace(-3.8, 3.8, 1200))
    x = np.maximum(rate + np.sqrt(rate) * z + (z * z + 2) / 6, 0.1)
    w = -special.ndtri(special.gammainc(x, rate))
    assert w[0].max() < -3.488 and w[-1].min() > 3.488
    excess, bound = series(rate, w)
    assert (abs(rate + excess - x) / bound)[abs(w) <= 3.488].max() <= 1


def test_series_at_the_steps_of_large_rates():
    rate, k, upper, tail = steps(np.geomspace(1e4, 2**29, 300), 3.5, 300)
    excess, bound = series(rate, np.where(upper, -1, 1) * special.ndtri(tail))
    assert (abs(excess - (k - rate)) / bound).max() <= 1


def rough_exp(rate):
    return exp_minus(rate, 6, multiply_add)


@pytest.mark.parametrize("target", TARGETS)
def test_rough_exponential(target):
    rates = np.concatenate([np.linspace(0, 8, 10**6), np.geomspace(EPSILON, 1, 10**5)], dtype="f4")
    with on(target):
        ratio = probe(rough_exp, "float32", rates) / np.exp(-rates.astype("f8"))
    assert abs(ratio - 1).max() <= 24 * EPSILON


def share_of_margin(rate, high, k):
    whole, excess, margin = poisson.estimate(rate, rough_normal_quantile(high))
    return abs((whole - k).to(F64) + 0.5 + excess.to(F64)) / margin.to(F64)


@pytest.mark.parametrize("dtype", mostly_slow(RATE_TYPES, "float32", "float64"))
@pytest.mark.parametrize("target", TARGETS)
def test_estimate_at_a_step_is_within_its_margin(target, dtype):
    rate, k, upper, tail = steps(rates_between(8, 2**29 - 64, 2000, dtype), 3.6, 150)
    high, inside = (bits_at(upper, tail) >> 32).astype("u4"), tail > LEAST_TAIL
    with on(target):
        shares = probe(share_of_margin, "float64", rate, high, k.astype("i4"))
    assert 0.3 < shares[inside].max() < 0.85


def screen(rate, high):
    sampler = poisson.Poisson((), FORMATS["int32"], marks_invalid=False)
    return sampler.screen(RegisterBatch(None, high, lambda *kind: high, [rate])).value


def assert_right_where_decided(rate, high):
    """For any low word. Gives the share that was decided."""
    counts = probe(screen, "int32", rate, high)
    rate, high = np.broadcast_arrays(rate, high)
    decided = counts != UNDECIDED
    for low in 0, 2**32 - 1:
        bits = high[decided].astype("u8") << 32 | low
        # Right even against a band turned inwards, so the exact pass has no choice to make.
        right = reference.POISSON.allows(counts[decided], bits, rate[decided], band=-1e-10)
        assert right.all(), (rate[decided][~right], bits[~right])
    return decided.mean()


@pytest.mark.parametrize("dtype", mostly_slow(RATE_TYPES, "float32", "float64"))
@pytest.mark.parametrize("target", TARGETS)
def test_words_that_close_in_on_each_step(target, dtype):
    rates = [rates_between(1 if dtype == "int64" else 1e-7, 8, 150, dtype)]
    rates += [rates_between(8, 100, 60, dtype), rates_between(100, 2**30, 40, dtype)]
    rate, _, upper, tail = steps(np.concatenate(rates), 5, 24)
    distances = np.unique(np.rint(2 ** np.arange(-2, 26, 1.0)).astype("i8"))
    words = (bits_at(upper, tail) >> 32).astype("i8")[:, None] + [*distances, *-distances]
    with on(target):
        decided = assert_right_where_decided(rate[:, None], words.clip(0, 2**32 - 1).astype("u4"))
    assert 0.2 < decided < 0.8


@pytest.mark.parametrize("dtype", mostly_slow(RATE_TYPES, "float32", "float64"))
@pytest.mark.parametrize("target", TARGETS)
def test_extreme_words_and_rates(target, dtype):
    near = [n * 2**power + d for n in (1, 3) for power in range(31) for d in (-1, 0, 1)]
    words = np.array([*near, *(-n for n in near), *(2**31 + n for n in near)]).astype("u4")
    rates = [0, 1, 7, 8, 9, 2**24 + 1, 2**29 - 17, 2**29 - 1, 2**29, 2**31, 2**32 + 9, 2**62]
    if dtype != "int64":
        tiny = np.finfo(dtype).smallest_subnormal
        rates += [-0.0, tiny, 1e-30, EPSILON, 1e-5, 8 - 1e-15, 8 - 4e-7, 9 - 1e-15, 2**20 - 1e-9]
    with on(target):
        assert assert_right_where_decided(np.array(rates, dtype)[:, None], words) > 0.2


@pytest.mark.parametrize("dtype", mostly_slow(RATE_TYPES, "float32", "float64"))
@pytest.mark.parametrize("target", TARGETS)
def test_an_invalid_rate_is_never_decided(target, dtype):
    rates = [-1, -20, -(2**29), 20 - 2**32, -(2**63), 2**62 + 2**40]
    if dtype != "int64":
        rates += [np.nan, -np.nan, np.inf, -np.inf, -np.finfo(dtype).smallest_subnormal, -1e-30]
    rates = np.array([*rates, 2, 50], dtype)
    words = np.linspace(0, 2**32 - 1, 500).astype("u4")
    with on(target):
        counts = probe(screen, "int32", rates, words[:, None])
    assert (counts[:, :-2] == UNDECIDED).all()
    assert (counts[:, -2:] >= 0).mean() > 0.98


@pytest.mark.parametrize(
    ("rate", "most"), [(1, 2e-4), (4, 4e-4), (8, 2e-3), (32, 7e-4), (1e3, 7e-4), (1e6, 5e-3)]
)
def test_few_samples_are_left_undecided(rate, most):
    random = np.random.default_rng(0)
    rates = random.uniform(rate, 2 * rate, 10**6).astype("f4")
    counts = probe(screen, "int32", rates, random.integers(2**32, size=10**6, dtype="u4"))
    assert 0 < (counts == UNDECIDED).mean() < most
