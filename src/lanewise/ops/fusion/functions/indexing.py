"""Indexing: slices are views, a mask is a selection, and arrays of indices read a table."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from lanewise.formats import FORMATS
from lanewise.kernels.descriptions import Complaint, Map
from lanewise.kernels.lookup import Lookup, SortedSearch
from lanewise.ops.fusion.functions.shapes import (
    MOST_PIECES,
    along,
    full,
    ravel,
    rearranged,
    runs_of,
    view_by,
)
from lanewise.ops.fusion.trace import traced_call, user_line
from lanewise.ops.fusion.tracer import (
    FUNCTIONS,
    Selection,
    Tracer,
    apply,
    holds_a_tracer,
    implements,
    into,
    made,
    refuse,
    shared_selection,
    traced,
    written_to,
)
from lanewise.ops.open_numbers import OpenNumber

_ALL = slice(None)


def _items_of(key: Any, rank: int) -> list[Any]:
    """The items of an index, with lists as arrays, and with slices for the axes that it skips."""

    def item(given: Any) -> Any:
        if holds_a_tracer(given):
            return traced(given)
        if isinstance(given, bool | np.bool_):
            refuse("index with a single bool", "write np.where(condition, a, b)")
        if not isinstance(given, list | tuple | range | np.ndarray):
            return given
        array = np.asarray(given)
        return array.astype(np.intp) if not array.size and array is not given else array

    items = list(map(item, key if isinstance(key, tuple) else (key,)))
    skipped = rank - sum(map(_axes_taken, items))
    ellipses = [place for place, each in enumerate(items) if each is ...]
    if skipped < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array of {rank} dimensions")
    place = ellipses[0] if ellipses else len(items)
    # An ellipsis stays, since it keeps arrays of indices apart and a result from being a scalar.
    return [*items[:place], *[_ALL] * skipped, *items[place:]]


def _is_array(item: Any) -> bool:
    return type(item) is Tracer or isinstance(item, np.ndarray)


def _is_mask(item: Any) -> bool:
    return _is_array(item) and item.dtype == bool


def _axes_taken(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _view(x: Tracer, items: Sequence[Any]) -> Tracer:
    """What the slices and integers pick. The axes that arrays index are left whole."""
    basic = [[_ALL] * _axes_taken(each) if _is_array(each) else [each] for each in items]
    key = [each for group in basic for each in group if each is not ...]
    picked: Tracer = view_by(operator.getitem, x, (*key, ...))
    return picked


def _axis_of(items: Sequence[Any], place: int) -> int:
    """Where the item at that place has its axis in `_view`."""
    before = items[:place]
    return sum(_axes_taken(x) if _is_array(x) else x is None or type(x) is slice for x in before)


@implements(operator.getitem)
def _getitem(x: Tracer, key: Any) -> Tracer:
    if type(key) is Tracer and key.dtype == bool and key.ndim == x.ndim:
        return _selected(x, key, 0)
    if x.selection is not None:
        return _within_selection(x, x.selection, key)
    items = _items_of(key, x.ndim)
    arrays = [place for place, item in enumerate(items) if _is_array(item)]
    if len(arrays) == 1 and _is_mask(mask := items[arrays[0]]) and type(mask) is Tracer:
        return _selected(_view(x, items), mask, _mask_axis(items, arrays[0]))
    if not all(type(items[place]) is Tracer and items[place].is_scalar for place in arrays):
        return _gathered(x, items)
    picked = _gathered(x, items) if arrays else _view(x, items)
    if not picked.ndim and not any(item is ... for item in items):
        return made(picked.traced_value, is_scalar=True)
    # A computed integer, as in `y[x.argmax()]`, gives a view too, but of a place not yet known.
    return x.twin(picked.traced_value) if arrays else picked


def _mask_axis(items: Sequence[Any], place: int) -> int:
    """The first axis of the view that a mask selects along, if NumPy would leave it there."""
    if not _are_adjacent(items) and (axis := _axis_of(items, place)):
        refuse(f"part a mask on axis {axis} from an integer by a slice", "index in two steps")
    return _axis_of(items, place)


def _are_adjacent(items: Sequence[Any]) -> bool:
    places = [n for n, x in enumerate(items) if not (x is None or x is ... or type(x) is slice)]
    return places[-1] - places[0] == len(places) - 1


def _selected(x: Tracer, mask: Tracer, first_axis: int) -> Tracer:
    if x.selection is not None and mask.selection is not None and x.ndim == 1:
        shared_selection([x, mask])
        mask, x = made(mask.traced_value) & x.selection.spread(len(x.extents)), made(x.traced_value)
    x.require_whole()
    mask.require_whole()
    if mask.extents != x.extents[first_axis : first_axis + mask.ndim]:
        raise IndexError(f"a mask of shape {mask.extents} does not match the array's {x.extents}")
    result = made(x.traced_value)
    result.selection = Selection(mask.traced_value, first_axis)
    return result


def _within_selection(x: Tracer, selection: Selection, key: Any) -> Tracer:
    """Its other axes can be indexed, as in `speed[moving][:, None]`."""
    first, *others = _items_of(key, x.ndim)
    keeps_all = not selection.first_axis and type(first) is slice and first == _ALL
    if not keeps_all or any(map(_is_array, others)):
        x.require_whole()
    whole = Tracer(x.run, x.storage)
    whole.index_map = x.index_map
    result = _view(whole, [*[_ALL] * len(selection.axes), *others])
    result.selection = selection
    return result


def _gathered(x: Tracer, given: Sequence[Any]) -> Tracer:
    items = _with_masks_as_indices(x, given)
    table = _view(x, items)
    indices = {_axis_of(items, n): item for n, item in enumerate(items) if _is_array(item)}
    # The indices' axes take the place of those that they index, unless a slice lies between them.
    first = min(indices) if _are_adjacent(items) else 0
    if list(indices) == [first] and (taken := _in_runs(table, first, indices[first])) is not None:
        return taken
    is_safe = all(_is_in_range(index, table.shape[axis]) for axis, index in indices.items())

    problem = f"{user_line()}: an index is out of range for an array of shape {x.shape}"
    complaint = None if is_safe else Complaint(IndexError, problem)
    if list(indices) == [0] and _is_palette(table, indices[0]):
        return _colours(table, indices[0], complaint)

    # Each axis that a slice took gets indices too, along its own axis of the result.
    sliced = [axis for axis in range(table.ndim) if axis not in indices]
    rank = max(len(i.extents) if type(i) is Tracer else i.ndim for i in indices.values())
    indices = {axis: with_axes_after(i, len(sliced) - first) for axis, i in indices.items()}
    for number, axis in enumerate(sliced):
        later = len(sliced) - number - 1 + rank * (number < first)
        indices[axis] = with_axes_after(positions(table.shape[axis]), later)
    return lookup(table, [indices[axis] for axis in range(table.ndim)], complaint)


def _is_palette(table: Tracer, indices: Any) -> bool:
    """Whether it has a few bytes in each row, and far fewer rows than are taken."""
    is_narrow = table.ndim == 2 and table.dtype == np.uint8 and 1 < table.shape[1] <= 4
    is_whole = type(indices) is Tracer and indices.selection is None
    return is_narrow and is_whole and 0 < 8 * table.size <= indices.size


def _colours(palette: Tracer, indices: Tracer, complaint: Complaint | None) -> Tracer:
    """Each row is packed into one integer, so that a pixel takes a single load."""
    shifts = np.arange(0, 8 * palette.shape[1], 8, dtype=np.uint32)
    words: Any = np.sum(palette.astype(np.uint32) << shifts, axis=1, dtype=np.uint32)
    colours: Tracer = with_axes_after(lookup(words, [indices], complaint), 1) >> shifts
    return colours.astype(np.uint8)


def _with_masks_as_indices(x: Tracer, given: Sequence[Any]) -> list[Any]:
    items: list[Any] = []
    for item in given:
        if _is_array(item) and item.dtype.kind not in "iub":
            raise IndexError("arrays used as indices must be of integer (or boolean) type")
        if not _is_mask(item):
            items.append(item)
            continue
        if type(item) is Tracer:
            refuse("index with a mask together with other arrays")
        axis = sum(map(_axes_taken, items))
        if item.shape != x.shape[axis : axis + item.ndim]:
            raise IndexError(f"a mask of shape {item.shape} does not match the array's {x.shape}")
        items += item.nonzero()
    return items


def with_axes_after(x: Any, count: int) -> Any:
    return x[(..., *[None] * count)] if count else x


def _in_runs(x: Tracer, axis: int, indices: Any) -> Tracer | None:
    """A short list of known indices, such as `[2, 1, 0]`, is read through a few views."""
    extent = x.shape[axis]
    if type(indices) is Tracer or indices.ndim != 1 or indices.size > MOST_PIECES:
        return None
    if not _is_in_range(indices, extent):
        return None
    runs = runs_of([index % extent for index in indices.tolist()])
    return rearranged(x, {axis: runs}) if len(runs) <= 4 else None


def _is_in_range(indices: Any, extent: int) -> bool:
    if type(indices) is not Tracer:
        return not indices.size or bool(
            -extent <= int(indices.min()) <= int(indices.max()) < extent
        )
    limits = np.iinfo(indices.dtype)
    return -extent <= limits.min and limits.max < extent


def positions(count: int) -> Tracer:
    """0, 1, 2 and so on. Many are computed from two short arrays, so that none is held whole."""
    dtype, side = np.int32 if count < 2**30 else np.int64, 1 << 16
    if count <= side:
        return traced(np.arange(count, dtype=dtype))
    starts = traced(np.arange(0, count, side, dtype=dtype)[:, None])
    return along(ravel(starts + np.arange(side, dtype=dtype)), 0, slice(count))


def lookup(table: Tracer, indices: Sequence[Any], complaint: Complaint | None = None) -> Tracer:
    """One array of indices for each axis. With no `complaint` they are known to be in range."""
    format, arrays = table.storage.layout.format, [_native(traced(x)) for x in indices]
    if format.kind == "complex":
        refuse("index a complex array with an array")
    if (selection := shared_selection(arrays)) is not None:
        # What a mask has left out may be any number.
        arrays = [
            apply("where", selection.spread(len(x.extents)), made(x.traced_value), 0)
            if x.selection
            else x
            for x in arrays
        ]
    shape = np.broadcast_shapes(*(x.extents for x in arrays))
    if not table.size and 0 not in shape:
        raise IndexError(f"an array of shape {table.shape} has no element to take")
    work = Map(Lookup(format), (format,), tables=(complaint,))
    operands = *(x.traced_value for x in arrays), _native(table).traced_value
    result = made(traced_call("take", work, operands).results[0], is_scalar=not shape)
    result.selection = selection
    return result if result.is_scalar else result.astype(table.dtype, copy=False)


def _native(x: Tracer) -> Tracer:
    return x.astype(x.dtype.newbyteorder("=")) if x.storage.layout.swapped else x


def checked(x: Tracer, is_wrong: Tracer, kind: type[Exception], problem: str) -> Tracer:
    """`x`, unless a condition holds anywhere. Then the call raises an error, as NumPy's would."""
    complaint = Complaint(kind, f"{user_line()}: {problem}")
    is_right = lookup(traced(np.ones(1, bool)), [is_wrong.astype(np.uint8)], complaint)
    return x.holding(apply("where", is_right, x, x).traced_value)


