"""Reductions in two passes: a fast one flags results that may be wrong, and a recount mends them.

A recount is an ordinary launch that skips the results with no flag. A long one is cut into parts,
so it uses every thread and hears Ctrl-C.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple

from lanewise.formats import FORMATS, Format
from lanewise.kernels.access import Access
from lanewise.kernels.launch import CACHE_LINE, Launch, N, P, Parameter
from lanewise.kernels.layout import SCRATCH, Address, Layout
from lanewise.kernels.loops import Loop
from lanewise.kernels.reducer import ADDS_BETWEEN_CARRIES, Accumulator, Elements, Reducer, Tally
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
from lanewise.kernels.wrappers import Flagged
from lanewise.lang import (
    I64,
    MASK,
    U8,
    Lanes,
    Pointer,
    Variable,
    constant,
    loop,
    minimum,
    stack_buffer,
    when,
)
from lanewise.targets import Target
from lanewise.targets.grid import Grid, RangeGrid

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
        inputs = tuple(Access.of(x.layout, x.reduced[-1], steps=(0, 1)) for x in self.inputs)
        results = tuple(Access.of(x.layout, x.layout.format.size) for x in self.outputs)
        in_vectors = not (target.is_device or self.resumes) and None not in (x.step for x in inputs)
        tile = max(2 * target.vector_bytes // self.reducer.lane_size, 1) if in_vectors else 1
        if self.resumes:
            inputs = (Access(WORD),)
        stored = results if self.finishes else ()
        return RecountKernel(self.reducer, inputs, (), stored, tile, self.resumes, bool(self.flags))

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
        return Launch(
            self.kernel(target), self.arguments(), self.parts * results, cost, self.scratch
        )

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


# A longer stretch saves work, but is less likely to be exact in the fast reducer.
_TILES_IN_A_STRETCH = 64


class RecountArguments(NamedTuple, Generic[N, P]):
    reduction: ReduceArguments[N, P]
    """The pointers are the inputs, any flags and the outputs. The first kept loop counts parts."""
    input_word_stride: N
    output_word_stride: N


_Arguments = RecountArguments[Lanes, Pointer]


@dataclass(frozen=True)
class RecountKernel(ReduceKernel):
    """Computes one result at a time in a `Tally`. With no `results` it stores that."""

    resumes: bool
    """Whether its one input holds tallies in place of elements."""
    flagged: bool
    """Whether it skips each result whose flag is 0."""

    @property
    def tally(self) -> Tally[Any]:
        assert self.reducer.tally is not None
        return self.reducer.tally

    def trace(self, grid: Grid, arguments: _Arguments) -> None:
        reduction, memory = arguments.reduction, stack_buffer(8 * self.tally.words)
        *outer, results = reduction.kept
        for index, start, stop in grid.runs([axis.extent for axis in reduction.kept], 1):
            row = _moved_to(reduction.pointers, outer, index)
            for position in loop(start, stop):
                at, is_wanted = moved(row, results, position), constant(1, MASK)
                if self.flagged:
                    is_wanted = at[len(self.inputs)].load(U8) != 0
                with when(is_wanted, rare=self.flagged):
                    self._count(arguments, at, index[0], memory)
                    self._store(arguments, at, memory)

    def _count(self, arguments: _Arguments, at: Pointers, part: Lanes, memory: Pointer) -> None:
        *outer, lanes = reduced = arguments.reduction.reduced
        extents, parts = [axis.extent for axis in reduced], arguments.reduction.kept[0].extent
        length = math.prod(extents, start=constant(1, I64))
        share = (length + (parts - 1)) // parts
        end = minimum((part + 1) * share, length)
        for word in loop(0, self.tally.words):
            (memory + word * 8).store(constant(0, I64))
        for begin in loop(part * share, end, ADDS_BETWEEN_CARRIES):
            span = RangeGrid(begin, minimum(begin + ADDS_BETWEEN_CARRIES, end))
            for index, start, stop in span.runs(extents, 1):
                row = _moved_to(at, outer, index)
                add = self._add_tallies if self.resumes else self._add_elements
                add(arguments, row, lanes, start, stop, memory)
            self.tally.carry(memory)

    def _add_tallies(
        self,
        arguments: _Arguments,
        row: Pointers,
        lanes: Loop[Lanes],
        start: Lanes,
        stop: Lanes,
        memory: Pointer,
    ) -> None:
        for position in loop(start, stop):
            other = moved(row, lanes, position)[0]
            for word in loop(0, self.tally.words):
                mine, theirs = memory + word * 8, other + word * arguments.input_word_stride
                mine.store(mine.load(I64) + theirs.load(I64))

    def _add_elements(
        self,
        arguments: _Arguments,
        row: Pointers,
        lanes: Loop[Lanes],
        start: Lanes,
        stop: Lanes,
        memory: Pointer,
    ) -> None:
        """The fast reducer is usually exact on a short stretch, so each is tried with it first."""
        reducer, tally, stretch = self.reducer, self.tally, self.tile * _TILES_IN_A_STRETCH

        def lifted(position: Lanes, width: int) -> Any:
            at = self.along(row, lanes, position)
            inputs = (x.load(at[n], lanes.strides[n], width) for n, x in enumerate(self.inputs))
            return reducer.lift(Elements(tuple(inputs), arguments.reduction.parameters))

        for first in loop(start, stop, stretch):
            last, done = minimum(first + stretch, stop), Variable(first)
            if self.tile > 1:
                whole_tiles = (last - first) & -self.tile
                with when(whole_tiles > 0):
                    total = Accumulator(reducer.identity(), self.tile)
                    for position in loop(first, first + whole_tiles, self.tile):
                        total.state = reducer.merge(total.state, lifted(position, self.tile))
                    state = merge_halves(reducer, total.state, 1, 1)
                    with when(tally.can_add(state)):
                        tally.add(memory, state)
                        done.value = first + whole_tiles
            for position in loop(done.value, last):
                tally.add(memory, lifted(position, 1))

    def _store(self, arguments: _Arguments, at: Pointers, memory: Pointer) -> None:
        reduction = arguments.reduction
        if self.results:
            self.write(self.reducer, reduction, at, reduction.kept[-1], self.tally.state(memory))
            return
        for word in loop(0, self.tally.words):
            (at[-1] + word * arguments.output_word_stride).store((memory + word * 8).load(I64))


def _moved_to(at: Pointers, axes: list[Loop[Lanes]], index: tuple[Lanes, ...]) -> Pointers:
    for axis, position in zip(axes, index, strict=True):
        at = moved(at, axis, position)
    return at
