"""Exact sums, means and roots of 32- and 64-bit integers, whose totals outgrow 64 bits.

A total is a row of digits in base 2^32, least significant first, each in int64 lanes. That leaves
room to add 2^31 numbers digit by digit, and to pass the carries on only at the end.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import ClassVar, NamedTuple, TypeAlias

from lanewise.formats import FORMATS, Format, Rounding
from lanewise.kernels.access import storage_type
from lanewise.kernels.cast import Cast
from lanewise.kernels.floats import decode, encode
from lanewise.kernels.reducer import Counts, Elements, Reducer
from lanewise.lang import (
    F64,
    I64,
    MASK,
    U64,
    Lanes,
    clamp,
    constant,
    leading_zeros,
    maximum,
    minimum,
    sqrt,
    where,
)

Digits: TypeAlias = tuple[Lanes, ...]

MASK_OF_DIGIT = 2**32 - 1
MOST_TERMS = 2**31


def digits_of(x: Lanes) -> Digits:
    """The two digits of any integer. The upper one has the sign."""
    x = x.to(I64 if x.type.kind == "int" else U64)
    return (x & MASK_OF_DIGIT).view(I64), (x >> 32).view(I64)


def carried(digits: Sequence[Lanes]) -> Digits:
    """The same number, with every digit but the last between 0 and 2^32 - 1."""
    result = list(digits)
    for place in range(len(result) - 1):
        result[place + 1] += result[place] >> 32
        result[place] &= MASK_OF_DIGIT
    return tuple(result)


def add(a: Digits, b: Digits) -> Digits:
    return tuple(x + y for x, y in zip_longest(a, b, fillvalue=constant(0, I64)))


def scaled(digits: Digits, factor: Lanes | int) -> Digits:
    """Each digit times a factor, which must be small enough that none overflows."""
    return tuple(digit * factor for digit in digits)


def multiply(a: Digits, b: Digits) -> Digits:
    """The product of two numbers whose every digit is between 0 and 2^32 - 1, as is its own."""
    result = [constant(0, I64)] * (len(a) + len(b))
    for a_place, a_digit in enumerate(a):
        for b_place, b_digit in enumerate(b):
            low, high = digits_of(a_digit.view(U64) * b_digit.view(U64))
            result[a_place + b_place] += low
            result[a_place + b_place + 1] += high
    return carried(result)


def approximately(digits: Digits) -> Lanes:
    """A float64 within a few roundings of the number. Its sign is right, and so is a zero."""
    *lower, top = carried(digits)
    value = top.to(F64)
    for digit in reversed(lower):
        value = value * 2.0**32 + digit.to(F64)
    return value


def saturated(digits: Digits, format: Format) -> Lanes:
    """A number of two digits as an integer or float format stores it, clamped to its range."""
    low, high = carried(digits)
    if format.kind == "float":
        return _as_float(low, high, format)
    lowest, highest = format.lowest, format.highest
    wide = U64 if format.kind == "uint" else I64
    value = ((high << 32) | low).view(wide)
    value = where(high > (highest >> 32), highest, where(high < (lowest >> 32), lowest, value))
    return Cast(FORMATS[repr(wide)], format, saturate=True)(value).view(storage_type(format))


def _as_float(low: Lanes, high: Lanes, format: Format) -> Lanes:
    # The number is shifted until it fits an int64. Setting the last bit if any was lost keeps it
    # from being mistaken for a tie, so the cast rounds as it would round the exact number.
    shift = maximum(33 - leading_zeros(high ^ (high >> 63)), 0)
    kept = low >> shift
    is_inexact = (kept << shift) != low
    shifted = (high << (32 - shift)) | kept | is_inexact.to(I64)
    rounded = decode(Cast(FORMATS["int64"], format, saturate=True)(shifted), format)
    scale = (constant(1, I64) << shift).to(rounded.type)
    return encode(rounded * scale, format, saturate=True)


# The greatest float64 that fits a uint64.
_GREATEST_ROOT = 2.0**64 - 2048


class WideTotal(NamedTuple):
    digits: Digits


@dataclass(frozen=True)
class WideSum(Reducer[WideTotal]):
    """The exact sum, cast with saturation to `format`."""

    digit_count: ClassVar[int] = 2

    format: Format

    @property
    def results(self) -> tuple[Format, ...]:
        return (self.format,)

    @property
    def lane_size(self) -> int:
        return I64.size

    @property
    def state_size(self) -> int:
        return self.digit_count * I64.size

    @property
    def packed_formats(self) -> tuple[Format, ...]:
        return (FORMATS["int64"],) * self.digit_count

    def identity(self) -> WideTotal:
        return WideTotal((constant(0, I64),) * self.digit_count)

    def lift(self, elements: Elements) -> WideTotal:
        return WideTotal(digits_of(elements.stored))

    def merge(self, earlier: WideTotal, later: WideTotal) -> WideTotal:
        return WideTotal(add(earlier.digits, later.digits))

    def finish(self, state: WideTotal, counts: Counts) -> tuple[Lanes, ...]:
        return (saturated(state.digits, self.format),)


@dataclass(frozen=True)
class WideMean(WideSum):
    """The first parameter is the zero point."""

    rounding: Rounding

    def finish(self, state: WideTotal, counts: Counts) -> tuple[Lanes, ...]:
        divisor = counts.divisor
        padding = scaled(digits_of(_zero_point(counts.parameters, self.format)), counts.padding)
        low, high = carried(add(state.digits, padding))
        # Long division. Lanes divide as unsigned numbers, so a multiple of the divisor is added.
        bias = 2**31 if self.format.kind == "int" else 0
        high += divisor * bias
        rest = ((high % divisor) << 32) | low
        floor = rest // divisor, high // divisor - bias
        twice_remainder = 2 * (rest % divisor)
        steps = twice_remainder > 0, twice_remainder >= divisor, twice_remainder > divisor
        quarters = steps[0].to(I64) + steps[1].to(I64) + steps[2].to(I64)
        return (_rounded(floor, quarters, self.format, self.rounding),)


@dataclass(frozen=True)
class WideRoot(WideSum):
    """The root of the mean or of the sum of squares, measured from the zero point."""

    digit_count = 4

    rounding: Rounding
    mean: bool

    def lift(self, elements: Elements) -> WideTotal:
        x, zero = elements.stored, _zero_point(elements.parameters, self.format)
        distance = digits_of((maximum(x, zero) - minimum(x, zero)).view(x.type.unsigned))
        return WideTotal(multiply(distance, distance))

    def finish(self, state: WideTotal, counts: Counts) -> tuple[Lanes, ...]:
        divisor = counts.divisor if self.mean else constant(1, I64)
        squares, real_divisor = carried((*state.digits, constant(0, I64))), divisor.to(F64)

        def excess(total: Digits, root: Digits) -> Lanes:
            """total - divisor * root^2, with an exact sign."""
            return approximately(add(total, scaled(multiply(multiply(root, root), (divisor,)), -1)))

        # A float root has 53 bits. The exact excess over its square corrects it to the nearest
        # half, and the excess over that half's square tells on which side the true root lies.
        estimate = sqrt(approximately(squares) / real_divisor)
        whole = minimum(estimate, _GREATEST_ROOT).to(U64)
        root = digits_of(whole)
        slope = real_divisor * maximum(estimate + whole.to(F64), 2.0**-20)
        # A correction too large for the clamp belongs to a root that saturates in any case.
        correction = clamp(2 * excess(squares, root) / slope, -(2.0**20), 2.0**20)
        halves = (correction + (2.0**20 + 0.5)).to(I64) - 2**20
        twice_root = carried((*add(scaled(root, 2), (halves,)), constant(0, I64)))
        beyond = excess(scaled(squares, 4), twice_root)
        quarters = 2 * halves + (beyond > 0).to(I64) - (beyond < 0).to(I64)
        zero = digits_of(_zero_point(counts.parameters, self.format))
        floor = add(add(root, zero), (quarters >> 2,))
        return (_rounded(floor, quarters & 3, self.format, self.rounding),)


def _zero_point(parameters: tuple[Lanes, ...], format: Format) -> Lanes:
    return parameters[0].to(storage_type(format))


def _rounded(floor: Digits, quarters: Lanes, format: Format, rounding: Rounding) -> Lanes:
    """`quarters` is 0 for a whole number, 2 for a half above `floor`, and 1 or 3 in between."""
    low, high = carried(floor)
    is_negative = high < 0
    match rounding:
        case "down":
            goes_up = constant(0, MASK)
        case "up":
            goes_up = quarters > 0
        case "toward_zero":
            goes_up = (quarters > 0) & is_negative
        case "nearest_away":
            goes_up = where(is_negative, quarters > 2, quarters >= 2)
        case "nearest_even":
            goes_up = (quarters + (low & 1)) > 2
    return saturated((low + goes_up.to(I64), high), format)
