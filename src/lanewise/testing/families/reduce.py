"""The cases, known mistakes, conventions and benchmarks of the maximum, the minimum and the sum."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise.formats import FORMATS, Format, format_of
from lanewise.peers.base import Array, Call
from lanewise.testing.definition import models, values
from lanewise.testing.definition.benchmark import (
    CACHED,
    FLOAT32_ROWS,
    LARGE,
    MAIN_ROWS,
    TINY,
    Answer,
    Benchmark,
    Row,
    Shape,
    value_range,
)
from lanewise.testing.definition.cases import (
    COMPARISON_CONVENTIONS,
    FLUSHED_SUBNORMALS,
    Audience,
    Case,
    DeclaredDefinition,
    Model,
    Sweep,
    with_first,
)
from lanewise.testing.definition.expected import Expected, Within, by_reference, is_float, widen
from lanewise.testing.definition.models import Expect

_AXES: tuple[tuple[Shape, Any], ...] = (
    ((5, 67), 1),
    ((67, 37), 0),
    ((131, 3), -1),
    ((3, 1100), 0),
    ((3, 5, 35), 1),
    ((4, 5, 19), (0, 2)),
    ((2, 3, 5, 7), (2, 3)),
    ((3, 20_001), 1),
    ((20_001, 3), 0),
)


class ReduceBenchmark(Benchmark):
    def rows(self, device: str) -> Iterator[Row]:
        row = partial(Row, self.operator)
        if self.operator == "reduce_min":
            # It shares its code with the maximum, so one row is enough.
            yield row("float32", (LARGE if device == "cuda" else CACHED,), quick=True)
        elif device == "cuda":
            yield row("uint8", (4 * LARGE,), quick=True)
            yield row("float32", (LARGE,), quick=True)
        else:
            for dtype, size in product(("uint8", "float32"), (TINY, CACHED, LARGE)):
                yield row(dtype, (size,), quick=size == CACHED or dtype == "float32")
            for axis in (0, 1):
                yield row("float32", (4096, 4096), {"axis": axis})

    def groups(self, row: Row) -> tuple[str, ...]:
        return (MAIN_ROWS, FLOAT32_ROWS) if row.dtype == "float32" else (MAIN_ROWS,)

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        call, (low, high) = super().call(row, shape, random), value_range(row)
        # The extreme value comes last, so only a kernel that reads to the end finds it. It varies,
        # so that an earlier result is no answer.
        beyond = int(random.integers(1, 25))
        least = low - beyond if low < 0 else 0
        call.arrays[0].flat[-1] = high + beyond if self.operator == "reduce_max" else least
        return call


class ReduceDefinition(DeclaredDefinition):
    types = (*values.FLOATS, *(f for f in FORMATS.values() if f.is_integer or f.kind == "bool"))
    conventions = COMPARISON_CONVENTIONS
    takes_any_values = True
    timed = ReduceBenchmark

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._greatest = name == "reduce_max"

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        data = _Vectors(sweep, self._greatest)
        for length in values.lengths(sweep):
            places = {length - 1, 0, int(sweep.rng.integers(length))}
            for place in [length - 1] if sweep.is_shared else sorted(places):
                yield data.case("sizes", data.peaked(length, place))
        for place in sweep.some(sweep.share(range(131), 8), 4):
            yield data.case("sizes", data.peaked(131, place))
        for length in values.large_lengths(sweep):
            for place in sweep.share((0, int(sweep.rng.integers(length)), length - 1), 1):
                yield data.case("large", data.peaked(length, place))
        yield from _shapes(sweep)
        for length in [131] if sweep.is_shared else (3, 131, 4097):
            yield from data.specials(length)
        yield data.case("reuse", data.peaked(131, 40))

    def models(self, expect: Expect) -> Iterator[Model]:
        yield from models.extremum_models(expect, self._greatest)
        yield from _skipping_tails(expect)
        yield Model("compares unsigned values as signed", partial(_as_signed, expect))


class _Vectors:
    """Vectors whose result depends on one element."""

    def __init__(self, sweep: Sweep, greatest: bool) -> None:
        self._sweep, self._rng, self._format = sweep, sweep.rng, sweep.format
        self._greatest = greatest

    def case(self, check: str, vector: Array) -> Case:
        """With a built-in axis, several rotations of the vector lie along that axis."""
        axes = np.ravel(self._sweep.fixed.get("axis", ())).tolist()
        if axes and all(type(axis) is int and abs(axis) < 8 for axis in axes):
            rank = max(len(axes) + 1, *(max(axis + 1, -axis) for axis in axes))
            kept = next(axis for axis in range(rank) if {axis, axis - rank}.isdisjoint(axes))
            rows = np.stack([np.roll(vector, shift) for shift in range(3)])
            rows = rows.reshape(*rows.shape, *[1] * (rank - 2))
            vector = np.ascontiguousarray(np.moveaxis(rows, (0, 1), (kept, axes[0])))
        return self._sweep.case(check, vector)

    def peaked(self, length: int, place: int) -> Array:
        format, x = self._format, values.ordinary(self._rng, length, self._format)
        peak: float = 9 if self._greatest else -9
        if format.kind != "float":
            peak = format.highest if self._greatest else format.lowest
            x[x == peak] = format.lowest if self._greatest else format.highest
        x[place] = peak
        return x

    def specials(self, length: int) -> Iterator[Case]:
        rng, format, sign = self._rng, self._format, 1 if self._greatest else -1
        if format.kind == "bool":
            yield self.case("range", np.full(length, not self._greatest))
            return
        yield self.case("rounding", values.close(rng, length, format))
        if format.is_integer:
            for end in (format.lowest, format.highest):
                yield self.case("range", np.full(length, end, format.dtype))
            yield self.case("negative", values.negative(rng, length, format))
            return
        # For a minimum, it is positive values that show a start from zero.
        losers = values.make(sign * values.negative(rng, length, format), format)
        yield self.case("negative", losers)
        yield self.case("range", values.wide(rng, length, format))
        yield self.case("subnormals", values.subnormal(rng, length, format))
        yield self.case("infinity", values.make(np.full(length, -sign * np.inf), format))
        plain, nans = values.ordinary(rng, length, format), values.nans(format)
        zeros = values.make(np.full(length, -sign * 0.0), format)
        places = (0, length - 1, *rng.integers(0, length, 4).tolist())
        for number, place in enumerate(self._sweep.share(places, 2)):
            yield self.case("nan", _with(plain, place, nans[number]))
            if number < 3:
                yield self.case("zeros", _with(zeros, place, sign * 0.0))
                yield self.case("infinity", _with(plain, place, sign * np.inf))


def _with(x: Array, place: int, value: Any) -> Array:
    changed = x.copy()
    changed[place] = value
    return changed


def _shapes(sweep: Sweep) -> Iterator[Case]:
    rng, format = sweep.rng, sweep.format

    def draw(shape: values.Shape) -> Array:
        if format.kind == "bool":
            return np.asarray((rng.random(shape) < 0.03) == (sweep.operator == "reduce_max"))
        return values.ordinary(rng, shape, format)

    yield sweep.case("shapes", draw((5, 67)))
    for shape, axis in sweep.share(_AXES, 1):
        yield sweep.case("shapes", draw(shape), axis=axis)
        if np.prod(shape) < 4096:
            for check, x in sweep.some(list(values.specials(rng, shape, format)), 2):
                yield sweep.case(check, x, axis=axis)
    if sweep.is_shared:
        return
    for width in values.lengths(sweep):
        for axis in (0, 1):
            yield sweep.case("shapes", draw((int(rng.integers(1, 19)), width)), axis=axis)
    yield sweep.case("options", draw((5, 67)), keepdims=True)
    for initial in (draw(1).item(), 100 if format.kind != "bool" else True, 0):
        yield sweep.case("options", draw(3), initial=initial)
    for layout in values.strided(format):
        yield sweep.case("strides", draw((19, 67)), layout=layout, axis=int(rng.integers(2)))
        yield sweep.case("strides", draw((19, 67)), layout=layout)
    if sweep.is_own:
        yield sweep.case("shapes", draw(0), initial=1)
        yield sweep.case("invalid", draw(0))


def _skipping_tails(expect: Expect) -> Iterator[Model]:
    def without_tail(tile: int, call: Call) -> Expected:
        x = call.arrays[0]
        # A sum of nothing is 0, but a maximum must read something.
        kept = x.size // tile * tile or (0 if call.operator == "reduce_sum" else None)
        return expect(with_first(call, x.flat[:kept] if call.options.get("axis") is None else x))

    for tile in (4, 8, 16, 32, 64):
        name = f"skips the elements after the last whole tile of {tile}"
        yield Model(name, partial(without_tail, tile))


def _as_signed(expect: Expect, call: Call) -> Expected | None:
    x = call.arrays[0]
    if format_of(x.dtype).kind != "uint":
        return None
    return Expected((expect(with_first(call, x.view(f"i{x.itemsize}"))).arrays[0].view(x.dtype),))


# Sums


_SUM_AXES: tuple[tuple[Shape, Any], ...] = (
    ((5, 67), 1),
    ((67, 37), 0),
    ((131, 3), -1),
    ((3, 1100), 0),
    ((4, 5, 19), (0, 2)),
    ((20_001, 3), 0),
)


def cancelling(rng: Generator, shape: Shape, format: Format) -> Array:
    """Rows of floats of every magnitude. All cancel but one or two, which are small."""
    *rows, length = shape
    pairs = values.wide(rng, (*rows, (length - 1) // 2), format)
    rest = values.ordinary(rng, (*rows, length - 2 * pairs.shape[-1]), format)
    return np.concatenate([pairs, rest, -pairs], axis=-1)[..., rng.permutation(length)]


def near_tie(rng: Generator, shape: Shape, format: Format, result: Format) -> Array:
    """Rows whose sum is a tie of `result`, or is off one by the least value of `format`."""
    x = np.zeros(shape)
    precision = min(format.fraction_bits, result.fraction_bits)
    x[..., 0] = 1 + rng.integers(0, 2, shape[:-1]) * 2.0**-precision
    x[..., 1] = 2.0 ** -(result.fraction_bits + 1)
    least = math.ldexp(values.smallest_normal(format), -format.fraction_bits)
    x[..., 2] = rng.integers(-1, 2, shape[:-1]) * least
    return values.make(x[..., rng.permutation(shape[-1])], format)


def _error_in_any_order(call: Call, exact: Array) -> Array:
    """The most that rounding every addition can cause."""
    (x,), result = call.arrays, format_of(exact.dtype)
    axis, keepdims = call.options.get("axis"), call.options.get("keepdims", False)
    # Results of 16 bits or fewer must still be added in float32.
    unit = 2.0 ** (-53 if result.size == 8 else -24)
    with np.errstate(over="ignore", invalid="ignore"):
        magnitudes = np.abs(widen(x)).sum(axis, keepdims=keepdims)
        last_place = np.abs(widen(exact)) * 2.0**-result.fraction_bits
        return np.asarray((x.size // max(exact.size, 1)) * unit * magnitudes + last_place)


class SumBenchmark(Benchmark):
    def rows(self, device: str) -> Iterator[Row]:
        row = partial(Row, self.operator)
        if device == "cuda":
            yield row("float32", (LARGE,), quick=True)
            yield row("float64", (LARGE,))
            return
        for size in (TINY, CACHED):
            yield row("float32", (size,))
        for dtype in ("float32", "float64", "bfloat16", "uint8"):
            yield row(dtype, (2**24,), quick=dtype == "float32")
        for axis in (0, 1):
            yield row("float32", (4096, 4096), {"axis": axis})
        for dtype in "float32", "float64":
            yield row(dtype, (2**20,), values="cancelling")
            yield row(dtype, (1024, 1024), {"axis": 1})
            yield row(dtype, (16, 2**16), {"axis": 0})

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        format = format_of(row.dtype)
        if row.values is None or format.kind != "float":
            return super().call(row, shape, random)
        # This is the worst case, in which every element goes to the exact accumulator. The values
        # stay small enough that a sum in any order is finite.
        x = cancelling(random, shape, format)
        x[np.abs(widen(x)) > math.sqrt(format.max_value)] = 0
        return Call(self.operator, (x,), row.options)

    def answer(self, call: Call) -> Answer:
        answer = super().answer(call)
        x, (exact,) = call.arrays[0], answer.own.arrays
        if not is_float(exact):
            return answer
        # The bound for any order passes zeros in a long sum, whose errors really cancel.
        likely = 8 * (x.size // exact.size) * 2.0**-24 * np.sqrt(np.square(widen(x)).mean())
        margin = np.fmin(_error_in_any_order(call, exact), np.fmax(likely, abs(widen(exact)) / 8))
        return Answer(answer.own, Within((exact,), [margin]))


class SumDefinition(DeclaredDefinition):
    types = ReduceDefinition.types
    conventions = (FLUSHED_SUBNORMALS,)
    takes_any_values = True
    timed = SumBenchmark

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        rng, format = sweep.rng, sweep.format
        draw = partial(values.ordinary, rng, format=format)
        for length in values.lengths(sweep):
            yield sweep.case("sizes", draw(length))
        for length in values.large_lengths(sweep):
            yield sweep.case("large", draw(length))
        for check, x in values.specials(rng, 131, format):
            yield sweep.case(check, x)
        yield sweep.case("reuse", draw(131))
        if format.kind == "float" and sweep.audience.exact:
            for _ in range(4):
                yield sweep.case("range", cancelling(rng, (131,), format))
                yield sweep.case("rounding", near_tie(rng, (131,), format, format))
            yield sweep.case("zeros", values.make(np.full(131, -0.0), format))
        if sweep.is_shared:
            return
        for shape, axis in sweep.sample(_SUM_AXES, 2):
            yield sweep.case("shapes", draw(shape), axis=axis)
        yield sweep.case("shapes", draw(0))
        yield sweep.case("options", draw(131), keepdims=True)
        if format.kind == "float":
            yield sweep.case("options", draw(131), dtype="float64")
        for layout in sweep.sample(list(values.strided(format)), 1):
            yield sweep.case("strides", draw((19, 67)), layout=layout, axis=int(rng.integers(2)))

    def expect(self, call: Call, audience: Audience) -> Expected:
        """Lanewise must give the exact sum, and others a sum in any order."""
        (exact,) = by_reference(call)
        if audience.exact or not is_float(exact):
            return Expected((exact,))
        return Within((exact,), [_error_in_any_order(call, exact)])

    def models(self, expect: Expect) -> Iterator[Model]:
        return _skipping_tails(expect)
