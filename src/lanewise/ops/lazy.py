"""Operators on Dask arrays: checked now, and run chunk by chunk with the bits of one whole call.

Each task does one box of the work. The footprint says which elements the box reads, and the inputs
are cut again into just those, with any halo, so no window or block is ever split. A reduction is a
tree instead, whose branches are the reducer's unfinished states or its tallies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.array.utils import meta_from_array
from dask.base import tokenize
from dask.utils import parse_bytes

from lanewise.formats import format_of
from lanewise.kernels.descriptions import Description, Operands, Reduce, Stages, broadcast_shape
from lanewise.kernels.footprint import Footprint, Reaches, elements_of
from lanewise.kernels.geometry import ceil_divide
from lanewise.kernels.indexing import IndexMap, MappedAxis
from lanewise.kernels.layout import Layout, Operand
from lanewise.kernels.reducer import Reducer
from lanewise.kernels.schedules import OneWay, Schedule
from lanewise.kernels.schedules.reduce.recount import WORD, Recount
from lanewise.kernels.schedules.reduce.stage import Stage
from lanewise.kernels.wrappers import Resumed, Unfinished
from lanewise.ops.declaration import Declaration, FlatCall
from lanewise.runtime.arrays import evaluate
from lanewise.runtime.libraries import library_of, package_of
from lanewise.runtime.libraries.numpy import dtype_of
from lanewise.targets import Target

# Stands in for an extent that Dask does not know. No window is too long for it.
_UNKNOWN_EXTENT = 2**48
# How many unfinished states meet in one task. Each may be as large as a chunk of the input.
_BRANCHES = 4
# Dask takes minutes and gigabytes to build a graph of many more chunks than this.
MOST_NEW_CHUNKS = 100_000

Cuts = list[list[range]]
"""The range of each chunk along each axis of the work."""
Chunks = tuple[tuple[int, ...], ...]


def call(operator: Declaration, flat: FlatCall) -> Any:
    """See `DELEGATES`."""
    inputs, options = list(flat.inputs.values()), flat.options
    if flat.out is not None:
        raise TypeError("out cannot be given with a Dask array, whose result is lazy; use store()")
    arrays = {name: _as_dask(x, name) for name, x in flat.inputs.items()}
    layouts = [_layout(array, name) for name, array in arrays.items()]
    for name, array in arrays.items():
        # Only an elementwise function of one array can do without knowing the shape.
        if math.isnan(array.size):
            work = len(arrays) == 1 and operator.describe(layouts, **options).footprint(*layouts)
            if not (work and work.is_elementwise) or work.counts_positions:
                raise ValueError(f"{name} has chunks of unknown size; call compute_chunk_sizes()")
    checked = operator.check(layouts, **options)
    words = checked.words(*flat.per_call.values())
    like = arrays[operator.inputs[operator.lead(inputs)]]._meta
    typed = [_with_declared_type(array, name) for name, array in arrays.items()]
    results = _graph(_LazyCall(operator.name, words, like), checked.description, typed, layouts)
    return tuple(results) if len(results) > 1 else results[0]


def _graph(
    call: _LazyCall, description: Description, inputs: Sequence[Any], layouts: Sequence[Layout]
) -> list[Any]:
    outputs, footprint = description.outputs(*layouts), description.footprint(*layouts)
    if not any(layout.size for layout in outputs):
        return [da.empty(y.shape, dtype=dtype_of(y), chunks=-1) for y in outputs]
    if footprint.merges:
        return _reduce_graph(call, description, inputs)
    joins_chunks = any(
        count > 1 and (reach.axis is None or footprint.units[reach.axis] is None)
        for x, reaches in zip(inputs, footprint.inputs, strict=True)
        for count, reach in zip(x.numblocks, reaches, strict=True)
    )
    if (joins_chunks or not footprint.shape) and (stages := description.stages(*layouts)):
        return _stages_graph(call, stages, inputs, layouts)
    return _parts_graph(call, description, inputs, layouts)


def _stages_graph(
    call: _LazyCall, stages: Stages, inputs: Sequence[Any], given: Sequence[Layout]
) -> list[Any]:
    """Each step is a layer of the graph, so its temporaries are the size of a chunk."""
    arrays, layouts = dict(enumerate(inputs)), stages.layouts(*given)
    for step in stages.steps:
        results = _graph(
            call._replace(words=call.words[step.first_word :]),
            step.description,
            [_viewed(arrays[array], view) for array, view in step.inputs],
            [use.layout(layouts[use.array]) for use in step.inputs],
        )
        for (array, view), result in zip(step.outputs, results, strict=True):
            arrays[array] = _written(arrays.get(array), view, result)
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


class _LazyCall(NamedTuple):
    """What all the layers of one call share."""

    name: str
    words: tuple[int, ...]
    like: Any
    """An empty array of the chunks' library."""

    def map_blocks(
        self,
        function: Callable[..., Any],
        arrays: Sequence[Any],
        results: Sequence[tuple[Any, Chunks]],
        **keywords: Any,
    ) -> list[Any]:
        """One array for each dtype and chunks of `results`. `function` gives a tuple if several."""

        def mapped(function: Any, arrays: Any, dtype: Any, chunks: Chunks, **keywords: Any) -> Any:
            # Given the type of the result, Dask makes no trial call to find it.
            meta = meta_from_array(self.like, len(chunks), dtype)
            name = f"{self.name}-{tokenize(function, arrays, chunks, keywords)}"
            return da.map_blocks(
                function, *arrays, name=name, dtype=dtype, meta=meta, chunks=chunks, **keywords
            )

        blocks = mapped(function, arrays, *results[0], **keywords)
        if len(results) == 1:
            return [blocks]
        return [mapped(itemgetter(n), [blocks], *result) for n, result in enumerate(results)]


