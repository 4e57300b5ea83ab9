"""The benchmarks of fused functions: Lanewise's own rows, and those of a user's function."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from itertools import product
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise.formats import FORMATS
from lanewise.kernels.ufuncs import ELEMENTARY
from lanewise.ops.fusion.parameters import parameters_of, required_numbers
from lanewise.peers import pipelines
from lanewise.peers.base import Array, Call
from lanewise.peers.everyday import EVERYDAY, INPUTS
from lanewise.peers.loading import fused_function
from lanewise.testing.definition.benchmark import CACHED, Answer, Benchmark, Row, Shape, draw
from lanewise.testing.definition.expected import Mask, Outputs, Within, widen
from lanewise.testing.fused import FusedDefinition, expected_of

_FRAME, _UNCACHED = (2048, 2048), (2**24,)
_OF_FRACTIONS = "arcsin", "arccos", "arctanh", "logit"
_ELEMENTS = 2**20
_ROW_LENGTHS = (64, 1024, 4096, 128_256)
_EVERYDAY = {function.__name__: operator for operator, function in EVERYDAY.items()}
_ROW_FUNCTIONS = {f"{name}_rows": operator for operator, name in pipelines.ROW_FUNCTIONS.items()}
_GROUPS: dict[str, Container[str]] = {
    "elementary functions": ELEMENTARY,
    "fused softmax and norms": _ROW_FUNCTIONS,
    "everyday functions": _EVERYDAY,
}
_SHAPES_BY_RANK: dict[int, list[Shape]] = {
    1: [(CACHED,), _UNCACHED],
    2: [_FRAME],
    3: [(3, 1024, 1024)],
    4: [(1, 64, 112, 112)],
}


class _NoisyAnswer(Answer):
    def misfit(self, actual: Outputs) -> str | None:
        """Two draws of the same frame differ by noise alone, whose mean is near 0."""
        difference = widen(actual[0]) - widen(self.own.arrays[0])
        if abs(difference.mean()) > 6 * difference.std() / math.sqrt(difference.size):
            return f"its mean is off by {difference.mean():.3g}"
        spread = actual[0].std() / self.own.arrays[0].std()
        return None if abs(spread - 1) < 6 / math.sqrt(difference.size) else "its spread is off"


class _MostlyWithin(Within):
    """A peer may add in any order and use fast-math, and so cross a step now and then."""

    def missed_in(self, number: int, got: Array) -> Mask:
        missed = super().missed_in(number, got)
        return np.asarray(missed & (np.count_nonzero(missed) > got.size // 1000))


def _rough_margin(want: Array) -> Any:
    size = np.abs(widen(want))
    return 1 if want.dtype.kind in "iu" else 1e-3 * np.fmax(size, np.nanmean(size))


def _answer(call: Call) -> Answer:
    """Lanewise must give the bits. A peer may have its own `exp`, and may fuse a multiply-add."""
    own = expected_of(fused_function(call.operator), call)
    if call.operator == pipelines.CAMERA:
        return _NoisyAnswer(own, Within(own.arrays, [np.inf]))
    if call.operator in (*EVERYDAY, *pipelines.ROW_FUNCTIONS):
        rough = _MostlyWithin(own.arrays, list(map(_rough_margin, own.arrays)))
        return Answer(own, rough, in_any_type=True)
    margins = [
        8 * np.spacing(abs(x)) if x.dtype.kind == "f" else x.dtype != bool for x in own.arrays
    ]
    return Answer(own, Within(own.arrays, margins))


class PipelinesBenchmark(Benchmark):
    """A row's `values` name one of the functions in `peers.pipelines` or `peers.everyday`.

    The everyday ones have types of their own, and their shape is about how many elements they get.
    """

    times_first_calls = True
    slides = False

    def __init__(self) -> None:
        super().__init__("fuse", ())

    def rows(self, device: str) -> Iterator[Row]:
        row = Row("fuse", "float32", _FRAME, values="camera", quick=True)
        yield row
        for name in "gated", "affine":
            for shape in [(2**26,)] if device == "cuda" else _SHAPES_BY_RANK[1]:
                yield replace(row, shape=shape, values=name)
        images = (64 if device == "cuda" else 8, 64, 112, 112)
        for options in {"size": 2, "padding": 0}, {"size": 3, "padding": 1}:
            yield replace(row, shape=images, options=options, values="prelu_pool")
        for name, length in product(_ROW_FUNCTIONS, _ROW_LENGTHS):
            elements = _ELEMENTS * (32 if device == "cuda" else 1)
            yield replace(row, shape=(elements // length, length), values=name)
        for name in _EVERYDAY if device == "cpu" else ():
            yield replace(row, dtype="", shape=(_ELEMENTS,), values=name)
        for name in ELEMENTARY:
            if hasattr(np, name) or find_spec("scipy"):
                for dtype in "float32", "float64":
                    yield Row("fuse", dtype, (2 ** (26 if device == "cuda" else 20),), values=name)

    def groups(self, row: Row) -> tuple[str, ...]:
        titles = (title for title, names in _GROUPS.items() if row.values in names)
        return (next(titles, "fused rows"),)

    def adapted(self, row: Row, shape: Shape | None, fixed: Mapping[str, Any]) -> Row | None:
        if row.values in _EVERYDAY and row.dtype:
            return None
        return (
            None if shape and len(shape) != len(row.shape) else super().adapted(row, shape, fixed)
        )

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        def uniform(low: float, high: float, shape: Shape = shape) -> Any:
            return (low + (high - low) * random.random(shape, np.float32)).astype(row.dtype)

        if row.values in ELEMENTARY:
            domain = (0.01, 0.99) if row.values in _OF_FRACTIONS else (1, 8)
            operands = [uniform(*domain) for _ in range(pipelines.ufunc_of(row.values).nin)]
            operator = pipelines.UNARY if len(operands) == 1 else pipelines.BINARY
            return Call(operator, tuple(operands), {"function": row.values})
        if operator := _EVERYDAY.get(row.values, ""):
            function = EVERYDAY[operator]
            given = dict(
                zip(parameters_of(function), INPUTS[function](random, *shape), strict=True)
            )
            numbers = {name: x for name, x in given.items() if not isinstance(x, np.ndarray)}
            return Call(
                operator, tuple(given[name] for name in given if name not in numbers), numbers
            )
        if operator := _ROW_FUNCTIONS.get(row.values, ""):
            count = len(parameters_of(fused_function(operator))) - 1
            weights = (uniform(0.5, 2, shape[-1:]) for _ in range(count))
            return Call(operator, (uniform(-8, 8), *weights))
        if row.values == "camera":
            arrays = uniform(0, 1000), uniform(1, 5)
            return Call(pipelines.CAMERA, arrays, {"gain": 2.0, "seed": 1})
        if row.values == "gated":
            return Call(pipelines.GATED, (uniform(-8, 8), uniform(-8, 8)))
        if row.values == "affine":
            return Call(pipelines.AFFINE, (uniform(-3, 3),), {"scale": 58.4, "shift": 123.7})
        arrays = uniform(-30, 30), uniform(0.05, 0.5, shape[1:2])
        return Call(pipelines.PRELU_POOL, arrays, row.options)

    def answer(self, call: Call) -> Answer:
        return _answer(call)


class FusedBenchmark(Benchmark):
    """A user's function, at the lowest rank that it takes. Every array has the row's shape."""

    times_first_calls = True

    def __init__(self, reference: str, fixed: Mapping[str, Any]) -> None:
        function = fused_function(reference)
        self._definition = FusedDefinition(reference, function, dict(fixed))
        self._numbers = required_numbers(function, fixed)
        super().__init__(reference, self._definition.options)
        self._shapes, self._is_signed = self._definition.usable_shapes(FORMATS["float32"])

    def rows(self, device: str) -> Iterator[Row]:
        small, large = self._shapes or ((1,), (1,))
        # A function that holds an array of its own takes only shapes that end as that one does.
        holds_array = large[1:] == small[1:] and len(small) > 1
        for shape in [large] if holds_array else _SHAPES_BY_RANK[len(small)]:
            yield Row(self.operator, "float32", shape, self._numbers, quick=True)

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        # An option of the user's that is called `dtype` need not be the type of the result.
        arrays = (draw(replace(row, options={}), shape, random) for _ in self._definition.arguments)
        usable = tuple(array if self._is_signed else np.abs(array) for array in arrays)
        return Call(self.operator, usable, row.options)

    def answer(self, call: Call) -> Answer:
        return _answer(call)
