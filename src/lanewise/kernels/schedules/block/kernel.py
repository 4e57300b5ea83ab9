"""The block kernel: it converts elements with their block's numbers, which it may first measure.

Lanes run along the last axis. A kernel that measures takes a strip of blocks at a time: it stores
their scales, and then converts the strip while it is still in the cache.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol

from lanewise.formats import Format
from lanewise.kernels.access import Access
from lanewise.kernels.launch import N, P, advanced
from lanewise.kernels.reducer import Accumulator, Elements, map_state
from lanewise.kernels.schedules.block.axes import DESTINATION, PER_BLOCK, SOURCE, BlockAxis
from lanewise.lang import (
    I64,
    U8,
    U16,
    Lanes,
    Pointer,
    Type,
    Variable,
    concatenate,
    constant,
    dialect,
    loop,
    maximum,
    minimum,
    otherwise,
    stack_buffer,
    when,
)
from lanewise.lang.functions import regroup
from lanewise.targets.grid import Grid


class Coder(ABC):
    """A subclass is a frozen dataclass, because it is part of the key of the compiled code."""

    @property
    @abstractmethod
    def result(self) -> Format:
        """The format of the array that is written."""

    @property
    def packs(self) -> bool:
        """Whether the low four bits of each result are stored, two to a byte."""
        return False

    @property
    def unpacks(self) -> bool:
        """Whether the source holds two elements in a byte. Each comes in a byte of its own."""
        return False

    @abstractmethod
    def factors(self, per_block: tuple[Lanes, ...], shared: tuple[Lanes, ...]) -> tuple[Any, ...]:
        """The work that is done once for a block, with one block in each lane.

        It takes the stored lanes of the arrays that have an entry for each block, and of those
        that have one entry for all. It gives a named tuple of lanes and Python numbers.
        """

    @abstractmethod
    def convert(self, source: Lanes, factors: Any) -> Lanes:
        """The lanes to store for some elements, given the factors of each one's block."""


class Measurer(Protocol):
    """A reducer that may see an element twice, and whose results are the per-block arrays."""

    def identity(self) -> Any: ...

    def lift(self, elements: Elements) -> Any: ...

    def merge(self, earlier: Any, later: Any) -> Any: ...

    def conclude(self, state: Any, shared: tuple[Lanes, ...]) -> tuple[Lanes, ...]: ...


class StripArguments(NamedTuple, Generic[N, P]):
    pointers: tuple[P, ...]
    """The source, the destination, and the arrays that have an entry for each block."""
    shared: tuple[P, ...]
    """The arrays that have one entry for all blocks."""
    axes: tuple[BlockAxis[N], ...]
    strip: N
    """How many blocks along the last axis are measured together."""


