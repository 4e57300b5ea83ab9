"""The block schedule: which variants are legal for a call, and which to choose."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lanewise.kernels.access import Access
from lanewise.kernels.launch import Launch, next_power_of_two, power_of_two
from lanewise.kernels.layout import Operand
from lanewise.kernels.schedules import Schedule
from lanewise.kernels.schedules.block.axes import DESTINATION, SOURCE, block_axes, even_regions
from lanewise.kernels.schedules.block.kernel import BlockKernel, Coder, StripArguments, Tiling
from lanewise.kernels.schedules.block.subgroups import SubgroupPerBlock
from lanewise.kernels.schedules.reduce import ReduceSchedule
from lanewise.kernels.schedules.reduce.stage import Stage
from lanewise.targets import Target
from lanewise.targets.grid import GROUP, WARP, count_items

BlockVariant = Literal["given", "one_pass", "two_passes", "subgroups"]
"""Where the blocks' numbers come from.

given       they are inputs
one_pass    a strip of blocks is measured, then converted while it is in the cache
two_passes  a reduction measures every block first, so threads can share one large block
subgroups   on a device, some threads hold a block in their registers while they measure it
"""


@dataclass(frozen=True)
class BlockConfig:
    variant: BlockVariant
    tile: int
    """How many elements are converted at once."""
    group: int = 1
    """How many short blocks share one vector of scale arithmetic."""


class BlockSchedule(Schedule[BlockConfig]):
    def __init__(
        self,
        target: Target,
        coder: Coder,
        block: Sequence[int],
        operands: Sequence[Operand],
        shared: Sequence[Operand] = (),
        measurer: Any = None,
        before: Sequence[Launch] = (),
    ) -> None:
        """The operands are the source, the destination, and then the per-block arrays.

        A `measurer`, which is both a `Reducer` and a `Measurer`, writes the per-block arrays.
        The launches `before` prepare any others that are read.
        """
        self._target, self._tuning = target, target.tuning.block
        self._coder, self._measurer = coder, measurer
        self._operands, self._shared, self._before = operands, shared, before
        layouts = [operand.layout for operand in operands]
        packed = SOURCE if coder.unpacks else DESTINATION if coder.packs else None
        self._is_packed = packed is not None
        self._wide = layouts[DESTINATION if coder.unpacks else SOURCE]
        self.axes = block_axes(self._wide, block, layouts, packed)
        pairs = zip(layouts, self.axes[-1].strides, strict=True)
        self._accesses = tuple(Access.of(layout, stride, steps=(0, 1)) for layout, stride in pairs)
        self._shared_accesses = tuple(Access.of(layout, layout.format.size) for _, layout in shared)
        self._rows = math.prod(axis.block for axis in self.axes[:-1]) if measurer else 1
        """How many rows are measured together."""

    def configs(self) -> list[BlockConfig]:
        configs, tile = [self.choose()], self._tile()
        for variant in self._variants():
            for size in dict.fromkeys((tile, max(tile // 4, 1))):
                configs.append(BlockConfig(variant, size, self._group(size)))
            configs.append(BlockConfig(variant, tile))
        return list(dict.fromkeys(configs))

    def choose(self) -> BlockConfig:
        tuning, legal, tile = self._tuning, self._variants(), self._tile()
        config = BlockConfig(legal[0], tile, self._group(tile))
        if config.variant == "subgroups":
            return config
        most = tuning.device_block_bytes if self._target.is_device else tuning.cached_bytes
        if "two_passes" in legal and self._strip(config) * self._block_bytes > most:
            return BlockConfig("two_passes", tile, config.group)
        return config

    def launches(self, config: BlockConfig) -> list[Launch]:
        launches = list(self._before)
        if not self._wide.size:
            return launches
        if config.variant == "two_passes":
            for region in even_regions(self.axes, self._operands):
                elements = math.prod(region[0].layout.shape[1::2])
                stage = Stage.of(self._measurer, region, elements, ())
                reduction = ReduceSchedule(self._target, stage)
                launches += reduction.launches(reduction.choose())
        arguments = self.arguments(config)
        cost = 2 * self._wide.size * max(self._wide.format.size, 2)
        if config.variant == "subgroups":
            held, blocks = self._subgroups(), math.prod(axis.blocks for axis in self.axes)
            assert held is not None
            return [*launches, Launch(held, arguments, blocks * held.size, cost)]
        kernel = self.kernel(config)
        return [*launches, Launch(kernel, arguments, count_items(*kernel.grid(arguments)), cost)]

    def kernel(self, config: BlockConfig) -> BlockKernel:
        target, last, tile = self._target, self.axes[-1], config.tile
        shares_bytes = self._is_packed and last.block % 2 == 1 and last.blocks > 1
        block = last.block if config.group > 1 else 1
        least_grain = 1 + self._is_packed if target.is_device else self._tuning.grain
        tiling = Tiling(
            tile=tile,
            vector=max(target.vector_bytes // self._accesses[SOURCE].format.size, 1),
            grain=max(tile, config.group * block, least_grain),
            block_tile=1 if shares_bytes else min(tile, power_of_two(last.block)),
            group=config.group,
            block=block,
            prefetch=0 if target.is_device else self._tuning.prefetch_bytes,
            is_tall=config.variant == "one_pass" and self._rows > 1,
        )
        measurer = self._measurer if config.variant == "one_pass" else None
        return BlockKernel(self._coder, measurer, self._accesses, self._shared_accesses, tiling)

    def arguments(self, config: BlockConfig) -> StripArguments[Any, Any]:
        return StripArguments(
            tuple(address for address, _ in self._operands),
            tuple(address for address, _ in self._shared),
            tuple(self.axes),
            self._strip(config),
        )

    @property
    def _block_bytes(self) -> int:
        return self._rows * self.axes[-1].block * self._wide.format.size

    def _variants(self) -> list[BlockVariant]:
        if self._measurer is None:
            return ["given"]
        variants: list[BlockVariant] = ["subgroups"] if self._subgroups() else []
        # A reduction has no way to read the numbers that all blocks share.
        return [*variants, "one_pass"] if self._shared else [*variants, "one_pass", "two_passes"]

    def _subgroups(self) -> SubgroupPerBlock | None:
        """None where neighbouring threads that each took a block would read neighbours anyway."""
        target, axes, last = self._target, self.axes, self.axes[-1]
        if not target.is_device or last.block == 1:
            return None
        order = sorted(range(len(axes)), key=lambda number: -abs(axes[number].strides[SOURCE]))
        # With 4-bit codes the last axis stays last, even if the source lies the other way.
        lies_across = order[-1] != len(axes) - 1 and axes[order[-1]].block == 1
        element, vector = self._wide.format.size, target.vector_bytes
        # Each thread works out its block's scale, so in a short block it takes two vectors.
        is_short = self._block_bytes <= self._tuning.device_block_bytes
        widest = 2 * vector if lies_across else (1 + is_short) * vector // element
        tile = math.gcd(last.block, last.extent, widest)
        tiles, loads = self._rows * last.block // tile, target.tuning.reduce.loads_in_flight
        wanted = next_power_of_two(max(min(tiles, WARP), tiles // loads))
        size = 1 if lies_across else min(wanted, GROUP)
        held = -(-tiles // size) * tile * element
        if held > self._tuning.device_held_bytes or (self._is_packed and tile == 1):
            return None
        common = self._coder, self._measurer, self._accesses, self._shared_accesses
        return SubgroupPerBlock(*common, tuple(x.block for x in axes), tuple(order), tile, size)

    def _tile(self) -> int:
        """Some vectors of 32-bit lanes on a CPU. On a device, one load of the wide array."""
        target = self._target
        if target.is_device:
            tile = target.vector_bytes // self._wide.format.size
        else:
            tile = self._tuning.vectors * target.vector_bytes // 4
        if any(access.step is None for access in self._accesses[: DESTINATION + 1]):
            tile = min(tile, 1 if target.is_device else target.tuning.gathered_tile)
        # Large steps leave fewer sizes of tile, and so fewer kernels to compile.
        while tile > self.axes[-1].extent:
            tile //= 4
        return max(tile, 1)

    def _group(self, tile: int) -> int:
        """As many blocks as a vector has 32-bit lanes, or as fill a tile."""
        tuning, last = self._tuning, self.axes[-1]
        is_short = last.block == power_of_two(min(last.block, tuning.short_block))
        if self._target.is_device or tile == 1 or not is_short:
            return 1
        cached = tuning.group_bytes // self._block_bytes
        group = power_of_two(min(self._target.vector_bytes // 4, last.blocks, cached))
        if self._accesses[SOURCE].step is None:
            group = 1
        return max(group, tile // last.block)

    def _strip(self, config: BlockConfig) -> int:
        """How many blocks are measured together: whole groups, which fill whole bytes."""
        tuning, last = self._tuning, self.axes[-1]
        least = max(config.group, 2 if self._is_packed and last.block % 2 else 1)
        if self._target.is_device:
            return least
        row_bytes = max(tuning.strip_bytes // self._rows, tuning.strip_row_bytes)
        blocks = min(row_bytes // (last.block * self._wide.format.size), last.blocks)
        return max(-(-blocks // least), 1) * least
