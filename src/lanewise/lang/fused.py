"""The fused multiply-add of IEEE 754 on every target, and the exact errors of sums and products.

Where there is no instruction, it is emulated by rounding to odd (Boldo and Melquiond, 2008). An
inexact sum that is given an odd last bit never looks like a tie, so a later and coarser rounding
gives what a single one would have.
"""

from __future__ import annotations

from lanewise.lang.control import Variable, when
from lanewise.lang.functions import any_lane, clamp, concatenate, isfinite, where
from lanewise.lang.lanes import F32, F64, I64, U32, U64, Lanes, Operand, alike, intrinsic
from lanewise.lang.trace import assign, current, dialect, emit

# Between these, no step of a float64 product and its error overflows or underflows.
_LEAST, _GREATEST = 2.0**-900, 2.0**990
# An addend this many binades from the product decides the result alone, or only breaks a tie.
_FAR = 250


def fma(a: Operand, b: Operand, c: Operand) -> Lanes:
    """`a * b + c`, rounded once. It takes some tens of instructions where it is emulated."""
    operands = alike(a, b, c)
    type, width = operands[0].type, max(x.width for x in operands)
    if type.bits in dialect().fused_bits:
        return intrinsic("fma", *operands)
    step = min(width, max(dialect().vector_bytes // type.size, 1))
    operands = [x.spread(width) for x in operands]
    starts = range(0, width, step)
    return concatenate([_call_emulation([x[at : at + step] for x in operands]) for at in starts])


def multiply_add(a: Operand, b: Operand, c: Operand) -> Lanes:
    """`a * b + c`, fused only where that is quick.

    Its last bit varies by target unless the product is exact. So use it only for such products,
    and for estimates whose error is allowed for.
    """
    a, b, c = alike(a, b, c)
    return fma(a, b, c) if a.type.bits in dialect().fused_bits else a * b + c


def sum_error(a: Lanes, b: Lanes, total: Lanes) -> Lanes:
    """What the rounded `total` lacks of a + b: Knuth's two-sum."""
    from_b = total - a
    return (a - (total - from_b)) + (b - from_b)


def product_error(a: Lanes, b: Lanes, product: Lanes) -> Lanes:
    """What the rounded `product` lacks of a·b. Near overflow and underflow it varies by target."""
    if a.type.bits in dialect().fused_bits:
        return fma(a, b, -product)
    # Dekker's way: the products of half significands are exact.
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Lanes) -> tuple[Lanes, Lanes]:
    scaled = x * (2 ** (12 if x.type == F32 else 27) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _call_emulation(operands: list[Lanes]) -> Lanes:
    """A module has one copy for each type, which keeps its code small and quick to compile."""
    first, module = operands[0], current().module
    callee = f"{first.ir} @fma.{first.width}x{first.type}"
    parameters = [Lanes(first.type, first.width, (f"%{name}",)) for name in "abc"]
    header = f"define internal {callee}({', '.join(x.typed for x in parameters)}) noinline nounwind"
    header += " uwtable" if "-windows" in module.dialect.triple else ""
    if header not in module.definitions:
        with module.function(header):
            emulate = _float32_fma if first.type == F32 else _float64_fma
            emit(f"ret {emulate(*parameters).typed}")
    result = assign(f"call {callee}({', '.join(x.typed for x in operands)})")
    return Lanes(first.type, first.width, (result,))


def _float32_fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    product, addend = a.to(F64) * b.to(F64), c.to(F64)
    total = product + addend
    result, size = Variable(total.to(F32)), abs(total.to(F32))
    # Rounding twice does harm only at a tie, whose place is fixed unless the result is subnormal.
    is_tie = total.view(U64).to(U32) << 3 == 1 << 31
    with when(any_lane(is_tie | (size <= 2.0**-126) & (total != 0)), rare=True):
        result.value = _odd_sum(product, addend).to(F32)
    return result.value


def _float64_fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    high, low = _two_terms(a, b, c)
    result, size = Variable(where(low == 0, high, high + low)), abs(a * b)
    is_small_enough = abs(a) + abs(b) + abs(c) + size < _GREATEST
    with when(any_lane(~(is_small_enough & ((size > _LEAST) | (a == 0) | (b == 0)))), rare=True):
        result.value = _rescaled_fma(a, b, c)
    return result.value


def _two_terms(a: Lanes, b: Lanes, c: Lanes) -> tuple[Lanes, Lanes]:
    """Two floats whose sum rounds as a·b + c does, if nothing overflows or underflows."""
    product = a * b
    total = product + c
    return total, _odd_sum(sum_error(product, c, total), product_error(a, b, product))


def _odd_sum(a: Lanes, b: Lanes) -> Lanes:
    """a + b if a float64 holds it, and otherwise the neighbour whose last bit is 1."""
    total = a + b
    error, bits = sum_error(a, b, total), total.view(U64)
    toward_zero = bits - ((bits ^ error.view(U64)) >> 63)
    return where(abs(error) > 0, (toward_zero | 1).view(F64), total)


def _rescaled_fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """For any float64 at all. It works on the significands, and applies the exponent last."""
    (a_part, a_power), (b_part, b_power), (c_part, c_power) = map(_split, (a, b, c))
    power = a_power + b_power
    gap = c_power - power
    high, low = _two_terms(a_part, b_part, c_part * _two_to(clamp(gap, -_FAR, _FAR)))
    total = high + low

    # The first factor is exact. The second rounds again if the result is subnormal, and what it
    # takes for a tie may have been beyond one.
    power = clamp(power, -1500, 1500)
    first, second = _two_to(power >> 1), _two_to((power + 1) >> 1)
    cut = total - total * first * second / second / first
    is_tie = abs(cut + cut) * first == 2.0**-1074 / second
    was_beyond = cut * sum_error(high, low, total) > 0
    result = where(is_tie & was_beyond, total + cut, total) * first * second

    result = where((gap > _FAR) & (c != 0) | ~isfinite(c), c, result)
    return where(isfinite(a) & isfinite(b) & (a != 0) & (b != 0), result, a * b + c)


def _split(x: Lanes) -> tuple[Lanes, Lanes]:
    """A finite x as a float below 4 times a power of two. The float is 0 or at least 2^-52."""
    power = clamp(((x.view(I64) >> 52) & 0x7FF) - 1023, -1022, 1022)
    return x * _two_to(-power), power


def _two_to(power: Lanes) -> Lanes:
    return ((power + 1023) << 52).view(F64)
