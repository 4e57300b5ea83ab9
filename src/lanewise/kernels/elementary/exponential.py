"""The exponential, and the functions that are made of it.

Each writes x as k·log 2 + r. Then e^x is 2^k·e^r, and r is small enough for a short polynomial.
For `exp` and `tanh`, k is whole. The others take it in eighths, whose powers of two are in a table.
Then e^r is so near 1 that its roundings hardly count.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

from lanewise.kernels.coefficients import EIGHTHS, EIGHTHS_ERRORS, EXP, EXPM1, LN2, SINH, TANH
from lanewise.kernels.elementary.arithmetic import (
    Pair,
    entry,
    exact_sum,
    float_bits,
    nearest_integer,
    one_vector,
    ordered_sum,
    polynomial,
    power_of_two,
    precision,
    product_plus,
    split_constant,
)
from lanewise.kernels.rounding import float_format
from lanewise.lang import (
    Lanes,
    Variable,
    any_lane,
    can_scale,
    clamp,
    constant,
    copysign,
    fma,
    lookup,
    maximum,
    minimum,
    multiply_add,
    opaque,
    scaled,
    when,
    where,
)

LOG_OF_2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
# Beyond these bounds, e^x is 0 or infinity.
EXP_RANGE = {32: (-104, 89), 64: (-746, 710)}
_COSH_OVERFLOWS = {32: 89.5, 64: 710.5}
_TANH_SATURATES = {32: 10, 64: 20}
# From here on, tanh comes from the exponential.
_TANH_SMALL = 0.75
_LOG2_E = 1.4426950408889634


def exp(x: Lanes) -> Lanes:
    x = clamp(x, *EXP_RANGE[x.type.bits])
    k, power = nearest_integer(x * _LOG2_E, offset=2 * float_format(x).bias)
    return _scaled(1 + _excess(x, k), k, power)


def exp2(x: Lanes) -> Lanes:
    bias = float_format(x).bias
    x = clamp(x, -bias - precision(x) - 1, bias + 1)
    k, eighths = _in_eighths(x + _shifter(x))
    raised = Exponential(k, eighths, (x - k) * float(LOG_OF_2))
    leading = raised.leading()
    return raised.scale(fma(leading, raised.excess(), leading))


def expm1(x: Lanes) -> Lanes:
    """Where 2^k - 1 and the linear term cancel, both must be exact."""
    bits = x.type.bits
    within = clamp(x, -2 * _TANH_SATURATES[bits], EXP_RANGE[bits][1])
    k, eighths, r, lost = _reduced(within)
    # It works on halves, because 2^k may overflow where the result does not.
    half, error = Exponential(k, eighths, r).power(-1), entry(EIGHTHS_ERRORS[bits], eighths)
    error = fma(k, lost, error)
    rest = fma(r, fma(r, polynomial(r, EXPM1[bits], fma), error), error)
    base = exact_sum(half, constant(-0.5, x.type))
    total = product_plus(half, r, base.high)
    y = total.high + fma(half, rest, total.low + base.low)
    return where(abs(x) < 2.0 ** -precision(x), x, y + y)


def expit(x: Lanes) -> Lanes:
    """1 / (1 + e^-x), with one step of Newton's method on the parts of the divisor."""
    bits = x.type.bits
    # Without the barrier, LLVM moves the negation into the clamp, where it costs two instructions.
    raised = Exponential.of(-opaque(clamp(x, EXP_RANGE[bits][0], 2 * _TANH_SATURATES[bits])))
    # The divisor is scaled down, so that it is finite where the result is subnormal.
    headroom = precision(x) + 16
    power, one = raised.power(-headroom), 2.0**-headroom
    base = ordered_sum(maximum(power, one), minimum(power, one))
    rest = fma(power, raised.excess(), base.low)
    y = 1 / (base.high + rest)
    return fma(y, fma(-y, rest, fma(-y, base.high, 1)), y) * one


def sinh(x: Lanes) -> Lanes:
    """Below 1, the two exponentials would cancel, so a series serves."""
    size, square = abs(x), x * x
    power, excess, inverse = _quarters(size)
    half = power + fma(power, excess, -inverse)
    small = fma(size * square, polynomial(square, SINH[x.type.bits], fma), size)
    return copysign(where(size < 1, small, half + half), x)


def cosh(x: Lanes) -> Lanes:
    power, excess, inverse = _quarters(abs(x))
    total = ordered_sum(power, inverse)
    half = total.high + fma(power, excess, total.low)
    return half + half


