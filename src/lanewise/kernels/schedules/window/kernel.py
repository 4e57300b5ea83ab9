"""What all window kernels share (the loop nest, the edges, the fallback), and the plainest one."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from lanewise.kernels.access import Access
from lanewise.kernels.launch import Launch
from lanewise.kernels.layout import Address
from lanewise.kernels.reducer import Reducer
from lanewise.kernels.schedules.window.axes import (
    AnyAxis,
    ResultAxis,
    SlidingAxis,
    WindowArguments,
    WindowCursor,
    WindowGroups,
    result_axis,
)
from lanewise.kernels.schedules.window.strategy import Strategy, WindowCall, WindowConfig
from lanewise.kernels.schedules.window.walk import CellReader, WindowWalk
from lanewise.lang import (
    I64,
    MASK,
    Lanes,
    Pointer,
    Type,
    Variable,
    any_lane,
    constant,
    loop,
    otherwise,
    when,
)
from lanewise.targets.grid import Grid, count_items

TracedArguments: TypeAlias = WindowArguments[Lanes, Pointer]
WalkMaker: TypeAlias = Callable[[Reducer[Any], CellReader, int], WindowWalk]


@dataclass(frozen=True)
class WindowRun:
    """One thread's share of the lanes' axis, for one group of windows on the axis outside it."""

    arguments: TracedArguments
    grouped_axis: AnyAxis
    row_interior: tuple[Lanes, Lanes] | None
    """The first interior window of a row and their number. It takes divisions, so is found once."""
    start: Lanes
    stop: Lanes
    needs_fallback: Variable


@dataclass(frozen=True, kw_only=True)
class WindowKernel(Strategy):
    """A strategy whose threads each work alone. An instance is the kernel that runs a call.

    Calls run one way. `trace` runs the outer loops and calls the subclass's `sweep`, which runs the
    inner loop and calls `pooling`, which hands each tile to a `WindowWalk`.
    """

    reducer: Reducer[Any]
    source: Access
    extras: tuple[Access, ...]
    results: tuple[Access, ...]
    """Each access steps along the lanes' axis."""
    tile: int
    grain: int
    """How much of the lanes' axis is one item of work."""
    sizes: tuple[int, ...] | None
    """The window's size, if its taps are unrolled. Without the last axis, only columns are."""
    is_dilated: bool
    unroll: int = 1
    unroll_stride: int = 0
    """Cells from one window of a group to the next."""
    cells_per_load: int = 1
    """How many adjacent cells of each window are loaded as one."""
    pixel_channels: int = 1
    """How many adjacent channels of each window have a lane, if the lanes run along a row."""
    has_edges: bool = True
    """False promises whole groups of windows that touch no padding, which saves their code."""

    @classmethod
    @abstractmethod
    def build(cls, call: WindowCall, config: WindowConfig) -> WindowKernel: ...

    @classmethod
    def launches(
        cls, call: WindowCall, config: WindowConfig, arguments: WindowArguments[int, Address]
    ) -> list[Launch]:
        kernel = cls.build(call, config)
        return [Launch(kernel, arguments, kernel.items(arguments), call.cost)]

    @abstractmethod
    def loops(self, arguments: WindowArguments[Any, Any]) -> tuple[list[AnyAxis], Any]:
        """The axes that are looped over, outermost first, and the extent of the lanes' axis."""

    @abstractmethod
    def sweep(
        self, run: WindowRun, reducer: Reducer[Any], cursor: WindowCursor, windows: int
    ) -> None:
        """Pools a run of the lanes' axis, for `windows` neighbours that start at the cursor."""

    @property
    def least_channels(self) -> int:
        """How many channels a call must have."""
        return 1

    def items(self, arguments: WindowArguments[int, Any]) -> int:
        (*outer, grouped), length = self.loops(arguments)
        groups = WindowGroups(grouped, self.unroll)
        extents = [result_axis(axis).extent for axis in outer]
        return count_items([*extents, groups.count, length], self.grain)

    def trace(self, grid: Grid, arguments: TracedArguments) -> None:
        arguments = self.specialised(arguments)
        (*outer, grouped), length = self.loops(arguments)
        groups = WindowGroups(grouped, self.unroll)
        row = arguments.space[-1]
        interior = row.interior() if isinstance(row, SlidingAxis) else None
        extents = [*(result_axis(axis).extent for axis in outer), groups.count]
        for index, start, stop in grid.runs([*extents, constant(length, I64)], self.grain):
            cursor = WindowCursor(arguments.x, arguments.extras, arguments.outs, constant(0, I64))
            for axis, position in zip(outer, index, strict=False):
                cursor = cursor.at(axis, position)
            run = WindowRun(arguments, grouped, interior, start, stop, Variable(constant(0, MASK)))
            self._pool_group(run, cursor, *groups.windows(index[-1]))

    def specialised(self, arguments: TracedArguments) -> TracedArguments:
        """The arguments, with a constant in place of each that this kernel has built in."""
        known = self.sizes or ()
        for number, axis in enumerate(arguments.space):
            if isinstance(axis, SlidingAxis):
                size = constant(known[number], I64) if number < len(known) else axis.size
                dilation = axis.dilation if self.is_dilated else constant(1, I64)
                arguments = arguments.with_pooled_axis(number, size=size, dilation=dilation)
        return arguments

    def with_known_out_strides(self, axis: ResultAxis[Lanes]) -> ResultAxis[Lanes]:
        pairs = zip(self.results, axis.out_strides, strict=True)
        strides = tuple(constant(access.stride(stride), I64) for access, stride in pairs)
        return axis._replace(out_strides=strides)

    def _pool_group(self, run: WindowRun, outer: WindowCursor, first: Lanes, count: Lanes) -> None:
        cursor = outer.at(run.grouped_axis, first)

        def one_by_one(reducer: Reducer[Any]) -> None:
            for window in loop(first, first + count):
                self.sweep(run, reducer, outer.at(run.grouped_axis, window), 1)

        if self.sizes is None:
            one_by_one(self.reducer)
        elif not self.has_edges:
            self.sweep(run, self.reducer, cursor.interior(self.sizes), self.unroll)
        else:
            with when(cursor.is_interior(self.sizes) & (count == self.unroll)):
                self.sweep(run, self.reducer, cursor.interior(self.sizes), self.unroll)
            with otherwise():
                one_by_one(self.reducer)
        if self.reducer.fallback is not None:
            with when(run.needs_fallback.value, rare=True):
                one_by_one(self.reducer.fallback)

    def group(
        self, run: WindowRun, first: WindowCursor, axis: int, windows: int
    ) -> list[WindowCursor]:
        """A window and its next neighbours along a pooled axis.

        They all count their taps from the same cell. That lets LLVM see which loads and merges
        they have in common, and do those once.
        """
        cursors = [first]
        for number in range(1, windows):
            taps, offset = first.taps[axis], number * self.unroll_stride
            assert taps.unrolled is not None
            taps = replace(taps, unrolled=range(offset, offset + len(taps.unrolled)))
            moved = first.with_outs_moved(result_axis(run.grouped_axis), number)
            cursors.append(moved.with_taps(axis, taps))
        return cursors

    def reader(
        self, run: WindowRun, axis: AnyAxis, windows: int, cursor: WindowCursor
    ) -> CellReader:
        """Reads `windows` neighbours along `axis`, of which the first is at the cursor."""
        along, last = result_axis(axis), run.arguments.space[-1]
        stride, position_step = along.x_stride, constant(0, I64)
        if isinstance(axis, SlidingAxis):
            stride = along.x_stride * axis.stride
            position_step = axis.stride if axis is last else axis.stride * last.cells
        channels, parameters = self.pixel_channels, run.arguments.parameters
        if channels == 1:
            extras = self.load_extras(run, axis, windows, cursor)
        else:
            pixels = self.load_extras(run, run.arguments.channels, channels, cursor)
            extras = [pixel.shuffle([*range(channels)] * windows) for pixel in pixels]
        return CellReader(
            self.source, windows, stride, position_step, parameters, tuple(extras), channels
        )

    def load_extras(
        self, run: WindowRun, axis: AnyAxis, windows: int, cursor: WindowCursor
    ) -> list[Lanes]:
        places = zip(self.extras, cursor.extras, result_axis(axis).extra_strides, strict=True)
        return [access.load(at, stride, windows) for access, at, stride in places]

    @contextmanager
    def pooling(
        self,
        run: WindowRun,
        reducer: Reducer[Any],
        axis: AnyAxis,
        windows: int,
        walk_of: WalkMaker = WindowWalk,
    ) -> Iterator[Callable[[Sequence[WindowCursor]], None]]:
        """Gives a function that pools and stores `windows` neighbours along `axis` at each cursor.

        The lanes that need the fallback are collected in a vector, which is tested once at the end.
        """
        flags = Variable(
            constant(0, Type("int", 8 * reducer.lane_size), windows * self.pixel_channels)
        )
        out_strides = result_axis(axis).out_strides

        def pool(cursors: Sequence[WindowCursor]) -> None:
            walk = walk_of(
                reducer, self.reader(run, axis, windows, cursors[0]), self.cells_per_load
            )
            # All loads come before any store, since LLVM must assume that a store changes them.
            reduced = [walk.reduce(cursor) for cursor in cursors]
            for cursor, (state, values) in zip(cursors, reduced, strict=True):
                places = zip(self.results, cursor.outs, out_strides, values, strict=True)
                for access, out, stride, lanes in places:
                    access.store(out, stride, lanes)
                if reducer.fallback is not None:
                    flags.value |= reducer.needs_fallback(state)

        yield pool
        run.needs_fallback.value |= any_lane(flags.value != 0)

    def gathering(self) -> WindowKernel:
        """The same kernel, loading and storing one lane at a time, so along any axis."""
        source = replace(self.source, step=None)
        results = tuple(replace(access, step=None) for access in self.results)
        return replace(self, source=source, results=results)


