"""Making arrays. NumPy has no hook for most of these, so the function is handed replacements."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, ClassVar

import numpy as np

from lanewise.formats import FORMATS, Format, format_of
from lanewise.kernels.access import storage_type
from lanewise.kernels.descriptions import Map
from lanewise.lang import Lanes
from lanewise.ops.dispatch import TRACE
from lanewise.ops.fusion.functions.indexing import as_type
from lanewise.ops.fusion.functions.shapes import broadcast, view_by
from lanewise.ops.fusion.trace import MOST_TABLE_BYTES, traced_call
from lanewise.ops.fusion.tracer import (
    FUNCTIONS,
    REPLACEMENTS,
    TYPE_REPLACEMENTS,
    Tracer,
    holds_a_tracer,
    implements,
    made,
    refuse,
    shared_selection,
    traced,
    written_to,
)
from lanewise.ops.open_numbers import OpenNumber


class LookupTable(np.ndarray[Any, Any]):
    """An array that the function has made of known values, and that a tracer can index.

    In all else it is a NumPy array, so Python can use its values.
    """

    number_in_trace: int | None = None
    """Which of the run's tables it is, or is a view or a copy of."""

    def __array_finalize__(self, source: Any) -> None:
        self.number_in_trace = getattr(source, "number_in_trace", None)

    def __setitem__(self, key: Any, values: Any) -> None:
        target: Any = written_to(self) if holds_a_tracer((key, values)) else super()
        target.__setitem__(key, values)

    def __getitem__(self, key: Any) -> Any:
        return traced(self)[key] if holds_a_tracer(key) else super().__getitem__(key)

    def take(self, indices: Any, *arguments: Any, **options: Any) -> Any:
        source: Any = traced(self) if holds_a_tracer(indices) else super()
        return source.take(indices, *arguments, **options)

    def __array_wrap__(self, array: Any, context: Any = None, is_scalar: bool = False) -> Any:
        return array[()] if is_scalar else _as_table(array)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if Tracer in types:
            return NotImplemented
        result = super().__array_function__(function, types, arguments, options)
        return _as_table(result, source=self)


def _as_table(array: Any, source: Any = None) -> Any:
    """A table, or else a tracer if an earlier run has shown that traced values are put in it."""
    if type(array) is not np.ndarray or not array.ndim or (trace := TRACE.get()) is None:
        return array
    table = array.view(LookupTable)
    if isinstance(source, np.ndarray) and np.may_share_memory(source, array):
        # A view is real for as long as its base is, since each must see a write to the other.
        table.number_in_trace = getattr(source, "number_in_trace", None)
        return table
    trace.tables_made += 1
    table.number_in_trace = trace.tables_made
    return traced(array).copy() if trace.tables_made in trace.traced_tables else table


def _replaces(original: Any, function: Callable[..., Any]) -> None:
    REPLACEMENTS[original] = wraps(original)(function)


def _table_maker(original: Any, *arguments: Any, **options: Any) -> Any:
    return _as_table(original(*arguments, **options))


_maker: Any
for _maker in np.arange, np.linspace, np.logspace, np.geomspace, np.fromiter, np.eye, np.identity:
    _replaces(_maker, partial(_table_maker, _maker))


def _filled(shape: Any, fill_value: Any, dtype: Any) -> Any:
    extents = np.empty(shape, np.dtype([])).shape
    trace, dtype = TRACE.get(), np.dtype(dtype)
    is_small = math.prod(extents) * dtype.itemsize <= MOST_TABLE_BYTES
    stays_real = dtype.name not in FORMATS or (is_small and trace.reads_tables)
    if stays_real and not _is_traced(fill_value):
        return _as_table(np.full(shape, fill_value, dtype))
    trace.has_made_an_array = True
    if not _is_traced(fill_value):
        fill_value = np.full(np.shape(fill_value), fill_value, dtype)
    fill = as_type(fill_value, dtype).astype(dtype, copy=False)
    fill.require_whole()
    np.broadcast_to(np.broadcast_to(0, fill.extents), extents)
    return made(broadcast(fill, extents).traced_value)


def _new(value: int, shape: Any, dtype: Any = None, order: str = "C", **where: Any) -> Any:
    """An empty array holds zeros, so that a function that reads it gives the same bits anywhere."""
    return _filled(shape, value, dtype)


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", **where: Any) -> Any:
    fill = traced(fill_value) if _is_traced(fill_value) else np.asarray(fill_value)
    return _filled(shape, fill, dtype or fill.dtype)


def _is_traced(value: Any) -> bool:
    return holds_a_tracer(value) or type(value) is OpenNumber


@implements(np.full_like)
def _full_like(
    a: Tracer,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    **where: Any,
) -> Any:
    result = _filled(a.extents if shape is None else shape, fill_value, dtype or a.dtype)
    if shape is not None or a.selection is None:
        return result
    shared_selection([a, fill_value])
    return a.holding(traced(result).traced_value)


def _like(value: int, a: Tracer, *arguments: Any, **options: Any) -> Any:
    return _full_like(a, value, *arguments, **options)


for _maker, _like_maker, _value in (
    (np.zeros, np.zeros_like, 0),
    (np.empty, np.empty_like, 0),
    (np.ones, np.ones_like, 1),
):
    _replaces(_maker, partial(_new, _value))
    FUNCTIONS[_like_maker] = partial(_like, _value)
