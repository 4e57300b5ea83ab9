"""A number that stays open, so that one trace serves all of its values.

An exported function, a PyTorch graph and a repeated call each get the value only when they run.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from lanewise.lang import F64, I64, Lanes, constant
from lanewise.ops.dispatch import TRACE
from lanewise.runtime.libraries import is_array

Arguments = Mapping[str, Lanes]


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], ...]:
    def forward(self: OpenNumber, other: Any) -> Any:
        return _combined(function, self, other)

    def reflected(self: OpenNumber, other: Any) -> Any:
        return _combined(function, other, self)

    return forward, reflected


def needs_value(*_: Any, **__: Any) -> NoReturn:
    error = TypeError("a number whose value is not known yet can only meet arrays and + - * /")
    raise error if (trace := TRACE.get()) is None else trace.refused(error)


def _only_with_arrays(self: OpenNumber, other: Any, *_: Any) -> Any:
    return NotImplemented if is_array(other) else needs_value()


@dataclass(frozen=True, eq=False, repr=False)
class OpenNumber:
    """It takes +, -, * and /. Any other use in Python is a `TypeError`, so none goes unseen."""

    stand_in: int | float
    """What the trace is made with."""
    lanes: Callable[[Arguments], Lanes]
    """Computes it from the function's arguments, as float64 or int64."""
    guards: Any = None
    source: str = ""
    """The guards of a fused function that compute it in Python, and its name there."""

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)

    def __neg__(self) -> OpenNumber:
        negated: OpenNumber = _combined(operator.neg, self)
        return negated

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

    __bool__ = __float__ = __int__ = __index__ = __abs__ = __round__ = __format__ = needs_value
    __hash__ = __repr__ = __invert__ = __pos__ = __trunc__ = needs_value
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _only_with_arrays
    __pow__ = __rpow__ = __mod__ = __rmod__ = __floordiv__ = __rfloordiv__ = _only_with_arrays
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _only_with_arrays
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __divmod__ = _only_with_arrays


def _combined(function: Callable[..., Any], *operands: Any) -> Any:
    if not all(type(x) in (int, float, OpenNumber) for x in operands):
        return NotImplemented if any(map(is_array, operands)) else needs_value()
    stand_in = function(*(x.stand_in if type(x) is OpenNumber else x for x in operands))
    kind = F64 if isinstance(stand_in, float) else I64

    def lanes(arguments: Arguments) -> Any:
        def of(x: Any) -> Lanes:
            return x.lanes(arguments).to(kind) if type(x) is OpenNumber else constant(x, kind)

        return function(*map(of, operands))

    guards = next(x for x in operands if type(x) is OpenNumber).guards
    if guards is None:
        return OpenNumber(stand_in, lanes)
    names = (x.source if type(x) is OpenNumber else guards.constant(x) for x in operands)
    return OpenNumber(stand_in, lanes, guards, guards.call(function, *names))
