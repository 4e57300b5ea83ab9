"""A pass on a device: one group of threads holds each tile, with its temporaries in shared memory.

The group runs the tile's kernels in turn, with a barrier after each. A softmax then reads its row
once and writes it once, where separate launches would each send it through the device's memory.

The tile's shape is built into the code, so its loops need no division. Only the arrays' addresses,
the per-call words and the number of tiles are arguments.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, Generic, NamedTuple

from lanewise.kernels.launch import (
    InnerLaunch,
    Kernel,
    Launch,
    N,
    PerCall,
    TileLoop,
    advanced,
    leaves,
    trace,
    with_leaves,
)
from lanewise.kernels.layout import SCRATCH, Address
from lanewise.lang import I64, Lanes, constant, group_buffer, loop, when
from lanewise.targets import Target
from lanewise.targets.grid import GROUP, Grid, ThreadGrid, unravel

# Each kind of tile has its own copy of all the kernels.
_MOST_RUNS = 4
# CUDA takes 4 KiB of arguments and OpenCL 1 KiB, where a pointer also needs an offset.
_MOST_ARGUMENTS = 60


class GroupArguments(NamedTuple, Generic[N]):
    counts: tuple[tuple[N, ...], ...]
    """For each run, how many tiles it has along each axis."""
    given: tuple[Any, ...]
    """The addresses in the device's memory, and the per-call words."""


class _TilesAlike(NamedTuple):
    kernels: tuple[Kernel, ...]
    counts: tuple[int, ...]
    launches: tuple[InnerLaunch[int], ...]


@dataclass(frozen=True)
class TilePerGroup:
    runs: tuple[tuple[tuple[Kernel, InnerLaunch[int]], ...], ...]
    """Among a launch's arguments, a `PerCall` stands for one of the `given` words, and an
    `Address` for a place in shared memory."""
    scratch: int

    def trace(self, grid: Grid, arguments: GroupArguments[Lanes]) -> None:
        assert isinstance(grid, ThreadGrid)
        tile, slot = grid.thread // GROUP, grid.thread % GROUP
        shared = group_buffer("tile", self.scratch)

        def traced(word: Any) -> Any:
            if isinstance(word, PerCall):
                return arguments.given[word.number]
            return shared + word.offset if isinstance(word, Address) else constant(word, I64)

        for launches, counts in zip(self.runs, arguments.counts, strict=True):
            size = math.prod(counts, start=constant(1, I64))
            with when((tile >= 0) & (tile < size)):
                index = unravel(tile, counts) if counts else []
                for kernel, launch in launches:
                    words = zip(leaves(launch.arguments), launch.moves, strict=True)
                    moved = [advanced(traced(word), index, moves) for word, moves in words]
                    for first in loop(0, launch.items, GROUP):
                        turn = replace(grid, thread=first + slot)
                        kernel.trace(turn, with_leaves(launch.arguments, moved))
                    grid.barrier()
            tile -= size


def in_groups(target: Target, tiled: Launch) -> Launch | None:
    """A launch of a `TileLoop` as one for a device, or None if a group cannot hold its tiles."""
    assert isinstance(tiled.kernel, TileLoop)
    pairs = zip(tiled.kernel.kernels, tiled.arguments, strict=True)
    runs = _joined([_TilesAlike(kernels, *run) for kernels, run in pairs])
    whole_scratch, given = tiled.scratch - tiled.kernel.scratch, dict[Any, PerCall]()

    def built_in(word: Any, moves: tuple[int, ...]) -> Any:
        if moves[-1]:
            return SCRATCH + (word.offset - whole_scratch)
        return word if isinstance(word, int) else given.setdefault(word, PerCall(len(given)))

    def inner(launch: InnerLaunch[int]) -> InnerLaunch[int]:
        words = map(built_in, leaves(launch.arguments), launch.moves)
        return launch._replace(arguments=with_leaves(launch.arguments, words))

    bodies = tuple(tuple(zip(run.kernels, map(inner, run.launches), strict=True)) for run in runs)
    kernel = TilePerGroup(bodies, tiled.kernel.scratch)
    arguments = GroupArguments(tuple(run.counts for run in runs), tuple(given))
    launch = Launch(kernel, arguments, tiled.items * GROUP, tiled.cost, whole_scratch)
    if len(runs) > _MOST_RUNS or len(launch.words) > _MOST_ARGUMENTS:
        return None
    # The kernels take shared memory of their own, which only a trace can show.
    buffers = trace(target, kernel, launch.signature).group_buffers
    return launch if sum(buffers.values()) <= target.tuning.planner.group_bytes else None


def _joined(runs: list[_TilesAlike]) -> list[_TilesAlike]:
    """The planner gives an axis's last tile a run of its own, though it is often no different."""
    for axis in range(len(runs[0].counts)):
        for first, second in permutations(runs[:], 2):
            if first in runs and second in runs and _continues(first, second, axis):
                counts = tuple(n + (number == axis) for number, n in enumerate(first.counts))
                runs[runs.index(first)] = first._replace(counts=counts)
                runs.remove(second)
    return runs


def _continues(first: _TilesAlike, second: _TilesAlike, axis: int) -> bool:
    """Whether `second` is what one more tile of `first` along the axis would be."""

    def without_axis(numbers: tuple[int, ...], filler: int) -> tuple[int, ...]:
        return (*numbers[:axis], filler, *numbers[axis + 1 :])

    def following(launch: InnerLaunch[int]) -> InnerLaunch[int]:
        distances = (moves[axis] * first.counts[axis] for moves in launch.moves)
        pairs = zip(leaves(launch.arguments), distances, strict=True)
        words = (word + distance if distance else word for word, distance in pairs)
        moves = tuple(without_axis(each, 0) for each in launch.moves)
        return InnerLaunch(launch.items, with_leaves(launch.arguments, words), moves)

    launches = tuple(map(following, first.launches))
    return second == _TilesAlike(first.kernels, without_axis(first.counts, 1), launches)
