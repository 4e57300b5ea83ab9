"""The five roundings, as one question: does this magnitude go up to the next integer?"""

from __future__ import annotations

import numpy as np

from lanewise.formats import ROUNDINGS
from lanewise.reference.bits import Array


def named_rounding(rounding: str | None, default: str) -> str:
    if rounding is not None and rounding not in ROUNDINGS:
        raise ValueError(f"rounding={rounding!r} is not one of {', '.join(ROUNDINGS)}")
    return rounding or default


def grows(rounding: str, negative: Array, whole: Array, half: Array, sticky: Array) -> Array:
    """Whether a magnitude of `whole` and a fraction rounds to `whole + 1`.

    `half` says that the fraction is at least 1/2; `sticky` that it is neither 0 nor 1/2.
    """
    match rounding:
        case "nearest_even":
            return np.asarray(half & (sticky | ((whole & 1) == 1)))
        case "nearest_away":
            return half
        case "up":
            return np.asarray((half | sticky) & ~negative)
        case "down":
            return np.asarray((half | sticky) & negative)
    return np.zeros_like(half)


def round_scaled(
    significand: Array, exponent: Array, negative: Array, rounding: str | Array
) -> Array:
    """The magnitude significand · 2^exponent as a uint64. NumPy shifts of 64 or more give 0.

    Stochastic rounding is given as a random uint32 for each, which is added below the point.
    """
    dropped = np.maximum(-exponent, 0).astype(np.uint64)
    whole = (significand >> dropped) << np.maximum(exponent, 0).astype(np.uint64)
    if not isinstance(rounding, str):
        fraction = significand - ((significand >> dropped) << dropped)
        first_bits = np.where(dropped > 32, fraction >> (dropped - 32), fraction << (32 - dropped))
        return np.asarray(whole + ((first_bits + rounding) >> 32))
    halves = significand >> (dropped - 1)
    half = (halves & 1) == 1
    sticky = (dropped > 0) & ((halves << (dropped - 1)) != significand)
    return np.asarray(whole + grows(rounding, negative, whole, half, sticky))


def round_halves(halves: Array, inexact: Array, rounding: str) -> Array:
    """Round a signed value v, given floor(2v) and whether 2v has a fraction."""
    negative = halves < 0
    magnitude = np.where(negative, -halves - inexact, halves)
    whole = magnitude >> 1
    rounded = whole + grows(rounding, negative, whole, (magnitude & 1) == 1, inexact)
    return np.asarray(np.where(negative, -rounded, rounded))
