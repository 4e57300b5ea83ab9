"""Floor division and its remainder, which has the sign of the divisor, as in Python."""

from __future__ import annotations

import math
from typing import NamedTuple

from lanewise.kernels.elementary.arithmetic import (
    nearest_integer,
    power_of_two,
    precision,
    shortened,
    unless,
)
from lanewise.kernels.rounding import float_format, round_for_truncation
from lanewise.lang import (
    F32,
    F64,
    I32,
    Lanes,
    Type,
    Variable,
    any_lane,
    constant,
    copysign,
    dialect,
    isfinite,
    leading_zeros,
    maximum,
    minimum,
    where,
    while_,
)

_TWO_TO_52 = 0x433 << 52


class Division(NamedTuple):
    quotient: Lanes
    remainder: Lanes


def integer_divmod(a: Lanes, b: Lanes) -> Division:
    """Division by zero gives 0 for both, and the least integer divided by -1 wraps to itself."""
    is_signed, unsigned = a.type.kind == "int", a.type.unsigned
    magnitudes = [(abs(x) if is_signed else x).view(unsigned) for x in (a, b)]
    quotient = _divide_unsigned(magnitudes[0], maximum(magnitudes[1], 1)).view(a.type)
    if is_signed:
        signs_differ = (a ^ b) < 0
        truncated = where(signs_differ, -quotient, quotient)
        quotient = where(signs_differ & (truncated * b != a), truncated - 1, truncated)
    return Division(where(b == 0, 0, quotient), where(b == 0, 0, a - quotient * b))


def integer_fmod(a: Lanes, b: Lanes) -> Lanes:
    """C's remainder, which has the sign of the dividend."""
    floored = integer_divmod(a, b).remainder
    return where((floored != 0) & ((a ^ b) < 0), floored - b, floored)


def _divide_unsigned(a: Lanes, b: Lanes) -> Lanes:
    """CPUs divide vectors of floats only. A float with bits to spare gives the exact quotient."""
    if dialect().scalar_lanes or (a.type.bits == 64 and a.width == b.width == 1):
        return a // b
    if b.width == 1 < a.width and a.type.bits < 64:
        return _divide_by_number(a, b)
    if a.type.bits == 64:
        # Below 2^52, an integer is the fraction of a float of that size.
        x, y = ((each | _TWO_TO_52).view(F64) - 2.0**52 for each in (a, b))
        floor = round_for_truncation(x / y, "down")
        quotient = (floor + 2.0**52).view(a.type) - _TWO_TO_52
        return unless(any_lane((a | b) >= 2**52), quotient, lambda: a // b)
    if a.type.bits == 32:
        return (a.to(F64) / b.to(F64)).to(a.type)
    return (a.to(I32).to(F32) / b.to(I32).to(F32)).to(I32).to(a.type)


def _divide_by_number(a: Lanes, b: Lanes) -> Lanes:
    """Granlund and Montgomery, "Division by invariant integers using multiplication" (1994)."""
    bits, wide = a.type.bits, Type("uint", 2 * a.type.bits)
    length = bits - leading_zeros(b - 1)
    excess = (constant(1, wide) << length.to(wide)) - b.to(wide)
    factor = ((excess << bits) // b.to(wide) + 1).to(a.type)
    high = ((a.to(wide) * factor.spread(a.width).to(wide)) >> bits).to(a.type)
    first = minimum(length, 1)
    return (high + ((a - high) >> first)) >> (length - first)


def float_divmod(a: Lanes, b: Lanes) -> Division:
    """Python's algorithm, which NumPy shares. Division by zero gives `a / b` and NaN."""
    a, b = a.spread(max(a.width, b.width)), b.spread(max(a.width, b.width))
    truncated = float_fmod(a, b)
    wraps = (truncated != 0) & ((b < 0) ^ (truncated < 0))
    remainder = where(truncated == 0, copysign(0, b), where(wraps, truncated + b, truncated))
    # This is a whole number but for the errors of rounding, so it is moved to the nearest one.
    rough = (a - truncated) / b
    rough = where(wraps, rough - 1, rough)
    below = round_for_truncation(rough, "down")
    quotient = where(rough == 0, copysign(0, a / b), where(rough - below > 0.5, below + 1, below))
    return Division(where(b == 0, a / b, quotient), remainder)


def float_fmod(a: Lanes, b: Lanes) -> Lanes:
    """C's `fmod`, by long division of the significands. Every step is exact.

    A digit of the quotient has half a float's bits, so its product with half the divisor is exact.
    """
    is_reduced = isfinite(a) & (abs(a) >= abs(b)) & (b != 0)
    (a_exponent, dividend), (b_exponent, divisor) = _frexp(abs(a)), _frexp(abs(b))
    high, inverse, bias = shortened(divisor), 1 / divisor, float_format(a).bias
    rest, places = Variable(dividend), Variable(where(is_reduced, a_exponent - b_exponent, 0))

    def take_a_digit() -> None:
        step = minimum(places.value, precision(a) // 2 - 1)
        shifted = rest.value * power_of_two(step.to(a.type.signed) + bias)
        digit, _ = nearest_integer(shifted * inverse)
        rest.value = (shifted - digit * high) - digit * (divisor - high)
        places.value -= step

    take_a_digit()
    with while_(lambda: any_lane(places.value > 0)):
        take_a_digit()
    size = where(rest.value < 0, rest.value + divisor, rest.value) * (abs(b) / divisor)
    return where(is_reduced, copysign(size, a), where(abs(a) < abs(b), a, math.nan))


def _frexp(x: Lanes) -> tuple[Lanes, Lanes]:
    """The biased exponent of a positive float, and its significand from 1 to 2."""
    format, unsigned = float_format(x), x.type.unsigned
    is_subnormal = x < math.ldexp(1, 1 - format.bias)
    bits = where(is_subnormal, x * 2.0**format.fraction_bits, x).view(unsigned)
    exponent = (bits >> format.fraction_bits).to(I32)
    significand = (bits & ((1 << format.fraction_bits) - 1)) | constant(1, x.type).view(unsigned)
    return where(is_subnormal, exponent - format.fraction_bits, exponent), significand.view(x.type)
