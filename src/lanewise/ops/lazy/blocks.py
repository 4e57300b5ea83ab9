"""Quantization, with the chunks cut again where that is needed for them to hold whole blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da

from lanewise.kernels.descriptions import Reduce
from lanewise.kernels.layout import Layout
from lanewise.kernels.quantize.descriptions import Block, MeasuredBlock
from lanewise.ops.lazy.chunks import Chunks, LazyCall, rechunked, run_chunk
from lanewise.ops.lazy.reduction import reduce_graph
from lanewise.schemes import Scheme


def block_graph(call: LazyCall, description: Block, source: Any, *parts: Any) -> list[Any]:
    """A block that spans a whole axis may stay in several chunks, which then share its scale."""
    coder, scheme = description.coder, description.coder.scheme
    shape, chunks = description.values_shape(source.shape), source.chunks
    if coder.unpacks and shape:
        chunks = (*chunks[:-1], tuple(2 * size for size in chunks[-1]))
    block = scheme.block_shape(shape)
    units = [1 if extent >= whole else extent for extent, whole in zip(block, shape, strict=True)]
    chunks = _cut_at(chunks, shape, units, scheme)
    codes, blocks = _code_chunks(chunks, scheme), _block_chunks(chunks, block)
    arrays = [rechunked(source, codes if coder.unpacks else chunks)]
    for part in parts:
        pairs = zip(blocks, part.shape, strict=False)
        own = tuple((1,) if extent == 1 else sizes for sizes, extent in pairs)
        arrays.append(_single(part, len(shape)) if part.size == 1 else rechunked(part, own))
    result = call.dtypes[0], chunks if coder.unpacks else codes
    return call.map_blocks(partial(_convert, description), arrays, [result])


def measured_graph(call: LazyCall, description: MeasuredBlock, x: Any, *inputs: Any) -> list[Any]:
    scheme, given = description.encoder.scheme, dict(zip(description.given, inputs, strict=True))
    layouts = dict(zip(("x", *description.given), call.checked.inputs, strict=True))
    parts: dict[str, Any] = {}
    for name, result in zip(description.parts, call.checked.outputs[1:], strict=True):
        if name in given:
            adopt = partial(run_chunk, description.adoption(name, layouts[name].format), ())
            array = given[name] if given[name].size != 1 else _single(given[name], 0)
            (cast,) = call.map_blocks(adopt, [array], [(result.format.dtype, array.chunks)])
            parts[name] = da.broadcast_to(cast, result.shape)
        elif name == "global_scale":
            (parts[name],) = _reduced(call, description.global_pass(x.ndim), x)
    if not x.size:
        pairs = zip(("codes", *description.parts), call.checked.outputs, strict=True)
        return [parts.get(name, _empty(layout)) for name, layout in pairs]

    block, measurer = scheme.block_shape(x.shape), description.measurer
    spanned = tuple(axis for axis, extent in enumerate(block) if extent > 1)
    is_reduction = not parts and all(block[axis] >= x.shape[axis] for axis in spanned)
    if measurer is not None and is_reduction and any(x.numblocks[axis] > 1 for axis in spanned):
        # One such block may be too large for memory, so its chunks are not joined.
        measured = _reduced(call, Reduce(measurer, spanned, keepdims=True), x)
        parts = dict(zip(description.parts, measured, strict=True))
    if "scales" in parts:
        return [*block_graph(call, Block(description.encoder), x, *parts.values()), *parts.values()]

    chunks = _cut_at(x.chunks, x.shape, block, scheme)
    others = {name: _single(part, x.ndim) for name, part in parts.items()}
    if "importance" in given:
        others["importance"] = rechunked(given["importance"], chunks[-1:])
    codes, *per_block = call.dtypes[: len(call.dtypes) - len(parts)]
    results = [(codes, _code_chunks(chunks, scheme))]
    results += [(dtype, _block_chunks(chunks, block)) for dtype in per_block]
    function = partial(run_chunk, replace(description, given=tuple(others)), ())
    arrays = [rechunked(x, chunks), *others.values()]
    return [*call.map_blocks(function, arrays, results), *parts.values()]


def _convert(whole: Block, *chunks: Any, block_info: Any = None) -> Any:
    """Only the chunk at the end of a row holds its padding."""
    shape = block_info[None]["chunk-shape"]
    is_padded = whole.padded and shape[-1] % 2 == 1
    return run_chunk(replace(whole, padded=is_padded), (), *chunks)


def _reduced(call: LazyCall, description: Reduce, x: Any) -> list[Any]:
    only_x = replace(call.checked, inputs=call.checked.inputs[:1])
    return reduce_graph(call._replace(checked=only_x), description, x)


def _cut_at(chunks: Chunks, shape: Sequence[int], units: Sequence[int], scheme: Scheme) -> Chunks:
    """Each boundary moved up to a multiple of its axis's unit, and of a byte of codes."""
    units = list(units)
    if scheme.bits == 4 and units:
        units[-1] = math.lcm(units[-1], 2)
    moved = []
    for sizes, whole, unit in zip(chunks, shape, units, strict=True):
        ends = {min(-(-end // unit) * unit, whole) for end in itertools.accumulate(sizes)}
        moved.append(tuple(b - a for a, b in itertools.pairwise(sorted({0, *ends}))))
    return tuple(moved)


def _code_chunks(chunks: Chunks, scheme: Scheme) -> Chunks:
    if not chunks:
        return chunks
    return (*chunks[:-1], tuple(scheme.codes_shape((size,))[0] for size in chunks[-1]))


def _block_chunks(chunks: Chunks, block: Sequence[int]) -> Chunks:
    pairs = zip(chunks, block, strict=True)
    return tuple(tuple(-(-size // extent) for size in sizes) for sizes, extent in pairs)


def _single(array: Any, rank: int) -> Any:
    """An array of one entry as one chunk of that rank, which Dask hands to every task."""
    return rechunked(array, -1).reshape((1,) * rank)


def _empty(layout: Layout) -> Any:
    return da.empty(layout.shape, dtype=layout.format.dtype, chunks=-1)
