"""The benchmark of the pooling operators."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from lanewise import reference
from lanewise.formats import format_of
from lanewise.peers.base import Array, Call
from lanewise.testing.definition.benchmark import (
    FLOAT32_ROWS,
    MAIN_ROWS,
    Answer,
    Benchmark,
    Row,
    Shape,
)
from lanewise.testing.definition.expected import Outputs

# The window of the pool that follows the first convolution in many image networks.
_STEM = {"size": 3, "stride": 2}
# Each entry is the number of channels, the side of the image, and the window.
_IMAGES: tuple[tuple[int, int, dict[str, Any]], ...] = (
    (64, 112, _STEM),
    (64, 224, {"size": 2}),
    (192, 35, {"size": 3, "stride": 1}),
    (2048, 7, {"size": "global"}),
)
_SENSOR, _VIDEO = (2048, 2048), (1080, 1920, 3)
_BINNING = {"size": 2, "axes": (0, 1)}
# Images as people hold them, and adaptive pooling. The summary counts these rows by themselves.
_PHOTO_ROWS = (
    Row("sum_pool", "uint16", _SENSOR, {**_BINNING, "dtype": "uint16"}, quick=True),
    Row("sum_pool", "uint16", _SENSOR, {**_BINNING, "dtype": "uint32"}),
    Row("sum_pool", "float32", _SENSOR, _BINNING),
    Row("avg_pool", "uint16", _SENSOR, _BINNING),
    Row("avg_pool", "uint8", _VIDEO, _BINNING),
    Row("avg_pool", "float32", _VIDEO, _BINNING),
    Row("max_pool", "uint8", _VIDEO, _BINNING),
    Row("avg_pool", "float32", (1, 512, 20, 20), {"output_size": 7}),
    Row("avg_pool", "float32", (1, 20, 20, 512), {"output_size": 7, "channels_last": True}),
)
# Layers of image networks with small planes and odd numbers of channels, and a picture's three.
# Each is timed in both layouts, and the summary counts these rows by themselves too.
_NETWORK_LAYERS: tuple[tuple[str, str, Shape, dict[str, Any]], ...] = (
    ("max_pool", "float32", (1, 480, 14, 14), {"size": 3, "stride": 1, "padding": 1}),
    ("max_pool", "float32", (1, 255, 13, 13), {"size": 5, "stride": 1, "padding": 2}),
    ("max_pool", "float32", (1, 3, 299, 299), _STEM),
    ("max_pool", "int8", (1, 512, 14, 14), {"size": 2}),
    ("avg_pool", "float32", (1, 2048, 8, 8), {"size": 3, "stride": 1, "padding": 1}),
    ("avg_pool", "float32", (1, 2048, 8, 8), {"size": "global"}),
    ("avg_pool", "float32", (1, 672, 14, 14), {"size": "global"}),
    ("avg_pool", "float32", (1, 117, 28, 28), {"size": 2}),
)


@dataclass(frozen=True)
class _BoundedAnswer(Answer):
    exact: Array
    own_bound: Array
    others_bound: Array

    def count_wrong(self, actual: Outputs, is_lanewise: bool) -> int:
        (got,), bound = actual, self.own_bound if is_lanewise else self.others_bound
        error = abs(got.astype(np.float64) - self.exact[: len(got)])
        return int(np.count_nonzero(~(error <= bound[: len(got)])))


class PoolBenchmark(Benchmark):
    def rows(self, device: str) -> Iterator[Row]:
        layouts = (False, True)
        if device == "cuda":
            for is_last in layouts:
                yield self._row("float32", (64, 64, 112, 112), _STEM, is_last, quick=True)
            return
        yield from (row for row in _PHOTO_ROWS if row.operator == self.operator)
        yield self._row("float32", (1, 64, 32, 32), _STEM, channels_last=False, quick=False)
        if self.operator == "sum_pool":
            yield self._row("float32", (1, 64, 112, 112), _STEM, channels_last=False, quick=True)
            return
        for image, dtype, is_last in product(_IMAGES, ("float32", "float16", "int8"), layouts):
            channels, side, window = image
            is_quick = window is _STEM and dtype == "float32"
            yield self._row(dtype, (1, channels, side, side), window, is_last, is_quick)
        yield from self._network_rows()

    def _network_rows(self) -> Iterator[Row]:
        for (operator, dtype, shape, window), is_last in product(_NETWORK_LAYERS, (False, True)):
            if operator == self.operator:
                yield self._row(dtype, shape, window, is_last, quick=False)

    def _row(
        self, dtype: str, shape: Shape, window: dict[str, Any], channels_last: bool, quick: bool
    ) -> Row:
        if channels_last:
            batch, channels, *space = shape
            shape, window = (batch, *space, channels), {**window, "channels_last": True}
        return Row(self.operator, dtype, shape, window, quick=quick)

    def groups(self, row: Row) -> tuple[str, ...]:
        if self.operator == "sum_pool" or row in _PHOTO_ROWS:
            return ("rows of binning and adaptive pooling",)
        if row in self._network_rows():
            return ("rows of small planes and odd channel counts",)
        # Few peers have a kernel for L2, so its rows would flatter the mean of the float32 rows.
        if row.dtype == "float32" and self.operator != "l2_pool":
            return MAIN_ROWS, FLOAT32_ROWS
        return (MAIN_ROWS,)

    def adapted(self, row: Row, shape: Shape | None, fixed: Mapping[str, Any]) -> Row | None:
        options = dict(row.options)
        is_one_of_a_kind = row in _PHOTO_ROWS or row in self._network_rows()
        if is_one_of_a_kind and (shape is not None or fixed):
            return None
        # A shape from the user has its channels first, unless the user says otherwise.
        channels_last = fixed.get("channels_last", False if shape or "axes" in fixed else None)
        if channels_last not in (None, options.get("channels_last", False)):
            return None
        if "size" in fixed:
            options.pop("stride", None)
        if "output_size" in fixed:
            options = {key: options[key] for key in options if key not in ("size", "stride")}
        has_one_axis = shape is not None and len(shape) == 3 and "axes" not in fixed
        if has_one_axis and isinstance(options.get("size"), int):
            options["size"] = (options["size"],)
        return super().adapted(replace(row, options=options), shape, fixed)

    def is_periodic(self, row: Row) -> bool:
        return "axes" not in row.options

    def answer(self, call: Call) -> Answer:
        (x,) = call.arrays
        if self.operator == "max_pool" or format_of(x.dtype).kind != "float":
            return Answer.exactly(getattr(reference, self.operator)(x, **call.options))
        estimate = getattr(reference, f"{self.operator}_exact")(x, **call.options)
        # Others may add in any order, in the precision of the result.
        unit = 2.0 ** -(estimate.format.fraction_bits + 1)
        slack = np.maximum(estimate.slack, (estimate.cells + 2) * unit * estimate.scale)
        rounded = estimate.value.astype(estimate.format.dtype)
        return _BoundedAnswer(
            (rounded,), estimate.value, estimate.allowed(), estimate.allowed(slack)
        )
