"""The kernels that draw a variate for each element, and store what a body makes of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple

from lanewise.kernels.access import storage_type
from lanewise.kernels.body import apply_body
from lanewise.kernels.launch import CACHE_LINE, N, P, advanced
from lanewise.kernels.philox import Key
from lanewise.kernels.sampling.buffers import BLOCK, MARGIN, Positions, buffer, pad
from lanewise.kernels.sampling.threads import load_tile, pick, tile_words
from lanewise.kernels.sampling.variate import Variate
from lanewise.kernels.sampling.words import consecutive_words, scattered_words, write_indices
from lanewise.kernels.schedules.map import MapArguments, MapKernel
from lanewise.kernels.schedules.sample import Indices, index_at
from lanewise.lang import (
    MASK,
    U32,
    Lanes,
    Pointer,
    Variable,
    any_lane,
    constant,
    loop,
    minimum,
    otherwise,
    when,
    where,
)
from lanewise.targets.grid import Grid

DRAWS = 0
"""Which input of the elementwise kernel the variate is. Its pointer is only a placeholder."""


class VariateArguments(NamedTuple, Generic[N, P]):
    key: Key[N]
    size: N
    indices: Indices[N]
    elementwise: MapArguments[N, P]


_Arguments = VariateArguments[Lanes, Pointer]


@dataclass(frozen=True)
class VariateBlocks:
    """The CPU kernel. It fills a buffer with draws, and an elementwise kernel reads that.

    So the costly arithmetic always runs on whole vectors, whatever the arrays' strides are.
    """

    variate: Variate
    elementwise: MapKernel
    consecutive: bool
    """Whether indices come in runs, so that all four words of a Philox block are of use."""
    lanes: int
    """How many 32-bit lanes a vector has."""
    tile: int

    def trace(self, grid: Grid, arguments: _Arguments) -> None:
        size = self.variate.format.size
        draws = buffer(size)
        for _, start, stop in grid.runs([arguments.size], MARGIN):
            for begin in loop(start, stop, BLOCK):
                block = Positions(begin, minimum(begin + BLOCK, stop))
                self._draw(arguments, block, draws)
                pointers = list(arguments.elementwise.pointers)
                pointers[DRAWS] = draws + begin * -size
                moved = arguments.elementwise._replace(pointers=tuple(pointers))
                self.elementwise.trace(block, moved)

    def _draw(self, arguments: _Arguments, block: Positions, draws: Pointer) -> None:
        variate, tile, type = self.variate, self.tile, storage_type(self.variate.format)
        words = {half: buffer(4) for half in variate.halves}
        common, late = _common_and_late(variate)
        for half in common:
            self._fill(arguments, block, half, words[half])
        seen_rare = Variable(constant(0, MASK, tile))
        for at in loop(0, block.size, tile):
            self._prefetch(arguments.elementwise, block.begin + at)
            loaded = [(words[half] + at * 4).load(U32, tile) for half in common]
            seen_rare.value |= variate.is_rare(loaded[0])
            (draws + at * type.size).store(variate.common(*loaded))

        with when(any_lane(seen_rare.value), rare=True):
            for half in late:
                self._fill(arguments, block, half, words[half])
            # Few lanes are rare, so narrower tiles waste less work and compile faster.
            width = min(tile, self.lanes)
            for at in loop(0, block.size, width):
                high, low = ((words[half] + at * 4).load(U32, width) for half in variate.halves)
                with when(any_lane(variate.is_rare(high)), rare=True):
                    place = draws + at * type.size
                    rare, drawn = variate.rare(high, low), place.load(type, width)
                    place.store(where(variate.is_rare(high), rare, drawn))

    def _fill(self, arguments: _Arguments, block: Positions, half: int, words: Pointer) -> None:
        key, indices, lanes = arguments.key, arguments.indices, self.lanes
        if self.consecutive:
            consecutive_words(key, half, indices, block, words, lanes, lambda start, count: None)
        else:
            listed = buffer(8)
            write_indices(indices, block, listed, lanes)
            scattered_words(key, half, listed, block.size, words, lanes)
        pad(words + block.size * 4, constant(2**31, U32, self.tile))

    def _prefetch(self, arguments: MapArguments[Lanes, Pointer], position: Lanes) -> None:
        """Drawing reads no array, so it is the time to fetch those that the body will need."""
        if len(arguments.extents) > 1 or self.tile == 1:
            return
        for number, access in enumerate(self.elementwise.accesses):
            if access.step == 1 and number not in (DRAWS, self.elementwise.periodic):
                first = arguments.pointers[number] + position * access.format.size
                for byte in range(0, self.tile * access.format.size, CACHE_LINE):
                    (first + byte).prefetch()


@dataclass(frozen=True)
class VariateThreads:
    """The device kernel. A thread makes one tile of the elementwise kernel's results."""

    variate: Variate
    elementwise: MapKernel

    def trace(self, grid: Grid, arguments: _Arguments) -> None:
        kernel, given = self.elementwise, arguments.elementwise
        tile, (out,) = kernel.tile, kernel.outputs
        strides = [each[-1] for each in given.strides]
        for row, start, stop in grid.runs(given.extents, tile):
            size, first = stop - start, index_at(arguments.indices, row, start)
            arrays = zip(given.pointers, given.strides, strict=True)
            places = [advanced(pointer, (*row, start), steps) for pointer, steps in arrays]
            draws = self._draw(partial(tile_words, arguments.key, first=first, tile=tile))
            inputs = [
                draws if n == DRAWS else load_tile(access, places[n], strides[n], size, tile)
                for n, access in enumerate(kernel.inputs)
            ]
            (results,) = apply_body(kernel.body, *inputs, *given.parameters)
            with when(size == tile):
                out.store(places[-1], strides[-1], results)
            with otherwise():
                for lane in loop(0, size):
                    out.store(places[-1] + lane * strides[-1], strides[-1], pick(results, lane))

    def _draw(self, words_of: Callable[[int], Lanes]) -> Lanes:
        variate = self.variate
        common, late = _common_and_late(variate)
        words = [words_of(half) for half in common]
        draws, is_rare = Variable(variate.common(*words)), variate.is_rare(words[0])
        with when(any_lane(is_rare), rare=True):
            words += [words_of(half) for half in late]
            draws.value = where(is_rare, variate.rare(*words), draws.value)
        return draws.value


def _common_and_late(variate: Variate) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The halves that every lane needs, and those that only a rare lane does."""
    return variate.halves[: variate.common_words], variate.halves[variate.common_words :]
