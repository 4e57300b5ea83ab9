"""Binomial counts.

Both steps count the rarer outcome, so that p is at most 1/2. Where that is failure, they turn u
into 1 - u, and subtract the count from n.
"""

from __future__ import annotations

from lanewise.kernels.elementary import Step, polynomial, unfused
from lanewise.kernels.sampling import counts
from lanewise.kernels.sampling.coefficients import BINOMIAL_SKEW
from lanewise.kernels.sampling.counts import CountSampler, RoughQuantile, Tail
from lanewise.kernels.sampling.elementary import exp_minus, nearest
from lanewise.kernels.sampling.philox import BINOMIAL
from lanewise.kernels.sampling.sampler import Batch, Column, Constraint
from lanewise.lang import (
    F32,
    F64,
    I32,
    I64,
    U32,
    Lanes,
    Variable,
    all_ones,
    any_lane,
    constant,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    when,
    where,
)

SUM_MARGIN, SKEW_MARGIN, ROUNDING_MARGIN = 2.0**-16, 2e-3, 7e-7
# Below this mean, P(X = 0) is still a normal float64.
EXACTLY_SUMMED_BELOW, _MOST_TERMS = 480, 1024
# The screen keeps the series as far as this power of 1/sigma.
_ROUGH_ORDER = 3


