"""An operator as C functions, and how each schedule's kernels take their extents at run time.

Each exporter chooses a config from a typical call, and binds the extents of the real call to it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from lanewise.export.function import DONE, CCall, CFunction, CParameter, check_extents, end_if
from lanewise.export.recipe import ANY_EXTENT, LONG_ROW, Exporter, Recipe
from lanewise.formats import Format, format_of
from lanewise.kernels.descriptions import Description
from lanewise.kernels.floats import FLOAT32
from lanewise.kernels.footprint import Footprint
from lanewise.kernels.geometry import Geometry, WindowAxis
from lanewise.kernels.launch import Launch, Parameter
from lanewise.kernels.layout import Address, Layout, Operand
from lanewise.kernels.loops import Loop, Nest
from lanewise.kernels.pooling.floats import CheckedSum, FloatSum, float_reducers
from lanewise.kernels.quantize.codes import Decoder, Encoder
from lanewise.kernels.quantize.descriptions import Block
from lanewise.kernels.reducer import Reducer
from lanewise.kernels.schedules.block.axes import BlockAxis
from lanewise.kernels.schedules.map.rows import MAX_PERIOD, MapSchedule, bind_map
from lanewise.kernels.schedules.reduce import ReduceConfig, ReduceSchedule, bind_reduce
from lanewise.kernels.schedules.reduce.recount import FLAG, RecountingSchedule
from lanewise.kernels.schedules.sample import SampleSchedule
from lanewise.kernels.schedules.validation import InRange, bind_check
from lanewise.kernels.schedules.window.axes import ResultAxis, bind_window
from lanewise.kernels.schedules.window.kernel import OneWindow
from lanewise.kernels.schedules.window.strategy import WindowConfig
from lanewise.lang import (
    I64,
    MASK,
    U64,
    Lanes,
    Pointer,
    constant,
    dialect,
    maximum,
    otherwise,
    stack_buffer,
    when,
)
from lanewise.ops.declaration import Declaration
from lanewise.runtime.program import schedule_of
from lanewise.schemes import GgufScheme, scheme_of
from lanewise.targets import CpuTarget

# Enough rows for an input that they share to be unrolled.
_MANY_ROWS = 100
# A kernel whose lanes are channels needs a whole tile of them. The last one serves any number.
_TYPICAL_CHANNELS = (256, 8, 3)
# Enough windows for the largest group, and along a row for the widest tile.
_TYPICAL_WINDOWS, _TYPICAL_WINDOWS_IN_ROW = 4, 256
# Up to this many cells, unrolled taps are smaller than the loops over them.
_UNROLLED_CELLS_FOR_SIZE = 9
# A global pooling's kernels are chosen for an input that has this extent along every axis.
_GLOBAL_EXTENT = 16
# A sum of this many 8-bit integers still fits 32 bits.
_MOST_CELLS = 2**24 - 1
# Its rows are longer than any block, and odd in length.
_TYPICAL_MATRIX = (1 << 10, (1 << 40) + 1)


def fixable_options(operator: Declaration) -> list[str]:
    # Python's `dequantize` finds its scheme in its record.
    options = [*operator.options, *["scheme"] * _is_quantizer(operator)]
    return [name for name in options if name not in operator.shape_options]


def operator_exporters(
    operator: Declaration,
    target: CpuTarget,
    format: Format,
    fixed: Mapping[str, Any],
    shape: Sequence[int] | None,
) -> list[Exporter]:
    if _is_quantizer(operator):
        return _quantizer_exporters(operator, target, format, fixed, shape)
    options = {key: value for key, value in fixed.items() if key in fixable_options(operator)}
    for name, option in operator.options.items():
        if option.required and name not in fixed:
            raise ValueError(f"{operator.name} needs --fix {name}=VALUE")
    listed = ", ".join(f"{key}={value!r}" for key, value in options.items())

    def describe(inputs: Sequence[Layout]) -> Description:
        return operator.describe(inputs, **options)

    def recipe_for(shapes: Iterable[Sequence[int]], axes: Sequence[str] = ()) -> Recipe:
        inputs = tuple(Layout.dense(each, format) for each in shapes)
        count = len((description := describe(inputs)).outputs(*inputs))
        gives_indices = count == 2 and description.footprint(*inputs).counts_positions
        names = ["y", "indices"] if gives_indices else [f"y{number}" for number in range(count)]
        return Recipe(
            operator.name,
            f"{operator.name} of {format}" + (f", with {listed}" if listed else ""),
            description,
            inputs,
            operator.inputs,
            ["y"] if count == 1 else names,
            axes,
            _extents(shape, axes) if axes else None,
            [CParameter(*pair) for pair in operator.per_call_formats.items()],
            describe=describe,
        )

    # A pooling takes the shape as Python does. Only then can its windows be adaptive.
    is_pooling = len(operator.inputs) == 1 and "size" in operator.options
    if is_pooling and shape is not None and _has_windows(recipe := recipe_for([shape])):
        return [_ShapedWindowExporter(recipe, target)]
    names = operator.axis_names(options)
    is_global = is_pooling and options.get("size") == "global"
    extent = _GLOBAL_EXTENT if is_global else ANY_EXTENT
    recipe = recipe_for(([extent] * len(axes) for axes in names), names[0])
    if _has_windows(recipe):
        return [(_GlobalWindowExporter if is_global else _WindowExporter)(recipe, target)]
    if exporter := for_any_extents(recipe, target):
        return [exporter]
    if recipe.extents is None:
        raise ValueError(f"{operator.name} needs --shape")
    known = dict(zip(recipe.axes, recipe.extents, strict=True))
    return [Exporter(recipe_for([known[name] for name in axes] for axes in names), target)]


def for_any_extents(recipe: Recipe, target: CpuTarget) -> Exporter | None:
    """The exporter whose kernels take the extents of the recipe's axes, if there is one."""
    plain, rank = Exporter(recipe, target), len(recipe.axes)
    # An axis that does not follow the work has no extent among the function's.
    follow = (
        reach.moves == (number in plain.passed)
        for number, (reaches, layout) in enumerate(zip(plain.reaches, plain.layouts, strict=True))
        for reach, extent in zip(reaches, layout.shape, strict=True)
        if extent > 1
    )
    if len(plain.footprint.shape) != rank or not all(follow):
        return None
    schedule = type(plain.schedule(plain.typical(*[2] * (rank - 1), LONG_ROW)))
    kind = _EXPORTERS.get(schedule) if rank == 1 or schedule is MapSchedule else None
    return kind(recipe, target) if kind else None


