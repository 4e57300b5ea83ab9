"""Branches, loops, and the variables that carry values across them.

A block's Python runs once, while tracing. Lanes made inside it are gone after it; what must
outlive it goes in a `Variable`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lanewise.lang.functions import concatenate
from lanewise.lang.lanes import I64, MASK, Lanes, Operand, alike, constant
from lanewise.lang.trace import assign, current, emit, reserve

# The odds that `__builtin_expect` gives. Its intrinsic needs a pass that kernels do not get.
_RARELY = ', !prof !{!"branch_weights", !"expected", i32 1, i32 2000}'


class Variable:
    """A place for lanes of one type and width, read and written through `value`."""

    def __init__(self, initial: Lanes) -> None:
        self._like = initial
        # At a branch LLVM takes a vector apart, lane by lane, unless its width is a power of two.
        self._piece = initial.part_width & -initial.part_width
        count = initial.width // self._piece
        self._slots = [reserve(initial.type.ir(self._piece)) for _ in range(count)]
        self.value = initial

    @property
    def value(self) -> Lanes:
        type, width, piece = self._like.type, self._like.width, self._piece
        loads = (assign(f"load {type.ir(piece)}, ptr {slot}") for slot in self._slots)
        pieces = [Lanes(type, piece, (each,)) for each in loads]
        padding = (1 << (len(pieces) - 1).bit_length()) - len(pieces)
        return concatenate(pieces + pieces[:padding])[:width]

    @value.setter
    def value(self, new: Operand) -> None:
        lanes, piece = constant(new, self._like.type).spread(self._like.width), self._piece
        for start, slot in zip(range(0, lanes.width, piece), self._slots, strict=True):
            emit(f"store {lanes[start : start + piece].typed}, ptr {slot}")


@contextmanager
def when(condition: Lanes, *, rare: bool = False) -> Iterator[None]:
    """Runs the block if one lane's mask is set. A `rare` block is kept out of the hot code."""
    label = current().fresh("when")
    test = constant(condition, MASK).typed
    weights = _RARELY if rare else ""
    emit(f"br {test}, label %{label}, label %{label}.not{weights}", f"{label}:")
    yield
    emit(f"br label %{label}.end", f"{label}.not:", f"br label %{label}.end", f"{label}.end:")


@contextmanager
def otherwise() -> Iterator[None]:
    """Runs the block if the `when` block just before it did not run."""
    body = current().body
    if len(body) < 3 or not body[-3].endswith(".not:"):
        raise TypeError("`otherwise` must follow a `when` block directly")
    ending = body[-2:]
    del body[-2:]
    yield
    emit(*ending)


@contextmanager
def while_(condition: Callable[[], Lanes]) -> Iterator[None]:
    """Repeats the block for as long as the condition, one lane's mask, holds."""
    label = current().fresh("while")
    emit(f"br label %{label}", f"{label}:")
    test = constant(condition(), MASK).typed
    emit(f"br {test}, label %{label}.body, label %{label}.end", f"{label}.body:")
    yield
    emit(f"br label %{label}", f"{label}.end:")


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Lanes]:
    """`range` at run time, for a positive step. It counts in int64 unless given another type."""
    if not isinstance(start, Lanes) and not isinstance(stop, Lanes):
        start = constant(start, I64)
    first, last = alike(start, stop)
    counter = Variable(first)
    with while_(lambda: counter.value < last):
        index = counter.value
        yield index
        counter.value = index + step
