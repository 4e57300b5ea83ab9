"""The cases, known mistakes, conventions and benchmark of `prelu`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise import reference
from lanewise.formats import format_of
from lanewise.peers.arguments import PreluArguments
from lanewise.peers.base import Array, Call
from lanewise.testing.definition import models, values
from lanewise.testing.definition.benchmark import (
    FLOAT32_ROWS,
    LARGE,
    MAIN_ROWS,
    TINY,
    Benchmark,
    Row,
    Shape,
)
from lanewise.testing.definition.cases import (
    COMPARISON_CONVENTIONS,
    Case,
    CaseLayout,
    DeclaredDefinition,
    Model,
    Sweep,
    take,
)
from lanewise.testing.definition.expected import Expected, replaced, widen
from lanewise.testing.definition.models import Expect

_CLAMPS: tuple[dict[str, Any], ...] = ({"min": -1.5, "max": 2.5}, {"min": -0.75}, {"max": 3.0})
_BROADCASTS = (
    ((5, 37), (1,)),
    ((5, 37), (5, 37)),
    ((5, 37), (5, 1)),
    ((2, 5, 3, 7), (5, 1, 1)),
    ((2, 5, 3, 7), (2, 1, 3, 1)),
)
_STRIDED_SHAPES = ((1, 5), (2, 16), (3, 19), (4, 1), (7, 67), (3, 1100))
_TIMED_SHAPES = ((1, TINY), (1024, 64), (56, 56, 64), (112, 112, 32), (7, 7, 512), (224, 224, 3))
_FORMULAS: dict[str, Callable[[Array, Array], Array]] = {
    "returns its input, with no slope applied": lambda x, slope: x,
    "is a plain ReLU": lambda x, slope: np.where(x < 0, 0, x),
    "scales positive values too": lambda x, slope: x * slope,
    "uses the first slope for every channel": (
        lambda x, slope: np.where(np.signbit(x), x * slope.flat[0], x)
    ),
    "takes max(x, slope·x), which needs slopes of at most 1": (
        lambda x, slope: np.maximum(x, x * slope)
    ),
    "tests x < 0, not the sign bit": lambda x, slope: np.where(x < 0, x * slope, x),
    "tests x > 0, not the sign bit": lambda x, slope: np.where(x > 0, x, x * slope),
    "adds max(x, 0) and slope·min(x, 0)": (
        lambda x, slope: np.maximum(x, 0) + slope * np.minimum(x, 0)
    ),
}


class PreluBenchmark(Benchmark):
    def rows(self, device: str) -> Iterator[Row]:
        if device == "cuda":
            yield Row("prelu", "float32", (LARGE // 64, 64), quick=True)
            return
        for shape in _TIMED_SHAPES:
            yield Row("prelu", "float32", shape, quick=shape in ((1024, 64), (56, 56, 64)))
        yield Row("prelu", "float32", (56, 56, 64), memory="strided")
        yield Row("prelu", "float32", (56, 56, 64), memory="in_place")

    def groups(self, row: Row) -> tuple[str, ...]:
        return (MAIN_ROWS, FLOAT32_ROWS) if row.dtype == "float32" else (MAIN_ROWS,)

    def input_shape(self, row: Row) -> Shape:
        """Most kernels take rows × channels, so they get that unless an axis is fixed."""
        if "axis" in row.options:
            return row.shape
        return math.prod(row.shape[:-1]), row.shape[-1]

    def is_periodic(self, row: Row) -> bool:
        """The input repeats unless the slopes run along its first axis."""
        rank = len(self.input_shape(row))
        return rank > 1 and row.options.get("axis") not in (0, -rank)

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        (x,) = super().call(row, shape, random).arrays
        axis = row.options.get("axis", -1)
        channels = shape[np.lib.array_utils.normalize_axis_index(axis, x.ndim)]
        if row.memory == "in_place":
            # Usual slopes, applied over and over, would turn the data into slow subnormals.
            last_place = 2.0 ** -format_of(x.dtype).fraction_bits
            slope = 1 + random.integers(1, 4, channels) * last_place
        else:
            slope = random.uniform(0.05, 0.5, channels)
        return Call("prelu", (x, slope.astype(x.dtype)), row.options)


class PreluDefinition(DeclaredDefinition):
    types = values.FLOATS
    conventions = COMPARISON_CONVENTIONS
    takes_any_values = True
    timed = PreluBenchmark

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        rng, format = sweep.rng, sweep.format
        draw = partial(values.ordinary, rng, format=format)

        def rows(check: str, x: Array, slope: Array | None = None, **options: Any) -> Case:
            slope = draw(x.shape[1]) if slope is None else slope
            return sweep.case(check, _along(x, sweep.fixed.get("axis")), slope, **options)

        for channels in values.lengths(sweep):
            yield rows("sizes", draw((3, channels)))
        for count in sweep.some((*range(1, 10), 16, 17, 33), 3):
            for channels in [67] if sweep.is_shared else (1, 4, 7, 32, 67):
                yield rows("shapes", draw((count, channels)))
        for shape in sweep.share(((2, 4099), (4099, 3), (130, 64), (1031, 263)), 0):
            yield rows("large", draw(shape))
        yield sweep.case("shapes", draw(67), draw(67))
        for axis in sweep.sample(range(4), 2):
            x = draw((3, 5, 6, 19))
            yield sweep.case("shapes", x, draw(x.shape[sweep.fixed.get("axis", axis)]), axis=axis)
        # Most kernels take one slope for each channel, and cannot say so by their signature.
        for shapes in [] if sweep.is_user else sweep.sample(_BROADCASTS, 2):
            yield sweep.case("shapes", *map(draw, shapes))
        for clamp in sweep.share(_CLAMPS, 0):
            for channels in sweep.some(values.FEW_LENGTHS, 2):
                yield rows("options", draw((3, channels)), **clamp)
        for clamp in ({}, _CLAMPS[0]):
            for check, x in values.specials(rng, (7, 67), format):
                yield rows(check, x, **clamp)
        yield rows("range", values.wide(rng, (7, 67), format), values.wide(rng, 67, format))
        yield rows("nan", draw((7, 67)), values.sprinkled(rng, draw(67), [np.nan]))
        yield rows("infinity", draw((7, 67)), values.sprinkled(rng, draw(67), [np.inf, -np.inf]))
        yield rows("zeros", draw((7, 67)), values.sprinkled(rng, draw(67), [0.0, -0.0]))
        in_place = (CaseLayout(out="in place"), CaseLayout("rows", "in place"))
        for layout in (*sweep.share(list(values.strided(format)), 0), *in_place):
            check = "in-place" if layout in in_place else "strides"
            is_brief = sweep.is_shared or (sweep.is_quick and layout.source != "rows")
            for shape in [(7, 67)] if is_brief else _STRIDED_SHAPES:
                yield rows(check, draw(shape), layout=layout)
        yield rows("reuse", draw((3, 67)))
        if sweep.is_own:
            yield rows("shapes", draw((0, 5)))
            yield rows("invalid", draw((3, 5)), min=1.0, max=-1.0)

    def models(self, expect: Expect) -> Iterator[Model]:
        for name, formula in _FORMULAS.items():
            yield Model(name, partial(_computing, formula))
        yield models.setting("ignores the clamp", expect, min=None, max=None)
        yield Model("drops NaN", partial(_without_nan, expect), partial=True)

    def crop(self, call: Call, axis: int, kept: slice) -> Call:
        x, slope = call.arrays
        if slope.ndim == 1 and slope.size > 1:
            given = call.options.get("axis")
            slope = slope[kept] if (-1 if given is None else given) % x.ndim == axis else slope
        elif x.ndim - axis <= slope.ndim and slope.shape[axis - x.ndim] > 1:
            slope = take(slope, axis - x.ndim, kept)
        return replace(call, arrays=(take(x, axis, kept), slope))

    def flushed_answers(self, call: Call, plain: Expected, flushed: Expected) -> list[Expected]:
        """A comparison that reads a subnormal as zero passes it through, with no slope applied."""
        x = call.arrays[0]
        return [replaced(plain, widen(values.flushed(x)) != widen(x), x)]


def _along(rows: Array, axis: Any) -> Array:
    """Rows of channels, with the channels moved to a built-in axis."""
    if type(axis) is not int or not -8 <= axis < 8:
        return rows
    deep = rows.reshape(len(rows), *[1] * (max(axis + 1, -axis) - 2), rows.shape[1])
    return np.ascontiguousarray(np.moveaxis(deep, -1, axis))


def _computing(formula: Callable[[Array, Array], Array], call: Call) -> Expected:
    prelu = PreluArguments(call)
    y = formula(widen(prelu.x), widen(prelu.slope))
    y = y if prelu.low is None else np.where(y < prelu.low, widen(prelu.low), y)
    y = y if prelu.high is None else np.where(y > prelu.high, widen(prelu.high), y)
    return Expected((reference.cast(y, prelu.x.dtype),))


def _without_nan(expect: Expect, call: Call) -> Expected:
    bounds = [call.options.get(name) or 0.0 for name in ("min", "max")]
    return models.nan_becomes(expect(call), *bounds, 0.0, np.inf, -np.inf)
