"""The schedule of every sampler: in batches on a CPU, and by threads on a device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Literal, NamedTuple

from lanewise.formats import FORMATS
from lanewise.kernels.access import Access, storage_type
from lanewise.kernels.cast import Cast
from lanewise.kernels.launch import Kernel, Launch, N, P, PerCall, advanced
from lanewise.kernels.layout import Address, Layout, Operand
from lanewise.kernels.loops import Loop, Nest, nest_of
from lanewise.kernels.sampling.philox import BLOCK_BYTES, Key, block_words, word_at, words_in_order
from lanewise.kernels.sampling.sampler import Column, Keeps, Sampler
from lanewise.kernels.schedules import Schedule
from lanewise.kernels.schedules.map.rows import MapArguments, MapKernel, MapSchedule, bind_map
from lanewise.kernels.schedules.validation import Strided, bind_check, strided_arrays
from lanewise.lang import (
    I64,
    MASK,
    U32,
    U64,
    Lanes,
    Pointer,
    Type,
    Variable,
    any_lane,
    concatenate,
    constant,
    interleave,
    iota,
    loop,
    mask_bits,
    maximum,
    minimum,
    otherwise,
    stack_buffer,
    stack_scope,
    trailing_zeros,
    when,
    where,
    while_,
)
from lanewise.targets import Target
from lanewise.targets.grid import Grid, RangeGrid, Run, count_items

SEED, STREAM, OFFSET = map(PerCall, range(3))
_KEY = Key(SEED, STREAM)

# Where the nest has these two, after the parameters. The index is walked as if it were an array of
# bytes, whose addresses are the indices.
_INDEX, _OUTPUT = -2, -1

# How many elements a batch has, by the size of its lanes. Its columns lie on the stack, and fit the
# first-level cache. Shorter batches spend too much of their time on starting loops.
_BATCH = {4: 512, 8: 384}
_GRAIN = 128
"""How many elements make an item of work on a CPU. It is a whole number of any tile."""
# The queue of deferred elements is emptied once it holds this many.
_SETTLED_TOGETHER = 64
# Processors with vectors this wide have 32 registers for them.
_ROOMY_VECTOR_BYTES = 64


@dataclass(frozen=True)
class SampleConfig:
    variant: Literal["consecutive", "scattered"]
    """Where indices are consecutive, all four words of each Philox block can be used."""


class SampleSchedule(Schedule[SampleConfig]):
    def __init__(
        self,
        target: Target,
        sampler: Sampler,
        inputs: Sequence[Operand],
        out: Operand,
        first_index: int,
        index_strides: Sequence[int],
    ) -> None:
        self._target, self._sampler, shape = target, sampler, out.layout.shape
        index = Layout(shape, tuple(index_strides), FORMATS["uint8"])
        spread = [Operand(address, layout.broadcast(shape)) for address, layout in inputs]
        operands = [*spread, Operand(Address(0, first_index), index), out]
        self.nest = nest_of(operands, lead=_OUTPUT).with_a_loop()

    def configs(self) -> list[SampleConfig]:
        has_runs = _index_nest(self.nest).loops[-1].strides == (1,)
        return [SampleConfig("scattered"), *[SampleConfig("consecutive")] * has_runs]

    def choose(self) -> SampleConfig:
        *outer, row = _index_nest(self.nest).loops
        is_short = bool(outer) and row.extent < self._target.tuning.sample.short_row
        return self.configs()[0 if is_short and not self._target.is_device else -1]

    def launches(self, config: SampleConfig) -> list[Launch]:
        *checks, (kernel, arguments) = self.bind(config, self.nest)
        size = math.prod(loop.extent for loop in self.nest.loops)
        if isinstance(kernel, ThreadKernel):
            items = count_items(arguments.indices.extents, kernel.tile)
        else:
            items = count_items([size], _GRAIN)
        drawing = Launch(kernel, arguments, items, size * self._target.tuning.sample.cost)
        return [*(check.launch(given) for check, given in checks), drawing]

    def bind(self, config: SampleConfig, nest: Nest[Any]) -> list[tuple[Any, Any]]:
        """Each kernel with its arguments. Export gives a nest of one loop, of run-time extent."""
        checks = [
            bind_check(self._target, Keeps(self._sampler, number), nest.only(*rule.parameters))
            for number, rule in enumerate(self._sampler.rules)
        ]
        draw = self._threads if self._target.is_device else self._batches
        return [*checks, draw(config.variant == "consecutive", nest)]

    def _threads(self, consecutive: bool, nest: Nest[Any]) -> tuple[Kernel, Any]:
        accesses, arrays = strided_arrays(nest.only(*range(len(self._sampler.names)), _OUTPUT))
        kernel = ThreadKernel(self._sampler, accesses, tile=4 if consecutive else 1)
        return kernel, ThreadArguments(_KEY, _indices_of(nest.only(_INDEX)), arrays)

    def _batches(self, consecutive: bool, nest: Nest[Any]) -> tuple[Kernel, Any]:
        sampler, vector = self._sampler, self._target.vector_bytes
        casts = {
            **dict(enumerate(sampler.widenings)),
            _OUTPUT: Cast(sampler.result, sampler.result),
        }
        copies = {array: self._copy(array, cast) for array, cast in casts.items()}
        bound = [bind_map(copies[n].kernel, _with_buffer(nest, n, casts[n])) for n in casts]
        lanes, (*rows, row) = max(vector // 4, 1), _index_nest(self.nest).loops
        tile = max(4 * vector // sampler.lane_bytes, 1)
        # These loops wait on long chains of results, so more of those run where registers allow.
        is_roomy = vector >= _ROOMY_VECTOR_BYTES
        blocks = 2 * lanes if is_roomy and (not rows or row.extent >= 32 * lanes) else lanes
        tile = 4 * lanes if is_roomy else tile
        kernel = BatchKernel(sampler, tuple(copies.values()), consecutive, lanes, blocks, tile)
        size = math.prod(loop.extent for loop in nest.loops)
        return kernel, BatchArguments(_KEY, size, _indices_of(_index_nest(nest)), tuple(bound))

    def _copy(self, array: int, cast: Cast) -> Copy:
        target, nest = self._target, _with_buffer(self.nest, array, cast)
        schedule, side = MapSchedule(target, cast, nest), int(array == _OUTPUT)
        kernel = schedule.kernel(replace(schedule.choose(), variant="tiled"))
        step = kernel.accesses[side].step if len(nest.loops) == 1 else None
        if step is not None:
            # One tile serves every length, because each tile would compile the whole sampler anew.
            widest = max(layout.format.size for layout in nest.layouts)
            tile = max(target.vector_bytes // widest, 1)
            kernel = replace(kernel, tile=tile, prefetch_distance=0)
        return Copy(kernel, side, dense=step == 1, constant=step == 0)


def _index_nest(nest: Nest[Any]) -> Nest[Any]:
    """The fewest loops that walk the index alone."""
    return nest.only(_INDEX).merged().with_a_loop()


def _indices_of(index: Nest[Any]) -> Indices[Any]:
    first, *strides = (
        (number + 2**63) % 2**64 - 2**63
        for number in (index.starts[0].offset, *(loop.strides[0] for loop in index.loops))
    )
    return Indices(OFFSET, first, tuple(strides), tuple(loop.extent for loop in index.loops))


def _with_buffer(nest: Nest[Any], array: int, cast: Cast) -> Nest[Any]:
    """The nest of a copy from a parameter to a dense buffer, or from one to the output."""
    loops: list[Loop[Any]] = []
    stride = cast.target.size
    for extent, strides in reversed(nest.loops):
        loops.insert(0, Loop(extent, (strides[array], stride)))
        stride *= extent
    layouts = nest.layouts[array], Layout.dense((), cast.target)
    both = Nest(loops, (nest.starts[array], Address(0)), layouts)
    return (both.only(1, 0) if array == _OUTPUT else both).merged().with_a_loop()


class Indices(NamedTuple, Generic[N]):
    """Gives the index at each position of some loops. The sums wrap at 2^64."""

    offset: N
    first: N
    strides: tuple[N, ...]
    extents: tuple[N, ...]

    def at(self: Any, row: Sequence[Lanes], position: Lanes) -> Lanes:
        steps = (n * stride for n, stride in zip((*row, position), self.strides, strict=True))
        index: Lanes = sum(steps, start=self.offset + self.first)
        return index.view(U64)


@dataclass(frozen=True)
class _Positions:
    """A grid that is just these positions, whatever its rows are."""

    begin: Lanes
    size: Lanes

    @staticmethod
    def single(position: Lanes) -> _Positions:
        return _Positions(position, constant(1, I64))

    def runs(self, extents: Sequence[Lanes], grain: int = 1) -> Iterator[Run]:
        return RangeGrid(self.begin, self.begin + self.size).runs(extents, 1)


@dataclass(frozen=True)
class Copy:
    """An elementwise kernel between an array and a buffer that holds a span of it."""

    kernel: MapKernel
    side: int
    """Which of the kernel's two arrays is the caller's."""
    dense: bool
    """Whether that array's elements lie side by side, in the order of their positions."""
    constant: bool
    """Whether it has only one element."""

    @property
    def buffered(self) -> Access:
        return self.kernel.accesses[1 - self.side]

    def run(
        self, span: _Positions, buffer: Pointer, arguments: MapArguments[Lanes, Pointer]
    ) -> None:
        pointers = list(arguments.pointers)
        pointers[1 - self.side] = buffer + span.begin * -self.buffered.format.size
        self.kernel.trace(span, arguments._replace(pointers=tuple(pointers)))

    def one_by_one(self) -> Copy:
        return replace(self, kernel=replace(self.kernel, tile=1))


