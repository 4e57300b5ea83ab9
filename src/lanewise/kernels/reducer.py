"""A reducer: the arithmetic that turns many elements into one result.

Reductions and pooling windows both take one. The schedule decides which elements meet, and the
reducer decides what happens when they do.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from lanewise.formats import FORMATS, Format
from lanewise.kernels.access import storage_type
from lanewise.lang import Lanes, Pointer, Type, Variable, constant, where

State = TypeVar("State", bound=tuple[Any, ...])
"""What a reducer has gathered so far: a named tuple of lanes, or of other states."""

Order = Literal["any", "by_axis", "row_major"]
"""In which order elements must be merged for the result to have the right bits.

With "by_axis" a window is reduced along its first axis, those results along the next, and so on.
With "row_major" the elements join the state one at a time. Only a window can keep these two.
"""

# How many elements make a subtotal of a long sum. A float32 sum of so many is still within the
# error bound of pooling.
SUBTOTAL_LENGTH = 28
# A whole reduction of up to this many elements is one subtotal, with a bound to suit.
SHORT_LENGTH = 1024


class Elements(NamedTuple):
    """One element for each lane."""

    inputs: tuple[Lanes, ...]
    """The element of each input array, as it is stored."""
    parameters: tuple[Lanes, ...] = ()
    """The call's run-time numbers, such as a zero point, as int64."""
    position: Lanes | None = None
    """In a window, the element's row-major position among the pooled axes."""

    @property
    def stored(self) -> Lanes:
        """The element of the first input."""
        return self.inputs[0]


class Counts(NamedTuple):
    """What a result is divided by, as int64: one lane for all results, or one for each."""

    divisor: Lanes
    """How many elements a mean divides by."""
    padding: Lanes
    """How many of those elements are padding, which the reducer never saw."""
    parameters: tuple[Lanes, ...] = ()
    known_divisor: int | None = None
    """The divisor, if all lanes have the same one and it is known at compile time."""


class Reducer(ABC, Generic[State]):
    """A subclass is a frozen dataclass, because it is part of the key of the compiled code.

    A schedule lifts each element to a state, merges the states, and finishes the last one.
    """

    @property
    @abstractmethod
    def results(self) -> tuple[Format, ...]:
        """The format of each output."""

    @property
    @abstractmethod
    def lane_size(self) -> int:
        """Bytes in one lane of the main field of the state."""

    @property
    def state_size(self) -> int:
        """Bytes in one lane of the whole state. The more it is, the fewer lanes fit registers."""
        return self.lane_size

    @property
    def order(self) -> Order:
        return "any"

    @property
    def idempotent(self) -> bool:
        """Whether it may see an element twice, as a maximum may and a sum may not."""
        return False

    @property
    def unordered(self) -> Reducer[Any] | None:
        """If the order matters, a costlier reducer that gives the same results in any order."""
        return None

    @property
    def gives_positions(self) -> bool:
        """Whether its last result is the `position` of an element."""
        return False

    @abstractmethod
    def identity(self) -> State:
        """One lane of the state that has seen nothing."""

    @abstractmethod
    def lift(self, elements: Elements) -> State: ...

    @abstractmethod
    def merge(self, earlier: State, later: State) -> State: ...

    @abstractmethod
    def finish(self, state: State, counts: Counts) -> tuple[Lanes, ...]:
        """The lanes to store in each output."""

    # A long reduction keeps its unfinished states in memory.

    @property
    def packed_formats(self) -> tuple[Format, ...]:
        """The format of each of the lanes that `pack` gives."""
        raise NotImplementedError(f"{type(self).__name__} does not say how its state is stored")

    def pack(self, state: State) -> tuple[Lanes, ...]:
        return fields_of(state)

    def unpack(self, packed: tuple[Lanes, ...]) -> State:
        remaining = iter(packed)
        return map_state(lambda _: next(remaining), self.identity())

    # A fast reducer may be wrong, provided that it can tell when.

    @property
    def fallback(self) -> Reducer[Any] | None:
        """A slower reducer that is always right, and that packs its state the same way."""
        return None

    def needs_fallback(self, state: State) -> Lanes:
        """Signed integers of `lane_size` bytes, which are not 0 where the state may be wrong."""
        raise NotImplementedError

    # Whether a rounded sum may be wrong is known only once all its parts have been merged.

    @property
    def tally(self) -> Tally[State] | None:
        """The exact state with which a `Reduce` recomputes the results that may be wrong."""
        return None

    def needs_recount(self, state: State) -> Lanes:
        """A mask of the lanes in which `finish` may be wrong."""
        raise NotImplementedError

    # Many elements can be summed in a cheaper way, a few at a time.

    @property
    def subtotal(self) -> Reducer[Any] | None:
        """A cheaper reducer for a few elements.

        Pooling must use it along a window's first axis. A reduction may use it for any elements.
        """
        return None

    def widen(self, state: Any, length: int) -> State:
        """A state of `subtotal`, of up to `length` elements, as a state of this reducer."""
        raise NotImplementedError

    # A reduction can write arrays of its input's shape while it reads.

    @property
    def elementwise_results(self) -> tuple[Format, ...]:
        """The formats of the outputs that have one value for each element. They come first."""
        return ()

    def elementwise(self, elements: Elements) -> tuple[Lanes, ...]:
        """The lanes to store in each of those outputs."""
        return ()


