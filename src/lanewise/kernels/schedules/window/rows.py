"""CPU strategies that move along a row of windows, in which neighbours share their loads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lanewise.kernels.access import Access
from lanewise.kernels.floats import FLOAT16
from lanewise.kernels.launch import CACHE_LINE, next_power_of_two, power_of_two
from lanewise.kernels.reducer import Accumulator, Reducer, map_state
from lanewise.kernels.schedules.window.axes import (
    AnyAxis,
    SlidingAxis,
    Taps,
    WindowArguments,
    WindowCursor,
    result_axis,
)
from lanewise.kernels.schedules.window.kernel import (
    TracedArguments,
    WindowKernel,
    WindowRun,
    shared_fields,
)
from lanewise.kernels.schedules.window.strategy import WindowCall, WindowConfig
from lanewise.kernels.schedules.window.walk import Cell, State, WindowWalk
from lanewise.lang import I64, Lanes, clamp, concatenate, constant, loop, minimum, when, where


@dataclass(frozen=True, kw_only=True)
class AlongRows(WindowKernel):
    """Tiles cover a row's interior windows. Those that touch padding at its ends are peeled."""

    def loops(self, arguments: WindowArguments[Any, Any]) -> tuple[list[AnyAxis], Any]:
        *outer, row = arguments.space
        return [*arguments.batch, *outer], row.along.extent

    def interior_tiles(
        self, run: WindowRun, reducer: Reducer[Any], row: WindowCursor, tile: int
    ) -> Iterator[tuple[Lanes, WindowCursor]]:
        """Loops over the tiles of a run. The row's last tile overlaps the one before it."""
        axis, (first, count) = row_axis(run), _tiled(run, tile)
        assert run.row_interior is not None
        first_interior, interior = run.row_interior
        # The fallback is rare, so it loops over the taps to keep the code small.
        size = self.sizes[-1] if self.sizes and reducer is self.reducer else axis.size
        for window in loop(first, first + count, tile):
            cursor = row.at(axis, minimum(window, first_interior + interior - tile))
            yield window, cursor.with_taps(-1, cursor.taps[-1].interior(size))


def _peeled_windows(run: WindowRun, row: WindowCursor, tile: int) -> Iterator[WindowCursor]:
    """Loops over the windows of a run that no tile covers."""
    first, count = _tiled(run, tile)
    for number in loop(run.start, run.stop - count):
        yield row.at(row_axis(run), where(number < first, number, number + count))


def _tiled(run: WindowRun, tile: int) -> tuple[Lanes, Lanes]:
    """The first window of a run that tiles of so many windows cover, and how many they cover."""
    assert run.row_interior is not None
    first_interior, interior = run.row_interior
    first = clamp(first_interior, run.start, run.stop)
    count = clamp(first_interior + interior, first, run.stop) - first
    return first, where(interior >= tile, count, 0)


def row_axis(run: WindowRun) -> SlidingAxis[Lanes]:
    axis = run.arguments.space[-1]
    assert isinstance(axis, SlidingAxis)
    return axis


def row_grain(call: WindowCall, tile: int) -> int:
    # Huge windows are dealt out a tile at a time, so that Ctrl-C need not wait for a whole row.
    return tile if call.cells > call.tuning.huge_cells else call.tuning.row_grain


