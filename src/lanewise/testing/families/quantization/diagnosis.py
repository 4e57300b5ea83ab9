"""The right answer of `quantize`, and why a result differs from it.

A quantizer shows the result of each of its stages: the global scale, the scales, the zero points
and the codes. So each stage is judged given what the quantizer itself made of the earlier ones. A
fault is then blamed only on its own stage, and two faults do not hide each other's causes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from lanewise.formats import FORMATS
from lanewise.peers.arguments import QuantizeArguments, from_parts, part_names
from lanewise.peers.base import Array
from lanewise.reference import quantization, same_bits
from lanewise.reference.quantization import (
    E8M0_BIAS,
    NVFP4_RANGE,
    code_limits,
    normalized,
    reduce_blocks,
)
from lanewise.schemes import E8M0, RULES, Scheme
from lanewise.testing.definition.expected import (
    Expected,
    Index,
    Mask,
    Outputs,
    bytes_of,
    element,
    show,
    unequal,
)


@dataclass(frozen=True)
class Numbers:
    """All are float32. There is one code for each element, and one scale for each block."""

    scheme: Scheme
    codes: Array
    scales: Array
    zero_points: Array
    global_scale: Array

    @classmethod
    def of(cls, outputs: Outputs, scheme: Scheme, shape: tuple[int, ...]) -> Numbers:
        q = from_parts(outputs, scheme, shape)
        scales = quantization.scale_values(q.scales, scheme)
        zero_points = np.zeros(scales.shape) if q.zero_points is None else q.zero_points
        return cls(
            scheme,
            quantization.decode(quantization.unpack(q.codes, scheme, shape), scheme),
            scales,
            zero_points.astype(np.float32),
            np.asarray(1 if q.global_scale is None else q.global_scale, np.float32),
        )

    def spread(self, per_block: Array) -> Array:
        return quantization.spread(per_block, self.scheme, self.codes.shape)

    def decoded(self) -> Array:
        steps = self.spread(self.scales / self.global_scale)
        return np.asarray((self.codes - self.spread(self.zero_points)) * steps)

    def differences(self, other: Numbers) -> Mask:
        """The elements whose code, scale or zero point differs."""
        blocks = differ(self.scales, other.scales) | differ(self.zero_points, other.zero_points)
        blocks |= differ(self.global_scale, other.global_scale)
        return np.asarray(differ(self.codes, other.codes) | self.spread(blocks))


def differ(left: Array, right: Array) -> Mask:
    """NaN equals NaN, and the two zeros differ."""
    zeros_differ = (left == 0) & (np.signbit(left) != np.signbit(right))
    return np.asarray(unequal(left, right) | zeros_differ)


def by_byte(elements: Mask, scheme: Scheme) -> Mask:
    """A mask of elements as a mask of the stored codes, where two elements may share a byte."""
    if scheme.bits != 4 or elements.size == 0 or elements.ndim == 0:
        return np.resize(elements, scheme.codes_shape(elements.shape))
    return np.asarray(np.logical_or.reduceat(elements, range(0, elements.shape[-1], 2), -1))


# The other ways in which quantizers work out a global scale, a scale, a zero point and a code.
# Each function yields candidates: the mistakes, and the numbers that they would lead to.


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


def _candidate_global_scales(x: Array) -> Iterator[Candidate]:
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


def _candidate_scales(x: Array, theirs: Numbers, is_inverted: bool) -> Iterator[Candidate]:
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


def _candidate_zero_points(x: Array, theirs: Numbers) -> Iterator[Candidate]:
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


def _candidate_codes(
    x: Array, theirs: Numbers, is_inverted: bool, count: int
) -> Iterator[Candidate]:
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


# With more mistakes in one stage, some combination would fit a few wrong values by chance.
_MOST_MISTAKES = 2


class Departure(NamedTuple):
    """One stage's difference from the reference."""

    elements: Mask
    explanations: list[frozenset[Mistake]]
    """Each smallest set of mistakes that reproduces the stage exactly. There may be none."""


