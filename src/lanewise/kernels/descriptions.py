"""What an operator computes, as plain data: a `Map`, `Reduce`, `Window`, `Sample` or `Scan`.

A description names the arithmetic and says how elements meet. It holds no strides, and it fits
other extents than those it was made for. Its `footprint` says what a part of the work reads and
writes. So the same one serves a whole array, a tile, a Dask chunk and an exported function. Equal
descriptions share their compiled programs.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from lanewise.formats import Format
from lanewise.kernels.body import Body, TableArgument, weight_of
from lanewise.kernels.footprint import Footprint, Reach
from lanewise.kernels.geometry import AdaptiveAxis, Geometry, WindowAxis
from lanewise.kernels.indexing import Box, IndexMap
from lanewise.kernels.launch import Parameter
from lanewise.kernels.layout import STATUS, Layout, Operand
from lanewise.kernels.loops import nest_of
from lanewise.kernels.reducer import Reducer
from lanewise.kernels.schedules import OneWay, Schedule
from lanewise.kernels.wrappers import OnLoad, OnStore, Repositioned
from lanewise.system.shield import IMPORT_LOCK
from lanewise.targets import Target

if TYPE_CHECKING:
    from lanewise.kernels.sampling.sampler import Sampler

Operands = Sequence[Operand]


# Work on a window's load is repeated for each window that holds the cell, and the kernel has a copy
# of it for each cell that it unrolls. Past these many instructions a temporary costs less.
_MOST_REPEATED, _MOST_COPIED = 36, 400
_MOST_UNROLLED_CELLS = 49
# A reduction's kernels have many copies of their load too, which would take seconds to compile.
_MOST_IN_ROWS, _MOST_IN_A_REDUCTION = 30, 80


class Operation(ABC):
    """Anything that makes arrays of arrays, such as a description or a view."""

    @abstractmethod
    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        """The shape rule: the layouts of new results. An `out` may have other strides."""

    @abstractmethod
    def footprint(self, *inputs: Layout) -> Footprint:
        """How the work can be cut into parts, and what each part reads and writes."""


class Description(Operation):
    in_place: ClassVar[bool] = False
    """Whether an output may be the very memory of an input."""
    parameters: tuple[Parameter, ...] = ()
    """The run-time numbers of its body or reducer. A sampler's are not listed here."""

    def part(self, box: Box, *inputs: Layout) -> Description:
        """A box of the work on these inputs. It takes just the parts of them that it reads."""
        return self

    def stages(self, *inputs: Layout) -> Stages | None:
        """The same work as simpler steps, which can be cut where this cannot."""
        return None

    def after(self, work: Map, *inputs: Layout) -> Description | None:
        """One kernel that applies `work` to these inputs as it loads them, if that pays."""
        return None

    def before(self, work: Map) -> Description | None:
        """One kernel that applies `work` to the results as it stores them, if there can be one."""
        return None

    @abstractmethod
    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        """The ways to run it on these arrays. Some output is not empty."""

    def refusal(self, *inputs: NDArray[Any]) -> Exception:
        """The error to raise when a kernel has set the `STATUS` on reading these inputs."""
        raise NotImplementedError


class Use(NamedTuple):
    """One of the numbered arrays that some steps share, as one of those steps sees it."""

    array: int
    view: IndexMap | None = None
    """None stands for the array as it is."""

    def layout(self, whole: Layout) -> Layout:
        return whole if self.view is None else self.view.layout(whole)


@dataclass(frozen=True)
class Step:
    """A description applied to some arrays. Several steps may each write a view of one array."""

    description: Description
    inputs: tuple[Use, ...]
    outputs: tuple[Use, ...]
    names: tuple[str, ...] = ()
    """The operators that have been joined in it."""
    first_word: int = 0
    """Where its own `PerCall` words start among those of all the steps."""


