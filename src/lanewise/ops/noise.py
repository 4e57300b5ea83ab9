"""The rules that keep noise from repeating by accident. They hold for any operator with a seed.

A draw with no seed, or with a Generator, must be new at each run, so nothing may keep its seed.
Two seeded draws of one fused function must not use the same random numbers.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lanewise.kernels.descriptions import Sample
from lanewise.ops.declaration import CheckedCall


@dataclass(frozen=True)
class SharedSeed:
    """A seed whose noise several draws of one fused function share on purpose."""

    seed: int

    def __index__(self) -> int:
        return operator.index(self.seed)


def is_fresh(seed: Any) -> bool:
    """Whether it stands for other noise each time that it is used."""
    if seed is None or type(seed) is int:
        return seed is None
    return isinstance(seed, np.random.Generator | np.random.BitGenerator)


class TracedDraw(NamedTuple):
    """One call of an operator that draws noise, in a fused function."""

    name: str
    place: str
    """The user's file and line."""
    checked: CheckedCall
    arguments: Mapping[str, Any]
    """Its seed, stream and offset."""
    slots: Sequence[tuple[int, int]]
    """Pairs of a place among the trace's words, and which of the draw's words goes there."""

    def overlaps(self, other: TracedDraw) -> bool:
        """Whether the two have an index in common."""
        (frame, box), (other_frame, other_box) = self._box(), other._box()
        if (frame, self.arguments["offset"]) != (other_frame, other.arguments["offset"]):
            box, other_box = [self._span()], [other._span()]
        pairs = zip(box, other_box, strict=True)
        return all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs)

    def _box(self) -> tuple[tuple[int, ...], list[range]]:
        """The shape in which its indices count, and the part of it that is drawn."""
        sample, shape = self.checked.description, self.checked.outputs[0].shape
        if isinstance(sample, Sample) and sample.frame and sample.origin:
            pairs = zip(sample.origin, shape, strict=True)
            return sample.frame, [range(start, start + extent) for start, extent in pairs]
        return shape, list(map(range, shape))

    def _span(self) -> range:
        """From its first index to its last."""
        first = last = 0
        for extent, part in zip(*self._box(), strict=True):
            if not part:
                return range(0)
            first, last = first * extent + part[0], last * extent + part[-1]
        offset = operator.index(self.arguments["offset"])
        return range(offset + first, offset + last + 1)


class Noise:
    """The draws of one run of a fused function."""

    def __init__(self, defers: bool) -> None:
        """With `defers`, the run advances no Generator, so it can be dropped or repeated."""
        self._defers = defers
        self.fresh: list[TracedDraw] = []
        """The draws that must be new at each run."""
        self.deferred: list[TracedDraw] = []
        """Those of them whose words are still to be drawn."""
        self._seeded: dict[tuple[Any, ...], list[TracedDraw]] = {}

    def words_of(self, draw: TracedDraw, is_shared: bool) -> tuple[int, ...]:
        """Adds a draw. Raises `TypeError` if it would repeat the noise of an earlier one."""
        seed, *others = draw.arguments.values()
        is_deferred = seed is None or (self._defers and is_fresh(seed))
        words = draw.checked.words(0 if is_deferred else seed, *others)
        if not words:
            return words  # With these options the operator draws nothing.
        if is_fresh(seed):
            self.fresh.append(draw)
            self.deferred += [draw] * is_deferred
        elif not is_shared:
            # Each operator has random numbers of its own, whatever the seed and the stream.
            same_stream = self._seeded.setdefault((draw.name, *words[:2]), [])
            if earlier := next(filter(draw.overlaps, same_stream), None):
                raise TypeError(
                    f"{draw.place}: this {draw.name} would repeat the noise of the one at "
                    f"{earlier.place}, since both have seed={words[0]} and stream={words[1]}; give "
                    "each its own stream, or write seed=lw.SharedSeed(seed) to share it on purpose"
                )
            same_stream.append(draw)
        return words

    def filled(self, words: Sequence[int]) -> tuple[int, ...]:
        """The trace's words for one call, with new seeds for the deferred draws."""
        filled = list(words)
        for draw in self.deferred:
            drawn = draw.checked.words(*draw.arguments.values())
            for place, number in draw.slots:
                filled[place] = drawn[number]
        return tuple(filled)