def _has_windows(recipe: Recipe) -> bool:
    return any(reach.windows for reach in recipe.description.footprint(*recipe.inputs).inputs[0])


def _extents(shape: Sequence[int] | None, axes: Sequence[str]) -> list[int] | None:
    """The first axis stands for all the leading axes of the shape."""
    if shape is None:
        return None
    padded = [1] * len(axes) + list(shape)
    leading = len(padded) - len(axes) + 1
    return [math.prod(padded[:leading]), *padded[leading:]]


class _MapExporter(Exporter):
    def launch(self, call: CCall) -> None:
        def run_like(*typical: int) -> None:
            schedule = self.schedule(self.typical(*typical))
            kernel, nest = schedule.kernel(schedule.choose()), schedule.nest
            walked = Nest(call.loops, call.addresses, self.layouts)
            walked = walked.only(*(start.array for start in nest.starts))
            call.run(kernel, bind_map(kernel, walked, schedule.parameters))

        rows = [2] * (len(call.loops) - 1)
        if len(rows) != 1 or self.target.optimises_size:
            run_like(*rows, LONG_ROW)
            return
        with when(call.loops[-1].extent <= MAX_PERIOD):
            run_like(_MANY_ROWS, MAX_PERIOD - 1)
        with otherwise():
            run_like(*rows, LONG_ROW)


