"""A window kernel's run-time arguments, and how a window is located from them.

Extents and strides are ints when a call is planned, and lanes when a kernel is traced.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeAlias

from lanewise.kernels.geometry import Geometry, adaptive_cells, ceil_divide, interior_windows
from lanewise.kernels.launch import N, P
from lanewise.kernels.layout import Address
from lanewise.lang import I64, MASK, Lanes, Pointer, constant, maximum, minimum, where


class ResultAxis(NamedTuple, Generic[N]):
    """An axis of the results, with its stride in each array."""

    extent: N
    x_stride: N
    out_strides: tuple[N, ...]
    extra_strides: tuple[N, ...] = ()
    """Those of the inputs after the first, which do not vary along the pooled axes."""


class SlidingAxis(NamedTuple, Generic[N]):
    """A pooled axis whose windows have one size and one stride."""

    along: ResultAxis[N]
    cells: N
    size: N
    stride: N
    dilation: N
    before: N
    counted_start: N
    counted_stop: N
    """The divisor counts a window's cells from `counted_start` up to this one."""

    def interior(self) -> tuple[Any, Any]:
        """The first window that touches no padding, and how many such windows there are."""
        return interior_windows(self.cells, self.size, self.stride, self.dilation, self.before)


class UnevenAxis(NamedTuple, Generic[N]):
    """A pooled axis of adaptive pooling, or the part of one that starts at window `first`."""

    along: ResultAxis[N]
    cells: N
    all_cells: N
    all_windows: N
    first: N


PooledAxis: TypeAlias = SlidingAxis[Any] | UnevenAxis[Any]
AnyAxis: TypeAlias = ResultAxis[Any] | PooledAxis


def result_axis(axis: AnyAxis) -> ResultAxis[Any]:
    return axis if isinstance(axis, ResultAxis) else axis.along


class WindowArguments(NamedTuple, Generic[N, P]):
    x: P
    extras: tuple[P, ...]
    outs: tuple[P, ...]
    batch: tuple[ResultAxis[N], ...]
    channels: ResultAxis[N]
    """Of the axes that are not pooled, the one whose elements lie closest together."""
    space: tuple[PooledAxis, ...]
    parameters: tuple[N, ...]

    def with_pooled_axis(self, number: int, **changes: Any) -> WindowArguments[N, P]:
        space = list(self.space)
        space[number] = space[number]._replace(**changes)
        return self._replace(space=tuple(space))

    def with_x_stride(self, number: int, stride: int) -> WindowArguments[N, P]:
        """The same arguments, with a constant for the input's stride along a pooled axis."""
        along = self.space[number].along._replace(x_stride=constant(stride, I64))
        return self.with_pooled_axis(number, along=along)


def bind_window(
    inputs: Sequence[Address],
    outputs: Sequence[Address],
    axes: Sequence[ResultAxis[Any]],
    geometry: Sequence[Geometry[Any]],
    count_padding: bool,
    parameters: tuple[Any, ...],
) -> WindowArguments[Any, Address]:
    """A kernel's arguments. The pooled `axes` come last, and at least one comes before them."""
    *batch, channels = axes[: -len(geometry)]
    space: list[PooledAxis] = []
    for along, g in zip(axes[-len(geometry) :], geometry, strict=True):
        if g.adaptive is not None:
            whole = g.adaptive
            space.append(UnevenAxis(along, g.cells, whole.cells, whole.windows, whole.first))
            continue
        counted = (-g.before, g.cells + g.after) if count_padding else (0, g.cells)
        space.append(SlidingAxis(along, g.cells, g.size, g.stride, g.dilation, g.before, *counted))
    x, *extras = inputs
    return WindowArguments(
        x, tuple(extras), tuple(outputs), tuple(batch), channels, tuple(space), parameters
    )


@dataclass(frozen=True)
class Taps:
    """The cells of one window along one axis. Those from `first` to `stop` are not padding."""

    first: Lanes
    stop: Lanes
    counted: Lanes
    """How many of them the divisor counts."""
    stride: Lanes
    """Bytes from one tap to the next."""
    position_step: Lanes
    unrolled: range | None = None
    """The numbers of the taps, if they are known at compile time."""

    def interior(self, size: Lanes | int) -> Taps:
        """The same taps, known to touch no padding. They are unrolled if `size` is an int."""
        count, unrolled = constant(size, I64), range(size) if isinstance(size, int) else None
        return replace(self, first=constant(0, I64), stop=count, counted=count, unrolled=unrolled)


