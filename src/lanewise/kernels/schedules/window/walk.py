"""The one order in which a window's cells are merged, whichever strategy reads them.

Cells are merged along the first pooled axis, those results along the next, and so on, each from
its start. So whole vectors meet before any lanes are shuffled. A column is what remains of a
window at one tap of the last axis, once the other axes have been merged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from lanewise.kernels.access import Access
from lanewise.kernels.reducer import (
    SUBTOTAL_LENGTH,
    Accumulator,
    Counts,
    Elements,
    Reducer,
    map_state,
)
from lanewise.kernels.schedules.window.axes import Taps, WindowCursor
from lanewise.kernels.transpose import SEGMENT_BYTES, transposed
from lanewise.lang import I64, Lanes, Pointer, constant, dialect, iota, loop, minimum, opaque

State: TypeAlias = Any


class Cell(NamedTuple):
    """A cell of the first lane's window."""

    address: Pointer
    position: Lanes

    def moved(self, taps: Taps, count: Lanes | int) -> Cell:
        return Cell(self.address + taps.stride * count, self.position + taps.position_step * count)


@dataclass(frozen=True)
class CellReader:
    """Loads the same cell of several windows."""

    access: Access
    windows: int
    stride: Lanes
    """Bytes from one window to the next."""
    position_step: Lanes
    parameters: tuple[Lanes, ...]
    extras: tuple[Lanes, ...]
    """The further inputs, with a lane for each result."""
    channels: int = 1
    """How many adjacent elements a cell has. Each takes a lane and gives a result of its own."""

    def read(self, cell: Cell, count: int) -> Elements:
        """For each window in turn, `count` adjacent cells."""
        cells = iota(I64, self.windows * count * self.channels) // self.channels
        positions = cell.position + cells // count * self.position_step + cells % count
        stored = self.access.load(cell.address, self.stride, self.windows, count * self.channels)
        owners = self.lanes_of(window for window in range(self.windows) for _ in range(count))
        extras = (extra.shuffle(owners) for extra in self.extras)
        return Elements((stored, *extras), self.parameters, positions)

    def lanes_of(self, cells: Iterable[int]) -> list[int]:
        """The lanes that hold the channels of these cells."""
        return [cell * self.channels + each for cell in cells for each in range(self.channels)]

    def of_window(self, window: int) -> CellReader:
        extras = tuple(extra.shuffle(self.lanes_of([window])) for extra in self.extras)
        return replace(self, windows=1, extras=extras)


# Merges one tap into a state. None stands for a state that holds nothing yet.
_TapStep = Callable[[State | None, Cell], State]


