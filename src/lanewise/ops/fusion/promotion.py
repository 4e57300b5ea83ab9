"""Records NumPy's elementwise functions, with the types that the installed NumPy gives them."""

from __future__ import annotations

import dis
import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from lanewise.formats import FORMATS, Format, format_of
from lanewise.kernels.body import FromWord
from lanewise.kernels.cast import Cast
from lanewise.kernels.descriptions import Map
from lanewise.kernels.launch import PerCall
from lanewise.kernels.planner.graph import TracedValue
from lanewise.kernels.ufuncs import COMPARISONS, Ufunc
from lanewise.ops.fusion.trace import CACHED_STEPS, Trace, traced_call, user_frame
from lanewise.ops.open_numbers import OpenNumber, needs_value
from lanewise.runtime.libraries.numpy import is_swapped

# An operand is a value of the trace, a Python int or float, or a NumPy scalar. The cache knows
# a number by its class alone.
OperandKind = TracedValue | type


class _Resolved(NamedTuple):
    result: TracedValue
    numbers: tuple[tuple[int, Any], ...]
    """The position of each operand that is a number, and the NumPy type that it is given."""


def apply_ufunc(trace: Trace, name: str, operands: Sequence[Any]) -> TracedValue:
    known = [x.stand_in if type(x) is OpenNumber else x for x in operands]
    kinds: Any = tuple([x if type(x) is TracedValue else type(x) for x in known])
    if name in ("power", "power_by_number"):
        name = _kind_of_power(name, kinds)
        if kinds[1] is not operands[1] and (simpler := _simpler_power(name, kinds, operands[1])):
            dtype = _promote(name, kinds)[-1].dtype
            return apply_ufunc(trace, simpler, [cast_value(operands[0], dtype, name="")])
    result, numbers = _resolve(name, kinds, len(trace.words))
    opened = {
        place: (operands[at], format_of(scalar_type))
        for place, (at, scalar_type) in enumerate(numbers, len(trace.words))
        if type(operands[at]) is OpenNumber
    }
    try:
        trace.add_words([word_of(scalar_type, known[at]) for at, scalar_type in numbers])
    except OverflowError:
        if opened or (within := _within_range(name, operands, numbers)) is None:
            raise
        return apply_ufunc(trace, name, within)
    trace.open_words |= opened
    return result


def ufunc_named(name: str) -> Any:
    """NumPy's ufunc, or else SciPy's, which is loaded if a function has called it."""
    return getattr(np, name, None) or getattr(sys.modules.get("scipy.special"), name, None)


@lru_cache(maxsize=CACHED_STEPS, typed=True)
def cast_value(value: TracedValue, dtype: Any, name: str = "astype") -> TracedValue:
    source, target = value.layout.format, format_of(dtype)
    body = Cast(source, target, "toward_zero" if target.is_integer else "nearest_even")
    return traced_call(name, Map(body, (target,), swapped=is_swapped(dtype)), (value,)).results[0]


def word_of(scalar_type: Any, number: Any) -> int:
    """The bits of a number, once NumPy has converted it."""
    return int.from_bytes(scalar_type(number).tobytes(), sys.byteorder)


def shape_number(scalar: np.generic) -> TracedValue:
    """A number that follows from the shapes. Equal ones are one value, and share their work."""
    format, word = format_of(scalar.dtype), word_of(type(scalar), scalar)
    return traced_call("", Map(FromWord(format), (format,), (word,)), ()).results[0]


@lru_cache(maxsize=CACHED_STEPS)
def _resolve(name: str, kinds: tuple[OperandKind, ...], first_word: int) -> _Resolved:
    *promoted, result = _promote(name, kinds)
    operands: list[TracedValue] = []
    numbers: list[tuple[int, Any]] = []
    for position, (kind, format) in enumerate(zip(kinds, promoted, strict=True)):
        if not isinstance(kind, TracedValue):
            word = PerCall(first_word + len(numbers))
            (kind,) = traced_call("", Map(FromWord(format), (format,), (word,)), ()).results
            numbers.append((position, format.dtype.type))
        operands.append(kind)
    body = Ufunc(name, tuple(x.layout.format for x in operands), tuple(promoted), result)
    shown = name.removesuffix("_by_number")
    return _Resolved(traced_call(shown, Map(body, (result,)), (*operands,)).results[0], (*numbers,))


