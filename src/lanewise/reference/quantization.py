"""Quantization, one step at a time: measure each block, choose its scale, divide and round.

The arithmetic is NumPy's on float32, so each step is rounded to nearest even.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lanewise.formats import FORMATS, Format, format_of
from lanewise.reference import gguf
from lanewise.reference.bits import FLOATS, Array, codes, from_codes, operand
from lanewise.reference.casting import cast
from lanewise.schemes import E8M0, GgufScheme, Quantized, Scheme, check_parts, scheme_of

Shape = tuple[int, ...]
Choice = tuple[Array, Array | None]
"""The scales and any zero points."""

E8M0_BIAS = 127
E8M0_NAN = 255
NVFP4_RANGE = np.float32(448 * 6)
"""The greatest e4m3fn scale times the greatest e2m1 code."""
OVERHANGS = (0.375, 0.75, 1.125, 1.5)


@np.errstate(all="ignore")
def quantize(
    x: object,
    scheme: Scheme | str,
    *,
    scales: Any = None,
    zero_points: Any = None,
    global_scale: Any = None,
    search: bool = False,
    importance: Any = None,
) -> Quantized:
    """`x` as codes and scales. Without `scales`, each block is measured."""
    scheme = scheme_of(scheme)
    values = cast(operand(x, FLOATS)[0], "float32")
    shape = values.shape
    given = {"scales": scales, "zero_points": zero_points, "global_scale": global_scale}
    shapes = {name: np.shape(part) for name, part in given.items() if part is not None}
    check_parts(scheme, shape, **shapes)
    weights = None if importance is None else cast(importance, "float32")
    if isinstance(scheme, GgufScheme):
        return Quantized(gguf.encode(values, scheme, search, weights), None, scheme, shape)
    if global_scale is not None:
        global_scale = cast(global_scale, "float32").reshape(())

    if scales is None:
        if zero_points is not None:
            raise ValueError("zero_points needs scales")
        if scheme.has_global_scale and global_scale is None:
            global_scale = measure_global_scale(values)
        scales, zero_points = _measure(values, scheme, global_scale)
        if search and values.size:
            plain = scales, zero_points
            scales, zero_points = _search(values, weights, scheme, plain, global_scale)
        has_code = spread(np.isfinite(scale_values(scales, scheme)), scheme, shape)
    else:
        scales = _one_for_each_block(cast(scales, scheme.scale_format), scheme, shape)
        if zero_points is not None:
            zero_points = cast(zero_points, scheme.zero_point_format)
            zero_points = _one_for_each_block(zero_points, scheme, shape)
        has_code = np.ones(shape, bool)

    quotients = values / spread(steps(scales, scheme, global_scale), scheme, shape)
    offsets = 0 if zero_points is None else spread(zero_points, scheme, shape)
    bits = np.where(has_code, encode(np.asarray(quotients), offsets, scheme), 0)
    return Quantized(
        pack(bits, scheme),
        scales,
        scheme,
        shape,
        zero_points=zero_points,
        global_scale=global_scale,
    )


@np.errstate(all="ignore")
def dequantize(q: Quantized, dtype: object = "float32") -> Array:
    """(code − zero point) · step in float32, cast to `dtype`."""
    scheme, shape = q.scheme, q.shape
    if isinstance(scheme, GgufScheme):
        return cast(gguf.decode(np.asarray(q.codes), scheme), dtype)
    values = decode(unpack(q.codes, scheme, shape), scheme)
    if q.zero_points is not None:
        zero_points = _one_for_each_block(cast(q.zero_points, "float32"), scheme, shape)
        values = values - spread(zero_points, scheme, shape)
    scales = _one_for_each_block(np.asarray(q.scales), scheme, shape)
    return cast(values * spread(steps(scales, scheme, q.global_scale), scheme, shape), dtype)


def _one_for_each_block(part: Array, scheme: Scheme, shape: Shape) -> Array:
    if part.size == 1:
        part = part.reshape(())
    return np.array(np.broadcast_to(part, scheme.scales_shape(shape)), order="C")


def reduce_blocks(function: np.ufunc, values: Array, scheme: Scheme) -> Array:
    """One result for each block. The last block along an axis may be partial."""
    if values.size == 0:
        return np.zeros(scheme.scales_shape(values.shape), values.dtype)
    for axis, extent in enumerate(scheme.block_shape(values.shape)):
        if extent > 1:
            values = function.reduceat(values, range(0, values.shape[axis], extent), axis)
    return np.asarray(values)


def spread(per_block: Array, scheme: Scheme, shape: Shape) -> Array:
    """An array of `shape` in which each element has the value of its block."""
    per_element = np.asarray(per_block)
    for axis, extent in enumerate(scheme.block_shape(shape)):
        per_element = per_element.take(np.arange(shape[axis]) // extent, axis)
    return per_element


def measure_global_scale(values: Array) -> Array:
    """NVFP4's factor, which takes the greatest finite magnitude to the top of both types."""
    greatest = np.abs(values[np.isfinite(values)]).max(initial=np.float32(0))
    if greatest == 0:
        return np.array(1, np.float32)
    return np.array(min(NVFP4_RANGE / greatest, np.finfo(np.float32).max), np.float32)


