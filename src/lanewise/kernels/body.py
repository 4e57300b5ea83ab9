"""A body: the arithmetic that is applied at each position of some arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple

from lanewise.formats import Format
from lanewise.kernels.access import storage_type
from lanewise.kernels.launch import N, P
from lanewise.lang import Lanes

Body = Callable[..., Lanes | tuple[Lanes, ...]]
"""Takes the stored lanes of each input, each int64 parameter, and then each table.

It gives the lanes of each output. It is part of the key of the compiled code, so it is a plain
function or a frozen dataclass.
"""


class TableArgument(NamedTuple, Generic[N, P]):
    """An array that a body may read anywhere."""

    start: P
    shape: tuple[N, ...]
    strides: tuple[N, ...]
    status: tuple[P, ...]
    """The call's `STATUS`, if an index may be out of range, and else nothing."""


def apply_body(body: Body, *arguments: Any) -> tuple[Lanes, ...]:
    results = body(*arguments)
    return results if isinstance(results, tuple) else (results,)


def weight_of(body: Body) -> int:
    """About how many instructions it takes for a vector. A short body need not say."""
    weight: int = getattr(body, "weight", 4)
    return weight


class Link(NamedTuple):
    body: Body
    operands: tuple[int, ...]


@dataclass(frozen=True)
class BodyChain:
    """Several bodies run one after another as a single body.

    Values are numbered: first the chain's own arguments, then the results of each link.
    """

    links: tuple[Link, ...]
    results: tuple[int, ...]

    @property
    def weight(self) -> int:
        return sum(weight_of(link.body) for link in self.links)

    def __call__(self, *arguments: Lanes) -> tuple[Lanes, ...]:
        values = list(arguments)
        for body, operands in self.links:
            values += apply_body(body, *(values[number] for number in operands))
        return tuple(values[number] for number in self.results)


IDENTITY = BodyChain((), (0,))


@dataclass(frozen=True)
class FromWord:
    """One lane of a format, from the low bits of a parameter."""

    format: Format
    weight: ClassVar[int] = 0

    def __call__(self, word: Lanes) -> Lanes:
        stored = storage_type(self.format)
        return word.to(stored.unsigned).view(stored)
