"""A number argument that stays open, because an exported function gets it only when it runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from lanewise.lang import F64, I64, Lanes, constant
from lanewise.ops.dispatch import TRACE

Arguments = Mapping[str, Lanes]


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], ...]:
    def forward(self: OpenNumber, other: Any) -> Any:
        return _combined(function, self, other)

    def reflected(self: OpenNumber, other: Any) -> Any:
        return _combined(function, other, self)

    return forward, reflected


def _needs_value(*_: Any) -> NoReturn:
    error = TypeError("a number whose value is not known yet can only meet arrays and + - * /")
    raise error if (trace := TRACE.get()) is None else trace.refused(error)


@dataclass(frozen=True, eq=False)
class OpenNumber:
    """It takes +, -, * and /. Any other use in Python is a `TypeError`, so none goes unseen."""

    stand_in: int | float
    """What the trace is made with."""
    lanes: Callable[[Arguments], Lanes]
    """Computes it from the function's arguments, as float64 or int64."""

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)

    def __neg__(self) -> OpenNumber:
        return OpenNumber(-self.stand_in, lambda arguments: -self.lanes(arguments))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` must send the function down the path that the number itself would."""
        return type(self.stand_in)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.stand_in, name):
            raise AttributeError(name)
        _needs_value()

    __bool__ = __float__ = __int__ = __index__ = __abs__ = __round__ = __format__ = _needs_value
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _needs_value


def _combined(function: Callable[[Any, Any], Any], *operands: Any) -> Any:
    if not all(type(x) in (int, float, OpenNumber) for x in operands):
        return NotImplemented
    stand_in = function(*(x.stand_in if type(x) is OpenNumber else x for x in operands))
    kind = F64 if isinstance(stand_in, float) else I64

    def lanes(arguments: Arguments) -> Any:
        def of(x: Any) -> Lanes:
            return x.lanes(arguments).to(kind) if type(x) is OpenNumber else constant(x, kind)

        return function(*map(of, operands))

    return OpenNumber(stand_in, lanes)
