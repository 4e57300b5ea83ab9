"""IEEE 754-2019 maximum and minimum of many values: any NaN wins, and +0 is above -0."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from lanewise.formats import Format
from lanewise.kernels.access import storage_type
from lanewise.kernels.reducer import Counts, Elements, Reducer, State
from lanewise.lang import (
    F32,
    F64,
    I64,
    Lanes,
    all_ones,
    constant,
    dialect,
    ieee_extremum,
    isnan,
    maximum,
    minimum,
    where,
)
from lanewise.lang.pairs import has_pair_instruction, in_pairs


def extremum(format: Format, greatest: bool, shares_cells: bool = False) -> Extremum[Any]:
    """The fastest reducer that gives the greatest, or else the least, value of a format."""
    if shares_cells and greatest and format.kind == "float" and format.size <= 4:
        return RankedMaximum(format, greatest)
    if storage_type(format).kind == "float":
        return NativeExtremum(format, greatest)
    if format.kind == "float":
        return BitwiseExtremum(format, greatest)
    return IntegerExtremum(format, greatest)


@dataclass(frozen=True)
class Extremum(Reducer[State]):
    """Its state is stored as the extreme value so far, which is all that a later stage needs."""

    format: Format
    greatest: bool

    def value_of(self, state: State) -> Lanes:
        """The extreme value, as it is stored."""
        raise NotImplementedError

    @property
    def results(self) -> tuple[Format, ...]:
        return (self.format,)

    @property
    def lane_size(self) -> int:
        return self.format.size

    @property
    def idempotent(self) -> bool:
        return True

    @property
    def identity_bits(self) -> int:
        """The stored value that changes no result."""
        format = self.format
        if format.kind == "float":
            infinity = format.max_code + 1
            return (infinity | format.sign_bit) if self.greatest else infinity
        return format.lowest if self.greatest else format.highest

    def identity(self) -> State:
        stored = storage_type(self.format)
        return self.unpack((constant(self.identity_bits, stored.unsigned).view(stored),))

    def finish(self, state: State, counts: Counts) -> tuple[Lanes, ...]:
        return (self.value_of(state),)

    @property
    def packed_formats(self) -> tuple[Format, ...]:
        return (self.format,)

    def pack(self, state: State) -> tuple[Lanes, ...]:
        return (self.value_of(state),)

    def unpack(self, packed: tuple[Lanes, ...]) -> State:
        return self.lift(Elements(packed))

    def _pick(self, a: Lanes, b: Lanes) -> Lanes:
        return maximum(a, b) if self.greatest else minimum(a, b)

    def _pick_natively(self, a: Lanes, b: Lanes) -> Lanes:
        if a.type == F32:
            return ieee_extremum(a, b, self.greatest)
        return in_pairs(self._operation, self.format, a, b)

    @property
    def _operation(self) -> str:
        return "maximum" if self.greatest else "minimum"

    @property
    def _is_native(self) -> bool:
        """Whether one instruction gives IEEE's extreme of two floats of at most 32 bits."""
        if self.format.size == 4:
            return dialect().ieee_extrema
        return has_pair_instruction(self._operation, self.format)


@dataclass(frozen=True)
class JoinInitial:
    """A body that gives the extreme of each result and one more value, given by its bits."""

    reducer: Extremum[Any]

    def __call__(self, result: Lanes, bits: Lanes) -> Lanes:
        exact = self.reducer.fallback or self.reducer
        initial = bits.to(result.type.unsigned).view(result.type).spread(result.width)
        (joined,) = exact.pack(exact.merge(exact.unpack((result,)), exact.unpack((initial,))))
        return joined


class Extreme(NamedTuple):
    value: Lanes


class IntegerExtremum(Extremum[Extreme]):
    def lift(self, elements: Elements) -> Extreme:
        return Extreme(elements.stored)

    def merge(self, earlier: Extreme, later: Extreme) -> Extreme:
        return Extreme(self._pick(earlier.value, later.value))

    def value_of(self, state: Extreme) -> Lanes:
        # Any byte other than 0 is a true bool, and the result must be 1.
        return minimum(state.value, 1) if self.format.kind == "bool" else state.value


class BitExtremes(NamedTuple):
    signed_max: Lanes
    """The greatest float, if any is positive."""
    signed_min: Lanes
    """The float nearest to zero among the negative ones, or among all if none is negative."""
    unsigned_max: Lanes
    """The least float, if any is negative."""


class BitwiseExtremum(Extremum[BitExtremes]):
    """Compares the bits of floats as integers, in three ways.

    That is cheaper than testing each value for NaN and zero, and 16-bit floats need no decoding.
    Where one instruction gives IEEE's extreme, each of the three fields is just that value.
    """

    @property
    def state_size(self) -> int:
        return 3 * self.format.size

    def lift(self, elements: Elements) -> BitExtremes:
        x = elements.stored
        bits = x.view(x.type.signed)
        return BitExtremes(bits, bits, bits.view(x.type.unsigned))

    def merge(self, earlier: BitExtremes, later: BitExtremes) -> BitExtremes:
        if self._is_native:
            return self.unpack((self._pick_natively(*map(self.value_of, (earlier, later))),))
        return BitExtremes(
            maximum(earlier.signed_max, later.signed_max),
            minimum(earlier.signed_min, later.signed_min),
            maximum(earlier.unsigned_max, later.unsigned_max),
        )

    def value_of(self, state: BitExtremes) -> Lanes:
        if self._is_native:
            return state.signed_max.view(storage_type(self.format))
        most_positive, nearest_zero = state.signed_max, state.signed_min
        most_negative = state.unsigned_max.view(nearest_zero.type)
        infinity = self.format.max_code + 1
        if self.greatest:
            has_negative_nan = state.unsigned_max > (infinity | self.format.sign_bit)
            number = where(most_positive < 0, nearest_zero, most_positive)
            bits = where(has_negative_nan, most_negative, number)
        else:
            has_positive_nan = most_positive > infinity
            number = where(nearest_zero < 0, most_negative, nearest_zero)
            bits = where(has_positive_nan, most_positive, number)
        return bits.view(storage_type(self.format))


