"""Reads lists, columns and other containers as NumPy arrays, unless that would change their sense.

`np.asarray` drops masks and units, and turns nulls into NaN, all in silence. No library is imported
here: a container is known by its attributes, or by the package that its class comes from.
"""

from __future__ import annotations

import inspect
import sys
from collections import UserList, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PLAIN = frozenset(
    {bool, int, float, complex, str, type(None), np.ndarray, *np.sctypeDict.values()}
)
_SEQUENCES = (list, tuple, deque, UserList)
_MASK_OR_UNIT_ATTRIBUTES = frozenset({"mask", "get_mask", "unit", "units", "uncertainty"})
_MAX_RANK = 64  # NumPy's own limit, which also ends the walk of a list that holds itself.


def as_ndarray(container: Any, argument: str) -> NDArray[Any]:
    """As `np.asarray`, but raises `TypeError` where that would lose missing values or units."""
    if type(container) is np.ndarray:
        return container
    refuse_lossy(container, argument)
    if isinstance(container, _SEQUENCES):
        container = _with_items_read(container, argument)
    try:
        array = np.asanyarray(container)
    except ValueError as error:
        raise ValueError(f"{argument} is not an array: {error}") from None
    if array is not container:
        refuse_lossy(array, argument)  # A netCDF variable, for one, reads as a masked array.
    if isinstance(container, _SEQUENCES) and array.dtype == np.float64 and array.size:
        return _unrounded(container, array, argument)
    return np.asarray(array)


def _unrounded(items: Any, floats: NDArray[Any], argument: str) -> NDArray[Any]:
    """NumPy reads integers as floats if some are int64 and some need uint64."""
    if not floats.max() >= 2**63:
        return floats
    if not all(isinstance(x, int | np.integer) for x in np.array(items, object).flat):
        return floats
    if floats.min() < 0:
        raise ValueError(f"{argument} holds integers that neither int64 nor uint64 can hold all of")
    return np.array(items, np.uint64)


def _with_items_read(items: Any, argument: str, depth: int = 0) -> Any:
    """Reads each array in a list by itself, because some show their mask only once read."""
    if depth > _MAX_RANK or _PLAIN.issuperset(map(type, items)):
        return items
    read = []
    for number, item in enumerate(items):
        if isinstance(item, _SEQUENCES):
            item = _with_items_read(item, f"{argument}[{number}]", depth + 1)
        elif hasattr(item, "__array__") and not isinstance(item, np.generic):
            item = as_ndarray(item, f"{argument}[{number}]")
        read.append(item)
    return read


def refuse_lossy(container: Any, argument: str, depth: int = 0) -> None:
    """Raises `TypeError` if the container, or an item of a list, means more than its values."""
    kind = type(container)
    if kind in _PLAIN or depth > _MAX_RANK:
        return
    if isinstance(container, _SEQUENCES):
        if not _PLAIN.issuperset(map(type, container)):
            for number, item in enumerate(container):
                refuse_lossy(item, f"{argument}[{number}]", depth + 1)
    elif is_labelled(container):
        if container.chunks is not None:
            raise TypeError(f"{argument} is a lazy {kind.__name__}, but here it must be in memory")
        refuse_lossy(container.data, argument, depth + 1)
    elif loss := _loss(container):
        raise TypeError(f"{argument} ({_package(kind)}'s {kind.__name__}) {loss}")


def is_labelled(container: Any) -> bool:
    """Whether it is one of xarray's wrappers around another library's array."""
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(container, (xarray.DataArray, xarray.Variable))


def refuse_unaligned(arrays: Sequence[Any], names: Sequence[str], footprint: Any = None) -> None:
    """Raises `ValueError` if pandas' arithmetic would pair other values than the kernels do.

    `footprint()` tells which axes they pair. Without it, NumPy's rule of broadcasting does.
    """
    pandas = sys.modules.get("pandas")
    # While another thread is importing pandas, its module is not yet complete.
    if pandas is None or not hasattr(pandas, "DataFrame"):
        return
    first_seen: dict[int, tuple[str, Any]] = {}
    for number, (name, array) in enumerate(zip(names, arrays, strict=False)):
        if not isinstance(array, (pandas.Series, pandas.DataFrame)):
            continue
        # A Series meets the columns of a DataFrame, so axes are counted from the last.
        by_axis = dict(enumerate(array.axes, -array.ndim))
        if footprint and (work := footprint()).shape:
            pairs = zip(work.inputs[number], array.axes, strict=True)
            by_axis = {reach.axis: labels for reach, labels in pairs if reach.is_same}
        for axis, labels in by_axis.items():
            first, expected = first_seen.setdefault(axis, (name, labels))
            if not labels.equals(expected):
                raise ValueError(
                    f"{name} has other labels than {first}, but Lanewise pairs values by "
                    "position; call pandas' align on them first, or to_numpy"
                )


def has_no_mask_or_unit(container: Any) -> bool:
    """A quick test for an instance of a class that is known to hold only values."""
    return _MASK_OR_UNIT_ATTRIBUTES.isdisjoint(vars(container))


def _loss(container: Any) -> str | None:
    """What a bare array of the container's values would lack, and what to do about it."""
    mask = _attribute(container, "mask")
    if isinstance(mask, np.ndarray | np.generic) or _attribute(container, "get_mask"):
        return "is a masked array, whose mask would be lost; fill it first"
    for package in {_package(base) for base in type(container).__mro__} & _HAS_NULLS.keys():
        if _HAS_NULLS[package](container):
            return "has missing values, which would be read as numbers; fill or drop them first"
    for name in "unit", "units":
        unit = _attribute(container, name)
        if unit is not None and not callable(unit) and str(unit) not in ("", "dimensionless"):
            return f"has the unit {str(unit)!r}, which would be lost; give its bare values"
    if _attribute(container, "uncertainty") is not None:
        return "has an uncertainty, which would be lost; give its bare values"
    return None


def _attribute(container: Any, name: str) -> Any:
    """A true attribute, and not a column or a label that `__getattr__` offers under that name."""
    if inspect.getattr_static(container, name, None) is None:
        return None
    return getattr(container, name, None)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _pandas_has_nulls(container: Any) -> bool:
    """In a column of plain floats NaN is a value, as it is in NumPy."""
    pandas = sys.modules["pandas"]
    if isinstance(container, pandas.DataFrame):
        return any(_pandas_has_nulls(column) for _, column in container.items())
    dtype = getattr(container, "dtype", None)
    nullable = getattr(dtype, "na_value", None) is pandas.NA
    categorical = isinstance(dtype, pandas.CategoricalDtype)
    return (nullable or categorical) and bool(container.isna().any())


def _arrow_has_nulls(container: Any) -> bool:
    columns = getattr(container, "columns", [container])
    # `null_count` would miss a null that lies in a dictionary.
    return any(np.any(column.is_null()) for column in columns if hasattr(column, "is_null"))


def _polars_has_nulls(container: Any) -> bool:
    polars = sys.modules["polars"]
    if isinstance(container, polars.DataFrame):
        return any(map(_polars_has_nulls, container.get_columns()))
    if not isinstance(container, polars.Series):
        return False
    if container.null_count():
        return True
    # NumPy reads a column of arrays or of structs as a matrix, so their insides count too.
    if container.dtype == polars.Struct:
        return _polars_has_nulls(container.struct.unnest())
    return container.dtype == polars.Array and _polars_has_nulls(container.reshape((-1,)))


_HAS_NULLS: dict[str, Callable[[Any], bool]] = {
    "pandas": _pandas_has_nulls,
    "pyarrow": _arrow_has_nulls,
    "polars": _polars_has_nulls,
}