class _ReduceExporter(Exporter):
    @cached_property
    def remarks(self) -> str:  # type: ignore[override]
        """It has one only if the operator refuses no elements, or does other work for them."""
        assert self.recipe.describe is not None
        empty = self.typical(0)[: len(self.recipe.inputs)]
        try:
            takes_empty = self.recipe.describe(empty) == self.description
        except ValueError:
            takes_empty = False
        return "" if takes_empty else f"A call is refused if {self.recipe.axes[0]} is 0."

    def launch(self, call: CCall) -> None:
        (row,), parameters = call.loops, self.description.parameters
        if self.remarks:
            end_if(row.extent == 0)
        schedule = self.schedule(self.typical(LONG_ROW))
        if not isinstance(schedule, RecountingSchedule):
            _run_reduction(schedule, call, parameters)
            return
        # The one flag, which says whether the sum must be recounted, is kept on the stack.
        pointers = [*call.pointers, stack_buffer(FLAG.size)]
        call = call._replace(pointers=pointers, loops=[Loop(row.extent, (*row.strides, 0))])
        _run_reduction(schedule.fast, call, parameters)
        flags = tuple(each._replace(start=call.addresses[-1]) for each in schedule.recount.flags)
        recount = replace(schedule.recount, flags=flags, reduced=(row.extent,), elements=row.extent)
        call.run(recount.kernel(self.target), recount.arguments())


def _run_reduction(schedule: Any, call: CCall, parameters: Sequence[Parameter] = ()) -> None:
    """Reduces vectors to results that have no axes. `schedule` is that of a long vector."""
    (row,), once = call.loops, Loop(1, (0,) * len(call.pointers))
    arguments = bind_reduce(call.addresses, [once], [row], row.extent, parameters)
    config = ReduceConfig("long_rows", schedule.choose().tile)
    if dialect().optimises_size:
        call.run(schedule.kernel(replace(config, tile=1)), arguments)
        return
    with when(row.extent >= config.tile):
        call.run(schedule.kernel(config), arguments)
    with otherwise():
        call.run(schedule.kernel(replace(config, tile=1)), arguments)


class _SampleExporter(Exporter):
    @property
    def remarks(self) -> str:  # type: ignore[override]
        return (
            "Calls that share seed and stream share their noise. The elements' indices start at "
            f"offset, and must stay below 2^64. {self.description.sampler.on_invalid}"
        )

    def launch(self, call: CCall) -> None:
        (row,), (_, _, offset) = call.loops, call.words
        end_if(offset + (row.extent - 1).view(U64) < offset)
        schedule = self.schedule(self.typical(LONG_ROW))
        for kernel, arguments in schedule.bind(schedule.choose(), schedule.nest.flat(row.extent)):
            call.run(kernel, arguments)


_EXPORTERS: dict[type, type[Exporter]] = {
    MapSchedule: _MapExporter,
    ReduceSchedule: _ReduceExporter,
    RecountingSchedule: _ReduceExporter,
    SampleSchedule: _SampleExporter,
}


class _ShapedWindowExporter(Exporter):
    """A pooling of one shape."""

    def schedule(self, layouts: Sequence[Layout]) -> Any:
        """It has one launch, where the reduction that a global pooling may become has several."""
        operands = [Operand(Address(number), layout) for number, layout in enumerate(layouts)]
        count = len(self.recipe.inputs)
        return self.description.window_schedule(self.target, operands[:count], operands[count:])

    @cached_property
    def launches(self) -> list[Launch]:
        schedule = self.schedule(self.layouts)
        config = self.config(schedule, any_channels=False)
        (launch,) = schedule.launches(config)
        return [replace(launch, kernel=self.kernel(schedule, config))]

    def config(self, schedule: Any, any_channels: bool) -> Any:
        if not self.target.optimises_size:
            return schedule.choose(any_channels)
        cells = math.prod(window.size for window in self.windows.values())
        unrolls_taps = cells <= _UNROLLED_CELLS_FOR_SIZE and not self._has_edges
        return WindowConfig(OneWindow.variant, tile=1, unrolls_taps=unrolls_taps)

    def kernel(self, schedule: Any, config: Any) -> Any:
        kernel = schedule.kernel(config)
        return replace(kernel, has_edges=self._has_edges) if self.target.optimises_size else kernel

    @property
    def _has_edges(self) -> bool:
        """Whether some window may have fewer cells than the others."""
        return any(
            not isinstance(window, WindowAxis) or window.padding != (0, 0) or window.ceil_mode
            for window in self.windows.values()
        )


