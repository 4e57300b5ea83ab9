"""Ufuncs with all their arguments, and the elementwise functions that NumPy builds from them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from lanewise.formats import format_of
from lanewise.kernels.ufuncs import UFUNC_NAMES
from lanewise.ops.fusion.functions.indexing import as_type, checked, with_axes_after
from lanewise.ops.fusion.functions.shapes import MOST_PIECES, along, concatenate, ravel, view_by
from lanewise.ops.fusion.promotion import ufunc_named
from lanewise.ops.fusion.tracer import (
    FUNCTIONS,
    Tracer,
    apply,
    holds_a_tracer,
    implements,
    into,
    refuse,
    traced,
)


@implements(np.ufunc.__call__)
def _ufunc(
    ufunc: np.ufunc,
    *operands: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: str = "K",
    subok: bool = True,
    **others: Any,
) -> Any:
    name = ufunc.__name__
    if name in _OF_UFUNCS and ufunc is ufunc_named(name) and out is None and dtype is None:
        return _OF_UFUNCS[name](*operands)
    if name not in UFUNC_NAMES or ufunc is not ufunc_named(name):
        refuse(
            f"call the ufunc {name}"
            if ufunc is ufunc_named(name)
            else f"call another library's {name}"
        )
    if others:
        refuse(f"give np.{name} {', '.join(others)}=")
    if dtype is not None or casting != "same_kind":
        arrays = [x if type(x) in (int, float) else traced(x) for x in operands]
        types = [x.dtype if type(x) is Tracer else type(x) for x in arrays]
        signature = *[None] * ufunc.nin, None if dtype is None else np.dtype(dtype)
        resolved = ufunc.resolve_dtypes((*types, None), signature=signature, casting=casting)
        operands = tuple(
            as_type(*pair, is_traced=False) for pair in zip(arrays, resolved, strict=False)
        )
    if not any(type(x) is Tracer for x in operands):
        operands = traced(np.asarray(operands[0], np.result_type(*operands))), *operands[1:]
    result = _power(*operands, where=where) if name == "power" else apply(name, *operands)
    if out is None:
        # What NumPy leaves out holds any bits at all.
        return result if where is True else apply("where", where, result, result.dtype.type(0))
    if where is not True and type(out[0]) is Tracer:
        np.empty(0, result.dtype).astype(out[0].dtype, casting=casting)
        result = apply("where", where, result.astype(out[0].dtype), out[0])
    return into(out, result, casting)


@implements(operator.pow)
def _power(base: Any, exponent: Any, *, where: Any = True) -> Tracer:
    """An exponent that is a number has been checked as it was traced."""
    result = apply("power", base, exponent)
    is_array = type(exponent) in (Tracer, list, tuple) or isinstance(exponent, np.ndarray)
    if not (result.dtype.kind == "i" and is_array and traced(exponent).dtype.kind == "i"):
        return result
    is_negative = traced(exponent) < 0
    is_wrong = is_negative if where is True else is_negative & where
    problem = "Integers to negative integer powers are not allowed."
    return checked(result, is_wrong, ValueError, problem)


_OF_UFUNCS: dict[str, Any] = {
    "divmod": lambda a, b: (apply("floor_divide", a, b), apply("remainder", a, b)),
    "conjugate": lambda x: apply("positive", x if x.dtype != bool else x.astype(np.int8)),
}


@implements(np.ufunc.outer)
def _outer_of_ufunc(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    first, second = traced(a), traced(b)
    return _ufunc(ufunc, with_axes_after(first, second.ndim), second, **options)


FUNCTIONS[np.outer] = lambda a, b: _outer_of_ufunc(np.multiply, ravel(a), ravel(b))


@implements(np.where)
def _where(condition: Any, *choices: Any) -> Tracer:
    if len(choices) != 2:
        refuse("list the places where a condition holds", "write np.where(condition, a, b)")
    return apply("where", condition, *choices)


@implements(np.clip, np.ndarray.clip)
def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Tracer:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if type(a) in (int, float):
        a = np.asarray(a)[()]  # np.clip makes an array of it first, so it keeps its own type.
    if type(a) is Tracer and a.dtype.kind in "iu":
        # As in NumPy, a lone bound that lies beyond the type's range clips nothing.
        limits = np.iinfo(a.dtype)
        if high is None and type(low) is int:
            low = low if low > limits.min else limits.min
        if low is None and type(high) is int:
            high = high if high < limits.max else limits.max
    if low is None:
        result = apply("positive", a) if high is None else apply("minimum", a, high)
    else:
        result = apply("maximum", a, low) if high is None else apply("clip", a, low, high)
    return result if out is None else into(out, result)


@implements(np.select)
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tracer:
    conditions = list(map(traced, condlist))
    choices = [x if type(x) in (int, float) else traced(x) for x in (*choicelist, default)]
    *models, last = (np.empty(0, x.dtype) if type(x) is Tracer else x for x in choices)
    dtype = np.select([np.empty(0, x.dtype) for x in conditions], models, last).dtype
    *choices, result = (as_type(x, dtype, is_traced=False) for x in choices)
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        result = apply("where", condition, choice, result)
    return traced(result)


@implements(np.round, np.around, np.ndarray.round)
def _round(a: Tracer, decimals: int = 0, out: Any = None) -> Tracer:
    dtype, decimals = np.round(np.empty(0, a.dtype), decimals).dtype, operator.index(decimals)
    # NumPy multiplies its way up to the power, so a large one has more than one rounding.
    factor = reduce(operator.mul, [10.0] * min(abs(decimals), 400), 1.0)
    if a.dtype.kind in "iu" and decimals >= 0:
        result = a.copy()
    elif decimals == 0:
        result = apply("rint", a)
    elif decimals > 0:
        result = apply("rint", (a * factor).astype(dtype)) / factor
    else:
        quotient = a / factor
        result = (
            apply("rint", quotient if a.dtype.kind in "iu" else quotient.astype(dtype)) * factor
        )
        if dtype.kind in "iu" and dtype.itemsize < 8:
            result = result.astype(np.int64)  # A multiple beyond the type's range wraps in NumPy.
    return result.astype(dtype) if out is None else into(out, result.astype(dtype))


@implements(np.fix)
def _fix(x: Tracer, out: Any = None) -> Any:
    return _ufunc(np.trunc, x, out=None if out is None else (out,))


@implements(np.nan_to_num)
def _nan_to_num(
    x: Tracer, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tracer:
    result = x.copy()
    # NumPy leaves other libraries' floats, such as bfloat16, as they are.
    if np.issubdtype(x.dtype, np.inexact):
        limits = np.finfo(x.dtype)
        for is_special, number in (
            (apply("isnan", x), nan),
            (x == np.inf, limits.max if posinf is None else posinf),
            (x == -np.inf, limits.min if neginf is None else neginf),
        ):
            result = apply("where", is_special, as_type(number, x.dtype, is_traced=False), result)
    result = result.astype(x.dtype, copy=False)
    return x.holding(result.traced_value) if copy or x.is_scalar else x.update(result)


FUNCTIONS[np.isposinf] = lambda x: apply("isinf", x) & (x > 0)
FUNCTIONS[np.isneginf] = lambda x: apply("isinf", x) & (x < 0)


@implements(np.real, np.ndarray.real, np.ndarray.conj, np.ndarray.conjugate)
def _real(val: Tracer) -> Tracer:
    if format_of(val.dtype).kind == "complex":
        refuse("take a complex array apart", "pass its two parts as arguments")
    return val


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    y = b if type(b) in (int, float) else traced(b)
    y = y.astype(np.result_type(y.dtype, 1.0)) if type(y) is Tracer else y * 1.0
    is_finite = apply("isfinite", y) if type(y) is Tracer else bool(np.isfinite(y))
    result = apply("less_equal", abs(a - y), atol + rtol * abs(y)) & is_finite | (a == y)
    return result | ((a != a) & (y != y)) if equal_nan else result


FUNCTIONS[np.allclose] = lambda *arguments, **options: np.all(_isclose(*arguments, **options))


@implements(np.isin)
def _isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    x, tests = traced(element), ravel(test_elements)
    if tests.size > MOST_PIECES:
        found = np.any(x[..., None] == tests, axis=-1)
    else:
        found = reduce(operator.or_, (x == test for test in tests), np.zeros_like(x, bool))
    return ~found if invert else found


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    at = traced(x)
    result: Any = np.zeros_like(at)
    for coefficient in traced(p) if holds_a_tracer(p) else np.asarray(p):
        result = result * at + coefficient
    return result


@implements(np.sinc)
def _sinc(x: Tracer) -> Tracer:
    y = np.pi * x
    y = apply("where", y, y, np.finfo(y.dtype).eps)
    return apply("sin", y) / y


def _triangle(m: Tracer, keeps: Any) -> Tracer:
    rows, columns = np.ogrid[: m.shape[-2 if m.ndim > 1 else -1], : m.shape[-1]]
    return apply("where", keeps(traced(columns) - rows), m, m.dtype.type(0))


FUNCTIONS[np.tril] = lambda m, k=0: _triangle(m, lambda offset: offset <= k)
FUNCTIONS[np.triu] = lambda m, k=0: _triangle(m, lambda offset: offset >= k)


@implements(np.cross)
def _cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    u, v = view_by(np.moveaxis, a, axisa, 0), view_by(np.moveaxis, b, axisb, 0)
    if len(u) != 3 or len(v) != 3:
        refuse("take the cross product of vectors that do not have three components")
    return np.stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tracer:
    x = traced(a)
    np.diff(np.empty((0,) * x.ndim), min(n, 1), axis)
    axis = normalize_axis_index(axis, x.ndim)
    if n and (prepend is not None or append is not None):
        edge = *x.shape[:axis], 1, *x.shape[axis + 1 :]
        parts = [traced(part) for part in (prepend, x, append) if part is not None]
        x = concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = apply("not_equal" if x.dtype == bool else "subtract", later, earlier)
    return x


@implements(np.gradient)
def _gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    x = traced(f)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if any(map(np.ndim, spacings)):
        refuse("take a gradient at uneven coordinates")
    model = np.zeros([min(extent, 3) for extent in x.shape])
    np.gradient(model, *[1.0] * len(spacings), axis=axis, edge_order=edge_order)
    dtype = x.dtype if np.issubdtype(x.dtype, np.inexact) else np.float64
    x = x.astype(dtype) if x.dtype.kind in "iu" else x
    steps = spacings * len(axes) if len(spacings) == 1 else spacings or (1.0,) * len(axes)
    slopes = tuple(_slope(x, *pair, edge_order, dtype) for pair in zip(axes, steps, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(x: Tracer, axis: int, step: Any, edge_order: int, dtype: Any) -> Tracer:
    def at(index: int) -> Tracer:
        return along(x, axis, slice(index, index + 1 or None))

    middle = (along(x, axis, slice(2, None)) - along(x, axis, slice(-2))) / (2.0 * step)
    if edge_order == 1:
        first, last = (at(1) - at(0)) / step, (at(-1) - at(-2)) / step
    else:
        first = -1.5 / step * at(0) + 2.0 / step * at(1) + -0.5 / step * at(2)
        last = 0.5 / step * at(-3) + -2.0 / step * at(-2) + 1.5 / step * at(-1)
    return concatenate([part.astype(dtype) for part in (first, middle, last)], axis, dtype=dtype)


@implements(np.unwrap)
def _unwrap(p: Tracer, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Tracer:
    steps, axis, half = _diff(p, axis=axis), normalize_axis_index(axis, p.ndim), period / 2
    if (dtype := np.result_type(steps.dtype, period)).kind in "iub":
        refuse("unwrap integers by an integer period")
    wrapped = (steps + half) % period - half
    wrapped[(wrapped == -half) & (steps > 0)] = half
    corrections = wrapped - steps
    corrections[abs(steps) < (half if discont is None else discont)] = 0
    later = along(p, axis, slice(1, None)) + corrections.cumsum(axis)
    return concatenate([along(p, axis, slice(1)), later], axis, dtype=dtype)