def _measure(
    values: Array, scheme: Scheme, global_scale: Array | None, overhang: float = 0
) -> Choice:
    """An asymmetric block's range is taken to be `overhang` steps longer than the codes reach."""
    magnitude = reduce_blocks(np.maximum, np.abs(values), scheme)
    if scheme.scale_dtype == E8M0:
        return exponent_bytes(magnitude, scheme), None

    least = np.minimum(reduce_blocks(np.minimum, values, scheme), 0)
    greatest = np.maximum(reduce_blocks(np.maximum, values, scheme), 0)
    lowest_code, highest_code = code_limits(scheme)
    if scheme.symmetric:
        unrounded = magnitude / np.float32((highest_code - lowest_code) / 2)
    else:
        unrounded = (greatest - least) / np.float32(highest_code - lowest_code + overhang)
    if global_scale is not None:
        unrounded = global_scale * unrounded
    scales = stored_scales(unrounded, magnitude, scheme)
    if not scheme.measures_zero_points:
        return scales, None

    if scheme.symmetric:
        zero_points = np.full(scales.shape, 2 ** (scheme.bits - 1))
    else:
        zero_points = np.rint(
            np.float32(lowest_code - overhang / 2) - least / cast(scales, "float32")
        )
        zero_points = np.clip(zero_points, lowest_code, highest_code)
    zero_points = np.where(np.isfinite(magnitude), zero_points, 0)
    return scales, zero_points.astype(scheme.zero_point_format.dtype)


def _search(
    values: Array, weights: Array | None, scheme: Scheme, plain: Choice, global_scale: Array | None
) -> Choice:
    """The first candidate of least error. To replace the plain rule's, it must gain 1 in 1,024."""
    (scales, zero_points), shape = plain, values.shape
    plain_reciprocals = 1 / steps(scales, scheme, global_scale)

    def error(scales: Array, zero_points: Array | None) -> Array:
        """The weighted sum of squares, with the block's step as the unit."""
        quotients = values * spread(1 / steps(scales, scheme, global_scale), scheme, shape)
        offsets = 0 if zero_points is None else spread(zero_points, scheme, shape)
        nearest = decode(encode(np.asarray(quotients), offsets, scheme), scheme)
        misses = quotients - (nearest - np.asarray(offsets, np.float32))
        return _sum_in_order(
            np.asarray(misses * misses * (1 if weights is None else weights)), scheme
        )

    least = error(*plain)
    least = np.where(np.isfinite(least), least * np.float32(1 - 2**-10), np.float32(0))
    for their_scales, their_zero_points in _candidates(values, scheme, plain):
        ratios = steps(their_scales, scheme, global_scale) * plain_reciprocals
        errors = error(their_scales, their_zero_points) * (ratios * ratios)
        is_better = errors < least
        least = np.where(is_better, errors, least)
        scales = np.where(is_better, their_scales, scales)
        if zero_points is not None and their_zero_points is not None:
            zero_points = np.where(is_better, their_zero_points, zero_points)
    return scales, zero_points


def _candidates(values: Array, scheme: Scheme, plain: Choice) -> Iterator[Choice]:
    """What a search tries after the plain rule, in order."""
    scales, zero_points = plain
    magnitude = reduce_blocks(np.maximum, np.abs(values), scheme)
    if scheme.scale_dtype == E8M0:
        for change in (-1, 1):
            yield np.clip(scales.astype(int) + change, 0, E8M0_NAN - 1).astype(np.uint8), None
    elif not scheme.is_integer:
        bits = scale_values(scales, scheme).view(np.int32)
        for eighths in (-2, -1, 1, 2, 3, 4, 5, 6):
            moved = np.asarray(bits + np.int32(eighths * 2**20)).view(np.float32)
            yield stored_scales(moved, magnitude, scheme), None
    elif not scheme.symmetric:
        for overhang in (-1, *OVERHANGS):
            yield _measure(values, scheme, None, overhang)
    else:
        top = np.float32(2 ** (scheme.bits - 1) - 1)
        yield stored_scales(magnitude / top, magnitude, scheme), zero_points
        least, greatest = (reduce_blocks(end, values, scheme) for end in (np.minimum, np.maximum))
        for overhang in (0, *OVERHANGS):
            unrounded = np.maximum(greatest / (top + overhang), -least / (top + 1 + overhang))
            yield stored_scales(unrounded, magnitude, scheme), zero_points


def _sum_in_order(terms: Array, scheme: Scheme) -> Array:
    """Each block's float32 sum, one term after another in row-major order."""
    counts = scheme.scales_shape(terms.shape)
    extents = tuple(map(min, scheme.block_shape(terms.shape), terms.shape))
    padded = np.zeros(np.multiply(counts, extents, dtype=int, casting="unsafe"), np.float32)
    padded[tuple(map(slice, terms.shape))] = terms
    split = padded.reshape([n for pair in zip(counts, extents, strict=True) for n in pair])
    by_block = split.transpose([*range(0, split.ndim, 2), *range(1, split.ndim, 2)])
    return np.asarray(np.add.accumulate(by_block.reshape(*counts, -1), axis=-1)[..., -1])


