"""The inputs that a described operator is defined for, and how to draw ordinary ones."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from lanewise.formats import Format
from lanewise.peers.base import LEADING, Array, ArraySignature, Call, ShapePattern, as_tuple
from lanewise.reference import cast
from lanewise.testing.definition import values
from lanewise.testing.definition.expected import Mask, widen

Lengths = Mapping[str, int]
Arrays = dict[str, Array]

MOST_ELEMENTS = 1 << 22
_USUAL_LENGTH = 3


@dataclass(frozen=True)
class InputSpace:
    operator: str
    signature: ArraySignature
    formats: Mapping[str, Format]
    """The arguments that have a type of their own."""
    limits: Mapping[str, range]
    """The lengths that a named extent may have, if it may not have any."""
    domain: tuple[float, float] | None
    drawer: Callable[..., Any] | None
    """The user's own source of ordinary inputs."""

    @property
    def first(self) -> str:
        return next(iter(self.signature.shapes))

    def without(self, fixed: Mapping[str, Any]) -> InputSpace:
        """The same operator, less the optional arguments that `--fix NAME=None` leaves out."""
        dropped = [name for name in self.signature.optional if name in fixed]
        for name in dropped:
            if fixed[name] is not None:
                raise ValueError(f"{name} is an array, so it can only be fixed as None")
        shapes = {key: each for key, each in self.signature.shapes.items() if key not in dropped}
        optional = tuple(name for name in self.signature.optional if name not in dropped)
        return replace(self, signature=ArraySignature(shapes, optional))

    def fitted(self, lengths: Lengths) -> dict[str, int]:
        """A length for every named extent, rounded down to one that its limit allows."""
        fitted = {}
        for name in self.signature.extent_names:
            length = lengths.get(name, _USUAL_LENGTH)
            if allowed := self.limits.get(name):
                length = allowed[max(bisect_right(allowed, length) - 1, 0)]
            fitted[name] = length
        return fitted

    def shapes(self, lengths: Lengths) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(lengths[each] if isinstance(each, str) else each for each in pattern)
            for name, pattern in self.signature.shapes.items()
        }

    def elements(self, lengths: Lengths) -> int:
        """The size of the largest argument."""
        return max(map(math.prod, self.shapes(lengths).values()))

    def draw(self, random: Generator, lengths: Lengths, format: Format) -> Arrays:
        shapes = self.shapes(lengths)
        if self.drawer is None:
            return {
                name: values.ordinary(random, shape, self.formats.get(name, format))
                for name, shape in shapes.items()
            }
        arrays = self.typed(self.drawer(random, shapes, format.dtype), format)
        if {name: array.shape for name, array in arrays.items()} != shapes:
            raise ValueError(f"draw must return one array for each of the shapes {shapes}")
        return arrays

    def typed(self, arguments: Any, format: Format) -> Arrays:
        """A user's arguments, by name and in their types. None leaves out an optional one."""
        arguments = as_tuple(arguments)
        return {
            name: np.array(values.make(value, self.formats.get(name, format)), order="C")
            for name, value in zip(self.signature.shapes, arguments, strict=False)
            if value is not None
        }

    def call(self, arrays: Arrays) -> Call:
        absent = tuple(name for name in self.signature.optional if name not in arrays)
        signature = replace(self.signature, absent=absent)
        if missing := [name for name in signature.given if name not in arrays]:
            raise ValueError(f"a case of {self.operator} lacks {', '.join(missing)}")
        given = tuple(arrays[name] for name in signature.given)
        signature.lengths([array.shape for array in given])
        return Call(self.operator, given, signature=signature)

    def fits(self, call: Call) -> bool:
        """Whether every extent is within its limit."""
        assert call.signature is not None
        lengths = call.signature.lengths([array.shape for array in call.arrays])
        limited = lengths.keys() & self.limits.keys()
        return all(lengths[name] in self.limits[name] for name in limited)

    def is_outside(self, x: Array) -> Mask:
        if self.domain is None:
            return np.zeros(x.shape, bool)
        return np.asarray(~((widen(x) >= self.domain[0]) & (widen(x) <= self.domain[1])))

    def confined(self, random: Generator, x: Array, format: Format) -> Array:
        """A first argument whose values outside the domain are drawn again, inside it."""
        if self.domain is None:
            return x
        low, high = self.domain
        low = low if np.isfinite(low) else min(high, 0) - 8
        high = high if np.isfinite(high) else max(low, 0) + 8
        narrow = partial(cast, dtype=format, saturate=True)
        inside = widen(narrow(low, rounding="up")), widen(narrow(high, rounding="down"))
        drawn = narrow(random.uniform(low, high, x.shape).clip(*inside))
        return np.where(self.is_outside(x), drawn, x)


def parse_signature(shapes: Mapping[str, Any], optional: Sequence[str]) -> ArraySignature:
    patterns: dict[str, ShapePattern] = {}
    for name, shape in shapes.items():
        leading: ShapePattern = ()
        if not patterns and isinstance(shape, tuple | list) and tuple(shape[:1]) == (...,):
            leading = (LEADING,)
        if not isinstance(shape, tuple | list) or not all(map(_is_extent, shape[len(leading) :])):
            raise ValueError(
                f"shapes[{name!r}]={shape!r} must be a tuple of names and sizes; "
                "only the first argument's may start with ..."
            )
        patterns[name] = (*leading, *shape[len(leading) :])
    last = list(patterns)[max(len(patterns) - len(optional), 1) :]
    if sorted(optional) != sorted(last):
        raise ValueError(f"optional={optional!r} must name the last arguments, and not the first")
    return ArraySignature(patterns, tuple(last))


def parse_limits(limits: Mapping[Any, int | range], signature: ArraySignature) -> dict[str, range]:
    parsed = {}
    for key, limit in limits.items():
        name = LEADING if key is ... else key
        if name not in signature.extent_names:
            choices = ", ".join(signature.extent_names)
            raise ValueError(f"limits names {key!r}, which is not one of the extents {choices}")
        allowed = range(1, limit + 1) if isinstance(limit, int) else limit
        if not (isinstance(allowed, range) and allowed and allowed.start > 0 and allowed.step > 0):
            raise ValueError(
                f"limits[{key!r}]={limit!r} must be a length or a rising range of them"
            )
        parsed[name] = allowed
    return parsed


def _is_extent(extent: object) -> bool:
    if isinstance(extent, str):
        return extent != LEADING
    return isinstance(extent, int) and 0 < extent <= MOST_ELEMENTS
