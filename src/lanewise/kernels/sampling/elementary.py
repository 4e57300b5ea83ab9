"""The samplers' own exp and log. Their bits decide the streams, so they must stay as they are."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lanewise.kernels.elementary import Step, polynomial, unfused
from lanewise.kernels.rounding import float_format
from lanewise.lang import F64, I32, I64, Lanes, Variable, constant, dialect, loop, table

_LN2 = 0.6931471805599453
_STEPS_A_TURN = 3


def polynomials(x: Lanes, *rows: Sequence[float], step: Step = unfused) -> list[Lanes]:
    """Horner's rule, for rows of coefficients of one length.

    LLVM writes each vector's whole chain of steps in turn. A float64 chain is too long for the
    processor to overlap with the next, so many vectors go through a loop, a few steps at a time.
    """
    if x.type != F64 or x.part_width * F64.size < 4 * max(dialect().vector_bytes, F64.size):
        return [polynomial(x, row, step) for row in rows]
    looped = (len(rows[0]) - 1) // _STEPS_A_TURN * _STEPS_A_TURN
    totals = [Variable(polynomial(x, row[looped:], step).spread(x.width)) for row in rows]
    coefficients = table([row[n] for n in reversed(range(looped)) for row in rows], F64)
    for first in loop(0, looped * len(rows), _STEPS_A_TURN * len(rows)):
        for n, total in enumerate(totals * _STEPS_A_TURN):
            total.value = step(x, total.value, (coefficients + (first + n) * F64.size).load(F64))
    return [total.value for total in totals]


def nearest(x: Lanes) -> tuple[Lanes, Lanes]:
    """The nearest integer and what is left, for |x| below 2^22, or 2^51 in float64."""
    shifter = constant(1.5 * 2 ** float_format(x).fraction_bits, x.type)
    shifted, integer = x + shifter, x.type.signed
    return shifted.view(integer) - shifter.view(integer), x - (shifted - shifter)


def exp_minus(x: Lanes, degree: int, step: Step = unfused) -> Lanes:
    """e^-x, where that is a normal number, from a Taylor series of 2^f for |f| ≤ 1/2."""
    power, rest = nearest(x * (-1 / _LN2))
    terms = [1.0]
    for n in range(1, degree + 1):
        terms.append(terms[-1] * _LN2 / n)
    bits = polynomials(rest, terms, step=step)[0].view(power.type)
    return (bits + (power << float_format(x).fraction_bits)).view(x.type)


def log(x: Lanes) -> Lanes:
    """Of positive, normal float64 values, from the series of atanh."""
    bits = x.view(I64)
    power = (bits - constant(math.sqrt(0.5), F64).view(I64)) >> 52
    near_one = (bits - (power << 52)).view(F64)
    ratio = (near_one - 1) / (near_one + 1)
    (series,) = polynomials(ratio * ratio, [2 / n for n in range(1, 20, 2)])
    return power.to(I32).to(F64) * _LN2 + ratio * series
