"""The logarithm, and the functions that are made of it.

Each writes its argument as 2^k·(1 + f), with 1 + f from √½ to √2. Then log(1 + f) is 2·atanh(s)
with s = f / (2 + f), and 2s is f - f²/2 + s·f²/2. Written so, the rounding error of s touches only
terms of the third order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

from lanewise.kernels.coefficients import LN2, LOG
from lanewise.kernels.elementary.arithmetic import (
    Pair,
    exact_sum,
    is_outside,
    ordered_sum,
    polynomial,
    precision,
    shortened,
    split_constant,
    unless,
)
from lanewise.kernels.elementary.exponential import EXP_RANGE, Exponential
from lanewise.kernels.elementary.roots import root_of_square_plus
from lanewise.kernels.rounding import float_format
from lanewise.lang import (
    I32,
    Lanes,
    any_lane,
    constant,
    copysign,
    isfinite,
    maximum,
    minimum,
    where,
)

LOG_OF_2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
_LOG_OF_10 = Fraction("2.302585092994045684017991454684364207601101488628772976033328")


def log(x: Lanes) -> Lanes:
    return _logarithm(x, _natural)


def log_of_normal(x: Lanes) -> Lanes:
    """`log`, for lanes that are known to be positive, finite and not subnormal."""
    return _natural(*split(x))


def log2(x: Lanes) -> Lanes:
    return _logarithm(x, lambda k, f: _in_base(f, LOG_OF_2).added_to(k).rounded())


def log10(x: Lanes) -> Lanes:
    high, low = split_constant(LOG_OF_2 / _LOG_OF_10, precision(x) // 2)

    def common(k: Lanes, f: Lanes) -> Lanes:
        total = _in_base(f, _LOG_OF_10).added_to(k * high)
        return total.high + (total.low + k * low)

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
    product = logarithm.normalised().short_times(x * scale).rounded() / scale
    return where((x == 0) & (y == y), 0, where(isfinite(rough) & (y != 1), product, rough))


def logit(p: Lanes) -> Lanes:
    """log(p / (1 - p)). With m the less of the two, its size is log(1 + (1 - 2m) / m)."""
    m = minimum(1 - p, p)
    ratio = ordered_sum(constant(1, p.type), m * -2).over(Pair.of(m))
    size = _log1p(ratio.normalised()).rounded()
    is_tiny = ~(m > 4.0 ** -precision(p))
    return copysign(unless(any_lane(is_tiny), size, lambda: where(is_tiny, log(m), size)), p - 0.5)


def arctanh(x: Lanes) -> Lanes:
    """log(1 + 2x / (1 - x)) / 2."""
    size = abs(x)
    ratio = Pair.of(size + size).over(ordered_sum(constant(1, x.type), -size))
    y = where(size < _negligible_square(x), size, _log_of_one_plus(ratio).rounded() * 0.5)
    y = unless(any_lane(~(size < 1)), y, lambda: _with_limits(1 - size, y))
    return copysign(y, x)


def arcsinh(x: Lanes) -> Lanes:
    """log(x + √(x² + 1))."""
    size = abs(x)
    y = _log_with_root(size, root_of_square_plus(size, constant(1, x.type)))
    return where(size >= _negligible_square(x), copysign(y, x), x)


def arccosh(x: Lanes) -> Lanes:
    """log(x + √(x² - 1)). With d = x - 1, the radicand is d² + 2d, in which nothing cancels."""
    d = x - 1
    y = _log_with_root(x, root_of_square_plus(d, d + d))
    return where(x > 1, y, where(x < 1, math.nan, d))


def logaddexp(a: Lanes, b: Lanes) -> Lanes:
    """The larger argument plus log(1 + e^-|a - b|).

    The error is under one unit of the result or of that second term, whichever is larger.
    """
    larger, smaller = maximum(a, b), minimum(b, a)
    gap, least = exact_sum(smaller, -larger), constant(EXP_RANGE[a.type.bits][0], a.type)
    raised = Exponential.of(Pair.where(gap.high > least, gap, Pair.of(least)))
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
    format, unsigned = float_format(x), x.type.unsigned
    one, least = (constant(value, x.type).view(unsigned) for value in (1, math.sqrt(0.5)))
    # This carries into the exponent just where the significand is at least √2.
    moved = x.view(unsigned) + (one - least)
    k = (moved >> format.fraction_bits).to(I32) - format.bias
    near_one = (moved & ((1 << format.fraction_bits) - 1)) + least
    return k.to(x.type), near_one.view(x.type) - 1


def _has_irregular(x: Lanes) -> Lanes:
    """Whether any lane is not a positive normal number."""
    return any_lane(is_outside(x, math.ldexp(1, 1 - float_format(x).bias), math.inf))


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


def _higher_terms(f: Lanes) -> tuple[Lanes, Lanes]:
    """f²/2, and what log(1 + f) has beyond f - f²/2."""
    s, half_square = f / (2 + f), (f * 0.5) * f
    square = s * s
    return half_square, s * (half_square + square * polynomial(square, LOG[f.type.bits]))


def _natural(k: Lanes, f: Lanes) -> Lanes:
    ln2_high, ln2_low = LN2[f.type.bits]
    half_square, third_order = _higher_terms(f)
    correction = (third_order + k * ln2_low) - half_square
    return k * ln2_high + (f + correction)


def _in_base(f: Lanes, log_of_base: Fraction) -> Pair:
    half_square, third_order = _higher_terms(f)
    high = shortened(f - half_square)
    low = ((f - high) - half_square) + third_order
    factor_high, factor_low = split_constant(1 / log_of_base, precision(f) // 2)
    return Pair(high * factor_high, high * factor_low + low * float(1 / log_of_base))


def _log_near(x: Lanes, excess: Lanes, doublings: Lanes | None = None) -> Pair:
    """log((x + excess)·2^doublings), for a normal x and an excess of a few units of it."""
    ln2_high, ln2_low = LN2[x.type.bits]
    k, f = split(x)
    k = k if doublings is None else k + doublings
    half_square, third_order = _higher_terms(f)
    total = ordered_sum(f, -half_square).added_to(k * ln2_high)
    return Pair(total.high, (total.low + (k * ln2_low + excess / x)) + third_order)


def log_of_pair(x: Pair) -> Pair:
    """For a positive x that is normalised, and whose low part is 0 if it is subnormal."""
    normal, doublings = _normalised(x.high)
    return _log_near(normal, x.low, doublings)


def _log_of_one_plus(x: Pair) -> Pair:
    """For an x that is not tiny."""
    whole = 1 + x.rounded()
    return _log_near(whole, (x.high - (whole - 1)) + x.low)


def _log1p(x: Pair) -> Pair:
    series = Pair(x.high, x.low - (x.high * 0.5) * x.high)
    return Pair.where(abs(x.high) < _negligible_square(x.high), series, _log_of_one_plus(x))


def _log_with_root(x: Lanes, root: Pair) -> Lanes:
    """log(x + root). For a huge x the root is x, though its square may have overflowed."""
    whole = x + root.rounded()
    y = _log_near(whole, ((root.high - whole) + x) + root.low).rounded()
    is_huge = x > 2.0 ** (precision(x) - 1)

    def of_twice_x() -> Lanes:
        k, f = split(x)
        return where(is_huge, _with_limits(x, _natural(k + 1, f)), y)

    return unless(any_lane(is_huge), y, of_twice_x)
