"""The reduction kernels of a CPU, and what a device's share with them.

In `LongRows`, `Channels` and `ShortRows` the lanes run along a reduced axis, and are merged with
each other last. In `Columns` and `ColumnStrips` each lane is a result of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Generic, NamedTuple

from lanewise.kernels.access import Access, Alignment, storage_type
from lanewise.kernels.launch import N, P, next_power_of_two
from lanewise.kernels.loops import Loop
from lanewise.kernels.reducer import (
    SUBTOTAL_LENGTH,
    Accumulator,
    Counts,
    Elements,
    Reducer,
    fields_of,
    map_state,
    only_where,
)
from lanewise.lang import (
    I16,
    I64,
    Lanes,
    Pointer,
    Type,
    Variable,
    any_lane,
    clamp,
    concatenate,
    constant,
    iota,
    loop,
    minimum,
    stack_buffer,
    when,
    where,
)
from lanewise.targets.grid import Grid

Pointers = Sequence[Pointer]
"""A place in each array: the inputs, then the elementwise outputs, then the results."""


class Uneven(NamedTuple, Generic[N]):
    """Lets a reduction be cut into parts that are not all of one length.

    From position `first_part` along the first kept loop, the first reduced loop is longer by
    `change`.
    """

    first_part: N
    change: N


EVEN = Uneven(first_part=0, change=0)


class ReduceArguments(NamedTuple, Generic[N, P]):
    pointers: tuple[P, ...]
    kept: tuple[Loop[N], ...]
    reduced: tuple[Loop[N], ...]
    uneven: Uneven[N]
    elements: N
    """How many elements a finished result stands for."""
    parameters: tuple[N, ...]


Arguments = ReduceArguments[Lanes, Pointer]


@dataclass(frozen=True)
class ReduceKernel:
    reducer: Reducer[Any]
    inputs: tuple[Access, ...]
    elementwise: tuple[Access, ...]
    results: tuple[Access, ...]
    tile: int
    """How many elements are loaded at once."""

    def trace(self, grid: Grid, arguments: Any) -> None:
        raise NotImplementedError

    def read(
        self,
        reducer: Reducer[Any],
        arguments: Arguments,
        at: Pointers,
        lanes: Loop[Lanes],
        width: int,
    ) -> Any:
        """The state of `width` elements along `lanes`. Any elementwise outputs are written."""
        inputs = (
            access.load(at[n], lanes.strides[n], width) for n, access in enumerate(self.inputs)
        )
        elements = Elements(tuple(inputs), arguments.parameters)
        written = zip(self.elementwise, reducer.elementwise(elements), strict=True)
        for number, (access, values) in enumerate(written, len(self.inputs)):
            access.store(at[number], lanes.strides[number], values)
        return reducer.lift(elements)

    def merge_range(
        self,
        reducer: Reducer[Any],
        total: Accumulator[Any],
        read_at: Callable[[Reducer[Any], Lanes], Any],
        start: Lanes,
        stop: Lanes,
        step: int = 1,
    ) -> None:
        """Merges the tile at each position into `total`, by subtotals if the reducer has those."""
        cheaper = reducer.subtotal
        if cheaper is None:
            for position in loop(start, stop, step):
                total.state = reducer.merge(total.state, read_at(reducer, position))
            return
        length = SUBTOTAL_LENGTH * step
        for first in loop(start, stop, length):
            part = Accumulator(cheaper.identity(), self.tile)
            self.merge_range(cheaper, part, read_at, first, minimum(first + length, stop), step)
            total.state = reducer.merge(total.state, reducer.widen(part.state, SUBTOTAL_LENGTH))

    def write(
        self,
        reducer: Reducer[Any],
        arguments: Arguments,
        at: Pointers,
        lanes: Loop[Lanes],
        state: Any,
    ) -> None:
        """Finishes a state, and stores one result for each of its lanes along `lanes`."""
        counts = Counts(arguments.elements, constant(0, I64), arguments.parameters)
        results = zip(self.results, reducer.finish(state, counts), strict=True)
        for number, (access, values) in enumerate(results, len(at) - len(self.results)):
            access.store(at[number], lanes.strides[number], values)

    def along(self, at: Pointers, lanes: Loop[Lanes], position: Lanes | int) -> Pointers:
        """As `moved`, for the loop that the lanes run along, whose strides may be constants."""
        accesses = self.inputs + self.elementwise
        known = [access.stride(s) for access, s in zip(accesses, lanes.strides, strict=False)]
        strides = [*known, *lanes.strides[len(known) :]]
        return [pointer + position * stride for pointer, stride in zip(at, strides, strict=True)]

    def with_fallback(self, attempt: Callable[[Reducer[Any]], Lanes | None]) -> None:
        """Runs `attempt`, and again with the fallback if it gives flags that are not all 0."""
        flags = attempt(self.reducer)
        if flags is not None and self.reducer.fallback is not None:
            with when(any_lane(flags != 0), rare=True):
                attempt(self.reducer.fallback)


def fallback_flags(reducer: Reducer[Any], state: Any) -> Lanes | None:
    return None if reducer.fallback is None else reducer.needs_fallback(state)


def moved(at: Pointers, axis: Loop[Lanes], position: Lanes | int) -> Pointers:
    return [pointer + stride * position for pointer, stride in zip(at, axis.strides, strict=True)]


def locate(arguments: Arguments, index: Sequence[Lanes]) -> tuple[Pointers, list[Loop[Lanes]]]:
    """The place at `index` along the first kept loops, and the reduced loops from there."""
    at: Pointers = arguments.pointers
    for axis, position in zip(arguments.kept, index, strict=False):
        at = moved(at, axis, position)
    first, *others = arguments.reduced
    if index:
        change = where(index[0] >= arguments.uneven.first_part, arguments.uneven.change, 0)
        first = first._replace(extent=first.extent + change)
    return at, [first, *others]


def places(at: Pointers, axes: Sequence[Loop[Lanes]]) -> Iterator[Pointers]:
    """Loops over every position of some axes."""
    if not axes:
        yield at
        return
    for position in loop(0, axes[0].extent):
        yield from places(moved(at, axes[0], position), axes[1:])


@dataclass(frozen=True)
class LongRows(ReduceKernel):
    """One row at a time. A row has at least a tile of elements, unless the tile is 1."""

    prefetch_distance: int = 0
    """How far ahead of its loads the first input is prefetched, if at all."""

    def trace(self, grid: Grid, arguments: Arguments) -> None:
        for at, reduced in _each_result(grid, arguments, arguments.kept):
            self.with_fallback(partial(self._reduce, arguments, at, reduced))

    def _reduce(
        self, arguments: Arguments, at: Pointers, reduced: list[Loop[Lanes]], reducer: Reducer[Any]
    ) -> Lanes | None:
        *outer, lanes = reduced
        total = Accumulator(reducer.identity(), self.tile)
        for row in places(at, outer):
            self._merge_row(arguments, row, lanes, reducer, total)
        state = merge_halves(reducer, total.state, 1, 1)
        self.write(reducer, arguments, at, lanes, state)
        return fallback_flags(reducer, state)

    def _merge_row(
        self,
        arguments: Arguments,
        row: Pointers,
        lanes: Loop[Lanes],
        reducer: Reducer[Any],
        total: Accumulator[Any],
    ) -> None:
        """Merges every element of a row once, though the tiles at its ends overlap others.

        The second tile overlaps the first by just enough that no later load straddles a cache
        line. The last tile ends with the row.
        """
        tile, lane, first_input = self.tile, iota(I16, self.tile), self.inputs[0]

        def read(reducer: Reducer[Any], column: Lanes) -> Any:
            return self.read(reducer, arguments, self.along(row, lanes, column), lanes, tile)

        def read_ahead(reducer: Reducer[Any], column: Lanes) -> Any:
            if self.prefetch_distance:
                place = row[0] + column * first_input.format.size
                first_input.prefetch(place, tile, self.prefetch_distance)
            return read(reducer, column)

        def merge_end(column: Lanes, fresh: Lanes) -> None:
            state = read(reducer, column)
            if not reducer.idempotent:
                state = only_where(fresh, reducer, state)
            total.state = reducer.merge(total.state, state)

        if tile == 1:
            self.merge_range(reducer, total, read, constant(0, I64), lanes.extent)
            return
        second, last = constant(tile, I64), lanes.extent - tile
        if first_input.step == 1:
            second -= first_input.misalignment(row[0], tile)
        merge_end(constant(0, I64), fresh=lane < second.to(I16))
        self.merge_range(reducer, total, read_ahead, second, last, tile)
        middle_tiles = (last - second + (tile - 1)) // tile
        covered = second + where(last > second, middle_tiles, 0) * tile
        merge_end(last, fresh=lane >= (covered - last).to(I16))


@dataclass(frozen=True)
class Channels(ReduceKernel):
    """A few results whose elements alternate along one run of memory, as an image's colours do.

    A step of `tiles` tiles holds a whole number of pixels, so each lane stays with one channel.
    A run has at least one step.
    """

    channels: int
    """The extent of the last kept loop."""
    tiles: int

    def trace(self, grid: Grid, arguments: Arguments) -> None:
        for at, reduced in _each_result(grid, arguments, arguments.kept[:-1]):
            self.with_fallback(partial(self._reduce, arguments, at, reduced))

    def _reduce(
        self, arguments: Arguments, at: Pointers, reduced: list[Loop[Lanes]], reducer: Reducer[Any]
    ) -> Lanes | None:
        *outer, pixels = reduced
        lanes, tile = Loop(pixels.extent * self.channels, arguments.kept[-1].strides), self.tile
        step = self.tiles * tile
        totals = [Accumulator(reducer.identity(), tile) for _ in range(self.tiles)]
        for run in places(at, outer):
            for unread in loop(0, lanes.extent, step):
                start = minimum(unread, lanes.extent - step)
                for offset, total in zip(range(0, step, tile), totals, strict=True):
                    place = self.along(run, lanes, start + offset)
                    state = self.read(reducer, arguments, place, lanes, tile)
                    if not reducer.idempotent:
                        fresh = iota(I16, tile) + offset >= (unread - start).to(I16)
                        state = only_where(fresh, reducer, state)
                    total.state = reducer.merge(total.state, state)
        state = self._by_channel(reducer, [total.state for total in totals])
        self.write(reducer, arguments, at, lanes, state)
        return fallback_flags(reducer, state)

    def _by_channel(self, reducer: Reducer[Any], tiles: list[Any]) -> Any:
        """Every width is padded to a power of two, because LLVM takes other vectors apart."""
        channels, pixels = self.channels, self.tiles * self.tile // self.channels
        slots, padded_tiles = (next_power_of_two(count) for count in (channels, self.tiles))
        tiles = tiles + tiles[:1] * (padded_tiles - self.tiles)
        order = [p * channels + min(c, channels - 1) for p in range(pixels) for c in range(slots)]
        state = map_state(lambda *fields: concatenate(fields).shuffle(order), *tiles)
        return map_state(lambda x: x[:channels], merge_halves(reducer, state, 1, slots))


@dataclass(frozen=True)
class ShortRows(ReduceKernel):
    """Several rows at a time. They share each shuffle, which would otherwise outweigh the loads."""

    rows: int
    loads: int
    """How many tiles cover a row."""

    def trace(self, grid: Grid, arguments: Arguments) -> None:
        last_group = arguments.kept[-1].extent - self.rows
        for index, start, stop in grid.runs([axis.extent for axis in arguments.kept], self.rows):
            for position in loop(start, stop, self.rows):
                at, _ = locate(arguments, (*index, minimum(position, last_group)))
                self.with_fallback(partial(self._reduce, arguments, at))

    def _reduce(self, arguments: Arguments, at: Pointers, reducer: Reducer[Any]) -> Lanes | None:
        results = arguments.kept[-1]
        if reducer is not self.reducer:
            # The fallback is rare, so it is a loop over the rows, which compiles much faster.
            for number in loop(0, self.rows):
                row = moved(at, results, number)
                state = merge_halves(reducer, self._one_tile(reducer, arguments, [row]), 1, 1)
                self.write(reducer, arguments, row, results, state)
            return None
        in_order = [at[0].with_ordered_loads(), *at[1:]]
        rows = [moved(in_order, results, number) for number in range(self.rows)]
        state = merge_halves(
            reducer, self._one_tile(reducer, arguments, rows), self.rows, self.rows
        )
        self.write(reducer, arguments, at, results, state)
        return fallback_flags(reducer, state)

    def _one_tile(
        self, reducer: Reducer[Any], arguments: Arguments, rows: Sequence[Pointers]
    ) -> Any:
        """The state of some rows as one tile, in which each row has an equal share of the lanes."""
        if half := len(rows) // 2:
            halves = [
                self._one_tile(reducer, arguments, side) for side in (rows[:half], rows[half:])
            ]
            both = map_state(lambda *pair: concatenate(pair), *halves)
            return merge_halves(reducer, both, len(rows), self.tile)
        (row,), (lanes,), tile = rows, arguments.reduced, self.tile
        starts: list[Lanes | int] = [*range(0, (self.loads - 1) * tile, tile), lanes.extent - tile]
        states = [
            self.read(reducer, arguments, self.along(row, lanes, s), lanes, tile) for s in starts
        ]
        if not reducer.idempotent:
            overlap = self.loads * tile - lanes.extent
            states[-1] = only_where(iota(I16, tile) >= overlap.to(I16), reducer, states[-1])
        return reduce(reducer.merge, states)


def _each_result(
    grid: Grid, arguments: Arguments, kept: Sequence[Loop[Lanes]]
) -> Iterator[tuple[Pointers, list[Loop[Lanes]]]]:
    for index, start, stop in grid.runs([axis.extent for axis in kept], 1):
        for position in loop(start, stop):
            yield locate(arguments, (*index, position))


def merge_halves(reducer: Reducer[Any], state: Any, groups: int, width: int) -> Any:
    """Merges the two halves of each of some equal groups of lanes, until `width` lanes are left."""
    while (lanes := fields_of(state)[0].width) > width:
        half = lanes // groups // 2
        sides = [[n for n in range(lanes) if (n // half) % 2 == side] for side in (0, 1)]
        low, high = (map_state(partial(Lanes.shuffle, order=side), state) for side in sides)
        state = reducer.merge(low, high)
    return state


@dataclass(frozen=True)
class AcrossResults(ReduceKernel):
    """The lanes run along the last kept axis, which has at least a tile of results.

    Its last tile overlaps the one before it, and computes some results a second time.
    """

    alignment: Alignment
    prefetch_distance: int
    """How far ahead in each row to prefetch, if at all. The processor would look down a column."""

    def read_row(self, reducer: Reducer[Any], arguments: Arguments, at: Pointers) -> Any:
        if self.prefetch_distance:
            self.inputs[0].prefetch(at[0], self.tile, self.prefetch_distance)
        return self.read(reducer, arguments, at, arguments.kept[-1], self.tile)

    def runs(
        self, grid: Grid, arguments: Arguments
    ) -> Iterator[tuple[Pointers, list[Loop[Lanes]], Lanes, Lanes]]:
        """This thread's runs of results: where the axis starts, the reduced loops, and the ends."""
        for index, start, stop in grid.runs([axis.extent for axis in arguments.kept], self.tile):
            yield *locate(arguments, index), start, stop


