"""`max_pool`, `avg_pool`, `l2_pool` and `sum_pool`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from lanewise.formats import FORMATS, ROUNDINGS, Format, Rounding, format_of
from lanewise.kernels.descriptions import Window
from lanewise.kernels.extremum import extremum
from lanewise.kernels.geometry import WindowAxis
from lanewise.kernels.pooling.armq import ArmQPool
from lanewise.kernels.pooling.floats import Statistic, float_reducer
from lanewise.kernels.pooling.integers import integer_reducer, integer_sum, max_cells
from lanewise.kernels.pooling.maximum import FirstMax
from lanewise.kernels.reducer import Reducer
from lanewise.ops.arguments import Array, check_type, choice, flag, integer
from lanewise.ops.geometry import WindowOptions, Windows, exported_axis_names
from lanewise.ops.registry import Arguments, declare

FLOATS = [FORMATS[name] for name in ("float16", "bfloat16", "float32", "float64")]
NUMBERS = [*FLOATS, *(format for format in FORMATS.values() if format.is_integer)]
TYPES = [*NUMBERS, FORMATS["bool"]]

PerAxis = int | Sequence[int]
OutputSize = int | Sequence[int | None]
Padding = int | Sequence[int | Sequence[int]] | Literal["valid", "same", "same_lower"]


@dataclass(frozen=True)
class ArmQ:
    """Arm Compute Library 17.09's fixed-point arithmetic, bit for bit. It is not a true mean.

    `fractional_bits` is 1 to 6 for int8 (QS8) and 1 to 14 for int16 (QS16).
    """

    fractional_bits: int

    def __post_init__(self) -> None:
        bits = integer(self.fractional_bits, "fractional_bits", 1, 14)
        object.__setattr__(self, "fractional_bits", bits)


def _declare(name: str) -> Callable[[Callable[Arguments, Window]], Callable[Arguments, Any]]:
    return declare("x", axis_names=partial(exported_axis_names, name))


@_declare("max_pool")
def max_pool(
    x: Array,
    size: PerAxis | Literal["global"] | None = None,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    axes: PerAxis | None = None,
    output_size: OutputSize | None = None,
    return_indices: bool = False,
    out: Any = None,
) -> Window:
    """The greatest real cell of each window. Any NaN gives NaN, and +0 is above -0.

    `x` is (batch, channels, *space), or (batch, *space, channels) with `channels_last`, and has
    1 to 3 spatial axes. Or `axes` names the axes to pool, of an array of any rank. `stride`
    defaults to `size`. In place of `size`, `output_size` asks for that many windows (adaptive
    pooling). With `return_indices` the result is a pair: the values, and the row-major position
    within the space of the first cell that holds each.
    """
    check_type(x, "x", TYPES, "max_pool")
    options = size, stride, padding, dilation, ceil_mode, channels_last, axes, output_size
    axes, windows = WindowOptions(*options).resolve(x.shape)
    if flag(return_indices, "return_indices"):
        return Window(FirstMax(x.format), axes, windows)
    return Window(extremum(x.format, greatest=True), axes, windows)


@_declare("avg_pool")
def avg_pool(
    x: Array,
    size: PerAxis | Literal["global"] | None = None,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    axes: PerAxis | None = None,
    output_size: OutputSize | None = None,
    count_padding: bool = True,
    rounding: Rounding | None = None,
    zero_point: int = 0,
    arithmetic: ArmQ | None = None,
    out: Any = None,
) -> Window:
    """The mean of each window, laid out as for `max_pool`.

    The divisor counts real cells, and with `count_padding` the declared padding too. Integers are
    exact, then rounded once by `rounding` (default "nearest_away"); their padding is `zero_point`.
    """
    check_type(x, "x", NUMBERS, "avg_pool")
    options = size, stride, padding, dilation, ceil_mode, channels_last, axes, output_size
    axes, windows = WindowOptions(*options).resolve(x.shape)
    zero_point = integer(zero_point, "zero_point")
    reducer = _sum_reducer("avg_pool", x.format, "mean", windows, rounding, zero_point, arithmetic)
    count_padding = flag(count_padding, "count_padding")
    return Window(reducer, axes, windows, count_padding, parameters=(_as_word(zero_point),))


@_declare("l2_pool")
def l2_pool(
    x: Array,
    size: PerAxis | Literal["global"] | None = None,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    axes: PerAxis | None = None,
    output_size: OutputSize | None = None,
    count_padding: bool = True,
    rounding: Rounding | None = None,
    zero_point: int = 0,
    arithmetic: ArmQ | None = None,
    mean: bool = True,
    out: Any = None,
) -> Window:
    """The root of each window's mean square, with the arguments of `avg_pool`.

    `mean=False` gives the root of the sum of squares, as ONNX and PyTorch do. On integers it is
    taken on `x - zero_point`, which is then added back.
    """
    check_type(x, "x", NUMBERS, "l2_pool")
    options = size, stride, padding, dilation, ceil_mode, channels_last, axes, output_size
    axes, windows = WindowOptions(*options).resolve(x.shape)
    zero_point = integer(zero_point, "zero_point")
    statistic: Statistic = "root_mean_square" if flag(mean, "mean") else "root_sum_square"
    reducer = _sum_reducer(
        "l2_pool", x.format, statistic, windows, rounding, zero_point, arithmetic
    )
    count_padding = flag(count_padding, "count_padding")
    return Window(reducer, axes, windows, count_padding, parameters=(_as_word(zero_point),))


@_declare("sum_pool")
def sum_pool(
    x: Array,
    size: PerAxis | Literal["global"] | None = None,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    *,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    channels_last: bool = False,
    axes: PerAxis | None = None,
    output_size: OutputSize | None = None,
    dtype: Any = None,
    out: Any = None,
) -> Window:
    """The sum of each window's real cells, laid out as for `max_pool`.

    Integers and bool are summed exactly, then cast with saturation to `dtype`, which defaults to
    uint64 for unsigned integers and to int64 for the others. Floats keep their type by default.
    """
    check_type(x, "x", TYPES, "sum_pool")
    options = size, stride, padding, dilation, ceil_mode, channels_last, axes, output_size
    axes, windows = WindowOptions(*options).resolve(x.shape)
    format, sizes = x.format, [window.size for window in windows]
    is_float = format.kind == "float"
    default = format if is_float else FORMATS["uint64" if format.kind == "uint" else "int64"]
    result = default if dtype is None else format_of(dtype)
    if result not in (allowed := FLOATS if is_float else NUMBERS):
        names = ", ".join(each.name for each in allowed)
        raise TypeError(f"dtype={dtype!r} cannot hold a sum of {format}; choose from {names}")
    if is_float:
        return Window(float_reducer(format, "sum", sizes, result), axes, windows)
    cells = _checked_cells("sum_pool", format, "sum", sizes)
    return Window(integer_sum(format, cells, result), axes, windows)


def _checked_cells(name: str, format: Format, statistic: Statistic, sizes: Sequence[int]) -> int:
    if (cells := math.prod(sizes)) > (most := max_cells(format, statistic)):
        raise ValueError(f"size has {cells} cells, but {name} of {format} takes at most {most}")
    return cells


def _as_word(zero_point: int) -> int:
    """A kernel's parameters are int64, so a large uint64 travels as its bits."""
    return zero_point - 2**64 if zero_point >= 2**63 else zero_point


