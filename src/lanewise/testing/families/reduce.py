"""The cases, known mistakes, conventions and benchmark of `reduce_max` and `reduce_min`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise import reference
from lanewise.formats import FORMATS, format_of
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
    Audience,
    Case,
    DeclaredDefinition,
    Model,
    Sweep,
    with_first,
)
from lanewise.testing.definition.expected import Expected
from lanewise.testing.definition.models import Expect

_AXES: tuple[tuple[tuple[int, ...], Any], ...] = (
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


class ReduceDefinition(DeclaredDefinition):
    types = (*values.FLOATS, *(f for f in FORMATS.values() if f.is_integer or f.kind == "bool"))
    conventions = COMPARISON_CONVENTIONS
    takes_any_values = True
    position = 20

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

    def expect(self, call: Call, audience: Audience) -> Expected:
        return Expected((getattr(reference, self.name)(call.arrays[0], **call.options),))

    def models(self, expect: Expect) -> Iterator[Model]:
        yield from models.extremum_models(expect, self._greatest)
        for tile in (4, 8, 16, 32, 64):
            name = f"skips the elements after the last whole tile of {tile}"
            yield Model(name, partial(_without_tail, expect, tile))
        yield Model("compares unsigned values as signed", partial(_as_signed, expect))

    def benchmark(self) -> Benchmark:
        return ReduceBenchmark(self.name, self.options)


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

    def answer(self, call: Call) -> Answer:
        return Answer.exactly(getattr(reference, self.operator)(*call.arrays, **call.options))


DEFINITIONS = [ReduceDefinition("reduce_max"), ReduceDefinition("reduce_min")]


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


def _without_tail(expect: Expect, tile: int, call: Call) -> Expected:
    x = call.arrays[0]
    whole = x.reshape(-1)[: x.size // tile * tile or None]
    return expect(with_first(call, whole if call.options.get("axis") is None else x))


def _as_signed(expect: Expect, call: Call) -> Expected | None:
    x = call.arrays[0]
    if format_of(x.dtype).kind != "uint":
        return None
    return Expected((expect(with_first(call, x.view(f"i{x.itemsize}"))).arrays[0].view(x.dtype),))
