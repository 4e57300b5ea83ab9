"""Drawing a count as the least k with P(X ≤ k) ≥ u: what does not depend on the distribution.

The fast step is a screen. It works in float32 from the high word of u, and decides a count only
where its margin proves that the exact step would agree. The exact step settles the rest in float64,
from all 64 bits, by correctly rounded and unfused operations. Each sums the terms if the mean is
small, and otherwise corrects the normal quantile. docs/count-bounds.md derives every bound.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from lanewise.formats import FORMATS, Format
from lanewise.kernels.cast import Cast
from lanewise.kernels.elementary import polynomial
from lanewise.kernels.sampling.coefficients import FINE_NORMAL, ROUGH_NORMAL
from lanewise.kernels.sampling.elementary import log, nearest
from lanewise.kernels.sampling.philox import Key, word_at
from lanewise.kernels.sampling.sampler import Batch, Column, Constraint, Sampler
from lanewise.lang import (
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    Lanes,
    Type,
    Variable,
    all_ones,
    any_lane,
    constant,
    interleave,
    maximum,
    minimum,
    multiply_add,
    otherwise,
    signbit,
    sqrt,
    table,
    when,
    where,
    while_,
)

UNDECIDED = INVALID = -1
"""All its bits are set. At most one of the screen's methods decides a count, so `&` joins them."""

# The screen sums below the first of these means, and expands from there to the second.
SUMMED_BELOW, EXPANDED_BELOW = 8, 2**29
LEAST_TAIL = 2.0**-12
_MOST_SCREENED_TERMS = 28
# A mispredicted branch costs more than a few terms that were not needed.
_FIRST_TERMS, _TERMS_A_TURN = 8, 4


class RoughQuantile(NamedTuple):
    """The continuous quantile is `whole + 1/2 + excess`, give or take `margin`."""

    whole: Lanes
    excess: Lanes
    margin: Lanes

    def floor(self) -> Lanes:
        """The count. A margin of NaN leaves it undecided."""
        offset, rest = nearest(self.excess)
        return where(abs(rest) + self.margin < 0.5, self.whole + offset, UNDECIDED)


@dataclass(frozen=True)
class CountSampler(Sampler):
    formats: tuple[Format, ...]
    """Those of the parameters."""
    result: Format
    marks_invalid: bool
    """Whether invalid parameters give NaN or -1, rather than ending the call."""

    kinds: ClassVar[tuple[int, int]]
    lane_bytes = 4

    @property
    @abstractmethod
    def domain(self) -> Sequence[Constraint]: ...

    @abstractmethod
    def screen(self, batch: Batch) -> Column:
        """The int32 counts, or `UNDECIDED`, which invalid parameters always get."""

    @abstractmethod
    def quantile(self, high: Lanes, low: Lanes, *parameters: Lanes) -> Lanes:
        """The int64 count for the uniform with these two words, or `INVALID`."""

    @property
    def widenings(self) -> list[Cast]:
        """They keep every valid parameter exactly, and every invalid one invalid."""
        return [
            Cast(format, FORMATS["int64"], saturate=True)
            if format.is_integer and format.size > 2
            else Cast(format, FORMATS["float64" if format.size == 8 else "float32"])
            for format in self.formats
        ]

    @property
    def rules(self) -> Sequence[Constraint]:
        return () if self.marks_invalid else self.domain

    @property
    def on_invalid(self) -> str:
        return "An invalid parameter gives NaN or -1." if self.marks_invalid else super().on_invalid

    def draw(self, batch: Batch) -> None:
        counts = self.screen(batch)
        for _ in batch.tiles():
            batch.finish(self._stored("int32", counts.value), signbit(counts.value))

    def settle(self, key: Key[Lanes], index: Lanes, *parameters: Lanes) -> Lanes:
        high, low = (word_at(key, index, kind) for kind in self.kinds)
        count = self.quantile(high, low, *parameters)
        if not self.result.part.has_nan:
            return self._stored("int64", count)
        nan = self._stored("float32", constant(math.nan, F32, count.width))
        return where(
            interleave(*[count] * self.result.parts) < 0, nan, self._stored("int64", count)
        )

    def _stored(self, source: str, count: Lanes) -> Lanes:
        return Cast(FORMATS[source], self.result, saturate=True)(count)


