"""Copies of arrays as they are at one moment.

Kernels run only after a fused function has returned. By then it may have changed an array that it
used, so they read a copy that was taken at the use.
"""

from __future__ import annotations

import mmap
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.formats import FORMATS
from lanewise.kernels.cast import Cast
from lanewise.kernels.descriptions import Map
from lanewise.runtime.arrays import evaluate
from lanewise.runtime.libraries import library_of, package_of
from lanewise.runtime.view import View

# To compare a large array with its copy from the last call takes far less than to fill new pages.
_LEAST_KEPT_BYTES = 128 << 10
_KEPT: dict[int, Any] = {}
"""The latest copy of each large NumPy array that is alive, by its `id`. No copy ever changes."""


def snapshot(array: Any, name: str, earlier: Any = None) -> Any:
    """A copy in the array's own library. An `earlier` one is given back if it is still true."""
    if (
        type(array) is not np.ndarray
        or array.nbytes < _LEAST_KEPT_BYTES
        or _is_read_only_file(array)
    ):
        return _copy_of(array, name, earlier)
    if id(array) not in _KEPT:
        weakref.finalize(array, _KEPT.pop, id(array), None)
    copy = _KEPT[id(array)] = _copy_of(array, name, _KEPT.get(id(array)))
    return copy


def _copy_of(array: Any, name: str, earlier: Any) -> Any:
    package = package_of(array.__class__)
    if package == "dask":
        return earlier if earlier is not None and earlier.name == array.name else array.copy()
    if package in ("jax", "jaxlib") or _is_read_only_file(array):
        return array
    view = library_of(array).view(array, name)
    if earlier is not None and _are_equal(view, library_of(earlier).view(earlier, name)):
        return earlier
    layout, values = view.layout, view.array
    if package != "numpy":
        return evaluate(Map(Cast(layout.format, layout.format), (layout.format,)), [values])
    if (memory := _overlapping_memory(view)) is None:
        return values.copy("K")
    return np.ndarray(layout.shape, values.dtype, memory.copy(), -layout.span[0], layout.strides)


def _is_read_only_file(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap) and memoryview(array).readonly


def _overlapping_memory(view: View) -> NDArray[Any] | None:
    """The bytes under a broadcast or sliding view, which are fewer than those of its elements."""
    (low, high), layout = view.layout.span, view.layout
    if high - low >= layout.size * layout.format.size:
        return None
    whole = layout.dense([high - low], FORMATS["uint8"])
    return view._replace(layout=whole, address=view.address + low).as_numpy()


def _are_equal(a: View, b: View) -> bool:
    """Whether they have the same bits. To compare two on a device would make the host wait."""
    if a.device != "cpu" or a.layout._replace(strides=()) != b.layout._replace(strides=()):
        return False
    first, second = _overlapping_memory(a), _overlapping_memory(b)
    if first is None or second is None or a.layout != b.layout:
        first, second = a.as_numpy(), b.as_numpy()
    bits = f"u{first.itemsize}" if first.itemsize <= 8 else first.dtype
    return np.array_equal(first.view(bits), second.view(bits))