@implements(operator.setitem)
def _setitem(x: Tracer, key: Any, values: Any) -> None:
    if x.is_scalar:
        raise TypeError(f"'numpy.{x.dtype}' object does not support item assignment")
    is_whole_mask = type(key) is Tracer and key.dtype == bool and key.ndim == x.ndim
    items = [key] if is_whole_mask else _items_of(key, x.ndim)
    arrays = [place for place, item in enumerate(items) if _is_array(item)]
    if arrays and (len(arrays) > 1 or not _is_mask(items[arrays[0]])):
        return _assign_each(x, items, arrays, values)
    target = x if is_whole_mask else _view(x, items)
    if not arrays:
        return assign(target, values)
    first_axis = 0 if is_whole_mask else _mask_axis(items, arrays[0])
    return _assign_where(target, items[arrays[0]], first_axis, values)


def _assign_where(target: Tracer, mask: Any, first_axis: int, given: Any) -> None:
    """`target[mask] = given`, for a mask that starts at that axis."""
    values = as_type(given, target.dtype, is_traced=False)
    selected = _selected(target, traced(mask), first_axis)
    assert selected.selection is not None
    if type(mask) is not Tracer and np.ndim(values) > target.ndim - first_axis - mask.ndim:
        values = _put_in_place(values, mask, first_axis, target.shape)
    else:
        shared_selection([selected, values])
    new = made(values.traced_value) if type(values) is Tracer else values
    where = selected.selection.spread(len(target.extents))
    target.update(apply("where", where, new, made(target.traced_value)))