def _with_declared_type(x: Any, argument: str) -> Any:
    """Dask lets a chunk differ from its array's dtype, but a kernel would then misread its bits."""
    function = partial(_as_declared, x.dtype, argument)
    return x.map_blocks(function, name=f"typed-{tokenize(x, argument)}", meta=x._meta)


def _as_declared(dtype: Any, argument: str, chunk: Any) -> Any:
    chunk = chunk if hasattr(chunk, "dtype") else np.asarray(chunk)
    if np.can_cast(chunk.dtype, dtype, "equiv"):
        return chunk
    with np.errstate(invalid="ignore", over="ignore"):
        converted = chunk.astype(dtype)
        is_exact = (converted == chunk).all() and (converted.astype(chunk.dtype) == chunk).all()
    # Some of Dask's own functions, such as `percentile`, give wider floats than they declare.
    are_floats = format_of(dtype).kind == format_of(chunk.dtype).kind == "float"
    if is_exact or (are_floats and (np.isfinite(converted) == np.isfinite(chunk)).all()):
        return converted
    raise TypeError(
        f"{argument} is a Dask array of {dtype}, but one of its chunks holds {chunk.dtype} values "
        "that do not fit it; declare the true type, as in map_blocks(np.asarray, dtype=...)"
    )


def _run_chunk(description: Description, words: tuple[int, ...], *chunks: Any) -> Any:
    return evaluate(description, chunks, words)


def _rechunked(x: Any, chunks: Any) -> Any:
    # The shuffle that `distributed` may otherwise choose goes through the workers' disks.
    return x.rechunk(chunks, method="tasks")


def _parts_graph(
    call: _LazyCall, description: Description, inputs: Sequence[Any], layouts: Sequence[Layout]
) -> list[Any]:
    outputs, footprint = description.outputs(*layouts), description.footprint(*layouts)
    if math.isnan(inputs[0].size):
        results = [(dtype_of(y), inputs[0].chunks) for y in outputs]
        return call.map_blocks(partial(_run_chunk, description, call.words), inputs, results)
    cuts = _cuts(footprint, inputs, max(outputs, key=lambda y: y.size))
    # Dask pairs chunks by position, so each array gets the axes of the work. An array that every
    # task takes whole is a keyword argument instead, which Dask joins into one chunk.
    moving, whole = [], {}
    for number, (x, reaches) in enumerate(zip(inputs, footprint.inputs, strict=True)):
        if any(reach.axis is None for reach in reaches):
            whole[f"input{number}"] = _rechunked(x, -1)
        else:
            moving.append(_cut_for(x, reaches, cuts))
    pairs = list(zip(outputs, footprint.outputs, strict=True))
    results = [(dtype_of(y), _chunks_of(y.shape, reaches, cuts)) for y, reaches in pairs]
    function = partial(_run_part, description, tuple(layouts), call.words, cuts)
    if len(moving) < 1 or any(
        len(x) > max(y.numblocks[n] for y in moving) for n, x in enumerate(cuts)
    ):
        # No input has the chunks of an axis that the work adds, so an empty array brings them.
        moving.append(da.empty([len(x) for x in cuts], dtype=bool, chunks=1))
    made = call.map_blocks(function, moving, results, **whole)
    return [_with_own_axes(array, *pair) for array, pair in zip(made, pairs, strict=True)]


