"""Bodies that read a table: indexing by arrays, and searching sorted values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from lanewise.formats import Format
from lanewise.kernels.access import storage_type
from lanewise.kernels.body import TableArgument
from lanewise.kernels.floats import decode
from lanewise.lang import (
    I64,
    U64,
    Lanes,
    Pointer,
    Variable,
    any_lane,
    constant,
    gather,
    isnan,
    loop,
    otherwise,
    when,
    where,
    while_,
)

_TracedTable = TableArgument[Lanes, Pointer]
# All lanes compare with one entry at once, so a short table is faster read whole than halved.
_MOST_COUNTED = 64


@dataclass(frozen=True)
class Lookup:
    """Takes an index along each axis of a table, and gives that element, as NumPy's indexing does.

    If the table has a status, an index out of range sets it, and the first element is read instead.
    """

    format: Format
    weight: ClassVar[int] = 32

    def __call__(self, *arguments: Lanes | _TracedTable) -> Lanes:
        *indices, table = arguments
        assert isinstance(table, TableArgument)
        offsets = constant(0, I64)
        for given, extent, stride in zip(indices, table.shape, table.strides, strict=True):
            assert isinstance(given, Lanes)
            index = given.to(I64)
            if given.type.kind == "int":
                index = where(index < 0, index + extent, index)
            for status in table.status:
                is_outside = index.view(U64) >= extent.view(U64)
                with when(any_lane(is_outside), rare=True):
                    status.store(constant(1, I64))
                index = where(is_outside, 0, index)
            offsets += index * stride
        return gather(table.start, offsets, storage_type(self.format))


@dataclass(frozen=True)
class SortedSearch:
    """`np.searchsorted` in a table of at least one value. NaN is above every number."""

    format: Format
    after_equals: bool
    weight: ClassVar[int] = 200

    def __call__(self, stored: Lanes, table: _TracedTable) -> Lanes:
        (extent,), (stride,), x = table.shape, table.strides, self._value(stored)

        def is_passed(position: Lanes) -> Lanes:
            entry = self._value(gather(table.start, position * stride, stored.type))
            return ~self._less(x, entry) if self.after_equals else self._less(entry, x)

        # Every lane halves a range of the same length, so they all finish together.
        first, length = Variable(constant(0, I64, x.width)), Variable(extent)
        with when(extent > _MOST_COUNTED):
            with while_(lambda: length.value > 1):
                half = length.value >> 1
                middle = first.value + half
                first.value = where(is_passed(middle), middle, first.value)
                length.value -= half
            first.value += is_passed(first.value).to(I64)
        with otherwise():
            for position in loop(0, extent):
                first.value = where(is_passed(position), position + 1, first.value)
        return first.value

    def _value(self, stored: Lanes) -> Lanes:
        return decode(stored, self.format) if self.format.kind == "float" else stored

    def _less(self, a: Lanes, b: Lanes) -> Lanes:
        return (a < b) | (isnan(b) & ~isnan(a)) if self.format.kind == "float" else a < b
