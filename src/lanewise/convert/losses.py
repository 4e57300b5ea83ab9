"""A reduction that casts some values and, in the same pass, counts what that loses."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lanewise.convert.recipe import CastOptions
from lanewise.formats import FORMATS, Format
from lanewise.kernels.cast import Cast
from lanewise.kernels.descriptions import Reduce
from lanewise.kernels.floats import decode, encode
from lanewise.kernels.layout import Layout
from lanewise.kernels.reducer import Counts, Elements, Reducer
from lanewise.kernels.wrappers import OnLoad
from lanewise.lang import (
    F32,
    F64,
    I64,
    Lanes,
    Type,
    Variable,
    any_lane,
    constant,
    isfinite,
    maximum,
    when,
    where,
)
from lanewise.runtime.libraries.numpy import LIBRARY as NUMPY
from lanewise.runtime.program import Program, schedule_of
from lanewise.runtime.selection import best_cpu_target
from lanewise.targets import Target

# Few enough to be still in the cache when they are cast, and again when they are written.
PART_VALUES = 1 << 18
_GRANULE = 1 << 10


@dataclass(slots=True)
class Losses:
    overflowed: int = 0
    """Finite values that round past the greatest, and infinities that do not stay infinite."""
    zeroed: int = 0
    largest_error: float = 0.0
    """Among the values that are finite before and after."""
    nonzero: int = 0
    greatest: float = 0.0
    """How many of the input's values are not zero, and their greatest finite magnitude."""
    squared_error: float = 0.0
    squared_values: float = 0.0
    """Quantizing gives these two sums in place of the fields above."""

    @property
    def relative_error(self) -> float:
        """The norm of the errors as a share of the norm of the values."""
        return math.sqrt(self.squared_error / self.squared_values) if self.squared_values else 0.0

    def is_underflow(self, to: Format) -> bool:
        """Whether a tensor's values are too small for the type that they were cast to."""
        is_mostly_error = self.largest_error > 0 and self.greatest < 4 * to.min_subnormal
        # In a wider type, the values that become zero are those of dead channels.
        return is_mostly_error or (to.size == 1 and 2 * self.zeroed > self.nonzero)

    def add(self, other: Losses) -> None:
        self.nonzero += other.nonzero
        self.greatest = max(self.greatest, other.greatest)
        self.overflowed += other.overflowed
        self.zeroed += other.zeroed
        self.largest_error = max(self.largest_error, other.largest_error)
        self.squared_error += other.squared_error
        self.squared_values += other.squared_values


@dataclass(frozen=True)
class BeforeAndAfter:
    """A body that gives each value and its cast."""

    cast: Cast

    def __call__(self, x: Lanes) -> tuple[Lanes, Lanes]:
        return x, self.cast(x)


class LossLanes(NamedTuple):
    overflowed: Lanes
    zeroed: Lanes
    largest_error: Lanes
    nonzero: Lanes
    greatest: Lanes


@dataclass(frozen=True)
class LossCounter(Reducer[LossLanes]):
    """Reduces values and their casts to the first five fields of `Losses`."""

    cast: Cast

    @property
    def results(self) -> tuple[Format, ...]:
        count, real = FORMATS["int64"], FORMATS["float64"]
        return count, count, real, count, real

    @property
    def lane_size(self) -> int:
        return self._real.size

    @property
    def _real(self) -> Type:
        return F64 if 8 in (self.cast.source.size, self.cast.target.size) else F32

    def identity(self) -> LossLanes:
        none, zero = constant(0, self._real.signed), constant(0, self._real)
        return LossLanes(none, none, zero, none, zero)

    def lift(self, elements: Elements) -> LossLanes:
        (x, y), counter = elements.inputs, self._real.signed
        before = decode(x, self.cast.source).to(self._real)
        after = decode(y, self.cast.target).to(self._real)
        overflowed = Variable(constant(0, counter, x.width))
        with when(any_lane(abs(before) > self.cast.target.max_value), rare=True):
            overflowed.value = self._overflows(before, after).to(counter)
        zeroed, error = (after == 0) & (before != 0), abs(after - before)
        return LossLanes(
            overflowed.value,
            zeroed.to(counter),
            where(isfinite(error), error, 0),
            (before != 0).to(counter),
            where(isfinite(before), abs(before), 0),
        )

    def merge(self, earlier: LossLanes, later: LossLanes) -> LossLanes:
        return LossLanes(
            earlier.overflowed + later.overflowed,
            earlier.zeroed + later.zeroed,
            maximum(later.largest_error, earlier.largest_error),
            earlier.nonzero + later.nonzero,
            maximum(later.greatest, earlier.greatest),
        )

    def finish(self, state: LossLanes, counts: Counts) -> tuple[Lanes, ...]:
        types = I64, I64, F64, I64, F64
        return tuple(total.to(type) for total, type in zip(state, types, strict=True))

    def _overflows(self, before: Lanes, after: Lanes) -> Lanes:
        # Saturation and directed rounding hide an overflow. Half the value rounds to half of what
        # an unbounded exponent would give, which shows it.
        target = self.cast.target
        half = decode(encode(before * 0.5, target, self.cast.rounding, saturate=True), target)
        return (abs(half) > target.max_value / 2) & ~((abs(before) == math.inf) & (after == before))


class Caster:
    """Casts what has been read into `input`. Its arrays are bytes, which spares ml_dtypes."""

    def __init__(
        self, source: Format, swapped: bool, options: CastOptions, target: Target | None = None
    ) -> None:
        self._source, self._swapped, self._to = source, swapped, options.to
        self._target = target or best_cpu_target()
        cast = Cast(source, options.to, options.rounding, options.saturate)
        reducer = OnLoad(LossCounter(cast), BeforeAndAfter(cast), written=(options.to,))
        self._description = Reduce(reducer, axes=(0,))
        self._x, self._y = (np.zeros(PART_VALUES * x.size, np.uint8) for x in (source, options.to))
        self._totals = [np.zeros((), format.dtype) for format in reducer.results]
        self._views = [NUMPY.view(array, "a part") for array in (self._x, self._y, *self._totals)]
        self._programs: dict[int, Program] = {}
        self.input = self._x.data

    def cast(self, size: int, losses: Losses) -> memoryview:
        """The input's first `size` bytes, cast. The result lasts until the next call."""
        count = size // self._source.size
        # Zeros, which lose nothing, fill the input up, so that one kernel serves every count.
        padded = max(math.ceil(count / _GRANULE), 1) * _GRANULE
        self._x[size : padded * self._source.size] = 0
        if padded not in self._programs:
            self._programs[padded] = self._program(padded)
        self._programs[padded].run(self._views[:1], self._views[1:], (), fresh=True)
        losses.add(Losses(*map(np.ndarray.item, self._totals)))
        return self._y.data[: count * self._to.size]

    def _program(self, count: int) -> Program:
        inputs = (Layout.dense([count], self._source, swapped=self._swapped),)
        outputs = self._description.outputs(*inputs)
        config = schedule_of(self._description, inputs, outputs, self._target).choose()
        # One thread does a whole part, which then stays in its cache until it is written.
        return Program(
            self._description, inputs, outputs, self._target, "cpu", replace(config, parts=1)
        )