class RankedMaximum(Extremum[Extreme]):
    """Compares floats by their rank, an integer that sorts as they do, with every NaN on top.

    Lifting costs three instructions, but a merge or a shuffle only one, and there is no fallback.
    That pays where windows share their cells. Where one instruction gives IEEE's maximum, the
    state is just the bits.
    """

    def lift(self, elements: Elements) -> Extreme:
        bits = elements.stored.view(elements.stored.type.signed)
        # The negative NaNs sort lowest, so taking away their number wraps them round to the top.
        return Extreme(bits if self._is_native else mirrored(bits) - self._nans)

    def merge(self, earlier: Extreme, later: Extreme) -> Extreme:
        if self._is_native:
            return self.unpack((self._pick_natively(*map(self.value_of, (earlier, later))),))
        return Extreme(maximum(earlier.value, later.value))

    def value_of(self, state: Extreme) -> Lanes:
        bits = state.value if self._is_native else mirrored(state.value + self._nans)
        return bits.view(storage_type(self.format))

    @property
    def _nans(self) -> int:
        return (1 << self.format.fraction_bits) - 1


def mirrored(bits: Lanes) -> Lanes:
    """Turns a float's bits into an integer that sorts as the float does, and back again."""
    sign = bits.type.bits - 1
    return bits ^ ((bits >> sign) & ((1 << sign) - 1))


class SignedExtreme(NamedTuple):
    value: Lanes
    signs: Lanes
    """Integers whose sign bit is that of the result."""


class Float64Extremum(Extremum[SignedExtreme]):
    """Compares as floats, because few processors have a vector maximum of 64-bit integers."""

    @property
    def state_size(self) -> int:
        return 3 * self.format.size

    def lift(self, elements: Elements) -> SignedExtreme:
        return SignedExtreme(elements.stored, elements.stored.view(I64))

    def merge(self, earlier: SignedExtreme, later: SignedExtreme) -> SignedExtreme:
        # `_pick` keeps a NaN in its second operand, and the mask adds one from its first.
        picked = self._pick(later.value, earlier.value).view(I64)
        picked |= all_ones(isnan(later.value), I64)
        # A maximum is negative only if all values are, and a minimum if any is.
        signs = (earlier.signs & later.signs) if self.greatest else (earlier.signs | later.signs)
        return SignedExtreme(picked.view(F64), signs)

    def value_of(self, state: SignedExtreme) -> Lanes:
        return (abs(state.value).view(I64) | (state.signs & self.format.sign_bit)).view(F64)


class CheckedExtreme(NamedTuple):
    value: Lanes
    total: Lanes
    """The sum of the values, which is NaN if any of them is."""
    signs: Lanes
    """The bitwise or of the values. Only a minimum uses it."""


class NativeExtremum(Extremum[CheckedExtreme]):
    """The processor's own float maximum or minimum, which may lose NaN and the sign of zero.

    A sum beside it costs one instruction and shows any NaN. A maximum of -0 is rare, so it is
    left to the fallback. A minimum of +0 is common, so a minimum keeps track of the signs.
    """

    @property
    def state_size(self) -> int:
        return (2 if self.greatest else 3) * self.format.size

    @property
    def fallback(self) -> Reducer[Any]:
        exact = Float64Extremum if self.format.size == 8 else BitwiseExtremum
        return exact(self.format, self.greatest)

    def needs_fallback(self, state: CheckedExtreme) -> Lanes:
        type = state.value.type
        if dialect().ieee_extrema:
            return constant(0, type.signed, state.value.width)
        unsure = isnan(state.total)
        if self.greatest:
            unsure |= state.value.view(type.unsigned) == self.format.sign_bit
        return all_ones(unsure, type.signed)

    def identity(self) -> CheckedExtreme:
        type = storage_type(self.format)
        value = constant(-math.inf if self.greatest else math.inf, type)
        return CheckedExtreme(value, constant(0, type), constant(0, type.unsigned))

    def lift(self, elements: Elements) -> CheckedExtreme:
        x = elements.stored
        return CheckedExtreme(x, x, x.view(x.type.unsigned))

    def merge(self, earlier: CheckedExtreme, later: CheckedExtreme) -> CheckedExtreme:
        if dialect().ieee_extrema:
            # Nothing is lost here, so the value can stand for the other two fields.
            return self.lift(Elements((ieee_extremum(earlier.value, later.value, self.greatest),)))
        return CheckedExtreme(
            self._pick(earlier.value, later.value),
            earlier.total + later.total,
            earlier.signs | later.signs,
        )

    def value_of(self, state: CheckedExtreme) -> Lanes:
        if self.greatest:
            return state.value
        sign = state.signs & self.format.sign_bit
        return (state.value.view(sign.type) | sign).view(state.value.type)
