"""The error function and its complement."""

from __future__ import annotations

from fractions import Fraction

from lanewise.kernels.coefficients import ERF, ERFC
from lanewise.kernels.elementary.arithmetic import (
    Pair,
    exact_product,
    exact_sum,
    polynomial,
    precision,
    shortened,
    split_constant,
)
from lanewise.kernels.elementary.exponential import Exponential
from lanewise.lang import Lanes, clamp, constant, copysign, where

_ROOT_PI = Fraction("1.772453850905516027298167483341145182797549456122387128213808")
# Below this erf has a series of its own. From here on, both functions come from the tail.
_SMALL = 0.5
_ERFC_VANISHES = {32: 10.125, 64: 27.25}
_ERF_SATURATES = {32: 4, 64: 6}


def erf(x: Lanes) -> Lanes:
    raised, tail = _tail(clamp(abs(x), _SMALL, _ERF_SATURATES[x.type.bits]))
    large = tail.scaled(raised.scale(constant(-1, x.type))).added_to(constant(1, x.type))
    return copysign(Pair.where(abs(x) < _SMALL, _series(abs(x)), large).rounded(), x)


def erfc(x: Lanes) -> Lanes:
    raised, tail = _tail(clamp(abs(x), _SMALL, _ERFC_VANISHES[x.type.bits]))
    beyond = raised.scale(tail.rounded())
    near_one = _series(-x).added_to(constant(1, x.type)).rounded()
    return where(abs(x) < _SMALL, near_one, where(x < 0, 2 - beyond, beyond))


def _series(x: Lanes) -> Pair:
    return Pair(x, x * polynomial(x * x, ERF[x.type.bits]))


def _tail(x: Lanes) -> tuple[Exponential, Pair]:
    """e^-x², and erfc x over that exponential's power of two.

    erfc x is e^-x² / (√π·x + g), where g falls smoothly from 1 to 0. It is a polynomial in
    u = (x - 2) / (x + 2), whose first two terms are large enough to need exact arithmetic.
    """
    two = constant(2, x.type)
    u = exact_sum(x, -two).over(exact_sum(x, two))
    first, second, *others = ERFC[x.type.bits]
    whole = u.rounded()
    slope = constant(second, x.type)
    slope_high = shortened(slope)
    small_terms = ((slope - slope_high) * u.high + slope * u.low) + (whole * whole) * polynomial(
        whole, others
    )
    g = Pair(slope_high * u.high, small_terms).added_to(constant(first, x.type))

    x_high, (root_high, root_low) = shortened(x), split_constant(_ROOT_PI, precision(x) // 2)
    divisor = g.added_to(x_high * root_high)
    trailing = x_high * root_low + (x - x_high) * float(_ROOT_PI)
    raised = Exponential.of(exact_product(x, x).scaled(-1))
    return raised, raised.significand().over(Pair(divisor.high, divisor.low + trailing))
