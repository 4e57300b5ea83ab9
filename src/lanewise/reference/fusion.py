"""Lanewise's own rules in a fused function, where NumPy's bits are undefined or vary."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lanewise.formats import format_of
from lanewise.reference.bits import Array, codes
from lanewise.reference.casting import cast

ELEMENTARY = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "power", "cbrt", "hypot"}
    | {"sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh"}
    | {"erf", "erfc", "expit"}
)
"""The names of the ufuncs whose results are within one unit in the last place."""

# SciPy's own lose many places in the tails, and have no long double form.
_FROM_LIBM = {"erf": math.erf, "erfc": math.erfc}
# Where no type is wider than the result's, the reference has an error of its own.
_STEPS_WITH_NO_WIDER_TYPE = 4


def extremum(a: Array, b: Array, greatest: bool, usual: Array) -> Array:
    """`usual` is NumPy's maximum or minimum of two float arrays. Here +0 is above -0."""
    takes_b = np.signbit(a.astype(np.float64)) == greatest
    return np.where((a == 0) & (b == 0), np.where(takes_b, b, a), usual)


def clipped(x: Array, usual: Array) -> Array:
    """`usual` is NumPy's clip of a float array. Here a zero that equals a bound keeps its sign."""
    return np.where((x == 0) & (usual == 0), x, usual)


def elementary(ufunc: np.ufunc, operands: Sequence[Array], proposed: Array) -> Array:
    """`proposed` where it is within one unit in the last place, and elsewhere the nearest value.

    The rule allows two results for most arguments, so only a proposal can say which one is meant.
    """
    format = format_of(proposed.dtype)
    wide: Any = np.float64 if format.size < 8 else np.longdouble
    if ufunc.__name__ in _FROM_LIBM:
        exact = np.vectorize(_FROM_LIBM[ufunc.__name__], [np.float64])(operands[0].astype(float))
    else:
        exact = np.asarray(ufunc(*(x.astype(wide) for x in operands)))
    nearest = cast(exact.astype(np.float64), format)
    ours, theirs = codes(nearest), codes(proposed)
    steps = np.maximum(ours, theirs) - np.minimum(ours, theirs)
    near, other = nearest.astype(wide), proposed.astype(wide)
    if np.finfo(exact.dtype).nmant > format.fraction_bits:
        is_within = (steps <= 1) & (np.abs(other - exact) <= np.abs(other - near))
    else:
        is_within = steps <= _STEPS_WITH_NO_WIDER_TYPE
    return np.where(is_within & np.isfinite(near) & np.isfinite(other), proposed, nearest)