_replaces(np.full, partial(_full))


def _converted(original: Any, a: Any, dtype: Any = None, *arguments: Any, **options: Any) -> Any:
    """`np.array`, `np.asarray` and their kin."""
    if not holds_a_tracer(a):
        result = original(a, dtype, *arguments, **options)
        return result if result is a else _as_table(result, source=a)
    x = traced(a) if dtype is None or type(a) is Tracer else _stacked_as(a, dtype)
    x = x.in_dialect_of(None)
    x = x.astype(dtype or x.dtype, copy=bool(options.get("copy", original is np.array)))
    if x.is_scalar:
        x = made(x.traced_value)
    must_be_dense = original in (np.ascontiguousarray, np.asfortranarray) or "order" in options
    if x.storage is getattr(a, "storage", None) and (must_be_dense or arguments):
        # Whether NumPy copies it depends on its strides.
        x = x.twin()
    rank = max(options.get("ndmin", 0), original in (np.ascontiguousarray, np.asfortranarray))
    return view_by(lambda model: model[(None,) * (rank - x.ndim)], x) if x.ndim < rank else x


def _stacked_as(items: Any, dtype: Any) -> Any:
    """Each item goes straight to the type, and not through one that all the items share."""
    if type(items) is Tracer or not holds_a_tracer(items):
        return as_type(items, dtype)
    return traced([_stacked_as(item, dtype) for item in items])


for _maker in np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray:
    _replaces(_maker, partial(_converted, _maker))

FUNCTIONS[np.copy] = lambda a, order="K", subok=False: (
    made(a.traced_value) if a.is_scalar else a.copy()
)
FUNCTIONS[np.astype] = lambda x, dtype, copy=True, device=None: x.astype(dtype, copy=copy)


class _ScalarType(type):
    """That of a subclass of a scalar type, which passes for it but can be called on a tracer."""

    def __call__(cls, *arguments: Any) -> Any:
        if holds_a_tracer(arguments):
            x = traced(*arguments).in_dialect_of(None).astype(cls.__base__, copy=False)
            return x if x.ndim else made(x.traced_value, is_scalar=True)
        return cls.__bases__[0](*arguments)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__bases__)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.__bases__)

    def __eq__(cls, other: object) -> bool:
        return other is cls or bool(other == cls.__base__)

    def __hash__(cls) -> int:
        return hash(cls.__base__)


class _UfuncOfLists:
    """A ufunc whose `reduce` takes a list of tracers, which NumPy would not look into."""

    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc

    def __call__(self, *operands: Any, **options: Any) -> Any:
        return self._ufunc(*operands, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ufunc, name)

    def reduce(self, array: Any, *arguments: Any, **options: Any) -> Any:
        return _taking_lists(self._ufunc.reduce, array, *arguments, **options)


def _taking_lists(function: Any, a: Any, *arguments: Any, **options: Any) -> Any:
    return function(traced(a) if holds_a_tracer(a) else a, *arguments, **options)


# Asking for a format's type would import ml_dtypes, which is slow.
for _type in (np.dtype(name).type for name in FORMATS if hasattr(np, name)):
    if np.dtype(_type).kind in "iuf":
        TYPE_REPLACEMENTS[_type] = _ScalarType(_type.__name__, (_type,), {})
for _ufunc in np.add, np.multiply, np.maximum, np.minimum, np.logical_and, np.logical_or:
    TYPE_REPLACEMENTS[_ufunc] = _UfuncOfLists(_ufunc)
for _name in (
    *("sum", "prod", "mean", "average", "var", "std", "any", "all", "count_nonzero"),
    *("max", "min", "amax", "amin", "ptp", "argmax", "argmin"),
    *("nansum", "nanmean", "nanvar", "nanstd", "nanmax", "nanmin"),
):
    _replaces(getattr(np, _name), partial(_taking_lists, getattr(np, _name)))


@dataclass(frozen=True)
class _Reinterpreted:
    format: Format
    weight: ClassVar[int] = 1

    def __call__(self, stored: Lanes) -> Lanes:
        return stored.view(storage_type(self.format))


@implements(np.ndarray.view)
def _view(a: Tracer, dtype: Any = None) -> Tracer:
    if dtype is None or np.dtype(dtype) == a.dtype:
        whole: Tracer = a[...]
        return whole
    own, format = a.storage.layout, format_of(dtype)
    are_plain = (
        not own.swapped
        and np.dtype(dtype).isnative
        and {own.format.kind, format.kind}.isdisjoint({"complex", "bool"})
    )
    if not are_plain or format.size != own.format.size:
        refuse(f"view {a.dtype} as {np.dtype(dtype)}")
    a.require_whole()
    (value,) = traced_call(
        "view", Map(_Reinterpreted(format), (format,)), (a.traced_value,)
    ).results
    return a.twin(value)


def _asked_of_types(function: Any, *arguments: Any, **options: Any) -> Any:
    models = (np.empty(0, x.dtype) if type(x) is Tracer else x for x in arguments)
    return function(*models, **options)


for _question in np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj, np.common_type:
    FUNCTIONS[_question] = partial(_asked_of_types, _question)
