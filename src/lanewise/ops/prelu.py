"""`prelu`."""

from __future__ import annotations

from typing import Any

from lanewise.formats import FORMATS, Format
from lanewise.kernels.descriptions import Map
from lanewise.kernels.layout import Layout
from lanewise.kernels.prelu import PRelu
from lanewise.ops.arguments import Array, axis_of, check_type
from lanewise.ops.cast import Scalar, float_order
from lanewise.ops.registry import declare

TYPES = [FORMATS[name] for name in ("float16", "bfloat16", "float32", "float64")]


@declare(
    "x",
    "slope",
    axis_names=lambda options: [("rows", "channels"), ("channels",)],
    shape_options=("axis",),
)
def prelu(
    x: Array,
    slope: Array,
    *,
    axis: int | None = None,
    min: float | None = None,
    max: float | None = None,
    out: Any = None,
) -> Map:
    """`x * slope` where the sign bit of `x` is set, else `x`; then clamped to `min` and `max`.

    `slope` is one value, a vector along `axis`, or an array that broadcasts to `x`. `axis`
    defaults to the last for up to two dimensions and must be given for more. `slope`, `min` and
    `max` are cast to the type of `x`. NaN stays NaN.
    """
    low = None if min is None else Scalar.of(min, "min")
    high = None if max is None else Scalar.of(max, "max")
    check_type(x, "x", TYPES, "prelu")
    if slope.format.kind == "complex":
        raise TypeError(f"slope has type {slope.format}, but it must be real")
    input_axes = tuple(range(-len(x.shape), 0)), _slope_axes(x.shape, slope, axis)
    return Map(PRelu(x.format, slope.format), (x.format,), _bounds(x.format, low, high), input_axes)


def _slope_axes(x: tuple[int, ...], slope: Layout, axis: Any) -> tuple[int, ...]:
    """The axes of an array of shape `x` that the slope runs along, counted from the end."""
    rank = len(x)
    axis = None if axis is None else axis_of(axis, rank)
    if slope.size == 1:
        return ()
    if len(slope.shape) == 1:
        if axis is None and rank not in (1, 2):
            raise ValueError(f"axis must be given for a vector slope and x of shape {x}")
        axis = rank - 1 if axis is None else axis
        if slope.shape[0] != x[axis]:
            raise ValueError(f"slope has {slope.size} values, but axis {axis} of x has {x[axis]}")
        return (axis - rank,)
    pairs = zip(reversed(slope.shape), reversed(x), strict=False)
    if len(slope.shape) > rank or any(extent not in (1, wanted) for extent, wanted in pairs):
        raise ValueError(f"slope of shape {slope.shape} does not broadcast to x of shape {x}")
    return tuple(range(-len(slope.shape), 0))


def _bounds(format: Format, low: Scalar | None, high: Scalar | None) -> tuple[int, ...]:
    if low is None and high is None:
        return ()
    infinity = format.max_code + 1
    bounds = (
        (infinity | format.sign_bit) if low is None else low.bits_as(format, "min"),
        infinity if high is None else high.bits_as(format, "max"),
    )
    least, greatest = (float_order(bits, format) for bits in bounds)
    if least is not None and greatest is not None and least > greatest:
        raise ValueError(f"min={low!r} must not be greater than max={high!r}")
    return bounds
