"""The right answer of a fused function: the undecorated one, run on NumPy's arrays.

Nothing here uses the tracer, so a fault in it cannot reach the answer too. The arrays are of a
subclass on which NumPy does everything but the few functions that have a rule of Lanewise's own.
NumPy writes `mean`, `var` and their kin with `add.reduce`, so they follow the rule for sums.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from lanewise import reference
from lanewise.formats import format_of
from lanewise.kernels.descriptions import Map
from lanewise.kernels.ufuncs import Ufunc
from lanewise.ops.registry import is_fused, operator_of
from lanewise.peers.base import Array
from lanewise.reference import fusion as rules
from lanewise.runtime.arrays import evaluate
from lanewise.testing.definition.expected import Expected, Outputs, any_of

_IS_GREATEST = {"maximum": True, "fmax": True, "minimum": False, "fmin": False}
_POWERS = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}
_CONVERSIONS = (np.asarray, np.array, np.ascontiguousarray)
_LIBRARIES = {"numpy", "scipy", *sys.stdlib_module_names}


def expected_of(bound: partial[Any]) -> Expected:
    """Each output may follow Lanewise's rules or NumPy's. Raises `ValueError` for any error."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            usual, ruled = (Expected(_run(bound, mark)) for mark in (_plain, _ruled))
        except Exception as error:  # Anything can come out of a user's function.
            name = bound.func.__name__
            raise ValueError(f"{name} raises {type(error).__name__}: {error}") from error
    return any_of(ruled, usual) if usual.fits(ruled.arrays) else usual


def _run(bound: partial[Any], mark: Callable[[Any], Any]) -> Outputs:
    def marked(argument: Any) -> Any:
        # The copy keeps a function that writes to its argument from changing the case.
        return mark(argument.copy("K")) if isinstance(argument, np.ndarray) else argument

    keywords = {name: marked(value) for name, value in bound.keywords.items()}
    returned = _Follower(mark).followed(bound.func)(*map(marked, bound.args), **keywords)
    return tuple(map(np.asarray, returned if isinstance(returned, tuple | list) else [returned]))


def _method(name: str) -> Callable[..., Any]:
    """NumPy's own method. Where that gives a scalar, this gives an array with no axes."""
    return lambda self, *given, **named: _ruled(getattr(np.ndarray, name)(self, *given, **named))


class _RuledArray(np.ndarray[Any, Any]):
    """An array that was computed from the function's arguments."""

    __getitem__, mean, var, std = map(_method, ("__getitem__", "mean", "var", "std"))

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def astype(self, dtype: Any, *given: Any, **named: Any) -> Any:
        if _is_float(self) and np.dtype(dtype).kind in "iu":
            return _ruled(reference.cast(_plain(self), np.dtype(dtype).name).astype(dtype))
        return super().astype(dtype, *given, **named)

    def __array_function__(self, function: Any, types: Any, given: Any, named: Any) -> Any:
        if function is np.linalg.norm:
            return _norm(*given, **named)
        return _ruled(super().__array_function__(function, types, given, named))

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **named: Any) -> Any:
        operands, options = _plain(inputs), {name: _plain(x) for name, x in named.items()}
        if (ruled := _by_rule(ufunc, method, operands, dict(options))) is None:
            result = getattr(ufunc, method)(*operands, **options)
        elif "out" in options:
            (result,) = options["out"]
            where = options.get("where", True) if method == "__call__" else True
            np.copyto(result, ruled, "unsafe", where)
        else:
            result = ruled
        return named["out"][0] if "out" in named and ufunc.nout == 1 else _ruled(result)


class _CapturedArray(np.ndarray[Any, Any]):
    """NumPy alone works on it, until it is looked up by indices that came from the arguments."""

    def __getitem__(self, key: Any) -> Any:
        return _ruled_if(key, super().__getitem__(key))

    def take(self, indices: Any, *given: Any, **named: Any) -> Any:
        return _ruled_if(indices, super().take(indices, *given, **named))


def _viewed(kind: type[Array], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_viewed(kind, each) for each in value)
    is_array = isinstance(value, np.ndarray if kind is np.ndarray else np.ndarray | np.generic)
    return np.asarray(value).view(kind) if is_array else value


_plain, _ruled = partial(_viewed, np.ndarray), partial(_viewed, _RuledArray)


def _ruled_if(source: Any, result: Any) -> Any:
    sources = source if isinstance(source, tuple | list) else [source]
    return _ruled(result) if any(isinstance(x, _RuledArray) for x in sources) else result


def _is_float(array: Array) -> bool:
    return format_of(array.dtype).kind == "float"