@dataclass(frozen=True)
class ExpectedQuantized(Expected):
    call: QuantizeArguments
    is_exact: bool
    """If not, a block of zeros need only decode to zeros, and codes under a NaN scale are free."""
    _departures: dict[bytes, list[Departure]] = field(default_factory=dict)

    def numbers(self, outputs: Outputs) -> Numbers:
        return Numbers.of(outputs, self.call.scheme, self.call.x.shape)

    def magnitudes(self) -> Array:
        """The greatest magnitude of each block."""
        return reduce_blocks(np.maximum, np.abs(self.call.x.astype(np.float32)), self.call.scheme)

    def wrong_elements(self, actual: Outputs) -> Mask:
        ours, theirs = self.numbers(self.arrays), self.numbers(actual)
        wrong = ours.differences(theirs)
        if self.is_exact or self.call.scales is not None:
            return wrong
        wrong = np.where(ours.spread(self.magnitudes() == 0), theirs.decoded() != 0, wrong)
        return wrong & ~ours.spread(np.isnan(ours.scales) & np.isnan(theirs.scales))

    def missed(self, actual: Outputs) -> Mask:
        if bytes_of(actual) == bytes_of(self.arrays):
            return np.zeros(actual[0].shape, bool)
        missed = by_byte(self.wrong_elements(actual), self.call.scheme)
        if self.is_exact:  # The padding of an odd row and the spare bits of a code count too.
            missed = missed | ~same_bits(self.arrays[0], actual[0])
        return missed

    def summary(self, wrong: Mask) -> str:
        unit = "pairs of codes" if self.call.scheme.bits == 4 else "codes"
        return f"{np.count_nonzero(wrong):,} of {wrong.size:,} {unit} differ, or their scales do"

    def contrast(self, actual: Outputs, index: Index) -> tuple[str, str]:
        """The earliest stage that differs at this place."""
        scheme, shape = self.call.scheme, self.call.x.shape
        firsts = range(2 * index[-1], 2 * index[-1] + 2) if scheme.bits == 4 and index else ()
        places = [(*index[:-1], column) for column in firsts if column < shape[-1]] or [index]
        wrong = self.wrong_elements(actual)
        place = next((each for each in places if wrong[each]), places[0])
        block = tuple(np.floor_divide(place, scheme.block_shape(shape)).astype(int).tolist())
        per_block = list(zip(part_names(scheme), self.arrays, actual, strict=False))[1:]
        for name, want, got in reversed(per_block) if scheme.has_global_scale else per_block:
            want, got = (element(part, block if part.ndim else ()) for part in (want, got))
            if not same_bits(want, got):
                label = name.replace("_", " ").removesuffix("s")
                return f"{label} {show(want)}", f"{label} {show(got)}"

        def code(outputs: Outputs) -> str:
            byte = element(outputs[0], index).tobytes()[::-1].hex()
            return f"code {self.numbers(outputs).codes[place]:g} (stored in 0x{byte})"

        return code(self.arrays), code(actual)

    def departures(self, actual: Outputs) -> list[Departure]:
        key = bytes_of(actual)
        if key not in self._departures:
            self._departures[key] = [each for each in self._stages(actual) if each.elements.any()]
        return self._departures[key]

    def _stages(self, actual: Outputs) -> Iterator[Departure]:
        x, scheme = self.call.x, self.call.scheme
        everywhere = np.ones(x.shape, bool)
        layout, theirs = self._likeliest_layout(actual)
        if layout:
            yield Departure(everywhere, [layout])
        if self.call.scales is not None:
            ours = self.numbers(self.arrays)
            yield Departure(theirs.spread(differ(ours.scales, theirs.scales)), [])
            is_nan = np.isnan(x.astype(np.float32))
            yield Departure(is_nan & differ(ours.codes, theirs.codes), [only(Mistake.NAN_CODE)])
            yield from _departures_of_codes(x, theirs, ~is_nan, is_inverted=False)
            return

        magnitudes = self.magnitudes()
        is_finite, is_zero = np.isfinite(magnitudes), magnitudes == 0
        is_inverted = False
        if scheme.has_global_scale and not is_zero.all():
            fits = _fitting(_candidate_global_scales(x), theirs.global_scale, np.ones((), bool))
            is_inverted = only(Mistake.INVERTED_GLOBAL) in fits
            is_degenerate = np.isnan(theirs.global_scale) or theirs.global_scale in (0, 1, np.inf)
            if not fits and not is_finite.all() and is_degenerate:
                yield Departure(everywhere, [only(Mistake.SPOILT_GLOBAL)])
                return
            if fits != [RIGHT]:
                yield Departure(everywhere, fits)

        lacks_nan = theirs.spread(~is_finite & ~np.isnan(theirs.scales))
        yield Departure(lacks_nan, [only(Mistake.NOT_FINITE)])
        yield from _zero_blocks(theirs, is_zero)

        is_measured = is_finite & ~is_zero
        candidates = list(_candidate_scales(x, theirs, is_inverted))
        yield from _per_block(candidates, theirs.scales, is_measured, theirs)
        is_usable = is_measured & np.isfinite(theirs.scales) & (theirs.scales > 0)
        if not scheme.symmetric:
            candidates = list(_candidate_zero_points(x, theirs))
            # Under a scale so large that the whole block decodes to zero, any zero point serves.
            is_kept = reduce_blocks(np.logical_or, theirs.decoded() != 0, scheme)
            is_kept |= theirs.scales == self.numbers(self.arrays).scales
            yield from _per_block(candidates, theirs.zero_points, is_usable & is_kept, theirs)
        elif scheme.measures_zero_points:
            is_off_centre = theirs.zero_points != 2 ** (scheme.bits - 1)
            yield Departure(theirs.spread(is_usable & is_off_centre), [])
        yield from _departures_of_codes(x, theirs, theirs.spread(is_usable), is_inverted)

    def _likeliest_layout(self, actual: Outputs) -> tuple[frozenset[Mistake], Numbers]:
        """The reading of the stored codes that is nearest. The later stages put it to the test."""
        ours = self.numbers(self.arrays)
        readings = [
            (layout, self.numbers((bits, *actual[1:])))
            for layout, bits in layouts(actual[0], self.call.scheme)
        ]
        return min(readings, key=lambda each: np.nansum(np.abs(each[1].codes - ours.codes)))


