"""How far the output of a described operator may lie from the exact result."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.formats import Format, format_of
from lanewise.peers.base import Array
from lanewise.reference import cast
from lanewise.testing.definition.expected import (
    Deviation,
    Expected,
    Index,
    Mask,
    Outputs,
    steps_apart,
    widen,
)


@dataclass(frozen=True)
class Near(Expected):
    """An output may be `ulps` last places from the rounded result, or `allowed` from `exact`.

    Where `allowed` is infinite, anything passes. Where it is NaN, a NaN passes too.
    """

    exact: Array
    ulps: int
    allowed: Array

    def missed(self, actual: Outputs) -> Mask:
        got = widen(actual[0])
        passes = (np.abs(got - self.exact) <= self.allowed) & (self.allowed > 0)
        if passes.all():
            return np.asarray(~passes)
        passes |= (self.allowed == np.inf) | (np.isnan(self.allowed) & np.isnan(got))
        result = format_of(actual[0].dtype)
        if result.kind == "float":
            # An error within the allowance may carry a result over the edge of the range.
            may_overflow = np.abs(self.exact) + self.allowed > result.max_value
            passes |= may_overflow & (self.allowed > 0) & (got == np.inf * self.exact)
        if self.ulps:
            is_close = steps_apart(self.arrays[0], actual[0]) <= self.ulps
            passes |= is_close & np.isfinite(self.exact)
        return np.asarray(~passes & super().missed(actual))

    def contrast(self, actual: Outputs, index: Index) -> tuple[str, str]:
        want, got = super().contrast(actual, index)
        margins = [f"{self.ulps} ulp"] if self.ulps else []
        if 0 < self.allowed[index] < np.inf:
            margins.append(f"{float(self.allowed[index]):.2g}")
        return (f"{want} ± {' or '.join(margins)}" if margins else want), got

    def deviation(self, actual: Outputs) -> Deviation | None:
        want, got = self.arrays[0].reshape(-1), actual[0].reshape(-1)
        allowed = self.allowed.reshape(-1)
        errors = np.abs(widen(got) - self.exact.reshape(-1))
        counts = (want != got) & np.isfinite(errors) & np.isfinite(allowed)
        if not counts.any():
            return None
        shares = np.where(counts, errors / allowed, 0)
        if self.ulps:
            shares = np.fmin(shares, steps_apart(want, got) / self.ulps)
        worst = int(np.argmax(np.where(shares == np.nanmax(shares), errors, -1)))
        ulps = int(steps_apart(want[worst, ...], got[worst, ...]))
        return Deviation(float(shares[worst]), float(errors[worst]), ulps)


@dataclass(frozen=True)
class Tolerance:
    ulps: int
    atol: float
    rtol: float
    bound: Callable[..., Any] | None

    def __post_init__(self) -> None:
        if not all(0 <= margin < np.inf for margin in (self.ulps, self.atol, self.rtol)):
            raise ValueError(
                f"ulps={self.ulps}, atol={self.atol} and rtol={self.rtol} must be finite, 0 or more"
            )
        if self.bound is not None and not callable(self.bound):
            raise TypeError(f"bound={self.bound!r} must be a function")

    def __str__(self) -> str:
        terms = [f"{self.atol:g}"] if self.atol else []
        terms += [f"{self.rtol:g}·|exact|"] if self.rtol else []
        margins = [f"{self.ulps} ulp"] if self.ulps else []
        margins += [" + ".join(terms)] if terms else []
        if self.bound is not None:
            summary = (inspect.getdoc(self.bound) or "").partition("\n")[0].rstrip(".")
            margins.append(summary[:1].lower() + summary[1:] or "the operator's own bound")
        return " or ".join(margins) or "the same bits"

    def around(self, exact: Array, arguments: Sequence[Array | None], result: Format) -> Near:
        """The outputs that pass, given the reference's arguments and its result."""
        wide = widen(exact)
        allowed = np.zeros(wide.shape)
        if self.atol or self.rtol:
            allowed = np.where(np.isfinite(wide), self.atol + self.rtol * np.abs(wide), 0)
        if self.bound is not None:
            wanted = inspect.signature(self.bound).parameters
            offered = {"exact": wide, "dtype": result.dtype}
            extras = {name: value for name, value in offered.items() if name in wanted}
            bound = np.asarray(self.bound(*arguments, **extras), np.float64)
            allowed = np.asarray(np.maximum(allowed, np.broadcast_to(bound, wide.shape)))
        return Near((rounded(exact, result),), wide, self.ulps, allowed)


def rounded(exact: Array, result: Format) -> Array:
    """The nearest values of the result's type. Integers saturate."""
    if exact.dtype == np.float64 and result.name in ("float32", "float64"):
        return exact.astype(result.dtype)  # The processor rounds these once, and far faster.
    return cast(exact, result, rounding="nearest_even", saturate=result.is_integer)
