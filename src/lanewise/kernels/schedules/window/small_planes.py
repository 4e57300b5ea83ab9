"""The CPU strategy for many small planes, whose shape is built into the kernel.

In a small plane most windows are at an edge and most vectors are cut short, so a kernel for any
shape spends its time on bounds. With the shape known, padding is a matter of which lanes a shuffle
picks, and a plane is a few steps of straight code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from typing import Any, NamedTuple

from lanewise.kernels.access import Access
from lanewise.kernels.geometry import Geometry
from lanewise.kernels.launch import next_power_of_two, power_of_two
from lanewise.kernels.reducer import Counts, Elements, Reducer, map_state
from lanewise.kernels.schedules.window.axes import AnyAxis, WindowArguments, WindowCursor
from lanewise.kernels.schedules.window.kernel import WindowKernel, WindowRun, shared_fields
from lanewise.kernels.schedules.window.strategy import WindowCall, WindowConfig
from lanewise.kernels.schedules.window.walk import State
from lanewise.lang import (
    I64,
    Lanes,
    Pointer,
    Type,
    Variable,
    any_lane,
    concatenate,
    constant,
    loop,
    opaque,
)


class Span(NamedTuple):
    """One window along one axis."""

    taps: range
    """The cell of each tap, those in the padding too."""
    real: tuple[int, ...]
    """The cells of the taps that are not padding."""
    counted: int
    """How many taps the divisor counts."""


class PlaneStep(NamedTuple):
    """Some neighbouring rows of results. Rows of the input count from the first that it reads."""

    rows: tuple[Span, ...]
    advance: int
    """Rows of the input from this step's first to the next one's."""
    cells_left: int
    """How far loads may reach from the step's first cell without leaving the plane."""
    results_left: int
    """The same for stores, from its first result."""


class Vector(NamedTuple):
    """Results of a step that lie side by side in memory, and are computed together."""

    places: list[tuple[int, int]]
    """The row and the column of each lane. Spare lanes go on past the end of the last row."""
    used: int
    """How many lanes are not spare."""