def _sum_reducer(
    name: str,
    format: Format,
    statistic: Statistic,
    windows: Windows,
    rounding: Any,
    zero_point: int,
    arithmetic: Any,
) -> Reducer[Any]:
    sizes = [window.size for window in windows]
    if format.is_integer and arithmetic is None:
        integer(zero_point, "zero_point", format.lowest, format.highest)
        cells = _checked_cells(name, format, statistic, sizes)
        rounding = "nearest_away" if rounding is None else choice(rounding, "rounding", ROUNDINGS)
        return integer_reducer(format, statistic, cells, rounding)
    if rounding is not None or zero_point:
        raise ValueError(
            f"rounding={rounding!r} and zero_point={zero_point} apply only to exact integer "
            f"pooling, not to {arithmetic or format}"
        )
    if arithmetic is None:
        return float_reducer(format, statistic, sizes, format)
    return _arm_reducer(arithmetic, format, statistic, windows)


def _arm_reducer(
    arithmetic: Any, format: Format, statistic: Statistic, windows: Windows
) -> ArmQPool:
    if not isinstance(arithmetic, ArmQ):
        raise TypeError(f"arithmetic={arithmetic!r} must be None or a lanewise.ArmQ")
    if format.name not in ("int8", "int16"):
        raise ValueError(f"arithmetic={arithmetic!r} takes int8 or int16, but x has type {format}")
    integer(arithmetic.fractional_bits, f"for {format}, fractional_bits", 1, 8 * format.size - 2)
    is_dilated = any(isinstance(each, WindowAxis) and each.dilation > 1 for each in windows)
    if len(windows) != 2 or is_dilated or statistic == "root_sum_square":
        raise ValueError(f"arithmetic={arithmetic!r} takes 2-D windows, no dilation and mean=True")
    return ArmQPool(format, arithmetic.fractional_bits, l2=statistic != "mean")