def _cuts(footprint: Footprint, inputs: Sequence[Any], result: Layout) -> Cuts:
    """The first input that moves along an axis decides, and Dask does if none moves."""
    chunks: list[Any] = ["auto" if unit else (n,) for n, unit in zip(*footprint[:2], strict=True)]
    for x, reaches in zip(inputs, footprint.inputs, strict=True):
        for sizes, reach in zip(x.chunks, reaches, strict=True):
            if reach.axis is None or not reach.moves or chunks[reach.axis] != "auto":
                continue
            whole, unit = footprint.shape[reach.axis], footprint.units[reach.axis] or 1
            ends = (reach.work_before(end, sum(sizes)) for end in accumulate(sizes[:-1]))
            edges = {0, whole, *(min(ceil_divide(end, unit) * unit, whole) for end in ends)}
            chunks[reach.axis] = tuple(b - a for a, b in pairwise(sorted(edges))) or (0,)
    room = parse_bytes(dask.config.get("array.chunk-size"))
    if "auto" in chunks:
        known = [sizes for sizes in chunks if sizes != "auto"]
        elements = max(room // result.format.size, math.prod(map(max, known)))
        if (needed := result.size // elements) > max(MOST_NEW_CHUNKS, math.prod(map(len, known))):
            raise ValueError(
                f"a result of shape {result.shape} needs about {needed:,} chunks, but the limit is "
                f"{MOST_NEW_CHUNKS:,}; make it in parts, or raise Dask's array.chunk-size"
            )
        chunks = list(normalize_chunks(tuple(chunks), footprint.shape, dtype=dtype_of(result)))
    cuts = [_ranges(sizes) for sizes in chunks]
    return _thinned(cuts, footprint, inputs[0], room)


def _thinned(cuts: Cuts, footprint: Footprint, x: Any, room: int) -> Cuts:
    """With fewer images and channels in a chunk, if its windows would make it too large."""
    reaches, area = footprint.inputs[0], 1
    for reach, extent in zip(reaches, x.shape, strict=True):
        if reach.axis is not None and reach.windows is not None:
            area *= max(len(reach.elements(work, extent)) for work in cuts[reach.axis])
    room = max(room // x.dtype.itemsize, 2 * math.prod(x.chunksize)) // area
    for reach in reversed(reaches if area > 1 else ()):
        if reach.axis is not None and reach.is_same:
            whole, most = footprint.shape[reach.axis], max(room, 1)
            if max(map(len, cuts[reach.axis])) > most:
                cuts[reach.axis] = [range(n, min(n + most, whole)) for n in range(0, whole, most)]
            room //= max(map(len, cuts[reach.axis]))
    return cuts


def _ranges(sizes: Sequence[int]) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _cut_for(x: Any, reaches: Reaches, cuts: Cuts) -> Any:
    """The array with the axes of the work, and in each chunk what one task reads."""
    sizes, overlapping = [], {}
    for axis, (reach, extent) in enumerate(zip(reaches, x.shape, strict=True)):
        spans = [range(extent)]
        if reach.axis is not None and reach.moves:
            spans = [reach.elements(work, extent) for work in cuts[reach.axis]]
        sizes.append(tuple(map(len, spans)))
        if spans != _ranges(sizes[-1]) or spans[-1].stop != extent:
            sizes[-1], overlapping[axis] = x.chunks[axis], spans
    x = _rechunked(x, tuple(sizes))
    for axis, spans in overlapping.items():
        slabs = [x[(slice(None),) * axis + (slice(span.start, span.stop),)] for span in spans]
        x = da.concatenate([_rechunked(slab, {axis: -1}) for slab in slabs], axis)
    followed = [reach.axis for reach in reaches]
    return x[tuple(slice(None) if axis in followed else None for axis in range(len(cuts)))]


def _chunks_of(shape: Sequence[int], reaches: Reaches, cuts: Cuts) -> Chunks:
    """Those of a result with the axes of the work. Along one that it lacks, tasks repeat it."""
    chunks = [(1,) * len(along) for along in cuts]
    for reach, extent in zip(reaches, shape, strict=True):
        if reach.axis is not None:
            chunks[reach.axis] = tuple(len(reach.elements(x, extent)) for x in cuts[reach.axis])
    return tuple(chunks) if cuts else tuple((extent,) for extent in shape)


def _with_own_axes(array: Any, layout: Layout, reaches: Reaches) -> Any:
    pairs = zip(reaches, layout.shape, strict=True)
    extents = {reach.axis: extent for reach, extent in pairs}
    if array.shape != layout.shape:
        array = array[tuple(slice(extents.get(axis, 1)) for axis in range(array.ndim))]
    return array.reshape(layout.shape)


def _run_part(
    description: Description,
    layouts: Sequence[Layout],
    words: tuple[int, ...],
    cuts: Cuts,
    *moving: Any,
    block_id: Any = None,
    **whole: Any,
) -> Any:
    footprint, remaining = description.footprint(*layouts), iter(moving)
    box = tuple(along[number] for along, number in zip(cuts, block_id, strict=False))
    boxes = [elements_of(r, box, x.shape) for r, x in zip(footprint.inputs, layouts, strict=True)]
    chunks = [whole.get(f"input{n}") for n in range(len(layouts))]
    chunks = [
        next(remaining).reshape(tuple(map(len, each))) if chunk is None else chunk
        for chunk, each in zip(chunks, boxes, strict=True)
    ]
    try:
        results = _run_chunk(description.part(box, *layouts), words, *chunks)
    except ValueError as error:
        start = [each.start for each in boxes[0]]
        raise ValueError(f"in the chunk that starts at {start}, {error}") from None
    if len(footprint.outputs) == 1:
        return results
    return tuple(y.reshape((1,) * (len(box) - y.ndim) + tuple(y.shape)) for y in results)


def _viewed(x: Any, view: IndexMap | None) -> Any:
    if view is None:
        return x
    if 0 in view.shape:
        return da.empty(view.shape, dtype=x.dtype, chunks=-1)
    order: list[int] = []
    for base in reversed(range(x.ndim)):
        along = _axes_along(view, base)
        axes, before = [view.axes[number] for number in along], (slice(None),) * base
        if (picked := _as_slice(view.starts[base], axes)) is None:
            steps = np.ix_(*(np.arange(axis.extent) * axis.step for axis in axes))
            picked = np.ravel(view.starts[base] + sum(steps))
        x = x[(*before, picked)]
        x = x.reshape((*x.shape[:base], *(axis.extent for axis in axes), *x.shape[base + 1 :]))
        order = along + order
    x = x.transpose(np.argsort(order).tolist())
    x = x[tuple(None if axis.base is None else slice(None) for axis in view.axes)]
    return da.broadcast_to(x, view.shape)


def _written(target: Any, view: IndexMap | None, values: Any) -> Any:
    """An array with values written to a view of it. Before the first write there is no `target`."""
    if view is None:
        return values
    alongs = [_axes_along(view, base) for base in range(len(view.base))]
    values = values[tuple(0 if axis.base is None else slice(None) for axis in view.axes)]
    order = [number for along in alongs for number in along]
    values = values.transpose(np.argsort(np.argsort(order)).tolist())
    values = values.reshape([math.prod(view.axes[n].extent for n in along) for along in alongs])
    pairs = zip(view.starts, alongs, strict=True)
    places = tuple(_as_slice(start, [view.axes[n] for n in along]) for start, along in pairs)
    if target is None:
        if values.shape == view.base and all(place and place.step > 0 for place in places):
            return values
        # Along an axis of which the values fill only a little, their chunks are no guide.
        sizes = zip(values.chunksize, values.shape, view.base, strict=True)
        chunks = tuple(size if 4 * extent >= whole else "auto" for size, extent, whole in sizes)
        target = da.empty_like(values, shape=view.base, chunks=chunks)
    target = target.copy()
    target[places] = values
    return target


def _axes_along(view: IndexMap, base: int) -> list[int]:
    """The view's axes that move along one of the base, from the longest step down."""
    along = [number for number, axis in enumerate(view.axes) if axis.base == base]
    return sorted(along, key=lambda number: -abs(view.axes[number].step))


def _as_slice(start: int, axes: Sequence[MappedAxis]) -> Any:
    """The slice that some nested axes pick from one axis, or None if they pick no slice."""
    if any(outer.step != inner.step * inner.extent for outer, inner in pairwise(axes)):
        return None
    step = axes[-1].step if axes else 1
    stop = start + step * math.prod(axis.extent for axis in axes)
    return slice(start, stop if stop >= 0 else None, step)


def _reduce_graph(call: _LazyCall, description: Any, inputs: Sequence[Any]) -> list[Any]:
    reducer, axes = description.reducer, description.axes
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    elements = math.prod(shape[axis] for axis in axes)

    def reduce_chunks(reducer: Reducer[Any], arrays: Sequence[Any]) -> list[Any]:
        arrays, whole = _chunked_alike(arrays)
        reduced = tuple((1,) * len(sizes) if n in axes else sizes for n, sizes in enumerate(whole))
        results = [(format.dtype, whole) for format in reducer.elementwise_results]
        results += [(format.dtype, reduced) for format in reducer.results]
        step = replace(description, reducer=reducer, keepdims=True, elements=elements)
        return call.map_blocks(partial(_run_chunk, step, call.words), arrays, results)

    if not elements:
        # Dask cannot choose chunks for an empty array, so it is asked for those of the result.
        result_shape = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
        chosen = normalize_chunks("auto", result_shape, dtype=reducer.results[0].dtype)
        chunks = tuple(-1 if axis in axes else sizes for axis, sizes in enumerate(chosen))
        inputs = tuple(da.empty(shape, dtype=x.dtype, chunks=chunks) for x in inputs)
    written = len(reducer.elementwise_results)
    first = reduce_chunks(Unfinished(reducer), inputs)
    elementwise, states = first[:written], first[written:]
    if all(states[0].numblocks[axis] == 1 for axis in axes):
        whole = reduce_chunks(reducer, inputs)
        elementwise, results = whole[:written], whole[written:]
    elif reducer.tally is not None:
        results = _tally_tree(call, replace(description, elements=elements), inputs)
    else:
        states = _merged(states, axes, partial(reduce_chunks, Unfinished(Resumed(reducer))))
        results = reduce_chunks(Resumed(reducer), states)
    return elementwise + [y if description.keepdims else y.squeeze(axes) for y in results]


def _tally_tree(call: _LazyCall, description: Reduce, inputs: Sequence[Any]) -> list[Any]:
    """The results, with the reduced axes kept."""
    reducer, axes = description.reducer, description.axes
    assert reducer.tally is not None
    words = reducer.tally.words

    def step(arrays: Sequence[Any], resumes: bool, finishes: bool) -> list[Any]:
        arrays, (*whole, _) = _chunked_alike(arrays)
        reduced = [(1,) * len(sizes) if n in axes else sizes for n, sizes in enumerate(whole)]
        results = [(WORD.dtype, (*reduced, (words,)))]
        if finishes:
            results = [(format.dtype, (*reduced, (1,))) for format in reducer.results]
        function = partial(_run_chunk, _Tallying(description, resumes, finishes), call.words)
        return call.map_blocks(function, arrays, results)

    arrays, _ = _chunked_alike(inputs)
    narrow = [_narrowed(x, axes, words * WORD.size)[..., None] for x in arrays]
    tallies = step(narrow, resumes=False, finishes=False)
    tallies = _merged(tallies, axes, partial(step, resumes=True, finishes=False))
    return [y[..., 0] for y in step(tallies, resumes=True, finishes=True)]


def _merged(states: list[Any], axes: Sequence[int], merge: Callable[..., list[Any]]) -> list[Any]:
    """The states, merged a few at a time until one is left along each axis."""
    for axis in reversed(axes):
        while states[0].numblocks[axis] > 1:
            states = merge([_rechunked(state, {axis: _BRANCHES}) for state in states])
    return states


def _narrowed(x: Any, axes: Sequence[int], tally_bytes: int) -> Any:
    """Rechunked so that the tallies of a chunk are not much larger than the chunks Dask chooses."""
    results = math.prod(max(sizes) for axis, sizes in enumerate(x.chunks) if axis not in axes)
    limit = parse_bytes(dask.config.get("array.chunk-size"))
    if results * tally_bytes <= limit:
        return x
    kept = {axis: "auto" for axis in range(x.ndim) if axis not in axes}
    depth = math.prod(max(x.chunks[axis]) for axis in axes)
    narrower = max(limit * depth * x.dtype.itemsize // tally_bytes, x.dtype.itemsize)
    return x.rechunk(kept, block_size_limit=min(narrower, limit), method="tasks")


def _chunked_alike(arrays: Sequence[Any]) -> tuple[list[Any], Chunks]:
    """The arrays at one rank and cut at the same places, and the chunks of their broadcast.

    Along each axis, the first array that is not broadcast decides.
    """
    rank = max(x.ndim for x in arrays)
    arrays = [x[(None,) * (rank - x.ndim)] for x in arrays]
    # Slicing and filtering leave empty chunks behind.
    arrays = [_rechunked(x, tuple((*filter(None, n),) or (0,) for n in x.chunks)) for x in arrays]
    axes = zip(*(x.chunks for x in arrays), strict=True)
    chunks = tuple(next((sizes for sizes in axis if sizes != (1,)), (1,)) for axis in axes)
    own = (
        tuple((1,) if n == 1 else sizes for n, sizes in zip(x.shape, chunks, strict=True))
        for x in arrays
    )
    return [_rechunked(*pair) for pair in zip(arrays, own, strict=True)], chunks


@dataclass(frozen=True)
class _Tallying(Description):
    """One step of a tree whose branches are tallies.

    The chunks are gone by the time a fast sum is found to need a recount, so every branch is exact.
    Every array has an extra last axis: the words of a tally, or else one position.
    """

    whole: Reduce
    resumes: bool
    """Whether its input holds tallies in place of elements."""
    finishes: bool
    """Whether it stores results, and not tallies."""

    def outputs(self, *inputs: Layout) -> tuple[Layout, ...]:
        reducer, extents = self.whole.reducer, broadcast_shape(inputs)[:-1]
        shape = [1 if axis in self.whole.axes else n for axis, n in enumerate(extents)]
        if self.finishes:
            return tuple(Layout.dense([*shape, 1], format) for format in reducer.results)
        assert reducer.tally is not None
        return (Layout.dense([*shape, reducer.tally.words], WORD),)

    def footprint(self, *inputs: Layout) -> Footprint:
        return Footprint.indivisible(inputs, self.outputs(*inputs))

    def schedule(self, target: Target, inputs: Operands, outputs: Operands) -> Schedule[Any]:
        whole, shape = self.whole, broadcast_shape([x.layout for x in inputs])[:-1]
        operands = [
            Operand(at, layout.transposed(range(len(shape))).broadcast(shape))
            for at, layout in (*inputs, *outputs)
        ]
        stage = Stage.of(whole.reducer, operands, whole.elements or 0, whole.parameters)
        recount = Recount.of(stage, len(inputs), len(outputs))
        read, written = (side[0].layout.strides[-1] for side in (inputs, outputs))
        recount = replace(
            recount,
            inputs=tuple(x._replace(word_stride=read) for x in recount.inputs),
            outputs=tuple(x._replace(word_stride=written) for x in recount.outputs),
            resumes=self.resumes,
            finishes=self.finishes,
        )
        return OneWay(recount.launches(target))
