"""Strategies for a device in which a subgroup of threads shares a large window.

The order of `walk.py` leaves a subgroup two freedoms. The columns of a window are independent of
each other, and so are the subtotals of a column. Anything else can be loaded by any thread,
provided that one thread merges it in order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple

from lanewise.kernels.access import Access
from lanewise.kernels.geometry import ceil_divide
from lanewise.kernels.launch import Launch, N, P, power_of_two
from lanewise.kernels.layout import SCRATCH, Address
from lanewise.kernels.reducer import SUBTOTAL_LENGTH, Accumulator, Counts, Reducer, only_where
from lanewise.kernels.schedules.subgroup import (
    Subgroup,
    SubgroupShape,
    count_threads,
    subgroup_shape,
)
from lanewise.kernels.schedules.window.axes import (
    AnyAxis,
    SlidingAxis,
    Taps,
    WindowArguments,
    WindowCursor,
    result_axis,
)
from lanewise.kernels.schedules.window.device import axes_in_memory_order, has_inner_channels
from lanewise.kernels.schedules.window.strategy import Strategy, WindowCall, WindowConfig
from lanewise.kernels.schedules.window.walk import Cell, CellReader, State, WindowWalk
from lanewise.lang import I64, Lanes, Module, Pointer, Type, constant, loop, minimum, when
from lanewise.targets.grid import GROUP, Grid, unravel

# A device reads its memory in sectors of this many bytes.
_SECTOR = 32
# No subgroup is tried on a window of fewer cells, where it would have next to nothing to share.
_LEAST_CELLS = 32


class WindowSubgroups(Strategy):
    """A subgroup's threads each reduce a column, so that together they read whole rows.

    The config's `tile` is the size of a subgroup.
    """

    variant = "subgroups"

    @classmethod
    def applies(cls, call: WindowCall) -> bool:
        return _reducer(call).order != "row_major" and math.prod(_sizes(call)) >= _LEAST_CELLS

    @classmethod
    def suits(cls, call: WindowCall) -> bool:
        tuning, sizes = call.tuning, _sizes(call)
        if sizes[-1] < tuning.device_subgroup_width:
            return False
        # Threads that each took a window would read far apart, unless they took channels.
        if call.geometry[-1].stride >= tuning.device_subgroup_width and not has_inner_channels(
            call
        ):
            return True
        has_few_windows = call.outs[0].size < call.target.tuning.reduce.device_threads
        return has_few_windows and math.prod(sizes) >= tuning.device_subgroup_cells

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        *outer, width = _sizes(call)
        per_turn = 1 if outer else call.target.tuning.reduce.loads_in_flight
        size = _subgroup_size(ceil_divide(width, per_turn), _interleaved_channels(call))
        return WindowConfig(cls.variant, size, unroll=per_turn)

    @classmethod
    def configs(cls, call: WindowCall) -> list[WindowConfig]:
        best = cls.config(call)
        return [replace(best, tile=max(best.tile // part, 1)) for part in (1, 2, 8)]

    @classmethod
    def launches(
        cls, call: WindowCall, config: WindowConfig, arguments: WindowArguments[int, Address]
    ) -> list[Launch]:
        subgroup = subgroup_shape(config.tile, _interleaved_channels(call))
        kernel = SubgroupPerWindow(**_kernel_fields(call), per_turn=config.unroll)
        bound = SubgroupWindowArguments(arguments, subgroup, _sizes(call), ())
        return [Launch(kernel, bound, count_threads(subgroup, call.outs[0].size), call.cost)]


class ColumnSubgroups(Strategy):
    """For a few tall windows. One launch gives each column a subgroup, and a second joins them.

    The config's `tile` is the size of a subgroup in the first launch.
    """

    variant = "column_subgroups"

    @classmethod
    def applies(cls, call: WindowCall) -> bool:
        *outer, _ = _sizes(call)
        # The limit on columns is also one on scratch memory.
        are_few = _count_columns(call) <= call.target.tuning.reduce.device_threads
        return (
            WindowSubgroups.applies(call) and are_few and bool(outer) and outer[-1] >= _LEAST_CELLS
        )

    @classmethod
    def suits(cls, call: WindowCall) -> bool:
        is_tall = math.prod(_sizes(call)[:-1]) >= call.tuning.device_split_rows
        return is_tall and _count_columns(call) <= call.tuning.device_few_columns

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        *inner, height, _ = _sizes(call)
        if inner:
            parts, per_turn = height, 1
        elif _reducer(call).subtotal is not None:
            parts, per_turn = ceil_divide(height, SUBTOTAL_LENGTH), 1
        else:
            parts, per_turn = height, call.target.tuning.reduce.loads_in_flight
        size = _subgroup_size(ceil_divide(parts, per_turn), _interleaved_columns(call))
        return WindowConfig(cls.variant, size, unroll=per_turn)

    @classmethod
    def configs(cls, call: WindowCall) -> list[WindowConfig]:
        best = cls.config(call)
        return [replace(best, tile=max(best.tile // part, 1)) for part in (1, 4)]

    @classmethod
    def launches(
        cls, call: WindowCall, config: WindowConfig, arguments: WindowArguments[int, Address]
    ) -> list[Launch]:
        sizes, columns, types = _sizes(call), _count_columns(call), _state_types(call)
        # Each field has room for the widest type, which keeps them all aligned.
        field_bytes = columns * I64.size
        scratch = field_bytes * len(types)
        fields = tuple(SCRATCH + offset for offset in range(0, scratch, field_bytes))
        per_turn = call.target.tuning.reduce.loads_in_flight
        column_subgroup = subgroup_shape(config.tile, _interleaved_columns(call))
        window_subgroup = subgroup_shape(
            _subgroup_size(ceil_divide(sizes[-1], per_turn), interleaved=1)
        )
        first = Launch(
            SubgroupPerColumn(**_kernel_fields(call), per_turn=config.unroll),
            SubgroupWindowArguments(arguments, column_subgroup, sizes, fields),
            count_threads(column_subgroup, columns),
            call.cost,
            scratch,
        )
        second = Launch(
            SubgroupPerWindow(**_kernel_fields(call), per_turn=per_turn, stored_types=types),
            SubgroupWindowArguments(arguments, window_subgroup, sizes, fields),
            count_threads(window_subgroup, call.outs[0].size),
            scratch,
            scratch,
        )
        return [first, second]


def _reducer(call: WindowCall) -> Reducer[Any]:
    """A subgroup cannot branch to a fallback, since all its threads must reach each barrier."""
    reducer = call.reducer.fallback or call.reducer
    return reducer.unordered or reducer


def _kernel_fields(call: WindowCall) -> dict[str, Any]:
    return {
        "reducer": _reducer(call),
        "inputs": tuple(Access(x.format, x.swapped) for x in (call.x, *call.extras)),
        "results": tuple(Access(y.format, y.swapped) for y in call.outs),
        "is_dilated": call.is_dilated,
        "has_inner_channels": has_inner_channels(call),
    }


def _sizes(call: WindowCall) -> tuple[int, ...]:
    return tuple(min(along.size, along.cells) for along in call.geometry)


def _count_columns(call: WindowCall) -> int:
    return call.outs[0].size * _sizes(call)[-1]


def _interleaved_channels(call: WindowCall) -> int:
    """How many subgroups it takes for their loads of one cell to fill a sector."""
    channels = call.channels.extent if has_inner_channels(call) else 1
    return power_of_two(min(channels, _SECTOR // call.element_size))


def _interleaved_columns(call: WindowCall) -> int:
    return power_of_two(min(_count_columns(call), _SECTOR // call.element_size))


def _subgroup_size(wanted: int, interleaved: int) -> int:
    return min(power_of_two(2 * wanted - 1), GROUP // interleaved)


def _state_types(call: WindowCall) -> tuple[Type, ...]:
    """The type of each field of a stored state, which only a trace can show."""
    reducer = _reducer(call)
    with Module(call.target).function("probe"):
        return tuple(field.type for field in reducer.pack(reducer.identity()))


# It divides a subtotal, and the heights that networks have, so few loads are made in vain.
_COLUMN_LOADS = SUBTOTAL_LENGTH // 4


class SubgroupWindowArguments(NamedTuple, Generic[N, P]):
    window: WindowArguments[N, P]
    subgroup: SubgroupShape[N]
    sizes: tuple[N, ...]
    """The most real cells that any window has along each pooled axis."""
    stored: tuple[P, ...]
    """With two launches, an array for each field of the columns' states: [windows][columns]."""


