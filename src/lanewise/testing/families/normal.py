"""Cases of `normal`: Lanewise's draws are checked one by one, and anyone else's as a sample."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import special

from lanewise import reference
from lanewise.formats import FORMATS, format_of
from lanewise.ops.seeding import Tile
from lanewise.peers.base import Array, Call
from lanewise.testing.definition import values
from lanewise.testing.definition.benchmark import CACHED, LARGE, TINY, Answer, Benchmark, Row, Shape
from lanewise.testing.definition.cases import Audience, Case, DeclaredDefinition, Sweep, take
from lanewise.testing.definition.expected import (
    Expected,
    Index,
    Mask,
    Outputs,
    element,
    show,
    widen,
)
from lanewise.testing.definition.randomness import LEVEL, Rejection, fit, independence

_DRAWS = 1 << 18
_MILLION = 10**6
_EXACT_DRAWS = 2**16
# A draw is standardised only if its rounding is at most this share of its standard deviation.
_FINEST_ROUNDING = 2.0**-14


@dataclass(frozen=True)
class NormalQuantiles(Expected):
    """The reference's draws, within the error that z is allowed."""

    call: Call

    def missed(self, actual: Outputs) -> Mask:
        return ~reference.normal_accepts(actual[0], *self.call.arrays, **self.call.options)


@dataclass(frozen=True)
class NormalDraws(Expected):
    """Independent draws from any generator."""

    mean: Array
    std: Array

    def missed(self, actual: Outputs) -> Mask:
        rejection = next(self.rejections(actual[0]), None)
        if rejection is not None and rejection.where is not None:
            return rejection.where
        return np.full(actual[0].shape, rejection is not None)

    def summary(self, wrong: Mask) -> str:
        if wrong.all() and wrong.size > 1:
            return f"{wrong.size:,} draws do not follow the normal distribution"
        return f"{np.count_nonzero(wrong):,} of {wrong.size:,} draws are too far from their mean"

    def contrast(self, actual: Outputs, index: Index) -> tuple[str, str]:
        rejection = next(self.rejections(actual[0]))
        if rejection.where is None:
            return rejection.expected, rejection.actual
        mean, std = (np.broadcast_to(x, actual[0].shape)[index] for x in (self.mean, self.std))
        return f"a draw of mean {mean:.9g} and std {std:.9g}", show(element(actual[0], index))

    def rejections(self, result: Array) -> Iterator[Rejection]:
        mean, std = (np.broadcast_to(widen(x), result.shape) for x in (self.mean, self.std))
        deviations, rounding = widen(result) - mean, np.abs(mean) * np.finfo(result.dtype).eps
        farthest = -special.ndtri(LEVEL / (2 * max(result.size, 1)))
        is_outlier = ~(np.abs(deviations) <= farthest * np.abs(std) + rounding)
        if is_outlier.any():
            yield Rejection("", "", np.asarray(is_outlier))
        is_usable = np.abs(std) * _FINEST_ROUNDING > rounding
        z = (deviations[is_usable] / std[is_usable])[:_DRAWS]
        if not z.size:
            return
        squares = np.square(z).sum()
        if 2 * special.ndtr(-abs(z.sum()) / math.sqrt(z.size)) < LEVEL:
            yield Rejection("the given mean", f"a mean that is {z.mean():+.3g} std from it")
        if 2 * min(special.chdtr(z.size, squares), special.chdtrc(z.size, squares)) < LEVEL:
            yield Rejection("the given std", f"{math.sqrt(squares / z.size):.4g} times that")
        yield from independence(z)
        yield from fit(special.ndtr(z), "normal")
        yield from _tails(z)


def _tails(z: Array) -> Iterator[Rejection]:
    """A clipped sampler, or a sum of uniforms, fits the middle well but has too few far draws."""
    seen, share = int(np.count_nonzero(np.abs(z) > 3.5)), 2 * special.ndtr(-3.5)
    if 2 * min(special.bdtr(seen, z.size, share), special.bdtrc(seen - 1, z.size, share)) < LEVEL:
        yield Rejection(f"about {share * z.size:.0f} draws beyond 3.5 std", f"{seen}")


