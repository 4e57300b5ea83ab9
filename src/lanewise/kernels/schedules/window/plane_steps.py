"""A small plane's windows, worked out in plain Python when a call is planned."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from lanewise.kernels.geometry import Geometry
from lanewise.kernels.launch import next_power_of_two


class Span(NamedTuple):
    """One window along one axis."""

    taps: range
    """The cell of each tap, those in the padding too."""
    real: tuple[int, ...]
    """The cells of the taps that are not padding."""
    counted: int
    """How many taps the divisor counts."""


class PlaneStep(NamedTuple):
    """Some neighbouring rows of results. Rows of the input count from the first that it reads."""

    rows: tuple[Span, ...]
    advance: int
    """Rows of the input from this step's first to the next one's."""
    cells_left: int
    """How far loads may reach from the step's first cell without leaving the plane."""
    results_left: int
    """The same for stores, from its first result."""


class Vector(NamedTuple):
    """Results of a step that lie side by side in memory, and are computed together."""

    places: list[tuple[int, int]]
    """The row and the column of each lane. Spare lanes go on past the end of the last row."""
    used: int
    """How many lanes are not spare."""


@dataclass(frozen=True)
class Plane:
    """Cuts a plane's results into steps, and each step into vectors."""

    down: Geometry[int]
    across: Geometry[int]
    count_padding: bool
    tile: int
    """The most lanes in a vector of results."""
    lanes_per_load: int

    @property
    def rows_per_vector(self) -> int:
        return max(self.tile // self.across.outputs, 1)

    def span(self, along: Geometry[int], window: int) -> Span:
        taps = along.taps(window)
        real = tuple(cell for cell in taps if 0 <= cell < along.cells)
        padded = sum(-along.before <= cell < along.cells + along.after for cell in taps)
        return Span(taps, real, padded if self.count_padding else len(real))

    def steps(self, rows_per_step: int) -> list[tuple[PlaneStep, int]]:
        """The steps from top to bottom, each with how many times in a row it is taken."""
        down, across = self.down, self.across
        spans = [self.span(down, window) for window in range(down.outputs)]
        groups = [spans[first:][:rows_per_step] for first in range(0, down.outputs, rows_per_step)]
        # The first step starts with the plane, even if dilation makes it skip a row.
        tops = [0, *(min(span.real[0] for span in group) for group in groups[1:])]
        steps = []
        for number, (group, top) in enumerate(zip(groups, tops, strict=True)):
            rows = tuple(
                Span(range(0), tuple(row - top for row in span.real), span.counted)
                for span in group
            )
            advance = tops[min(number + 1, len(tops) - 1)] - top
            cells_left = (down.cells - top) * across.cells
            results_left = (down.outputs - number * rows_per_step) * across.outputs
            # Room that a step could not use is left out, so that more steps are equal.
            cells_read = (max(span.real[-1] for span in rows) + 1) * across.cells
            cells_left = min(cells_left, cells_read + self.lanes_per_load)
            results_left = min(results_left, len(rows) * across.outputs + self.tile)
            steps.append(PlaneStep(rows, advance, cells_left, results_left))
        return [(step, len(list(equal))) for step, equal in groupby(steps)]

    def vectors(self, step: PlaneStep) -> list[Vector]:
        """Each holds some whole rows of results, or a part of one."""
        width, vectors = self.across.outputs, []
        for first_row in range(0, len(step.rows), self.rows_per_vector):
            rows = range(first_row, len(step.rows))[: self.rows_per_vector]
            for first_column in range(0, width, self.tile):
                columns = range(first_column, width)[: self.tile]
                places = [(row, column) for row in rows for column in columns]
                spare = next_power_of_two(len(places)) - len(places)
                beyond = [(rows[-1], width + lane) for lane in range(spare)]
                vectors.append(Vector(places + beyond, len(places)))
        return vectors
