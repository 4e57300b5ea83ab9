"""The plain elementwise schedule, whose `MapKernel` walks the rows of the output in tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, NamedTuple

from lanewise.kernels.access import SHUFFLED_STEPS, Access, PixelAccess, storage_type
from lanewise.kernels.body import Body, apply_body, weight_of
from lanewise.kernels.launch import (
    CACHE_LINE,
    Launch,
    N,
    P,
    Parameter,
    advanced,
    next_power_of_two,
)
from lanewise.kernels.loops import Loop, Nest
from lanewise.kernels.schedules import Schedule
from lanewise.lang import (
    I64,
    Lanes,
    Pointer,
    Variable,
    constant,
    fence_streams,
    loop,
    otherwise,
    stack_buffer,
    when,
    where,
)
from lanewise.targets import Target
from lanewise.targets.grid import Grid, count_items

MapVariant = Literal["tiled", "aligned", "streamed", "tile_per_thread"]
"""How a row is covered.

tiled            tiles from the start of the row; the last one overlaps the one before it
aligned          also peels a first tile, so that the others are aligned in `aligned_array`
streamed         as "aligned", with stores that bypass the caches
tile_per_thread  one tile for each thread of a device
"""

# The longest row that can be unrolled on the stack.
MAX_PERIOD = 1024
# The narrowest store that can bypass the caches.
_LEAST_STREAMED_BYTES = 16

_Results = tuple[Lanes, ...]


@dataclass(frozen=True)
class MapConfig:
    variant: MapVariant
    tile: int
    """How many elements are computed at once."""
    periodic: int | None = None
    """The input, if any, that all rows share and that is unrolled so that they run as one row."""
    prefetches: bool = False


class MapSchedule(Schedule[MapConfig]):
    def __init__(
        self,
        target: Target,
        body: Body,
        nest: Nest[int],
        outputs: int = 1,
        parameters: Sequence[Parameter] = (),
    ) -> None:
        """The last `outputs` arrays of the nest are written, and the others read."""
        self._target, self._tuning = target, target.tuning.map
        self._body, self.parameters = body, parameters
        self.nest = nest.with_a_loop()
        self._first_output = len(nest.layouts) - outputs
        self._sizes = [layout.format.size for layout in nest.layouts]
        self._is_heavy = weight_of(body) >= self._tuning.heavy_body
        self._elements = math.prod(loop.extent for loop in nest.loops)

    def configs(self) -> list[MapConfig]:
        configs = [self.choose()]
        for periodic in dict.fromkeys((None, self._shared_input())):
            tile = self._tile(periodic)
            for size in {1, max(tile // 2, 1), tile}:
                configs += [MapConfig(v, size, periodic) for v in self._variants(size, periodic)]
            if not self._target.is_device:
                configs += [
                    MapConfig(v, tile, periodic, True) for v in self._variants(tile, periodic)
                ]
        return list(dict.fromkeys(configs))

    def choose(self) -> MapConfig:
        tuning, rows = self._tuning, self.nest.loops[0].extent
        unrolls = rows >= tuning.repeated_rows and self._elements >= tuning.long_row
        periodic = self._shared_input() if unrolls else None
        tile = self._tile(periodic)
        legal = self._variants(tile, periodic)
        if self._target.is_device or self._row_length(periodic) < tuning.long_row:
            return MapConfig(legal[0], tile, periodic)
        if "streamed" in legal and self._elements * self._sizes[-1] >= tuning.streamed_bytes:
            return MapConfig("streamed", tile, periodic, prefetches=True)
        strides = zip(self._sizes, self.nest.loops[-1].strides, strict=True)
        moved = self._elements * sum(size for size, stride in strides if stride)
        prefetches = tile > 1 and moved >= tuning.prefetched_bytes
        return MapConfig("aligned" if "aligned" in legal else "tiled", tile, periodic, prefetches)

    def kernel(self, config: MapConfig) -> MapKernel:
        accesses = self._accesses(config.periodic)
        inputs, outputs = accesses[: self._first_output], accesses[self._first_output :]
        distance = self._target.tuning.prefetch_distance * config.prefetches
        interleaved = self._interleaved(accesses) if config.tile > 1 else ()
        grouped = {number - len(inputs) for group in interleaved for number in group}
        are_adjacent = all(x.step == 1 or n in grouped for n, x in enumerate(outputs))
        return MapKernel(
            self._body,
            inputs,
            outputs,
            config.variant,
            config.tile,
            config.periodic,
            distance,
            buffers_ends=self._is_heavy and are_adjacent and not self._target.is_device,
            interleaved=interleaved,
        )

    def launches(self, config: MapConfig) -> list[Launch]:
        kernel = self.kernel(config)
        arguments = bind_map(kernel, self.nest, self.parameters)
        return [Launch(kernel, arguments, count_items(arguments.extents, config.tile), self.cost)]

    @property
    def cost(self) -> int:
        """As a `Launch` counts it."""
        arithmetic = self._elements * weight_of(self._body) // 4 if self._is_heavy else 0
        return self._elements * (self._sizes[0] + self._sizes[-1]) + arithmetic

    def _variants(self, tile: int, periodic: int | None) -> list[MapVariant]:
        if self._target.is_device:
            return ["tile_per_thread"]
        variants: list[MapVariant] = ["tiled"]
        if tile > 1 and self._accesses(periodic)[-1].step == 1:
            variants.append("aligned")
            has_one_output = self._first_output == len(self._sizes) - 1
            is_wide = tile * self._sizes[-1] >= _LEAST_STREAMED_BYTES
            if self._target.store_fence and has_one_output and is_wide:
                variants.append("streamed")
        return variants

    def _accesses(self, periodic: int | None) -> tuple[Access, ...]:
        pairs = zip(self.nest.layouts, self.nest.loops[-1].strides, strict=True)
        steps = (0, 1) if self._target.is_device else (0, 1, *SHUFFLED_STEPS)
        accesses = [Access.of(layout, stride, steps) for layout, stride in pairs]
        if periodic is not None:
            accesses[periodic] = replace(accesses[periodic], step=1)
        return tuple(accesses)

    def _interleaved(self, accesses: Sequence[Access]) -> tuple[tuple[int, ...], ...]:
        """The sets of inputs, and of outputs, that are all the channels of the same pixels."""
        starts, outer, groups = self.nest.starts, self.nest.loops[:-1], []
        kinds = [
            (n < self._first_output, access, [each.strides[n] for each in outer])
            for n, access in enumerate(accesses)
        ]
        places = list(zip(starts, kinds, strict=True))
        for (start, kind), access in zip(places, accesses, strict=True):
            channels = access.step or 0
            if type(access) is Access and access.format.parts == 1 and channels > 1:
                wanted = [(start + n * access.format.size, kind) for n in range(channels)]
                if all(places.count(place) == 1 for place in wanted):
                    groups.append(tuple(map(places.index, wanted)))
        # Sliding windows could put an array in two sets.
        members = [number for group in groups for number in group]
        return tuple(groups) if len(set(members)) == len(members) else ()

    def _row_length(self, periodic: int | None) -> int:
        return self.nest.loops[-1].extent if periodic is None else self._elements

    def _shared_input(self) -> int | None:
        """The one input that keeps many short rows from being one long row, by repeating."""
        target, loops = self._target, self.nest.loops
        if len(loops) != 2 or target.is_device or not target.vector_bytes:
            return None
        rows, (length, strides) = loops
        breaking = [n for n, stride in enumerate(strides) if rows.strides[n] != length * stride]
        repeats = len(breaking) == 1 and rows.strides[breaking[0]] == 0
        return breaking[0] if repeats and length < MAX_PERIOD else None

    def _tile(self, periodic: int | None) -> int:
        """Some vectors of 32-bit lanes on a CPU. On a device, one or two loads of each array."""
        vector, sizes = self._target.vector_bytes, self._sizes
        gathers = any(access.step is None for access in self._accesses(periodic))
        if self._target.is_device:
            tile = 1 if gathers else min(vector // min(sizes), 2 * vector // max(sizes))
        else:
            # Channels are separate chains of work already, so more vectors gain them less.
            channels = max(map(len, self._interleaved(self._accesses(periodic))), default=1)
            is_huge = weight_of(self._body) * channels >= self._tuning.huge_body
            is_narrow = is_huge or (gathers and not self._is_heavy)
            tile = vector * (1 if is_narrow else self._tuning.vectors) // max(*sizes, 4)
        # Large steps leave fewer sizes of tile, and so fewer kernels to compile.
        while tile > self._row_length(periodic):
            tile //= 4
        return max(tile, 1)


class PixelSchedule(MapSchedule):
    """The innermost loop is unrolled into the lanes, so a tile is some whole pixels."""

    def __init__(
        self,
        target: Target,
        body: Body,
        nest: Nest[int],
        outputs: int,
        parameters: Sequence[Parameter],
    ) -> None:
        *loops, self._channels = nest.loops
        super().__init__(target, body, nest._replace(loops=loops), outputs, parameters)
        self._elements *= self._channels.extent

    def _accesses(self, periodic: int | None) -> tuple[Access, ...]:
        channels, within = self._channels
        strides = zip(self.nest.layouts, self.nest.loops[-1].strides, within, strict=True)
        return tuple(
            PixelAccess(x.format, x.swapped, step // x.format.size, channels, own // x.format.size)
            for x, step, own in strides
        )

    def _shared_input(self) -> None:
        return None

    def _tile(self, periodic: int | None) -> int:
        return max(super()._tile(None) // next_power_of_two(self._channels.extent), 1)


def bind_map(
    kernel: MapKernel, nest: Nest[Any], parameters: Sequence[Any] = ()
) -> MapArguments[Any, Any]:
    """The kernel's arguments for a nest whose innermost strides are those it was made for."""
    loops, period = nest.loops, nest.loops[-1].extent
    if kernel.periodic is not None:
        loops = [Loop(loops[0].extent * period, loops[1].strides)]
    strides = tuple(zip(*(loop.strides for loop in loops), strict=True))
    extents = tuple(loop.extent for loop in loops)
    return MapArguments(tuple(nest.starts), strides, extents, tuple(parameters), period)


