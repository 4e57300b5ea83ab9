"""The scan schedule: each element is merged with the result before it, strictly in turn.

That order decides a float's bits, so the lanes hold different scans, never parts of one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple

from lanewise.kernels.access import Access
from lanewise.kernels.body import Body, apply_body
from lanewise.kernels.launch import Launch, N, P, advanced, power_of_two
from lanewise.kernels.layout import Operand
from lanewise.kernels.loops import nest_of
from lanewise.lang import Lanes, Pointer, Variable, loop, maximum, minimum, otherwise, when
from lanewise.targets import Target
from lanewise.targets.grid import Grid, count_items


class ScanArguments(NamedTuple, Generic[N, P]):
    pointers: tuple[P, ...]
    """The input and the output."""
    strides: tuple[tuple[N, ...], ...]
    extents: tuple[N, ...]
    """Those of the axes that are not scanned."""
    length: N
    steps: tuple[N, ...]
    """The strides along the scanned axis."""
    depth: N
    """How far some lanes go along that axis before their neighbours have their turn."""


def scan_launch(target: Target, body: Body, axis: int, x: Operand, y: Operand) -> Launch:
    others = [number for number in range(len(x.layout.shape)) if number != axis]
    firsts = [Operand(address, layout.transposed(others)) for address, layout in (x, y)]
    loops, starts, layouts = nest_of(firsts, lead=-1).with_a_loop()
    lanes, length = loops[-1], x.layout.shape[axis]
    source, result = (Access.of(*pair) for pair in zip(layouts, lanes.strides, strict=True))
    # Lanes that lie apart still hide the latency of each other's merges.
    width, depth = target.tuning.gathered_tile // 2, length
    if source.step == result.step == 1:
        width = target.tuning.map.vectors * target.vector_bytes // max(x.layout.format.size, 4)
        if lanes.extent * x.layout.format.size >= target.tuning.aligned_bytes:
            depth = 1  # Long rows are read in the order of memory.
        elif lanes.extent > width:
            depth = target.tuning.reduce.rows_per_visit
    if target.is_device:
        width, depth = 1, length
    kernel = ScanKernel(body, source, result, power_of_two(min(width, lanes.extent)))
    strides = tuple(zip(*(each.strides for each in loops), strict=True))
    extents, steps = tuple(each.extent for each in loops), (x.layout.strides, y.layout.strides)
    arguments = ScanArguments(
        tuple(starts), strides, extents, length, tuple(each[axis] for each in steps), depth
    )
    cost = 2 * math.prod(extents) * length * x.layout.format.size
    items = count_items([*extents[:-1], max(lanes.extent // kernel.width, 1)], 1)
    return Launch(kernel, arguments, items, cost)


@dataclass(frozen=True)
class ScanKernel:
    """An item is `width` scans. The last in a row also takes those that are left over."""

    body: Body
    source: Access
    result: Access
    width: int

    def trace(self, grid: Grid, arguments: ScanArguments[Lanes, Pointer]) -> None:
        (*outer, scans), width = arguments.extents, self.width
        for index, start, stop in grid.runs([*outer, scans // width], 1):
            pairs = zip(arguments.pointers, arguments.strides, strict=True)
            row = [advanced(pointer, index, strides) for pointer, strides in pairs]
            items = stop + ((stop == scans // width) & (scans % width != 0)).to(stop.type)
            for first in loop(0, arguments.length, arguments.depth):
                for item in loop(start, items):
                    self._advance(arguments, row, minimum(item * width, scans - width), first)

    def _advance(
        self,
        arguments: ScanArguments[Lanes, Pointer],
        row: list[Pointer],
        scan: Lanes,
        first: Lanes,
    ) -> None:
        """Takes some neighbouring scans from one position up to `depth` further."""
        (x_stride, y_stride), (x_step, y_step) = (x[-1] for x in arguments.strides), arguments.steps
        x, y = row[0] + scan * x_stride, row[1] + scan * y_stride
        state = Variable(self.source.load(x, x_stride, self.width))
        with when(first == 0):
            self.result.store(y, y_stride, state.value)
        with otherwise():
            state.value = self.result.load(y + (first - 1) * y_step, y_stride, self.width)
        for position in loop(maximum(first, 1), minimum(first + arguments.depth, arguments.length)):
            element = self.source.load(x + position * x_step, x_stride, self.width)
            (state.value,) = apply_body(self.body, state.value, element)
            self.result.store(y + position * y_step, y_stride, state.value)
