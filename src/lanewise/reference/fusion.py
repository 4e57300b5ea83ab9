"""Lanewise's own rules in a fused function, where NumPy's bits are undefined or vary."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from lanewise.formats import format_of
from lanewise.reference.bits import Array, codes
from lanewise.reference.casting import cast
from lanewise.reference.reduction import reduce_sum

ELEMENTARY = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "power", "cbrt", "hypot"}
    | {"sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh"}
    | {"arcsinh", "arccosh", "arctanh", "logaddexp", "float_power"}
    | {"erf", "erfc", "expit", "ndtr", "logit", "xlogy", "gammaln"}
)
"""The names of the ufuncs whose results are within one unit in the last place."""

# Where no type is wider than the result's, the reference has an error of its own.
_STEPS_WITH_NO_WIDER_TYPE = 4


def extremum(a: Array, b: Array, greatest: bool, usual: Array) -> Array:
    """`usual` is NumPy's maximum or minimum of two float arrays. Here +0 is above -0."""
    takes_b = np.signbit(a.astype(np.float64)) == greatest
    return np.where((a == 0) & (b == 0), np.where(takes_b, b, a), usual)


def clipped(x: Array, usual: Array) -> Array:
    """`usual` is NumPy's clip of a float array. Here a zero that equals a bound keeps its sign."""
    return np.where((x == 0) & (usual == 0), x, usual)


def total(x: Array, axis: int | tuple[int, ...] | None) -> Array:
    """The same as `reduce_sum` of floats, but quick for many short rows."""
    wide = x.astype(np.float64)
    if not (x.size and x.ndim and np.abs(wide).max() < 1e300):
        return reduce_sum(x, axis)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    moved = np.moveaxis(wide, axes, range(x.ndim - len(axes), x.ndim))
    shape = moved.shape[: x.ndim - len(axes)]
    rows = moved.reshape(math.prod(shape), -1)
    sums = np.array(list(map(math.fsum, rows.tolist()))) + 0.0
    if x.itemsize < 8:
        # An inexact sum is given an odd last bit, so that rounding it again rounds only once.
        rests = np.array(list(map(math.fsum, np.column_stack([rows, -sums]).tolist())))
        is_moved = (rests != 0) & (codes(sums) % 2 == 0)
        sums = np.where(is_moved, np.nextafter(sums, np.copysign(np.inf, rests)), sums)
    return cast(sums.reshape(shape), format_of(x.dtype))


def elementary(ufunc: np.ufunc, operands: Sequence[Array], proposed: Array) -> Array:
    """`proposed` where it is within one unit in the last place, and elsewhere the nearest value.

    The rule allows two results for most arguments, so only a proposal can say which one is meant.
    """
    format = format_of(proposed.dtype)
    wide: Any = np.float64 if format.size < 8 else np.longdouble
    name, widened = ufunc.__name__, [x.astype(wide) for x in operands]
    if name == "gammaln":
        # SciPy's own overflows for a subnormal number.
        size, usual = np.abs(widened[0]), ufunc(operands[0].astype(np.float64))
        exact = np.where(size < 2.0**-1000, -np.log(size), usual).astype(np.float64)
    else:
        exact = np.asarray(_SPECIAL.get(name, ufunc)(*widened))
    nearest = cast(exact.astype(np.float64), format)
    ours, theirs = codes(nearest), codes(proposed)
    steps = np.maximum(ours, theirs) - np.minimum(ours, theirs)
    near, other = nearest.astype(wide), proposed.astype(wide)
    if np.finfo(exact.dtype).nmant > format.fraction_bits:
        is_within = (steps <= 1) & (np.abs(other - exact) <= np.abs(other - near))
    else:
        is_within = steps <= _STEPS_WITH_NO_WIDER_TYPE
    # These two are sums whose terms may cancel, and their unit is that of the largest term.
    if name == "logaddexp":
        term = exact - np.maximum(*widened)
        is_within |= np.abs(other - exact) <= term * 2.0**-format.fraction_bits
    elif name == "gammaln" and format.size == 8:
        term = np.maximum(np.abs(ufunc(np.abs(operands[0]))), 1)
        is_within |= np.abs(other - exact) <= term * _STEPS_WITH_NO_WIDER_TYPE * 2.0**-52
    return np.where(is_within & np.isfinite(near) & np.isfinite(other), proposed, nearest)


def _from_libm(function: Callable[[float], float], x: Array) -> Array:
    return np.asarray(np.vectorize(function, [np.float64])(x.astype(np.float64)))


def _ndtr(x: Array) -> Array:
    """erfc at the float64 nearest to -x/√2, moved along its slope by what that rounding lost."""
    t = np.clip(x, -40, 40) / -np.sqrt(x.dtype.type(2))
    correction = (t - t.astype(np.float64)) * np.exp(-t * t) / math.sqrt(math.pi)
    return np.asarray(_from_libm(math.erfc, t) / 2 - correction, np.float64)


# SciPy's own lose many places in the tails, or have no long double form.
_SPECIAL: dict[str, Callable[..., Array]] = {
    "erf": partial(_from_libm, math.erf),
    "erfc": partial(_from_libm, math.erfc),
    "ndtr": _ndtr,
    "logit": lambda p: np.where(p < 0.25, np.log(p / (1 - p)), 2 * np.arctanh(2 * p - 1)),
    "xlogy": lambda x, y: np.where((x == 0) & (y == y), 0, x * np.log(y)),
}
