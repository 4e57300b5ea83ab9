"""What a family of operators tells `lanewise bench`: its rows, their inputs and right answers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.random import Generator

from lanewise.formats import Format, format_of
from lanewise.peers.base import Array, Call, Result, as_tuple
from lanewise.testing.definition.expected import Expected, Outputs, Within, by_reference

Shape = tuple[int, ...]

# Numbers of elements at which the time is that of the call itself, of the cache and of memory.
TINY, CACHED, LARGE = 64, 2**16, 2**25

# Groups of rows that several families share in the summary. `Benchmark.groups` explains them.
MAIN_ROWS = "rows of {operators}"
FLOAT32_ROWS = "float32 rows of {operators}"


@dataclass(frozen=True)
class Row:
    """One line of the benchmark."""

    operator: str
    dtype: str
    shape: Shape
    """The shape of the first argument."""
    options: Mapping[str, Any] = field(default_factory=dict)
    values: Any = None
    """The family's own description of the input's values. Its `str` is part of the row's name."""
    memory: Literal["strided", "in_place"] | None = None
    quick: bool = field(default=False, compare=False)
    """Whether it runs without `--full`."""

    @property
    def name(self) -> str:
        """The name holds everything that defines the row, so equal names mean equal work."""
        options = [
            key if value is True else f"{key}={value}".replace(" ", "")
            for key, value in self.options.items()
        ]
        details = ",".join(str(part) for part in (self.values, *options, self.memory) if part)
        shape = "x".join(map(str, self.shape))
        return "/".join(filter(None, (self.operator, self.dtype, shape, details)))


@dataclass(frozen=True)
class Answer:
    """What the outputs of a row must be."""

    own: Expected
    others: Expected
    """The same for any contender but Lanewise, which is often held to a tighter bound."""
    repeats: bool = False
    """Whether it is of the first rows alone, which the rest of each output must repeat."""
    in_any_type: bool = False
    """Whether a peer may work in other types, so that its outputs are cast first."""

    @staticmethod
    def exactly(result: Result) -> Answer:
        """Libraries differ on the sign of a zero, which is for `check` to report."""
        arrays = tuple(map(np.asarray, as_tuple(result)))
        return Answer(Expected(arrays), Within(arrays, [0] * len(arrays)))

    def misfit(self, actual: Outputs) -> str | None:
        """What is wrong with the result as a whole, such as the mean of random draws."""
        return None

    def count_wrong(self, actual: Outputs, is_lanewise: bool) -> int:
        with np.errstate(all="ignore"):
            return int(np.count_nonzero((self.own if is_lanewise else self.others).missed(actual)))


class Benchmark(ABC):
    """The benchmark of one operator. Only `rows` has to be written."""

    caveat: str | None = None
    """A sentence for the report, if the outputs are not verified against a reference."""
    times_wrong_outputs = True
    """Whether a contender whose output is wrong is timed all the same. It is never ranked."""
    times_first_calls = False
    """Whether each contender's first call, in which it compiles, is reported too."""
    slides = True
    """Whether any run of the flattened inputs of several calls makes a valid input too."""

    def __init__(self, operator: str, options: Iterable[str]) -> None:
        self.operator = operator
        self.options = frozenset(options)
        """The names that `--fix` may set."""

    @abstractmethod
    def rows(self, device: str) -> Iterable[Row]:
        """On "cuda" a row should move at least 128 MiB, so that it does not fit in L2."""

    def answer(self, call: Call) -> Answer:
        """The right answer. Raises `ValueError` or `TypeError` for a call that is not valid."""
        return Answer.exactly(by_reference(call))

    def groups(self, row: Row) -> tuple[str, ...]:
        """The titles of the summary's lines that count this row.

        In a title, "{operators}" stands for the operators whose rows were counted.
        """
        return (f"rows of {self.operator}",)

    def adapted(self, row: Row, shape: Shape | None, fixed: Mapping[str, Any]) -> Row | None:
        """The row with the user's `--shape` and `--fix`, or None if they rule it out."""
        return replace(row, shape=shape or row.shape, options={**row.options, **fixed})

    def elements(self, row: Row) -> int:
        """The size of the row's largest array, so that a huge row is refused before it is made."""
        return math.prod(row.shape)

    def floor(self, row: Row) -> Call | None:
        """The plain pass that the row is measured against. None picks one by the bytes moved."""
        return None

    def traffic(self, call: Call, results: Sequence[tuple[Shape, Any]]) -> tuple[int, int]:
        """The bytes that a call reads and writes, given the shape and type of each result."""
        written = sum(math.prod(shape) * dtype.itemsize for shape, dtype in results)
        return sum(array.nbytes for array in call.arrays), written

    def input_shape(self, row: Row) -> Shape:
        """The shape in which the first argument is handed over."""
        return row.shape

    def is_periodic(self, row: Row) -> bool:
        """Whether repeating the first input along its first axis repeats every output likewise.

        If so, a long input repeats a short period, and the slow reference sees that period only.
        """
        return False

    def call(self, row: Row, shape: Shape, random: Generator) -> Call:
        """The row's call, with a first argument of `shape`, which may be a single period."""
        return Call(self.operator, (draw(row, shape, random),), row.options)


def value_range(row: Row) -> tuple[int, int]:
    """Bounds for inputs that fit both the row's type and the type of its result."""
    formats = [format_of(row.dtype), format_of(row.options.get("dtype") or row.dtype)]
    high = min(map(_comfortable_maximum, formats))
    is_unsigned = any(each.kind in ("uint", "bool") for each in formats)
    return (0 if is_unsigned else -high), high


def draw(row: Row, shape: Shape, random: Generator) -> Array:
    """Finite values in range, so that no library's conventions on NaN or overflow matter."""
    format, (low, high) = format_of(row.dtype), value_range(row)
    if format.kind in ("bool", "int", "uint"):
        return random.integers(low, 2 if format.kind == "bool" else high, shape, format.dtype)
    uniform = random.random(shape, np.float64 if format.part.size == 8 else np.float32)
    return np.asarray(low + (high - low) * uniform, format.dtype)


def _comfortable_maximum(format: Format) -> int:
    """It is small enough that a sum of squares in float16 does not overflow either."""
    return min(30, int(format.max_value)) if format.kind == "float" else 100
