"""The cases, known mistakes, conventions and benchmark of `cast`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise import reference
from lanewise.formats import FORMATS, ROUNDINGS, Format, format_of
from lanewise.peers.base import Array, Call
from lanewise.testing.definition import models, values
from lanewise.testing.definition.benchmark import CACHED, LARGE, MAIN_ROWS, TINY, Benchmark, Row
from lanewise.testing.definition.cases import (
    FLUSHED_SUBNORMALS,
    Audience,
    Case,
    CaseLayout,
    Convention,
    DeclaredDefinition,
    Model,
    Sweep,
    with_first,
)
from lanewise.testing.definition.expected import (
    Expected,
    Mask,
    Outputs,
    any_of,
    parts,
    replaced,
    widen,
)
from lanewise.testing.definition.models import Expect

_TYPES = tuple(dict.fromkeys([*values.FLOATS, *FORMATS.values()]))
_WITH_OPTIONS = tuple(map(format_of, ("bfloat16", "float16", "float8_e4m3fn", "int8", "int32")))
_OPTIONS: tuple[dict[str, Any], ...] = (
    *({"rounding": mode} for mode in ROUNDINGS),
    {"saturate": True},
    {"truncate": True},
)
_EXHAUSTIVE_TARGETS = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_TIMED_PAIRS = (
    ("float32", "int64"),
    ("bool", "float32"),
    ("float32", "bfloat16"),
    ("bfloat16", "float32"),
    ("float32", "float16"),
    ("float16", "float32"),
    ("float32", "float8_e4m3fn"),
    ("float8_e4m3fn", "float32"),
    ("float64", "float16"),
)
_CONVENTIONS = (
    Convention(
        ("numpy", "cupy", "torch", "tensorflow", "onnxruntime", "litert"),
        "out-of-range",
        "leaves NaN and out-of-range floats undefined as integers",
    ),
    FLUSHED_SUBNORMALS,
    Convention(
        ("numpy", "cupy", "tensorflow", "jax"),
        "nan",
        "stores NaN as a zero in formats that have no NaN",
        lambda call: call.options["dtype"].startswith(("float4", "float6")),
    ),
    Convention(
        ("tensorflow", "litert"), "tests only the real part", "casts to bool by the real part"
    ),
    Convention(
        ("torch",),
        "saturates",
        "saturates to float8_e4m3fn",
        lambda call: call.options["dtype"] == "float8_e4m3fn",
    ),
)


@dataclass(frozen=True)
class AnyStochasticRounding(Expected):
    """Either neighbour, picked with no bias. `arrays` holds the lower one."""

    upper: Array
    share: Array
    """How far each value lies from the lower neighbour to the upper one, or NaN."""

    def missed(self, actual: Outputs) -> Mask:
        went_up = reference.same_bits(self.upper, actual[0])
        missed = super().missed(actual) & ~went_up
        for part in self.share < 0.5, self.share >= 0.5:
            # By Hoeffding's inequality, a right kernel passes this limit once in 10^10 times.
            if abs((went_up - self.share)[part].sum()) > math.sqrt(12 * np.count_nonzero(part)):
                missed = missed | part
        return np.asarray(missed)

    def summary(self, wrong: Mask) -> str:
        count = np.count_nonzero(wrong)
        return f"{count:,} values do not go to their neighbours in proportion to nearness"


def _any_rounding(call: Call) -> Expected:
    x, options = call.arrays[0], {"saturate": call.options.get("saturate", False)}
    lower, upper = (
        reference.cast(x, call.options["dtype"], rounding=way, **options) for way in ("down", "up")
    )
    with np.errstate(all="ignore"):
        gap = widen(upper) - widen(lower)
        share = np.where((gap > 0) & (gap < np.inf), (widen(x) - widen(lower)) / gap, np.nan)
    return AnyStochasticRounding((lower,), upper, share)


class CastBenchmark(Benchmark):
    def rows(self, device: str) -> Iterator[Row]:
        if device == "cuda":
            for source, target in _TIMED_PAIRS:
                yield Row("cast", source, (LARGE,), {"dtype": target}, quick=target != "float32")
            return
        yield Row("cast", "float32", (TINY,), {"dtype": "float16"})
        for size, (source, target) in product((CACHED, LARGE), _TIMED_PAIRS):
            is_quick = size == CACHED and source in ("float32", "bool")
            yield Row("cast", source, (size,), {"dtype": target}, quick=is_quick)
        for size, target in product(
            (10**6, LARGE // 4), ("bfloat16", "float16", "float8_e4m3fn", "int8")
        ):
            options = {"dtype": target, "rounding": "stochastic", "seed": 1}
            yield Row("cast", "float32", (size,), options)

    def groups(self, row: Row) -> tuple[str, ...]:
        return ("stochastic casts",) if "seed" in row.options else (MAIN_ROWS,)

    def is_periodic(self, row: Row) -> bool:
        return "seed" not in row.options


class CastDefinition(DeclaredDefinition):
    types = _TYPES
    conventions = _CONVENTIONS
    takes_any_values = True
    timed = CastBenchmark

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        source = sweep.format
        if "dtype" in sweep.fixed:
            targets = varied = [format_of(sweep.fixed["dtype"])]
        else:
            usual = format_of("float16" if source.name == "float32" else "float32")
            targets = list(dict.fromkeys([usual, *sweep.share(_TYPES, 0)]))
            varied = list(_TYPES if sweep.is_quick else _WITH_OPTIONS)
        yield from _structure(sweep, targets[0])
        variants: list[tuple[Format, dict[str, Any]]] = [
            (target, options)
            for target in varied
            for options in _OPTIONS
            if options.keys().isdisjoint(sweep.fixed)
        ]
        for target, options in [*((each, {}) for each in targets), *sweep.sample(variants, 6)]:
            x = harmless(sweep.rng, 131, source, target)
            yield sweep.case("options" if options else "sizes", x, dtype=target.name, **options)
            # No library's cast takes a rounding.
            if not (sweep.is_peer and "rounding" in options):
                for check, x in by_check(sweep.rng, source, target):
                    kept = x[:1000] if sweep.is_quick else x
                    yield sweep.case(check, kept, dtype=target.name, **options)
        if sweep.audience.exact and source.kind != "complex" and "rounding" not in sweep.fixed:
            real = [x for x in varied if x.kind not in ("bool", "complex")]
            for target in [] if sweep.is_shared else sweep.sample(real, 2):
                for check, x in by_check(sweep.rng, source, target):
                    options = {"rounding": "stochastic", "seed": sweep.seed}
                    yield sweep.case(check, x[:1000], dtype=target.name, **options)

    def expect(self, call: Call, audience: Audience) -> Expected:
        if call.options.get("rounding") == "stochastic":
            if not audience.exact:
                return _any_rounding(call)
            if call.options.get("seed") is None:
                raise ValueError("Lanewise's own stochastic rounding is checked with a seed")
        return super().expect(call, audience)

    def models(self, expect: Expect) -> Iterator[Model]:
        for middle in ("float32", "float64", "float16", "bfloat16"):
            yield Model(f"rounds twice, through {middle}", partial(_through, expect, middle))
        yield from models.roundings(expect)
        yield models.setting("saturates", expect, saturate=True)
        yield models.setting("clears the low bits instead of rounding", expect, truncate=True)
        yield Model("tests only the real part", partial(_of_real_part, expect))
        yield Model("drops NaN", partial(_without_nan, expect), partial=True)
        yield models.setting("saturates some values", expect, partial=True, saturate=True)
        yield Model("overflows to NaN", partial(_overflowing_to_nan, expect), partial=True)
        name = "wraps, or gives the lowest integer, where it must clamp"
        yield Model(name, _unclamped, partial=True)

    def exempt(self, point: str, call: Call) -> Mask | bool:
        x, target = call.arrays[0], format_of(call.options["dtype"])
        if point == "nan":
            return np.asarray(np.any([np.isnan(widen(part)) for part in parts(x)], axis=0))
        if point == "overflow" and target.part.kind == "float":
            return np.asarray(np.any([beyond(part, target.part) for part in parts(x)], axis=0))
        if point == "out-of-range" and target.is_integer and x.dtype.kind not in "biu":
            whole = np.trunc(widen(x)) if "rounding" not in call.options else widen(x)
            return np.asarray(~((whole >= target.lowest) & (whole < float(target.highest + 1))))
        return False

    def flushed_answers(self, call: Call, plain: Expected, flushed: Expected) -> list[Expected]:
        """A kernel may also flush a value that rounding would lift to the smallest normal."""
        x, target = call.arrays[0], format_of(call.options["dtype"]).part
        if target.kind != "float" or x.dtype.kind == "c":
            return []
        is_tiny = np.abs(widen(x)) < values.smallest_normal(target)
        return [replaced(flushed, is_tiny, zero) for zero in (0.0, -0.0)]

    def exhaustive_options(self, fixed: Mapping[str, Any]) -> list[dict[str, Any]]:
        targets = [fixed["dtype"]] if "dtype" in fixed else _EXHAUSTIVE_TARGETS
        return [{**fixed, "dtype": target} for target in targets]

    def expect_block(self, call: Call, audience: Audience) -> Expected:
        (x,) = call.arrays
        start = int(x.view(np.uint32)[0])
        return Expected((reference.cast_float32_range(start, start + x.size, **call.options),))


def _structure(sweep: Sweep, target: Format) -> Iterator[Case]:
    """The cases that test a kernel's loops, and not its arithmetic."""

    def case(check: str, shape: values.Shape, **layout: Any) -> Case:
        x = harmless(sweep.rng, shape, sweep.format, target)
        return sweep.case(check, x, dtype=target.name, **layout)

    for length in values.lengths(sweep):
        yield case("sizes", length)
    for length in values.large_lengths(sweep):
        yield case("large", length)
    for shape in sweep.share([(3, 37), (2, 3, 5, 7), *[(), (0,), (3, 0)] * sweep.is_own], 0):
        yield case("shapes", shape)
    for layout in sweep.share(list(values.strided(sweep.format)), 0):
        yield case("strides", (5, 67), layout=layout)
    yield case("reuse", 131)
    if sweep.is_own and not sweep.is_shared and "dtype" not in sweep.fixed:
        x = values.ordinary(sweep.rng, 131, sweep.format)
        yield sweep.case("in-place", x, layout=CaseLayout(out="in place"), dtype=sweep.format.name)
    if sweep.is_own and sweep.format.kind == "bool":
        yield sweep.case("range", np.arange(256, dtype=np.uint8).view(bool), dtype=target.name)


