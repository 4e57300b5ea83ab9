"""The benchmark of `poisson`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise import reference
from lanewise.formats import format_of
from lanewise.peers.base import Array, Call
from lanewise.testing.definition.benchmark import CACHED, LARGE, Answer, Benchmark, Row, Shape
from lanewise.testing.definition.expected import Outputs

_MILLION = 10**6
_RATE_TYPES = ("float32", "float64")
_EXACT_COUNTS = 2**16
_TESTED_COUNTS = 2**20


@dataclass(frozen=True)
class RateRange:
    """Rates drawn from [low, high), evenly or evenly in their logarithm."""

    low: float
    high: float
    logarithmic: bool = False

    def __str__(self) -> str:
        prefix = "log_" if self.logarithmic else ""
        return f"{prefix}rate={self.low:.7g}..{self.high:.7g}"

    def draw(self, shape: Shape, random: Generator) -> Array:
        if self.logarithmic:
            return np.exp(random.uniform(math.log(self.low), math.log(self.high), shape))
        return random.uniform(self.low, self.high, shape)


@dataclass(frozen=True)
class _CountsAnswer(Answer):
    rates: Array
    """The rate of each count."""
    options: Mapping[str, Any]

    def misfit(self, actual: Outputs) -> str | None:
        """Another sampler has its own stream, so only its mean and variance can be tested."""
        odd_step = (self.rates.size // _TESTED_COUNTS) | 1
        rates = self.rates.flat[::odd_step].astype(np.float64)
        counts = actual[0].flat[::odd_step].astype(np.float64)
        deviations = (counts - rates) / np.sqrt(np.maximum(rates, 1))
        variance = np.minimum(rates, 1).sum()
        # Each limit is six standard errors, plus a constant for the long tail of a few draws.
        if not abs(deviations.sum()) <= 6 * math.sqrt(variance) + 6:
            return f"the mean is {counts.mean():.6g} where the rates' is {rates.mean():.6g}"
        squares = np.square(deviations).sum()
        if not abs(squares - variance) <= 6 * math.sqrt(3 * rates.size) + 60:
            return f"the variance is {squares / variance:.3f} times the rate"
        return None

    def count_wrong(self, actual: Outputs, is_lanewise: bool) -> int:
        if not is_lanewise:
            return 0
        counts, rates = actual[0].flat[:_EXACT_COUNTS], self.rates.flat[:_EXACT_COUNTS]
        return int(np.count_nonzero(~reference.poisson_accepts(counts, rates, **self.options)))


class PoissonBenchmark(Benchmark):
    def rows(self, device: str) -> Iterator[Row]:
        if device == "cuda":
            for low in (1, 8, 32, 1000):
                yield _row("float32", LARGE, low, quick=low == 8)
            return
        for dtype, low, samples, count in product(_RATE_TYPES, (1, 8, 32), (1, 8, 64), (2, 8, 50)):
            is_quick = (dtype, low, samples, count) == ("float32", 8, 64, 50)
            yield _row(dtype, count, low, is_quick, samples=samples)
        yield _row("float32", CACHED, 8, quick=True)
        for dtype in _RATE_TYPES:
            for low in (1, 8, 32, 1000, _MILLION):
                yield _row(dtype, _MILLION, low, quick=(dtype, low) == ("float32", 32))
            yield Row("poisson", dtype, (_MILLION,), values=RateRange(0.01, 1e5, logarithmic=True))
        for low in (8, 1000):
            yield _row("float32", 1, low, samples=_MILLION)

    def groups(self, row: Row) -> tuple[str, ...]:
        return ("Poisson rows",)

    def adapted(self, row: Row, shape: Shape | None, fixed: Mapping[str, Any]) -> Row | None:
        if shape not in (None, row.shape):
            row = replace(row, options=_without_samples(row.options))
        return super().adapted(row, shape, fixed)

    def elements(self, row: Row) -> int:
        return math.prod(_result_shape(row.shape, row.options))

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        rate = row.values.draw(shape, random).astype(format_of(row.dtype).dtype)
        return Call("poisson", (rate,), {"seed": 1, **row.options})

    def answer(self, call: Call) -> Answer:
        (rate,), options = call.arrays, _without_samples(call.options)
        rates = np.broadcast_to(rate, _result_shape(rate.shape, call.options))
        # One count is enough to validate the options and to show the type of the result.
        example = reference.poisson(rates.flat[:1], **options)
        return _CountsAnswer((np.broadcast_to(example[0], rates.shape),), rates, options)


def _row(dtype: str, count: int, low: float, quick: bool = False, **options: Any) -> Row:
    return Row("poisson", dtype, (count,), options, RateRange(low, 2 * low), quick=quick)


def _without_samples(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "samples"}


def _result_shape(shape: Shape, options: Mapping[str, Any]) -> Shape:
    return (*np.atleast_1d(options.get("samples", ())).tolist(), *shape)
