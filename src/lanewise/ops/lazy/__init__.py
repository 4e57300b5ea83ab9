"""Operators on Dask arrays: checked now, and run chunk by chunk with the bits of one whole call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da

from lanewise.kernels.descriptions import Description, Stages
from lanewise.kernels.layout import Layout
from lanewise.ops.declaration import Declaration
from lanewise.ops.lazy.chunks import LazyCall, with_declared_type
from lanewise.ops.lazy.parts import parts_graph, viewed, written
from lanewise.ops.lazy.reduction import reduce_graph
from lanewise.runtime.libraries import library_of, package_of
from lanewise.runtime.libraries.numpy import dtype_of

# Stands in for an extent that Dask does not know. No window is too long for it.
_UNKNOWN_EXTENT = 2**48


def call(
    operator: Declaration,
    inputs: Sequence[Any],
    out: Any,
    options: Mapping[str, Any],
    per_call: Mapping[str, Any],
) -> Any:
    if out is not None:
        raise TypeError("out cannot be given with a Dask array, whose result is lazy; use store()")
    arrays = {name: _as_dask(x, name) for name, x in zip(operator.inputs, inputs, strict=True)}
    layouts = [_layout(array, name) for name, array in arrays.items()]
    for name, array in arrays.items():
        # Only an elementwise function of one array can do without knowing the shape.
        if math.isnan(array.size):
            work = len(arrays) == 1 and operator.describe(layouts, **options).footprint(*layouts)
            if not (work and work.is_elementwise) or work.counts_positions:
                raise ValueError(f"{name} has chunks of unknown size; call compute_chunk_sizes()")
    checked = operator.check(layouts, **options)
    words = checked.words(*per_call.values())
    like = arrays[operator.inputs[operator.lead(inputs)]]._meta
    typed = [with_declared_type(array, name) for name, array in arrays.items()]
    results = _graph(LazyCall(operator.name, words, like), checked.description, typed, layouts)
    return tuple(results) if len(results) > 1 else results[0]


def _graph(
    call: LazyCall, description: Description, inputs: Sequence[Any], layouts: Sequence[Layout]
) -> list[Any]:
    outputs, footprint = description.outputs(*layouts), description.footprint(*layouts)
    if not any(layout.size for layout in outputs):
        return [da.empty(y.shape, dtype=dtype_of(y), chunks=-1) for y in outputs]
    if footprint.merges:
        return reduce_graph(call, description, inputs)
    joins_chunks = any(
        count > 1 and (reach.axis is None or footprint.units[reach.axis] is None)
        for x, reaches in zip(inputs, footprint.inputs, strict=True)
        for count, reach in zip(x.numblocks, reaches, strict=True)
    )
    if (joins_chunks or not footprint.shape) and (stages := description.stages(*layouts)):
        return _stages_graph(call, stages, inputs, layouts)
    return parts_graph(call, description, inputs, layouts)


def _stages_graph(
    call: LazyCall, stages: Stages, inputs: Sequence[Any], given: Sequence[Layout]
) -> list[Any]:
    """Each step is a layer of the graph, so its temporaries are the size of a chunk."""
    arrays, layouts = dict(enumerate(inputs)), stages.layouts(*given)
    for step in stages.steps:
        results = _graph(
            call._replace(words=call.words[step.first_word :]),
            step.description,
            [viewed(arrays[array], view) for array, view in step.inputs],
            [use.layout(layouts[use.array]) for use in step.inputs],
        )
        for (array, view), result in zip(step.outputs, results, strict=True):
            arrays[array] = written(arrays.get(array), view, result)
    return [arrays[number] for number in stages.results]


def _as_dask(array: Any, argument: str) -> Any:
    if isinstance(array, da.Array):
        return array
    if package_of(type(array)) == "dask":  # type: ignore[arg-type]
        raise TypeError(f"{argument} is a Dask {type(array).__name__}, but it must be an array")
    view = library_of(array).view(array, argument)
    if view.device != "cpu":
        raise ValueError(f"{argument} is on {view.device}; make it a Dask array too")
    return da.from_array(view.as_numpy().view(dtype_of(view.layout)))


def _layout(array: Any, argument: str) -> Layout:
    """The layout that the whole array would have."""
    shape = [_UNKNOWN_EXTENT if math.isnan(extent) else extent for extent in array.shape]
    chunk = library_of(array._meta).view(array._meta, argument)
    return Layout.dense(shape, chunk.layout.format)