@dataclass(frozen=True)
class WindowCursor:
    """A window that is being located, one axis after another."""

    x: Pointer
    """The address of its first tap, which may lie in the padding."""
    extras: tuple[Pointer, ...]
    outs: tuple[Pointer, ...]
    position: Lanes
    """The row-major position of that tap among the pooled axes."""
    taps: tuple[Taps, ...] = ()
    """One for each pooled axis along which it has been located so far."""

    def at(self, axis: AnyAxis, index: Lanes) -> WindowCursor:
        if isinstance(axis, ResultAxis):
            pairs = zip(self.extras, axis.extra_strides, strict=True)
            extras = tuple(extra + index * stride for extra, stride in pairs)
            moved = self.with_outs_moved(axis, index)
            return replace(moved, x=self.x + index * axis.x_stride, extras=extras)
        if isinstance(axis, SlidingAxis):
            origin, taps = _sliding_window(axis, index)
        else:
            origin, taps = _uneven_window(axis, index)
        outer = [replace(each, position_step=each.position_step * axis.cells) for each in self.taps]
        return WindowCursor(
            self.x + origin * axis.along.x_stride,
            self.extras,
            self.with_outs_moved(axis.along, index).outs,
            self.position * axis.cells + origin,
            (*outer, taps),
        )

    def with_outs_moved(self, axis: ResultAxis[Lanes], index: Lanes | int) -> WindowCursor:
        pairs = zip(self.outs, axis.out_strides, strict=True)
        return replace(self, outs=tuple(out + stride * index for out, stride in pairs))

    def with_taps(self, number: int, taps: Taps) -> WindowCursor:
        changed = list(self.taps)
        changed[number] = taps
        return replace(self, taps=tuple(changed))

    def is_interior(self, sizes: tuple[int, ...]) -> Lanes:
        """Whether it touches no padding along the axes on which it has been located."""
        result = constant(1, MASK)
        for taps, size in zip(self.taps, sizes, strict=False):
            result &= (taps.stop - taps.first) == size
        return result

    def interior(self, sizes: tuple[int, ...]) -> WindowCursor:
        pairs = zip(self.taps, sizes, strict=False)
        known = tuple(taps.interior(size) for taps, size in pairs)
        return replace(self, taps=known + self.taps[len(sizes) :])


def _sliding_window(axis: SlidingAxis[Lanes], index: Lanes) -> tuple[Lanes, Taps]:
    """The cell of a window's first tap, which is negative in the padding, and its taps."""
    origin = index * axis.stride - axis.before

    def taps_before(cell: Lanes | int) -> Lanes:
        return minimum(ceil_divide(maximum(cell - origin, 0), axis.dilation), axis.size)

    counted = taps_before(axis.counted_stop) - taps_before(axis.counted_start)
    stride = axis.dilation * axis.along.x_stride
    return origin, Taps(taps_before(0), taps_before(axis.cells), counted, stride, axis.dilation)


def _uneven_window(axis: UnevenAxis[Lanes], index: Lanes) -> tuple[Lanes, Taps]:
    part_start, _ = adaptive_cells(axis.first, axis.all_cells, axis.all_windows)
    start, stop = adaptive_cells(axis.first + index, axis.all_cells, axis.all_windows)
    size, one = stop - start, constant(1, I64)
    return start - part_start, Taps(constant(0, I64), size, size, axis.along.x_stride, one)


class WindowGroups:
    """The windows along an axis, in groups of `size` that are computed together.

    Only interior windows are grouped, so a window that touches padding is a group by itself. The
    last full group overlaps the one before it, if the windows do not divide evenly.
    """

    def __init__(self, axis: AnyAxis, size: int) -> None:
        self._size, self.count = size, result_axis(axis).extent
        if size > 1:
            assert isinstance(axis, SlidingAxis)
            self._first_interior, self._interior = axis.interior()
            self._full = (self._interior + (size - 1)) // size
            self.count += self._full - self._interior

    def windows(self, number: Lanes) -> tuple[Lanes, Lanes]:
        """The first window of a group, and how many windows it has."""
        if self._size == 1:
            return number, constant(1, I64)
        inner, size = number - self._first_interior, minimum(self._interior, self._size)
        is_full = (inner >= 0) & (inner < self._full)
        first = self._first_interior + minimum(inner * self._size, self._interior - size)
        alone = where(inner < 0, number, number - self._full + self._interior)
        return where(is_full, first, alone), where(is_full, size, 1)
