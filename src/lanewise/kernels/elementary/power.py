"""A float to the power of a float."""

from __future__ import annotations

import math
from fractions import Fraction

from lanewise.kernels.coefficients import ROUGH_EXP2, ROUGH_LOG2
from lanewise.kernels.elementary.arithmetic import (
    Pair,
    exact_sum,
    is_outside,
    nearest_integer,
    polynomial,
    power_of_two,
    unless,
)
from lanewise.kernels.elementary.exponential import exp
from lanewise.kernels.elementary.logarithm import LOG_OF_2, log, split
from lanewise.kernels.rounding import round_for_truncation
from lanewise.lang import (
    F32,
    F64,
    I32,
    I64,
    Lanes,
    Variable,
    any_lane,
    clamp,
    constant,
    isfinite,
    isnan,
    loop,
    multiply_add,
    otherwise,
    redone,
    signbit,
    sqrt,
    when,
    where,
)

_FRACTION_BITS, _BIAS = 52, 1023
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
# Adding this to a small float rounds it to an integer, which the low bits of the sum then hold.
_SHIFTER, _SHIFTER_BITS = 1.5 * 2.0**52, 0x4338 << 48
# The estimate of a float32 power is within 2^-37.5 of it, and the slow way within 2^-44.
_MARGIN = 2.0**-36
_MOST_FACTORS = 8


def power(x: Lanes, y: Lanes) -> Lanes:
    """The special cases are those of C's `pow`. A power that the type can hold is exact."""
    size = abs(x)
    magnitude = _float32_power(size, y) if x.type == F32 else _float64_power(size, y)
    is_special = ~(x > 0) | ~isfinite(x + y)
    return unless(any_lane(is_special), magnitude, lambda: _with_special_cases(x, y, magnitude))


def power_by_number(x: Lanes, y: Lanes) -> Lanes:
    """`power`, where all lanes have one exponent, so that a branch can take a shorter way.

    NumPy too takes a square, a square root or a reciprocal.
    """
    n, result, is_left = y[0], Variable(x), Variable(constant(0, I32, x.width) != 0)
    with when((n == 2) | (n == 0.5) | (n == -1)):
        result.value = where(n == 2, x * x, where(n == 0.5, sqrt(x), 1 / x))
    with otherwise():
        with when(_is_whole(n) & (n != 0) & (abs(n) <= _MOST_FACTORS)):
            result.value, is_left.value = _by_multiplying(x, n)
        with otherwise():
            is_left.value = ~is_left.value
    with when(any_lane(is_left.value)):
        result.value = where(is_left.value, power(x, y), result.value)
    return result.value


def _by_multiplying(x: Lanes, n: Lanes) -> tuple[Lanes, Lanes]:
    """x to a small whole power, and the lanes in which that may have overflowed or underflowed."""
    wide = x.to(F64)
    high, low = Variable(wide), Variable(constant(0, F64, x.width))
    for _ in loop(1, abs(n).to(I32)):
        if x.type == F32:
            high.value *= wide
        else:
            product = Pair(high.value, low.value).short_times(x)
            high.value, low.value = product.high, product.low
    with when(n < 0):
        one, divisor = Pair.of(constant(1, F64)), Pair(high.value, low.value)
        inverse = Pair.of(1 / divisor.high) if x.type == F32 else one.over(divisor)
        high.value, low.value = inverse.high, inverse.low
    if x.type == F32:
        return high.value.to(F32), constant(0, I32, x.width) != 0
    is_zero = (x == 0) & (n > 0)
    y = where(is_zero, high.value, high.value + low.value)
    return y, is_outside(abs(x), 2.0**-100, 2.0**100) & ~is_zero


