"""The right answer of `quantize`, and why a result differs from it.

A quantizer shows the result of each of its stages: the global scale, the scales, the zero points
and the codes. So each stage is judged given what the quantizer itself made of the earlier ones. A
fault is then blamed only on its own stage, and two faults do not hide each other's causes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lanewise.formats import FORMATS
from lanewise.peers.arguments import QuantizeArguments, part_names
from lanewise.peers.base import Array
from lanewise.reference import same_bits
from lanewise.reference.quantization import reduce_blocks
from lanewise.testing.definition.expected import Expected, Index, Mask, Outputs, element, show
from lanewise.testing.families.quantization import mistakes
from lanewise.testing.families.quantization.mistakes import RIGHT, Candidate, Mistake, only
from lanewise.testing.families.quantization.numbers import Numbers, by_byte, differ, unequal

# With more mistakes in one stage, some combination would fit a few wrong values by chance.
_MOST_MISTAKES = 2


class Departure(NamedTuple):
    """One stage's difference from the reference."""

    elements: Mask
    explanations: list[frozenset[Mistake]]
    """Each smallest set of mistakes that reproduces the stage exactly. There may be none."""


@dataclass(frozen=True)
class ExpectedQuantized(Expected):
    call: QuantizeArguments
    is_exact: bool
    """If not, a block of zeros need only decode to zeros, and codes under a NaN scale are free."""
    _departures: dict[bytes, list[Departure]] = field(default_factory=dict)

    def numbers(self, outputs: Outputs) -> Numbers:
        return Numbers.of(outputs, self.call.scheme, self.call.x.shape)

    def magnitudes(self) -> Array:
        """The greatest magnitude of each block."""
        return reduce_blocks(np.maximum, np.abs(self.call.x.astype(np.float32)), self.call.scheme)

    def wrong_elements(self, actual: Outputs) -> Mask:
        ours, theirs = self.numbers(self.arrays), self.numbers(actual)
        wrong = ours.differences(theirs)
        if self.is_exact or self.call.scales is not None:
            return wrong
        wrong = np.where(ours.spread(self.magnitudes() == 0), theirs.decoded() != 0, wrong)
        return wrong & ~ours.spread(np.isnan(ours.scales) & np.isnan(theirs.scales))

    def missed(self, actual: Outputs) -> Mask:
        if _joined(actual) == _joined(self.arrays):
            return np.zeros(actual[0].shape, bool)
        missed = by_byte(self.wrong_elements(actual), self.call.scheme)
        if self.is_exact:  # The padding of an odd row and the spare bits of a code count too.
            missed = missed | ~same_bits(self.arrays[0], actual[0])
        return missed

    def summary(self, wrong: Mask) -> str:
        unit = "pairs of codes" if self.call.scheme.bits == 4 else "codes"
        return f"{np.count_nonzero(wrong):,} of {wrong.size:,} {unit} differ, or their scales do"

    def contrast(self, actual: Outputs, index: Index) -> tuple[str, str]:
        """The earliest stage that differs at this place."""
        scheme, shape = self.call.scheme, self.call.x.shape
        firsts = range(2 * index[-1], 2 * index[-1] + 2) if scheme.bits == 4 and index else ()
        places = [(*index[:-1], column) for column in firsts if column < shape[-1]] or [index]
        wrong = self.wrong_elements(actual)
        place = next((each for each in places if wrong[each]), places[0])
        block = tuple(np.floor_divide(place, scheme.block_shape(shape)).astype(int).tolist())
        per_block = list(zip(part_names(scheme), self.arrays, actual, strict=False))[1:]
        for name, want, got in reversed(per_block) if scheme.has_global_scale else per_block:
            want, got = (element(part, block if part.ndim else ()) for part in (want, got))
            if not same_bits(want, got):
                label = name.replace("_", " ").removesuffix("s")
                return f"{label} {show(want)}", f"{label} {show(got)}"

        def code(outputs: Outputs) -> str:
            byte = element(outputs[0], index).tobytes()[::-1].hex()
            return f"code {self.numbers(outputs).codes[place]:g} (stored in 0x{byte})"

        return code(self.arrays), code(actual)

    def departures(self, actual: Outputs) -> list[Departure]:
        key = _joined(actual)
        if key not in self._departures:
            self._departures[key] = [each for each in self._stages(actual) if each.elements.any()]
        return self._departures[key]

    def _stages(self, actual: Outputs) -> Iterator[Departure]:
        x, scheme = self.call.x, self.call.scheme
        everywhere = np.ones(x.shape, bool)
        layout, theirs = self._likeliest_layout(actual)
        if layout:
            yield Departure(everywhere, [layout])
        if self.call.scales is not None:
            ours = self.numbers(self.arrays)
            yield Departure(theirs.spread(differ(ours.scales, theirs.scales)), [])
            is_nan = np.isnan(x.astype(np.float32))
            yield Departure(is_nan & differ(ours.codes, theirs.codes), [only(Mistake.NAN_CODE)])
            yield from _codes(x, theirs, ~is_nan, is_inverted=False)
            return

        magnitudes = self.magnitudes()
        is_finite, is_zero = np.isfinite(magnitudes), magnitudes == 0
        is_inverted = False
        if scheme.has_global_scale and not is_zero.all():
            fits = _fitting(mistakes.global_scales(x), theirs.global_scale, np.ones((), bool))
            is_inverted = only(Mistake.INVERTED_GLOBAL) in fits
            is_degenerate = np.isnan(theirs.global_scale) or theirs.global_scale in (0, 1, np.inf)
            if not fits and not is_finite.all() and is_degenerate:
                yield Departure(everywhere, [only(Mistake.SPOILT_GLOBAL)])
                return
            if fits != [RIGHT]:
                yield Departure(everywhere, fits)

        lacks_nan = theirs.spread(~is_finite & ~np.isnan(theirs.scales))
        yield Departure(lacks_nan, [only(Mistake.NOT_FINITE)])
        yield from _zero_blocks(theirs, is_zero)

        is_measured = is_finite & ~is_zero
        candidates = list(mistakes.scales(x, theirs, is_inverted))
        yield from _per_block(candidates, theirs.scales, is_measured, theirs)
        is_usable = is_measured & np.isfinite(theirs.scales) & (theirs.scales > 0)
        if not scheme.symmetric:
            candidates = list(mistakes.zero_points(x, theirs))
            # Under a scale so large that the whole block decodes to zero, any zero point serves.
            is_kept = reduce_blocks(np.logical_or, theirs.decoded() != 0, scheme)
            is_kept |= theirs.scales == self.numbers(self.arrays).scales
            yield from _per_block(candidates, theirs.zero_points, is_usable & is_kept, theirs)
        elif scheme.measures_zero_points:
            is_off_centre = theirs.zero_points != 2 ** (scheme.bits - 1)
            yield Departure(theirs.spread(is_usable & is_off_centre), [])
        yield from _codes(x, theirs, theirs.spread(is_usable), is_inverted)

    def _likeliest_layout(self, actual: Outputs) -> tuple[frozenset[Mistake], Numbers]:
        """The reading of the stored codes that is nearest. The later stages put it to the test."""
        ours = self.numbers(self.arrays)
        readings = [
            (layout, self.numbers((bits, *actual[1:])))
            for layout, bits in mistakes.layouts(actual[0], self.call.scheme)
        ]
        return min(readings, key=lambda each: np.nansum(np.abs(each[1].codes - ours.codes)))


