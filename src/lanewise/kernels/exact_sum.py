"""The exact sum, rounded once. Three accumulators make it, each slower and surer than the last.

1. A subtotal adds some elements with bits to spare, and bounds its error from their magnitudes.
2. A bounded sum adds with Knuth's two-sum, which gives what each addition loses, exactly. It keeps
   the total size of those losses, so it bounds its error in any order of additions, and knows when
   there is none. A result is settled if both ends of that bound round to it.
3. A superaccumulator, which is one long fixed-point integer, settles the rest.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lanewise.formats import FORMATS, Format
from lanewise.kernels.access import storage_type
from lanewise.kernels.floats import FLOAT64, decode, encode, is_nan_code
from lanewise.kernels.reducer import SHORT_LENGTH, Counts, Elements, Reducer, State, Tally
from lanewise.lang import (
    F64,
    I32,
    I64,
    MASK,
    U32,
    U64,
    Lanes,
    Pointer,
    Variable,
    any_lane,
    clamp,
    concatenate,
    constant,
    dialect,
    each_lane,
    iota,
    isfinite,
    isnan,
    loop,
    maximum,
    minimum,
    multiply_add,
    opaque,
    when,
    where,
)
from lanewise.lang.functions import regroup

_DIGIT = 2**32 - 1
_FRACTION_BITS, _BIAS = 52, 1023
_CAPACITY = 1000
_INFINITY_BITS = 0x7FF << _FRACTION_BITS


def exact_sum(source: Format, result: Format) -> Reducer[Any]:
    """The reducer that adds elements of any real format into a float."""
    is_wide = 8 in (source.size, result.size)
    return (DoubleDoubleSum if is_wide else DoubleSum)(source, result)


class NarrowState(NamedTuple):
    total: Lanes
    greatest: Lanes
    """The bits of the greatest magnitude."""
    below_least: Lanes
    """The bits of the least magnitude, less 1. A zero wraps round, so it is never the least."""


@dataclass(frozen=True)
class _Subtotal(Reducer[State]):
    """Its additions are exact unless the elements differ hugely in magnitude.

    Watching their least and greatest magnitude costs far less than measuring what each one loses.
    """

    source: Format

    @property
    def results(self) -> tuple[Format, ...]:
        return (FLOAT64,)

    @property
    def state_size(self) -> int:
        return sum(format.size for format in self.packed_formats)

    def finish(self, state: State, counts: Counts) -> tuple[Lanes, ...]:
        return (state[0],)

    def needs_recount(self, state: State) -> Lanes:
        return ~self.is_exact(state, SHORT_LENGTH)

    @abstractmethod
    def is_exact(self, state: State, length: int) -> Lanes:
        """Where so few binades lie between the magnitudes that `length` of them add exactly."""


class NarrowSubtotal(_Subtotal[NarrowState]):
    """A plain float64 sum of floats of at most 32 bits."""

    @property
    def lane_size(self) -> int:
        return 4

    @property
    def packed_formats(self) -> tuple[Format, ...]:
        bits = FORMATS[f"uint{8 * self.source.size}"]
        return FLOAT64, bits, bits

    def identity(self) -> NarrowState:
        zero = constant(0, storage_type(self.source).unsigned)
        return NarrowState(constant(0, F64), zero, ~zero)

    def lift(self, elements: Elements) -> NarrowState:
        x = elements.stored
        magnitude = x.view(x.type.unsigned) & (self.source.sign_bit - 1)
        return NarrowState(decode(x, self.source).to(F64), magnitude, magnitude - 1)

    def merge(self, earlier: NarrowState, later: NarrowState) -> NarrowState:
        return NarrowState(
            earlier.total + later.total,
            maximum(earlier.greatest, later.greatest),
            minimum(earlier.below_least, later.below_least),
        )

    def is_exact(self, state: NarrowState, length: int) -> Lanes:
        source = self.source
        spare_bits = FLOAT64.fraction_bits - source.fraction_bits - (length - 1).bit_length()
        # The spare bits cover the whole range of a format such as float16.
        if spare_bits >= 1 << source.exponent_bits:
            return constant(1, MASK, state.total.width)
        return state.greatest - state.below_least <= spare_bits << source.fraction_bits

    def error_bound(self, state: NarrowState, length: int) -> Lanes:
        """At least the error of a finite total. It is 0 where no addition can have rounded."""
        greatest = where(self.is_exact(state, length), 0, state.greatest)
        bound = decode(greatest.view(storage_type(self.source)), self.source).to(F64)
        # A partial sum is at most `length` times the greatest element, and each of that many
        # additions loses at most 2^-53 of it.
        return bound * 2.0 ** (2 * (length - 1).bit_length() - 53)


class WideState(NamedTuple):
    high: Lanes
    low: Lanes
    """The plain sum of what `high` lost."""
    greatest: Lanes
    below_least: Lanes
    """As in `NarrowState`, but only their upper 32 bits are right."""


class WideSubtotal(_Subtotal[WideState]):
    """A sum of any floats in two float64."""

    @property
    def lane_size(self) -> int:
        return 8

    @property
    def packed_formats(self) -> tuple[Format, ...]:
        return FLOAT64, FLOAT64, FORMATS["uint64"], FORMATS["uint64"]

    def identity(self) -> WideState:
        return WideState(constant(0, F64), constant(0, F64), constant(0, U64), constant(-1, U64))

    def lift(self, elements: Elements) -> WideState:
        x = decode(elements.stored, self.source).to(F64)
        magnitude = x.view(U64) & (FLOAT64.sign_bit - 1)
        return WideState(x, constant(0, F64, x.width), magnitude, magnitude - 1)

    def merge(self, earlier: WideState, later: WideState) -> WideState:
        high, error = two_sum(earlier.high, later.high)
        return WideState(
            high,
            _add(_add(earlier.low, later.low), error),
            _by_halves(maximum, earlier.greatest, later.greatest),
            _by_halves(minimum, earlier.below_least, later.below_least),
        )

    def is_exact(self, state: WideState, length: int) -> Lanes:
        spare_bits = 2 * (_FRACTION_BITS - (length - 1).bit_length()) - self.source.fraction_bits
        return (state.greatest - state.below_least).view(I64) <= spare_bits << _FRACTION_BITS

    def needs_recount(self, state: WideState) -> Lanes:
        return super().needs_recount(state) | ~isfinite(state.low)

    def error_bound(self, state: WideState, length: int) -> Lanes:
        """Each error of `high` is at most 2^-53 of a partial sum, and `low` adds `length` such."""
        greatest = where(self.is_exact(state, length), 0, state.greatest).view(F64)
        return greatest * 2.0 ** (3 * (length - 1).bit_length() - 2 * _FRACTION_BITS)


def _by_halves(extremum: Callable[[Lanes, Lanes], Lanes], a: Lanes, b: Lanes) -> Lanes:
    """Few vector units have a maximum of 64 bits, and the upper half is all that matters."""
    if a.part_width == 1 or a.width != b.width:
        return extremum(a, b)
    return regroup(extremum(regroup(a, U32), regroup(b, U32)), U64)


@dataclass(frozen=True)
class _BoundedSum(Reducer[State]):
    source: Format
    result: Format

    @property
    def results(self) -> tuple[Format, ...]:
        return (self.result,)

    @property
    def lane_size(self) -> int:
        return 8

    @property
    def state_size(self) -> int:
        return 8 * len(self.packed_formats)

    @property
    def tally(self) -> Tally[State]:
        return _SumTally(self, Superaccumulator.of(self.source))

    def identity(self) -> State:
        return self.of_value(constant(0, F64))

    def finish(self, state: State, counts: Counts) -> tuple[Lanes, ...]:
        return (self.rounded(state),)

    def needs_recount(self, state: Any) -> Lanes:
        is_inexact = ~self.is_exact(state)
        in_doubt = Variable(is_inexact)
        with when(any_lane(is_inexact), rare=True):
            ends = [self.rounded(each) for each in self.ends(state)]
            least, greatest = (end.view(end.type.unsigned) for end in ends)
            # A format with no infinity has one NaN for both ends of a margin that is too wide.
            is_nan = is_nan_code(least, self.result)
            has_overflowed = ~isfinite(state.lost)
            in_doubt.value = is_inexact & ((least != greatest) | is_nan | has_overflowed)
        return in_doubt.value

    @abstractmethod
    def of_value(self, value: Lanes) -> State:
        """The state of one float64."""

    @abstractmethod
    def is_exact(self, state: State) -> Lanes:
        """Where nothing was lost, or where a NaN or an infinity makes the loss irrelevant."""

    @abstractmethod
    def terms(self, state: State) -> list[Lanes]:
        """Float64 values whose sum is that of an exact state."""

    @abstractmethod
    def ends(self, state: State) -> list[State]:
        """States below and above the exact sum."""

    @abstractmethod
    def rounded(self, state: State) -> Lanes:
        """The result as it is stored. A zero is +0."""

    def _widened(self, stored: Lanes) -> Lanes:
        if self.source.kind == "float":
            return decode(stored, self.source).to(F64)
        return (minimum(stored, 1) if self.source.kind == "bool" else stored).to(F64)


class DoubleState(NamedTuple):
    total: Lanes
    lost: Lanes
    """A bound on the error. Its own rounding shrinks it by under half, so `_margin` doubles it."""


class DoubleSum(_BoundedSum[DoubleState]):
    """For elements and results of at most 32 bits, whose float64 total cannot overflow."""

    @property
    def packed_formats(self) -> tuple[Format, ...]:
        return (FLOAT64,) * len(DoubleState._fields)

    def of_value(self, value: Lanes) -> DoubleState:
        return DoubleState(value, constant(0, F64, value.width))

    def lift(self, elements: Elements) -> DoubleState:
        return self.of_value(self._widened(elements.stored))

    def merge(self, earlier: DoubleState, later: DoubleState) -> DoubleState:
        total, error = two_sum(earlier.total, later.total)
        return DoubleState(total, _add(_add(earlier.lost, later.lost), abs(error)))

    @property
    def subtotal(self) -> NarrowSubtotal | None:
        return NarrowSubtotal(self.source) if self.source.kind == "float" else None

    def widen(self, state: NarrowState, length: int) -> DoubleState:
        return DoubleState(state.total, NarrowSubtotal(self.source).error_bound(state, length))

    def is_exact(self, state: DoubleState) -> Lanes:
        return (state.lost == 0) | ~isfinite(state.total)

    def terms(self, state: DoubleState) -> list[Lanes]:
        return [state.total]

    def ends(self, state: DoubleState) -> list[DoubleState]:
        margin = _margin(state.lost, state.total)
        return [state._replace(total=end) for end in (state.total - margin, state.total + margin)]

    def rounded(self, state: DoubleState) -> Lanes:
        return encode(state.total + 0, self.result)


class DoubleDoubleState(NamedTuple):
    high: Lanes
    low: Lanes
    """The sum of what `high` lost."""
    lost: Lanes
    """The sum of the magnitudes of what `low` lost. It is NaN once `high` is not finite."""
    nans: Lanes
    """NaN if some element is, and else 0. Any other NaN may have come from an overflow."""


class DoubleDoubleSum(_BoundedSum[DoubleDoubleState]):
    @property
    def packed_formats(self) -> tuple[Format, ...]:
        return (FLOAT64,) * len(DoubleDoubleState._fields)

    def of_value(self, value: Lanes) -> DoubleDoubleState:
        zero = constant(0, F64, value.width)
        return DoubleDoubleState(value, zero, zero, where(isnan(value), value, 0))

    def lift(self, elements: Elements) -> DoubleDoubleState:
        x = elements.stored
        if not (self.source.is_integer and self.source.size == 8):
            return self.of_value(self._widened(x))
        upper = (x >> 32).to(I32 if x.type == I64 else U32).to(F64) * 2.0**32
        return self.of_value(upper)._replace(low=x.to(U32).to(F64))

    def merge(self, earlier: DoubleDoubleState, later: DoubleDoubleState) -> DoubleDoubleState:
        high, carried = two_sum(earlier.high, later.high)
        low, lost = earlier.low, _add(earlier.lost, later.lost)
        for term in (later.low, carried):
            low, error = two_sum(low, term)
            lost = lost if _is_known_zero(error) else _add(lost, abs(error))
        # With both lows constant 0, no error above depends on `carried`, so none shows an overflow.
        # This difference is NaN after one, and 0 otherwise.
        if _is_known_zero(earlier.low) and _is_known_zero(later.low):
            lost = _add(lost, carried - carried)
        return DoubleDoubleState(high, low, lost, earlier.nans + later.nans)

    @property
    def subtotal(self) -> WideSubtotal | None:
        return WideSubtotal(self.source) if self.source.kind == "float" else None

    def widen(self, state: WideState, length: int) -> DoubleDoubleState:
        lost = WideSubtotal(self.source).error_bound(state, length) + (state.low - state.low)
        has_nan = (state.greatest >> 32) > (_INFINITY_BITS >> 32)
        return DoubleDoubleState(state.high, state.low, lost, where(has_nan, state.high, 0))

    def is_exact(self, state: DoubleDoubleState) -> Lanes:
        return (state.lost == 0) | isnan(state.nans)

    def terms(self, state: DoubleDoubleState) -> list[Lanes]:
        return [state.high] if _is_known_zero(state.low) else [state.high, state.low]

    def ends(self, state: DoubleDoubleState) -> list[DoubleDoubleState]:
        margin = _margin(state.lost, state.low)
        return [state._replace(low=end) for end in (state.low - margin, state.low + margin)]

    def rounded(self, state: DoubleDoubleState) -> Lanes:
        to_odd = self.result is not FLOAT64
        return encode(_rounded_sum(state.high + 0, state.low, to_odd), self.result)


def _rounded_sum(a: Lanes, b: Lanes, to_odd: bool) -> Lanes:
    """Rounded to odd, a sum is never mistaken for a tie or an exact value of a narrower format."""
    if not to_odd:
        return _add(a, b)
    total, error = two_sum(a, b)
    is_inexact = abs(error) > 0
    overshoots = is_inexact & ((total.view(I64) ^ error.view(I64)) < 0)
    return ((total.view(I64) - overshoots.to(I64)) | is_inexact.to(I64)).view(F64)


def two_sum(a: Lanes, b: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded sum and its exact error. The error is NaN if anything is not finite."""
    if _is_known_zero(a) or _is_known_zero(b):
        return _add(a, b), constant(0, F64, a.width)
    total = a + b
    b_share = total - a
    a_share = _add_times(total, -1, b_share)
    a_error, b_error = _add_times(a, -1, a_share), _add_times(b, -1, b_share)
    return total, _add_times(a_error, 1, b_error)


