"""Right answers, and which elements of an output miss them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.formats import format_of
from lanewise.peers.base import Array
from lanewise.reference import codes, same_bits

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
        for want, got in zip(self.arrays, actual, strict=True):
            if want.tobytes() != got.tobytes():
                wrong = ~same_bits(want, got)
                # An output of another shape, such as a block's scale, counts against every place.
                missed |= wrong if wrong.shape == missed.shape else wrong.any()
        return missed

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


def any_of(*choices: Expected) -> Expected:
    return AnyOf(choices[0].arrays, choices)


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


def steps_apart(left: Array, right: Array) -> Array:
    """The distance between real arrays in units in the last place, or in units for integers."""
    first, second = _rank(left), _rank(right)
    distance = np.asarray(np.maximum(first, second) - np.minimum(first, second)).astype(np.uint64)
    apart = np.isnan(widen(left)) | np.isnan(widen(right))
    return np.where(same_bits(left, right), 0, np.where(apart, ~np.uint64(0), distance))


def _rank(array: Array) -> Array:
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
    is_narrow_float = format_of(value.dtype).kind == "float" and value.itemsize < 4
    return str(float(value) if is_narrow_float else value[()])


def show(value: Array) -> str:
    return f"{text_of(value)} ({hex_of(value)})"
