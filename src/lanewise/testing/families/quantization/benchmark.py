"""The benchmarks of `quantize` and `dequantize`. A row's type is that of the wide array."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise import reference
from lanewise.formats import format_of
from lanewise.peers.arguments import DequantizeArguments, from_parts, parts_of, scheme_in
from lanewise.peers.base import Array, Call
from lanewise.schemes import GGUF_SCHEMES, SCHEMES, GgufScheme, Scheme
from lanewise.testing.definition.benchmark import Answer, Benchmark, Row, Shape
from lanewise.testing.definition.expected import Expected, Mask, Near, Outputs, bytes_of, widen
from lanewise.testing.families.quantization.diagnosis import Numbers

_WEIGHTS, _CACHED, _ON_CUDA = (4096, 4096), (256, 256), (8192, 8192)
# ggml takes only float32, and a second for a k-quant of `_WEIGHTS`.
_GGUF = (1024, 4096)
_SEARCHED = ("nvfp4", "mxfp4", "fp8", "int8", "int4", "int4_asym")

# The scale rules in use, and arithmetic in bfloat16, add up to a sixth to the error.
_MOST_ERROR_RATIO = 1.25
# One rounding of the scale and one of the product.
_MOST_LAST_PLACES = 2


@dataclass(frozen=True)
class _Band:
    """The first rows of an array, which the rest repeats. The slow reference sees only these."""

    scheme: Scheme
    whole: Shape

    @property
    def shape(self) -> Shape:
        """A prime number of rows of blocks, so that no tile or thread lines up with it."""
        if len(self.whole) < 2:
            return self.whole
        block_rows = self.scheme.block_shape(self.whole)[0]
        rows = 61 if block_rows == 1 else 3 * block_rows
        return min(rows, self.whole[0]), *self.whole[1:]

    def cut(self, parts: Outputs, number: int = 0) -> Outputs:
        """The parts of a quantized array that belong to one repeat of the band."""
        pairs = zip(parts, self._rows(self.shape), strict=False)
        pieces = [np.atleast_1d(part)[number * rows : (number + 1) * rows] for part, rows in pairs]
        if self.scheme.has_global_scale:
            pieces[2] = parts[2].reshape(())
        return tuple(pieces)

    def repeat(self, parts: Outputs) -> Outputs:
        """The parts of the whole quantized array, from those of the band."""
        pairs = zip(parts, self._rows(self.whole), strict=False)
        return tuple(_repeated(part, rows) if part.ndim else part for part, rows in pairs)

    def _rows(self, shape: Shape) -> tuple[int, int, int]:
        blocks = self.scheme.scales_shape(shape)[0]
        return self.scheme.codes_shape(shape)[0], blocks, blocks


def _repeated(array: Array, rows: int) -> Array:
    return array.take(np.arange(rows) % len(array), axis=0)


@dataclass(frozen=True)
class _NearlyAsGood(Expected):
    """Others may follow their own conventions, if what they give decodes nearly as well."""

    band: _Band
    x: Array
    """The band's values."""

    def missed(self, actual: Outputs) -> Mask:
        missed, seen, rows = np.zeros(actual[0].shape, bool), set(), len(self.x)
        for number, start in enumerate(range(0, self.band.whole[0], rows)):
            x = self.x[: self.band.whole[0] - start]
            theirs, ours = (self.band.cut(parts, number) for parts in (actual, self.arrays))
            stored = bytes_of(theirs)
            if stored in seen or stored == bytes_of(ours):
                continue
            if self._error(theirs, x) <= _MOST_ERROR_RATIO * self._error(ours, x):
                seen.add(stored)
            else:
                missed[start : start + rows] = Expected(ours).missed(theirs)
        return missed

    def _error(self, parts: Outputs, x: Array) -> float:
        """The root of the squared error. The global scale may be stored as its reciprocal."""
        if isinstance(self.band.scheme, GgufScheme):
            decoded = reference.dequantize(from_parts(parts, self.band.scheme, x.shape))
            return float(np.linalg.norm(decoded - x.astype(np.float32)))
        q = Numbers.of(parts, self.band.scheme, x.shape)
        with np.errstate(all="ignore"):
            readings = (q, replace(q, global_scale=1 / q.global_scale))
            errors = [np.linalg.norm(each.decoded() - x.astype(np.float32)) for each in readings]
        return float(np.fmin.reduce(errors))


