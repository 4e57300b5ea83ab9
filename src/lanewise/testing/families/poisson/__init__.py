"""Cases of `poisson`: Lanewise's counts are checked one by one, and anyone else's as a sample."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lanewise import reference
from lanewise.formats import Format, format_of
from lanewise.ops.seeding import Tile
from lanewise.peers.base import Array, Call
from lanewise.testing.definition import values
from lanewise.testing.definition.benchmark import Benchmark
from lanewise.testing.definition.cases import (
    Audience,
    Case,
    Convention,
    DeclaredDefinition,
    Model,
    Sweep,
)
from lanewise.testing.definition.expected import Expected, Mask, Outputs, Refusal, widen
from lanewise.testing.definition.models import Expect
from lanewise.testing.families.poisson.benchmark import PoissonBenchmark
from lanewise.testing.families.poisson.statistics import PoissonDraws

DRAWS = 1 << 17
_DRAWS_ON_A_GPU = 1 << 25
# These lie on both sides of the rates at which samplers commonly change their method.
# The ones that show the most faults come first.
_RATES = (30, 10.5, 9.5, 4, 1, 0.1, 1e-3, 1e-6, 65, 1e3, 5e3, 1e4, 1e6, 1e8, 1e10, 1e12)
_HUGE_RATES = (1e16, 1e18)
_SAMPLES = (((50,), (3,)), ((2, 3), (5, 37)))
_VARIANTS: tuple[dict[str, Any], ...] = (
    {"tile": Tile((2, 3), (9, 101))},
    {"dtype": "uint8"},
    {"dtype": "float32", "invalid": "mark"},
)


@dataclass(frozen=True)
class Quantiles(Expected):
    """The reference's counts, or a neighbour where the uniform lies on a step."""

    call: Call

    def missed(self, actual: Outputs) -> Mask:
        missed = super().missed(actual)
        if not missed.any():
            return missed
        return ~reference.poisson_accepts(actual[0], *self.call.arrays, **self.call.options)


class PoissonDefinition(DeclaredDefinition):
    types = (*values.FLOATS, format_of("int32"), format_of("int64"))
    required = ("seed",)
    is_random = True
    conventions = (
        Convention(
            ("torch",), "holds counts in the rate's type", "returns counts in the rate's type"
        ),
    )
    position = 50

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        rng, format = sweep.rng, sweep.format
        result = format_of(sweep.fixed.get("dtype", "int64"))
        highest = min(_highest_rate(format), sweep.highest_rate)
        if not sweep.audience.exact:
            highest = min(highest, _highest_rate(result))

        def case(check: str, rate: Any, **options: Any) -> Case:
            seed = int(rng.integers(1 << (64 if sweep.audience.exact else 31), dtype=np.uint64))
            return sweep.case(check, values.make(rate, format), seed=seed, **options)

        def spread(shape: values.Shape, low: float = 0.05, high: float = 1e4) -> Array:
            """Neighbours lie so far apart that a count at the wrong place cannot pass."""
            return np.exp(rng.uniform(np.log(min(low, highest)), np.log(min(high, highest)), shape))

        for length in values.lengths(sweep):
            yield case("sizes", spread(length))
        for length in sweep.share((4097, 70_001), 0):
            yield case("large", spread(length))
        yield case("shapes", spread((3, 7, 7)))
        for samples, shape in [] if sweep.is_shared else sweep.sample(_SAMPLES, 1):
            yield case("shapes", spread(shape), samples=samples)
        yield case("zeros", values.sprinkled(rng, spread(131), [0.0], 0.5))
        yield case("reuse", spread(131, 100))
        for bad in (-1.0, *((np.nan, np.inf) if format.kind == "float" else ())):
            yield case("invalid", np.r_[spread(130 if sweep.is_shared else 4), bad])
        if sweep.audience.exact:
            yield case("range", spread(4096, 1e-12, highest))
            for rate in (*_RATES, *_HUGE_RATES):
                if rate <= highest:
                    yield case("distribution", np.full(1024, rate))
            for options in _addresses(sweep):
                yield case("options", spread((5, 37)), **options)
            for layout in [] if sweep.is_shared else sweep.sample(values.STRIDED, 1):
                yield case("strides", spread((5, 67)), layout=layout)
            return
        if format.kind == "float":
            # Here exp(-rate) rounds to 1, and a loop that waits to fall below it never starts.
            for low, high in ((1e-12, 1e-6), (values.smallest_normal(format), 1e-12)):
                yield case("range", spread(4099, min(low, high), high))
            yield case("subnormals", np.abs(values.subnormal(rng, 131, format)))
        for rate in (*_RATES, *(_HUGE_RATES if format.size == 8 else ())):
            if rate <= highest and (rate >= 1 or format.kind == "float"):
                is_cheap = sweep.audience.device == "cuda" and rate in (1e3, 5e3)
                yield case("distribution", np.full(_DRAWS_ON_A_GPU if is_cheap else DRAWS, rate))

    def expect(self, call: Call, audience: Audience) -> Expected:
        rate = call.arrays[0]
        is_invalid = ~((widen(rate) >= 0) & (widen(rate) <= 2.0**62))
        if is_invalid.any() and not audience.exact:
            rule = f"a rate of {widen(rate)[is_invalid][0]} has no distribution"
            return Refusal((), rule, is_invalid)
        if audience.exact:
            return Quantiles((reference.poisson(rate, **call.options),), call)
        result = format_of(call.options.get("dtype", "int64"))
        shape = (*np.broadcast_shapes(call.options.get("samples", ())), *rate.shape)
        rates = np.broadcast_to(rate, shape)
        return PoissonDraws(
            (np.zeros(shape, result.dtype),), rates, result, call.options["seed"] or 0
        )

    def models(self, expect: Expect) -> Iterator[Model]:
        def held_as_rates(call: Call) -> Expected | None:
            sample, format = expect(call), format_of(call.arrays[0].dtype)
            return replace(sample, held=format) if isinstance(sample, PoissonDraws) else None

        yield Model("holds counts in the rate's type", held_as_rates)

    def exempt(self, point: str, call: Call) -> Mask | bool:
        return point == "nan" and bool(np.isnan(widen(call.arrays[0])).any())

    def benchmark(self) -> Benchmark:
        return PoissonBenchmark(self.name, self.options)


DEFINITIONS = [PoissonDefinition("poisson")]


def _highest_rate(format: Format) -> float:
    """A rate so low that the format also holds every likely count."""
    return min(2.0**62, format.max_value if format.kind == "float" else format.highest) / 2


def _addresses(sweep: Sweep) -> Iterator[dict[str, Any]]:
    yield {"stream": 2**32 - 1}
    for offset in (1, 2, 3, 2**34 - 50, 2**64 - 5 * 37):
        yield {"offset": offset}
    if not sweep.is_shared:
        yield from sweep.sample(_VARIANTS, 1)