class Stages(NamedTuple):
    """Steps that run in turn. The first arrays are the inputs."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def layouts(self, *inputs: Layout) -> dict[int, Layout]:
        """The layout of every array."""
        layouts = dict(enumerate(inputs))
        for step in self.steps:
            made = step.description.outputs(*(x.layout(layouts[x.array]) for x in step.inputs))
            for (array, view), layout in zip(step.outputs, made, strict=True):
                if view is not None:
                    # An array that is written a channel at a time is ordered as its input is.
                    is_by_channel = sum(x.array == array for x in step.outputs) > 1
                    read = (layouts[x.array] for x in step.inputs if is_by_channel)
                    order = next((x.order for x in read if x.shape == view.base), None)
                    layout = Layout.dense(view.base, layout.format, order)
                layouts.setdefault(array, layout)
        return layouts


class Complaint(NamedTuple):
    """What is raised if an index is outside a table."""

    kind: type[Exception]
    message: str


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
    tables: tuple[Complaint | None, ...] = ()
    """The last inputs are tables, one for each entry. None says that no index is out of range."""

    @property
    def in_place(self) -> bool:  # type: ignore[override]
        return not self.tables

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        aligned = self.aligned(*inputs)
        shape = broadcast_shape(aligned)
        order = aligned[0].broadcast(shape).order
        return tuple(Layout.dense(shape, each, order, self.swapped) for each in self.results)

    def footprint(self, *inputs: Layout) -> Footprint:
        shape = broadcast_shape(self.aligned(*inputs))
        count = len(inputs) - len(self.tables)
        each = Footprint.elementwise(shape, inputs[:count], len(self.results), self.input_axes)
        return each._replace(inputs=each.inputs + Footprint.indivisible(inputs[count:], ()).inputs)

    def refusal(self, *inputs: NDArray[Any]) -> Exception:
        complaints = list(dict.fromkeys(filter(None, self.tables)))
        return complaints[0].kind(", or ".join(each.message for each in complaints))

    def aligned(self, *inputs: Layout) -> Sequence[Layout]:
        """The inputs but the tables, with their axes where NumPy's broadcasting expects them."""
        if self.input_axes is None:
            return inputs[: len(inputs) - len(self.tables)]
        pairs = zip(inputs, self.input_axes, strict=True)
        return [layout.placed(axes, rank=-min(axes, default=0)) for layout, axes in pairs]

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        # Schedules are imported on first use, to keep a program's start quick.
        with IMPORT_LOCK:
            from lanewise.kernels.schedules.map import map_schedule

        shape, aligned = outputs[0].layout.shape, self.aligned(*(x.layout for x in inputs))
        pairs = zip(inputs, aligned, strict=False)
        tables: Any = [
            TableArgument(address, layout.shape, layout.strides, (STATUS,) * bool(complaint))
            for (address, layout), complaint in zip(
                inputs[len(aligned) :], self.tables, strict=True
            )
        ]
        spread = [Operand(x.address, layout.broadcast(shape)) for x, layout in pairs]
        nest = nest_of([*spread, *outputs], lead=-1)
        return map_schedule(target, self.body, nest, len(outputs), (*self.parameters, *tables))


@dataclass(frozen=True)
class _WithReducer(Description):
    """What a `Reduce` and a `Window` share: elementwise work can join either end of a reducer."""

    reducer: Reducer[Any]
    axes: tuple[int, ...]
    parameters: tuple[Parameter, ...] = field(default=(), kw_only=True)

    def after(self, work: Map, *inputs: Layout) -> Description | None:
        if len(work.results) > 1 or work.tables or self.reducer.elementwise_results:
            return None
        if any(layout.format.kind == "complex" for layout in inputs):
            return None
        reducer = OnLoad(self.reducer, work.body, self._places_of(work.parameters))
        return replace(self, reducer=reducer, parameters=self.parameters + work.parameters)

    def before(self, work: Map) -> Description | None:
        if self.reducer.gives_positions or self.reducer.elementwise_results or work.swapped:
            return None
        if work.tables or any(format.kind == "complex" for format in work.results):
            return None
        return self._storing(work)

    def _storing(self, work: Map) -> Description:
        reducer = OnStore(self.reducer, work.body, work.results, self._places_of(work.parameters))
        return replace(self, reducer=reducer, parameters=self.parameters + work.parameters)

    def _places_of(self, added: Sequence[Parameter]) -> tuple[int, ...]:
        return tuple(range(len(self.parameters), len(self.parameters) + len(added)))


