"""Index maps: what NumPy's views are, apart from any array's strides."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lanewise.kernels.layout import Layout, Operand

Box = tuple[range, ...]
"""A part of an array or of some work: a range of positions along each axis."""


class MappedAxis(NamedTuple):
    extent: int
    base: int | None = None
    """The axis of the base that it moves along, or None if it repeats one element."""
    step: int = 0


@dataclass(frozen=True)
class IndexMap:
    """Says which element of a base array lies at each position of a view.

    Several axes may move along one axis of the base, as they do after a reshape that splits it.
    """

    base: tuple[int, ...]
    """The base's shape."""
    starts: tuple[int, ...]
    """The index in the base of the view's first element."""
    axes: tuple[MappedAxis, ...]

    @staticmethod
    def of(base: Sequence[int], starts: Iterable[int], axes: Iterable[MappedAxis]) -> IndexMap:
        """An axis of one position is made to move nowhere, so that equal views are equal."""
        plain = (x if x.extent > 1 and x.step else MappedAxis(x.extent) for x in axes)
        return IndexMap(tuple(base), tuple(starts), tuple(plain))

    @staticmethod
    def whole(shape: Sequence[int]) -> IndexMap:
        return IndexMap.placing(shape, range(len(shape)), shape)

    @staticmethod
    def placing(
        base: Sequence[int], places: Iterable[int | None], shape: Sequence[int]
    ) -> IndexMap:
        """The base broadcast to `shape`, with each of its axes at the given place."""
        axes = list(map(MappedAxis, shape))
        for axis, place in enumerate(places):
            if place is not None and base[axis] > 1:
                axes[place] = MappedAxis(shape[place], axis, 1)
        return IndexMap.of(base, [0] * len(base), axes)

    @staticmethod
    def splitting(base: Sequence[int], shape: Sequence[int]) -> IndexMap | None:
        """The view of that shape, if no axis of it runs across two of the base."""
        axes: list[MappedAxis] = []
        number, step = len(base), 1
        for extent in reversed(shape):
            while extent > 1 and (number == len(base) or step == base[number]):
                number, step = number - 1, 1
                if number < 0:
                    return None
            if extent > 1 and base[number] % (step * extent):
                return None
            axes.append(MappedAxis(extent, number, step))
            step *= extent
        is_all = math.prod(shape) == math.prod(base)
        return IndexMap.of(base, [0] * len(base), reversed(axes)) if is_all else None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.axes)

    @cached_property
    def is_whole(self) -> bool:
        return self == IndexMap.whole(self.base)

    @property
    def repeats(self) -> bool:
        """Whether it has more positions than it has elements to show."""
        is_broadcast = any(axis.base is None and axis.extent > 1 for axis in self.axes)
        return is_broadcast or math.prod(self.shape) > math.prod(self.base)

    def then(self, outer: IndexMap) -> IndexMap:
        """The view that `outer` takes of this view."""
        starts = list(self.starts)
        for axis, start in zip(self.axes, outer.starts, strict=True):
            if axis.base is not None:
                starts[axis.base] += start * axis.step
        axes = [
            x
            if x.base is None
            else MappedAxis(x.extent, self.axes[x.base].base, x.step * self.axes[x.base].step)
            for x in outer.axes
        ]
        return IndexMap.of(self.base, starts, axes)

    def sliced(self, ranges: Sequence[range]) -> IndexMap:
        axes = (MappedAxis(len(each), axis, each.step) for axis, each in enumerate(ranges))
        return self.then(IndexMap.of(self.shape, (each.start for each in ranges), axes))

    def span(self, axis: int, box: Box | None = None) -> range:
        """The least range along an axis of the base that holds a box of the view, or all of it."""
        low = high = self.starts[axis]
        for each, positions in zip(self.axes, box or box_of(self.shape), strict=True):
            if each.base == axis:
                ends = positions.start * each.step, (positions.stop - 1) * each.step
                low, high = low + min(ends), high + max(ends)
        return range(low, high + 1)

    def outermost(self, axis: int) -> int | None:
        """The view's axis that takes the longest steps along an axis of the base, if any does."""
        along = [number for number, each in enumerate(self.axes) if each.base == axis]
        return max(along, key=lambda n: (abs(self.axes[n].step), self.axes[n].extent), default=None)

    def within(self, box: Box) -> IndexMap:
        """The same view, of an array that holds only that box of the base."""
        starts = (start - each.start for start, each in zip(self.starts, box, strict=True))
        return IndexMap(tuple(map(len, box)), tuple(starts), self.axes)

    def layout(self, base: Layout) -> Layout:
        strides = (0 if x.base is None else x.step * base.strides[x.base] for x in self.axes)
        return base._replace(shape=self.shape, strides=tuple(strides))

    def base_layout(self, own: Layout) -> Layout | None:
        """A layout of the base in which a view that only splits axes lies as given, if any does."""
        strides = [0] * len(self.base)
        for axis, stride in zip(self.axes, own.strides, strict=True):
            if axis.base is not None and axis.step == 1:
                strides[axis.base] = stride
        base = own._replace(shape=self.base, strides=tuple(strides))
        is_all = own.size == base.size and not any(self.starts)
        return base if is_all and self.layout(base).steps_like(own) else None

    def meets(self, other: IndexMap) -> bool:
        """Whether two views of one base may share an element."""
        for axis, (start, theirs) in enumerate(zip(self.starts, other.starts, strict=True)):
            own, others = self.span(axis), other.span(axis)
            stride = math.gcd(*(x.step for x in self.axes + other.axes if x.base == axis))
            are_apart = own.stop <= others.start or others.stop <= own.start
            if are_apart or (stride and (start - theirs) % stride):
                return False
        return True

    def operand(self, base: Operand) -> Operand:
        offset = sum(n * stride for n, stride in zip(self.starts, base.layout.strides, strict=True))
        return Operand(base.address + offset, self.layout(base.layout))


def box_of(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))
