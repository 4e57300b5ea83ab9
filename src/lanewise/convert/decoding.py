"""The steps that turn codes and scales back into floats."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lanewise.convert import compressed
from lanewise.convert.losses import PART_VALUES, Losses
from lanewise.convert.recipe import CastOptions
from lanewise.convert.steps import CastStep, ConversionStep, Reader, ResultBytes
from lanewise.convert.weights import StoredTensor, Tensor, brief
from lanewise.formats import FORMATS
from lanewise.ops.quantize import dequantize
from lanewise.schemes import E8M0, SCHEMES, Quantized, Scheme

_FLOAT32, _UINT8 = FORMATS["float32"], FORMATS["uint8"]
_FLOAT64 = FORMATS["float64"]
_E8M0_NAN = 255
_MXFP4, _GROUP, _GROUP_BYTES = SCHEMES["mxfp4"], 32, 16


@dataclass(frozen=True, slots=True)
class CodedWeight:
    """A quantized matrix in the input, whose parts are known to fit together."""

    name: str
    shape: tuple[int, ...]
    scheme: Scheme
    codes: StoredTensor
    scales: StoredTensor
    zero_points: StoredTensor | None = None
    global_scale: StoredTensor | None = None

    @property
    def is_packed(self) -> bool:
        """Whether its integers are offset by half their range and packed into int32."""
        return self.codes.type == "int32"

    @property
    def has_one_scale(self) -> bool:
        return self.scheme.block is None

    @property
    def row_multiple(self) -> int:
        """A band starts at a row that is a multiple of this."""
        if self.has_one_scale:
            return 1
        if self.zero_points and self.zero_points.type == "int32":
            return compressed.WORD_BITS // self.scheme.bits
        return self.scheme.block_shape(self.shape)[0]


class DecodeStep(ConversionStep):
    """Decodes to float32, as loaders do. The cast that follows counts what it loses."""

    def __init__(
        self, weight: CodedWeight, options: CastOptions, shape: tuple[int, ...] = ()
    ) -> None:
        """`shape` is the result's, if it is a stack of matrices."""
        self.to, self._weight, self._options = options.to.name, weight, options
        parts = (weight.codes, weight.scales, weight.zero_points, weight.global_scale)
        self.sources = [tensor for tensor in parts if tensor]
        self.results = (Tensor.of(weight.name, options.to, shape or weight.shape),)
        height, width = weight.shape
        self.parts = range(0, height, compressed.band_rows(width, weight.row_multiple, PART_VALUES))
        band_values = min(self.parts.step, height) * width
        if band_values > compressed.MAX_BAND_VALUES:
            limit = compressed.MAX_BAND_VALUES // weight.row_multiple
            raise ValueError(f"{weight.codes.path}: {brief(weight.name)} is over {limit:,} wide")
        self.memory = band_values * (1 + _FLOAT32.size)

    def run(self, start: int, reader: Reader, losses: Losses) -> Iterator[ResultBytes]:
        height, width = self._weight.shape
        band = self._read(range(start, min(start + self.parts.step, height)), reader)
        offset = start * width * self._options.to.size
        for data in _decoded(band, "C", reader, self._options, losses):
            yield ResultBytes(self._weight.name, offset, data)
            offset += len(data)

    def _read(self, rows: range, reader: Reader) -> Quantized:
        weight, scheme = self._weight, self._weight.scheme
        height, width = weight.shape
        shape = (len(rows), width)
        codes = reader.rows("codes", weight.codes, rows, weight.codes.size // height, _UINT8)
        if weight.is_packed:
            compressed.flip_sign_bits(codes, scheme.bits)
        codes = codes[:, : scheme.codes_shape(shape)[1]].view(scheme.code_format.dtype)

        grid_height, grid_width = scheme.scales_shape(shape)
        first = 0 if weight.has_one_scale else rows.start // scheme.block_shape(shape)[0]
        grid_rows = range(first, first + grid_height)
        scales = reader.rows("scales", weight.scales, grid_rows, grid_width, scheme.scale_format)
        _check_finite(weight.scales, scales, scheme)
        return Quantized(
            codes,
            scales,
            scheme,
            shape,
            zero_points=self._zero_points(grid_rows, grid_width, reader),
            global_scale=self._global_scale(reader),
        )

    def _zero_points(self, rows: range, width: int, reader: Reader) -> NDArray[Any] | None:
        tensor, bits = self._weight.zero_points, self._weight.scheme.bits
        if tensor is None:
            return None
        if tensor.type == "int8":
            return reader.rows("zero points", tensor, rows, width, FORMATS["int8"])
        # These are packed down the columns, where the codes are packed along the rows.
        per_word = compressed.WORD_BITS // bits
        word_rows = range(rows.start // per_word, compressed.packed_words(rows.stop, bits))
        words = reader.rows("zero points", tensor, word_rows, width, FORMATS["int32"])
        shifts = np.arange(0, compressed.WORD_BITS, bits, dtype=np.int32).reshape(-1, 1)
        unsigned = (words[:, np.newaxis] >> shifts) & ((1 << bits) - 1)
        points: NDArray[Any] = unsigned.reshape(-1, width)[: len(rows)] - (1 << (bits - 1))
        return points.astype(np.int8)

    def _global_scale(self, reader: Reader) -> NDArray[Any] | None:
        tensor = self._weight.global_scale
        if tensor is None:
            return None
        scale = reader.rows("global scale", tensor, range(1), 1, _FLOAT32).reshape(())
        if not 0 < scale < math.inf:
            raise ValueError(f"{tensor.path}: the scale {brief(tensor.name)} is {scale}")
        return scale


class DecodeExpertsStep(ConversionStep):
    """gpt-oss holds all of a layer's experts in one tensor, and each is transposed once decoded."""

    def __init__(
        self, name: str, blocks: StoredTensor, scales: StoredTensor, options: CastOptions
    ) -> None:
        experts, self._rows, self._groups, _ = blocks.shape
        self.to, self._options = options.to.name, options
        shape = (experts, self._groups * _GROUP, self._rows)
        self.sources, self.results = (blocks, scales), (Tensor.of(name, options.to, shape),)
        self.parts = range(experts)
        self.memory = (blocks.size + scales.size) // experts + self._rows * _GROUP * _FLOAT32.size

    def run(self, start: int, reader: Reader, losses: Losses) -> Iterator[ResultBytes]:
        (blocks, scales), (result,) = self.sources, self.results
        rows = range(start * self._rows, (start + 1) * self._rows)
        codes = reader.rows("codes", blocks, rows, self._groups * _GROUP_BYTES, _UINT8)
        exponents = reader.rows("scales", scales, rows, self._groups, _UINT8)
        _check_finite(scales, exponents, _MXFP4)
        offset = start * (result.size // len(self.parts))
        # A group of columns becomes that many whole rows of the result.
        for group in range(self._groups):
            columns = Quantized(
                codes[:, group * _GROUP_BYTES : (group + 1) * _GROUP_BYTES],
                exponents[:, group : group + 1],
                _MXFP4,
                (self._rows, _GROUP),
            )
            for data in _decoded(columns, "F", reader, self._options, losses):
                yield ResultBytes(result.name, offset, data)
                offset += len(data)


def _decoded(
    band: Quantized,
    order: Literal["C", "F"],
    reader: Reader,
    options: CastOptions,
    losses: Losses,
) -> Iterator[memoryview]:
    """The bytes of a band's values, a part at a time. The order "F" transposes them."""
    caster = reader.caster(_FLOAT32, False, options)
    size, part_size = math.prod(band.shape) * _FLOAT32.size, len(caster.input)
    memory = caster.input if size <= part_size else reader.buffer("values", size)
    dequantize(band, "float32", out=np.ndarray(band.shape, np.float32, memory, order=order))
    for done in range(0, size, part_size):
        length = min(part_size, size - done)
        if memory is not caster.input:
            caster.input[:length] = memory[done : done + length]
        yield caster.cast(length, losses)


def _check_finite(tensor: StoredTensor, scales: NDArray[Any], scheme: Scheme) -> None:
    format = scheme.scale_format
    # NumPy is far quicker with the bits than with the types of ml_dtypes.
    bits = scales.view(f"u{format.size}")
    if scheme.scale_dtype == E8M0:
        is_finite = bits.max() != _E8M0_NAN
    else:
        is_finite = (bits & (format.sign_bit - 1)).max() <= format.max_code
    if not is_finite:
        raise ValueError(f"{tensor.path}: the scale {brief(tensor.name)} is not finite")


class WidenStep(CastStep):
    """Multiplies float8 by a scale for the tensor or for each row, as ComfyUI does.

    The product is exact in float64, so each value is rounded only once.
    """

    memory = 4 * PART_VALUES * _FLOAT64.size

    def __init__(self, weight: StoredTensor, scale: StoredTensor, options: CastOptions) -> None:
        super().__init__(weight, options)
        self.sources = weight, scale

    def run(self, start: int, reader: Reader, losses: Losses) -> Iterator[ResultBytes]:
        weight, scale = self.sources
        count = min(PART_VALUES, weight.size - start)
        row_length = weight.size // math.prod(scale.shape)
        rows = range(start // row_length, (start + count - 1) // row_length + 1)
        scales = _as_float64(reader, scale, rows).copy()
        if not np.isfinite(scales).all():
            raise ValueError(f"{scale.path}: the scale {brief(scale.name)} is not finite")
        if len(rows) > 1:
            edges: Any = np.arange(rows.start, rows.stop + 1) * row_length
            scales = np.repeat(scales, np.diff(np.clip(edges, start, start + count)))
        values = _as_float64(reader, weight, range(start, start + count))
        caster = reader.caster(_FLOAT64, False, self._options)
        # An infinite float8 times a zero scale is NaN, which needs no warning.
        with np.errstate(invalid="ignore"):
            np.multiply(values, scales, out=np.frombuffer(caster.input, np.float64, count))
        offset = start * self._options.to.size
        yield ResultBytes(weight.name, offset, caster.cast(values.nbytes, losses))


def _as_float64(reader: Reader, tensor: StoredTensor, positions: range) -> Any:
    """Some of a tensor's exact values, as an array that lasts until the next."""
    format = FORMATS[tensor.type]
    caster = reader.caster(format, False, CastOptions(_FLOAT64))
    buffer = caster.input[: len(positions) * format.size]
    data = reader.part(tensor, positions.start * format.size, buffer)
    return np.frombuffer(caster.cast(len(data), Losses()), np.float64)
