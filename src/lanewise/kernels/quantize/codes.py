"""From values to codes and back, given their block's scale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from lanewise.formats import FORMATS, Format
from lanewise.kernels.access import storage_type
from lanewise.kernels.cast import Cast
from lanewise.kernels.floats import FLOAT32, decode, encode
from lanewise.kernels.quantize.scales import E8M0_NAN, nan_code
from lanewise.kernels.rounding import nearest_in_low_bits
from lanewise.kernels.schedules.block.kernel import Coder
from lanewise.lang import (
    F32,
    I8,
    I32,
    U32,
    Lanes,
    constant,
    copysign,
    dialect,
    isnan,
    maximum,
    minimum,
    where,
)
from lanewise.lang.lanes import Operand
from lanewise.lang.pairs import has_pair_instruction
from lanewise.schemes import E8M0, Scheme

_FRACTION_BITS = FLOAT32.fraction_bits
_EXPONENT_MASK = FLOAT32.max_code + 1


class FloatFactors(NamedTuple):
    scaling: Lanes
    limit: Operand
    """The float32 bits of the magnitude at which codes saturate."""
    sign_bit: Operand


class IntegerFactors(NamedTuple):
    scaling: Lanes
    low: Operand
    """The least quotient that does not saturate."""
    high: Operand
    zero_point: Operand


class DecodingFactors(NamedTuple):
    step: Lanes
    zero_point: Operand


@dataclass(frozen=True)
class SchemeCoder(Coder):
    """A block has a scale and perhaps a zero point. All blocks may share a global scale."""

    scheme: Scheme
    wide: Format
    """The format of the values."""
    scale: Format
    has_zero_points: bool = False
    global_scale: Format | None = None

    def step(self, scales: Lanes, shared: tuple[Lanes, ...]) -> Lanes:
        if self.scheme.scale_dtype == E8M0:
            return _power_of_two(scales.to(I32), is_nan=scales == E8M0_NAN)
        step = decode(scales, self.scale).to(F32)
        if self.global_scale is None:
            return step
        return step / decode(shared[0], self.global_scale).to(F32)

    def _zero_point(self, per_block: tuple[Lanes, ...]) -> Operand:
        return per_block[1].to(I32) if self.has_zero_points else 0


@dataclass(frozen=True)
class Encoder(SchemeCoder):
    measured: bool = False
    """Whether the scales come from these values. A NaN scale then gives its block zero codes.

    No quotient in any other block is NaN, so none is tested for it.
    """

    @property
    def result(self) -> Format:
        return self.scheme.code_format

    @property
    def packs(self) -> bool:
        return self.scheme.bits == 4

    def factors(self, per_block: tuple[Lanes, ...], shared: tuple[Lanes, ...]) -> tuple[Any, ...]:
        scheme, scales = self.scheme, per_block[0]
        if scheme.scale_dtype == E8M0:
            # The reciprocal of a power of two is exact, so the product is the rounded quotient.
            scaling = _power_of_two(254 - scales.to(I32), is_nan=scales == E8M0_NAN)
        else:
            scaling = self.step(scales, shared)

        def unless_invalid(number: Operand, type: Any) -> Operand:
            return where(scaling > 0, constant(number, type), 0) if self.measured else number

        if not scheme.is_integer:
            element = FORMATS[scheme.element]
            limit = as_float32_bits(element.max_code, element)
            sign_bit = element.sign_bit
            return FloatFactors(scaling, unless_invalid(limit, I32), unless_invalid(sign_bit, I32))
        zero_point = self._zero_point(per_block)
        low, high = (unless_invalid(end - _as_float(zero_point), F32) for end in scheme.code_range)
        return IntegerFactors(scaling, low, high, zero_point)

    def convert(self, source: Lanes, factors: Any) -> Lanes:
        values = decode(source, self.wide).to(F32)
        is_reciprocal = self.scheme.scale_dtype == E8M0
        quotient = values * factors.scaling if is_reciprocal else values / factors.scaling
        if self.scheme.is_integer:
            codes = self._integer_codes(quotient, factors)
        else:
            codes = self._float_codes(quotient, factors)
        return codes.to(storage_type(self.result))

    def _integer_codes(self, quotient: Lanes, factors: IntegerFactors) -> Lanes:
        """The low bits hold the code."""
        if not self.measured:
            quotient = where(isnan(quotient), 0, quotient)
        # In this order the bounds win over NaN. They are both 0 in a block that is not finite.
        within = minimum(maximum(quotient, factors.low), factors.high)
        return nearest_in_low_bits(within) + factors.zero_point

    def _float_codes(self, quotient: Lanes, factors: FloatFactors) -> Lanes:
        """The low byte holds the code.

        One addition does the rounding. Its other term is a float whose last place is that of
        the element at this magnitude, and whose low bits count the codes of the lower exponents.
        """
        element, bits = FORMATS[self.scheme.element], quotient.view(I32)
        if self.measured and has_pair_instruction("nearest_even", element):
            return encode(where(factors.scaling > 0, quotient, 0), element, saturate=True)
        shift = _FRACTION_BITS - element.fraction_bits
        least_normal = as_float32_bits(1 << element.fraction_bits, element)
        magnitude = minimum(bits & (FLOAT32.sign_bit - 1), factors.limit)
        exponent = maximum(magnitude & _EXPONENT_MASK, least_normal)
        offset = (shift << _FRACTION_BITS) - (least_normal >> shift)
        shifter = exponent + (exponent >> shift) + offset
        code = (magnitude.view(F32) + shifter.view(F32)).view(I32)
        sign = (bits.view(U32) >> (32 - self.scheme.bits)).view(I32) & factors.sign_bit
        if element.specials == "fnuz":
            sign = where((code & 0xFF) == 0, 0, sign)
        code |= sign
        return code if self.measured else where(isnan(quotient), nan_code(element), code)


@dataclass(frozen=True)
class Decoder(SchemeCoder):
    @property
    def result(self) -> Format:
        return self.wide

    @property
    def unpacks(self) -> bool:
        return self.scheme.bits == 4

    def factors(self, per_block: tuple[Lanes, ...], shared: tuple[Lanes, ...]) -> DecodingFactors:
        return DecodingFactors(self.step(per_block[0], shared), self._zero_point(per_block))

    def convert(self, source: Lanes, factors: DecodingFactors) -> Lanes:
        scheme = self.scheme
        if scheme.element == "int4":
            source = (source.view(I8) ^ 8) - 8
        if scheme.is_integer:
            units = (source.to(I32) - factors.zero_point).to(F32)
        else:
            units = _element_values(source, FORMATS[scheme.element])
        truncates = self.wide.is_integer or self._fits_bfloat16
        rounding: Any = "toward_zero" if truncates else "nearest_even"
        return Cast(FLOAT32, self.wide, rounding)(units * factors.step)

    @property
    def _fits_bfloat16(self) -> bool:
        """Whether the result is a bfloat16 that needs no rounding, which is most of a cast's cost.

        A 4- or 6-bit float is a multiple of 2^-4, so even with the least scale, 2^-127, its last
        bit is above bfloat16's 2^-133.
        """
        is_narrow_mx = self.scheme.scale_dtype == E8M0 and self.scheme.bits < 8
        return is_narrow_mx and self.wide is FORMATS["bfloat16"]


def _element_values(codes: Lanes, element: Format) -> Lanes:
    """Where float16 is not at hand, `decode` multiplies subnormals, which many processors trap on.

    A 4- or 6-bit code is often subnormal, so its value is then put together without them.
    """
    if dialect().converts_half or element.has_nan:
        return decode(codes, element)
    bits = codes.to(I32)
    magnitude, shift = bits & (element.sign_bit - 1), _FRACTION_BITS - element.fraction_bits
    normal = ((magnitude << shift) + as_float32_bits(0, element)).view(F32)
    subnormal = magnitude.to(F32) * 2.0 ** (1 - element.bias - element.fraction_bits)
    unsigned = where(magnitude < (1 << element.fraction_bits), subnormal, normal)
    return copysign(unsigned, (bits << (32 - element.sign_bit.bit_length())).view(F32))


def _power_of_two(biased: Lanes, is_nan: Lanes) -> Lanes:
    """2^(biased - 127). The least of them, 2^-127, is subnormal."""
    bits = maximum(biased << _FRACTION_BITS, 1 << (_FRACTION_BITS - 1))
    return where(is_nan, nan_code(FLOAT32), bits).view(F32)


def as_float32_bits(code: int, format: Format) -> int:
    """The bits that a normal value of a smaller format has as a float32."""
    rebias = (FLOAT32.bias - format.bias) << _FRACTION_BITS
    return (code << (_FRACTION_BITS - format.fraction_bits)) + rebias


def _as_float(integer: Operand) -> Operand:
    return integer.to(F32) if isinstance(integer, Lanes) else integer
