"""The step that quantizes a weight, a band of rows at a time, and measures the error of that."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.convert import compressed
from lanewise.convert.compressed import LayerTensors
from lanewise.convert.losses import Losses
from lanewise.convert.steps import ConversionStep, Job, Reader, ResultBytes, bytes_of
from lanewise.convert.weights import StoredTensor, Tensor, brief, shared
from lanewise.formats import FORMATS, Format
from lanewise.kernels.descriptions import Reduce
from lanewise.kernels.floats import decode
from lanewise.kernels.quantize.scales import FiniteMagnitude
from lanewise.kernels.reducer import Counts, Elements, Reducer
from lanewise.lang import F32, F64, Lanes, Type, constant
from lanewise.ops.arguments import Array
from lanewise.ops.quantize import dequantize, quantize
from lanewise.ops.registry import declare
from lanewise.schemes import Quantized, Scheme

_FLOAT32, _FLOAT64 = FORMATS["float32"], FORMATS["float64"]
# Below this sum of squares, the squares of the errors may have vanished in float32.
_LEAST_FLOAT32_SUM = 1e-20


class Squares(NamedTuple):
    errors: Lanes
    values: Lanes


@dataclass(frozen=True)
class SquaredError(Reducer[Squares]):
    """Takes values and what they were decoded to, in float32. Its sums depend on their order."""

    source: Format
    total: Format

    @property
    def results(self) -> tuple[Format, ...]:
        return self.total, self.total

    @property
    def packed_formats(self) -> tuple[Format, ...]:
        return self.results

    @property
    def lane_size(self) -> int:
        return self.total.size

    @property
    def state_size(self) -> int:
        return 2 * self.total.size

    @property
    def _real(self) -> Type:
        return F64 if self.total.size == 8 else F32

    def identity(self) -> Squares:
        return Squares(constant(0, self._real), constant(0, self._real))

    def lift(self, elements: Elements) -> Squares:
        original, decoded = elements.inputs
        value = decode(original, self.source).to(self._real)
        error = decode(decoded, _FLOAT32).to(self._real) - value
        return Squares(error * error, value * value)

    def merge(self, earlier: Squares, later: Squares) -> Squares:
        return Squares(earlier.errors + later.errors, earlier.values + later.values)

    def finish(self, state: Squares, counts: Counts) -> tuple[Lanes, ...]:
        return state


# As operators, these have compiled entries, so a band holds Python's lock only for microseconds.
@declare("values", "decoded", is_listed=False)
def _squared_error(values: Array, decoded: Array, total: Format, out: Any = None) -> Reduce:
    return Reduce(SquaredError(values.format, total), axes=(0,))


@declare("values", is_listed=False)
def _greatest_finite_magnitude(values: Array, out: Any = None) -> Reduce:
    return Reduce(FiniteMagnitude(values.format), axes=(0,))


def quantize_band(
    weight: StoredTensor, values: NDArray[Any], reader: Reader, losses: Losses, **options: Any
) -> Quantized:
    """`lw.quantize` of some of a weight's rows. It counts the error, and refuses a lost value."""
    band: Quantized = quantize(values, **options)
    decoded = dequantize(band, out=reader.array("values", values.shape, _FLOAT32))
    for total in _FLOAT32, _FLOAT64:
        errors, squares = map(float, _squared_error(values.ravel(), decoded.ravel(), total))
        if squares > _LEAST_FLOAT32_SUM and math.isfinite(errors + squares):
            break
    # The errors are finite only if all the values are, before and after.
    if not math.isfinite(errors):
        with np.errstate(invalid="ignore"):
            is_finite = np.isfinite(values).all()
        fault = "has values too large to quantize" if is_finite else "holds NaN or an infinity"
        raise ValueError(
            f"{weight.path}: {brief(weight.name)} {fault}; "
            "mend it, or leave it as it is with --keep"
        )
    losses.squared_error, losses.squared_values = errors, squares
    return band


# The greatest element of NVFP4 times its greatest block scale.
_NVFP4_RANGE = 6 * 448


