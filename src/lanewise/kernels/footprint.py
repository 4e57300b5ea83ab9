"""What a part of some work reads and writes.

The work of an operation has axes, as an array has, and a part of it is a box. Each axis of each
array follows one axis of the work, or none. That is bounds inference as in Halide, cut down to
boxes. The planner's tiles, Dask's chunks, xarray's dimensions and export all go by it.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from lanewise.kernels.geometry import AdaptiveAxis, WindowAxis, ceil_divide
from lanewise.kernels.indexing import Box
from lanewise.kernels.layout import Layout


class Reach(NamedTuple):
    """How one axis of an array follows the work."""

    axis: int | None = None
    """The axis of the work. With None every part takes all of it, as of a lookup table."""
    shared_by: int | None = 1
    """How many positions of the work share an element, as those of a block share its scale.

    With None they all share the only one, which is broadcast or is the result of a reduction.
    """
    windows: WindowAxis | AdaptiveAxis | None = None
    """If given, each position of the work reads one of these."""
    width: int = 1
    """How many elements those positions share, as those of a packed block share its bytes."""

    @property
    def moves(self) -> bool:
        """Whether different parts take different elements."""
        return self.axis is not None and self.shared_by is not None

    @property
    def is_same(self) -> bool:
        """Whether each position of the work takes the element at that position."""
        return self == Reach(self.axis) and self.moves

    @property
    def rate(self) -> Fraction | int | None:
        """How many elements it advances for each position of the work, if that is steady."""
        if self.windows is not None:
            return self.windows.stride if isinstance(self.windows, WindowAxis) else None
        if self.shared_by == 1:
            return self.width
        return Fraction(self.width, self.shared_by) if self.shared_by else None

    def elements(self, work: range, extent: int) -> range:
        """Those that a range of the work takes, of an axis that has `extent` of them."""
        if self.axis is None or self.shared_by is None:
            return range(extent)
        if self.windows is not None:
            part = self.windows.part(work.start, work.stop, extent)
            return range(part.start, part.stop)
        first, stop = work.start // self.shared_by, ceil_divide(work.stop, self.shared_by)
        return range(first * self.width, stop * self.width)

    def work_before(self, element: int, extent: int) -> int:
        """How many positions of the work start before an element."""
        if self.windows is not None:
            return self.windows.windows_before(element, extent)
        return -(-element // self.width) * (self.shared_by or 1)


Reaches = tuple[Reach, ...]
"""One for each axis of an array."""


class Footprint(NamedTuple):
    shape: tuple[int, ...]
    """That of the work. It has the axes that a reduction removes, too."""
    units: tuple[int | None, ...]
    """Along each axis, a part starts at a multiple of this. With None it cannot be cut."""
    inputs: tuple[Reaches, ...]
    outputs: tuple[Reaches, ...]
    merges: bool = False
    """Whether an axis that cannot be cut can be reduced in pieces, whose states are then merged."""
    counts_positions: bool = False
    """Whether a result depends on where its elements lie in the whole, as a random draw does."""

    @staticmethod
    def elementwise(
        shape: tuple[int, ...],
        inputs: Sequence[Layout],
        outputs: int,
        input_axes: Sequence[Sequence[int]] | None = None,
    ) -> Footprint:
        """The inputs broadcast by NumPy's rule, or by `input_axes` as in a `Map`."""
        reaches = []
        for number, layout in enumerate(inputs):
            places = input_axes[number] if input_axes else range(-len(layout.shape), 0)
            followed = [
                Reach(len(shape) + place, 1 if extent == shape[place] else None)
                for place, extent in zip(places, layout.shape, strict=False)
            ]
            reaches.append((*followed, *[Reach()] * (len(layout.shape) - len(followed))))
        same = tuple(map(Reach, range(len(shape))))
        return Footprint(shape, (1,) * len(shape), tuple(reaches), (same,) * outputs)

    @staticmethod
    def indivisible(inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Footprint:
        """That of work in which any result may depend on any element."""
        read, written = (tuple((Reach(),) * len(x.shape) for x in xs) for xs in (inputs, outputs))
        return Footprint((), (), read, written)

    @property
    def is_elementwise(self) -> bool:
        """Whether each position takes only that position of each array, or a broadcast element."""
        are_whole = all(len(reaches) == len(self.shape) for reaches in self.outputs)
        written = all(reach.is_same for reaches in self.outputs for reach in reaches)
        read = all(reach.is_same or not reach.moves for each in self.inputs for reach in each)
        return are_whole and written and read and all(unit == 1 for unit in self.units)


def elements_of(reaches: Reaches, work: Box, shape: Sequence[int]) -> Box:
    """The box of an array of that shape that a box of the work takes."""
    return tuple(
        range(extent) if reach.axis is None else reach.elements(work[reach.axis], extent)
        for reach, extent in zip(reaches, shape, strict=True)
    )
