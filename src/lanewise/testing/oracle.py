"""The right answer of a fused function: the undecorated one, run on NumPy's arrays.

Nothing here uses the tracer, so a fault in it cannot reach the answer too. The arrays are of a
subclass on which NumPy does everything but the few functions that have a rule of Lanewise's own.
NumPy writes `mean`, `var` and their kin with `add.reduce`, so they follow the rule for sums.
"""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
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
from lanewise.testing.definition.expected import Expected, any_of, is_float

_IS_GREATEST = {"maximum": True, "fmax": True, "minimum": False, "fmin": False}
_POWERS = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}
_FILLERS = (np.zeros, np.ones, np.full)
# What these give is undefined, and Lanewise gives zeros.
_EMPTY: dict[Any, Any] = {np.empty: np.zeros, np.empty_like: np.zeros_like}
_ROUTINES = FunctionType, BuiltinFunctionType, type(np.where)
_FOLLOWED_OBJECTS = (np.add, np.maximum, np.minimum, np.float16, np.float32, np.float64)
_OF_LISTS = {
    "sum",
    "mean",
    "var",
    "std",
    "max",
    "min",
    "amax",
    "amin",
    "nanmean",
    "average",
    "reduce",
}
_MOST_ITEMS = 1024
_LIBRARIES = {"numpy", "scipy", *sys.stdlib_module_names}


def expected_of(bound: partial[Any]) -> Expected:
    """Each output may follow Lanewise's rules or NumPy's. Raises `ValueError` for any error.

    Work on captured arrays alone may be done by either, so both ways are right.
    """
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            usual, follower = _Follower(_plain, _plain).run(bound), _Follower(_ruled, _ruled)
            answers = [follower.run(bound)]
            answers += [_Follower(_ruled, _table).run(bound)] if follower.has_captured else []
        except Exception as error:  # Anything can come out of a user's function.
            name = bound.func.__name__
            raise ValueError(f"{name} raises {type(error).__name__}: {error}") from error
    return any_of(*(each for each in answers if usual.fits(each.arrays)), usual)


def _method(name: str) -> Callable[..., Any]:
    """NumPy's own method. Where that gives a scalar, this gives an array with no axes."""
    return lambda self, *given, **named: _ruled(getattr(np.ndarray, name)(self, *given, **named))


class _RuledArray(np.ndarray[Any, Any]):
    """An array that was computed from the function's arguments."""

    __getitem__, mean, var, std = map(_method, ("__getitem__", "mean", "var", "std"))

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def astype(self, dtype: Any, *given: Any, **named: Any) -> Any:
        if is_float(self) and np.dtype(dtype).kind in "iu":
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


class _TableArray(np.ndarray[Any, Any]):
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


def _table(value: Any) -> Any:
    return value.view(_TableArray) if type(value) is np.ndarray and value.ndim else value


def _holds_ruled(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_holds_ruled, value))
    return isinstance(value, _RuledArray)


def _ruled_if(source: Any, result: Any) -> Any:
    return _ruled(result) if _holds_ruled(source) else result


def _arrays_in(returned: Any) -> Iterator[Array]:
    if isinstance(returned, tuple | list | dict):
        for each in returned.values() if isinstance(returned, dict) else returned:
            yield from _arrays_in(each)
    else:
        yield np.asarray(returned)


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
    if (name, method) == ("reciprocal", "__call__") and not is_float(np.asarray(operands[0])):
        return np.where(operands[0] == 0, 0, ufunc(operands[0], dtype=options.get("dtype")))
    if not has_rule:
        return None
    options.pop("out", None)
    usual = np.asarray(getattr(ufunc, method)(*operands, **options))
    if not is_float(usual):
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
    total = rules.total(x, axis)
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
    x = x if is_float(x) else x.astype(np.float64)
    if ord in (None, "fro", "f") or (
        ord == 2 and np.size(range(x.ndim) if axis is None else axis) == 1
    ):
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if (x.ndim > 1 and not isinstance(axis, int)) or ord in (0, np.inf, -np.inf):
        return _ruled(np.linalg.norm(_plain(x), ord, axis, keepdims))
    total = (abs(x) if ord == 1 else abs(x) ** ord).sum(axis, keepdims=keepdims)
    return total if ord == 1 else total ** np.reciprocal(ord, dtype=total.dtype)


