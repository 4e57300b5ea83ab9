"""Views, and the functions that move elements about: reshaping, joining, padding and rolling."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from lanewise.kernels.indexing import IndexMap, MappedAxis
from lanewise.ops.fusion.storage import assembled, viewed
from lanewise.ops.fusion.tracer import (
    FUNCTIONS,
    Tracer,
    holds_a_tracer,
    implements,
    into,
    made,
    refuse,
    traced,
)

_NO_BYTES = np.empty(1, np.dtype([]))
# Each piece is a loop of its own, so an array that is cut into more is better read as a table.
MOST_PIECES = 64


class Repeated(NamedTuple):
    """A run of indices along an axis: a range of them, or one index several times."""

    indices: range
    times: int = 1


Runs = Sequence[Repeated]


def view_by(function: Callable[..., Any], a: Any, *arguments: Any, **options: Any) -> Any:
    """The view that one of NumPy's functions takes, or the views if it gives several.

    NumPy itself works it out, on an array whose elements have no bytes and whose strides count
    elements. So its arguments and its errors are all NumPy's own.
    """
    x = traced(a)
    shape = x.shape
    steps = [math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape))]
    model = as_strided(_NO_BYTES, shape, steps)

    def index_at(offset: int) -> list[int]:
        return [offset // step % max(extent, 1) for step, extent in zip(steps, shape, strict=True)]

    def mapped(extent: int, stride: int) -> MappedAxis:
        moves = [pair for pair in enumerate(index_at(abs(stride))) if pair[1] and extent > 1]
        sign = 1 if stride > 0 else -1
        return MappedAxis(extent, moves[0][0], sign * moves[0][1]) if moves else MappedAxis(extent)

    def of(taken: Any) -> Tracer:
        starts = index_at(taken.ctypes.data - model.ctypes.data)
        view = IndexMap.of(shape, starts, map(mapped, taken.shape, taken.strides))
        # A scalar is never changed through a view of it.
        return (x.copy() if x.is_scalar else x).through(view, taken.flags.writeable)

    taken = function(model, *arguments, **options)
    if x.is_scalar and function.__name__ in ("transpose", "squeeze"):
        return x
    return type(taken)(map(of, taken)) if isinstance(taken, list | tuple) else of(taken)


_VIEWS: list[Any] = [
    *(np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.matrix_transpose, np.squeeze),
    *(np.expand_dims, np.broadcast_to, np.fliplr, np.flipud, np.rot90, sliding_window_view),
    *(np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit),
    *(np.ndarray.transpose, np.ndarray.swapaxes, np.ndarray.squeeze),
]
FUNCTIONS |= {function: partial(view_by, function) for function in _VIEWS}
FUNCTIONS[np.ndarray.T] = partial(view_by, np.transpose)
FUNCTIONS[np.ndarray.mT] = partial(view_by, np.matrix_transpose)
FUNCTIONS[np.flip] = lambda m, axis=None: view_by(np.flip, m, axis) if m.ndim else m[()]
FUNCTIONS |= {np.shape: lambda a: a.shape, np.ndim: lambda a: a.ndim}
FUNCTIONS[np.size] = lambda a, axis=None: np.size(np.broadcast_to(0, a.shape), axis)


def _at_least(function: Any, *arrays: Any) -> Any:
    views = tuple(view_by(function, x) if holds_a_tracer(x) else function(x) for x in arrays)
    return views[0] if len(views) == 1 else views


FUNCTIONS |= {f: partial(_at_least, f) for f in (np.atleast_1d, np.atleast_2d, np.atleast_3d)}


def broadcast(x: Tracer, shape: Sequence[int]) -> Tracer:
    """For shapes that are known to broadcast. It is read, and never written."""
    places = range(len(shape) - len(x.extents), len(shape))
    return x.through(IndexMap.placing(x.extents, places, shape), is_writable=False)


def along(x: Tracer, axis: int, key: int | slice | None) -> Tracer:
    picked: Tracer = view_by(operator.getitem, x, (*[slice(None)] * axis, key, ...))
    return picked


def full(shape: Sequence[int], value: Any, dtype: Any) -> Tracer:
    number = traced(np.array(value, dtype)[()]).astype(dtype, copy=False)
    return made(broadcast(number, shape).traced_value)


@implements(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Any, ...]:
    """A real array gives a real view, which sees what is later written to that array."""
    given = [x if isinstance(x, np.ndarray) else traced(x) for x in arrays]
    shape = np.broadcast_shapes(*(x.shape for x in given))
    return tuple(x if x.shape == shape else np.broadcast_to(x, shape, subok=True) for x in given)


@implements(np.meshgrid)
def _meshgrid(*axes: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    vectors = [ravel(axis) for axis in axes]
    models = np.meshgrid(*(np.empty(2) for _ in axes), sparse=True, indexing=indexing)
    pairs = zip(vectors, models, strict=True)
    grids = tuple(x.reshape([-1 if n == 2 else 1 for n in model.shape]) for x, model in pairs)
    grids = grids if sparse else _broadcast_arrays(*grids)
    return tuple(grid.copy() for grid in grids) if copy else grids


@implements(np.reshape)
def _reshape(
    a: Any, shape: Any = None, order: str = "C", *, newshape: Any = None, copy: Any = None
) -> Tracer:
    x = traced(a).copy() if copy else traced(a)
    old = x.shape
    new = np.empty(old, _NO_BYTES.dtype).reshape(newshape if shape is None else shape).shape
    if order == "F":
        transposed: Tracer = _reshape(x.T, new[::-1]).T
        return transposed
    if order != "C":
        refuse(f"use the order {order!r}, which depends on strides", "write order='C' or 'F'")
    if x.is_scalar and not new:
        return x
    if not x.size:
        return full(new, 0, x.dtype)
    if (view := IndexMap.splitting(old, new)) is not None:
        return (x.copy() if x.is_scalar else x).through(view)
    # Axes are merged by writing them to a view that splits the new array in the same places.
    sizes = sorted({math.prod(shape[n:]) for shape in (old, new) for n in range(len(shape) + 1)})
    fine = [outer // inner for inner, outer in itertools.pairwise(sizes)][::-1]
    read, written = IndexMap.splitting(old, fine), IndexMap.splitting(new, fine)
    if read is None or written is None:
        return _reshape(_reshape(x, -1), new)
    return x.twin(assembled({written: viewed(x.traced_value, read)}))


@implements(np.ndarray.reshape)
def _reshape_method(a: Tracer, *shape: Any, **options: Any) -> Tracer:
    return _reshape(a, shape[0] if len(shape) == 1 else shape, **options)


@implements(np.ravel, np.ndarray.ravel)
def ravel(a: Any, order: str = "C") -> Tracer:
    x = traced(a)
    flat = _reshape(x, -1, order)
    # NumPy copies an array whose elements are not adjacent, even one that has a single axis.
    return flat.twin() if flat.storage is x.storage else flat


FUNCTIONS[np.ndarray.flatten] = lambda a, order="C": _reshape(a, -1, order, copy=True)


@implements(np.concatenate)
def concatenate(
    arrays: Iterable[Any],
    axis: int | None = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Tracer:
    if out is not None:
        return into(out, concatenate(arrays, axis, dtype=out.dtype, casting=casting))
    parts = [ravel(x) if axis is None else traced(x) for x in arrays]
    axis = 0 if axis is None else axis
    models = [np.empty(x.shape, _NO_BYTES.dtype) for x in parts]
    shape, axis = np.concatenate(models, axis).shape, normalize_axis_index(axis, parts[0].ndim)
    dtype = np.concatenate(
        [np.empty(0, x.dtype) for x in parts], dtype=dtype, casting=casting
    ).dtype
    ends = itertools.pairwise(itertools.accumulate((x.shape[axis] for x in parts), initial=0))
    boxes = (
        [range(*each) if n == axis else range(e) for n, e in enumerate(shape)] for each in ends
    )
    return _of_pieces(shape, dtype, zip(boxes, parts, strict=True))


def _of_pieces(
    shape: Sequence[int], dtype: Any, pieces: Iterable[tuple[Sequence[range], Tracer]]
) -> Tracer:
    """An array from the values of boxes that cover it between them."""
    whole, values = IndexMap.whole(shape), {}
    for box, x in pieces:
        if all(box):
            view = whole.sliced(box)
            values[view] = broadcast(x.astype(dtype, copy=False), view.shape).traced_value
    if not values:
        return full(shape, 0, dtype)
    return made(values[whole] if whole in values else assembled(values))


@implements(np.stack)
def _stack(arrays: Iterable[Any], axis: int = 0, out: Any = None, **options: Any) -> Tracer:
    parts = list(map(traced, arrays))
    if len({x.shape for x in parts}) > 1:
        raise ValueError("all input arrays must have the same shape")
    return concatenate([view_by(np.expand_dims, x, axis) for x in parts], axis, out, **options)


@implements(np.hstack)
def _hstack(tup: Iterable[Any], **options: Any) -> Tracer:
    parts = [view_by(np.atleast_1d, x) for x in tup]
    return concatenate(parts, int(parts[0].ndim > 1), **options)


@implements(np.vstack)
def _vstack(tup: Iterable[Any], **options: Any) -> Tracer:
    return concatenate([view_by(np.atleast_2d, x) for x in tup], 0, **options)


FUNCTIONS[np.dstack] = lambda tup: concatenate([view_by(np.atleast_3d, x) for x in tup], 2)
FUNCTIONS[np.column_stack] = lambda tup: concatenate(
    [x if x.ndim > 1 else x.reshape(-1, 1) for x in map(traced, tup)], 1
)
FUNCTIONS[np.append] = lambda arr, values, axis=None: concatenate((arr, values), axis)


@implements(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tracer:
    x = ravel(arr) if axis is None else traced(arr)
    axis = normalize_axis_index(axis or 0, x.ndim)
    if np.ndim(obj):
        refuse("insert at several places", "use np.concatenate")
    if not -x.shape[axis] <= (place := operator.index(obj)) <= x.shape[axis]:
        raise IndexError(
            f"index {place} is out of bounds for axis {axis} with size {x.shape[axis]}"
        )
    new = traced(values if type(values) is Tracer else np.array(values, x.dtype)).astype(x.dtype)
    new = view_by(np.moveaxis, new.reshape((1,) * (x.ndim - new.ndim) + new.shape), 0, axis)
    new = view_by(np.broadcast_to, new, (*x.shape[:axis], new.shape[axis], *x.shape[axis + 1 :]))
    before, after = along(x, axis, slice(place)), along(x, axis, slice(place, None))
    return concatenate((before, new, after), axis, dtype=x.dtype)


def rearranged(x: Tracer, runs: dict[int, Runs]) -> Tracer:
    """A new array that has the given indices along some axes. Each box of runs is one loop."""
    by_axis = [runs.get(axis, [Repeated(range(n))]) for axis, n in enumerate(x.shape)]
    whole, shape, placed = IndexMap.whole(x.shape), [], []
    for along_axis in by_axis:
        ends = [0, *itertools.accumulate(len(run.indices) * run.times for run in along_axis)]
        shape.append(ends[-1])
        placed.append(
            zip(itertools.starmap(range, itertools.pairwise(ends)), along_axis, strict=True)
        )
    pieces = (
        ([box for box, _ in piece], x.through(whole.sliced([run.indices for _, run in piece])))
        for piece in itertools.product(*placed)
    )
    return _of_pieces(shape, x.dtype, pieces)


def runs_of(indices: Sequence[int]) -> Runs:
    """The indices as few runs, each of which has one step."""
    runs: list[Repeated] = []
    first = 0
    while first < len(indices):
        stop = min(first + 2, len(indices))
        step = indices[stop - 1] - indices[first]
        while stop < len(indices) and indices[stop] - indices[stop - 1] == step:
            stop += 1
        start, count = indices[first], stop - first
        if step:
            runs.append(Repeated(range(start, start + count * step, step)))
        else:
            runs.append(Repeated(range(start, start + 1), count))
        first = stop
    return runs


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Tracer:
    x = traced(a)
    if axis is None:
        return _reshape(_roll(ravel(x), shift, 0), x.shape, copy=True)
    shifts = dict.fromkeys(range(x.ndim), 0)
    for each, number in np.broadcast(
        shift, normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    ):
        shifts[int(number)] += int(each)
    runs: dict[int, Runs] = {}
    for number, extent in enumerate(x.shape):
        first = -shifts[number] % max(extent, 1)
        runs[number] = Repeated(range(first, extent)), Repeated(range(first))
    return rearranged(x, runs)


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Tracer:
    x = traced(array)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        refuse(f"pad in the mode {mode!r}")
    if options.get("reflect_type", "even") != "even":
        refuse("pad with reflect_type='odd'")
    if isinstance(pad_width, dict):
        ends = {normalize_axis_index(axis, x.ndim): each for axis, each in pad_width.items()}
        pad_width = [np.broadcast_to(ends.get(axis, 0), 2) for axis in range(x.ndim)]
    given = options.pop("constant_values", 0) if mode == "constant" else 0
    # NumPy checks the other arguments, and works out the widths.
    np.pad(np.ones([min(n, 1) for n in x.shape]), np.minimum(pad_width, 1), mode, **options)
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    if mode != "constant":
        pairs = enumerate(zip(x.shape, widths, strict=True))
        return rearranged(x, {axis: _padded_runs(n, ends, mode) for axis, (n, ends) in pairs})
    fills = np.broadcast_to(traced(given) if holds_a_tracer(given) else given, (x.ndim, 2))
    inner = [range(before, before + n) for n, (before, _) in zip(x.shape, widths, strict=True)]
    whole = [range(each.stop + after) for each, (_, after) in zip(inner, widths, strict=True)]
    pieces, known = [(inner, x)], dict[tuple[int, ...], Tracer]()
    # The later axis fills a corner, as in NumPy.
    for axis, side in itertools.product(range(x.ndim), range(2)):
        edge = range(inner[axis].stop, whole[axis].stop) if side else range(inner[axis].start)
        if type(fill := fills[axis, side]) is not Tracer:
            np.copyto(number := np.empty((), x.dtype), fill, casting="unsafe")
            # One number for every side is one input, however many sides there are.
            place = () if np.ndim(given) == 0 else (axis, side)
            fill = known[place] = known[place] if place in known else traced(number[()])
        pieces.append(([*whole[:axis], edge, *inner[axis + 1 :]], fill))
    return _of_pieces(list(map(len, whole)), x.dtype, pieces)


def _padded_runs(extent: int, ends: Sequence[int], mode: Any) -> Runs:
    """Only the ends of a long axis matter, so NumPy pads a short one that has the same ends."""
    before, after = ends
    short = min(extent, 2 * max(before, after) + 2)
    indices = np.arange(short)
    indices[short // 2 :] += extent - short
    padded = np.pad(indices, (before, after), mode).tolist()
    return [*runs_of(padded[:before]), Repeated(range(extent)), *runs_of(padded[before + short :])]


@implements(np.repeat, np.ndarray.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Tracer:
    if type(repeats) is Tracer:
        refuse("repeat by an array, since the length would depend on its values")
    x = ravel(a) if axis is None else traced(a)
    axis = normalize_axis_index(axis or 0, x.ndim)
    if np.ndim(repeats):
        taken: Tracer = x.take(np.repeat(np.arange(x.shape[axis]), repeats), axis)
        return taken
    before, (extent, *after) = x.shape[:axis], x.shape[axis:]
    spread = view_by(np.broadcast_to, along(x, axis + 1, None), (*before, extent, repeats, *after))
    return _reshape(spread, (*before, extent * repeats, *after), copy=True)


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Tracer:
    x, counts = traced(A), np.atleast_1d(reps).tolist()
    rank = max(x.ndim, len(counts))
    pairs = list(
        zip([1] * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.shape, strict=True)
    )
    spaced = _reshape(x, [extent for _, own in pairs for extent in (1, own)])
    spread = view_by(np.broadcast_to, spaced, [extent for pair in pairs for extent in pair])
    return _reshape(spread, [count * own for count, own in pairs], copy=True)