@dataclass(frozen=True)
class Plane:
    """Cuts a plane's results into steps, and each step into vectors."""

    down: Geometry[int]
    across: Geometry[int]
    count_padding: bool
    tile: int
    """The most lanes in a vector of results."""
    lanes_per_load: int

    @property
    def rows_per_vector(self) -> int:
        return max(self.tile // self.across.outputs, 1)

    def span(self, along: Geometry[int], window: int) -> Span:
        taps = along.taps(window)
        real = tuple(cell for cell in taps if 0 <= cell < along.cells)
        padded = sum(-along.before <= cell < along.cells + along.after for cell in taps)
        return Span(taps, real, padded if self.count_padding else len(real))

    def steps(self, rows_per_step: int) -> list[tuple[PlaneStep, int]]:
        """The steps from top to bottom, each with how many times in a row it is taken."""
        down, across = self.down, self.across
        spans = [self.span(down, window) for window in range(down.outputs)]
        groups = [spans[first:][:rows_per_step] for first in range(0, down.outputs, rows_per_step)]
        # The first step starts with the plane, even if dilation makes it skip a row.
        tops = [0, *(min(span.real[0] for span in group) for group in groups[1:])]
        steps = []
        for number, (group, top) in enumerate(zip(groups, tops, strict=True)):
            rows = tuple(
                Span(range(0), tuple(row - top for row in span.real), span.counted)
                for span in group
            )
            advance = tops[min(number + 1, len(tops) - 1)] - top
            cells_left = (down.cells - top) * across.cells
            results_left = (down.outputs - number * rows_per_step) * across.outputs
            # Capped at what the step can reach, these are equal for the steps in the middle of a
            # plane, which can then share one loop.
            cells_read = (max(span.real[-1] for span in rows) + 1) * across.cells
            cells_left = min(cells_left, cells_read + self.lanes_per_load)
            results_left = min(results_left, len(rows) * across.outputs + self.tile)
            steps.append(PlaneStep(rows, advance, cells_left, results_left))
        return [(step, len(list(equal))) for step, equal in groupby(steps)]

    def vectors(self, step: PlaneStep) -> list[Vector]:
        """Each holds some whole rows of results, or a part of one."""
        width, vectors = self.across.outputs, []
        for first_row in range(0, len(step.rows), self.rows_per_vector):
            rows = range(first_row, len(step.rows))[: self.rows_per_vector]
            for first_column in range(0, width, self.tile):
                columns = range(first_column, width)[: self.tile]
                places = [(row, column) for row in rows for column in columns]
                spare = next_power_of_two(len(places)) - len(places)
                beyond = [(rows[-1], width + lane) for lane in range(spare)]
                vectors.append(Vector(places + beyond, len(places)))
        return vectors


@dataclass(frozen=True, kw_only=True)
class SmallPlanes(WindowKernel):
    """Each plane is an item of work, and the lanes are neighbouring windows of one or more rows."""

    variant = "small_planes"
    builds_extents_in = True

    plane: Plane
    rows_per_step: int
    prefetch_distance: int

    @classmethod
    def applies(cls, call: WindowCall) -> bool:
        if len(call.geometry) != 2 or call.vector_lanes < 2:
            return False
        (down, across), column, reducer = call.geometry, call.axes[-2], call.reducer
        sizes = tuple(layout.format.size for layout in (call.x, *call.outs))
        row_bytes = across.cells * sizes[0], *(across.outputs * size for size in sizes[1:])
        return (
            (call.row.x_stride, *call.row.out_strides) == sizes
            and (column.x_stride, *column.out_strides) == row_bytes
            and min(down.outputs, across.outputs) > 1
            and max(down.cells, across.cells) <= call.tuning.small_side
            and max(down.outputs, across.outputs) <= 2 * call.tuning.small_side
            and call.cells <= call.tuning.unrolled_cells
            and reducer.order != "row_major"
            and reducer.subtotal is None
        )

    @classmethod
    def suits(cls, call: WindowCall) -> bool:
        tuning, results = call.tuning, math.prod(along.outputs for along in call.geometry)
        planes = call.outs[0].size // results
        if planes < tuning.least_small_planes:
            return False
        kernel = cls.build(call, cls.config(call))
        steps = kernel.plane.steps(kernel.rows_per_step)
        return sum(len(kernel.plane.vectors(step)) for step, _ in steps) <= tuning.traced_vectors

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        across, tile = call.geometry[-1], call.vector_lanes
        if call.reducer.lane_size < 4:
            # Few processors can move narrow lanes freely, so such a vector holds only one row.
            tile = min(tile, next_power_of_two(across.outputs))
        # A step of several rows loads the rows that they share once.
        vectors_in_row = -(-across.outputs // tile)
        unroll = power_of_two(call.tuning.state_vectors // (vectors_in_row * across.stride))
        return WindowConfig(cls.variant, tile, min(unroll, 4), unrolls_taps=True)

    @classmethod
    def build(cls, call: WindowCall, config: WindowConfig) -> SmallPlanes:
        down, across = call.geometry
        whole_plane = power_of_two(down.cells * across.cells)
        lanes_per_load = min(call.vector_lanes, next_power_of_two(across.cells), whole_plane)
        plane = Plane(down, across, call.count_padding, config.tile, lanes_per_load)
        # The plane has the windows' sizes, so the shared loop nest need not look for edges.
        return cls(
            **shared_fields(call, replace(config, unrolls_taps=False), call.row),
            source=Access.of(call.x, call.row.x_stride),
            grain=1,
            plane=plane,
            rows_per_step=config.unroll * plane.rows_per_vector,
            prefetch_distance=call.target.tuning.prefetch_distance * call.comes_from_memory,
        )

    def loops(self, arguments: WindowArguments[Any, Any]) -> tuple[list[AnyAxis], Any]:
        return [*arguments.batch, arguments.channels], 1

    def sweep(
        self, run: WindowRun, reducer: Reducer[Any], cursor: WindowCursor, windows: int
    ) -> None:
        plane = self.plane
        # The fallback is rare, so its steps are as short as they can be.
        rows_per_step = self.rows_per_step if reducer is self.reducer else plane.rows_per_vector
        extras = tuple(self.load_extras(run, run.arguments.channels, 1, cursor))
        flags = Variable(constant(0, Type("int", 8 * reducer.lane_size), self.tile))
        top = done = 0
        for step, times in plane.steps(rows_per_step):
            for turn in loop(0, times) if times > 1 else [constant(0, I64)]:
                first_cell = (turn * step.advance + top) * plane.across.cells
                first_result = (turn * rows_per_step + done) * plane.across.outputs
                x = cursor.x + first_cell * self.source.format.size
                tracer = _StepTracer(self, reducer, step, x, extras, run.arguments.parameters)
                # All loads come before any store, since LLVM must assume that a store changes them.
                pooled = [(vector, tracer.pool(vector)) for vector in plane.vectors(step)]
                for vector, state in pooled:
                    tracer.store(vector, state, cursor.outs, first_result)
                    if reducer.fallback is not None:
                        needs = reducer.needs_fallback(state)
                        flags.value |= concatenate([needs] * (self.tile // needs.width))
            top, done = top + times * step.advance, done + times * rows_per_step
        run.needs_fallback.value |= any_lane(flags.value != 0)


class _StepTracer:
    """Merges cells in the order of `walk.py`: down each column, and then across the columns.

    A load may run on into the next row, and a store over results that are stored later. Neither
    leaves the plane.
    """

    def __init__(
        self,
        kernel: SmallPlanes,
        reducer: Reducer[Any],
        step: PlaneStep,
        x: Pointer,
        extras: tuple[Lanes, ...],
        parameters: tuple[Lanes, ...],
    ) -> None:
        self._kernel, self._plane, self._reducer, self._step = kernel, kernel.plane, reducer, step
        self._x, self._extras, self._parameters = x, extras, parameters
        self._lifted: dict[int, State] = {}
        self._merged: dict[tuple[int, int], State] = {}

    def pool(self, vector: Vector) -> State:
        plane = self._plane
        spans = [plane.span(plane.across, column) for _, column in vector.places]
        columns = []
        for tap in range(max(len(span.taps) for span in spans[: vector.used])):
            cells = [self._cell(span, tap) for span in spans[: vector.used]]
            # A spare lane continues the pattern of the others, which keeps the shuffle simple.
            cells += [self._wrapped(span.taps.start + tap) for span in spans[vector.used :]]
            columns.append(self._gather([row for row, _ in vector.places], cells))
        return reduce(self._reducer.merge, columns)

    def store(self, vector: Vector, state: State, outs: Sequence[Pointer], first: Lanes) -> None:
        row, column = vector.places[0]
        start = row * self._plane.across.outputs + column
        lanes = len(vector.places)
        pieces = [range(lanes)]
        if start + lanes > self._step.results_left:
            # Spare lanes would leave the plane, so two overlapping halves store the used ones.
            half = lanes // 2
            pieces = [range(half), range(vector.used - half, vector.used)]
        results = self._reducer.finish(state, self._counts(vector))
        for access, out, values in zip(self._kernel.results, outs, results, strict=True):
            for piece in pieces:
                at = out + (first + (start + piece.start)) * access.format.size
                at.store(access.in_byte_order(values.shuffle(piece)))

    def _cell(self, span: Span, tap: int) -> int | None:
        """The cell that a window takes at a tap, or None for one that must change nothing."""
        if tap < len(span.taps) and span.taps[tap] in span.real:
            return span.taps[tap]
        if not self._reducer.idempotent:
            return None
        # The nearest real cell is taken again, which spares blending in the identity.
        is_before_row = tap < len(span.taps) and span.taps[tap] < 0
        return span.real[0] if is_before_row else span.real[-1]

    def _wrapped(self, cell: int) -> int:
        """The cell with the same place in the row's last load, if this one lies beyond it."""
        lanes = self._plane.lanes_per_load
        last_load = (self._plane.across.cells - 1) // lanes
        return min(max(cell, 0) // lanes, last_load) * lanes + cell % lanes

    def _gather(self, rows: list[int], cells: list[int | None]) -> State:
        """For each lane, the column at that cell of the windows in that row of results."""
        lanes, identity = self._plane.lanes_per_load, (-1, 0)
        sources = [
            identity if cell is None else (row, cell // lanes)
            for row, cell in zip(rows, cells, strict=True)
        ]
        used = sorted(set(sources), key=lambda source: (source == identity, source))
        nothing = map_state(lambda field: field.spread(lanes), self._reducer.identity())
        states = [nothing if source == identity else self._columns(*source) for source in used]
        states += states[-1:] * (next_power_of_two(len(states)) - len(states))
        order = [
            used.index(source) * lanes + (lane if cell is None else cell) % lanes
            for lane, (source, cell) in enumerate(zip(sources, cells, strict=True))
        ]
        # Without `opaque`, LLVM would choose x86's slow horizontal additions.
        return map_state(lambda *fields: opaque(concatenate(fields).shuffle(order)), *states)

    def _columns(self, row: int, load: int) -> State:
        """One load's width of the columns that a row of results is made from."""
        if (row, load) not in self._merged:
            plane = self._plane
            offset = load * plane.lanes_per_load
            starts = (each * plane.across.cells + offset for each in self._step.rows[row].real)
            self._merged[row, load] = reduce(self._reducer.merge, map(self._lift, starts))
        return self._merged[row, load]

    def _lift(self, start: int) -> State:
        if start not in self._lifted:
            source, lanes = self._kernel.source, self._plane.lanes_per_load
            # A load that would leave the plane starts early, and its lanes are moved back.
            early = max(start + lanes - self._step.cells_left, 0)
            at = self._x + (start - early) * source.format.size
            if self._kernel.prefetch_distance:
                source.prefetch(at, lanes, self._kernel.prefetch_distance)
            stored = source.load(at, constant(source.format.size, I64), lanes)
            stored = stored.shuffle([(lane + early) % lanes for lane in range(lanes)])
            inputs = stored, *(extra.spread(lanes) for extra in self._extras)
            self._lifted[start] = self._reducer.lift(Elements(inputs, self._parameters))
        return self._lifted[start]

    def _counts(self, vector: Vector) -> Counts:
        plane, divisors, paddings = self._plane, [], []
        for row, column in vector.places:
            down = self._step.rows[row]
            across = plane.span(plane.across, min(column, plane.across.outputs - 1))
            divisors.append(down.counted * across.counted)
            paddings.append(divisors[-1] - len(down.real) * len(across.real))
        known = divisors[0] if len(set(divisors)) == 1 else None
        return Counts(_constants(divisors), _constants(paddings), self._parameters, known)


def _constants(values: list[int]) -> Lanes:
    distinct = values[:1] if len(set(values)) == 1 else values
    return concatenate([constant(value, I64) for value in distinct])
