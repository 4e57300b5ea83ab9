"""The C functions of the poolings, whose extents come with each call.

The window is built in, unless it is global: then it has the extents of each call too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from lanewise.export.function import (
    DONE,
    CArray,
    CFunction,
    CParameter,
    check_arrays,
    check_extents,
    end_if,
    run,
)
from lanewise.export.recipe import Recipe
from lanewise.kernels.descriptions import Window
from lanewise.kernels.geometry import Geometry, WindowAxis
from lanewise.kernels.layout import Address, Layout, Operand
from lanewise.kernels.pooling.floats import CheckedSum, FloatSum, float_reducers
from lanewise.kernels.reducer import Reducer
from lanewise.kernels.schedules.window.axes import ResultAxis, bind_window
from lanewise.kernels.schedules.window.kernel import OneWindow
from lanewise.kernels.schedules.window.strategy import WindowConfig
from lanewise.lang import I64, MASK, Lanes, Pointer, constant, when
from lanewise.targets import CpuTarget

# A kernel whose lanes are channels needs a whole tile of them. The last one serves any number.
_TYPICAL_CHANNELS = (256, 8, 3)
# Enough windows for the largest group, and along a row for the widest tile.
_TYPICAL_WINDOWS, _TYPICAL_WINDOWS_IN_ROW = 4, 256
# Up to this many cells, unrolled taps are smaller than the loops over them.
_UNROLLED_CELLS_FOR_SIZE = 9


def window_functions(recipe: Recipe, description: Window) -> list[CFunction]:
    refusals = "Extents that leave no output, or a window with no real cell, are refused."
    return _Pooling(recipe, description).functions(refusals)


def shaped_window_function(
    name: str, about: str, target: CpuTarget, description: Window, x: Layout
) -> CFunction:
    """A pooling of one shape. Only then can its windows be adaptive."""
    outputs, schedule = description.outputs(x), _schedule_of(description, x, target)

    def body(*pointers: Pointer) -> None:
        source, *results = (
            CArray(start, layout.format, [constant(extent, I64) for extent in layout.shape])
            for start, layout in zip(pointers, (x, *outputs), strict=True)
        )
        check_arrays([source], results)
        config = _config(schedule, description, target)
        (launch,) = schedule.launches(config)
        run(_kernel(schedule, description, target, config), launch.arguments, pointers)

    parameters = [CParameter("x", x.format, "input")]
    for output, layout in zip(("y", "indices"), outputs, strict=False):
        parameters.append(CParameter(output, layout.format, "output"))
    x_shape, y_shape = ("".join(f"[{n}]" for n in each.shape) for each in (x, outputs[0]))
    return CFunction(name, f"{about}. x is {x_shape}, and results are {y_shape}.", parameters, body)


def _schedule_of(description: Window, x: Layout, target: CpuTarget) -> Any:
    """It has one launch, where the reduction that a global pooling may become has several."""
    layouts = x, *description.outputs(x)
    source, *results = (Operand(Address(number), each) for number, each in enumerate(layouts))
    return description.window_schedule(target, [source], results)


def _run_first_that_fits(
    kernels: Iterable[Any], channels: Lanes, run: Callable[[Any], None]
) -> None:
    for kernel in kernels:
        if kernel.least_channels == 1:
            run(kernel)
            return
        has_enough = channels >= kernel.least_channels
        with when(has_enough):
            run(kernel)
        end_if(has_enough, DONE)
    raise RuntimeError("no kernel serves every number of channels")


def _config(
    schedule: Any, description: Window, target: CpuTarget, any_channels: bool = False
) -> Any:
    if not target.optimises_size:
        return schedule.choose(any_channels)
    cells = math.prod(window.size for window in description.windows)
    unrolls_taps = cells <= _UNROLLED_CELLS_FOR_SIZE and not _has_edges(description)
    return WindowConfig(OneWindow.variant, tile=1, unrolls_taps=unrolls_taps)


def _kernel(schedule: Any, description: Window, target: CpuTarget, config: Any) -> Any:
    kernel = schedule.kernel(config)
    return replace(kernel, has_edges=_has_edges(description)) if target.optimises_size else kernel


def _has_edges(description: Window) -> bool:
    """Whether some window may have fewer cells than the others."""
    return any(
        not isinstance(window, WindowAxis) or window.padding != (0, 0) or window.ceil_mode
        for window in description.windows
    )


class _Pooling:
    """Traces the functions that take their extents as arguments."""

    def __init__(self, recipe: Recipe, description: Window) -> None:
        self.recipe, self.description = recipe, description
        self.windows = [each for each in description.windows if isinstance(each, WindowAxis)]
        if len(self.windows) < len(description.axes):
            raise ValueError(f"{recipe} has adaptive windows, which cannot be built in")
        self.order = description.axis_order(len(recipe.axes[0]))
        """The axes in the order of the C function's extents: batch, channels, then the space."""

    def functions(self, refusals: str) -> list[CFunction]:
        recipe, rank = self.recipe, len(self.windows)
        name, axes = recipe.operator.name, recipe.axes[0]
        extents = [axes[axis] for axis in self.order]
        about = (
            f"{recipe}. x is {''.join(f'[{axis}]' for axis in axes)}. Results have the same order, "
            f"and the extents that the next function gives. {refusals}"
        )
        outputs = ("y", "indices")[: len(recipe.results)]
        return [
            CFunction(name, about, recipe.parameters(extents, outputs), self.pool),
            CFunction(
                f"{name}_shape",
                f"Writes the spatial extents of the result of {name}, {rank} in all.",
                [CParameter("extents", role="output"), *map(CParameter, extents[-rank:])],
                self.write_shape,
            ),
        ]

    def write_shape(self, extents: Pointer, *space: Lanes) -> None:
        end_if(extents.address == 0)
        for number, along in enumerate(self.checked_geometry(space)):
            (extents + number * I64.size).store(along.outputs)

    def pool(self, *values: Any) -> None:
        recipe, description = self.recipe, self.description
        pointers, extents, per_call = recipe.split(values)
        kept, space = extents[: -len(self.windows)], extents[-len(self.windows) :]
        geometry = self.checked_geometry(space)
        result = [*kept, *(along.outputs for along in geometry)]
        results = [self.in_memory_order(result)] * len(recipe.results)
        inputs, outs = recipe.arrays(pointers, self.in_memory_order(extents), results)
        check_arrays(inputs, outs)
        pairs = zip(recipe.axes, inputs, strict=True)
        strides = [dict(zip(names, array.strides, strict=True)) for names, array in pairs]
        axes = []
        for extent, axis in zip(result, self.order, strict=True):
            x_stride, *extras = (each.get(recipe.axes[0][axis], 0) for each in strides)
            out_strides = tuple(out.strides[axis] for out in outs)
            axes.append(ResultAxis[Any](extent, x_stride, out_strides, tuple(extras)))
        addresses = [Address(number) for number in range(len(pointers))]
        arrays = addresses[: len(inputs)], addresses[len(inputs) :]
        options = description.count_padding, description.parameters
        arguments = bind_window(*arrays, axes, geometry, *options)
        self.run_kernel(lambda kernel: run(kernel, arguments, pointers, per_call), kept[-1], space)

    def run_kernel(
        self, run: Callable[[Any], None], channels: Lanes, space: Sequence[Lanes]
    ) -> None:
        """Traces the choice of a kernel, and calls `run` to trace each that may be chosen."""
        _run_first_that_fits(map(self._kernel_for, _TYPICAL_CHANNELS), channels, run)

    def _kernel_for(self, channels: int) -> Any:
        description, target = self.description, self.recipe.target
        schedule = self.recipe.schedule(*self._typical_shape(channels))
        config = _config(schedule, description, target, any_channels=True)
        return _kernel(schedule, description, target, config)

    def checked_geometry(self, space: Sequence[Lanes]) -> list[Geometry[Any]]:
        check_extents(space)
        geometry = []
        for window, cells in zip(self.windows, space, strict=True):
            geometry.append(along := window.geometry(cells))
            end_if(along.outputs < 1)
            for has_empty_window in window.empty_window_tests(along):
                end_if(has_empty_window)
        return geometry

    def _typical_shape(self, channels: int) -> list[int]:
        windows = self.windows
        counts = [_TYPICAL_WINDOWS] * (len(windows) - 1) + [_TYPICAL_WINDOWS_IN_ROW]
        space = [w.reach + (n - 1) * w.stride for w, n in zip(windows, counts, strict=True)]
        batch = [2] * (len(self.order) - len(windows) - 1)
        return self.in_memory_order([*batch, channels, *space])

    def in_memory_order(self, extents: Sequence[Any]) -> list[Any]:
        return [extents[self.order.index(axis)] for axis in range(len(extents))]