_Arguments = SubgroupWindowArguments[Lanes, Pointer]


@dataclass(frozen=True, kw_only=True)
class _SubgroupKernel:
    reducer: Reducer[Any]
    inputs: tuple[Access, ...]
    results: tuple[Access, ...]
    is_dilated: bool
    has_inner_channels: bool
    per_turn: int
    """How many states a thread works out before its subgroup merges them."""

    def axes(self, arguments: _Arguments) -> list[AnyAxis]:
        """The axes along which the windows are numbered."""
        window = arguments.window
        for number, axis in enumerate(window.space):
            if isinstance(axis, SlidingAxis) and not self.is_dilated:
                window = window.with_pooled_axis(number, dilation=constant(1, I64))
        return axes_in_memory_order(window, self.has_inner_channels)

    def locate(self, arguments: _Arguments, number: Lanes) -> tuple[WindowCursor, WindowWalk]:
        window, axes, zero = arguments.window, self.axes(arguments), constant(0, I64)
        cursor = WindowCursor(window.x, window.extras, window.outs, zero)
        index = unravel(number, [result_axis(axis).extent for axis in axes])
        for axis, position in zip(axes, index, strict=True):
            cursor = cursor.at(axis, position)
        source, *others = self.inputs
        pairs = zip(others, cursor.extras, strict=True)
        extras = tuple(access.load(at, zero, 1) for access, at in pairs)
        reader = CellReader(source, 1, zero, zero, window.parameters, extras)
        return cursor, _ColumnWalk(self.reducer, reader)

    def count_windows(self, arguments: _Arguments) -> Lanes:
        return _product([result_axis(axis).extent for axis in self.axes(arguments)])


