"""The buffers that a block of samples passes through on a CPU, and the way to and from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lanewise.kernels.access import Access
from lanewise.kernels.body import Body
from lanewise.kernels.launch import CACHE_LINE
from lanewise.kernels.loops import Nest
from lanewise.kernels.schedules.map import MapArguments, MapKernel, MapSchedule
from lanewise.lang import Lanes, Pointer, stack_buffer
from lanewise.targets import Target
from lanewise.targets.grid import RangeGrid, Run

BLOCK = 1024
# The queue of undecided samples is emptied once it holds this many.
BATCH = 64
# Room on both sides of a buffer for a tile that overhangs it, in elements.
MARGIN = 128


def buffer(size: int) -> Pointer:
    """Room for a block, or a full queue, of elements of `size` bytes."""
    return stack_buffer((BLOCK + BATCH + 3 * MARGIN) * size) + MARGIN * size


def pad(end: Pointer, filler: Lanes) -> None:
    """Gives the spare lanes of a last tile values that are defined, and cheap to work on."""
    end.store(filler)


@dataclass(frozen=True)
class Positions:
    """A grid that is just these positions, whatever its rows are."""

    begin: Lanes
    end: Lanes

    @property
    def size(self) -> Lanes:
        return self.end - self.begin

    def runs(self, extents: Sequence[Lanes], grain: int = 1) -> Iterator[Run]:
        return RangeGrid(self.begin, self.end).runs(extents, 1)


@dataclass(frozen=True)
class Copy:
    """An elementwise kernel between an array and a buffer that holds a span of it."""

    kernel: MapKernel
    side: int
    """Which of the kernel's two arrays is the buffer."""
    dense: bool
    """Whether the array's elements lie side by side, in the order of their positions."""

    @staticmethod
    def of(target: Target, body: Body, nest: Nest[int], buffer: int) -> Copy:
        schedule = MapSchedule(target, body, nest)
        kernel = schedule.kernel(replace(schedule.choose(), variant="tiled"))
        dense = len(nest.loops) == 1 and kernel.accesses[1 - buffer].step == 1
        if dense:
            # One tile serves every length, because each tile would compile the whole sampler anew.
            widest = max(layout.format.size for layout in nest.layouts)
            vectors = target.tuning.map.vectors
            kernel = replace(kernel, tile=max(vectors * target.vector_bytes // widest, 1))
        return Copy(kernel, buffer, dense)

    @property
    def access(self) -> Access:
        return self.kernel.accesses[1 - self.side]

    def one_by_one(self) -> Copy:
        return replace(self, kernel=replace(self.kernel, tile=1))

    def run(
        self, span: Positions, buffer: Pointer, arguments: MapArguments[Lanes, Pointer]
    ) -> None:
        pointers = list(arguments.pointers)
        pointers[self.side] = buffer + span.begin * -self.kernel.accesses[self.side].format.size
        self.kernel.trace(span, arguments._replace(pointers=tuple(pointers)))

    def place(self, position: Lanes, arguments: MapArguments[Lanes, Pointer]) -> Pointer:
        """Where a position is in a dense array."""
        return arguments.pointers[1 - self.side] + position * self.access.format.size

    def prefetch(self, start: Lanes, count: int, arguments: MapArguments[Lanes, Pointer]) -> None:
        if self.dense:
            for byte in range(0, count * self.access.format.size, CACHE_LINE):
                (self.place(start, arguments) + byte).prefetch()
