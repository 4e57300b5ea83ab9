"""GGUF's block types: the descriptions of `quantize` and `dequantize` for them, and the kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from lanewise.formats import Format
from lanewise.kernels.access import Access
from lanewise.kernels.cast import Cast
from lanewise.kernels.descriptions import Description, Operands
from lanewise.kernels.floats import FLOAT16, FLOAT32
from lanewise.kernels.footprint import Footprint, Reach
from lanewise.kernels.launch import Launch, advanced
from lanewise.kernels.layout import Layout
from lanewise.kernels.quantize.descriptions import checks_of, refusal_of
from lanewise.kernels.quantize.gguf.fitting import Fitter, reciprocal_of
from lanewise.kernels.quantize.gguf.packing import StoredBlock
from lanewise.kernels.quantize.scales import nan_code
from lanewise.kernels.schedules import OneWay, Schedule
from lanewise.kernels.schedules.block.panel import (
    Neighbours,
    Panel,
    PanelArguments,
    Spilled,
    accesses_of,
    lanes_of,
    panel_arguments,
    panel_launch,
)
from lanewise.lang import F32, I32, U8, Lanes, Pointer, all_ones, loop, minimum, stack_buffer, where
from lanewise.schemes import GgufScheme
from lanewise.targets import Target
from lanewise.targets.grid import Grid, count_items

Index = tuple[Lanes, ...]
"""A number for each axis."""


@dataclass(frozen=True)
class ToGguf(Description):
    """The bytes of the first input's blocks. A second input is the importance of each column."""

    scheme: GgufScheme
    search: bool

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        return (Layout.dense(self.scheme.codes_shape(inputs[0].shape), self.scheme.code_format),)

    def footprint(self, *inputs: Layout) -> Footprint:
        blocks = _footprint(self.scheme, inputs[0].shape)
        (values,) = blocks.inputs
        return blocks._replace(inputs=(values, values[-1:])[: len(inputs)])

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        scheme, (x, *importance) = self.scheme, inputs
        arguments = panel_arguments(scheme.block_shape(x.layout.shape), x, importance, outputs)
        *read, codes = accesses_of([*inputs, *outputs], arguments.axes[-1])
        neighbours = Neighbours.of(arguments.axes, max(lanes_of(target) // scheme.sub_blocks, 1))
        kernel = EncodingKernel(scheme, self.search, tuple(read), codes, neighbours, _ahead(target))
        checks = checks_of(target, scheme, dict(zip(["importance"], importance, strict=False)))
        return OneWay([*checks, panel_launch(kernel, arguments, is_search=self.search)])

    def refusal(self, *inputs: NDArray[Any]) -> Exception:
        return refusal_of(self.scheme, {"importance": inputs[1]})


@dataclass(frozen=True)
class FromGguf(Description):
    scheme: GgufScheme
    result: Format
    swapped: bool = False

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        shape = self.scheme.values_shape(inputs[0].shape)
        return (Layout.dense(shape, self.result, swapped=self.swapped),)

    def footprint(self, *inputs: Layout) -> Footprint:
        blocks = _footprint(self.scheme, self.scheme.values_shape(inputs[0].shape))
        return blocks._replace(inputs=blocks.outputs, outputs=blocks.inputs)

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        (y,) = outputs
        arguments = panel_arguments(self.scheme.block_shape(y.layout.shape), y, (), inputs)
        values, codes = accesses_of([y, *inputs], arguments.axes[-1])
        grain = 1 if target.is_device else target.tuning.block.grain // self.scheme.length
        items = count_items([axis.blocks for axis in arguments.axes], grain)
        cost = math.prod(y.layout.shape) * F32.size
        return OneWay(
            [
                Launch(
                    DecodingKernel(self.scheme, values, codes, grain, _ahead(target)),
                    arguments,
                    items,
                    cost,
                )
            ]
        )


def _footprint(scheme: GgufScheme, shape: tuple[int, ...]) -> Footprint:
    """That of making the bytes of values of this shape."""
    values, (width,) = tuple(map(Reach, range(len(shape)))), scheme.codes_shape((scheme.length,))
    codes = (*values[:-1], Reach(len(shape) - 1, scheme.length, width=width))
    return Footprint(shape, scheme.block_shape(shape), (values,), (codes,))


def _ahead(target: Target) -> int:
    """How many bytes ahead the wide array is prefetched."""
    return 0 if target.is_device else target.tuning.prefetch_distance


@dataclass(frozen=True)
class EncodingKernel:
    """The scales are fitted with a sub-block in each lane. Codes are then made a row at a time."""

    scheme: GgufScheme
    search: bool
    inputs: tuple[Access, ...]
    codes: Access
    neighbours: Neighbours
    prefetch: int

    def trace(self, grid: Grid, arguments: PanelArguments[Lanes, Pointer]) -> None:
        scheme, parts = self.scheme, self.scheme.sub_blocks
        *read, written = zip(*(axis.strides for axis in arguments.axes), strict=True)
        pointers = (arguments.values, *arguments.importance)
        for first, count in self.neighbours.panels(grid, arguments.axes):
            inputs = zip(self.inputs, pointers, read, strict=True)
            values, *importance = (self._panel(*each, first, count) for each in inputs)
            fitter = Fitter(scheme, self.search, values, importance[0] if importance else None)
            codes, scales, multiples = self._encoded(fitter)
            for number in loop(0, count):
                start = self._start(arguments.results[0], written, scheme.size, first, number)
                block = StoredBlock(scheme, self.codes, start, written[-1])
                block.write_scales(
                    [each.at(number * parts) for each in scales],
                    [each.at(number * parts, parts) for each in multiples],
                )
                block.write_codes(codes + number * scheme.length)

    def _panel(
        self, access: Access, array: Pointer, strides: Index, first: Index, count: Lanes
    ) -> Panel:
        length, parts = self.scheme.length, self.scheme.sub_blocks
        panel = Panel(self.neighbours.count * parts, length // parts)
        for number in loop(0, self.neighbours.count):
            # Lanes that have no block of their own repeat the last one.
            start = self._start(array, strides, length, first, minimum(number, count - 1))
            panel.copy(number * parts, access, start, strides[-1], length)
            if self.prefetch:
                access.prefetch(start, length, self.prefetch)
        panel.transpose()
        return panel

    def _start(
        self, array: Pointer, strides: Index, entries: int, first: Index, number: Lanes
    ) -> Pointer:
        """Where one of a panel's blocks starts, in an array that has so many entries for each."""
        between = (*strides[:-1], strides[-1] * entries)
        return advanced(array, first, between) + number * between[self.neighbours.axis]

    def _encoded(self, fitter: Fitter) -> tuple[Pointer, list[Spilled], list[Spilled]]:
        """A block that is not valid gets a NaN scale, and zeros in all its other bytes."""
        (fit, is_valid), panel = fitter.fit(), fitter.values
        kinds = 1 if self.scheme.symmetric else 2
        invalid_scales = (nan_code(FLOAT16), 0)[:kinds]
        scales = [
            Spilled(where(is_valid, *x)) for x in zip(fit.scales, invalid_scales, strict=False)
        ]
        multiples = [Spilled(where(is_valid, x, 0).to(I32).to(U8)) for x in fit.multiples[:kinds]]
        reciprocals, origins = Spilled(reciprocal_of(fit.line.step)), Spilled(fit.line.origin)
        kept = Spilled(all_ones(is_valid, I32))
        codes = stack_buffer(panel.width * panel.length)
        for lane in loop(0, panel.width):
            x = panel.row(lane).load(F32, panel.length)
            row = fitter.codes(x, reciprocals.at(lane), origins.at(lane)) & kept.at(lane)
            (codes + lane * panel.length).store(row.to(U8))
        return codes, scales, multiples


@dataclass(frozen=True)
class DecodingKernel:
    scheme: GgufScheme
    values: Access
    codes: Access
    grain: int
    prefetch: int

    def trace(self, grid: Grid, arguments: PanelArguments[Lanes, Pointer]) -> None:
        scheme, format, axes = self.scheme, self.values.format, arguments.axes
        value_strides, code_strides = zip(*(axis.strides for axis in axes), strict=True)
        cast = Cast(FLOAT32, format, "toward_zero" if format.is_integer else "nearest_even")
        value_stride, length = (
            self.values.stride(value_strides[-1]),
            scheme.length // scheme.sub_blocks,
        )
        for index, start, stop in grid.runs([axis.blocks for axis in axes], self.grain):
            values = advanced(arguments.values, index, value_strides)
            codes = advanced(arguments.results[0], index, code_strides)
            for number in loop(start, stop):
                at = codes + number * scheme.size * self.codes.stride(code_strides[-1])
                block = StoredBlock(scheme, self.codes, at, code_strides[-1])
                steps, *origins = block.read_grids()
                for part, first in enumerate(range(0, scheme.length, length)):
                    y = steps[part] * block.read_codes(range(first, first + length))
                    y = y + origins[0][part] if origins else y
                    place = values + (number * scheme.length + first) * value_stride
                    if self.prefetch:
                        self.values.prefetch(place, length, self.prefetch)
                    self.values.store(place, value_strides[-1], cast(y))
