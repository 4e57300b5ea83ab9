"""Sum, average and L2 pooling of floats.

A cell passes through at most `depth` additions, the sum of size - 1 over the axes. The error
allowed is 32 float32 roundings, or 128 for float64, so the depth chooses the accumulator.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from lanewise.formats import Format
from lanewise.kernels.floats import FLOAT16, FLOAT64, decode, encode
from lanewise.kernels.reducer import (
    SUBTOTAL_LENGTH,
    Counts,
    Elements,
    Order,
    Reducer,
    State,
    Total,
    fields_of,
)
from lanewise.kernels.wrappers import Wrapper
from lanewise.lang import F32, F64, Lanes, Type, constant, isfinite, sqrt, where

Statistic = Literal["sum", "mean", "root_mean_square", "root_sum_square"]

# These numbers decide the bits of a result, so they are the same on every target.
FLOAT32_DEPTH = SUBTOTAL_LENGTH
FLOAT64_DEPTH = 120
# A sum of squares above this has lost nothing that matters to underflow.
SAFE_SQUARES = {32: 2.0**-100, 64: 2.0**-960}
# Scaled up by this, no float64 has a square below that. Scaled down, no sum of squares overflows.
RESCALING = 2.0**600
# A smaller window gains little from subtotals, and in a larger one the underflows could add up.
LEAST_SUBTOTAL_CELLS, MOST_SUBTOTAL_CELLS = 64, (1 << 20) - 1


def float_reducer(
    format: Format, statistic: Statistic, sizes: Sequence[int], result: Format
) -> Reducer[Any]:
    choices = float_reducers(format, statistic, sizes, result)
    return next(reducer for holds, reducer in choices if holds)


def float_reducers(
    format: Format, statistic: Statistic, sizes: Sequence[Any], result: Format
) -> Iterator[tuple[Any, Reducer[Any]]]:
    """Conditions, each with its reducer. A window takes the first that holds, and the last is True.

    The sizes are ints, or lanes in an exported function, which learns them only at run time.
    """
    depth, common = sum(size - 1 for size in sizes), (format, result, statistic)
    if FLOAT64 in (format, result):
        yield depth <= FLOAT64_DEPTH, _checked(PlainSum(*common, F64), format is FLOAT64)
        yield True, _checked(CompensatedSum(*common, F64), format is FLOAT64)
        return
    yield depth <= FLOAT32_DEPTH, _checked(PlainSum(*common, F32), format is not FLOAT16)
    if len(sizes) > 1:
        cells = math.prod(sizes)
        suits_subtotals = (cells >= LEAST_SUBTOTAL_CELLS) & (cells <= MOST_SUBTOTAL_CELLS)
        by_subtotals = PlainSum(*common, F64, has_subtotals=True)
        yield (sizes[0] > 2) & suits_subtotals, _checked(by_subtotals, format is not FLOAT16)
    yield True, PlainSum(*common, F64)


def _checked(reducer: FloatSum[Any], may_leave_range: bool) -> Reducer[Any]:
    return CheckedSum(reducer) if may_leave_range else reducer


@dataclass(frozen=True)
class FloatSum(Reducer[State]):
    """What the plain and the compensated sum have in common."""

    format: Format
    result: Format
    statistic: Statistic
    accumulator: Type
    has_subtotals: bool = False
    """Whether cells are added in float32 first, which saves most conversions to float64."""
    scale: float = 1
    """A power of two by which each cell is multiplied, and the result divided."""

    @property
    def results(self) -> tuple[Format, ...]:
        return (self.result,)

    @property
    def lane_size(self) -> int:
        return self.accumulator.size

    @property
    def order(self) -> Order:
        return "by_axis"

    @property
    def subtotal(self) -> Reducer[Any] | None:
        return replace(self, accumulator=F32, has_subtotals=False) if self.has_subtotals else None

    @property
    def sums_squares(self) -> bool:
        return self.statistic in ("root_mean_square", "root_sum_square")

    def _term(self, elements: Elements) -> Lanes:
        x = decode(elements.stored, self.format).to(self.accumulator)
        x = x if self.scale == 1 else x * self.scale
        return x * x if self.sums_squares else x

    def _result(self, total: Lanes, counts: Counts) -> tuple[Lanes, ...]:
        # Adding +0 makes every zero sum positive.
        value = total if self.sums_squares else total + 0
        if self.statistic in ("mean", "root_mean_square"):
            value /= counts.divisor.to(self.accumulator)
        value = sqrt(value) if self.sums_squares else value
        return (encode(value if self.scale == 1 else value * (1 / self.scale), self.result),)


class PlainSum(FloatSum[Total]):
    def identity(self) -> Total:
        return Total(constant(0, self.accumulator))

    def lift(self, elements: Elements) -> Total:
        return Total(self._term(elements))

    def merge(self, earlier: Total, later: Total) -> Total:
        return Total(earlier.value + later.value)

    def widen(self, state: Total, length: int) -> Total:
        return Total(state.value.to(self.accumulator))

    def finish(self, state: Total, counts: Counts) -> tuple[Lanes, ...]:
        return self._result(state.value, counts)


class CheckedTotal(NamedTuple):
    total: Any
    bits: Lanes
    """The bitwise or of the cells. It tells a window of zeros from squares that underflowed."""


@dataclass(frozen=True)
class CheckedSum(Wrapper):
    """A sum that is done again, with more range, where it overflowed or its squares underflowed.

    A float32 sum then takes float64. A float64 sum has no wider type, so its cells are scaled.
    """

    inner: FloatSum[Any]

    @property
    def state_size(self) -> int:
        return self.inner.state_size + self.lane_size * self.inner.sums_squares

    @property
    def fallback(self) -> Reducer[Any]:
        inner = self.inner
        if inner.format is not FLOAT64:
            return BothSums(self, replace(inner, accumulator=F64, has_subtotals=False))
        scaled_down = replace(inner, scale=1 / RESCALING)
        if not inner.sums_squares:
            return BothSums(self, scaled_down)
        return BothSums(self, BothSums(CheckedSum(replace(inner, scale=RESCALING)), scaled_down))

    def needs_fallback(self, state: CheckedTotal) -> Lanes:
        first, *others = fields_of(state.total)
        total = sum(others, first).to(self._cell_type)
        # The difference is +0 for a finite total, and NaN for any other.
        flags = (total - total).view(total.type.signed)
        if self.inner.sums_squares:
            flags |= where(total < SAFE_SQUARES[total.type.bits], state.bits << 1, 0)
        return flags.to(self.inner.accumulator.signed)

    def identity(self) -> CheckedTotal:
        return CheckedTotal(self.inner.identity(), constant(0, self._cell_type.signed))

    def lift(self, elements: Elements) -> CheckedTotal:
        cell = decode(elements.stored, self.inner.format)
        return CheckedTotal(self.inner.lift(elements), cell.view(cell.type.signed))

    def merge(self, earlier: CheckedTotal, later: CheckedTotal) -> CheckedTotal:
        return CheckedTotal(self.inner.merge(earlier.total, later.total), earlier.bits | later.bits)

    def widen(self, state: CheckedTotal, length: int) -> CheckedTotal:
        return state._replace(total=self.inner.widen(state.total, length))

    def finish(self, state: CheckedTotal, counts: Counts) -> tuple[Lanes, ...]:
        return self.inner.finish(state.total, counts)

    @property
    def _cell_type(self) -> Type:
        return F64 if self.inner.format is FLOAT64 else F32


class BothTotals(NamedTuple):
    wide: Any
    narrow: CheckedTotal


@dataclass(frozen=True)
class BothSums(Reducer[BothTotals]):
    """Only the lanes that need the wide sum take it, so no result depends on its neighbours."""

    narrow: Reducer[CheckedTotal]
    wide: Reducer[Any]

    @property
    def results(self) -> tuple[Format, ...]:
        return self.narrow.results

    @property
    def lane_size(self) -> int:
        return self.narrow.lane_size

    @property
    def order(self) -> Order:
        return "by_axis"

    @property
    def subtotal(self) -> Reducer[Any] | None:
        return None if self.narrow.subtotal is None else BothSums(self.narrow.subtotal, self.wide)

    def widen(self, state: BothTotals, length: int) -> BothTotals:
        return state._replace(narrow=self.narrow.widen(state.narrow, length))

    def identity(self) -> BothTotals:
        return BothTotals(self.wide.identity(), self.narrow.identity())

    def lift(self, elements: Elements) -> BothTotals:
        return BothTotals(self.wide.lift(elements), self.narrow.lift(elements))

    def merge(self, earlier: BothTotals, later: BothTotals) -> BothTotals:
        wide = self.wide.merge(earlier.wide, later.wide)
        return BothTotals(wide, self.narrow.merge(earlier.narrow, later.narrow))

    def finish(self, state: BothTotals, counts: Counts) -> tuple[Lanes, ...]:
        (wide,) = self.wide.finish(state.wide, counts)
        (narrow,) = self.narrow.finish(state.narrow, counts)
        return (where(self.narrow.needs_fallback(state.narrow) != 0, wide, narrow),)


class CompensatedTotal(NamedTuple):
    value: Lanes
    lost: Lanes
    """What the additions rounded away."""


class CompensatedSum(FloatSum[CompensatedTotal]):
    """A sum that also adds up the error of each addition, which Knuth's TwoSum gives exactly."""

    @property
    def state_size(self) -> int:
        return 2 * self.lane_size

    def identity(self) -> CompensatedTotal:
        return CompensatedTotal(constant(0, F64), constant(0, F64))

    def lift(self, elements: Elements) -> CompensatedTotal:
        return CompensatedTotal(self._term(elements), constant(0, F64, elements.stored.width))

    def merge(self, earlier: CompensatedTotal, later: CompensatedTotal) -> CompensatedTotal:
        a, b = earlier.value, later.value
        total = a + b
        b_taken = total - a
        lost = (a - (total - b_taken)) + (b - b_taken)
        return CompensatedTotal(total, earlier.lost + (later.lost + lost))

    def finish(self, state: CompensatedTotal, counts: Counts) -> tuple[Lanes, ...]:
        total, lost = state
        return self._result(where(isfinite(lost), total + lost, total), counts)
