"""Any float format to and from float32 or float64, driven by the format's record."""

from __future__ import annotations

import math

from lanewise.formats import FORMATS, Format, Rounding
from lanewise.kernels.access import storage_type
from lanewise.kernels.rounding import float_format, reround, rounds_outward
from lanewise.lang import (
    F16,
    F32,
    F64,
    I32,
    U8,
    U16,
    U32,
    U64,
    Lanes,
    all_ones,
    clamp,
    constant,
    dialect,
    isfinite,
    isnan,
    maximum,
    minimum,
    signbit,
    where,
)
from lanewise.lang.pairs import decode_pairs, encode_pairs, has_pair_instruction

FLOAT16, FLOAT32, FLOAT64 = (FORMATS[f"float{bits}"] for bits in (16, 32, 64))


def decode(stored: Lanes, format: Format) -> Lanes:
    """The exact values of stored floats. Float64 stays as it is, and all others become float32."""
    if stored.type.kind == "float":
        return stored
    if format.exponent_bits == FLOAT32.exponent_bits:
        return (stored.to(U32) << (FLOAT32.fraction_bits - format.fraction_bits)).view(F32)
    if has_pair_instruction("decode", format):
        return decode_pairs(stored, format)
    through_half = dialect().converts_half and (format.exponent_bits < 5 or format.has_infinity)
    carrier, type = (FLOAT16, F16) if through_half else (FLOAT32, F32)
    code = stored.to(type.signed)
    shift = carrier.fraction_bits - format.fraction_bits
    if format.exponent_bits == carrier.exponent_bits:
        return (code << shift).view(type).to(F32)
    # Once the sign, exponent and fraction are shifted to their places in the wider format, only
    # the exponent's bias is wrong. Multiplying by a power of two corrects that exactly.
    magnitude = code & (format.sign_bit - 1)
    bits = (magnitude << shift) | ((code & format.sign_bit) * (carrier.sign_bit // format.sign_bit))
    if format.specials == "fnuz":
        bits |= all_ones(code == format.sign_bit, code.type)
    elif format.has_nan:
        bits |= all_ones(magnitude > format.max_code, code.type) & (carrier.max_code + 1)
    return bits.view(type).to(F32) * math.ldexp(1, carrier.bias - format.bias)


def encode(
    x: Lanes, format: Format, rounding: Rounding = "nearest_even", saturate: bool = False
) -> Lanes:
    """Float32 or float64 values rounded once to `format`, as it stores them."""
    if format is FLOAT64:
        x = x.to(F64)
    if x.type == F64 and format.size < 4 and rounding == "nearest_even":
        x = _narrow_for_second_rounding(x, format)
    is_native = x.type == F32 and has_pair_instruction(rounding, format)
    if is_native and format.size == 1:
        return encode_pairs(x, format, rounding) + (0 if saturate else _overflows(x, format))
    if saturate:
        x = clamp(x, -format.max_value, format.max_value)
    if is_native:
        return encode_pairs(x, format, rounding)
    if format is float_format(x):
        return x
    if rounding == "nearest_even" and format is FLOAT32:
        return x.to(F32)
    if rounding == "nearest_even" and format is FLOAT16 and dialect().converts_half:
        return x.to(F16).view(U16)
    same_range = format.exponent_bits == float_format(x).exponent_bits
    code = _drop_bits(x, format, rounding) if same_range else _refit(x, format, rounding)
    stored = storage_type(format)
    return code.to(stored.unsigned).view(stored)


def is_nan_code(stored: Lanes, format: Format) -> Lanes:
    """Where stored bits, as unsigned integers, are a NaN of `format`."""
    if format.specials == "fnuz":
        return stored == format.sign_bit
    return (stored & (format.sign_bit - 1)) > format.max_code + format.has_infinity


def _overflows(x: Lanes, format: Format) -> Lanes | int:
    """1 where `x` rounds to the code after the greatest finite one, which is infinity or NaN."""
    if not format.has_nan:
        return 0
    last_place = math.ldexp(1, math.frexp(format.max_value)[1] - 1 - format.fraction_bits)
    tie = format.max_value + last_place / 2
    return (abs(x) >= tie if format.max_code % 2 else abs(x) > tie).to(U8)


def _narrow_for_second_rounding(x: Lanes, format: Format) -> Lanes:
    """A float32 whose nearest value in `format` is that of the float64 `x`.

    It keeps two more fraction bits than the format has. The last is a sticky bit, which is set
    if any lower bit was, so that rounding twice gives the same result as rounding once.
    """
    lost = (1 << (FLOAT64.fraction_bits - format.fraction_bits - 2)) - 1
    bits = x.view(U64)
    return ((bits | ((bits & lost) + lost)) & ~lost).view(F64).to(F32)


def _drop_bits(x: Lanes, format: Format, rounding: Rounding) -> Lanes:
    """Rounds to a format that has float32's exponents, by adding an increment and shifting.

    If the fraction overflows, its carry raises the exponent, up to infinity if need be.
    """
    shift = FLOAT32.fraction_bits - format.fraction_bits
    bits, half = x.view(I32), 1 << (shift - 1)
    if rounding == "nearest_even":
        bits += ((bits >> shift) & 1) + (half - 1)
    elif rounding == "nearest_away":
        bits += half
    else:
        bits += all_ones(rounds_outward(signbit(x), rounding), I32) & (2 * half - 1)
    return (bits | all_ones(isnan(x), I32)) >> shift


def _refit(x: Lanes, format: Format, rounding: Rounding) -> Lanes:
    """Rounds to a format whose exponent range is smaller than that of `x`.

    Adding a large enough power of two makes the processor round away the unwanted low bits. The
    same addition serves results that are normal and those that are subnormal.
    """
    carrier, integer = float_format(x), x.type.signed
    shift = carrier.fraction_bits - format.fraction_bits
    rebias = (carrier.bias - format.bias) << carrier.fraction_bits
    least_normal = rebias + (1 << carrier.fraction_bits)
    # The code after the greatest finite one is infinity, or NaN where there is no infinity.
    overflow = format.max_code + format.has_nan
    magnitude = minimum(abs(x).view(integer), (overflow << shift) + rebias)
    exponent = maximum(magnitude & (carrier.max_code + 1), least_normal)
    # The last bit of this power of two is worth as much as the last bit of the result.
    shifter = exponent + (shift << carrier.fraction_bits)
    shifted = magnitude.view(x.type) + shifter.view(x.type)
    code = shifted.view(integer) - shifter + ((exponent - least_normal) >> shift)

    negative = signbit(x)
    rest = magnitude.view(x.type) - (shifted - shifter.view(x.type))
    unit = exponent.view(x.type) * math.ldexp(1, -format.fraction_bits)
    code = reround(code, rest, unit, negative, rounding)
    if not rounding.startswith("nearest"):
        inward = ~rounds_outward(negative, rounding) & isfinite(x)
        code = where(inward, minimum(code, format.max_code), code)

    if format.specials == "ieee":
        code |= all_ones(isnan(x), integer) & (1 << (format.fraction_bits - 1))
    elif format.specials == "fnuz":
        negative &= code != 0
    elif format.specials == "finite":
        negative &= ~isnan(x)
    return code | (all_ones(negative, integer) & constant(format.sign_bit, integer))