@dataclass(frozen=True, kw_only=True)
class Rows(AlongRows):
    """For channels-first arrays and plain images. At a small stride, loads are whole vectors."""

    variant = "rows"

    halo: int = 0
    """If not 0, overlapping windows share columns, and this many cells are loaded after a tile."""
    prefetched_rows: int = 0
    """If not 0, how many rows of the input a group of windows moves down by."""
    prefetch_distance: int = 0

    @classmethod
    def applies(cls, call: WindowCall) -> bool:
        return min(call.geometry[-1].interior, call.vector_lanes) > 1

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        interior, unroll = call.geometry[-1].interior, 1
        if _source(call).step is None:
            return WindowConfig(cls.variant, call.gathered_tile(interior), 1, call.unrolls_taps)
        if len(call.geometry) > 1:
            down = call.geometry[-2]
            unroll = call.unroll_along(down, 4 if down.stride < down.size else 2)
            # Windows that share no rows gain nothing from a group, unless the rows are short.
            is_long = _row_bytes(call) > call.tuning.short_row_bytes
            if down.stride == down.size and is_long and _prefetches(call, unroll=1):
                unroll = 1
        tile = power_of_two(min(call.vector_lanes, interior))
        return WindowConfig(cls.variant, tile, unroll, call.unrolls_taps)

    @classmethod
    def build(cls, call: WindowCall, config: WindowConfig) -> WindowKernel:
        source, halo = _source(call), 0
        if call.has_adjacent_taps and source.step is not None and source.step <= call.sizes[-1]:
            cells_per_load, halo = source.step, _halo(call, config)
        else:
            cells_per_load = call.gathered_cells_per_load(config.tile)
        prefetches = source.step is not None and _prefetches(call, config.unroll)
        return cls(
            **shared_fields(call, config, call.row),
            source=source,
            grain=row_grain(call, config.tile),
            unroll=config.unroll,
            unroll_stride=call.geometry[-2].stride if config.unroll > 1 else 0,
            cells_per_load=cells_per_load,
            halo=halo,
            prefetched_rows=config.unroll * call.geometry[-2].stride if prefetches else 0,
            prefetch_distance=call.target.tuning.prefetch_distance,
        )

    def loops(self, arguments: WindowArguments[Any, Any]) -> tuple[list[AnyAxis], Any]:
        *outer, row = arguments.space
        return [*arguments.batch, arguments.channels, *outer], row.along.extent

    def specialised(self, arguments: TracedArguments) -> TracedArguments:
        arguments, step = super().specialised(arguments), self.source.step
        if step is not None:
            arguments = arguments.with_pooled_axis(-1, stride=constant(step, I64))
        if step is not None or self.cells_per_load > 1:
            arguments = arguments.with_x_stride(-1, self.source.format.size)
        along = self.with_known_out_strides(arguments.space[-1].along)
        return arguments.with_pooled_axis(-1, along=along)

    def sweep(
        self, run: WindowRun, reducer: Reducer[Any], cursor: WindowCursor, windows: int
    ) -> None:
        walk = partial(_HaloWalk, halo=self.halo) if self.halo else WindowWalk
        with self.pooling(run, reducer, row_axis(run), self.tile, walk) as pool:
            for window, first in self.interior_tiles(run, reducer, cursor, self.tile):
                if self.prefetched_rows:
                    self._prefetch(cursor, run.stop + window, windows)
                pool(self.group(run, first, -2, windows))
        # For the peeled windows, the lanes run down the group instead.
        peeling = replace(self, cells_per_load=1).gathering()
        with peeling.pooling(run, reducer, run.grouped_axis, windows) as pool:
            for peeled in _peeled_windows(run, cursor, self.tile):
                pool([peeled])

    def _prefetch(self, row: WindowCursor, windows_ahead: Lanes, windows: int) -> None:
        """Asks for a tile's share of the rows to come, in the order of their addresses."""
        rows = self.prefetched_rows * windows // self.unroll
        bytes_per_window = rows * (self.source.step or 1) * self.source.format.size
        ahead = row.x + windows_ahead * bytes_per_window + self.prefetch_distance
        for offset in range(0, self.tile * bytes_per_window, CACHE_LINE):
            (ahead + offset).prefetch()


def _source(call: WindowCall) -> Access:
    is_dense = call.row.x_stride == call.element_size
    steps = call.tuning.row_strides if is_dense else ()
    return Access.of(call.x, call.row.x_stride * call.geometry[-1].stride, steps)


