"""The Poisson kernel of a CPU: blocks pass through buffers, and hard samples wait in a queue.

Positions are numbered in the output's memory order. The rates, the indices and the output each
walk a block by loops of their own, so short rows or odd strides in one do not slow the others,
and the arithmetic always runs on whole vectors. Each stage of it is a loop of its own too, short
enough to stay in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple

from lanewise.kernels.access import Access, storage_type
from lanewise.kernels.launch import N, P
from lanewise.kernels.philox import HIGH, Key
from lanewise.kernels.poisson.exact import settle
from lanewise.kernels.poisson.screen import (
    SUMMED_BELOW,
    UNDECIDED,
    by_expansion,
    by_summing,
    is_summed,
    normal_quantile,
)
from lanewise.kernels.sampling.buffers import BATCH, BLOCK, MARGIN, Copy, Positions, buffer, pad
from lanewise.kernels.sampling.words import (
    consecutive_words,
    scattered_words,
    write_indices,
)
from lanewise.kernels.schedules.map import MapArguments
from lanewise.kernels.schedules.sample import Indices
from lanewise.lang import (
    F32,
    I32,
    I64,
    U32,
    U64,
    Lanes,
    Pointer,
    Variable,
    any_lane,
    constant,
    loop,
    mask_bits,
    maximum,
    minimum,
    otherwise,
    signbit,
    trailing_zeros,
    when,
    while_,
)
from lanewise.targets.grid import Grid


class BlockArguments(NamedTuple, Generic[N, P]):
    key: Key[N]
    size: N
    indices: Indices[N]
    rates: MapArguments[N, P]
    counts: MapArguments[N, P]
    settled: MapArguments[N, P]


@dataclass(frozen=True)
class PoissonBlocks:
    rates: Copy
    counts: Copy
    settled: Copy
    consecutive: bool
    """Whether indices come in runs, so that all four words of a Philox block are of use."""
    one_rate: bool
    lanes: int
    """How many 32-bit lanes a vector has."""

    def trace(self, grid: Grid, arguments: BlockArguments[Lanes, Pointer]) -> None:
        stages = _Stages(self, arguments)
        for _, start, stop in grid.runs([arguments.size], MARGIN):
            for begin in loop(start, stop, BLOCK):
                block = Positions(begin, minimum(begin + BLOCK, stop))
                stages.screen(block)
                with when((stages.waiting.value >= BATCH) | (block.end == stop)):
                    stages.settle()


_Rates = Callable[[Lanes, int], Lanes]
"""Loads some of a block's rates. It gives one lane where all have the same."""