def _by_rule(
    ufunc: np.ufunc, method: str, operands: tuple[Any, ...], options: dict[str, Any]
) -> Array | None:
    """The result of a call that has a rule of Lanewise's own, or None for any other."""
    name = ufunc.__name__
    if method == "reduce":
        has_rule = name in ("add", "maximum", "minimum")
    else:
        has_rule = method == "__call__" and name in (*rules.ELEMENTARY, *_IS_GREATEST, "clip")
        options.pop("where", None)
    if not has_rule:
        return None
    options.pop("out", None)
    usual = np.asarray(getattr(ufunc, method)(*operands, **options))
    if not _is_float(usual):
        return None
    arrays = [np.asarray(operand).astype(usual.dtype) for operand in operands]
    if method == "reduce":
        return _reduced(name, arrays[0], options).reshape(usual.shape)
    if name in _IS_GREATEST:
        return rules.extremum(arrays[0], arrays[1], _IS_GREATEST[name], usual)
    if name == "clip":
        return rules.clipped(arrays[0], usual)
    return _elementary(ufunc, arrays)


def _reduced(name: str, x: Array, options: dict[str, Any]) -> Array:
    axis, initial = options.get("axis", 0), options.get("initial")
    initial = initial if np.isscalar(initial) or isinstance(initial, np.ndarray) else None
    neutral = {"add": 0, "maximum": -np.inf, "minimum": np.inf}[name]
    x = np.where(options.get("where", True), x, x.dtype.type(neutral))
    if name != "add":
        extreme = reference.reduce_max if name == "maximum" else reference.reduce_min
        return extreme(x, axis, initial=initial)
    total = reference.reduce_sum(x, axis)
    return total if initial is None else np.asarray(total + x.dtype.type(initial))


def _elementary(ufunc: np.ufunc, arrays: list[Array]) -> Array:
    """One last place of an `exp` can grow to any size later on, so no tolerance would do.

    The kernel of this one function therefore proposes the bits, and the reference accepts them
    only where they are right.
    """
    name, format = ufunc.__name__, format_of(arrays[0].dtype)
    if name == "power" and arrays[1].size == 1 and format.size >= 4:
        if shortcut := _POWERS.get(arrays[1].item()):
            return np.asarray(shortcut(np.broadcast_arrays(*arrays)[0]))
        name = "power_by_number"
    formats = (format,) * len(arrays)
    proposed = evaluate(Map(Ufunc(name, formats, formats, format), (format,)), arrays)
    return rules.elementary(ufunc, arrays, np.asarray(proposed))


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """NumPy's formulas for vectors. Its own code drops the subclass, and may call BLAS."""
    x = x if _is_float(x) else x.astype(np.float64)
    if ord is None or (ord == 2 and np.size(range(x.ndim) if axis is None else axis) == 1):
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if (x.ndim > 1 and not isinstance(axis, int)) or ord in (0, np.inf, -np.inf):
        return _ruled(np.linalg.norm(_plain(x), ord, axis, keepdims))
    total = (abs(x) if ord == 1 else abs(x) ** ord).sum(axis, keepdims=keepdims)
    return total if ord == 1 else total ** np.reciprocal(ord, dtype=total.dtype)


class _Follower:
    """Copies a function, so that what it reaches by name keeps to the oracle.

    In the copy, another fused function is undecorated too. Lanewise's operators, `np.asarray` and
    a captured table would each give a plain array, so their results go through `mark`.
    """

    def __init__(self, mark: Callable[[Any], Any]) -> None:
        self._mark = mark
        self._copies: dict[FunctionType, FunctionType] = {}

    def followed(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return _FollowedModule(value, self.followed)
        if type(value) is np.ndarray:
            return value.view(_CapturedArray)
        if any(value is each for each in _CONVERSIONS):
            return lambda x, *given, **named: _ruled_if(x, value(x, *given, **named))
        if not isinstance(value, FunctionType):
            return value
        if is_fused(value):
            return self.followed(vars(value)["undecorated"])
        if operator_of(value):
            return lambda *given, **named: self._mark(value(*_plain(given), **named))
        package = str(value.__globals__.get("__name__")).partition(".")[0]
        return value if package in _LIBRARIES else self._copies.get(value) or self._copy(value)

    def _copy(self, function: FunctionType) -> FunctionType:
        originals = function.__closure__ or ()
        cells = tuple(CellType() for _ in originals)
        names = _FollowedGlobals(function.__globals__, self.followed)
        copy = self._copies[function] = FunctionType(function.__code__, names, closure=cells)
        copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        for cell, original in zip(cells, originals, strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                cell.cell_contents = self.followed(original.cell_contents)
        return copy


class _FollowedModule:
    def __init__(self, module: ModuleType, followed: Callable[[Any], Any]) -> None:
        self._module, self._followed = module, followed

    def __getattr__(self, name: str) -> Any:
        return self._followed(getattr(self._module, name))


class _FollowedGlobals(dict[str, Any]):
    def __init__(self, originals: dict[str, Any], followed: Callable[[Any], Any]) -> None:
        super().__init__(__name__=originals.get("__name__"))
        self._originals, self._followed = originals, followed

    def __missing__(self, name: str) -> Any:
        return self._followed(self._originals[name])
