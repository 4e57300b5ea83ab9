"""`reduce_max`, `reduce_min` and `reduce_sum`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lanewise.formats import FORMATS, format_of
from lanewise.kernels.access import storage_type
from lanewise.kernels.cast import Cast
from lanewise.kernels.descriptions import Reduce
from lanewise.kernels.exact_sum import exact_sum
from lanewise.kernels.extremum import JoinInitial, extremum
from lanewise.kernels.layout import Layout
from lanewise.kernels.reducer import IntegerSum
from lanewise.kernels.wrappers import OnLoad, OnStore
from lanewise.ops.arguments import Array, axis_of, check_type, flag
from lanewise.ops.cast import Scalar
from lanewise.ops.registry import declare
from lanewise.runtime.libraries.numpy import is_swapped

TYPES = [f for f in FORMATS.values() if f.kind != "complex" and (f.kind != "float" or f.size > 1)]


@declare("x", shape_options=("axis", "keepdims"))
def reduce_max(
    x: Array,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    initial: float | None = None,
    out: Any = None,
) -> Reduce:
    """The greatest value along some axes, or of all. Any NaN gives NaN, and +0 is above -0.

    `initial` joins every result, and is required where there are no elements.
    """
    return _describe("reduce_max", x, axis, keepdims, initial, greatest=True)


@declare("x", shape_options=("axis", "keepdims"))
def reduce_min(
    x: Array,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    initial: float | None = None,
    out: Any = None,
) -> Reduce:
    """The least value along some axes, or of all. Any NaN gives NaN, and -0 is below +0.

    `initial` joins every result, and is required where there are no elements.
    """
    return _describe("reduce_min", x, axis, keepdims, initial, greatest=False)


@declare("x", shape_options=("axis", "keepdims"))
def reduce_sum(
    x: Array,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    dtype: object = None,
    out: Any = None,
) -> Reduce:
    """The sum along some axes, or of all. For floats it is the exact sum, rounded once to `dtype`.

    So no order of additions, target, thread count or chunking changes it. NaN, or both infinities,
    give NaN, and a zero sum is +0. Integers and bool are added as in NumPy, into 64 bits that wrap.
    """
    source = x.format
    if source.kind == "complex":
        raise TypeError(f"x has type {source}, but it must be real; sum its two parts separately")
    axes, keeps = reduced_axes(axis, len(x.shape)), flag(keepdims, "keepdims")
    default = {"float": source, "uint": FORMATS["uint64"]}.get(source.kind, FORMATS["int64"])
    result = default if dtype is None else format_of(dtype)
    if is_swapped(dtype):
        raise TypeError(f"dtype={dtype!r} must have this machine's byte order")
    if result.kind == "float":
        return Reduce(exact_sum(source, result), axes, keeps)
    if source.kind == "float" or not result.is_integer:
        wanted = "a float type" if source.kind == "float" else "an integer or a float type"
        raise TypeError(f"dtype={dtype!r} must be {wanted}, since x has type {source}")
    return Reduce(
        OnLoad(IntegerSum(result, storage_type(result)), Cast(source, result)), axes, keeps
    )


def reduced_axes(axis: Any, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(rank))
    axes = [axis_of(value, rank) for value in (axis if isinstance(axis, tuple) else (axis,))]
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis={axis!r} names an axis twice")
    return tuple(sorted(axes))


def _describe(
    name: str, x: Layout, axis: Any, keepdims: Any, initial: Any, greatest: bool
) -> Reduce:
    check_type(x, "x", TYPES, name)
    axes, keeps = reduced_axes(axis, len(x.shape)), flag(keepdims, "keepdims")
    reducer = extremum(x.format, greatest)
    if initial is not None:
        bits = Scalar.of(initial, "initial").bits_as(x.format, "initial")
        joining = OnStore(reducer, JoinInitial(reducer), reducer.results, parameters=(0,))
        return Reduce(joining, axes, keeps, parameters=(bits,))
    if not math.prod(x.shape[axis] for axis in axes):
        raise ValueError(f"x of shape {x.shape} has no elements along axis={axis!r}; give initial")
    return Reduce(reducer, axes, keeps)
