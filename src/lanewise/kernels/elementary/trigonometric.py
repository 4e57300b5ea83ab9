"""The circular functions and their inverses."""

from __future__ import annotations

import math
from fractions import Fraction

from lanewise.kernels.coefficients import (
    ARCSIN,
    ARCTAN,
    COS,
    COT,
    ROUGH_SIN,
    SIN,
    TWO_OVER_PI,
)
from lanewise.kernels.elementary.arithmetic import (
    Pair,
    any_outside,
    nearest_integer,
    ordered_sum,
    polynomial,
    precision,
    product_plus,
    split_constant,
    unless,
)
from lanewise.kernels.rounding import float_format
from lanewise.lang import (
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    Lanes,
    Type,
    Variable,
    constant,
    copysign,
    fma,
    maximum,
    minimum,
    multiply_add,
    redone,
    signbit,
    sqrt,
    table,
    when,
    where,
)

_PI = Fraction("3.141592653589793238462643383279502884197169399375105820974945")
# A count of quarter turns below 2^24 has an exact product with 29 bits of π/2.
_HUGE_ANGLE = 2.0**24
_LARGE_ANGLE = 2.0**10
_QUARTER_TURN = split_constant(_PI / 2, 29, 29)
_WORD = 2**32 - 1


def sin(x: Lanes) -> Lanes:
    quarters, r = _reduced(abs(x))
    return _negated(_sine(quarters, r, x.type), x.view(x.type.unsigned))


def cos(x: Lanes) -> Lanes:
    quarters, r = _reduced(abs(x))
    return _sine(quarters + 1, r, x.type)


def tan(x: Lanes) -> Lanes:
    """tan r is r over r·cot r, which is smooth. After an odd number of quarter turns they swap."""
    quarters, r = _reduced_float32(abs(x)) if x.type == F32 else _reduced(abs(x))
    is_odd, square = (quarters & 1) != 0, r.high * r.high
    # r·cot r is 1 + r·w. The low part of r counts by that product's slope, which is near -0.72·r.
    first, *others = COT[x.type.bits]
    higher_terms = fma(r.high * square, polynomial(square, others, fma), r.low * -0.72)
    even = product_plus(r.high, fma(r.high, first, higher_terms), 1)
    above, below = Pair.where(is_odd, Pair(-even.high, -even.low), r), Pair.where(is_odd, r, even)
    inverse = 1 / below.high
    y = above.high * inverse
    y = fma(fma(-y, below.low, fma(-y, below.high, above.high) + above.low), inverse, y)
    return _negated(y, x.view(quarters.type))


def arcsin(x: Lanes) -> Lanes:
    is_small, angle = _small_arcsin(abs(x))
    eighths = where(is_small, 0, constant(2, x.type))
    return copysign(_turned(eighths, angle, where(is_small, 1, constant(-2, x.type))), x)


def arccos(x: Lanes) -> Lanes:
    is_small, angle = _small_arcsin(abs(x))
    eighths = where(is_small, 2, where(x < 0, constant(4, x.type), 0))
    factor = where(is_small, -1, constant(2, x.type))
    return _turned(eighths, angle, _negated(factor, x.view(x.type.unsigned)))


def arctan(x: Lanes) -> Lanes:
    """It is the arctangent of x, of (x - 1) / (x + 1) plus π/4, or of -1/x plus π/2."""
    size = abs(x)
    is_small, is_large = size < 0.6, size > 2
    numerator = where(is_small, size, where(is_large, -1, size - 1))
    t = numerator / where(is_small, 1, where(is_large, size, size + 1))
    eighth = Pair.nearest(_PI / 4, x)
    base = eighth.scaled(where(is_small, 0, where(is_large, constant(2, x.type), 1)))
    return copysign(base.high + (t + _arctan_excess(t, base.low)), x)


