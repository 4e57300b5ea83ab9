"""Transposing a small matrix in vector registers."""

from __future__ import annotations

from collections.abc import Callable

from lanewise.lang import Lanes, concatenate, opaque

# Every vector unit can interleave two vectors cheaply within each segment of this many bytes.
SEGMENT_BYTES = 16


def transposed(segment_at: Callable[[int, int], Lanes], rows: int, columns: int) -> list[Lanes]:
    """The columns of a matrix, of which `segment_at(row, column)` gives a segment's worth of lanes.

    Both extents are powers of two, and at least a segment long. Whole segments are first put in the
    vectors where they belong, which loads can do by themselves. No lane then leaves its segment.
    """
    side, result = segment_at(0, 0).width, []
    for column in range(0, columns, side):
        vectors = [
            concatenate([segment_at(row, column) for row in range(first, rows, side)])
            for first in range(side)
        ]
        # A perfect shuffle, repeated once for each bit of an index, swaps the rows and columns.
        for _ in range(side.bit_length() - 1):
            pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
            vectors = [_interleaved(a, b, side, half) for a, b in pairs for half in (0, 1)]
        result += vectors
    return result


def _interleaved(a: Lanes, b: Lanes, side: int, half: int) -> Lanes:
    """In each segment, the low or high half of `a`'s lanes taking turns with those of `b`."""
    lanes = [lane for lane in range(a.width) if lane % side // (side // 2) == half]
    order = [lane + offset for lane in lanes for offset in (0, a.width)]
    return opaque(concatenate([a, b]).shuffle(order))
