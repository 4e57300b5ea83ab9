"""The stand-in for an array inside a fused function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from lanewise.formats import format_of
from lanewise.kernels.planner.graph import TracedValue
from lanewise.kernels.ufuncs import UFUNC_NAMES
from lanewise.ops.declaration import Declaration
from lanewise.ops.dispatch import TRACE
from lanewise.ops.fusion.promotion import apply_ufunc, cast_value, ufunc_named
from lanewise.ops.fusion.trace import Trace, user_line
from lanewise.ops.open_numbers import OpenNumber
from lanewise.runtime.libraries.containers import is_labelled
from lanewise.runtime.libraries.numpy import dtype_of

_OUTSIDE = "do that before or after the call"
# Advice must give the same values as what it replaces.
_INSTEAD = {
    "sum": "write lw.reduce_sum(x, axis)",
    **dict.fromkeys(("max", "amax"), "write lw.reduce_max(x, axis)"),
    **dict.fromkeys(("min", "amin"), "write lw.reduce_min(x, axis)"),
    "any": "write lw.reduce_max(x != 0, axis)",
    "all": "write lw.reduce_min(x != 0, axis)",
}
# NumPy looks for these on any object, and then calls `__array__`.
_PROBED = "__array_interface__", "__array_struct__", "__array_priority__", "__array_wrap__"

REPLACEMENTS: dict[Any, Any] = {}
"""What a fused function is handed in place of functions that have no hook for a tracer."""


def refuse(what: str, instead: str = _OUTSIDE) -> NoReturn:
    """Raises a `TypeError` at the user's line. The call fails even if the function catches it."""
    error, trace = (
        TypeError(f"{user_line()}: a fused function cannot {what}; {instead}"),
        TRACE.get(),
    )
    raise error if trace is None else trace.refused(error)


def _operators(name: str) -> tuple[Callable[..., Tracer], ...]:
    """The methods behind `a + b`, `b + a` and `a += b`, for one ufunc."""

    def forward(self: Tracer, other: Any) -> Tracer:
        return _apply(name, self, other)

    def reflected(self: Tracer, other: Any) -> Tracer:
        return _apply(name, other, self)

    def in_place(self: Tracer, other: Any) -> Tracer:
        return self._update(_apply(name, self, other))

    return forward, reflected, in_place


def _refusing(what: str, instead: str = _OUTSIDE) -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(what, instead)


