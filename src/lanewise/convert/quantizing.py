"""The step that quantizes a weight, a band of rows at a time, and measures the error of that."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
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
from lanewise.kernels.descriptions import Description, Reduce
from lanewise.kernels.floats import decode
from lanewise.kernels.layout import Layout
from lanewise.kernels.quantize.scales import FiniteMagnitude
from lanewise.kernels.reducer import Counts, Elements, Reducer
from lanewise.lang import F32, F64, Lanes, Type, constant
from lanewise.ops.quantize import describe_dequantize, describe_quantize
from lanewise.runtime.libraries.numpy import LIBRARY as NUMPY
from lanewise.runtime.program import program_for
from lanewise.runtime.selection import best_cpu_target
from lanewise.schemes import SCHEMES, GgufScheme, Scheme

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


class BandQuantizer:
    """One thread's arrays for bands of one shape, and the kernels of `lw.quantize` bound to them.

    Binding them once spares each band the checks of a call, during which no other thread can run.
    """

    def __init__(
        self,
        reader: Reader,
        shape: tuple[int, int],
        source: Format,
        scheme: Scheme,
        search: bool,
        has_importance: bool = False,
    ) -> None:
        self._source = source
        self.values = reader.array("input", shape, source)
        self.codes = reader.array("codes", scheme.codes_shape(shape), scheme.code_format)
        self.scales = reader.array("scales", scheme.scales_shape(shape), scheme.scale_format)
        self._decoded = reader.array("values", shape, _FLOAT32)
        self.global_scale = np.ones((), np.float32)
        """The caller sets it, if the scheme has one."""
        self._greatest = np.zeros((), np.float32)

        self.importance = np.ones(shape[1] * has_importance, np.float32)
        """The caller fills it, if there is one."""

        is_gguf = isinstance(scheme, GgufScheme)  # Its scales lie among its codes.
        parts, given = [self.codes] if is_gguf else [self.codes, self.scales], [self.values]
        given_scale = self.zero_points = None
        if not scheme.symmetric and not is_gguf:
            self.zero_points = reader.array("zero points", self.scales.shape, FORMATS["int8"])
            parts.append(self.zero_points)
        if scheme.has_global_scale:
            given_scale = _layout_of(self.global_scale)
            parts.append(np.ones((), np.float32))
            given.append(self.global_scale)
        given += [self.importance] * has_importance
        encoding = describe_quantize(
            _layout_of(self.values),
            global_scale=given_scale,
            importance=_layout_of(self.importance) if has_importance else None,
            scheme=scheme,
            search=search,
        )
        decoding = describe_dequantize(
            _layout_of(self.codes),
            None if is_gguf else _layout_of(self.scales),
            zero_points=None if self.zero_points is None else _layout_of(self.zero_points),
            global_scale=given_scale,
            scheme=scheme,
            padded=False,
            dtype="float32",
        )
        self._encode = _bound(encoding, given, parts)
        self._decode = _bound(decoding, parts, [self._decoded])
        self._sums: dict[Format, tuple[Callable[[], None], NDArray[Any]]] = {}
        self._measure: Callable[[], None] | None = None

    def greatest_magnitude(self) -> float:
        """Among the finite `values`."""
        if self._measure is None:
            reduction = Reduce(FiniteMagnitude(self._source), axes=(0,))
            self._measure = _bound(reduction, [self.values.ravel()], [self._greatest])
        self._measure()
        return float(self._greatest)

    def quantize(self) -> tuple[float, float]:
        """Fills `codes` and `scales`. Gives the sums of the squared errors and the squared values.

        The first sum is finite only if all the values are, before and after.
        """
        self._encode()
        self._decode()
        errors, squares = self._squares(_FLOAT32)
        is_in_range = squares > _LEAST_FLOAT32_SUM and math.isfinite(errors + squares)
        return (errors, squares) if is_in_range else self._squares(_FLOAT64)

    def _squares(self, total: Format) -> tuple[float, float]:
        if total not in self._sums:
            sums = np.zeros(2, total.dtype)
            reduction = Reduce(SquaredError(self._source, total), axes=(0,), keepdims=True)
            inputs = [self.values.ravel(), self._decoded.ravel()]
            self._sums[total] = _bound(reduction, inputs, [sums[:1], sums[1:]]), sums
        run, sums = self._sums[total]
        run()
        errors, squares = sums.tolist()
        return errors, squares


def _layout_of(array: NDArray[Any]) -> Layout:
    return NUMPY.view(array, "a band").layout


def _bound(
    description: Description, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]
) -> Callable[[], None]:
    """A call that runs the description on these very arrays."""
    layouts = [tuple(map(_layout_of, arrays)) for arrays in (inputs, outputs)]
    program = program_for(description, *layouts, best_cpu_target(), "cpu")
    sources, results = (
        [NUMPY.view(each, "a band") for each in arrays] for arrays in (inputs, outputs)
    )
    return partial(program.run, sources, results, (), fresh=True)


# The greatest element of NVFP4 times its greatest block scale.
_NVFP4_RANGE = 6 * 448
_FLOAT32_MAX = FORMATS["float32"].max_value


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
        greatest = _read_band(reader, weight, SCHEMES["nvfp4"], start, rows).greatest_magnitude()
        with self._lock:
            self._greatest = max(self._greatest, greatest)

    @property
    def value(self) -> float:
        """Rounding this to float32 gives the quotient of a float32 division."""
        return min(_NVFP4_RANGE / self._greatest, _FLOAT32_MAX) if self._greatest else 1.0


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
        band = _read_band(reader, weight, scheme, start, self.parts.step, self._search)
        if self._global_scale:
            band.global_scale[()] = self._global_scale.value
        losses.squared_error, losses.squared_values = band.quantize()
        if not math.isfinite(losses.squared_error):
            raise not_finite(weight, band.values)

        codes, scales = band.codes, band.scales
        if stored.codes.type == "int32":
            compressed.flip_sign_bits(codes, scheme.bits)
        row_bytes = stored.codes.size // weight.shape[0]
        if padding := row_bytes - codes.shape[1]:
            codes = np.pad(codes, ((0, 0), (0, padding)))  # A packed row is whole int32.
        yield ResultBytes(stored.codes.name, start * row_bytes, bytes_of(codes))
        scales_offset = (start // scheme.block_shape(weight.shape)[0]) * scales[0].nbytes
        yield ResultBytes(stored.scales.name, scales_offset, bytes_of(scales))
        if stored.zero_points and band.zero_points is not None:
            words = compressed.pack_zero_points(band.zero_points, scheme.bits)
            offset = compressed.packed_words(start, scheme.bits) * words[0].nbytes
            yield ResultBytes(stored.zero_points.name, offset, bytes_of(words))
        if stored.extra and start == 0:
            extra = band.global_scale if self._global_scale else np.array(weight.shape, np.int64)
            yield ResultBytes(stored.extra.name, 0, bytes_of(extra))


def _read_band(
    reader: Reader,
    weight: StoredTensor,
    scheme: Scheme,
    start: int,
    rows: int,
    search: bool = False,
) -> BandQuantizer:
    (height, width), source = weight.shape, FORMATS[weight.type]
    band = reader.prepared(
        BandQuantizer, (min(rows, height - start), width), source, scheme, search
    )
    reader.part(weight, start * width * source.size, bytes_of(band.values))
    return band


def not_finite(weight: StoredTensor, band: NDArray[Any]) -> ValueError:
    with np.errstate(invalid="ignore"):
        is_finite = np.isfinite(band).all()
    fault = "has values too large to quantize" if is_finite else "holds NaN or an infinity"
    return ValueError(
        f"{weight.path}: {brief(weight.name)} {fault}; mend it, or leave it as it is with --keep"
    )
