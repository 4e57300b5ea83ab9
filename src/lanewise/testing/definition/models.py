"""Known mistakes that any operator can make."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lanewise.formats import Format, format_of
from lanewise.peers.base import Array, Call
from lanewise.testing.definition import values
from lanewise.testing.definition.cases import Audience, Definition, Model, with_first, with_options
from lanewise.testing.definition.expected import (
    Expected,
    Mask,
    Outputs,
    any_of,
    is_float,
    parts,
    replaced,
    widen,
)

Expect = Callable[[Call], Expected]

FLUSHES = "flushes subnormals"

_ROUNDS = {
    "toward_zero": "truncates (rounds toward zero)",
    "nearest_even": "rounds to nearest, ties to even",
    "nearest_away": "rounds to nearest, ties away from zero",
    "down": "rounds down",
    "up": "rounds up",
}


@dataclass(frozen=True)
class _AnyElement(Expected):
    """Where the answer is NaN, any other element of the input."""

    elements: Array

    def missed(self, actual: Outputs) -> Mask:
        is_dropped = np.isnan(widen(self.arrays[0])) & np.isin(widen(actual[0]), self.elements)
        return np.asarray(super().missed(actual) & ~is_dropped)


def models_of(definition: Definition, audience: Audience) -> list[Model]:
    """Every model for an operator. Its own come first, since they say more about a fault."""
    expect = partial(definition.expect, audience=audience)
    optional = [name for name in definition.options if name not in definition.required]
    return [
        *definition.models(expect),
        *(Model(f"ignores `{name}`", partial(_without, expect, name)) for name in optional),
        Model("gets the sign of zero wrong", partial(_blind_to_zero_sign, expect), partial=True),
        Model(FLUSHES, partial(_flushing, definition, expect), partial=True),
    ]


def predict(model: Model, call: Call, actual: Outputs) -> Expected | None:
    """The model's outputs, if it applies to the call and gives arrays like `actual`."""
    try:
        prediction = model.predict(call)
    except ValueError:
        return None
    return prediction if prediction is not None and prediction.fits(actual) else None


def setting(name: str, expect: Expect, *, partial: bool = False, **options: Any) -> Model:
    """The mistake of acting as if other options had been given."""
    return Model(name, lambda call: expect(with_options(call, **options)), partial)


def roundings(expect: Expect) -> list[Model]:
    return [setting(name, expect, rounding=mode) for mode, name in _ROUNDS.items()]


def narrowings(expect: Expect) -> list[Model]:
    """The mistakes of holding the inputs or the result in fewer bits."""

    def of_inputs(narrow: Callable[[Array], Array], call: Call) -> Expected:
        return expect(replace(call, arrays=tuple(map(narrow, call.arrays))))

    def of_result(narrow: Callable[[Array], Array], call: Call) -> Expected:
        return Expected(tuple(map(narrow, expect(call).arrays)))

    models = []
    for name in ("float32", "float16", "bfloat16"):
        narrow = partial(_through, format_of(name))
        models.append(Model(f"rounds its inputs to {name}", partial(of_inputs, narrow)))
        models.append(Model(f"rounds its result to {name}", partial(of_result, narrow)))
    return models


def _through(narrower: Format, array: Array) -> Array:
    is_wider = is_float(array) and array.itemsize > narrower.size
    return array.astype(narrower.dtype).astype(array.dtype) if is_wider else array


def extremum_models(expect: Expect, greatest: bool) -> list[Model]:
    """The mistakes of a running maximum or minimum."""
    sign = 1 if greatest else -1

    def far_end(call: Call) -> float:
        format = format_of(call.arrays[0].dtype)
        return -sign * format.max_value if format.kind == "float" else -sign * np.inf

    def from_least_normal(call: Call) -> Expected | None:
        """C's FLT_MIN is the least positive normal, and is often taken for the lowest value."""
        format = format_of(call.arrays[0].dtype)
        if format.kind != "float" or not greatest:
            return None
        return starting_from(values.smallest_normal(format), expect(call))

    def starting_from(start: float, expected: Expected) -> Expected:
        return replaced(expected, sign * widen(expected.arrays[0]) < sign * start, start)

    def without_nan(call: Call) -> Expected:
        x = call.arrays[0]
        (numbers,) = replaced(Expected((x,)), np.isnan(widen(x)), -sign * np.inf).arrays
        expected = expect(with_first(call, numbers))
        # A comparison that fails on NaN may also forget the elements before it.
        forgetful = _AnyElement(expect(call).arrays, widen(x))
        return any_of(expected, starting_from(far_end(call), expected), forgetful)

    return [
        Model("starts from 0", lambda call: starting_from(0.0, expect(call))),
        Model(
            f"starts from the {'lowest' if greatest else 'highest'} finite value, not infinity",
            lambda call: starting_from(far_end(call), expect(call)),
        ),
        Model("starts from the least positive normal, such as FLT_MIN", from_least_normal),
        Model("drops NaN", without_nan, partial=True),
    ]


def nan_becomes(expected: Expected, *numbers: float) -> Expected:
    is_nan = np.isnan(widen(expected.arrays[0]))
    return any_of(*(replaced(expected, is_nan, number) for number in numbers))


def _without(expect: Expect, name: str, call: Call) -> Expected | None:
    if name not in call.options:
        return None
    return expect(replace(call, options={k: v for k, v in call.options.items() if k != name}))


def _with_zeros(array: Array, zero: float) -> Array:
    result = array.copy()
    for part in parts(result):
        part[widen(part) == 0] = zero
    return result


def _with_either_zero(expected: Expected) -> list[Expected]:
    first, *others = expected.arrays
    return [Expected((_with_zeros(first, zero), *others)) for zero in (0.0, -0.0)]


def _blind_to_zero_sign(expect: Expect, call: Call) -> Expected:
    blind = expect(with_first(call, _with_zeros(call.arrays[0], 0.0)))
    return any_of(*_with_either_zero(expect(call)), *_with_either_zero(blind))


def spares_subnormals(expected: Expected, wrong: Mask) -> bool:
    """Whether only the least of the subnormal results are wrong. A flush would take any of them."""
    want = expected.arrays[0]
    sizes = np.abs(widen(want))
    kept = sizes[(values.flushed(want) != want) & (sizes > 0) & ~wrong]
    return kept.size >= 16 and bool(sizes[wrong].max() <= kept.min())


def _flushing(definition: Definition, expect: Expect, call: Call) -> Expected:
    """A kernel may flush its inputs, its result, or both."""
    choices = []
    for arrays in (call.arrays, tuple(map(values.flushed, call.arrays))):
        expected = expect(replace(call, arrays=arrays))
        first, *others = expected.arrays
        choices += [expected, Expected((values.flushed(first), *others))]
    plain, flushed = choices[0], choices[-1]
    underflows = (widen(plain.arrays[0]) != 0) & (widen(flushed.arrays[0]) == 0)
    choices += [replaced(flushed, underflows, zero) for zero in (0.0, -0.0)]
    return any_of(*choices, *definition.flushed_answers(call, plain, flushed))
