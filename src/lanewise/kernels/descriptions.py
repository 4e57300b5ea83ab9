"""What an operator computes, as plain data: a `Map`, a `Reduce`, a `Window` or a `Sample`.

A description names the arithmetic and says how elements meet. It holds no strides, and it fits
other extents than those it was made for. So the same one serves a whole array, a Dask chunk and
an exported function. Equal descriptions share their compiled programs.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from numpy.typing import NDArray

from lanewise.formats import Format
from lanewise.kernels.body import Body
from lanewise.kernels.geometry import AdaptiveAxis, Geometry, WindowAxis
from lanewise.kernels.launch import Parameter
from lanewise.kernels.layout import Layout, Operand
from lanewise.kernels.loops import nest_of
from lanewise.kernels.reducer import Reducer
from lanewise.kernels.sampling.sampler import Sampler
from lanewise.kernels.schedules import Schedule
from lanewise.targets import Target
from lanewise.targets.shield import IMPORT_LOCK

Operands = Sequence[Operand]


class Description(ABC):
    in_place: ClassVar[bool] = False
    """Whether an output may be the very memory of an input."""

    @abstractmethod
    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        """The shape rule: the layouts of new results. An `out` may have other strides."""

    @abstractmethod
    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        """The ways to run it on these arrays. Some output is not empty."""

    def refusal(self, *inputs: NDArray[Any]) -> Exception:
        """The error to raise when a kernel has set the `STATUS` on reading these inputs."""
        raise NotImplementedError


@dataclass(frozen=True)
class Map(Description):
    """A body applied at each position of the inputs, which broadcast against each other."""

    body: Body
    results: tuple[Format, ...]
    parameters: tuple[Parameter, ...] = ()
    input_axes: tuple[tuple[int, ...], ...] | None = None
    """For each input, the axes of the result that it runs along, counted from the end.

    None stands for NumPy's rule. An input with more axes than are listed has only one element.
    """
    swapped: bool = False
    """Whether the results have the other byte order."""

    in_place = True

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        aligned = self.aligned(*inputs)
        shape = broadcast_shape(aligned)
        order = aligned[0].broadcast(shape).order
        return tuple(Layout.dense(shape, each, order, self.swapped) for each in self.results)

    def aligned(self, *inputs: Layout) -> Sequence[Layout]:
        """The inputs with their axes where NumPy's rule of broadcasting expects them."""
        if self.input_axes is None:
            return inputs
        pairs = zip(inputs, self.input_axes, strict=True)
        return [layout.placed(axes, rank=-min(axes, default=0)) for layout, axes in pairs]

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        # Schedules are imported on first use, to keep a program's start quick.
        with IMPORT_LOCK:
            from lanewise.kernels.schedules.map import map_schedule

        shape, aligned = outputs[0].layout.shape, self.aligned(*(x.layout for x in inputs))
        pairs = zip(inputs, aligned, strict=True)
        spread = [Operand(x.address, layout.broadcast(shape)) for x, layout in pairs]
        nest = nest_of([*spread, *outputs], lead=-1)
        return map_schedule(target, self.body, nest, len(outputs), self.parameters)


@dataclass(frozen=True)
class Reduce(Description):
    """A reducer applied along some axes of the inputs, which broadcast against each other."""

    reducer: Reducer[Any]
    axes: tuple[int, ...]
    keepdims: bool = False
    parameters: tuple[Parameter, ...] = ()
    elements: int | None = None
    """How many elements a result stands for, if the inputs are unfinished states."""

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        shape = broadcast_shape(inputs)
        order, shown = inputs[0].broadcast(shape).order, self._shown_axes(len(shape))
        reduced = [1 if axis in self.axes else extent for axis, extent in enumerate(shape)]
        whole = [Layout.dense(shape, each, order) for each in self.reducer.elementwise_results]
        results = [Layout.dense(reduced, each, order) for each in self.reducer.results]
        return (*whole, *(layout.transposed(shown) for layout in results))

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        with IMPORT_LOCK:
            from lanewise.kernels.schedules.reduce import ReduceSchedule
            from lanewise.kernels.schedules.reduce.recount import RecountingSchedule
            from lanewise.kernels.schedules.reduce.stage import Stage

        shape, whole = (
            broadcast_shape([x.layout for x in inputs]),
            len(self.reducer.elementwise_results),
        )
        shown = self._shown_axes(len(shape))
        operands = [Operand(address, layout.broadcast(shape)) for address, layout in inputs]
        operands += outputs[:whole]
        operands += [
            Operand(at, layout.placed(shown, len(shape))) for at, layout in outputs[whole:]
        ]
        elements = self.elements or math.prod(shape[axis] for axis in self.axes)
        stage = Stage.of(self.reducer, operands, elements, self.parameters)
        return (ReduceSchedule if self.reducer.tally is None else RecountingSchedule)(target, stage)

    def _shown_axes(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if self.keepdims or axis not in self.axes]


