"""The logarithm, and the functions that are made of it.

Each writes its argument as 2^k·(1 + f), with 1 + f from √½ to √2. Then log(1 + f) is 2·atanh(s)
with s = f / (2 + f). `log` writes 2s as f - f²/2 + s·f²/2, so that the rounding error of s touches
only terms of the third order. The others make up for that error with the division's remainder.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

from lanewise.kernels.coefficients import ARCTANH, LN2, LOG
from lanewise.kernels.elementary.arithmetic import (
    Pair,
    any_outside,
    exact_sum,
    ordered_sum,
    polynomial,
    power_of_two,
    precision,
    product_plus,
    split_constant,
    unless,
)
from lanewise.kernels.elementary.exponential import EXP_RANGE, LOG_OF_2, Exponential
from lanewise.kernels.rounding import float_format
from lanewise.lang import (
    I32,
    Lanes,
    Type,
    any_lane,
    constant,
    copysign,
    dialect,
    fma,
    isfinite,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    where,
)

_LOG_OF_10 = Fraction("2.302585092994045684017991454684364207601101488628772976033328")


def log(x: Lanes) -> Lanes:
    return _logarithm(x, _natural)


def log_of_normal(x: Lanes) -> Lanes:
    """`log`, for lanes that are known to be positive, finite and not subnormal."""
    return _natural(*split(x))


def log2(x: Lanes) -> Lanes:
    return _logarithm(x, lambda k, f: _in_base(k, f, LOG_OF_2).rounded())


def log10(x: Lanes) -> Lanes:
    high, low = split_constant(LOG_OF_2 / _LOG_OF_10, precision(x) // 2)

    def common(k: Lanes, f: Lanes) -> Lanes:
        total = _in_base(k * high, f, _LOG_OF_10)
        return total.high + fma(k, low, total.low)

    return _logarithm(x, common)


def log1p(x: Lanes) -> Lanes:
    y = where(abs(x) < 2.0 ** -precision(x), x, _log_of_one_plus(Pair.of(x)).rounded())
    return unless(_has_irregular(1 + x), y, lambda: _with_limits(1 + x, y))


def xlogy(x: Lanes, y: Lanes) -> Lanes:
    """x·log y, or 0 if x is 0."""
    logarithm = log_of_pair(Pair.of(y))
    rough = x * _with_limits(y, logarithm.rounded())
    # The factor keeps the low part clear of underflow, and the high part of overflow.
    scale = where(abs(x) < 1, 8.0 ** precision(x), constant(0.5, x.type))
    product = logarithm.normalised().times_float(x * scale).rounded() / scale
    return where((x == 0) & (y == y), 0, where(isfinite(rough) & (y != 1), product, rough))


def logit(p: Lanes) -> Lanes:
    """log(p / (1 - p)). With m the less of the two, its size is log(1 + (1 - 2m) / m)."""
    m = minimum(1 - p, p)
    ratio = ordered_sum(constant(1, p.type), m * -2).over(Pair.of(m))
    size = _log1p(ratio.normalised()).rounded()
    is_tiny = ~(m > 4.0 ** -precision(p))
    return copysign(unless(any_lane(is_tiny), size, lambda: where(is_tiny, log(m), size)), p - 0.5)


def arctanh(x: Lanes) -> Lanes:
    """With (1 + x) / (1 - x) = 2^k·(1 + s) / (1 - s), it is k·(log 2) / 2 + arctanh s."""
    bits, signed, size = x.type.bits, x.type.signed, abs(x)
    place, (ln2_high, ln2_low) = precision(x) - 1, LN2[bits]
    # A float's bits are nearly its logarithm. k is 0 below ¼, so that the numerator is exact.
    k = ((1 + size).view(signed) - (1 - size).view(signed) + (1 << (place - 2))) >> place
    power = power_of_two(k + float_format(x).bias)
    numerator, denominator = fma(size, 1 + power, 1 - power), fma(size, 1 - power, 1 + power)
    s, whole = numerator / denominator, k.to(x.type)
    square, total = s * s, ordered_sum(whole * (ln2_high / 2), s)
    # The remainder is 0 if k is, and otherwise the denominator is from 2.5 to 5.
    low = fma(fma(-s, denominator, numerator), 0.34, fma(whole, ln2_low / 2, total.low))
    y = total.high + fma(s * square, polynomial(square, ARCTANH[bits], fma), low)
    # Next to 1, the power of two is too large for 1 to be added to it.
    is_far = ~(size < 1 - 2.0 ** (2 - place))
    y = unless(any_lane(is_far), y, lambda: where(is_far, log((1 + size) / (1 - size)) * 0.5, y))
    return copysign(y, x)


def arcsinh(x: Lanes) -> Lanes:
    """log(x + √(x² + 1))."""
    size = abs(x)
    y = _log_with_root(size, product_plus(size, size, 1), is_root_larger=True)
    return where(size >= _negligible_square(x), copysign(y, x), x)


def arccosh(x: Lanes) -> Lanes:
    """log(x + √(x² - 1)). With d = x - 1, the radicand is d² + 2d, in which nothing cancels."""
    d = x - 1
    y = _log_with_root(x, product_plus(d, d, d + d), is_root_larger=False)
    return where(x > 1, y, where(x < 1, math.nan, d))


def logaddexp(a: Lanes, b: Lanes) -> Lanes:
    """The larger argument plus log(1 + e^-|a - b|).

    The error is under one unit of the result or of that second term, whichever is larger.
    """
    larger, smaller = maximum(a, b), minimum(b, a)
    gap, least = exact_sum(smaller, -larger), constant(EXP_RANGE[a.type.bits][0], a.type)
    raised = Exponential.of_pair(Pair.where(gap.high > least, gap, Pair.of(least)))
    ratio = raised.significand().normalised()
    term = _log1p(Pair(raised.scale(ratio.high), raised.scale(ratio.low)))
    y = term.plus(Pair.of(larger)).rounded()
    return where((a != a) | (b != b), math.nan, where(isfinite(larger), y, larger))


def _negligible_square(like: Lanes) -> float:
    """Below this, x² is lost beside 1. Above its reciprocal, 1 is lost beside x²."""
    return 2.0 ** -(precision(like) // 2 + 2)


def _with_limits(x: Lanes, logarithm: Lanes) -> Lanes:
    # Infinity and NaN are their own logarithms.
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), logarithm, special)


def split(x: Lanes) -> tuple[Lanes, Lanes]:
    """k, as a float, and f, for a positive normal number."""
    place, bits = float_format(x).fraction_bits, x.view(x.type.signed)
    # This borrows from the exponent just where the significand is below √2.
    moved = bits - constant(math.sqrt(0.5), x.type).view(bits.type)
    return exponent_of(moved, x.type), (bits - (moved & -(1 << place))).view(x.type) - 1


def exponent_of(bits: Lanes, type: Type) -> Lanes:
    """The signed number in the sign and exponent fields of a float's bits, as a float."""
    place = float_format(constant(0, type)).fraction_bits
    if type.bits == 32 or dialect().converts_int64:
        return (bits.view(type.signed) >> place).to(type)
    return ((bits.view(type.unsigned) >> 32).to(I32) >> (place - 32)).to(type)


