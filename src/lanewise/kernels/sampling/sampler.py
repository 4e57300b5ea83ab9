"""What a distribution must say of itself: a fast step that may defer, and a step that settles.

The fast step runs on every element, so it handles only the usual case, and defers the rest: a far
tail, a rejected attempt, an estimate too near a step. On a CPU those wait in a queue, so that they
too are settled a whole vector at a time.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lanewise.formats import Format
from lanewise.kernels.cast import Cast
from lanewise.kernels.sampling.philox import Key
from lanewise.lang import U32, Lanes, Type


class Column(Protocol):
    """One value for each element of a batch. `value` is those of the current tile."""

    @property
    def value(self) -> Lanes: ...

    @value.setter
    def value(self, new: Lanes) -> None: ...


class Batch(Protocol):
    """The elements that a fast step works on: hundreds on a CPU, and up to four on a device.

    The step is a few loops over `tiles`, each short enough to stay in registers, which hand their
    results on in columns.
    """

    key: Key[Lanes]

    @property
    def parameters(self) -> Sequence[Column]:
        """One that is the same for all elements has a single lane."""

    def tiles(self, prefetch: bool = False, narrow: bool = False) -> Iterator[None]:
        """A loop that is long on arithmetic should `prefetch` the arrays of the next batch.

        One that keeps many values at once should be `narrow`, which halves its tiles.
        """

    def column(self, type: Type) -> Column: ...

    def words(self, kind: int, type: Type = U32) -> Column:
        """A random uint32 or uint16 for each element. `kind` goes into Philox's counter."""

    def indices(self) -> Column: ...

    def extremes(self, column: Column) -> tuple[Lanes, Lanes]:
        """Lanes among which are the least value, and the greatest. NaN may be left out."""

    def finish(self, stored: Lanes, deferred: Lanes | None = None, *kept: Column) -> None:
        """Gives a tile's results, in the last loop. Those of deferred lanes may be anything.

        `Sampler.settle` is given the `kept` columns after the parameters.
        """


class Constraint(NamedTuple):
    """What some parameters must satisfy."""

    parameters: tuple[int, ...]
    holds: Callable[..., Any]
    """Takes those parameters, as lanes or as NumPy arrays, and gives a mask."""
    demand: str


class Sampler(ABC):
    """The arithmetic of one distribution, as a frozen dataclass."""

    names: tuple[str, ...]
    """Those of its parameters."""
    result: Format

    @property
    @abstractmethod
    def widenings(self) -> Sequence[Cast]:
        """For each parameter, the cast from its array's type to the one that the steps take."""

    @property
    def lane_bytes(self) -> int:
        """The size of the lanes that the fast step mostly works in."""
        return self.result.size

    @property
    def rules(self) -> Sequence[Constraint]:
        """A call that breaks one is refused before anything is written."""
        return ()

    @abstractmethod
    def draw(self, batch: Batch) -> None:
        """The fast step."""

    def settle(self, key: Key[Lanes], index: Lanes, *parameters: Lanes) -> Lanes:
        """The stored results of deferred elements. No lane's may depend on another lane."""
        raise NotImplementedError

    @property
    def on_invalid(self) -> str:
        """A sentence for a C header, on what becomes of parameters that are not valid."""
        demands = " and ".join(rule.demand for rule in self.rules)
        return f"A call is refused unless it keeps this rule: {demands}." if demands else ""

    def refusal(self, *inputs: NDArray[Any]) -> Exception:
        """The error that names the first element to break a rule."""
        for numbers, holds, demand in self.rules:
            widened = (_widened(inputs[n], self.widenings[n].target) for n in numbers)
            with np.errstate(all="ignore"):
                arrays = np.broadcast_arrays(*widened)
                valid = np.asarray(holds(*map(_without_subnormals, arrays)))
            if not valid.all():
                position = np.unravel_index(np.argmin(valid), valid.shape)
                found = " and ".join(_shown(self.names[n], inputs[n], position) for n in numbers)
                return ValueError(f"{found}, but {demand}")
        return ValueError(self.on_invalid)


@dataclass(frozen=True)
class FloatSampler(Sampler):
    """Its result is float32 or float64, and its parameters are cast to that type."""

    formats: tuple[Format, ...]
    """Those of the parameters."""
    result: Format

    @property
    def widenings(self) -> list[Cast]:
        return [Cast(format, self.result) for format in self.formats]


@dataclass(frozen=True)
class Keeps:
    """The body that says where stored parameters keep one of a sampler's rules."""

    sampler: Sampler
    rule: int

    def __call__(self, *stored: Lanes) -> Any:
        numbers, holds, _ = self.sampler.rules[self.rule]
        return holds(*(self.sampler.widenings[n](x) for n, x in zip(numbers, stored, strict=True)))


def _widened(array: NDArray[Any], format: Format) -> NDArray[Any]:
    return array if format.is_integer else array.astype(format.dtype)


def _without_subnormals(array: NDArray[Any]) -> NDArray[Any]:
    """Under flush-to-zero, NumPy would take a negative subnormal for 0. So it is made normal."""
    if array.dtype.kind != "f":
        return array
    bits, least = array.view(f"i{array.itemsize}"), 1 << np.finfo(array.dtype).nmant
    magnitude = bits & np.iinfo(bits.dtype).max
    return np.where((magnitude > 0) & (magnitude < least), bits | least, bits).view(array.dtype)


def _shown(name: str, array: NDArray[Any], position: Sequence[Any]) -> str:
    """The element of an array that is broadcast to a position."""
    last = position[len(position) - array.ndim :]
    own = tuple(int(n) % extent for n, extent in zip(last, array.shape, strict=True))
    return f"{name}{list(own) if own else ''} is {array[own]!s}"