@dataclass(frozen=True)
class Window(Description):
    """A reducer applied to each window that slides along some axes of the first input.

    Any further inputs broadcast against the first, and do not vary along the pooled axes. They
    reach the reducer in `Elements.inputs`, as a slope for each channel reaches an `OnLoad` body.
    """

    reducer: Reducer[Any]
    axes: tuple[int, ...]
    windows: tuple[WindowAxis | AdaptiveAxis, ...]
    """One for each of `axes`."""
    count_padding: bool = False
    """Whether the divisor counts the padding as well as the real cells."""
    parameters: tuple[Parameter, ...] = ()
    input_axes: tuple[tuple[int, ...], ...] | None = None
    """As in a `Map`."""

    def aligned(self, *inputs: Layout) -> list[Layout]:
        """The inputs, each with the rank of the first."""
        shape = inputs[0].shape
        axes = self.input_axes or [range(-len(layout.shape), 0) for layout in inputs]
        aligned = [x.placed(at, len(shape)) for x, at in zip(inputs, axes, strict=True)]
        for extra in aligned[1:]:
            is_constant = all(extra.shape[axis] == 1 for axis in self.axes)
            if not is_constant or broadcast_shape([inputs[0], extra]) != shape:
                raise ValueError(
                    f"an input of shape {extra.shape} must broadcast to {shape}, and have an "
                    f"extent of 1 along the pooled axes {self.axes}"
                )
        return aligned

    def geometry(self, shape: Sequence[Any]) -> list[Geometry[Any]]:
        pairs = zip(self.axes, self.windows, strict=True)
        return [window.geometry(shape[axis]) for axis, window in pairs]

    def result_shape(self, shape: Sequence[Any]) -> list[Any]:
        pooled = dict(zip(self.axes, self.geometry(shape), strict=True))
        return [pooled[n].outputs if n in pooled else extent for n, extent in enumerate(shape)]

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        x, *_ = self.aligned(*inputs)
        shape = self.result_shape(x.shape)
        return tuple(Layout.dense(shape, format, x.order) for format in self.reducer.results)

    def axis_order(self, rank: int) -> list[int]:
        """The order in which the window schedule takes the axes: the pooled ones last."""
        return [*(axis for axis in range(rank) if axis not in self.axes), *self.axes]

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        if self._is_reduction(inputs[0].layout.shape):
            # A reduction may take the cells in any order, so it reads them as they lie in memory.
            reduction = Reduce(self.reducer, self.axes, True, self.parameters)
            return reduction.schedule(target, self._spread(inputs), outputs)
        return self.window_schedule(target, inputs, outputs)

    def window_schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        with IMPORT_LOCK:
            from lanewise.kernels.schedules.window import WindowSchedule

        shape, inputs = inputs[0].layout.shape, self._spread(inputs)
        pooling = self._without_single_cells(shape)
        geometry, order = pooling.geometry(shape), pooling.axis_order(len(shape))
        inputs, outputs = (
            [Operand(at, layout.transposed(order)) for at, layout in operands]
            for operands in (inputs, outputs)
        )
        return WindowSchedule(
            target, self.reducer, inputs, outputs, geometry, self.count_padding, self.parameters
        )

    def _without_single_cells(self, shape: Sequence[int]) -> Window:
        """Stops pooling along axes of one cell, so that a long column is pooled as a row is."""
        kept = [
            (axis, window)
            for axis, window, along in zip(
                self.axes, self.windows, self.geometry(shape), strict=True
            )
            if not along.cells == along.outputs == along.size == 1
        ]
        # A sum in blocks takes its order from the number of pooled axes.
        if not kept or self.reducer.block is not None:
            return self
        axes, windows = zip(*kept, strict=True)
        return replace(self, axes=axes, windows=windows)

    def _is_reduction(self, shape: Sequence[int]) -> bool:
        """Whether one window takes every cell, in any order, with no padding that would count."""
        return self.reducer.order == "any" and all(
            along.outputs == along.dilation == 1
            and along.size - along.before >= along.cells
            and (along.size == along.cells or self.reducer.idempotent)
            for along in self.geometry(shape)
        )

    def _spread(self, inputs: Operands) -> Operands:
        """The inputs, each with the shape of the first."""
        first, *extras = inputs
        _, *aligned = self.aligned(*(x.layout for x in inputs))
        spread = (layout.broadcast(first.layout.shape) for layout in aligned)
        return [first, *map(Operand, (x.address for x in extras), spread)]


@dataclass(frozen=True)
class Sample(Description):
    """One draw for each element of a result whose shape is `samples` and then the inputs'.

    A draw depends only on the inputs at its position, the seed, the stream and its index.
    """

    sampler: Sampler
    samples: tuple[int, ...] = ()
    origin: tuple[int, ...] | None = None
    frame: tuple[int, ...] | None = None
    """The shape of the whole in which indices count, if the result is the block at `origin`."""
    swapped: bool = False

    in_place = True

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        shape, leading = broadcast_shape(inputs), len(self.samples)
        order = [*range(leading), *(leading + axis for axis in inputs[0].broadcast(shape).order)]
        return (Layout.dense(self.samples + shape, self.sampler.result, order, self.swapped),)

    def indexing(self, shape: Sequence[int]) -> tuple[int, list[int]]:
        """The first index of a result of that shape, and the step along each axis."""
        origin, frame = self.origin or [0] * len(shape), self.frame or shape
        steps = [math.prod(frame[axis + 1 :]) for axis in range(len(shape))]
        return sum(start * step for start, step in zip(origin, steps, strict=True)), steps

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        with IMPORT_LOCK:
            from lanewise.kernels.schedules.sample import SampleSchedule

        (out,) = outputs
        return SampleSchedule(target, self.sampler, inputs, out, *self.indexing(out.layout.shape))

    def refusal(self, *inputs: NDArray[Any]) -> Exception:
        return self.sampler.refusal(*inputs)


def broadcast_shape(layouts: Sequence[Layout]) -> tuple[int, ...]:
    """NumPy's rule, without its limits on the rank and the size."""
    rank = max(len(layout.shape) for layout in layouts)
    padded = [(1,) * (rank - len(layout.shape)) + layout.shape for layout in layouts]
    shape = []
    for extents in zip(*padded, strict=True):
        longest, *others = [extent for extent in extents if extent != 1] or [1]
        if any(extent != longest for extent in others):
            shapes = " and ".join(str(layout.shape) for layout in layouts)
            raise ValueError(f"the shapes {shapes} do not broadcast")
        shape.append(longest)
    return tuple(shape)