class _WindowExporter(_ShapedWindowExporter):
    """A pooling whose window is built in, and whose extents come with each call."""

    remarks = "Extents that leave no output, or a window with no real cell, are refused."

    def functions(self) -> list[CFunction]:
        recipe = self.recipe
        if not all(isinstance(window, WindowAxis) for window in self.windows.values()):
            raise ValueError(f"{recipe.summary} has adaptive windows, which cannot be built in")
        about = f"Writes how many windows {recipe.name} has along each of these extents."
        space = [CParameter(recipe.axes[axis]) for axis in self.windows]
        parameters = [CParameter("extents", role="output"), *space]
        shape = CFunction(f"{recipe.name}_shape", about, parameters, self._write_shape)
        return [*super().functions(), shape]

    def geometry(self, cells: Sequence[Lanes]) -> list[Geometry[Any]]:
        check_extents(cells)
        geometry = []
        for window, extent in zip(self.windows.values(), cells, strict=True):
            geometry.append(along := window.geometry(extent))
            end_if(along.outputs < 1)
            for has_empty_window in window.empty_window_tests(along):
                end_if(has_empty_window)
        return geometry

    def launch(self, call: CCall) -> None:
        self.run_first_that_fits(call, map(self._kernel_for, _TYPICAL_CHANNELS))

    def run_first_that_fits(self, call: CCall, kernels: Iterable[Any]) -> None:
        count, loops = len(self.recipe.inputs), [call.loops[axis] for axis in self.order]
        axes = [ResultAxis(n, each[0], each[count:], each[1:count]) for n, each in loops]
        arrays = call.addresses[:count], call.addresses[count:]
        options = self.description.count_padding, self.description.parameters
        arguments = bind_window(*arrays, axes, call.geometry, *options)
        for kernel in kernels:
            if kernel.least_channels == 1:
                call.run(kernel, arguments)
                return
            has_enough = arguments.channels.extent >= kernel.least_channels
            with when(has_enough):
                call.run(kernel, arguments)
            end_if(has_enough, DONE)
        raise RuntimeError("no kernel serves every number of channels")

    def in_memory_order(self, extents: Sequence[int]) -> list[int]:
        return [extents[self.order.index(axis)] for axis in range(len(extents))]

    def _kernel_for(self, channels: int) -> Any:
        windows = self.windows.values()
        counts = [_TYPICAL_WINDOWS] * (len(windows) - 1) + [_TYPICAL_WINDOWS_IN_ROW]
        space = [w.reach + (n - 1) * w.stride for w, n in zip(windows, counts, strict=True)]
        batch = [2] * (len(self.order) - len(windows) - 1)
        schedule = self.schedule(self.typical(*self.in_memory_order([*batch, channels, *space])))
        return self.kernel(schedule, self.config(schedule, any_channels=True))

    def _write_shape(self, extents: Pointer, *cells: Lanes) -> None:
        end_if(extents.address == 0)
        for number, along in enumerate(self.geometry(cells)):
            (extents + number * I64.size).store(along.outputs)


