"""NumPy's reductions and scans, by NumPy's formulas. Each float sum is exact, and rounded once."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from lanewise.formats import format_of
from lanewise.kernels.descriptions import Map, Scan
from lanewise.kernels.exact_sum import exact_sum
from lanewise.kernels.ufuncs import UFUNC_NAMES, Ufunc
from lanewise.kernels.wrappers import Unrolled
from lanewise.ops.fusion.functions.indexing import (
    as_type,
    checked,
    positions,
    with_axes_after,
)
from lanewise.ops.fusion.functions.shapes import along, broadcast, ravel, view_by
from lanewise.ops.fusion.promotion import shape_number
from lanewise.ops.fusion.trace import traced_call
from lanewise.ops.fusion.tracer import (
    FUNCTIONS,
    Tracer,
    apply,
    implements,
    into,
    made,
    refuse,
    traced,
)
from lanewise.ops.reduce import reduce_max, reduce_min, reduce_sum

# An axis this short is reduced by elementwise work on its slices, which joins its neighbours.
_MOST_UNROLLED = 4


class Reduction:
    """The axes that a call reduces, and the elements that count.

    Its results keep those axes, so that they broadcast against the array, until `finish`.
    """

    def __init__(self, a: Any, axis: Any, keepdims: Any = False, where: Any = True) -> None:
        given = traced(a)
        self._keepdims, self._selection = keepdims, given.selection
        is_all = axis is None or (not given.ndim and axis in (0, -1))
        self.axes = normalize_axis_tuple(range(given.ndim) if is_all else axis, given.ndim)
        self.x, self.mask = made(given.traced_value), None
        if where is not True:
            given.require_whole()
            mask = traced(where).astype(bool, casting="safe")
            self.mask = view_by(np.broadcast_to, mask, self.x.shape)
        if (selection := given.selection) is not None:
            # The selected elements lie along one axis, which stands for all those of the mask.
            first, extra = selection.first_axis, len(selection.axes) - 1
            is_reduced = first in self.axes
            if keepdims if is_reduced else min(self.axes, default=first) < first:
                given.require_whole()
            self.axes = tuple(n + extra * (n > first) for n in self.axes)
            if is_reduced:
                self.axes, self._selection = tuple({*self.axes, *selection.axes}), None
                self.mask = broadcast(selection.spread(self.x.ndim), self.x.shape)
        self.length = math.prod(self.x.shape[axis] for axis in self.axes)

    def leave_out_nan(self) -> None:
        if self.x.dtype.kind == "f":
            is_number = self.x == self.x
            self.mask = is_number if self.mask is None else self.mask & is_number

    def count(self) -> Any:
        return (
            np.intp(self.length) if self.mask is None else self._sum(self.mask, np.dtype(np.intp))
        )

    def sum(self, values: Tracer, dtype: Any = None) -> Tracer:
        dtype = np.add.reduce(np.empty(0, values.dtype), dtype=dtype).dtype
        return self._sum(self._masked(values, values.dtype.type(0)), dtype)

    def _sum(self, values: Tracer, dtype: Any) -> Tracer:
        source, result = format_of(values.dtype), format_of(dtype)
        if result.kind == "bool":
            return self._extreme(values.astype(bool), greatest=True)
        # Small integers are added fastest, and still exactly, in the narrowest type that will do.
        largest = self.length * (1 if source.kind == "bool" else 256**source.size)
        fitting = [np.dtype(t) for t in ("i2", "i4", "i8") if largest <= np.iinfo(t).max]
        is_exact = source.kind != "float" and (result.is_integer or result.size == 8)
        added = fitting[0] if is_exact and fitting else dtype
        values = values if is_exact and fitting else values.astype(dtype, copy=False)
        # One addition of floats rounds only once, but two would round twice.
        is_plain = format_of(added).is_integer or self.length <= 2
        if is_plain and (slices := self._slices(values.astype(added))):
            return (reduce(partial(apply, "add"), slices) + added.type(0)).astype(dtype)
        if result.kind == "float" and (slices := self._slices(values.astype(added, copy=False))):
            body = Unrolled(exact_sum(result, result), self.length)
            terms = tuple(x.traced_value for x in slices)
            return made(traced_call("reduce_sum", Map(body, (result,)), terms).results[0])
        exact: Tracer = reduce_sum(values, self.axes, keepdims=True, dtype=added)
        return exact.astype(dtype)

    def extreme(self, values: Tracer, greatest: bool, initial: Any = None) -> Tracer:
        """Where no element counts it gives `initial`, or else the type's least or greatest."""
        format = format_of(values.dtype)
        ends = (-math.inf, math.inf) if format.kind == "float" else (format.lowest, format.highest)
        neutral = values.dtype.type(ends[not greatest])
        result = self._extreme(self._masked(values, neutral), greatest, neutral)
        if initial is None:
            return result
        return apply(_EXTREMES[greatest], result, as_type(initial, values.dtype, is_traced=False))

    def _extreme(self, values: Tracer, greatest: bool, neutral: Any = False) -> Tracer:
        if slices := self._slices(values):
            return reduce(partial(apply, _EXTREMES[greatest]), slices)
        initial = None if self.length else neutral
        operator = reduce_max if greatest else reduce_min
        extreme: Tracer = operator(values, self.axes, keepdims=True, initial=initial)
        return extreme

    def _slices(self, values: Tracer) -> list[Tracer]:
        """One for each element of a result, or none if they would be too many."""
        if not 0 < self.length <= _MOST_UNROLLED or values.size == self.length > 1:
            return []
        parts = [values]
        for axis in self.axes:
            parts = [along(x, axis, slice(n, n + 1)) for x in parts for n in range(x.shape[axis])]
        return parts

    def _masked(self, values: Tracer, neutral: Any) -> Tracer:
        return values if self.mask is None else apply("where", self.mask, values, neutral)

    def requiring_elements(self, result: Tracer, problem: str) -> Tracer:
        if not self.length:
            raise ValueError(problem)
        if self.mask is None:
            return result
        return checked(result, ~self._extreme(self.mask, greatest=True), ValueError, problem)

    def finish(self, result: Tracer, out: Any = None) -> Tracer:
        if not self._keepdims:
            result = view_by(np.squeeze, result, self.axes)
        result = made(result.traced_value, is_scalar=not result.ndim)
        result.selection = self._selection
        return result if out is None else into(out, result, "unsafe")


