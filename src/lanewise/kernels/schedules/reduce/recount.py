"""Reductions in two passes: a fast one flags results that may be wrong, and a recount mends them.

A recount is an ordinary launch that skips the results with no flag. A long one is cut into parts,
so it uses every thread and hears Ctrl-C.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple

from lanewise.formats import FORMATS, Format
from lanewise.kernels.access import Access
from lanewise.kernels.launch import CACHE_LINE, Launch, N, P, Parameter
from lanewise.kernels.layout import SCRATCH, Address, Layout
from lanewise.kernels.loops import Loop
from lanewise.kernels.reducer import (
    SHORT_LENGTH,
    SUBTOTAL_LENGTH,
    Accumulator,
    Elements,
    Reducer,
    Tally,
)
from lanewise.kernels.schedules import Schedule
from lanewise.kernels.schedules.reduce import ReduceConfig, ReduceSchedule, bind_reduce
from lanewise.kernels.schedules.reduce.kernel import (
    Pointers,
    ReduceArguments,
    ReduceKernel,
    merge_halves,
    moved,
)
from lanewise.kernels.schedules.reduce.stage import Stage
from lanewise.kernels.wrappers import Flagged, Short
from lanewise.lang import (
    I64,
    MASK,
    U8,
    Lanes,
    Pointer,
    Variable,
    any_lane,
    constant,
    loop,
    minimum,
    otherwise,
    stack_buffer,
    when,
    where,
)
from lanewise.targets import Target
from lanewise.targets.grid import Grid, RangeGrid, count_items

FLAG, WORD = FORMATS["uint8"], FORMATS["int64"]
# This bounds the scratch memory of a recount.
_MOST_TALLIES = 1 << 16


class StridedArray(NamedTuple):
    """An array with its strides along a recount's loops."""

    start: Address
    layout: Layout
    kept: tuple[int, ...]
    reduced: tuple[int, ...]
    part_stride: int = 0
    word_stride: int = WORD.size
    """From one word of a tally to the next, if the array holds tallies."""


