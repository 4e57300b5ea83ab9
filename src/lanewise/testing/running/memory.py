"""Arrays between unreadable pages, with poison in every byte that is not an element."""

from __future__ import annotations

import mmap
from collections import deque
from typing import Any, Literal

import numpy as np

from lanewise.peers.base import Array
from lanewise.system import pages
from lanewise.testing.definition.cases import Arrangement

Edge = Literal["end", "start", "neither"]

_GUARD = 16 * mmap.PAGESIZE

# Old buffers are kept alive for a while, so that only the `reuse` check sees an address twice.
_retired: deque[Array] = deque(maxlen=2048)


class Guarded:
    """A poisoned array with an unreadable page at its `edge`, after `overread` spare bytes."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        arrangement: Arrangement,
        edge: Edge,
        poison: int,
        *,
        gap: int = 0,
        overread: int = 0,
        alignment: int = 1,
    ) -> None:
        strides = [step * dtype.itemsize for step in _steps(shape, arrangement, gap)]
        reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
        span = 0 if 0 in shape else sum(map(abs, reaches)) + dtype.itemsize
        room = (span // mmap.PAGESIZE + 4) * mmap.PAGESIZE
        start = {"start": 0, "end": room - span - overread, "neither": mmap.PAGESIZE}[edge]
        start -= start % alignment
        if arrangement == "misaligned":
            start += -1 if edge == "end" else 1
        if span:
            start -= sum(reach for reach in reaches if reach < 0)

        self._mapping = pages.allocate(room + 2 * _GUARD)
        self._bytes = np.frombuffer(self._mapping, np.uint8, room, _GUARD)
        for guard in (-_GUARD, room):
            pages.forbid(self._bytes.ctypes.data + guard, _GUARD)
        self._poison = poison
        self._bytes[:] = poison
        stored = dtype.newbyteorder() if arrangement == "swapped" else dtype
        self.array: Array = np.ndarray(shape, stored, self._bytes, start, strides)

    def read(self) -> Array:
        dtype = self.array.dtype
        return np.array(self.array, dtype if dtype.isnative else dtype.newbyteorder(), order="C")

    def poison(self) -> None:
        size = self.array.dtype.itemsize
        self.array.view(f"V{size}")[...] = np.void(bytes([self._poison]) * size)

    def retire(self) -> int | None:
        """Frees the memory. Gives the offset of the first stray byte written, if there is one."""
        self.poison()
        strays = np.flatnonzero(self._bytes != self._poison)
        pages.discard(self._mapping)
        _retired.append(self.array)
        origin = self.array.ctypes.data - self._bytes.ctypes.data
        return int(strays[0]) - origin if strays.size else None


def _steps(shape: tuple[int, ...], arrangement: Arrangement, gap: int) -> list[int]:
    fastest_first = list(reversed(range(len(shape))))
    if arrangement == "transposed":
        fastest_first.reverse()
    if arrangement == "channels last" and len(shape) > 2:
        fastest_first = [1, *fastest_first[:-2], 0]
    steps = [0] * len(shape)
    step = {"stepped": 2, "reversed": -1}.get(arrangement, 1)
    for axis in fastest_first:
        steps[axis] = step
        step *= shape[axis] + (gap if arrangement == "rows" and axis == fastest_first[0] else 0)
    return steps


def poison_heap(size: int, poison: int) -> None:
    """Makes an output of `size` bytes that a function allocates for itself start as poison."""
    pages.fill_new_allocations(poison)
    # NumPy recycles up to seven small blocks of each size without asking malloc.
    if size <= 1024:
        blocks = [np.full(size, poison, np.uint8) for _ in range(8)]
        blocks.clear()
