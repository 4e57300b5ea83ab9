"""Cases of `reduce_sum`: Lanewise must give the exact sum, and others a sum in any order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise import reference
from lanewise.formats import FORMATS, Format, format_of
from lanewise.peers.base import Array, Call
from lanewise.testing.definition import values
from lanewise.testing.definition.benchmark import CACHED, LARGE, TINY, Answer, Benchmark, Row, Shape
from lanewise.testing.definition.cases import (
    FLUSHED_SUBNORMALS,
    Audience,
    Case,
    DeclaredDefinition,
    Model,
    Sweep,
    with_first,
)
from lanewise.testing.definition.expected import Expected, Mask, Outputs, widen
from lanewise.testing.definition.models import Expect

_AXES: tuple[tuple[Shape, Any], ...] = (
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


@dataclass(frozen=True)
class SumInAnyOrder(Expected):
    """The exact sum, within the error that rounding every addition can cause."""

    allowed: Array

    @staticmethod
    def of(call: Call, exact: Array) -> SumInAnyOrder:
        (x,), result = call.arrays, format_of(exact.dtype)
        axis, keepdims = call.options.get("axis"), call.options.get("keepdims", False)
        # Results of 16 bits or fewer must still be added in float32.
        unit = 2.0 ** (-53 if result.size == 8 else -24)
        with np.errstate(over="ignore", invalid="ignore"):
            magnitudes = np.abs(widen(x)).sum(axis, keepdims=keepdims)
            last_place = np.abs(widen(exact)) * 2.0**-result.fraction_bits
            allowed = (x.size // max(exact.size, 1)) * unit * magnitudes + last_place
        return SumInAnyOrder((exact,), np.asarray(allowed))

    def missed(self, actual: Outputs) -> Mask:
        wanted = widen(self.arrays[0])
        with np.errstate(over="ignore", invalid="ignore"):
            is_near = np.isfinite(wanted) & (np.abs(widen(actual[0]) - wanted) <= self.allowed)
        return np.asarray(super().missed(actual) & ~is_near)


class SumDefinition(DeclaredDefinition):
    types = (*values.FLOATS, *(f for f in FORMATS.values() if f.is_integer or f.kind == "bool"))
    conventions = (FLUSHED_SUBNORMALS,)
    takes_any_values = True
    position = 25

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
        for shape, axis in sweep.sample(_AXES, 2):
            yield sweep.case("shapes", draw(shape), axis=axis)
        yield sweep.case("shapes", draw(0))
        yield sweep.case("options", draw(131), keepdims=True)
        if format.kind == "float":
            yield sweep.case("options", draw(131), dtype="float64")
        for layout in sweep.sample(list(values.strided(format)), 1):
            yield sweep.case("strides", draw((19, 67)), layout=layout, axis=int(rng.integers(2)))

    def expect(self, call: Call, audience: Audience) -> Expected:
        exact = reference.reduce_sum(call.arrays[0], **call.options)
        if audience.exact or format_of(exact.dtype).is_integer:
            return Expected((exact,))
        return SumInAnyOrder.of(call, exact)

    def models(self, expect: Expect) -> Iterator[Model]:
        for tile in (4, 8, 16, 32, 64):
            name = f"skips the elements after the last whole tile of {tile}"
            yield Model(name, partial(_whole_tiles_only, expect, tile))

    def benchmark(self) -> Benchmark:
        return SumBenchmark(self.name, self.options)


def _whole_tiles_only(expect: Expect, tile: int, call: Call) -> Expected | None:
    x = call.arrays[0]
    return expect(with_first(call, x[: x.size // tile * tile])) if x.ndim == 1 else None


@dataclass(frozen=True)
class _SumAnswer(Answer):
    call: Call

    def count_wrong(self, actual: Outputs, is_lanewise: bool) -> int:
        (exact,) = self.arrays
        if is_lanewise or format_of(exact.dtype).is_integer:
            return super().count_wrong(actual, is_lanewise)
        # The bound for any order passes zeros in a long sum, whose errors really cancel.
        x, bounded = widen(self.call.arrays[0]), SumInAnyOrder.of(self.call, exact)
        likely = 8 * (x.size // exact.size) * 2.0**-24 * np.sqrt(np.square(x).mean())
        allowed = np.fmin(bounded.allowed, np.fmax(likely, np.abs(widen(exact)) / 8))
        missed = replace(bounded, allowed=allowed).missed((actual[0].reshape(exact.shape),))
        return int(np.count_nonzero(missed))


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
        return _SumAnswer((reference.reduce_sum(call.arrays[0], **call.options),), call)


DEFINITIONS = [SumDefinition("reduce_sum")]