class NormalDefinition(DeclaredDefinition):
    types = (FORMATS["float32"], FORMATS["float64"])
    required = ("seed",)
    is_random = True
    position = 55

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        rng, format = sweep.rng, sweep.format
        typed: dict[str, Any] = {} if format.name == "float32" else {"dtype": format.name}

        def case(check: str, mean: Any, std: Any, **options: Any) -> Case:
            seed = int(rng.integers(1 << (64 if sweep.audience.exact else 31), dtype=np.uint64))
            arrays = values.make(mean, format), values.make(std, format)
            return sweep.case(check, *arrays, seed=seed, **typed, **options)

        def spread(check: str, shape: values.Shape, **options: Any) -> Case:
            """Neighbours lie so far apart that a draw at the wrong place cannot pass."""
            return case(check, rng.uniform(-50, 50, shape), rng.uniform(0.25, 2, shape), **options)

        for length in values.lengths(sweep):
            yield spread("sizes", length)
        yield spread("large", 70_001)
        yield spread("shapes", (3, 7, 7))
        yield case("zeros", rng.uniform(-50, 50, 131), np.zeros(131))
        yield spread("reuse", 131)
        for mean, std in sweep.share(((0, 1), (100, 2.5), (0, 1e-6)), 1):
            yield case("distribution", np.full(_DRAWS, mean), np.full(_DRAWS, std))
        if sweep.is_shared:
            return
        yield case("shapes", rng.uniform(-50, 50, (5, 1)), rng.uniform(0.25, 2, 37))
        yield spread("shapes", 3, samples=(50,))
        if sweep.audience.exact:
            addresses: list[dict[str, Any]] = [{"offset": n} for n in (1, 2**34 - 50, 2**64 - 185)]
            for options in (*addresses, {"stream": 2**32 - 1}, {"tile": Tile((2, 3), (9, 101))}):
                yield spread("options", (5, 37), **options)
            for layout in sweep.sample(values.STRIDED, 1):
                yield spread("strides", (5, 67), layout=layout)

    def expect(self, call: Call, audience: Audience) -> Expected:
        if audience.exact:
            return NormalQuantiles((reference.normal(*call.arrays, **call.options),), call)
        return _any_draws(call)

    def crop(self, call: Call, axis: int, kept: slice) -> Call:
        mean, std = np.broadcast_arrays(*call.arrays)
        axis += mean.ndim - call.arrays[0].ndim
        return replace(call, arrays=tuple(take(x, axis, kept).copy() for x in (mean, std)))

    def benchmark(self) -> Benchmark:
        return NormalBenchmark(self.name, self.options)


def _any_draws(call: Call) -> NormalDraws:
    format = format_of(call.options.get("dtype", "float32"))
    if format not in NormalDefinition.types:
        raise ValueError(f"dtype={format} must be float32 or float64")
    mean, std = (reference.cast(array, format) for array in call.arrays)
    shape = (*_samples(call.options), *np.broadcast_shapes(mean.shape, std.shape))
    return NormalDraws((np.broadcast_to(np.zeros((), format.dtype), shape),), mean, std)


def _samples(options: Mapping[str, Any]) -> Shape:
    return tuple(np.atleast_1d(options.get("samples", ())).tolist())


@dataclass(frozen=True)
class _NormalAnswer(Answer):
    call: Call

    def misfit(self, actual: Outputs) -> str | None:
        draws = NormalDraws((), *self._first(_DRAWS))
        rejection = next(draws.rejections(actual[0].flat[:_DRAWS]), None)
        if rejection is None:
            return None
        return f"it gave {rejection.actual or 'an outlier'}, not {rejection.expected or 'a draw'}"

    def count_wrong(self, actual: Outputs, is_lanewise: bool) -> int:
        if not is_lanewise:
            return 0
        draws, options = actual[0].flat[:_EXACT_DRAWS], {**self.call.options, "samples": ()}
        is_right = reference.normal_accepts(draws, *self._first(_EXACT_DRAWS), **options)
        return int(np.count_nonzero(~is_right))

    def _first(self, count: int) -> list[Array]:
        """The mean and the std of the first draws."""
        return [np.broadcast_to(x, self.arrays[0].shape).flat[:count] for x in self.call.arrays]


class NormalBenchmark(Benchmark):
    """A row with `samples` draws standard normals. The others add noise to an array of means."""

    def rows(self, device: str) -> Iterator[Row]:
        many = LARGE if device == "cuda" else _MILLION
        for dtype, typed in (("float32", {}), ("float64", {"dtype": "float64"})):
            yield Row("normal", dtype, (1,), {**typed, "samples": many}, quick=not typed)
            yield Row("normal", dtype, (many,), typed, quick=not typed)
        if device != "cuda":
            yield from (Row("normal", "float32", (size,)) for size in (TINY, CACHED))

    def elements(self, row: Row) -> int:
        return math.prod(_samples(row.options) + row.shape)

    def adapted(self, row: Row, shape: Shape | None, fixed: Mapping[str, Any]) -> Row | None:
        is_ruled_out = shape not in (None, row.shape) and "samples" in row.options
        return None if is_ruled_out else super().adapted(row, shape, fixed)

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        is_standard = "samples" in row.options
        mean, std = (np.zeros(shape), 1) if is_standard else (random.uniform(0, 100, shape), 2.5)
        arrays = tuple(values.make(x, format_of(row.dtype)) for x in (mean, std))
        return Call("normal", arrays, {"seed": 1, **row.options})

    def answer(self, call: Call) -> Answer:
        return _NormalAnswer(_any_draws(call).arrays, call)


DEFINITIONS = [NormalDefinition("normal")]
