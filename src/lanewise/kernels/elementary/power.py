"""A float to the power of a float.

A slow way defines the bits. Nearly every vector takes an estimate instead, which bounds its own
error and so can tell when it rounds as the slow way does.
"""

from __future__ import annotations

import math
from fractions import Fraction

from lanewise.kernels.coefficients import LOGS, LOGS_LOW, STEPS, STEPS_ERRORS
from lanewise.kernels.elementary.arithmetic import (
    Pair,
    any_outside,
    entry,
    exact_product,
    exact_sum,
    float_bits,
    is_outside,
    ordered_sum,
    polynomial,
    precision,
    product_plus,
    split_constant,
    unless,
)
from lanewise.kernels.elementary.exponential import LOG_OF_2, exp
from lanewise.kernels.elementary.logarithm import exponent_of, log
from lanewise.kernels.rounding import round_for_truncation
from lanewise.lang import (
    F32,
    F64,
    I32,
    I64,
    Lanes,
    Variable,
    any_lane,
    can_scale,
    clamp,
    constant,
    dialect,
    fma,
    isfinite,
    isnan,
    loop,
    otherwise,
    scaled,
    signbit,
    sqrt,
    when,
    where,
)

_FRACTION_BITS, _BIAS = 52, 1023
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD
# Adding this to a small float rounds it to an integer, which the low bits of the sum then hold.
_SHIFTER, _SHIFTER_BITS = 1.5 * 2.0**52, 0x4338 << 48
_MOST_FACTORS = 8
_TAYLOR = [Fraction(1, math.factorial(n)) for n in range(15)]
# Between these, nothing in the logarithm of an estimate overflows or underflows.
_ESTIMATED = {32: (2.0**-70, 2.0**120), 64: (2.0**-900, 2.0**1000)}


def power(x: Lanes, y: Lanes) -> Lanes:
    """The special cases are those of C's `pow`. A power that the type can hold is exact."""
    size, bounds = abs(x), _ESTIMATED[x.type.bits]

    def finished(magnitude: Lanes) -> Lanes:
        is_special = ~(x > 0) | ~isfinite(x + y)
        return unless(any_lane(is_special), magnitude, lambda: _with_special_cases(x, y, magnitude))

    if x.type.bits not in dialect().fused_bits:
        return finished(slow_power(size, y))
    estimate, is_sure = (_float32_estimate if x.type == F32 else _float64_estimate)(size, y)

    def general() -> Lanes:
        in_doubt = (~is_sure | is_outside(size, *bounds)) & (size > 0) & isfinite(size)
        return finished(unless(any_lane(in_doubt), estimate, lambda: slow_power(size, y)))

    return unless(any_lane(~is_sure) | any_outside(x, *bounds), estimate, general)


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
            product = exact_product(high.value, x)
            high.value, low.value = product.high, product.low + low.value * x
    with when(n < 0):
        one, divisor = Pair.of(constant(1, F64)), Pair(high.value, low.value)
        inverse = Pair.of(1 / divisor.high) if x.type == F32 else one.over(divisor)
        high.value, low.value = inverse.high, inverse.low
    if x.type == F32:
        return high.value.to(F32), constant(0, I32, x.width) != 0
    is_zero = (x == 0) & (n > 0)
    y = where(is_zero, high.value, high.value + low.value)
    return y, is_outside(abs(x), 2.0**-100, 2.0**100) & ~is_zero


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


