"""Sum, average and L2 pooling of integers: exact, then rounded once."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lanewise.formats import FORMATS, Format, Rounding
from lanewise.kernels.access import storage_type
from lanewise.kernels.cast import Cast, to_integer
from lanewise.kernels.pooling.floats import Statistic
from lanewise.kernels.pooling.wide import MOST_TERMS, WideMean, WideRoot, WideSum
from lanewise.kernels.reducer import Counts, Elements, IntegerSum, Reducer, Total
from lanewise.kernels.rounding import round_for_truncation
from lanewise.lang import (
    F32,
    F64,
    I16,
    I32,
    I64,
    U16,
    U32,
    U64,
    Lanes,
    Type,
    all_ones,
    clamp,
    constant,
    minimum,
    sqrt,
    where,
)

_SMALL_ROOT_CELLS = 16


def max_cells(format: Format, statistic: Statistic) -> int:
    """The most cells whose sum the accumulators hold exactly."""
    if format.size >= 4:
        return MOST_TERMS
    if format.size == 1 or statistic == "sum":
        return 2**36
    if statistic == "mean":
        return 2**36 if format.kind == "int" else 2**35
    return 2**32


def integer_sum(format: Format, cells: int, result: Format) -> Reducer[Any]:
    """The exact sum in the narrowest lanes that hold it, cast with saturation to `result`."""
    kind = "int" if format.kind == "int" else "uint"
    for total in (FORMATS[f"{kind}{bits}"] for bits in (16, 32, 64)):
        if total.lowest <= cells * format.lowest and cells * format.highest <= total.highest:
            return SaturatedSum(result, storage_type(total), is_bool=format.kind == "bool")
    return WideSum(result)


def integer_reducer(
    format: Format, statistic: Statistic, cells: int, rounding: Rounding
) -> Reducer[Any]:
    """A mean or a root. The reducer's first parameter is the zero point."""
    if statistic == "mean":
        bound = cells * max(-format.lowest, format.highest)
        if bound > 2**51:
            return WideMean(format, rounding)
        accumulator = I16 if bound < 2**15 else I32 if bound < 2**31 else I64
        return Mean(format, accumulator, rounding, F32 if bound < 2**22 else F64)
    divides = statistic == "root_mean_square"
    if format.size >= 4:
        return WideRoot(format, rounding, divides)
    fits = cells * (format.highest - format.lowest) ** 2 < 2**31
    is_small = format.size == 1 and fits and (cells <= _SMALL_ROOT_CELLS or not divides)
    return (SmallRoot if is_small else Root)(format, U32 if fits else U64, rounding, F32, divides)


@dataclass(frozen=True)
class SaturatedSum(IntegerSum):
    is_bool: bool

    def lift(self, elements: Elements) -> Total:
        # Any byte other than 0 is a true bool.
        x = minimum(elements.stored, 1) if self.is_bool else elements.stored
        return Total(x.to(self.accumulator))

    def finish(self, state: Total, counts: Counts) -> tuple[Lanes, ...]:
        (total,) = self.packed_formats
        return (Cast(total, self.format, saturate=True)(state.value),)


@dataclass(frozen=True)
class Mean(IntegerSum):
    """`real` has two bits more than any sum, so its quotient rounds as the exact one would."""

    rounding: Rounding
    real: Type

    def finish(self, state: Total, counts: Counts) -> tuple[Lanes, ...]:
        total = state.value + (counts.padding * counts.parameters[0]).to(self.accumulator)
        if counts.known_divisor is not None and self.accumulator == I16:
            mean = self._divide(total, counts.known_divisor)
        else:
            quotient = total.to(self.real) / counts.divisor.to(self.real)
            whole = U32 if self.format.name == "uint32" else I32
            mean = round_for_truncation(quotient, self.rounding).to(whole)
        return (mean.to(storage_type(self.format)),)

    def _divide(self, total: Lanes, divisor: int) -> Lanes:
        """LLVM turns a division by a constant into a product, which stays in 16-bit lanes."""
        negative, half = total < 0, divisor // 2
        raised = (total - self.format.lowest * divisor).view(U16)
        if self.rounding == "toward_zero":
            raised += all_ones(negative, U16) & (divisor - 1)
        elif self.rounding != "down":
            raised += divisor - 1 if self.rounding == "up" else half
        has_ties = divisor % 2 == 0
        if has_ties and self.rounding == "nearest_away":
            raised += all_ones(negative, U16)
        mean = raised // divisor
        if has_ties and self.rounding == "nearest_even":
            mean = where(mean * divisor == raised, mean & ~1, mean)
        return mean.view(I16) + self.format.lowest


@dataclass(frozen=True)
class Root(IntegerSum):
    """A float root finds the nearest half, and exact integers tell which side the root is on."""

    rounding: Rounding
    real: Type
    mean: bool

    def lift(self, elements: Elements) -> Total:
        # The square of a 16-bit difference fits 32 bits only as an unsigned number.
        difference = elements.stored.to(I32) - elements.parameters[0].to(I32)
        return Total((difference * difference).to(U32).to(self.accumulator))

    def finish(self, state: Total, counts: Counts) -> tuple[Lanes, ...]:
        integer, real = self.accumulator.signed, self.real
        divisor = counts.divisor if self.mean else constant(1, I64)
        squares = state.value.view(integer) if integer == I32 else state.value
        root = sqrt(squares.to(real) / divisor.to(real))
        # Any root past 2^17 is clamped in the end, so there it need not be exact.
        halves = (clamp(root, 0, 2.0**17) * 2 + 0.5).to(I32)
        wide = halves.to(integer)
        # Both terms may wrap, but their difference is small.
        side = clamp(state.value.view(integer) * 4 - wide * wide * divisor.to(integer), -1, 1)
        quarters = 2 * halves + side.to(I32) + 4 * counts.parameters[0].to(I32)
        return (to_integer(quarters.to(real) * 0.25, self.format, self.rounding),)


class SmallRoot(Root):
    """For bytes and a divisor of up to 16, where the float root rounds as the true one does.

    A root below 256 that is not a multiple of a half is then over 2^-15 from one. The quotient,
    the root and the sum with the zero point each move it by at most 2^-17, and an exact one not.
    """

    def finish(self, state: Total, counts: Counts) -> tuple[Lanes, ...]:
        squares = state.value.view(I32).to(F32)
        root = sqrt(squares / counts.divisor.to(F32) if self.mean else squares)
        value = minimum(root + counts.parameters[0].to(F32), self.format.highest)
        return (round_for_truncation(value, self.rounding).to(I32).to(storage_type(self.format)),)
