"""What a strategy knows of a pooling call, what it chooses, and what the schedule asks of it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from lanewise.kernels.geometry import Geometry
from lanewise.kernels.launch import CACHE_LINE, Launch, fitted_tile, power_of_two
from lanewise.kernels.layout import Address, Layout
from lanewise.kernels.reducer import Reducer
from lanewise.kernels.schedules.window.axes import ResultAxis, WindowArguments
from lanewise.targets import Target
from lanewise.targets.tuning import WindowTuning


@dataclass(frozen=True)
class WindowConfig:
    variant: str
    """The name of a strategy."""
    tile: int
    """How many windows are computed side by side in the lanes. It is a power of two."""
    unroll: int = 1
    """How many neighbouring tiles are traced as one piece of code, so that they share loads."""
    unrolls_taps: bool = False
    """Whether the window's size is built in. Otherwise the kernel loops over the taps."""


@dataclass(frozen=True)
class WindowCall:
    target: Target
    reducer: Reducer[Any]
    x: Layout
    extras: Sequence[Layout]
    outs: Sequence[Layout]
    axes: Sequence[ResultAxis[int]]
    """The batch axes, the channels, and then the pooled axes."""
    geometry: Sequence[Geometry[int]]
    count_padding: bool

    @property
    def tuning(self) -> WindowTuning:
        return self.target.tuning.window

    @property
    def element_size(self) -> int:
        return self.x.format.size

    @property
    def channels(self) -> ResultAxis[int]:
        return self.axes[-len(self.geometry) - 1]

    @property
    def row(self) -> ResultAxis[int]:
        """The last pooled axis."""
        return self.axes[-1]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(along.size for along in self.geometry)

    @property
    def cells(self) -> int:
        """How many cells a window has."""
        return math.prod(self.sizes)

    @property
    def cost(self) -> int:
        """As a `Launch` counts it."""
        reads = math.prod(min(along.size, along.cells) for along in self.geometry)
        return self.outs[0].size * (reads + 1) * self.reducer.lane_size

    @property
    def outgrows_the_cache(self) -> bool:
        return self.x.size * self.element_size >= self.tuning.prefetched_bytes

    @property
    def comes_from_memory(self) -> bool:
        return self.x.size * self.element_size >= self.tuning.memory_bytes

    @property
    def is_dilated(self) -> bool:
        return any(along.dilation > 1 for along in self.geometry)

    @property
    def is_adaptive(self) -> bool:
        return any(along.adaptive for along in self.geometry)

    @property
    def unrolls_taps(self) -> bool:
        return not self.is_adaptive and self.cells <= self.tuning.unrolled_cells

    @property
    def has_adjacent_channels(self) -> bool:
        return self.channels.x_stride == self.element_size

    @property
    def has_short_rows(self) -> bool:
        """Whether a row has so few interior windows that lanes are better spent on channels."""
        return self.geometry[-1].interior < min(self.tuning.least_lanes, self.channels.extent)

    @property
    def has_adjacent_taps(self) -> bool:
        """Whether one vector load can bring several cells of a window's row."""
        is_dense = self.row.x_stride == self.element_size and self.geometry[-1].dilation == 1
        return is_dense and self.target.vector_bytes > 0

    @property
    def vector_lanes(self) -> int:
        """How many of the reducer's lanes fill a vector."""
        return self.target.vector_bytes // self.reducer.lane_size

    def channel_tile(self, vectors: int) -> int:
        """The tile of adjacent channels whose state takes so many vectors, or a cache line."""
        channels, size, vector = self.channels.extent, self.element_size, self.target.vector_bytes
        tile = vectors * vector // power_of_two(self.reducer.state_size)
        tile = max(tile, CACHE_LINE // size) if vector else tile
        return fitted_tile(tile, channels, least=vector // size)

    def gathered_tile(self, available: int) -> int:
        """The tile for windows that lie apart, and so are loaded one by one."""
        tuning = self.tuning
        tile = min(self.vector_lanes, tuning.gathered_tile, available)
        if self.has_adjacent_taps and self.sizes[-1] >= tuning.wide_window:
            tile = min(tile, tuning.wide_window_tile)
        return power_of_two(tile)

    def gathered_cells_per_load(self, tile: int) -> int:
        """How many cells of each such window one load should bring."""
        tuning, width = self.tuning, self.sizes[-1]
        if not self.has_adjacent_taps or (tile == 1 and width < tuning.long_window):
            return 1
        wanted = max(tuning.gathered_cells // tile, tuning.least_lanes)
        return power_of_two(min(width, wanted, tuning.gathered_cells // 2))

    def unroll_along(self, along: Geometry[int], most: int) -> int:
        """How many windows along an axis to compute together, up to `most`."""
        if not self.unrolls_taps or self.is_dilated:
            return 1
        return power_of_two(min(most, self.tuning.grouped_cells // self.cells, along.interior))


class Strategy(ABC):
    """One way to pool. Its class methods plan a call."""

    variant: ClassVar[str]
    builds_extents_in: ClassVar[bool] = False
    """Whether a kernel serves only the channels, or the plane, that it was built for."""

    @classmethod
    @abstractmethod
    def applies(cls, call: WindowCall) -> bool:
        """Whether it computes this call correctly."""

    @classmethod
    def suits(cls, call: WindowCall) -> bool:
        """Whether it is expected to beat the strategies that are listed after it."""
        return True

    @classmethod
    @abstractmethod
    def config(cls, call: WindowCall) -> WindowConfig:
        """Its best config."""

    @classmethod
    def configs(cls, call: WindowCall) -> list[WindowConfig]:
        """The configs that tuning tries: the best, a smaller tile, and less unrolling."""
        best = cls.config(call)
        return [
            best,
            replace(best, tile=max(best.tile // 2, 1)),
            replace(best, unroll=1),
            replace(best, unroll=1, unrolls_taps=False),
        ]

    @classmethod
    @abstractmethod
    def launches(
        cls, call: WindowCall, config: WindowConfig, arguments: WindowArguments[int, Address]
    ) -> list[Launch]: ...