class _SchemeBenchmark(Benchmark):
    def rows(self, device: str) -> Iterator[Row]:
        shape = _ON_CUDA if device == "cuda" else _WEIGHTS
        for scheme in SCHEMES:
            for dtype in ("bfloat16", "float32"):
                is_quick = (scheme, dtype) == ("mxfp4", "bfloat16")
                yield Row(self.operator, dtype, shape, {"scheme": scheme}, quick=is_quick)
        if device != "cuda":
            yield Row(self.operator, "bfloat16", _CACHED, {"scheme": "mxfp4"})
            for scheme in GGUF_SCHEMES:
                yield Row(
                    self.operator, "float32", _GGUF, {"scheme": scheme}, quick=scheme == "q8_0"
                )

    def groups(self, row: Row) -> tuple[str, ...]:
        if row.options.get("search"):
            return ()  # No peer searches. Compare it with the same row of the plain rule.
        if isinstance(scheme_in(row.options), GgufScheme):
            return ("rows of {operators}, in GGUF's types",)
        return () if row.shape == _CACHED else ("rows of {operators}, with scales",)

    def adapted(self, row: Row, shape: Shape | None, fixed: Mapping[str, Any]) -> Row | None:
        options = {name: value for name, value in fixed.items() if name != "dtype"}
        return super().adapted(replace(row, dtype=fixed.get("dtype", row.dtype)), shape, options)

    def floor(self, row: Row) -> Call | None:
        """A copy of the wide array."""
        words = math.prod(row.shape) * format_of(row.dtype).size // 4
        return Call("cast", (np.ones(words, np.int32),), {"dtype": "int32"})

    def _weights(self, row: Row, random: Generator) -> tuple[_Band, Array]:
        """Normal values with the spread of a trained layer's."""
        band = _Band(scheme_in(row.options), row.shape)
        weights = 0.02 * random.standard_normal(band.shape, np.float32)
        return band, weights.astype(format_of(row.dtype).dtype)


class QuantizeBenchmark(_SchemeBenchmark):
    def rows(self, device: str) -> Iterator[Row]:
        for row in super().rows(device):
            yield row
            is_searched = row.options["scheme"] in _SEARCHED and row.dtype == "bfloat16"
            if (is_searched and row.shape == _WEIGHTS) or row.options["scheme"] == "q4_0":
                yield replace(row, options={**row.options, "search": True}, quick=False)

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        _, weights = self._weights(row, random)
        return Call("quantize", (_repeated(weights, shape[0]),), row.options)

    def answer(self, call: Call) -> Answer:
        (x,) = call.arrays
        band = _Band(scheme_in(call.options), x.shape)
        first_rows = x[: band.shape[0]]
        search = call.options.get("search", False)
        parts = band.repeat(parts_of(reference.quantize(first_rows, band.scheme, search=search)))
        return Answer(Expected(parts), _NearlyAsGood(parts, band, first_rows))


class DequantizeBenchmark(_SchemeBenchmark):
    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        band, weights = self._weights(row, random)
        parts = parts_of(reference.quantize(weights, band.scheme))
        is_odd = band.scheme.bits == 4 and shape[-1] % 2 == 1
        options = {**row.options, "dtype": row.dtype, "odd_rows": is_odd}
        return Call("dequantize", band.repeat(parts), options)

    def answer(self, call: Call) -> Answer:
        given = DequantizeArguments(call)
        band = _Band(given.q.scheme, given.q.shape)
        first_rows = from_parts(band.cut(call.arrays), band.scheme, band.shape)
        decoded = reference.dequantize(first_rows, given.to)
        # Others may multiply in the result's type, or by the reciprocal of a global scale.
        near = Near((decoded,), widen(decoded), _MOST_LAST_PLACES, np.zeros(decoded.shape))
        return Answer(Expected((decoded,)), near, repeats=True)
