"""How a target walks a kernel's grid of work."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lanewise.lang import (
    I64,
    U32,
    Lanes,
    Type,
    Variable,
    constant,
    loop,
    minimum,
    when,
    where,
    while_,
)

# A device's threads are launched in groups of this many.
GROUP = 256
# This many neighbouring threads of an NVIDIA GPU run in step, and load memory together.
WARP = 32


class Run(NamedTuple):
    """Positions `start` to `stop` along a grid's last axis, at `outer` on the others."""

    outer: tuple[Lanes, ...]
    start: Lanes
    stop: Lanes


class Grid(Protocol):
    def runs(self, extents: Sequence[Lanes], grain: int) -> Iterator[Run]:
        """Loops over this thread's share. Work is dealt in items of `grain` positions."""


def count_items(extents: Sequence[int], grain: int) -> int:
    """How many items `Grid.runs` deals out."""
    return math.prod(extents[:-1]) * -(-extents[-1] // grain)


@dataclass(frozen=True)
class RangeGrid:
    """A CPU thread has a range of items, and walks it in runs as long as possible."""

    begin: Lanes
    end: Lanes | None
    """None for the end of the grid."""

    def runs(self, extents: Sequence[Lanes], grain: int) -> Iterator[Run]:
        *outer, length = extents
        per_row, items = _measure(extents, grain)
        end = items if self.end is None else self.end
        if not outer:
            yield Run((), self.begin * grain, minimum(end * grain, length))
            return
        item = Variable(self.begin)
        # Each turn takes one part of a row or many whole ones, so few divisions are needed.
        with while_(lambda: item.value < end):
            *plane, first_row, first = unravel(item.value, [*outer, per_row])
            left = end - item.value
            taken = minimum(per_row - first, left)
            rows = where(taken == per_row, minimum(left // per_row, outer[-1] - first_row), 1)
            start, stop = first * grain, minimum((first + taken) * grain, length)
            for row in loop(first_row, first_row + rows):
                yield Run((*plane, row), start, stop)
            item.value += rows * taken


class WholeGrid:
    """One thread does all the work, in plain nested loops that need no division."""

    def __init__(self, counter: Type) -> None:
        """Every extent must fit the type of the loops' counters."""
        self._counter = counter

    def runs(self, extents: Sequence[Lanes], grain: int) -> Iterator[Run]:
        first, *inner = extents
        if not inner:
            yield Run((), constant(0, I64), first)
            return
        for index in loop(0, constant(first, I64).to(self._counter)):
            for run in self.runs(inner, grain):
                yield run._replace(outer=(index.to(I64), *run.outer))


@dataclass(frozen=True)
class ThreadGrid:
    """A device thread takes one item, next to its neighbours' items."""

    thread: Lanes
    barrier: Callable[[], object]
    """Traces a wait for the `GROUP` threads launched with this one, and for their stores."""
    warp: int = 1
    """How many neighbouring threads can exchange registers."""
    shuffle: Callable[[Lanes, Lanes], Lanes] | None = None
    """Gives the uint32 of the thread whose number is this one's xor a distance below `warp`."""

    def exchanged(self, x: Lanes, distance: Lanes) -> Lanes:
        """As `shuffle`, for one lane of any type. Every thread of the warp must call it."""
        assert self.shuffle is not None
        bits = x.view(x.type.unsigned)
        moved = constant(0, bits.type)
        for shift in range(0, x.type.bits, U32.bits):
            moved |= self.shuffle((bits >> shift).to(U32), distance).to(bits.type) << shift
        return moved.view(x.type)

    def runs(self, extents: Sequence[Lanes], grain: int) -> Iterator[Run]:
        *outer, length = extents
        per_row, items = _measure(extents, grain)
        with when(self.thread < items):
            *index, column = unravel(self.thread, [*outer, per_row])
            start, stop = column * grain, column * grain + grain
            # Told plainly that a run is one position, LLVM drops the loop over it.
            yield Run(tuple(index), start, stop if grain == 1 else minimum(stop, length))


def _measure(extents: Sequence[Lanes], grain: int) -> tuple[Lanes, Lanes]:
    per_row = (extents[-1] + (grain - 1)) // grain
    return per_row, math.prod(extents[:-1], start=constant(1, I64)) * per_row


def unravel(number: Lanes, extents: Sequence[Lanes]) -> list[Lanes]:
    """The index at a row-major position."""
    index = []
    for extent in reversed(extents[1:]):
        index.append(number % extent)
        number = number // extent
    return [number, *reversed(index)]
