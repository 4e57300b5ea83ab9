"""Kernels with one block in each lane, for arithmetic that goes over a block many times.

A search sums a block's errors under each of several scales. With lanes along the block, every sum
would end in shuffles, and its order would depend on the width of a vector. So some blocks are
copied to a panel on the stack and transposed. Each lane then adds up its own block from left to
right, as a plain loop would, and the scales of all those blocks are worked out together.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol

from lanewise.kernels.access import Access
from lanewise.kernels.floats import decode
from lanewise.kernels.launch import Launch, N, P, advanced, next_power_of_two
from lanewise.kernels.layout import Operand
from lanewise.kernels.schedules.block.axes import BlockAxis
from lanewise.kernels.transpose import SEGMENT_BYTES, transposed
from lanewise.lang import (
    F32,
    I64,
    Lanes,
    Pointer,
    constant,
    dialect,
    loop,
    minimum,
    otherwise,
    stack_buffer,
    when,
    where,
)
from lanewise.targets import Target
from lanewise.targets.grid import Grid, count_items

# A panel is transposed in squares whose side is at least this.
_SIDE = SEGMENT_BYTES // F32.size
# A longer block passes through its panel in pieces. So many columns of 16 lanes take 8 KiB.
_LONGEST_PANEL = 128
# Copying this many bytes takes about as long as a kernel spends on one element.
_SEARCH_COST, _PLAIN_COST = 32, 8


class Panel:
    """`width` rows of `length` float32 values on the stack, to be read a column at a time."""

    def __init__(self, width: int, length: int) -> None:
        self.width, self.length = width, length
        self._rows = stack_buffer(width * length * F32.size)
        self._columns = stack_buffer(width * length * F32.size) if width > 1 else self._rows

    def row(self, lane: Lanes) -> Pointer:
        return self._rows + lane * (self.length * F32.size)

    def column(self, position: Lanes) -> Lanes:
        return _load(self._columns + position * (self.width * F32.size), self.width)

    def copy(self, lane: Lanes, access: Access, at: Pointer, stride: Lanes, count: Any) -> None:
        """Puts `count` elements in the rows from `lane` on, and pads the last row with zeros."""
        is_vector = access.step == 1 and not dialect().scalar_lanes
        piece = min(self.length, max(dialect().vector_bytes // F32.size, 1)) if is_vector else 1
        row = self.row(lane)

        def move(start: Lanes | int, stop: Lanes | int, width: int) -> None:
            for position in loop(start, stop, width):
                place = at + position * access.stride(stride)
                (row + position * F32.size).store(_as_float32(access, place, stride, width))

        if isinstance(count, int):
            move(0, count, piece)
            return
        with when(count >= self.length):
            move(0, self.length, piece)
        with otherwise():
            whole = count - count % piece
            move(0, whole, piece)
            for position in loop(whole, self.length, piece):
                (row + position * F32.size).store(constant(0, F32, piece))
            move(whole, count, 1)

    def transpose(self) -> None:
        """Makes the columns, once every row has been copied."""
        if self.width == 1:
            return
        for first in loop(0, self.length, _SIDE):
            corner = self._rows + first * F32.size

            def piece_at(lane: int, _: int, corner: Pointer = corner) -> Lanes:
                return _load(corner + lane * self.length * F32.size, _SIDE)

            for number, column in enumerate(transposed(piece_at, self.width, _SIDE)):
                (self._columns + (first + number) * (self.width * F32.size)).store(column)


def _as_float32(access: Access, at: Pointer, stride: Lanes, width: int) -> Lanes:
    return decode(access.load(at, stride, width), access.format).to(F32)


def _load(at: Pointer, width: int) -> Lanes:
    """A panel's vectors are aligned, which saves a device from testing for that."""
    return Pointer(at.name, at.space, aligned=True).load(F32, width)


class Spilled:
    """Lanes on the stack, from where a loop can take them one by one."""

    def __init__(self, lanes: Lanes) -> None:
        self._type, self._buffer = lanes.type, stack_buffer(lanes.width * lanes.type.size)
        self._buffer.store(lanes)

    def at(self, lane: Lanes, width: int = 1) -> Lanes:
        return (self._buffer + lane * self._type.size).load(self._type, width)


class PanelArguments(NamedTuple, Generic[N, P]):
    values: P
    importance: tuple[P, ...]
    """Empty, or one vector with an entry for each position along the last axis."""
    results: tuple[P, ...]
    shared: tuple[P, ...]
    axes: tuple[BlockAxis[N], ...]
    """In the array's own order, with the strides of the values, any importance, and the results."""