def _add_times(a: Lanes, sign: int, b: Lanes) -> Lanes:
    """`a + b` or `a - b`. A multiply-add gives the same bits, and may find an idle unit."""
    if not dialect().separate_adders:
        return a + b if sign > 0 else a - b
    return multiply_add(opaque(constant(sign, F64, b.width)), b, a)


def _margin(lost: Lanes, value: Lanes) -> Lanes:
    """It covers the loss, and the rounding of `value` plus or minus the margin itself."""
    return 2 * lost + abs(value) * 2.0**-52


def _add(a: Lanes, b: Lanes) -> Lanes:
    return a if _is_known_zero(b) else b if _is_known_zero(a) else a + b


def _is_known_zero(x: Lanes) -> bool:
    """Whether it is the constant 0, as most of a lifted state is. LLVM may not drop such a term."""
    return x.parts == constant(0, F64, x.width).parts


@dataclass(frozen=True)
class _SumTally(Tally[Any]):
    reducer: _BoundedSum[Any]
    accumulator: Superaccumulator

    @property
    def words(self) -> int:
        return self.accumulator.words

    def can_add(self, state: Any) -> Lanes:
        return self.reducer.is_exact(state)

    @property
    def capacity(self) -> int:
        # A state adds less than 2^53 to a digit.
        return _CAPACITY

    def add(self, memory: Pointer, lanes: int, state: Any) -> None:
        self.accumulator.add(memory, lanes, concatenate(self.reducer.terms(state)))

    def add_elements(self, memory: Pointer, lanes: int, states: Iterable[Any], width: int) -> None:
        source = self.reducer.source
        values = (concatenate(self.reducer.terms(state)) for state in states)
        # One value at a time is cheaper to add by its exponent.
        if source.kind == "float" and source.size <= 4 and width > 1:
            self.accumulator.add_in_bins(memory, lanes, values, width, source)
            return
        for each in values:
            self.accumulator.add(memory, lanes, each, unrolled=True)

    def carry(self, memory: Pointer, lanes: int) -> None:
        self.accumulator.carry(memory, lanes)

    def state(self, memory: Pointer, lanes: int) -> Any:
        to_odd = self.reducer.result is not FLOAT64
        return self.reducer.of_value(self.accumulator.rounded(memory, lanes, to_odd))


