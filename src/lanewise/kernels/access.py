"""Reading and writing elements as lanes, whatever their stride and byte order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from lanewise.formats import Format
from lanewise.kernels.launch import CACHE_LINE, next_power_of_two, power_of_two
from lanewise.kernels.layout import Layout
from lanewise.lang import (
    I16,
    Lanes,
    Pointer,
    Type,
    byteswap,
    concatenate,
    dialect,
    iota,
    loop,
    maximum,
    minimum,
    where,
)
from lanewise.targets import Target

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

    def load_channels(self, at: Pointer, width: int) -> list[Lanes]:
        """The `step` interleaved arrays of which this is the first."""
        type, count = storage_type(self.format), self.step or 1
        if type.size < 4:
            # LLVM has short sequences for narrow channels, if it sees a single load of them all.
            pixels = at.load(type, width * count)
        else:
            lanes, at = min(width, dialect().vector_bytes // type.size), at.with_ordered_loads()
            starts = range(0, width * count * type.size, lanes * type.size)
            pixels = _joined([(at + start).load(type, lanes) for start in starts])
        return [self.in_byte_order(pixels[n : width * count : count]) for n in range(count)]

    def store_channels(self, at: Pointer, channels: Sequence[Lanes]) -> None:
        count, width = len(channels), channels[0].width
        order = [channel * width + lane for lane in range(width) for channel in range(count)]
        at.store(self.in_byte_order(_joined(channels).shuffle(order)))

    def prefetch(self, at: Pointer, width: int, distance: Lanes | int, level: int = 1) -> None:
        """Prefetches `width` elements from `distance` bytes ahead."""
        if self.step == 1:
            for line in range(0, width * self.format.size, CACHE_LINE):
                (at + (distance + line)).prefetch(level)

    def in_byte_order(self, lanes: Lanes) -> Lanes:
        return byteswap(lanes) if self.swapped else lanes


class Alignment(NamedTuple):
    """How the tiles of an axis move back a few elements, so that their loads straddle no lines.

    Either the first tile is peeled, which adds a tile, or the axis is rotated: the elements that
    the first tile loses before the axis, it takes from the axis's end instead.
    """

    peels: bool = False
    rotated_lanes: int = 0
    """If not 0, the lanes of each load of a rotated axis."""

    @staticmethod
    def of(
        target: Target, accesses: Sequence[Access], tile: int, vector: int, extent: int
    ) -> Alignment:
        """It aligns the first array, and the others move with that. `vector` counts lanes."""
        first, tuning, lanes = accesses[0], target.tuning, min(vector, tile)
        is_long = extent * first.format.size >= tuning.aligned_bytes and not target.is_device
        if not (is_long and tile > 1 and first.step == 1):
            return Alignment()
        are_plain = all(each.step in (0, 1) and each.format.parts == 1 for each in accesses)
        # Only vectors as wide as a cache line come with quick masked stores.
        can_rotate = are_plain and target.vector_bytes >= CACHE_LINE and extent % lanes == 0
        rotates = can_rotate and extent <= tuning.rotated_tiles * tile
        return Alignment(rotated_lanes=lanes) if rotates else Alignment(peels=True)

    def tiles(
        self, first: Access, at: Pointer, tile: int, start: Lanes, stop: Lanes, extent: Lanes
    ) -> Iterator[tuple[Lanes, Callable[[Access], Access]]]:
        """Loops over the tiles of a run, for an axis that starts `at` in the first array.

        Each comes with a function that fits an access to it. The last overlaps the one before.
        """
        lanes = self.rotated_lanes
        if self.peels:
            start, stop = first.aligned_run(at, tile, start, stop, extent)
        for unclamped in loop(start, stop, tile):
            position = minimum(unclamped, extent - tile)
            position = maximum(position, 0) if self.peels else position
            if not lanes:
                yield position, lambda access: access
                continue
            excess = where(extent % lanes == 0, first.misalignment(at, lanes), 0)
            lost = where(position == 0, excess, 0)
            tail = where(lost == 0, 0, extent - lanes + lost)
            yield position - excess, partial(_rotated, piece=lanes, lost=lost, tail=tail)


def _rotated(access: Access, **fields: Any) -> Access:
    return _RotatedAccess(access.format, access.swapped, **fields) if access.step else access


@dataclass(frozen=True, eq=False, kw_only=True)
class _RotatedAccess(Access):
    """Of the first piece, the last `lost` lanes lie at the end of the axis."""

    piece: int
    lost: Lanes
    tail: Lanes
    """Elements from the tile's place to the axis's last piece."""

    def load(self, at: Pointer, stride: Lanes, width: int, adjacent: int = 1) -> Lanes:
        starts = self.lost, self.tail, *range(self.piece, width, self.piece)
        type, size = storage_type(self.format), self.format.size
        head, tail, *others = ((at + start * size).load(type, self.piece) for start in starts)
        return self.in_byte_order(concatenate([where(self._in_head(), head, tail), *others]))

    def store(self, at: Pointer, stride: Lanes, lanes: Lanes) -> None:
        lanes, size, piece = self.in_byte_order(lanes), self.format.size, self.piece
        # With a branch here, LLVM would put off some arithmetic past it, and spill all the loads.
        (at + self.lost * size).store_where(self._in_head(), lanes[:piece])
        (at + self.tail * size).store_where(~self._in_head(), lanes[:piece])
        for start in range(piece, lanes.width, piece):
            (at + start * size).store(lanes[start : start + piece])

    def _in_head(self) -> Lanes:
        return iota(I16, self.piece) < (self.piece - self.lost).to(I16)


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
    numbers = [(offset - low) // width for offset in offsets]
    order = [n * width + offset - starts[n] for n, offset in zip(numbers, offsets, strict=True)]
    return _joined(pieces).shuffle(order)


def _joined(pieces: Sequence[Lanes]) -> Lanes:
    """The last piece is repeated up to a power of two, because LLVM takes other vectors apart."""
    return concatenate([*pieces, *[pieces[-1]] * (next_power_of_two(len(pieces)) - len(pieces))])