@dataclass(frozen=True)
class Recount:
    reducer: Reducer[Any]
    inputs: tuple[StridedArray, ...]
    flags: tuple[StridedArray, ...]
    """One array, or none if every result is wanted."""
    outputs: tuple[StridedArray, ...]
    kept: tuple[int, ...]
    reduced: tuple[Any, ...]
    """The extents of the loops. In an exported function they may be lanes."""
    elements: Any
    parameters: tuple[Parameter, ...]
    resumes: bool = False
    """Whether its input holds tallies in place of elements."""
    finishes: bool = True
    """Whether it stores results, and not tallies."""
    parts: int = 1
    scratch: int = 0

    @staticmethod
    def of(stage: Stage, inputs: int, outputs: int) -> Recount:
        """From the stage's first `inputs` arrays to its last `outputs`."""
        once = (Loop(1, (0,) * len(stage.layouts)),)
        kept, reduced = stage.kept or once, stage.reduced or once
        arrays = [
            StridedArray(start, layout, _strides(kept, n), _strides(reduced, n))
            for n, (start, layout) in enumerate(zip(stage.starts, stage.layouts, strict=True))
        ]
        return Recount(
            stage.reducer,
            inputs=tuple(arrays[:inputs]),
            flags=(),
            outputs=tuple(arrays[-outputs:]),
            kept=tuple(loop.extent for loop in kept),
            reduced=tuple(loop.extent for loop in reduced),
            elements=stage.elements,
            parameters=stage.parameters,
        )

    def reserve(self, format: Format, count: int) -> tuple[StridedArray, int]:
        """`count` values for each result in new scratch memory, and where that memory ends."""
        layout = Layout.dense((*self.kept, count), format)
        unmoved = (0,) * len(self.reduced)
        array = StridedArray(SCRATCH + self.scratch, layout, layout.strides[:-1], unmoved)
        return array, self.scratch + -(-layout.span[1] // CACHE_LINE) * CACHE_LINE

    def launches(self, target: Target) -> list[Launch]:
        tuning = target.tuning.reduce
        part = tuning.device_recount_part if target.is_device else tuning.recount_part
        parts = min(math.prod(self.reduced) // part, _MOST_TALLIES // math.prod(self.kept))
        return [each._launch(target) for each in (self._cut(parts) if parts > 1 else [self])]

    def kernel(self, target: Target) -> RecountKernel:
        in_vectors = not (target.is_device or self.resumes)
        tile = max(2 * target.vector_bytes // self.reducer.lane_size, 1) if in_vectors else 1
        first = self.inputs[0]
        is_across = 1 < tile <= self.kept[-1] and 0 < first.kept[-1] < first.reduced[-1]
        strides = [(x.kept if is_across else x.reduced)[-1] for x in self.inputs]
        pairs = zip(self.inputs, strides, strict=True)
        inputs = tuple(Access.of(x.layout, stride, steps=(0, 1)) for x, stride in pairs)
        results = tuple(
            Access.of(x.layout, x.kept[-1] if is_across else x.layout.format.size)
            for x in self.outputs
        )
        return RecountKernel(
            self.reducer,
            (Access(WORD),) if self.resumes else inputs,
            (),
            results if self.finishes else (),
            tile,
            self.resumes,
            bool(self.flags),
            together=tile if is_across else 1,
        )

    def arguments(self) -> RecountArguments[Any, Address]:
        arrays = (*self.inputs, *self.flags, *self.outputs)
        parts = Loop(self.parts, tuple(x.part_stride for x in arrays))
        kept = _loops(self.kept, [x.kept for x in arrays])
        reduced = _loops(self.reduced, [x.reduced for x in arrays])
        starts = [x.start for x in arrays]
        reduction = bind_reduce(starts, [parts, *kept], reduced, self.elements, self.parameters)
        return RecountArguments(reduction, arrays[0].word_stride, arrays[-1].word_stride)

    def _launch(self, target: Target) -> Launch:
        results = math.prod(self.kept)
        cost = results * max(math.prod(self.reduced), 1) * target.tuning.reduce.recount_cost
        kernel = self.kernel(target)
        items = count_items([self.parts, *self.kept], kernel.together)
        return Launch(kernel, self.arguments(), items, cost, self.scratch)

    def _cut(self, parts: int) -> list[Recount]:
        """A recount of each part to a tally in scratch memory, and one that joins those."""
        assert self.reducer.tally is not None
        words = self.reducer.tally.words
        tallies, scratch = self.reserve(WORD, parts * words)
        written = tallies._replace(part_stride=words * WORD.size)
        first = replace(self, outputs=(written,), finishes=False, parts=parts, scratch=scratch)
        second = replace(
            self,
            inputs=(tallies._replace(reduced=(words * WORD.size,)),),
            flags=tuple(x._replace(reduced=(0,)) for x in self.flags),
            outputs=tuple(x._replace(reduced=(0,)) for x in self.outputs),
            reduced=(parts,),
            resumes=True,
            scratch=scratch,
        )
        return [first, second]


class RecountingSchedule(Schedule[ReduceConfig]):
    """The configs are those of the fast pass."""

    def __init__(self, target: Target, stage: Stage) -> None:
        reducer = stage.reducer
        inputs = stage.sources - len(reducer.elementwise_results)
        recount = Recount.of(stage, inputs, len(reducer.results))
        flags, scratch = recount.reserve(FLAG, 1)
        self.target, self.recount = target, replace(recount, flags=(flags,), scratch=scratch)
        kept = zip(stage.kept, flags.kept, strict=False)
        if reducer.subtotal is not None and stage.length <= SHORT_LENGTH:
            reducer = Short(reducer.subtotal, reducer)
        flagged = replace(
            stage,
            reducer=Flagged(reducer),
            layouts=(*stage.layouts, flags.layout),
            starts=(*stage.starts, flags.start),
            kept=tuple(Loop(loop.extent, (*loop.strides, stride)) for loop, stride in kept),
            reduced=tuple(Loop(loop.extent, (*loop.strides, 0)) for loop in stage.reduced),
            scratch=scratch,
        )
        self.fast = ReduceSchedule(target, flagged)

    def configs(self) -> list[ReduceConfig]:
        return self.fast.configs()

    def choose(self) -> ReduceConfig:
        return self.fast.choose()

    def launches(self, config: ReduceConfig) -> list[Launch]:
        return self.fast.launches(config) + self.recount.launches(self.target)


def _strides(loops: Sequence[Loop[int]], array: int) -> tuple[int, ...]:
    return tuple(loop.strides[array] for loop in loops)


def _loops(extents: Sequence[Any], strides: Sequence[tuple[int, ...]]) -> list[Loop[Any]]:
    """`strides` has a tuple for each array."""
    return [Loop(*axis) for axis in zip(extents, zip(*strides, strict=True), strict=True)]


# So many flags are tested at once, since nearly all are 0.
_FLAGS_TOGETHER = 64
_ROW_STRETCH = 512
# Where a subtotal is not exact the next ones seldom are, so this many stretches go without.
_UNTRIED_STRETCHES = 8
# Adding a row of elements takes so long that these few cover the wait for memory.
_ROWS_AHEAD = 8


class RecountArguments(NamedTuple, Generic[N, P]):
    reduction: ReduceArguments[N, P]
    """The pointers are the inputs, any flags and the outputs. The first kept loop counts parts."""
    input_word_stride: N
    output_word_stride: N


_Arguments = RecountArguments[Lanes, Pointer]


@dataclass(frozen=True)
class RecountKernel(ReduceKernel):
    """Computes each result in a `Tally` on the stack. With no `results` it stores that instead."""

    resumes: bool
    """Whether its one input holds tallies in place of elements."""
    flagged: bool
    """Whether it skips each result whose flag is 0. The flags of a row are adjacent."""
    together: int
    """1 if the lanes are elements of one result. Otherwise they are this many adjacent results."""

    @property
    def tally(self) -> Tally[Any]:
        assert self.reducer.tally is not None
        return self.reducer.tally

    def trace(self, grid: Grid, arguments: _Arguments) -> None:
        reduction, size, together = arguments.reduction, 8 * self.tally.words, self.together
        *outer, results = reduction.kept
        count = _Count(self, arguments, stack_buffer(size * together))
        for index, start, stop in grid.runs([axis.extent for axis in reduction.kept], together):
            row = _moved_to(reduction.pointers, outer, index)
            for position in self._wanted(row, start, stop):
                # The last group overlaps the one before it.
                at = moved(row, results, minimum(position, results.extent - together))
                self._store(arguments, at, count.run(at, index[0]))

    def _wanted(self, row: Pointers, start: Lanes, stop: Lanes) -> Iterator[Lanes]:
        """Loops over the groups of results in which some flag is set."""
        step = self.together
        if not self.flagged:
            yield from loop(start, stop, step)
            return
        flags, glance = row[len(self.inputs)], max(_FLAGS_TOGETHER, step) if self.tile > 1 else 1
        for first in loop(start, stop, glance):
            last = Variable(minimum(first + glance, stop))
            with when(first + glance <= stop):
                is_any_set = any_lane((flags + first).load(U8, glance) != 0)
                last.value = where(is_any_set, last.value, first)
            for position in loop(first, last.value, step):
                group = (flags + minimum(position, stop - step)).load(U8, step)
                with when(any_lane(group != 0), rare=True):
                    yield position

    def _store(self, arguments: _Arguments, at: Pointers, memory: Pointer) -> None:
        reduction, together, tally = arguments.reduction, self.together, self.tally
        results = reduction.kept[-1]
        if self.results:
            self.write(self.reducer, reduction, at, results, tally.state(memory, together))
            return
        tally.carry(memory, together)
        for word in loop(0, tally.words):
            words = (memory + word * (8 * together)).load(I64, together)
            place = at[-1] + word * arguments.output_word_stride
            Access(WORD, step=None).store(place, results.strides[-1], words)


class _Count:
    """Adds one part of the elements of a result, or of adjacent results, to tallies."""

    def __init__(self, kernel: RecountKernel, arguments: _Arguments, memory: Pointer) -> None:
        self._kernel, self._arguments, self._memory = kernel, arguments, memory
        self._tally, self._size = kernel.tally, 8 * kernel.tally.words
        self._room, self._untried = Variable(constant(0, I64)), Variable(constant(0, I64))

    def run(self, at: Pointers, part: Lanes) -> Pointer:
        """Gives the tallies."""
        self._room.value = self._tally.capacity
        kernel, reduction = self._kernel, self._arguments.reduction
        extents, parts = [axis.extent for axis in reduction.reduced], reduction.kept[0].extent
        length = math.prod(extents, start=constant(1, I64))
        share = (length + (parts - 1)) // parts
        for offset in loop(0, self._size * kernel.together, 8 * kernel.together):
            (self._memory + offset).store(constant(0, I64, kernel.together))
        with when(part * share < length):
            span = RangeGrid(part * share, minimum((part + 1) * share, length))
            for index, start, stop in span.runs(extents, 1):
                row = _moved_to(at, reduction.reduced[:-1], index)
                (self._add_tallies if kernel.resumes else self._add_elements)(row, start, stop)
        return self._memory

    def _add_tallies(self, row: Pointers, start: Lanes, stop: Lanes) -> None:
        arguments = self._arguments
        for position in loop(start, stop):
            other = moved(row, arguments.reduction.reduced[-1], position)[0]
            for word in loop(0, self._tally.words):
                mine, theirs = self._memory + word * 8, other + word * arguments.input_word_stride
                mine.store(mine.load(I64) + theirs.load(I64))

    def _add_elements(self, row: Pointers, start: Lanes, stop: Lanes) -> None:
        reducer, tile, together = self._kernel.reducer, self._kernel.tile, self._kernel.together
        tally, memory, step = self._tally, self._memory, tile // together
        # Among adjacent results, one inexact subtotal spoils all. So theirs are shorter.
        stretch = _ROW_STRETCH if together == 1 else SUBTOTAL_LENGTH
        for first in loop(start, stop, stretch):
            with when(self._room.value < stretch):
                tally.carry(memory, together)
                self._room.value = tally.capacity
            last = minimum(first + stretch, stop)
            tiled = first + ((last - first) & -step)
            if tile > 1:
                with when(self._untried.value == 0):
                    self._try_subtotal(row, first, tiled, stretch)
            with when(self._untried.value > 0 if tile > 1 else constant(1, MASK)):
                tally.add_elements(memory, together, self._lifted(row, first, tiled, stop), tile)
                self._untried.value -= 1
                self._room.value -= tiled - first
            for position in loop(tiled, last) if step > 1 else ():
                tally.add(memory, together, reducer.lift(self._read(row, position, 1)))
                self._room.value -= 1

    def _try_subtotal(self, row: Pointers, first: Lanes, stop: Lanes, length: int) -> None:
        """Adds a stretch as one subtotal if that is exact, as it usually is."""
        reducer, tile, together = self._kernel.reducer, self._kernel.tile, self._kernel.together
        fast = reducer.subtotal or reducer
        total = Accumulator(fast.identity(), tile)
        for position in loop(first, stop, tile // together):
            total.state = fast.merge(total.state, fast.lift(self._read(row, position, tile)))
        state = merge_halves(fast, total.state, 1, together)
        state = state if fast is reducer else reducer.widen(state, length)
        with when(any_lane(~self._tally.can_add(state))):
            self._untried.value = _UNTRIED_STRETCHES
        with otherwise():
            self._tally.add(self._memory, together, state)
            self._room.value -= 1

    def _lifted(self, row: Pointers, first: Lanes, stop: Lanes, end: Lanes) -> Iterator[Any]:
        """Loops over the tiles of a stretch, in a row that goes on to `end`."""
        kernel, rows = self._kernel, self._arguments.reduction.reduced[-1]
        for position in loop(first, stop, kernel.tile // kernel.together):
            if kernel.together > 1:
                ahead = minimum(position + _ROWS_AHEAD, end - 1) * rows.strides[0]
                kernel.inputs[0].prefetch(row[0], kernel.tile, ahead)
            yield kernel.reducer.lift(self._read(row, position, kernel.tile))

    def _read(self, row: Pointers, position: Lanes, width: int) -> Elements:
        kernel, reduction = self._kernel, self._arguments.reduction
        lanes = (reduction.reduced if kernel.together == 1 else reduction.kept)[-1]
        at = moved(row, reduction.reduced[-1], position)
        inputs = (x.load(at[n], lanes.strides[n], width) for n, x in enumerate(kernel.inputs))
        return Elements(tuple(inputs), reduction.parameters)


def _moved_to(at: Pointers, axes: Sequence[Loop[Lanes]], index: tuple[Lanes, ...]) -> Pointers:
    for axis, position in zip(axes, index, strict=True):
        at = moved(at, axis, position)
    return at