class BatchArguments(NamedTuple, Generic[N, P]):
    key: Key[N]
    size: N
    indices: Indices[N]
    copies: tuple[MapArguments[N, P], ...]


@dataclass(frozen=True)
class BatchKernel:
    """The CPU's kernel. Positions are numbered in the output's memory order.

    Each parameter, the indices and the output walk a batch by loops of their own. So short rows or
    odd strides in one do not slow the others, and the arithmetic always runs on whole vectors.
    """

    sampler: Sampler
    copies: tuple[Copy, ...]
    """From each parameter, and then to the output."""
    consecutive: bool
    """Whether indices come in runs, so that all four words of a Philox block are of use."""
    lanes: int
    """How many 32-bit lanes a vector has."""
    blocks: int
    """How many Philox blocks of consecutive words are made at once."""
    tile: int

    @property
    def length(self) -> int:
        return _BATCH[self.sampler.lane_bytes]

    def trace(self, grid: Grid, arguments: BatchArguments[Lanes, Pointer]) -> None:
        with stack_scope():
            batch = _BufferedBatch(self, arguments)
            for _, start, stop in grid.runs([arguments.size], _GRAIN):
                for begin in loop(start, stop, self.length):
                    batch.draw(_Positions(begin, minimum(stop - begin, self.length)))
                    if batch.queue:
                        enough = where(
                            stop - begin <= self.length, constant(1, I64), _SETTLED_TOGETHER
                        )
                        with when(batch.waiting.value >= enough):
                            batch.settle()