_EXTREMES = "minimum", "maximum"


def _divided(total: Tracer, count: Any, dtype: Any = None) -> Tracer:
    """NumPy divides by an integer of 64 bits, in float64, and then rounds to the total's type."""
    if type(count) is not Tracer:
        # For a small count, float32 gives the same as rounding twice.
        is_small = total.dtype == np.float32 and dtype is None and np.float32(count) == count
        count = made(shape_number((np.float32 if is_small else np.float64)(count)))
    return apply("divide", total, count).astype(dtype or total.dtype)


def _float_type(x: Tracer, dtype: Any) -> Any:
    return np.float64 if dtype is None and x.dtype.kind in "iub" else dtype


def _pair(function: Callable[..., Any], plain: Any, skipping: Any) -> None:
    """Enters a function, the method of its name, and its form that leaves NaN out."""
    for each in plain, getattr(np.ndarray, plain.__name__):
        FUNCTIONS[each] = partial(function, False)
    FUNCTIONS[skipping] = partial(function, True)


def _reduction(skips_nan: bool, *arguments: Any) -> Reduction:
    reduction = Reduction(*arguments)
    if skips_nan:
        reduction.leave_out_nan()
    return reduction


def _sum(
    skips_nan: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tracer:
    over = _reduction(skips_nan, a, axis, keepdims, where)
    total = over.sum(over.x, _loop_type(over.x, dtype, out))
    return over.finish(total if initial is None else total + as_type(initial, total.dtype), out)


def _loop_type(x: Tracer, dtype: Any, out: Any) -> Any:
    """With an `out`, NumPy adds in a type that holds both it and the elements."""
    (out,) = out if type(out) is tuple else (out,)
    return np.result_type(x.dtype, out.dtype) if dtype is None and out is not None else dtype


def _as_in(out: Any, total: Tracer) -> Tracer:
    """NumPy stores a total in the `out`, and divides it there."""
    return total if out is None else total.astype(out.dtype, copy=False)


def _mean(
    skips_nan: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tracer:
    over = _reduction(skips_nan, a, axis, keepdims, where)
    if dtype is not None or over.x.dtype != np.float16 or skips_nan:
        total = over.sum(over.x, _loop_type(over.x, _float_type(over.x, dtype), out))
        return over.finish(_divided(_as_in(out, total), over.count()), out)
    # NumPy rounds a scalar straight to float16, but an array to float32 first.
    is_scalar = len(over.axes) == over.x.ndim and not keepdims
    mean = _divided(over.sum(over.x, np.float32), over.count(), np.float16 if is_scalar else None)
    return over.finish(mean.astype(np.float16), out)


def _var(
    skips_nan: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Tracer:
    over = _reduction(skips_nan, a, axis, keepdims, where)
    x, count, dtype = over.x, over.count(), _float_type(over.x, dtype)
    deviation = x - (_divided(over.sum(x, dtype), count) if mean is None else mean)
    is_nan_form = skips_nan and x.dtype.kind == "f"
    deviation = deviation.astype(x.dtype) if is_nan_form else deviation
    freedom = count - (ddof if correction is None else correction)
    total = over.sum(deviation * deviation, _loop_type(deviation, dtype, out))
    variance = _divided(_as_in(out, total), np.maximum(freedom, 0))
    if is_nan_form:
        variance = apply("where", freedom <= 0, variance.dtype.type(np.nan), variance)
    return over.finish(variance, out)


def _std(skips_nan: bool, *arguments: Any, **options: Any) -> Tracer:
    variance = _var(skips_nan, *arguments, **options)
    root = apply("sqrt", variance).astype(variance.dtype)
    return root if variance.is_scalar else variance.update(root)


def _extreme(
    greatest: bool,
    skips_nan: bool,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tracer:
    over = Reduction(a, axis, keepdims, where)
    problem = f"a {_EXTREMES[greatest]} of no elements needs an initial value"
    if initial is None and where is not True:
        raise ValueError(problem)
    present = over.mask
    if skips_nan:
        over.leave_out_nan()
    if over.mask is present:
        result = over.extreme(over.x, greatest, initial)
    else:
        first = as_type(np.nan if initial is None else initial, over.x.dtype, is_traced=False)
        has_number = over.extreme(over.x == over.x, greatest=True)
        result = apply("where", has_number, over.extreme(over.x, greatest), first)
        result = result if initial is None else apply(("fmin", "fmax")[greatest], result, first)
    over.mask = present
    return over.finish(over.requiring_elements(result, problem) if initial is None else result, out)


def _position(
    greatest: bool,
    skips_nan: bool,
    a: Any,
    axis: Any = None,
    out: Any = None,
    *,
    keepdims: bool = False,
) -> Tracer:
    """The first place that holds the extreme value. NaN is the most extreme of all."""
    traced(a).require_whole()
    over = Reduction(a, None if axis is None else normalize_axis_index(axis, np.ndim(a)), keepdims)
    x, problem = over.x, "there is no element, or only NaN, to give the position of"
    if skips_nan and x.dtype.kind == "f":
        x = apply("where", x == x, x, x.dtype.type(-np.inf if greatest else np.inf))
    is_extreme = x == over.extreme(x, greatest)
    is_extreme = is_extreme | (x != x) if format_of(x.dtype).kind == "float" else is_extreme
    place: Any = np.int32(0) if over.length < 2**31 else np.int64(0)
    for axis in over.axes:
        place = place * x.shape[axis] + with_axes_after(positions(x.shape[axis]), x.ndim - 1 - axis)
    first = over.extreme(apply("where", is_extreme, place, over.length), greatest=False)
    if skips_nan:
        over.leave_out_nan()
    return over.finish(over.requiring_elements(first, problem).astype(np.intp), out)


_pair(_sum, np.sum, np.nansum)
_pair(_mean, np.mean, np.nanmean)
_pair(_var, np.var, np.nanvar)
_pair(_std, np.std, np.nanstd)
_pair(partial(_extreme, True), np.max, np.nanmax)
_pair(partial(_extreme, False), np.min, np.nanmin)
_pair(partial(_position, True), np.argmax, np.nanargmax)
_pair(partial(_position, False), np.argmin, np.nanargmin)
FUNCTIONS |= {np.amax: FUNCTIONS[np.max], np.amin: FUNCTIONS[np.min]}


def _logical(
    is_any: bool,
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tracer:
    over = Reduction(a, axis, keepdims, where)
    return over.finish(over.extreme(over.x.astype(bool, copy=False), greatest=is_any), out)


FUNCTIONS |= dict.fromkeys((np.any, np.ndarray.any), partial(_logical, True))
FUNCTIONS |= dict.fromkeys((np.all, np.ndarray.all), partial(_logical, False))


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return np.subtract(np.max(a, axis, keepdims=keepdims), np.min(a, axis, keepdims=keepdims), out)


@implements(np.count_nonzero)
def _count_nonzero(a: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return _sum(False, a.astype(bool, copy=False), axis, np.intp, keepdims=keepdims)


@implements(np.average)
def _average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    x = traced(a)
    if weights is None:
        mean = _mean(False, x, axis, keepdims=keepdims)
        return (mean, np.full_like(mean, x.size / mean.size)) if returned else mean
    w = traced(weights)
    if w.extents != x.extents:
        axes = normalize_axis_tuple(() if axis is None else axis, x.ndim)
        if w.shape != tuple(x.shape[n] for n in axes):
            raise (ValueError if axes else TypeError)("the weights must have the shape of the axes")
        w = w.transpose(np.argsort(axes))
        w = w.reshape([extent if n in axes else 1 for n, extent in enumerate(x.shape)])
    dtype = np.result_type(x.dtype, w.dtype, *[np.float64] * (x.dtype.kind in "iub"))
    scale = _sum(False, w, axis, dtype, keepdims=keepdims)
    scale = checked(scale, scale == 0, ZeroDivisionError, "the weights sum to zero")
    mean = _sum(False, x.astype(dtype) * w.astype(dtype), axis, keepdims=keepdims) / scale
    return (mean, broadcast(scale, mean.extents).copy()) if returned else mean


@implements(np.linalg.norm)
def _norm(x: Tracer, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    np.linalg.norm(np.ones((1,) * x.ndim), ord, axis)
    x = x if np.issubdtype(x.dtype, np.inexact) else x.astype(np.float64)
    is_vector = (x.ndim if axis is None else np.size(axis)) == 1
    options = {"axis": axis, "keepdims": keepdims}
    if ord in (None, "fro", "f") or (is_vector and ord == 2):
        return apply("sqrt", np.sum(x * x, **options))
    if not is_vector:
        refuse(f"take a matrix's norm of order {ord!r}")
    if ord in (np.inf, -np.inf):
        return np.max(abs(x), **options, initial=0) if ord > 0 else np.min(abs(x), **options)
    if ord in (0, 1):
        return np.sum(abs(x) if ord else (x != 0).astype(x.dtype), **options)
    return np.sum(abs(x) ** ord, **options) ** np.reciprocal(ord, dtype=x.dtype)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    values = traced(y)
    axis, widths = normalize_axis_index(axis, values.ndim), dx
    if x is not None and (at := traced(x)).ndim == 1:
        widths = with_axes_after(np.diff(at), values.ndim - 1 - axis)
    elif x is not None:
        widths = np.diff(at, axis=axis - values.ndim)
    sums = along(values, axis, slice(1, None)) + along(values, axis, slice(-1))
    return np.sum(widths * sums / 2.0, axis)


@implements(np.ufunc.accumulate)
def _accumulate(
    ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None, out: Any = None
) -> Tracer:
    x, name = traced(array), ufunc.__name__
    if name not in UFUNC_NAMES or ufunc is not getattr(np, name, None) or x.dtype.kind == "c":
        refuse(f"call {name}.accumulate")
    dtype = ufunc.accumulate(
        np.empty((0,) * x.ndim, x.dtype), axis, _loop_type(x, dtype, out)
    ).dtype
    formats, axis = (format_of(dtype),) * 2, normalize_axis_index(axis, len(x.shape))
    scan = Scan(Ufunc(name, formats, formats, formats[0]), axis)
    result = made(
        traced_call(f"{name}.accumulate", scan, (x.astype(dtype).traced_value,)).results[0]
    )
    return result if out is None else into(out, result, "unsafe")


def _running(
    ufunc: np.ufunc,
    skips_nan: bool,
    a: Tracer,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> Tracer:
    skips_nan &= a.dtype.kind == "f"
    x = apply("where", a == a, a, a.dtype.type(ufunc.identity)) if skips_nan else a
    return _accumulate(ufunc, ravel(x) if axis is None else x, axis or 0, dtype, out)


def _prod(
    skips_nan: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tracer:
    """The factors are taken in turn, as NumPy takes those of an array in C order."""
    over = _reduction(skips_nan, a, axis, keepdims, where)
    x = over.x if over.mask is None else apply("where", over.mask, over.x, over.x.dtype.type(1))
    x = x.astype(np.multiply.reduce(np.empty(0, x.dtype), dtype=_loop_type(x, dtype, out)).dtype)
    kept = [1 if n in over.axes else extent for n, extent in enumerate(x.shape)]
    rows = view_by(np.moveaxis, x, sorted(over.axes), range(len(over.axes)))
    rows = rows.reshape(over.length, *rows.shape[len(over.axes) :])
    if initial is not None or not over.length:
        rows = np.insert(rows, 0, 1 if initial is None else initial, 0)
    products = _accumulate(np.multiply, rows, dtype=x.dtype)
    return over.finish(along(products, 0, -1).reshape(kept), out)


_pair(partial(_running, np.add), np.cumsum, np.nancumsum)
_pair(partial(_running, np.multiply), np.cumprod, np.nancumprod)
_pair(_prod, np.prod, np.nanprod)

_REDUCES: dict[Any, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_or: np.any,
    np.logical_and: np.all,
}


@implements(np.ufunc.reduce)
def _reduce(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
    if ufunc not in _REDUCES:
        refuse(f"call {ufunc.__name__}.reduce")
    if ufunc in (np.add, np.multiply):
        return FUNCTIONS[_REDUCES[ufunc]](array, axis, dtype, **options)
    return FUNCTIONS[_REDUCES[ufunc]](
        array if dtype is None else array.astype(dtype), axis, **options
    )
