"""The samplers' benchmarks and cases.

Lanewise's draws are checked one by one, and anyone else's as a sample.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise import reference
from lanewise.formats import FORMATS, Format, format_of
from lanewise.ops.seeding import Tile
from lanewise.peers.base import Array, Call
from lanewise.testing.definition import values
from lanewise.testing.definition.benchmark import CACHED, LARGE, TINY, Answer, Benchmark, Row, Shape
from lanewise.testing.definition.cases import (
    Audience,
    Case,
    Convention,
    DeclaredDefinition,
    Model,
    Sweep,
    take,
)
from lanewise.testing.definition.expected import (
    Expected,
    Mask,
    Outputs,
    Refusal,
    by_reference,
    widen,
)
from lanewise.testing.definition.models import Expect
from lanewise.testing.families.statistics import LAWS, Draws

_MILLION = 10**6
_FLOATS = ("float32", "float64")
_EXACT_DRAWS = 2**16
_TESTED_COUNTS = 2**20


def accepted(result: Array, call: Call) -> Mask:
    """Where a result of Lanewise's own is right."""
    judge = getattr(reference, f"{call.operator}_accepts")
    return np.asarray(judge(result, *call.arrays, **call.options))


def any_draws(call: Call) -> Draws:
    """What is expected of a sampler that has a stream of its own."""
    law = LAWS[call.operator]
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
            return _log_uniform(random, self.low, self.high, shape)
        return random.uniform(self.low, self.high, shape)