def screen_by_mean(
    batch: Batch,
    mean: Column,
    high: Column,
    expanded: Callable[[Lanes], Lanes],
    summed: Callable[[], Lanes],
) -> Column:
    """Runs each of the screen's methods only if the batch needs it. `expanded` is given Φ⁻¹(u)."""
    counts, (least, greatest) = batch.column(I32), batch.extremes(mean)
    with when(any_lane(greatest >= SUMMED_BELOW)):
        for _ in batch.tiles():
            counts.value = rough_normal_quantile(high.value).view(I32)
        for _ in batch.tiles(prefetch=True):
            counts.value = expanded(counts.value.view(F32))
    with otherwise():
        for _ in batch.tiles():
            counts.value = constant(UNDECIDED, I32)
    with when(any_lane(least < SUMMED_BELOW)):
        for _ in batch.tiles(prefetch=True):
            with when(any_lane(is_summed(mean.value))):
                counts.value &= summed()
    return counts


def is_summed(mean: Lanes) -> Lanes:
    """Whether the mean is at least 0 and below `SUMMED_BELOW`.

    As unsigned integers, negative floats and NaN are all too large. Adding 0 turns -0 into +0.
    """
    return (mean + 0).to(F32).view(U32) < constant(SUMMED_BELOW, F32).view(U32)


def is_expanded(mean: Lanes) -> Lanes:
    low, high = (constant(end, F32).view(U32) for end in (SUMMED_BELOW, EXPANDED_BELOW))
    return mean.to(F32).view(U32) - low < high - low


def screen_sum(
    first: Lanes, rates: Callable[[], Lanes], high: Lanes, wanted: Lanes, margin: float
) -> Lanes:
    """Subtracts P(X = 0), P(X = 1) and so on from u plus the margin, until that is negative.

    The count is decided if the last remainder before that was well clear of 0. `first` is the first
    term, and each further one is the one before it times the next of `rates`, over k.
    """
    # A lane that is not wanted starts from a remainder of 0, and so is left undecided.
    raised = multiply_add((high >> 1).view(I32).to(F32), 2.0**-31, margin)
    power, rest = Variable(first), Variable(where(wanted, raised, 0))
    count, least = Variable(constant(0, I32, high.width)), Variable(rest.value.view(U32))
    weights = [-1 / math.factorial(k) for k in range(_MOST_SCREENED_TERMS)]

    def take(turn: list[Lanes]) -> None:
        for weight in turn:
            rest.value = multiply_add(power.value, weight, rest.value)
            count.value += all_ones(signbit(rest.value), I32)
            least.value = minimum(least.value, rest.value.view(U32))
            power.value *= rates()
        # Subnormal numbers are slow on some processors.
        power.value = maximum(power.value, 2.0**-30)

    for start in range(0, _FIRST_TERMS, _TERMS_A_TURN):
        take([constant(weight, F32) for weight in weights[start : start + _TERMS_A_TURN]])
    taken = Variable(constant(_FIRST_TERMS, I64))
    with while_(lambda: any_lane(~signbit(rest.value)) & (taken.value < len(weights))):
        at = table(weights, F32) + taken.value * F32.size
        take([(at + k * F32.size).load(F32) for k in range(_TERMS_A_TURN)])
        taken.value += _TERMS_A_TURN
    # The clearance is 0 if the remainder never became negative.
    clearance = least.value.view(I32) & (rest.value.view(I32) >> 31)
    return where(clearance.view(F32) > 2 * margin, count.value + taken.value.to(I32), UNDECIDED)


