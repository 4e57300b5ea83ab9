"""Reducers made from other reducers: with elementwise work joined on, or cut into stages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from lanewise.formats import FORMATS, Format
from lanewise.kernels.body import Body, apply_body
from lanewise.kernels.reducer import SHORT_LENGTH, Counts, Elements, Order, Reducer, Tally
from lanewise.lang import (
    I64,
    U8,
    Lanes,
    Variable,
    any_lane,
    constant,
    loop,
    redone,
    stack_buffer,
    when,
)


@dataclass(frozen=True)
class Wrapper(Reducer[Any]):
    """Does just what `inner` does. Each subclass changes one step."""

    inner: Reducer[Any]

    @property
    def results(self) -> tuple[Format, ...]:
        return self.inner.results

    @property
    def lane_size(self) -> int:
        return self.inner.lane_size

    @property
    def state_size(self) -> int:
        return self.inner.state_size

    @property
    def order(self) -> Order:
        return self.inner.order

    @property
    def idempotent(self) -> bool:
        return self.inner.idempotent

    @property
    def gives_positions(self) -> bool:
        return self.inner.gives_positions

    @property
    def packed_formats(self) -> tuple[Format, ...]:
        return self.inner.packed_formats

    @property
    def elementwise_results(self) -> tuple[Format, ...]:
        return self.inner.elementwise_results

    @property
    def fallback(self) -> Reducer[Any] | None:
        return None if self.inner.fallback is None else replace(self, inner=self.inner.fallback)

    @property
    def unordered(self) -> Reducer[Any] | None:
        return None if self.inner.unordered is None else replace(self, inner=self.inner.unordered)

    @property
    def subtotal(self) -> Reducer[Any] | None:
        return None if self.inner.subtotal is None else replace(self, inner=self.inner.subtotal)

    @property
    def tally(self) -> Tally[Any] | None:
        return self.inner.tally

    def needs_recount(self, state: Any) -> Lanes:
        return self.inner.needs_recount(state)

    def identity(self) -> Any:
        return self.inner.identity()

    def lift(self, elements: Elements) -> Any:
        return self.inner.lift(elements)

    def merge(self, earlier: Any, later: Any) -> Any:
        return self.inner.merge(earlier, later)

    def finish(self, state: Any, counts: Counts) -> tuple[Lanes, ...]:
        return self.inner.finish(state, counts)

    def pack(self, state: Any) -> tuple[Lanes, ...]:
        return self.inner.pack(state)

    def unpack(self, packed: tuple[Lanes, ...]) -> Any:
        return self.inner.unpack(packed)

    def needs_fallback(self, state: Any) -> Lanes:
        return self.inner.needs_fallback(state)

    def widen(self, state: Any, length: int) -> Any:
        return self.inner.widen(state, length)

    def elementwise(self, elements: Elements) -> tuple[Lanes, ...]:
        return self.inner.elementwise(elements)


@dataclass(frozen=True)
class OnLoad(Wrapper):
    """Reduces what an elementwise body makes of the inputs."""

    body: Body
    parameters: tuple[int, ...] = ()
    """Which of the call's parameters the body takes, after the inputs."""
    written: tuple[Format, ...] = ()
    """The formats of the body's last values, which are also written out. A window writes none."""

    @property
    def elementwise_results(self) -> tuple[Format, ...]:
        return self.written

    def lift(self, elements: Elements) -> Any:
        return self.inner.lift(elements._replace(inputs=self._values(elements)))

    def elementwise(self, elements: Elements) -> tuple[Lanes, ...]:
        # LLVM finds that this is the work of `lift` over again, and does it once.
        return self._values(elements)[-len(self.written) :] if self.written else ()

    def _values(self, elements: Elements) -> tuple[Lanes, ...]:
        parameters = [elements.parameters[number] for number in self.parameters]
        return apply_body(self.body, *elements.inputs, *parameters)


@dataclass(frozen=True)
class OnStore(Wrapper):
    """Stores what an elementwise body makes of the results."""

    body: Body
    formats: tuple[Format, ...]
    parameters: tuple[int, ...] = ()
    """Which of the call's parameters the body takes, after the results."""

    @property
    def results(self) -> tuple[Format, ...]:
        return self.formats

    def finish(self, state: Any, counts: Counts) -> tuple[Lanes, ...]:
        parameters = [counts.parameters[number] for number in self.parameters]
        return apply_body(self.body, *self.inner.finish(state, counts), *parameters)


