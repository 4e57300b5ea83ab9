"""The reduction schedule: which variants are legal for a call, and which to choose."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from lanewise.kernels.access import SHUFFLED_STEPS, Access, Alignment
from lanewise.kernels.launch import Launch, Parameter, fitted_tile, power_of_two
from lanewise.kernels.layout import Address
from lanewise.kernels.loops import Loop
from lanewise.kernels.schedules import Schedule
from lanewise.kernels.schedules.reduce.kernel import (
    EVEN,
    Channels,
    Columns,
    ColumnStrips,
    LongRows,
    ReduceArguments,
    ReduceKernel,
    ShortRows,
)
from lanewise.kernels.schedules.reduce.stage import Stage
from lanewise.kernels.schedules.reduce.subgroups import SubgroupArguments, Subgroups
from lanewise.targets import Target
from lanewise.targets.grid import GROUP, count_items

ReduceVariant = Literal[
    "long_rows", "short_rows", "channels", "subgroups", "columns", "column_strips"
]
"""Each is explained by the kernel class of that name."""


@dataclass(frozen=True)
class ReduceConfig:
    variant: ReduceVariant
    tile: int
    """How many elements are loaded at once."""
    parts: int = 1
    """Above 1, the elements are cut into about this many parts, and a second stage joins them."""
    prefetches: bool = False


class ReduceSchedule(Schedule[ReduceConfig]):
    def __init__(self, target: Target, stage: Stage) -> None:
        assert stage.reducer.order == "any", "a reduction merges elements in any order"
        if target.is_device and stage.reducer.fallback is not None:
            # A subgroup cannot branch to a fallback, since all its threads must reach each barrier.
            stage = replace(stage, reducer=stage.reducer.fallback)
        self._target, self._tuning, self._stage = target, target.tuning.reduce, stage
        sizes = [layout.format.size for layout in stage.layouts[: stage.sources]]
        self._element_size = sum(sizes)
        self._vector = max(target.vector_bytes // max(*sizes, stage.reducer.lane_size), 1)
        """How many lanes fill a vector."""
        is_wide = stage.reducer.state_size >= self._tuning.wide_state_bytes
        self._few_rows = self._tuning.rows_per_visit * (2 if is_wide else 1)
        self._loads_together = self._tuning.loads_together // (4 if is_wide else 1)

    def configs(self) -> list[ReduceConfig]:
        configs = [self.choose()]
        for variant in self._variants():
            tile = self._tile(variant)
            wanted = self._parts(variant, tile)
            few = min(3, self._most_parts(variant, tile))
            configs += [ReduceConfig(variant, tile, parts) for parts in (1, few, wanted)]
            if variant in ("long_rows", "columns", "column_strips"):
                configs.append(ReduceConfig(variant, max(tile // 2, 1), wanted))
        if configs[0].variant in ("long_rows", "column_strips"):
            configs += [replace(configs[0], prefetches=on) for on in (False, True)]
        return list(dict.fromkeys(configs))

    def choose(self) -> ReduceConfig:
        legal, stage = self._variants(), self._stage
        preferred: list[ReduceVariant] = ["channels", "column_strips", "columns"]
        size = stage.results * stage.length * self._element_size
        if self._is_row_major():
            preferred = ["short_rows", "long_rows", "subgroups"]
        elif stage.length <= self._few_rows:
            preferred = ["columns"]
        elif size <= self._tuning.cached_bytes and stage.length <= self._tuning.cached_rows:
            preferred = ["channels", "columns"]
        variant = next(each for each in preferred + legal if each in legal)
        tile = self._tile(variant)
        prefetches = variant == "column_strips" and size >= self._tuning.prefetched_column_bytes
        if variant == "long_rows" and self._is_dense(stage.reduced[-1]):
            # Of the reducers, only the sums may not see an element twice.
            is_sum, tuning = not stage.reducer.idempotent, self._tuning
            least = tuning.prefetched_sum_bytes if is_sum else tuning.prefetched_bytes
            prefetches = size >= least
        return ReduceConfig(variant, tile, self._parts(variant, tile), prefetches)

    def launches(self, config: ReduceConfig) -> list[Launch]:
        if config.parts == 1:
            return [self._launch(config, self._stage)]
        # Neighbouring threads of a device should read neighbouring rows.
        interleaved = self._target.is_device and config.variant == "columns"
        adjacent = config.variant in ("long_rows", "subgroups")
        first, second = self._stage.cut(config.parts, interleaved, parts_adjacent=adjacent)
        rest = ReduceSchedule(self._target, second)
        return [self._launch(config, first), *rest.launches(rest.choose())]

    def kernel(self, config: ReduceConfig, stage: Stage | None = None) -> ReduceKernel:
        stage, tuning = stage or self._stage, self._tuning
        variant, tile, reducer = config.variant, config.tile, stage.reducer
        kept, reduced = _at_least_one(stage.kept, stage), _at_least_one(stage.reduced, stage)
        lanes = reduced[-1] if variant in ("long_rows", "short_rows", "subgroups") else kept[-1]
        steps = (0, 1) if self._target.is_device else (0, 1, *SHUFFLED_STEPS)
        sources = [
            Access.of(stage.layouts[number], lanes.strides[number], steps=steps)
            for number in range(stage.sources)
        ]
        # One result at a time is stored in the same way, whatever the stride to the next.
        one_result = variant in ("long_rows", "subgroups")
        results = tuple(
            Access.of(layout, layout.format.size if one_result else stride)
            for layout, stride in [*zip(stage.layouts, kept[-1].strides, strict=True)][
                stage.sources :
            ]
        )
        inputs = stage.sources - len(reducer.elementwise_results)
        common = reducer, tuple(sources[:inputs]), tuple(sources[inputs:]), results, tile
        accesses = *sources, *results
        alignment = Alignment.of(self._target, accesses, tile, self._vector, lanes.extent)
        is_far = stage.results * stage.length * self._element_size > tuning.cached_bytes
        ahead = max(tuning.row_prefetch_bytes, tile * sources[0].format.size)
        ahead *= is_far and alignment != Alignment()
        match variant:
            case "long_rows":
                return LongRows(*common, self._target.tuning.prefetch_distance * config.prefetches)
            case "channels":
                return Channels(*common, lanes.extent, self._tiles_per_step(tile))
            case "short_rows":
                return ShortRows(*common, self._rows_together(tile), -(-lanes.extent // tile))
            case "subgroups":
                return Subgroups(*common, tuning.loads_in_flight)
            case "columns":
                return Columns(*common, alignment, ahead * (stage.length <= self._few_rows))
            case "column_strips":
                size = sum(each.size for each in reducer.packed_formats)
                is_wide = size >= tuning.wide_state_bytes
                strip = (tuning.wide_strip_bytes if is_wide else tuning.strip_bytes) // size
                whole_tiles = max(strip // tile, 1) * tile
                visit = tuning.rows_per_visit if ahead else self._few_rows, config.prefetches
                return ColumnStrips(*common, alignment, ahead, whole_tiles, *visit)

    def _launch(self, config: ReduceConfig, stage: Stage) -> Launch:
        kernel = self.kernel(config, stage)
        kept, reduced = _at_least_one(stage.kept, stage), _at_least_one(stage.reduced, stage)
        if config.variant == "channels" and len(kept) == 1:
            kept = (*_at_least_one((), stage), *kept)
        arguments = bind_reduce(stage.starts, kept, reduced, stage.elements, stage.parameters)
        arguments = arguments._replace(uneven=stage.uneven)
        extents = [loop.extent for loop in kept]
        cost = stage.results * max(stage.length, 1) * self._element_size
        if isinstance(kernel, Subgroups):
            # A subgroup is the largest in which each thread still has a full turn of loads.
            turns = reduced[-1].extent // (kernel.tile * kernel.loads_in_flight)
            subgroup = min(power_of_two(turns), GROUP)
            in_subgroups = SubgroupArguments(arguments, subgroup.bit_length() - 1)
            return Launch(kernel, in_subgroups, stage.results * subgroup, cost, stage.scratch)
        if isinstance(kernel, LongRows | Channels):
            items = stage.results // (kernel.channels if isinstance(kernel, Channels) else 1)
        else:
            items = count_items(
                extents, kernel.rows if isinstance(kernel, ShortRows) else kernel.tile
            )
        return Launch(kernel, arguments, items, cost, stage.scratch)

    def _variants(self) -> list[ReduceVariant]:
        stage = self._stage
        has_rows = bool(stage.reduced) and stage.length > 0
        if self._target.is_device:
            return ["columns", "subgroups"] if has_rows else ["columns"]
        legal: dict[ReduceVariant, bool] = {
            "columns": True,
            "column_strips": has_rows and bool(stage.kept),
            "long_rows": has_rows,
            "short_rows": has_rows and self._has_short_rows(),
            "channels": has_rows and self._has_few_channels(),
        }
        return [variant for variant, is_legal in legal.items() if is_legal]

    def _is_row_major(self) -> bool:
        """Whether the input is read in better order along a reduced axis than along a kept one."""
        kept, reduced = self._stage.kept, self._stage.reduced
        if not reduced or not kept:
            return bool(reduced)
        if reduced[-1].strides[0] < kept[-1].strides[0]:
            return reduced[-1].extent >= min(self._tuning.least_row, kept[-1].extent)
        return not kept[-1].strides[0]

    def _has_short_rows(self) -> bool:
        kept, reduced = self._stage.kept, self._stage.reduced
        if not kept or len(reduced) > 1 or not self._is_dense(reduced[0]):
            return False
        tile = self._tile("short_rows")
        is_covered = reduced[0].extent <= tile * self._tuning.unrolled_loads
        return is_covered and 1 < self._rows_together(tile) <= kept[-1].extent

    def _has_few_channels(self) -> bool:
        """Whether a few results alternate along one unbroken run of every array that is read."""
        stage, tuning = self._stage, self._tuning
        if not stage.kept or not self._is_dense(stage.kept[-1]):
            return False
        channels, pixels = stage.kept[-1], stage.reduced[-1]
        pairs = zip(channels.strides[: stage.sources], pixels.strides, strict=False)
        unbroken = all(pixel_stride == stride * channels.extent for stride, pixel_stride in pairs)
        fits_registers = self._tiles_per_step(self._vector) <= tuning.channel_vectors
        is_few = channels.extent <= self._vector
        return unbroken and is_few and fits_registers and pixels.extent >= tuning.least_part_rows

    def _tiles_per_step(self, tile: int) -> int:
        """The fewest tiles that hold a whole number of pixels."""
        return math.lcm(self._stage.kept[-1].extent, tile) // tile

    def _is_dense(self, loop: Loop[int]) -> bool:
        return loop.strides[0] == self._stage.layouts[0].format.size

    def _rows_together(self, tile: int) -> int:
        loads = -(-self._stage.reduced[-1].extent // tile)
        return power_of_two(min(tile, self._tuning.rows_together, self._loads_together // loads))

    def _tile(self, variant: ReduceVariant) -> int:
        stage, tuning, vector = self._stage, self._tuning, self._vector
        if variant == "channels":
            channels, pixels = stage.kept[-1].extent, stage.reduced[-1].extent
            tile = tuning.vectors * vector if self._tiles_per_step(vector) == 1 else vector
            while tile * self._tiles_per_step(tile) > channels * pixels:
                tile //= 2
            return tile
        is_along = variant in ("long_rows", "short_rows", "subgroups")
        lanes = _at_least_one(stage.reduced if is_along else stage.kept, stage)[-1]
        is_short = is_along and lanes.extent < tuning.short_row_vectors * vector
        if not self._is_dense(lanes):
            is_shuffled = lanes.strides[0] / stage.layouts[0].format.size in SHUFFLED_STEPS
            most = vector if is_shuffled else self._target.tuning.gathered_tile
            tile = 1 if self._target.is_device else min(vector, most)
        elif variant == "subgroups":
            # A thread merges the lanes of a load at once, so their states need not fit a vector.
            tile = self._target.vector_bytes // max(
                x.format.size for x in stage.layouts[: stage.sources]
            )
        elif self._target.is_device or is_short or vector == 1:
            tile = vector
        else:
            # The state should take no more than three times that many registers.
            room = 2 * self._target.vector_bytes // power_of_two(stage.reducer.state_size)
            tile = max(tuning.vectors * min(vector, room), vector)
            if variant == "columns" and stage.length >= tuning.deep_column:
                room = self._target.vector_bytes // power_of_two(stage.reducer.state_size)
                wide = min(tuning.column_vectors * room, 2 * tuning.vectors * vector)
                if lanes.extent >= wide:
                    return fitted_tile(wide, lanes.extent, least=tile)
        # Large steps leave fewer sizes of tile, and so fewer kernels to compile.
        while tile > lanes.extent:
            tile //= 2 if tile <= vector else 4
        return max(tile, 1)

    def _parts(self, variant: ReduceVariant, tile: int) -> int:
        """Enough parts to keep every thread busy and to hear Ctrl-C, and none too small."""
        stage, tuning = self._stage, self._tuning
        result_bytes = stage.length * self._element_size
        if variant == "subgroups":
            # A part is one group's work, and at least two turns of its loads.
            least = 2 * GROUP * tuning.loads_in_flight * self._target.vector_bytes
            parts = min(tuning.device_threads // (GROUP * stage.results), result_bytes // least)
        elif self._target.is_device:
            parts = tuning.device_threads * tile // stage.results
            parts = min(parts, stage.length // tuning.least_part_rows)
        else:
            row = (
                1
                if variant in ("long_rows", "short_rows") or not stage.kept
                else stage.kept[-1].extent
            )
            items_in_row = max(row * self._element_size // tuning.item_row_bytes, 1)
            items, total = stage.results // row * items_in_row, stage.results * result_bytes
            parts = tuning.items // items if items < tuning.items // 4 else 1
            parts = max(parts, total // (items * tuning.most_item_bytes))
            # The wider a column's state, the more rows it takes to pay for storing it.
            stored = 2 * stage.reducer.state_size // self._element_size if row > self._vector else 1
            least_rows = stage.length // (tuning.least_part_rows * max(stored, 1))
            parts = min(parts, total // (items * tuning.least_item_bytes), least_rows)
        return max(min(parts, self._most_parts(variant, tile)), 1)

    def _most_parts(self, variant: ReduceVariant, tile: int) -> int:
        """A part must still have a whole tile in each of its rows."""
        stage = self._stage
        if variant == "short_rows" or not stage.length or (not stage.kept and variant == "columns"):
            return 1
        if variant == "channels":
            return stage.length * stage.kept[-1].extent // (tile * self._tiles_per_step(tile))
        return max(stage.length // (tile if variant == "long_rows" else 1), 1)


def bind_reduce(
    starts: Sequence[Address],
    kept: Sequence[Loop[Any]],
    reduced: Sequence[Loop[Any]],
    elements: Any,
    parameters: Sequence[Parameter],
) -> ReduceArguments[Any, Address]:
    """A kernel's arguments. Extents are ints, or lanes in an exported function."""
    return ReduceArguments(
        tuple(starts), tuple(kept), tuple(reduced), EVEN, elements, tuple(parameters)
    )


def _at_least_one(loops: Sequence[Loop[int]], stage: Stage) -> tuple[Loop[int], ...]:
    """The loops, or one of a single iteration where there are none."""
    return tuple(loops) or (Loop(1, (0,) * len(stage.layouts)),)
