"""The C functions of the operators that take a run of elements, or rows of them.

Each chooses a config from a typical call, and binds the extents of the real call to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lanewise.export.function import CArray, CFunction, check_arrays, end_if, run
from lanewise.export.recipe import Recipe
from lanewise.kernels.descriptions import Map, Reduce, Sample
from lanewise.kernels.launch import Parameter
from lanewise.kernels.layout import Address
from lanewise.kernels.loops import Loop
from lanewise.kernels.schedules.map import MAX_PERIOD, bind_map
from lanewise.kernels.schedules.reduce import ReduceConfig, bind_reduce
from lanewise.kernels.schedules.reduce.recount import FLAG, RecountingSchedule
from lanewise.lang import U64, Lanes, dialect, otherwise, stack_buffer, when

# Long enough for the widest tile, and too short to bypass the caches.
_LONG_ROW = 4100
# Enough rows for an input that they share to be unrolled.
_MANY_ROWS = 100


def map_functions(recipe: Recipe, description: Map) -> list[CFunction]:
    """The inputs have `n` elements, or else some are [rows][channels] and the rest [channels]."""
    has_rows = len(recipe.axes[0]) == 2

    def body(*values: Any) -> None:
        pointers, shape, per_call = recipe.split(values)
        inputs, outputs = recipe.arrays(pointers, shape, [shape] * len(recipe.results))
        check_arrays(inputs, outputs, in_place=True)

        def run_like(*typical: int) -> None:
            schedule = recipe.schedule(*typical)
            kernel, nest = schedule.kernel(schedule.choose()), schedule.nest.flat(shape[-1])
            if has_rows:
                nest = nest._replace(loops=[_row_loop(shape[0], inputs + outputs), *nest.loops])
            run(kernel, bind_map(kernel, nest, description.parameters), pointers, per_call)

        if not has_rows:
            run_like(_LONG_ROW)
            return
        if recipe.target.optimises_size:
            run_like(2, _LONG_ROW)
            return
        with when(shape[-1] <= MAX_PERIOD):
            run_like(_MANY_ROWS, MAX_PERIOD - 1)
        with otherwise():
            run_like(2, _LONG_ROW)

    pairs = zip(recipe.operator.inputs, recipe.axes, strict=True)
    shapes = ", ".join(f"{name} is {''.join(f'[{axis}]' for axis in axes)}" for name, axes in pairs)
    about = f"{recipe}. {shapes}, and results have the first one's shape.{_on_in_place(recipe)}"
    return [CFunction(recipe.operator.name, about, recipe.parameters(recipe.axes[0]), body)]


def reduce_functions(recipe: Recipe, description: Reduce) -> list[CFunction]:
    written = len(description.reducer.elementwise_results)
    try:
        refuses_empty = recipe.describe(0) != description
    except ValueError:
        refuses_empty = True

    def body(*values: Any) -> None:
        pointers, (n,), per_call = recipe.split(values)
        shapes = [[n]] * written + [[]] * (len(recipe.results) - written)
        inputs, outputs = recipe.arrays(pointers, [n], shapes)
        check_arrays(inputs, outputs)
        if refuses_empty:
            end_if(n == 0)
        schedule = recipe.schedule(_LONG_ROW)
        run_it = _run_recounting if isinstance(schedule, RecountingSchedule) else run_reduction
        run_it(schedule, inputs + outputs, description.parameters, per_call)

    about = f"{recipe}. Inputs have n elements, which are reduced to one."
    about += " An n of 0 is refused." if refuses_empty else ""
    return [CFunction(recipe.operator.name, about, recipe.parameters(recipe.axes[0]), body)]


def run_reduction(
    schedule: Any,
    arrays: Sequence[CArray],
    parameters: Sequence[Parameter] = (),
    per_call: Sequence[Lanes] = (),
) -> None:
    """Reduces vectors to results that have no axes. `schedule` is that of a long vector."""
    (n,), pointers = arrays[0].extents, [array.start for array in arrays]
    row = Loop(n, tuple(array.format.size * len(array.extents) for array in arrays))
    starts = [Address(number) for number in range(len(arrays))]
    arguments = bind_reduce(starts, [Loop(1, (0,) * len(arrays))], [row], n, parameters)
    config = ReduceConfig("long_rows", schedule.choose().tile)
    if dialect().optimises_size:
        run(schedule.kernel(replace(config, tile=1)), arguments, pointers, per_call)
        return
    with when(n >= config.tile):
        run(schedule.kernel(config), arguments, pointers, per_call)
    with otherwise():
        run(schedule.kernel(replace(config, tile=1)), arguments, pointers, per_call)


def _run_recounting(
    schedule: Any,
    arrays: Sequence[CArray],
    parameters: Sequence[Parameter] = (),
    per_call: Sequence[Lanes] = (),
) -> None:
    """As `run_reduction`, for a `RecountingSchedule`. The one flag is kept on the stack."""
    (n,), flag = arrays[0].extents, CArray(stack_buffer(FLAG.size), FLAG, [])
    run_reduction(schedule.fast, [*arrays, flag], parameters, per_call)
    flags = tuple(each._replace(start=Address(len(arrays))) for each in schedule.recount.flags)
    recount = replace(schedule.recount, flags=flags, reduced=(n,), elements=n)
    pointers = [array.start for array in (*arrays, flag)]
    run(recount.kernel(schedule.target), recount.arguments(), pointers, per_call)


def sample_functions(recipe: Recipe, description: Sample) -> list[CFunction]:
    def body(*values: Any) -> None:
        pointers, (n,), per_call = recipe.split(values)
        check_arrays(*recipe.arrays(pointers, [n], [[n]]), in_place=True)
        _, _, offset = per_call
        end_if(offset + (n - 1).view(U64) < offset)
        schedule = recipe.schedule(_LONG_ROW)
        for kernel, arguments in schedule.bind(schedule.choose(), schedule.nest.flat(n)):
            run(kernel, arguments, pointers, per_call)

    about = (
        f"{recipe}. Calls that share seed and stream share their noise. Each array has "
        f"{recipe.axes[0][0]} elements, whose indices start at offset and must stay below 2^64."
        f"{_on_in_place(recipe)} {description.sampler.on_invalid}"
    ).rstrip()
    return [CFunction(recipe.operator.name, about, recipe.parameters(recipe.axes[0]), body)]


def _row_loop(rows: Lanes, arrays: list[CArray]) -> Loop[Any]:
    """An array of one axis is the same for every row."""
    return Loop(rows, tuple(x.strides[0] if len(x.extents) == 2 else 0 for x in arrays))


def _on_in_place(recipe: Recipe) -> str:
    is_allowed = [format.size for format in recipe.results] == [recipe.format.size]
    return f" y may be {recipe.operator.inputs[0]}." if is_allowed else ""
