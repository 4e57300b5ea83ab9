"""The benchmarks of the samplers."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise import reference
from lanewise.formats import format_of
from lanewise.peers.base import Array, Call
from lanewise.testing.definition import values
from lanewise.testing.definition.benchmark import CACHED, LARGE, TINY, Answer, Benchmark, Row, Shape
from lanewise.testing.definition.expected import Mask, Outputs
from lanewise.testing.families.sampling.laws import Law
from lanewise.testing.families.sampling.statistics import Draws

_MILLION = 10**6
_FLOATS = ("float32", "float64")
_EXACT_DRAWS = 2**16
_TESTED_COUNTS = 2**20


def accepted(result: Array, call: Call) -> Mask:
    """Where a result of Lanewise's own is right."""
    judge = getattr(reference, f"{call.operator}_accepts")
    return np.asarray(judge(result, *call.arrays, **call.options))


def any_draws(law: Law, call: Call) -> Draws:
    """What is expected of a sampler that has a stream of its own."""
    usual = "int64" if law.is_discrete else reference.float_type(*call.arrays)
    format = format_of(call.options.get("dtype") or usual)
    if not law.is_discrete and format.name not in _FLOATS:
        raise ValueError(f"dtype={format} must be float32 or float64")
    shape = (*_samples(call.options), *np.broadcast_shapes(*(x.shape for x in call.arrays)))
    zeros, *given = (np.broadcast_to(x, shape) for x in (np.zeros((), format.dtype), *call.arrays))
    return Draws((zeros,), law, tuple(given), format, call.options.get("seed") or 0)


@dataclass(frozen=True)
class MeanRange:
    """Means drawn from [low, high), evenly or evenly in their logarithm."""

    low: float
    high: float
    logarithmic: bool = False
    name: str = "rate"

    def __str__(self) -> str:
        prefix = "log_" if self.logarithmic else ""
        return f"{prefix}{self.name}={self.low:.7g}..{self.high:.7g}"

    def draw(self, shape: Shape, random: Generator) -> Array:
        if self.logarithmic:
            return np.exp(random.uniform(math.log(self.low), math.log(self.high), shape))
        return random.uniform(self.low, self.high, shape)