def _joined(outputs: Outputs) -> bytes:
    return b"".join(array.tobytes() for array in outputs)


def _fitting(candidates: Iterable[Candidate], seen: Array, where: Mask) -> list[frozenset[Mistake]]:
    """The smallest sets of mistakes that give exactly what was seen."""
    fits = [names for names, numbers in candidates if not (unequal(numbers, seen) & where).any()]
    fewest = min([*map(len, fits), _MOST_MISTAKES])
    return list(dict.fromkeys(names for names in fits if len(names) == fewest))


def _per_block(
    candidates: list[Candidate], seen: Array, where: Mask, theirs: Numbers
) -> Iterator[Departure]:
    right = next(numbers for names, numbers in candidates if names == RIGHT)
    wrong = unequal(right, seen) & where
    if wrong.any():
        yield Departure(theirs.spread(wrong), _fitting(candidates, seen, where))


def _zero_blocks(theirs: Numbers, is_zero: Mask) -> Iterator[Departure]:
    wrong = theirs.spread(is_zero) & (theirs.decoded() != 0)
    has_number = theirs.spread(np.isfinite(theirs.scales) & np.isfinite(theirs.global_scale))
    is_zero_step = theirs.spread((theirs.scales == 0) | (theirs.global_scale == 0))
    yield Departure(wrong & ~has_number, [only(Mistake.ZERO_BLOCK_SCALE)])
    yield Departure(wrong & has_number & is_zero_step, [only(Mistake.ZERO_BY_ZERO)])
    yield Departure(wrong & has_number & ~is_zero_step, [])


def _codes(x: Array, theirs: Numbers, where: Mask, is_inverted: bool) -> Iterator[Departure]:
    scheme = theirs.scheme
    if not scheme.is_integer and FORMATS[scheme.element].specials != "fnuz":
        is_flipped = np.signbit(theirs.codes) != np.signbit(x.astype(np.float32))
        yield Departure(where & (theirs.codes == 0) & is_flipped, [only(Mistake.ZERO_SIGN)])
    ((_, right),) = mistakes.codes(x, theirs, is_inverted, count=0)
    wrong = unequal(right, theirs.codes) & where
    if not wrong.any():
        return
    for count in range(1, _MOST_MISTAKES + 1):
        if fits := _fitting(mistakes.codes(x, theirs, is_inverted, count), theirs.codes, where):
            break
    yield Departure(wrong, fits)


@dataclass(frozen=True)
class Explained(Expected):
    """Any result whose every departure is explained, and one of them by this mistake."""

    right: ExpectedQuantized
    mistake: Mistake

    def missed(self, actual: Outputs) -> Mask:
        departures = self.right.departures(actual)
        is_explained = all(each.explanations for each in departures)
        is_made = any(self.mistake in names for each in departures for names in each.explanations)
        return np.full(actual[0].shape, not (is_explained and is_made))
