"""SciPy's special functions: the error function and its kin, and the logarithm of Γ."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from lanewise.kernels.coefficients import ERF, ERF_TAIL, ERFC, LOG_GAMMA, STIRLING
from lanewise.kernels.elementary.arithmetic import (
    Pair,
    exact_product,
    exact_sum,
    nearest_integer,
    ordered_sum,
    polynomial,
    product_plus,
    unless,
)
from lanewise.kernels.elementary.exponential import Exponential
from lanewise.kernels.elementary.logarithm import log, log_of_pair
from lanewise.kernels.elementary.trigonometric import sin
from lanewise.kernels.rounding import round_for_truncation
from lanewise.lang import F64, Lanes, any_lane, clamp, constant, copysign, fma, isfinite, where

_ROOT_HALF = Fraction("0.707106781186547524400844362104849039284835937688474036588340")
# (log 2π - 1) / 2
_STIRLING_CONSTANT = 0.4189385332046727
_ROOT_PI = Fraction("1.772453850905516027298167483341145182797549456122387128213808")
# Below this erf has a series of its own. From here on, both functions come from the tail.
_SMALL = 0.5
_ERFC_VANISHES = {32: 10.125, 64: 27.25}
_ERF_SATURATES = {32: 4, 64: 6}


def erf(x: Lanes) -> Lanes:
    size = Pair.of(clamp(abs(x), _SMALL, _ERF_SATURATES[x.type.bits]))
    raised, tail = _tail(size, exact_product(size.high, size.high), ERF_TAIL)
    large = tail.scaled(raised.scale(constant(-1, x.type))).added_to(constant(1, x.type))
    return copysign(Pair.where(abs(x) < _SMALL, _series(abs(x)), large).rounded(), x)


def erfc(x: Lanes) -> Lanes:
    size = Pair.of(clamp(abs(x), _SMALL, _ERFC_VANISHES[x.type.bits]))
    raised, tail = _tail(size, exact_product(size.high, size.high), ERFC)
    beyond = raised.scale(tail.rounded())
    near_one = _series(-x).added_to(constant(1, x.type)).rounded()
    return where(abs(x) < _SMALL, near_one, where(x < 0, 2 - beyond, beyond))


def ndtr(x: Lanes) -> Lanes:
    """The normal distribution function, erfc(-x/√2) / 2. The quotient is kept as a pair."""
    limit = _ERFC_VANISHES[x.type.bits] * math.sqrt(2)
    x = clamp(x, -limit, limit)
    t = Pair.nearest(_ROOT_HALF, x).times_float(abs(x)).normalised()
    raised, tail = _tail(t, exact_product(x, x).scaled(0.5), ERFC)
    beyond = raised.scale(tail.rounded() * 0.5)
    series, slope = _series(t.high), (1 - t.high * t.high) * float(2 / _ROOT_PI)
    half_erf = Pair(t.high, series.low + t.low * slope).scaled(copysign(0.5, x))
    near_half = half_erf.added_to(constant(0.5, x.type)).rounded()
    return where(t.high < _SMALL, near_half, where(x > 0, 1 - beyond, beyond))


def gammaln(x: Lanes) -> Lanes:
    """log |Γ(x)|. Float32 is computed in float64.

    In float64 it is a sum of terms that may cancel, and within two units of the largest.
    """
    wide = x.to(F64)
    y = _log_gamma(abs(wide))

    def reflected() -> Lanes:
        turns = wide - round_for_truncation(wide, "nearest_even")
        # The sine is divided by x first, because a product of two tiny numbers would underflow.
        sinc = where(wide > -(2.0**-30), 1, abs(sin(turns * math.pi) / (wide * math.pi)))
        value = where(turns == 0, math.inf, -(log(sinc) + 2 * log(-wide)) - y)
        return where(wide < 0, value, y)

    y = unless(any_lane(wide < 0), y, reflected).to(x.type)
    return where(isfinite(x), y, x)


def _log_gamma(x: Lanes) -> Lanes:
    """Stirling's series from 8 on. Below that, Γ(x + 1) = x·Γ(x) leads to within ½ of 2."""
    is_large = x >= 8
    n, _ = nearest_integer(x)
    t = x - n
    product = constant(1, F64)
    for step in range(1, 7):
        product = where(n >= step + 2, product * (x - step), product)
    factors = Pair.where(n == 0, ordered_sum(x, x * x), Pair.of(product))
    logarithm = log_of_pair(Pair.where(is_large | (n == 1), Pair.of(x), factors))

    first, *others = LOG_GAMMA[64]
    near_two = (
        Pair(constant(first, F64), t * polynomial(t, others, fma)).normalised().times_float(t)
    )
    small = near_two.plus(logarithm.scaled(where(n < 2, -1, constant(1, F64)))).rounded()

    inverse, less_one = 1 / x, Pair(logarithm.high - 1, logarithm.low)
    series = fma(inverse, polynomial(inverse * inverse, STIRLING[64], fma), _STIRLING_CONSTANT)
    large = fma(less_one.high, x, fma(less_one.low, x, fma(less_one.rounded(), -0.5, series)))
    return where(is_large, large, where(x == 0, math.inf, small))


def _series(x: Lanes) -> Pair:
    return Pair(x, x * polynomial(x * x, ERF[x.type.bits], fma))


def _tail(x: Pair, square: Pair, table: Mapping[int, Sequence[float]]) -> tuple[Exponential, Pair]:
    """e^-x², and erfc x over that exponential's power of two.

    erfc x is e^-x² / (√π·x + g), where g falls smoothly from 1 to 0. It is a polynomial in
    u = (x - 2) / (x + 2), whose first two terms are large enough to need exact arithmetic.
    """
    type = x.high.type
    first, second, *others = table[type.bits]
    above = exact_sum(x.high, constant(2, type))
    u = 1 - 4 / above.high
    # u is only near the quotient. The remainder matters to the linear term alone.
    remainder = fma(-u, above.high, above.high - 4) + (above.low + x.low) * (1 - u)
    linear = product_plus(u, second, first)
    higher = fma(u * u, polynomial(u, others, fma), fma(remainder, second / above.high, linear.low))
    divisor = Pair.nearest(_ROOT_PI, u).times(x).plus(Pair(linear.high, higher))
    raised = Exponential.of_pair(square.scaled(-1))
    return raised, raised.significand().over(divisor)
