"""Maps of inputs whose adjacent elements lie across the output's rows, a panel at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from lanewise.kernels.access import Access, storage_type
from lanewise.kernels.body import Body
from lanewise.kernels.launch import (
    Launch,
    Parameter,
    advanced,
    next_power_of_two,
    power_of_two,
)
from lanewise.kernels.loops import Loop, Nest
from lanewise.kernels.schedules import Schedule
from lanewise.kernels.schedules.map.rows import (
    MapArguments,
    MapConfig,
    MapKernel,
    MapRow,
    MapSchedule,
    bind_map,
)
from lanewise.kernels.transpose import SEGMENT_BYTES, transposed
from lanewise.lang import (
    I64,
    Lanes,
    Pointer,
    Type,
    constant,
    group_buffer,
    loop,
    minimum,
    stack_buffer,
    when,
)
from lanewise.targets import Target
from lanewise.targets.grid import GROUP, WARP, Grid, RangeGrid, ThreadGrid, count_items, unravel


@dataclass(frozen=True)
class TransposingConfig:
    rows: int
    columns: int
    """The extents of a panel of the output."""
    variant: Literal["transposing"] = "transposing"


def square_side(size: int) -> int:
    """The side of the squares that are transposed in registers, for elements of this size."""
    return max(SEGMENT_BYTES // size, 8)


@dataclass(frozen=True)
class TransposingSchedule(Schedule[MapConfig | TransposingConfig]):
    """Along a row of the output, each element of a transposed input is in a cache line of its own.

    So panels of it are transposed into a buffer, from which the plain kernel reads whole vectors.
    """

    target: Target
    body: Body
    nest: Nest[int]
    """The transposed inputs have their adjacent elements along the last loop but one."""
    outputs: int
    parameters: Sequence[Parameter]
    transposed_inputs: tuple[int, ...]
    plain: MapSchedule

    def configs(self) -> list[MapConfig | TransposingConfig]:
        panel = self.choose()
        narrower = replace(panel, columns=panel.columns // 2)
        return [panel, narrower, replace(narrower, rows=panel.rows * 2), *self.plain.configs()]

    def choose(self) -> TransposingConfig:
        tuning = self.target.tuning.map
        sizes = [self.nest.layouts[number].format.size for number in self.transposed_inputs]
        rows = tuning.transposed_run_bytes // max(*sizes, 2)
        columns = power_of_two(tuning.transposed_block_bytes // (rows * sum(sizes)))
        return TransposingConfig(rows, max(columns, 2 * square_side(min(sizes))))

    def launches(self, config: MapConfig | TransposingConfig) -> list[Launch]:
        if isinstance(config, MapConfig):
            return self.plain.launches(config)
        *outer, rows, columns = self.nest.loops
        kernel = TransposingKernel(
            self._panel_kernel(config), self.transposed_inputs, config.rows, config.columns
        )
        extents = [*(each.extent for each in outer), -(-rows.extent // config.rows), columns.extent]
        arguments = bind_map(kernel.inner, self.nest, self.parameters)
        return [Launch(kernel, arguments, count_items(extents, config.columns), self.plain.cost)]

    def _panel_kernel(self, config: TransposingConfig) -> MapKernel:
        """The kernel for one panel, in which the transposed inputs have adjacent elements."""
        columns = self.nest.loops[-1]
        strides = tuple(
            layout.format.size if number in self.transposed_inputs else columns.strides[number]
            for number, layout in enumerate(self.nest.layouts)
        )
        row = self.nest._replace(loops=[Loop(min(columns.extent, config.columns), strides)])
        schedule = MapSchedule(self.target, self.body, row, self.outputs, self.parameters)
        return schedule.kernel(replace(schedule.choose(), variant="tiled"))


@dataclass(frozen=True)
class TransposingKernel:
    inner: MapKernel
    transposed_inputs: tuple[int, ...]
    rows: int
    columns: int

    def trace(self, grid: Grid, arguments: MapArguments[Lanes, Pointer]) -> None:
        *outer, height, width = arguments.extents
        bands = (height + (self.rows - 1)) // self.rows
        for (*plane, band), start, stop in grid.runs([*outer, bands, width], self.columns):
            top = band * self.rows
            for left in loop(start, stop, self.columns):
                starts = zip(arguments.pointers, arguments.strides, strict=True)
                pointers = [advanced(at, (*plane, top, left), steps) for at, steps in starts]
                strides = [steps[-2:] for steps in arguments.strides]
                extents = minimum(height - top, self.rows), minimum(stop - left, self.columns)
                for number in self.transposed_inputs:
                    pointers[number], strides[number] = self._buffered(
                        number, pointers[number], strides[number][-1], *extents
                    )
                panel = arguments._replace(
                    pointers=tuple(pointers), strides=tuple(strides), extents=extents
                )
                self.inner.trace(RangeGrid(constant(0, I64), None), panel)

    def _buffered(
        self, number: int, corner: Pointer, stride: Lanes, height: Lanes, width: Lanes
    ) -> tuple[Pointer, tuple[Lanes, ...]]:
        """Transposes an input's panel into a buffer. Gives its place and strides there.

        The last squares end with the panel, and so may start before it. The array has those
        elements, and the buffer has a margin for them.
        """
        size = self.inner.inputs[number].format.size
        type, side = Type("uint", 8 * size), square_side(size)
        pitch = (self.columns + side) * size
        buffer = stack_buffer((self.rows + side) * pitch) + (side * pitch + side * size)
        for column in loop(0, width, side):
            column = minimum(column, width - side)
            for row in loop(0, height, side):
                row = minimum(row, height - side)
                square = _square(corner + (column * stride + row * size), stride, type, side)
                for below, lanes in enumerate(square):
                    (buffer + ((row + below) * pitch + column * size)).store(lanes)
        return buffer, (constant(pitch, I64), constant(size, I64))


def _square(corner: Pointer, stride: Lanes, type: Type, side: int) -> list[Lanes]:
    def piece_at(line: int, start: int) -> Lanes:
        return (corner + (stride * line + start * type.size)).load(type, SEGMENT_BYTES // type.size)

    return transposed(piece_at, side, side)


class DeviceTransposingSchedule(TransposingSchedule):
    """A group of threads takes each panel, and transposes it in shared memory."""

    def configs(self) -> list[MapConfig | TransposingConfig]:
        return [self.choose(), *self.plain.configs()]

    def choose(self) -> TransposingConfig:
        """A panel that is two warps wide, unless the array is narrower than that."""
        height, width = (next_power_of_two(each.extent) for each in self.nest.loops[-2:])
        tuning, layouts = self.target.tuning.map, self.nest.layouts
        size = sum(layouts[number].format.size for number in self.transposed_inputs)
        area = power_of_two(tuning.device_panel_bytes // max(size, 4))
        rows = min(height, area // min(width, 2 * WARP))
        return TransposingConfig(rows, max(min(area // rows, width), GROUP // rows))

    def launches(self, config: MapConfig | TransposingConfig) -> list[Launch]:
        if isinstance(config, MapConfig):
            return self.plain.launches(config)
        *outer, rows, columns = self.nest.loops
        accesses = tuple(Access(x.format, x.swapped, step=None) for x in self.nest.layouts)
        first_output = len(accesses) - self.outputs
        inputs, outputs = accesses[:first_output], accesses[first_output:]
        inner = MapKernel(self.body, inputs, outputs, "tile_per_thread", tile=1)
        kernel = PanelPerGroup(inner, self.transposed_inputs, config.rows, config.columns)
        extents = [*(each.extent for each in outer), -(-rows.extent // config.rows), columns.extent]
        threads = count_items(extents, config.columns) * GROUP
        return [
            Launch(kernel, bind_map(inner, self.nest, self.parameters), threads, self.plain.cost)
        ]


@dataclass(frozen=True)
class PanelPerGroup:
    """Neighbouring threads load down the columns of a panel, and then compute along its rows."""

    inner: MapKernel
    transposed_inputs: tuple[int, ...]
    rows: int
    columns: int

    def trace(self, grid: Grid, arguments: MapArguments[Lanes, Pointer]) -> None:
        assert isinstance(grid, ThreadGrid)
        *outer, height, width = arguments.extents
        bands, panels = (
            (height + (self.rows - 1)) // self.rows,
            (width + (self.columns - 1)) // self.columns,
        )
        *plane, band, panel = unravel(grid.thread // GROUP, [*outer, bands, panels])
        top, left = band * self.rows, panel * self.columns
        height, width = minimum(height - top, self.rows), minimum(width - left, self.columns)
        starts = zip(arguments.pointers, arguments.strides, strict=True)
        corners = [advanced(at, (*plane, top, left), steps) for at, steps in starts]
        strides, slot = [steps[-2:] for steps in arguments.strides], grid.thread % GROUP
        cells = [slot + first for first in range(0, self.rows * self.columns, GROUP)]
        for number in self.transposed_inputs:
            format = self.inner.inputs[number].format
            # With a word more in each column, the cells of a row lie in different banks.
            pitch = self.rows * format.size + (max(format.size, 4) if self.rows >= 8 else 0)
            buffer, loaded = group_buffer(f"panel{number}", self.columns * pitch), []
            for cell in cells:
                # A cell past the edge is loaded from the edge, so no load waits for a branch.
                index = minimum(cell % self.rows, height - 1), minimum(cell // self.rows, width - 1)
                at = advanced(corners[number], index, strides[number])
                loaded.append(at.load(storage_type(format), format.parts))
            for cell, lanes in zip(cells, loaded, strict=True):
                (buffer + (cell // self.rows * pitch + cell % self.rows * format.size)).store(lanes)
            corners[number] = buffer
            strides[number] = constant(format.size, I64), constant(pitch, I64)
        grid.barrier()
        for cell in loop(slot, height * self.columns, GROUP):
            row, column = cell // self.columns, cell % self.columns
            pointers = [at + row * steps[0] for at, steps in zip(corners, strides, strict=True)]
            with when(column < width):
                in_panel = MapRow(self.inner, arguments._replace(strides=tuple(strides)), pointers)
                in_panel.one_by_one(column, column + 1)
        # In a tile of the planner, the group may go on to another panel.
        grid.barrier()