@dataclass(frozen=True)
class BlockKernel:
    coder: Coder
    measurer: Measurer | None
    accesses: tuple[Access, ...]
    shared: tuple[Access, ...]
    tiling: Tiling

    def grid(self, arguments: StripArguments[Any, Any]) -> tuple[list[Any], int]:
        """The extents and the grain of its work: strips if it measures, and else elements."""
        *outer, last = arguments.axes
        if self.measurer is None:
            return [axis.extent for axis in arguments.axes], self.tiling.grain
        strips = (last.blocks + arguments.strip - 1) // arguments.strip
        return [*(axis.blocks for axis in outer), strips], 1

    def trace(self, grid: Grid, arguments: StripArguments[Lanes, Pointer]) -> None:
        *outer, last = arguments.axes
        if self.tiling.group > 1:
            last = last._replace(block=constant(self.tiling.block, I64))
        pairs = zip(self.shared, arguments.shared, strict=True)
        shared = tuple(access.load(at, constant(0, I64), 1) for access, at in pairs)
        ahead = [constant(self.tiling.prefetch, I64)] * 2
        if self.measurer is not None:
            # Memory delivers the next strip while this one is converted.
            ahead[SOURCE] = arguments.strip * last.block * self.accesses[SOURCE].format.size
        if self.tiling.is_tall:
            ahead[DESTINATION] = outer[-1].strides[DESTINATION]

        def row_at(index: Sequence[Lanes], block: Sequence[Lanes]) -> BlockRow:
            pointers = []
            for number, pointer in enumerate(arguments.pointers):
                strides = tuple(axis.strides[number] for axis in outer)
                place = index if number < PER_BLOCK else block
                pointers.append(advanced(pointer, tuple(place), strides))
            return BlockRow(self.coder, self.accesses, self.tiling, last, pointers, shared, ahead)

        for index, start, stop in grid.runs(*self.grid(arguments)):
            if self.measurer is None:
                block = [at // axis.block for at, axis in zip(index, outer, strict=True)]
                row_at(index, block).convert(start, stop)
                continue
            blocks = last.blocks
            for strip in loop(start, stop):
                first = strip * arguments.strip
                end = minimum(first + arguments.strip, blocks)
                corner = row_at([constant(0, I64)] * len(outer), index)
                _Measuring(self.measurer, corner, outer, index).store_scales(first, end)
                for row in _rows_of(outer, index):
                    columns = first * last.block, minimum(end * last.block, last.extent)
                    row_at(row, index).convert(*columns)


@dataclass(frozen=True)
class _Measuring:
    """The blocks that lie side by side along the last axis, at `index` on the `outer` ones."""

    measurer: Measurer
    row: BlockRow
    """Its source is the array's first row, and its per-block arrays are those of these blocks."""
    outer: Sequence[BlockAxis[Lanes]]
    index: Sequence[Lanes]

    def store_scales(self, first: Lanes, end: Lanes) -> None:
        axis, group = self.row.axis, self.row.tiling.group
        if group > 1:
            whole = minimum(end, axis.extent // axis.block) - first
            grouped_end = first + whole // group * group
            for number in loop(first, grouped_end, group):
                self._store(number, self._group(number * axis.block))
            first = grouped_end
        for number in loop(first, end):
            start = number * axis.block
            self._store(number, self._block(start, minimum(start + axis.block, axis.extent)))

    def _group(self, start: Lanes) -> Any:
        """The state of a group, with one block in each lane. Its blocks share their shuffles."""
        measurer, tiling = self.measurer, self.row.tiling
        width = min(tiling.vector, tiling.span)
        total = Accumulator(measurer.identity(), tiling.group)
        for source in self._sources():
            states = []
            for offset in range(0, tiling.span, width):
                states.append(self._lifted(source, start + offset, width))
                if offset % tiling.block:
                    states[-2:] = [measurer.merge(*states[-2:])]
            blocks = self._merged_by_block(states, min(tiling.block, width))
            total.state = measurer.merge(total.state, blocks)
        return total.state

    def _block(self, start: Lanes, stop: Lanes) -> Any:
        """The state of one block of any length."""
        measurer, tile = self.measurer, self.row.tiling.block_tile
        tiles, singles = (Accumulator(measurer.identity(), width) for width in (tile, 1))
        for source in self._sources():
            with when(stop - start >= tile):
                for position in loop(start, stop, tile):
                    lifted = self._lifted(source, minimum(position, stop - tile), tile)
                    tiles.state = measurer.merge(tiles.state, lifted)
            with otherwise():
                for position in loop(start, stop):
                    singles.state = measurer.merge(singles.state, self._lifted(source, position, 1))
        return measurer.merge(self._merged_by_block([tiles.state], tile), singles.state)

    def _merged_by_block(self, states: list[Any], lanes_per_block: int) -> Any:
        """One state with a lane for each block. Each step merges the halves of every block."""
        while lanes_per_block > 1:
            half = lanes_per_block // 2
            if len(states) > 1:
                states = [_joined(states[n : n + 2]) for n in range(0, len(states), 2)]
            states = [
                self.measurer.merge(_halves(state, half, 0), _halves(state, half, 1))
                for state in states
            ]
            lanes_per_block = half
        return _joined(states)

    def _sources(self) -> Iterator[Pointer]:
        strides = tuple(axis.strides[SOURCE] for axis in self.outer)
        for row in _rows_of(self.outer, self.index):
            yield advanced(self.row.pointers[SOURCE], row, strides)

    def _lifted(self, source: Pointer, position: Lanes, width: int) -> Any:
        access, stride = self.row.accesses[SOURCE], self.row.axis.strides[SOURCE]
        stored = access.load(source + position * access.stride(stride), stride, width)
        return self.measurer.lift(Elements((stored,)))

    def _store(self, block: Lanes, state: Any) -> None:
        results = self.measurer.conclude(state, self.row.shared)
        for number, lanes in enumerate(results, PER_BLOCK):
            self.row.store(number, block, lanes)


def _rows_of(
    axes: Sequence[BlockAxis[Lanes]], block: Sequence[Lanes]
) -> Iterator[tuple[Lanes, ...]]:
    """Loops over the positions that a block covers along some axes."""
    if not axes:
        yield ()
        return
    first = block[0] * axes[0].block
    for position in loop(first, minimum(first + axes[0].block, axes[0].extent)):
        for rest in _rows_of(axes[1:], block[1:]):
            yield position, *rest


def _joined(states: Sequence[Any]) -> Any:
    return map_state(lambda *pieces: concatenate(pieces), *states)


def _halves(state: Any, half: int, which: int) -> Any:
    """The first (0) or the second (1) half of each run of twice `half` lanes."""

    def picked(lanes: Lanes) -> Lanes:
        return lanes.shuffle([lane for lane in range(lanes.width) if lane // half % 2 == which])

    return map_state(picked, state)


# The factors of this many blocks are worked out together, in a buffer on the stack.
_BATCH = 128


@dataclass(frozen=True)
class Tiling:
    tile: int
    """How many elements are converted at once."""
    vector: int
    """How many elements of the source fill a vector."""
    grain: int
    """How many elements make an item of work, if nothing is measured."""
    block_tile: int
    """The tile for a block that is taken alone. It is 1 if two blocks may share a byte."""
    group: int = 1
    """Above 1, this many short blocks have their arithmetic done together, one in each lane."""
    block: int = 1
    """The length of the blocks in a group, which is a power of two."""
    prefetch: int = 0
    """How many bytes ahead the destination is prefetched. With 0, nothing is prefetched."""
    is_tall: bool = False
    """Whether a strip has several rows, and so outgrows the first-level cache."""

    @property
    def span(self) -> int:
        """How many elements a group has."""
        return self.group * self.block

    @property
    def batch(self) -> int:
        """How many blocks have their factors on the stack at one time."""
        return max(self.group, _BATCH)


@dataclass(frozen=True)
class BlockRow:
    coder: Coder
    accesses: tuple[Access, ...]
    tiling: Tiling
    axis: BlockAxis[Lanes]
    pointers: Sequence[Pointer]
    """Where the row starts in each array."""
    shared: tuple[Lanes, ...]
    ahead: Sequence[Lanes]
    """How many bytes ahead the source and the destination are prefetched."""

    @property
    def _is_packed(self) -> bool:
        return self.coder.packs or self.coder.unpacks

    def convert(self, start: Lanes, stop: Lanes) -> None:
        """`start` is the start of a group, if there are groups, and of a byte."""
        tiling, block = self.tiling, self.axis.block
        if tiling.group > 1:
            grouped_stop = start + (stop - start) // tiling.span * tiling.span
            length = tiling.batch * tiling.block
            for position in loop(start, grouped_stop, length):
                self._convert_groups(position, minimum(position + length, grouped_stop))
            start = grouped_stop
        if tiling.block_tile == 1:
            self._convert_singly(start, stop)
            return
        for number in loop(start // block, (stop + block - 1) // block):
            first = number * block
            self._convert_in_block(number, maximum(first, start), minimum(first + block, stop))

    def store(self, array: int, entry: Lanes, lanes: Lanes) -> None:
        self.accesses[array].store(self._place(array, entry), self.axis.strides[array], lanes)

    def _convert_groups(self, start: Lanes, stop: Lanes) -> None:
        """The factors of a batch of groups are all made first, so that no tile waits for one.

        They go through the stack, from where a load spreads one over a vector at no cost.
        """
        tiling = self.tiling
        buffers: dict[str, tuple[Pointer, Type]] = {}
        for offset in loop(0, (stop - start) // tiling.block, tiling.group):
            factors = self._factors(start // tiling.block + offset, tiling.group)
            for name, lanes in factors._asdict().items():
                if isinstance(lanes, Lanes):
                    buffer = stack_buffer(tiling.batch * lanes.type.size)
                    (buffer + offset * lanes.type.size).store(lanes.spread(tiling.group))
                    buffers[name] = buffer, lanes.type
        for offset in loop(0, stop - start, tiling.tile):
            spread = {
                name: self._spread(buffer + offset // tiling.block * type.size, type)
                for name, (buffer, type) in buffers.items()
            }
            self._convert_tile(start + offset, tiling.tile, factors._replace(**spread))

    def _spread(self, first: Pointer, type: Type) -> Lanes:
        """For each element of a tile, the factor of its block."""
        tile, block = self.tiling.tile, min(self.tiling.block, self.tiling.tile)
        if block * type.size < dialect().vector_bytes:
            return first.load(type, tile // block).shuffle([lane // block for lane in range(tile)])
        places = (first + number * type.size for number in range(tile // block))
        return concatenate([place.load(type).spread(block) for place in places])

    def _convert_in_block(self, number: Lanes, start: Lanes, stop: Lanes) -> None:
        """The last tile overlaps the one before it."""
        tile, done = self.tiling.block_tile, Variable(start)
        tiled_stop = stop & -2 if self._is_packed else stop
        with when(tiled_stop - start >= tile):
            factors = self._factors(number, 1)
            for position in loop(start, tiled_stop, tile):
                self._convert_tile(minimum(position, tiled_stop - tile), tile, factors)
            done.value = tiled_stop
        self._convert_singly(done.value, stop)

    def _convert_singly(self, start: Lanes, stop: Lanes) -> None:
        """Each element looks its own block up, so the two halves of a byte may differ in that."""
        for position in loop(start, stop):
            factors = self._factors(position // self.axis.block, 1)
            shift = (position & 1).to(U8) << 2
            if self.coder.unpacks:
                source = (self._load(SOURCE, position >> 1, 1) >> shift) & 0xF
            else:
                source = self._load(SOURCE, position, 1)
            result = self.coder.convert(source, factors)
            if not self.coder.packs:
                self.store(DESTINATION, position, result)
                continue
            # The first half of a byte clears the second, which so pads an odd row with 0.
            earlier = Variable(constant(0, U8))
            with when(shift != 0):
                earlier.value = self._load(DESTINATION, position >> 1, 1)
            self.store(DESTINATION, position >> 1, earlier.value | ((result & 0xF) << shift))

    def _convert_tile(self, position: Lanes, width: int, factors: Any) -> None:
        coder = self.coder
        if coder.unpacks:
            source = _unpacked(self._load(SOURCE, position >> 1, width // 2))
            self._prefetch(SOURCE, position >> 1, width // 2)
        else:
            source = self._load(SOURCE, position, width)
            self._prefetch(SOURCE, position, width)
        result = coder.convert(source, factors)
        if coder.packs:
            position, result = position >> 1, packed(result)
        self._prefetch(DESTINATION, position, result.width)
        self.store(DESTINATION, position, result)

    def _factors(self, first: Lanes, count: int) -> Any:
        arrays = range(PER_BLOCK, len(self.accesses))
        return self.coder.factors(tuple(self._load(n, first, count) for n in arrays), self.shared)

    def _prefetch(self, array: int, entry: Lanes, count: int) -> None:
        if self.tiling.prefetch:
            level = 2 if self.tiling.is_tall and array == SOURCE else 1
            place = self._place(array, entry)
            self.accesses[array].prefetch(place, count, self.ahead[array], level)

    def _load(self, array: int, entry: Lanes, width: int) -> Lanes:
        return self.accesses[array].load(self._place(array, entry), self.axis.strides[array], width)

    def _place(self, array: int, entry: Lanes) -> Pointer:
        return self.pointers[array] + entry * self.accesses[array].stride(self.axis.strides[array])


def packed(codes: Lanes) -> Lanes:
    """The low four bits of each code, two to a byte."""
    pairs = regroup(codes & 0xF, U16)
    return (pairs | (pairs >> 4)).to(U8)


def _unpacked(pairs: Lanes) -> Lanes:
    wide = pairs.to(U16)
    return regroup((wide | (wide << 4)) & 0x0F0F, U8)
