"""The exact value of a float average or L2 pool, and how far a result may be from it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lanewise.formats import Format
from lanewise.reference.bits import Array
from lanewise.reference.casting import cast

LONG_DOUBLE_IS_WIDER = np.finfo(np.longdouble).nmant > 52
"""On Windows and Apple silicon a long double is only a float64."""


@dataclass(frozen=True)
class Estimate:
    """Arrays shaped like the result, in float64, or in long double for a float64 pool."""

    format: Format
    value: Array
    """The exact value, to within 1/1000 of `slack`, or 1/4 if it is no wider than the result."""
    scale: Array
    """What error bounds are relative to: Σ|x| / D for an average, and the value for L2."""
    cells: Array
    """The number of real cells in the window."""

    @property
    def slack(self) -> Array:
        """The error that Lanewise allows before the last rounding."""
        return np.asarray(self.scale * 2.0 ** (-46 if self.format.size == 8 else -19))

    def rounded(self) -> Array:
        """The value in the result's type."""
        return self._narrow(self.value)

    def allowed(self, slack: Array | None = None) -> Array:
        """The greatest error, which is `slack` (by default Lanewise's) plus half a last place."""
        slack = self.slack if slack is None else slack
        if self.format.size == 8 and not LONG_DOUBLE_IS_WIDER:
            slack = slack + np.where(self.scale > 0, 2.0**-1074, 0)  # The value itself was rounded.
        least_normal = np.ldexp(self.value.dtype.type(1), 1 - self.format.bias)
        binade = np.frexp(np.maximum(np.abs(self.value) + slack, least_normal))[1] - 1
        half_place = np.ldexp(self.value.dtype.type(0.5), binade - self.format.fraction_bits)
        return np.asarray(slack + half_place)

    def accepts(self, result: Array, slack: Array | None = None) -> Array:
        """Where `result` is close enough, with the right infinity, NaN or zero."""
        slack = self.slack if slack is None else slack
        actual = cast(result, "float64")
        with np.errstate(invalid="ignore"):
            good = np.abs(actual - self.value) <= self.allowed(slack)
            outermost = self._narrow(self.value + np.copysign(slack, self.value))
            good |= np.isinf(actual) & (actual == cast(outermost, "float64"))
            cannot_be_negative = (self.value >= slack) & ~np.signbit(self.value)
            good &= ~((actual == 0) & np.signbit(actual) & cannot_be_negative)
        special = (actual == self.value) | (np.isnan(actual) & np.isnan(self.value))
        return np.asarray(np.where(np.isfinite(self.value), good, special))

    def _narrow(self, value: Array) -> Array:
        with np.errstate(over="ignore", under="ignore"):
            return cast(value.astype(np.float64), self.format)


def widen(x: Array, format: Format) -> Array:
    """`x` in a type with 11 or more bits to spare, where the system has one."""
    return cast(x, "float64").astype(np.longdouble if format.size == 8 else np.float64)


def largest_exponent(terms: Array) -> Array:
    """The binary exponent of the largest finite magnitude along the first axis."""
    magnitudes = np.where(np.isfinite(terms), np.abs(terms), 0)
    return np.asarray(np.frexp(magnitudes.max(axis=0))[1])


def tree_sum(terms: Array) -> Array:
    """The sum along the first axis, in pairs, so that the error grows with the logarithm."""
    while len(terms) > 1:
        half = len(terms) // 2
        terms = np.concatenate([terms[:half] + terms[half : 2 * half], terms[2 * half :]])
    return np.asarray(terms[0] + 0.0)  # A zero sum is +0.