@dataclass(frozen=True)
class Neighbours:
    """How blocks are gathered into panels: `count` of them at a time, along one axis."""

    axis: int
    count: int

    @staticmethod
    def of(axes: Sequence[BlockAxis[int]], count: int) -> Neighbours:
        """The axis that leaves the fewest lanes idle. Later ones are nearer in memory."""
        used = [axis.blocks / (-(-axis.blocks // count) * count) for axis in axes]
        good = [number for number, share in enumerate(used) if share >= 0.9 * max(used)]
        return Neighbours(good[-1], count)

    def extents(self, axes: Sequence[BlockAxis[Any]]) -> list[Any]:
        """How many panels there are along each axis."""
        counts = [axis.blocks for axis in axes]
        counts[self.axis] = (counts[self.axis] + (self.count - 1)) // self.count
        return counts

    def panels(
        self, grid: Grid, axes: Sequence[BlockAxis[Lanes]]
    ) -> Iterator[tuple[tuple[Lanes, ...], Lanes]]:
        """Loops over a thread's panels. Gives each one's first block, and how many it has."""
        blocks = axes[self.axis].blocks
        for outer, start, stop in grid.runs(self.extents(axes), 1):
            for last in loop(start, stop):
                first = [*outer, last]
                first[self.axis] *= self.count
                yield tuple(first), minimum(blocks - first[self.axis], self.count)


def panel_arguments(
    block: Sequence[int],
    values: Operand,
    importance: Sequence[Operand],
    results: Sequence[Operand],
    shared: Sequence[Operand] = (),
) -> PanelArguments[int, Any]:
    """Axes are never reordered or merged, since the order of a block's sum is the array's own."""
    shape = values.layout.shape
    layouts = [values.layout, *(x.layout.broadcast(shape) for x in importance)]
    layouts += [x.layout for x in results]
    axes = [
        BlockAxis(extent, min(block[n], extent), tuple(layout.strides[n] for layout in layouts))
        for n, extent in enumerate(shape)
        if extent > 1 or n == len(shape) - 1
    ]
    weights, written, read = (
        tuple(x.address for x in each) for each in (importance, results, shared)
    )
    only = BlockAxis(1, 1, (0,) * len(layouts))
    return PanelArguments(values.address, weights, written, read, tuple(axes or [only]))


def panel_launch(
    kernel: Any, arguments: PanelArguments[int, Any], is_search: bool = True
) -> Launch:
    cost = _SEARCH_COST if is_search else _PLAIN_COST
    items = count_items(kernel.neighbours.extents(arguments.axes), 1)
    return Launch(kernel, arguments, items, cost * math.prod(x.extent for x in arguments.axes))


def lanes_of(target: Target) -> int:
    """How many float32 lanes a thread works on at once."""
    return 1 if target.is_device else max(target.vector_bytes // F32.size, 1)


def accesses_of(operands: Sequence[Operand], axis: BlockAxis[int]) -> tuple[Access, ...]:
    return tuple(map(Access.of, (x.layout for x in operands), axis.strides))


class Searcher(Protocol):
    """Chooses the per-block arrays' entries, with one block in each lane."""

    def choose(self, blocks: Blocks, shared: tuple[Lanes, ...]) -> tuple[Lanes, ...]: ...


@dataclass(frozen=True)
class SearchKernel:
    searcher: Searcher
    inputs: tuple[Access, ...]
    """The values, and any importance."""
    results: tuple[Access, ...]
    shared: tuple[Access, ...]
    neighbours: Neighbours
    length: int
    """The length of a panel."""
    fits: bool
    """Whether a panel holds whole blocks, which are then copied only once."""

    def trace(self, grid: Grid, arguments: PanelArguments[Lanes, Pointer]) -> None:
        pairs = zip(self.shared, arguments.shared, strict=True)
        shared = tuple(access.load(at, constant(0, I64), 1) for access, at in pairs)
        for first, count in self.neighbours.panels(grid, arguments.axes):
            chosen = self.searcher.choose(Blocks(self, arguments, first, count), shared)
            results = zip(self.results, arguments.results, chosen, strict=True)
            for number, (access, pointer, lanes) in enumerate(results, len(self.inputs)):
                strides = tuple(axis.strides[number] for axis in arguments.axes)
                place, stride = advanced(pointer, first, strides), strides[self.neighbours.axis]
                if self.neighbours.count == 1:
                    access.store(place, stride, lanes)
                    continue
                entries = Spilled(lanes)
                for lane in loop(0, count):
                    access.store(place + lane * stride, stride, entries.at(lane))


class Blocks:
    """The blocks of one panel. Zeros stand in for the elements that a partial block lacks."""

    def __init__(
        self,
        kernel: SearchKernel,
        arguments: PanelArguments[Lanes, Pointer],
        first: tuple[Lanes, ...],
        count: Lanes,
    ) -> None:
        self.width = kernel.neighbours.count
        self._kernel, self._axes, self._count = kernel, arguments.axes, count
        self._pointers = (arguments.values, *arguments.importance)
        self._corner = tuple(n * axis.block for n, axis in zip(first, self._axes, strict=True))
        if self.width > 1:
            self._panels = [Panel(self.width, kernel.length) for _ in kernel.inputs]
        if kernel.fits:
            self._fill(self._corner, len(kernel.inputs))

    def values(self) -> Iterator[Lanes]:
        """Loops over the positions in a block, in row-major order."""
        for (values,) in self._columns(1):
            yield values

    def weighted(self) -> Iterator[tuple[Lanes, Lanes | None]]:
        """The same loop, with each value's importance if there is one."""
        for values, *importance in self._columns(len(self._pointers)):
            yield values, importance[0] if importance else None

    def _columns(self, arrays: int) -> Iterator[list[Lanes]]:
        length = self._kernel.length
        for index in [self._corner] if self._kernel.fits else self._pieces(()):
            if self.width == 1:  # A single lane reads its block where it lies.
                yield [self._element(array, index) for array in range(arrays)]
                continue
            if not self._kernel.fits:
                self._fill(index, arrays)
            left = self._corner[-1] + self._axes[-1].block - index[-1]
            for position in loop(0, length if self._kernel.fits else minimum(left, length)):
                yield [panel.column(position) for panel in self._panels[:arrays]]

    def _element(self, array: int, index: tuple[Lanes, ...]) -> Lanes:
        strides = tuple(axis.strides[array] for axis in self._axes)
        place = advanced(self._pointers[array], index, strides)
        return _as_float32(self._kernel.inputs[array], place, strides[-1], 1)

    def _pieces(self, index: tuple[Lanes, ...]) -> Iterator[tuple[Lanes, ...]]:
        """Loops over where each piece of the first block starts."""
        if len(index) == len(self._axes):
            yield index
            return
        axis, start = self._axes[len(index)], self._corner[len(index)]
        step = self._kernel.length if len(index) == len(self._axes) - 1 else 1
        for position in loop(start, minimum(start + axis.block, axis.extent), step):
            yield from self._pieces((*index, position))

    def _fill(self, index: tuple[Lanes, ...], panels: int) -> None:
        number, last = self._kernel.neighbours.axis, self._axes[-1]
        along, is_last = self._axes[number], number == len(self._axes) - 1
        length = minimum(self._corner[-1] + last.block, last.extent) - index[-1]
        for array, panel in enumerate(self._panels[:panels]):
            access, strides = self._kernel.inputs[array], [x.strides[array] for x in self._axes]
            start = advanced(self._pointers[array], index, tuple(strides))
            for lane in loop(0, self.width):
                left = along.extent - index[number] - lane * along.block
                count = where(left > 0, minimum(length, left) if is_last else length, 0)
                place = start + lane * (along.block * strides[number])
                panel.copy(lane, access, place, strides[-1], count)
                access.prefetch(place, panel.length, self._ahead(strides[-1]))
            panel.transpose()

    def _ahead(self, stride: Lanes) -> Lanes:
        """The bytes from a lane's piece to the one that it takes next."""
        kernel, last = self._kernel, self._axes[-1]
        if not kernel.fits:
            return stride * kernel.length
        is_last = kernel.neighbours.axis == len(self._axes) - 1
        return stride * last.block * (self.width if is_last else 1)


def search_launch(
    target: Target,
    searcher: Searcher,
    block: Sequence[int],
    inputs: Sequence[Operand],
    results: Sequence[Operand],
    shared: Sequence[Operand],
) -> Launch:
    """The launch that writes the per-block `results` from the values and any importance."""
    arguments = panel_arguments(block, inputs[0], inputs[1:], results, shared)
    *outer, last = arguments.axes
    width = lanes_of(target)
    length = min(max(next_power_of_two(last.block), _SIDE), _LONGEST_PANEL) if width > 1 else 1

    def singly(operands: Sequence[Operand]) -> tuple[Access, ...]:
        return tuple(Access.of(layout, layout.format.size) for _, layout in operands)

    kernel = SearchKernel(
        searcher,
        accesses_of(inputs, last),
        singly(results),
        singly(shared),
        Neighbours.of(arguments.axes, width),
        length,
        fits=width > 1 and last.block <= length and all(axis.block == 1 for axis in outer),
    )
    return panel_launch(kernel, arguments)
