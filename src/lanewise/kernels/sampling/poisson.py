"""Poisson counts. Both steps take the rate exactly, as float32, float64 or int64."""

from __future__ import annotations

from lanewise.kernels.elementary import polynomial
from lanewise.kernels.sampling import counts
from lanewise.kernels.sampling.coefficients import FINE_SKEW, ROUGH_SKEW
from lanewise.kernels.sampling.counts import CountSampler, RoughQuantile, Tail
from lanewise.kernels.sampling.elementary import exp_minus, nearest
from lanewise.kernels.sampling.philox import POISSON
from lanewise.kernels.sampling.sampler import Batch, Column, Constraint
from lanewise.lang import (
    F32,
    F64,
    I64,
    Lanes,
    Variable,
    any_lane,
    constant,
    maximum,
    multiply_add,
    sqrt,
    when,
    where,
)

SUM_MARGIN, SKEW_MARGIN, ROUNDING_MARGIN = 2.0**-17, 1e-3, 5e-7
EXACTLY_SUMMED_BELOW, _MOST_TERMS = 256, 512

_RATE = Constraint(
    (0,), lambda rate: (rate >= 0) & (rate <= 2**62), "a rate must be from 0 to 2**62"
)


class Poisson(CountSampler):
    names, kinds, domain = ("rate",), POISSON, (_RATE,)

    def screen(self, batch: Batch) -> Column:
        (rate,), high = batch.parameters, batch.words(POISSON[0])
        return counts.screen_by_mean(
            batch,
            rate,
            high,
            lambda w: _screen_expansion(rate.value, w),
            lambda: _screen_sum(rate.value, high.value),
        )

    def quantile(self, high: Lanes, low: Lanes, *parameters: Lanes) -> Lanes:
        (rate,), tail = parameters, Tail.of(high, low)
        valid, is_small = _RATE.holds(rate), rate < EXACTLY_SUMMED_BELOW
        small, large = valid & is_small, valid & ~is_small
        count = Variable(constant(counts.INVALID, I64, rate.width))
        with when(any_lane(small)):
            # Any smaller rate gives a count of 0 too, and this one is safe to divide by.
            mean = maximum(where(small, rate, 0).to(F64), 2.0**-100)
            summed = tail.summed_quantile(exp_minus(mean, 12), mean, lambda k: mean, _MOST_TERMS)
            count.value = where(small, summed, count.value)
        with when(any_lane(large)):
            expanded = _exact_expansion(where(large, rate, EXACTLY_SUMMED_BELOW), tail)
            count.value = where(large, expanded, count.value)
        return count.value


def _screen_sum(rate: Lanes, high: Lanes) -> Lanes:
    wanted = counts.is_summed(rate)
    rate = maximum(where(wanted, (rate + 0).to(F32), 0), 2.0**-24)
    first = exp_minus(rate, 6, multiply_add)
    return counts.screen_sum(first, lambda: rate, high, wanted, SUM_MARGIN)


def _screen_expansion(rate: Lanes, w: Lanes) -> Lanes:
    # A rate outside the range must be left undecided. Both branches give it a margin of NaN, the
    # second by setting it to 0, which also makes it safe to convert to an integer.
    inside = counts.is_expanded(rate)
    if rate.type == F64:
        return estimate(rate, counts.or_nan(w, ~inside)).floor()
    return estimate(where(inside, rate, 0), w).floor()


def estimate(rate: Lanes, w: Lanes) -> RoughQuantile:
    whole, fraction = counts.rough_split(rate)
    root, inverse = sqrt(rate.to(F32)), 1 / rate.to(F32)
    y, t = w * (root * inverse), multiply_add(w, w, 2)
    g = t * inverse
    a, b, c = (polynomial(y, terms, multiply_add) for terms in ROUGH_SKEW)
    skew = multiply_add(t, a, multiply_add(inverse, b, multiply_add(g, c, fraction - 0.5)))
    margin = t * multiply_add(g * SKEW_MARGIN, g, root * ROUNDING_MARGIN)
    return RoughQuantile(whole, multiply_add(root, w, skew), margin)


def _exact_expansion(rate: Lanes, tail: Tail) -> Lanes:
    """The floor of the continuous quantile, which is the normal one plus a correction for skew."""
    (whole, fraction), w = counts.split(rate, I64, F64), tail.normal_quantile()
    root, inverse = sqrt(rate.to(F64)), 1 / rate.to(F64)
    y = w * (root * inverse)
    leading, *others = (polynomial(y, terms) for terms in FINE_SKEW)
    skew = w * w * leading + polynomial(inverse, others)
    return whole + nearest(root * w + (skew + (fraction - 0.5)))[0]