def arctan2(y: Lanes, x: Lanes) -> Lanes:
    """The point is reflected into the first octant, and turned back by π/4 if it is near that."""
    is_steep = abs(y) > abs(x)
    longer, shorter = maximum(abs(y), abs(x)), minimum(abs(x), abs(y))
    edge = 2.0 ** (float_format(x).bias // 2)
    is_usual = (shorter >= 1 / edge) & (longer < edge)

    def moved(side: Lanes) -> Lanes:
        """Only the ratio matters, so both may go to where nothing overflows or underflows."""
        scale = where(longer < edge, 4.0 ** (precision(x) + 1), constant(2.0**-8, x.type))
        scale = where(is_usual, 1, where(longer == math.inf, 0, scale))
        return where(side == math.inf, 1, side * scale)

    is_rare = any_outside(shorter, 1 / edge, edge) | any_outside(longer, 1 / edge, edge)
    far = unless(is_rare, longer, lambda: where(longer == 0, 1, moved(longer)))
    near = unless(is_rare, shorter, lambda: moved(shorter))

    is_diagonal = near + near > far
    numerator = Pair.of(where(is_diagonal, near - far, near))
    t = numerator.over(ordered_sum(far, where(is_diagonal, near, 0)))
    angle = Pair(t.high, _arctan_excess(t.rounded(), t.low))
    eighths = where(is_diagonal, 1, where(is_steep, constant(2, x.type), 0))
    eighths = where(signbit(x), 4 - eighths, eighths)
    direction = where(is_steep ^ signbit(x), -1, constant(1, x.type))
    return copysign(_turned(eighths, angle, direction), y)


def _negated(x: Lanes, signs: Lanes) -> Lanes:
    """-x where the top bit of `signs` is set, and x elsewhere."""
    return (x.view(signs.type) ^ (signs & (1 << (x.type.bits - 1)))).view(x.type)


def _sine(quarters: Lanes, r: Pair, type: Type) -> Lanes:
    """The sine of r plus some quarter turns."""
    is_odd = (quarters & 1) != 0
    if type == F32:
        # With so many bits to spare, one polynomial serves for the cosine too.
        angle = where(is_odd, math.pi / 2 - abs(r.high), r.high)
        return _negated(angle * polynomial(angle * angle, ROUGH_SIN[64]), quarters << 62).to(F32)
    square = r.high * r.high
    cosine = ordered_sum(constant(1, F64), square * -0.5)
    quartic = (square * square) * polynomial(square, COS[64])
    cosine = Pair(cosine.high, cosine.low + (quartic - r.high * r.low))
    sine = Pair(r.high, (square * r.high) * polynomial(square, SIN[64]) + r.low * cosine.high)
    return _negated(Pair.where(is_odd, cosine, sine).rounded(), quarters << 62)


def _reduced(x: Lanes) -> tuple[Lanes, Pair]:
    """An x that is not negative, as quarter turns in the low bits and an angle within ±π/4.

    The turns are taken off in float64, in pieces whose products are exact (Cody and Waite).
    """
    wide, (first, second, third) = x.to(F64), _QUARTER_TURN
    k, quarters = nearest_integer(wide * (2 / math.pi))
    exact, is_hard = multiply_add(k, -first, wide), x >= _HUGE_ANGLE
    if x.type == F32:
        r = Pair(exact - k * (second + third), constant(0, F64, x.width))
    else:
        r = ordered_sum(exact, k * -second)
        r = ordered_sum(r.high, r.low - k * third)
        # So near a multiple of π/2, the three pieces have too few bits.
        is_hard |= abs(r.high) < x * 2.0**-50
    quarters, high, low = redone(is_hard, (quarters, r.high, r.low), _reduced_exactly, x)
    return quarters, Pair(high, low)


def _reduced_float32(x: Lanes) -> tuple[Lanes, Pair]:
    """`_reduced` to a pair of float32, which needs no float64 unless an angle is large."""
    (first, second, third), shifter = split_constant(_PI / 2, 24, 24), 1.5 * 2**23
    shifted = fma(x, 2 / math.pi, shifter)
    k = shifted - shifter
    exact = fma(k, -first, x)
    high = exact - k * second
    low = fma(k, -third, fma(k, -second, exact - high))
    parts = [Variable(each) for each in (shifted.view(U32), high, low)]
    with when(any_outside(x, 0, _LARGE_ANGLE), rare=True):
        quarters, wide = _reduced(x)
        high = wide.high.to(F32)
        others = quarters.to(U32), high, (wide.high - high.to(F64)).to(F32)
        for part, other in zip(parts, others, strict=True):
            part.value = where(x < _LARGE_ANGLE, part.value, other)
    return parts[0].value, Pair(parts[1].value, parts[2].value)


def _reduced_exactly(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Payne and Hanek's reduction of one lane, which is at least 1.

    x is an integer times a power of two. The bits of 2/π above some place give only whole turns,
    and those 192 places further down are too small to matter. The rest are multiplied as integers.
    """
    bits = x.to(F64).view(U64)
    significand = (bits & (2**52 - 1)) | 2**52
    # The table starts with 64 zeros, and the window with the two bits that count quarter turns.
    start = (bits >> 52) - (1075 - 62)
    words = table([(TWO_OVER_PI >> shift) & _WORD for shift in range(1248, -1, -32)], U32)
    loaded = [(words + ((start >> 5).view(I64) + n) * 4).load(U32).to(U64) for n in range(7)]
    window = [(((loaded[n] << 32) | loaded[n + 1]) << (start & 31)) >> 32 for n in range(6)]

    product, carry, previous = [], constant(0, U64), constant(0, U64)
    for word in reversed(window):
        partial = word * (significand & _WORD)
        column = (partial & _WORD) + previous * (significand >> 32) + carry
        product.append(column.to(U32))
        carry, previous = (column >> 32) + (partial >> 32), word

    top = product[-1]
    # Read as signed, the fraction is counted from the nearest quarter turn.
    fraction = Pair.of((top << 2).view(I32).to(F64) * 2.0**-32)
    for place, word in enumerate(reversed(product[1:-1])):
        fraction = fraction.plus(Pair.of(word.to(F64) * 2.0 ** (-62 - 32 * place)))
    r = fraction.times(Pair.nearest(_PI / 2, fraction.high)).normalised()
    return ((top + 2**29) >> 30).to(U64), where(x == math.inf, math.nan, r.high), r.low


def _turned(eighths: Lanes, angle: Pair, factor: Lanes) -> Lanes:
    """Up to four times π/4, plus the angle times a factor of ±1 or ±2."""
    high, low = split_constant(_PI / 4, precision(eighths) - 2)
    total = product_plus(angle.high, factor, eighths * high)
    return total.high + fma(eighths, low, multiply_add(angle.low, factor, total.low))


def _small_arcsin(x: Lanes) -> tuple[Lanes, Pair]:
    """Where x is below ½, arcsin x. Elsewhere, that of √((1 - x) / 2): half of arccos x."""
    is_small = x < 0.5
    square = where(is_small, x * x, 0.5 - x * 0.5)
    root = sqrt(square)
    # The tiny addend changes no sum but 0, and so spares x = 1 a division of 0 by 0.
    low = fma(-root, root, square) / multiply_add(root, 2, 2.0**-100)
    high, series = where(is_small, x, root), polynomial(square, ARCSIN[x.type.bits], fma)
    return is_small, Pair(high, fma(high * square, series, where(is_small, 0, low)))


def _arctan_excess(t: Lanes, addend: Lanes) -> Lanes:
    """arctan t - t + addend, for |t| up to 0.6."""
    square = t * t
    return fma(t * square, polynomial(square, ARCTAN[t.type.bits], fma), addend)
