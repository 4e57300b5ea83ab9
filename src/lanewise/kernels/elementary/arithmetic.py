"""What the elementary functions are made of: polynomials, powers of two, and pairs of floats."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from lanewise.kernels.rounding import float_format
from lanewise.lang import (
    Lanes,
    Type,
    Variable,
    abreast,
    any_lane,
    constant,
    dialect,
    fma,
    lookup,
    maximum,
    product_error,
    sum_error,
    when,
    where,
)
from lanewise.lang.lanes import Operand

Step = Callable[[Lanes, Operand, Operand], Lanes]
"""`a * b + c`: `fma` or `unfused` where it decides a result, `multiply_add` where it screens."""


def unfused(a: Lanes, b: Operand, c: Operand) -> Lanes:
    return a * b + c


def polynomial(x: Lanes, coefficients: Sequence[Operand], step: Step = unfused) -> Lanes:
    """By Horner's rule. The constant term comes first."""
    total = constant(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = abreast(step(x, total, coefficient))
    return total


def float_bits(value: float, type: Type) -> int:
    """The bits of a constant that is 0 or a normal number."""
    return int.from_bytes(struct.pack(">f" if type.bits == 32 else ">d", value))


def entry(values: Sequence[float], index: Lanes) -> Lanes:
    """`lookup` in a table of floats of the index's size."""
    type = Type("float", index.type.bits)
    return lookup([float_bits(value, type) for value in values], index).view(type)


def unless(is_rare: Lanes, usual: Lanes, general: Callable[[], Lanes]) -> Lanes:
    """`usual`, or `general()` if the one lane `is_rare` is set, so that few vectors pay for it.

    The two must agree in the ordinary lanes, or a result would depend on its neighbours.
    """
    result = Variable(usual)
    with when(is_rare, rare=True):
        result.value = general()
    return result.value


def is_outside(x: Lanes, low: float, high: float) -> Lanes:
    """Where low ≤ x < high is false, for bounds from +0 up. It takes one comparison of the bits."""
    bits, least, limit = (constant(each, x.type).view(x.type.unsigned) for each in (x, low, high))
    return bits - least >= limit - least


def any_outside(x: Lanes, low: float, high: float) -> Lanes:
    """`any_lane` of `is_outside`. Comparisons are dear, so a tile's vectors are merged first."""
    bits, least, limit = (constant(each, x.type).view(x.type.unsigned) for each in (x, low, high))
    # Narrower vectors have no maximum of 64-bit integers.
    if x.type.bits == 64 and dialect().vector_bytes < 64:
        return any_lane(is_outside(x, low, high))
    return any_lane(one_vector(bits - least, maximum) >= limit - least)


def one_vector(x: Lanes, merge: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
    """A tile's vectors, merged lane by lane."""
    while x.width > max(dialect().vector_bytes // x.type.size, 1):
        x = merge(x[: x.width // 2], x[x.width // 2 :])
    return x


def precision(x: Lanes) -> int:
    """How many bits the significand has: 24 or 53."""
    return float_format(x).fraction_bits + 1


def nearest_integer(x: Lanes, offset: int = 0) -> tuple[Lanes, Lanes]:
    """The integer k nearest to a small x: as a float, and as low bits that hold k + `offset`."""
    # A sum of this size has no fraction, so the addition does the rounding.
    shifter = 1.5 * 2 ** float_format(x).fraction_bits + offset
    shifted = x + shifter
    return shifted - shifter, shifted.view(x.type.unsigned)


def power_of_two(field: Lanes) -> Lanes:
    """The float whose exponent field is the low bits of an integer, and whose fraction is 0."""
    type = Type("float", field.type.bits)
    return (field << float_format(constant(0, type)).fraction_bits).view(type)


def shortened(x: Lanes, bits: int | None = None) -> Lanes:
    """The leading bits of x. By default half are kept, so that a product of two such is exact."""
    dropped = precision(x) - (bits or precision(x) // 2)
    return (x.view(x.type.signed) & -(1 << dropped)).view(x.type)


def split_constant(value: Fraction, *lengths: int) -> list[float]:
    """Floats that add up to `value`: one of each length in bits, and then what is left."""
    parts = []
    for bits in lengths:
        unit = Fraction(2) ** (math.frexp(value)[1] - bits)
        parts.append(round(value / unit) * unit)
        value -= parts[-1]
    return [float(part) for part in (*parts, value)]


@dataclass(frozen=True)
class Pair:
    """A number held as the sum of two floats, which has up to twice the precision of one.

    The high part is exact. The low part is smaller, so its roundings matter that much less.
    """

    high: Lanes
    low: Lanes

    @staticmethod
    def of(x: Lanes) -> Pair:
        # Adding -0 changes no float, so LLVM leaves those additions out.
        return Pair(x, constant(-0.0, x.type))

    @staticmethod
    def nearest(value: Fraction, like: Lanes) -> Pair:
        high, low = split_constant(value, precision(like))
        return Pair(constant(high, like.type), constant(low, like.type))

    @staticmethod
    def where(mask: Lanes, chosen: Pair, other: Pair) -> Pair:
        return Pair(where(mask, chosen.high, other.high), where(mask, chosen.low, other.low))

    def rounded(self) -> Lanes:
        return self.high + self.low

    def normalised(self) -> Pair:
        """The same number, with a low part below the last place of the high one."""
        return ordered_sum(self.high, self.low)

    def scaled(self, factor: Operand) -> Pair:
        """The product with a factor that leaves the high part exact, as a power of two does."""
        return Pair(self.high * factor, self.low * factor)

    def added_to(self, leading: Lanes) -> Pair:
        """The sum with a float that is 0, or no smaller than the high part."""
        total = ordered_sum(leading, self.high)
        return Pair(total.high, total.low + self.low)

    def plus(self, other: Pair) -> Pair:
        total = exact_sum(self.high, other.high)
        return Pair(total.high, total.low + (self.low + other.low))

    def times(self, other: Pair) -> Pair:
        """Both must be normalised."""
        product = exact_product(self.high, other.high)
        return Pair(product.high, product.low + (self.high * other.low + self.low * other.high))

    def times_float(self, x: Lanes) -> Pair:
        high = self.high * x
        return Pair(high, fma(self.low, x, fma(self.high, x, -high)))

    def over(self, divisor: Pair) -> Pair:
        """A step of long division gives the high part. Its remainder gives the low one."""
        inverse = 1 / divisor.rounded()
        high = self.rounded() * inverse
        remainder = fma(-high, divisor.low, fma(-high, divisor.high, self.high) + self.low)
        return Pair(high, remainder * inverse)


def ordered_sum(larger: Lanes, smaller: Lanes) -> Pair:
    """Dekker's fast two-sum. It is exact if the first is 0 or has at least the other's exponent."""
    total = larger + smaller
    return Pair(total, (larger - total) + smaller)


def exact_sum(a: Lanes, b: Lanes) -> Pair:
    total = a + b
    return Pair(total, sum_error(a, b, total))


def exact_product(a: Lanes, b: Lanes) -> Pair:
    """It must not come near overflow, nor underflow unless it is then negligible."""
    product = a * b
    return Pair(product, product_error(a, b, product))


def product_plus(a: Lanes, b: Operand, c: Operand) -> Pair:
    """a·b + c, for a c that is 0 or larger than the product."""
    high = fma(a, b, c)
    return Pair(high, fma(a, b, c - high))
