"""How `check` and `bench` judge a fused function: by the undecorated one."""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lanewise.formats import FORMATS, Format
from lanewise.kernels.chain import FromWord
from lanewise.kernels.descriptions import Map
from lanewise.kernels.launch import PerCall
from lanewise.kernels.ufuncs import Ufunc
from lanewise.ops.fusion.joining import calls_in_order
from lanewise.ops.fusion.parameters import array_names, bound_call, parameters_of, required_numbers
from lanewise.ops.fusion.recording import record
from lanewise.ops.fusion.trace import TracedCall
from lanewise.peers.base import Array, Call
from lanewise.runtime.arrays import evaluate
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
from lanewise.testing.definition.expected import Expected, Outputs, any_of

# NumPy's bits for these vary by processor, so Lanewise has a rule of its own.
_OWN_RULES = {"exp", "log", "tanh", "power", "power_by_number", "maximum", "minimum", "clip"}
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
    bound = bound_call(function.undecorated, call.arrays, call.options)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            returned = bound()
        except Exception as error:  # Anything can come out of a user's function.
            raise ValueError(
                f"{function.__name__} raises {type(error).__name__}: {error}"
            ) from error
        stepwise = Expected(_step_by_step(bound))
        defined = returned if isinstance(returned, tuple) else (returned,)
    as_defined = Expected(tuple(map(np.asarray, defined)))
    return any_of(as_defined, stepwise) if as_defined.fits(stepwise.arrays) else as_defined


def _step_by_step(bound: partial[Any]) -> Outputs:
    """The function's calls made singly: by NumPy, but by Lanewise where its own rule holds.

    One unit in the last place of an `exp` can grow to any size later on. So no tolerance could
    tell a right result from a wrong one, and an exact answer is needed.
    """
    trace, results, *_ = record(bound.func, (), bound.args, bound.keywords)
    arrays = dict(zip(trace.inputs, map(np.asarray, trace.arrays), strict=True))
    for call in calls_in_order(results, ()):
        made = _made_singly(call, [arrays[value] for value in call.operands], trace.words)
        arrays.update(zip(call.results, made if isinstance(made, tuple) else [made], strict=True))
    return tuple(arrays[value] for value in results)


def _made_singly(call: TracedCall, operands: Sequence[Array], words: Sequence[int]) -> Any:
    description = call.description
    body = description.body if isinstance(description, Map) else None
    if isinstance(description, Map) and isinstance(body, FromWord):
        (word,) = description.parameters
        assert isinstance(word, PerCall)
        data = words[word.number].to_bytes(body.format.size, sys.byteorder)
        return np.frombuffer(data, body.format.dtype).reshape(())
    if isinstance(body, Ufunc) and body.name not in _OWN_RULES:
        return np.asarray(getattr(np, body.name)(*operands))
    return evaluate(description, operands, words[call.first_word :])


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

        def case(check: str, x: Array, **how: Any) -> Case:
            others = (values.ordinary(rng, x.shape, format) for _ in self.arguments[1:])
            arrays = (array if is_signed else np.abs(array) for array in (x, *others))
            return sweep.case(check, *arrays, **self._numbers, **how)

        small, large = shapes or _SHAPES[0]
        yield case("shapes", values.ordinary(rng, small, format))
        for length in sweep.share((2, 30, 64, 66, 128, 258), 1):
            yield case("sizes", values.ordinary(rng, (*small[:-1], length), format))
        yield case("large", values.ordinary(rng, large, format))
        for check, x in values.specials(rng, small, format):
            yield case(check, x)
        if format.kind == "float":
            yield case("range", values.wide(rng, small, format))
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