def tanh(x: Lanes) -> Lanes:
    """Both ranges of x give a leading term plus a quotient, so they share one division."""
    bits, bias = x.type.bits, float_format(x).bias
    size = minimum(_TANH_SATURATES[bits], abs(x))

    # With e^2x = (1 + s) / t, where t is a power of two, tanh x = 1 - 2t + 2t(s + t) / (1 + t + s).
    minus_k, field = nearest_integer(size * (-2 * _LOG2_E), offset=bias + 1)
    half_s, twice_t = _excess(size, -minus_k, factor=2), power_of_two(field)
    leading = Variable(1 - twice_t)
    numerator = Variable(twice_t * multiply_add(twice_t, 0.25, half_s))
    denominator = Variable(multiply_add(twice_t, 0.25, 0.5) + half_s)

    least = one_vector(size.view(x.type.signed), minimum).view(x.type)
    with when(any_lane(least < _TANH_SMALL)):
        is_small, square = size < _TANH_SMALL, size * size
        series = polynomial(square, [-term for term in TANH[bits]])
        for term, small in (leading, size), (numerator, size * square), (denominator, series):
            term.value = where(is_small, small, term.value)
    return copysign(leading.value + numerator.value / denominator.value, x)


class Exponential(NamedTuple):
    """e^x as 2^k·(1 + excess), within a sixth of a unit, for functions that go on from it."""

    k: Lanes
    eighths: Lanes
    """Unsigned integers whose low bits are 8k, plus 16 times the bias."""
    r: Lanes

    @staticmethod
    def of(x: Lanes) -> Exponential:
        """`x` is in `EXP_RANGE` or near it."""
        k, eighths, r, lost = _reduced(x)
        return Exponential(k, eighths, fma(k, lost, r))

    @staticmethod
    def of_pair(x: Pair) -> Exponential:
        raised = Exponential.of(x.high)
        return raised._replace(r=raised.r + x.low)

    def leading(self) -> Lanes:
        """Two to the fraction of k, rounded. `excess` makes up for that rounding."""
        return entry(EIGHTHS[self.k.type.bits], self.eighths)

    def power(self, doublings: int) -> Lanes:
        """`leading` times 2^doublings and two to the floor of k. It must be a normal number."""
        type, place = self.k.type, precision(self.k) - 4
        if can_scale(self.k):
            values = [math.ldexp(value, doublings) for value in EIGHTHS[type.bits]]
            return scaled(entry(values, self.eighths), self.k)
        # Adding 8k at this place puts the floor in the exponent. The table takes back the rest.
        moved = 8 * (doublings - 2 * float_format(self.k).bias)
        patterns = [
            (float_bits(value, type) + ((moved - n) << place)) % 2**type.bits
            for n, value in enumerate(EIGHTHS[type.bits])
        ]
        return (lookup(patterns, self.eighths) + (self.eighths << place)).view(type)

    def excess(self) -> Lanes:
        bits = self.k.type.bits
        return polynomial(self.r, [entry(EIGHTHS_ERRORS[bits], self.eighths), 1, *EXPM1[bits]], fma)

    def significand(self) -> Pair:
        leading = self.leading()
        return Pair(leading, leading * self.excess())

    def scale(self, x: Lanes) -> Lanes:
        """x times two to the floor of k."""
        return _scaled(x, self.k, self.eighths >> 3)


def _shifter(like: Lanes) -> float:
    """The last place of this float is an eighth, so adding it rounds to eighths."""
    format = float_format(like)
    return math.ldexp(1.5, format.fraction_bits - 3) + 2 * format.bias


def _in_eighths(shifted: Lanes) -> tuple[Lanes, Lanes]:
    return shifted - _shifter(shifted), shifted.view(shifted.type.unsigned)


def _reduced(x: Lanes) -> tuple[Lanes, Lanes, Lanes, float]:
    """k and its eighths, an exact r, and the multiple of k that r still lacks."""
    high, low = split_constant(LOG_OF_2, precision(x))
    k, eighths = _in_eighths(fma(x, _LOG2_E, _shifter(x)))
    return k, eighths, fma(k, -high, x), -low


def _quarters(size: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """e^x / 4 as a float and its excess, and e^-x / 4. They are finite wherever cosh x is."""
    raised = Exponential.of(minimum(_COSH_OVERFLOWS[size.type.bits], size))
    power, excess = raised.power(-2), raised.excess()
    return power, excess, 0.0625 / fma(power, excess, power)


def _excess(x: Lanes, k: Lanes, factor: int = 1) -> Lanes:
    """(e^r - 1) / factor as one float, for r = factor·x - k·log 2. The factor is a power of two."""
    ln2_high, ln2_low = (part / factor for part in LN2[x.type.bits])
    exact, small = multiply_add(k, -ln2_high, x), k * ln2_low
    r, terms = exact - small, [term * factor**n for n, term in enumerate(EXP[x.type.bits], 1)]
    return exact + ((r * r) * polynomial(r, terms) - small)


def _scaled(x: Lanes, k: Lanes, power: Lanes) -> Lanes:
    """x times two to the floor of k. The low bits of `power` are that floor plus twice the bias.

    The factor may not be a normal number, but its halves are. Only the second product can round.
    """
    if can_scale(x):
        return scaled(x, k)
    half = power >> 1
    return (x * power_of_two(half)) * power_of_two(power - half)
