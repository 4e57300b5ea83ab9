"""A number that stays open, so that one trace serves all of its values.

An exported function, a PyTorch graph and a repeated call each get the value only when they run.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from lanewise.lang import F64, I64, Lanes, constant
from lanewise.ops.dispatch import TRACE
from lanewise.runtime.libraries import package_of

Arguments = Mapping[str, Lanes]

# Compiled code can compute only these.
_COMPILED = operator.add, operator.sub, operator.mul, operator.truediv, operator.neg


def _methods(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], ...]:
    def forward(self: OpenNumber, other: Any) -> Any:
        return applied(function, self, other)

    def reflected(self: OpenNumber, other: Any) -> Any:
        return applied(function, other, self)

    return forward, reflected


def needs_value(*_: Any, **__: Any) -> NoReturn:
    error = TypeError("a number whose value is not known yet can only meet arrays and + - * /")
    raise error if (trace := TRACE.get()) is None else trace.refused(error)


@dataclass(frozen=True, eq=False, repr=False)
class OpenNumber:
    """It takes arithmetic. Any use that needs its value is a `TypeError`, so none goes unseen."""

    stand_in: int | float
    """What the trace is made with."""
    lanes: Callable[[Arguments], Lanes]
    """Computes it from the function's arguments, as float64 or int64."""
    guards: Any = None
    source: str = ""
    """The guards of a fused function that compute it in Python, and its name there."""

    __add__, __radd__ = _methods(operator.add)
    __sub__, __rsub__ = _methods(operator.sub)
    __mul__, __rmul__ = _methods(operator.mul)
    __truediv__, __rtruediv__ = _methods(operator.truediv)
    __floordiv__, __rfloordiv__ = _methods(operator.floordiv)
    __mod__, __rmod__ = _methods(operator.mod)
    __pow__, __rpow__ = _methods(operator.pow)
    __and__, __rand__ = _methods(operator.and_)
    __or__, __ror__ = _methods(operator.or_)
    __xor__, __rxor__ = _methods(operator.xor)
    __lshift__, __rlshift__ = _methods(operator.lshift)
    __rshift__, __rrshift__ = _methods(operator.rshift)

    def __neg__(self) -> Any:
        return applied(operator.neg, self)

    def __abs__(self) -> Any:
        return applied(abs, self)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if _is_traced(other) else needs_value()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        is_plain = method == "__call__" and not options
        return applied(ufunc, *operands) if is_plain else needs_value()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` must send the function down the path that the number itself would."""
        return type(self.stand_in)

    def __getattr__(self, name: str) -> Any:
        # NumPy asks for this before it would make an array of objects.
        if name != "__array_struct__" and (
            name.startswith("_") or not hasattr(self.stand_in, name)
        ):
            raise AttributeError(name)
        needs_value()

    __bool__ = __float__ = __int__ = __index__ = __round__ = __trunc__ = needs_value
    __hash__ = __repr__ = __format__ = __invert__ = __pos__ = __divmod__ = needs_value
    __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__


def applied(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """The result of a function that has no state, on numbers of which some may be open."""
    opened = [x for x in operands if type(x) is OpenNumber]
    if not opened:
        return function(*operands, **options)
    if any(map(_is_traced, operands)):
        return NotImplemented
    guards, known = opened[0].guards, [x.stand_in if type(x) is OpenNumber else x for x in operands]
    is_compiled = function in _COMPILED and all(type(x) in (int, float) for x in known)
    if options or not all(map(is_number, known)) or not (guards or is_compiled):
        needs_value()
    if not is_number(stand_in := function(*known)):
        needs_value()
    kind = F64 if isinstance(stand_in, float) else I64

    def lanes(arguments: Arguments) -> Any:
        def of(x: Any) -> Lanes:
            return x.lanes(arguments).to(kind) if type(x) is OpenNumber else constant(x, kind)

        return function(*map(of, operands))

    if guards is None:
        return OpenNumber(stand_in, lanes)
    names = (x.source if type(x) is OpenNumber else guards.constant(x) for x in operands)
    source = guards.call(function, *names)
    if not is_compiled:  # Its type may depend on its values, as that of `2 ** n` does.
        guards.require(f"type({source}) is {guards.constant(type(stand_in))}")
    return OpenNumber(stand_in, lanes, guards, source)


def is_number(value: Any) -> bool:
    kind = type(value)
    return kind is int or kind is float or issubclass(kind, np.integer | np.floating)


def _is_traced(value: Any) -> bool:
    return package_of(type(value)) == "fusion"  # type: ignore[arg-type]
