"""Reductions as a tree, whose branches are the reducer's unfinished states or its tallies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from lanewise.kernels.descriptions import Description, Operands, Reduce, broadcast_shape
from lanewise.kernels.footprint import Footprint
from lanewise.kernels.layout import Layout, Operand
from lanewise.kernels.reducer import Reducer
from lanewise.kernels.schedules import OneWay, Schedule
from lanewise.kernels.schedules.reduce.recount import WORD, Recount
from lanewise.kernels.schedules.reduce.stage import Stage
from lanewise.kernels.wrappers import Resumed, Unfinished
from lanewise.ops.lazy.chunks import Chunks, LazyCall, rechunked, run_chunk, without_empty_chunks
from lanewise.targets import Target

# How many unfinished states meet in one task. Each may be as large as a chunk of the input.
_BRANCHES = 4


def reduce_graph(call: LazyCall, description: Any, inputs: Sequence[Any]) -> list[Any]:
    reducer, axes = description.reducer, description.axes
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    elements = math.prod(shape[axis] for axis in axes)

    def reduce_chunks(reducer: Reducer[Any], arrays: Sequence[Any]) -> list[Any]:
        arrays, whole = _chunked_alike(arrays)
        reduced = tuple((1,) * len(sizes) if n in axes else sizes for n, sizes in enumerate(whole))
        results = [(format.dtype, whole) for format in reducer.elementwise_results]
        results += [(format.dtype, reduced) for format in reducer.results]
        step = replace(description, reducer=reducer, keepdims=True, elements=elements)
        return call.map_blocks(partial(run_chunk, step, call.words), arrays, results)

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
        for axis in reversed(axes):
            while states[0].numblocks[axis] > 1:
                groups = [rechunked(state, {axis: _BRANCHES}) for state in states]
                states = reduce_chunks(Unfinished(Resumed(reducer)), groups)
        results = reduce_chunks(Resumed(reducer), states)
    return elementwise + [y if description.keepdims else y.squeeze(axes) for y in results]


def _tally_tree(call: LazyCall, description: Reduce, inputs: Sequence[Any]) -> list[Any]:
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
        function = partial(run_chunk, Tallying(description, resumes, finishes), call.words)
        return call.map_blocks(function, arrays, results)

    arrays, _ = _chunked_alike(inputs)
    narrow = [_narrowed(x, axes, words * WORD.size)[..., None] for x in arrays]
    (tallies,) = step(narrow, resumes=False, finishes=False)
    for axis in reversed(axes):
        while tallies.numblocks[axis] > 1:
            (tallies,) = step([rechunked(tallies, {axis: _BRANCHES})], resumes=True, finishes=False)
    return [y[..., 0] for y in step([tallies], resumes=True, finishes=True)]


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
    arrays = [without_empty_chunks(x)[(None,) * (rank - x.ndim)] for x in arrays]
    axes = zip(*(x.chunks for x in arrays), strict=True)
    chunks = tuple(next((sizes for sizes in axis if sizes != (1,)), (1,)) for axis in axes)
    own = (
        tuple((1,) if n == 1 else sizes for n, sizes in zip(x.shape, chunks, strict=True))
        for x in arrays
    )
    return [rechunked(*pair) for pair in zip(arrays, own, strict=True)], chunks


@dataclass(frozen=True)
class Tallying(Description):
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