def _put_in_place(values: Tracer, mask: Any, axis: int, shape: Sequence[int]) -> Tracer:
    """Each of the values at the place that a known mask gives it. Other places may hold any."""
    count = np.count_nonzero(mask)
    values = view_by(np.broadcast_to, values, (*shape[:axis], count, *shape[axis + mask.ndim :]))
    places = np.maximum(np.cumsum(mask).reshape(mask.shape) - 1, 0)
    return _take(values, places, axis) if count else full(shape, 0, values.dtype)


def _assign_each(x: Tracer, items: list[Any], arrays: Sequence[int], values: Any) -> None:
    """A short list of known indices, such as `[0, -1]`, is that many assignments."""
    place = arrays[0]
    indices = items[place]
    is_short_list = (
        type(indices) is not Tracer and indices.ndim == 1 and indices.size <= MOST_PIECES
    )
    if len(arrays) > 1 or not is_short_list:
        refuse("assign through an array of indices", "assign through slices or a mask")
    axis = _mask_axis(items, place)
    spread = made(_gathered(x, items).traced_value)
    assign(spread, values)
    for number, index in enumerate(indices.tolist()):
        assign(_view(x, [*items[:place], index, *items[place + 1 :]]), along(spread, axis, number))


def as_type(values: Any, dtype: Any, is_traced: bool = True) -> Any:
    """Values as an assignment converts them. Unless it `is_traced`, a number stays a scalar."""
    if holds_a_tracer(values) or type(values) is OpenNumber or not isinstance(values, _HOST_VALUES):
        return traced(values).astype(dtype, copy=False)
    converted = np.empty(np.shape(values), dtype)
    converted[...] = values
    return traced(converted[()]) if is_traced or converted.ndim else converted[()]


