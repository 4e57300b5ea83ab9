"""The graph in which each task does one box of the work, and views of Dask arrays.

The footprint says which elements each box reads. The inputs are cut again into just those, with
any halo, so no window or block is ever split and the bits are those of one whole call.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from lanewise.kernels.descriptions import Description
from lanewise.kernels.footprint import Footprint, Reaches, elements_of
from lanewise.kernels.geometry import ceil_divide
from lanewise.kernels.indexing import IndexMap, MappedAxis
from lanewise.kernels.layout import Layout
from lanewise.ops.lazy.chunks import Chunks, LazyCall, rechunked, run_chunk
from lanewise.runtime.libraries.numpy import dtype_of

# Dask takes minutes and gigabytes to build a graph of many more chunks than this.
MOST_NEW_CHUNKS = 100_000

Cuts = list[list[range]]
"""The range of each chunk along each axis of the work."""


def parts_graph(
    call: LazyCall, description: Description, inputs: Sequence[Any], layouts: Sequence[Layout]
) -> list[Any]:
    outputs, footprint = description.outputs(*layouts), description.footprint(*layouts)
    if math.isnan(inputs[0].size):
        results = [(dtype_of(y), inputs[0].chunks) for y in outputs]
        return call.map_blocks(partial(run_chunk, description, call.words), inputs, results)
    cuts = _cuts(footprint, inputs, max(outputs, key=lambda y: y.size))
    # Dask pairs chunks by position, so each array gets the axes of the work. An array that every
    # task takes whole is a keyword argument instead, which Dask joins into one chunk.
    moving, whole = [], {}
    for number, (x, reaches) in enumerate(zip(inputs, footprint.inputs, strict=True)):
        if any(reach.axis is None for reach in reaches):
            whole[f"input{number}"] = rechunked(x, -1)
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
    x = rechunked(x, tuple(sizes))
    for axis, spans in overlapping.items():
        slabs = [x[(slice(None),) * axis + (slice(span.start, span.stop),)] for span in spans]
        x = da.concatenate([rechunked(slab, {axis: -1}) for slab in slabs], axis)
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
        results = run_chunk(description.part(box, *layouts), words, *chunks)
    except ValueError as error:
        start = [each.start for each in boxes[0]]
        raise ValueError(f"in the chunk that starts at {start}, {error}") from None
    if len(footprint.outputs) == 1:
        return results
    return tuple(y.reshape((1,) * (len(box) - y.ndim) + tuple(y.shape)) for y in results)


def viewed(x: Any, view: IndexMap | None) -> Any:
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


def written(target: Any, view: IndexMap | None, values: Any) -> Any:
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