def _float32_estimate(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    """The power, from pairs of float32, and the lanes in which it surely has the slow way's bits.

    It is 2^k·e^r, with k in steps of 1/32.
    """
    logarithm, u_square = _tabled_log(x)
    k, steps, r = _reduced(logarithm.times_float(y), 1 / 32)
    small = r.low + entry(STEPS_ERRORS, steps)
    whole, leading = r.high + small, entry(STEPS, steps)
    square, total = whole * whole, product_plus(leading, r.high, leading)
    rest = fma(square, polynomial(whole, [1 / 2, 1 / 6, 1 / 24], fma), small)

    # `leading` is below 2. It multiplies 20 roundings of the logarithm's cubic term, 8 of r²/2,
    # and some of the low parts, which grow with k.
    margin = fma(square, 2.0**-21, fma(abs(k), 2.0**-43, 2.0**-42))
    margin = fma(abs(y), fma(u_square, 2.0**-27, 2.0**-44), margin)
    least, greatest = _roundings(Pair(total.high, fma(leading, rest, total.low)), margin)
    return _times_power(least, k, steps >> 5), (least == greatest) & (abs(k) < 125)


def _float64_estimate(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    """The power, and the lanes in which it surely has the slow way's bits.

    Both round 1 + r + r²·P, where r is a pair, and P is a float computed from r's high part alone.
    So they have the same P, unless the difference of their logarithms changes that high part.
    """
    logarithm, u_square = _tabled_log(x)
    k, doublings, r = _reduced(logarithm.times_float(y), 1)
    # This logarithm is off by up to 28 roundings of its cubic term, and the slow way's by 2^-71.
    # The exponential has a slope of up to √2.
    margin = fma(abs(y), fma(u_square, 2.0**-56, 2.0**-70), 2.0**-96)
    r_high, r_greatest = _roundings(r, margin)
    r_low = (r.high - r_high) + r.low

    inner = product_plus(r_high, polynomial(r_high, [float(term) for term in _TAYLOR[2:]]), 1)
    outer = product_plus(r_high, inner.high, 1)
    low = fma(r_low, fma(inner.high, 2, -1), fma(r_high, inner.low, outer.low))
    # If the high parts differ, P does by under 2^-52, and so r²·P by under 0.7 of their difference.
    least, greatest = _roundings(Pair(outer.high, low), fma(r_greatest - r_high, 0.75, margin))
    # Next to (log 2) / 2, the two ways may choose different k.
    is_sure = (least == greatest) & (abs(r_high) < 0.34657359)
    return _times_power(least, k, doublings), is_sure if can_scale(k) else is_sure & (abs(k) < 1020)


def _tabled_log(x: Lanes) -> tuple[Pair, Lanes]:
    """The logarithm, and u².

    Let c·2^k be x rounded to 5 bits, with c from 1 to 2, and u be their difference over their mean,
    which is at most 1/32. Then log x is k·log 2 + log c + u + u³/12 + u⁵/80 + ...
    """
    type, place = x.type, precision(x) - 1
    bits, half_step = x.view(type.unsigned), 1 << (place - 5)
    rounded = ((bits + half_step) & -(2 * half_step)).view(type)
    moved = bits - (float_bits(1, type) - half_step)
    k, index = exponent_of(moved, type), moved >> (place - 4)

    difference, inverse = x - rounded, 2 / (x + rounded)
    u = difference * inverse
    remainder, square = fma(u, difference * -0.5, fma(-u, rounded, difference)), u * u
    ln2_high, ln2_low = split_constant(LOG_OF_2, 24 if type == F32 else 41)
    log_high = entry(LOGS[type.bits], index)
    base, low = fma(k, ln2_high, log_high), fma(k, ln2_low, entry(LOGS_LOW[type.bits], index))
    if type == F32:  # Float64 has bits to spare, which make `base` exact.
        low += fma(k, ln2_high, -base) + log_high
    total = ordered_sum(base, u)
    series = polynomial(square, [1 / 12, 1 / 80, 1 / 448, 1 / 2304][: type.bits // 16], fma)
    low = fma(u * square, series, fma(remainder, inverse, low + total.low))
    return Pair(total.high, low), square


def _reduced(z: Pair, step: float) -> tuple[Lanes, Lanes, Pair]:
    """z as k·log 2 + r. It gives k, which is a multiple of `step`, that multiple as bits, and r."""
    digits = precision(z.high)
    (ln2_high, ln2_low), shifter = split_constant(LOG_OF_2, digits), 0.75 * 2**digits * step
    shifted = fma(z.high, 1 / ln2_high, shifter)
    k = shifted - shifter
    r = Pair(fma(k, -ln2_high, z.high), fma(k, -ln2_low, z.low))
    return k, shifted.view(k.type.unsigned), r


def _times_power(x: Lanes, k: Lanes, floor: Lanes) -> Lanes:
    """x times two to the floor of k. Without the instruction, that must be a normal number."""
    if can_scale(x):
        return scaled(x, k)
    return (x.view(floor.type) + (floor << (precision(x) - 1))).view(x.type)


def _roundings(x: Pair, margin: Lanes) -> tuple[Lanes, Lanes]:
    return x.high + (x.low - margin), x.high + (x.low + margin)


def slow_power(x: Lanes, y: Lanes) -> Lanes:
    return exp(y.to(F64) * log(x.to(F64))).to(F32) if x.type == F32 else _float64_power(x, y)


def _float64_power(x: Lanes, y: Lanes) -> Lanes:
    """exp(y·log x). The exponential magnifies the logarithm's error up to 745 times."""
    # No logarithm but that of 1 is so small that a larger `y` would change the result.
    exponent = _log(x).times(Pair.of(clamp(y, -(2.0**70), 2.0**70)))
    high = clamp(exponent.high, -760, 760)
    shifted = high * (1 / float(LOG_OF_2)) + _SHIFTER
    reduced = Pair(high, where(high == exponent.high, exponent.low, 0)).plus(
        Pair.nearest(LOG_OF_2, x).times(Pair.of(_SHIFTER - shifted))
    )
    near_one = _series(exact_sum(reduced.high, reduced.low), _TAYLOR, precise=2)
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


def _series(x: Pair, coefficients: list[Fraction], precise: int) -> Pair:
    """Horner's rule. Only the first `precise` terms are large enough to need the low halves."""
    tail = constant(float(coefficients[-1]), F64)
    for coefficient in reversed(coefficients[precise:-1]):
        tail = tail * x.high + float(coefficient)
    total = Pair.of(tail)
    for coefficient in reversed(coefficients[:precise]):
        total = total.times(x).plus(Pair.nearest(coefficient, tail))
    return total
