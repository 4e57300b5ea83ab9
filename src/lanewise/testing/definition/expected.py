"""Right answers, their tolerances, and which elements of an output miss them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise import reference
from lanewise.formats import Format, format_of
from lanewise.peers.base import Array, Call, as_tuple
from lanewise.reference import cast, codes, same_bits

Mask = NDArray[np.bool_]
Outputs = tuple[Array, ...]
Index = tuple[int, ...]


class Deviation(NamedTuple):
    """How far one output is from the exact result."""

    share: float
    """The error as a share of what is allowed there."""
    error: float
    ulps: int


@dataclass(frozen=True)
class Expected:
    """Outputs that must be matched bit for bit. Only a NaN's sign and payload are free."""

    arrays: Outputs

    def fits(self, actual: Outputs) -> bool:
        """Whether the outputs have the right shapes and types."""
        return [(a.shape, a.dtype) for a in actual] == [(a.shape, a.dtype) for a in self.arrays]

    def missed(self, actual: Outputs) -> Mask:
        """Where any output is wrong, as a mask with the shape of the first output."""
        missed = np.zeros(actual[0].shape, bool)
        for number, got in enumerate(actual):
            wrong = self.missed_in(number, got)
            # An output of another shape, such as a block's scale, counts against every place.
            missed |= wrong if wrong.shape == missed.shape else wrong.any()
        return missed

    def missed_in(self, number: int, got: Array) -> Mask:
        """Where one of the outputs is wrong."""
        want = self.arrays[number]
        return np.zeros((), bool) if want.tobytes() == got.tobytes() else ~same_bits(want, got)

    def excuses_first(self, actual: Outputs) -> bool:
        """Whether the first of several outputs is within a tolerance of its own."""
        return False

    def deviation(self, actual: Outputs) -> Deviation | None:
        """The output that comes nearest to failing, if there is a tolerance and one is inexact."""
        return None

    def summary(self, wrong: Mask) -> str:
        if wrong.size == 1:
            return "the output differs"
        return f"{np.count_nonzero(wrong):,} of {wrong.size:,} outputs differ"

    def contrast(self, actual: Outputs, index: Index) -> tuple[str, str]:
        """What was expected and what came, in words, at a position that was missed."""
        shape = self.arrays[0].shape
        for number, (wanted, given) in enumerate(zip(self.arrays, actual, strict=True), 1):
            if wanted.shape != shape and (wrong := ~same_bits(wanted, given)).any():
                place = tuple(np.argwhere(wrong)[0].tolist())
                where = f"at {list(place)} of output {number}"
                return f"{show(element(wanted, place))} {where}", show(element(given, place))
        want, got = (
            " at index ".join(show(element(array, index)) for array in side if array.shape == shape)
            for side in (self.arrays, actual)
        )
        return want, got


@dataclass(frozen=True)
class Refusal(Expected):
    """The call must raise an error."""

    rule: str
    may_mark: Mask | None = None
    """Instead of raising, an outside sampler may store -1 or NaN at these places."""


@dataclass(frozen=True)
class AnyOf(Expected):
    """Each element may agree with any one of several answers."""

    choices: tuple[Expected, ...]

    def missed(self, actual: Outputs) -> Mask:
        return np.asarray(np.all([choice.missed(actual) for choice in self.choices], axis=0))


@dataclass(frozen=True)
class Within(Expected):
    """Each finite output may be off by its array's margin, and a zero may have either sign."""

    margins: Sequence[Any]

    def missed_in(self, number: int, got: Array) -> Mask:
        want, margin = self.arrays[number], self.margins[number]
        missed = super().missed_in(number, got)
        if missed.any() and np.any(margin):
            with np.errstate(all="ignore"):
                is_near = np.isfinite(widen(want)) & (np.abs(widen(got) - widen(want)) <= margin)
            missed = missed & ~is_near
        return np.asarray(missed & (want != got)) if missed.any() else missed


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


def any_of(*choices: Expected) -> Expected:
    return AnyOf(choices[0].arrays, choices)


def by_reference(call: Call) -> Outputs:
    """The outputs of the function in `reference` that has the operator's name."""
    return as_tuple(getattr(reference, call.operator)(*call.arrays, **call.options))


def replaced(expected: Expected, where: Any, value: Any) -> Expected:
    """With `value` at some places of the first output."""
    first = expected.arrays[0].copy()
    np.copyto(first, np.asarray(value).astype(first.dtype), where=where)
    return Expected((first, *expected.arrays[1:]))


def parts(array: Array) -> tuple[Array, ...]:
    return (array.real, array.imag) if array.dtype.kind == "c" else (array,)


def widen(array: Array) -> Array:
    """The real part as float64, which holds every narrower float exactly."""
    return np.asarray(parts(array)[0], dtype=np.float64)


def is_float(array: Array) -> bool:
    return format_of(array.dtype).kind == "float"


def unequal(left: Array, right: Array) -> Mask:
    """NaN equals NaN, and the two zeros are equal."""
    return np.asarray((left != right) & ~(np.isnan(left) & np.isnan(right)))


def bytes_of(arrays: Sequence[Array]) -> bytes:
    return b"".join(array.tobytes() for array in arrays)


def steps_apart(left: Array, right: Array) -> Array:
    """The distance between real arrays in units in the last place, or in units for integers."""
    first, second = ranks(left), ranks(right)
    distance = np.asarray(np.maximum(first, second) - np.minimum(first, second)).astype(np.uint64)
    apart = np.isnan(widen(left)) | np.isnan(widen(right))
    return np.where(same_bits(left, right), 0, np.where(apart, ~np.uint64(0), distance))


def ranks(array: Array) -> Array:
    """Integers in the order of the values, with 1 between neighbours."""
    format = format_of(array.dtype)
    if format.kind != "float":
        return array.astype(np.uint64 if format.kind == "uint" else np.int64)
    magnitude = (codes(array) & (format.sign_bit - 1)).astype(np.int64)
    return np.where(codes(array) & format.sign_bit, -magnitude, magnitude)


def element(array: Array, index: Index) -> Array:
    """As an array, since a scalar would lose the payload of a NaN."""
    where: Any = (*index, ...)
    return np.asarray(array[where])


def hex_of(value: Array) -> str:
    patterns = (codes(part) for part in parts(value))
    return " ".join(f"0x{int(pattern):0{2 * pattern.itemsize}x}" for pattern in patterns)


def text_of(value: Array) -> str:
    """The shortest text that gives the value back."""
    is_narrow_float = is_float(value) and value.itemsize < 4
    return str(float(value) if is_narrow_float else value[()])


def show(value: Array) -> str:
    return f"{text_of(value)} ({hex_of(value)})"


def rounded(exact: Array, result: Format) -> Array:
    """The nearest values of the result's type. Integers saturate."""
    if exact.dtype == np.float64 and result.name in ("float32", "float64"):
        return exact.astype(result.dtype)  # The processor rounds these once, and far faster.
    return cast(exact, result, rounding="nearest_even", saturate=result.is_integer)