class Tracer:
    """It has an array's shape and type, but no values."""

    __slots__ = "is_scalar", "trace", "value"

    def __init__(self, trace: Trace, value: TracedValue, is_scalar: bool = False) -> None:
        """`is_scalar` says that NumPy would hold a scalar here, and not an array with no axes."""
        self.trace, self.value, self.is_scalar = trace, value, is_scalar

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` and `np.isscalar` must send the function down the path that NumPy would."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.value.layout.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_of(self.value.layout)

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def astype(self, dtype: Any, order: str = "K", *, copy: bool = True, **others: Any) -> Tracer:
        """`order` changes no value, so it is ignored."""
        if others:
            refuse(f"give astype {', '.join(others)}=", "write x.astype(dtype)")
        try:
            if not copy and format_of(dtype).dtype == self.dtype:
                return self
            return Tracer(self.trace, cast_value(value_of(self.trace, self), dtype), self.is_scalar)
        except (TypeError, ValueError) as error:
            raise self.trace.refused(error) from None

    def copy(self, order: str = "C") -> Tracer:
        return self.astype(self.dtype)

    def __copy__(self) -> Tracer:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Tracer:
        return self.copy()

    def clip(self, min: Any = None, max: Any = None, **others: Any) -> Tracer:
        return _clip(self, min, max, **others)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    _power, __rpow__, __ipow__ = _operators("power")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __eq__: Any = _operators("equal")[0]
    __ne__: Any = _operators("not_equal")[0]
    __lt__, __le__ = _operators("less")[0], _operators("less_equal")[0]
    __gt__, __ge__ = _operators("greater")[0], _operators("greater_equal")[0]

    def __pow__(self, exponent: Any) -> Tracer:
        if self.dtype.kind == "b" and type(exponent) is int and exponent == 2:
            return _apply("square", self)  # So NumPy reads it, and that has a narrower type.
        if self.dtype == np.float16 and type(exponent) is float:
            return _apply("power_by_number", self, exponent)  # Here only `**` takes shortcuts.
        return self._power(exponent)

    def __divmod__(self, other: Any) -> tuple[Tracer, Tracer]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tracer, Tracer]:
        return other // self, other % self

    def __neg__(self) -> Tracer:
        return _apply("negative", self)

    def __pos__(self) -> Tracer:
        return _apply("positive", self)

    def __abs__(self) -> Tracer:
        return _apply("absolute", self)

    def __invert__(self) -> Tracer:
        return _apply("invert", self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__":
            refuse(f"call np.{name}.{method}", "use lw.reduce_sum, lw.reduce_max or lw.reduce_min")
        if "out" in options:
            refuse(f"write the result of np.{name} into an array", "write y = y + x, for example")
        if options:
            refuse(f"give np.{name} {', '.join(options)}=", "use astype or np.where")
        if name == "divmod":
            return _apply("floor_divide", *operands), _apply("remainder", *operands)
        if name not in UFUNC_NAMES:
            refuse(f"call np.{name}", _INSTEAD.get(name, _OUTSIDE))
        if ufunc is not ufunc_named(name):
            refuse(f"call another library's {name}")
        return _apply(name, *operands)

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        name = function.__name__
        if name not in _FUNCTIONS:
            refuse(f"call np.{name}", _INSTEAD.get(name, _OUTSIDE))
        return _FUNCTIONS[name](*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name in _PROBED or not hasattr(np.ndarray, name):
            raise AttributeError(f"a fused function sees NumPy arrays, which have no {name!r}")
        refuse(f"use an array's .{name}", _INSTEAD.get(name, _OUTSIDE))

    def __iter__(self) -> Iterator[Tracer]:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        # `np.iterable` asks only for the iterator.
        return iter(_refusing("loop over an array", "work on the whole array at once"), None)

    def __hash__(self) -> int:
        if not self.is_scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        refuse("look up a value that it has computed")

    def __format__(self, spec: str) -> str:
        return refuse("format an array's values") if spec else repr(self)

    __bool__ = _refusing(
        "branch on an array, as `if`, `and`, `or`, `not`, `max` and `min` do",
        "write np.where(condition, a, b), & and |, or np.maximum",
    )
    __getitem__ = _refusing(
        "index an array", "pass the slice as an argument, or select with np.where"
    )
    __setitem__ = _refusing("assign to part of an array", "write y = np.where(mask, value, y)")
    __contains__ = _refusing("search an array")
    __float__ = __int__ = __index__ = __complex__ = _refusing(
        "turn an array into a number, as the math module does", "use NumPy's function of that name"
    )
    __round__ = __trunc__ = _refusing("round an array to a Python number")
    __matmul__ = __rmatmul__ = _refusing("multiply matrices")
    __array__ = __reduce_ex__ = _refusing("hand an array to a function that reads its values")

    def _update(self, result: Tracer) -> Tracer:
        """`x += y` keeps the type of `x`, and changes it under all its names."""
        if self.is_scalar:
            return result  # Scalars do not change.
        if self.value.call is None:
            refuse("change its argument in place", "write y = x + 1, and pass out=x in the call")
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            refuse(f"store {result.dtype} in an array of {self.dtype}", "write y = y + x")
        if result.shape != self.shape:
            raise ValueError(f"a result of shape {result.shape} does not fit in {self.shape}")
        self.value = result.astype(self.dtype, copy=False).value
        return self


def value_of(trace: Trace, operand: Any) -> TracedValue:
    if type(operand) is not Tracer:
        if is_labelled(operand):
            refuse("capture an xarray array", "pass it as an argument of its own")
        return trace.captured(operand)
    if operand.trace is not trace or trace is not TRACE.get():
        problem = "a fused function cannot use a traced array outside the call that made it"
        error = TypeError(f"{user_line()}: {problem}, or on another thread; return it as a result")
        operand.trace.refused(error)
        raise error if trace is None else trace.refused(error)
    return operand.value


def _apply(name: str, *operands: Any) -> Tracer:
    trace = TRACE.get()
    values = []
    for operand in operands:
        kind = type(operand)
        if kind is float or kind is int or kind is OpenNumber:
            values.append(operand)
        elif kind is not Tracer and isinstance(operand, bool | complex | np.generic):
            values.append(np.asarray(operand)[()])
        else:
            values.append(value_of(trace, operand))
    if (handling := np.geterr()) != trace.float_errors and "raise" in handling.values():
        refuse("raise floating-point errors", "test the result with np.isfinite")
    try:
        result = apply_ufunc(trace, name, values)
    except TypeError as error:
        raise trace.refused(error) from None  # NumPy has types that the kernels lack.
    return Tracer(trace, result, is_scalar=name != "where" and not result.layout.shape)


def _where(condition: Any, *choices: Any) -> Tracer:
    if len(choices) != 2:
        refuse("list the places where a condition holds", "write np.where(condition, a, b)")
    return _apply("where", condition, *choices)


def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None, **others: Any
) -> Tracer:
    if others := {name: value for name, value in others.items() if value is not None}:
        refuse(f"give np.clip {', '.join(others)}=", "write y = np.clip(x, low, high)")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if type(a) in (int, float):
        a = np.asarray(a)[()]  # np.clip makes an array of it first, so it keeps its own type.
    if type(a) is Tracer and a.dtype.kind in "iu":
        # As in NumPy, a lone bound that lies beyond the type's range clips nothing.
        limits = np.iinfo(a.dtype)
        if high is None and type(low) is int:
            low = low if low > limits.min else limits.min
        if low is None and type(high) is int:
            high = high if high < limits.max else limits.max
    if low is None:
        return _apply("positive", a) if high is None else _apply("minimum", a, high)
    return _apply("maximum", a, low) if high is None else _apply("clip", a, low, high)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": _where,
    "clip": _clip,
    "astype": Tracer.astype,
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
}


def call(
    operator: Declaration,
    inputs: Sequence[Any],
    out: Any,
    options: Mapping[str, Any],
    per_call: Mapping[str, Any],
) -> Any:
    """Records a call of one of Lanewise's operators. See `DELEGATES`."""
    if out is not None:
        refuse(f"give {operator.name} an out", "return the result, and pass out= in the call")
    for name, value in (*options.items(), *per_call.items()):
        if type(value) is Tracer:
            refuse(f"give {operator.name} an array as {name}", "pass it as a plain number")
    trace = TRACE.get()
    operands = tuple([value_of(trace, array) for array in inputs])
    results = [Tracer(trace, x) for x in trace.call_operator(operator, operands, options, per_call)]
    return tuple(results) if len(results) > 1 else results[0]