_HOST_VALUES = int, float, np.generic, list, tuple, range, np.ndarray


def assign(target: Tracer, values: Any) -> None:
    """`target[...] = values`."""
    x = as_type(values, target.dtype)
    x.require_whole()
    while x.ndim > target.ndim and x.extents[0] == 1:
        x = along(x, 0, 0)
    target.update(x)


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    model = src if type(src) in (int, float) else np.empty(0, traced(src).dtype)
    np.copyto(np.empty(0, written_to(dst).dtype), model, casting)
    assign(dst, src if where is True else apply("where", where, as_type(src, dst.dtype), dst))


FUNCTIONS[np.ndarray.fill] = assign


@implements(np.take, np.ndarray.take)
def _take(
    a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: Any = "raise"
) -> Any:
    x = ravel(a) if axis is None else traced(a)
    axis = normalize_axis_index(axis or 0, x.ndim)
    np.take([0], [0], mode=mode)
    indices = traced(indices) if holds_a_tracer(indices) else np.asarray(indices)
    if indices.dtype.kind == "b" or mode != "raise":
        indices, extent = indices.astype(np.intp, casting="same_kind"), x.shape[axis]
        indices = {"clip": indices.clip(0, extent - 1), "wrap": indices % extent}.get(mode, indices)
    result = _gathered(x, _items_of((*[_ALL] * axis, indices), x.ndim))
    return result if out is None else into(out, result)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tracer:
    x, picks = ravel(arr) if axis is None else traced(arr), traced(indices)
    axis = normalize_axis_index(axis or 0, x.ndim)
    if picks.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    others = np.ix_(*(np.arange(1 if n == axis else extent) for n, extent in enumerate(x.shape)))
    return _gathered(x, [*others[:axis], picks, *others[axis + 1 :]])


