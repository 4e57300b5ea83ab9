"""CPU strategies whose lanes are channels, so that every lane has the same window."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from lanewise.kernels.access import Access, Alignment
from lanewise.kernels.launch import CACHE_LINE, next_power_of_two, power_of_two
from lanewise.kernels.reducer import Reducer, map_state
from lanewise.kernels.schedules.window.axes import AnyAxis, Taps, WindowArguments, WindowCursor
from lanewise.kernels.schedules.window.kernel import (
    TracedArguments,
    WindowKernel,
    WindowRun,
    shared_fields,
)
from lanewise.kernels.schedules.window.strategy import WindowCall, WindowConfig
from lanewise.kernels.schedules.window.walk import Cell, State, WindowWalk
from lanewise.lang import I64, concatenate, constant, loop, minimum, opaque


class AcrossChannels(WindowKernel):
    """The loops of the strategies below. The last tile overlaps the one before it."""

    @property
    def least_channels(self) -> int:
        return self.tile

    def loops(self, arguments: WindowArguments[Any, Any]) -> tuple[list[AnyAxis], Any]:
        return [*arguments.batch, *arguments.space], arguments.channels.extent

    def specialised(self, arguments: TracedArguments) -> TracedArguments:
        x_stride = constant(self.source.stride(arguments.channels.x_stride), I64)
        channels = self.with_known_out_strides(arguments.channels._replace(x_stride=x_stride))
        return super().specialised(arguments)._replace(channels=channels)


@dataclass(frozen=True, kw_only=True)
class AdjacentChannels(AcrossChannels):
    """For channels-last arrays: each tap is a plain vector load."""

    variant = "channels"

    alignment: Alignment
    prefetched_shape: tuple[int, int] | None
    """How many rows and columns of a window no earlier window has read, if those are prefetched."""
    prefetch_distance: int

    @classmethod
    def applies(cls, call: WindowCall) -> bool:
        return call.has_adjacent_channels

    @classmethod
    def suits(cls, call: WindowCall) -> bool:
        return call.channels.extent >= call.tuning.least_lanes or call.has_short_rows

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        last, tuning = call.geometry[-1], call.tuning
        is_deep = last.outputs == 1 and call.cells >= tuning.deep_window
        tile = call.channel_tile(tuning.state_vectors * (2 if is_deep else 1))
        unroll = call.unroll_along(last, 2) if last.stride < last.size else 1
        # A group needs more registers, but a tile of less than a cache line would waste loads.
        tile = max(tile // unroll, min(tile, CACHE_LINE // call.element_size))
        # In a window that is too large to unroll, short columns still can be.
        has_columns = 1 < call.cells // last.size <= tuning.unrolled_column and not call.is_adaptive
        return WindowConfig(cls.variant, tile, unroll, call.unrolls_taps or has_columns)

    @classmethod
    def build(cls, call: WindowCall, config: WindowConfig) -> WindowKernel:
        channels, fields = call.channels, shared_fields(call, config, call.channels)
        source = Access.of(call.x, channels.x_stride)
        accesses = source, *fields["extras"], *fields["results"]
        lanes = config.tile, call.vector_lanes, channels.extent
        if config.unrolls_taps and not call.unrolls_taps:
            fields["sizes"] = call.sizes[:-1]
        return cls(
            **fields,
            source=source,
            grain=config.tile,
            unroll=config.unroll,
            unroll_stride=call.geometry[-1].stride if config.unroll > 1 else 0,
            alignment=Alignment.of(call.target, accesses, *lanes),
            prefetched_shape=_prefetched_shape(call),
            prefetch_distance=call.target.tuning.prefetch_distance,
        )

    def sweep(
        self, run: WindowRun, reducer: Reducer[Any], cursor: WindowCursor, windows: int
    ) -> None:
        channels = run.arguments.channels
        # All windows take the alignment of the first, so a fallback covers the same channels.
        span = run.arguments.x, self.tile, run.start, run.stop, channels.extent
        for channel, fit in self.alignment.tiles(self.source, *span):
            extras, results = tuple(map(fit, self.extras)), tuple(map(fit, self.results))
            kernel = replace(self, source=fit(self.source), extras=extras, results=results)
            first = cursor.at(channels, channel)
            self._prefetch(first, windows)
            with kernel.pooling(run, reducer, channels, self.tile) as pool:
                pool(self.group(run, first, -1, windows))

    def _prefetch(self, first: WindowCursor, windows: int) -> None:
        if self.prefetched_shape is None:
            return
        (new_rows, new_columns), (*_, rows, columns) = self.prefetched_shape, first.taps
        for row in (rows.unrolled or range(0))[-new_rows:]:
            for column in range(new_columns * windows):
                cell = first.x + rows.stride * row + columns.stride * column
                self.source.prefetch(cell, self.tile, self.prefetch_distance)


def _prefetched_shape(call: WindowCall) -> tuple[int, int] | None:
    if len(call.geometry) == 1 or call.is_dilated or not call.outgrows_the_cache:
        return None
    down, across = call.geometry[-2:]
    most = call.tuning.most_prefetched_stride
    is_unbroken = call.row.x_stride == call.channels.extent * call.element_size
    slides = across.outputs > 1 and all(x.stride <= min(x.size, most) for x in (down, across))
    return (down.stride, across.stride) if is_unbroken and slides else None


@dataclass(frozen=True, kw_only=True)
class Planes(AcrossChannels):
    """For channels-first arrays with few windows in a row: each lane reads a plane of its own."""

    variant = "planes"

    @classmethod
    def applies(cls, call: WindowCall) -> bool:
        return call.channels.extent > 1 and not call.has_adjacent_channels

    @classmethod
    def suits(cls, call: WindowCall) -> bool:
        return call.has_short_rows

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        tile = call.gathered_tile(call.channels.extent)
        return WindowConfig(cls.variant, tile, unrolls_taps=call.unrolls_taps)

    @classmethod
    def build(cls, call: WindowCall, config: WindowConfig) -> WindowKernel:
        return cls(
            **shared_fields(call, config, call.channels),
            source=Access.of(call.x, call.channels.x_stride, steps=()),
            grain=config.tile,
            cells_per_load=call.gathered_cells_per_load(config.tile),
        )

    def specialised(self, arguments: TracedArguments) -> TracedArguments:
        arguments = super().specialised(arguments)
        if self.cells_per_load == 1:
            return arguments
        return arguments.with_x_stride(-1, self.source.format.size)

    def sweep(
        self, run: WindowRun, reducer: Reducer[Any], cursor: WindowCursor, windows: int
    ) -> None:
        with self.pooling(run, reducer, run.arguments.channels, self.tile) as pool:
            for first in self.tiles(run, cursor):
                pool([first])

    def tiles(self, run: WindowRun, cursor: WindowCursor) -> Iterator[WindowCursor]:
        """Loops over the tiles of a run."""
        channels = run.arguments.channels
        for channel in loop(run.start, run.stop, self.tile):
            yield cursor.at(channels, minimum(channel, channels.extent - self.tile))


class PackedPlanes(Planes):
    """For windows as wide as their planes, such as those of a global pool.

    Such a window is one run of memory. So each row takes a single load of the next power of two,
    and the lanes that run over into the next row are dropped.
    """

    variant = "packed_planes"
    builds_extents_in = True

    @classmethod
    def applies(cls, call: WindowCall) -> bool:
        if len(call.sizes) != 2 or not (super().applies(call) and call.has_adjacent_taps):
            return False
        (height, width), reducer = call.sizes, call.reducer
        is_one_run = not call.is_dilated and call.axes[-2].x_stride == width * call.element_size
        merges_rows_plainly = reducer.order != "row_major" and reducer.subtotal is None
        tuning = call.tuning
        is_small = 1 < height <= tuning.packed_side and 2 < width <= tuning.packed_side
        return is_one_run and is_small and merges_rows_plainly and not call.is_adaptive

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        # Each field of the state takes registers of its own, and a transpose of its own.
        fields, (height, width) = call.reducer.state_size // call.reducer.lane_size, call.sizes
        most = call.tuning.packed_loads // (height * fields**2)
        tile = min(most, call.vector_lanes, call.tuning.gathered_tile, call.channels.extent)
        if call.element_size == call.reducer.lane_size and width > 4 and width.bit_count() > 1:
            # Each shuffled last row waits in a register, and a square transposes most cheaply.
            tile = min(tile, next_power_of_two(width))
        return WindowConfig(cls.variant, power_of_two(tile), unrolls_taps=True)

    @classmethod
    def build(cls, call: WindowCall, config: WindowConfig) -> WindowKernel:
        return cls(
            **shared_fields(call, config, call.channels),
            source=Access.of(call.x, call.channels.x_stride, steps=(call.cells,)),
            grain=config.tile,
            cells_per_load=next_power_of_two(call.sizes[-1]),
        )

    def specialised(self, arguments: TracedArguments) -> TracedArguments:
        arguments = super().specialised(arguments)
        if self.sizes is None:
            return arguments
        return arguments.with_x_stride(0, self.sizes[-1] * self.source.format.size)

    def sweep(
        self, run: WindowRun, reducer: Reducer[Any], cursor: WindowCursor, windows: int
    ) -> None:
        with self.pooling(run, reducer, run.arguments.channels, self.tile, _PackedWalk) as pool:
            for first in self.tiles(run, cursor):
                pool([first])


class _PackedWalk(WindowWalk):
    def unrolled_columns(self, cell: Cell, outer: list[Taps], last: Taps) -> Iterator[State]:
        (rows,), count = outer, self.cells_per_load
        assert last.unrolled is not None and rows.unrolled is not None
        width, windows = len(last.unrolled), []
        # The load of the last row starts early instead, so that it ends where the window does.
        excess = count - width
        last_row = [min(lane + excess, count - 1) for lane in range(count)]
        # A load that keeps its order cannot be split to suit a widening conversion.
        widens = self.reader.access.format.size < self.reducer.lane_size
        start = cell.address if widens else cell.address.with_ordered_loads()
        for window in range(self.reader.windows):
            alone = self.of_window(window)
            first = cell._replace(address=start + self.reader.stride * window)
            above = alone.merged(first, [replace(rows, unrolled=rows.unrolled[:-1])], count)
            early = first.moved(rows, rows.unrolled[-1]).moved(last, -excess)
            read = alone.reader.read(early, count)
            inputs = tuple(each.shuffle(last_row) for each in read.inputs)
            assert read.position is not None
            below = read._replace(inputs=inputs, position=read.position.shuffle(last_row))
            windows.append(map_state(opaque, self.reducer.merge(above, self.reducer.lift(below))))
        together = map_state(lambda *pieces: concatenate(pieces), *windows)
        yield from self.apart(together, count)[:width]
