"""A fused function as a C function.

One that is elementwise takes any number of elements. Any other is planned for one shape, because
its tiles and temporaries depend on that.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from lanewise.export.function import CParameter
from lanewise.export.operators import for_any_extents
from lanewise.export.recipe import LONG_ROW, Exporter, Recipe
from lanewise.formats import FORMATS, Format
from lanewise.kernels.access import storage_type
from lanewise.kernels.cast import Cast
from lanewise.lang import F64, I64, U8, Lanes, Pointer, constant, stack_buffer, table
from lanewise.ops.fusion.parameters import array_names, bound_call, required_numbers
from lanewise.ops.fusion.recording import record
from lanewise.ops.fusion.trace import Trace
from lanewise.ops.open_numbers import OpenNumber
from lanewise.ops.seeding import SEEDING, shape_of
from lanewise.runtime.spec import Spec
from lanewise.targets import CpuTarget

_MOST_CAPTURED_BYTES = 1 << 20
_FLOAT64, _INT64 = FORMATS["float64"], FORMATS["int64"]


def fused_exporters(
    function: Any,
    target: CpuTarget,
    format: Format,
    fixed: Mapping[str, Any],
    shape: Sequence[int] | None,
) -> list[Exporter]:
    name, arrays = function.__name__, array_names(function, fixed)
    numbers = required_numbers(function, fixed)
    for each in name, *arrays, *numbers:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", each):
            raise ValueError(f"{each!r} cannot be a name in C; rename it")
    opened = {
        key: SEEDING.formats.get(key, _FLOAT64) if type(value) is int else _FLOAT64
        for key, value in numbers.items()
        if key not in fixed
    }
    for key in opened:
        if type(numbers[key]) is not float and key not in SEEDING.formats:
            raise ValueError(f"{name} needs --fix {key}=VALUE")
    shape = shape or (shape_of(fixed["shape"], "shape") if "shape" in fixed else None)
    if shape is not None and 0 in shape:
        raise ValueError(f"shape={shape} has no elements")

    advice = f"{name} reads a shape or is not elementwise: give --shape H,W"
    specs = [Spec((LONG_ROW,) if shape is None else shape, format)] * len(arrays)
    given = {
        x: OpenNumber(numbers[x], itemgetter(x)) if x in opened else numbers[x] for x in numbers
    }
    bound = bound_call(function.undecorated, specs, given)
    try:
        recording = record(bound.func, (), bound.args, bound.keywords)
    except (ValueError, IndexError) as error:
        if shape is not None:
            raise
        raise ValueError(f"{advice} (for a vector, {error})") from error
    except TypeError as error:
        if not opened:
            raise
        names = " or ".join(opened)
        raise TypeError(f"{error}; if that comes of {names}, build it in with --fix") from error
    trace, description = recording.trace, recording.description(checks_first=True)
    for draw in trace.noise.fresh:
        raise ValueError(
            f"{draw.place}: {draw.name} has no integer seed, so the C function would give the "
            "same noise for ever; give the function a parameter named seed, and pass it on"
        )

    inputs, count = tuple(value.layout for value in trace.inputs), len(recording.results)
    built_in = [f"{key}={value!r}" for key, value in numbers.items() if key not in opened]
    # The user's names get an underscore, so that none is a keyword of C or one of the others.
    recipe = Recipe(
        name,
        ", with ".join([f"{name} of {format}", *built_in]),
        description,
        inputs,
        [f"{each}_" for each in arrays],
        ["result"] if count == 1 else [f"result{number}" for number in range(count)],
        numbers=[CParameter(f"{key}_", format) for key, format in opened.items()],
        prepare=partial(_prepare, trace, len(arrays), list(opened)),
    )
    if shape is not None:
        return [Exporter(recipe, target)]
    footprint = description.footprint(*inputs)
    is_anywhere_alike = footprint.is_elementwise and not footprint.counts_positions
    is_flat = is_anywhere_alike and footprint.shape == (LONG_ROW,) and not trace.depends_on_shapes
    if is_flat and (exporter := for_any_extents(replace(recipe, axes=["n"]), target)):
        return [exporter]
    raise ValueError(advice)


def _prepare(
    trace: Trace, arguments: int, names: Sequence[str], values: Sequence[Lanes]
) -> tuple[list[Pointer], list[Lanes]]:
    """The inputs that are not arguments, and the words, given the values of the open numbers."""
    given = zip(names, values, strict=True)
    numbers = {name: x if x.type == F64 else x.to(I64) for name, x in given}
    words = [constant(word % 2**64, I64) for word in trace.words]
    for place, (number, format) in trace.open_words.items():
        words[place] = _word(number.lanes(numbers), format)
    return [_held(trace, place, numbers) for place in range(arguments, len(trace.inputs))], words


def _held(trace: Trace, place: int, numbers: Mapping[str, Lanes]) -> Pointer:
    """A number that is given to an operator, or a captured array."""
    if place in trace.open_inputs:
        slot = stack_buffer(8)
        slot.store(trace.open_inputs[place].lanes(numbers))
        return slot
    data = np.asarray(trace.arrays[place]).tobytes()
    if len(data) > _MOST_CAPTURED_BYTES:
        raise ValueError("a captured array of over 1 MiB cannot be built in; make it an argument")
    return table(list(data), U8)


def _word(number: Lanes, format: Format) -> Lanes:
    """The number as NumPy would convert it, in the low bits of a word."""
    if format.kind == "float":
        number = number.to(F64)
    stored = Cast(_FLOAT64 if number.type == F64 else _INT64, format)(number)
    return stored.view(storage_type(format).unsigned).to(I64)
