"""Checks on the arguments that several operators take, and options as the keys of caches."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from lanewise.formats import Format
from lanewise.kernels.layout import Layout
from lanewise.runtime.libraries import library_of
from lanewise.runtime.libraries.containers import refuse_lossy

T = TypeVar("T")

Array: TypeAlias = Any
"""An array of any library to the caller of an operator, and its `Layout` to the declaration."""

# Two values of one of these types behave alike whenever they are equal.
_PLAIN = frozenset({int, bool, str, type(None), type})


def real_array(number: float) -> NDArray[Any]:
    """NumPy would hold a huge int as an object, which would hide that it is just a large number."""
    try:
        return np.array(number if type(number) is float or abs(number) < 2**63 else float(number))
    except OverflowError:
        return np.array(math.inf if number > 0 else -math.inf)


def integer(value: Any, argument: str, low: int | None = None, high: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool | np.bool_):
        raise TypeError(f"{argument}={value!r} must be an integer")
    if low is not None and number < low:
        raise ValueError(f"{argument}={value!r} must be at least {low}")
    if high is not None and number > high:
        raise ValueError(f"{argument}={value!r} must be at most {high}")
    return number


def flag(value: Any, argument: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{argument}={value!r} must be True or False")
    return bool(value)


def choice(value: Any, argument: str, choices: Sequence[T]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{argument}={value!r} must be one of {', '.join(map(repr, choices))}")
    return choices[choices.index(value)]


def axis_of(value: Any, rank: int) -> int:
    axis = integer(value, "axis")
    if not -rank <= axis < rank:
        raise ValueError(f"axis={value!r} is out of range for an array of {rank} dimensions")
    return axis % rank


def check_type(x: Layout, argument: str, formats: Collection[Format], operator: str) -> None:
    if x.format not in formats:
        names = ", ".join(format.name for format in formats)
        raise TypeError(f"{argument} has type {x.format}, but {operator} takes {names}")


def key_of(value: Any) -> Any:
    """A key that tells apart values which Python calls equal: 2 and 2.0, or 0.0 and -0.0.

    Raises `TypeError` for a list, an array or anything else that can change.
    """
    kind = type(value)
    if isinstance(value, tuple):
        kinds = tuple(map(type, value))
        if not _PLAIN.issuperset(kinds):
            value = tuple([item if type(item) in _PLAIN else key_of(item) for item in value])
        return value, kinds
    if kind is float:
        return value.hex()
    if issubclass(kind, np.generic):
        return kind, value.tobytes()
    if _is_array(value):
        raise TypeError("a tensor can change while its hash stays the same")
    hash(value)
    return kind, value


def frozen_options(options: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        refuse_lossy(value, name)
        _refuse_gradients(value, name)
    return {name: frozen(value) for name, value in options.items()}


def _refuse_gradients(value: Any, name: str) -> None:
    """A tensor is checked as an input would be, since an option keeps only its values."""
    if isinstance(value, list | tuple):
        for item in value:
            _refuse_gradients(item, name)
    elif hasattr(value, "requires_grad"):
        library_of(value).view(value, name)


def frozen(value: Any) -> Any:
    """The value as it is now, with tuples and numbers in place of lists and arrays."""
    if type(value) is np.ndarray and value.size == 1 and value.dtype.kind not in "iub":
        # A NumPy scalar keeps the bits of a float, which a Python float may not.
        return value.reshape(())[()]
    if _is_array(value):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(map(frozen, value))
    return value


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "tolist") and not isinstance(value, np.generic)