class _GlobalWindowExporter(_WindowExporter):
    """A pooling whose one window has the extents of each call."""

    remarks = f"A window of no cells or of more than {_MOST_CELLS} is refused."

    def geometry(self, cells: Sequence[Any]) -> list[Geometry[Any]]:
        if any(window.padding != (0, 0) for window in self.windows.values()):
            raise ValueError("size='global' with padding needs --shape")
        check_extents(cells)
        size = math.prod(cells[1:], start=cells[0])
        end_if((size == 0) | (size > _MOST_CELLS))
        return [Geometry(extent, constant(1, I64), extent, 1, 1, 0, 0) for extent in cells]

    def launch(self, call: CCall) -> None:
        for condition, reducer in self._reducers([along.cells for along in call.geometry]):
            holds = constant(condition, MASK)
            with when(holds):
                self.run_first_that_fits(call, self._kernels(reducer))
            end_if(holds, DONE)

    def _reducers(self, cells: Sequence[Lanes]) -> Iterable[tuple[Any, Reducer[Any]]]:
        """As `float_reducers` gives them."""
        typical = self.description.reducer
        typical = typical.inner if isinstance(typical, CheckedSum) else typical
        if isinstance(typical, FloatSum):
            # The extents decide how floats are summed, and so decide the bits.
            return float_reducers(typical.format, typical.statistic, cells, typical.result)
        # The others are exact, so the one that has room for the largest window serves them all.
        shape = self.in_memory_order([1] * (len(self.order) - 1) + [_MOST_CELLS])
        assert self.recipe.describe is not None
        largest: Any = self.recipe.describe([Layout.dense(shape, self.layouts[0].format)])
        return [(True, largest.reducer)]

    def _kernels(self, reducer: Reducer[Any]) -> Iterator[Any]:
        """Each loops over the taps, so it takes a window of any size."""
        recipe = replace(self.recipe, description=replace(self.description, reducer=reducer))
        schedule = _ShapedWindowExporter(recipe, self.target).schedule(self.layouts)
        if not self.target.optimises_size:
            best = schedule.choose(any_channels=True)
            yield schedule.kernel(replace(best, unroll=1, unrolls_taps=False))
        yield schedule.kernel(WindowConfig(OneWindow.variant, tile=1))


def _is_quantizer(operator: Declaration) -> bool:
    """Whether it takes or gives a record, whose arrays a scheme lays out."""
    return operator.flattener is not None and "scheme" in _simplest(operator).options


def _simplest(operator: Declaration) -> Declaration:
    """The operator on plain arrays, with none of the optional ones."""
    return next(iter(operator.variants.values()))


def _quantizer_exporters(
    operator: Declaration,
    target: CpuTarget,
    format: Format,
    fixed: Mapping[str, Any],
    shape: Sequence[int] | None,
) -> list[Exporter]:
    """Those of `quantize` or `dequantize`, which take a matrix."""
    name, simplest, axes = operator.name, _simplest(operator), ("rows", "columns")
    if "scheme" not in fixed:
        raise ValueError(f"{name} needs --fix scheme=NAME")
    scheme, matrix = scheme_of(fixed["scheme"]), (ANY_EXTENT, ANY_EXTENT + 1)
    if isinstance(scheme, GgufScheme) or fixed.get("search"):
        raise ValueError(f"{name} cannot be exported with a search or for a GGUF type")
    decodes = "codes" in simplest.inputs
    if decodes and (format := format_of(fixed.get("dtype", format))).kind == "complex":
        raise TypeError(f"{name} gives a real type, not {format}")

    def exporter(
        name: str, summary: str, work: Description, inputs: dict[str, Layout], *outputs: str
    ) -> Exporter:
        arrays = tuple(inputs.values()), list(inputs), outputs
        summary = f"{summary}, for {scheme}"
        return _BlockExporter(
            Recipe(name, summary, work, *arrays, axes, _extents(shape, axes)), target
        )

    # A function with given scales reads every array that the scheme can have.
    parts = {"scales": Layout.dense(scheme.scales_shape(matrix), scheme.scale_format)}
    if scheme.is_integer:
        parts["zero_points"] = Layout.dense(scheme.scales_shape(matrix), scheme.zero_point_format)
    if scheme.has_global_scale:
        parts["global_scale"] = Layout.dense((), FLOAT32)
    given = scheme.scale_format, scheme.is_integer, FLOAT32 if scheme.has_global_scale else None
    if decodes:
        codes = {"codes": Layout.dense(scheme.codes_shape(matrix), scheme.code_format)}
        decoding = Block(Decoder(scheme, format, *given), padded=scheme.bits == 4)
        return [exporter(name, f"{name} to {format}", decoding, codes | parts, "y")]
    x, coding = {"x": Layout.dense(matrix, format)}, Block(Encoder(scheme, format, *given))
    measuring: Any = simplest.describe([x["x"]], scheme=scheme)
    summary = f"{name} of {format}"
    return [
        exporter(name, f"{summary}, with measured scales", measuring, x, "codes", *measuring.parts),
        exporter(f"{name}_given", f"{summary}, with given scales", coding, x | parts, "codes"),
    ]