def _has_irregular(x: Lanes) -> Lanes:
    """Whether any lane is not a positive normal number."""
    return any_outside(x, math.ldexp(1, 1 - float_format(x).bias), math.inf)


def _normalised(x: Lanes) -> tuple[Lanes, Lanes]:
    """x, scaled up if it is subnormal, and the power of two that undoes that."""
    format = float_format(x)
    is_subnormal = x < math.ldexp(1, 1 - format.bias)
    doublings = where(is_subnormal, -format.fraction_bits, constant(0, x.type))
    return where(is_subnormal, x * 2.0**format.fraction_bits, x), doublings


def _logarithm(x: Lanes, of_parts: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
    is_rare = _has_irregular(x)
    k, f = split(unless(is_rare, x, lambda: _normalised(x)[0]))
    y = of_parts(unless(is_rare, k, lambda: k + _normalised(x)[1]), f)
    return unless(is_rare, y, lambda: _with_limits(x, y))


def _natural(k: Lanes, f: Lanes) -> Lanes:
    ln2_high, ln2_low = LN2[f.type.bits]
    s, half_square = f / (2 + f), (f * 0.5) * f
    square = s * s
    third_order = s * (half_square + square * polynomial(square, LOG[f.type.bits]))
    correction = (third_order + k * ln2_low) - half_square
    return multiply_add(k, ln2_high, f + correction)


def _quotient(f: Lanes) -> tuple[Lanes, Lanes]:
    """s, and the division's remainder. That adds 1 - s times itself to the logarithm."""
    s = f / (2 + f)
    return s, fma(-s, f, multiply_add(s, -2, f))


def _in_base(whole: Lanes, f: Lanes, log_of_base: Fraction) -> Pair:
    """`whole` plus the logarithm of 1 + f."""
    (s, remainder), (high, low) = _quotient(f), split_constant(2 / log_of_base, precision(f))
    terms, total = [term / log_of_base for term in LOG[f.type.bits]], product_plus(s, high, whole)
    series = polynomial(s * s, [low, *terms], fma)
    return Pair(total.high, fma(s, series, fma(remainder, high / 2, total.low)))


def _log_near(x: Lanes, excess: Lanes, doublings: Lanes | None = None) -> Pair:
    """log(x·2^doublings) + excess, for a normal x and an excess of a few units of 1."""
    ln2_high, ln2_low = LN2[x.type.bits]
    k, f = split(x)
    k = k if doublings is None else k + doublings
    s, remainder = _quotient(f)
    rest = fma(s, polynomial(s * s, [-remainder, *LOG[x.type.bits]], fma), remainder)
    total = ordered_sum(k * ln2_high, s + s)
    return Pair(total.high, (total.low + fma(k, ln2_low, excess)) + rest)


def log_of_pair(x: Pair) -> Pair:
    """For a positive x that is normalised, and whose low part is 0 if it is subnormal."""
    normal, doublings = _normalised(x.high)
    return _log_near(normal, x.low / normal, doublings)


def _log_of_one_plus(x: Pair) -> Pair:
    """For an x that is not tiny."""
    whole = 1 + x.rounded()
    return _log_near(whole, ((x.high - (whole - 1)) + x.low) / whole)


def _log1p(x: Pair) -> Pair:
    series = Pair(x.high, x.low - (x.high * 0.5) * x.high)
    return Pair.where(abs(x.high) < _negligible_square(x.high), series, _log_of_one_plus(x))


def _log_with_root(x: Lanes, radicand: Pair, is_root_larger: bool) -> Lanes:
    """log(x + √radicand). For a huge x the root is x, though its square may have overflowed."""
    root = sqrt(radicand.high)
    total = ordered_sum(root, x) if is_root_larger else ordered_sum(x, root)
    remainder = fma(-root, root, radicand.high) + radicand.low
    # The root lacks remainder / (2·root). One division serves for that and for the slope.
    excess = fma(remainder, 0.5, total.low * root) / (total.high * root)
    y = _log_near(total.high, excess).rounded()
    is_huge = x > 2.0 ** (precision(x) - 1)

    def of_twice_x() -> Lanes:
        k, f = split(x)
        return where(is_huge, _with_limits(x, _natural(k + 1, f)), y)

    return unless(any_lane(is_huge), y, of_twice_x)