def _halo(call: WindowCall, config: WindowConfig) -> int:
    if not config.unrolls_taps or call.is_dilated or call.reducer.order == "row_major":
        return 0
    stride, lane_size = call.geometry[-1].stride, call.reducer.lane_size
    overlap = call.sizes[-1] - stride
    # A shuffle pays only if it spares two loads, or one that would straddle two cache lines.
    pays = stride > 1 or (lane_size >= 4 and config.tile * lane_size >= CACHE_LINE)
    if not (pays and 0 < overlap <= config.tile):
        return 0
    # x86 widens four float16 values straight from memory, but fewer take an extra shuffle.
    widens_halves = call.x.format is FLOAT16 and call.element_size < lane_size
    return max(next_power_of_two(overlap), min(4, config.tile) if widens_halves else 1)


def _row_bytes(call: WindowCall) -> int:
    return call.geometry[-1].cells * call.element_size


def _prefetches(call: WindowCall, unroll: int) -> bool:
    """Whether a group of `unroll` windows should ask for the next group's rows.

    Rows that are read side by side defeat the processor's own prefetcher.
    """
    if len(call.geometry) == 1 or call.is_adaptive or not call.outgrows_the_cache:
        return False
    tuning, down, row_bytes = call.tuning, call.geometry[-2], _row_bytes(call)
    is_dense = call.axes[-2].x_stride == row_bytes
    fits = unroll * down.stride * row_bytes <= tuning.most_prefetched_bytes
    return is_dense and fits and down.stride <= min(down.size, tuning.most_prefetched_stride)


@dataclass(frozen=True)
class _HaloWalk(WindowWalk):
    """A column past the stride is one that the next window has, so it is taken from the next lane.

    The last window has no next lane. Its columns come from the halo, a short load of their own.
    """

    halo: int = 0

    def unrolled_columns(self, cell: Cell, outer: list[Taps], last: Taps) -> Iterator[State]:
        assert last.unrolled is not None
        width, stride, windows = len(last.unrolled), self.cells_per_load, self.reader.windows
        columns = self.columns(cell, outer, stride)
        halo_start = width - self.halo
        halo_cell = cell.moved(last, (windows - 1) * stride + halo_start)
        halo = self.of_window(windows - 1).merged(halo_cell, outer, self.halo)
        order = self.window_order
        next_lanes = [[*order, windows].index(window + 1) for window in order]
        for column in range(stride, width):

            def shifted(tile: Lanes, after: Lanes, lane: int = column - halo_start) -> Lanes:
                return concatenate([tile, after[lane].spread(tile.width)]).shuffle(next_lanes)

            columns.append(map_state(shifted, columns[column - stride], halo))
        yield from columns


