"""`max_pool`, `avg_pool`, `l2_pool` and `sum_pool`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from lanewise.formats import FORMATS, ROUNDINGS, Format, Rounding, format_of
from lanewise.kernels.descriptions import Window
from lanewise.kernels.extremum import extremum
from lanewise.kernels.geometry import AdaptiveAxis, WindowAxis
from lanewise.kernels.pooling.armq import ArmQPool
from lanewise.kernels.pooling.floats import Statistic, float_reducer
from lanewise.kernels.pooling.integers import integer_reducer, integer_sum, max_cells
from lanewise.kernels.pooling.maximum import FirstMax
from lanewise.kernels.reducer import Reducer
from lanewise.ops.arguments import Array, check_type, choice, flag, integer
from lanewise.ops.registry import Arguments, declare

# Far above any real window, and low enough that no product of two overflows an int64.
MAX_STEP = 2**31
MAX_SIZE = 2**40

Windows = tuple[WindowAxis | AdaptiveAxis, ...]


class WindowOptions(NamedTuple):
    """The arguments that all the poolings have, as the user gave them."""

    size: Any
    stride: Any
    padding: Any
    dilation: Any
    ceil_mode: Any
    channels_last: Any
    axes: Any
    output_size: Any

    def resolve(self, shape: Sequence[int]) -> tuple[tuple[int, ...], Windows]:
        """The pooled axes in rising order, and the windows along each."""
        axes = self._pooled_axes(shape)
        space = [shape[axis] for axis in axes]
        if self.size is None and self.output_size is None:
            raise TypeError("give either size or output_size")
        windows = self._sliding(space) if self.output_size is None else self._adaptive(space)
        by_axis = dict(zip(axes, windows, strict=True))
        return tuple(sorted(axes)), tuple(by_axis[axis] for axis in sorted(axes))

    def _pooled_axes(self, shape: Sequence[int]) -> Sequence[int]:
        rank, is_last = len(shape), flag(self.channels_last, "channels_last")
        if self.axes is None:
            if not 3 <= rank <= 5:
                raise ValueError(
                    f"x has shape {shape}, but needs batch, channels and 1 to 3 more axes; for "
                    "any other array, name the axes to pool, as in axes=(0, 1)"
                )
            return range(1, rank - 1) if is_last else range(2, rank)
        if is_last:
            raise ValueError(f"axes={self.axes!r} takes the place of channels_last=True")
        given = _listed_axes(self.axes)
        if not all(-rank <= axis < rank for axis in given):
            raise ValueError(f"axes={self.axes!r} is out of range for x of shape {shape}")
        axes = [axis % rank for axis in given]
        if len(set(axes)) < len(axes):
            raise ValueError(f"axes={self.axes!r} names an axis twice")
        return axes

    def _refuse_ambiguous(self, value: Any, argument: str, rank: int) -> None:
        if rank == 1 and self.axes is None and not isinstance(value, tuple):
            raise ValueError(
                f"{argument}={value!r} is ambiguous for a 3-D x: write {argument}=({value!r},) for "
                "one spatial axis, or name an image's axes, as in axes=(0, 1)"
            )

    def _sliding(self, space: Sequence[int]) -> Windows:
        size, stride, padding, dilation = self.size, self.stride, self.padding, self.dilation
        rank, ceil_mode = len(space), flag(self.ceil_mode, "ceil_mode")
        if isinstance(size, str):
            choice(size, "size", ("global",))
            sizes = [max(cells, 1) for cells in space]
        else:
            self._refuse_ambiguous(size, "size", rank)
            sizes = _per_axis(size, "size", rank, MAX_SIZE)
        strides = sizes if stride is None else _per_axis(stride, "stride", rank, MAX_SIZE)
        dilations = _per_axis(dilation, "dilation", rank, MAX_STEP)
        windows = []
        for axis, cells in enumerate(space):
            margins = _padding(padding, axis, rank)
            window = WindowAxis(sizes[axis], strides[axis], dilations[axis], margins, ceil_mode)
            along = window.geometry(cells)
            if along.outputs < 1 or any(window.empty_window_tests(along)):
                fault = "no output" if along.outputs < 1 else "a window with no real cell"
                raise ValueError(
                    f"size={size!r}, stride={stride!r}, padding={padding!r} and "
                    f"dilation={dilation!r} give {fault} along spatial axis {axis}, which has "
                    f"{cells} cells"
                )
            windows.append(window)
        if math.prod(sizes) >= 2**62:
            raise ValueError(f"size={size!r} must have fewer than 2^62 cells")
        return tuple(windows)

    def _adaptive(self, space: Sequence[int]) -> Windows:
        wanted, rank = self.output_size, len(space)
        unset = {"size": None, "stride": None, "padding": 0, "dilation": 1, "ceil_mode": False}
        for name, default in unset.items():
            if (value := getattr(self, name)) != default:
                raise ValueError(f"{name}={value!r} cannot be given with output_size")
        self._refuse_ambiguous(wanted, "output_size", rank)
        entries = wanted if isinstance(wanted, tuple) else (wanted,) * rank
        _check_length(entries, "output_size", rank)
        windows: list[WindowAxis | AdaptiveAxis] = []
        for axis, (cells, entry) in enumerate(zip(space, entries, strict=True)):
            if cells == 0:
                raise ValueError(f"output_size={wanted!r} needs cells along spatial axis {axis}")
            count = cells if entry is None else integer(entry, "output_size", 1)
            if cells % count == 0:
                windows.append(WindowAxis(cells // count, cells // count))
            elif cells * count < 2**62:
                windows.append(AdaptiveAxis(cells, count, first=0, stop=count))
            else:
                raise ValueError(f"output_size={wanted!r} times {cells} cells must be below 2^62")
        return tuple(windows)


def exported_axis_names(operator: str, options: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """There are two spatial axes, unless an option has another number of entries."""
    if options["output_size"] is not None:
        raise ValueError("output_size cannot be built in without --shape")
    if options["size"] is None:
        raise ValueError(f"{operator} needs --fix size=VALUE")
    if options["axes"] is not None:
        return [_names_around(_listed_axes(options["axes"]))]
    per_axis = (options[name] for name in ("size", "stride", "padding", "dilation"))
    entries = next((option for option in per_axis if isinstance(option, tuple)), (1, 1))
    if not 1 <= len(entries) <= 3:
        raise ValueError(f"{entries} must have an entry for each of 1 to 3 spatial axes")
    space = [f"extent{axis}" for axis in range(len(entries))]
    if options["channels_last"]:
        return [("batch", *space, "channels")]
    return [("batch", "channels", *space)]


def _names_around(axes: Sequence[int]) -> tuple[str, ...]:
    """An array that has these axes, and one more at the end from which they are not counted."""
    if min(axes) < 0 <= max(axes) or max(map(abs, axes)) > 8:
        raise ValueError(f"to be built in, axes={tuple(axes)} must all be 0 to 8, or all -1 to -8")
    places = range(max(axes) + 2) if min(axes) >= 0 else range(min(axes) - 1, 0)
    kept = [place for place in places if place not in axes]
    names = {place: f"batch{number}" for number, place in enumerate(kept)} | {kept[-1]: "channels"}
    names |= {place: f"extent{number}" for number, place in enumerate(sorted(axes))}
    return tuple(names[place] for place in places)


def _listed_axes(value: Any) -> list[int]:
    entries = value if isinstance(value, tuple) else (value,)
    if not 1 <= len(entries) <= 3:
        raise ValueError(f"axes={value!r} must name 1 to 3 axes")
    return [integer(entry, "axes") for entry in entries]


def _per_axis(value: Any, argument: str, rank: int, highest: int) -> list[int]:
    if not isinstance(value, tuple):
        value = (value,) * rank
    _check_length(value, argument, rank)
    return [integer(entry, argument, 1, highest) for entry in value]


def _check_length(value: tuple[Any, ...], argument: str, rank: int) -> None:
    if len(value) != rank:
        raise ValueError(
            f"{argument}={value!r} must have one entry for each of {rank} spatial axes; to pool "
            "other axes, such as those of an image with no batch, name them, as in axes=(0, 1)"
        )


def _padding(value: Any, axis: int, rank: int) -> Any:
    if isinstance(value, str):
        name = choice(value, "padding", ("valid", "same", "same_lower"))
        return (0, 0) if name == "valid" else name
    if isinstance(value, tuple):
        _check_length(value, "padding", rank)
    entry = value[axis] if isinstance(value, tuple) else value
    pair = entry if isinstance(entry, tuple) else (entry, entry)
    if len(pair) != 2:
        raise ValueError(f"padding={value!r} must hold integers or (before, after) pairs")
    return tuple(integer(side, "padding", 0, MAX_SIZE) for side in pair)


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
    overlap = any(isinstance(each, WindowAxis) and each.stride < each.size for each in windows)
    return Window(extremum(x.format, greatest=True, shares_cells=overlap), axes, windows)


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
