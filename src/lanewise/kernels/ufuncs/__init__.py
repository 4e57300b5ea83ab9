"""NumPy's elementwise functions as bodies, each with the bits of NumPy's own loop.

The elementary functions are the exception: their bits are those of `kernels.elementary`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from lanewise.formats import Format
from lanewise.kernels import elementary
from lanewise.kernels.cast import Cast
from lanewise.kernels.floats import decode, encode
from lanewise.kernels.rounding import whole
from lanewise.kernels.ufuncs.division import float_divmod, float_fmod, integer_divmod, integer_fmod
from lanewise.lang import (
    MASK,
    U8,
    Lanes,
    Variable,
    any_lane,
    clamp,
    constant,
    copysign,
    dialect,
    ieee_extremum,
    isfinite,
    isnan,
    maximum,
    minimum,
    signbit,
    sqrt,
    where,
    while_,
)

LaneFunction = Callable[..., Lanes]

ELEMENTARY: dict[str, int] = {
    **dict.fromkeys(("exp", "exp2", "expm1", "expit", "sinh", "cosh", "cbrt", "hypot"), 32),
    **dict.fromkeys(("log", "log2", "log10", "log1p", "arctan", "arctanh"), 32),
    **dict.fromkeys(("sin", "cos", "tan", "arcsin", "arccos", "tanh", "arcsinh", "arccosh"), 45),
    **dict.fromkeys(("arctan2", "xlogy", "logit"), 60),
    **dict.fromkeys(("logaddexp", "erf", "erfc", "ndtr", "power"), 90),
    "gammaln": 120,
}
"""The elementary functions, each with about how many instructions it takes."""

_WEIGHTS = {
    **ELEMENTARY,
    **dict.fromkeys(("float_power", "power_by_number"), ELEMENTARY["power"]),
    **dict.fromkeys(("floor_divide", "remainder", "fmod"), 32),
}

# An operand that is the same in every lane stays a single lane, so that the work on it alone is
# done once, before the loop.
_QUICKER_WITH_A_NUMBER = frozenset({"maximum", "minimum", "floor_divide", "remainder"})


@dataclass(frozen=True)
class Ufunc:
    name: str
    given: tuple[Format, ...]
    """The format of each operand."""
    promoted: tuple[Format, ...]
    """The format that each operand is cast to before the arithmetic."""
    result: Format

    @property
    def weight(self) -> int:
        return _WEIGHTS.get(self.name, 2)

    def __call__(self, *operands: Lanes) -> Lanes:
        width = max(operand.width for operand in operands)
        formats = zip(operands, self.given, self.promoted, strict=True)
        stored = [Cast(given, promoted)(x) for x, given, promoted in formats]
        if self.name not in _QUICKER_WITH_A_NUMBER:
            stored = [x.spread(width) for x in stored]
        if self.name == "where":
            return where(stored[0] != 0, *stored[1:])
        values = [_value_of(*pair) for pair in zip(stored, self.promoted, strict=True)]
        if self.name in COMPARISONS:
            return _compare(COMPARISONS[self.name], *values).to(U8)
        # As in NumPy, a float narrower than float32 is computed in float32 and rounded again.
        y = _functions_of(self.promoted[0])[self.name](*values)
        if self.result.kind != "bool":
            return encode(y, self.result) if self.result.kind == "float" else y
        if self.name == "invert":
            y = values[0] == 0
        return (y if y.type == MASK else y != 0).to(U8)


def _functions_of(format: Format) -> dict[str, LaneFunction]:
    if format.kind != "float":
        return _ON_INTEGERS
    return _ON_FLOATS if format.name in ("float16", "float32", "float64") else _ON_ML_DTYPES


def _value_of(stored: Lanes, format: Format) -> Lanes:
    return decode(stored, format) if format.kind == "float" else stored


def _compare(compare: LaneFunction, a: Lanes, b: Lanes) -> Lanes:
    """NumPy compares int64 with uint64 exactly: a negative number is below any unsigned one."""
    if a.type == b.type:
        return compare(a, b)
    signed_first = a.type.kind == "int"
    negative = (a if signed_first else b) < 0
    as_unsigned = compare(a.view(a.type.unsigned), b.view(b.type.unsigned))
    holds_if_negative = compare(-1, 0) if signed_first else compare(0, -1)
    return as_unsigned | negative if holds_if_negative else as_unsigned & ~negative


def _float_maximum(a: Lanes, b: Lanes) -> Lanes:
    """Any NaN gives NaN, and +0 is above -0."""
    if dialect().ieee_extrema:
        return ieee_extremum(a, b, greatest=True)
    if a.width != b.width:
        number, x = sorted((a, b), key=lambda each: each.width)
        # `maximum` gives x for a tie or a NaN. Adding -0 changes nothing, and +0 only a -0.
        return maximum(number, x) + where(isnan(number) | (number == 0), number, -0.0)
    # The two orders differ only for zeros and NaN. An OR of their bits keeps any NaN, and the sign
    # is then cleared where they disagree on it, so that +0 wins.
    first, second = (x.view(a.type.unsigned) for x in (maximum(a, b), maximum(b, a)))
    return ((first | second) & ~((first ^ second) & (1 << (a.type.bits - 1)))).view(a.type)


def _float_minimum(a: Lanes, b: Lanes) -> Lanes:
    """`minimum` gives its second operand for a tie or a NaN. An OR brings in a first -0 or NaN."""
    if dialect().ieee_extrema:
        return ieee_extremum(a, b, greatest=False)
    number, x = sorted((a, b), key=lambda each: each.width)
    if number.width < x.width:
        other = where(isnan(number) | (number == 0), number, 0)
    else:
        other = minimum(x, number)
    return (minimum(number, x).view(x.type.unsigned) | other.view(x.type.unsigned)).view(x.type)


def _float_clip(x: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """A zero that equals a bound keeps its own sign."""
    return where(isnan(low) | isnan(high), low + high, clamp(x, low, high))


def _shift_left(x: Lanes, count: Lanes) -> Lanes:
    """A count that is negative, or not below the width, shifts every bit out."""
    in_range = count.view(count.type.unsigned) < x.type.bits
    return where(in_range, x << (count & (x.type.bits - 1)), 0)


def _shift_right(x: Lanes, count: Lanes) -> Lanes:
    unsigned = count.view(count.type.unsigned)
    shifted = x >> minimum(unsigned, x.type.bits - 1).view(x.type)
    return shifted if x.type.kind == "int" else where(unsigned < x.type.bits, shifted, 0)


def _integer_power(base: Lanes, exponent: Lanes) -> Lanes:
    """It wraps. A negative exponent gives the exact power truncated: 0 unless the base is ±1."""
    negative = exponent < 0
    bits = Variable(where(negative, exponent & 1, exponent))
    result, square = Variable(constant(1, base.type, base.width)), Variable(base)
    with while_(lambda: any_lane(bits.value != 0)):
        result.value = where((bits.value & 1) != 0, result.value * square.value, result.value)
        square.value *= square.value
        bits.value >>= 1
    return where(negative & ~_is_unit(base), 0, result.value)


def _is_unit(x: Lanes) -> Lanes:
    return (abs(x) if x.type.kind == "int" else x) == 1


def _float_sign(x: Lanes) -> Lanes:
    return where(abs(x) > 0, copysign(1, x), abs(x))


def _radians(x: Lanes) -> Lanes:
    """As in NumPy, the factor is a quotient in the type of x."""
    return x * (constant(math.pi, x.type) / 180)


def _degrees(x: Lanes) -> Lanes:
    return x * (180 / constant(math.pi, x.type))


def _unchanged(x: Lanes) -> Lanes:
    return x


COMPARISONS: dict[str, LaneFunction] = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}

_ON_BOTH: dict[str, LaneFunction] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "positive": _unchanged,
    "square": lambda x: x * x,
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_xor": lambda a, b: (a != 0) ^ (b != 0),
    "logical_not": lambda x: x == 0,
}

_ON_FLOATS: dict[str, LaneFunction] = _ON_BOTH | {
    "divide": operator.truediv,
    "floor_divide": lambda a, b: float_divmod(a, b).quotient,
    "remainder": lambda a, b: float_divmod(a, b).remainder,
    "fmod": float_fmod,
    "reciprocal": lambda x: 1 / x,
    **{name: getattr(elementary, name) for name in ELEMENTARY},
    "float_power": elementary.power,
    "power_by_number": elementary.power_by_number,
    "absolute": abs,
    "fabs": abs,
    "sign": _float_sign,
    "heaviside": lambda x, at_zero: where(x == 0, at_zero, maximum(0, _float_sign(x))),
    "fmax": lambda a, b: where(isnan(a), b, where(isnan(b), a, _float_maximum(a, b))),
    "fmin": lambda a, b: where(isnan(a), b, where(isnan(b), a, _float_minimum(a, b))),
    "maximum": _float_maximum,
    "minimum": _float_minimum,
    "clip": _float_clip,
    "sqrt": sqrt,
    "floor": lambda x: whole(x, "down"),
    "ceil": lambda x: whole(x, "up"),
    "rint": lambda x: whole(x, "nearest_even"),
    "trunc": lambda x: copysign(whole(abs(x), "down"), x),
    "isnan": isnan,
    "isfinite": isfinite,
    "signbit": signbit,
    "copysign": copysign,
    "isinf": lambda x: abs(x) == math.inf,
    **dict.fromkeys(("radians", "deg2rad"), _radians),
    **dict.fromkeys(("degrees", "rad2deg"), _degrees),
}

# The loops of bfloat16 and the smaller floats are those of ml_dtypes, and differ a little.
_ON_ML_DTYPES: dict[str, LaneFunction] = _ON_FLOATS | {
    "sign": lambda x: copysign(_float_sign(x), x),
}

# A bool is an integer here, 0 or 1, and any result other than 0 is true.
_ON_INTEGERS: dict[str, LaneFunction] = _ON_BOTH | {
    "floor_divide": lambda a, b: integer_divmod(a, b).quotient,
    "remainder": lambda a, b: integer_divmod(a, b).remainder,
    "fmod": integer_fmod,
    "reciprocal": lambda x: where(_is_unit(x), x, 0),
    "power": _integer_power,
    "sign": lambda x: clamp(x, -1 if x.type.kind == "int" else 0, 1),
    "fmax": maximum,
    "fmin": minimum,
    "absolute": lambda x: abs(x) if x.type.kind == "int" else x,
    "maximum": maximum,
    "minimum": minimum,
    "clip": clamp,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": _shift_left,
    "right_shift": _shift_right,
    "floor": _unchanged,
    "ceil": _unchanged,
    "trunc": _unchanged,
    "isnan": lambda x: constant(0, x.type, x.width),
    "isinf": lambda x: constant(0, x.type, x.width),
    "isfinite": lambda x: constant(1, x.type, x.width),
}

UFUNC_NAMES = frozenset({*COMPARISONS, *_ON_FLOATS, *_ON_INTEGERS})