def _promote(name: str, kinds: Sequence[OperandKind]) -> list[Format]:
    """The format that NumPy casts each operand to, and then that of its result."""
    types: list[Any] = [
        kind.layout.format.dtype if isinstance(kind, TracedValue) else kind for kind in kinds
    ]
    # Python's own numbers are weak: they take the type of the arrays that they meet.
    types = [x if x is int or x is float else np.dtype(x) for x in types]
    if any(isinstance(x, np.dtype) and x.kind == "c" for x in types):
        raise TypeError(f"{name} of complex numbers is not supported; pass the parts as two arrays")
    if name in ("where", "clip"):
        examples = [np.zeros(0, x) if isinstance(x, np.dtype) else x(0) for x in types]
        result = format_of(getattr(np, name)(*examples).dtype)
        return [FORMATS["bool"] if name == "where" else result, result, result, result]
    ufunc = ufunc_named(name.removesuffix("_by_number"))
    return [format_of(dtype) for dtype in ufunc.resolve_dtypes((*types, None))]


@lru_cache(maxsize=CACHED_STEPS)
def _kind_of_power(name: str, kinds: tuple[OperandKind, ...]) -> str:
    """NumPy's loops of float32 and float64 take shortcuts where one exponent serves all bases."""
    base, exponent = (x.layout.shape if isinstance(x, TracedValue) else () for x in kinds)
    is_shared = not exponent or math.prod(exponent) == 1 < math.prod(base)
    has_shortcuts = _promote(name, kinds)[-1].name in ("float32", "float64")
    return "power_by_number" if is_shared and has_shortcuts else name


def _simpler_power(name: str, kinds: tuple[OperandKind, ...], exponent: Any) -> str | None:
    """The function of the base alone that a number as the exponent stands for, if any."""
    is_integer = _promote(name, kinds)[-1].is_integer
    if type(exponent) is OpenNumber:
        return needs_value() if is_integer else None  # A negative exponent must be refused.
    if exponent < 0 and is_integer:
        raise ValueError("Integers to negative integer powers are not allowed.")
    if exponent == 2 and _is_literal(exponent):
        return "square"
    is_root = name == "power_by_number" and exponent == 0.5
    return "sqrt" if is_root and _is_literal(exponent) else None


def _is_literal(exponent: Any) -> bool:
    """Whether the user's line spells it out. Any other may change, which must compile nothing."""
    frame = user_frame()
    return bool(_last_literals(frame.f_code).get(frame.f_lasti) == exponent)


@lru_cache(maxsize=256)
def _last_literals(code: CodeType) -> dict[int, float]:
    """For each place in the code at which an instruction's last operand is a number, that one."""
    literals, latest = {}, None
    for each in dis.get_instructions(code):
        if latest is not None:
            literals[each.offset] = latest
        if each.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(each.argval) in (int, float):
            latest = each.argval
        elif each.opname != "PRECALL":
            latest = None
    return literals


def _within_range(
    name: str, operands: Sequence[Any], numbers: Sequence[tuple[int, Any]]
) -> list[Any] | None:
    """Operands that mean the same, where NumPy takes an int that the array's type cannot hold."""
    changed = list(operands)
    for position, scalar_type in numbers:
        number, format = operands[position], format_of(scalar_type)
        if not format.is_integer or format.lowest <= number <= format.highest:
            continue
        if name in COMPARISONS:
            changed[position] = np.float32(math.inf if number > 0 else -math.inf)
        elif name == "where":
            changed[position] = np.where(True, number, scalar_type(0))[()]
        elif name == "clip" and position == (2 if number > 0 else 1):
            changed[position] = format.highest if number > 0 else format.lowest
    return None if all(a is b for a, b in zip(changed, operands, strict=True)) else changed
