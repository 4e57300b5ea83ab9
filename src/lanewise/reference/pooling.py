"""Max, sum, average and L2 pooling. `args` and `geometry` are the arguments of `WindowGrid`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Literal, Protocol

import numpy as np

from lanewise.formats import FORMATS, Format, format_of
from lanewise.reference.armq import FixedPoint
from lanewise.reference.bits import FLOATS, Array, from_ranks, operand, ranks
from lanewise.reference.casting import cast
from lanewise.reference.estimates import (
    Estimate,
    largest_exponent,
    tree_sum,
    widen,
)
from lanewise.reference.rounding import named_rounding, round_halves
from lanewise.reference.windows import GatheredCells, WindowGrid

_NUMBERS = (*FLOATS, *(name for name, format in FORMATS.items() if format.is_integer))
_TYPES = (*_NUMBERS, "bool")

_Statistic = Literal["sum", "mean", "root_mean_square", "root_sum_square"]


class Arithmetic(Protocol):
    @property
    def fractional_bits(self) -> int: ...


def max_pool(
    x: object,
    *args: Any,
    return_indices: bool = False,
    **geometry: Any,
) -> Any:
    """Each window's greatest real cell, and if asked the position of the first that holds it."""
    array, format = operand(x, _TYPES)
    windows = WindowGrid(array.shape, *args, **geometry)

    def reduce(cells: GatheredCells) -> list[Array]:
        best = cells.values.max(axis=0)
        if not return_indices:
            return [best]
        holds = (cells.values == best) & (cells.positions >= 0)
        return [best, np.where(holds, cells.positions, array.size).min(axis=0)]

    ordered = ranks(array, nan_is_greatest=True)
    least = 0 if format.kind == "bool" else np.iinfo(ordered.dtype).min
    best, *indices = windows.map(ordered, least, reduce)
    values = from_ranks(best, format)
    return (values, *indices) if return_indices else values


def avg_pool(
    x: object,
    *args: Any,
    count_padding: bool = True,
    rounding: str | None = None,
    zero_point: int = 0,
    arithmetic: Arithmetic | None = None,
    **geometry: Any,
) -> Array:
    """Σx / D. Of the float results that are right (see `avg_pool_exact`), this is the nearest."""
    array, _ = operand(x)
    windows = WindowGrid(array.shape, *args, **geometry)
    return _pool(array, windows, "mean", count_padding, rounding, zero_point, arithmetic)


def l2_pool(
    x: object,
    *args: Any,
    count_padding: bool = True,
    rounding: str | None = None,
    zero_point: int = 0,
    arithmetic: Arithmetic | None = None,
    mean: bool = True,
    **geometry: Any,
) -> Array:
    """sqrt(Σx² / D), or sqrt(Σx²). For floats, see also `l2_pool_exact`."""
    array, _ = operand(x)
    windows = WindowGrid(array.shape, *args, **geometry)
    return _pool(array, windows, _l2(mean), count_padding, rounding, zero_point, arithmetic)


def sum_pool(x: object, *args: Any, dtype: object = None, **geometry: Any) -> Array:
    """Σx. Integers are exact, then saturate. For floats, see also `sum_pool_exact`."""
    array, format = operand(x, _TYPES)
    if format.kind == "float":
        return sum_pool_exact(array, *args, dtype=dtype, **geometry).rounded()
    default = "uint64" if format.kind == "uint" else "int64"
    result = _sum_format(default if dtype is None else dtype, _NUMBERS)
    terms = _without_overflow(ranks(array, nan_is_greatest=True), format)
    windows = WindowGrid(array.shape, *args, **geometry)
    (totals,) = windows.map(terms, 0, lambda cells: [cells.values.sum(axis=0)])
    totals = totals.astype(object)
    if result.is_integer:
        return np.asarray(totals.clip(result.lowest, result.highest), result.dtype)
    # Python rounds an int to the nearest float64. A narrower type must not be rounded twice.
    to_float = np.vectorize(float if result.size == 8 else _rounded_to_odd, [np.float64])
    return cast(to_float(totals), result, saturate=True)


def sum_pool_exact(x: object, *args: Any, dtype: object = None, **geometry: Any) -> Estimate:
    """What `sum_pool` of floats, with the same arguments, may give."""
    array, format = operand(x, FLOATS)
    result = _sum_format(format if dtype is None else dtype, FLOATS)
    wider = cast(array, "float64") if result.size == 8 else array
    windows = WindowGrid(array.shape, *args, **geometry)
    return replace(_estimate(wider, format_of(wider.dtype), windows, "sum", False), format=result)


def _sum_format(dtype: object, allowed: tuple[str, ...]) -> Format:
    if (format := format_of(dtype)).name not in allowed:
        raise TypeError(f"dtype={dtype!r} is not one of {', '.join(allowed)}")
    return format


def _rounded_to_odd(n: int) -> float:
    dropped = max(abs(n).bit_length() - 53, 0)
    kept, lost = divmod(abs(n), 1 << dropped)
    return math.copysign(math.ldexp(kept | (lost != 0), dropped), n)