@dataclass(frozen=True)
class _DrawsAnswer(Answer):
    own: Draws
    call: Call = field(kw_only=True)

    def misfit(self, actual: Outputs) -> str | None:
        if self.own.law.is_discrete:
            return self._misfit_of_counts(actual[0])
        rejection = next(self.own.rejections(actual[0]), None)
        return rejection and f"it gave {rejection.actual or 'an outlier'}, not {rejection.expected}"

    def count_wrong(self, actual: Outputs, is_lanewise: bool) -> int:
        if not is_lanewise:
            return 0
        first, *given = (x.flat[:_EXACT_DRAWS] for x in (actual[0], *self.own.parameters))
        call = Call(self.call.operator, tuple(given), {**self.call.options, "samples": ()})
        return int(np.count_nonzero(~accepted(first, call)))

    def _misfit_of_counts(self, result: Array) -> str | None:
        """Only the mean and the variance are tested. Finer faults are for `check` to report."""
        odd_step = (result.size // _TESTED_COUNTS) | 1
        counts, *given = (x.flat[::odd_step].astype(float) for x in (result, *self.own.parameters))
        means, variances = self.own.law.moments(*given)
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
        draws = any_draws(call)
        # One draw is enough to validate the options.
        first = (x.flat[:1] for x in draws.parameters)
        getattr(reference, self.operator)(*first, **{**call.options, "samples": ()})
        return _DrawsAnswer(draws, draws, call=call)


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


class ByMeanBenchmark(SamplerBenchmark):
    """That of the binomial and gamma distributions."""

    def rows(self, device: str) -> Iterator[Row]:
        types = ("float32", "int64") if self.operator == "binomial" else _FLOATS
        means = [MeanRange(low, 2 * low, name="mean") for low in (0.1, 1, 10, 1000, _MILLION)]
        means.append(MeanRange(0.1, _MILLION, logarithmic=True, name="mean"))
        size = LARGE if device == "cuda" else _MILLION
        for dtype, mean in product(types, means):
            is_quick = dtype == types[1] and mean.logarithmic
            yield Row(self.operator, dtype, (size,), values=mean, quick=is_quick)
        if device != "cuda":
            yield Row(self.operator, "float32", (CACHED,), values=means[2])

    def parameters(self, row: Row, shape: Shape, random: Generator) -> Sequence[Array]:
        mean = row.values.draw(shape, random)
        if self.operator == "gamma":
            return _typed(row, mean, 1)
        # p is from 0.2 to 1, or less where a mean is below 1.
        (n,) = _typed(row, np.ceil(mean / random.uniform(0.2, 1, shape)))
        return n, (mean / n).astype(np.float64 if n.itemsize == 8 else np.float32)


class ShiftedBenchmark(SamplerBenchmark):
    """That of normal and uniform draws. They are standard ones in a row with `samples`."""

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
        if self.operator == "normal":
            return _typed(row, random.uniform(0, 100, shape), 2.5)
        return _typed(row, random.uniform(0, 50, shape), 100)


def _typed(row: Row, *parameters: Any) -> list[Array]:
    return [values.make(x, format_of(row.dtype)) for x in parameters]


def _samples(options: Mapping[str, Any]) -> Shape:
    return tuple(np.atleast_1d(options.get("samples", ())).tolist())


_DRAWS_ON_A_GPU = 1 << 25
_SAMPLES = (((50,), (3,)), ((2, 3), (5, 37)))

Parameters = tuple[Any, ...]


@dataclass(frozen=True)
class OwnDraws(Expected):
    """The reference's draws, or others within the tolerance of their definition."""

    call: Call

    def missed(self, actual: Outputs) -> Mask:
        missed = super().missed(actual)
        return ~accepted(actual[0], self.call) if missed.any() else missed


class SamplerDefinition(DeclaredDefinition):
    types: tuple[Format, ...] = (FORMATS["float32"], FORMATS["float64"])
    required: tuple[str, ...] = ("seed",)
    is_random = True
    draws = 1 << 17
    variants: tuple[dict[str, Any], ...] = ({"tile": Tile((2, 3), (9, 101))},)
    invalid: Sequence[Parameters] = ()

    @abstractmethod
    def spread(self, sweep: Sweep, shape: values.Shape) -> Parameters:
        """Parameters so unlike their neighbours that a draw at the wrong place cannot pass."""

    @abstractmethod
    def points(self, sweep: Sweep) -> Iterator[Parameters]:
        """Those at which the distribution is tested. The ones that show most faults come first."""

    @abstractmethod
    def edges(self, sweep: Sweep) -> Iterator[tuple[str, Parameters]]:
        """Checks, and arrays of the extreme parameters that they are about."""

    def formats(self, first: Format) -> Sequence[Format]:
        return [first] * len(self.arguments)

    def sample_size(self, sweep: Sweep, point: Parameters) -> int:
        return 1024 if sweep.audience.exact else self.draws

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        is_exact, formats = sweep.audience.exact, self.formats(sweep.format)
        # An outside kernel that has no `dtype` may count on float32.
        is_wide = not LAWS[self.name].is_discrete and sweep.format.name != "float32"
        typed: dict[str, Any] = {"dtype": sweep.format.name} if is_wide else {}

        def case(check: str, parameters: Parameters, **options: Any) -> Case:
            seed = int(sweep.rng.integers(1 << (64 if is_exact else 31), dtype=np.uint64))
            arrays = map(values.make, parameters, formats)
            return sweep.case(check, *arrays, seed=seed, **{**typed, **options})

        for length in values.lengths(sweep):
            yield case("sizes", self.spread(sweep, length))
        for length in sweep.share((4097, 70_001), 0):
            yield case("large", self.spread(sweep, length))
        yield case("shapes", self.spread(sweep, (3, 7, 7)))
        for samples, shape in [] if sweep.is_shared else sweep.sample(_SAMPLES, 1):
            yield case("shapes", self.spread(sweep, shape), samples=samples)
        if len(formats) > 1 and not sweep.is_shared:
            yield case("shapes", (self.spread(sweep, (5, 1))[0], self.spread(sweep, 37)[1]))
        yield case("reuse", self.spread(sweep, 131))
        for bad in self.invalid:
            if all(
                x % 1 == 0 or each.kind == "float" for x, each in zip(bad, formats, strict=True)
            ):
                good = self.spread(sweep, 130 if sweep.is_shared else 4)
                yield case("invalid", tuple(map(np.append, good, bad)))
        for check, parameters in self.edges(sweep):
            yield case(check, parameters)
        for point in self.points(sweep):
            size = self.sample_size(sweep, point)
            yield case("distribution", tuple(np.full(size, x) for x in point))
        if is_exact:
            addresses: list[dict[str, Any]] = [{"stream": 2**32 - 1}]
            addresses += [{"offset": n} for n in (1, 2, 3, 2**34 - 50, 2**64 - 5 * 37)]
            for options in *addresses, *(() if sweep.is_shared else sweep.sample(self.variants, 1)):
                yield case("options", self.spread(sweep, (5, 37)), **options)
            for layout in [] if sweep.is_shared else sweep.sample(values.STRIDED, 1):
                yield case("strides", self.spread(sweep, (5, 67)), layout=layout)

    def expect(self, call: Call, audience: Audience) -> Expected:
        if audience.exact:
            return OwnDraws(by_reference(call), call)
        given = np.broadcast_arrays(*map(widen, call.arrays))
        with np.errstate(invalid="ignore"):
            is_invalid = ~reference.IS_VALID[self.name](*given)
        if is_invalid.any():
            pairs = zip(self.arguments, given, strict=True)
            found = " and ".join(f"{name} of {x[is_invalid][0]}" for name, x in pairs)
            return Refusal((), f"there is no distribution for {found}", is_invalid)
        return any_draws(call)

    def crop(self, call: Call, axis: int, kept: slice) -> Call:
        arrays = np.broadcast_arrays(*call.arrays)
        axis += arrays[0].ndim - call.arrays[0].ndim
        return replace(call, arrays=tuple(take(x, axis, kept).copy() for x in arrays))

    def exempt(self, point: str, call: Call) -> Mask | bool:
        return point == "nan" and any(np.isnan(widen(x)).any() for x in call.arrays)


class CountDefinition(SamplerDefinition):
    variants = (
        *SamplerDefinition.variants,
        {"dtype": "uint8"},
        {"dtype": "float32", "invalid": "mark"},
    )

    def highest(self, sweep: Sweep) -> float:
        """A mean so low that the parameter's format, and the result's, hold every likely count."""
        formats = [sweep.format]
        if not sweep.audience.exact:
            formats.append(format_of(sweep.fixed.get("dtype", "int64")))
        ends = (x.max_value if x.kind == "float" else x.highest for x in formats)
        return min(min(2.0**62, *ends) / 2, sweep.highest_rate)

    def means(self, sweep: Sweep, shape: values.Shape, low: float, high: float) -> Array:
        highest = self.highest(sweep)
        return _log_uniform(sweep.rng, min(low, highest), min(high, highest), shape)

    def models(self, expect: Expect) -> Iterator[Model]:
        def held_as_first(call: Call) -> Expected | None:
            sample, format = expect(call), format_of(call.arrays[0].dtype)
            return replace(sample, held=format) if isinstance(sample, Draws) else None

        yield Model(self.conventions[0].trait, held_as_first)


def _counts_in(type: str, *libraries: str) -> tuple[Convention]:
    return (Convention(libraries, f"holds counts in {type}", f"returns counts in {type}"),)


class PoissonDefinition(CountDefinition):
    timed = PoissonBenchmark
    types = (*values.FLOATS, FORMATS["int32"], FORMATS["int64"])
    conventions = _counts_in("the rate's type", "torch")
    invalid = ((-1.0,), (np.nan,), (np.inf,))

    def spread(self, sweep: Sweep, shape: values.Shape) -> Parameters:
        return (self.means(sweep, shape, 0.05, 1e4),)

    def points(self, sweep: Sweep) -> Iterator[Parameters]:
        """They lie on both sides of the rates at which samplers commonly change their method."""
        rates = 30, 10.5, 9.5, 4, 1, 0.1, 1e-3, 1e-6, 65, 1e3, 5e3, 1e4, 1e6, 1e8, 1e10, 1e12
        huge = (1e16, 1e18) if sweep.format.size == 8 or sweep.audience.exact else ()
        for rate in *rates, *huge:
            if rate <= self.highest(sweep) and (rate >= 1 or sweep.format.kind == "float"):
                yield (rate,)

    def edges(self, sweep: Sweep) -> Iterator[tuple[str, Parameters]]:
        yield "zeros", (values.sprinkled(sweep.rng, self.spread(sweep, 131)[0], [0.0], 0.5),)
        if sweep.audience.exact:
            yield "range", (self.means(sweep, 4096, 1e-12, np.inf),)
        elif sweep.format.kind == "float":
            # Here exp(-rate) rounds to 1, and a loop that waits to fall below it never starts.
            for low, high in ((1e-12, 1e-6), (values.smallest_normal(sweep.format), 1e-12)):
                yield "range", (self.means(sweep, 4099, min(low, high), high),)
            yield "subnormals", (np.abs(values.subnormal(sweep.rng, 131, sweep.format)),)

    def sample_size(self, sweep: Sweep, point: Parameters) -> int:
        is_cheap = sweep.audience.device == "cuda" and point[0] in (1e3, 5e3)
        is_long = is_cheap and not sweep.audience.exact
        return _DRAWS_ON_A_GPU if is_long else super().sample_size(sweep, point)


class BinomialDefinition(CountDefinition):
    timed = ByMeanBenchmark
    types = (*SamplerDefinition.types, FORMATS["int32"], FORMATS["int64"])
    conventions = _counts_in("n's type", "torch", "jax")
    invalid = ((-1, 0.5), (9, 1.5), (9, -0.5), (9, np.nan), (np.nan, 0.5))

    def formats(self, first: Format) -> Sequence[Format]:
        return first, FORMATS["float64" if first.size == 8 else "float32"]

    def highest(self, sweep: Sweep) -> float:
        is_float = sweep.format.kind == "float"
        return min(super().highest(sweep), 2 << sweep.format.fraction_bits if is_float else 2**53)

    def spread(self, sweep: Sweep, shape: values.Shape) -> Parameters:
        return np.floor(self.means(sweep, shape, 1, 1e4)), sweep.rng.random(shape)

    def points(self, sweep: Sweep) -> Iterator[Parameters]:
        """Samplers commonly change their method at a mean of 10 or 30, and mirror p above 1/2."""
        common = (100, 0.31), (100, 0.29), (21, 0.5), (19, 0.5), (40, 0.9), (1, 0.3), (5, 0.02)
        wide = (1000, 0.065), (10**4, 0.75), (10**6, 1e-6), (10**6, 1 - 1e-5), (10**7, 0.3)
        huge = (10**9, 3e-9), (10**9, 0.5), (10**12, 0.1), (2**53, 5e-16), (2**53, 0.3)
        return ((n, p) for n, p in (*common, *wide, *huge) if n <= self.highest(sweep))

    def edges(self, sweep: Sweep) -> Iterator[tuple[str, Parameters]]:
        rng, (n, p) = sweep.rng, self.spread(sweep, 131)
        yield "zeros", (values.sprinkled(rng, n, [0.0], 0.3), values.sprinkled(rng, p, [0, 1], 0.6))
        least = values.smallest_normal(self.formats(sweep.format)[1])
        yield "range", (n, _log_uniform(rng, least, 1e-12, 131))
        if sweep.audience.exact:
            p = _log_uniform(rng, 1e-16, 1, 2048)
            yield "range", (np.floor(self.means(sweep, 4096, 1, np.inf)), np.append(p, 1 - p))


class NormalDefinition(SamplerDefinition):
    timed, draws = ShiftedBenchmark, 1 << 18

    def spread(self, sweep: Sweep, shape: values.Shape) -> Parameters:
        return sweep.rng.uniform(-50, 50, shape), sweep.rng.uniform(0.25, 2, shape)

    def points(self, sweep: Sweep) -> Iterator[Parameters]:
        yield from ((0, 1), (100, 2.5), (0, 1e-6))

    def edges(self, sweep: Sweep) -> Iterator[tuple[str, Parameters]]:
        yield "zeros", (sweep.rng.uniform(-50, 50, 131), np.zeros(131))

    def sample_size(self, sweep: Sweep, point: Parameters) -> int:
        """It takes many of Lanewise's own draws to reach the far tails."""
        return self.draws if point[1] == 1 else super().sample_size(sweep, point)


class UniformDefinition(SamplerDefinition):
    timed = ShiftedBenchmark
    invalid = ((2, 1), (0, np.inf), (np.nan, 1))

    def spread(self, sweep: Sweep, shape: values.Shape) -> Parameters:
        return -_log_uniform(sweep.rng, 0.01, 100, shape), _log_uniform(sweep.rng, 0.01, 100, shape)

    def points(self, sweep: Sweep) -> Iterator[Parameters]:
        yield from ((0, 1), (-1, 1), (100, 102.5), (0, 1e-6), (-1e30, 1e29))

    def edges(self, sweep: Sweep) -> Iterator[tuple[str, Parameters]]:
        yield "zeros", (sweep.rng.uniform(-50, 50, 131),) * 2


class GammaDefinition(SamplerDefinition):
    timed = ByMeanBenchmark
    invalid = ((-1, 1), (1, -1), (np.nan, 1))

    def spread(self, sweep: Sweep, shape: values.Shape) -> Parameters:
        return _log_uniform(sweep.rng, 0.2, 1e4, shape), sweep.rng.uniform(0.25, 4, shape)

    def points(self, sweep: Sweep) -> Iterator[Parameters]:
        """In float32, the draws of a huge shape would be too coarse to tell much."""
        huge = (1e9, 1e12, 1e15) if sweep.format.size == 8 else ()
        shapes = 2.5, 1, 0.999, 0.5, 0.1, 0.01, 1e-3, 1.001, 12, 100, 1e4, 1e6, *huge
        return ((shape, 3 if shape > 1 else 1) for shape in shapes)

    def edges(self, sweep: Sweep) -> Iterator[tuple[str, Parameters]]:
        shape, scale = self.spread(sweep, 131)
        yield "zeros", (values.sprinkled(sweep.rng, shape, [0.0], 0.5), scale)
        low, high = (1e-5, 1e20) if sweep.audience.exact else (1e-12, 1e-3)
        yield "range", (_log_uniform(sweep.rng, low, high, 4099), np.ones(4099))


def _log_uniform(rng: Generator, low: float, high: float, shape: values.Shape) -> Array:
    return np.exp(rng.uniform(np.log(low), np.log(high), shape))
