"""CPU strategies whose lanes are neighbouring windows in a row."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lanewise.kernels.access import Access
from lanewise.kernels.floats import FLOAT16
from lanewise.kernels.launch import CACHE_LINE, next_power_of_two, power_of_two
from lanewise.kernels.reducer import Reducer, map_state
from lanewise.kernels.schedules.window.axes import (
    AnyAxis,
    SlidingAxis,
    Taps,
    WindowArguments,
    WindowCursor,
)
from lanewise.kernels.schedules.window.kernel import (
    TracedArguments,
    WindowKernel,
    WindowRun,
    shared_fields,
)
from lanewise.kernels.schedules.window.strategy import WindowCall, WindowConfig
from lanewise.kernels.schedules.window.walk import Cell, State, WindowWalk
from lanewise.lang import I64, Lanes, clamp, concatenate, constant, loop, minimum, where


@dataclass(frozen=True, kw_only=True)
class AlongRows(WindowKernel):
    """Tiles cover a row's interior windows. Those that touch padding at its ends are peeled."""

    def interior_tiles(
        self, run: WindowRun, reducer: Reducer[Any], row: WindowCursor
    ) -> Iterator[tuple[Lanes, WindowCursor]]:
        """Loops over the tiles of a run. The row's last tile overlaps the one before it."""
        axis, (first, count) = row_axis(run), self._tiled(run)
        assert run.row_interior is not None
        first_interior, interior = run.row_interior
        # The fallback is rare, so it loops over the taps to keep the code small.
        size = self.sizes[-1] if self.sizes and reducer is self.reducer else axis.size
        for window in loop(first, first + count, self.tile):
            cursor = row.at(axis, minimum(window, first_interior + interior - self.tile))
            yield window, cursor.with_taps(-1, cursor.taps[-1].interior(size))

    def peeled_windows(self, run: WindowRun, row: WindowCursor) -> Iterator[WindowCursor]:
        """Loops over the windows of a run that no tile covers."""
        first, count = self._tiled(run)
        for number in loop(run.start, run.stop - count):
            yield row.at(row_axis(run), where(number < first, number, number + count))

    def _tiled(self, run: WindowRun) -> tuple[Lanes, Lanes]:
        """The first window of a run that tiles cover, and how many they cover."""
        assert run.row_interior is not None
        first_interior, interior = run.row_interior
        first = clamp(first_interior, run.start, run.stop)
        count = clamp(first_interior + interior, first, run.stop) - first
        return first, where(interior >= self.tile, count, 0)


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
            for window, first in self.interior_tiles(run, reducer, cursor):
                if self.prefetched_rows:
                    self._prefetch(cursor, run.stop + window, windows)
                pool(self.group(run, first, -2, windows))
        # For the peeled windows, the lanes run down the group instead.
        peeling = replace(self, cells_per_load=1).gathering()
        with peeling.pooling(run, reducer, run.grouped_axis, windows) as pool:
            for peeled in self.peeled_windows(run, cursor):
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

    def loops(self, arguments: WindowArguments[Any, Any]) -> tuple[list[AnyAxis], Any]:
        *outer, row = arguments.space
        return [*arguments.batch, *outer], row.along.extent

    def specialised(self, arguments: TracedArguments) -> TracedArguments:
        pixel_size = self.pixel_channels * self.source.format.size
        arguments = super().specialised(arguments).with_x_stride(-1, pixel_size)
        return arguments.with_pooled_axis(-1, stride=constant(self.cells_per_load, I64))

    def sweep(
        self, run: WindowRun, reducer: Reducer[Any], cursor: WindowCursor, windows: int
    ) -> None:
        with self.pooling(run, reducer, row_axis(run), self.tile) as pool:
            for _, first in self.interior_tiles(run, reducer, cursor):
                if self.prefetched_rows:
                    self._prefetch(first)
                pool([first])
        peeling = replace(self, cells_per_load=1)
        with peeling.pooling(run, reducer, row_axis(run), 1) as pool:
            for peeled in self.peeled_windows(run, cursor):
                pool([peeled])

    def _prefetch(self, tile: WindowCursor) -> None:
        """Asks for what lies ahead in the rows that no earlier window has read."""
        rows = tile.taps[-2]
        tile_bytes = self.tile * self.cells_per_load * self.pixel_channels * self.source.format.size
        for row in (rows.unrolled or range(0))[-self.prefetched_rows :]:
            for offset in range(0, tile_bytes, CACHE_LINE):
                (tile.x + rows.stride * row + (self.prefetch_distance + offset)).prefetch()
