"""How `check` and `bench` judge a fused function: by the undecorated one."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lanewise.formats import FORMATS, Format
from lanewise.ops.fusion.parameters import array_names, bound_call, parameters_of, required_numbers
from lanewise.peers.base import Array, Call
from lanewise.testing import oracle
from lanewise.testing.definition import values
from lanewise.testing.definition.cases import (
    Arrangement,
    Audience,
    Case,
    CaseLayout,
    Definition,
    Sweep,
    take,
)
from lanewise.testing.definition.expected import Expected

_ARRANGEMENTS: tuple[Arrangement, ...] = ("rows", "stepped", "reversed", "transposed")
# Each rank has a shape with ragged ends, and one that is large enough for threads and blocks.
_SHAPES = (
    ((1031,), (270_001,)),
    ((14, 134), (302, 518)),
    ((3, 14, 134), (3, 150, 518)),
    ((2, 3, 14, 134), (2, 3, 110, 518)),
)


def expected_of(function: Any, call: Call) -> Expected:
    """Raises `ValueError` if the undecorated function does not take the call."""
    return oracle.expected_of(bound_call(function.undecorated, call.arrays, call.options))


class FusedDefinition(Definition):
    """All the arrays of a case have one type and one shape."""

    types = (*values.FLOATS, *(each for each in FORMATS.values() if each.is_integer))

    def __init__(self, reference: str, function: Any, fixed: dict[str, Any]) -> None:
        self.name, self._function = reference, function
        self.arguments = tuple(array_names(function, fixed))
        self.options = tuple(parameters_of(function))
        self._numbers = required_numbers(function, fixed)
        if not self.arguments:
            raise ValueError(f"{reference} takes no array, so there are no cases to give it")

    def cases(self, sweep: Sweep) -> Iterator[Case]:
        if sweep.is_shared and sweep.format is not self._second_type(sweep):
            return
        rng, format = sweep.rng, sweep.format
        shapes, is_signed = self.usable_shapes(format)

        def case(check: str, x: Array, place: int = 0, **how: Any) -> Case:
            arrays = [values.ordinary(rng, x.shape, format) for _ in self.arguments[1:]]
            arrays.insert(place, x)
            usable = (array if is_signed else np.abs(array) for array in arrays)
            return sweep.case(check, *usable, **self._numbers, **how)

        small, large = shapes or _SHAPES[0]
        yield case("shapes", values.ordinary(rng, small, format))
        for length in sweep.share((2, 30, 64, 66, 128, 258), 1):
            yield case("sizes", values.ordinary(rng, (*small[:-1], length), format))
        yield case("large", values.ordinary(rng, large, format))
        for place in range(len(self.arguments)):
            for check, x in values.specials(rng, small, format):
                yield case(check, x, place)
            if format.kind == "float":
                yield case("range", values.wide(rng, small, format), place)
        for source in sweep.sample(_ARRANGEMENTS, 1):
            layout = CaseLayout(source, "not given")
            yield case("strides", values.ordinary(rng, small, format), layout=layout)
        yield case("reuse", values.ordinary(rng, small, format))

    def usable_shapes(self, format: Format) -> tuple[tuple[tuple[int, ...], ...] | None, bool]:
        """The simplest shapes that the function takes, and whether it takes negative values."""
        seen = inspect.getclosurevars(self._function.undecorated)
        captured = (*seen.globals.values(), *seen.nonlocals.values())
        own = [((3, *x.shape), (64, *x.shape)) for x in captured if isinstance(x, np.ndarray)]
        for shapes in (*_SHAPES, *own):
            x = values.ordinary(np.random.default_rng(0), shapes[0], format)
            for is_signed in True, False:
                arrays = (x if is_signed else np.abs(x),) * len(self.arguments)
                with suppress(ValueError):
                    self._require_one_answer(Call(self.name, arrays, self._numbers))
                    return shapes, is_signed
        return None, False

    def expect(self, call: Call, audience: Audience) -> Expected:
        return expected_of(self._function, call)

    def crop(self, call: Call, axis: int, kept: slice) -> Call:
        return replace(call, arrays=tuple(take(array, axis, kept) for array in call.arrays))

    def _second_type(self, sweep: Sweep) -> Format:
        """Each type is compiled anew, so a quick run adds only the one that the seed picks."""
        return self.types[1 + sweep.seed % (len(self.types) - 1)]

    def _require_one_answer(self, call: Call) -> None:
        first, second = (expected_of(self._function, call) for _ in range(2))
        if first.missed(second.arrays).any():
            raise TypeError(f"{self.name} gives other values each time; give its samplers a seed")
