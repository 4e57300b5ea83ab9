"""The five roundings, built from round-to-nearest arithmetic."""

from __future__ import annotations

import math

from lanewise.formats import FORMATS, Format, Rounding
from lanewise.lang import I32, MASK, Lanes, constant, copysign, dialect, where
from lanewise.lang.lanes import intrinsic

_INSTRUCTIONS = {"nearest_even": "roundeven", "up": "ceil", "down": "floor"}


def float_format(x: Lanes) -> Format:
    return FORMATS[f"float{x.type.bits}"]


def rounds_outward(negative: Lanes, rounding: Rounding) -> Lanes:
    """Where a directed rounding moves away from zero."""
    if rounding == "toward_zero":
        return constant(0, MASK)
    return negative if rounding == "down" else ~negative


def reround(code: Lanes, rest: Lanes, unit: Lanes, negative: Lanes, rounding: Rounding) -> Lanes:
    """The code of a magnitude under `rounding`, from its code under nearest-even.

    `rest` is the exact magnitude less the rounded one, and `unit` the gap to the next code up.
    """
    if rounding == "nearest_even":
        return code
    if rounding == "nearest_away":
        return code + ((rest > 0) & (rest + rest == unit)).to(code.type)
    outward = rounds_outward(negative, rounding)
    return code + (outward & (rest > 0)).to(code.type) - (~outward & (rest < 0)).to(code.type)


def round_for_truncation(x: Lanes, rounding: Rounding) -> Lanes:
    """A float whose integer part is `x` rounded to an integer."""
    digits = float_format(x).fraction_bits
    if rounding == "toward_zero":
        return x
    if rounding == "nearest_away":
        # Slightly less than 0.5 is added, because the float just below 0.5, plus 0.5, rounds to 1.
        return x + copysign(0.5 - math.ldexp(1, -digits - 2), x)
    if dialect().rounds:
        return intrinsic(_INSTRUCTIONS[rounding], x)
    # From 2^digits on, floats are whole numbers, so adding that and taking it away again rounds.
    shifter = copysign(math.ldexp(1, digits), x)
    nearest = where(abs(x) < math.ldexp(1, digits), x + shifter - shifter, x)
    if rounding == "up":
        return where(nearest < x, nearest + 1, nearest)
    if rounding == "down":
        return where(nearest > x, nearest - 1, nearest)
    return nearest


def whole(x: Lanes, rounding: Rounding) -> Lanes:
    """`x` rounded up, down or to the nearest even. A zero has the sign of `x`."""
    rounded = round_for_truncation(x, rounding)
    return rounded if dialect().rounds else copysign(rounded, x)


def nearest_in_low_bits(x: Lanes) -> Lanes:
    """An int32 whose low 22 bits are those of a small float32, rounded to the nearest integer.

    The sum's last place is worth 1, so the addition does the rounding, and no conversion is needed.
    """
    return (x + 1.5 * 2**23).view(I32)


def nearest_whole(x: Lanes) -> Lanes:
    """A float32 below 2^22 in magnitude, rounded to the nearest whole number. A zero is +0."""
    return x + 1.5 * 2**23 - 1.5 * 2**23