class _Follower:
    """Runs a copy of a function, in which all that it reaches by name keeps to the oracle.

    Another fused function is undecorated there too. `mark` is applied to the arguments and to the
    arrays that are made without them, and `capture` to those that the function finds.
    """

    def __init__(self, mark: Callable[[Any], Any], capture: Callable[[Any], Any]) -> None:
        self._mark, self._capture = mark, capture
        self._copies: dict[int, tuple[Any, Any]] = {}
        self.has_captured = False

    def run(self, bound: partial[Any]) -> Expected:
        def marked(argument: Any) -> Any:
            # The copy keeps a function that writes to its argument from changing the case.
            is_array = isinstance(argument, np.ndarray)
            return self._mark(argument.copy("K")) if is_array else self.followed(argument)

        keywords = {name: marked(value) for name, value in bound.keywords.items()}
        returned = self.followed(bound.func)(*map(marked, bound.args), **keywords)
        return Expected(tuple(_arrays_in(returned)))

    def followed(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, ModuleType):
            return _FollowedModule(value, self.followed)
        if type(value) is np.ndarray:
            self.has_captured = True
            return self._capture(value)
        if type(value) in (tuple, list, dict) and len(value) <= _MOST_ITEMS:
            items = value.items() if type(value) is dict else value
            return type(value)(map(self.followed, items))
        if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
            return MethodType(self.followed(value.__func__), self.followed(value.__self__))
        package = str(getattr(value, "__module__", None)).partition(".")[0]
        is_routine = isinstance(value, _ROUTINES) and package == "numpy"
        if is_routine or any(value is each for each in _FOLLOWED_OBJECTS):
            return _FollowedRoutine(_EMPTY.get(value, value), self._mark)
        if isinstance(value, FunctionType):
            if is_fused(value):
                return self.followed(vars(value)["undecorated"])
            if operator_of(value):
                return partial(self._operate, value)
            return value if package in _LIBRARIES else self._copy(value)
        is_users = type(value).__module__.partition(".")[0] not in (*_LIBRARIES, "lanewise")
        if hasattr(value, "__dict__") and (is_users or type(value) is SimpleNamespace):
            twin = copy.copy(value)
            self._copies[id(value)] = value, twin
            if twin is not value:
                vars(twin).update(self.followed(vars(value)))
            return twin
        return value

    def _copy(self, function: FunctionType) -> FunctionType:
        originals = function.__closure__ or ()
        cells = tuple(CellType() for _ in originals)
        names = _FollowedGlobals(function.__globals__, self.followed)
        twin = FunctionType(function.__code__, names, closure=cells)
        self._copies[id(function)] = function, twin
        twin.__defaults__ = self.followed(function.__defaults__)
        twin.__kwdefaults__ = self.followed(function.__kwdefaults__)
        for cell, original in zip(cells, originals, strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                cell.cell_contents = self.followed(original.cell_contents)
        return twin

    def _operate(self, operator: Any, *given: Any, **named: Any) -> Any:
        options = {name: _original(x) for name, x in named.items()}
        return self._mark(operator(*map(_original, _plain(given)), **options))


class _FollowedRoutine:
    """One of NumPy's functions, types or ufuncs, which would give a plain array."""

    def __init__(self, original: Any, mark: Callable[[Any], Any]) -> None:
        self.original, self._mark = original, mark

    def __call__(self, *given: Any, **named: Any) -> Any:
        function = self.original
        if function.__name__ in _OF_LISTS and _holds_ruled(given[:1]):
            given = (_ruled(np.asarray(_plain(given[0]))), *given[1:])
        result = function(*map(_original, given), **named)
        if any(function is each for each in _FILLERS):
            return self._mark(result)
        return _ruled_if(given, _table(result))

    def __getattr__(self, name: str) -> Any:
        if name == "dtype":  # NumPy takes any object that has one for a type.
            return np.dtype(self.original)
        found = getattr(self.original, name)
        return _FollowedRoutine(found, self._mark) if name == "reduce" else found


def _original(value: Any) -> Any:
    return value.original if isinstance(value, _FollowedRoutine) else value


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