def _through(expect: Expect, middle: str, call: Call) -> Expected | None:
    x, target = call.arrays[0], format_of(call.options["dtype"]).part
    via = format_of(middle)
    if target.kind == "float" and (
        target.fraction_bits >= via.fraction_bits or target.max_value > via.max_value
    ):
        return None
    if x.dtype.kind == "c" and format_of(call.options["dtype"]).kind == "complex":
        return None
    return expect(with_first(call, reference.cast(x, middle)))


def _of_real_part(expect: Expect, call: Call) -> Expected:
    return expect(with_first(call, parts(call.arrays[0])[0]))


def _without_nan(expect: Expect, call: Call) -> Expected | None:
    target = format_of(call.options["dtype"])
    if target.kind != "float":
        return None
    limits = (np.inf, target.max_value, 0.0)
    expected, is_nan = expect(call), np.isnan(widen(call.arrays[0]))
    return any_of(*(replaced(expected, is_nan, sign * each) for each in limits for sign in (1, -1)))


def _overflowing_to_nan(expect: Expect, call: Call) -> Expected | None:
    target = format_of(call.options["dtype"])
    return (
        replaced(expect(call), beyond(call.arrays[0], target), np.nan) if target.has_nan else None
    )


def _unclamped(call: Call) -> Expected | None:
    """A conversion to 32 or 64 bits that gives the lowest value on overflow, then narrowed."""
    target, whole = format_of(call.options["dtype"]), np.trunc(widen(call.arrays[0]))
    if not target.is_integer:
        return None
    choices = [np.full(whole.shape, target.lowest, target.dtype)]
    for width in (32, 64):
        fitted = np.where(np.abs(whole) < 2.0 ** (width - 1), whole, -(2.0 ** (width - 1)))
        choices.append(fitted.astype(np.int64).astype(target.dtype))
    is_outside = beyond(whole, target) | np.isnan(whole) | (whole == float(target.highest + 1))
    right = reference.cast(call.arrays[0], **call.options)
    return any_of(*(Expected((np.where(is_outside, each, right),)) for each in choices))