@dataclass(frozen=True)
class Columns(AcrossResults):
    """One tile of results at a time, kept in registers while it goes down all the rows."""

    def trace(self, grid: Grid, arguments: Arguments) -> None:
        lanes = arguments.kept[-1]
        for first, reduced, start, stop in self.runs(grid, arguments):
            span = first[0], self.tile, start, stop, lanes.extent
            for column, fit in self.alignment.tiles(self.inputs[0], *span):
                groups = self.inputs, self.elementwise, self.results
                inputs, elementwise, results = (tuple(map(fit, each)) for each in groups)
                kernel = replace(self, inputs=inputs, elementwise=elementwise, results=results)
                at = self.along(first, lanes, column)
                self.with_fallback(partial(kernel._reduce, arguments, at, reduced))

    def _reduce(
        self, arguments: Arguments, at: Pointers, reduced: list[Loop[Lanes]], reducer: Reducer[Any]
    ) -> Lanes | None:
        lanes, total = arguments.kept[-1], Accumulator(reducer.identity(), self.tile)
        for row in places(at, reduced):
            total.state = reducer.merge(total.state, self.read_row(reducer, arguments, row))
        self.write(reducer, arguments, at, lanes, total.state)
        return fallback_flags(reducer, total.state)


@dataclass(frozen=True)
class ColumnStrips(AcrossResults):
    """A strip of results at a time, kept on the stack, so that rows are read in long runs."""

    strip: int
    """How many results a strip has. It is a multiple of the tile."""
    rows_per_visit: int
    prefetches: bool
    """Whether each visit asks for the next one's rows, in the second-level cache."""

    def trace(self, grid: Grid, arguments: Arguments) -> None:
        buffers = [stack_buffer(self.strip * each.size) for each in self.reducer.packed_formats]
        extent = arguments.kept[-1].extent
        for at, reduced, start, stop in self.runs(grid, arguments):
            if self.alignment != Alignment():
                # A strip is so long that it always peels.
                start, stop = self.inputs[0].aligned_run(at[0], self.tile, start, stop, extent)
            for first in loop(start, stop, self.strip):
                strip = _ResultStrip(
                    self, arguments, buffers, first, minimum(first + self.strip, stop)
                )
                self.with_fallback(partial(strip.reduce, at, reduced))