@dataclass(frozen=True, kw_only=True)
class Pixels(AlongRows):
    """For images with a few interleaved channels, such as RGB: a tile has every channel.

    A row is then one run of memory, which is loaded as whole vectors.
    """

    variant = "pixels"
    builds_extents_in = True

    prefetched_rows: int
    """How many of a window's last rows are prefetched."""
    prefetch_distance: int

    @classmethod
    def applies(cls, call: WindowCall) -> bool:
        channels, row, last = call.channels, call.row, call.geometry[-1]
        sizes = tuple(layout.format.size for layout in (call.x, *call.outs))
        pixel_sizes = tuple(channels.extent * size for size in sizes)
        return (
            1 < channels.extent <= call.tuning.few_channels
            and (channels.x_stride, *channels.out_strides) == sizes
            and (row.x_stride, *row.out_strides) == pixel_sizes
            and last.dilation == 1
            and last.stride <= min(last.size, call.tuning.pixel_stride)
            and min(last.interior, call.vector_lanes) > 1
        )

    @classmethod
    def suits(cls, call: WindowCall) -> bool:
        fills_vectors = call.channels.extent % call.vector_lanes == 0
        return not fills_vectors and call.geometry[-1].interior >= call.tuning.least_lanes

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        last = call.geometry[-1]
        room = call.tuning.state_vectors * call.target.vector_bytes // call.reducer.state_size
        tile = min(room // (call.channels.extent * last.stride), call.vector_lanes, last.interior)
        return WindowConfig(cls.variant, power_of_two(tile), unrolls_taps=call.unrolls_taps)

    @classmethod
    def build(cls, call: WindowCall, config: WindowConfig) -> WindowKernel:
        channels, stride = call.channels.extent, call.geometry[-1].stride
        prefetches = call.outgrows_the_cache and len(call.geometry) > 1
        return cls(
            **shared_fields(call, config, call.channels),
            source=Access(call.x.format, call.x.swapped, step=stride * channels),
            grain=row_grain(call, config.tile),
            cells_per_load=stride,
            pixel_channels=channels,
            prefetched_rows=call.geometry[-2].stride if prefetches else 0,
            prefetch_distance=call.tuning.pixel_prefetch_distance,
        )

    def specialised(self, arguments: TracedArguments) -> TracedArguments:
        pixel_size = self.pixel_channels * self.source.format.size
        arguments = super().specialised(arguments).with_x_stride(-1, pixel_size)
        return arguments.with_pooled_axis(-1, stride=constant(self.cells_per_load, I64))

    def sweep(
        self, run: WindowRun, reducer: Reducer[Any], cursor: WindowCursor, windows: int
    ) -> None:
        with self.pooling(run, reducer, row_axis(run), self.tile) as pool:
            for _, first in self.interior_tiles(run, reducer, cursor, self.tile):
                if self.prefetched_rows:
                    self._prefetch(first)
                pool([first])
        peeling = replace(self, cells_per_load=1)
        with peeling.pooling(run, reducer, row_axis(run), 1) as pool:
            for peeled in _peeled_windows(run, cursor, self.tile):
                pool([peeled])

    def _prefetch(self, tile: WindowCursor) -> None:
        """Asks for what lies ahead in the rows that no earlier window has read."""
        rows = tile.taps[-2]
        tile_bytes = self.tile * self.cells_per_load * self.pixel_channels * self.source.format.size
        for row in (rows.unrolled or range(0))[-self.prefetched_rows :]:
            for offset in range(0, tile_bytes, CACHE_LINE):
                (tile.x + rows.stride * row + (self.prefetch_distance + offset)).prefetch()


@dataclass(frozen=True, kw_only=True)
class SlidingChannels(AlongRows):
    """For channels-last windows that overlap. A tile of channels slides along some rows of them.

    The columns that a window shares with the next stay in registers, so each is merged only once.
    """

    variant = "sliding_channels"

    shared_columns: int
    prefetched_rows: int
    """If not 0, how many rows of the input a window moves down by."""

    @classmethod
    def applies(cls, call: WindowCall) -> bool:
        last = call.geometry[-1]
        overlaps = last.stride < last.size and last.dilation == 1 and last.interior > 1
        has_columns = call.cells > last.size and call.reducer.order != "row_major"
        return call.has_adjacent_channels and call.unrolls_taps and overlaps and has_columns

    @classmethod
    def suits(cls, call: WindowCall) -> bool:
        last, tuning = call.geometry[-1], call.tuning
        fits_registers = last.size - last.stride <= tuning.state_vectors
        # With few cells shared, it matters more to read memory in order.
        waits_for_memory = call.comes_from_memory and last.stride > 1
        fills_lanes = call.channels.extent >= tuning.least_lanes
        return fits_registers and fills_lanes and not waits_for_memory

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        down, across = call.geometry[-2:]
        unroll = call.unroll_along(down, 2) if down.stride < down.size else 1
        vectors = call.tuning.state_vectors // power_of_two(across.size - across.stride)
        if call.row.x_stride % call.tuning.aliased_stride == 0:
            vectors = min(2 * vectors, call.tuning.state_vectors)
        return WindowConfig(cls.variant, call.channel_tile(vectors), unroll, unrolls_taps=True)

    @classmethod
    def configs(cls, call: WindowCall) -> list[WindowConfig]:
        return [config for config in super().configs(call) if config.unrolls_taps]

    @classmethod
    def build(cls, call: WindowCall, config: WindowConfig) -> WindowKernel:
        down, across = call.geometry[-2:]
        prefetches = call.comes_from_memory and down.stride <= down.size
        return cls(
            **shared_fields(call, config, call.channels),
            source=Access.of(call.x, call.channels.x_stride),
            grain=call.tuning.slide,
            unroll=config.unroll,
            unroll_stride=down.stride if config.unroll > 1 else 0,
            shared_columns=across.size - across.stride,
            prefetched_rows=down.stride if prefetches else 0,
        )

    @property
    def least_channels(self) -> int:
        return self.tile

    def sweep(
        self, run: WindowRun, reducer: Reducer[Any], cursor: WindowCursor, windows: int
    ) -> None:
        channels = run.arguments.channels
        for start in loop(run.start, run.stop, self.grain):
            part = replace(run, start=start, stop=minimum(start + self.grain, run.stop))
            for channel in loop(0, channels.extent, self.tile):
                row = cursor.at(channels, minimum(channel, channels.extent - self.tile))
                if reducer is self.reducer:
                    self._slide(part, row, windows)
                    others = _peeled_windows(part, row, 1)
                else:
                    others = (row.at(row_axis(run), each) for each in loop(start, part.stop))
                with self.pooling(run, reducer, channels, self.tile) as pool:
                    for first in others:
                        pool(self.group(run, first, -2, windows))

    def _slide(self, run: WindowRun, row: WindowCursor, windows: int) -> None:
        """Pools the interior windows of a run."""
        channels, (start, count) = run.arguments.channels, _tiled(run, 1)
        walk, kept = WindowWalk(self.reducer, self.reader(run, channels, self.tile, row)), []
        with when(count > 0):
            for cursor in self.group(run, row.at(row_axis(run), start), -2, windows):
                (*outer, last), cell = cursor.taps, Cell(cursor.x, cursor.position)
                columns = walk.unrolled_columns(cell, outer, last.interior(self.shared_columns))
                kept.append([Accumulator(column, self.tile) for column in columns])
            sliding = partial(_SlidingWalk, kept=iter(kept))
            with self.pooling(run, self.reducer, channels, self.tile, sliding) as pool:
                for _, first in self.interior_tiles(run, self.reducer, row, 1):
                    group = self.group(run, first, -2, windows)
                    if self.prefetched_rows:
                        self._prefetch(run, group)
                    pool(group)

    def _prefetch(self, run: WindowRun, group: list[WindowCursor]) -> None:
        """Asks for the results and the new cells of the group below."""
        last, windows, down = group[-1], len(group), result_axis(run.grouped_axis)
        for cursor in group:
            for access, out, stride in zip(
                self.results, cursor.outs, down.out_strides, strict=True
            ):
                access.prefetch(out, self.tile, stride * windows, level=2)
        *_, rows, columns = last.taps
        if rows.unrolled is None or columns.unrolled is None:
            return
        for row in range(self.prefetched_rows * windows):
            for column in columns.unrolled[self.shared_columns :]:
                below = rows.stride * (rows.unrolled.stop + row) + columns.stride * column
                self.source.prefetch(last.x, self.tile, below, level=2)


@dataclass(frozen=True, kw_only=True)
class _SlidingWalk(WindowWalk):
    kept: Iterator[list[Accumulator[State]]]
    """For each window of a group in turn, its first columns, which the window before it left."""

    def unrolled_columns(self, cell: Cell, outer: list[Taps], last: Taps) -> Iterator[State]:
        assert last.unrolled is not None
        kept = next(self.kept)
        new = replace(last, unrolled=last.unrolled[len(kept) :])
        columns = [*(each.state for each in kept), *super().unrolled_columns(cell, outer, new)]
        for each, column in zip(kept, columns[-len(kept) :], strict=True):
            each.state = column
        yield from columns