def shared_fields(call: WindowCall, config: WindowConfig, lanes: ResultAxis[int]) -> dict[str, Any]:
    """The fields that every strategy has, but for `source` and `grain`."""
    extras = zip(call.extras, lanes.extra_strides, strict=True)
    outs = zip(call.outs, lanes.out_strides, strict=True)
    return {
        "reducer": call.reducer,
        "extras": tuple(Access.of(layout, stride, steps=(0, 1)) for layout, stride in extras),
        "results": tuple(Access.of(layout, stride) for layout, stride in outs),
        "tile": config.tile,
        "sizes": call.sizes if config.unrolls_taps else None,
        "is_dilated": call.is_dilated,
    }


@dataclass(frozen=True, kw_only=True)
class OneWindow(WindowKernel):
    """Serves any call. Each window is an item of work, and a CPU reads a wide one as vectors."""

    variant = "one_window"

    @classmethod
    def applies(cls, call: WindowCall) -> bool:
        return True

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        return WindowConfig(cls.variant, tile=1, unrolls_taps=call.unrolls_taps)

    @classmethod
    def build(cls, call: WindowCall, config: WindowConfig) -> WindowKernel:
        return cls(
            **shared_fields(call, config, call.row),
            source=Access(call.x.format, call.x.swapped, step=None),
            grain=1,
            cells_per_load=call.gathered_cells_per_load(tile=1),
        )

    def loops(self, arguments: WindowArguments[Any, Any]) -> tuple[list[AnyAxis], Any]:
        return [*arguments.batch, arguments.channels, *arguments.space], 1

    def specialised(self, arguments: TracedArguments) -> TracedArguments:
        arguments = super().specialised(arguments)
        if self.cells_per_load > 1:
            arguments = arguments.with_x_stride(-1, self.source.format.size)
        along = self.with_known_out_strides(arguments.space[-1].along)
        return arguments.with_pooled_axis(-1, along=along)

    def sweep(
        self, run: WindowRun, reducer: Reducer[Any], cursor: WindowCursor, windows: int
    ) -> None:
        with self.pooling(run, reducer, run.arguments.channels, 1) as pool:
            pool([cursor])