class _Stages:
    def __init__(self, kernel: PoissonBlocks, arguments: BlockArguments[Lanes, Pointer]) -> None:
        self.kernel, self.arguments = kernel, arguments
        self.widened = kernel.rates.kernel.accesses[-1].format
        self.type = storage_type(self.widened)
        self.tile = 4 * kernel.lanes if kernel.lanes > 1 else 1
        self.rates, self.words, self.counts = (buffer(n) for n in (self.type.size, 4, 4))
        self.indices, self.queued_positions = buffer(8), buffer(8)
        self.queued_rates = buffer(self.type.size)
        self.waiting = Variable(constant(0, I64))

    def screen(self, block: Positions) -> None:
        self._draw_words(block)
        rates, size, tile = self._fetch_rates(block), block.size, self.tile
        small, large = self._kinds(rates, size)
        with when(large):
            for _, words, counts in self._tiles(size):
                counts.store(normal_quantile(words.load(U32, tile)))
            for at, _, counts in self._tiles_fetching_output(block):
                counts.store(by_expansion(rates(at, tile), counts.load(F32, tile)))
        with otherwise():
            for _, _, counts in self._tiles(size):
                counts.store(constant(UNDECIDED, I32, tile))
        with when(small):
            for at, words, counts in self._tiles_fetching_output(block):
                with when(any_lane(is_summed(rates(at, tile)))):
                    summed = by_summing(rates(at, tile), words.load(U32, tile))
                    counts.store(summed & counts.load(I32, tile))
        self._enqueue(block, rates)
        self.kernel.counts.run(block, self.counts, self.arguments.counts)

    def settle(self) -> None:
        """Computes the queued samples exactly. Each count overwrites its index in the buffer."""
        type, waiting, tile = self.type, self.waiting.value, self.kernel.lanes
        for slot, span in self._queue():
            write_indices(self.arguments.indices, span, slot, 1)
        pad(self.indices + waiting * 8, constant(0, U64, tile))
        pad(self.queued_rates + waiting * type.size, constant(-1, type, tile))
        for at in loop(0, waiting, tile):
            rates = (self.queued_rates + at * type.size).load(type, tile)
            slot = self.indices + at * 8
            slot.store(settle(self.arguments.key, slot.load(U64, tile), rates))
        for slot, span in self._queue():
            self.kernel.settled.run(span, slot, self.arguments.settled)
        self.waiting.value = 0

    def _tiles(self, size: Lanes) -> Iterator[tuple[Lanes, Pointer, Pointer]]:
        for at in loop(0, size, self.tile):
            yield at, self.words + at * 4, self.counts + at * 4

    def _tiles_fetching_output(self, block: Positions) -> Iterator[tuple[Lanes, Pointer, Pointer]]:
        """Prefetches the output here, because the Philox loop has time to fetch only the rates."""
        for at, words, counts in self._tiles(block.size):
            self.kernel.counts.prefetch(block.begin + at, self.tile, self.arguments.counts)
            yield at, words, counts

    def _draw_words(self, block: Positions) -> None:
        key, indices, lanes = self.arguments.key, self.arguments.indices, self.kernel.lanes
        if self.kernel.consecutive:
            consecutive_words(key, HIGH, indices, block, self.words, lanes, self._prefetch)
        else:
            write_indices(indices, block, self.indices, lanes)
            scattered_words(key, HIGH, self.indices, block.size, self.words, lanes)
        pad(self.words + block.size * 4, constant(2**31, U32, self.tile))

    def _prefetch(self, start: Lanes, count: int) -> None:
        """Philox reads no memory, so it is a good time to fetch the next block's rates."""
        self.kernel.rates.prefetch(start + BLOCK, count, self.arguments.rates)

    def _fetch_rates(self, block: Positions) -> _Rates:
        copy, arguments, type = self.kernel.rates, self.arguments.rates, self.type
        if self.kernel.one_rate:
            copy.one_by_one().run(Positions(block.begin, block.begin + 1), self.rates, arguments)
            rate = self.rates.load(type)
            return lambda at, width: rate
        usable_in_place = copy.dense and copy.access == Access(self.widened)
        address = Variable(copy.place(block.begin, arguments).address)
        with when((block.size % self.tile != 0) | (not usable_in_place)):
            copy.run(block, self.rates, arguments)
            pad(self.rates + block.size * type.size, self.rates.load(type).spread(self.tile))
            address.value = self.rates.address
        first = Pointer.at(address.value)
        return lambda at, width: (first + at * type.size).load(type, width)

    def _kinds(self, rates: _Rates, size: Lanes) -> tuple[Lanes, Lanes]:
        """Whether the block has any rate to sum, and any to expand."""
        if self.kernel.one_rate:
            return rates(size, 1) < SUMMED_BELOW, rates(size, 1) >= SUMMED_BELOW
        tile = max(self.tile * 4 // self.type.size, 1)
        least, greatest = (Variable(constant(n, self.type, tile)) for n in (SUMMED_BELOW, 0))
        for at in loop(0, size, tile):
            least.value = minimum(rates(at, tile), least.value)
            greatest.value = maximum(rates(at, tile), greatest.value)
        return any_lane(least.value < SUMMED_BELOW), any_lane(greatest.value >= SUMMED_BELOW)

    def _enqueue(self, block: Positions, rates: _Rates) -> None:
        """Queues the undecided samples with their rates, which the output may soon overwrite."""
        for at, _, counts in self._tiles(block.size):
            undecided = Variable(mask_bits(signbit(counts.load(I32, self.tile))))
            with while_(lambda: undecided.value != 0):  # noqa: B023
                place, slot = at + trailing_zeros(undecided.value).view(I64), self.waiting.value
                (self.queued_positions + slot * 8).store(block.begin + place)
                (self.queued_rates + slot * self.type.size).store(rates(place, 1))
                self.waiting.value += (place < block.size).to(I64)
                undecided.value &= undecided.value - 1

    def _queue(self) -> Iterator[tuple[Pointer, Positions]]:
        for at in loop(0, self.waiting.value):
            position = (self.queued_positions + at * 8).load(I64)
            yield self.indices + at * 8, Positions(position, position + 1)
