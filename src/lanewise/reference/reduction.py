"""Reductions: IEEE 754-2019 maximum and minimum, and the exact sum, rounded once."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from lanewise.formats import FORMATS, Format, format_of
from lanewise.reference.bits import FLOATS, Array, codes, from_ranks, operand, ranks
from lanewise.reference.casting import cast

_TYPES = ("bool", *(name for name, format in FORMATS.items() if format.is_integer), *FLOATS)

Axes = int | tuple[int, ...] | None


def reduce_max(
    x: object, axis: Axes = None, *, keepdims: bool = False, initial: Any = None
) -> Array:
    """The greatest value; NaN if there is one."""
    return _extreme(np.maximum, x, axis, keepdims, initial)


def reduce_min(
    x: object, axis: Axes = None, *, keepdims: bool = False, initial: Any = None
) -> Array:
    """The least value; NaN if there is one."""
    return _extreme(np.minimum, x, axis, keepdims, initial)


def _extreme(pick: np.ufunc, x: object, axis: Axes, keepdims: bool, initial: Any) -> Array:
    array, format = operand(x, _TYPES)
    greatest = pick is np.maximum
    start: dict[str, Any] = {}
    if initial is not None:
        start["initial"] = ranks(_fitted(initial, format), nan_is_greatest=greatest)[()]
    ordered = ranks(array, nan_is_greatest=greatest)
    return from_ranks(pick.reduce(ordered, axis, keepdims=keepdims, **start), format)


def _fitted(initial: Any, format: Format) -> Array:
    if format.kind != "float":
        value = np.asarray(initial).item()
        if not (math.isfinite(value) and format.lowest <= int(value) <= format.highest):
            raise ValueError(f"initial={initial!r} does not fit in {format}")
    return cast(initial, format)


# Every float is a whole number of 2^-UNIT, with room below for the 53 bits that frexp gives.
_UNIT = 1074 + 53
_BLOCK = 1 << 20


def reduce_sum(
    x: object, axis: Axes = None, *, keepdims: bool = False, dtype: object = None
) -> Array:
    """Floats are added exactly and rounded once. Integer results wrap."""
    array, source = operand(x, [name for name, each in FORMATS.items() if each.kind != "complex"])
    if source.kind == "bool":
        array = codes(array) != 0
    default = (
        source.name if source.kind == "float" else "uint64" if source.kind == "uint" else "int64"
    )
    result = format_of(default if dtype is None else dtype)
    if result.is_integer and source.kind != "float":
        return np.asarray(array.astype(result.dtype).sum(axis, result.dtype, keepdims=keepdims))
    if result.kind != "float":
        raise TypeError(f"dtype={dtype!r} cannot hold a sum of {source}")

    axes = tuple(range(array.ndim)) if axis is None else normalize_axis_tuple(axis, array.ndim)
    kept = [n for n in range(array.ndim) if n not in axes]
    length = math.prod(array.shape[n] for n in axes)
    rows = array.transpose(*kept, *axes).reshape(math.prod(array.shape[n] for n in kept), length)
    if source.kind == "float":
        rows = cast(rows, "float64")
    sums = cast(np.array([_row_sum(row, result) for row in rows], np.float64), result)
    shape = [
        1 if n in axes else extent for n, extent in enumerate(array.shape) if keepdims or n in kept
    ]
    return sums.reshape(shape)


def _row_sum(row: Array, result: Format) -> float:
    if row.dtype.kind != "f":
        return _rounded(sum(row.tolist()) << _UNIT, result)
    if special := row[~np.isfinite(row)].tolist():
        return float(sum(special))
    blocks = (row[start : start + _BLOCK] for start in range(0, row.size, _BLOCK))
    return _rounded(sum(map(_units, blocks)), result)


def _units(values: Array) -> int:
    """Significands of one exponent are added in halves, so that float64 never has to round."""
    fractions, exponents = np.frexp(values)
    significands, least = np.ldexp(fractions, 53).astype(np.int64), int(exponents.min())
    total = 0
    for shift, half in ((26, significands >> 26), (0, significands & (2**26 - 1))):
        sums = np.bincount(exponents - least, half)
        for step in np.flatnonzero(sums).tolist():
            total += int(sums[step]) << (least + step - 53 + _UNIT + shift)
    return total


def _rounded(units: int, format: Format) -> float:
    """The nearest value with the format's precision, ties to even. It may be too large for it."""
    least_place = 1 - format.bias - format.fraction_bits + _UNIT
    place = max(abs(units).bit_length() - format.fraction_bits - 1, least_place)
    whole, rest = divmod(abs(units), 1 << place)
    if 2 * rest > (1 << place) or (2 * rest == (1 << place) and whole % 2):
        whole += 1
    overflows = whole.bit_length() + place - _UNIT > 1024
    magnitude = math.inf if overflows else math.ldexp(whole, place - _UNIT)
    return -magnitude if units < 0 else magnitude
