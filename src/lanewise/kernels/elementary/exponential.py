"""The exponential, and the functions that are made of it.

Each writes x as k·log 2 + r. Then e^x is 2^k·e^r, and r is small enough for a short polynomial.
"""

from __future__ import annotations

from typing import NamedTuple

from lanewise.kernels.coefficients import COSH, EXP, EXP2, EXPM1, LN2, SINH, TANH
from lanewise.kernels.elementary.arithmetic import (
    Pair,
    nearest_integer,
    ordered_sum,
    polynomial,
    power_of_two,
    precision,
)
from lanewise.kernels.rounding import float_format
from lanewise.lang import Lanes, clamp, constant, copysign, minimum, where

# Beyond these bounds, e^x is 0 or infinity.
EXP_RANGE = {32: (-104, 89), 64: (-746, 710)}
_COSH_OVERFLOWS = {32: 89.5, 64: 710.5}
_TANH_SATURATES = {32: 10, 64: 20}
# From here on, tanh comes from the exponential.
_TANH_SMALL = 0.75
_LOG2_E = 1.4426950408889634


def exp(x: Lanes) -> Lanes:
    power, excess = _excess(clamp(x, *EXP_RANGE[x.type.bits]), offset=2 * float_format(x).bias)
    return _scaled(1 + excess, power)


def exp2(x: Lanes) -> Lanes:
    bias = float_format(x).bias
    x = clamp(x, -bias - precision(x) - 1, bias + 1)
    k, power = nearest_integer(x, offset=2 * bias)
    r = x - k
    # Most of the linear term is r/2, which is exact.
    return _scaled(1 + (r * 0.5 + r * polynomial(r, EXP2[x.type.bits])), power)


def expm1(x: Lanes) -> Lanes:
    bits, bias = x.type.bits, float_format(x).bias
    raised = Exponential.of(Pair.of(clamp(x, -2 * _TANH_SATURATES[bits], EXP_RANGE[bits][1])))
    y = raised.plus(-1).rounded()
    # 2^k may overflow where the result does not.
    return copysign((y + y) * power_of_two(raised.power + (bias - 1)), x)


def expit(x: Lanes) -> Lanes:
    """1 / (1 + e^-x)."""
    bits = x.type.bits
    raised = Exponential.of(Pair.of(clamp(-x, -2 * _TANH_SATURATES[bits], -EXP_RANGE[bits][0])))
    inverse = Pair.of(constant(1, x.type)).over(raised.plus(1))
    return _scaled(inverse.rounded(), 2 * float_format(x).bias - raised.power)


def sinh(x: Lanes) -> Lanes:
    return copysign(_hyperbolic(x, -1), x)


def cosh(x: Lanes) -> Lanes:
    return _hyperbolic(x, 1)


def tanh(x: Lanes) -> Lanes:
    """Both ranges of x give a leading term less a quotient, so they share one division."""
    bits, bias = x.type.bits, float_format(x).bias
    magnitude = minimum(_TANH_SATURATES[bits], abs(x))
    square = magnitude * magnitude

    # With e^2x = (1 + s) / t, where t is a power of two, tanh x = 1 - 2t + 2t(s + t) / (1 + t + s).
    power, s = _excess(magnitude + magnitude, offset=0)
    t = power_of_two(bias - power)
    minus_2t = t * -2

    is_small = magnitude < _TANH_SMALL
    leading = where(is_small, magnitude, 1 + minus_2t)
    numerator = where(is_small, magnitude * square, minus_2t * (s + t))
    denominator = where(is_small, polynomial(square, TANH[bits]), (1 + t) + s)
    return copysign(leading - numerator / denominator, x)


class Exponential(NamedTuple):
    """e^x as 2^k·(1 + excess), within a sixth of a unit, for functions that go on from it."""

    k: Lanes
    power: Lanes
    """Unsigned integers whose low bits are k."""
    excess: Pair

    @staticmethod
    def of(x: Pair) -> Exponential:
        """`x` is normalised, and its high part is in `EXP_RANGE` or near it."""
        # Leaning towards the lower k keeps 1 + excess above 3/4, so less cancels in expm1.
        k, power = nearest_integer(x.high * _LOG2_E - 0.1)
        r = _reduced(x, k)
        half_square = (r.high * 0.5) * r.high
        cubic = (half_square * r.high) * polynomial(r.high, EXPM1[k.type.bits])
        return Exponential(k, power, Pair(r.high, half_square + (cubic + r.low * (1 + r.high))))

    def significand(self) -> Pair:
        return self.excess.added_to(constant(1, self.k.type))

    def scale(self, x: Lanes) -> Lanes:
        """x·2^k."""
        return _scaled(x, self.power + 2 * float_format(x).bias)

    def plus(self, one: int) -> Pair:
        """(e^x ± 1) / 2^k."""
        base = ordered_sum(constant(1, self.k.type), _inverse_power(self.k) * one)
        total = ordered_sum(base.high, self.excess.high)
        return Pair(total.high, (total.low + base.low) + self.excess.low)


def _hyperbolic(x: Lanes, sign: int) -> Lanes:
    """(e^|x| ± e^-|x|) / 2. With m = ±4^-k, it is 2^(k-1)·((1 + m)·cosh r + (1 - m)·sinh r)."""
    bits = x.type.bits
    magnitude = minimum(_COSH_OVERFLOWS[bits], abs(x))
    k, power = nearest_integer(magnitude * _LOG2_E, offset=float_format(x).bias - 2)
    r = _reduced(Pair.of(magnitude), k)
    square = r.high * r.high
    even = square * polynomial(square, COSH[bits])
    odd = (square * r.high) * polynomial(square, SINH[bits]) + r.low

    m = _inverse_power(k + k) * sign
    base = ordered_sum(constant(1, x.type), m)
    first = ordered_sum(base.high, r.high)
    second = ordered_sum(first.high, -(m * r.high))
    lost = (base.low + first.low) + second.low
    y = second.high + ((lost + (1 - m) * odd) + base.high * even)
    return (y + y) * power_of_two(power)


def _excess(x: Lanes, offset: int) -> tuple[Lanes, Lanes]:
    """Low bits that hold k + `offset`, and e^r - 1 rounded to one float."""
    ln2_high, ln2_low = LN2[x.type.bits]
    k, power = nearest_integer(x * _LOG2_E, offset)
    exact, small = x - k * ln2_high, k * ln2_low
    r = exact - small
    higher_terms = (r * r) * polynomial(r, EXP[x.type.bits])
    return power, exact + (higher_terms - small)


def _reduced(x: Pair, k: Lanes) -> Pair:
    ln2_high, ln2_low = LN2[k.type.bits]
    return ordered_sum(x.high - k * ln2_high, k * -ln2_low + x.low)


def _inverse_power(k: Lanes) -> Lanes:
    """2^-k, or else a number that is as negligible beside 1."""
    _, field = nearest_integer(-minimum(precision(k) + 8, k), offset=float_format(k).bias)
    return power_of_two(field)


def _scaled(x: Lanes, power: Lanes) -> Lanes:
    """x·2^k, where the low bits of `power` are k plus twice the bias.

    2^k may not be a normal number, but its two halves are. Only the second product can round.
    """
    half = power >> 1
    return (x * power_of_two(half)) * power_of_two(power - half)
