"""The other ways in which quantizers work out a global scale, a scale, a zero point and a code.

Each function yields candidates: the mistakes, and the numbers that they would lead to.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from enum import StrEnum

import numpy as np

from lanewise.formats import FORMATS
from lanewise.peers.base import Array
from lanewise.reference import quantization
from lanewise.reference.quantization import (
    E8M0_BIAS,
    NVFP4_RANGE,
    code_limits,
    normalized,
    reduce_blocks,
)
from lanewise.schemes import E8M0, RULES, Scheme
from lanewise.testing.families.quantization.numbers import Numbers


class Mistake(StrEnum):
    """A case that shows several is named for the first, so those of rare inputs come first."""

    NOT_FINITE = "gives a block that holds NaN or an infinity a scale that is not NaN"
    SPOILT_GLOBAL = "lets NaN or an infinity into the global scale"
    NAN_CODE = "gives NaN a code other than the zero point or the format's NaN"
    ZERO_BLOCK_SCALE = "gives a block of zeros a scale that is NaN or infinite"
    ZERO_BY_ZERO = "divides 0 by 0 in a block of zeros"
    WRAPS = "lets the scale's byte wrap around for a tiny block"
    UNBOUNDED_SCALE = "lets the scale underflow to zero or overflow"
    LEAST_SCALE = "gives tiny blocks a larger scale than the least that its type holds"
    BYTE_0_AS_NORMAL = "divides by 2^-126 where the scale is 2^-127"
    BYTE_0_UNSCALED = "does not scale a block whose scale is 2^-127"
    FLOOR = "uses the scale rule floor, as OCP does; if that is meant, --fix rule=floor"
    CEIL = "uses the scale rule ceil; if that is meant, --fix rule=ceil"
    EVEN = "uses the scale rule even; if that is meant, --fix rule=even"
    RCEIL = "uses the scale rule rceil; if that is meant, --fix rule=rceil"
    FROM_1_75 = "uses compressed-tensors' scale rule, which rounds up from a significand of 1.75"
    EXPONENT_OFFSET = "is off by a constant in the scale's exponent"
    LOG2 = "takes the exponent from a rounded log2, not from the bits"
    SIGNED_MAXIMUM = "measures the greatest value, not the greatest magnitude"
    GREATEST_CODE = "divides by the greatest code (127 for int8), not by half the range (127.5)"
    INPUT_TYPE = "does its arithmetic in the input's type, not in float32"
    TIES_AWAY = "rounds ties away from zero"
    TIES_TOWARD_ZERO = "rounds ties toward zero"
    TIES_UP = "rounds ties up"
    TRUNCATES = "truncates (rounds toward zero)"
    ROUNDS_DOWN = "rounds down"
    UNSATURATED = "does not saturate"
    NARROW_RANGE = "never gives the least code"
    ZERO_POINT_FIRST = "adds the zero point before it rounds"
    RECIPROCAL = "multiplies by a reciprocal where it should divide"
    FLOAT64 = "divides in float64, not in float32"
    UNROUNDED_SCALE = "divides by the scale as it was before it was rounded to its type"
    ZERO_SIGN = "gets the sign of zero wrong"
    INVERTED_GLOBAL = "inverts the global scale, so that decoding must multiply by it"
    NIBBLES = "swaps the nibbles: the first code of a pair is in the high half of its byte"
    OFFSET_BINARY = "holds integers with an offset of half their range, not in two's complement"


Candidate = tuple[frozenset[Mistake], Array]

RIGHT: frozenset[Mistake] = frozenset()


def only(mistake: Mistake) -> frozenset[Mistake]:
    return frozenset([mistake])


def rounded_to(dtype: np.dtype[np.generic], numbers: Array) -> Array:
    return np.asarray(numbers).astype(dtype).astype(np.float32)


def layouts(bits: Array, scheme: Scheme) -> Iterator[Candidate]:
    """Stored codes as they would be without a mistake in storing them."""
    yield RIGHT, bits
    if scheme.bits == 4:
        yield only(Mistake.NIBBLES), (bits >> 4) | (bits << 4)
    if scheme.element in ("int4", "int8"):
        sign_bits = 0x88 if scheme.bits == 4 else 0x80
        yield only(Mistake.OFFSET_BINARY), (bits.view(np.uint8) ^ sign_bits).view(bits.dtype)


def global_scales(x: Array) -> Iterator[Candidate]:
    values = x.astype(np.float32)
    greatest = np.abs(values[np.isfinite(values)]).max(initial=np.float32(0))
    right = quantization.measure_global_scale(values)
    yield RIGHT, right
    yield only(Mistake.INVERTED_GLOBAL), greatest / NVFP4_RANGE
    yield only(Mistake.INVERTED_GLOBAL), 1 / right
    yield only(Mistake.RECIPROCAL), (1 / greatest) * NVFP4_RANGE
    yield only(Mistake.INPUT_TYPE), rounded_to(x.dtype, right)
    narrow_reciprocal = rounded_to(x.dtype, 1 / greatest)
    yield only(Mistake.INPUT_TYPE), rounded_to(x.dtype, narrow_reciprocal * NVFP4_RANGE)


def scales(x: Array, theirs: Numbers, is_inverted: bool) -> Iterator[Candidate]:
    """The values of the stored scales, under the global scale that the quantizer gave."""
    scheme, values = theirs.scheme, x.astype(np.float32)
    magnitude = reduce_blocks(np.maximum, np.abs(values), scheme)
    is_measured = np.isfinite(magnitude) & (magnitude > 0)
    signed = np.abs(reduce_blocks(np.maximum, values, scheme))
    for measuring, greatest in ((RIGHT, magnitude), (only(Mistake.SIGNED_MAXIMUM), signed)):
        if scheme.scale_dtype == E8M0:
            unbounded = _powers_of_two(greatest, theirs, is_measured)
        else:
            unbounded = _float_scales(x, greatest, theirs, is_inverted)
        for choosing, scale in unbounded:
            for bounding, stored in _bounded(scale, theirs, is_measured):
                yield measuring | choosing | bounding, stored


def _powers_of_two(greatest: Array, theirs: Numbers, is_measured: Array) -> Iterator[Candidate]:
    element = FORMATS[theirs.scheme.element]
    significand, exponent = quantization.normalized(greatest)
    _, top_exponent = quantization.normalized(np.array(element.max_value))
    floor = exponent - top_exponent
    exponents = {rule: floor + quantization.goes_up(significand, rule, element) for rule in RULES}
    log2 = np.log2(greatest.astype(np.float64)).astype(np.float32)
    quotient = greatest / np.float32(element.max_value)
    from_log2 = {
        "floor": np.floor(log2) - top_exponent,
        "ceil": np.ceil(log2) - top_exponent,
        "rceil": np.ceil(np.log2(quotient.astype(np.float64)).astype(np.float32)),
    }
    offsets = (np.log2(theirs.scales) - exponents[str(theirs.scheme.rule)])[is_measured]
    for rule, exact in exponents.items():
        mistakes = RIGHT if rule == theirs.scheme.rule else only(Mistake[rule.upper()])
        yield mistakes, np.exp2(exact, dtype=np.float64)
        if rule in from_log2:
            yield mistakes | {Mistake.LOG2}, np.exp2(from_log2[rule], dtype=np.float64)
        # A single block is off by a constant whatever the cause.
        for offset in np.unique(offsets)[-2:] if offsets.size > 1 else ():
            yield mistakes | {Mistake.EXPONENT_OFFSET}, np.exp2(exact + np.float64(offset))
    yield only(Mistake.FROM_1_75), np.exp2(floor + (significand >= 1.75), dtype=np.float64)


def _float_scales(
    x: Array, greatest: Array, theirs: Numbers, is_inverted: bool
) -> Iterator[Candidate]:
    scheme = theirs.scheme
    lowest_code, highest_code = code_limits(scheme)
    span, codes = greatest, np.float32((highest_code - lowest_code) / 2)
    if not scheme.symmetric:
        values = x.astype(np.float32)
        least = np.minimum(reduce_blocks(np.minimum, values, scheme), 0)
        span, codes = np.maximum(reduce_blocks(np.maximum, values, scheme), 0) - least, 2 * codes
    divisors = [(RIGHT, codes)]
    if scheme.is_integer and scheme.symmetric:
        divisors.append((only(Mistake.GREATEST_CODE), np.floor(codes)))
    apply_global = np.divide if is_inverted else np.multiply
    for mistakes, divisor in divisors:
        for arithmetic, scale in (
            (RIGHT, span / divisor),
            (only(Mistake.RECIPROCAL), span * (1 / divisor)),
            (only(Mistake.RECIPROCAL), 1 / (divisor / span)),
            (only(Mistake.INPUT_TYPE), rounded_to(x.dtype, rounded_to(x.dtype, span) / divisor)),
        ):
            yield mistakes | arithmetic, apply_global(scale, theirs.global_scale)


def _bounded(scale: Array, theirs: Numbers, is_measured: Array) -> Iterator[Candidate]:
    """The ways to bring a scale within the range of its type."""
    scheme = theirs.scheme
    if scheme.scale_dtype == E8M0:
        right = np.clip(scale, 2.0**-E8M0_BIAS, 2.0**E8M0_BIAS).astype(np.float32)
        byte = np.nan_to_num(np.log2(scale) + E8M0_BIAS, posinf=0, neginf=0).astype(np.int64)
        yield only(Mistake.WRAPS), quantization.scale_values(byte.astype(np.uint8), scheme)
        underflows = scale < 2.0**-E8M0_BIAS
    else:
        format = scheme.scale_format
        unbounded = rounded_to(format.dtype, scale)
        smallest = math.ldexp(1, 1 - format.bias - format.fraction_bits)
        right = rounded_to(format.dtype, np.clip(scale, smallest, format.max_value))
        yield only(Mistake.UNBOUNDED_SCALE), unbounded
        underflows = unbounded == 0
    yield RIGHT, right

    # A lower limit is seen only where it makes different scales equal.
    limit = theirs.scales[is_measured].min(initial=np.inf)
    if np.unique(scale[is_measured & (right < limit)]).size > 1 and limit <= 2**-6:
        yield only(Mistake.LEAST_SCALE), np.maximum(right, limit)
    for substitute in theirs.scales[is_measured & underflows][:1]:
        if 0 < substitute <= 1:
            yield only(Mistake.LEAST_SCALE), np.where(underflows, substitute, right)


def zero_points(x: Array, theirs: Numbers) -> Iterator[Candidate]:
    """The zero points of an asymmetric scheme, under the scales that the quantizer gave."""
    least = np.minimum(reduce_blocks(np.minimum, x.astype(np.float32), theirs.scheme), 0)
    lowest_code, highest_code = theirs.scheme.code_range
    quotient = least / theirs.scales
    narrow = rounded_to(x.dtype, quotient)
    for mistakes, unrounded in (
        (RIGHT, lowest_code - quotient),
        (only(Mistake.INPUT_TYPE), lowest_code - narrow),
        (only(Mistake.INPUT_TYPE), rounded_to(x.dtype, lowest_code - narrow)),
    ):
        yield mistakes, np.clip(np.rint(unrounded), lowest_code, highest_code)


Rounding = Callable[[Array], Array]

_ROUNDINGS: dict[Mistake, Rounding] = {
    Mistake.TIES_AWAY: lambda x: np.copysign(np.floor(abs(x) + 0.5), x),
    Mistake.TIES_TOWARD_ZERO: lambda x: np.copysign(np.ceil(abs(x) - 0.5), x),
    Mistake.TIES_UP: lambda x: np.floor(x + 0.5),
    Mistake.TRUNCATES: np.trunc,
    Mistake.ROUNDS_DOWN: np.floor,
}


def codes(x: Array, theirs: Numbers, is_inverted: bool, count: int) -> Iterator[Candidate]:
    """The codes that `count` mistakes lead to, under the scales that the quantizer gave."""
    scheme, zero_points = theirs.scheme, theirs.spread(theirs.zero_points)
    roundings: list[tuple[frozenset[Mistake], Rounding]] = [(RIGHT, np.rint)]
    roundings += [(only(name), each) for name, each in _ROUNDINGS.items()]
    for dividing, quotient in _quotients(x, theirs, is_inverted):
        if len(dividing) > count:
            continue
        # A reciprocal that overflows makes NaN of a zero, and then any code may come of it.
        is_undefined = np.isnan(quotient) & ~np.isnan(x.astype(np.float32))
        orders = [(dividing, quotient, zero_points)]
        if zero_points.any():
            shifted = quotient + zero_points
            if Mistake.INPUT_TYPE in dividing:
                shifted = rounded_to(x.dtype, shifted)
            orders.append((dividing | {Mistake.ZERO_POINT_FIRST}, shifted, 0 * zero_points))
        for ordering, unrounded, offset in orders:
            for rounding, round_off in roundings:
                so_far = ordering | rounding
                if len(so_far) > count:
                    continue
                rounded = _on_grid(unrounded.astype(np.float64), round_off, scheme)
                rounded = rounded + offset if scheme.is_integer else rounded
                for limiting, code in _limited(rounded, scheme):
                    if len(so_far | limiting) == count:
                        yield so_far | limiting, np.where(is_undefined, theirs.codes, code)


def _quotients(x: Array, theirs: Numbers, is_inverted: bool) -> Iterator[Candidate]:
    scheme, values = theirs.scheme, x.astype(np.float32)
    scale, factor = theirs.spread(theirs.scales), theirs.global_scale
    step = scale * factor if is_inverted else scale / factor
    yield RIGHT, values / step
    yield only(Mistake.RECIPROCAL), values * (1 / step)
    if scheme.scale_dtype == E8M0:
        is_least = step == 2.0**-E8M0_BIAS
        yield only(Mistake.BYTE_0_AS_NORMAL), values / np.where(is_least, 2 * step, step)
        yield only(Mistake.BYTE_0_UNSCALED), values / np.where(is_least, 1, step)
        return
    if scheme.has_global_scale:
        yield only(Mistake.RECIPROCAL), values * ((1 / factor if is_inverted else factor) / scale)
        yield only(Mistake.RECIPROCAL), values * (1 / (scale * (1 / factor)))
    yield only(Mistake.FLOAT64), values / step.astype(np.float64)
    if x.itemsize < 4:
        yield only(Mistake.INPUT_TYPE), rounded_to(x.dtype, values / step)
        yield only(Mistake.INPUT_TYPE), rounded_to(x.dtype, values / rounded_to(x.dtype, step))

    greatest = theirs.spread(reduce_blocks(np.maximum, np.abs(values), scheme))
    lowest_code, highest_code = code_limits(scheme)
    half_range = np.float32((highest_code - lowest_code) / 2)
    if scheme.scale_dtype == "float32":
        yield only(Mistake.RECIPROCAL), values * (half_range / greatest)
        yield only(Mistake.FLOAT64), values / (greatest.astype(np.float64) / half_range)
    else:
        yield only(Mistake.UNROUNDED_SCALE), values / (greatest / half_range)


def _on_grid(quotient: Array, round_off: Rounding, scheme: Scheme) -> Array:
    """Rounded to the element's precision, as if its range had no end."""
    if scheme.is_integer:
        return round_off(quotient)
    element = FORMATS[scheme.element]
    _, exponent = normalized(np.abs(quotient))
    unit = np.ldexp(1.0, np.maximum(exponent, 1 - element.bias) - element.fraction_bits)
    return np.asarray(round_off(quotient / unit) * unit)


def _limited(rounded: Array, scheme: Scheme) -> Iterator[Candidate]:
    lowest, highest = code_limits(scheme)
    yield RIGHT, np.clip(rounded, lowest, highest)
    if scheme.is_integer:
        yield only(Mistake.UNSATURATED), (rounded - lowest) % 2**scheme.bits + lowest
        yield only(Mistake.NARROW_RANGE), np.clip(rounded, lowest + 1, highest)
    elif FORMATS[scheme.element].has_nan:
        yield only(Mistake.UNSATURATED), rounded_to(FORMATS[scheme.element].dtype, rounded)