def _without_overflow(x: Array, format: Format) -> Array:
    """Integers in which no sum of squares overflows: Python's own, for the wide types."""
    return x.astype(object if format.size >= 4 else np.int64)


def avg_pool_exact(x: object, *args: Any, **options: Any) -> Estimate:
    """What `avg_pool` of floats, with the same arguments, may give."""
    return _exact(x, "mean", *args, **options)


def l2_pool_exact(x: object, *args: Any, mean: bool = True, **options: Any) -> Estimate:
    """What `l2_pool` of floats, with the same arguments, may give."""
    return _exact(x, _l2(mean), *args, **options)


def _l2(mean: bool) -> _Statistic:
    return "root_mean_square" if mean else "root_sum_square"


def _exact(
    x: object,
    statistic: _Statistic,
    *args: Any,
    count_padding: bool = True,
    rounding: str | None = None,
    zero_point: int = 0,
    arithmetic: Arithmetic | None = None,
    **geometry: Any,
) -> Estimate:
    array, format = operand(x, FLOATS)
    _refuse_integer_options(format, rounding, zero_point, arithmetic)
    windows = WindowGrid(array.shape, *args, **geometry)
    return _estimate(array, format, windows, statistic, count_padding)


def _refuse_integer_options(
    format: Format, rounding: str | None, zero_point: int, arithmetic: Arithmetic | None
) -> None:
    if rounding is not None or zero_point or arithmetic is not None:
        raise ValueError(f"rounding, zero_point and arithmetic are for integers, not {format}")


def _divisor(cells: GatheredCells, statistic: _Statistic, count_padding: bool) -> Array:
    if statistic in ("sum", "root_sum_square"):
        return np.ones_like(cells.real)
    return cells.padded if count_padding else cells.real


def _pool(
    x: Array,
    windows: WindowGrid,
    statistic: _Statistic,
    count_padding: bool,
    rounding: str | None,
    zero_point: int,
    arithmetic: Arithmetic | None,
) -> Array:
    _, format = operand(x, _NUMBERS)
    if format.kind == "float":
        _refuse_integer_options(format, rounding, zero_point, arithmetic)
        return _estimate(x, format, windows, statistic, count_padding).rounded()
    mode = named_rounding(rounding, "nearest_away")
    if not format.lowest <= zero_point <= format.highest:
        raise ValueError(f"zero_point={zero_point!r} does not fit in {format}")
    fixed = None if arithmetic is None else FixedPoint(format, arithmetic.fractional_bits)
    if fixed and (len(windows.space) != 2 or windows.dilated or statistic == "root_sum_square"):
        raise ValueError("arithmetic takes 2-D windows, with no dilation and with mean=True")
    if fixed and (rounding is not None or zero_point):
        raise ValueError("arithmetic takes no rounding or zero_point")

    def reduce(cells: GatheredCells) -> list[Array]:
        terms, divisor = cells.values, _divisor(cells, statistic, count_padding)
        if fixed:
            return [(fixed.mean if statistic == "mean" else fixed.root_mean_square)(terms, divisor)]
        if statistic == "mean":
            double = 2 * terms.sum(axis=0)
            halves, remainder = double // divisor, double % divisor
        else:
            quadruple = 4 * (terms * terms).sum(axis=0)
            halves = _integer_root(quadruple // divisor)
            remainder = quadruple - halves * halves * divisor
        return [round_halves(halves + 2 * int(zero_point), remainder != 0, mode)]

    # Measured from the zero point, padding is 0 whether or not it is counted.
    (result,) = windows.map(_without_overflow(x, format) - int(zero_point), 0, reduce)
    return np.asarray(result.clip(format.lowest, format.highest), format.dtype)


def _integer_root(n: Array) -> Array:
    if n.dtype == object:
        return np.asarray(np.frompyfunc(math.isqrt, 1, 1)(n))
    root = np.sqrt(n).astype(np.int64)
    return np.asarray(root - (root * root > n) + ((root + 1) ** 2 <= n))


def _estimate(
    x: Array, format: Format, windows: WindowGrid, statistic: _Statistic, count_padding: bool
) -> Estimate:
    def reduce(cells: GatheredCells) -> list[Array]:
        divisor = _divisor(cells, statistic, count_padding)
        # Each window is scaled to about 1, so that no sum or square leaves the type's range.
        exponent = largest_exponent(cells.values) if format.size == 8 else np.int32(0)
        values = np.ldexp(cells.values, -exponent) if format.size == 8 else cells.values
        if statistic in ("sum", "mean"):
            value, scale = tree_sum(values) / divisor, tree_sum(np.abs(values)) / divisor
        else:
            value = scale = np.sqrt(tree_sum(values * values) / divisor)
        return [np.ldexp(value, exponent), np.ldexp(scale, exponent), cells.real]

    with np.errstate(all="ignore"):
        return Estimate(format, *windows.map(widen(x, format), 0, reduce))
