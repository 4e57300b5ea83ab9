"""Reading and writing elements as lanes, whatever their stride and byte order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lanewise.formats import Format
from lanewise.kernels.launch import CACHE_LINE, next_power_of_two, power_of_two
from lanewise.kernels.layout import Layout
from lanewise.lang import Lanes, Pointer, Type, byteswap, concatenate, dialect, where

SHUFFLED_STEPS = (-1, 2, 3, 4)
"""At these strides, loading whole vectors and shuffling them beats loading each element."""


def storage_type(format: Format) -> Type:
    """The lanes that hold a format as it is stored. A complex number takes two lanes."""
    bits = 8 * format.part.size
    if format.part.kind == "float" and bits >= 32:
        return Type("float", bits)
    return Type("int" if format.kind == "int" else "uint", bits)


@dataclass(frozen=True)
class Access:
    format: Format
    swapped: bool = False
    step: int | None = 1
    """The stride between lanes, in elements, or None if it is known only at run time."""

    @staticmethod
    def of(layout: Layout, stride: int, steps: tuple[int, ...] = (1,)) -> Access:
        """Access along `stride`, specialised if it is one of `steps` elements."""
        known = (step for step in steps if step * layout.format.size == stride)
        return Access(layout.format, layout.swapped, next(known, None))

    def stride(self, given: Lanes) -> Lanes | int:
        """Bytes from one lane to the next: a constant if known, else the one given."""
        return given if self.step is None else self.step * self.format.size

    def misalignment(self, at: Pointer, width: int) -> Lanes:
        """How many elements `at` lies past a place from which no load straddles a cache line."""
        size = self.format.size
        return (at.address & (min(width * size, CACHE_LINE) - 1)) // size

    def aligned_run(
        self, first: Pointer, tile: int, start: Lanes, stop: Lanes, extent: Lanes
    ) -> tuple[Lanes, Lanes]:
        """A run of an axis, moved back until the loads of its tiles straddle no cache lines.

        `first` is the start of the axis. All its runs move alike, so they still cover it, but the
        first one now starts before it. The caller clamps that tile.
        """
        excess = self.misalignment(first, tile)
        return start - excess, where(stop == extent, stop, stop - excess)

    def load(self, at: Pointer, stride: Lanes, width: int, adjacent: int = 1) -> Lanes:
        """Loads `adjacent` neighbouring elements from each of `width` places, a stride apart."""
        type, count = storage_type(self.format), adjacent * self.format.parts
        if self.step == adjacent:
            lanes = at.load(type, width * count)
        elif self.step == 0:
            lanes = at.load(type, count).shuffle(list(range(count)) * width)
        elif self.step in SHUFFLED_STEPS and count == 1 and not dialect().scalar_lanes:
            lanes = _picked(at, type, [lane * self.step for lane in range(width)])
        else:
            places = (at + self.stride(stride) * lane for lane in range(width))
            lanes = concatenate([place.load(type, count) for place in places])
        return self.in_byte_order(lanes)

    def store(self, at: Pointer, stride: Lanes, lanes: Lanes) -> None:
        lanes, parts = self.in_byte_order(lanes), self.format.parts
        if self.step == 1:
            at.store(lanes)
            return
        for lane in range(lanes.width // parts):
            (at + self.stride(stride) * lane).store(lanes[lane * parts : (lane + 1) * parts])

    def prefetch(self, at: Pointer, width: int, distance: Lanes | int, level: int = 1) -> None:
        """Prefetches `width` elements from `distance` bytes ahead."""
        if self.step == 1:
            for line in range(0, width * self.format.size, CACHE_LINE):
                (at + (distance + line)).prefetch(level)

    def in_byte_order(self, lanes: Lanes) -> Lanes:
        return byteswap(lanes) if self.swapped else lanes


@dataclass(frozen=True)
class PixelAccess(Access):
    """Each position is a pixel of a few channels, which are too few to fill a vector by themselves.

    The lanes hold every channel of the pixels in turn. They are padded to a power of two, because
    LLVM takes other vectors apart. `step` is from pixel to pixel.
    """

    channels: int = 1
    channel_step: int = 1

    def load(self, at: Pointer, stride: Lanes, width: int, adjacent: int = 1) -> Lanes:
        offsets = self._offsets(width)
        padding = width * next_power_of_two(self.channels) - len(offsets)
        offsets += offsets[len(offsets) - padding :]
        return self.in_byte_order(_picked(at, storage_type(self.format), offsets))

    def store(self, at: Pointer, stride: Lanes, lanes: Lanes) -> None:
        lanes, width = self.in_byte_order(lanes), lanes.width // next_power_of_two(self.channels)
        offsets = self._offsets(width)
        run = width if offsets == list(range(len(offsets))) else 1
        for lane in range(0, len(offsets), run):
            (at + offsets[lane] * self.format.size).store(lanes[lane : lane + run])

    def _offsets(self, width: int) -> list[int]:
        assert self.step is not None
        channels = [channel * self.channel_step for channel in range(self.channels)]
        return [pixel * self.step + channel for pixel in range(width) for channel in channels]


def _picked(at: Pointer, type: Type, offsets: Sequence[int]) -> Lanes:
    """The elements at some offsets near one another. No load reaches past the first or the last."""
    low, stop = min(offsets), max(offsets) + 1
    width = power_of_two(min(stop - low, dialect().vector_bytes // type.size))
    starts = [min(start, stop - width) for start in range(low, stop, width)]
    pieces = [(at + start * type.size).load(type, width) for start in starts]
    pieces += pieces[-1:] * (next_power_of_two(len(pieces)) - len(pieces))
    numbers = [(offset - low) // width for offset in offsets]
    order = [n * width + offset - starts[n] for n, offset in zip(numbers, offsets, strict=True)]
    return concatenate(pieces).shuffle(order)
