"""The interface through which `check` and `bench` run any implementation."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

ShapePattern = tuple[str | int, ...]

LEADING = "..."
"""The name of the extent that stands for any number of leading axes."""


@dataclass(frozen=True)
class ArraySignature:
    shapes: Mapping[str, ShapePattern]
    """The extents of each argument, in order. An int is fixed, and a name may be any length."""
    optional: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    """The optional arguments that this call leaves out."""

    @property
    def given(self) -> list[str]:
        return [name for name in self.shapes if name not in self.absent]

    @property
    def extent_names(self) -> list[str]:
        """The named extents, in the order in which they first appear."""
        extents = (extent for pattern in self.shapes.values() for extent in pattern)
        return list(dict.fromkeys(each for each in extents if isinstance(each, str)))

    def lengths(self, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
        """The length of each named extent. Leading axes count as one, of all their elements.

        Raises `ValueError` if the shapes of the given arguments do not fit their patterns.
        """
        lengths: dict[str, int] = {}
        for name, shape in zip(self.given, shapes, strict=True):
            pattern, folded = self.shapes[name], shape
            leading = len(shape) - len(pattern) + 1
            if pattern[:1] == (LEADING,) and leading >= 0:
                folded = (math.prod(shape[:leading]), *shape[leading:])
            wanted = tuple(
                lengths.setdefault(extent, length) if isinstance(extent, str) else extent
                for extent, length in zip(pattern, folded, strict=False)
            )
            if len(folded) != len(pattern) or folded != wanted:
                raise ValueError(f"{name} has shape {shape}, which does not fit {pattern}")
        return lengths


Array = NDArray[Any]
Result = Array | tuple[Array, ...]


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


@dataclass(frozen=True)
class Call:
    """One use of an operator, in Lanewise's own terms."""

    operator: str
    """The function's name, such as "avg_pool"."""
    arrays: tuple[Array, ...]
    """Its array arguments, in order."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Its other arguments by name. One that is absent has its default; types are full names."""
    out: Result | None = None
    """Where to write. It may be strided, or be `arrays[0]`. Only for those that `takes_out`."""
    signature: ArraySignature | None = None
    """Set if the operator is a `lanewise.testing.Operator`, and so not one of Lanewise's own."""

    @property
    def arguments(self) -> list[Array | None]:
        """The arrays, with None in the place of each optional one that is left out."""
        if self.signature is None:
            return list(self.arrays)
        given = dict(zip(self.signature.given, self.arrays, strict=True))
        return [given.get(name) for name in self.signature.shapes]


@dataclass(frozen=True)
class Prepared:
    """A call with all set-up done: sessions built, layouts changed, outputs allocated."""

    run: Callable[[], Any]
    """Does the operator's work and nothing else, so that it can be timed."""
    collect: Callable[[Any], Result]
    """Turns what `run` returned into NumPy arrays with the axes that Lanewise would give."""
    order: tuple[int, ...] | None = None
    """If it works on a dense copy of the first argument, the order of that copy's axes."""


class NotCovered(Exception):
    """The implementation does not offer this call. The message says which part."""


class NoParameter(NotCovered):
    """It cannot be told an option, so it covers no call with these options."""

    def __str__(self) -> str:
        return f"it takes no `{self.args[0]}`; if one is built in, --fix it"


class NotAnArray(TypeError):
    """A function returned something else."""

    def __str__(self) -> str:
        return f"it returned {self.args[0]}, not an array of numbers"


class WroteOutside(Exception):
    """A kernel changed the margin beside an array on a device."""

    def __init__(self, number: int, offset: int) -> None:
        """`number` counts inputs and then outputs. `offset` is in bytes from the first element."""
        super().__init__(f"wrote outside an array, {offset} bytes from its first element")
        self.number, self.offset = number, offset


class NotInstalled(Exception):
    """A library is missing. The message says what to install."""


class Implementation(ABC):
    """Some operators, by anyone: Lanewise on one target, a library, a function, a C symbol."""

    name: str
    version: str = ""
    device: str = "cpu"
    takes_out: bool = False
    """Whether it writes into `Call.out`. If not, it is never given one."""
    least_arrays: int = 0
    most_arrays: int = sys.maxsize
    """How many array arguments it must be given, and how many it can take."""
    beyond_avx2: str | None = "it has no setting for that"
    """Why it may use wider instructions though the target is "avx2". None if it does not."""

    @abstractmethod
    def prepare(self, call: Call) -> Prepared:
        """Makes `call` ready to run, or raises `NotCovered`."""

    def bind(self, call: Call) -> Prepared:
        """As `prepare`, for a call that it is known to cover, and with nothing around its `run`."""
        return self.prepare(call)

    def ways(self, call: Call) -> Iterator[Prepared]:
        """Each way to run `call` many times over, of which a benchmark keeps the fastest."""
        yield self.prepare(call)

    def copier(self, source: Array) -> Callable[[], Any] | None:
        """A function that copies a strided array into a dense one, if it has a way to."""
        return None

    def selected(self) -> AbstractContextManager[Any]:
        """The context that `Prepared.run` must be called in. It is not part of what is timed."""
        return nullcontext()

    def __call__(self, call: Call) -> Result:
        prepared = self.prepare(call)
        with self.selected():
            return prepared.collect(prepared.run())
