"""Cases and right answers of `max_pool`, `avg_pool`, `l2_pool` and `sum_pool`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from lanewise import reference
from lanewise.formats import FORMATS, ROUNDINGS, format_of
from lanewise.ops.pooling import ArmQ
from lanewise.peers.base import Array, Call, as_tuple
from lanewise.testing.definition import values
from lanewise.testing.definition.benchmark import Benchmark
from lanewise.testing.definition.cases import (
    COMPARISON_CONVENTIONS,
    FLUSHED_SUBNORMALS,
    Audience,
    Case,
    CaseLayout,
    Convention,
    DeclaredDefinition,
    Model,
    Sweep,
)
from lanewise.testing.definition.expected import Expected, Index, Mask, Outputs
from lanewise.testing.definition.models import Expect
from lanewise.testing.families.pooling.benchmark import PoolBenchmark
from lanewise.testing.families.pooling.images import ImageCases
from lanewise.testing.families.pooling.mistakes import models_for, out_of_range

Options = dict[str, Any]

_PLAIN: Options = {"size": (2, 2)}
_USUAL: Options = {"size": (3, 3), "stride": (2, 2)}
_WINDOWS: tuple[Options, ...] = (
    {**_USUAL, "padding": 1},
    {**_USUAL, "padding": 1, "ceil_mode": True},
    {**_USUAL, "padding": "same"},
    {**_USUAL, "padding": ((0, 2), (1, 0))},
    {**_PLAIN, "ceil_mode": True},
    {**_PLAIN, "padding": "same_lower"},
    {"size": (3, 3), "stride": (1, 1), "padding": 1},
    {"size": (2, 3), "stride": (3, 1)},
    {"size": (3, 2), "stride": (1, 2), "dilation": (2, 3)},
    {"size": (8, 9), "stride": (3, 2), "padding": (1, 2)},
    {"size": "global"},
    {"size": (2,), "ceil_mode": True},
    {"size": (2, 2, 2), "padding": 1},
)
_LAYOUTS: tuple[Options, ...] = ({}, {"channels_last": True})
# Other ways to say where the windows lie. Each is tried unless the user has fixed a window.
_PLACEMENTS: tuple[Options, ...] = (
    {**_PLAIN, "axes": (0, 1)},
    {**_USUAL, "padding": 1, "axes": (-2, -1)},
    {"size": (2, 3), "axes": (2, 0)},
    {"output_size": (3, 5)},
    {"output_size": (4, 2), "channels_last": True},
)
_WINDOW_OPTIONS = {"size", "stride", "padding", "dilation", "ceil_mode", "channels_last"}
_INTEGERS = [format for format in FORMATS.values() if format.is_integer]
_MOST_CELLS = 1 << 14
_QUANTIZED_TIES = Convention(
    ("torch",),
    "rounds to nearest, ties to even",
    "rounds quantized means to even",
    lambda call: call.arrays[0].dtype.kind in "iu" and "rounding" not in call.options,
)
_CONVENTIONS = {
    "max_pool": COMPARISON_CONVENTIONS,
    "avg_pool": (FLUSHED_SUBNORMALS, _QUANTIZED_TIES),
    "l2_pool": (FLUSHED_SUBNORMALS,),
    "sum_pool": (FLUSHED_SUBNORMALS,),
}
_LIBRARY_DEFAULTS = {
    "torch": {"mean": False},
    "tensorflow": {"count_padding": False},
    "onnxruntime": {"count_padding": False, "mean": False},
    "litert": {"count_padding": False},
}


@dataclass(frozen=True)
class Within(Expected):
    """A float sum, which may be off by `slack` before it is rounded."""

    estimate: reference.Estimate
    slack: Array
    either_zero: bool

    def missed(self, actual: Outputs) -> Mask:
        got = actual[0]
        got = np.where(got == 0, np.zeros_like(got), got) if self.either_zero else got
        return ~self.estimate.accepts(got, self.slack)

    def contrast(self, actual: Outputs, index: Index) -> tuple[str, str]:
        want, got = super().contrast(actual, index)
        allowed = float(self.estimate.allowed(self.slack)[index])
        return (f"{want} ± {allowed:.2g}" if np.isfinite(allowed) else want), got


class PoolDefinition(DeclaredDefinition):
    required = ("size", "axes", "output_size")
    results = ("out", "the indices")
    takes_any_values = True
    position = 40

    def __init__(self, name: str) -> None:
        super().__init__(name)
        takes_bool = name in ("max_pool", "sum_pool")
        self.types = (*values.FLOATS, *_INTEGERS, *[format_of("bool")] * takes_bool)
        self.conventions = _CONVENTIONS[name]

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        _refuse_bad_window(sweep.fixed)
        is_costly = sweep.is_quick or sweep.is_peer
        layouts = _LAYOUTS[:1] if {"channels_last", "axes"} & set(sweep.fixed) else _LAYOUTS
        if "output_size" in sweep.fixed:
            for layout in layouts:
                images = ImageCases(sweep, layout)
                yield from chain(images.sizes(), images.specials())
            return
        # Each type's first window needs no option but `size`, which is all that some kernels take.
        plain = [_USUAL] if is_costly else _distinct([_PLAIN, _USUAL], sweep)
        bases = [ImageCases(sweep, window | layout) for window in plain for layout in layouts]
        bases = list(sweep.share(bases, 1))
        for images in bases:
            yield from images.sizes()
        for images in bases:
            yield from images.specials()
        variants = _distinct([*_WINDOWS, *self._variants(sweep)], sweep)
        if sweep.is_shared:
            variants = list(sweep.sample(variants, 1))
        elif sweep.is_quick:
            variants = [*sweep.sample(_WINDOWS, 2), *sweep.sample(self._variants(sweep), 2)]
        for number, options in enumerate(variants):
            turn = [layouts[(number + sweep.seed) % len(layouts)]]
            for layout in turn if is_costly else layouts:
                yield from ImageCases(sweep, options | layout).variant(options in _WINDOWS)
        if not sweep.is_shared and not {*_WINDOW_OPTIONS, "axes"} & set(sweep.fixed):
            for options in sweep.sample(_PLACEMENTS, 1) if sweep.is_quick else _PLACEMENTS:
                yield from ImageCases(sweep, options).variant(is_window=True)
        if not sweep.is_shared:
            yield from ImageCases(sweep, {"size": "global"}).long_sums()
        memory = [*values.strided(sweep.format), CaseLayout("channels last", "not given")]
        for placed in [] if sweep.is_shared else [memory[0], *sweep.sample(memory[1:], 1)]:
            yield bases[-len(layouts)].case("strides", 19, 67, layout=placed)
        yield bases[0].case("reuse", *bases[0].wide)
        if not sweep.is_user:
            x = values.ordinary(sweep.rng, (1, 1, 2, 2), sweep.format)
            yield sweep.case("invalid", x, size=2, stride=1, padding=1, dilation=3)

    def _variants(self, sweep: Sweep) -> list[Options]:
        padded = {**_USUAL, "padding": 1, "ceil_mode": True}
        if self.name == "max_pool":
            return [window | {"return_indices": True} for window in (_PLAIN, padded)]
        if self.name == "sum_pool":
            is_float = sweep.format.kind == "float"
            dtypes = ("float32", "float64") if is_float else ("uint8", "int32", "float32")
            return [_PLAIN | {"dtype": dtype} for dtype in dtypes]
        variants = [padded | {"count_padding": False}]
        variants += [{**_USUAL, "padding": "same", "count_padding": False}]
        if self.name == "l2_pool":
            variants += [{**_PLAIN, "mean": False, "ceil_mode": True}]
        if sweep.format.is_integer:
            variants += [_PLAIN | {"rounding": mode} for mode in ROUNDINGS]
            variants += [padded | {"zero_point": 37}]
        if sweep.format.name in ("int8", "int16"):
            bits = sweep.rng.integers(1, 8 * sweep.format.size - 1, 3).tolist()
            variants += [padded | {"arithmetic": ArmQ(each)} for each in bits]
        return variants

    def expect(self, call: Call, audience: Audience) -> Expected:
        x = call.arrays[0]
        if self.name == "max_pool" or x.dtype.kind in "iub":
            result = getattr(reference, self.name)(x, **call.options)
            return Expected(as_tuple(result))
        estimate = getattr(reference, f"{self.name}_exact")(x, **call.options)
        slack = estimate.slack
        if not audience.exact:
            # This is what a sum in any order may lose, if it is kept in float32 or wider.
            unit = 2.0 ** (-53 if x.itemsize == 8 else -24)
            slack = np.maximum(slack, (estimate.cells + 2) * unit * estimate.scale)
        return Within((estimate.rounded(),), estimate, slack, not audience.exact)

    def models(self, expect: Expect) -> Iterator[Model]:
        return models_for(self.name, expect)

    def exempt(self, point: str, call: Call) -> Mask | bool:
        return point == "overflow" and np.logical_or(*out_of_range(call))

    def library_defaults(self, library: str) -> Mapping[str, Any]:
        return _LIBRARY_DEFAULTS.get(library, {})

    def benchmark(self) -> Benchmark:
        return PoolBenchmark(self.name, self.options)


DEFINITIONS = [PoolDefinition(name) for name in _CONVENTIONS]


def _refuse_bad_window(fixed: Mapping[str, Any]) -> None:
    """The inputs are sized from these options, before the reference can object to them."""
    for name in ("size", "stride", "dilation"):
        value = fixed.get(name)
        if value is None or (name, value) == ("size", "global"):
            continue
        counts = value if isinstance(value, tuple | list) else (value, value)
        are_counts = all(isinstance(n, int | np.integer) and n > 0 for n in counts)
        if not (are_counts and 0 < len(counts) <= 3):
            raise ValueError(f"{name}={value!r} must be a positive int, or one for each axis")
        if math.prod(counts) > _MOST_CELLS:
            raise ValueError(f"{name}={value!r} is over {_MOST_CELLS:,} cells, too many to sweep")


def _distinct(variants: list[Options], sweep: Sweep) -> list[Options]:
    """The variants that still differ once the built-in options have replaced theirs."""
    return list({repr(sorted({**each, **sweep.fixed}.items())): each for each in variants}.values())