@dataclass(frozen=True)
class Reduce(_WithReducer):
    """A reducer applied along some axes of the inputs, which broadcast against each other."""

    keepdims: bool = False
    elements: int | None = None
    """How many elements a result stands for, if the inputs are unfinished states."""

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        shape = broadcast_shape(inputs)
        order, shown = inputs[0].broadcast(shape).order, self._shown_axes(len(shape))
        reduced = [1 if axis in self.axes else extent for axis, extent in enumerate(shape)]
        whole = [Layout.dense(shape, each, order) for each in self.reducer.elementwise_results]
        results = [Layout.dense(reduced, each, order) for each in self.reducer.results]
        return (*whole, *(layout.transposed(shown) for layout in results))

    def footprint(self, *inputs: Layout) -> Footprint:
        shape, reducer = broadcast_shape(inputs), self.reducer
        each = Footprint.elementwise(shape, inputs, len(reducer.elementwise_results))
        units = tuple(None if axis in self.axes else 1 for axis in range(len(shape)))
        shown = self._shown_axes(len(shape))
        result = tuple(Reach(axis, units[axis]) for axis in shown)
        outputs = each.outputs + (result,) * len(reducer.results)
        return Footprint(shape, units, each.inputs, outputs, True, reducer.gives_positions)

    def after(self, work: Map, *inputs: Layout) -> Description | None:
        """Where there are rows to cut into tiles, a temporary stays in the cache."""
        if (both := super().after(work, *inputs)) is None:
            return None
        has_rows = len(self.axes) < len(broadcast_shape(inputs))
        most = _MOST_IN_ROWS if has_rows else _MOST_IN_A_REDUCTION
        return both if weight_of(work.body) <= most else None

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
class Window(_WithReducer):
    """A reducer applied to each window that slides along some axes of the first input.

    Any further inputs broadcast against the first, and do not vary along the pooled axes. They
    reach the reducer in `Elements.inputs`, as a slope for each channel reaches an `OnLoad` body.
    """

    windows: tuple[WindowAxis | AdaptiveAxis, ...]
    """One for each of `axes`."""
    count_padding: bool = False
    """Whether the divisor counts the padding as well as the real cells."""

    def geometry(self, shape: Sequence[Any]) -> list[Geometry[Any]]:
        pairs = zip(self.axes, self.windows, strict=True)
        return [window.geometry(shape[axis]) for axis, window in pairs]

    def result_shape(self, shape: Sequence[Any]) -> list[Any]:
        pooled = dict(zip(self.axes, self.geometry(shape), strict=True))
        return [pooled[n].outputs if n in pooled else extent for n, extent in enumerate(shape)]

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        shape, order = self.result_shape(inputs[0].shape), inputs[0].order
        return tuple(Layout.dense(shape, format, order) for format in self.reducer.results)

    def footprint(self, *inputs: Layout) -> Footprint:
        shape = tuple(self.result_shape(inputs[0].shape))
        each = Footprint.elementwise(shape, inputs, len(self.reducer.results))
        first = list(each.inputs[0])
        for axis, windows in zip(self.axes, self.windows, strict=True):
            first[axis] = Reach(axis, windows=windows)
        read = tuple(first), *each.inputs[1:]
        return each._replace(inputs=read, counts_positions=self.reducer.gives_positions)

    def part(self, box: Box, *inputs: Layout) -> Description:
        """No window is ever split, and a window's result does not depend on where it lies."""
        cells = [inputs[0].shape[axis] for axis in self.axes]
        parts = [
            windows.part(box[axis].start, box[axis].stop, whole)
            for axis, windows, whole in zip(self.axes, self.windows, cells, strict=True)
        ]
        part = replace(self, windows=tuple(each.windows for each in parts))
        spans = [range(each.start, each.stop) for each in parts]
        if not self.reducer.gives_positions or list(map(len, spans)) == cells:
            return part
        body, parameters = Repositioned.of(spans, cells)
        return part._storing(Map(body, self.reducer.results, parameters))

    def after(self, work: Map, *inputs: Layout) -> Description | None:
        if (both := super().after(work, *inputs)) is None:
            return None
        windows = [each for each in self.windows if isinstance(each, WindowAxis)]
        repeats = math.prod(max(each.size / each.stride, 1) for each in windows)
        cells = math.prod(each.size for each in windows)
        copies, weight = cells if cells <= _MOST_UNROLLED_CELLS else 1, weight_of(work.body)
        is_cheap = repeats * weight <= _MOST_REPEATED and copies * weight <= _MOST_COPIED
        shape = broadcast_shape(inputs)
        others = [layout.broadcast(shape) for layout in inputs[1:]]
        varies = any(other.strides[axis] for other in others for axis in self.axes)
        return both if is_cheap and inputs[0].shape == shape and not varies else None

    def axis_order(self, rank: int) -> list[int]:
        """The order in which the window schedule takes the axes: the pooled ones last."""
        return [*(axis for axis in range(rank) if axis not in self.axes), *self.axes]

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        if self._is_reduction(inputs[0].layout.shape):
            # A reduction may take the cells in any order, so it reads them as they lie in memory.
            reduction = Reduce(self.reducer, self.axes, True, parameters=self.parameters)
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
        # A sum of subtotals takes its order from the number of pooled axes.
        if not kept or self.reducer.subtotal is not None:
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
        return [first, *(Operand(at, x.broadcast(first.layout.shape)) for at, x in extras)]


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
    spread: tuple[int, ...] | None = None
    """The shape that the inputs are broadcast to, for a result that is row-major as NumPy's are."""

    in_place = True

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        shape, leading = self.spread or broadcast_shape(inputs), len(self.samples)
        own = range(len(shape)) if self.spread else inputs[0].broadcast(shape).order
        order = [*range(leading), *(leading + axis for axis in own)]
        return (Layout.dense(self.samples + shape, self.sampler.result, order, self.swapped),)

    def footprint(self, *inputs: Layout) -> Footprint:
        each = Footprint.elementwise(self.outputs(*inputs)[0].shape, inputs, outputs=1)
        return each._replace(counts_positions=True)

    def part(self, box: Box, *inputs: Layout) -> Sample:
        pairs = zip(self.origin or [0] * len(box), box, strict=True)
        return replace(
            self,
            samples=tuple(map(len, box[: len(self.samples)])),
            origin=tuple(start + each.start for start, each in pairs),
            frame=self.frame or self.outputs(*inputs)[0].shape,
            spread=self.spread and tuple(map(len, box[len(self.samples) :])),
        )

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


@dataclass(frozen=True)
class Scan(Description):
    """Along one axis, each result is a body of the result before it and the element."""

    body: Body
    axis: int

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        (x,) = inputs
        return (Layout.dense(x.shape, x.format, x.order),)

    def footprint(self, *inputs: Layout) -> Footprint:
        each = Footprint.elementwise(inputs[0].shape, inputs, outputs=1)
        units = (None if axis == self.axis else 1 for axis in range(len(each.shape)))
        return each._replace(units=tuple(units))

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        with IMPORT_LOCK:
            from lanewise.kernels.schedules.scan import scan_launch

        return OneWay([scan_launch(target, self.body, self.axis, *inputs, *outputs)])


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
