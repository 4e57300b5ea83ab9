"""Others' quantizers: how one is called, what it may return, and how users write their own."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lanewise.formats import FORMATS, Format
from lanewise.peers.arguments import (
    DequantizeArguments,
    QuantizeArguments,
    from_parts,
    has_partial_block,
    matrix_block,
    parts_of,
    scheme_in,
)
from lanewise.peers.arrays import Kind, library_type
from lanewise.peers.base import Array, Call, NoParameter, NotAnArray, NotCovered, Result, as_tuple
from lanewise.peers.library import lacks
from lanewise.reference.quantization import E8M0_BIAS, E8M0_NAN, code_limits, pack
from lanewise.schemes import E8M0, GgufScheme, Quantized, Scheme

_BY_NAME = ("scheme", "shape", "dtype", "zero_points", "global_scale", "out")


def is_ragged(call: Call) -> bool:
    if call.operator == "quantize":
        return has_partial_block(scheme_in(call.options), call.arrays[0].shape)
    q = DequantizeArguments(call).q
    return has_partial_block(q.scheme, q.shape)


class QuantizerCall:
    """A call for one function, which gets by name the arguments that it has parameters for."""

    operators = ("quantize", "dequantize")

    def __init__(
        self, call: Call, kind: Kind, signature: inspect.Signature, fixed: Collection[str] = ()
    ) -> None:
        self._call, self._kind, self._signature, self._fixed = call, kind, signature, fixed
        self._quantize = QuantizeArguments(call) if call.operator == "quantize" else None
        if self._quantize is None:
            self._dequantize = DequantizeArguments(call)
            self.scheme, self.shape = self._dequantize.q.scheme, self._dequantize.q.shape
        else:
            self.scheme, self.shape = self._quantize.scheme, self._quantize.x.shape

    def bind(self, function: Callable[..., Any]) -> partial[Any]:
        """Raises `NotCovered` if the function cannot be told all that matters in this call."""
        if self._quantize is None:
            positional, named = self._for_dequantize()
        else:
            positional, named = self._for_quantize(self._quantize)
        parameters = self._signature.parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        for name in named:
            if name not in parameters and not takes_any:
                raise NotCovered(f"it takes no `{name}`")
        try:
            self._signature.bind(*positional, **named)
        except TypeError as error:
            raise NotCovered(f"its parameters do not fit {self._call.operator}: {error}") from error
        return partial(function, *positional, **named)

    def collect(self, result: Any) -> Result:
        if self._call.out is not None:
            return self._call.out
        if self._quantize is not None:
            return as_stored(result, self._quantize, self._kind.unwrap)
        if not hasattr(result, "dtype"):
            raise NotAnArray("None" if result is None else f"a {type(result).__name__}")
        y = self._kind.unwrap(result)
        is_in_blocks = y.shape != self.shape and y.size == math.prod(self.shape)
        return y.reshape(self.shape) if is_in_blocks else y

    def _for_quantize(self, quantize: QuantizeArguments) -> tuple[list[Any], dict[str, Any]]:
        named = {name: self._kind.wrap(array) for name, array in quantize.given.items()}
        if quantize.search:
            named |= self._option("search", True)
        named |= self._option("scheme", quantize.scheme)
        if (out := self._call.out) is not None:
            parts = [self._kind.wrap(part) for part in as_tuple(out)]
            named["out"] = from_parts(parts, self.scheme, self.shape)
        return [self._kind.wrap(quantize.x)], named

    def _for_dequantize(self) -> tuple[list[Any], dict[str, Any]]:
        parts = [self._kind.wrap(part) for part in parts_of(self._dequantize.q)]
        q, to = from_parts(parts, self.scheme, self.shape), self._dequantize.to
        dtype = to.dtype if self._kind.library == "numpy" else library_type(self._kind.library, to)
        named = self._option("dtype", dtype, is_needed=to.name != "float32")
        if self._call.out is not None:
            assert not isinstance(self._call.out, tuple)
            named["out"] = self._kind.wrap(self._call.out)
        if self._takes_one_argument():
            return [q], named

        named |= self._option("scheme", q.scheme)
        is_odd = self._call.options.get("odd_rows", False)
        named |= self._option("shape", q.shape, is_needed=is_odd)
        for name in ("zero_points", "global_scale"):
            if getattr(q, name) is not None:
                named[name] = getattr(q, name)
        return [q.codes, q.scales], named

    def _option(self, name: str, value: Any, is_needed: bool = True) -> dict[str, Any]:
        parameter = self._signature.parameters.get(name)
        if parameter is None:
            if is_needed and name not in self._fixed:
                raise NotCovered("it takes no `shape`") if name == "shape" else NoParameter(name)
            return {}
        is_built_in = name in self._fixed and parameter.default is not parameter.empty
        return {} if is_built_in else {name: value}

    def _takes_one_argument(self) -> bool:
        required = [
            each
            for each in self._signature.parameters.values()
            if each.default is each.empty and each.kind is not each.VAR_KEYWORD
        ]
        return len([each for each in required if each.name not in _BY_NAME]) == 1


# PyTorch types that NumPy cannot be handed, and whose bytes are what Lanewise stores.
_TORCH_BYTES = (f"torch.{E8M0}", "torch.float4_e2m1fn_x2")


class Unreadable(NotAnArray):
    """What a quantizer returned cannot be the codes and scales of its scheme."""

    def __str__(self) -> str:
        return str(self.args[0])


def as_stored(
    result: Any, call: QuantizeArguments, unwrap: Callable[[Any], Array] = np.asarray
) -> tuple[Array, ...]:
    """The parts as Lanewise stores them. Only their form changes: no value is repaired."""
    scheme, shape = call.scheme, call.x.shape
    if isinstance(result, Quantized):
        result = parts_of(result)
    returned = result if isinstance(result, tuple | list) else [result]
    parts = [_as_array(part, unwrap) for part in returned if part is not None]
    if isinstance(scheme, GgufScheme):
        if len(parts) != 1 or parts[0].itemsize != 1:
            raise Unreadable(f"it must return one array, of the bytes of {scheme}")
        return (_shaped(parts[0].view(np.uint8), scheme.codes_shape(shape)),)
    if call.scales is not None:
        given = [part for part in (call.scales, call.zero_points) if part is not None]
        parts += given[len(parts) - 1 :]
    if len(parts) not in (2, 3):
        raise Unreadable(f"it must return codes and scales, but gave {len(parts)} array(s)")
    codes, scales, *third = parts
    if codes.size < scales.size:  # torchao, for one, returns the scales first.
        codes, scales = scales, codes

    blocks = scheme.scales_shape(shape)
    stored = [_codes(codes, scheme, shape), _shaped(_scales(scales, scheme), blocks)]
    for part in third:
        if scheme.has_global_scale:
            stored.append(_shaped(part.astype(np.float32), ()))
        elif scheme.measures_zero_points or call.zero_points is not None:
            stored.append(_shaped(_exactly(part, scheme.zero_point_format, "zero points"), blocks))
        elif part.any():
            raise Unreadable("it returned zero points that are not 0 for a symmetric scheme")
    return tuple(stored)


def one_code_each(q: Quantized) -> Array:
    """The codes of whole rows, with 4-bit integers unpacked for a library that takes them so."""
    if q.scheme.bits != 4:
        return np.asarray(q.codes)
    stored = q.codes.view(q.scheme.zero_point_format.dtype)
    return np.stack([(stored << 4) >> 4, stored >> 4], axis=-1).reshape(q.shape)


def _as_array(part: Any, unwrap: Callable[[Any], Array]) -> Array:
    if isinstance(part, int | float | np.ndarray | np.generic):
        return np.asarray(part)
    if not hasattr(part, "dtype"):
        raise NotAnArray(f"a {type(part).__name__}")
    if str(part.dtype) in _TORCH_BYTES:
        import torch

        part = part.view(torch.uint8)
    return unwrap(part)


def _shaped(part: Array, shape: tuple[int, ...]) -> Array:
    """A part of another size keeps its shape, which the checker then reports."""
    return part.reshape(shape) if part.size == math.prod(shape) else part


def _codes(codes: Array, scheme: Scheme, shape: tuple[int, ...]) -> Array:
    packed_shape = scheme.codes_shape(shape)
    is_packed = scheme.bits == 4 and codes.size == math.prod(packed_shape)
    if is_packed and codes.dtype.name in ("uint8", "int8"):
        return codes.view(np.uint8).reshape(packed_shape)
    if codes.size != math.prod(shape):
        return codes
    codes = codes.reshape(shape)
    if codes.dtype == scheme.code_format.dtype and scheme.bits != 4:
        return codes

    if codes.dtype.kind == "u" or (codes.dtype.kind == "i" and not scheme.is_integer):
        bits = codes.view(f"u{codes.itemsize}")
        _require(bits < 2**scheme.bits, codes, "codes", scheme.element)
    elif scheme.is_integer:
        least, greatest = scheme.code_range
        numbers = _exactly(codes, scheme.zero_point_format, "codes")
        _require((least <= numbers) & (numbers <= greatest), numbers, "codes", scheme.element)
        bits = numbers.view(f"u{numbers.itemsize}") & (2**scheme.bits - 1)
    else:
        bits = _exactly(codes, FORMATS[scheme.element], "codes").view(np.uint8)
    return pack(bits, scheme)


def _scales(scales: Array, scheme: Scheme) -> Array:
    format = scheme.scale_format
    if scales.dtype.name in (E8M0, "uint8") and format.size == 1:
        return scales.view(format.dtype)
    if scales.dtype == np.float64:  # A Python float, or NumPy's default type.
        scales = scales.astype(np.float32)
    if scheme.scale_dtype != E8M0 or scales.dtype.kind in "iu":
        return _exactly(scales, format, "scales")
    powers = scales.astype(np.float32)
    fraction, exponent = np.frexp(powers)
    # 2^128, which is what the byte 255 comes to as a power, is infinite in float32.
    is_last_byte = ~np.isfinite(powers)
    byte = np.where(is_last_byte, E8M0_NAN, exponent - 1 + E8M0_BIAS)
    _require(is_last_byte | ((fraction == 0.5) & (byte >= 0)), powers, "scales", E8M0)
    return byte.astype(np.uint8)


def _exactly(numbers: Array, format: Format, what: str) -> Array:
    if numbers.dtype == format.dtype:
        return numbers
    wide = numbers.astype(np.float64)
    with np.errstate(all="ignore"):
        converted = wide.astype(format.dtype)
    back = converted.astype(np.float64)
    _require((back == wide) | (np.isnan(back) & np.isnan(wide)), wide, what, format.name)
    return converted


def _require(is_held: Array, numbers: Array, what: str, type_name: str) -> None:
    if not np.all(is_held):
        raise Unreadable(f"its {what} include {numbers[~is_held][0]}, which {type_name} lacks")


LEAST_SCALE = 2.0**-149
"""The least positive float32, which keeps a block of zeros from being divided by 0."""


@dataclass(frozen=True)
class TiledMatrix:
    """A symmetric scheme with float32 scales, as users of NumPy and PyTorch apply it."""

    scheme: Scheme
    tiled: tuple[int, int, int, int]
    """The matrix's shape with each axis split in two: the blocks, and the elements of a block."""

    @classmethod
    def of(cls, scheme: Scheme, shape: tuple[int, ...]) -> TiledMatrix:
        lacks(
            scale_dtype=scheme.scale_dtype != "float32",
            zero_points=scheme.measures_zero_points,
            element=scheme.bits < 8 and not scheme.is_integer,
        )
        rows, columns = matrix_block(scheme, shape)
        return cls(scheme, (shape[0] // rows, rows, shape[1] // columns, columns))

    @property
    def half_range(self) -> float:
        least, greatest = code_limits(self.scheme)
        return (greatest - least) / 2

    @property
    def code_type(self) -> str:
        return self.scheme.element.replace("int4", "int8")

    def per_block(self, part: Any) -> Any:
        """Scales in the shape that broadcasts against the tiled matrix."""
        return part.reshape(self.tiled[0], 1, self.tiled[2], 1)

    def packed(self, codes: Any) -> Any:
        """The codes of a tiled matrix. 4-bit ones come in int8, and go two to a byte."""
        if self.scheme.bits != 4:
            return codes
        pairs = codes.reshape(-1, 2)
        return (pairs[:, 0] & 15) | (pairs[:, 1] << 4)