def _float32_power(x: Lanes, y: Lanes) -> Lanes:
    """It is exp(y·log x) in float64, rounded. A cheaper estimate nearly always rounds the same."""
    k, f = (part.to(F64) for part in split(x))
    s = f / (2 + f)
    logarithm = multiply_add(s, polynomial(s * s, ROUGH_LOG2[64], multiply_add), k)
    exponent = clamp(logarithm * y.to(F64), -160, 160)
    whole, field = nearest_integer(exponent, offset=_BIAS)
    estimate = polynomial(exponent - whole, ROUGH_EXP2[64], multiply_add) * power_of_two(field)
    least, greatest = ((estimate * (1 + sign * _MARGIN)).to(F32) for sign in (-1, 1))
    in_doubt = (least < greatest) | (x > 0) & (x < 2.0**-126)

    def slowly(x: Lanes, y: Lanes) -> list[Lanes]:
        return [exp(y.to(F64) * log(x.to(F64))).to(F32)]

    return redone(in_doubt, [least], slowly, x, y)[0]


def _with_special_cases(x: Lanes, y: Lanes, magnitude: Lanes) -> Lanes:
    size = abs(x)
    is_limit = (size == 0) | ~isfinite(x) | ~isfinite(y)
    limit = where((size > 1) ^ (y < 0), constant(math.inf, x.type), 0)
    magnitude = where(size == 1, 1, where(is_limit, limit, magnitude))

    is_odd = _is_whole(y) & ~_is_whole(y * 0.5)
    signed = where(signbit(x) & is_odd, -magnitude, magnitude)
    is_complex = (x < 0) & isfinite(x) & ~_is_whole(y)
    signed = where(is_complex | isnan(x) | isnan(y), math.nan, signed)
    return where((y == 0) | (x == 1), 1, signed)


def _is_whole(x: Lanes) -> Lanes:
    return round_for_truncation(x, "nearest_even") == x


def _series(x: Pair, coefficients: list[Fraction], precise: int) -> Pair:
    """Horner's rule. Only the first `precise` terms are large enough to need the low halves."""
    tail = constant(float(coefficients[-1]), F64)
    for coefficient in reversed(coefficients[precise:-1]):
        tail = tail * x.high + float(coefficient)
    total = Pair.of(tail)
    for coefficient in reversed(coefficients[:precise]):
        total = total.times(x).plus(Pair.nearest(coefficient, tail))
    return total


def _float64_power(x: Lanes, y: Lanes) -> Lanes:
    """exp(y·log x). The exponential magnifies the logarithm's error up to 745 times."""
    # No logarithm but that of 1 is so small that a larger `y` would change the result.
    exponent = _log(x).times(Pair.of(clamp(y, -(2.0**70), 2.0**70)))
    high = clamp(exponent.high, -760, 760)
    shifted = high * (1 / float(LOG_OF_2)) + _SHIFTER
    reduced = Pair(high, where(high == exponent.high, exponent.low, 0)).plus(
        Pair.nearest(LOG_OF_2, x).times(Pair.of(_SHIFTER - shifted))
    )
    taylor = [Fraction(1, math.factorial(n)) for n in range(15)]
    near_one = _series(exact_sum(reduced.high, reduced.low), taylor, precise=2)
    # The power of two is applied in two halves, because it may lie outside float64's range.
    twos = shifted.view(I64) - _SHIFTER_BITS
    first, second = (
        ((n + _BIAS) << _FRACTION_BITS).view(F64) for n in (twos >> 1, (twos + 1) >> 1)
    )
    return (near_one.high + near_one.low) * first * second


def _log(x: Lanes) -> Pair:
    """With x = m·2^k and s = (m - 1) / (m + 1), it is k·log 2 + 2·(s + s³/3 + s⁵/5 + ...)."""
    is_subnormal = x < 2.0**-1022
    bits = where(is_subnormal, x * 2.0**64, x).view(I64)
    twos = (bits - _ROOT_HALF_BITS) >> _FRACTION_BITS
    m = (bits - (twos << _FRACTION_BITS)).view(F64)
    k = (where(is_subnormal, twos - 64, twos) + _SHIFTER_BITS).view(F64) - _SHIFTER

    divisor = exact_sum(m, constant(1, F64))
    rough = (m - 1) / divisor.high
    product = divisor.times(Pair.of(rough))
    s = Pair(rough, ((m - 1) - product.high - product.low) / divisor.high)
    series = _series(s.times(s), [Fraction(2, 2 * n + 1) for n in range(14)], precise=3)
    return Pair.nearest(LOG_OF_2, x).times(Pair.of(k)).plus(series.times(s))