@implements(np.diagonal, np.ndarray.diagonal)
def _diagonal(a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    planes = view_by(np.moveaxis, a, (axis1, axis2), (-2, -1))[
        ..., max(-offset, 0) :, max(offset, 0) :
    ]
    places = np.arange(min(planes.shape[-2:]))
    # NumPy's is a view, so a write to the array must not go unseen.
    result = a.twin(planes[..., places, places].traced_value)
    result.is_writable = False
    return result


@implements(np.trace, np.ndarray.trace)
def _trace(a: Tracer, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return _diagonal(a, offset, axis1, axis2).sum(-1, dtype)


@implements(np.fill_diagonal)
def _fill_diagonal(a: Tracer, val: Any, wrap: bool = False) -> None:
    if a.ndim != 2 or wrap or np.ndim(val):
        refuse("fill a diagonal, but that of a matrix with one number")
    rows, columns = map(positions, a.shape)
    a[rows[:, None] == columns] = val


@implements(np.delete)
def _delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    x = ravel(arr) if axis is None else traced(arr)
    kept = np.delete(
        np.arange(x.shape[axis := axis or 0]), np.asarray(obj) if type(obj) is Tracer else obj
    )
    return _take(x, kept, axis)


@implements(np.choose, np.ndarray.choose)
def _choose(a: Any, choices: Any) -> Tracer:
    index, *options = np.broadcast_arrays(traced(a), *map(traced, choices))
    dtype = np.result_type(*(x if type(x) in (int, float) else traced(x).dtype for x in choices))
    result: Any = options[0].astype(dtype)
    for number, option in enumerate(options[1:], 1):
        result = apply("where", index == number, option.astype(dtype), result)
    is_wrong: Any = (index < 0) | (index >= len(options))
    return checked(result, is_wrong, ValueError, "invalid entry in choice array")


@implements(np.unravel_index)
def _unravel_index(indices: Tracer, shape: Any) -> tuple[Tracer, ...]:
    extents, flat = np.atleast_1d(shape).tolist(), indices.astype(np.intp, casting="same_kind")
    is_wrong = (flat < 0) | (flat >= math.prod(extents))
    flat = checked(flat, is_wrong, ValueError, f"an index is out of range for the shape {shape}")
    return tuple(flat // math.prod(extents[n + 1 :]) % extent for n, extent in enumerate(extents))


@implements(np.searchsorted, np.ndarray.searchsorted)
def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Tracer:
    table, x = traced(a) if sorter is None else traced(a)[sorter], traced(v)
    np.searchsorted(np.empty((0,) * table.ndim), 0, side)
    if not table.size:
        return x.holding(full(x.extents, 0, np.intp).traced_value)
    dtype = np.result_type(table.dtype, x.dtype).newbyteorder("=")
    table, x = table.astype(dtype), x.astype(dtype)
    if dtype.kind == "c":
        refuse("search complex numbers")
    body = SortedSearch(x.storage.layout.format, after_equals=side == "right")
    work = Map(body, (FORMATS["int64"],), tables=(None,))
    return x.holding(
        traced_call("searchsorted", work, (x.traced_value, table.traced_value)).results[0]
    )


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Tracer:
    edges, side = traced(bins), "left" if right else "right"
    if type(bins) is not Tracer:
        np.digitize(0, bins)
    if edges.size < 2:
        return searchsorted(edges, x, side)
    rises, falls = (edges[1:] >= edges[:-1]).all(), (edges[1:] <= edges[:-1]).all()
    found = searchsorted(apply("where", rises, edges, edges[::-1]), x, side)
    is_rising = checked(rises, ~(rises | falls), ValueError, "bins must be monotonic")
    return found.holding(apply("where", is_rising, found, edges.size - found).traced_value)


@implements(np.interp)
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Tracer:
    if period is not None:
        refuse("interpolate with a period")
    at, xs, ys = (traced(each).astype(np.float64, casting="safe") for each in (x, xp, fp))
    models = [np.zeros([min(n, 1) for n in each.shape]) for each in (xs, ys)]
    np.interp(0, models[0], models[1])
    if xs.shape != ys.shape:
        raise ValueError("fp and xp are not of the same length.")
    result = ys[0]
    if xs.size > 1:
        place = apply("maximum", searchsorted(xs[:-1], at, "right") - 1, 0)
        slopes = (ys[1:] - ys[:-1]) / (xs[1:] - xs[:-1])
        # With an infinite end, NumPy tries from the other one, and then takes a level line's value.
        # That gives one number for the whole of a segment.
        others = slopes * apply("where", xs[1:] == np.inf, -np.inf, -1.0) + ys[1:]
        others = apply("where", apply("isnan", others) & (ys[:-1] == ys[1:]), ys[:-1], others)
        x0, y0, slope, other = (lookup(table, [place]) for table in (xs, ys, slopes, others))
        result = slope * (at - x0) + y0
        result = apply("where", at == x0, y0, apply("where", apply("isnan", result), other, result))
        result = apply("where", at == xs[-1], ys[-1], apply("where", at != at, at, result))
    result = apply("where", at < xs[0], ys[0] if left is None else as_type(left, float), result)
    result = apply("where", at > xs[-1], ys[-1] if right is None else as_type(right, float), result)
    return at.holding(result.traced_value)