@dataclass(eq=False)
class _BufferedColumn:
    batch: _BufferedBatch
    start: Pointer
    type: Type

    def at(self, place: Lanes) -> Pointer:
        return self.start + place * self.type.size

    @property
    def value(self) -> Lanes:
        return self.at(self.batch.place).load(self.type, self.batch.tile)

    @value.setter
    def value(self, new: Lanes) -> None:
        self.at(self.batch.place).store(new.spread(self.batch.tile))


class _BufferedBatch:
    place: Lanes
    """Where in the batch the current tile starts."""
    _span: _Positions
    _results: Pointer

    def __init__(self, kernel: BatchKernel, arguments: BatchArguments[Lanes, Pointer]) -> None:
        self._kernel, self._arguments = kernel, arguments
        self.key, self.tile = arguments.key, kernel.tile
        self._arrays = list(zip(kernel.copies, arguments.copies, strict=True))
        self.parameters: list[Column] = []
        self._buffers: dict[int, _BufferedColumn] = {}
        for number, (copy, given) in enumerate(self._arrays[:-1]):
            type = storage_type(copy.buffered.format)
            if copy.constant:
                one = stack_buffer(type.size)
                copy.one_by_one().run(_Positions.single(constant(0, I64)), one, given)
                self.parameters.append(Variable(one.load(type)))
            else:
                self._buffers[number] = self.column(type)
                self.parameters.append(self._buffers[number])
        self.waiting = Variable(constant(0, I64))
        self.queue: list[Column] = []
        """The positions of deferred elements, and then what `Sampler.settle` takes for them."""

    def draw(self, span: _Positions) -> None:
        """Runs the fast step. Arrays that are as it wants them are used where they lie."""
        self._span, (out, given) = span, self._arrays[-1]
        for number in self._buffers:
            self.parameters[number] = self._fetched(number)
        buffer = stack_buffer(self._kernel.length * out.buffered.format.size)
        self._results, is_buffered = self._buffer_or_array(-1, buffer)
        self._kernel.sampler.draw(self)
        with when(is_buffered):
            out.run(span, buffer, given)

    def settle(self) -> None:
        """Computes the queued elements, and overwrites their first guesses in the output."""
        (out, given), lanes, waiting = self._arrays[-1], self._kernel.lanes, self.waiting.value
        size = out.buffered.format.size
        indices, results = stack_buffer(lanes * U64.size), stack_buffer(lanes * size)
        positions, *others = (x for x in self.queue if isinstance(x, _BufferedColumn))
        for column in positions, *others:
            column.at(waiting).store(column.at(waiting - 1).load(column.type).spread(lanes))
        for first in loop(0, waiting, lanes):
            for lane in loop(0, lanes):
                span = _Positions.single(positions.at(first + lane).load(I64))
                self._write_indices(span, indices + lane * U64.size, 1)
            values = [
                x.at(first).load(x.type, lanes)
                if isinstance(x, _BufferedColumn)
                else x.value.spread(lanes)
                for x in self.queue[1:]
            ]
            results.store(self._kernel.sampler.settle(self.key, indices.load(U64, lanes), *values))
            for lane in loop(0, minimum(waiting - first, lanes)):
                span = _Positions.single(positions.at(first + lane).load(I64))
                out.one_by_one().run(span, results + lane * size, given)
        self.waiting.value = 0

    def tiles(self, prefetch: bool = False, narrow: bool = False) -> Iterator[None]:
        self.tile = max(self._kernel.tile // 2, 1) if narrow else self._kernel.tile
        whole_tiles = (self._span.size + (self._kernel.tile - 1)) & -self._kernel.tile
        for place in loop(0, whole_tiles, self.tile):
            self.place = place
            for copy, given in self._arrays if prefetch else ():
                access, ahead = (
                    copy.kernel.accesses[copy.side],
                    self._span.begin + place + self._kernel.length,
                )
                if copy.dense:
                    at = given.pointers[copy.side] + ahead * access.format.size
                    access.prefetch(at, self.tile, 0)
            yield
        self.tile = self._kernel.tile

    def column(self, type: Type) -> _BufferedColumn:
        """It has room on both sides for a vector that overhangs it."""
        before = max(self._kernel.lanes * 4, BLOCK_BYTES)
        after = max(self._kernel.blocks * BLOCK_BYTES, self._kernel.tile * type.size)
        start = stack_buffer(before + self._kernel.length * type.size + after) + before
        return _BufferedColumn(self, start, type)

    def words(self, kind: int, type: Type = U32) -> Column:
        words, lanes, span = self.column(type), self._kernel.lanes, self._span
        if self._kernel.consecutive:
            self._write_consecutive_words(kind, words)
        else:
            indices = self.indices()
            for place in loop(0, span.size, lanes):
                index = indices.at(place).load(U64, lanes)
                words.at(place).store(word_at(self.key, index, kind, type))
        # The spare lanes of a last tile get a value that is cheap to work on.
        words.at(span.size).store(constant(1 << (type.bits - 1), type, self.tile))
        return words

    def indices(self) -> _BufferedColumn:
        indices = self.column(U64)
        self._write_indices(self._span, indices.start, self._kernel.lanes)
        indices.at(self._span.size).store(constant(0, U64, self.tile))
        return indices

    def extremes(self, column: Column) -> tuple[Lanes, Lanes]:
        if not isinstance(column, _BufferedColumn):
            return column.value, column.value
        type = column.type
        width = max(min(self._kernel.lanes * 16 // type.size, self.tile), 1)
        least, greatest = (Variable(constant(n, type, width)) for n in (2**62, -(2**62)))
        for place in loop(0, self._span.size, width):
            values = column.at(place).load(type, width)
            least.value, greatest.value = (
                minimum(values, least.value),
                maximum(values, greatest.value),
            )
        return least.value, greatest.value

    def finish(self, stored: Lanes, deferred: Lanes | None = None, *kept: Column) -> None:
        if deferred is not None:
            self._enqueue(deferred, [*self.parameters, *kept])
        (self._results + self.place * self._kernel.sampler.result.size).store(stored)

    def _enqueue(self, deferred: Lanes, columns: Sequence[Column]) -> None:
        """The parameters are queued too, because the output may be about to overwrite them."""

        def queue_of(type: Type) -> _BufferedColumn:
            size = (self._kernel.length + _SETTLED_TOGETHER + self._kernel.lanes) * type.size
            return _BufferedColumn(self, stack_buffer(size), type)

        queued = {x: queue_of(x.type) for x in columns if isinstance(x, _BufferedColumn)}
        positions, left = queue_of(I64), Variable(mask_bits(deferred.spread(self.tile)))
        self.queue = [
            positions,
            *(queued[x] if isinstance(x, _BufferedColumn) else x for x in columns),
        ]
        with while_(lambda: left.value != 0):
            place, slot = self.place + trailing_zeros(left.value).view(I64), self.waiting.value
            positions.at(slot).store(self._span.begin + place)
            for column, queue in queued.items():
                queue.at(slot).store(column.at(place).load(column.type))
            self.waiting.value += (place < self._span.size).to(I64)
            left.value &= left.value - 1

    def _fetched(self, number: int) -> Column:
        (copy, given), buffer = self._arrays[number], self._buffers[number]
        start, is_buffered = self._buffer_or_array(number, buffer.start)
        with when(is_buffered):
            copy.run(self._span, buffer.start, given)
            buffer.at(self._span.size).store(buffer.start.load(buffer.type).spread(self.tile))
        return replace(buffer, start=start)

    def _buffer_or_array(self, number: int, buffer: Pointer) -> tuple[Pointer, Lanes]:
        """Where the batch's elements of an array are worked on, and whether that is the buffer."""
        copy, given = self._arrays[number]
        if not copy.dense or copy.kernel.accesses[copy.side] != copy.buffered:
            return buffer, constant(1, MASK)
        in_array = given.pointers[copy.side] + self._span.begin * copy.buffered.format.size
        overhangs = self._span.size % self.tile != 0
        return Pointer.at(where(overhangs, buffer.address, in_array.address)), overhangs

    def _write_indices(self, span: _Positions, buffer: Pointer, lanes: int) -> None:
        """The last vector of each row overhangs it, and the next row overwrites that."""
        indices, done = self._arguments.indices, Variable(constant(0, I64))
        steps = iota(U64, lanes) * indices.strides[-1].view(U64)
        for row, start, stop in span.runs(indices.extents):
            at = buffer + (done.value - start) * U64.size
            for position in loop(start, stop, lanes):
                (at + position * U64.size).store(indices.at(row, position) + steps)
            done.value += stop - start

    def _write_consecutive_words(self, kind: int, words: _BufferedColumn) -> None:
        indices, blocks = self._arguments.indices, self._kernel.blocks
        done, in_block = Variable(constant(0, I64)), BLOCK_BYTES // words.type.size
        for row, start, stop in self._span.runs(indices.extents):
            first, at = indices.at(row, start), words.at(done.value)
            # A row's first Philox block may start before the row, so save what it will overwrite.
            before = (at + -BLOCK_BYTES).load(U32, 4)
            for step in loop(-(first % in_block).view(I64), stop - start, in_block * blocks):
                block = (first + step.view(U64)) // in_block
                (at + step * words.type.size).store(words_in_order(self.key, block, kind, blocks))
            (at + -BLOCK_BYTES).store(before)
            done.value += stop - start


class RegisterBatch:
    """A batch of one tile, whose columns are variables."""

    stored: Lanes
    deferred: Lanes | None

    def __init__(
        self,
        key: Key[Lanes],
        indices: Lanes,
        words: Callable[[int, Type], Lanes],
        parameters: Sequence[Lanes],
    ) -> None:
        self.key, self._indices, self._words = key, indices, words
        self.parameters: Sequence[Column] = [Variable(lanes) for lanes in parameters]

    def tiles(self, prefetch: bool = False, narrow: bool = False) -> Iterator[None]:
        yield

    def column(self, type: Type) -> Column:
        return Variable(constant(0, type, self._indices.width))

    def words(self, kind: int, type: Type = U32) -> Column:
        return Variable(self._words(kind, type))

    def indices(self) -> Column:
        return Variable(self._indices)

    def extremes(self, column: Column) -> tuple[Lanes, Lanes]:
        return column.value, column.value

    def finish(self, stored: Lanes, deferred: Lanes | None = None, *kept: Column) -> None:
        self.stored, self.deferred = stored, deferred
        self.kept = [column.value for column in kept]


class ThreadArguments(NamedTuple, Generic[N, P]):
    key: Key[N]
    indices: Indices[N]
    arrays: tuple[Strided[N, P], ...]


@dataclass(frozen=True)
class ThreadKernel:
    """The device's kernel. A thread draws one tile, and settles what it has deferred."""

    sampler: Sampler
    accesses: tuple[Access, ...]
    """The parameters', and then the output's."""
    tile: int
    """4 where indices are consecutive, so that one Philox block serves a thread; else 1."""

    def trace(self, grid: Grid, arguments: ThreadArguments[Lanes, Pointer]) -> None:
        (key, indices, arrays), sampler, tile = arguments, self.sampler, self.tile
        for row, start, stop in grid.runs(indices.extents, tile):
            size, first = stop - start, indices.at(row, start)
            *inputs, (out, at, stride) = (
                (access, advanced(array.start, (*row, start), array.strides), array.strides[-1])
                for access, array in zip(self.accesses, arrays, strict=True)
            )
            pairs = zip(sampler.widenings, inputs, strict=True)
            parameters = [widen(self._load(*place, size)) for widen, place in pairs]
            words = partial(self._words, key, first)
            sampler.draw(batch := RegisterBatch(key, first + iota(U64, tile), words, parameters))
            deferred = batch.deferred
            with when(size == tile if deferred is None else (size == tile) & ~any_lane(deferred)):
                out.store(at, stride, batch.stored)
            with otherwise():
                for lane in loop(0, size):
                    stored = Variable(_pick(batch.stored, lane, out.format.parts))
                    if deferred is not None:
                        with when(_pick(deferred, lane)):
                            own = (_pick(lanes, lane) for lanes in (*parameters, *batch.kept))
                            stored.value = sampler.settle(key, first + lane.view(U64), *own)
                    out.store(at + lane * stride, stride, stored.value)

    def _load(self, access: Access, at: Pointer, stride: Lanes, size: Lanes) -> Lanes:
        """The row has only `size` elements left. Lanes past its end repeat the last."""
        values = Variable(constant(0, storage_type(access.format), self.tile))
        with when(size == self.tile):
            values.value = access.load(at, stride, self.tile)
        with otherwise():
            places = (at + minimum(size - 1, lane) * stride for lane in range(self.tile))
            values.value = concatenate([access.load(place, stride, 1) for place in places])
        return values.value

    def _words(self, key: Key[Lanes], first: Lanes, kind: int, type: Type) -> Lanes:
        if self.tile == 1:
            return word_at(key, first, kind, type)
        in_block = BLOCK_BYTES // type.size

        def block(number: Lanes) -> Lanes:
            words = concatenate(block_words(key, number, kind)).to(U32)
            return interleave(*((words >> shift).to(type) for shift in range(0, 32, type.bits)))

        own, phase = block(first // in_block), first % in_block
        words = Variable(own[:4] if in_block == 4 else where(phase == 0, own[:4], own[4:]))
        with when(phase % 4 != 0):
            both = concatenate([own, block(first // in_block + 1)])
            words.value = concatenate([_pick(both[n : n + in_block], phase) for n in range(4)])
        return words.value


def _pick(lanes: Lanes, number: Lanes, parts: int = 1) -> Lanes:
    """The element, of `parts` lanes, whose number is known only at run time."""
    picked = lanes[:parts]
    for lane in range(parts, lanes.width, parts):
        picked = where(number == lane // parts, lanes[lane : lane + parts], picked)
    return picked