def code_limits(scheme: Scheme) -> tuple[float, float]:
    """The least and the greatest number that a code can be."""
    if scheme.is_integer:
        return scheme.code_range
    greatest = FORMATS[scheme.element].max_value
    return -greatest, greatest


def stored_scales(unrounded: Array, magnitude: Array, scheme: Scheme) -> Array:
    """Float scales, rounded and kept positive and finite, for blocks of these magnitudes."""
    format = scheme.scale_format
    smallest = math.ldexp(1, 1 - format.bias - format.fraction_bits)
    scales = np.clip(unrounded, np.float32(smallest), np.float32(format.max_value))
    scales = np.where(magnitude == 0, np.float32(1), scales)
    return cast(np.where(np.isfinite(magnitude), scales, np.float32(np.nan)), format)


def exponent_bytes(magnitude: Array, scheme: Scheme) -> Array:
    """The e8m0 scales of blocks with these greatest magnitudes."""
    element = FORMATS[scheme.element]
    significand, exponent = normalized(magnitude)
    _, top_exponent = normalized(np.array(element.max_value))
    exponent = exponent - top_exponent + goes_up(significand, str(scheme.rule), element)
    byte = np.clip(exponent, -E8M0_BIAS, E8M0_BIAS) + E8M0_BIAS
    byte = np.where(magnitude == 0, 0, byte)
    return np.where(np.isfinite(magnitude), byte, E8M0_NAN).astype(np.uint8)


def goes_up(significand: Array, rule: str, element: Format) -> Array:
    """Whether a rule takes the next power of two for a greatest magnitude with this significand."""
    top_significand, _ = normalized(np.array(element.max_value))
    by_rule = {
        "floor": np.zeros(significand.shape, bool),
        "ceil": significand > 1,
        "even": significand >= 2 - 2.0 ** -(element.fraction_bits + 1),
        "rceil": significand > top_significand,
    }
    return np.asarray(by_rule[rule])


def normalized(magnitude: Array) -> tuple[Array, Array]:
    """The m and e of a positive number m · 2^e, where 1 ≤ m < 2."""
    fraction, exponent = np.frexp(magnitude.astype(np.float64))
    return 2 * fraction, exponent - 1


def scale_values(scales: Array, scheme: Scheme) -> Array:
    """The stored scales as float32."""
    if scheme.scale_dtype != E8M0:
        return cast(scales, "float32")
    byte = scales.view(np.uint8).astype(np.int32)
    return np.where(byte == E8M0_NAN, np.nan, np.ldexp(1.0, byte - E8M0_BIAS)).astype(np.float32)


def steps(scales: Array, scheme: Scheme, global_scale: Any) -> Array:
    """What a code of 1 is worth in each block."""
    values = scale_values(scales, scheme)
    if global_scale is None:
        return values
    return np.asarray(values / cast(global_scale, "float32").reshape(()))


def encode(quotients: Array, zero_points: Array | int, scheme: Scheme) -> Array:
    """The bits of each quotient's code: the nearest, with ties to even, and saturated."""
    is_nan = np.isnan(quotients)
    if scheme.is_integer:
        rounded = np.where(is_nan, 0, np.rint(quotients.astype(np.float64)))
        integers = np.clip(rounded + zero_points, *scheme.code_range).astype(np.int32)
        return np.asarray(integers % (1 << scheme.bits))
    element = FORMATS[scheme.element]
    if not element.has_nan:
        quotients = np.where(is_nan, np.float32(0), quotients)
    return codes(cast(quotients, element, saturate=True)).astype(np.int32)


def decode(bits: Array, scheme: Scheme) -> Array:
    """The number that each code is, as float32."""
    if not scheme.is_integer:
        return cast(from_codes(bits, scheme.element), "float32")
    _, highest_code = scheme.code_range
    return np.where(bits > highest_code, bits - (1 << scheme.bits), bits).astype(np.float32)


def pack(bits: Array, scheme: Scheme) -> Array:
    """The stored codes. Two 4-bit codes share a byte, with the first in its low half."""
    if scheme.bits == 4 and bits.ndim:
        padded = np.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, bits.shape[-1] % 2)])
        bits = padded[..., 0::2] + 16 * padded[..., 1::2]
    return from_codes(bits, scheme.code_format)


def unpack(stored: object, scheme: Scheme, shape: Shape) -> Array:
    """The bits of each element's code, in an array of `shape`."""
    format = format_of(np.asarray(stored).dtype, "codes.dtype")
    if format.size != scheme.code_format.size:
        raise TypeError(f"codes has type {format}, not {scheme.code_format}")
    bits = codes(stored).astype(np.int32)
    if scheme.bits == 4 and shape:
        pairs = np.stack([bits % 16, bits // 16], axis=-1)
        bits = pairs.reshape(*shape[:-1], 2 * bits.shape[-1])[..., : shape[-1]]
    return np.asarray(bits % (1 << scheme.bits))