@dataclass(frozen=True)
class WindowWalk:
    """Reduces one window in each lane. A subclass may get the unrolled columns another way."""

    reducer: Reducer[Any]
    reader: CellReader
    cells_per_load: int = 1
    """How many adjacent cells of each window are loaded as one, to be shuffled apart later."""

    def reduce(self, cursor: WindowCursor) -> tuple[State, tuple[Lanes, ...]]:
        """The final state, with its lanes in any order, and the results."""
        *outer, last = cursor.taps
        cell = Cell(cursor.x, cursor.position)
        if self.reducer.order == "row_major":
            state = self._row_by_row(None, cell, outer, last)
        else:
            state = self._merge_columns(None, cell, outer, last)
        one = constant(1, I64)
        divisor = math.prod((taps.counted for taps in cursor.taps), start=one)
        real = math.prod((taps.stop - taps.first for taps in cursor.taps), start=one)
        known_divisor = math.prod(len(taps.unrolled or ()) for taps in cursor.taps) or None
        counts = Counts(divisor, divisor - real, self.reader.parameters, known_divisor)
        # The order is its own inverse.
        lanes = self.reader.lanes_of(self.window_order)
        return state, self.reducer.finish(map_state(lambda x: x.shuffle(lanes), state), counts)

    @property
    def window_order(self) -> list[int]:
        """Which window each lane holds, once a load has been shuffled apart into columns.

        On AVX2 a shuffle is cheap only within each half of a vector. There the lanes stay in the
        order that such shuffles give, and only the results are put back in order.
        """
        windows = list(range(self.reader.windows))
        is_one_vector = len(windows) * self.reducer.lane_size == dialect().vector_bytes
        takes_pairs_apart = self.cells_per_load == 2 and self.reader.channels == 1
        if not (dialect().shuffles_halves and is_one_vector and takes_pairs_apart):
            return windows
        quarter = len(windows) // 4
        return [window for part in (0, 2, 1, 3) for window in windows[part * quarter :][:quarter]]

    def of_window(self, window: int) -> WindowWalk:
        return replace(self, reader=self.reader.of_window(window))

    def unrolled_columns(self, cell: Cell, outer: list[Taps], last: Taps) -> Iterator[State]:
        """Each column. The last load overlaps the one before it, so as to stay in the window."""
        assert last.unrolled is not None
        count = self.cells_per_load
        for start in last.unrolled[::count]:
            first = min(start, last.unrolled.stop - count)
            yield from self.columns(cell.moved(last, first), outer, count)[start - first :]

    def columns(self, cell: Cell, outer: list[Taps], count: int) -> list[State]:
        """`count` adjacent columns, which are read and merged as one."""
        return self.apart(self.merged(cell, outer, count), count)

    def apart(self, columns: State, count: int) -> list[State]:
        """One state for each column, from a state that has `count` columns of each window."""
        order = self.window_order
        if count == 1 and order == sorted(order):
            return [columns]
        side = SEGMENT_BYTES // self.reducer.lane_size
        is_matrix = self.reader.channels == 1 and min(count, len(order)) >= max(side, 4)
        if is_matrix and not dialect().scalar_lanes:

            def split(x: Lanes) -> list[Lanes]:
                return transposed(
                    lambda row, at: x.shuffle(range(row * count + at, row * count + at + side)),
                    len(order),
                    count,
                )

            fields = map_state(split, columns)
            return [map_state(itemgetter(number), fields) for number in range(count)]

        def column(number: int) -> State:
            lanes = self.reader.lanes_of(window * count + number for window in order)
            # Without `opaque`, LLVM would choose x86's slow horizontal additions.
            return map_state(lambda x: opaque(x.shuffle(lanes)), columns)

        return [column(number) for number in range(count)]

    def merged(self, cell: Cell, outer: list[Taps], count: int) -> State:
        """`count` adjacent cells of each window, each merged along the `outer` axes."""
        if not outer:
            return self.reducer.lift(self.reader.read(cell, count))
        if len(outer) == 1 and self.reducer.subtotal is not None:
            return self._by_subtotals(
                replace(self, reducer=self.reducer.subtotal), cell, outer[0], count
            )

        def step(state: State | None, cell: Cell) -> State:
            return self._merge_all(state, [self.merged(cell, outer[:-1], count)])

        return self._over_taps(None, cell, outer[-1], step, count)

    def _row_by_row(self, state: State | None, cell: Cell, outer: list[Taps], last: Taps) -> State:
        if not outer:
            return self._merge_columns(state, cell, [], last)

        def step(state: State | None, cell: Cell) -> State:
            return self._row_by_row(state, cell, outer[1:], last)

        return self._over_taps(state, cell, outer[0], step)

    def _merge_columns(
        self, state: State | None, cell: Cell, outer: list[Taps], last: Taps
    ) -> State:
        if last.unrolled is not None:
            return self._merge_all(state, self.unrolled_columns(cell, outer, last))

        def step_of(count: int) -> _TapStep:
            return lambda state, cell: self._merge_all(state, self.columns(cell, outer, count))

        # What the widest loads leave over is read by loads of half the width, and so on.
        count = self.cells_per_load
        while count > 1:
            covered = replace(last, stop=last.stop - (last.stop - last.first) % count)
            state = self._over_taps(state, cell, covered, step_of(count), every=count)
            last, count = replace(last, first=covered.stop), count // 2
        return self._over_taps(state, cell, last, step_of(1))

    def _by_subtotals(self, narrow: WindowWalk, cell: Cell, taps: Taps, count: int) -> State:
        def widened(part: Taps) -> State:
            return self.reducer.widen(narrow.merged(cell, [part], count), SUBTOTAL_LENGTH)

        if taps.unrolled is not None:
            starts = range(0, len(taps.unrolled), SUBTOTAL_LENGTH)
            parts = (replace(taps, unrolled=taps.unrolled[at:][:SUBTOTAL_LENGTH]) for at in starts)
            return self._merge_all(None, map(widened, parts))
        total = Accumulator(self.reducer.identity(), self._lanes(count))
        for first in loop(taps.first, taps.stop, SUBTOTAL_LENGTH):
            stop = minimum(first + SUBTOTAL_LENGTH, taps.stop)
            part = widened(replace(taps, first=first, stop=stop))
            total.state = self.reducer.merge(total.state, part)
        return total.state

    def _over_taps(
        self,
        state: State | None,
        cell: Cell,
        taps: Taps,
        step: _TapStep,
        count: int = 1,
        every: int = 1,
    ) -> State:
        """Applies `step` at each tap, to a state that has `count` cells of each window."""
        if taps.unrolled is not None:
            for tap in taps.unrolled:
                state = step(state, cell.moved(taps, tap))
            return state
        total = Accumulator(state or self.reducer.identity(), self._lanes(count))
        for index in loop(taps.first, taps.stop, every):
            total.state = step(total.state, cell.moved(taps, index))
        return total.state

    def _lanes(self, count: int) -> int:
        return self.reader.windows * count * self.reader.channels

    def _merge_all(self, state: State | None, later: Iterable[State]) -> State:
        for each in later:
            state = each if state is None else self.reducer.merge(state, each)
        return state
