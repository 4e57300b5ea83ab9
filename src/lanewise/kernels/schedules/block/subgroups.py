"""The device kernel in which a subgroup of threads holds one block in its registers.

Neighbouring threads load neighbouring vectors of the block. They merge their states, each works out
the scale, and each converts what it loaded. So the block is read from memory once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

from lanewise.kernels.access import Access, storage_type
from lanewise.kernels.geometry import ceil_divide
from lanewise.kernels.launch import advanced
from lanewise.kernels.reducer import Elements
from lanewise.kernels.schedules.block.axes import DESTINATION, PER_BLOCK, SOURCE
from lanewise.kernels.schedules.block.kernel import Coder, StripArguments, packed
from lanewise.kernels.schedules.reduce.kernel import merge_halves
from lanewise.kernels.schedules.subgroup import Subgroup, SubgroupShape
from lanewise.lang import I64, Lanes, Pointer, constant, minimum, when
from lanewise.lang.memory import load_each
from lanewise.targets.grid import Grid, unravel


@dataclass(frozen=True)
class SubgroupPerBlock:
    coder: Coder
    measurer: Any
    accesses: tuple[Access, ...]
    shared: tuple[Access, ...]
    block: tuple[int, ...]
    order: tuple[int, ...]
    """The axes as the blocks are numbered. Neighbouring subgroups differ along the last."""
    tile: int
    """How many elements are loaded at once. It divides the last axis and a block's share of it."""
    size: int
    """How many threads a subgroup has."""

    def trace(self, grid: Grid, arguments: StripArguments[Lanes, Pointer]) -> None:
        pairs = zip(arguments.axes, self.block, strict=True)
        axes = [axis._replace(block=constant(length, I64)) for axis, length in pairs]
        counts = [axes[number].blocks for number in self.order]
        shape = SubgroupShape(constant(self.size.bit_length() - 1, I64), constant(0, I64))
        subgroup = Subgroup(grid, shape, math.prod(counts[1:], start=counts[0]))
        numbered = dict(zip(self.order, unravel(subgroup.number, counts), strict=True))
        block = [numbered[number] for number in range(len(axes))]

        def place(array: int, index: list[Lanes]) -> Pointer:
            *outer, last = (axis.strides[array] for axis in axes)
            strides = *outer, self.accesses[array].stride(last)
            return advanced(arguments.pointers[array], index, strides)

        tiles = self._tiles(subgroup.rank, block, [axis.extent for axis in axes])
        sources = self._load([place(SOURCE, index) for index in tiles], axes[-1].strides[SOURCE])
        measurer, zero = self.measurer, constant(0, I64)
        state = reduce(measurer.merge, (measurer.lift(Elements((x,))) for x in sources))
        state = subgroup.merge_any_order(measurer, merge_halves(measurer, state, 1, 1))
        shared = tuple(
            x.load(at, zero, 1) for x, at in zip(self.shared, arguments.shared, strict=True)
        )
        per_block = measurer.conclude(state, shared)
        with when(subgroup.stores):
            for array, lanes in enumerate(per_block, PER_BLOCK):
                self.accesses[array].store(place(array, block), zero, lanes)
        factors = self.coder.factors(per_block, shared)
        for (*row, column), source in zip(tiles, sources, strict=True):
            codes = self.coder.convert(source, factors)
            if self.coder.packs:
                column, codes = column >> 1, packed(codes)
            at = place(DESTINATION, [*row, column])
            self.accesses[DESTINATION].store(at, axes[-1].strides[DESTINATION], codes)

    def _tiles(self, rank: Lanes, block: list[Lanes], extents: list[Lanes]) -> list[list[Lanes]]:
        """The index of each tile that a thread takes.

        One that would lie outside the block or the array is moved to the edge. Two threads then
        load the same tile, which changes no scale, and store the same codes.
        """
        steps = [1] * (len(extents) - 1) + [self.tile]
        counts = [length // step for length, step in zip(self.block, steps, strict=True)]
        total, tiles = math.prod(counts), []
        for turn in range(ceil_divide(total, self.size)):
            number = minimum(rank + turn * self.size, total - 1)
            within = unravel(number, [constant(count, I64) for count in counts])
            rows = zip(block, self.block, within, steps, extents, strict=True)
            tiles.append(
                [minimum(n * size + at * step, end - step) for n, size, at, step, end in rows]
            )
        return tiles

    def _load(self, places: list[Pointer], stride: Lanes) -> list[Lanes]:
        source = self.accesses[SOURCE]
        if source.step != 1:
            return [source.load(place, stride, self.tile) for place in places]
        loaded = load_each(places, storage_type(source.format), self.tile)
        return [source.in_byte_order(lanes) for lanes in loaded]