class Tally(ABC, Generic[State]):
    """An exact state for one result, as int64 words in memory, since it is too large for registers.

    It starts as zeros, and two tallies are merged by adding their words. The memory holds the
    tallies of `lanes` results, as a vector for each word.
    """

    @property
    @abstractmethod
    def words(self) -> int: ...

    @abstractmethod
    def can_add(self, state: State) -> Lanes:
        """Where the reducer's state is exact. That of a single element always is."""

    @abstractmethod
    def add(self, memory: Pointer, lanes: int, state: State) -> None:
        """Adds each lane of an exact state to its own tally, or to the only one."""

    @abstractmethod
    def add_elements(
        self, memory: Pointer, lanes: int, states: Iterable[State], width: int
    ) -> None:
        """As `add`, but faster, for a loop over states of `width` lanes that are just lifted."""

    @abstractmethod
    def state(self, memory: Pointer, lanes: int) -> State:
        """A state that the reducer finishes to the right results."""

    @property
    @abstractmethod
    def capacity(self) -> int: ...

    @abstractmethod
    def carry(self, memory: Pointer, lanes: int) -> None:
        """Makes room for `capacity` more states, or for 2^30 tallies that have been carried."""


def fields_of(state: tuple[Any, ...]) -> tuple[Lanes, ...]:
    """All the lanes of a state, in order."""
    nested = (fields_of(field) if isinstance(field, tuple) else (field,) for field in state)
    return tuple(lanes for fields in nested for lanes in fields)


def map_state(function: Callable[..., Any], *states: State) -> State:
    """A state whose every field is `function` of that field of the given states."""
    fields = [
        map_state(function, *same) if isinstance(same[0], tuple) else function(*same)
        for same in zip(*states, strict=True)
    ]
    return tuple.__new__(type(states[0]), fields)


def only_where(mask: Lanes, reducer: Reducer[State], state: State) -> State:
    """The state, but with lanes that have seen nothing where `mask` is not set."""
    return map_state(lambda value, none: where(mask, value, none), state, reducer.identity())


class Accumulator(Generic[State]):
    """A state of `width` lanes that is carried from one iteration of a loop to the next."""

    def __init__(self, initial: State, width: int) -> None:
        self._variables = map_state(lambda lanes: Variable(lanes.spread(width)), initial)

    @property
    def state(self) -> State:
        return map_state(lambda variable: variable.value, self._variables)

    @state.setter
    def state(self, new: State) -> None:
        map_state(lambda variable, lanes: setattr(variable, "value", lanes), self._variables, new)


class Total(NamedTuple):
    value: Lanes


@dataclass(frozen=True)
class IntegerSum(Reducer[Total]):
    """The simplest reducer. It adds in the `accumulator` type and stores `format`. Both wrap."""

    format: Format
    accumulator: Type

    @property
    def results(self) -> tuple[Format, ...]:
        return (self.format,)

    @property
    def lane_size(self) -> int:
        return self.accumulator.size

    @property
    def packed_formats(self) -> tuple[Format, ...]:
        return (FORMATS[repr(self.accumulator)],)

    def identity(self) -> Total:
        return Total(constant(0, self.accumulator))

    def lift(self, elements: Elements) -> Total:
        return Total(elements.stored.to(self.accumulator))

    def merge(self, earlier: Total, later: Total) -> Total:
        return Total(earlier.value + later.value)

    def finish(self, state: Total, counts: Counts) -> tuple[Lanes, ...]:
        return (state.value.to(storage_type(self.format)),)