class SharedScale:
    """NVFP4's global scale for a set of weights, which may lie in different shards."""

    def __init__(self) -> None:
        self.weights: list[StoredTensor] = []
        self._greatest, self._lock = 0.0, threading.Lock()
        self._is_measured = False

    def measurements(self) -> Iterator[Job]:
        """The jobs that find it. They are given only once."""
        if not self._is_measured:
            self._is_measured = True
            for weight in self.weights:
                rows = compressed.band_rows(weight.shape[1], 1)
                for start in range(0, weight.shape[0], rows):
                    yield partial(self._measure, weight, start, rows)

    def _measure(self, weight: StoredTensor, start: int, rows: int, reader: Reader) -> None:
        greatest = float(_greatest_finite_magnitude(_rows(reader, weight, start, rows).ravel()))
        with self._lock:
            self._greatest = max(self._greatest, greatest)

    @property
    def value(self) -> NDArray[np.float32]:
        """Rounding the quotient to float32 gives that of a float32 division."""
        quotient = _NVFP4_RANGE / self._greatest if self._greatest else 1.0
        return np.array(min(quotient, _FLOAT32.max_value), np.float32)


class QuantizeStep(ConversionStep):
    def __init__(
        self,
        weight: StoredTensor,
        name: str,
        scheme: Scheme,
        search: bool,
        global_scale: SharedScale | None,
    ) -> None:
        self.to, self._scheme, self._search = name, scheme, search
        self._global_scale = global_scale
        self.sources = (weight,)
        rows, width = weight.shape
        multiple = compressed.row_multiple(scheme, weight.shape)
        self.parts = shared(range(0, rows, compressed.band_rows(width, multiple)))
        # Each value is held as it was read, as a code, and decoded to float32.
        self.memory = min(self.parts.step, rows) * width * (FORMATS[weight.type].size + 1 + 4)

    @property
    def results(self) -> Sequence[Tensor]:  # type: ignore[override]
        """Made anew each time, as those of a whole model would take more memory than all else."""
        return tuple(filter(None, LayerTensors.of(self.sources[0], self._scheme)))

    @property
    def bytes_to_read(self) -> int:
        return self.sources[0].size * (2 if self._global_scale else 1)

    def preparations(self) -> Iterator[Job]:
        return self._global_scale.measurements() if self._global_scale else iter(())

    def run(self, start: int, reader: Reader, losses: Losses) -> Iterator[ResultBytes]:
        (weight,), scheme = self.sources, self._scheme
        stored = LayerTensors.of(weight, scheme)
        values = _rows(reader, weight, start, self.parts.step)
        given = self._global_scale.value if self._global_scale else None
        band = quantize_band(
            weight, values, reader, losses, scheme=scheme, search=self._search, global_scale=given
        )
        codes, scales = band.codes, band.scales
        if stored.codes.type == "int32":
            compressed.flip_sign_bits(codes, scheme.bits)
        row_bytes = stored.codes.size // weight.shape[0]
        if padding := row_bytes - codes.shape[1]:
            codes = np.pad(codes, ((0, 0), (0, padding)))  # A packed row is whole int32.
        yield ResultBytes(stored.codes.name, start * row_bytes, bytes_of(codes))
        scales_offset = (start // scheme.block_shape(weight.shape)[0]) * scales[0].nbytes
        yield ResultBytes(stored.scales.name, scales_offset, bytes_of(scales))
        if stored.zero_points:
            words = compressed.pack_zero_points(band.zero_points, scheme.bits)
            offset = compressed.packed_words(start, scheme.bits) * words[0].nbytes
            yield ResultBytes(stored.zero_points.name, offset, bytes_of(words))
        if stored.extra and start == 0:
            extra = np.array(weight.shape, np.int64) if given is None else given
            yield ResultBytes(stored.extra.name, 0, bytes_of(extra))


def _rows(reader: Reader, weight: StoredTensor, start: int, most: int) -> NDArray[Any]:
    height, width = weight.shape
    rows = range(start, min(start + most, height))
    return reader.rows("input", weight, rows, width, FORMATS[weight.type])