class MapArguments(NamedTuple, Generic[N, P]):
    pointers: tuple[P, ...]
    """The inputs, then the outputs."""
    strides: tuple[tuple[N, ...], ...]
    extents: tuple[N, ...]
    parameters: tuple[N, ...]
    period: N


@dataclass(frozen=True)
class MapKernel:
    body: Body
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    variant: MapVariant
    tile: int
    periodic: int | None = None
    """Which input, if any, starts over every `period` elements."""
    prefetch_distance: int = 0
    """How far ahead of their loads the inputs are prefetched, if at all."""
    buffers_ends: bool = False
    """Whether the tiles at a row's ends go through the same loop as the others, into a buffer.

    The body is then compiled for one tile instead of up to three, which shortens the first call
    if it is heavy. The elements of every output must be adjacent, or interleaved.
    """
    interleaved: tuple[tuple[int, ...], ...] = ()
    """Sets of arrays that fill memory between them, and so are loaded or stored together."""

    @property
    def accesses(self) -> tuple[Access, ...]:
        return self.inputs + self.outputs

    @property
    def aligned_array(self) -> int:
        """The output, unless the first input is so much wider that its loads matter more."""
        first, out = self.accesses[0], self.outputs[-1]
        is_wide = first.step == 1 and first.format.size >= 4 * out.format.size
        return 0 if is_wide and self.variant == "aligned" and self.periodic != 0 else -1

    def trace(self, grid: Grid, arguments: MapArguments[Lanes, Pointer]) -> None:
        pointers = list(arguments.pointers)
        if self.periodic is not None:
            pointers[self.periodic] = self._unroll_period(self.periodic, arguments)
        for index, start, stop in grid.runs(arguments.extents, self.tile):
            starts = zip(pointers, arguments.strides, strict=True)
            row = MapRow(self, arguments, [advanced(at, index, strides) for at, strides in starts])
            if self.tile == 1:
                row.one_by_one(start, stop)
                continue
            with when(stop - start < self.tile):
                row.one_by_one(start, stop)
            with otherwise():
                row.with_fixed_inputs().in_tiles(start, stop)

    def _unroll_period(self, number: int, arguments: MapArguments[Lanes, Pointer]) -> Pointer:
        """Copies one period and one tile more, so that a tile can be read from any phase."""
        format, period = self.inputs[number].format, arguments.period
        buffer = stack_buffer((MAX_PERIOD + self.tile) * format.size + CACHE_LINE)
        # The copy starts as far into a line as the array that the tiles are aligned in.
        lead, type = self.aligned_array, storage_type(format)
        excess = self.accesses[lead].misalignment(arguments.pointers[lead], self.tile)
        buffer += excess * format.size % CACHE_LINE
        first, stride = arguments.pointers[number], arguments.strides[number][-1]
        in_tiles = where(stride == format.size, period - period % self.tile, 0)
        for offset in loop(0, in_tiles * format.size, self.tile * format.size):
            (buffer + offset).store((first + offset).load(type, self.tile * format.parts))
        phase = Variable(in_tiles % period)
        for position in loop(in_tiles, period + self.tile):
            source = first + phase.value * stride
            (buffer + position * format.size).store(source.load(type, format.parts))
            phase.value = where(phase.value + 1 == period, 0, phase.value + 1)
        return buffer