@dataclass(frozen=True)
class Superaccumulator:
    """The small one of Neal, "Fast exact summation using small and large superaccumulators" (2015).

    Each digit has 32 bits but is kept in an int64, so carries can wait.

    Its words are the digits, least first, and then the counts of +∞ and of -∞.

    NaN counts as both. Two accumulators are added word by word.
    """

    origin: int
    """The lowest bit stands for 2 to this power."""
    digits: int

    @staticmethod
    def of(source: Format) -> Superaccumulator:
        """One with room for the sum of 2^64 values of that format, given as float64."""
        least, greatest = _exponents(source)
        # A float64's last place may lie two digits below its value.
        origin = max(least - 64, 1 - _BIAS - _FRACTION_BITS)
        return Superaccumulator(origin, (greatest + 64 - origin) // 32 + 1)

    @property
    def words(self) -> int:
        return self.digits + 2

    def add(self, memory: Pointer, lanes: int, values: Lanes, unrolled: bool = False) -> None:
        """As `Tally.add`. Each value goes into the two digits that its exponent picks."""
        with when(any_lane(~isfinite(values)), rare=True):
            self._count_infinities(memory, lanes, values)
        # What an infinity adds to the digits is never looked at.
        bits, top = values.view(I64), 32 * (self.digits - 1) - 1
        field = (bits >> _FRACTION_BITS) & 0x7FF
        magnitude = (bits & (2**_FRACTION_BITS - 1)) | where(field != 0, 2**_FRACTION_BITS, field)
        # LLVM might turn a choice by the sign into a branch, which could not be predicted.
        significand = (magnitude ^ (bits >> 63)) - (bits >> 63)
        # Only a zero can lie below the origin, and only an infinity above the top.
        place = clamp(maximum(field, 1) - (_BIAS + _FRACTION_BITS + self.origin), 0, top)
        words, shift = (place >> 5) * lanes + iota(I64, values.width) % lanes, place & 31
        pieces = (significand << shift) & _DIGIT, significand >> (32 - shift)
        for word, *amounts in each_lane(words, *pieces, unrolled=unrolled):
            for number, amount in enumerate(amounts):
                _add_to(memory + word * 8 + 8 * lanes * number, 1, amount)

    def add_in_bins(
        self, memory: Pointer, lanes: int, values: Iterable[Lanes], width: int, source: Format
    ) -> None:
        """Adds a loop's values, whose format has so few digits that registers can hold them all.

        A digit's bin is a float64 so large that its last place is that digit's unit. Adding a value
        to it rounds off what belongs to the lower bins, so no lane needs an address of its own.
        """
        least, greatest = _exponents(source)
        # The top bin must also hold the carries of all the values.
        highest = max(greatest + _CAPACITY.bit_length() + 2 - _FRACTION_BITS, least)
        units = range(least, highest + 32, 32)[::-1]
        empty = [constant(1.5 * 2.0 ** (unit + _FRACTION_BITS), F64, width) for unit in units]
        bins = [Variable(each) for each in empty]
        for rest in values:
            for bin in bins:
                total = bin.value + rest
                rest -= total - bin.value
                bin.value = total
        self._count_infinities(memory, lanes, bins[0].value)
        for unit, bin, start in zip(units, bins, empty, strict=True):
            digit = memory + 8 * lanes * ((unit - self.origin) // 32)
            _add_to(digit, lanes, bin.value.view(I64) - start.view(I64))

    def _count_infinities(self, memory: Pointer, lanes: int, values: Lanes) -> None:
        for word, is_other in enumerate((values < math.inf, values > -math.inf), self.digits):
            _add_to(memory + 8 * lanes * word, lanes, (~is_other).to(I64))

    def carry(self, memory: Pointer, lanes: int) -> None:
        """Leaves each digit below 2^32. Only the last may be negative."""
        carried, size = Variable(constant(0, I64, lanes)), 8 * lanes
        for offset in loop(0, size * (self.digits - 1), size):
            total = (memory + offset).load(I64, lanes) + carried.value
            (memory + offset).store(total & _DIGIT)
            carried.value = total >> 32
        last = memory + size * (self.digits - 1)
        last.store(last.load(I64, lanes) + carried.value)

    def rounded(self, memory: Pointer, lanes: int, to_odd: bool) -> Lanes:
        """Each sum as a float64: the nearest, or else rounded to odd."""
        top, first, second, third, rest = self._leading_digits(memory, lanes)
        high, low = two_sum(first.to(F64) * 2.0**64, second.to(F64) * 2.0**32)
        # This sum is exact. The rest is less than 1, so only its sign can affect the rounding.
        low += third.to(F64) + clamp(rest, -1, 1).to(F64) * 0.25
        exponent = self.origin + 32 * (top.to(I64) - 2)
        # The whole power of two may be out of range, but its halves are not.
        half = exponent >> 1
        finite = _rounded_sum(high, low, to_odd) * _power_of_two(half)
        finite *= _power_of_two(exponent - half)
        counts = (memory + 8 * lanes * (self.digits + n) for n in (0, 1))
        above, below = (count.load(I64, lanes) != 0 for count in counts)
        return where(
            above & below, math.nan, where(above, math.inf, where(below, -math.inf, finite))
        )

    def _leading_digits(self, memory: Pointer, lanes: int) -> list[Lanes]:
        """The place of a sum's leading digit, three digits from there, and the next that is not 0.

        The digits are carried so as to lie between -2^31 and 2^31. Then any run of them has the
        sign of its first that is not 0, and one pass serves sums of both signs.
        """
        carried = Variable(constant(0, I64, lanes))
        second, third, rest, *leading = (Variable(constant(0, I32, lanes)) for _ in range(8))
        for place in loop(0, self.digits):
            total = (memory + place * (8 * lanes)).load(I64, lanes) + carried.value
            first, carried.value = total.to(I32), (total + 2**31) >> 32
            here = place.to(I32), first, second.value, third.value, rest.value
            for kept, value in zip(leading, here, strict=True):
                kept.value = where(first != 0, value, kept.value)
            rest.value = where(third.value != 0, third.value, rest.value)
            second.value, third.value = first, second.value
        return [each.value for each in leading]


def _exponents(source: Format) -> tuple[int, int]:
    """Every value is a multiple of 2 to the first power, and less than 2 to the second."""
    if source.kind != "float":
        return 0, 64
    return 1 - source.bias - source.fraction_bits, math.frexp(source.max_value)[1]


def _add_to(words: Pointer, lanes: int, amounts: Lanes) -> None:
    """Adds to `lanes` adjacent words. Any further amounts go round again."""
    while (half := amounts.width // 2) >= lanes:
        amounts = amounts[:half] + amounts[half:]
    words.store(words.load(I64, lanes) + amounts)


def _power_of_two(exponent: Lanes) -> Lanes:
    return ((exponent + _BIAS) << _FRACTION_BITS).view(F64)
