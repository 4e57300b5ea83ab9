"""The search for a block's scale: a few candidates near the plain rule's, judged by their error."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from lanewise.formats import FORMATS
from lanewise.kernels.floats import FLOAT32, decode
from lanewise.kernels.quantize.codes import Encoder, as_float32_bits
from lanewise.kernels.quantize.scales import (
    E8M0_NAN,
    AsymmetricMeasure,
    Ends,
    Magnitude,
    SymmetricMeasure,
)
from lanewise.kernels.reducer import Accumulator, Elements
from lanewise.kernels.rounding import nearest_whole
from lanewise.kernels.schedules.block.panel import Blocks
from lanewise.lang import (
    F32,
    I32,
    U8,
    Lanes,
    Variable,
    clamp,
    constant,
    isfinite,
    maximum,
    minimum,
    where,
)
from lanewise.schemes import E8M0

Candidate = tuple[Lanes, ...]
"""A stored scale, and then a stored zero point if the scheme has one."""

# How many steps of an integer grid a block's extremes may lie beyond the codes. Clipping them
# costs less than the finer steps gain for the other elements.
_OVERHANGS = (0.375, 0.75, 1.125, 1.5)
# Float elements try these neighbours of the plain scale, in eighths of a binade. A larger scale
# helps because their codes lie closer together below the greatest one.
_EIGHTHS = (-2, -1, 1, 2, 3, 4, 5, 6)
# A candidate must beat the plain rule by more than the rounding errors of their float32 sums.
MARGIN = 1 - 2.0**-10


@dataclass(frozen=True)
class ScaleSearch:
    encoder: Encoder

    def choose(self, blocks: Blocks, shared: tuple[Lanes, ...]) -> Candidate:
        measure = AsymmetricMeasure(FLOAT32, self.encoder.scheme)
        ends = Accumulator(measure.identity(), blocks.width)
        for x in blocks.values():
            ends.state = measure.merge(ends.state, measure.lift(Elements((x,))))
        candidates = list(self._candidates(ends.state, shared))
        steps = [self.encoder.step(each[0], shared) for each in candidates]
        reciprocals = [1 / step for step in steps]

        # Errors are counted in steps, so that no square overflows or underflows.
        sums = [Variable(constant(0, F32, blocks.width)) for _ in candidates]
        for x, importance in blocks.weighted():
            for total, candidate, reciprocal in zip(sums, candidates, reciprocals, strict=True):
                miss = self._miss(x, reciprocal, candidate)
                total.value += miss * miss if importance is None else miss * miss * importance

        best, least = candidates[0], where(isfinite(sums[0].value), sums[0].value * MARGIN, 0)
        for total, candidate, step in list(zip(sums, candidates, steps, strict=True))[1:]:
            ratio = step * reciprocals[0]
            error = total.value * (ratio * ratio)
            is_better = error < least
            least = where(is_better, error, least)
            best = tuple(where(is_better, *pair) for pair in zip(candidate, best, strict=True))
        return best

    def _candidates(self, ends: Ends, shared: tuple[Lanes, ...]) -> Iterator[Candidate]:
        """The plain rule's comes first."""
        scheme = self.encoder.scheme
        greatest, least = ends.greatest.view(F32), ends.least.view(F32)
        if not scheme.symmetric:
            asymmetric = AsymmetricMeasure(FLOAT32, scheme)
            # With -1, values that came from a grid whose last code was unused find it again.
            for overhang in (0, -1, *_OVERHANGS):
                yield asymmetric.fit(greatest, least, overhang)
            return
        measure = SymmetricMeasure(FLOAT32, scheme)
        magnitude = maximum(ends.greatest, ends.least & (FLOAT32.sign_bit - 1))
        plain, *zero_point = measure.conclude(Magnitude(magnitude), shared)
        yield plain, *zero_point
        if scheme.scale_dtype == E8M0:
            for change in (-1, 1):
                yield (clamp(plain.to(I32) + change, 0, E8M0_NAN - 1).to(U8),)
            return
        if scheme.is_integer:
            top = (1 << (scheme.bits - 1)) - 1
            # The first two find again the scale of values that were quantized before.
            scales = [magnitude.view(F32) / top]
            scales += [
                maximum(greatest / (top + x), least / -(top + 1 + x)) for x in (0, *_OVERHANGS)
            ]
        else:
            bits = decode(plain, scheme.scale_format).view(I32)
            scales = [(bits + (n << (FLOAT32.fraction_bits - 3))).view(F32) for n in _EIGHTHS]
        for scale in scales:
            yield measure.rounded_scale(scale), *zero_point

    def _miss(self, x: Lanes, reciprocal: Lanes, candidate: Candidate) -> Lanes:
        """How many steps each value is from its code."""
        scheme = self.encoder.scheme
        if scheme.is_integer:
            zero_point = candidate[1].to(I32).to(F32) if scheme.measures_zero_points else 0
            low, high = (end - zero_point for end in scheme.code_range)
            quotient = x * reciprocal
            return quotient - nearest_whole(minimum(maximum(quotient, low), high))
        element, quotient = FORMATS[scheme.element], abs(x) * reciprocal
        within = minimum(quotient, element.max_value)
        # The last place of `shifter` is that of the element here, so adding it does the rounding.
        least_normal = as_float32_bits(1 << element.fraction_bits, element)
        exponent = maximum(within.view(I32) & (FLOAT32.max_code + 1), least_normal)
        dropped = FLOAT32.fraction_bits - element.fraction_bits
        shifter = (exponent + (dropped << FLOAT32.fraction_bits)).view(F32)
        return quotient - (within + shifter - shifter)