@dataclass(frozen=True)
class MapRow:
    kernel: MapKernel
    arguments: MapArguments[Lanes, Pointer]
    pointers: list[Pointer]
    fixed: Mapping[int, Lanes] = field(default_factory=dict)
    """The inputs that are the same in every tile."""

    def with_fixed_inputs(self) -> MapRow:
        """LLVM cannot take a load out of a loop that stores, nor the work that depends on it."""
        kernel = self.kernel
        # One lane stretches to any width, but the several lanes of a pixel or a complex do not.
        is_plain = all(type(x) is Access and x.format.parts == 1 for x in kernel.accesses)
        fixed = {
            number: access.load(at, constant(0, I64), 1 if is_plain else kernel.tile)
            for number, (access, at) in enumerate(zip(kernel.inputs, self.pointers, strict=False))
            if access.step == 0
        }
        return replace(self, fixed=fixed)

    def one_by_one(self, start: Lanes, stop: Lanes) -> None:
        for position in loop(start, stop):
            self._store(position, self._compute(position, 1))

    def in_tiles(self, start: Lanes, stop: Lanes) -> None:
        """The tiles at the ends overlap their neighbours.

        They are computed first and stored last, because the output may be an input.
        """
        variant, last = self.kernel.variant, stop - self.kernel.tile
        aligns = variant in ("aligned", "streamed")
        ends = [start, last] if aligns else [last]
        first = self._first_aligned(start) if aligns else start
        streams = self._can_stream() if variant == "streamed" else None
        # The loop of ordinary stores has nothing to do in a row that is streamed.
        plain_stop = last if streams is None else where(streams, first, last)

        if self.kernel.buffers_ends:
            results = self._ends_and_middle(ends, first, plain_stop)
        else:
            results = [self._compute(position, self.kernel.tile) for position in ends]
            if variant != "tile_per_thread":
                self._middle(first, plain_stop, self._store)
        if streams is not None:
            with when(streams):
                self._middle(first, last, self._stream)
                fence_streams()
        for position, result in zip(ends, results, strict=True):
            self._store(position, result)

    def _first_aligned(self, start: Lanes) -> Lanes:
        kernel = self.kernel
        lead = kernel.aligned_array
        size, address = kernel.accesses[lead].format.size, self._place(lead, start).address
        alignment = min(kernel.tile * size, CACHE_LINE)
        return start + (-address & (alignment - 1)) // size

    def _can_stream(self) -> Lanes:
        out = self.pointers[-1].address
        # When the output is the input, the lines to be written are in the cache already.
        in_place = self.pointers[0].address == out
        return (out % self.kernel.outputs[-1].format.size == 0) & ~in_place

    def _ends_and_middle(self, ends: list[Lanes], start: Lanes, stop: Lanes) -> list[_Results]:
        """Runs one loop over each end, into buffers, and then over the middle. Gives the ends.

        On an end's turn each output is moved, so that the end's position falls in its buffer.
        """
        tile, outputs = self.kernel.tile, self.kernel.outputs
        inputs, real = self.pointers[: -len(outputs)], self.pointers[-len(outputs) :]
        sizes = [access.format.size * (access.step or 1) for access in outputs]
        buffers = [stack_buffer(len(ends) * tile * size) for size in sizes]
        for turn in loop(0, len(ends) + 1):
            is_end, end = turn < len(ends), where(turn == 0, ends[0], ends[-1])
            written = [
                Pointer.at(where(is_end, buffer.address + (turn * tile - end) * size, out.address))
                for buffer, out, size in zip(buffers, real, sizes, strict=True)
            ]
            row = replace(self, pointers=inputs + written)
            row._middle(where(is_end, end, start), where(is_end, end + 1, stop), row._store)
        buffered = replace(self, pointers=inputs + buffers)
        numbers = range(len(inputs), len(self.pointers))
        return [
            tuple(buffered._load(numbers, constant(turn * tile, I64), tile).values())
            for turn in range(len(ends))
        ]

    def _middle(self, start: Lanes, stop: Lanes, write: Callable[[Lanes, _Results], None]) -> None:
        tile, period = self.kernel.tile, self.arguments.period
        # Only a periodic input has a phase. It is carried along to spare each tile a division.
        phase = None if self.kernel.periodic is None else Variable(start % period)
        advance = constant(tile, I64) % period
        for position in loop(start, stop, tile):
            if self.kernel.prefetch_distance:
                self._prefetch(position)
            if phase is None:
                write(position, self._compute(position, tile))
            else:
                write(position, self._compute(position, tile, phase.value))
                moved = phase.value + advance
                phase.value = where(moved < period, moved, moved - period)

    def _prefetch(self, position: Lanes) -> None:
        kernel = self.kernel
        # A store that goes through the caches must read its line first.
        accesses = kernel.inputs if kernel.variant == "streamed" else kernel.accesses
        channels = {group[0]: len(group) for group in kernel.interleaved}
        for number, access in enumerate(accesses):
            if number != kernel.periodic:
                run = replace(access, step=1) if number in channels else access
                width = kernel.tile * channels.get(number, 1)
                run.prefetch(self._place(number, position), width, kernel.prefetch_distance)

    def _compute(self, position: Lanes, width: int, phase: Lanes | None = None) -> _Results:
        kernel, arguments, known = self.kernel, self.arguments, dict(self.fixed)
        if kernel.periodic is not None:
            phase = position % arguments.period if phase is None else phase
            known |= self._load([kernel.periodic], phase, width)
        numbers = range(len(kernel.inputs))
        known |= self._load([number for number in numbers if number not in known], position, width)
        results = apply_body(kernel.body, *map(known.get, numbers), *arguments.parameters)
        return tuple(x.spread(width) if x.width == 1 else x for x in results)

    def _load(self, numbers: Sequence[int], position: Lanes, width: int) -> dict[int, Lanes]:
        accesses, strides, found = self.kernel.accesses, self.arguments.strides, dict[int, Lanes]()
        for group in self.kernel.interleaved:
            if group[0] in numbers and width > 1:
                channels = accesses[group[0]].load_channels(self._place(group[0], position), width)
                found |= dict(zip(group, channels, strict=True))
        for number in numbers:
            if number not in found:
                place = self._place(number, position)
                found[number] = accesses[number].load(place, strides[number][-1], width)
        return {number: found[number] for number in numbers}

    def _store(self, position: Lanes, results: _Results) -> None:
        accesses, left = self.kernel.accesses, dict(enumerate(results, len(self.kernel.inputs)))
        for group in self.kernel.interleaved:
            if group[0] in left and left[group[0]].width > 1:
                channels = [left.pop(number) for number in group]
                accesses[group[0]].store_channels(self._place(group[0], position), channels)
        for number, result in left.items():
            stride = self.arguments.strides[number][-1]
            accesses[number].store(self._place(number, position), stride, result)

    def _stream(self, position: Lanes, results: _Results) -> None:
        (access,), (result,) = self.kernel.outputs, results
        self._place(-1, position).stream(access.in_byte_order(result))

    def _place(self, number: int, position: Lanes) -> Pointer:
        stride = self.kernel.accesses[number].stride(self.arguments.strides[number][-1])
        return self.pointers[number] + position * stride
