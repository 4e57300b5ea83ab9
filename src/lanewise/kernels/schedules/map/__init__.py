"""The elementwise schedules, which apply one body at every position, and the choice among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lanewise.kernels.body import Body
from lanewise.kernels.launch import (
    Parameter,
)
from lanewise.kernels.loops import Nest
from lanewise.kernels.schedules import Schedule
from lanewise.kernels.schedules.map.rows import MapSchedule, PixelSchedule
from lanewise.kernels.schedules.map.transposing import (
    DeviceTransposingSchedule,
    TransposingSchedule,
    square_side,
)
from lanewise.targets import Target
from lanewise.targets.grid import GROUP

# The lane language has no wider integer to carry an element through a shuffle.
_LARGEST_ELEMENT = 8
# Further transposed inputs are read element by element, so that the stack stays small.
_MOST_BUFFERS = 4
# A longer row fills vectors well enough by itself.
_MOST_CHANNELS = 8


def map_schedule(
    target: Target, body: Body, nest: Nest[int], outputs: int, parameters: Sequence[Parameter]
) -> Schedule[Any]:
    """The plain schedule, unless some input has its adjacent elements along an outer loop."""
    plain = MapSchedule(target, body, nest, outputs, parameters)
    if not target.vector_bytes or len(nest.loops) < 2:
        return plain
    *outer, columns = nest.loops
    if plain.choose().periodic is None and _are_pixels(nest):
        return PixelSchedule(target, body, nest, outputs, parameters)
    sizes = [layout.format.size for layout in nest.layouts[:-outputs]]
    for rows in outer:
        inputs = tuple(
            number
            for number, size in enumerate(sizes)
            if rows.strides[number] == size <= _LARGEST_ELEMENT
            and abs(columns.strides[number]) > size
            and _fills_a_panel(target, rows.extent, columns.extent, size)
        )
        if inputs:
            loops = [*(each for each in outer if each is not rows), rows, columns]
            nest = nest._replace(loops=loops)
            buffered = inputs[:_MOST_BUFFERS]
            kind = DeviceTransposingSchedule if target.is_device else TransposingSchedule
            return kind(target, body, nest, outputs, parameters, buffered, plain)
    return plain


def _fills_a_panel(target: Target, rows: int, columns: int, size: int) -> bool:
    return rows * columns >= GROUP if target.is_device else min(rows, columns) >= square_side(size)


def _are_pixels(nest: Nest[int]) -> bool:
    """Whether many short rows lie close together in every array, as an image's colours do."""
    *_, pixels, channels = nest.loops
    strides = zip(nest.layouts, pixels.strides, channels.strides, strict=True)
    return channels.extent <= _MOST_CHANNELS < pixels.extent and all(
        x.format.parts == 1
        and not step % x.format.size
        and abs(step) <= _MOST_CHANNELS * x.format.size
        for x, *steps in strides
        for step in steps
    )
