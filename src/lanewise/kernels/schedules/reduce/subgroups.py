"""The device kernel in which a subgroup of neighbouring threads makes each result."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Generic, NamedTuple

from lanewise.kernels.launch import N, P
from lanewise.kernels.loops import Loop
from lanewise.kernels.reducer import Accumulator, only_where
from lanewise.kernels.schedules.reduce.kernel import (
    Arguments,
    Pointers,
    ReduceArguments,
    ReduceKernel,
    locate,
    merge_halves,
    places,
)
from lanewise.kernels.schedules.subgroup import Subgroup, SubgroupShape
from lanewise.lang import I64, Lanes, Pointer, constant, loop, minimum, when
from lanewise.targets.grid import Grid, unravel


class SubgroupArguments(NamedTuple, Generic[N, P]):
    reduction: ReduceArguments[N, P]
    subgroup_bits: N
    """A subgroup has 2 to this power threads, and no more than a group has."""


@dataclass(frozen=True)
class Subgroups(ReduceKernel):
    """A subgroup's threads take turns along the last reduced axis, so that their loads coalesce."""

    loads_in_flight: int

    def trace(self, grid: Grid, arguments: SubgroupArguments[Lanes, Pointer]) -> None:
        reduction, reducer = arguments.reduction, self.reducer
        extents = [axis.extent for axis in reduction.kept]
        results = math.prod(extents, start=constant(1, I64))
        subgroup = Subgroup(grid, SubgroupShape(arguments.subgroup_bits, constant(0, I64)), results)
        at, (*outer, lanes) = locate(reduction, unravel(subgroup.number, extents))
        member = _Member(
            self, reduction, Accumulator(reducer.identity(), 1), subgroup.rank, subgroup.size
        )
        for row in places(at, outer):
            member.read_share(row, lanes)
        state = subgroup.merge_any_order(reducer, member.total.state)
        with when(subgroup.stores):
            self.write(reducer, reduction, at, lanes, state)


@dataclass(frozen=True)
class _Member:
    """One thread of a subgroup."""

    kernel: Subgroups
    arguments: Arguments
    total: Accumulator[Any]
    rank: Lanes
    subgroup_size: Lanes

    def read_share(self, row: Pointers, lanes: Loop[Lanes]) -> None:
        kernel, reducer, tile = self.kernel, self.kernel.reducer, self.kernel.tile
        read = partial(kernel.read, arguments=self.arguments, lanes=lanes)
        length = lanes.extent
        if tile > 1:
            # The few elements before the first aligned tile and after the last are read singly.
            size = kernel.inputs[0].format.size
            head = minimum((-row[0].address & (tile * size - 1)) // size, length)
            length = (length - head) & -tile
            for start, stop in (self.rank, head), (head + length + self.rank, lanes.extent):
                for column in loop(start, stop, self.subgroup_size):
                    self._merge(read(reducer, at=kernel.along(row, lanes, column), width=1))
            first, *others = kernel.along(row, lanes, head)
            row = [replace(first, aligned=True), *others]
        turn, loads = self.subgroup_size * tile, kernel.loads_in_flight
        cheaper = reducer.subtotal or reducer
        for start in loop(self.rank * tile, length, turn * loads):
            states = []
            for column in (start + turn * number for number in range(loads)):
                at = kernel.along(row, lanes, minimum(column, length - tile))
                # Two lanes are kept, for the instructions that take a pair.
                state = merge_halves(cheaper, read(cheaper, at=at, width=tile), 1, 2)
                is_new = column < length
                states.append(state if cheaper.idempotent else only_where(is_new, cheaper, state))
            state = merge_halves(cheaper, reduce(cheaper.merge, states), 1, 1)
            self._merge(state if cheaper is reducer else reducer.widen(state, tile * loads))

    def _merge(self, state: Any) -> None:
        self.total.state = self.kernel.reducer.merge(self.total.state, state)
