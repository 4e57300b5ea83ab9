"""Strategies for a device in which a thread pools whole windows by itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

from lanewise.kernels.access import Access, storage_type
from lanewise.kernels.geometry import Geometry, ceil_divide
from lanewise.kernels.launch import power_of_two
from lanewise.kernels.reducer import Counts, Elements, Reducer, only_where
from lanewise.kernels.schedules.window.axes import (
    AnyAxis,
    PooledAxis,
    SlidingAxis,
    WindowArguments,
    WindowCursor,
    result_axis,
)
from lanewise.kernels.schedules.window.channels import AcrossChannels
from lanewise.kernels.schedules.window.kernel import (
    OneWindow,
    TracedArguments,
    WindowKernel,
    WindowRun,
    shared_fields,
)
from lanewise.kernels.schedules.window.strategy import WindowCall, WindowConfig
from lanewise.kernels.schedules.window.walk import State
from lanewise.lang import (
    I32,
    I64,
    MASK,
    Lanes,
    Pointer,
    Variable,
    clamp,
    concatenate,
    constant,
    loop,
    minimum,
    otherwise,
    when,
)
from lanewise.lang.memory import load_each
from lanewise.targets.grid import Grid


@dataclass(frozen=True, kw_only=True)
class ThreadPerTile(AcrossChannels):
    """For channels-last arrays: a thread takes as many channels as one load brings."""

    variant = "thread_per_tile"

    @classmethod
    def applies(cls, call: WindowCall) -> bool:
        return call.has_adjacent_channels

    @classmethod
    def suits(cls, call: WindowCall) -> bool:
        return call.channels.extent >= call.tuning.least_lanes

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        # Each lane takes a register, and a full load of bytes would take too many.
        lanes = call.target.vector_bytes // max(call.element_size, 2)
        return _config(cls.variant, call, power_of_two(min(lanes, call.channels.extent)))

    @classmethod
    def build(cls, call: WindowCall, config: WindowConfig) -> WindowKernel:
        source = Access.of(call.x, call.channels.x_stride)
        return cls(**shared_fields(call, config, call.channels), source=source, grain=config.tile)

    def sweep(
        self, run: WindowRun, reducer: Reducer[Any], cursor: WindowCursor, windows: int
    ) -> None:
        tile, channels = self.tile, run.arguments.channels
        cursor = cursor.at(channels, minimum(run.start, channels.extent - tile))
        # A device's vector loads must be aligned. One test serves all those of the window.
        offsets = cursor.x.address
        for taps in cursor.taps:
            offsets |= taps.stride
        is_aligned = offsets % (tile * self.source.format.size) == 0
        with when(is_aligned), self.pooling(run, reducer, channels, tile) as pool:
            pool([replace(cursor, x=replace(cursor.x, aligned=True))])
        with otherwise(), self.gathering().pooling(run, reducer, channels, tile) as pool:
            pool([cursor])


@dataclass(frozen=True, kw_only=True)
class ThreadPerWindow(OneWindow):
    """Neighbouring threads take neighbouring windows, so together they read whole rows."""

    variant = "thread_per_window"

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        return _config(cls.variant, call, tile=1)

    @classmethod
    def build(cls, call: WindowCall, config: WindowConfig) -> WindowKernel:
        source = Access(call.x.format, call.x.swapped, step=None)
        fields = shared_fields(call, config, call.row)
        return cls(**fields, source=source, grain=1, cells_per_load=1)


def has_inner_channels(call: WindowCall) -> bool:
    """Whether neighbouring threads read closer together in channels than in a row."""
    return call.channels.extent > 1 and 0 < abs(call.channels.x_stride) < abs(call.row.x_stride)


def axes_in_memory_order(
    arguments: WindowArguments[Any, Any], has_inner_channels: bool
) -> list[AnyAxis]:
    if has_inner_channels:
        return [*arguments.batch, *arguments.space, arguments.channels]
    return [*arguments.batch, arguments.channels, *arguments.space]


def _config(variant: str, call: WindowCall, tile: int) -> WindowConfig:
    fits_registers = call.cells * tile <= call.tuning.device_unrolled_values
    return WindowConfig(variant, tile, unrolls_taps=call.unrolls_taps and fits_registers)


# Places along an axis are 32-bit numbers, since a device has no 64-bit comparison.
_MOST_CELLS = 1 << 30
_REGISTER_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class ThreadPerPatch(ThreadPerWindow):
    """A thread pools a patch: `tile` small windows along a row, in each of `unroll` rows.

    It finds its place once and loads each cell once, however many of its windows have it. No branch
    sets the windows at the edges apart, so all threads of a warp follow one path. A cell in the
    padding is loaded from the nearest real place instead, and then counts for nothing.
    """

    variant = "thread_per_patch"

    patch: tuple[PatchAxis, ...]
    has_inner_channels: bool
    vector: int
    """If above 1, this many cells of each row of a patch are loaded at once, when aligned."""

    @classmethod
    def applies(cls, call: WindowCall) -> bool:
        reducer = call.reducer.unordered or call.reducer
        # Subtotals start at the first real cell, which only a loop over the taps knows.
        has_fixed_order = reducer.order != "row_major" and reducer.subtotal is None
        is_short = all(g.before + g.cells + g.after + g.stride < _MOST_CELLS for g in call.geometry)
        if not (call.unrolls_taps and has_fixed_order and is_short):
            return False
        config = cls.config(call)
        return config.tile * config.unroll > 1

    @classmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        *outer, row = call.geometry
        most = call.tuning.device_patch_windows
        one_load = call.target.vector_bytes // (call.element_size * row.stride)
        widest = most // 2 if outer else most
        tile = 1 if has_inner_channels(call) and outer else min(max(one_load, 2), widest)
        tile = power_of_two(min(tile, row.outputs))
        unroll = power_of_two(min(most // tile, outer[-1].outputs)) if outer else 1
        registers_per_cell = ceil_divide(call.reducer.state_size, _REGISTER_BYTES)
        while tile * unroll > 1:
            cells = math.prod(len(axis.offsets) for axis in _patch(call, tile, unroll))
            if cells * registers_per_cell <= call.tuning.device_unrolled_values:
                break
            tile, unroll = (tile, unroll // 2) if unroll > 1 else (tile // 2, 1)
        return WindowConfig(cls.variant, tile, unroll, unrolls_taps=True)

    @classmethod
    def configs(cls, call: WindowCall) -> list[WindowConfig]:
        best = cls.config(call)
        narrower, lower = max(best.tile // 2, 1), max(best.unroll // 2, 1)
        return [best, replace(best, tile=narrower), replace(best, unroll=lower)]

    @classmethod
    def build(cls, call: WindowCall, config: WindowConfig) -> WindowKernel:
        patch = _patch(call, config.tile, config.unroll)
        return cls(
            **shared_fields(call, config, call.row),
            source=Access.of(call.x, call.row.x_stride),
            grain=1,
            cells_per_load=1,
            patch=patch,
            has_inner_channels=has_inner_channels(call),
            vector=_vector(call, patch[-1]),
        )

    def items(self, arguments: WindowArguments[int, Any]) -> int:
        return math.prod(self._count_patches(arguments))

    def trace(self, grid: Grid, arguments: TracedArguments) -> None:
        arguments = self.specialised(arguments)
        if self.source.step == 1:
            arguments = arguments.with_x_stride(-1, self.source.format.size)
        axes = axes_in_memory_order(arguments, self.has_inner_channels)
        for outer, last, _ in grid.runs(self._count_patches(arguments), 1):
            plane = WindowCursor(arguments.x, arguments.extras, arguments.outs, constant(0, I64))
            firsts: list[Lanes] = []
            for axis, number in zip(axes, [*outer, last], strict=True):
                if isinstance(axis, SlidingAxis):
                    # The last patch along an axis overlaps the one before it.
                    windows = self.patch[len(firsts)].windows
                    firsts.append(minimum(number * windows, axis.along.extent - windows))
                else:
                    plane = plane.at(axis, number)
            self._pool(arguments, plane, firsts)

    def _count_patches(self, arguments: WindowArguments[Any, Any]) -> list[Any]:
        """How many patches there are along each axis."""
        windows = iter(axis.windows for axis in self.patch)
        return [
            ceil_divide(result_axis(axis).extent, next(windows))
            if isinstance(axis, SlidingAxis)
            else result_axis(axis).extent
            for axis in axes_in_memory_order(arguments, self.has_inner_channels)
        ]

    def _pool(self, arguments: TracedArguments, plane: WindowCursor, firsts: list[Lanes]) -> None:
        """Pools the patch whose first window has the index `firsts`."""
        reducer, zero = self.reducer.unordered or self.reducer, constant(0, I64)
        run = WindowRun(
            arguments, arguments.channels, None, zero, zero, Variable(constant(0, MASK))
        )
        extras = self.load_extras(run, arguments.channels, 1, plane)
        cells = _PatchCells(self.patch, arguments.space, firsts)
        stored = cells.load(self.source, plane.x, self.vector)
        states = cells.lift(reducer, stored, extras, arguments.parameters)
        for rows in product(*(range(axis.windows) for axis in self.patch[:-1])):
            results = []
            for window in ((*rows, column) for column in range(self.tile)):
                state = cells.merge(reducer, states, window)
                results.append(reducer.finish(state, cells.counts(window, arguments.parameters)))
                if reducer.fallback is not None:
                    run.needs_fallback.value |= reducer.needs_fallback(state) != 0
            cursor = plane
            for axis, first, row in zip(arguments.space, firsts, (*rows, 0), strict=True):
                cursor = cursor.with_outs_moved(axis.along, first + row)
            strides = arguments.space[-1].along.out_strides
            places = zip(
                self.results, cursor.outs, strides, zip(*results, strict=True), strict=True
            )
            for access, out, stride, values in places:
                access.store(out, stride, concatenate(values))
        if self.reducer.fallback is not None:
            with when(run.needs_fallback.value, rare=True):
                self._one_by_one(run, self.reducer.fallback, plane, firsts)

    def _one_by_one(
        self, run: WindowRun, reducer: Reducer[Any], cursor: WindowCursor, firsts: list[Lanes]
    ) -> None:
        """Loops over the windows of a patch along the axes on which the cursor has no place yet."""
        number = len(cursor.taps)
        if number == len(self.patch):
            self.sweep(run, reducer, cursor, 1)
            return
        for window in loop(firsts[number], firsts[number] + self.patch[number].windows):
            self._one_by_one(run, reducer, cursor.at(run.arguments.space[number], window), firsts)


def _patch(call: WindowCall, tile: int, unroll: int) -> tuple[PatchAxis, ...]:
    windows = [1, unroll, tile][-len(call.geometry) :]
    return tuple(map(PatchAxis.of, call.geometry, windows))


def _vector(call: WindowCall, row: PatchAxis) -> int:
    """The cells from one patch to the next, if those can be one aligned load in every row."""
    cells = row.windows * row.stride
    size = cells * call.element_size
    wanted = range(row.before, row.before + cells)
    is_one_load = cells == power_of_two(cells) and size <= call.target.vector_bytes
    if not (is_one_load and call.has_adjacent_taps):
        return 1
    is_real = all(offset in row.always_real and offset in row.offsets for offset in wanted)
    is_aligned = all(axis.x_stride % size == 0 or axis.extent == 1 for axis in call.axes[:-1])
    return cells if is_real and is_aligned else 1


Offsets = tuple[int, ...]
"""A cell of a patch, counted along each pooled axis from the first tap of its first window."""


class PatchAxis(NamedTuple):
    """The windows of a patch along one pooled axis."""

    windows: int
    size: int
    stride: int
    dilation: int
    before: int
    overhang: int
    """How far the last window of the whole axis reaches past the last real cell."""

    @staticmethod
    def of(along: Geometry[int], windows: int) -> PatchAxis:
        last_start = (along.outputs - 1) * along.stride - along.before
        overhang = max(last_start + along.dilation * (along.size - 1) + 1 - along.cells, 0)
        return PatchAxis(windows, along.size, along.stride, along.dilation, along.before, overhang)

    def taps(self, window: int) -> range:
        first = window * self.stride
        return range(first, first + self.size * self.dilation, self.dilation)

    @property
    def offsets(self) -> list[int]:
        return sorted({tap for window in range(self.windows) for tap in self.taps(window)})

    @property
    def always_real(self) -> range:
        """The offsets that are padding in no patch, and so need no test."""
        return range(self.before, self.offsets[-1] + 1 - self.overhang)


class _PlacedAxis:
    """One patch along one pooled axis."""

    def __init__(self, patch: PatchAxis, axis: PooledAxis, first_window: Lanes) -> None:
        assert isinstance(axis, SlidingAxis)
        self.patch, self.axis = patch, axis
        self._origin = first_window * patch.stride - patch.before

    def nearest_cell(self, offset: int) -> Lanes:
        """The real cell at an offset, or the one nearest to it."""
        if offset in self.patch.always_real:
            return self._origin + offset
        return clamp(self._origin.to(I32) + offset, 0, self.axis.cells.to(I32) - 1).to(I64)

    def lies_between(self, offset: int, start: Lanes, stop: Lanes) -> Lanes:
        """Whether an offset is in a range of cells that holds all the real ones."""
        if offset in self.patch.always_real:
            return constant(1, MASK)
        cell = self._origin.to(I32) + offset
        return (cell >= start.to(I32)) & (cell < stop.to(I32))

    def is_real(self, offset: int) -> Lanes:
        return self.lies_between(offset, constant(0, I64), self.axis.cells)

    def count_real(self, window: int) -> Lanes:
        return _count([self.is_real(tap) for tap in self.patch.taps(window)])

    def count_in_divisor(self, window: int) -> Lanes:
        counted = self.axis.counted_start, self.axis.counted_stop
        return _count([self.lies_between(tap, *counted) for tap in self.patch.taps(window)])


class _PatchCells:
    """Traces the work on the patch whose first window has the index `firsts`."""

    def __init__(
        self, patch: Sequence[PatchAxis], space: Sequence[PooledAxis], firsts: Sequence[Lanes]
    ) -> None:
        self._patch = patch
        self._axes = list(map(_PlacedAxis, patch, space, firsts))

    def load(self, source: Access, plane: Pointer, vector: int) -> dict[Offsets, Lanes]:
        """Each cell as it is stored. `vector` is as in `ThreadPerPatch`."""

        def place(cell: Offsets) -> Pointer:
            at = plane
            for placed, offset in zip(self._axes, cell, strict=True):
                at += placed.nearest_cell(offset) * placed.axis.along.x_stride
            return at

        *outer, row = self._patch
        type = storage_type(source.format)
        loaded: dict[Offsets, Lanes] = {}
        if vector > 1:
            starts = [(*above, row.before) for above in product(*(x.offsets for x in outer))]
            runs = load_each([place(start) for start in starts], type, vector)
            for start, run in zip(starts, runs, strict=True):
                loaded |= {(*start[:-1], row.before + lane): run[lane] for lane in range(vector)}
        for cell in product(*(axis.offsets for axis in self._patch)):
            if cell not in loaded:
                loaded[cell] = place(cell).load(type)
        return {cell: source.in_byte_order(value) for cell, value in loaded.items()}

    def lift(
        self,
        reducer: Reducer[Any],
        stored: dict[Offsets, Lanes],
        extras: Sequence[Lanes],
        parameters: tuple[Lanes, ...],
    ) -> dict[Offsets, State]:
        """Each cell's state. That of padding changes nothing when it is merged."""
        # Without dilation, the real cell nearest to a window's padding is in that window.
        may_repeat = reducer.idempotent and all(axis.dilation == 1 for axis in self._patch)
        states = {}
        for cell, value in stored.items():
            position, is_real = constant(0, I64), constant(1, MASK)
            for placed, offset in zip(self._axes, cell, strict=True):
                position = position * placed.axis.cells + placed.nearest_cell(offset)
                is_real &= placed.is_real(offset)
            state = reducer.lift(Elements((value, *extras), parameters, position))
            states[cell] = state if may_repeat else only_where(is_real, reducer, state)
        return states

    def merge(self, reducer: Reducer[Any], states: dict[Offsets, State], window: Offsets) -> State:
        """One window of the patch, in the order of `walk.py`."""
        taps = [axis.taps(number) for axis, number in zip(self._patch, window, strict=True)]

        def merged(later: Offsets) -> State:
            """The cells that have these offsets on the last axes, merged along the others."""
            if len(later) == len(taps):
                return states[later]
            return reduce(reducer.merge, (merged((tap, *later)) for tap in taps[-1 - len(later)]))

        return merged(())

    def counts(self, window: Offsets, parameters: tuple[Lanes, ...]) -> Counts:
        pairs, one = list(zip(self._axes, window, strict=True)), constant(1, I32)
        divisor = math.prod((placed.count_in_divisor(n) for placed, n in pairs), start=one)
        real = math.prod((placed.count_real(n) for placed, n in pairs), start=one)
        is_whole = all(tap in x.patch.always_real for x, n in pairs for tap in x.patch.taps(n))
        known = math.prod(axis.size for axis in self._patch) if is_whole else None
        return Counts(divisor.to(I64), (divisor - real).to(I64), parameters, known)


def _count(masks: Sequence[Lanes]) -> Lanes:
    return sum((mask.to(I32) for mask in masks), start=constant(0, I32))
