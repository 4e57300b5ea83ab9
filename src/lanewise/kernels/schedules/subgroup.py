"""Threads of a device that make one result together, and how they merge their states."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

from lanewise.kernels.launch import N
from lanewise.kernels.reducer import Accumulator, Reducer, only_where
from lanewise.lang import (
    I64,
    Lanes,
    Variable,
    clamp,
    constant,
    group_buffer,
    loop,
    minimum,
    when,
    while_,
)
from lanewise.targets.grid import GROUP, Grid, ThreadGrid

# Between two barriers a thread merges this many states, which is all the warps of a CUDA group.
_SHARED_RADIX = 8


class SubgroupShape(NamedTuple, Generic[N]):
    """Both sizes are exponents of two. A subgroup and those interleaved with it fit one group."""

    size_bits: N
    interleaved_bits: N
    """Neighbouring threads belong to this many subgroups in turn, whose cells lie side by side."""


def subgroup_shape(size: int, interleaved: int = 1) -> SubgroupShape[int]:
    assert size * interleaved <= GROUP
    return SubgroupShape(size.bit_length() - 1, interleaved.bit_length() - 1)


def count_threads(shape: SubgroupShape[int], subgroups: int) -> int:
    interleaved = 1 << shape.interleaved_bits
    return (-(-subgroups // interleaved) * interleaved) << shape.size_bits


class Subgroup:
    """One thread's view of its subgroup. Every thread of a group must call the same methods."""

    def __init__(self, grid: Grid, shape: SubgroupShape[Lanes], subgroups: Lanes) -> None:
        assert isinstance(grid, ThreadGrid)
        self._grid, self._slot = grid, grid.thread & (GROUP - 1)
        self._spacing = constant(1, I64) << shape.interleaved_bits
        self.size = constant(1, I64) << shape.size_bits
        turn = grid.thread >> shape.interleaved_bits
        self.rank = turn & (self.size - 1)
        number = (turn >> shape.size_bits) * self._spacing + (grid.thread & (self._spacing - 1))
        # A spare subgroup must reach the barriers too, so it repeats the work of the last one.
        self.number = minimum(number, subgroups - 1)
        self.stores = (self.rank == 0) & (number < subgroups)
        """Whether this is the one thread that holds a result and must store it."""

    def merge_any_order(self, reducer: Reducer[Any], state: Any) -> Any:
        """Gives every thread the merged states of the whole subgroup.

        This is a butterfly: each step doubles how many threads' states a thread has merged. Within
        a warp they go from register to register, and between warps through shared memory.
        """
        grid, total = self._grid, Accumulator(state, 1)
        distance, span = Variable(self._spacing), self._spacing * self.size
        if grid.warp > 1:
            with while_(lambda: distance.value < minimum(span, grid.warp)):
                fields = (grid.exchanged(x, distance.value) for x in reducer.pack(total.state))
                total.state = reducer.merge(total.state, reducer.unpack(tuple(fields)))
                distance.value *= 2
        shared = _SharedStates(reducer, state, GROUP)
        with while_(lambda: distance.value < span):
            shared.store(self._slot, total.state)
            grid.barrier()
            step = distance.value
            for other in loop(step, minimum(step * _SHARED_RADIX, span), step):
                total.state = reducer.merge(total.state, shared.load(self._slot ^ other))
            grid.barrier()
            distance.value *= _SHARED_RADIX
        return total.state

    def merge_sequence(
        self,
        reducer: Reducer[Any],
        state_at: Callable[[Lanes], Any],
        count: Lanes,
        longest: Lanes,
        per_turn: int,
    ) -> Any:
        """Merges `state_at(0)` up to `state_at(count - 1)`, for the subgroup's first thread.

        The threads work out neighbouring states, `per_turn` each at a time. If the order matters,
        they hand those to the first thread, which merges them one by one. `count` is at least 1,
        and `longest` is a bound on it that all subgroups share, so that they meet at each barrier.
        """
        total = Accumulator(reducer.identity(), 1)
        for start in loop(0, longest, self.size * per_turn):
            firsts = [start + self.size * number for number in range(per_turn)]
            # An index past the end is clamped, since a branch would make each load wait.
            states = [state_at(minimum(first + self.rank, count - 1)) for first in firsts]
            if reducer.order != "any":
                self._hand_over(reducer, total, states, [count - first for first in firsts])
                continue
            for first, state in zip(firsts, states, strict=True):
                counted = only_where(first + self.rank < count, reducer, state)
                total.state = reducer.merge(total.state, counted)
        return self.merge_any_order(reducer, total.state) if reducer.order == "any" else total.state

    def _hand_over(
        self, reducer: Reducer[Any], total: Accumulator[Any], states: list[Any], left: list[Lanes]
    ) -> None:
        """Of each of `states`, the first thread merges those of the ranks below `left`."""
        shared = _SharedStates(reducer, states[0], GROUP * len(states))
        slots = [self._slot + GROUP * number for number in range(len(states))]
        for slot, state in zip(slots, states, strict=True):
            shared.store(slot, state)
        self._grid.barrier()
        with when(self.rank == 0):
            for slot, ranks in zip(slots, left, strict=True):
                for rank in loop(0, clamp(ranks, 0, self.size)):
                    theirs = shared.load(slot + rank * self._spacing)
                    total.state = reducer.merge(total.state, theirs)
        # The next turn overwrites the slots.
        self._grid.barrier()


class _SharedStates:
    """Room for `count` states like the one given, in the memory of a group.

    All the merges of a kernel use the same room, so each must end with a barrier.
    """

    def __init__(self, reducer: Reducer[Any], like: Any, count: int) -> None:
        self._reducer = reducer
        types = [field.type for field in reducer.pack(like)]
        self._fields = [
            (group_buffer(f"field{number}", count * type.size), type)
            for number, type in enumerate(types)
        ]

    def store(self, slot: Lanes, state: Any) -> None:
        for (start, type), field in zip(self._fields, self._reducer.pack(state), strict=True):
            (start + slot * type.size).store(field)

    def load(self, slot: Lanes) -> Any:
        fields = ((start + slot * type.size).load(type) for start, type in self._fields)
        return self._reducer.unpack(tuple(fields))