@dataclass(frozen=True)
class _DrawsAnswer(Answer):
    draws: Draws
    call: Call

    def misfit(self, actual: Outputs) -> str | None:
        if self.draws.law.is_discrete:
            return self._misfit_of_counts(actual[0])
        rejection = next(self.draws.rejections(actual[0]), None)
        return rejection and f"it gave {rejection.actual or 'an outlier'}, not {rejection.expected}"

    def count_wrong(self, actual: Outputs, is_lanewise: bool) -> int:
        if not is_lanewise:
            return 0
        first, *given = (x.flat[:_EXACT_DRAWS] for x in (actual[0], *self.draws.parameters))
        call = Call(self.call.operator, tuple(given), {**self.call.options, "samples": ()})
        return int(np.count_nonzero(~accepted(first, call)))

    def _misfit_of_counts(self, result: Array) -> str | None:
        """Only the mean and the variance are tested. Finer faults are for `check` to report."""
        odd_step = (result.size // _TESTED_COUNTS) | 1
        counts, *given = (
            x.flat[::odd_step].astype(float) for x in (result, *self.draws.parameters)
        )
        means, variances = self.draws.law.moments(*given)
        deviations = (counts - means) / np.sqrt(np.maximum(variances, 1))
        variance = np.minimum(variances, 1).sum()
        # Each limit is six standard errors, plus a constant for the long tail of a few draws.
        if not abs(deviations.sum()) <= 6 * math.sqrt(variance) + 6:
            return f"the mean is {counts.mean():.6g} where it should be {means.mean():.6g}"
        squares = np.square(deviations).sum()
        if not abs(squares - variance) <= 6 * math.sqrt(3 * counts.size) + 60:
            return f"the variance is {squares / variance:.3f} times what it should be"
        return None


class SamplerBenchmark(Benchmark):
    def __init__(self, operator: str, options: Iterable[str], law: Law) -> None:
        super().__init__(operator, options)
        self._law = law

    @abstractmethod
    def parameters(self, row: Row, shape: Shape, random: Generator) -> Sequence[Array]: ...

    def elements(self, row: Row) -> int:
        return math.prod(_samples(row.options) + row.shape)

    def adapted(self, row: Row, shape: Shape | None, fixed: Mapping[str, Any]) -> Row | None:
        if shape not in (None, row.shape):
            row = replace(row, options={k: v for k, v in row.options.items() if k != "samples"})
        return super().adapted(row, shape, fixed)

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        arrays = tuple(self.parameters(row, shape, random))
        return Call(self.operator, arrays, {"seed": 1, **row.options})

    def answer(self, call: Call) -> Answer:
        draws = any_draws(self._law, call)
        # One draw is enough to validate the options.
        first = (x.flat[:1] for x in draws.parameters)
        getattr(reference, self.operator)(*first, **{**call.options, "samples": ()})
        return _DrawsAnswer(draws.arrays, draws, call)


class PoissonBenchmark(SamplerBenchmark):
    def rows(self, device: str) -> Iterator[Row]:
        def row(dtype: str, count: int, low: float, quick: bool = False, **options: Any) -> Row:
            return Row("poisson", dtype, (count,), options, MeanRange(low, 2 * low), quick=quick)

        if device == "cuda":
            yield from (row("float32", LARGE, low, quick=low == 8) for low in (1, 8, 32, 1000))
            return
        for dtype, low, samples, count in product(_FLOATS, (1, 8, 32), (1, 8, 64), (2, 8, 50)):
            is_quick = (dtype, low, samples, count) == ("float32", 8, 64, 50)
            yield row(dtype, count, low, is_quick, samples=samples)
        yield row("float32", CACHED, 8, quick=True)
        for dtype in _FLOATS:
            for low in (1, 8, 32, 1000, _MILLION):
                yield row(dtype, _MILLION, low, quick=(dtype, low) == ("float32", 32))
            yield Row("poisson", dtype, (_MILLION,), values=MeanRange(0.01, 1e5, logarithmic=True))
        for low in (8, 1000):
            yield row("float32", 1, low, samples=_MILLION)

    def groups(self, row: Row) -> tuple[str, ...]:
        return ("Poisson rows",)

    def parameters(self, row: Row, shape: Shape, random: Generator) -> Sequence[Array]:
        return _typed(row, row.values.draw(shape, random))


class _ByMeanBenchmark(SamplerBenchmark):
    types: tuple[str, str]

    def rows(self, device: str) -> Iterator[Row]:
        means = [MeanRange(low, 2 * low, name="mean") for low in (0.1, 1, 10, 1000, _MILLION)]
        means.append(MeanRange(0.1, _MILLION, logarithmic=True, name="mean"))
        size = LARGE if device == "cuda" else _MILLION
        for dtype, mean in product(self.types, means):
            is_quick = dtype == self.types[1] and mean.logarithmic
            yield Row(self.operator, dtype, (size,), values=mean, quick=is_quick)
        if device != "cuda":
            yield Row(self.operator, "float32", (CACHED,), values=means[2])


class BinomialBenchmark(_ByMeanBenchmark):
    types = "float32", "int64"

    def parameters(self, row: Row, shape: Shape, random: Generator) -> Sequence[Array]:
        """p is from 0.2 to 1, or less where a mean is below 1."""
        mean = row.values.draw(shape, random)
        (n,) = _typed(row, np.ceil(mean / random.uniform(0.2, 1, shape)))
        return n, (mean / n).astype(np.float64 if n.itemsize == 8 else np.float32)


class GammaBenchmark(_ByMeanBenchmark):
    types = _FLOATS

    def parameters(self, row: Row, shape: Shape, random: Generator) -> Sequence[Array]:
        return _typed(row, row.values.draw(shape, random), 1)


class NormalBenchmark(SamplerBenchmark):
    """A row with `samples` makes standard draws. The others have an array of parameters."""

    def rows(self, device: str) -> Iterator[Row]:
        many = LARGE if device == "cuda" else _MILLION
        for dtype, typed in (("float32", {}), ("float64", {"dtype": "float64"})):
            yield Row(self.operator, dtype, (1,), {**typed, "samples": many}, quick=not typed)
            yield Row(self.operator, dtype, (many,), typed, quick=not typed)
        if device != "cuda":
            yield from (Row(self.operator, "float32", (size,)) for size in (TINY, CACHED))

    def parameters(self, row: Row, shape: Shape, random: Generator) -> Sequence[Array]:
        if "samples" in row.options:
            return _typed(row, np.zeros(shape), 1)
        return _typed(row, *self.varied(shape, random))

    def varied(self, shape: Shape, random: Generator) -> tuple[Array, float]:
        return random.uniform(0, 100, shape), 2.5


class UniformBenchmark(NormalBenchmark):
    def varied(self, shape: Shape, random: Generator) -> tuple[Array, float]:
        return random.uniform(0, 50, shape), 100


def _typed(row: Row, *parameters: Any) -> list[Array]:
    return [values.make(x, format_of(row.dtype)) for x in parameters]


def _samples(options: Mapping[str, Any]) -> Shape:
    return tuple(np.atleast_1d(options.get("samples", ())).tolist())