def rough_normal_quantile(high: Lanes) -> Lanes:
    """Φ⁻¹(u), or NaN where u is within `LEAST_TAIL` of 0 or 1."""
    tail = abs(high.view(I32).to(F32)) * 2.0**-32
    product = multiply_add(-tail, tail, tail)
    above = polynomial(product, [c * 2.0**-32 for c in ROUGH_NORMAL[0]], multiply_add)
    below = polynomial(product, ROUGH_NORMAL[1], multiply_add)
    w = (high ^ (1 << 31)).view(I32).to(F32) * above / below
    return or_nan(w, tail < LEAST_TAIL)


def or_nan(x: Lanes, refused: Lanes) -> Lanes:
    return (x.view(I32) | all_ones(refused, I32)).view(F32)


def split(mean: Lanes, integer: Type, real: Type) -> tuple[Lanes, Lanes]:
    """The whole part, which must fit `integer`, and the fraction."""
    whole = mean.to(integer)
    if mean.type.kind != "float":
        return whole, constant(0, real)
    return whole, (mean - whole.to(mean.type)).to(real)


def rough_split(mean: Lanes) -> tuple[Lanes, Lanes]:
    """The whole part and the fraction, to within 2^-24, of a mean below `EXPANDED_BELOW`."""
    if mean.type == F64:
        # This sum's significand is the mean in fixed point, which spares three slow conversions.
        fixed, one = (mean + EXPANDED_BELOW).view(U64), constant(1, F32)
        fraction = ((fixed.to(U32) & (2**23 - 1)) | one.view(U32)).view(F32) - one
        return (fixed >> 23).to(I32) & (EXPANDED_BELOW - 1), fraction
    return split(mean, I32, F32)


class Tail(NamedTuple):
    """A uniform u, as the exact step takes it."""

    size: Lanes
    """The lesser of u and 1 - u, which keeps both tails equally precise."""
    is_upper: Lanes

    @staticmethod
    def of(high: Lanes, low: Lanes) -> Tail:
        upper = signbit(high)
        flip = all_ones(upper, high.type)
        size = ((high ^ flip).to(F64) * 2.0**32 + ((low ^ flip).to(F64) + 0.5)) * 2.0**-64
        return Tail(size, upper)

    def normal_quantile(self) -> Lanes:
        depth = sqrt(-log(self.size * (1 - self.size)))
        above, below = (polynomial(depth - 3, terms) for terms in FINE_NORMAL)
        return where(self.is_upper, 0.5 - self.size, self.size - 0.5) * (above / below)

    def summed_quantile(
        self,
        first: Lanes,
        mean: Lanes,
        rate: Callable[[Lanes], Lanes],
        most_terms: int,
        greatest: Lanes | float = math.inf,
    ) -> Lanes:
        """Each tail is summed from its far end, so that it keeps its relative accuracy.

        `first` is P(X = 0), and P(X = k + 1) is P(X = k) times `rate(k)` / (k + 1). No count
        is above `greatest`.
        """
        (tail, upper), taken = self, Variable(constant(0, I64))
        k, term, total = Variable(constant(0, F64, first.width)), Variable(first), Variable(first)
        reciprocals = table([1 / n for n in range(1, most_terms + 1)], F64)

        def rising() -> Lanes:
            short_of_far_end = (k.value < mean) | (term.value > tail * 2.0**-46)
            return (upper & short_of_far_end & (k.value < greatest)) | (
                ~upper & (total.value < tail)
            )

        # A lane that stops never starts again, so all moving lanes share one k and one reciprocal.
        with while_(lambda: any_lane(rising()) & (taken.value < most_terms)):
            reciprocal = (reciprocals + taken.value * F64.size).load(F64)
            moving, ratio = rising(), rate(taken.value.to(F64)) * reciprocal
            term.value *= where(moving, ratio, 1)
            total.value += term.value
            k.value += where(moving, constant(1, F64), 0)
            taken.value += 1

        # From here `total` is P(X ≥ k).
        total.value = where(upper, term.value, 1)
        with while_(lambda: any_lane(total.value <= tail)):
            moving = total.value <= tail
            term.value *= where(moving, k.value * (1 / rate(k.value - 1)), 1)
            total.value += term.value
            k.value -= where(moving, constant(1, F64), 0)
        return k.value.to(I32).to(I64)
