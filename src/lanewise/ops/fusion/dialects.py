"""Where the arrays of pandas, Polars, xarray and PyTorch mean something else by NumPy's names.

A Series' `sum` leaves NaN out, `series[0]` looks up a label, and a tensor's `std` divides by
n - 1. A fused function on them must do the same, or refuse.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

_LIBRARIES = "pandas", "polars", "xarray", "torch"
_CLASSES = "Series", "DataFrame", "DataArray", "Variable", "Tensor"

_REDUCTIONS = "sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin"
_SKIPPING_NAN = {name: getattr(np, f"nan{name}") for name in (*_REDUCTIONS, "cumsum", "cumprod")}
_SKIPPING_NAN |= {"amax": np.nanmax, "amin": np.nanmin}
_ELEMENTWISE = "clip", "round", "around", "fix"
# NumPy's functions of these names call the array's own method. Others read its bare values.
_DELEGATED = (
    *_SKIPPING_NAN, *_ELEMENTWISE,
    "any", "all", "flip", "repeat", "squeeze", "take", "transpose", "getitem", "setitem",
)  # fmt: skip


class ValuesAndIndices:
    """The pair that PyTorch gives for a tensor's `max` or `min` along an axis."""


@lru_cache(maxsize=256)
def dialect_of(kind: type) -> str | None:
    """The library of such a class of array, or None for any other class."""
    if kind is ValuesAndIndices:
        return "torch"
    packages = (x.__module__.partition(".")[0] for x in kind.__mro__ if x.__name__ in _CLASSES)
    return next((package for package in packages if package in _LIBRARIES), None)


def is_own_method(member: Any) -> bool:
    """Whether such an array does this by its own rules, and so gives one of its own class."""
    return member.__name__ in _DELEGATED or member is getattr(np.ndarray, member.__name__, None)


def class_of_result(
    kind: type, member: Any, arguments: Sequence[Any], keywords: dict[str, Any]
) -> type:
    is_extreme = member is np.ndarray.max or member is np.ndarray.min
    has_axis = len(arguments) > 1 or "axis" in keywords
    return ValuesAndIndices if is_extreme and has_axis and dialect_of(kind) == "torch" else kind


def _means_the_same_to_torch(
    kind: type, member: Any, others: Sequence[Any], keywords: dict[str, Any]
) -> bool:
    """It is also true of a call that PyTorch would refuse, which then has only one meaning."""
    if member is np.ndarray.var or member is np.ndarray.std:
        return "ddof" in keywords
    if member is np.ndarray.transpose:
        return len(others) != 2 or tuple(others) in ((1, 0), (-1, -2))
    if member is np.ndarray.repeat or member is np.ndarray.flatten:
        return "axis" in keywords or not others
    is_item = member.__name__ == "getitem" and type(others[0]) in (int, slice)
    return not (is_item and kind is ValuesAndIndices)


def counterpart(
    kind: type, member: Any, arguments: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    """NumPy's function for what such an array's method does, and its keywords. None if none is."""
    name, library, (array, *others) = member.__name__, dialect_of(kind), arguments
    if library == "torch":
        # Following PyTorch would make the result depend on whether the trace saw a tensor.
        is_same = _means_the_same_to_torch(kind, member, others, keywords)
        return (member, keywords) if is_same else None
    if library == "xarray":
        if name in ("getitem", "setitem") and type(key := others[0]) is tuple:
            # It takes each array of indices along an axis of its own.
            picks = [item for item in key if type(item) is not slice and item is not ...]
            if len(picks) > 1 and any(map(np.ndim, picks)):
                return None
        axis = others[0] if others else keywords.get("axis")
        scans_each_axis = name.startswith("cum") and axis is None and array.ndim > 1
        return None if scans_each_axis else (_SKIPPING_NAN.get(name, member), keywords)
    if name in _ELEMENTWISE:
        # To pandas, a bound of NaN is no bound.
        has_nan = any(
            type(x) in (float, np.float64) and x != x for x in (*others, *keywords.values())
        )
        return None if has_nan else (member, keywords)
    if library != "pandas" or array.ndim != 1:
        return None
    if name in ("getitem", "setitem"):
        is_mask = getattr(others[0], "dtype", None) == np.bool_
        return (member, keywords) if is_mask else None
    if name in ("any", "all"):
        return (member, keywords) if array.dtype.kind != "f" else None
    if name not in _SKIPPING_NAN or name.startswith("cum") or len(others) > 1:
        return None
    # `np.std` hands the method its own default, which is 0.
    is_unbiased = member is np.ndarray.var or member is np.ndarray.std
    return _SKIPPING_NAN[name], {"ddof": 1} | keywords if is_unbiased else keywords
