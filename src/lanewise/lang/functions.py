"""Functions of lanes, beyond Python's operators."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce

from lanewise.lang.lanes import (
    MASK,
    U64,
    Lanes,
    Operand,
    Type,
    alike,
    constant,
    each,
    intrinsic,
    lane_numbers,
)
from lanewise.lang.trace import assign, dialect


def where(mask: Lanes, chosen: Operand, other: Operand) -> Lanes:
    pair = alike(chosen, other)
    template = "select {t0} {0}, {t1} {1}, {t2} {2}"
    return each(template, pair[0].type, constant(mask, MASK), *pair)


def maximum(a: Operand, b: Operand) -> Lanes:
    """`a` where `a > b`, and otherwise `b`. So the result is `b` for a tie, or if either is NaN."""
    a, b = alike(a, b)
    if a.type.kind == "float":
        a = _quiet_against(a, b)
        return where(a > b, a, b)
    return intrinsic("smax" if a.type.kind == "int" else "umax", a, b)


def minimum(a: Operand, b: Operand) -> Lanes:
    """`a` where `a < b`, else `b`."""
    a, b = alike(a, b)
    if a.type.kind == "float":
        a = _quiet_against(a, b)
        return where(a < b, a, b)
    return intrinsic("smin" if a.type.kind == "int" else "umin", a, b)


def ieee_extremum(a: Lanes, b: Lanes, greatest: bool) -> Lanes:
    """The maximum or minimum of IEEE 754-2019. It is slow unless the dialect has `ieee_extrema`."""
    return intrinsic("maximum" if greatest else "minimum", a, b)


def saturated(x: Lanes, type: Type) -> Lanes:
    """Floats truncated and clamped, with 0 for NaN. It is slow unless the dialect `saturates`."""
    name = "fptosi" if type.kind == "int" else "fptoui"
    return each(f"call {{result}} @llvm.{name}.sat({{t0}} {{0}})", type, x)


def _quiet_against(a: Lanes, b: Lanes) -> Lanes:
    may_signal = dialect().quiets_before_extremum and not b.parts[0].startswith("%")
    return intrinsic("canonicalize", a) if may_signal else a


def clamp(x: Lanes, low: Operand, high: Operand) -> Lanes:
    """`x` within the bounds. NaN stays NaN."""
    return minimum(high, maximum(low, x))


def sqrt(x: Lanes) -> Lanes:
    return intrinsic("sqrt", x)


def opaque(x: Lanes) -> Lanes:
    """The same lanes, behind a barrier that keeps LLVM from combining float operations over it."""
    return intrinsic("arithmetic.fence", x) if x.type.kind == "float" else x


def signbit(x: Lanes) -> Lanes:
    return x.view(x.type.signed) < 0


def copysign(magnitude: Operand, sign: Lanes) -> Lanes:
    return intrinsic("copysign", magnitude, sign)


def isnan(x: Lanes) -> Lanes:
    return x != x


def isfinite(x: Lanes) -> Lanes:
    return abs(x) < math.inf


def all_ones(mask: Lanes, type: Type) -> Lanes:
    """Integers with every bit set where the mask is, and 0 elsewhere."""
    return each("sext {t0} {0} to {result}", type, mask)


def byteswap(x: Lanes) -> Lanes:
    return x if x.type.size == 1 else intrinsic("bswap", x.view(x.type.unsigned)).view(x.type)


def leading_zeros(x: Lanes) -> Lanes:
    return each("call {result} @llvm.ctlz({t0} {0}, i1 false)", x.type, x)


def trailing_zeros(x: Lanes) -> Lanes:
    return each("call {result} @llvm.cttz({t0} {0}, i1 false)", x.type, x)


def mask_bits(mask: Lanes) -> Lanes:
    """One uint64 whose bit i is lane i of the mask."""
    if mask.part_width == 1:
        return reduce(operator.or_, (mask[lane].to(U64) << lane for lane in range(mask.width)))
    packed = Type("uint", mask.width)
    return Lanes(packed, 1, (assign(f"bitcast {mask.typed} to {packed.ir()}"),)).to(U64)


def any_lane(mask: Lanes) -> Lanes:
    """One lane: whether any lane of the mask is set."""
    if mask.part_width == 1:
        return reduce(operator.or_, (mask[lane] for lane in range(mask.width)))
    return Lanes(MASK, 1, (assign(f"call i1 @llvm.vector.reduce.or({mask.typed})"),))


def concatenate(pieces: Sequence[Lanes]) -> Lanes:
    """Joins pieces of equal width, one after another. Their number must be a power of two."""
    first = pieces[0]
    width = first.width * len(pieces)
    if len(pieces) == 1 or dialect().scalar_lanes:
        return Lanes(first.type, width, tuple(part for piece in pieces for part in piece.parts))
    if first.width == 1:
        joined = "poison"
        for lane, piece in enumerate(pieces):
            vector = f"{first.type.ir(width)} {joined}"
            joined = assign(f"insertelement {vector}, {piece.typed}, i32 {lane}")
    else:
        half = len(pieces) // 2
        low, high = concatenate(pieces[:half]), concatenate(pieces[half:])
        joined = assign(f"shufflevector {low.typed}, {high.typed}, {lane_numbers(range(width))}")
    return Lanes(first.type, width, (joined,))


def interleave(*pieces: Lanes) -> Lanes:
    """Lane 0 of each piece, then lane 1 of each, and so on."""
    width, count = pieces[0].width, len(pieces)
    order = [piece * width + lane for lane in range(width) for piece in range(count)]
    return concatenate(pieces).shuffle(order)


def regroup(x: Lanes, type: Type) -> Lanes:
    """The same bytes as unsigned lanes of another size. A wide lane's low part comes first."""
    width = x.width * x.type.bits // type.bits
    if not dialect().scalar_lanes:
        return Lanes(type, width, (assign(f"bitcast {x.typed} to {type.ir(width)}"),))
    if width > x.width:
        return interleave(*((x >> shift).to(type) for shift in range(0, x.type.bits, type.bits)))
    count = x.width // width
    return reduce(operator.or_, (x[n::count].to(type) << (n * x.type.bits) for n in range(count)))


def iota(type: Type, width: int) -> Lanes:
    """0, 1, 2 and so on."""
    return concatenate([constant(lane, type) for lane in range(width)])
