"""From a block's values to its scale, and from a whole array's to NVFP4's global scale.

Extremes are found on the bits of the values, as integers. That needs no conversion, so 16-bit
floats fill twice as many lanes, and an infinity or a NaN comes out above every finite value.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from lanewise.formats import FORMATS, Format
from lanewise.kernels.access import storage_type
from lanewise.kernels.floats import FLOAT32, FLOAT64, decode, encode
from lanewise.kernels.reducer import Counts, Elements, Reducer, State
from lanewise.kernels.rounding import round_for_truncation
from lanewise.lang import (
    F32,
    I32,
    U8,
    Lanes,
    Type,
    clamp,
    constant,
    isfinite,
    maximum,
    minimum,
    where,
)
from lanewise.schemes import E8M0, Scheme

E8M0_NAN = 255
# The greatest e4m3fn scale times the greatest e2m1 element.
_NVFP4_RANGE = 448.0 * 6.0


class Magnitude(NamedTuple):
    bits: Lanes


class Ends(NamedTuple):
    """The bits of the ends of a range that holds 0."""

    greatest: Lanes
    least: Lanes


@dataclass(frozen=True)
class BitReducer(Reducer[State]):
    """Its state is made of the bits of elements, as unsigned integers."""

    source: Format

    @property
    def format(self) -> Format:
        """The format whose bits are compared. Float64 is first cast to float32."""
        return FLOAT32 if self.source is FLOAT64 else self.source

    @property
    def type(self) -> Type:
        return storage_type(self.format).unsigned

    @property
    def lane_size(self) -> int:
        return self.format.size

    @property
    def idempotent(self) -> bool:
        return True

    @property
    def packed_formats(self) -> tuple[Format, ...]:
        return (FORMATS[repr(self.type)],)

    def bits_of(self, elements: Elements) -> Lanes:
        stored = elements.stored
        return (stored.to(F32) if self.source is FLOAT64 else stored).view(self.type)

    def value_of(self, bits: Lanes) -> Lanes:
        return decode(bits.view(storage_type(self.format)), self.format)


@dataclass(frozen=True)
class FiniteMagnitude(BitReducer[Magnitude]):
    """The greatest finite magnitude, as float32. It is 0 where nothing is finite."""

    @property
    def results(self) -> tuple[Format, ...]:
        return (FLOAT32,)

    @property
    def _offset(self) -> int:
        """Added to a magnitude, this carries into the sign just when the value is not finite."""
        return 1 << self.format.fraction_bits

    def identity(self) -> Magnitude:
        return Magnitude(constant(self._offset, self.type))

    def lift(self, elements: Elements) -> Magnitude:
        return Magnitude((self.bits_of(elements) & (self.format.sign_bit - 1)) + self._offset)

    def merge(self, earlier: Magnitude, later: Magnitude) -> Magnitude:
        return Magnitude(_signed_maximum(earlier.bits, later.bits))

    def finish(self, state: Magnitude, counts: Counts) -> tuple[Lanes, ...]:
        return (self.value_of(self.merge(state, self.identity()).bits - self._offset),)


@dataclass(frozen=True)
class GlobalScale(FiniteMagnitude):
    """The factor that brings an array's greatest block scale to the top of e4m3fn's range."""

    def finish(self, state: Magnitude, counts: Counts) -> tuple[Lanes, ...]:
        (greatest,) = super().finish(state, counts)
        return (where(greatest == 0, 1, minimum(_NVFP4_RANGE / greatest, FLOAT32.max_value)),)


@dataclass(frozen=True)
class BlockMeasure(BitReducer[State]):
    """Gives a block's scale, and then its zero point if the scheme measures one."""

    scheme: Scheme

    @property
    def results(self) -> tuple[Format, ...]:
        scheme = self.scheme
        zero_points = (scheme.zero_point_format,) if scheme.measures_zero_points else ()
        return (scheme.scale_format, *zero_points)

    def finish(self, state: State, counts: Counts) -> tuple[Lanes, ...]:
        return self.conclude(state, ())

    def conclude(self, state: State, shared: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
        """The results. `shared` holds the global scale, if the scheme has one."""
        raise NotImplementedError

    def rounded_scale(self, scale: Lanes) -> Lanes:
        """A float32 as the nearest positive finite scale."""
        format = self.scheme.scale_format
        least = math.ldexp(1, 1 - format.bias - format.fraction_bits)
        return encode(clamp(scale, least, format.max_value), format)

    def _stored_scale(self, scale: Lanes, is_zero: Lanes, is_finite: Lanes) -> Lanes:
        format, stored = self.scheme.scale_format, self.rounded_scale(where(is_zero, 1, scale))
        bits = where(is_finite, stored.view(stored.type.unsigned), nan_code(format))
        return bits.view(stored.type)

    def _stored_zero_point(self, zero_point: Lanes | int, is_finite: Lanes) -> Lanes:
        kept = where(is_finite, constant(zero_point, I32), 0)
        return kept.to(storage_type(self.scheme.zero_point_format))


@dataclass(frozen=True)
class SymmetricMeasure(BlockMeasure[Magnitude]):
    def identity(self) -> Magnitude:
        return Magnitude(constant(0, self.type))

    def lift(self, elements: Elements) -> Magnitude:
        return Magnitude(self.bits_of(elements) & (self.format.sign_bit - 1))

    def merge(self, earlier: Magnitude, later: Magnitude) -> Magnitude:
        return Magnitude(maximum(earlier.bits, later.bits))

    def conclude(self, state: Magnitude, shared: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
        scheme, greatest = self.scheme, self.value_of(state.bits)
        is_finite = isfinite(greatest)
        if scheme.scale_dtype == E8M0:
            return (where(is_finite, _power_of_two(greatest, scheme), E8M0_NAN).to(U8),)
        if scheme.is_integer:
            least_code, greatest_code = scheme.code_range
            scale = greatest / ((greatest_code - least_code) / 2)
        else:
            scale = greatest / FORMATS[scheme.element].max_value
        for global_scale in shared:
            scale = global_scale * scale
            is_finite &= (global_scale > 0) & isfinite(global_scale)
        stored = self._stored_scale(scale, greatest == 0, is_finite)
        if not scheme.measures_zero_points:
            return (stored,)
        return stored, self._stored_zero_point(1 << (scheme.bits - 1), is_finite)


@dataclass(frozen=True)
class AsymmetricMeasure(BlockMeasure[Ends]):
    """Read as signed, the greatest bits are the greatest value's; as unsigned, the least's."""

    @property
    def state_size(self) -> int:
        return 2 * self.lane_size

    @property
    def packed_formats(self) -> tuple[Format, ...]:
        return 2 * super().packed_formats

    def identity(self) -> Ends:
        return Ends(constant(0, self.type), constant(self.format.sign_bit, self.type))

    def lift(self, elements: Elements) -> Ends:
        bits = self.bits_of(elements)
        return Ends(bits, bits)

    def merge(self, earlier: Ends, later: Ends) -> Ends:
        greatest = _signed_maximum(earlier.greatest, later.greatest)
        return Ends(greatest, maximum(earlier.least, later.least))

    def conclude(self, state: Ends, shared: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
        greatest, least = map(self.value_of, self.merge(state, self.identity()))
        return self.fit(greatest, least)

    def fit(self, greatest: Lanes, least: Lanes, overhang: float = 0) -> tuple[Lanes, Lanes]:
        """The scale and zero point of a range `overhang` steps longer than the codes reach."""
        least_code, greatest_code = self.scheme.code_range
        is_finite, spread = isfinite(greatest) & isfinite(least), greatest - least
        steps = greatest_code - least_code + overhang
        stored = self._stored_scale(spread / steps, spread == 0, is_finite)
        exact = (least_code - overhang / 2) - least / decode(stored, self.scheme.scale_format)
        within = clamp(where(is_finite, exact, 0), least_code, greatest_code)
        zero_point = round_for_truncation(within, "nearest_even").to(I32)
        return stored, self._stored_zero_point(zero_point, is_finite)


def measure_of(source: Format, scheme: Scheme) -> BlockMeasure[Any]:
    return (SymmetricMeasure if scheme.symmetric else AsymmetricMeasure)(source, scheme)


def nan_code(format: Format) -> int:
    """The bits of a format's positive quiet NaN, or 0 if it has none."""
    if format.specials == "ieee":
        return (format.max_code + 1) | (1 << (format.fraction_bits - 1))
    return {"fn": format.max_code + 1, "fnuz": format.sign_bit, "finite": 0}[format.specials]


def _signed_maximum(a: Lanes, b: Lanes) -> Lanes:
    return maximum(a.view(a.type.signed), b.view(b.type.signed)).view(a.type)


def _power_of_two(greatest: Lanes, scheme: Scheme) -> Lanes:
    """The e8m0 byte for a finite magnitude.

    Each rule rounds the exponent up once the significand passes a threshold. Adding what that
    threshold lacks of 2 makes the fraction carry into the exponent just then.
    """
    element, one = FORMATS[scheme.element], 1 << FLOAT32.fraction_bits
    half_significand, exponent_above = math.frexp(element.max_value)
    carry = {
        "floor": 0,
        "ceil": one - 1,
        "even": one >> (element.fraction_bits + 1),
        "rceil": int(2 * one * (1 - half_significand)) - 1,
    }[str(scheme.rule)]
    exponent = (greatest.view(I32) + carry) >> FLOAT32.fraction_bits
    return maximum(exponent - (exponent_above - 1), 0)