@dataclass(frozen=True, kw_only=True)
class SubgroupPerWindow(_SubgroupKernel):
    """A subgroup merges the columns of a window, and its first thread finishes the result."""

    stored_types: tuple[Type, ...] = ()
    """If `SubgroupPerColumn` has reduced the columns, the types of their states' fields."""

    def trace(self, grid: Grid, arguments: _Arguments) -> None:
        subgroup = Subgroup(grid, arguments.subgroup, self.count_windows(arguments))
        cursor, walk = self.locate(arguments, subgroup.number)
        *outer, last = cursor.taps
        width = arguments.sizes[-1]

        def column(number: Lanes) -> State:
            if not self.stored_types:
                top = Cell(cursor.x, cursor.position).moved(last, last.first + number)
                return walk.merged(top, outer, 1)
            place = subgroup.number * width + number
            fields = zip(arguments.stored, self.stored_types, strict=True)
            packed = tuple((start + place * type.size).load(type) for start, type in fields)
            return self.reducer.unpack(packed)

        columns = last.stop - last.first
        state = subgroup.merge_sequence(self.reducer, column, columns, width, self.per_turn)
        with when(subgroup.stores):
            divisor = _product([taps.counted for taps in cursor.taps])
            real = _product([taps.stop - taps.first for taps in cursor.taps])
            counts = Counts(divisor, divisor - real, arguments.window.parameters)
            values = self.reducer.finish(state, counts)
            for access, out, value in zip(self.results, cursor.outs, values, strict=True):
                access.store(out, constant(0, I64), value)


@dataclass(frozen=True, kw_only=True)
class SubgroupPerColumn(_SubgroupKernel):
    """A subgroup reduces one column of a window, and stores its state."""

    def trace(self, grid: Grid, arguments: _Arguments) -> None:
        *_, height, width = arguments.sizes
        subgroup = Subgroup(grid, arguments.subgroup, self.count_windows(arguments) * width)
        # Subgroups with neighbouring numbers take cells that are neighbours in memory.
        channels = arguments.window.channels.extent if self.has_inner_channels else 1
        pixel, channel = subgroup.number // channels, subgroup.number % channels
        window, column = pixel // width * channels + channel, pixel % width
        cursor, walk = self.locate(arguments, window)
        *inner, rows, last = cursor.taps
        # A window at an edge may have fewer columns. The spare ones are stored but never read.
        tap = minimum(last.first + column, last.stop - 1)
        top, narrow = Cell(cursor.x, cursor.position).moved(last, tap), self.reducer.subtotal
        by_subtotals = narrow is not None and not inner

        def part(number: Lanes) -> State:
            if narrow is None or inner:
                return walk.merged(top.moved(rows, rows.first + number), inner, 1)
            first = rows.first + number * SUBTOTAL_LENGTH
            taps = replace(rows, first=first, stop=minimum(first + SUBTOTAL_LENGTH, rows.stop))
            return self.reducer.widen(
                replace(walk, reducer=narrow).merged(top, [taps], 1), SUBTOTAL_LENGTH
            )

        part_taps = SUBTOTAL_LENGTH if by_subtotals else 1
        parts, most = (ceil_divide(taps, part_taps) for taps in (rows.stop - rows.first, height))
        state = subgroup.merge_sequence(self.reducer, part, parts, most, self.per_turn)
        with when(subgroup.stores):
            place = window * width + column
            for start, field in zip(arguments.stored, self.reducer.pack(state), strict=True):
                (start + place * field.type.size).store(field)


class _ColumnWalk(WindowWalk):
    """Starts several loads down a column before it waits for the first."""

    def merged(self, cell: Cell, outer: list[Taps], count: int) -> State:
        reducer = self.reducer
        if len(outer) != 1 or reducer.subtotal is not None:
            return super().merged(cell, outer, count)
        (taps,), total = outer, Accumulator(reducer.identity(), count)
        for first in loop(taps.first, taps.stop, _COLUMN_LOADS):
            for tap in (first + number for number in range(_COLUMN_LOADS)):
                state = self.merged(cell.moved(taps, minimum(tap, taps.stop - 1)), [], count)
                counted = only_where(tap < taps.stop, reducer, state)
                total.state = reducer.merge(total.state, counted)
        return total.state


def _product(factors: Sequence[Lanes]) -> Lanes:
    return math.prod(factors, start=constant(1, I64))