# The inputs on which a cast from one format to another is most likely to go wrong


_SAMPLES = 256


def harmless(rng: Generator, shape: values.Shape, source: Format, target: Format) -> Array:
    """Values well inside the normal range of both formats."""
    if source.kind == "complex":
        real, imaginary = (harmless(rng, shape, source.part, target) for _ in range(2))
        return _complex(source, real, imaginary)
    if source.kind == "bool":
        return values.ordinary(rng, shape, source)
    floats = [each for each in (source, target.part) if each.kind == "float"]
    low = max([1 if source.is_integer else 0.25, *map(values.smallest_normal, floats)])
    high = min([100, *(each.max_value for each in floats)])
    signs = [1] if "uint" in (source.kind, target.kind) else [-1, 1]
    signs += [0] if target.kind == "bool" else []
    return values.make(rng.uniform(low, high, shape) * rng.choice(signs, shape), source)


def by_check(rng: Generator, source: Format, target: Format) -> Iterator[tuple[str, Array]]:
    """The hard values, sorted into the check that each belongs to."""
    pool = _pool(rng, source.part, target.part)
    for check, belongs in _classes(pool, source.part, target.part):
        chosen, pool_size = pool[belongs], int(belongs.sum())
        if pool_size:
            # Repeating the values makes each one meet both the vector loop and the tail.
            chosen = np.resize(rng.permutation(chosen), max(pool_size, 131))
            if source.kind == "complex":
                ones = np.ones_like(chosen)
                imaginary = np.where(rng.random(chosen.size) < 0.5, rng.permutation(chosen), ones)
                chosen = _complex(source, chosen, imaginary)
            yield check, chosen