class Binomial(CountSampler):
    names, kinds = ("n", "p"), BINOMIAL

    @property
    def domain(self) -> tuple[Constraint, Constraint]:
        format = self.widenings[0].target
        # A float this large is a whole number, so adding it to a smaller one rounds that.
        large = 2.0**format.fraction_bits

        def is_count(n: Lanes) -> Lanes:
            in_range = (n >= 0) & (n <= 2**53)
            if format.is_integer:
                return in_range
            return in_range & ((n >= large) | (n + large - large == n))

        return (
            Constraint((0,), is_count, "n must be a whole number from 0 to 2**53"),
            Constraint((1,), lambda p: (p >= 0) & (p <= 1), "p must be from 0 to 1"),
        )

    def screen(self, batch: Batch) -> Column:
        high, given = batch.words(BINOMIAL[0]), batch.parameters
        mean, chance, mirror = batch.column(F64), batch.column(F32), batch.column(I32)
        for _ in batch.tiles():
            valid, n, p, is_flipped = self._rarer(*(column.value for column in given))
            # A mean of -1 is neither summed nor expanded.
            mean.value = where(valid & ~(is_flipped & (n >= 2**31)), n * p, -1)
            chance.value = where(valid, p, 0).to(F32)
            mirror.value = where(is_flipped & valid, minimum(n, 2**31 - 1), -1).to(I32)
            high.value ^= all_ones(is_flipped, U32)
        rarer = counts.screen_by_mean(
            batch,
            mean,
            high,
            lambda w: _screen_expansion(mean.value, chance.value, w),
            lambda: _screen_sum(mean.value, chance.value, high.value),
        )
        for _ in batch.tiles():
            count, total = rarer.value, mirror.value
            rarer.value = where((count | total) < 0, count, total - count)
        return rarer

    def quantile(self, high: Lanes, low: Lanes, *parameters: Lanes) -> Lanes:
        valid, n, p, is_flipped = self._rarer(*parameters)
        flip = all_ones(is_flipped, U32)
        tail, is_small = Tail.of(high ^ flip, low ^ flip), n * p < EXACTLY_SUMMED_BELOW
        small, large = valid & is_small, valid & ~is_small
        count = Variable(constant(0, I64, n.width))
        with when(any_lane(small)):
            # Any smaller p gives a count of 0 too, and this one is safe to divide by.
            count.value = _exact_sum(
                where(small, n, 0), maximum(where(small, p, 0), 2.0**-200), tail
            )
        with when(any_lane(large)):
            expanded = _exact_expansion(where(large, n, 2**20), where(large, p, 0.5), tail)
            count.value = where(large, expanded, count.value)
        mirrored = where(valid, n, 0).to(I64) - count.value
        return where(valid, where(is_flipped, mirrored, count.value), counts.INVALID)

    def _rarer(self, n: Lanes, p: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
        """Whether both are valid, n, the lesser of p and 1 - p, and whether that is 1 - p."""
        for_n, for_p = self.domain
        valid, p = for_n.holds(n) & for_p.holds(p), p.to(F64)
        return valid, n.to(F64), minimum(p, 1 - p), p > 0.5


def skew(w: Lanes, inverse_std: Lanes, s: Lanes, order: int, step: Step) -> Lanes:
    """The continuous quantile less np + 1/2 + sigma·w, to a power of 1/sigma. s is q - p.

    With y = w / sigma it is w²·A(y) + B0(y) + B1(y) / sigma² + B2(y) / sigma⁴ and so on. Each
    coefficient of those is a polynomial in s², times s if its power of y is even.
    """
    y, square, groups = w * inverse_std, s * s, []
    for group, rows in enumerate(BINOMIAL_SKEW):
        kept = rows[: max(order + 1 - 2 * max(group - 1, 0), 0)]
        if terms := [polynomial(square, row, step) for row in kept]:
            even, odd = (polynomial(y * y, terms[first::2], step) for first in (0, 1))
            groups.append(step(s, even, y * odd))
    leading, *others = groups
    return step(w * w, leading, polynomial(inverse_std * inverse_std, others, step))


def estimate(mean: Lanes, p: Lanes, w: Lanes) -> RoughQuantile:
    whole, fraction = counts.rough_split(mean)
    variance = mean.to(F32) * (1 - p)
    std, inverse = sqrt(variance), 1 / variance
    correction = skew(w, std * inverse, multiply_add(p, -2, 1), _ROUGH_ORDER, multiply_add)
    t = multiply_add(w, w, 2)
    g = t * inverse
    margin = t * multiply_add(g * SKEW_MARGIN, g, std * ROUNDING_MARGIN)
    return RoughQuantile(whole, multiply_add(std, w, correction + fraction), margin)


def _screen_expansion(mean: Lanes, p: Lanes, w: Lanes) -> Lanes:
    return estimate(mean, p, counts.or_nan(w, ~counts.is_expanded(mean))).floor()


def _screen_sum(mean: Lanes, p: Lanes, high: Lanes) -> Lanes:
    wanted = counts.is_summed(mean)
    # Subnormal numbers are slow on some processors.
    mean, p = maximum(where(wanted, (mean + 0).to(F32), 0), 2.0**-24), maximum(p, 2.0**-40)
    first = exp_minus(mean * _log_ratio(p, 7, multiply_add), 6, multiply_add)
    inverse = 1 / (1 - p)
    rate, odds = Variable(mean * inverse), p * inverse

    def next_rate() -> Lanes:
        """(n - k)·p / q, which is kept from going below 0 once k has passed n."""
        now = rate.value
        rate.value = maximum(now - odds, 2.0**-24)
        return now

    return counts.screen_sum(first, next_rate, high, wanted, SUM_MARGIN)


def _log_ratio(p: Lanes, terms: int, step: Step) -> Lanes:
    """-log(1 - p) / p, from the series of atanh. Each term is under a ninth of the one before."""
    inverse = 1 / (2 - p)
    ratio = p * inverse
    return inverse * polynomial(ratio * ratio, [2 / (2 * k + 1) for k in range(terms)], step)


def _exact_sum(n: Lanes, p: Lanes, tail: Tail) -> Lanes:
    mean, odds = n * p, p / (1 - p)
    first = exp_minus(mean * _log_ratio(p, 17, unfused), 12)
    return tail.summed_quantile(first, mean, lambda k: (n - k) * odds, _MOST_TERMS, greatest=n)


def _exact_expansion(n: Lanes, p: Lanes, tail: Tail) -> Lanes:
    # Rounding np could move it by a whole count, so Dekker's product finds what that lost.
    (n_high, n_low), (p_high, p_low), mean = _halves(n), _halves(p), n * p
    lost = ((n_high * p_high - mean) + n_high * p_low + n_low * p_high) + n_low * p_low
    (whole, fraction), w = counts.split(mean, I64, F64), tail.normal_quantile()
    std = sqrt(mean * (1 - p))
    correction = skew(w, 1 / std, 1 - 2 * p, len(BINOMIAL_SKEW[0]), unfused)
    return whole + nearest(std * w + (correction + (fraction + lost)))[0]


def _halves(x: Lanes) -> tuple[Lanes, Lanes]:
    """Two numbers of 26 bits, whose sum is x."""
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high