TYPICAL_EXTENT = 16
"""The kernels are chosen for an input that has this extent along every axis."""
# A sum of this many 8-bit integers still fits 32 bits.
_MOST_CELLS = 2**24 - 1


def global_window_functions(recipe: Recipe, description: Window) -> list[CFunction]:
    pooling = _GlobalPooling(recipe, description)
    if any(window.padding != (0, 0) for window in pooling.windows):
        raise ValueError("size='global' with padding needs --shape")
    return pooling.functions(f"A window of no cells or of more than {_MOST_CELLS} is refused.")


class _GlobalPooling(_Pooling):
    def checked_geometry(self, space: Sequence[Lanes]) -> list[Geometry[Any]]:
        check_extents(space)
        cells = math.prod(space[1:], start=space[0])
        end_if((cells == 0) | (cells > _MOST_CELLS))
        sizes: Sequence[Any] = space
        return [Geometry(size, constant(1, I64), size, 1, 1, 0, 0) for size in sizes]

    def run_kernel(
        self, run: Callable[[Any], None], channels: Lanes, space: Sequence[Lanes]
    ) -> None:
        for condition, reducer in self._reducers(space):
            holds = constant(condition, MASK)
            with when(holds):
                _run_first_that_fits(self._kernels(reducer), channels, run)
            end_if(holds, DONE)

    def _reducers(self, space: Sequence[Lanes]) -> Iterable[tuple[Any, Reducer[Any]]]:
        """As `float_reducers` gives them."""
        typical = self.description.reducer
        typical = typical.inner if isinstance(typical, CheckedSum) else typical
        if isinstance(typical, FloatSum):
            # The extents decide how floats are summed, and so decide the bits.
            return float_reducers(typical.format, typical.statistic, space, typical.result)
        # The others are exact, so the one that has room for the largest window serves them all.
        shape = [1] * (len(self.order) - 1) + [_MOST_CELLS]
        largest = self.recipe.describe(*self.in_memory_order(shape))
        assert isinstance(largest, Window)
        return [(True, largest.reducer)]

    def _kernels(self, reducer: Reducer[Any]) -> Iterator[Any]:
        """Each loops over the taps, so it takes a window of any size."""
        target, (x,) = self.recipe.target, self.recipe.inputs([TYPICAL_EXTENT] * len(self.order))
        schedule = _schedule_of(replace(self.description, reducer=reducer), x, target)
        if not target.optimises_size:
            best = schedule.choose(any_channels=True)
            yield schedule.kernel(replace(best, unroll=1, unrolls_taps=False))
        yield schedule.kernel(WindowConfig(OneWindow.variant, tile=1))