def _fitting(candidates: Iterable[Candidate], seen: Array, where: Mask) -> list[frozenset[Mistake]]:
    """The smallest sets of mistakes that give exactly what was seen."""
    fits = [names for names, numbers in candidates if not (unequal(numbers, seen) & where).any()]
    fewest = min([*map(len, fits), _MOST_MISTAKES])
    return list(dict.fromkeys(names for names in fits if len(names) == fewest))


def _per_block(
    candidates: list[Candidate], seen: Array, where: Mask, theirs: Numbers
) -> Iterator[Departure]:
    right = next(numbers for names, numbers in candidates if names == RIGHT)
    wrong = unequal(right, seen) & where
    if wrong.any():
        yield Departure(theirs.spread(wrong), _fitting(candidates, seen, where))


def _zero_blocks(theirs: Numbers, is_zero: Mask) -> Iterator[Departure]:
    wrong = theirs.spread(is_zero) & (theirs.decoded() != 0)
    has_number = theirs.spread(np.isfinite(theirs.scales) & np.isfinite(theirs.global_scale))
    is_zero_step = theirs.spread((theirs.scales == 0) | (theirs.global_scale == 0))
    yield Departure(wrong & ~has_number, [only(Mistake.ZERO_BLOCK_SCALE)])
    yield Departure(wrong & has_number & is_zero_step, [only(Mistake.ZERO_BY_ZERO)])
    yield Departure(wrong & has_number & ~is_zero_step, [])


def _departures_of_codes(
    x: Array, theirs: Numbers, where: Mask, is_inverted: bool
) -> Iterator[Departure]:
    scheme = theirs.scheme
    if not scheme.is_integer and FORMATS[scheme.element].specials != "fnuz":
        is_flipped = np.signbit(theirs.codes) != np.signbit(x.astype(np.float32))
        yield Departure(where & (theirs.codes == 0) & is_flipped, [only(Mistake.ZERO_SIGN)])
    ((_, right),) = _candidate_codes(x, theirs, is_inverted, count=0)
    wrong = unequal(right, theirs.codes) & where
    if not wrong.any():
        return
    for count in range(1, _MOST_MISTAKES + 1):
        if fits := _fitting(_candidate_codes(x, theirs, is_inverted, count), theirs.codes, where):
            break
    yield Departure(wrong, fits)


@dataclass(frozen=True)
class Explained(Expected):
    """Any result whose every departure is explained, and one of them by this mistake."""

    right: ExpectedQuantized
    mistake: Mistake

    def missed(self, actual: Outputs) -> Mask:
        departures = self.right.departures(actual)
        is_explained = all(each.explanations for each in departures)
        is_made = any(self.mistake in names for each in departures for names in each.explanations)
        return np.full(actual[0].shape, not (is_explained and is_made))