class _BlockExporter(Exporter):
    @property
    def remarks(self) -> str:  # type: ignore[override]
        return "zero_points may be NULL." * ("zero_points" in self.recipe.input_names)

    @cached_property
    def footprint(self) -> Footprint:
        """Where a first stage measures the global scale, it is that of the second."""
        if (whole := super().footprint).shape:
            return whole
        (x,), (_, coding) = self.recipe.inputs, self.description.stages(*self.recipe.inputs).steps
        footprint: Footprint = coding.description.footprint(x, Layout.dense((), FLOAT32))
        return footprint._replace(inputs=footprint.inputs[:1])

    def body(self, *values: Any) -> None:
        recipe = self.recipe
        if "zero_points" not in recipe.input_names:
            super().body(*values)
            return
        # An integer scheme has no global scale, so the zero points are the last input.
        place, coder = (
            len(recipe.inputs) - 1,
            replace(self.description.coder, has_zero_points=False),
        )
        without = replace(
            recipe,
            description=replace(self.description, coder=coder),
            inputs=recipe.inputs[:place],
            input_names=recipe.input_names[:place],
        )
        with when(values[place].address == 0):
            _BlockExporter(without, self.target).body(*values[:place], *values[place + 1 :])
        with otherwise():
            super().body(*values)

    def launch(self, call: CCall) -> None:
        recipe, layouts = self.recipe, self.typical(*_TYPICAL_MATRIX)
        names = [*recipe.input_names, *recipe.output_names]
        measures, scales = "scales" in recipe.output_names, names.index("scales")
        # The kernel takes the source, the destination, and then the arrays of the blocks.
        walked = [0, len(recipe.inputs), *range(scales, scales + 1 + ("zero_points" in names))]
        axes = []
        for (extent, strides), reach in zip(call.loops, self.reaches[scales], strict=True):
            block = constant(reach.shared_by or 1, I64) if reach.moves else maximum(extent, 1)
            axes.append(BlockAxis(extent, block, tuple(strides[number] for number in walked)))
        if "zero_points" in recipe.input_names and self.description.coder.scheme.bits == 4:
            points = Nest[Any]([], [Address(walked[-1])], [layouts[walked[-1]]])
            is_code = InRange(points.layouts[0].format, *self.description.coder.scheme.code_range)
            call.run(
                *bind_check(self.target, is_code, points.flat(axes[0].blocks * axes[1].blocks))
            )
        if "global_scale" in recipe.output_names:
            x, whole = Layout.dense(_TYPICAL_MATRIX[:1], layouts[0].format), self.description
            reduction = schedule_of(whole.global_pass(rank=1), (x,), (layouts[-1],), self.target)
            row = Loop(axes[0].extent * axes[1].extent, (x.format.size, 0))
            _run_reduction(reduction, CCall([call.pointers[0], call.pointers[-1]], [row]))
        schedule = self.schedule(layouts)
        config = replace(schedule.choose(), variant="one_pass" if measures else "given")
        call.run(schedule.kernel(config), schedule.arguments(config)._replace(axes=tuple(axes)))
