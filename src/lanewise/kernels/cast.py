"""Casts: decode to an exact value, round once, encode."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lanewise.formats import FORMATS, Format, Rounding
from lanewise.kernels.access import storage_type
from lanewise.kernels.floats import FLOAT32, FLOAT64, decode, encode, is_nan_code
from lanewise.kernels.rounding import (
    float_format,
    nearest_in_low_bits,
    reround,
    round_for_truncation,
)
from lanewise.lang import (
    F32,
    F64,
    I32,
    I64,
    U8,
    U32,
    Lanes,
    Variable,
    any_lane,
    can_narrow,
    clamp,
    constant,
    dialect,
    interleave,
    isnan,
    maximum,
    minimum,
    narrowed,
    opaque,
    otherwise,
    saturated,
    when,
    where,
)


@dataclass(frozen=True)
class Cast:
    source: Format
    target: Format
    rounding: Rounding = "nearest_even"
    saturate: bool = False
    truncate: bool = False

    @property
    def weight(self) -> int:
        """A plain copy takes no instruction."""
        return 0 if self == Cast(self.source, self.source, self.rounding) else 4

    def __call__(self, x: Lanes) -> Lanes:
        source, target = self.source, self.target
        if source.kind == "complex" and target.kind == "bool":
            return ((x[0::2] != 0) | (x[1::2] != 0)).to(U8)
        if source.parts > target.parts:
            x = x[0::2]
        y = self._convert(x, source.part, target.part)
        return interleave(y, constant(0, y.type, y.width)) if source.parts < target.parts else y

    def _convert(self, x: Lanes, source: Format, target: Format) -> Lanes:
        if source.kind == "bool" and target is FLOAT32 and dialect().shuffles_halves:
            # AVX2 widens bytes as it loads them, but needs many shuffles once it has tested them.
            return minimum(opaque(x.to(I32).to(F32)), 1)
        if source.kind == "bool":
            x, source = minimum(x, 1), FORMATS["uint8"]
        if target.kind == "bool":
            return ((x if source.is_integer else decode(x, source)) != 0).to(U8)
        if source.is_integer and target.is_integer:
            if self.saturate:
                x = clamp(x, max(source.lowest, target.lowest), min(source.highest, target.highest))
            return x.to(storage_type(target))
        if source.is_integer:
            x = _from_integer(x, target, self.rounding)
        elif target.is_integer:
            return to_integer(decode(x, source), target, self.rounding)
        elif source is target and source.has_nan and not self.saturate:
            return x
        elif self.truncate and source.fraction_bits > target.fraction_bits:
            x = decode(_clear_low_bits(x, source, target), source)
        else:
            x = decode(x, source)
        return encode(x, target, self.rounding, self.saturate)


def to_integer(x: Lanes, target: Format, rounding: Rounding) -> Lanes:
    """Floats rounded, then clamped to an integer format. NaN gives 0."""
    stored = storage_type(target)
    if stored.bits < float_format(x).fraction_bits and not dialect().saturates:
        return _clamp_and_round(x, target, rounding)
    x = round_for_truncation(x, rounding)
    if dialect().saturates:
        if stored.bits >= 32:
            return saturated(x, stored)
        return clamp(saturated(x, I32), target.lowest, target.highest).to(stored)
    if target.kind == "uint":
        x = maximum(x, 0)
    if stored.bits < 64 or dialect().converts_int64:
        return _truncate_clamped(x, target)
    # This target has vector conversions only to 32 bits, so they are used when all values fit.
    result = Variable(constant(0, stored, x.width))
    with when(any_lane(~(abs(x) < 2.0**31))):
        result.value = _truncate_clamped(x, target)
    with otherwise():
        result.value = x.to(I32).to(stored)
    return result.value


def _clamp_and_round(x: Lanes, target: Format, rounding: Rounding) -> Lanes:
    """For a format whose bounds the float holds exactly, so that clamping may come first."""
    stored = storage_type(target)
    # Both ways of clamping take NaN to the lower bound, which is right only for unsigned formats.
    if target.kind == "int":
        x = where(isnan(x), 0, x)
    if rounding in ("nearest_even", "toward_zero") and can_narrow(x, stored):
        capped = minimum(target.highest, x)  # In this order, NaN stays NaN.
        return narrowed(capped, stored, to_nearest=rounding == "nearest_even")
    x = minimum(maximum(x, target.lowest), target.highest)
    if rounding == "nearest_even" and x.type == F32:
        return nearest_in_low_bits(x).to(stored)
    through = stored if stored.bits >= 32 else I32
    return round_for_truncation(x, rounding).to(through).to(stored)


def _truncate_clamped(x: Lanes, target: Format) -> Lanes:
    stored = storage_type(target)
    x = maximum(where(isnan(x), 0, x), target.lowest)
    return where(x >= target.highest + 1, target.highest, x.to(stored))


def _from_integer(x: Lanes, target: Format, rounding: Rounding) -> Lanes:
    """A float that `encode` will round to what the exact integer would give."""
    if x.type.bits <= 16:
        return x.to(I32).to(F32)
    # Float32 rounds only integers above 2^24. In a format with so small a range those overflow
    # however they are rounded, so rounding twice does no harm.
    if target.max_value < 2**23 or (target is FLOAT32 and rounding == "nearest_even"):
        return x.to(F32)
    is_direct = target is FLOAT64 and rounding == "nearest_even" and dialect().converts_int64
    if x.type.bits == 32 or is_direct:
        return x.to(F64)
    # Each half is exact in float64. Their sum is rounded, and `error` is exactly what it lost.
    high = (x >> 32).to(I32 if x.type == I64 else U32).to(F64) * 2.0**32
    low = x.to(U32).to(F64)
    nearest = high + low
    error = low - (nearest - high)
    negative, bits = nearest < 0, nearest.view(I64)
    rest = where(negative, -error, error)
    unit = (bits & (FLOAT64.max_code + 1)).view(F64) * math.ldexp(1, -FLOAT64.fraction_bits)
    if target is FLOAT64:
        return reround(bits, rest, unit, negative, rounding).view(F64)
    # Round to odd: truncate, and set the last bit if anything was lost. The second rounding then
    # cannot mistake an inexact value for a tie, or for a value of the narrower format.
    return (reround(bits, rest, unit, negative, "toward_zero") | (rest != 0).to(I64)).view(F64)


def _clear_low_bits(x: Lanes, source: Format, target: Format) -> Lanes:
    bits = x.view(x.type.unsigned)
    cleared = bits & -(1 << (source.fraction_bits - target.fraction_bits))
    if source.specials == "fnuz":
        # The bits of -0 mean NaN in this format, so a value that is cleared to them becomes +0.
        cleared = where(cleared == source.sign_bit, 0, cleared)
    return where(is_nan_code(bits, source), bits, cleared).view(x.type)