@dataclass(frozen=True)
class Unrolled:
    """A body that reduces its operands, which are the few slices of an axis."""

    reducer: Reducer[Any]
    length: int

    @property
    def weight(self) -> int:
        return 8 * self.length

    def __call__(self, *operands: Lanes) -> tuple[Lanes, ...]:
        whole, width = self.reducer, max(x.width for x in operands)
        terms, fast = [x.spread(width) for x in operands], whole.subtotal or whole
        state = reduce(fast.merge, (fast.lift(Elements((x,))) for x in terms))
        state = state if fast is whole else whole.widen(state, self.length)
        return tuple(redone(whole.needs_recount(state), self._finish(state), self._recount, *terms))

    def _recount(self, *terms: Lanes) -> tuple[Lanes, ...]:
        tally = self.reducer.tally
        assert tally is not None
        memory, size = stack_buffer(8 * tally.words), terms[0].type.size
        spilled = stack_buffer(size * len(terms))
        for number, term in enumerate(terms):
            (spilled + size * number).store(term)
        for word in loop(0, tally.words):
            (memory + word * 8).store(constant(0, I64))
        for offset in loop(0, size * len(terms), size):
            term = (spilled + offset).load(terms[0].type)
            tally.add(memory, 1, self.reducer.lift(Elements((term,))))
        return self._finish(tally.state(memory, 1))

    def _finish(self, state: Any) -> tuple[Lanes, ...]:
        return self.reducer.finish(state, Counts(constant(self.length, I64), constant(0, I64)))


@dataclass(frozen=True)
class Repositioned:
    """An `OnStore` body that turns positions in a box of the pooled axes into ones in the whole."""

    inner_axes: int
    """How many of the last axes need their index worked out, which takes a division."""

    @staticmethod
    def of(box: Sequence[range], cells: Sequence[int]) -> tuple[Repositioned, tuple[int, ...]]:
        """The body and its parameters: the box's first position, and its extents and steps."""
        steps = [math.prod(cells[axis + 1 :]) for axis in range(len(cells))]
        first = sum(each.start * step for each, step in zip(box, steps, strict=True))
        if list(map(len, box[1:])) == list(cells[1:]):
            return Repositioned(0), (first, 1)
        return Repositioned(len(box) - 1), (first, *map(len, box[1:]), *steps)

    def __call__(self, values: Lanes, within: Lanes, first: Lanes, *sizes: Lanes) -> Any:
        extents, (outer_step, *steps) = sizes[: self.inner_axes], sizes[self.inner_axes :]
        positions = first
        for extent, step in zip(reversed(extents), reversed(steps), strict=True):
            positions, within = within % extent * step + positions, within // extent
        return values, within * outer_step + positions


@dataclass(frozen=True)
class Unfinished(Wrapper):
    """Stores its state in place of its results, for a later stage to take up."""

    @property
    def results(self) -> tuple[Format, ...]:
        return self.packed_formats

    @property
    def tally(self) -> None:
        return None

    def finish(self, state: Any, counts: Counts) -> tuple[Lanes, ...]:
        return self.pack(state)


@dataclass(frozen=True)
class Resumed(Wrapper):
    """Its inputs are the states that an `Unfinished` reducer has stored."""

    @property
    def elementwise_results(self) -> tuple[Format, ...]:
        return ()

    @property
    def subtotal(self) -> None:
        """The cheaper reducer takes elements, and these inputs are states."""
        return None

    def lift(self, elements: Elements) -> Any:
        return self.unpack(elements.inputs)

    def elementwise(self, elements: Elements) -> tuple[Lanes, ...]:
        return ()


@dataclass(frozen=True)
class Short(Wrapper):
    """A reduction of at most `SHORT_LENGTH` elements, as one subtotal. That is its `inner`."""

    whole: Reducer[Any]

    @property
    def results(self) -> tuple[Format, ...]:
        return self.whole.results

    def needs_recount(self, state: Any) -> Lanes:
        # The subtotal's own test is much cheaper, and nearly always enough.
        in_doubt = Variable(self.inner.needs_recount(state))
        with when(any_lane(in_doubt.value), rare=True):
            in_doubt.value = self.whole.needs_recount(self.whole.widen(state, SHORT_LENGTH))
        return in_doubt.value

    def finish(self, state: Any, counts: Counts) -> tuple[Lanes, ...]:
        return self.whole.finish(self.whole.widen(state, SHORT_LENGTH), counts)


class Flagged(Wrapper):
    """Stores one more result, a byte that is 1 where the others may be wrong."""

    @property
    def results(self) -> tuple[Format, ...]:
        return (*self.inner.results, FORMATS["uint8"])

    def finish(self, state: Any, counts: Counts) -> tuple[Lanes, ...]:
        return (*self.inner.finish(state, counts), self.needs_recount(state).to(U8))
