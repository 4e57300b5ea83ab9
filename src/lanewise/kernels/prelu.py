"""PReLU."""

from __future__ import annotations

from dataclasses import dataclass

from lanewise.formats import Format
from lanewise.kernels.cast import Cast
from lanewise.kernels.floats import decode, encode
from lanewise.lang import Lanes, clamp, signbit, where
from lanewise.lang.pairs import has_pair_instruction, in_pairs


def prelu(x: Lanes, slope: Lanes) -> Lanes:
    """The sign bit picks the branch, so -0.0 is scaled too."""
    return where(signbit(x), x * slope, x)


@dataclass(frozen=True)
class PRelu:
    format: Format
    slope_format: Format

    def __call__(self, x: Lanes, slope: Lanes, *bounds: Lanes) -> Lanes:
        """`bounds` are the bits of a low and a high value, or absent."""
        format = self.format
        slope = Cast(self.slope_format, format)(slope)
        if has_pair_instruction("multiply", format):
            y = where(signbit(x), in_pairs("multiply", format, x, slope), x)
        else:
            # Float32 holds the product of two 16-bit floats well enough to round it only once.
            y = encode(prelu(decode(x, format), decode(slope, format)), format)
        if not bounds:
            return y
        low, high = (decode(bits.to(x.type.unsigned).view(x.type), format) for bits in bounds)
        return encode(clamp(decode(y, format), low, high), format)
