"""Where each GGUF type keeps the parts of a block, and how they are written and read."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from lanewise.kernels.access import Access
from lanewise.kernels.floats import FLOAT16, decode
from lanewise.lang import (
    F32,
    I8,
    I32,
    U8,
    U16,
    U32,
    Lanes,
    Pointer,
    concatenate,
    constant,
    mask_bits,
)
from lanewise.lang.functions import regroup
from lanewise.schemes import GgufScheme


class BitPlane(NamedTuple):
    """Some bits of every code in a block.

    The first `run` codes take the lowest bits of `run` bytes, and the next `run` codes the bits
    above those. When these bytes are full, the next ones follow.
    """

    offset: int
    lowest_bit: int
    bits: int
    run: int

    def place(self, element: int) -> tuple[int, int]:
        """The byte that holds an element's bits, and how far up in it they lie."""
        group, within = divmod(element, self.run * 8 // self.bits)
        return self.offset + group * self.run + within % self.run, within // self.run * self.bits


class Fields(NamedTuple):
    """The offsets of a block's parts, in bytes."""

    planes: tuple[BitPlane, ...]
    scale: int = 0
    """A float16. The float16 of an asymmetric type's origins follows it."""
    multiples: int | None = None
    """In a k-quant, each sub-block's small integers, by which it multiplies those two."""


FIELDS = {
    "q8_0": Fields((BitPlane(2, 0, 8, 32),)),
    "q4_0": Fields((BitPlane(2, 0, 4, 16),)),
    "q5_0": Fields((BitPlane(6, 0, 4, 16), BitPlane(2, 4, 1, 1))),
    "q5_1": Fields((BitPlane(8, 0, 4, 16), BitPlane(4, 4, 1, 1))),
    "q4_k": Fields((BitPlane(16, 0, 4, 32),), multiples=4),
    "q5_k": Fields((BitPlane(48, 0, 4, 32), BitPlane(16, 4, 1, 32)), multiples=4),
    "q6_k": Fields((BitPlane(0, 0, 4, 64), BitPlane(128, 4, 2, 32)), scale=208, multiples=192),
}


def code_bias(scheme: GgufScheme) -> int:
    """What is added to a code to store it. Only q8_0 uses two's complement."""
    return 0 if scheme.bits == 8 else -scheme.code_range[0]


@dataclass(frozen=True)
class StoredBlock:
    """The bytes of one block."""

    scheme: GgufScheme
    access: Access
    start: Pointer
    stride: Lanes

    @property
    def _fields(self) -> Fields:
        return FIELDS[self.scheme.name]

    def write_scales(self, scales: list[Lanes], multiples: list[Lanes]) -> None:
        """Each list has the steps' entry, and then the origins' if the type is asymmetric."""
        self._write(self._fields.scale, regroup(concatenate(scales), U8))
        offset = self._fields.multiples
        if offset is None:
            return
        if self.scheme.symmetric:
            self._write(offset, multiples[0])
            return
        # The first four of each kind have a byte of their own, whose two spare bits hold the top
        # of one of the last four. The rest of those share four more bytes.
        steps, origins = multiples
        for number, each in enumerate(multiples):
            self._write(offset + 4 * number, each[:4] | (each[4:] >> 4 << 6))
        self._write(offset + 8, (steps[4:] & 15) | (origins[4:] << 4))

    def write_codes(self, codes: Pointer) -> None:
        """`codes` has a byte for each element."""
        for offset, lowest_bit, bits, run in self._fields.planes:
            if run == 1:
                is_set = (codes.load(U8, self.scheme.length) & (1 << lowest_bit)) != 0
                self._write(offset, regroup(mask_bits(is_set).to(U32), U8))
                continue
            for first in range(0, self.scheme.length, run * 8 // bits):
                runs = [(codes + first + n * run).load(U8, run) for n in range(8 // bits)]
                kept = [(each >> lowest_bit) & ((1 << bits) - 1) for each in runs]
                packed = reduce(operator.or_, (each << (n * bits) for n, each in enumerate(kept)))
                self._write(offset + first * bits // 8, packed)

    def read_grids(self) -> list[Lanes]:
        """Each sub-block's step, and then its origin if the type is asymmetric."""
        scheme, (_, at, offset) = self.scheme, self._fields
        halves = regroup(self._read(at, 2 if scheme.symmetric else 4), U16)
        scales = [decode(halves[n], FLOAT16) for n in range(halves.width)]
        if offset is None:
            return scales
        if scheme.symmetric:
            return [scales[0] * self._read(offset, scheme.sub_blocks).view(I8).to(F32)]
        shared, grids = self._read(offset + 8, 4), []
        for number, low in enumerate((shared & 15, shared >> 4)):
            own = self._read(offset + 4 * number, 4)
            multiples = concatenate([own & 63, low | (own >> 6 << 4)])
            grids.append(scales[number] * multiples.to(I32).to(F32))
        return [grids[0], -grids[1]]

    def read_codes(self, elements: range) -> Lanes:
        """The codes of some neighbouring elements, as float32."""
        pieces = []
        for plane in self._fields.planes:
            places, shifts = zip(*map(plane.place, elements), strict=True)
            first = min(places)
            stored = self._read(first, max(places) + 1 - first)
            stored = stored.shuffle([place - first for place in places])
            if plane.bits == 8:
                return stored.view(I8).to(F32)
            shifted = stored.to(I32) >> concatenate([constant(shift, I32) for shift in shifts])
            pieces.append((shifted & ((1 << plane.bits) - 1)) << plane.lowest_bit)
        return (reduce(operator.or_, pieces) - code_bias(self.scheme)).to(F32)

    def _write(self, offset: int, stored: Lanes) -> None:
        self.access.store(self._at(offset), self.stride, stored)

    def _read(self, offset: int, count: int) -> Lanes:
        return self.access.load(self._at(offset), self.stride, count)

    def _at(self, offset: int) -> Pointer:
        return self.start + self.access.stride(self.stride) * offset