@dataclass(frozen=True)
class _ResultStrip:
    kernel: ColumnStrips
    arguments: Arguments
    buffers: list[Pointer]
    start: Lanes
    stop: Lanes

    def reduce(self, at: Pointers, reduced: list[Loop[Lanes]], reducer: Reducer[Any]) -> Lanes:
        kernel, arguments, tile = self.kernel, self.arguments, self.kernel.tile
        lanes, (*outer, rows) = arguments.kept[-1], reduced
        flags = Variable(constant(0, Type("int", 8 * reducer.lane_size), tile))
        for _, slot in self._tiles():
            self._save(reducer, slot, map_state(lambda x: x.spread(tile), reducer.identity()))
        for plane in places(at, outer):
            for first in loop(0, rows.extent, kernel.rows_per_visit):
                ahead = self._prefetcher(plane, rows, first + kernel.rows_per_visit)
                for column, slot in self._tiles():
                    read_row = partial(
                        self._read_row, kernel.along(plane, lanes, column), rows, ahead
                    )
                    total = Accumulator(self._restore(reducer, slot), tile)
                    end = minimum(first + kernel.rows_per_visit, rows.extent)
                    kernel.merge_range(reducer, total, read_row, first, end)
                    self._save(reducer, slot, total.state)
                    # A packed state no longer shows whether it needs the fallback.
                    if reducer.fallback is not None:
                        flags.value |= reducer.needs_fallback(total.state)
        for column, slot in self._tiles():
            place = kernel.along(at, lanes, column)
            kernel.write(reducer, arguments, place, lanes, self._restore(reducer, slot))
        return flags.value

    def _read_row(
        self,
        top: Pointers,
        rows: Loop[Lanes],
        prefetch: Callable[[], None],
        reducer: Reducer[Any],
        row: Lanes,
    ) -> Any:
        kernel, place = self.kernel, moved(top, rows, row)
        if kernel.prefetches:
            prefetch()
        return kernel.read_row(reducer, self.arguments, place)

    def _prefetcher(self, plane: Pointers, rows: Loop[Lanes], first: Lanes) -> Callable[[], None]:
        """A function that asks for one more tile of the strip each time, from row `first` on.

        It goes in the order of the addresses, since memory serves one stream faster than several.
        """
        access, tile = self.kernel.inputs[0], self.kernel.tile
        row, column = Variable(first), Variable(self.start)

        def prefetch() -> None:
            offset = row.value * rows.strides[0] + column.value * access.format.size
            access.prefetch(plane[0], tile, offset, level=2)
            is_last = column.value + tile >= self.stop
            row.value += is_last.to(I64)
            column.value = where(is_last, self.start, column.value + tile)

        return prefetch

    def _tiles(self) -> Iterator[tuple[Lanes, Lanes]]:
        """Each tile's first column, and its place in the buffers, where tiles never overlap."""
        last = self.arguments.kept[-1].extent - self.kernel.tile
        for column in loop(self.start, self.stop, self.kernel.tile):
            yield clamp(column, 0, last), column - self.start

    def _save(self, reducer: Reducer[Any], slot: Lanes, state: Any) -> None:
        for buffer, values in zip(self.buffers, reducer.pack(state), strict=True):
            (buffer + slot * values.type.size).store(values)

    def _restore(self, reducer: Reducer[Any], slot: Lanes) -> Any:
        pairs = zip(self.buffers, map(storage_type, reducer.packed_formats), strict=True)
        tile = self.kernel.tile
        return reducer.unpack(tuple((at + slot * type.size).load(type, tile) for at, type in pairs))
