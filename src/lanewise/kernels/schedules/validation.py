"""The kernel that looks for an invalid element before anything is written."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from lanewise.formats import Format
from lanewise.kernels.access import Access
from lanewise.kernels.floats import decode
from lanewise.kernels.launch import Launch, N, P, advanced
from lanewise.kernels.layout import STATUS, Operand
from lanewise.kernels.loops import Nest, nest_of
from lanewise.lang import (
    F32,
    I64,
    Lanes,
    Pointer,
    Type,
    Variable,
    all_ones,
    any_lane,
    constant,
    loop,
    signbit,
    when,
)
from lanewise.targets import Target
from lanewise.targets.grid import Grid, count_items


class Strided(NamedTuple, Generic[N, P]):
    start: P
    strides: tuple[N, ...]


def strided_arrays(nest: Nest[Any]) -> tuple[tuple[Access, ...], tuple[Strided[Any, Any], ...]]:
    strides = list(zip(*(loop.strides for loop in nest.loops), strict=True))
    pairs = zip(nest.layouts, strides, strict=True)
    accesses = tuple(Access.of(layout, steps[-1], steps=(0, 1)) for layout, steps in pairs)
    return accesses, tuple(map(Strided, nest.starts, strides))


class CheckArguments(NamedTuple, Generic[N, P]):
    arrays: tuple[Strided[N, P], ...]
    extents: tuple[N, ...]
    status: P


@dataclass(frozen=True)
class CheckKernel:
    """Sets the status unless a test holds at every position of some arrays."""

    test: Callable[..., Lanes]
    """A body that gives a mask."""
    accesses: tuple[Access, ...]
    tile: int

    def trace(self, grid: Grid, arguments: CheckArguments[Lanes, Pointer]) -> None:
        # The flags are as wide as the values, since any other width needs repacking.
        flags = Type("int", 8 * max(self.accesses[0].format.size, 4))
        for index, start, stop in grid.runs(arguments.extents, self.tile):
            rows = [(advanced(at, index, strides), strides[-1]) for at, strides in arguments.arrays]
            tail = stop - (stop - start) % self.tile
            for first, last, width in (start, tail, self.tile), (tail, stop, 1):
                invalid = Variable(constant(0, flags, width))
                for position in loop(first, last, width):
                    stored = (
                        access.load(row + position * access.stride(stride), stride, width)
                        for access, (row, stride) in zip(self.accesses, rows, strict=True)
                    )
                    invalid.value |= all_ones(~self.test(*stored), flags)
                with when(any_lane(signbit(invalid.value)), rare=True):
                    arguments.status.store(constant(1, I64))

    def launch(self, arguments: CheckArguments[int, Any]) -> Launch:
        cost = math.prod(arguments.extents) * self.accesses[0].format.size
        return Launch(self, arguments, count_items(arguments.extents, self.tile), cost)


def bind_check(
    target: Target, test: Callable[..., Lanes], nest: Nest[Any]
) -> tuple[CheckKernel, CheckArguments[Any, Any]]:
    """What a broadcast only repeats is tested once."""
    distinct = nest._replace(loops=[loop for loop in nest.loops if any(loop.strides)])
    nest = distinct.in_memory_order(lead=0).with_a_loop()
    accesses, arrays = strided_arrays(nest)
    vectors = 1 if target.is_device else target.tuning.map.vectors
    widest = max(4, *(layout.format.size for layout in nest.layouts))
    gathers = any(access.step is None for access in accesses)
    tile = 1 if gathers else max(vectors * target.vector_bytes // widest, 1)
    extents = tuple(loop.extent for loop in nest.loops)
    return CheckKernel(test, accesses, tile), CheckArguments(arrays, extents, STATUS)


@dataclass(frozen=True)
class InRange:
    format: Format
    least: float
    greatest: float

    def __call__(self, stored: Lanes) -> Lanes:
        x = (stored if self.format.is_integer else decode(stored, self.format)).to(F32)
        return (x >= self.least) & (x <= self.greatest)


def range_check(target: Target, operand: Operand, least: float, greatest: float) -> Launch:
    """The launch that ends a call unless every element, as a float32, is within the bounds."""
    test = InRange(operand.layout.format, least, greatest)
    kernel, arguments = bind_check(target, test, nest_of([operand], lead=0))
    return kernel.launch(arguments)
