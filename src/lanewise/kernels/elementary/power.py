"""A float to the power of a float."""

from __future__ import annotations

import math
from fractions import Fraction

from lanewise.kernels.elementary.arithmetic import Pair, exact_sum
from lanewise.kernels.elementary.exponential import exp
from lanewise.kernels.elementary.logarithm import LOG_OF_2, log
from lanewise.kernels.rounding import round_for_truncation
from lanewise.lang import (
    F32,
    F64,
    I64,
    Lanes,
    clamp,
    constant,
    isfinite,
    isnan,
    signbit,
    where,
)

_FRACTION_BITS, _BIAS = 52, 1023
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
# Adding this to a small float rounds it to an integer, which the low bits of the sum then hold.
_SHIFTER, _SHIFTER_BITS = 1.5 * 2.0**52, 0x4338 << 48


def power(x: Lanes, y: Lanes) -> Lanes:
    """The special cases are those of C's `pow`. A power that the type can hold is exact."""
    size = abs(x)
    if x.type == F32:
        magnitude = exp(y.to(F64) * log(size.to(F64))).to(F32)
    else:
        magnitude = _positive_power(size, y)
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


def _positive_power(x: Lanes, y: Lanes) -> Lanes:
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
