"""The kernel that looks for an invalid element before anything is written."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple

from lanewise.formats import Format
from lanewise.kernels.access import Access
from lanewise.kernels.floats import decode
from lanewise.kernels.launch import Launch, N, P, advanced
from lanewise.kernels.layout import STATUS, Operand
from lanewise.kernels.loops import nest_of
from lanewise.lang import F32, I32, I64, Lanes, Pointer, Variable, any_lane, constant, loop, when
from lanewise.targets import Target
from lanewise.targets.grid import Grid, count_items


class CheckArguments(NamedTuple, Generic[N, P]):
    values: P
    strides: tuple[N, ...]
    extents: tuple[N, ...]
    status: P


@dataclass(frozen=True)
class RangeCheck:
    """Sets the status if any element, as a float32, is NaN or outside the bounds."""

    access: Access
    least: float
    greatest: float
    tile: int

    def trace(self, grid: Grid, arguments: CheckArguments[Lanes, Pointer]) -> None:
        access, stride = self.access, arguments.strides[-1]
        for index, start, stop in grid.runs(arguments.extents, self.tile):
            row = advanced(arguments.values, index, arguments.strides)
            tail = stop - (stop - start) % self.tile
            for first, last, width in (start, tail, self.tile), (tail, stop, 1):
                invalid = Variable(constant(0, I32, width))
                for position in loop(first, last, width):
                    stored = access.load(row + position * access.stride(stride), stride, width)
                    x = _as_float32(stored, access.format)
                    invalid.value |= (~((x >= self.least) & (x <= self.greatest))).to(I32)
                with when(any_lane(invalid.value != 0), rare=True):
                    arguments.status.store(constant(1, I64))


def range_check(target: Target, operand: Operand, least: float, greatest: float) -> Launch:
    """The launch that ends a call unless every element of a non-empty array is within bounds."""
    loops, (start,), (layout,) = nest_of([operand], lead=0).with_a_loop()
    extents, strides = tuple(x.extent for x in loops), tuple(x.strides[0] for x in loops)
    access = Access.of(layout, strides[-1])
    tile = max(target.vector_bytes // F32.size, 1) if access.step else 1
    kernel = RangeCheck(access, least, greatest, tile)
    arguments = CheckArguments(start, strides, extents, STATUS)
    return Launch(kernel, arguments, count_items(extents, tile), layout.size * layout.format.size)


def _as_float32(stored: Lanes, format: Format) -> Lanes:
    return (stored if format.is_integer else decode(stored, format)).to(F32)
