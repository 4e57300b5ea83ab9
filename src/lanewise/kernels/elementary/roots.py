"""`hypot` and the cube root."""

from __future__ import annotations

import math

from lanewise.kernels.coefficients import CBRT
from lanewise.kernels.elementary.arithmetic import (
    any_outside,
    exact_product,
    polynomial,
    precision,
    product_plus,
    shortened,
    unless,
)
from lanewise.kernels.rounding import float_format
from lanewise.lang import (
    F32,
    I32,
    Lanes,
    constant,
    copysign,
    fma,
    isfinite,
    maximum,
    minimum,
    multiply_add,
    sqrt,
    where,
)


def hypot(x: Lanes, y: Lanes) -> Lanes:
    larger, smaller = maximum(abs(x), abs(y)), minimum(abs(y), abs(x))
    # One of three scales keeps the squares, and their low halves, from overflow and underflow.
    bias = float_format(x).bias
    edge, step = 2.0 ** (bias // 3), constant(2.0 ** (bias * 3 // 4), x.type)
    scale = where(larger > edge, 1 / step, where(larger < 1 / edge, step, 1))
    unscale = where(larger > edge, step, where(larger < 1 / edge, 1 / step, 1))
    longer, shorter = larger * scale, smaller * scale
    square = exact_product(longer, longer)
    total = product_plus(shorter, shorter, square.high)
    root = sqrt(total.high)
    remainder = fma(-root, root, total.high) + (total.low + square.low)
    length = (root + remainder / (root + root)) * unscale
    # As in C, an infinite side makes the length infinite even if the other is NaN.
    is_infinite = (abs(x) == math.inf) | (abs(y) == math.inf)
    return where(is_infinite, math.inf, where(smaller == 0, larger, length))


def cbrt(x: Lanes) -> Lanes:
    """From a guess t whose cube is exact, and e = 1 - t³/x, the root is t·(1 - e)^(-1/3)."""
    bits, format = x.type.bits, float_format(x)
    # Near the ends of the range x is scaled towards 1.
    ends = 2.0 ** (40 - format.bias), 2.0**format.bias
    is_rare, step = any_outside(abs(x), *ends), constant(2.0**20, x.type)

    def factor(of_tiny: Lanes) -> Lanes:
        return where(abs(x) < ends[0], of_tiny, where(abs(x) < ends[1], 1, 1 / of_tiny))

    size = unless(is_rare, abs(x), lambda: abs(x) * factor(step * step * step))
    # A float's bits are nearly its logarithm, so a third of them is within 4% of the root.
    top_word = (size.view(x.type.unsigned) >> (bits - 32)).to(I32)
    offset = (format.bias * 2 / 3 - 0.03) * 2 ** (format.fraction_bits - (bits - 32))
    third = fma(top_word.to(F32), 1 / 3, offset).to(I32).to(x.type.unsigned) << (bits - 32)
    guess = shortened(third.view(x.type), precision(x) // 3)
    e = multiply_add(guess * guess, -guess, size) / size
    root = copysign(fma(guess * e, polynomial(e, CBRT[bits], fma), guess), x)

    def scaled_back() -> Lanes:
        return where((x != 0) & isfinite(x), root * factor(1 / step), x)

    return unless(is_rare, root, scaled_back)