def beyond(x: Array, target: Format) -> Mask:
    """Where a value lies outside the target's finite range."""
    wide = widen(x)
    if target.is_integer:
        return np.asarray((wide < target.lowest) | (wide > target.highest) | (wide >= 2.0**64))
    return np.asarray(np.abs(wide) > (target.max_value if target.kind == "float" else np.inf))


def _complex(format: Format, real: Array, imaginary: Array) -> Array:
    result = np.empty(real.shape, format.dtype)
    result.real, result.imag = real, imaginary
    return result


def _classes(pool: Array, source: Format, target: Format) -> Iterator[tuple[str, Mask]]:
    magnitude = np.abs(widen(pool))
    normals = [values.smallest_normal(each) for each in (source, target) if each.kind == "float"]
    left = np.ones(pool.shape, bool)
    for check, belongs in (
        ("nan", np.isnan(magnitude)),
        ("infinity", np.isinf(magnitude)),
        ("zeros", (magnitude == 0) & (source.kind == "float")),
        ("subnormals", (magnitude < max(normals, default=0)) & (source.kind == "float")),
        ("range", beyond(pool, target) | ((target.kind != "float") & (magnitude >= 2**31 - 1))),
        ("rounding", left),
    ):
        yield check, left & belongs
        left = left & ~belongs


def _pool(rng: Generator, source: Format, target: Format) -> Array:
    if source.kind == "bool":
        return np.array([False, True])
    if source.size <= 2:
        count = 2 * source.sign_bit if source.kind == "float" else 1 << (8 * source.size)
        return reference.from_codes(np.arange(count), source)
    if source.is_integer:
        return _integers(rng, source, target)
    marks = reference.cast(_marks(rng, target), source)
    steps = np.array([-1, 0, 1]).astype(np.uint64)
    near = np.add.outer(reference.codes(marks).astype(np.uint64), steps).ravel()
    edges = [0, 1, 1 << source.fraction_bits, source.max_code, source.max_code + 1]
    magnitudes = np.concatenate([near, np.array(edges, np.uint64)]) & np.uint64(source.sign_bit - 1)
    both_signs = np.concatenate([magnitudes, magnitudes | np.uint64(source.sign_bit)])
    drawn = [draw(rng, _SAMPLES, source) for draw in (values.wide, values.subnormal)]
    return np.concatenate([reference.from_codes(both_signs, source), *drawn, values.nans(source)])


def _marks(rng: Generator, target: Format) -> Array:
    """Values of the target and the midpoints above them, as positive float64s."""
    if target.kind != "float" or target.size == 8:
        whole = np.concatenate([np.arange(9), 2.0 ** np.arange(66), 2.0 ** np.arange(66) - 1])
        whole = np.concatenate([whole, np.floor(2 ** rng.uniform(0, 53, _SAMPLES))])
        return np.concatenate([whole, whole + 0.5])
    first_normal, last = 1 << target.fraction_bits, target.max_code
    edges = [0, 1, 2, first_normal - 1, first_normal, last - 1]
    drawn = [rng.integers(0, limit, _SAMPLES) for limit in (last, first_normal)]
    codes = np.arange(last) if target.size == 1 else np.concatenate([edges, *drawn])
    below, above = (widen(reference.from_codes(codes + step, target)) for step in (0, 1))
    gap = above[codes == last - 1][0] - below[codes == last - 1][0]
    past = target.max_value + gap * np.array([0, 0.5, 1, 2])
    return np.concatenate([below, (below + above) / 2, past])


def _integers(rng: Generator, source: Format, target: Format) -> Array:
    width = 8 * source.size
    marks = [0, *(1 << bit for bit in range(width + 1))]
    if target.kind == "float":
        kept = target.fraction_bits + 1
        marks.append(int(min(target.max_value, source.highest)))
        for dropped in range(1, width - kept + 1):
            tops = [*rng.integers(1 << (kept - 1), 1 << kept, 6).tolist(), (1 << kept) - 1]
            marks += [(2 * top + 1) << (dropped - 1) for top in tops]
    near = {sign * mark + step for mark in marks for step in (-1, 0, 1) for sign in (-1, 1)}
    fitting = sorted(value for value in near if source.lowest <= value <= source.highest)
    return np.concatenate([np.array(fitting, source.dtype), values.ordinary(rng, _SAMPLES, source)])
