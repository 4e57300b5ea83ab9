"""Square roots to twice the precision, `hypot`, and the cube root."""

from __future__ import annotations

import math

from lanewise.kernels.coefficients import CBRT
from lanewise.kernels.elementary.arithmetic import (
    Pair,
    is_outside,
    long_polynomial,
    precision,
    shortened,
    unless,
)
from lanewise.kernels.rounding import float_format
from lanewise.lang import (
    U32,
    Lanes,
    any_lane,
    constant,
    copysign,
    isfinite,
    maximum,
    minimum,
    sqrt,
    where,
)


def root_of_square_plus(x: Lanes, addend: Lanes) -> Pair:
    """√(x² + addend), for a positive sum. The high part is short, and so its square is exact."""
    root, x_high = sqrt(x * x + addend), shortened(x)
    high, square = shortened(root), x_high * x_high
    # Taken in this order, the terms cancel without rounding.
    remainder = (maximum(square, addend) - high * high) + minimum(square, addend)
    return Pair(high, (remainder + (x - x_high) * (x + x_high)) / (root + high))


def hypot(x: Lanes, y: Lanes) -> Lanes:
    larger, smaller = maximum(abs(x), abs(y)), minimum(abs(y), abs(x))
    # One of three scales keeps the squares, and their low halves, from overflow and underflow.
    bias = float_format(x).bias
    edge, step = 2.0 ** (bias // 3), constant(2.0 ** (bias * 3 // 4), x.type)
    scale = where(larger > edge, 1 / step, where(larger < 1 / edge, step, 1))
    unscale = where(larger > edge, step, where(larger < 1 / edge, 1 / step, 1))
    other = smaller * scale
    length = root_of_square_plus(larger * scale, other * other).rounded() * unscale
    # As in C, an infinite side makes the length infinite even if the other is NaN.
    is_infinite = (abs(x) == math.inf) | (abs(y) == math.inf)
    return where(is_infinite, math.inf, where(smaller == 0, larger, length))


def cbrt(x: Lanes) -> Lanes:
    """From a guess t whose cube is exact, and e = 1 - t³/x, the root is t·(1 - e)^(-1/3)."""
    bits, format = x.type.bits, float_format(x)
    # Near the ends of the range x is scaled towards 1, which changes no bit of the root.
    is_rare = any_lane(is_outside(abs(x), 2.0 ** (40 - format.bias), 2.0**format.bias))
    step = constant(2.0**20, x.type)
    cube = step * step * step
    size = unless(is_rare, abs(x), lambda: abs(x) * where(abs(x) < 1, cube, 1 / cube))
    # A float's bits are nearly its logarithm, so a third of them is within 4% of the root.
    top_word = (size.view(x.type.unsigned) >> (bits - 32)).to(U32)
    offset = (format.bias * 2 / 3 - 0.03) * 2 ** (format.fraction_bits - (bits - 32))
    third = (top_word // 3 + round(offset)).to(x.type.unsigned) << (bits - 32)
    guess = shortened(third.view(x.type), precision(x) // 3)
    e = (size - guess * guess * guess) / size
    root = copysign(guess + (guess * e) * long_polynomial(e, CBRT[bits]), x)

    def scaled_back() -> Lanes:
        return where((x != 0) & isfinite(x), root * where(abs(x) < 1, 1 / step, step), x)

    return unless(is_rare, root, scaled_back)
